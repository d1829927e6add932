//! Attaches a subscription to its table's schema and to its consumer, and deactivates it.

use std::sync::Arc;

use anyhow::Result;

use super::components::Dataflow;
use super::reevaluation::{Retry, retry_parked_rows};
use super::refreshes::restart_refresh;
use super::state_resets::reset_partial_state;
use super::targets::{adopt_migrated_schemas, inherit_writer_keys, reset_writer_schemas, reset_writer_shape};
use crate::derived::is_derived;
use crate::ids::{RouteIndex, SubscriptionId};
use crate::lookup::{LookupTableInstance, LookupTableSpec};
use crate::record::{Table, TableName};
use crate::source::SchemaChange;
use crate::storage::MetaKey;
use crate::subscription::{Consumer, Refresh, Subscription, SubscriptionKind};

/// Assigns a consumer to a subscription.
#[derive(Clone, Copy)]
pub struct Attachment {
    pub id: SubscriptionId,
    pub is_new: bool,
    pub kind: SubscriptionKind,
    pub fingerprint: u64,
}

impl Attachment {
    pub fn for_route(dataflow: &Dataflow, id: SubscriptionId, route: RouteIndex) -> Self {
        let kind = if dataflow.routes[route].is_changelog() {
            SubscriptionKind::Changelog(route)
        } else {
            SubscriptionKind::Upsert(route)
        };
        Self { id, is_new: false, kind, fingerprint: dataflow.routes[route].get_fingerprint() }
    }
}

/// The changes to a subscription since it was last attached.
struct Differences {
    is_first_in_run: bool,
    is_reactivated: bool,
    has_new_consumer: bool,
    has_new_key_columns: bool,
}

/// Whether the key columns have the same `DataType` variants, and so the same encoding in an address.
fn has_same_key_types(old: &Table, new: &Table) -> bool {
    let get_types = |table: &Table| {
        table
            .key_column_indexes
            .iter()
            .map(|&column| std::mem::discriminant(&table.columns[column].data_type))
            .collect::<Vec<_>>()
    };
    get_types(old) == get_types(new)
}

/// Whether `new` has the column `name`, with the same `DataType` variant as in `old`, if `old` is known.
fn is_column_unchanged(name: &str, old: Option<&Table>, new: &Table) -> bool {
    let get_type = |table: &Table| {
        table
            .columns
            .iter()
            .find(|column| column.name == name)
            .map(|column| std::mem::discriminant(&column.data_type))
    };
    get_type(new).is_some() && old.is_none_or(|old| get_type(old) == get_type(new))
}

/// Binds every route to the lookup tables that are ready.
pub fn bind_routes(dataflow: &mut Dataflow) {
    let can_reread = dataflow.can_reread();
    for spec in dataflow.lookups.get_specs_mut() {
        if !can_reread && spec.declaration.database_pattern.is_none() {
            spec.assume_empty("");
        }
    }
    let is_ready =
        |instance: &LookupTableInstance| match instance.subscription.map(|id| dataflow.subscriptions.get(id))
        {
            Some(subscription) if can_reread || is_derived(&subscription.table_name) => {
                !subscription.is_lookup_table_pending
            }
            _ => !can_reread,
        };
    for route in &mut dataflow.routes {
        let bindings =
            LookupTableSpec::make_bindings(dataflow.lookups.get_specs(), route.chain.get_lookups(), is_ready);
        route.chain.bind(&bindings);
    }
}

/// Deactivates a subscription whose table or consumer was removed. Its documents remain in its targets.
pub fn deactivate(dataflow: &mut Dataflow, id: SubscriptionId) {
    dataflow.parked.resume(id);
    if dataflow.spool.contains(id) {
        tracing::warn!(
            event_count = dataflow.spool.count_events(id),
            "the spooled changes of {} are discarded",
            dataflow.subscriptions.get(id)
        );
        dataflow.spool.clear(&mut dataflow.transaction, id);
    }
    let can_reread = dataflow.can_reread_table(&dataflow.subscriptions.get(id).table_name);
    let subscription = dataflow.subscriptions.edit(id);
    subscription.is_inactive = true;
    subscription.deactivated_at = Some(dataflow.transaction.get_time());
    subscription.table = None;
    subscription.log_gap = None;
    dataflow.cleanups.insert(id, None);
    if subscription.is_lookup_table() {
        subscription.is_lookup_table_pending = can_reread;
        for instance in
            dataflow.lookups.get_specs_mut().iter_mut().flat_map(|spec| spec.instances.values_mut())
        {
            if instance.subscription == Some(id) {
                instance.table = None;
            }
        }
        bind_routes(dataflow);
    }
    reset_writer_shape(dataflow, id);
}

