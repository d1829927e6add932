//! The engine's state for each sink: the uncommitted operations and the delivery queues.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;

use crate::error::ConnectionHealth;
use crate::ids::{CommitId, SinkKey, TargetId};
use crate::outbox::{OperationBatch, OperationBuffer, Outbox, OutboxId};
use crate::sink::{ChangelogWriter, DeliveryQueue, Encoder, ReplenishedSamples, SyncTask};
use crate::storage::{MetaKey, Transaction};
use crate::time::Timestamp;

/// Diverted operations are buffered in memory until their merge ends, or until they exceed this size.
const MAX_DIVERTED_BYTES: usize = 64 << 20;

/// The kind of output that a sink receives.
pub enum SinkOutput {
    Upserts(Arc<dyn Encoder>),
    /// Events that go through the outbox.
    QueuedChangelog(Box<dyn ChangelogWriter>),
    /// Events that the writer makes durable itself.
    DirectChangelog(Box<dyn ChangelogWriter>),
    /// No route writes to the sink.
    Unused,
}

/// The queue of an isolated target.
pub(crate) struct SideQueue {
    pub queue: Arc<DeliveryQueue>,
    /// The operations of a merge that is still in progress.
    diverted: OperationBuffer,
    /// The operations of completed merges. They commit together, so that the side queue also ends at a consistent
    /// source state.
    complete: OperationBuffer,
    /// The error that stopped delivery of the queue, in a run with `--once`.
    pub failure: Option<String>,
}

impl SideQueue {
    fn new(queue: Arc<DeliveryQueue>) -> Self {
        Self {
            queue,
            diverted: OperationBuffer::default(),
            complete: OperationBuffer::default(),
            failure: None,
        }
    }

    pub fn get_pending_bytes(&self) -> u64 {
        self.queue.outbox.get_undelivered_bytes()
            + (self.diverted.get_byte_count() + self.complete.get_byte_count()) as u64
    }

    fn get_pending_operation_count(&self) -> u64 {
        self.queue.outbox.get_undelivered_count()
            + (self.diverted.get_count() + self.complete.get_count()) as u64
    }
}

pub struct SinkHandle {
    pub(crate) name: String,
    pub(crate) type_name: &'static str,
    pub(crate) key: SinkKey,
    pub(crate) output: SinkOutput,
    /// The operations of the open transaction.
    pub(crate) operations: OperationBuffer,
    /// The error that stopped delivery to the sink, in a run with `--once`.
    pub(crate) failure: Option<String>,
    /// The targets whose samples have lost addresses since `replenished_at`.
    pub(crate) shrunk_samples: BTreeSet<TargetId>,
    pub(crate) replenished_at: Option<Timestamp>,
    /// The last commit that adds to a side queue.
    pub(crate) last_diverting_commit: CommitId,
    replenished_samples: ReplenishedSamples,
    main_queue: Option<Arc<DeliveryQueue>>,
    side_queues: BTreeMap<TargetId, SideQueue>,
}

fn load_isolated_targets(transaction: &Transaction, sink: &SinkKey) -> Result<Vec<TargetId>> {
    Ok(transaction.load(MetaKey::SideQueues(sink))?.unwrap_or_default())
}

/// Discards the pending operations of the sinks that were in the last run and are not in `sinks`.
pub(crate) fn discard_removed_sinks(transaction: &mut Transaction, sinks: &[SinkHandle]) -> Result<()> {
    let known_keys: Vec<SinkKey> = transaction.load(MetaKey::SinkKeys)?.unwrap_or_default();
    let keys: Vec<&SinkKey> = sinks.iter().map(|sink| &sink.key).collect();
    for removed in known_keys.iter().filter(|key| !keys.contains(key)) {
        let side_ids = load_isolated_targets(transaction, removed)?
            .into_iter()
            .map(|target| OutboxId::Target(removed, target));
        let mut operation_count = 0;
        for id in side_ids.chain([OutboxId::Sink(removed)]) {
            operation_count += Outbox::open(transaction.get_backend(), id)?.discard_pending(transaction, 0);
        }
        tracing::warn!(
            sink = removed.get_encoding(),
            operation_count,
            "the sink is no longer in the pipeline; its pending writes are discarded"
        );
    }
    transaction.save(MetaKey::SinkKeys, &keys);
    Ok(())
}

