//! Repairs a target that is ahead of the state, because the state directory was restored from a backup.
//!
//! Each run stores a token in the targets that it writes to. A token that is not in the state belongs to a *lost run*.
//! The target is refilled, and then listed: a document that no row produces is deleted if the lost run provably wrote
//! it, and reported if its writer is unknown.
//!
//! A backup that is taken during a run has that run's token, so a write is followed by a new token within a minute,
//! or at a clean shutdown. Until then, such a backup is indistinguishable from the state after a crash.
//! After a crash, re-evaluated rows are therefore written
//! regardless of their hashes, until the sinks have caught up with the source.

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::components::{Dataflow, OrphanSearch};
use super::targets::{refill_target, save_catalog, send_barrier};
use crate::catalog::{Restore, Target};
use crate::ids::{SubscriptionId, TargetId};
use crate::outbox::{Address, Operation};
use crate::output_index;
use crate::sink::{Authorship, ListedAddress};

/// The maximum number of documents of unknown authorship that one listing records.
const MAX_UNPROVEN_KEYS: usize = 100_000;

/// Starts to repair the target if `run_token`, which the sink read from the target, belongs to a lost run.
pub fn check_run_token(dataflow: &mut Dataflow, id: TargetId, run_token: u64) -> Result<()> {
    let target = dataflow.catalog.get_target(id);
    if !dataflow.catalog.is_lost_run(&target, run_token)
        || target.restore.as_ref().is_some_and(|restore| restore.lost_run_token == run_token)
    {
        return Ok(());
    }
    tracing::warn!(
        target_name = target.name,
        "the target is ahead of the state directory, which must have been restored; writing every row again"
    );
    let restore = Restore {
        lost_run_token: run_token,
        last_known_token: dataflow.catalog.get_run_token_before(run_token),
        listing_token: None,
    };
    dataflow.catalog.edit(id, |target| target.restore = Some(restore));
    dataflow.targets.entry(id).or_default().orphan_search = OrphanSearch::NotStarted;
    refill_target(dataflow, id, "is ahead of the state directory")
}

/// Starts the listing of each restored target whose refill is complete. Returns whether there was one.
pub fn start_listings(dataflow: &mut Dataflow) -> bool {
    if !dataflow.source.is_caught_up || !dataflow.catalog.may_have_restores() {
        return false;
    }
    let mut has_started = false;
    for target in dataflow.catalog.get_restored_targets() {
        let writers = dataflow.get_active_writers(&target);
        let is_busy = |&id: &SubscriptionId| {
            dataflow.subscriptions.get(id).needs_refresh() || dataflow.spool.contains(id)
        };
        let is_started = dataflow
            .targets
            .get(&target.id)
            .is_some_and(|target_state| !matches!(target_state.orphan_search, OrphanSearch::NotStarted));
        if is_started || !dataflow.is_in_use(&target) || writers.iter().any(is_busy) {
            continue;
        }
        has_started = true;
        if writers.iter().all(|&id| produces_all_its_documents(dataflow, id)) {
            start_listing(dataflow, &target, Vec::new());
        } else {
            end_restore(dataflow, target.id);
        }
    }
    has_started
}

/// Whether the subscription's documents never remain after their rows are deleted. If they can, the repair relies only
/// on the replay of the source's log.
fn produces_all_its_documents(dataflow: &Dataflow, id: SubscriptionId) -> bool {
    let subscription = dataflow.subscriptions.get(id);
    subscription.has_output_index()
        && dataflow.get_route(subscription).is_some_and(|route| !route.chain.depends_on_history())
}

fn set_listing_token(dataflow: &mut Dataflow, id: TargetId, token: Option<u64>) {
    dataflow.catalog.edit(id, |target| {
        if let Some(restore) = &mut target.restore {
            restore.listing_token = token;
        }
    });
    save_catalog(dataflow);
}

fn start_listing(dataflow: &mut Dataflow, target: &Target, previous: Vec<u64>) {
    let token = send_barrier(dataflow, target);
    set_listing_token(dataflow, target.id, Some(token));
    dataflow.targets.entry(target.id).or_default().orphan_search =
        OrphanSearch::Listing { found: Vec::new(), previous };
}

