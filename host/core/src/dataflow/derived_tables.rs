//! Orders the derived tables, and decides when their groups may be published.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::components::Dataflow;
use crate::derived::{DerivedTable, FEEDER_IN_GROUP, TableState, is_derived};
use crate::ids::{DerivedTableId, RouteIndex};
use crate::record::TableName;
use crate::route::{LoadedRoute, Route};
use crate::subscription::{Refresh, Subscription};

/// Yields the derived tables that `route` reads, as its own table or in a lookup.
fn iter_derived_inputs(route: &LoadedRoute) -> impl Iterator<Item = TableName> {
    let lookup_tables =
        route.chain.get_lookups().iter().map(|(declaration, _)| TableName::parse(&declaration.table));
    lookup_tables.chain([route.settings.tables.qualified_name.clone()]).filter(is_derived)
}

/// Installs the derived tables of `routes`, each after the tables that its feeders read.
pub fn install_derived_tables(dataflow: &mut Dataflow, routes: &[LoadedRoute]) -> Result<()> {
    let mut ordered: Vec<Arc<DerivedTable>> = Vec::new();
    let mut blocked: Vec<&LoadedRoute> = routes.iter().collect();
    dataflow.derived_depth = 0;
    loop {
        blocked.retain(|route| {
            iter_derived_inputs(route).any(|name| ordered.iter().all(|table| table.table.name != name))
        });
        let earlier_count = ordered.len();
        for route in routes {
            let Some(table) = &route.settings.derived_table else { continue };
            ensure!(
                !dataflow.options.source.is_shared,
                "route `{}` {FEEDER_IN_GROUP}",
                route.settings.get_display_name()
            );
            let name = &table.table.name;
            if ordered.iter().all(|other| other.table.name != *name)
                && blocked.iter().all(|other| other.settings.get_derived_table_name() != Some(name))
            {
                ordered.push(Arc::clone(table));
            }
        }
        if ordered.len() == earlier_count {
            break;
        }
        dataflow.derived_depth += 1;
    }
    if let Some(route) = blocked.first() {
        bail!(
            "route `{}` reads a derived table that has no feeder, or that depends on itself",
            route.settings.name
        );
    }
    dataflow.derived.set_tables(&mut dataflow.transaction, ordered)
}

pub fn iter_feeders<'a>(
    dataflow: &'a Dataflow,
    table: &'a TableState,
) -> impl Iterator<Item = (RouteIndex, &'a Route)> {
    let routes = dataflow.routes.iter().enumerate().map(|(index, route)| (RouteIndex(index), route));
    routes.filter(|(_, route)| route.settings.get_derived_table_name() == Some(&table.definition.table.name))
}

/// Whether the source lacks the table that `feeder` names.
pub fn is_table_missing(dataflow: &Dataflow, feeder: RouteIndex) -> bool {
    dataflow.can_reread()
        && dataflow.routes[feeder].settings.tables.is_exact()
        && dataflow.subscriptions.iter_route(feeder).next().is_none()
}

/// Whether the subscription's contributions are a mixture that the source never had: some rows are missing, are
/// counted under two ids, or are being subtracted after a TRUNCATE.
fn has_partial_contributions(dataflow: &Dataflow, route: &Route, subscription: &Subscription) -> bool {
    let is_rereading_messages = !dataflow.can_reread_table(&subscription.table_name)
        && !dataflow.source.is_caught_up
        && matches!(subscription.refresh, Some(Refresh::Count { .. }));
    route.is_waiting_for_lookups(subscription)
        || route.chain.has_missing_tables()
        || subscription.is_loading()
        || subscription.is_retracting()
        || (subscription.refresh.is_some() && !subscription.previous_row_identities.is_empty())
        || is_rereading_messages
}

