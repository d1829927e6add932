//! The rows that depend on each lookup key. Sole owner of `Keyspace::Dependents` and `DependencyDeltas`.
//!
//! Thousands of rows may share one key, and changing one of them rewrites a page of its group. So changes
//! are collected across commits in a log of *deltas*, and a *pass* applies them in key order.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::row_id::RowId;
use crate::select_step_size;
use crate::storage::{Keyspace, MetaKey, Transaction, decode_all, encode_into, get_slot};

/// A pass begins when this many bytes have been logged.
const MAX_LOG_BYTES: usize = select_step_size(2 << 20, 2 << 10);
/// Changes over this size in one commit come from a load. They already share pages, so they bypass the log.
const MIN_BULK_BYTES: usize = select_step_size(256 << 10, 512);

#[derive(Default)]
pub(super) struct Dependents {
    /// The changes that are not logged yet: a range of `unsaved_keys`, and whether that key is added.
    unsaved_changes: Vec<(Range<usize>, bool)>,
    unsaved_keys: Vec<u8>,
    /// The changes that are logged, and not applied yet.
    deltas: BTreeMap<Vec<u8>, bool>,
    log_serials: Range<u64>,
    /// The bytes logged since the last pass began.
    logged_bytes: usize,
    pass: Option<Pass>,
}

/// The progress of a pass, which each commit advances. It is stored, so that a pass can span several runs.
#[derive(Serialize, Deserialize)]
struct Pass {
    last_key: Vec<u8>,
    /// When the pass ends, the log entries before this serial number are removed.
    end_serial: u64,
}

fn apply_changes<'a>(
    transaction: &mut Transaction,
    changes: impl Iterator<Item = (&'a [u8], bool)>,
) -> Result<()> {
    let mut changes = changes.map(|(key, is_added)| (key, is_added.then_some(&[][..]))).collect();
    transaction.change_groups(Keyspace::Dependents, &mut changes)
}

impl Dependents {
    /// Loads the log. Some of its deltas may already be applied, but applying a delta is idempotent.
    pub fn open(transaction: &Transaction) -> Result<Self> {
        let mut dependents =
            Self { pass: transaction.load(MetaKey::DependencyPass)?.flatten(), ..Self::default() };
        for item in transaction.scan(Keyspace::DependencyDeltas, &[]) {
            let (serial, entry) = item?;
            if dependents.log_serials.is_empty() {
                let first_serial = u64::from_be_bytes(serial[..].try_into()?);
                dependents.log_serials = first_serial..first_serial;
            }
            dependents.add_log_entry(&entry)?;
            if dependents.pass.as_ref().is_some_and(|pass| dependents.log_serials.end <= pass.end_serial) {
                dependents.logged_bytes = 0;
            }
        }
        Ok(dependents)
    }

    fn add_log_entry(&mut self, entry: &[u8]) -> Result<()> {
        self.log_serials.end += 1;
        self.logged_bytes += entry.len();
        for (key, is_added) in decode_all::<(&[u8], bool)>(entry)? {
            self.deltas.insert(key.to_vec(), is_added);
        }
        Ok(())
    }

    pub fn set(
        &mut self,
        transaction: &mut Transaction,
        lookup_key: &[u8],
        row: &RowId,
        is_dependent: bool,
    ) -> Result<()> {
        let start = self.unsaved_keys.len();
        self.unsaved_keys.extend_from_slice(lookup_key);
        self.unsaved_keys.extend_from_slice(row.as_bytes());
        self.unsaved_changes.push((start..self.unsaved_keys.len(), is_dependent));
        if self.unsaved_keys.len() > MAX_LOG_BYTES {
            self.save(transaction)?;
        }
        Ok(())
    }

    /// Writes the unsaved changes to `transaction`, and advances the pass. Call it before each commit.
    pub fn save(&mut self, transaction: &mut Transaction) -> Result<()> {
        let changes = self
            .unsaved_changes
            .iter()
            .map(|(range, is_added)| (&self.unsaved_keys[range.clone()], *is_added));
        if self.unsaved_keys.len() > MIN_BULK_BYTES && self.log_serials.is_empty() && self.deltas.is_empty() {
            apply_changes(transaction, changes)?;
        } else if !self.unsaved_changes.is_empty() {
            let mut entry = Vec::new();
            for (key, is_added) in changes {
                encode_into(&(serde_bytes::Bytes::new(key), is_added), &mut entry);
            }
            transaction.put(Keyspace::DependencyDeltas, &self.log_serials.end.to_be_bytes(), &entry);
            self.add_log_entry(&entry)?;
            // Apply deltas at twice their arrival rate, so that the pass terminates.
            self.advance_pass(transaction, 2 * self.unsaved_changes.len())?;
        }
        self.unsaved_changes.clear();
        self.unsaved_keys.clear();
        Ok(())
    }

