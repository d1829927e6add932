//! Incrementally deletes the stored data of rows that are no longer needed.

use std::time::Duration;

use anyhow::Result;

use super::components::Dataflow;
use crate::derived::is_derived;
use crate::ids::{RouteIndex, SubscriptionId};
use crate::lookup::StoredDependentRow;
use crate::route::EmittedKeys;
use crate::row_id::RowId;
use crate::storage::Keyspace;
use crate::subscription::Subscription;
use crate::{output_index, select_step_size, write_order};

const ROWS_PER_STEP: usize = select_step_size(2000, 3);
/// The retention period for the output entries of a removed route or a dropped table, which may be added again.
pub const INACTIVE_RETENTION: Duration = Duration::from_secs(30 * 24 * 3600);

/// Runs one step of a scheduled cleanup. The lookup backlog must be empty. Returns whether a step ran.
pub fn advance_cleanups(dataflow: &mut Dataflow) -> Result<bool> {
    let Some((id, after)) = dataflow.cleanups.pop_first() else { return Ok(false) };
    let subscription = dataflow.subscriptions.get(id);
    let is_in_use = !subscription.is_inactive
        && dataflow.get_route(subscription).is_none_or(|route| route.chain.has_lookups());
    let last_row = if !is_in_use && subscription.is_lookup_table() {
        remove_lookup_rows(dataflow, id, after.as_deref())?
    } else if !is_in_use {
        remove_dependent_rows(dataflow, id, after.as_deref(), None)?
    } else if subscription.kind.is_changelog() && !subscription.is_scanning() {
        remove_dependent_rows(dataflow, id, after.as_deref(), Some(subscription.epoch))?
    } else {
        None
    };
    if let Some(row) = last_row {
        dataflow.cleanups.insert(id, Some(row.get_row_key().to_vec()));
    }
    Ok(true)
}

/// Removes one page of a lookup table's rows. Returns the last row of the page.
fn remove_lookup_rows(
    dataflow: &mut Dataflow,
    id: SubscriptionId,
    after: Option<&[u8]>,
) -> Result<Option<RowId>> {
    let mut rows = output_index::read_entry_page(&dataflow.transaction, id, after, ROWS_PER_STEP)?;
    for row in &rows {
        dataflow.lookups.remove_row(&mut dataflow.transaction, dataflow.subscriptions.get(id), row)?;
    }
    Ok(rows.pop())
}

/// Removes one page of dependent rows, except those of `live_epoch`. Returns the last row of the page.
fn remove_dependent_rows(
    dataflow: &mut Dataflow,
    id: SubscriptionId,
    after: Option<&[u8]>,
    live_epoch: Option<u32>,
) -> Result<Option<RowId>> {
    let mut rows = StoredDependentRow::read_page(&dataflow.transaction, id, after, ROWS_PER_STEP)?;
    for (row, stored) in &rows {
        if stored.decode()?.map(|dependent| dependent.epoch) != live_epoch {
            dataflow.dependencies.remove_row(&mut dataflow.transaction, row)?;
        }
    }
    Ok(rows.pop().map(|(row, _)| row))
}

/// Deletes the stored data of subscriptions that are in `Dataflow::expired_ids`, or have been inactive for
/// `INACTIVE_RETENTION`.
#[derive(Default)]
pub struct InactiveCollector {
    next_search: crate::time::Timestamp,
    /// The subscription that is being collected, with the last row key that was removed.
    current: Option<(SubscriptionId, Option<Vec<u8>>)>,
}

