//! Reads the addresses of all rows of a target table.

use std::sync::Arc;

use anyhow::{Result, ensure};
use rowmill_core::catalog::Target;
use rowmill_core::outbox::Address;
use rowmill_core::record::{Cause, ImageBuffer, Record, TableName};
use rowmill_core::source::{Cursor, SourceState};

use super::key::write_address;
use super::surrogate_key::{self, SURROGATE_COLUMN};
use crate::config::Server;
use crate::source::mysql::{Schema, TableReader};

const INITIAL_ROWS_PER_READ: usize = 100;
const MAX_ROWS_PER_READ: usize = 5000;
const TARGET_BYTES_PER_READ: usize = 2 << 20;

/// A target table, as the source connector reads it.
pub struct TargetTable {
    pub reader: TableReader,
    /// The table's schema, with the target's key columns as its key.
    pub schema: Arc<Schema>,
}

/// The progress of `TargetTable::read_page`.
pub struct TableScan {
    cursor: Option<Cursor>,
    row_limit: usize,
    has_ended: bool,
}

impl Default for TableScan {
    fn default() -> Self {
        Self { cursor: None, row_limit: INITIAL_ROWS_PER_READ, has_ended: false }
    }
}

impl TargetTable {
    /// Opens the table `name` for reading. Returns `None` if it does not exist.
    pub async fn open(server: &Server, name: &str, key: &[String]) -> Result<Option<Self>> {
        let mut reader = TableReader::open(server, &SourceState::new()).await?;
        let table_name = TableName::new(server.get_database().unwrap_or_default(), name);
        Ok(reader.read_schema(&table_name, &[], key).await?.map(|schema| Self { reader, schema }))
    }

    /// Returns the next page of `scan`, or `None` after the last page.
    pub async fn read_page(&mut self, scan: &mut TableScan) -> Result<Option<ImageBuffer>> {
        if scan.has_ended {
            return Ok(None);
        }
        let (rows, cursor) =
            self.reader.read_chunk(&self.schema, None, scan.cursor.as_ref(), scan.row_limit).await?;
        scan.has_ended = cursor.is_none();
        scan.cursor = cursor;
        scan.row_limit =
            (rows.len() * TARGET_BYTES_PER_READ / rows.get_byte_count().max(1)).clamp(1, MAX_ROWS_PER_READ);
        Ok(Some(rows))
    }

    /// Visits the address and the image of each of `rows`. A row with a null in its key has no address, unless the
    /// target has had such a key.
    pub fn visit_addresses<'a>(
        &self,
        target: &Target,
        rows: &'a ImageBuffer,
        mut visit: impl FnMut(Address<'_>, &'a [u8]) -> Result<()>,
    ) -> Result<()> {
        let table = &self.schema.table;
        let key_names = table.get_key_names();
        ensure!(
            key_names.len() == target.key.len(),
            "table {} lacks some of the target's key columns ({})",
            table.name,
            target.key.join(", ")
        );
        let allows_null =
            surrogate_key::is_required(&target.schema) || table.find_column_index(SURROGATE_COLUMN).is_some();
        let mut record = Record::default();
        for image in rows.iter() {
            let mut key = Vec::new();
            let mut exact_key = Vec::new();
            record.load(table, Cause::Snapshot, image);
            if (allows_null || !record.has_null_in_key())
                && write_address(&key_names, &record, &mut key, &mut exact_key).is_ok()
            {
                let routing = (!exact_key.is_empty()).then_some(exact_key.as_slice());
                visit(Address { target: target.id, key: &key, routing, part: None }, image)?;
            }
        }
        Ok(())
    }
}
