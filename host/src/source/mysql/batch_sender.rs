//! Accumulates source events into batches, and sends them to the pipeline.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use rowmill_core::source::{SourceBatch, SourceEvent, SourceOffset, SourceState};
use tokio::time::Instant;

use super::position::Checkpoint;
use super::request_queue::ChunkRequestQueue;
use crate::source::{BatchChannel, ChannelClosedError, MAX_BATCH_BYTES, SchemaChanges};

pub const CHECKPOINT_KEY: &str = "checkpoint";
/// How often the checkpoint is sent while only unwatched tables change.
const IDLE_CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);

/// Sends batches to the pipeline, across reconnects. `source_state` equals the pipeline's state after all
/// sent batches are committed, so a new connection resumes exactly as a new process would.
pub struct BatchSender {
    pub batches: BatchChannel,
    pub chunk_requests: Arc<ChunkRequestQueue>,
    pub source_state: SourceState,
    pub batch: SourceBatch,
    pub schema_changes: Arc<Mutex<SchemaChanges>>,
    /// Whether at least one server has responded and passed the settings check.
    pub has_connected: bool,
    /// An upper bound on the commit time of the last transaction in `batch`.
    pub last_commit_unix_millis: Option<i64>,
    batch_bytes: usize,
    /// When the position first advanced after the last sent batch.
    position_advanced_at: Option<Instant>,
}

impl BatchSender {
    pub fn new(
        batches: BatchChannel,
        chunk_requests: Arc<ChunkRequestQueue>,
        source_state: SourceState,
        schema_changes: Arc<Mutex<SchemaChanges>>,
    ) -> Self {
        Self {
            schema_changes,
            batches,
            chunk_requests,
            source_state,
            batch: SourceBatch::default(),
            has_connected: false,
            last_commit_unix_millis: None,
            batch_bytes: 0,
            position_advanced_at: None,
        }
    }

    pub fn load_checkpoint(&self) -> Result<Option<Checkpoint>> {
        let Some(bytes) = self.source_state.get(CHECKPOINT_KEY) else { return Ok(None) };
        Ok(Some(postcard::from_bytes(bytes)?))
    }

    pub fn discard_batch(&mut self) {
        self.batch = SourceBatch::default();
        self.batch_bytes = 0;
        self.position_advanced_at = None;
    }

    pub fn push(&mut self, event: SourceEvent) {
        let row_bytes = match &event {
            SourceEvent::Changes(_, changes, _) => changes.images.get_byte_count(),
            SourceEvent::Chunk(chunk) => chunk.rows.get_byte_count(),
            _ => 0,
        };
        self.batch_bytes += size_of::<SourceEvent>() + row_bytes;
        self.batch.events.push(event);
    }

    pub fn mark_position_advanced(&mut self) {
        self.position_advanced_at.get_or_insert_with(Instant::now);
    }

    pub fn is_full(&self) -> bool {
        self.batch_bytes >= MAX_BATCH_BYTES
    }

    /// Returns the time by which the batch must be sent, or `None` if there is nothing to send.
    pub fn get_send_deadline(&self) -> Option<Instant> {
        if self.batch.events.is_empty() && self.batch.state_changes.is_empty() {
            self.position_advanced_at.map(|advanced_at| advanced_at + IDLE_CHECKPOINT_INTERVAL)
        } else {
            Some(Instant::now())
        }
    }

    pub async fn send_batch(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let mut batch = std::mem::take(&mut self.batch);
        self.discard_batch();
        batch.offset = SourceOffset {
            order: checkpoint.position.get_sort_key(),
            description: checkpoint.position.to_string(),
            unix_millis: self.last_commit_unix_millis.take(),
            ..SourceOffset::default()
        };
        batch.state_changes.push((CHECKPOINT_KEY.to_owned(), Some(postcard::to_stdvec(checkpoint)?)));
        for (key, value) in &batch.state_changes {
            match value {
                Some(value) => self.source_state.insert(key.clone(), value.clone()),
                None => self.source_state.remove(key),
            };
        }
        Ok(self.batches.send(Ok(batch)).await.map_err(|_| ChannelClosedError)?)
    }
}
