//! Prevents one target from blocking the other targets of its sink.
//!
//! A target that rejects all writes, or is being rebuilt or altered, is *isolated*: its operations move, in order, to
//! a side queue with a separate task. The target rejoins the main queue when the side queue is empty.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rowmill_core::error::{ConnectionHealth, lock};
use rowmill_core::ids::{SinkKey, TargetId};
use rowmill_core::outbox::{Operation, OperationBatch, Outbox, OutboxId};
use rowmill_core::sink::{DeliveryQueue, SinkEvent};
use rowmill_core::storage::StateBackend;

use super::Delivery;
use crate::sink::Sink;

/// Bounds the memory of the side queues' batches. Beyond this limit, a failing target blocks the main queue.
const MAX_ISOLATED_TARGETS: usize = 32;
/// How long the main queue waits for a healthy side queue to become empty.
const REJOIN_TIMEOUT: Duration = Duration::from_millis(500);
const REJOIN_POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct Isolation {
    backend: Arc<dyn StateBackend>,
    sink: SinkKey,
    /// The side queue of each target, retained after the target rejoins the main queue.
    side_queues: BTreeMap<TargetId, Arc<DeliveryQueue>>,
    /// For each isolated target: the delivered count at which its side queue is empty.
    final_counts: BTreeMap<TargetId, u64>,
}

impl Isolation {
    /// Creates the state in which each target that has a side queue in `queues` is isolated.
    pub fn new(backend: &Arc<dyn StateBackend>, sink: &SinkKey, queues: &[Arc<DeliveryQueue>]) -> Self {
        let mut isolation = Self {
            backend: Arc::clone(backend),
            sink: sink.clone(),
            side_queues: BTreeMap::new(),
            final_counts: BTreeMap::new(),
        };
        for queue in queues {
            if let Some(target) = queue.isolated_target {
                isolation.side_queues.insert(target, Arc::clone(queue));
                isolation.final_counts.insert(target, queue.outbox.get_undelivered_count());
            }
        }
        isolation
    }

    /// Isolates `target`. Returns its side queue if the queue is new, so that the caller spawns its task.
    fn add_target(&mut self, target: TargetId) -> Result<Option<Arc<DeliveryQueue>>> {
        let mut new_queue = None;
        if !self.side_queues.contains_key(&target) {
            let outbox = Arc::new(Outbox::open(&self.backend, OutboxId::Target(&self.sink, target))?);
            let queue = Arc::new(DeliveryQueue {
                outbox,
                health: ConnectionHealth::default(),
                isolated_target: Some(target),
            });
            self.side_queues.insert(target, Arc::clone(&queue));
            new_queue = Some(queue);
        }
        // A target that is not isolated has an empty side queue.
        self.final_counts.entry(target).or_insert(self.side_queues[&target].outbox.get_delivered_count());
        Ok(new_queue)
    }

    fn remove_drained_targets(&mut self) {
        self.final_counts.retain(|target, final_count| {
            self.side_queues[target].outbox.get_delivered_count() < *final_count
        });
    }
}

impl<S: Sink> Delivery<S> {
    pub(super) fn can_isolate(&self, queue: &DeliveryQueue) -> bool {
        // A consumer group member must not write operations that it queued before a rebalance.
        !S::IS_ORDERED
            && self.context.lease.is_none()
            && queue.isolated_target.is_none()
            && lock(&self.isolation).final_counts.len() < MAX_ISOLATED_TARGETS
    }

    pub(super) fn isolate(self: &Arc<Self>, target: TargetId) -> Result<()> {
        let target =
            self.find_isolated(target).unwrap_or_else(|| self.context.catalog.get_last_successor(target));
        let new_queue = lock(&self.isolation).add_target(target)?;
        if let Some(queue) = new_queue {
            self.spawn_task(queue);
        }
        Ok(())
    }

    /// The isolated target with the same table or index: `target` itself, a predecessor or a successor.
    fn find_isolated(&self, target: TargetId) -> Option<TargetId> {
        let catalog = &self.context.catalog;
        lock(&self.isolation)
            .final_counts
            .keys()
            .copied()
            .find(|&other| catalog.get_last_successor(other) == catalog.get_last_successor(target))
    }

    pub(super) fn is_diverted(&self, queue: &DeliveryQueue, target: TargetId) -> bool {
        queue.isolated_target.is_none() && self.find_isolated(target).is_some()
    }

    pub(super) async fn divert(&self, target: TargetId, operations: &[Operation<'_>]) {
        let Some(isolated_target) = self.find_isolated(target) else { return };
        let queue = {
            let mut isolation = lock(&self.isolation);
            isolation
                .final_counts
                .entry(isolated_target)
                .and_modify(|final_count| *final_count += operations.len() as u64);
            Arc::clone(&isolation.side_queues[&isolated_target])
        };
        let mut batch = OperationBatch::new(target);
        batch.extend(operations);
        self.report(SinkEvent::Diverted { queue, batch }).await;
    }

    /// Waits up to `REJOIN_TIMEOUT` for the side queues to drain. Call between merges of the main queue:
    /// under continuous writes, a side queue drains only while the main queue waits.
    pub(super) async fn rejoin_drained_targets(&self) {
        let started_at = Instant::now();
        while self.has_draining_side_queue() && started_at.elapsed() < REJOIN_TIMEOUT {
            tokio::time::sleep(REJOIN_POLL_INTERVAL).await;
        }
    }

    /// Returns drained targets to the main queue, and reports whether a healthy side queue is still draining.
    fn has_draining_side_queue(&self) -> bool {
        let mut isolation = lock(&self.isolation);
        isolation.remove_drained_targets();
        isolation.final_counts.keys().any(|target| {
            let queue = &isolation.side_queues[target];
            !queue.health.is_failing()
                && !queue.outbox.has_backlog()
                && self.targets.has_plan(self.context.catalog.get_last_successor(*target))
        })
    }
}
