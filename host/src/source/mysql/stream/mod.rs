//! Reads the binlog on one connection, and sends each committed transaction to the pipeline.

mod transaction;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use futures_util::FutureExt;
use mysql_async::binlog::events::Event as RawEvent;
use rowmill_core::record::{SourceInfo, TableName};
use rowmill_core::source::SourceEvent;
use tokio::time::Instant;
use transaction::Transaction;

use super::batch_sender::BatchSender;
use super::binlog::Binlog;
use super::decode::{RowLayout, TableMap};
use super::event::EventParser;
use super::position::{Checkpoint, Position};
use super::snapshot::{IncrementalSnapshot, ReadyChunk};
use super::statement::DdlEffect;
use super::table_map_cache::{TableMapCache, TableMapping};
use super::tables::{TableRegistry, TableState};
use super::{Schema, labels};

/// How many events are processed before the snapshot is polled.
const MAX_CONSECUTIVE_EVENTS: usize = 4096;

pub struct Stream<'a> {
    sender: &'a mut BatchSender,
    spool_directory: &'a Path,
    binlog: Binlog,
    tables: TableRegistry,
    snapshot: IncrementalSnapshot,
    checkpoint: Checkpoint,
    /// The end of the binlog at connection time. `None` after `CaughtUp` has been emitted.
    catch_up_position: Option<Position>,
    /// The last transaction boundary. Precedes the checkpoint while old events are being read again.
    boundary: Position,
    parser: EventParser,
    table_maps: TableMapCache,
    transaction: Option<Transaction>,
    /// Prepared XA transactions, by XID.
    prepared_transactions: BTreeMap<String, Transaction>,
}

impl<'a> Stream<'a> {
    pub async fn open(
        sender: &'a mut BatchSender,
        spool_directory: &'a Path,
        mut tables: TableRegistry,
        snapshot: IncrementalSnapshot,
        checkpoint: Checkpoint,
    ) -> Result<Self> {
        let catch_up_position = Some(tables.session.get_binlog_end().await?);
        let boundary = checkpoint.get_read_start();
        let binlog = Binlog::open(&tables.session.server, boundary.clone()).await?;
        Ok(Self {
            sender,
            spool_directory,
            binlog,
            tables,
            snapshot,
            checkpoint,
            catch_up_position,
            boundary,
            parser: EventParser::default(),
            table_maps: TableMapCache::default(),
            transaction: None,
            prepared_transactions: BTreeMap::new(),
        })
    }

    /// Processes the initial rotate and format description events, which show whether this is the
    /// checkpoint's file. Must be called before any batch is sent.
    pub async fn verify_file_header(&mut self) -> Result<()> {
        for _ in 0..2 {
            let event =
                crate::sql::run_with_timeout(self.tables.session.server.timeout, self.binlog.read_event())
                    .await?;
            self.process_event(&event).await?;
        }
        Ok(())
    }

    pub async fn run(mut self) -> Result<std::convert::Infallible> {
        let timeout = self.tables.session.server.timeout;
        let mut last_activity_at = Instant::now();
        loop {
            let mut event_count = 0;
            while event_count < MAX_CONSECUTIVE_EVENTS
                && !self.sender.is_full()
                && let Some(event) = self.binlog.read_event().now_or_never()
            {
                self.process_event(&event?).await?;
                event_count += 1;
            }
            self.poll_snapshot().await?;
            let is_batch_due =
                self.sender.get_send_deadline().is_some_and(|deadline| deadline <= Instant::now());
            if is_batch_due {
                self.sender.send_batch(&self.checkpoint).await?;
            }
            if event_count > 0 || is_batch_due {
                last_activity_at = Instant::now();
            }
            let can_retry = self.transaction.is_none() && self.boundary >= self.checkpoint.position;
            let retry_at = if can_retry { self.tables.get_next_retry() } else { None };
            let next_deadline = self.sender.get_send_deadline().into_iter().chain(retry_at).min();
            let wake_at = next_deadline.unwrap_or(last_activity_at + timeout);
            tokio::select! {
                biased;
                request = self.sender.chunk_requests.pop() => self.snapshot.enqueue_request(request),
                Some(result) = self.snapshot.results.recv() => self.snapshot.store_result(result),
                event = self.binlog.read_event() => {
                    self.process_event(&event?).await?;
                    last_activity_at = Instant::now();
                }
                () = tokio::time::sleep_until(wake_at) => if last_activity_at.elapsed() >= timeout {
                    let error = anyhow!(mysql_async::Error::Driver(mysql_async::DriverError::ConnectionClosed));
                    let message = format!("the source sent no event or heartbeat within `timeout` ({timeout:?})");
                    return Err(error.context(message));
                },
            }
        }
    }

    /// Emits ready chunks, retries unreadable tables, starts pending chunk reads, and reports catch-up.
    async fn poll_snapshot(&mut self) -> Result<()> {
        if self.boundary < self.checkpoint.position {
            return Ok(());
        }
        // While a transaction is being spooled, the pipeline's position is still the preceding boundary.
        let boundary = self.boundary.clone();
        let server_id = self.tables.server_info.server_id;
        let create_source_info = || SourceInfo {
            unix_millis: jiff::Timestamp::now().as_millisecond(),
            server_id,
            file: Arc::clone(&boundary.file),
            position: boundary.offset,
            gtid: None,
        };
        while let Some(ready_chunk) = self.snapshot.take_ready_chunk(&boundary, create_source_info) {
            match ready_chunk {
                ReadyChunk::Rows(chunk) => self.sender.push(SourceEvent::Chunk(chunk)),
                ReadyChunk::SchemaMismatch(schema, error) => {
                    self.handle_schema_mismatch(&schema, error).await?
                }
                ReadyChunk::Failed(name, error) => self.reject_rows(&name, error)?,
            }
        }
        if self.transaction.is_none() {
            for name in self.tables.find_tables_to_retry() {
                self.reload_table(&name, DdlEffect::ChangesRows).await?;
            }
        }
        self.snapshot.open_windows(&self.tables, &boundary);
        let has_caught_up = self.catch_up_position.as_ref().is_some_and(|position| *position <= boundary);
        if has_caught_up && !self.tables.has_unknown_schema() {
            self.catch_up_position = None;
            self.sender.push(SourceEvent::CaughtUp);
        }
        Ok(())
    }