impl SinkHandle {
    pub fn open(
        transaction: &Transaction,
        name: &str,
        type_name: &'static str,
        output: SinkOutput,
    ) -> Result<Self> {
        let key = SinkKey::new(name, type_name);
        let open_queue = |isolated_target: Option<TargetId>| {
            let id = isolated_target.map_or(OutboxId::Sink(&key), |target| OutboxId::Target(&key, target));
            let outbox = Arc::new(Outbox::open(transaction.get_backend(), id)?);
            anyhow::Ok(Arc::new(DeliveryQueue {
                outbox,
                health: ConnectionHealth::default(),
                isolated_target,
            }))
        };
        let main_queue = match output {
            SinkOutput::Upserts(_) | SinkOutput::QueuedChangelog(_) => Some(open_queue(None)?),
            SinkOutput::DirectChangelog(_) | SinkOutput::Unused => None,
        };
        let mut side_queues = BTreeMap::new();
        for target in load_isolated_targets(transaction, &key)? {
            let queue = open_queue(Some(target))?;
            if queue.outbox.get_undelivered_bytes() > 0 {
                side_queues.insert(target, SideQueue::new(queue));
            }
        }
        Ok(Self {
            name: name.to_owned(),
            type_name,
            key,
            output,
            operations: OperationBuffer::default(),
            failure: None,
            shrunk_samples: BTreeSet::new(),
            replenished_at: None,
            last_diverting_commit: CommitId::default(),
            replenished_samples: Arc::default(),
            main_queue,
            side_queues,
        })
    }

    /// Returns the main queue, and then the side queues. Each queue needs a delivery task.
    pub fn get_queues(&self) -> Vec<Arc<DeliveryQueue>> {
        self.main_queue.iter().chain(self.side_queues.values().map(|side| &side.queue)).cloned().collect()
    }

    pub fn get_key(&self) -> &SinkKey {
        &self.key
    }

    pub fn get_replenished_samples(&self) -> &ReplenishedSamples {
        &self.replenished_samples
    }

    pub fn get_health(&self) -> ConnectionHealth {
        self.main_queue.as_ref().map(|queue| queue.health.clone()).unwrap_or_default()
    }

    pub(crate) fn get_outbox(&self) -> Option<&Arc<Outbox>> {
        self.main_queue.as_ref().map(|queue| &queue.outbox)
    }

    pub(crate) fn get_side_queues(&self) -> &BTreeMap<TargetId, SideQueue> {
        &self.side_queues
    }

    pub(crate) fn get_encoder(&self) -> Option<&Arc<dyn Encoder>> {
        if let SinkOutput::Upserts(encoder) = &self.output { Some(encoder) } else { None }
    }

    /// The changelog writer, with the buffer that it appends to.
    pub(crate) fn get_changelog(&mut self) -> Option<(&mut dyn ChangelogWriter, &mut OperationBuffer)> {
        match &mut self.output {
            SinkOutput::QueuedChangelog(writer) | SinkOutput::DirectChangelog(writer) => {
                Some((writer.as_mut(), &mut self.operations))
            }
            SinkOutput::Upserts(_) | SinkOutput::Unused => None,
        }
    }

    pub(crate) fn flush_events(&mut self) {
        if let Some((writer, operations)) = self.get_changelog() {
            writer.flush(operations);
        }
    }

    pub(crate) fn take_sync_task(&mut self) -> Option<SyncTask> {
        self.get_changelog()?.0.take_sync_task()
    }

