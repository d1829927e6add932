//! Removes the columns that nothing reads, so that they are neither computed nor stored.

use std::sync::Arc;

use super::{ColumnSet, QueryContext, Relation, RelationKind};

/// Returns a copy of `relation` that provides only the `required` columns.
pub fn prune_columns(
    context: &QueryContext,
    relation: &Arc<Relation>,
    required: &ColumnSet,
) -> Arc<Relation> {
    let mut kind = relation.kind.clone();
    remove_unread_outputs(&mut kind, required);
    let mut input_required = context.collect_columns(kind.get_expressions());
    if kind.passes_input_columns() {
        input_required.extend(required);
    }
    // A lateral input reads only the inputs before it, so the last input is pruned first.
    for input in kind.get_inputs_mut().into_iter().rev() {
        *input = prune_columns(context, input, &input_required);
        input_required.extend(&input.outer_columns);
    }
    let unpruned = context.make_relation(kind);
    Arc::new(Relation {
        kind: unpruned.kind.clone(),
        columns: &unpruned.columns & required,
        outer_columns: unpruned.outer_columns.clone(),
    })
}

fn remove_unread_outputs(kind: &mut RelationKind, required: &ColumnSet) {
    match kind {
        RelationKind::Extend { assignments, .. } => {
            assignments.retain(|(column, _)| required.contains(column))
        }
        RelationKind::Aggregate(aggregate) => aggregate.calls.retain(|call| required.contains(&call.column)),
        RelationKind::Ordered(ordered) => ordered.numberings.retain(|(column, _)| required.contains(column)),
        RelationKind::Union(branches) => {
            for branch in branches {
                branch.assignments.retain(|(column, _)| required.contains(column));
            }
        }
        _ => {}
    }
}
