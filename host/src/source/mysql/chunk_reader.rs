//! The task that executes one chunk request, with pooled connections and a shared rate limit.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use foldhash::HashMap;
use mysql_async::Row;
use rowmill_core::error::lock;
use rowmill_core::record::{ImageBuffer, TableName};
use rowmill_core::source::{ChunkRequest, Continuation};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::chunk_query::{ChunkQuery, SchemaMismatch, TARGET_CHUNK_BYTES};
use super::position::Position;
use super::schema::Schema;
use super::session::{RAW_RESULTS_SETTING, Session};
use super::settings::Snapshot;
use crate::config::Server;
use crate::source::ChannelClosedError;
use crate::sql;

/// The row limit of a table's first chunk. It is small because the row size is still unknown.
const FIRST_CHUNK_ROWS: usize = 256;

/// The maximum number of polls for a binlog position at which no transaction is committing.
const MAX_QUIET_MOMENT_POLLS: usize = 20;
const MAX_VISIBILITY_POLL_INTERVAL: Duration = Duration::from_millis(200);

pub struct ChunkResult {
    pub window_id: u64,
    /// The end of the binlog after the read. `None` for an error that is reported immediately.
    pub high_watermark: Option<Position>,
    /// For the first chunk of a table without a key: a position before which all transactions are in the snapshot.
    pub visible_position: Option<Position>,
    pub outcome: Result<(ImageBuffer, Continuation)>,
    /// Dropping this sender lets the reader produce its next result.
    _consumed_signal: oneshot::Sender<()>,
}

/// The state shared by all chunk readers of one stream.
pub struct SnapshotContext {
    server: Server,
    settings: Snapshot,
    result_sender: mpsc::Sender<ChunkResult>,
    /// The number of transactions that the stream has processed.
    pub transaction_count: AtomicU64,
    idle_sessions: Mutex<Vec<Session>>,
    rate_limiter: RateLimiter,
    average_row_bytes: Mutex<HashMap<TableName, usize>>,
    estimated_row_counts: Mutex<HashMap<TableName, u64>>,
}

impl SnapshotContext {
    pub fn new(server: &Server, settings: Snapshot, result_sender: mpsc::Sender<ChunkResult>) -> Self {
        Self {
            server: server.clone(),
            settings,
            result_sender,
            transaction_count: AtomicU64::new(0),
            idle_sessions: Mutex::default(),
            rate_limiter: RateLimiter { next_read_at: Mutex::new(Instant::now()) },
            average_row_bytes: Mutex::default(),
            estimated_row_counts: Mutex::default(),
        }
    }

    pub fn get_estimated_row_count(&self, table: &TableName) -> Option<u64> {
        lock(&self.estimated_row_counts).get(table).copied()
    }
}

struct RateLimiter {
    next_read_at: Mutex<Instant>,
}

impl RateLimiter {
    async fn wait_until_allowed(&self) {
        let next_read_at = *lock(&self.next_read_at);
        if next_read_at > Instant::now() {
            tokio::time::sleep_until(next_read_at).await;
        }
    }

    fn delay_next_read(&self, delay: Duration) {
        let mut next_read_at = lock(&self.next_read_at);
        *next_read_at = Instant::now().max(*next_read_at) + delay;
    }
}

pub struct ChunkReader {
    pub context: Arc<SnapshotContext>,
    pub window_id: u64,
    pub request: ChunkRequest,
    pub schema: Arc<Schema>,
    pub low_watermark: Position,
    /// The value of `context.transaction_count` at `low_watermark`.
    pub initial_transaction_count: u64,
}

impl ChunkReader {
    pub async fn run(self) {
        let Err(error) = self.read_chunk().await else { return };
        // The error codes report an unknown database, table or column, or incompatible collations.
        let may_be_caused_by_ddl = error.is::<SchemaMismatch>()
            || matches!(sql::get_server_error_code(&error), Some(1049 | 1054 | 1146 | 1267 | 1270 | 1271));
        let (high_watermark, error) = if may_be_caused_by_ddl {
            match self.fetch_high_watermark().await {
                Ok(high_watermark) => (Some(high_watermark), error),
                Err(watermark_error) => (None, watermark_error),
            }
        } else {
            (None, error.context(format!("cannot read {}", self.request.table.name)))
        };
        let _ = self.send_result(high_watermark, Err(error)).await;
    }

    async fn fetch_high_watermark(&self) -> Result<Position> {
        Session::open(&self.context.server, "").await?.get_binlog_end().await
    }

    /// Sends a result, and waits until the stream has consumed or discarded it.
    async fn send_result(
        &self,
        high_watermark: Option<Position>,
        outcome: Result<(ImageBuffer, Continuation)>,
    ) -> Result<()> {
        self.send_positioned_result(None, high_watermark, outcome).await
    }

    async fn send_positioned_result(
        &self,
        visible_position: Option<Position>,
        high_watermark: Option<Position>,
        outcome: Result<(ImageBuffer, Continuation)>,
    ) -> Result<()> {
        let (consumed_sender, consumed_receiver) = oneshot::channel();
        let result = ChunkResult {
            window_id: self.window_id,
            high_watermark,
            visible_position,
            outcome,
            _consumed_signal: consumed_sender,
        };
        self.context.result_sender.send(result).await.map_err(|_| ChannelClosedError)?;
        let _ = consumed_receiver.await;
        Ok(())
    }

