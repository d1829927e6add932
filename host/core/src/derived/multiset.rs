//! The ordered multiset of one accumulator of one group, in `Keyspace::GroupValues`.
//!
//! Each input is one entry, so an insertion or a removal does not read the store. An entry's key is the multiset's
//! prefix, the input's *order key* (its sort key and packed value), and the id of its contribution. A long order key is
//! truncated and followed by its hash, so the entries that share the truncated part are not stored in their true order.

use std::cmp::Ordering;
use std::ops::Bound;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_128;

use super::contribution::Input;
use super::definition::write_accumulator_input;
use crate::record::Value;
use crate::select_step_size;
use crate::storage::{Keyspace, StoredBytes, Transaction, get_prefix_range};

const MAX_ORDER_KEY_BYTES: usize = select_step_size(2048, 20);
const HASH_BYTES: usize = size_of::<u128>();

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Ascending,
    Descending,
}

pub(super) struct Multiset {
    /// The group's key and the accumulator's index.
    pub prefix: Vec<u8>,
    pub direction: Direction,
}

pub(super) struct Entry {
    /// The key without the multiset's prefix.
    pub key: Vec<u8>,
    encoded_input: StoredBytes,
}

impl Entry {
    pub fn get_input(&self) -> Input<'_> {
        Input::decode(&self.encoded_input)
    }
}

pub(super) fn is_truncated(input: Input<'_>) -> bool {
    input.sort_key.len() + input.packed_value.len() > MAX_ORDER_KEY_BYTES
}

/// Whether the order of the entry keys `left` and `right` may differ from the order of their inputs.
fn is_order_unknown(left: &[u8], right: &[u8]) -> bool {
    left.get(..MAX_ORDER_KEY_BYTES).is_some_and(|start| right.starts_with(start))
}

impl Multiset {
    /// Builds an entry's key, without the prefix.
    pub fn make_key(&self, input: Input<'_>, contribution_id: &[u8]) -> Vec<u8> {
        let mut key = Vec::with_capacity(input.encoded.len() + contribution_id.len());
        key.extend_from_slice(input.sort_key);
        key.extend_from_slice(input.packed_value);
        key.truncate(MAX_ORDER_KEY_BYTES);
        // No order key is a prefix of another, so the complement reverses their order.
        if self.direction == Direction::Descending {
            key.iter_mut().for_each(|byte| *byte = !*byte);
        }
        if is_truncated(input) {
            key.extend(xxh3_128(input.encoded).to_be_bytes());
        }
        key.extend_from_slice(contribution_id);
        key
    }

    fn add_prefix(&self, key: &[u8]) -> StoredBytes {
        StoredBytes::fused(&self.prefix, key)
    }

    pub fn insert(&self, transaction: &mut Transaction, key: &[u8], sort_key: &[u8], packed_value: &[u8]) {
        // Only an entry with a truncated key needs its sort key again.
        let is_sort_key_needed = sort_key.len() + packed_value.len() > MAX_ORDER_KEY_BYTES;
        let mut encoded_input = Vec::new();
        write_accumulator_input(
            if is_sort_key_needed { sort_key } else { &[] },
            Value::unpack(packed_value),
            &mut encoded_input,
        );
        transaction.put(Keyspace::GroupValues, &self.add_prefix(key), &encoded_input);
    }

    pub fn remove(&self, transaction: &mut Transaction, key: &[u8]) {
        transaction.remove(Keyspace::GroupValues, &self.add_prefix(key));
    }

    /// Yields the entries from `start` to `end`, inclusive.
    pub fn scan<'a>(
        &'a self,
        transaction: &'a Transaction,
        start: &[u8],
        end: Option<&[u8]>,
    ) -> impl Iterator<Item = Result<Entry>> + use<'a> {
        let end = match end {
            Some(end) => Bound::Included(self.add_prefix(end)),
            None => get_prefix_range(&self.prefix).1,
        };
        transaction.scan_range(Keyspace::GroupValues, (Bound::Included(self.add_prefix(start)), end)).map(
            |item| {
                item.map(|(key, value)| Entry {
                    key: key[self.prefix.len()..].to_vec(),
                    encoded_input: value,
                })
            },
        )
    }

    fn compare(&self, left: &Entry, right: &Entry) -> Ordering {
        let (left, right) = (left.get_input(), right.get_input());
        let ordering = (left.sort_key, left.packed_value).cmp(&(right.sort_key, right.packed_value));
        if self.direction == Direction::Ascending { ordering } else { ordering.reverse() }
    }

    /// Returns the first entry in the order of the inputs, given the entry with the `lowest` key, which is truncated.
    pub fn resolve_truncation(&self, transaction: &Transaction, lowest: Entry) -> Result<Entry> {
        // A contribution's id starts with a subscription id, which is below `u32::MAX`.
        let skip_equal_inputs = |entry: &Entry| {
            [&entry.key[..MAX_ORDER_KEY_BYTES + HASH_BYTES], &u32::MAX.to_be_bytes()].concat()
        };
        let mut start = skip_equal_inputs(&lowest);
        let mut first = lowest;
        while let Some(entry) = self.scan(transaction, &start, None).next().transpose()?
            && is_order_unknown(&entry.key, &first.key)
        {
            start = skip_equal_inputs(&entry);
            if self.compare(&entry, &first).is_lt() {
                first = entry;
            }
        }
        Ok(first)
    }

    /// Returns the packed values of all `entry_count` entries, in order.
    pub fn read_values(&self, transaction: &Transaction, entry_count: usize) -> Result<Vec<u8>> {
        let mut values = Vec::new();
        // Consecutive entries whose keys do not determine their order.
        let mut unsorted: Vec<Entry> = Vec::new();
        let mut append_sorted = |entries: &mut Vec<Entry>| {
            entries.sort_by(|left, right| self.compare(left, right));
            for entry in entries.drain(..) {
                values.extend_from_slice(entry.get_input().packed_value);
            }
        };
        for entry in self.scan(transaction, &[], None).take(entry_count) {
            let entry = entry?;
            if unsorted.last().is_some_and(|last| !is_order_unknown(&last.key, &entry.key)) {
                append_sorted(&mut unsorted);
            }
            unsorted.push(entry);
        }
        append_sorted(&mut unsorted);
        Ok(values)
    }
}
