//! Handles the creation, alteration and removal of source tables.

use std::sync::Arc;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::attachment::{Attachment, attach, deactivate, remove_feeder};
use super::cascades::find_references;
use super::components::Dataflow;
use super::lookup_tables::{assume_empty_lookup_tables, attach_lookup_tables};
use super::refreshes::{refresh_descendants, restart_refresh};
use crate::ids::{RouteIndex, SubscriptionId};
use crate::record::{ForeignKey, Table, TableName};
use crate::source::SchemaChange;
use crate::storage::encode;
use crate::subscription::{Consumer, SubscriptionKind};

pub fn handle_table_schema(dataflow: &mut Dataflow, table: &Arc<Table>, change: &SchemaChange) -> Result<()> {
    dataflow.refreshes.cancel_request(&table.name);
    dataflow.source.unreadable_tables.remove(&table.name);
    let earlier_ids = dataflow.subscriptions.get_active_ids(&table.name);
    attach_lookup_tables(dataflow, table, change)?;
    for route in (0..dataflow.routes.len()).map(RouteIndex) {
        if dataflow.routes[route].settings.tables.matches(&table.name) {
            let consumer = dataflow.get_consumer(route);
            let (id, is_new) = dataflow.subscriptions.find_or_add(consumer, &table.name)?;
            attach(
                dataflow,
                Attachment { is_new, ..Attachment::for_route(dataflow, id, route) },
                table,
                change,
            )?;
        }
    }
    if !dataflow.can_reread_table(&table.name) {
        assume_empty_lookup_tables(dataflow, &table.name.database);
    }
    attach_foreign_key_index(dataflow, table, change, &earlier_ids)?;

    // A parent table's foreign key index stores row images only once the table has a child table.
    for foreign_key in table.foreign_keys.iter().filter(|foreign_key| foreign_key.parent != table.name) {
        let parent_id = dataflow.subscriptions.get_attached_ids(&foreign_key.parent).first().copied();
        if let Some(parent) = parent_id.and_then(|id| dataflow.subscriptions.get(id).table.clone()) {
            attach_foreign_key_index(dataflow, &parent, &SchemaChange::Unchanged, &[])?;
        }
    }
    Ok(())
}

pub fn attach_derived_tables(dataflow: &mut Dataflow) -> Result<()> {
    let tables: Vec<Arc<Table>> =
        dataflow.derived.iter().map(|state| Arc::clone(&state.definition.table)).collect();
    tables.iter().try_for_each(|table| handle_table_schema(dataflow, table, &SchemaChange::Unchanged))
}

pub fn handle_unreadable_table(dataflow: &mut Dataflow, table: &TableName, reason: &str) {
    dataflow.refreshes.cancel_request(table);
    if dataflow
        .source
        .unreadable_tables
        .insert(table.clone(), reason.to_owned())
        .is_none_or(|earlier| earlier != reason)
    {
        tracing::error!("the table {table} is paused: {reason}");
    }
}

pub fn handle_dropped_table(dataflow: &mut Dataflow, table: &TableName) {
    dataflow.source.unreadable_tables.remove(table);
    dataflow.refreshes.cancel_request(table);
    for id in dataflow.subscriptions.get_active_ids(table) {
        let subscription = dataflow.subscriptions.get(id);
        let has_pattern =
            dataflow.get_route(subscription).is_some_and(|route| !route.settings.tables.is_exact());
        match &subscription.consumer {
            // The query is still valid without this table, and its rows may return under another name.
            Consumer::Feeder { .. } if has_pattern => {
                tracing::warn!(
                    route = subscription.get_route_name(),
                    "{table} no longer exists in the source; its rows are subtracted from the aggregates"
                );
                remove_feeder(dataflow, id);
                continue;
            }
            Consumer::Route { .. } | Consumer::Feeder { .. } => tracing::warn!(
                route = subscription.get_route_name(),
                "{table} no longer exists in the source; the route's documents are kept"
            ),
            Consumer::LookupTable(_) => tracing::warn!(
                "{table} no longer exists in the source; the routes that look it up wait for it, and their documents are kept"
            ),
            Consumer::ForeignKeyIndex | Consumer::RemovedFeeder(_) => {}
        }
        deactivate(dataflow, id);
    }
}

/// Returns the foreign keys with column names instead of indexes, which change when columns are added or moved.
fn name_foreign_keys(table: &Table) -> Vec<(Vec<&String>, ForeignKey)> {
    let name_columns = |foreign_key: &ForeignKey| {
        foreign_key.column_indexes.iter().map(|&column| &table.columns[column].name).collect()
    };
    table
        .foreign_keys
        .iter()
        .map(|foreign_key| {
            (name_columns(foreign_key), ForeignKey { column_indexes: Vec::new(), ..foreign_key.clone() })
        })
        .collect()
}

