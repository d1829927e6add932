//! Orders and plans joins.

use std::sync::Arc;

use super::Planner;
use super::conditions::make_filters;
use super::recursion::RecursionMode;
use crate::error::{QueryError, QueryResult};
use crate::expression::{ColumnId, Expression};
use crate::plan::Operator;
use crate::relation::{
    ColumnSet, Relation, find_unique_keys, get_column, get_equality_operands, is_determined,
};
use crate::value::Datum;

/// The same limit as MySQL's.
const MAX_JOIN_INPUTS: usize = 61;

/// How the rows of a join's input are found, from the cheapest way to the most expensive.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// The input is the current row of a recursive CTE.
    CurrentRow,
    UniqueKey,
    Equality,
    FilteredScan,
    Scan,
}

pub struct JoinStep {
    pub input: Arc<Relation>,
    pub access: Access,
    /// The conditions that can be evaluated once this input is read.
    pub conditions: Vec<Expression>,
}

struct PendingInput {
    relation: Arc<Relation>,
    keys: Vec<Vec<ColumnId>>,
}

impl Planner<'_> {
    /// Orders `inputs` greedily by their `Access`. With `first_index`, that input is the first.
    pub(super) fn order_join(
        &self,
        inputs: &[Arc<Relation>],
        conditions: &[Expression],
        mut first_index: Option<usize>,
    ) -> QueryResult<Vec<JoinStep>> {
        if inputs.len() > MAX_JOIN_INPUTS {
            return Err(QueryError::new(format!(
                "a join has {} tables; the limit is {MAX_JOIN_INPUTS}",
                inputs.len()
            )));
        }
        let mut pending: Vec<PendingInput> = inputs
            .iter()
            .map(|input| PendingInput {
                relation: Arc::clone(input),
                keys: find_unique_keys(self.context, input),
            })
            .collect();
        let mut conditions: Vec<(Expression, ColumnSet)> = conditions
            .iter()
            .map(|condition| (condition.clone(), self.context.collect_columns([condition])))
            .collect();
        let mut steps = Vec::new();
        while !pending.is_empty() {
            let pending_columns: ColumnSet =
                pending.iter().flat_map(|input| &input.relation.columns).copied().collect();
            let is_evaluable = |input: &PendingInput, columns: &ColumnSet| {
                columns.intersection(&pending_columns).all(|column| input.relation.columns.contains(column))
            };
            let mut candidates = Vec::new();
            for (index, input) in pending.iter().enumerate() {
                if input.relation.outer_columns.is_disjoint(&pending_columns)
                    && first_index.is_none_or(|first| first == index)
                {
                    let evaluable = conditions.iter().filter(|(_, columns)| is_evaluable(input, columns));
                    let evaluable: Vec<Expression> =
                        evaluable.map(|(condition, _)| condition.clone()).collect();
                    candidates.push((self.classify_access(input, &evaluable), index));
                }
            }
            first_index = None;
            let (access, index) = candidates.into_iter().min().unwrap_or((Access::Scan, 0));
            let input = pending.remove(index);
            let evaluable = conditions.extract_if(.., |(_, columns)| is_evaluable(&input, columns));
            let step_conditions = evaluable.map(|(condition, _)| condition).collect();
            steps.push(JoinStep { input: input.relation, access, conditions: step_conditions });
        }
        Ok(steps)
    }

    fn classify_access(&self, input: &PendingInput, conditions: &[Expression]) -> Access {
        let relation = &input.relation;
        let mut recursion_modes =
            relation.outer_columns.iter().filter_map(|column| self.recursion_modes.get(column));
        let recursion_mode = recursion_modes.next();
        if matches!(recursion_mode, Some(RecursionMode::Forward)) {
            Access::CurrentRow
        } else if is_determined(self.context, &input.keys, &relation.columns, conditions) {
            Access::UniqueKey
        } else if self.has_probe(relation, conditions)
            || (recursion_mode.is_none() && !relation.outer_columns.is_empty())
        {
            Access::Equality
        } else if conditions.is_empty() || recursion_mode.is_some() {
            Access::Scan
        } else {
            Access::FilteredScan
        }
    }

    pub(super) fn plan_steps(
        &mut self,
        steps: impl IntoIterator<Item = JoinStep>,
    ) -> QueryResult<Vec<Operator>> {
        let mut operators = Vec::new();
        for step in steps {
            operators.extend(self.plan(&step.input, step.conditions)?);
        }
        Ok(operators)
    }

    pub(super) fn plan_join(
        &mut self,
        relation: &Arc<Relation>,
        inputs: &[Arc<Relation>],
        own_conditions: &[Expression],
        conditions: Vec<Expression>,
    ) -> QueryResult<Vec<Operator>> {
        let steps = self.order_join(inputs, &[own_conditions, &conditions].concat(), None)?;
        if steps[0].access >= Access::FilteredScan
            && let Some(operators) = self.try_materialize(relation, &conditions)?
        {
            return Ok(operators);
        }
        self.plan_steps(steps)
    }

    pub(super) fn plan_left_join(
        &mut self,
        relation: &Arc<Relation>,
        [left, right]: [&Arc<Relation>; 2],
        own_conditions: &[Expression],
        conditions: Vec<Expression>,
    ) -> QueryResult<Vec<Operator>> {
        // An equality is not true for the nulls of an unmatched row, so the join is an inner join.
        let mut operands = conditions.iter().flat_map(get_equality_operands);
        if operands
            .any(|(operand, _)| get_column(operand).is_some_and(|column| right.columns.contains(&column)))
        {
            return self.plan_join(
                relation,
                &[Arc::clone(left), Arc::clone(right)],
                own_conditions,
                conditions,
            );
        }
        let (left_conditions, remaining) = self.split_off_left_conditions(right, conditions.clone());
        if !self.has_probe(left, &left_conditions)
            && let Some(operators) = self.try_materialize(relation, &conditions)?
        {
            return Ok(operators);
        }
        let mut operators = self.plan(left, left_conditions)?;
        operators.extend(self.plan_optional_side(right, own_conditions, remaining)?);
        Ok(operators)
    }

    /// Splits the conditions on a left join's result into those that do not read `right`, and the others.
    pub(super) fn split_off_left_conditions(
        &self,
        right: &Relation,
        conditions: Vec<Expression>,
    ) -> (Vec<Expression>, Vec<Expression>) {
        conditions
            .into_iter()
            .partition(|condition| self.context.collect_columns([condition]).is_disjoint(&right.columns))
    }

    pub(super) fn plan_optional_side(
        &mut self,
        right: &Arc<Relation>,
        join_conditions: &[Expression],
        later_conditions: Vec<Expression>,
    ) -> QueryResult<Vec<Operator>> {
        let defaults = right.columns.iter().map(|column| (*column, Datum::Null)).collect();
        let mut operators =
            vec![Operator::Optional { operators: self.plan(right, join_conditions.to_vec())?, defaults }];
        operators.extend(make_filters(later_conditions));
        Ok(operators)
    }
}
