//! Maps each binlog table id to its table and row layout.

use std::sync::Arc;

use anyhow::{Context, Result};
use foldhash::HashMap;
use rowmill_core::record::TableName;

use super::decode::RowLayout;
use super::schema::Schema;

/// The binlog never reports that a table id is obsolete, so the cache is cleared above this size.
const MAX_ENTRIES: usize = 20_000;

pub enum TableMapping {
    Readable(Arc<Schema>, RowLayout),
    /// A watched table whose definition at this position is unknown.
    Unreadable(TableName),
    Unwatched,
}

struct CacheEntry {
    event_data: Vec<u8>,
    mapping: TableMapping,
}

/// Caches parsed table map events. One precedes the rows of every statement, and rarely changes for a table id.
#[derive(Default)]
pub struct TableMapCache(HashMap<u64, CacheEntry>);

impl TableMapCache {
    pub fn contains(&self, table_id: u64, event_data: &[u8]) -> bool {
        self.0.get(&table_id).is_some_and(|entry| entry.event_data == event_data)
    }

    pub fn insert(&mut self, table_id: u64, event_data: &[u8], mapping: TableMapping) {
        self.0.insert(table_id, CacheEntry { event_data: event_data.to_vec(), mapping });
    }

    pub fn get(&self, table_id: u64) -> Result<&TableMapping> {
        let mapping = self.0.get(&table_id).map(|entry| &entry.mapping);
        mapping.context("a row event has no table map; a `start` position must be a transaction boundary")
    }

    /// Makes `contains` false for every id. `get` still returns the mappings for the current statement.
    pub fn invalidate_cache(&mut self) {
        for entry in self.0.values_mut() {
            entry.event_data.clear();
        }
    }

    /// Clears the cache if it exceeds `MAX_ENTRIES`. Must only be called between transactions.
    pub fn clear_if_full(&mut self) {
        if self.0.len() > MAX_ENTRIES {
            self.0.clear();
        }
    }
}