    async fn read_chunk(&self) -> Result<()> {
        let context = &*self.context;
        let is_keyless = self.schema.table.key_column_indexes.is_empty();
        let session_count =
            if is_keyless || self.request.filter.is_some() { 1 } else { context.settings.parallelism };
        let mut sessions = Vec::new();
        for _ in 0..session_count {
            let idle_session = lock(&context.idle_sessions).pop();
            sessions.push(match idle_session {
                Some(session) => session,
                None => Session::open(&context.server, RAW_RESULTS_SETTING).await?,
            });
        }
        context.rate_limiter.wait_until_allowed().await;
        self.wait_until_visible(&mut sessions[0]).await?;

        let query = ChunkQuery {
            schema: &self.schema,
            filter: self.request.filter.as_ref(),
            limit: self.compute_row_limit(),
        };
        if is_keyless {
            return self.read_keyless_table(&query, &mut sessions[0]).await;
        }
        let (rows, cursor) = query.read_chunks(&mut sessions, self.request.after.as_ref()).await?;
        let high_watermark = sessions[0].get_binlog_end().await?;
        let table_name = &self.request.table.name;
        if cursor.is_some()
            && self.request.filter.is_none()
            && (self.request.after.is_none() || context.get_estimated_row_count(table_name).is_none())
        {
            let row_count = sessions[0].estimate_row_count(table_name).await?;
            lock(&context.estimated_row_counts).insert(table_name.clone(), row_count);
        }
        if rows.get_byte_count() <= sql::MAX_POOLED_PACKET_BYTES * sessions.len() {
            lock(&context.idle_sessions).append(&mut sessions);
        }
        drop(sessions);
        self.record_rows_read(&rows);
        let continuation = cursor.map_or(Continuation::End, Continuation::After);
        self.send_result(Some(high_watermark), Ok((rows, continuation))).await
    }

    /// Waits until every transaction before `low_watermark` is visible to `session`.
    async fn wait_until_visible(&self, session: &mut Session) -> Result<()> {
        let mut poll_interval = Duration::from_millis(1);
        loop {
            let later_transaction_count =
                self.context.transaction_count.load(Ordering::Relaxed) - self.initial_transaction_count;
            if session.is_visible(&self.low_watermark, later_transaction_count).await? {
                return Ok(());
            }
            tokio::time::sleep(poll_interval).await;
            poll_interval = MAX_VISIBILITY_POLL_INTERVAL.min(poll_interval * 2);
        }
    }

    /// Reads all rows from one consistent snapshot, in one window, because a table without a key has no cursor.
    async fn read_keyless_table(&self, query: &ChunkQuery<'_>, session: &mut Session) -> Result<()> {
        let (visible_position, high_watermark) = &self.start_snapshot(session).await?;
        let send_chunk = |rows: ImageBuffer| async move {
            self.record_rows_read(&rows);
            self.send_result(Some(high_watermark.clone()), Ok((rows, Continuation::MoreParts))).await?;
            self.context.rate_limiter.wait_until_allowed().await;
            Ok(())
        };
        // The empty first chunk closes the window before the scan begins, which keeps the window short.
        self.send_positioned_result(
            Some(visible_position.clone()),
            Some(high_watermark.clone()),
            Ok((ImageBuffer::default(), Continuation::MoreParts)),
        )
        .await?;
        let last_chunk = query.scan_table(session, send_chunk).await?;
        self.send_result(Some(high_watermark.clone()), Ok((last_chunk, Continuation::End))).await
    }

    /// Starts a consistent snapshot, and returns the lower and upper bounds of its binlog position.
    async fn start_snapshot(&self, session: &mut Session) -> Result<(Position, Position)> {
        let mut visible_position = self.low_watermark.clone();
        for _ in 0..MAX_QUIET_MOMENT_POLLS {
            let position = session.get_binlog_end().await?;
            if session.is_visible(&position, 0).await? {
                visible_position = position;
                break;
            }
        }
        session.query::<Row>("START TRANSACTION WITH CONSISTENT SNAPSHOT").await?;
        match session.get_snapshot_position().await? {
            Some(position) => Ok((position.clone(), position)),
            None => Ok((visible_position, session.get_binlog_end().await?)),
        }
    }

    fn compute_row_limit(&self) -> usize {
        let Snapshot { chunk_rows, rows_per_second, .. } = self.context.settings;
        let limit_by_size = lock(&self.context.average_row_bytes)
            .get(&self.request.table.name)
            .map_or(FIRST_CHUNK_ROWS, |row_bytes| TARGET_CHUNK_BYTES / row_bytes);
        let limit_by_rate = rows_per_second.map_or(usize::MAX, |rate| rate.get() / 4);
        chunk_rows.min(limit_by_size).min(self.request.max_rows).min(limit_by_rate).max(1)
    }

    /// Updates the table's average row size and the rate limiter.
    fn record_rows_read(&self, rows: &ImageBuffer) {
        if let Some(row_bytes) = rows.get_byte_count().checked_div(rows.len()) {
            lock(&self.context.average_row_bytes).insert(self.request.table.name.clone(), row_bytes.max(1));
        }
        if let Some(rate) = self.context.settings.rows_per_second {
            let delay = Duration::from_secs_f64(rows.len() as f64 / rate.get() as f64);
            self.context.rate_limiter.delay_next_read(delay);
        }
    }
}
