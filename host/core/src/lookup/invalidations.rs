//! Durable queue of invalidated lookup keys. An entry is removed after all its dependent rows are
//! re-evaluated. Sole owner of `Keyspace::Invalidations`.
//!
//! A change costs one entry, however many rows depend on it.

use std::collections::BTreeMap;
use std::ops::Bound;

use anyhow::Result;

use super::dependents::Dependents;
use crate::row_id::RowId;
use crate::select_step_size;
use crate::storage::{Keyspace, MetaKey, Transaction, decode, encode};
use crate::time::Timestamp;

/// How many dependent rows of a key are re-evaluated with `Priority::Fresh`.
const FRESH_ROWS_PER_KEY: usize = select_step_size(32, 2);
const ROWS_PER_STEP: usize = select_step_size(512, 3);

#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    /// The first few dependent rows of each key.
    Fresh,
    /// The remaining rows of keys with many dependents. The lower priority keeps them from delaying other changes.
    Background,
}

pub struct InvalidatedRow {
    pub row: RowId,
    /// A row that has been evaluated against this version, or a later one, is up to date.
    pub version: u64,
}

struct Invalidation {
    /// The versions of the key's first and last changes.
    first_version: u64,
    last_version: u64,
    /// The last dependent row that was taken.
    cursor: Option<Vec<u8>>,
    /// The version of the first change during the current pass. That change gets a second pass, because a pass that
    /// restarted at each change might never reach the last row.
    next_pass_version: Option<u64>,
}

impl Invalidation {
    fn new(first_version: u64, last_version: u64) -> Self {
        Self { first_version, last_version, cursor: None, next_pass_version: None }
    }
}

/// A queue of invalidations, served round-robin in key order.
#[derive(Default)]
struct Queue {
    entries: BTreeMap<Vec<u8>, Invalidation>,
    last_key: Vec<u8>,
}

impl Queue {
    fn pop(&mut self) -> Option<(Vec<u8>, Invalidation)> {
        let mut later =
            self.entries.range::<[u8], _>((Bound::Excluded(self.last_key.as_slice()), Bound::Unbounded));
        self.last_key = later.next().or(self.entries.first_key_value())?.0.clone();
        self.entries.remove_entry(&self.last_key)
    }
}

#[derive(Default)]
pub(super) struct Invalidations {
    version: u64,
    saved_version: u64,
    fresh: Queue,
    background: Queue,
    fresh_since: Option<Timestamp>,
}

impl Invalidations {
    pub fn open(transaction: &Transaction) -> Result<Self> {
        let version = transaction.load(MetaKey::LookupVersion)?.unwrap_or(0);
        let mut invalidations = Self { version, saved_version: version, ..Self::default() };
        for item in transaction.scan(Keyspace::Invalidations, &[]) {
            let (lookup_key, last_version) = item?;
            invalidations
                .fresh
                .entries
                .insert(lookup_key.to_vec(), Invalidation::new(0, decode(&last_version)?));
            invalidations.fresh_since = Some(transaction.get_time());
        }
        Ok(invalidations)
    }

    pub fn save(&mut self, transaction: &mut Transaction) {
        if self.saved_version != self.version {
            self.saved_version = self.version;
            transaction.save(MetaKey::LookupVersion, &self.version);
        }
    }

    pub fn get_version(&self) -> u64 {
        self.version
    }

    pub fn get_fresh_since(&self) -> Option<Timestamp> {
        self.fresh_since
    }

    pub fn count(&self) -> usize {
        self.fresh.entries.len() + self.background.entries.len()
    }

    pub fn has_any_up_to(&self, version: u64) -> bool {
        self.background
            .entries
            .values()
            .chain(self.fresh.entries.values())
            .any(|entry| entry.first_version <= version)
    }

    pub fn insert(&mut self, transaction: &mut Transaction, lookup_key: &[u8]) {
        self.version += 1;
        transaction.put(Keyspace::Invalidations, lookup_key, &encode(&self.version));
        if let Some(entry) = self.background.entries.get_mut(lookup_key) {
            entry.last_version = self.version;
            entry.next_pass_version.get_or_insert(self.version);
        } else {
            let entry =
                self.fresh.entries.entry(lookup_key.to_vec()).or_insert(Invalidation::new(self.version, 0));
            entry.last_version = self.version;
            self.fresh_since.get_or_insert(transaction.get_time());
        }
    }

    pub fn take_rows(
        &mut self,
        transaction: &mut Transaction,
        dependents: &Dependents,
        priority: Priority,
    ) -> Result<Vec<InvalidatedRow>> {
        let mut rows: Vec<InvalidatedRow> = Vec::new();
        for _ in 0..ROWS_PER_STEP {
            let (next, rows_per_key) = match priority {
                Priority::Fresh => (self.fresh.pop(), FRESH_ROWS_PER_KEY),
                Priority::Background => (self.background.pop(), ROWS_PER_STEP),
            };
            let Some((lookup_key, mut entry)) = next else { break };
            let max_length = rows.len() + rows_per_key;
            let mut has_more_rows = false;
            dependents.visit(transaction, &lookup_key, entry.cursor.as_deref(), |row| {
                has_more_rows = rows.len() == max_length;
                if !has_more_rows {
                    rows.push(InvalidatedRow { row, version: entry.last_version });
                }
                !has_more_rows
            })?;

            if has_more_rows {
                entry.cursor = rows.last().map(|last| last.row.as_bytes().to_vec());
                self.background.entries.insert(lookup_key, entry);
            } else if let Some(version) = entry.next_pass_version {
                self.background.entries.insert(lookup_key, Invalidation::new(version, entry.last_version));
            } else {
                transaction.remove(Keyspace::Invalidations, &lookup_key);
            }
            if rows.len() >= ROWS_PER_STEP {
                break;
            }
        }
        if self.fresh.entries.is_empty() {
            self.fresh_since = None;
        }
        Ok(rows)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::ids::SubscriptionId;
    use crate::storage::MemoryBackend;

    #[test]
    fn a_step_takes_keys_until_it_has_enough_rows() {
        let mut transaction = Transaction::new(Arc::new(MemoryBackend::default()), Timestamp::default());
        let mut dependents = Dependents::open(&transaction).unwrap();
        let mut invalidations = Invalidations::default();
        for slot in 0..5 {
            let lookup_key = [1, slot, 0, 0, 0, 0, 0, 0, 0, 0];
            for row_key in 0..2 {
                let row = RowId::new(SubscriptionId(0), &[slot, row_key]);
                dependents.set(&mut transaction, &lookup_key, &row, true).unwrap();
            }
            invalidations.insert(&mut transaction, &lookup_key);
        }
        dependents.save(&mut transaction).unwrap();
        let rows = invalidations.take_rows(&mut transaction, &dependents, Priority::Fresh).unwrap();
        assert_eq!((rows.len(), invalidations.count()), (4, 3));
    }
}