    fn advance_pass(&mut self, transaction: &mut Transaction, max_deltas: usize) -> Result<()> {
        if self.pass.is_none() && self.logged_bytes > MAX_LOG_BYTES {
            self.pass = Some(Pass { last_key: Vec::new(), end_serial: self.log_serials.end });
            self.logged_bytes = 0;
        }
        let Some(Pass { last_key, end_serial }) = self.pass.take() else { return Ok(()) };
        let later_keys = (Bound::Excluded(last_key), Bound::Unbounded);
        let mut deltas: Vec<(Vec<u8>, bool)> =
            self.deltas.extract_if(later_keys, |_, _| true).take(max_deltas).collect();
        apply_changes(transaction, deltas.iter().map(|(key, is_added)| (key.as_slice(), *is_added)))?;
        if deltas.len() == max_deltas {
            self.pass = deltas.pop().map(|(last_key, _)| Pass { last_key, end_serial });
        } else {
            for serial in self.log_serials.start..end_serial {
                transaction.remove(Keyspace::DependencyDeltas, &serial.to_be_bytes());
            }
            self.log_serials.start = end_serial;
        }
        transaction.save(MetaKey::DependencyPass, &self.pass);
        Ok(())
    }

    /// Visits the dependent rows of `lookup_key` with ids greater than `after`, in order, until `visit` returns false.
    /// Unsaved changes are not visible.
    pub fn visit(
        &self,
        transaction: &Transaction,
        lookup_key: &[u8],
        after: Option<&[u8]>,
        mut visit: impl FnMut(RowId) -> bool,
    ) -> Result<()> {
        let later_keys =
            (Bound::Excluded([lookup_key, after.unwrap_or_default()].concat()), Bound::Unbounded);
        let deltas = self
            .deltas
            .range(later_keys)
            .map_while(|(key, is_added)| Some((key.strip_prefix(lookup_key)?, *is_added)));
        let mut deltas = deltas.peekable();
        let mut is_done = false;
        // Returns whether to continue.
        let mut visit_if_present = |row: &[u8], is_present: bool| {
            is_done = is_done || (is_present && !visit(RowId::from_bytes(row)));
            !is_done
        };
        let head = transaction.get(Keyspace::Dependents, get_slot(lookup_key))?;
        transaction.visit_group(
            Keyspace::Dependents,
            head.as_ref(),
            lookup_key,
            after,
            |stored_row, _| {
                while let Some((row, is_added)) = deltas.next_if(|(row, _)| *row < stored_row) {
                    if !visit_if_present(row, is_added) {
                        return Ok(false);
                    }
                }
                let own_delta = deltas.next_if(|(row, _)| *row == stored_row);
                Ok(visit_if_present(stored_row, own_delta.is_none_or(|(_, is_added)| is_added)))
            },
        )?;
        for (row, is_added) in deltas {
            if !visit_if_present(row, is_added) {
                break;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;
    use crate::ids::SubscriptionId;
    use crate::storage::MemoryBackend;
    use crate::time::Timestamp;

    fn generate_dependency() -> impl Strategy<Value = ([u8; 3], u8)> {
        ([1..2_u8, 0..2_u8, 0..3_u8], 0..40_u8)
    }

    fn make_row_id(number: u8) -> RowId {
        RowId::new(SubscriptionId(0), &[number; 30])
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::make_proptest_config() })]

        #[test]
        fn dependents_equal_a_set_across_restarts_and_the_log_stays_bounded(
            rounds in prop::collection::vec(
                (prop::collection::vec((generate_dependency(), any::<bool>()), 0..20), generate_dependency(), 1..30_usize, prop::bool::weighted(0.2)),
                1..100,
            )
        ) {
            let mut transaction = Transaction::new(Arc::new(MemoryBackend::default()), Timestamp::default());
            let mut dependents = Dependents::default();
            let mut model = BTreeSet::new();
            for (changes, (lookup_key, after), limit, restarts) in rounds {
                for (dependency, is_dependent) in changes {
                    dependents.set(&mut transaction, &dependency.0, &make_row_id(dependency.1), is_dependent).unwrap();
                    if is_dependent {
                        model.insert(dependency);
                    } else {
                        model.remove(&dependency);
                    }
                }
                dependents.save(&mut transaction).unwrap();
                if restarts {
                    dependents = Dependents::open(&transaction).unwrap();
                }
                let log_bytes: usize = transaction.scan(Keyspace::DependencyDeltas, &[]).map(|item| item.unwrap().1.len()).sum();
                prop_assert!(log_bytes < 4 * MAX_LOG_BYTES);

                let mut visited = Vec::new();
                let visit = |row: RowId| {
                    visited.push((lookup_key, row.get_row_key()[0]));
                    visited.len() < limit
                };
                dependents.visit(&transaction, &lookup_key, Some(make_row_id(after).as_bytes()), visit).unwrap();
                let expected: Vec<_> = model.range((lookup_key, after + 1)..=(lookup_key, u8::MAX)).take(limit).copied().collect();
                prop_assert_eq!(visited, expected);
            }
        }
    }

    #[test]
    fn changes_are_logged_unless_they_are_a_load_into_an_empty_log() {
        let mut transaction = Transaction::new(Arc::new(MemoryBackend::default()), Timestamp::default());
        let mut dependents = Dependents::default();
        // 20 rows exceed `MIN_BULK_BYTES`. All logged rows together stay below `MAX_LOG_BYTES`.
        for (numbers, expected_delta_count) in [(0..20, 0), (20..21, 1), (21..41, 21)] {
            for number in numbers {
                dependents.set(&mut transaction, &[1, 0, 0], &make_row_id(number), true).unwrap();
            }
            dependents.save(&mut transaction).unwrap();
            assert_eq!(dependents.deltas.len(), expected_delta_count);
        }
    }
}
