//! Attaches the lookup tables that the routes need, and makes them ready once they are loaded.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::attachment::{Attachment, attach, bind_routes, deactivate};
use super::components::Dataflow;
use super::reevaluation::{Retry, resume_subscription, retry_parked_rows};
use super::refreshes::request_refresh;
use crate::ids::{SpecIndex, SubscriptionId};
use crate::lookup::{CoercedLookup, LookupTable};
use crate::record::{Table, TableName};
use crate::select_step_size;
use crate::source::SchemaChange;
use crate::subscription::{Consumer, Subscription, SubscriptionKind};

/// A backlog of at most this size is merged in one step, so that merging terminates at any rate of changes.
const FINAL_BACKLOG_BYTES: u64 = select_step_size(1 << 20, 200) as u64;

/// Attaches each lookup table that reads `table`.
pub fn attach_lookup_tables(
    dataflow: &mut Dataflow,
    table: &Arc<Table>,
    change: &SchemaChange,
) -> Result<()> {
    for spec in (0..dataflow.lookups.get_specs().len()).map(SpecIndex) {
        if dataflow.lookups.get_specs()[spec].tables.matches(&table.name) {
            attach_lookup_table(dataflow, spec, table, change)?;
        }
    }
    Ok(())
}

fn attach_lookup_table(
    dataflow: &mut Dataflow,
    spec_index: SpecIndex,
    table: &Arc<Table>,
    change: &SchemaChange,
) -> Result<()> {
    let can_reread = dataflow.can_reread_table(&table.name);
    let spec = &mut dataflow.lookups.get_specs_mut()[spec_index];
    let (id, is_new) =
        dataflow.subscriptions.find_or_add(Consumer::LookupTable(spec.get_key()), &table.name)?;
    ensure!(
        spec.get_instance_mut(&table.name.database).subscription.replace(id).is_none_or(|other| other == id),
        "{}: several databases have a table {}; write the one to look up as `database.table`, or the route's table as `*.table`",
        spec.tables.location,
        table.name.name
    );
    let lookup_table = match spec.set_table(table) {
        Ok(lookup_table) => lookup_table,
        Err(error) if can_reread => {
            tracing::error!("the routes that look up {} wait: {error}", table.name);
            deactivate(dataflow, id);
            return Ok(());
        }
        Err(error) => return Err(error),
    };

    let fingerprint = lookup_table.get_fingerprint();
    let subscription = dataflow.subscriptions.edit(id);
    subscription.is_lookup_table_pending |= can_reread && (is_new || subscription.fingerprint != fingerprint);
    let compares_differently =
        subscription.table.as_ref().is_some_and(|old| has_other_text_properties(&lookup_table, old, table));
    if compares_differently && matches!(change, SchemaChange::Changed { .. }) {
        refresh_routes_that_look_up(dataflow, &table.name)?;
    }
    dataflow.cleanups.remove(&id);
    let is_unaffected = !is_new && change.keeps_columns(lookup_table.get_column_names());
    let attachment = Attachment { id, is_new, kind: SubscriptionKind::LookupTable(spec_index), fingerprint };
    attach(dataflow, attachment, table, if is_unaffected { &SchemaChange::Unchanged } else { change })?;
    bind_routes(dataflow);
    Ok(())
}

fn has_other_text_properties(lookup_table: &LookupTable, old: &Table, new: &Table) -> bool {
    let get_properties = |table: &Table, name: &str| {
        table.columns[table.find_column_index(name)?].text_properties.map(std::ptr::from_ref)
    };
    lookup_table.get_column_names().any(|name| {
        get_properties(old, name).zip(get_properties(new, name)).is_some_and(|(old, new)| old != new)
    })
}

/// Refreshes the upsert routes that look up `table`. A collation change alone invalidates no lookup key.
fn refresh_routes_that_look_up(dataflow: &mut Dataflow, table: &TableName) -> Result<()> {
    for (id, route) in dataflow.subscriptions.get_routed_ids() {
        let route = &dataflow.routes[route];
        if !route.is_changelog()
            && route
                .chain
                .get_lookups()
                .iter()
                .any(|(declaration, _)| TableName::parse(&declaration.table).name == table.name)
        {
            request_refresh(dataflow, id, &format!("a column of {table} has different comparison rules"))?;
        }
    }
    Ok(())
}

/// Treats the unknown lookup tables of `database` as empty. A message source may send a route's rows before any row of
/// its lookup tables.
pub fn assume_empty_lookup_tables(dataflow: &mut Dataflow, database: &str) {
    if dataflow.lookups.get_specs().iter().any(|spec| spec.get_table(database).is_none()) {
        for spec in dataflow.lookups.get_specs_mut() {
            spec.assume_empty(database);
        }
        bind_routes(dataflow);
    }
}

