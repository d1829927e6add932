//! Buffers the events of one transaction, and emits its changes when it commits.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use mysql_async::binlog::events::Event as RawEvent;
use rowmill_core::error::{describe_error, lock};
use rowmill_core::record::{SourceInfo, TableName};
use rowmill_core::source::SourceEvent;

use super::Stream;
use crate::source::mysql::decode::RowsEvent;
use crate::source::mysql::event::{BinlogEvent, Query};
use crate::source::mysql::gtid::Gtid;
use crate::source::mysql::labels;
use crate::source::mysql::position::Position;
use crate::source::mysql::resume::create_divergence_error;
use crate::source::mysql::spool::{Spool, SpooledEvent};
use crate::source::mysql::statement::{DdlEffect, Statement};
use crate::source::mysql::table_map_cache::TableMapping;

/// A prepared XA transaction that is larger than this is spilled to disk.
const MAX_PREPARED_MEMORY_BYTES: usize = 64 << 10;

pub struct Transaction {
    pub start: Position,
    gtid: Option<Gtid>,
    /// Whether the transaction ends at a commit event, not after one statement.
    is_multi_statement: bool,
    is_xa: bool,
    /// Whether the pipeline has already received this transaction.
    is_duplicate: bool,
    row_event_count: u64,
    spool: Spool,
    /// The tables with changes that cannot be decoded, each with the reason.
    log_gaps: BTreeMap<TableName, &'static str>,
}

impl Transaction {
    /// Whether the events are discarded. A duplicate XA transaction is not skipped, because it may be uncommitted.
    fn is_skipped(&self) -> bool {
        self.is_duplicate && !self.is_xa
    }
}