    /// Returns the size of the uncommitted operations and of the main queue.
    pub(crate) fn get_pending_bytes(&self) -> u64 {
        self.get_outbox().map_or(0, |outbox| outbox.get_undelivered_bytes())
            + self.operations.get_byte_count() as u64
    }

    pub(crate) fn get_pending_operation_count(&self) -> u64 {
        self.get_outbox().map_or(0, |outbox| outbox.get_undelivered_count())
            + self.operations.get_count() as u64
    }

    pub(crate) fn get_side_queue_bytes(&self) -> u64 {
        self.side_queues.values().map(SideQueue::get_pending_bytes).sum()
    }

    pub(crate) fn get_side_queue_operation_count(&self) -> u64 {
        self.side_queues.values().map(SideQueue::get_pending_operation_count).sum()
    }

    /// Returns the size of the queues whose delivery has not been abandoned.
    pub(crate) fn get_deliverable_bytes(&self) -> u64 {
        if self.failure.is_some() {
            return 0;
        }
        let side_bytes: u64 = self
            .side_queues
            .values()
            .filter(|side| side.failure.is_none())
            .map(SideQueue::get_pending_bytes)
            .sum();
        side_bytes + self.get_outbox().map_or(0, |outbox| outbox.get_undelivered_bytes())
    }

    /// Returns the size of the operations for the next commit.
    pub(crate) fn get_open_bytes(&self) -> usize {
        self.operations.get_byte_count()
            + self.side_queues.values().map(|side| side.complete.get_byte_count()).sum::<usize>()
    }

    pub(crate) fn has_uncommitted_output(&self) -> bool {
        let has_events = matches!(&self.output, SinkOutput::QueuedChangelog(writer) | SinkOutput::DirectChangelog(writer) if writer.has_buffered_events());
        has_events || self.get_open_bytes() > 0
    }

    pub(crate) fn divert(
        &mut self,
        transaction: &mut Transaction,
        queue: Arc<DeliveryQueue>,
        batch: &OperationBatch,
    ) -> Result<()> {
        let target = queue.isolated_target.unwrap_or(batch.target);
        let is_new = !self.side_queues.contains_key(&target);
        let side = self.side_queues.entry(target).or_insert_with(|| SideQueue::new(queue));
        for operation in &batch.decode_operations()? {
            side.diverted.push(operation);
        }
        if side.diverted.get_byte_count() > MAX_DIVERTED_BYTES {
            side.complete.append(std::mem::take(&mut side.diverted));
        }
        if is_new {
            transaction
                .save(MetaKey::SideQueues(&self.key), &self.side_queues.keys().collect::<Vec<&TargetId>>());
        }
        Ok(())
    }

    /// Adds the diverted operations of a completed merge to the next commit. Returns whether there are any.
    pub(crate) fn complete_diversions(&mut self) -> bool {
        let mut has_diverted = false;
        for side in self.side_queues.values_mut() {
            side.complete.append(std::mem::take(&mut side.diverted));
            has_diverted |= side.complete.get_count() > 0;
        }
        has_diverted
    }

    pub(crate) fn abandon_queue(&mut self, queue: &DeliveryQueue, reason: String) {
        match queue.isolated_target.and_then(|target| self.side_queues.get_mut(&target)) {
            Some(side) => side.failure = Some(reason),
            None => self.failure = Some(reason),
        }
    }

    /// Takes the operations for a commit, each buffer with its outbox.
    pub(crate) fn take_operations(&mut self) -> Vec<(Arc<Outbox>, OperationBuffer)> {
        self.flush_events();
        let mut buffers = Vec::new();
        for side in self.side_queues.values_mut().filter(|side| side.complete.get_count() > 0) {
            buffers.push((Arc::clone(&side.queue.outbox), std::mem::take(&mut side.complete)));
        }
        let operations = self.operations.take();
        if let Some(outbox) = self.get_outbox().filter(|_| operations.get_count() > 0) {
            buffers.push((Arc::clone(outbox), operations));
        }
        buffers
    }
}
