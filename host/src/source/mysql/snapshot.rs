//! Interleaves snapshot chunks with the binlog stream, without locks.
//!
//! A chunk request opens a *window* at the stream's position, the low watermark. Its reader waits until
//! everything before that position is visible, selects the rows, and records the end of the binlog as the
//! high watermark. The chunk is emitted when the stream reaches the high watermark. Rows that an event
//! changed inside the window are removed from the chunk, because the event takes precedence.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Error;
use foldhash::{HashMap, HashSet};
use rowmill_core::record::{ImageBuffer, SourceInfo, Table, TableName};
use rowmill_core::source::{Chunk, ChunkRequest, Continuation, RowChanges};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use xxhash_rust::xxh3::xxh3_128;

use super::chunk_reader::{ChunkReader, ChunkResult, SnapshotContext};
use super::keyless_window::KeylessWindow;
use super::position::Position;
use super::schema::Schema;
use super::settings::Snapshot;
use super::tables::{TableRegistry, TableState};
use crate::config::Server;

/// How many tables are read concurrently.
const MAX_WINDOWS: usize = 2;
/// A window with more changed rows than this is discarded, and its chunk is read again.
const MAX_CHANGED_ROWS: usize = 1_000_000;
/// The maximum snapshot retry count for a table without a key that changes while its snapshot starts.
const MAX_KEYLESS_RETRIES: u32 = 500;

pub struct IncrementalSnapshot {
    /// The requests that have no window yet, at most one for each table.
    pending_requests: VecDeque<ChunkRequest>,
    windows: Vec<Window>,
    last_window_id: u64,
    /// The snapshot retry count of each table's current request.
    keyless_retry_counts: HashMap<TableName, u32>,
    context: Arc<SnapshotContext>,
    pub results: mpsc::Receiver<ChunkResult>,
}

struct Window {
    id: u64,
    request: ChunkRequest,
    schema: Arc<Schema>,
    changed_row_hashes: HashSet<u128>,
    keyless: KeylessWindow,
    has_emitted_chunk: bool,
    result: Option<ChunkResult>,
    _reader_task: AbortOnDropHandle<()>,
}

pub enum ReadyChunk {
    Rows(Chunk),
    /// The table does not match the stream's schema, and no DDL before the high watermark explains it.
    SchemaMismatch(Arc<Schema>, Error),
    Failed(TableName, Error),
}

/// Hashes the row's key, or all of its values if the table has no key.
fn hash_row_identity(table: &Table, image: &[u8], buffer: &mut Vec<u8>) -> u128 {
    buffer.clear();
    table.write_row_key(image, buffer);
    xxh3_128(if table.key_column_indexes.is_empty() { image } else { buffer })
}

impl Window {
    /// Splits `rows` into `Chunk::rows` and `Chunk::changed_rows`.
    fn separate_changed_rows(
        &mut self,
        rows: ImageBuffer,
        is_first_chunk: bool,
    ) -> (ImageBuffer, ImageBuffer) {
        let mut changed_rows = ImageBuffer::default();
        if self.changed_row_hashes.is_empty() {
            return (rows, changed_rows);
        }
        if is_first_chunk {
            self.keyless.emit_added_rows(&mut changed_rows);
        }
        let table = &self.schema.table;
        let mut unchanged_rows = ImageBuffer::default();
        let mut buffer = Vec::new();
        for image in rows.iter() {
            if !self.changed_row_hashes.contains(&hash_row_identity(table, image, &mut buffer)) {
                unchanged_rows.push(image);
            } else if table.is_keyless() && self.keyless.count_snapshot_row(image) {
                changed_rows.push(image);
            }
        }
        (unchanged_rows, changed_rows)
    }
}

impl IncrementalSnapshot {
    pub fn new(server: &Server, settings: Snapshot) -> Self {
        let (result_sender, results) = mpsc::channel(MAX_WINDOWS);
        Self {
            pending_requests: VecDeque::new(),
            windows: Vec::new(),
            last_window_id: 0,
            keyless_retry_counts: HashMap::default(),
            context: Arc::new(SnapshotContext::new(server, settings, result_sender)),
            results,
        }
    }

    pub fn enqueue_request(&mut self, request: ChunkRequest) {
        // A new request for a table cancels the previous one.
        self.windows.retain(|window| window.request.table.name != request.table.name);
        self.pending_requests.retain(|pending| pending.table.name != request.table.name);
        self.keyless_retry_counts.remove(&request.table.name);
        self.pending_requests.push_back(request);
    }

    pub fn count_transaction(&self) {
        self.context.transaction_count.fetch_add(1, Ordering::Relaxed);
    }