/// Returns the names of the table's key columns, foreign key columns, and columns that child tables reference.
fn get_cascade_columns(dataflow: &Dataflow, table: &Table) -> Vec<String> {
    let own_columns = table
        .key_column_indexes
        .iter()
        .chain(table.foreign_keys.iter().flat_map(|foreign_key| &foreign_key.column_indexes));
    let mut names: Vec<String> = own_columns.map(|&column| table.columns[column].name.clone()).collect();
    for reference in find_references(dataflow, &table.name) {
        names.extend_from_slice(&reference.get_foreign_key().parent_columns);
    }
    names
}

/// The stored fingerprint of a foreign key index has its lowest bit clear.
fn get_index_fingerprint(table: &Table) -> u64 {
    xxh3_64(&encode(&table.foreign_keys)) & !1
}

/// Attaches the foreign key index of a table with cascading foreign keys. `earlier_ids` are the table's subscriptions
/// before this schema change.
fn attach_foreign_key_index(
    dataflow: &mut Dataflow,
    table: &Arc<Table>,
    change: &SchemaChange,
    earlier_ids: &[SubscriptionId],
) -> Result<()> {
    let fingerprint = get_index_fingerprint(table);
    let old_index = dataflow.subscriptions.find_foreign_key_index(&table.name);
    let old_id = old_index.map(|index| index.id);
    let has_new_foreign_keys = match old_index {
        Some(index) => {
            index.fingerprint != fingerprint
                && index.table.as_ref().is_none_or(|old| name_foreign_keys(old) != name_foreign_keys(table))
        }
        None => !table.foreign_keys.is_empty(),
    };
    let kept_images = old_index.is_some_and(|index| index.keeps_images);
    let had_work =
        old_index.is_some_and(|index| dataflow.reread_queue.is_pending(index.id) || index.is_scanning());
    let has_changelog = dataflow
        .subscriptions
        .get_attached_ids(&table.name)
        .iter()
        .any(|&id| dataflow.subscriptions.get(id).kind.is_changelog());
    let keeps_cascade_columns =
        !has_new_foreign_keys && change.keeps_columns(get_cascade_columns(dataflow, table).iter());

    if let Some(id) = old_id {
        dataflow.subscriptions.set_parent_tables(id, std::iter::empty());
    }
    if table.foreign_keys.is_empty() {
        if let Some(id) = old_id {
            deactivate(dataflow, id);
        }
    } else {
        let (id, is_new) = dataflow.subscriptions.find_or_add(Consumer::ForeignKeyIndex, &table.name)?;
        dataflow
            .subscriptions
            .set_parent_tables(id, table.foreign_keys.iter().map(|foreign_key| &foreign_key.parent));
        let keeps_images = (kept_images && !has_new_foreign_keys)
            || has_changelog
            || !dataflow.subscriptions.get_child_indexes(&table.name).is_empty();
        let index = dataflow.subscriptions.edit(id);
        index.keeps_images = keeps_images;
        // A stored fingerprint that differs from `fingerprint` makes `attach` refresh the index.
        index.fingerprint =
            if has_new_foreign_keys || keeps_images != kept_images { !fingerprint } else { fingerprint };
        // A changelog's events for a cascade are made from the index's images, which need every column.
        let index_change =
            if keeps_cascade_columns && !has_changelog { &SchemaChange::Unchanged } else { change };
        attach(
            dataflow,
            Attachment { id, is_new, kind: SubscriptionKind::ForeignKeyIndex, fingerprint },
            table,
            index_change,
        )?;
    }

    // A cascade to an unindexed row is missed, so the table's other subscriptions are scanned with the index.
    let may_miss_cascades = has_new_foreign_keys
        && (had_work || !table.foreign_keys.is_empty())
        && !matches!(change, SchemaChange::Created);
    for &id in earlier_ids.iter().filter(|_| may_miss_cascades) {
        let subscription = dataflow.subscriptions.get(id);
        if matches!(subscription.kind, SubscriptionKind::Upsert(_) | SubscriptionKind::LookupTable(_))
            && !subscription.is_at_start_of_scan()
        {
            restart_refresh(dataflow, id, "its cascading foreign keys changed");
        }
    }
    // A missed cascade into the table may also have changed its child tables.
    let has_changed_values = matches!(change, SchemaChange::Changed { .. })
        && !keeps_cascade_columns
        && (old_id.is_some() || has_new_foreign_keys);
    if (may_miss_cascades && !earlier_ids.is_empty()) || has_changed_values {
        refresh_descendants(
            dataflow,
            &table.name,
            &format!("cascades through {} may have been missed", table.name),
        )?;
    }
    Ok(())
}
