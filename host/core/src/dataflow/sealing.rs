//! Completes the open transaction, and turns it into a commit.

use std::sync::Arc;

use anyhow::Result;

use super::components::Dataflow;
use super::{batches, lookup_tables, publication, targets};
use crate::commit::Commit;
use crate::ids::SinkIndex;
use crate::sink_handle::SinkHandle;

/// Handles the key changes, missing lookup tables and damaged documents that the routes have reported. Returns whether
/// a lookup table was added or a document was damaged.
pub fn follow_up_routes(dataflow: &mut Dataflow) -> Result<bool> {
    targets::refresh_writers_of_successors(dataflow)?;
    let has_new_tables = lookup_tables::add_coerced_lookup_tables(dataflow)?;
    Ok(targets::rewrite_damaged_documents(dataflow)? || has_new_tables)
}

/// Moves all uncommitted changes into a `Commit`. No commit may be in progress.
pub fn seal_commit(dataflow: &mut Dataflow, loading_sinks: &[SinkIndex]) -> Result<Commit> {
    if dataflow.derived_depth > 0 {
        publication::publish_derived_tables(dataflow)?;
        follow_up_routes(dataflow)?;
        dataflow.sinks.iter_mut().for_each(SinkHandle::flush_events);
        dataflow.subscriptions.save(&mut dataflow.transaction);
    }
    dataflow.derived.save(&mut dataflow.transaction);
    batches::flush_remote_state(dataflow)?;
    dataflow.catalog.save(&mut dataflow.transaction);
    dataflow.dependencies.save(&mut dataflow.transaction)?;
    dataflow.commits.record_start();
    let mut segments =
        Vec::from_iter(dataflow.lookups.take_uncommitted_backlog(dataflow.commits.get_last_started_id()));
    let mut sync_tasks = Vec::new();
    for (index, sink) in dataflow.sinks.iter_mut().enumerate() {
        sink.operations.is_loading = loading_sinks.contains(&SinkIndex(index));
        segments.extend(sink.take_operations());
        sync_tasks.extend(sink.take_sync_task());
    }
    let segments = segments
        .into_iter()
        .map(|(outbox, operations)| (outbox, dataflow.commits.share_operations(operations)))
        .collect();
    Ok(Commit {
        batch: dataflow.transaction.seal(),
        segments,
        sync_tasks,
        catalog: Arc::clone(&dataflow.catalog),
    })
}
