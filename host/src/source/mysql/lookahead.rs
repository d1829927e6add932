//! Finds the DDL between the stream's position and the end of the binlog.
//!
//! The server only reports a table's current definition. That definition is also valid at the stream's
//! position if no statement in between changes the table's columns.

use anyhow::Result;
use rowmill_core::record::TableName;

use super::binlog::Binlog;
use super::event::{BinlogEvent, EventParser};
use super::position::{Checkpoint, Position};
use super::schema::CharsetCache;
use super::session::Session;
use super::statement::{DdlEffect, Statement};
use crate::sql;

pub struct DdlLookahead {
    /// The checkpoint at connection time. DDL that it already covers is ignored.
    start_checkpoint: Checkpoint,
    /// The end of the scanned range, so that no part of the binlog is scanned twice.
    scanned_until: Option<Position>,
    /// Each DDL statement with its end position.
    statements: Vec<(Position, Statement)>,
}

impl DdlLookahead {
    pub fn new(start_checkpoint: Checkpoint) -> Self {
        Self { start_checkpoint, scanned_until: None, statements: Vec::new() }
    }

    /// Scans from `stream_position` to the current end of the binlog.
    pub async fn scan_binlog(
        &mut self,
        session: &mut Session,
        charsets: &mut CharsetCache,
        stream_position: &Position,
    ) -> Result<()> {
        self.statements.retain(|(end, _)| end > stream_position);
        let scan_start = match &self.scanned_until {
            Some(scanned_until) => scanned_until.max(stream_position).clone(),
            None => stream_position.clone(),
        };
        let scan_end = session.get_binlog_end().await?;
        if scan_start >= scan_end {
            return Ok(());
        }
        let mut binlog = Binlog::open(&session.server, scan_start.to_requestable()).await?;
        let mut parser = EventParser::default();
        let mut is_duplicate = false;
        while binlog.position < scan_end {
            let event_start = binlog.position.clone();
            let raw_event = sql::run_with_timeout(session.server.timeout, binlog.read_event()).await?;
            let event = parser.parse_event(&raw_event)?;
            if let BinlogEvent::TransactionStart { gtid, .. } = &event {
                is_duplicate = self.start_checkpoint.is_duplicate(gtid.as_ref(), &event_start);
            }
            if let BinlogEvent::Query(query) = event
                && !is_duplicate
                && binlog.position > scan_start
                && *query.text != *b"BEGIN"
            {
                let statement = charsets.parse_statement(session, &query).await?;
                if matches!(statement, Statement::Ddl(..) | Statement::DropDatabase(_)) {
                    self.statements.push((binlog.position.clone(), statement));
                }
            }
        }
        self.scanned_until = Some(scan_end);
        Ok(())
    }

    /// Returns the end of the last scanned statement that changes the columns of `table` or replaces it.
    pub fn find_last_change(
        &self,
        table: &TableName,
        is_same_name: impl Fn(&str, &str) -> bool,
    ) -> Option<&Position> {
        let effects = self.iter_effects(table, is_same_name);
        effects.filter(|(_, effect)| *effect > DdlEffect::DropsForeignKey).map(|(end, _)| end).last()
    }

    pub fn has_any_ddl(&self, table: &TableName, is_same_name: impl Fn(&str, &str) -> bool) -> bool {
        self.iter_effects(table, is_same_name).next().is_some()
    }

    pub fn has_foreign_key_drop(&self, table: &TableName, is_same_name: impl Fn(&str, &str) -> bool) -> bool {
        self.iter_effects(table, is_same_name).any(|(_, effect)| effect == DdlEffect::DropsForeignKey)
    }

    fn iter_effects(
        &self,
        table: &TableName,
        is_same_name: impl Fn(&str, &str) -> bool,
    ) -> impl Iterator<Item = (&Position, DdlEffect)> {
        self.statements.iter().filter_map(move |(end, statement)| match statement {
            Statement::Ddl(targets, effect) => targets
                .iter()
                .any(|target| {
                    is_same_name(&target.database, &table.database) && is_same_name(&target.name, &table.name)
                })
                .then_some((end, *effect)),
            Statement::DropDatabase(database) => {
                is_same_name(database, &table.database).then_some((end, DdlEffect::ChangesRows))
            }
            _ => None,
        })
    }
}