pub fn handle_listed_addresses(
    dataflow: &mut Dataflow,
    id: TargetId,
    addresses: &[ListedAddress],
) -> Result<()> {
    let target = dataflow.catalog.get_target(id);
    let Dataflow { transaction, targets, sinks, .. } = dataflow;
    let OrphanSearch::Listing { found, .. } = &mut targets.entry(id).or_default().orphan_search else {
        return Ok(());
    };
    let (Some(sink), Some(writer)) =
        (sinks.iter_mut().find(|sink| sink.key == target.sink), target.writers.first())
    else {
        return Ok(());
    };
    for listed in addresses.iter().filter(|listed| listed.authorship != Authorship::Other) {
        let address =
            Address { routing: listed.routing.as_deref(), ..Address::for_document(id, &listed.key) };
        let mut is_produced = false;
        for alias in target.iter_aliases(address) {
            is_produced |= !output_index::get_document_producers(transaction, &alias)?.is_empty();
        }
        if is_produced {
            continue;
        }
        if listed.authorship == Authorship::LostRun {
            sink.operations.push(&Operation::without_row(writer.subscription, address, None));
        } else if found.len() < MAX_UNPROVEN_KEYS {
            found.push(xxh3_64(&listed.key));
        }
    }
    Ok(())
}

/// Evaluates the listing that ends at the barrier with `token`. Call it when the target has passed that barrier.
pub fn finish_listing(dataflow: &mut Dataflow, id: TargetId, token: u64) {
    let target = dataflow.catalog.get_target(id);
    let search = &mut dataflow.targets.entry(id).or_default().orphan_search;
    if matches!(*search, OrphanSearch::Deleting(expected) if token >= expected) {
        return end_restore(dataflow, id);
    }
    if !target.restore.as_ref().is_some_and(|restore| restore.is_listed_at(token)) {
        return;
    }
    let OrphanSearch::Listing { found, previous } = search else { return };
    let mut found = std::mem::take(found);
    found.sort_unstable();
    // A document's delete may still be pending, so count only the documents in two consecutive listings.
    let unproven_count = found.iter().filter(|key| previous.binary_search(key).is_ok()).count();
    if found.is_empty() || (unproven_count == 0 && !previous.is_empty()) {
        // The lost run's token stays in the target until the deletes are delivered, in case the state is restored again.
        set_listing_token(dataflow, id, None);
        let token = send_barrier(dataflow, &target);
        dataflow.targets.entry(id).or_default().orphan_search = OrphanSearch::Deleting(token);
    } else if unproven_count == 0 {
        start_listing(dataflow, &target, found);
    } else {
        *search = OrphanSearch::Unproven(unproven_count);
        tracing::error!("{}", super::reports::describe_unproven_documents(&target, unproven_count));
    }
}

/// Lists the target again, after a repair may have deleted its documents of unknown authorship.
pub fn restart_orphan_search(dataflow: &mut Dataflow, id: TargetId) {
    if let Some(target_state) = dataflow.targets.get_mut(&id)
        && matches!(target_state.orphan_search, OrphanSearch::Unproven(_))
    {
        target_state.orphan_search = OrphanSearch::NotStarted;
    }
}

/// Accepts the documents of unknown authorship that listings have found, in this run or an earlier one.
pub fn confirm_restores(dataflow: &mut Dataflow) {
    for target in dataflow.catalog.get_restored_targets() {
        if target.restore.as_ref().is_some_and(|restore| restore.listing_token.is_some()) {
            end_restore(dataflow, target.id);
        }
    }
}

fn end_restore(dataflow: &mut Dataflow, id: TargetId) {
    dataflow.catalog.edit(id, |target| {
        target.accepted_run_token = target.restore.take().map(|restore| restore.lost_run_token)
    });
    save_catalog(dataflow);
    dataflow.targets.entry(id).or_default().orphan_search = OrphanSearch::NotStarted;
}