/// Whether `feeder` has evaluated every row of its tables once.
fn has_finished_first_load(dataflow: &Dataflow, feeder: RouteIndex) -> bool {
    let tables = &dataflow.routes[feeder].settings.tables;
    let is_finished = |subscription: &Subscription| {
        subscription.refresh.is_none()
            && subscription.table.is_some()
            && !dataflow.spool.contains(subscription.id)
            && !dataflow.reread_queue.has_entries(subscription.id)
    };
    !is_table_missing(dataflow, feeder)
        && !dataflow.source.unreadable_tables.keys().any(|table| tables.matches(table))
        && dataflow.subscriptions.iter_route(feeder).all(is_finished)
}

/// Whether the first publication waits until the source has caught up. A message source's backlog is its first load.
/// A query with a lookup of a derived table does not wait for that backlog, because it would spool all of it.
fn waits_for_backlog(dataflow: &Dataflow, feeder: &Route) -> bool {
    let looks_up_derived_table = |route: &Route| {
        route.settings.owner == feeder.settings.owner
            && route
                .chain
                .get_lookups()
                .iter()
                .any(|(declaration, _)| is_derived(&TableName::parse(&declaration.table)))
    };
    !dataflow.source.is_caught_up
        && (dataflow.can_reread() || !dataflow.routes.iter().any(looks_up_derived_table))
}

/// Whether the contributions of a removed feeder are being subtracted from `table`.
fn has_removed_feeder(dataflow: &Dataflow, table: &TableState) -> bool {
    let mut subscriptions = dataflow.expired_ids.iter().map(|&id| dataflow.subscriptions.get(id));
    subscriptions.any(|subscription| subscription.consumer.get_derived_table() == Some(table.metadata.id))
}

pub fn is_subtracting_feeders(dataflow: &Dataflow) -> bool {
    dataflow.derived.iter().any(|table| has_removed_feeder(dataflow, table))
}

/// Whether the table's groups are complete, so that consumers may see them.
pub fn is_publishable(dataflow: &Dataflow, table: &TableState) -> bool {
    let is_complete = |(index, feeder): (RouteIndex, &Route)| {
        let mut subscriptions = dataflow.subscriptions.iter_route(index);
        if table.metadata.is_loaded {
            return !subscriptions
                .any(|subscription| has_partial_contributions(dataflow, feeder, subscription));
        }
        if waits_for_backlog(dataflow, feeder) {
            return false;
        }
        // The messages of a backlog that is not awaited are changes to an empty table.
        !dataflow.source.is_caught_up
            || (has_finished_first_load(dataflow, index)
                && !subscriptions
                    .any(|subscription| has_partial_contributions(dataflow, feeder, subscription)))
    };
    !dataflow.source.awaits_schemas
        && !has_removed_feeder(dataflow, table)
        && iter_feeders(dataflow, table).all(is_complete)
}

/// Whether the next commit should publish `table`.
fn needs_publication(dataflow: &Dataflow, table: &TableState) -> bool {
    (table.has_unpublished_groups() || !table.metadata.is_loaded) && is_publishable(dataflow, table)
}

pub fn has_publication_work(dataflow: &Dataflow) -> bool {
    dataflow.derived.iter().any(|table| needs_publication(dataflow, table))
}

/// Returns each table that needs a publication, with the pass count at which its changed groups are published.
pub fn get_publishing_passes(dataflow: &Dataflow) -> Vec<(DerivedTableId, u64)> {
    let tables = dataflow.derived.iter().filter(|table| needs_publication(dataflow, table));
    tables.map(|table| (table.metadata.id, table.get_publishing_pass())).collect()
}

/// Whether each table has reached its pass count in `passes`, or needs no publication.
pub fn has_published(dataflow: &Dataflow, passes: &[(DerivedTableId, u64)]) -> bool {
    passes.iter().all(|&(id, pass_count)| {
        dataflow
            .derived
            .get(id)
            .is_none_or(|table| table.get_pass_count() >= pass_count || !needs_publication(dataflow, table))
    })
}
