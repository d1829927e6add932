//! Commit scheduling and execution.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::catalog::TargetCatalog;
use crate::ids::CommitId;
use crate::outbox::{OperationBuffer, Outbox};
use crate::sink::SyncTask;
use crate::storage::WriteBatch;
use crate::time::Timestamp;

/// The engine stops accepting batches once the open transaction has this size.
pub const MAX_TRANSACTION_BYTES: usize = 2560 << 10;
/// The commit delay of a transaction with operations, while the engine is busy.
const OPERATION_LINGER: Duration = Duration::from_millis(150);
/// The commit delay of a transaction without operations. If a crash loses it, its input is processed again.
const STATE_LINGER: Duration = Duration::from_millis(250);

pub struct Commit {
    pub(crate) batch: WriteBatch,
    pub(crate) segments: Vec<(Arc<Outbox>, Arc<OperationBuffer>)>,
    pub(crate) sync_tasks: Vec<SyncTask>,
    pub(crate) catalog: Arc<TargetCatalog>,
}

impl Commit {
    /// Persists the state changes and the operations atomically, then publishes the operations to the outboxes. This
    /// call blocks, so the driver runs it on another thread, and then sends `Input::Committed`.
    pub fn execute(self) -> Result<()> {
        // Events must be durable before the source position that follows them.
        for task in self.sync_tasks {
            task()?;
        }
        let mut mutations = Vec::new();
        let mut written = Vec::new();
        for (outbox, operations) in self.segments {
            written.push((outbox.write_segment(&operations, &mut mutations)?, operations.is_loading, outbox));
        }
        self.batch.commit_with(mutations)?;
        self.catalog.confirm_run_token();
        for (segment, is_loading, outbox) in written {
            // Delivery must see a load's first segment after the flag is set, and its last before it is cleared.
            if is_loading {
                outbox.set_loading(true);
            }
            outbox.publish(segment);
            outbox.set_loading(is_loading);
        }
        Ok(())
    }
}

/// The size of the uncommitted changes.
#[derive(Clone, Copy)]
pub struct UncommittedSize {
    pub operation_bytes: usize,
    pub total_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum EngineActivity {
    /// More input or background work is pending.
    Busy,
    Idle,
    /// The run ends once everything is committed and delivered.
    Finishing,
}

/// Decides when to commit. At most one commit is in progress.
#[derive(Default)]
pub struct CommitCoordinator {
    last_started_id: CommitId,
    last_completed_id: CommitId,
    /// The time of the open transaction's first change.
    open_since: Option<Timestamp>,
    is_forced: bool,
    /// The operations of the commit in progress. This reference makes the engine's thread free them, because the
    /// allocator cannot reuse a large buffer promptly if a thread other than the allocating one frees it.
    committing_operations: Vec<Arc<OperationBuffer>>,
}

impl CommitCoordinator {
    pub fn is_in_progress(&self) -> bool {
        self.last_completed_id < self.last_started_id
    }

    /// Whether no commit is in progress, and the last call of `get_due_time` found nothing to commit.
    pub fn is_idle(&self) -> bool {
        !self.is_in_progress() && self.open_since.is_none() && !self.is_forced
    }

    /// Makes the next commit due immediately, and returns its id.
    pub fn force_commit(&mut self) -> CommitId {
        self.is_forced = true;
        self.get_next_id()
    }

    pub fn get_next_id(&self) -> CommitId {
        CommitId(self.last_started_id.0 + 1)
    }

    pub fn get_last_started_id(&self) -> CommitId {
        self.last_started_id
    }

    pub fn has_completed(&self, id: CommitId) -> bool {
        self.last_completed_id >= id
    }

    /// Returns the time at which the next commit should start, or `None` if there is nothing to commit.
    pub fn get_due_time(
        &mut self,
        now: Timestamp,
        work: UncommittedSize,
        activity: EngineActivity,
    ) -> Option<Timestamp> {
        if self.is_forced || work.total_bytes >= MAX_TRANSACTION_BYTES {
            return Some(now);
        }
        if work.total_bytes == 0 {
            return None;
        }
        let open_since = *self.open_since.get_or_insert(now);
        Some(match activity {
            EngineActivity::Finishing => open_since,
            EngineActivity::Idle | EngineActivity::Busy if work.operation_bytes == 0 => {
                open_since + STATE_LINGER
            }
            EngineActivity::Idle => open_since,
            EngineActivity::Busy => open_since + OPERATION_LINGER,
        })
    }

    pub fn record_start(&mut self) {
        self.last_started_id = self.get_next_id();
        self.open_since = None;
        self.is_forced = false;
    }

    /// Returns a shared reference to `operations`, and retains another until the commit completes.
    pub fn share_operations(&mut self, operations: OperationBuffer) -> Arc<OperationBuffer> {
        let operations = Arc::new(operations);
        self.committing_operations.push(Arc::clone(&operations));
        operations
    }

    pub fn record_completion(&mut self) {
        self.committing_operations.clear();
        self.last_completed_id = self.last_started_id;
    }
}