/// Deactivates a feeder's subscription for good. `cleanup` subtracts its contributions.
pub fn remove_feeder(dataflow: &mut Dataflow, id: SubscriptionId) {
    deactivate(dataflow, id);
    let subscription = dataflow.subscriptions.edit(id);
    if let Consumer::Feeder { name, table } = &subscription.consumer {
        dataflow.transaction.delete(MetaKey::AppliedOffsets(name));
        subscription.consumer = Consumer::RemovedFeeder(*table);
    }
    dataflow.expired_ids.insert(id);
}

/// Returns the reason that `route` cannot process `table`, if there is one.
fn find_route_fault(dataflow: &Dataflow, route: RouteIndex, table: &Table) -> Option<String> {
    let consumer = dataflow.get_consumer(route);
    let route = &dataflow.routes[route];
    if table.has_fixed_columns
        && table.is_keyless()
        && route.chain.has_lookups()
        && !route.settings.is_feeder()
    {
        return Some(route.settings.tables.describe_missing_key(&table.name));
    }
    let is_in_other_database = |other: &Subscription| {
        other.consumer == consumer
            && other.table_name.name == table.name.name
            && other.table_name.database != table.name.database
    };
    let mut declarations = route.chain.get_lookups().iter().map(|(declaration, _)| declaration);
    if !dataflow.can_reread()
        && let Some(declaration) = declarations.find(|declaration| {
            declaration.database_pattern.is_none() && TableName::parse(&declaration.table).database.is_empty()
        })
        && dataflow.subscriptions.iter_active().any(is_in_other_database)
    {
        return Some(format!(
            "{}: several databases have a table {}, so `{2}` is ambiguous\n  fix: write the route's table as `*.{1}` to look up each \
             database's own {2}, or write the shared table as `database.{2}`",
            route.settings.tables.location, table.name.name, declaration.table
        ));
    }
    let key_names: Vec<String> =
        table.key_column_indexes.iter().map(|&column| table.columns[column].name.clone()).collect();
    route.chain.get_privacy().check_key(&key_names).err().map(|error| error.to_string())
}

/// Updates the subscription's fault and masked key names. Returns whether a previous fault was cleared.
fn check_route(dataflow: &mut Dataflow, id: SubscriptionId, route: RouteIndex, table: &Table) -> bool {
    let fault = find_route_fault(dataflow, route, table);
    let route = &dataflow.routes[route];
    match &fault {
        Some(fault) => {
            tracing::error!(
                "route `{}` is paused for {}: {fault}",
                route.settings.get_display_name(),
                table.name
            )
        }
        None => route.prefetch_target(table),
    }
    let subscription = dataflow.subscriptions.edit(id);
    subscription.owner.clone_from(&route.settings.owner);
    subscription.masked_key_names = table.get_key_names();
    subscription
        .masked_key_names
        .retain(|name| route.chain.get_privacy().is_column_masked(&table.name, name));
    std::mem::replace(&mut subscription.fault, fault).is_some() && subscription.fault.is_none()
}

/// Attaches the subscription to `table`, and starts the load or refresh that the new schema or consumer requires.
pub fn attach(
    dataflow: &mut Dataflow,
    attachment: Attachment,
    table: &Arc<Table>,
    change: &SchemaChange,
) -> Result<()> {
    let Attachment { id, kind, .. } = attachment;
    let is_fault_cleared = kind.get_route().is_some_and(|route| check_route(dataflow, id, route, table));
    let differences = update_subscription(dataflow, attachment, table, change);
    let replaced_ids = kind.get_route().map(|route| find_replaced_ids(dataflow, route)).unwrap_or_default();
    if attachment.is_new {
        for &replaced_id in &replaced_ids {
            inherit_writer_keys(dataflow, replaced_id, id);
        }
        start_initial_load(dataflow, id, change, !replaced_ids.is_empty());
        return Ok(());
    }

    reset_partial_state(dataflow, id)?;
    if differences.has_new_key_columns {
        dataflow.reread_queue.clear(&mut dataflow.transaction, id)?;
    }

    let refreshes_on_change = dataflow
        .get_route(dataflow.subscriptions.get(id))
        .is_none_or(|route| route.settings.refreshes_on_change || route.settings.is_feeder());
    let reason = match change {
        SchemaChange::Changed { reason, .. } => Some(reason.as_str()),
        SchemaChange::Created => Some("the table was re-created"),
        SchemaChange::Unchanged if differences.is_reactivated => Some("it was added to the pipeline again"),
        SchemaChange::Unchanged if differences.has_new_key_columns => Some("its key changed"),
        SchemaChange::Unchanged => {
            (differences.has_new_consumer && refreshes_on_change).then_some("its route changed")
        }
    };
    if let Some(reason) = reason {
        refresh_changed_subscription(dataflow, id, reason);
    }
    for &replaced_id in replaced_ids.iter().filter(|_| differences.is_reactivated) {
        inherit_writer_keys(dataflow, replaced_id, id);
    }
    if (differences.is_first_in_run || is_fault_cleared) && !differences.has_new_key_columns {
        retry_parked_rows(dataflow, id, Retry::All)?;
    }
    Ok(())
}

