//! The minimum or the maximum of a group: the first entry of a multiset.
//!
//! A seek in the store is slow, so the first entries, the *head*, are kept in the group's own state instead. When the
//! head is empty, the search for the next entries starts after the tombstones of the earlier ones. An entry that is
//! stored before those tombstones would make later searches cross them again, so the range that it skips is recorded as
//! a *gap*.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::contribution::Input;
use super::multiset::{Entry, Multiset, is_truncated};
use crate::error::StorageError;
use crate::select_step_size;
use crate::storage::Transaction;

const MAX_HEAD_ENTRIES: usize = select_step_size(16, 2);
const MAX_GAPS: usize = 8;

#[derive(Serialize, Deserialize)]
struct HeadEntry {
    #[serde(with = "serde_bytes")]
    key: Vec<u8>,
    #[serde(with = "serde_bytes")]
    packed_value: Vec<u8>,
}

/// A range of keys, excluding both ends, that has no stored entry.
#[derive(Serialize, Deserialize)]
struct Gap {
    #[serde(with = "serde_bytes")]
    start: Vec<u8>,
    #[serde(with = "serde_bytes")]
    end: Vec<u8>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Extremum {
    /// The entries before all stored entries, in ascending order. None has a truncated key.
    head: Vec<HeadEntry>,
    stored_count: usize,
    /// No stored entry has a lower key.
    #[serde(with = "serde_bytes")]
    lower_bound: Vec<u8>,
    /// The lowest key that was removed from the store.
    #[serde(with = "serde_bytes")]
    lowest_tombstone: Option<Vec<u8>>,
    /// Disjoint gaps after `lower_bound`, in ascending order.
    gaps: Vec<Gap>,
}

impl Extremum {
    pub fn insert(
        &mut self,
        transaction: &mut Transaction,
        multiset: &Multiset,
        key: Vec<u8>,
        input: Input<'_>,
    ) {
        let index = self.head.partition_point(|entry| entry.key < key);
        if !is_truncated(input) && (self.stored_count == 0 || key < self.lower_bound) {
            self.head.insert(index, HeadEntry { key, packed_value: input.packed_value.to_vec() });
            self.shorten_head(transaction, multiset, MAX_HEAD_ENTRIES);
        } else {
            self.shorten_head(transaction, multiset, index);
            multiset.insert(transaction, &key, input.sort_key, input.packed_value);
            self.record_stored_key(key);
        }
    }

    /// Moves the entries after the first `length` from the head to the store.
    fn shorten_head(&mut self, transaction: &mut Transaction, multiset: &Multiset, length: usize) {
        while self.head.len() > length
            && let Some(entry) = self.head.pop()
        {
            multiset.insert(transaction, &entry.key, &[], &entry.packed_value);
            self.record_stored_key(entry.key);
        }
    }

    fn record_stored_key(&mut self, key: Vec<u8>) {
        if self.stored_count == 0 {
            self.gaps.clear();
            self.lower_bound = key;
        } else if key < self.lower_bound {
            let end = std::mem::replace(&mut self.lower_bound, key);
            if self.lowest_tombstone.as_ref().is_some_and(|lowest| *lowest < end) {
                self.gaps.insert(0, Gap { start: self.lower_bound.clone(), end });
            }
        } else if let Some(index) = self.gaps.iter().position(|gap| gap.start < key && key < gap.end) {
            let end = std::mem::replace(&mut self.gaps[index].end, key.clone());
            self.gaps.insert(index + 1, Gap { start: key, end });
        }
        self.gaps.truncate(MAX_GAPS);
        self.stored_count += 1;
    }

    pub fn remove(&mut self, transaction: &mut Transaction, multiset: &Multiset, key: &[u8]) {
        match self.head.binary_search_by(|entry| entry.key.as_slice().cmp(key)) {
            Ok(index) => drop(self.head.remove(index)),
            Err(_) => self.remove_stored_key(transaction, multiset, key),
        }
    }

    fn remove_stored_key(&mut self, transaction: &mut Transaction, multiset: &Multiset, key: &[u8]) {
        multiset.remove(transaction, key);
        self.stored_count -= 1;
        if self.lowest_tombstone.as_deref().is_none_or(|lowest| key < lowest) {
            self.lowest_tombstone = Some(key.to_vec());
        }
    }

    /// Returns the packed value of the first entry, or `None` if the multiset is empty.
    pub fn find_value(
        &mut self,
        transaction: &mut Transaction,
        multiset: &Multiset,
    ) -> Result<Option<Vec<u8>>> {
        if self.head.is_empty() && self.stored_count > 0 {
            for entry in self.read_lowest_entries(transaction, multiset)? {
                self.lower_bound.clone_from(&entry.key);
                if is_truncated(entry.get_input()) {
                    if !self.head.is_empty() {
                        break;
                    }
                    let first = multiset.resolve_truncation(transaction, entry)?;
                    return Ok(Some(first.get_input().packed_value.to_vec()));
                }
                self.remove_stored_key(transaction, multiset, &entry.key);
                let packed_value = entry.get_input().packed_value.to_vec();
                self.head.push(HeadEntry { key: entry.key, packed_value });
            }
        }
        Ok(self.head.first().map(|entry| entry.packed_value.clone()))
    }

