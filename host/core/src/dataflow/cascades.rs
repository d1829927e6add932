//! Queues the rows of child tables that a change to a parent row may have cascaded into.

use std::sync::Arc;

use anyhow::Result;

use super::components::Dataflow;
use super::refreshes::{handle_log_gap, record_queued_rows};
use crate::foreign_key_index::{get_children_prefix, hash_foreign_key};
use crate::ids::SubscriptionId;
use crate::record::{Cause, Fields, ForeignKey, SourceInfo, Table, TableName, Value};
use crate::source::RowChanges;

/// A foreign key of `child` that references a parent table.
pub struct ReferencingForeignKey {
    /// The foreign key index of `child`.
    index_id: SubscriptionId,
    child: Arc<Table>,
    /// The index into `child.foreign_keys`.
    foreign_key_ordinal: usize,
}

impl ReferencingForeignKey {
    pub fn get_foreign_key(&self) -> &ForeignKey {
        &self.child.foreign_keys[self.foreign_key_ordinal]
    }
}

pub fn find_references(dataflow: &Dataflow, parent: &TableName) -> Vec<ReferencingForeignKey> {
    let mut references = Vec::new();
    for index in dataflow.subscriptions.get_child_indexes(parent) {
        let Some(child) = &dataflow.subscriptions.get(index).table else { continue };
        for (position, foreign_key) in child.foreign_keys.iter().enumerate() {
            if foreign_key.parent == *parent {
                references.push(ReferencingForeignKey {
                    index_id: index,
                    child: Arc::clone(child),
                    foreign_key_ordinal: position,
                });
            }
        }
    }
    references
}

/// Queues the child rows that the logged `changes` to `table` may have cascaded into.
pub fn cascade_changes(
    dataflow: &mut Dataflow,
    table: &Table,
    changes: &RowChanges,
    source_info: &SourceInfo,
) -> Result<()> {
    if changes.cause == Cause::Insert {
        return Ok(());
    }
    for reference in find_references(dataflow, &table.name) {
        let ForeignKey {
            parent_columns, cascades_on_delete: on_delete, cascades_on_update: on_update, ..
        } = reference.get_foreign_key();
        let is_cascading = if changes.cause == Cause::Delete { *on_delete } else { *on_update };
        if !is_cascading {
            continue;
        }
        record_queued_rows(dataflow, reference.index_id);
        let count_referenced_columns = |columns: &[usize]| {
            columns
                .iter()
                .filter(|&&column| {
                    parent_columns.iter().any(|name| name.eq_ignore_ascii_case(&table.columns[column].name))
                })
                .count()
        };
        match &changes.missing_columns {
            // The after image omits every referenced column, so none has changed.
            Some(missing) if count_referenced_columns(&missing.after) == parent_columns.len() => {}
            Some(missing) if count_referenced_columns(&missing.before) > 0 => {
                handle_log_gap(
                    dataflow,
                    &reference.child.name,
                    &format!("a row of its parent {} was logged without the referenced columns", table.name),
                )?;
            }
            _ => {
                for change in changes.iter(source_info) {
                    cascade_to_child(dataflow, &reference, table, change.before, change.after)?;
                }
            }
        }
    }
    Ok(())
}

/// Propagates a cascaded change to the child tables of `table`. `before` is `None` if the row was not indexed; `after`
/// is `None` if the row was deleted.
pub fn propagate_cascade(
    dataflow: &mut Dataflow,
    table: &Table,
    before: Option<&[u8]>,
    after: Option<&[u8]>,
) -> Result<()> {
    for reference in find_references(dataflow, &table.name) {
        cascade_to_child(dataflow, &reference, table, before, after)?;
    }
    Ok(())
}

fn cascade_to_child(
    dataflow: &mut Dataflow,
    reference: &ReferencingForeignKey,
    parent: &Table,
    before: Option<&[u8]>,
    after: Option<&[u8]>,
) -> Result<()> {
    let ReferencingForeignKey { index_id: index, child, foreign_key_ordinal: position } = reference;
    let foreign_key = reference.get_foreign_key();
    let load_fields = |image| {
        let mut fields = Fields::default();
        fields.load(parent, image);
        fields
    };
    let before_fields = before.map(load_fields);
    let after_fields = after.map(load_fields);
    let old_values =
        before_fields.as_ref().map(|fields| get_column_values(fields, &foreign_key.parent_columns));
    let new_values =
        after_fields.as_ref().map(|fields| get_column_values(fields, &foreign_key.parent_columns));
    if old_values == new_values {
        return Ok(());
    }
    if child.key_column_indexes.is_empty() {
        return handle_log_gap(
            dataflow,
            &child.name,
            "a foreign-key cascade changed the table, which has no primary or unique key",
        );
    }

    if let Some(hash) = old_values.and_then(|values| hash_foreign_key(*index, *position, values.into_iter()))
    {
        dataflow.reread_queue.push_by_prefix(&mut dataflow.transaction, &get_children_prefix(&hash))?;
        dataflow.refreshes.record_cascade(&child.name, hash);
        let subscription = dataflow.subscriptions.get(*index);
        if subscription.is_scanning() && !subscription.has_missed_cascade {
            dataflow.subscriptions.edit(*index).has_missed_cascade = true;
        }
    }
    // If the foreign key is part of the child's key, the cascade gives the child rows new, unknown keys.
    let changes_child_key = foreign_key.cascades_on_update
        && foreign_key.column_indexes.iter().any(|column| child.key_column_indexes.contains(column));
    if let Some(values) = new_values.filter(|_| changes_child_key) {
        let mut packed = Vec::new();
        for value in values {
            value.pack(&mut packed);
        }
        dataflow.reread_queue.push_by_foreign_key(&mut dataflow.transaction, *index, *position, &packed)?;
    }
    Ok(())
}

fn get_column_values<'a>(fields: &'a Fields, names: &[String]) -> Vec<Value<'a>> {
    let get_value = |name: &String| {
        fields
            .iter()
            .find(|member| member.name.eq_ignore_ascii_case(name))
            .map_or(Value::Null, |member| member.value())
    };
    names.iter().map(get_value).collect()
}
