//! Handles the `SinkEvent`s from delivery.

use std::time::Duration;

use anyhow::Result;

use super::components::Dataflow;
use super::reevaluation::{Retry, resume_subscription, retry_parked_rows};
use super::reports::describe_lost_rows;
use super::restores::{check_run_token, finish_listing, handle_listed_addresses};
use super::targets::{advance_schema, complete_schema, refill_target, requeue_shared_keys, save_catalog};
use crate::error::lock;
use crate::ids::{SinkIndex, TargetId};
use crate::outbox::Operation;
use crate::route;
use crate::sample::Sample;
use crate::sink::{EndedRebuild, SinkEvent, TargetInspection};
use crate::storage::decode;
use crate::subscription::SubscriptionKind;
use crate::transform::{Rejection, RejectionOrigin};

const REPLENISH_INTERVAL: Duration = Duration::from_secs(5);

pub fn apply_sink_event(dataflow: &mut Dataflow, sink: SinkIndex, event: SinkEvent) -> Result<()> {
    match event {
        SinkEvent::Prepared { target, inspection, has_lost_rows } => {
            advance_schema(dataflow, &target, &inspection);
            if has_lost_rows {
                record_lost_rows(dataflow, target.id);
            }
            apply_inspection(dataflow, target.id, inspection)?;
        }
        SinkEvent::LostRows { target } => {
            record_lost_rows(dataflow, target);
            refill_target(dataflow, target, "has lost over half of its rows")?;
        }
        SinkEvent::StaleTarget { target } => {
            dataflow.catalog.supersede(target);
            record_lost_rows(dataflow, target);
            refill_target(dataflow, target, "was deleted, or its key has changed")?;
        }
        SinkEvent::Listed { target, addresses } => handle_listed_addresses(dataflow, target, &addresses)?,
        SinkEvent::BarrierPassed { target, token } => {
            for id in complete_schema(dataflow, target, token) {
                retry_parked_rows(dataflow, id, Retry::All)?;
            }
            finish_listing(dataflow, target, token);
        }
        SinkEvent::Rejected(rejections) => {
            for (encoded, reason) in rejections {
                park_rejected_operation(dataflow, &decode(&encoded)?, &reason)?;
            }
        }
        SinkEvent::Diverted { queue, batch } => {
            dataflow.sinks[sink].divert(&mut dataflow.transaction, queue, &batch)?
        }
        SinkEvent::Delivered { queue, segments, sample_changes } => {
            queue.outbox.remove(&segments, &mut dataflow.transaction);
            let sink = &mut dataflow.sinks[sink];
            sink.shrunk_samples.extend(sample_changes.get_shrunk_targets());
            sample_changes.save(&mut dataflow.transaction);
            // One commit moves diverted operations from the main queue to their side queue.
            if queue.isolated_target.is_none() && sink.complete_diversions() {
                sink.last_diverting_commit = dataflow.commits.force_commit();
            }
        }
        SinkEvent::Abandoned { queue, reason } => dataflow.sinks[sink].abandon_queue(&queue, reason),
    }
    Ok(())
}

fn park_rejected_operation(dataflow: &mut Dataflow, operation: &Operation<'_>, reason: &str) -> Result<()> {
    let subscription = dataflow.subscriptions.get(operation.subscription);
    // An inactive subscription rewrites all its documents when it is reactivated.
    let (SubscriptionKind::Upsert(route), false) = (subscription.kind, subscription.is_inactive) else {
        return Ok(());
    };
    let rejection =
        Rejection { reason: format!("the sink rejected it: {reason}"), origin: RejectionOrigin::Sink };
    route::handle_rejected_operation(
        &mut dataflow.make_upsert_evaluator(operation.subscription, route),
        operation,
        rejection,
    )
}