    /// Reads at least one of the stored entries with the lowest keys.
    fn read_lowest_entries(&mut self, transaction: &Transaction, multiset: &Multiset) -> Result<Vec<Entry>> {
        let limit = MAX_HEAD_ENTRIES.min(self.stored_count);
        loop {
            let end = self.gaps.first().map(|gap| gap.start.as_slice());
            let entries: Vec<Entry> =
                multiset.scan(transaction, &self.lower_bound, end).take(limit).collect::<Result<_>>()?;
            if !entries.is_empty() {
                return Ok(entries);
            }
            ensure!(!self.gaps.is_empty(), StorageError::Corrupt);
            self.lower_bound = self.gaps.remove(0).end;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;
    use crate::derived::multiset::Direction;
    use crate::derived::write_accumulator_input;
    use crate::record::Value;
    use crate::storage::{MemoryBackend, decode, encode};
    use crate::time::Timestamp;

    struct Fixture {
        transaction: Transaction,
        multiset: Multiset,
        extremum: Extremum,
        /// Each entry's value and contribution id.
        entries: BTreeSet<(u16, u8)>,
    }

    impl Fixture {
        fn new(direction: Direction) -> Self {
            Self {
                transaction: Transaction::new(Arc::new(MemoryBackend::default()), Timestamp::default()),
                multiset: Multiset { prefix: vec![1], direction },
                extremum: Extremum::default(),
                entries: BTreeSet::new(),
            }
        }

        /// Inserts the entry, or removes it if it exists. The sort keys of the values from 8 to 15 are truncated.
        fn toggle(&mut self, value: u16, id: u8) {
            let padding_length = if value / 8 == 1 { 30 } else { 0 };
            let sort_key =
                [&(value / 4).to_be_bytes()[..], &vec![0; padding_length], &value.to_be_bytes()].concat();
            let mut encoded = Vec::new();
            write_accumulator_input(&sort_key, Value::Int(value.into()), &mut encoded);
            let input = Input::decode(&encoded);
            let key = self.multiset.make_key(input, &[id]);
            if self.entries.remove(&(value, id)) {
                self.extremum.remove(&mut self.transaction, &self.multiset, &key);
            } else {
                self.entries.insert((value, id));
                self.extremum.insert(&mut self.transaction, &self.multiset, key, input);
            }
        }

        fn assert_finds_first_value(&mut self) {
            self.extremum = decode(&encode(&self.extremum)).unwrap();
            let is_ascending = self.multiset.direction == Direction::Ascending;
            let expected = if is_ascending { self.entries.first() } else { self.entries.last() };
            let actual = self.extremum.find_value(&mut self.transaction, &self.multiset).unwrap();
            assert_eq!(
                actual.as_deref().map(Value::unpack),
                expected.map(|&(value, _)| Value::Int(value.into()))
            );
        }
    }

    proptest! {
        #![proptest_config(crate::make_proptest_config())]

        #[test]
        fn the_first_value_equals_that_of_a_sorted_set(
            is_ascending: bool,
            steps in prop::collection::vec((0..6_u8, 0..24_u16, 0..2_u8), 0..300)
        ) {
            let mut fixture = Fixture::new(if is_ascending { Direction::Ascending } else { Direction::Descending });
            for (action, value, id) in steps {
                let first = if is_ascending { fixture.entries.first() } else { fixture.entries.last() };
                match (action, first) {
                    (0, _) => fixture.assert_finds_first_value(),
                    (1..3, Some(&(value, id))) => fixture.toggle(value, id),
                    _ => fixture.toggle(value, id),
                }
            }
            fixture.assert_finds_first_value();
        }
    }

    #[test]
    fn the_gaps_cover_the_tombstones_of_all_earlier_maximums() {
        let mut fixture = Fixture::new(Direction::Descending);
        (20..30).for_each(|value| fixture.toggle(value, 0));
        let mut earlier_tombstone = None;
        for start in (100..1000).step_by(50) {
            (start..start + 50).for_each(|value| fixture.toggle(value, 0));
            if let Some(tombstone) = earlier_tombstone {
                assert!(fixture.extremum.gaps.iter().any(|gap| gap.start < tombstone && tombstone < gap.end));
            }
            (start..start + 50).for_each(|value| fixture.toggle(value, 0));
            fixture.assert_finds_first_value();
            earlier_tombstone = fixture.extremum.lowest_tombstone.clone();
        }
    }
}
