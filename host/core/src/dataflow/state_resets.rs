//! Rebuilds a route's plugin state when its rows lose their ids during the initial load.
//!
//! After a key column is dropped or changes its type, the rows that have updated the state are indistinguishable from
//! the unread rows. The state is therefore cleared, and the refresh applies every row, as in a new initial load.

use anyhow::Result;

use super::components::Dataflow;
use crate::ids::SubscriptionId;
use crate::state::StateScope;
use crate::storage::MetaKey;
use crate::subscription::{Consumer, Subscription};
use crate::write_order;

/// Clears the plugin state if the subscription's load is partial, and an earlier id of its rows is not computable. Call
/// it after a schema change, before the refresh restarts.
pub fn reset_partial_state(dataflow: &mut Dataflow, id: SubscriptionId) -> Result<()> {
    let subscription = dataflow.subscriptions.get(id);
    let Consumer::Route { name, .. } = &subscription.consumer else { return Ok(()) };
    let has_lost_ids =
        subscription.previous_row_identities.iter().any(|identity| identity.hides_applied_rows());
    let Some(route) = dataflow.get_route(subscription).filter(|route| route.chain.may_use_state()) else {
        return Ok(());
    };
    if !has_lost_ids
        || !subscription.kind.is_upsert()
        || dataflow.transaction.load::<()>(MetaKey::PartialLoad(id))?.is_none()
    {
        return Ok(());
    }
    let is_stateful = route.chain.is_stateful();
    let shares_state = |other: &Subscription| other.id != id && other.get_route_name() == Some(name);
    if dataflow.options.remote_state.is_some() || dataflow.subscriptions.iter_all().any(shares_state) {
        if is_stateful {
            tracing::warn!(
                "{subscription}: a key column changed during the initial load, and the plugin state is shared, so the unread rows \
                 do not update it\n  fix: give the route a new `name`, which starts with an empty state"
            );
        }
        return Ok(());
    }
    if is_stateful {
        tracing::info!(
            "{subscription}: a key column changed during the initial load; rebuilding the plugin state"
        );
    }

    StateScope::for_route(name).clear_values(&mut dataflow.transaction)?;
    write_order::clear_retained_rows_of(&mut dataflow.transaction, id)?;
    // The refresh covers the spooled changes and the parked rows.
    dataflow.spool.clear(&mut dataflow.transaction, id);
    dataflow.parked.unpark_all(&mut dataflow.transaction, id)?;
    let sequence = dataflow.transaction.next_sequence();
    for identity in &mut dataflow.subscriptions.edit(id).previous_row_identities {
        identity.state_reset_sequence = Some(sequence);
    }
    Ok(())
}
