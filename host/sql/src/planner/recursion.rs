//! Plans recursive CTEs.
//!
//! *Forward* evaluation starts at the anchor's rows and applies the step repeatedly. *Backward* evaluation finds the rows
//! with one value in a column: for a tree, it walks from that node up to the root, and reads no other node.

use std::sync::Arc;

use super::Planner;
use super::conditions::{Probe, make_filters, reads_table};
use crate::error::QueryResult;
use crate::expression::{ColumnId, Expression, make_comparison};
use crate::plan::{Iteration, Operator, Pipeline, Recursion, visit_operators};
use crate::relation::{Branch, Recursive, Relation, RelationKind, get_column};
use crate::value::SqlType;

pub enum RecursionMode {
    Forward,
    /// Each self-reference needs an equality on the column at `position`, with a value like `parameter_type`.
    Backward {
        position: usize,
        parameter_type: SqlType,
        is_feasible: bool,
    },
}

fn find_position(columns: &[ColumnId], probe: &Probe) -> Option<usize> {
    columns.iter().position(|column| get_column(&probe.inner) == Some(*column))
}

/// Whether every step copies the column at `position` from the row that it extends.
fn is_invariant(recursive: &Recursive, position: usize) -> bool {
    recursive
        .steps
        .iter()
        .all(|step| get_column(&step.assignments[position].1) == Some(recursive.reference_columns[position]))
}

