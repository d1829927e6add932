//! Chooses the root tables of a relation: the tables from whose rows the engine evaluates it.

use std::sync::Arc;

use super::Planner;
use super::conditions::{make_filters, push_through_assignments, reads_table};
use super::joins::{Access, JoinStep};
use crate::error::{QueryError, QueryResult};
use crate::expression::Expression;
use crate::plan::{Operator, Pipeline, TableAccess};
use crate::relation::{Aggregate, Assignment, Branch, Relation, RelationKind};
use crate::value::{Datum, SqlType};

/// The number of a join's first inputs that are tried as its root.
const MAX_ROOT_CANDIDATES: usize = 16;

fn append_operators(mut pipelines: Vec<Pipeline>, operators: &[Operator]) -> Vec<Pipeline> {
    for pipeline in &mut pipelines {
        pipeline.operators.extend_from_slice(operators);
    }
    pipelines
}

fn is_recursive(relation: &Relation) -> bool {
    matches!(relation.kind, RelationKind::Recursive(_))
        || relation.kind.get_inputs().into_iter().any(|input| is_recursive(input))
}

/// Estimates the work for one row of the root. The best root reaches every other input by a unique key.
fn estimate_cost(steps: &[JoinStep]) -> usize {
    let get_cost = |step: &JoinStep| match step.access {
        Access::CurrentRow | Access::UniqueKey => 0,
        Access::Equality => 1,
        Access::FilteredScan | Access::Scan if !reads_table(&step.input) => 0,
        Access::FilteredScan => 100,
        Access::Scan => 200,
    };
    let root_cost = match &steps[0].input {
        root if !reads_table(root) => 100_000,
        root if is_recursive(root) => 2,
        _ => 0,
    };
    root_cost + steps[1..].iter().map(get_cost).sum::<usize>()
}

impl Planner<'_> {
    /// Plans the rows of `relation`, which is not correlated, that satisfy `conditions`. They are the union of the
    /// returned pipelines' rows.
    pub fn plan_roots(
        &mut self,
        relation: &Arc<Relation>,
        conditions: Vec<Expression>,
    ) -> QueryResult<Vec<Pipeline>> {
        let (pipelines, mut operators, remaining) = match &relation.kind {
            RelationKind::Table(reference) => {
                let root = self.make_table_access(reference, &relation.columns);
                (vec![Pipeline { root, operators: Vec::new() }], Vec::new(), conditions)
            }
            RelationKind::SingleRow | RelationKind::SelfReference { .. } => {
                (vec![self.make_single_row_root(relation)?], Vec::new(), conditions)
            }
            RelationKind::Join { inputs, conditions: own } => {
                let mut steps = self.choose_join_root(inputs, &[own.as_slice(), &conditions].concat())?;
                let root = steps.remove(0);
                (self.plan_roots(&root.input, root.conditions)?, self.plan_steps(steps)?, Vec::new())
            }
            RelationKind::LeftJoin { left, right, conditions: own } => {
                let (left_conditions, remaining) = self.split_off_left_conditions(right, conditions);
                (
                    self.plan_roots(left, left_conditions)?,
                    self.plan_optional_side(right, own, remaining)?,
                    Vec::new(),
                )
            }
            RelationKind::Extend { input, assignments } => {
                return self.plan_assignment_roots(input, assignments, conditions);
            }
            RelationKind::Aggregate(aggregate) => {
                let inputs = self.plan_roots(&aggregate.input, Vec::new())?;
                (
                    vec![Pipeline { root: self.store_groups(aggregate, inputs)?, operators: Vec::new() }],
                    Vec::new(),
                    conditions,
                )
            }
            RelationKind::Ordered(ordered) => {
                let lowered = self.lower_ordered(relation, ordered, &conditions);
                (self.plan_roots(&lowered.aggregate, Vec::new())?, vec![lowered.unnest], conditions)
            }
            RelationKind::Union(branches) => return self.plan_branch_roots(branches, &conditions),
            RelationKind::Recursive(recursive)
                if let Some(pipelines) = self.try_plan_backward_roots(recursive)? =>
            {
                (pipelines, Vec::new(), conditions)
            }
            RelationKind::Recursive(recursive) => (
                self.plan_branch_roots(&recursive.anchors, &[])?,
                vec![self.plan_iteration(recursive)?],
                conditions,
            ),
        };
        operators.extend(make_filters(remaining));
        Ok(append_operators(pipelines, &operators))
    }

    fn plan_assignment_roots(
        &mut self,
        input: &Arc<Relation>,
        assignments: &[Assignment],
        conditions: Vec<Expression>,
    ) -> QueryResult<Vec<Pipeline>> {
        let (pushed, remaining) = push_through_assignments(assignments, conditions);
        let mut operators = vec![Operator::Assign(assignments.to_vec())];
        operators.extend(make_filters(remaining));
        Ok(append_operators(self.plan_roots(input, pushed)?, &operators))
    }

    pub(super) fn plan_branch_roots(
        &mut self,
        branches: &[Branch],
        conditions: &[Expression],
    ) -> QueryResult<Vec<Pipeline>> {
        let mut pipelines = Vec::new();
        for branch in branches {
            pipelines.extend(self.plan_assignment_roots(
                &branch.input,
                &branch.assignments,
                conditions.to_vec(),
            )?);
        }
        Ok(pipelines)
    }

    fn choose_join_root(
        &self,
        inputs: &[Arc<Relation>],
        conditions: &[Expression],
    ) -> QueryResult<Vec<JoinStep>> {
        let mut best_steps = self.order_join(inputs, conditions, Some(0))?;
        for index in
            (1..inputs.len().min(MAX_ROOT_CANDIDATES)).filter(|&index| inputs[index].outer_columns.is_empty())
        {
            let steps = self.order_join(inputs, conditions, Some(index))?;
            if estimate_cost(&steps) < estimate_cost(&best_steps) {
                best_steps = steps;
            }
        }
        Ok(best_steps)
    }

    /// Builds a root with exactly one row: an aggregate without groups, over none of the rows of some table.
    fn make_single_row_root(&mut self, relation: &Arc<Relation>) -> QueryResult<Pipeline> {
        let table = self.context.tables.first().ok_or_else(|| QueryError::new("the query reads no table"))?;
        let root = TableAccess { name: table.name.clone(), derived_plan: None, fields: Vec::new() };
        let operators = vec![Operator::Filter(Expression::from_constant(Datum::Int(0), SqlType::boolean()))];
        let aggregate = Aggregate { input: Arc::clone(relation), keys: Vec::new(), calls: Vec::new() };
        Ok(Pipeline {
            root: self.store_groups(&aggregate, vec![Pipeline { root, operators }])?,
            operators: Vec::new(),
        })
    }
}