/// Starts to load each coerced lookup table that a lookup reported missing. Returns whether there was one.
pub fn add_coerced_lookup_tables(dataflow: &mut Dataflow) -> Result<bool> {
    let lookups: Vec<CoercedLookup> =
        dataflow.routes.iter_mut().flat_map(|route| route.chain.take_missing_tables()).collect();
    let mut has_added = false;
    for lookup in &lookups {
        let Some(spec) = dataflow.lookups.add_coerced_spec(&mut dataflow.transaction, lookup) else {
            continue;
        };
        let specs = dataflow.lookups.get_specs();
        let uncoerced = specs.iter().filter(|other| other.serves(&specs[spec].declaration)).take(1);
        let tables: Vec<Arc<Table>> = uncoerced
            .flat_map(|other| other.iter_subscriptions())
            .filter_map(|id| dataflow.subscriptions.get(id).table.clone())
            .collect();
        for table in &tables {
            attach_lookup_table(dataflow, spec, table, &SchemaChange::Unchanged)?;
        }
        has_added = true;
    }
    Ok(has_added)
}

#[derive(Clone, Copy, PartialEq)]
pub enum LoadingStep {
    /// No table is being loaded, and the backlog is empty.
    Idle,
    /// A table is being scanned.
    Scanning,
    /// The backlog must be committed before it can be merged. No batch may be applied until then.
    AwaitingCommit,
    Worked,
}

/// Once all lookup tables are scanned, runs one step of merging the backlog, or marks the tables ready. Also merges the
/// backlog before a cleanup, which may remove the rows of a deactivated table.
pub fn advance_loading(dataflow: &mut Dataflow) -> Result<LoadingStep> {
    if dataflow.lookups.is_merging_backlog() {
        dataflow.lookups.merge_backlog(&mut dataflow.transaction)?;
        return Ok(LoadingStep::Worked);
    }
    let subscriptions = dataflow
        .lookups
        .get_specs()
        .iter()
        .flat_map(|spec| spec.iter_subscriptions())
        .map(|id| dataflow.subscriptions.get(id));
    let is_loading = |subscription: &&Subscription| {
        subscription.is_lookup_table_pending
            && !subscription.is_inactive
            && !subscription.is_held()
            // The feeders of a derived table may need the other lookup tables first.
            && !dataflow.is_unloaded(&subscription.table_name)
            && !dataflow.source.unreadable_tables.contains_key(&subscription.table_name)
    };
    let unready: Vec<&Subscription> = subscriptions.filter(is_loading).collect();
    if unready.iter().any(|subscription| subscription.refresh.is_some()) {
        return Ok(LoadingStep::Scanning);
    }
    let loaded_ids: Vec<SubscriptionId> = unready.iter().map(|subscription| subscription.id).collect();
    if loaded_ids.is_empty() && dataflow.cleanups.is_empty() {
        return Ok(LoadingStep::Idle);
    }
    if dataflow.lookups.get_uncommitted_bytes() > 0 {
        dataflow.commits.force_commit();
        return Ok(LoadingStep::AwaitingCommit);
    }
    if !dataflow.commits.has_completed(dataflow.lookups.get_last_backlog_commit()) {
        return Ok(LoadingStep::AwaitingCommit);
    }

    let is_final_step = dataflow.lookups.get_backlog_bytes() <= FINAL_BACKLOG_BYTES;
    while dataflow.lookups.get_backlog_bytes() > 0 {
        dataflow.lookups.merge_backlog(&mut dataflow.transaction)?;
        if !is_final_step {
            return Ok(LoadingStep::Worked);
        }
    }
    for &id in &loaded_ids {
        mark_ready(dataflow, id)?;
    }
    Ok(if loaded_ids.is_empty() { LoadingStep::Idle } else { LoadingStep::Worked })
}

fn mark_ready(dataflow: &mut Dataflow, id: SubscriptionId) -> Result<()> {
    dataflow.subscriptions.edit(id).is_lookup_table_pending = false;
    dataflow.progress.restart();
    bind_routes(dataflow);
    let loaded = dataflow.subscriptions.get(id);
    let SubscriptionKind::LookupTable(spec) = loaded.kind else { return Ok(()) };
    let spec = &dataflow.lookups.get_specs()[spec];
    let reads_table = |reader: &Subscription| {
        dataflow.get_route(reader).is_some_and(|route| spec.is_used_by_any(route.chain.get_lookups()))
    };

    // Changes that arrived while the table was not ready did not invalidate any lookup key.
    let stale_ids = dataflow.subscriptions.find_ids(|reader| {
        let is_same_instance = spec.get_instance_key(&reader.table_name.database)
            == spec.get_instance_key(&loaded.table_name.database);
        loaded.epoch > 0
            && is_same_instance
            && reads_table(reader)
            && !(reader.is_at_start_of_scan() && reader.is_loading())
    });
    // These subscriptions parked the rows whose lookups needed this table.
    let postponed_ids =
        dataflow.subscriptions.find_ids(|reader| !spec.coercions.is_empty() && reads_table(reader));
    let changelog_ids = dataflow.subscriptions.find_ids(|reader| {
        reader.kind.is_changelog()
            && dataflow.get_route(reader).is_some_and(|route| route.chain.has_lookups())
    });

    let reason = format!("{} was loaded again", loaded.describe_table());
    for id in stale_ids {
        if !dataflow.subscriptions.get(id).is_at_start_of_scan() {
            request_refresh(dataflow, id, &reason)?;
        }
    }
    postponed_ids.into_iter().try_for_each(|id| resume_subscription(dataflow, id))?;
    changelog_ids.into_iter().try_for_each(|id| retry_parked_rows(dataflow, id, Retry::All))
}