fn apply_inspection(dataflow: &mut Dataflow, id: TargetId, inspection: TargetInspection) -> Result<()> {
    let target = dataflow.catalog.get_target(id);
    if let Some(ended) = inspection
        .ended_rebuild
        .filter(|ended| target.rebuild.as_ref().is_some_and(|rebuild| rebuild.index == ended.index))
    {
        end_rebuild(dataflow, id, ended)?;
    }
    if target.location != inspection.location {
        for alias_id in dataflow.catalog.set_location(id, inspection.location) {
            requeue_shared_keys(dataflow, id, alias_id)?;
        }
        save_catalog(dataflow);
    }
    let target_state = dataflow.targets.entry(id).or_default();
    if let Some(problem) = inspection
        .schema_problem
        .as_ref()
        .filter(|_| target_state.schema_problem != inspection.schema_problem)
    {
        tracing::error!("{problem}");
    }
    target_state.schema_problem = inspection.schema_problem;
    if inspection.is_altered {
        for writer in dataflow.get_active_writers(&target) {
            resume_subscription(dataflow, writer)?;
        }
    }
    if let Some(run_token) = inspection.run_token {
        check_run_token(dataflow, id, run_token)?;
    }

    let is_just_created = inspection.previous_identity.as_ref().is_some_and(String::is_empty);
    match &target.identity {
        Some(known) if *known == inspection.identity && !is_just_created => {
            if target.is_created == inspection.is_created && !target.is_unmarked {
                return Ok(());
            }
        }
        Some(known) if Some(known) != inspection.previous_identity.as_ref() => {
            refill_target(dataflow, id, "was re-created or altered")?
        }
        None if inspection.has_contents && !target.is_rekeying && !dataflow.options.source.is_shared => {
            tracing::warn!(
                "{} already contains data; rowmill overwrites the keys that the source rows produce, and keeps the rest",
                target.name
            );
        }
        Some(_) | None => {}
    }
    dataflow.catalog.edit(id, |target| {
        target.identity = Some(inspection.identity);
        target.is_created = inspection.is_created;
        target.is_unmarked = false;
    });
    save_catalog(dataflow);
    Ok(())
}

fn end_rebuild(dataflow: &mut Dataflow, id: TargetId, ended: EndedRebuild) -> Result<()> {
    let target = dataflow.catalog.edit(id, |target| target.rebuild = None);
    save_catalog(dataflow);
    let Some(error) = ended.error else { return Ok(()) };
    tracing::error!(
        index = target.name,
        new_index = ended.index,
        error,
        "the rebuild has ended without a swap"
    );
    dataflow.targets.entry(id).or_default().rebuild_error = Some(error);
    // While the new index was being filled, rows that the old index rejected were not parked.
    refill_target(dataflow, id, "was not replaced")
}

/// Records a persistent fault on the target, if a refill cannot restore the rows of every writer.
fn record_lost_rows(dataflow: &mut Dataflow, id: TargetId) {
    let target = dataflow.catalog.get_target(id);
    if !dataflow.can_reread()
        && dataflow
            .get_active_writers(&target)
            .iter()
            .any(|&writer| !dataflow.subscriptions.get(writer).has_output_index())
    {
        tracing::error!("{}", describe_lost_rows(&target));
        dataflow.catalog.edit(id, |target| target.has_lost_rows = true);
        save_catalog(dataflow);
    }
}

/// Refills the samples that deletes have made too small to detect lost rows. The addresses come from the output index,
/// which matches a sink's targets exactly while the sink has no pending operations.
pub fn replenish_samples(dataflow: &mut Dataflow) -> Result<()> {
    let now = dataflow.get_time();
    for index in (0..dataflow.sinks.len()).map(SinkIndex) {
        let sink = &mut dataflow.sinks[index];
        let is_due = dataflow.options.is_once
            || sink.replenished_at.is_none_or(|time| now.duration_since(time) >= REPLENISH_INTERVAL);
        // The operations of a commit in progress are not in the outbox yet.
        if sink.shrunk_samples.is_empty()
            || !is_due
            || sink.get_pending_operation_count() + sink.get_side_queue_operation_count() > 0
            || dataflow.commits.is_in_progress()
        {
            continue;
        }
        sink.replenished_at = Some(now);
        for id in std::mem::take(&mut sink.shrunk_samples) {
            let target = dataflow.catalog.get_target(id);
            if dataflow
                .get_active_writers(&target)
                .iter()
                .any(|&writer| dataflow.subscriptions.get(writer).needs_refresh())
            {
                dataflow.sinks[index].shrunk_samples.insert(id);
                continue;
            }
            let mut sample = Sample::load(&dataflow.transaction, id)?;
            if sample.is_depleted() && dataflow.is_in_use(&target) {
                sample.replenish(id, &mut dataflow.transaction)?;
                lock(dataflow.sinks[index].get_replenished_samples()).insert(id, sample);
            }
        }
    }
    Ok(())
}
