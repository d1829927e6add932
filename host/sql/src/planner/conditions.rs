//! Classifies conditions, and moves them between relations.

use std::sync::Arc;

use super::Planner;
use crate::expression::{Expression, ExpressionKind, compares_by_own_type};
use crate::plan::Operator;
use crate::relation::{
    Assignment, ColumnSet, Relation, RelationKind, get_column, get_equality_operands, rewrite_expression,
    visit_expression,
};

/// An equality between a value of a relation's rows and a value that is known before they are read.
#[derive(Clone)]
pub struct Probe {
    pub inner: Expression,
    pub outer: Expression,
    pub condition: Expression,
}

impl Probe {
    /// Whether the inner value is a column, and is compared as its own type and collation compare it.
    pub fn is_on_plain_column(&self) -> bool {
        get_column(&self.inner).is_some() && compares_by_own_type(&self.inner.sql_type, &self.outer.sql_type)
    }
}

#[derive(Default)]
pub struct ClassifiedConditions {
    /// The conditions that read only the relation's columns.
    pub local: Vec<Expression>,
    pub probes: Vec<Probe>,
    pub others: Vec<Expression>,
}

pub fn make_filters(conditions: Vec<Expression>) -> Vec<Operator> {
    // A subquery makes lookups, so the other conditions go first.
    let (with_subqueries, plain): (Vec<Expression>, Vec<Expression>) =
        conditions.into_iter().partition(has_subquery);
    plain.into_iter().chain(with_subqueries).map(Operator::Filter).collect()
}

pub fn has_subquery(expression: &Expression) -> bool {
    let mut has_subquery = false;
    visit_expression(expression, &mut |node| {
        has_subquery |= matches!(node.kind, ExpressionKind::Subquery(_))
    });
    has_subquery
}

fn count_nodes(expression: &Expression) -> usize {
    let mut node_count = 0;
    visit_expression(expression, &mut |_| node_count += 1);
    node_count
}

/// Replaces each assigned column in `expression` by its value.
pub fn substitute_columns(expression: &Expression, assignments: &[Assignment]) -> Expression {
    rewrite_expression(expression, &mut |node| {
        let column = get_column(node)?;
        assignments.iter().find(|(assigned, _)| *assigned == column).map(|(_, value)| value.clone())
    })
}

/// Splits `conditions` into those that can be evaluated before `assignments`, rewritten for that, and the others.
pub fn push_through_assignments(
    assignments: &[Assignment],
    conditions: Vec<Expression>,
) -> (Vec<Expression>, Vec<Expression>) {
    /// Bounds the growth of a condition that is pushed through nested views.
    const MAX_PUSHED_NODES: usize = 200;

    let mut pushed = Vec::new();
    let mut remaining = Vec::new();
    for condition in conditions {
        let rewritten = substitute_columns(&condition, assignments);
        let node_count = count_nodes(&rewritten);
        // A subquery's outer columns cannot be replaced, and an assigned subquery would be evaluated twice.
        if has_subquery(&rewritten) || node_count > MAX_PUSHED_NODES.max(count_nodes(&condition)) {
            remaining.push(condition);
        } else {
            pushed.push(rewritten);
        }
    }
    (pushed, remaining)
}

pub fn reads_table(relation: &Relation) -> bool {
    matches!(relation.kind, RelationKind::Table(_))
        || relation.kind.get_inputs().into_iter().any(|input| reads_table(input))
}

impl Planner<'_> {
    /// Returns the probe that `condition` is for a relation with `columns`. Its outer value may be a constant.
    pub(super) fn find_probe(&self, columns: &ColumnSet, condition: &Expression) -> Option<Probe> {
        let (inner, outer) = get_equality_operands(condition).into_iter().find(|(inner, outer)| {
            let inner_columns = self.context.collect_columns([*inner]);
            !inner_columns.is_empty()
                && inner_columns.is_subset(columns)
                && self.context.collect_columns([*outer]).is_disjoint(columns)
        })?;
        Some(Probe { inner: inner.clone(), outer: outer.clone(), condition: condition.clone() })
    }

    pub(super) fn classify_conditions(
        &self,
        columns: &ColumnSet,
        conditions: &[Expression],
    ) -> ClassifiedConditions {
        let mut classified = ClassifiedConditions::default();
        for condition in conditions {
            if self.context.collect_columns([condition]).is_subset(columns) {
                classified.local.push(condition.clone());
            } else if let Some(probe) = self.find_probe(columns, condition) {
                classified.probes.push(probe);
            } else {
                classified.others.push(condition.clone());
            }
        }
        classified
    }

    pub(super) fn has_probe(&self, relation: &Relation, conditions: &[Expression]) -> bool {
        !self.classify_conditions(&relation.columns, conditions).probes.is_empty()
    }

    /// Removes the equalities that correlate `relation` with an outer query, and appends them to `probes`. Returns `None`
    /// if it is correlated in any other way.
    pub(super) fn decorrelate(
        &self,
        relation: &Arc<Relation>,
        probes: &mut Vec<Probe>,
    ) -> Option<Arc<Relation>> {
        if relation.outer_columns.is_empty() {
            return Some(Arc::clone(relation));
        }
        let kind = match &relation.kind {
            RelationKind::Join { inputs, conditions } => {
                let input_columns: ColumnSet =
                    inputs.iter().flat_map(|input| &input.columns).copied().collect();
                let mut new_inputs = Vec::new();
                for input in inputs {
                    let is_lateral = !input.outer_columns.is_disjoint(&input_columns);
                    new_inputs.push(if is_lateral {
                        Arc::clone(input)
                    } else {
                        self.decorrelate(input, probes)?
                    });
                }
                let classified = self.classify_conditions(&input_columns, conditions);
                if !classified.others.is_empty() {
                    return None;
                }
                probes.extend(classified.probes);
                RelationKind::Join { inputs: new_inputs, conditions: classified.local }
            }
            RelationKind::LeftJoin { left, right, conditions } => RelationKind::LeftJoin {
                left: self.decorrelate(left, probes)?,
                right: Arc::clone(right),
                conditions: conditions.clone(),
            },
            RelationKind::Extend { input, assignments } => RelationKind::Extend {
                input: self.decorrelate(input, probes)?,
                assignments: assignments.clone(),
            },
            _ => return None,
        };
        Some(self.context.make_relation(kind)).filter(|decorrelated| decorrelated.outer_columns.is_empty())
    }
}