impl Planner<'_> {
    pub(super) fn plan_recursive(
        &mut self,
        relation: &Arc<Relation>,
        recursive: &Recursive,
        conditions: Vec<Expression>,
    ) -> QueryResult<Vec<Operator>> {
        let probes = self.classify_conditions(&relation.columns, &conditions).probes;
        let is_on_invariant = |probe: &&Probe| {
            find_position(&recursive.columns, probe).is_some_and(|position| is_invariant(recursive, position))
        };
        let anchor_conditions: Vec<Expression> =
            probes.iter().filter(is_on_invariant).map(|probe| probe.condition.clone()).collect();
        if anchor_conditions.is_empty() && relation.outer_columns.is_empty() && reads_table(relation) {
            for probe in
                probes.iter().filter(|probe| probe.is_on_plain_column() && recursive.distinct_keys.is_empty())
            {
                if let Some(recursion) = self.try_plan_backward(recursive, probe)? {
                    let mut operators = vec![Operator::Recurse { recursion, argument: probe.outer.clone() }];
                    operators.extend(make_filters(conditions));
                    return Ok(operators);
                }
            }
            return self.materialize(relation, &conditions);
        }
        let mut operators = self.plan_branches(&recursive.anchors, &anchor_conditions)?;
        operators.push(self.plan_iteration(recursive)?);
        operators.extend(make_filters(conditions));
        Ok(operators)
    }

    /// Plans a whole CTE as its anchors, and its steps joined to the CTE. Each node of a tree is then a root row that walks
    /// upward, instead of one root row that produces the whole tree. Returns `None` if the steps cannot walk upward.
    pub(super) fn try_plan_backward_roots(
        &mut self,
        recursive: &Recursive,
    ) -> QueryResult<Option<Vec<Pipeline>>> {
        let has_invariant = (0..recursive.columns.len()).any(|position| is_invariant(recursive, position));
        if has_invariant
            || !recursive.distinct_keys.is_empty()
            || self.unrolled_markers.contains(&recursive.marker)
        {
            return Ok(None);
        }
        let input = self.context.make_relation(RelationKind::Recursive(recursive.clone()));
        let values = recursive.columns.iter().map(|column| self.context.make_reference(*column));
        let assignments = recursive.reference_columns.iter().copied().zip(values).collect();
        let whole_cte = self.context.make_relation(RelationKind::Union(vec![Branch { input, assignments }]));
        let mut steps = recursive.steps.clone();
        for step in &mut steps {
            step.input = self.replace_self_reference(&step.input, recursive.marker, &whole_cte);
        }
        self.unrolled_markers.push(recursive.marker);
        let step_pipelines = self.plan_branch_roots(&steps, &[])?;
        self.unrolled_markers.pop();
        let walks_upward = |pipeline: &Pipeline| {
            let is_recursion = |operator: &Operator| matches!(operator, Operator::Recurse { recursion, .. } if recursion.marker == recursive.marker);
            pipeline.operators.iter().any(is_recursion)
        };
        if !step_pipelines.iter().all(walks_upward) {
            return Ok(None);
        }
        Ok(Some([self.plan_branch_roots(&recursive.anchors, &[])?, step_pipelines].concat()))
    }

    fn replace_self_reference(
        &self,
        relation: &Arc<Relation>,
        marker: ColumnId,
        replacement: &Arc<Relation>,
    ) -> Arc<Relation> {
        if !relation.outer_columns.contains(&marker) {
            return Arc::clone(relation);
        }
        if matches!(relation.kind, RelationKind::SelfReference { .. }) {
            return Arc::clone(replacement);
        }
        let mut kind = relation.kind.clone();
        for input in kind.get_inputs_mut() {
            *input = self.replace_self_reference(input, marker, replacement);
        }
        self.context.make_relation(kind)
    }

    pub(super) fn plan_iteration(&mut self, recursive: &Recursive) -> QueryResult<Operator> {
        self.recursion_modes.insert(recursive.marker, RecursionMode::Forward);
        let step = self.plan_branches(&recursive.steps, &[])?;
        self.recursion_modes.remove(&recursive.marker);
        let Recursive { columns, reference_columns, distinct_keys, .. } = recursive.clone();
        Ok(Operator::Iterate(Iteration { columns, reference_columns, step, distinct_keys }))
    }

    fn try_plan_backward(
        &mut self,
        recursive: &Recursive,
        probe: &Probe,
    ) -> QueryResult<Option<Arc<Recursion>>> {
        let Some(position) = find_position(&recursive.columns, probe) else { return Ok(None) };
        let parameter_type = probe.outer.sql_type.clone();
        let parameter = self.context.add_column("parameter", parameter_type.clone());
        let argument = self.context.make_reference(parameter);
        let condition = make_comparison(
            &sqlparser::ast::BinaryOperator::Eq,
            probe.inner.clone(),
            argument,
            &self.context.session,
        )?;
        self.recursion_modes.insert(
            recursive.marker,
            RecursionMode::Backward { position, parameter_type, is_feasible: true },
        );
        let body =
            self.plan_branches(&[recursive.anchors.as_slice(), &recursive.steps].concat(), &[condition])?;
        let Some(RecursionMode::Backward { is_feasible: true, .. }) =
            self.recursion_modes.remove(&recursive.marker)
        else {
            return Ok(None);
        };
        let mut assigned_columns = vec![parameter];
        visit_operators(&body, &mut |operator| assigned_columns.extend(operator.get_assigned_columns()));
        assigned_columns.sort_unstable();
        assigned_columns.dedup();
        Ok(Some(Arc::new(Recursion {
            marker: recursive.marker,
            parameter,
            body,
            columns: recursive.columns.clone(),
            assigned_columns,
        })))
    }

    pub(super) fn plan_self_reference(
        &mut self,
        relation: &Relation,
        marker: ColumnId,
        columns: &[ColumnId],
        conditions: Vec<Expression>,
    ) -> Vec<Operator> {
        let probes = self.classify_conditions(&relation.columns, &conditions).probes;
        let mut operators = Vec::new();
        if let Some(RecursionMode::Backward { position, parameter_type, is_feasible }) =
            self.recursion_modes.get_mut(&marker)
        {
            let is_usable = |probe: &Probe| {
                probe.is_on_plain_column()
                    && find_position(columns, probe) == Some(*position)
                    && probe.outer.sql_type.has_same_representation(parameter_type)
            };
            match probes.into_iter().find(is_usable) {
                Some(probe) => operators.push(Operator::RecurseAgain {
                    marker,
                    argument: probe.outer,
                    columns: columns.to_vec(),
                }),
                None => *is_feasible = false,
            }
        }
        operators.extend(make_filters(conditions));
        operators
    }
}
