//! Proves which columns identify the rows of a relation.

use std::sync::Arc;

use super::{ColumnSet, Numbering, QueryContext, Relation, RelationKind, get_column, get_equality_operands};
use crate::expression::{ColumnId, Expression, compares_by_own_type};

/// The most keys that are kept for one relation.
const MAX_KEYS: usize = 8;

/// Returns sets of columns in which no two rows of `relation` are equal, the preferred one first. The keys after the
/// first may hold nulls in several rows. An empty key means that there is at most one row.
pub fn find_unique_keys(context: &QueryContext, relation: &Relation) -> Vec<Vec<ColumnId>> {
    match &relation.kind {
        RelationKind::Table(reference) => reference.unique_keys.clone(),
        RelationKind::SingleRow => vec![Vec::new()],
        RelationKind::Join { inputs, conditions } => find_join_keys(context, inputs, conditions),
        RelationKind::LeftJoin { left, right, conditions } => {
            if is_determined(context, &find_unique_keys(context, right), &right.columns, conditions) {
                find_unique_keys(context, left)
            } else {
                Vec::new()
            }
        }
        RelationKind::Extend { input, .. } => find_unique_keys(context, input),
        RelationKind::Aggregate(aggregate) => {
            vec![aggregate.keys.iter().map(|(column, _)| *column).collect()]
        }
        RelationKind::Ordered(ordered) => {
            let mut keys = find_unique_keys(context, &ordered.input);
            let partition: Option<Vec<ColumnId>> = ordered.partition.iter().map(get_column).collect();
            let Some(partition) = partition else { return keys };
            if ordered.limit == Some(1) {
                keys.push(partition.clone());
            }
            for (column, numbering) in &ordered.numberings {
                if *numbering == Numbering::RowNumber {
                    keys.push([partition.as_slice(), &[*column]].concat());
                }
            }
            keys
        }
        RelationKind::Union(_) | RelationKind::Recursive(_) | RelationKind::SelfReference { .. } => {
            Vec::new()
        }
    }
}

/// Returns the keys of each input whose rows have at most one match in every other input.
fn find_join_keys(
    context: &QueryContext,
    inputs: &[Arc<Relation>],
    conditions: &[Expression],
) -> Vec<Vec<ColumnId>> {
    let input_keys: Vec<Vec<Vec<ColumnId>>> =
        inputs.iter().map(|input| find_unique_keys(context, input)).collect();
    let all_columns: ColumnSet = inputs.iter().flat_map(|input| &input.columns).copied().collect();
    let mut keys = Vec::new();
    for (root_index, root) in inputs.iter().enumerate() {
        if keys.len() >= MAX_KEYS || !root.outer_columns.is_disjoint(&all_columns) {
            continue;
        }
        let mut unknown_columns = &all_columns - &root.columns;
        let mut pending: Vec<usize> = (0..inputs.len()).filter(|index| *index != root_index).collect();
        while let Some(position) = pending.iter().position(|&index| {
            inputs[index].outer_columns.is_disjoint(&unknown_columns)
                && is_determined(context, &input_keys[index], &unknown_columns, conditions)
        }) {
            unknown_columns = &unknown_columns - &inputs[pending.remove(position)].columns;
        }
        if pending.is_empty() {
            keys.extend_from_slice(&input_keys[root_index]);
        }
    }
    // A column that equals a constant is not needed in a key.
    let constant_columns = find_equated_columns(context, &all_columns, conditions);
    let reduced_keys: Vec<Vec<ColumnId>> = keys
        .iter()
        .filter(|key| key.iter().any(|column| constant_columns.contains(column)))
        .map(|key| key.iter().filter(|column| !constant_columns.contains(column)).copied().collect())
        .collect();
    keys.extend(reduced_keys);
    keys
}

/// Returns the `unknown_columns` that `conditions` equate with values that do not depend on `unknown_columns`.
fn find_equated_columns(
    context: &QueryContext,
    unknown_columns: &ColumnSet,
    conditions: &[Expression],
) -> ColumnSet {
    let mut equated_columns = ColumnSet::new();
    for (operand, value) in conditions.iter().flat_map(get_equality_operands) {
        if let Some(column) = get_column(operand)
            && unknown_columns.contains(&column)
            && compares_by_own_type(&operand.sql_type, &value.sql_type)
            && context.collect_columns([value]).is_disjoint(unknown_columns)
        {
            equated_columns.insert(column);
        }
    }
    equated_columns
}

/// Whether `conditions` fix all columns of one of `keys` by values that do not depend on `unknown_columns`.
pub fn is_determined(
    context: &QueryContext,
    keys: &[Vec<ColumnId>],
    unknown_columns: &ColumnSet,
    conditions: &[Expression],
) -> bool {
    let equated_columns = find_equated_columns(context, unknown_columns, conditions);
    keys.iter().any(|key| key.iter().all(|column| equated_columns.contains(column)))
}