fn find_replaced_ids(dataflow: &Dataflow, route: RouteIndex) -> Vec<SubscriptionId> {
    dataflow
        .replacements
        .iter()
        .filter(|(_, replacement)| replacement.route == route)
        .map(|(&id, _)| id)
        .collect()
}

fn update_subscription(
    dataflow: &mut Dataflow,
    attachment: Attachment,
    table: &Arc<Table>,
    change: &SchemaChange,
) -> Differences {
    let Attachment { id, kind, fingerprint, .. } = attachment;
    let may_have_stale_schema = adopt_migrated_schemas(dataflow, id, table);
    let writes_table = dataflow.catalog.get_targets_of(id).iter().any(|target| !target.key.is_empty());
    let starts_with_snapshot = dataflow.options.source.starts_with_snapshot;
    let is_changed = matches!(change, SchemaChange::Changed { .. });
    // A feeder stores the contributions even of keyless messages.
    let stores_rows = table.has_fixed_columns || dataflow.subscriptions.get(id).is_feeder();
    let is_multiset = kind.is_upsert() && stores_rows && table.is_keyless();

    let multiset_column_names: Vec<String> =
        table.columns.iter().filter(|_| is_multiset).map(|column| column.name.clone()).collect();

    let subscription = dataflow.subscriptions.edit(id);
    let old_table = subscription.table.replace(Arc::clone(table));
    let keeps_key_types = old_table.as_ref().is_some_and(|old| has_same_key_types(old, table));
    // State format 2 does not store the rows of a keyless table.
    let is_new_multiset =
        is_multiset && !subscription.is_multiset && starts_with_snapshot && !subscription.is_loading();
    let has_new_key_columns = subscription.key_names != table.get_key_names() || is_new_multiset;
    let differences = Differences {
        is_first_in_run: old_table.is_none(),
        is_reactivated: subscription.is_inactive,
        has_new_consumer: subscription.fingerprint != fingerprint || may_have_stale_schema,
        has_new_key_columns,
    };
    let has_new_row_ids = has_new_key_columns
        || (old_table.is_some() && !keeps_key_types)
        || (is_multiset && is_changed)
        || subscription.multiset_column_names != multiset_column_names;
    if has_new_row_ids && !attachment.is_new {
        subscription.add_previous_identity(subscription.get_row_identity());
    }
    for identity in &mut subscription.previous_row_identities {
        identity.is_computable &=
            identity.column_names.iter().all(|name| is_column_unchanged(name, old_table.as_deref(), table));
    }

    subscription.rewrites_after_refresh |=
        writes_table && is_changed && !keeps_key_types && !has_new_key_columns;
    // Invalidate the stored hashes: other rows may have retracted the subscription's documents while it was inactive,
    // and a column that was too narrow for its field may have rounded values.
    if differences.is_reactivated || (may_have_stale_schema && writes_table) {
        subscription.hash_seed += 1;
    }
    subscription.kind = kind;
    subscription.fingerprint = fingerprint;
    subscription.key_names = table.get_key_names();
    subscription.is_multiset = is_multiset;
    subscription.multiset_column_names = multiset_column_names;
    subscription.is_inactive = false;
    subscription.deactivated_at = None;
    differences
}

fn start_initial_load(
    dataflow: &mut Dataflow,
    id: SubscriptionId,
    change: &SchemaChange,
    is_replacement: bool,
) {
    let subscription = dataflow.subscriptions.get(id);
    let needs_all_rows =
        is_replacement || subscription.kind.get_route().is_none() || subscription.is_feeder();
    let needs_load = match change {
        SchemaChange::Unchanged => {
            dataflow.options.source.starts_with_snapshot
                || is_derived(&subscription.table_name)
                || (dataflow.can_reread() && needs_all_rows)
        }
        SchemaChange::Created => false,
        SchemaChange::Changed { .. } => true,
    };
    if needs_load {
        dataflow.subscriptions.edit(id).refresh = Some(Refresh::Scan { after: None, is_initial_load: true });
        dataflow.transaction.save(MetaKey::PartialLoad(id), &());
        dataflow.refreshes.record_start(id, dataflow.transaction.get_time());
    }
}

fn refresh_changed_subscription(dataflow: &mut Dataflow, id: SubscriptionId, reason: &str) {
    let subscription = dataflow.subscriptions.get(id);
    if subscription.kind.is_changelog() && !subscription.is_query_changelog() && !subscription.is_scanning() {
        tracing::info!("{subscription}: {reason}; the events that were already written are unchanged");
        return;
    }
    restart_refresh(dataflow, id, reason);
    if dataflow.subscriptions.get(id).is_scanning() {
        reset_writer_schemas(dataflow, id);
    }
    // The change may have fixed the error that parked the rows.
    dataflow.parked.resume(id);
}
