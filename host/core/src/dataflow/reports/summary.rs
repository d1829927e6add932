//! Summarizes the routes' subscriptions, for the comparison of targets with the source.

use anyhow::Result;

use crate::dataflow::components::Dataflow;
use crate::ids::{RouteIndex, SubscriptionId};
use crate::record::TableName;
use crate::transform::HiddenFields;

/// A summary of one route's subscription to one table, for `verify`.
pub struct SubscriptionSummary {
    pub id: SubscriptionId,
    /// The route or, for a feeder, its owner.
    pub route: RouteIndex,
    pub is_feeder: bool,
    pub table: TableName,
    pub has_output_index: bool,
    pub depends_on_history: bool,
    pub hidden_fields: HiddenFields,
    pub may_mask_key: bool,
    /// Whether the subscription is paused, for example by the limit on parked rows.
    pub is_paused: bool,
    /// Each parked row, with the reason.
    pub rejected_rows: Vec<String>,
}

pub fn summarize_subscriptions(dataflow: &Dataflow) -> Result<Vec<SubscriptionSummary>> {
    let Dataflow { subscriptions, routes, parked, transaction, .. } = dataflow;
    let summarize = |(id, route): (SubscriptionId, RouteIndex)| {
        let subscription = subscriptions.get(id);
        let privacy = routes[route].chain.get_privacy();
        Ok(SubscriptionSummary {
            id,
            route: dataflow.get_owner(route),
            is_feeder: subscription.is_feeder(),
            table: subscription.table_name.clone(),
            has_output_index: subscription.has_output_index(),
            depends_on_history: routes[route].chain.depends_on_history(),
            may_mask_key: privacy.may_mask_key(&subscription.key_names),
            hidden_fields: privacy.hidden_fields.clone(),
            is_paused: parked.is_paused(id),
            rejected_rows: parked
                .read_rows(transaction, id)?
                .iter()
                .map(|(_, row)| format!("{}: {}", row.description, row.reason))
                .collect(),
        })
    };
    subscriptions.get_routed_ids().into_iter().map(summarize).collect()
}