    async fn handle_schema_mismatch(&mut self, schema: &Schema, error: anyhow::Error) -> Result<()> {
        let name = &schema.table.name;
        if let Some(unknown_label) = error.downcast_ref() {
            labels::fetch_label(&mut self.tables.session, schema, unknown_label).await?;
            self.snapshot.invalidate_chunk(name);
            Ok(())
        } else if self.tables.is_schema_current(schema).await? {
            self.reject_rows(name, error)
        } else {
            self.reload_table(name, DdlEffect::ChangesRows).await
        }
    }

    async fn process_event(&mut self, event: &RawEvent) -> Result<()> {
        self.dispatch_event(event)
            .await
            .with_context(|| format!("in the binlog before {}", self.binlog.position))?;
        if self.transaction.is_none() && self.boundary != self.binlog.position {
            self.advance_boundary().await?;
        }
        Ok(())
    }

    async fn reload_tables(&mut self, names: Vec<TableName>, effect: DdlEffect) -> Result<()> {
        for name in names {
            // A table with an unknown schema is reloaded only after the last of its pending DDL statements.
            if !matches!(self.tables.get_state(&name), Some(TableState::SchemaUnknown(_))) {
                self.reload_table(&name, effect).await?;
            }
        }
        Ok(())
    }

    async fn reload_table(&mut self, name: &TableName, effect: DdlEffect) -> Result<()> {
        self.snapshot.invalidate_chunk(name);
        self.table_maps.invalidate_cache();
        self.tables
            .reload_with_related_tables(name, effect, &self.binlog.position, &mut self.sender.batch)
            .await
    }

    fn reject_rows(&mut self, name: &TableName, error: anyhow::Error) -> Result<()> {
        self.snapshot.invalidate_chunk(name);
        self.table_maps.invalidate_cache();
        self.tables.reject_rows(name, error, &mut self.sender.batch)
    }

    /// Whether each column of `layout` is known to be the corresponding column of `schema`, or a hidden one.
    async fn is_layout_valid(&mut self, schema: &Schema, layout: &RowLayout) -> Result<bool> {
        if !layout.is_compatible_with(&schema.codecs) {
            return Ok(false);
        }
        let extra_count = layout.get_column_count() - schema.codecs.len();
        if extra_count == 0 {
            return Ok(true);
        }
        if !self.tables.is_schema_current(schema).await? {
            return Ok(false);
        }
        self.tables.has_hidden_columns(&schema.table.name, extra_count, &self.binlog.position).await
    }

    async fn resolve_table_map(&mut self, table_map: &TableMap<'_>) -> Result<TableMapping> {
        let Some(name) = self.tables.resolve_name(&table_map.get_table_name()) else {
            return Ok(TableMapping::Unwatched);
        };
        let state = self.tables.get_state(&name).cloned();
        if matches!(state, Some(TableState::SchemaUnknown(_) | TableState::Unreadable(_))) {
            return Ok(TableMapping::Unreadable(name));
        }
        let layout = match table_map.parse_layout() {
            Ok(layout) => layout,
            Err(error) => {
                self.reject_rows(&name, error.context(format!("cannot read the rows of {name}")))?;
                return Ok(TableMapping::Unreadable(name));
            }
        };
        if let Some(TableState::Known(schema)) = state
            && self.is_layout_valid(&schema, &layout).await?
        {
            return Ok(TableMapping::Readable(schema, layout));
        }
        // The table may have been created or altered by DDL that is not in the binlog.
        self.reload_table(&name, DdlEffect::ChangesRows).await?;
        if let Some(TableState::Known(schema)) = self.tables.get_state(&name).cloned() {
            if self.is_layout_valid(&schema, &layout).await? {
                return Ok(TableMapping::Readable(schema, layout));
            }
            if self.binlog.position >= self.tables.session.get_binlog_end().await? {
                let error = anyhow!(
                    "the rows of {name} do not match its definition; the source's user needs SELECT on all of its columns"
                );
                self.reject_rows(&name, error)?;
            }
        }
        Ok(TableMapping::Unreadable(name))
    }

    async fn advance_boundary(&mut self) -> Result<()> {
        self.boundary.clone_from(&self.binlog.position);
        self.table_maps.clear_if_full();
        if self.boundary <= self.checkpoint.position {
            return Ok(());
        }
        if self.boundary.file != self.checkpoint.position.file {
            self.checkpoint.file_created_at = None;
        }
        self.checkpoint.position.clone_from(&self.boundary);
        self.checkpoint.sent_event_count = 0;
        self.checkpoint.oldest_prepared_start =
            self.prepared_transactions.values().map(|transaction| &transaction.start).min().cloned();
        self.sender.mark_position_advanced();
        for name in self.tables.find_tables_to_reload(&self.boundary) {
            self.reload_table(&name, DdlEffect::ChangesRows).await?;
        }
        Ok(())
    }
}