impl InactiveCollector {
    /// Runs one collection step. Returns whether a step ran.
    pub fn advance(&mut self, dataflow: &mut Dataflow) -> Result<bool> {
        let now = dataflow.get_time();
        let is_expired = |id: SubscriptionId| {
            let subscription = dataflow.subscriptions.get(id);
            // The contributions of a dropped table stay until the table is created again, or its feeder is removed.
            let has_outlived_retention =
                |since| !subscription.is_feeder() && now.duration_since(since) >= INACTIVE_RETENTION;
            dataflow.expired_ids.contains(&id)
                || subscription.deactivated_at.is_some_and(has_outlived_retention)
        };
        if self.current.is_none() {
            self.current = dataflow.expired_ids.first().map(|&id| (id, None));
        }
        if self.current.is_none() && now >= self.next_search {
            let mut ids = dataflow
                .subscriptions
                .iter_all()
                .filter(|subscription| !subscription.is_lookup_table())
                .map(|subscription| subscription.id);
            self.current = ids.find(|&id| is_expired(id)).map(|id| (id, None));
            if self.current.is_none() {
                self.next_search = now + Duration::from_secs(3600);
            }
        }
        let Some((id, after)) = self.current.take().filter(|(id, _)| is_expired(*id)) else {
            return Ok(!dataflow.expired_ids.is_empty());
        };

        let rows = output_index::read_entry_page(&dataflow.transaction, id, after.as_deref(), ROWS_PER_STEP)?;
        for row in &rows {
            remove_outputs(dataflow, row)?;
        }
        let mut removed_count = rows.len();
        // Plugin state is retained, with the replay records that identify the rows applied to it.
        for keyspace in [Keyspace::LastImages, Keyspace::RowCounts] {
            removed_count +=
                dataflow.transaction.remove_first(keyspace, &id.0.to_be_bytes(), ROWS_PER_STEP)?;
        }
        let subscription = dataflow.subscriptions.get(id);
        if is_last_of_query(dataflow, subscription) {
            removed_count +=
                EmittedKeys::new(subscription).remove_page(&mut dataflow.transaction, ROWS_PER_STEP)?;
        }
        if removed_count > 0 {
            self.current = Some((id, rows.last().map(|row| row.get_row_key().to_vec()).or(after)));
        } else {
            dataflow.parked.unpark_all(&mut dataflow.transaction, id)?;
            dataflow.reread_queue.clear(&mut dataflow.transaction, id)?;
            dataflow.subscriptions.edit(id).deactivated_at = None;
            if dataflow.expired_ids.remove(&id) {
                dataflow.progress.restart();
            }
        }
        Ok(true)
    }
}

/// Whether `subscription` has read a derived table, and no route or retained subscription of its consumer does.
fn is_last_of_query(dataflow: &Dataflow, subscription: &Subscription) -> bool {
    let is_current_query = |route: RouteIndex| {
        dataflow.routes[route].settings.reads_derived_table()
            && dataflow.get_consumer(route) == subscription.consumer
    };
    let is_retained_version = |other: &Subscription| {
        other.id != subscription.id
            && other.consumer == subscription.consumer
            && other.deactivated_at.is_some()
            && is_derived(&other.table_name)
    };
    is_derived(&subscription.table_name)
        && !(0..dataflow.routes.len()).map(RouteIndex).any(is_current_query)
        && !dataflow.subscriptions.iter_all().any(is_retained_version)
}

fn remove_outputs(dataflow: &mut Dataflow, row: &RowId) -> Result<()> {
    let Dataflow { transaction, catalog, subscriptions, derived, .. } = dataflow;
    let subscription = subscriptions.get(row.get_subscription());
    let has_targets = subscription.get_route_name().is_some();
    let stored = output_index::get_entry(transaction, row)?;
    let outputs = stored.decode()?.unwrap_or_default().outputs;
    output_index::remove_entry(transaction, row);
    if let table @ Some(_) = subscription.consumer.get_derived_table() {
        let contributions = output_index::iter_keys(&outputs);
        return derived.replace_contributions(transaction, table, row, contributions, std::iter::empty());
    }
    for output in &outputs {
        output_index::remove_producer(transaction, &output.address, row);
        if has_targets
            && output_index::find_producer(transaction, &output.address, 1, |_| Ok(true))?.is_none()
        {
            write_order::forget_address(
                transaction,
                row.get_subscription(),
                &catalog.get_target(output.address.target),
                &output.address,
            )?;
        }
    }
    Ok(())
}