    /// Marks the rows in `changes` for removal from the chunk of the table's open window.
    pub fn deduplicate_window(&mut self, table: &Table, changes: &RowChanges, commit_position: &Position) {
        let Some(window) = self.windows.iter_mut().find(|window| window.request.table.name == table.name)
        else {
            return;
        };
        let mut buffer = Vec::new();
        let hashes = changes.images.iter().map(|image| hash_row_identity(table, image, &mut buffer));
        window.changed_row_hashes.extend(hashes);
        if table.is_keyless() && !window.has_emitted_chunk {
            window.keyless.record_changes(changes, commit_position);
        }
        if window.changed_row_hashes.len().max(window.keyless.get_change_count()) > MAX_CHANGED_ROWS {
            tracing::warn!(
                table = %table.name,
                max_changed_rows = MAX_CHANGED_ROWS,
                "too many rows changed during a chunk read; rereading the chunk"
            );
            self.invalidate_chunk(&table.name);
        }
    }

    /// Discards the table's open window, and queues its request again.
    pub fn invalidate_chunk(&mut self, table: &TableName) {
        for window in self.windows.extract_if(.., |window| window.request.table.name == *table) {
            self.pending_requests.push_back(window.request);
        }
    }

    /// Starts pending requests, up to `MAX_WINDOWS`. `boundary` is the last transaction boundary.
    pub fn open_windows(&mut self, tables: &TableRegistry, boundary: &Position) {
        while self.windows.len() < MAX_WINDOWS
            && let Some(request) = self.pending_requests.pop_front()
        {
            // A request for an outdated schema is dropped. The pipeline sends a new one, if needed, after
            // the event that reports the table's new state.
            if let Some(TableState::Known(schema)) = tables.get_state(&request.table.name)
                && Arc::ptr_eq(&schema.table, &request.table)
            {
                self.open_window(request, schema, boundary);
            }
        }
    }

    fn open_window(&mut self, request: ChunkRequest, schema: &Arc<Schema>, low_watermark: &Position) {
        self.last_window_id += 1;
        let reader = ChunkReader {
            context: Arc::clone(&self.context),
            window_id: self.last_window_id,
            request: request.clone(),
            schema: Arc::clone(schema),
            low_watermark: low_watermark.clone(),
            initial_transaction_count: self.context.transaction_count.load(Ordering::Relaxed),
        };
        self.windows.push(Window {
            id: self.last_window_id,
            request,
            schema: Arc::clone(schema),
            changed_row_hashes: HashSet::default(),
            keyless: KeylessWindow::default(),
            has_emitted_chunk: false,
            result: None,
            _reader_task: AbortOnDropHandle::new(tokio::spawn(reader.run())),
        });
    }

    pub fn store_result(&mut self, result: ChunkResult) {
        if let Some(window) = self.windows.iter_mut().find(|window| window.id == result.window_id) {
            window.result = Some(result);
        }
    }

    /// Takes a result whose high watermark is at or before `boundary`, which must be a transaction boundary.
    pub fn take_ready_chunk(
        &mut self,
        boundary: &Position,
        create_source_info: impl FnOnce() -> SourceInfo,
    ) -> Option<ReadyChunk> {
        let is_ready = |result: &mut ChunkResult| {
            result.high_watermark.as_ref().is_none_or(|watermark| watermark <= boundary)
        };
        let (index, result) = self
            .windows
            .iter_mut()
            .enumerate()
            .find_map(|(index, window)| Some((index, window.result.take_if(is_ready)?)))?;
        let window = &mut self.windows[index];
        let table_name = window.request.table.name.clone();
        let (rows, continuation) = match result.outcome {
            Ok(outcome) => outcome,
            Err(error) if result.high_watermark.is_none() => {
                return Some(ReadyChunk::Failed(table_name, error));
            }
            Err(error) => return Some(ReadyChunk::SchemaMismatch(Arc::clone(&window.schema), error)),
        };
        let is_first = !std::mem::replace(&mut window.has_emitted_chunk, true);
        let is_inexact = result.visible_position.zip(result.high_watermark).is_some_and(
            |(visible_position, high_watermark)| {
                !window.keyless.align_with_snapshot(&visible_position, &high_watermark)
            },
        );
        if is_inexact {
            let retry_count = self.keyless_retry_counts.entry(table_name.clone()).or_default();
            if *retry_count < MAX_KEYLESS_RETRIES {
                *retry_count += 1;
                self.invalidate_chunk(&table_name);
                return self.take_ready_chunk(boundary, create_source_info);
            }
            tracing::warn!(table = %table_name, "the table has no key and never stops changing, so a row with duplicates may be undercounted until the table is idle");
        }
        let (rows, changed_rows) = window.separate_changed_rows(rows, is_first);
        let request_id = window.request.id;
        if !matches!(continuation, Continuation::MoreParts) {
            self.windows.remove(index);
        }
        let estimated_row_count = self.context.get_estimated_row_count(&table_name);
        Some(ReadyChunk::Rows(Chunk {
            request_id,
            rows,
            changed_rows,
            source_info: create_source_info(),
            is_first,
            is_inexact,
            continuation,
            estimated_row_count,
        }))
    }
}