impl Stream<'_> {
    pub(super) async fn dispatch_event(&mut self, event: &RawEvent) -> Result<()> {
        match self.parser.parse_event(event)? {
            BinlogEvent::Ignored => {}
            BinlogEvent::FormatDescription { created_at } => self.verify_creation_time(created_at)?,
            BinlogEvent::PreviousGtids(gtids) => {
                if self.tables.server_info.has_gtids {
                    self.checkpoint.gtids.get_or_insert_default().extend(&gtids);
                }
            }
            BinlogEvent::TransactionStart { gtid, is_multi_statement, is_xa } => {
                // A server crash can leave an unterminated transaction, which was never committed.
                self.transaction = None;
                let is_duplicate = self.checkpoint.is_duplicate(gtid.as_ref(), &self.boundary);
                let transaction = self.get_or_begin_transaction();
                transaction.gtid = gtid;
                transaction.is_multi_statement = is_multi_statement;
                transaction.is_xa = is_xa;
                transaction.is_duplicate |= is_duplicate;
            }
            BinlogEvent::Query(query) => self.handle_query(&query, event).await?,
            BinlogEvent::TableMap(table_map) => {
                let is_cached = self.table_maps.contains(table_map.table_id, event.data());
                if !is_cached && !self.get_or_begin_transaction().is_skipped() {
                    let mapping = self.resolve_table_map(&table_map).await?;
                    self.table_maps.insert(table_map.table_id, event.data(), mapping);
                }
            }
            BinlogEvent::Rows(rows_event) => self.handle_rows(rows_event, event.data()).await?,
            BinlogEvent::Commit => self.commit_transaction(None, event).await?,
            BinlogEvent::XaPrepare(xid) => {
                if let Some(mut transaction) = self.end_transaction() {
                    transaction
                        .spool
                        .spill_if_larger_than(MAX_PREPARED_MEMORY_BYTES, self.spool_directory)?;
                    self.prepared_transactions.insert(xid, transaction);
                }
            }
            BinlogEvent::Incident => {
                self.record_gap_in_all_tables(
                    "the source logged an incident: changes are missing from its binlog",
                );
                self.finish_statement(event).await?;
            }
        }
        Ok(())
    }

    /// Fails if the checkpoint's file has been replaced by another file with the same name.
    fn verify_creation_time(&mut self, created_at: u32) -> Result<()> {
        if self.binlog.position.file != self.checkpoint.position.file {
            return Ok(());
        }
        let expected = self.checkpoint.file_created_at.replace(created_at);
        if expected.is_some_and(|expected| expected != created_at) {
            let reason = format!("the file {} has a different creation time", self.checkpoint.position.file);
            return Err(create_divergence_error(&self.tables.session.server, &reason));
        }
        Ok(())
    }

    fn get_or_begin_transaction(&mut self) -> &mut Transaction {
        self.transaction.get_or_insert_with(|| Transaction {
            start: self.boundary.clone(),
            gtid: None,
            is_multi_statement: false,
            is_xa: false,
            is_duplicate: self.boundary < self.checkpoint.position,
            row_event_count: 0,
            spool: Spool::default(),
            log_gaps: BTreeMap::new(),
        })
    }

    fn record_gap(&mut self, tables: Vec<TableName>, reason: &'static str) {
        self.get_or_begin_transaction().log_gaps.extend(tables.into_iter().map(|table| (table, reason)));
    }

    fn record_gap_in_all_tables(&mut self, reason: &'static str) {
        self.record_gap(self.tables.iter_names().cloned().collect(), reason);
    }

    async fn handle_query(&mut self, query: &Query<'_>, event: &RawEvent) -> Result<()> {
        let statement = if *query.text == *b"BEGIN" {
            Statement::Begin { is_xa: false }
        } else {
            self.tables.parse_statement(query).await?
        };
        match &statement {
            Statement::Ddl(tables, _) => {
                lock(&self.sender.schema_changes).tables.extend(tables.iter().cloned())
            }
            // DDL on a view is `Other`.
            Statement::DropDatabase(_) | Statement::Other => {
                lock(&self.sender.schema_changes).has_unknown_changes = true
            }
            _ => {}
        }
        let transaction = self.get_or_begin_transaction();
        match statement {
            Statement::Begin { is_xa } => {
                transaction.is_multi_statement = true;
                transaction.is_xa = is_xa;
            }
            Statement::Commit => transaction.is_multi_statement = false,
            // Changes to non-transactional tables survive a rollback, but are logged separately or as statements.
            Statement::Rollback => {
                transaction.is_multi_statement = false;
                transaction.spool = Spool::default();
            }
            Statement::Savepoint(name) => transaction.spool.set_savepoint(name, transaction.row_event_count),
            Statement::RollbackTo(name) => transaction.spool.roll_back_to(&name, transaction.row_event_count),
            Statement::XaRollback(xid) => {
                self.prepared_transactions.remove(&xid);
            }
            Statement::XaCommit(xid) => {
                if let Some(prepared) = self.prepared_transactions.remove(&xid) {
                    return self.commit_transaction(Some(prepared), event).await;
                }
                self.record_gap_in_all_tables(
                    "a committed XA transaction was prepared before the start position",
                );
            }
            Statement::Other => {}
            _ if transaction.is_skipped() => {}
            Statement::Truncate(name) => {
                if let Some(name) = self.tables.resolve_name(&name) {
                    let source_info = self.create_source_info(event);
                    self.snapshot.invalidate_chunk(&name);
                    self.sender.push(SourceEvent::Truncated(name, source_info));
                }
            }
            Statement::Ddl(names, effect) => {
                let mut names: Vec<TableName> =
                    names.iter().filter_map(|name| self.tables.resolve_name(name)).collect();
                names.sort();
                names.dedup();
                self.reload_tables(names, effect).await?;
            }
            Statement::DropDatabase(database) => {
                let names = self.tables.find_tables_in_database(&database);
                self.reload_tables(names, DdlEffect::ChangesRows).await?;
            }
            Statement::Write { targets, identifiers } => {
                let written_tables = self.tables.find_written_tables(&targets, &identifiers).await?;
                self.record_gap(written_tables, "a write was logged as a statement, not as rows");
            }
        }
        self.finish_statement(event).await
    }

    async fn finish_statement(&mut self, event: &RawEvent) -> Result<()> {
        if self.get_or_begin_transaction().is_multi_statement {
            return Ok(());
        }
        self.commit_transaction(None, event).await
    }

    async fn handle_rows(&mut self, rows_event: RowsEvent, data: &[u8]) -> Result<()> {
        let is_skipped = self.get_or_begin_transaction().is_skipped();
        let Some(transaction) = &mut self.transaction else { return Ok(()) };
        let event_index = transaction.row_event_count;
        transaction.row_event_count += 1;
        if is_skipped {
            return Ok(());
        }
        let (schema, layout) = match self.table_maps.get(RowsEvent::parse_table_id(data)?)? {
            TableMapping::Unwatched => return Ok(()),
            TableMapping::Unreadable(name) => {
                let reason = "its rows were logged under a definition that later DDL replaced, or while it was unreadable";
                transaction.log_gaps.insert(name.clone(), reason);
                return Ok(());
            }
            TableMapping::Readable(schema, layout) => (schema, layout),
        };
        let gap_reason = loop {
            let error = match rows_event.decode(data, layout, &schema.codecs) {
                Ok(changes) => {
                    let event =
                        SpooledEvent { index: event_index, table: Arc::clone(&schema.table), changes };
                    return transaction.spool.push(event, self.spool_directory);
                }
                Err(error) => error,
            };
            let Some(unknown_label) = error.downcast_ref() else {
                // The log gap triggers a refresh, which reads the current rows.
                tracing::warn!(table = %schema.table.name, error = %describe_error(&error), "cannot decode a row event");
                break "one of its row events could not be decoded";
            };
            if !labels::fetch_label(&mut self.tables.session, schema, unknown_label).await? {
                break "a row contained an ENUM or SET member whose label the server does not report";
            }
        };
        transaction.log_gaps.insert(schema.table.name.clone(), gap_reason);
        Ok(())
    }

    fn create_source_info(&mut self, event: &RawEvent) -> SourceInfo {
        let header = event.header();
        let Transaction { start, gtid, .. } = self.get_or_begin_transaction();
        SourceInfo {
            unix_millis: i64::from(header.timestamp()) * 1000,
            server_id: header.server_id(),
            file: Arc::clone(&start.file),
            position: start.offset,
            gtid: gtid.as_ref().map(|gtid| gtid.to_string().into()),
        }
    }

    /// Emits the changes of the current transaction, or of the `prepared` XA transaction that it commits.
    async fn commit_transaction(&mut self, prepared: Option<Transaction>, event: &RawEvent) -> Result<()> {
        self.sender.last_commit_unix_millis = Some(i64::from(event.header().timestamp()) * 1000 + 999);
        let transaction = self.get_or_begin_transaction();
        let is_duplicate = transaction.is_duplicate;
        let (spool, log_gaps) = match prepared {
            Some(prepared) => (prepared.spool, prepared.log_gaps),
            None => (std::mem::take(&mut transaction.spool), std::mem::take(&mut transaction.log_gaps)),
        };
        if !is_duplicate && !spool.is_empty() {
            let source_info = self.create_source_info(event);
            for spooled_event in spool.into_events()? {
                let SpooledEvent { index, table, changes } = spooled_event?;
                self.snapshot.deduplicate_window(&table, &changes, &self.binlog.position);
                if index < self.checkpoint.sent_event_count {
                    continue;
                }
                if self.sender.is_full() {
                    self.checkpoint.sent_event_count = index;
                    self.sender.send_batch(&self.checkpoint).await?;
                }
                self.sender.push(SourceEvent::Changes(table, changes, source_info.clone()));
            }
        }
        if !is_duplicate {
            for (table, reason) in log_gaps {
                let reason = format!("{reason}, at {}", self.binlog.position);
                self.sender.push(SourceEvent::LogGap { table, reason });
            }
        }
        self.end_transaction();
        Ok(())
    }

    fn end_transaction(&mut self) -> Option<Transaction> {
        let transaction = self.transaction.take()?;
        match (&transaction.gtid, &mut self.checkpoint.gtids) {
            (Some(gtid), Some(gtids)) => gtids.insert(gtid),
            (None, gtids) => *gtids = None,
            (Some(_), None) => {}
        }
        self.snapshot.count_transaction();
        Some(transaction)
    }
}
