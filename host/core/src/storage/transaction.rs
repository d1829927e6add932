//! Transactions: changes that commit atomically, and that reads see before the commit.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use anyhow::Result;
use rayon::ThreadPool;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::backend::{KeyRange, Mutation, StateBackend, StoredBytes, get_prefix_range};
use super::codec::{decode, encode};
use super::keys::{Keyspace, MetaKey, MetaPrefix};
use super::prefetch::PrefetchedValues;
use crate::time::Timestamp;

/// The memory usage of one change, in addition to its key and value.
const CHANGE_OVERHEAD_BYTES: usize = 112;

/// The changes to each keyspace. `None` is a removal.
type WriteSet = [BTreeMap<SortKey, Option<StoredBytes>>; Keyspace::ALL.len()];
type ScanItem = Result<(StoredBytes, Option<StoredBytes>)>;

/// A key that sorts like `bytes`. Most comparisons need only `head`, the first 16 bytes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    head: u128,
    bytes: StoredBytes,
}

impl From<&[u8]> for SortKey {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        let mut head = [0; 16];
        let length = bytes.len().min(head.len());
        head[..length].copy_from_slice(&bytes[..length]);
        Self { head: u128::from_be_bytes(head), bytes: bytes.into() }
    }
}

/// An open interval that is known to hold no key.
#[derive(Clone)]
struct EmptyRange {
    keyspace: Keyspace,
    start: StoredBytes,
    end: StoredBytes,
}

impl EmptyRange {
    #[inline]
    fn contains(&self, keyspace: Keyspace, key: &[u8]) -> bool {
        keyspace == self.keyspace && *self.start < *key && *key < *self.end
    }
}

/// The open transaction. Reads see its changes, then those of the last `WriteBatch`, then the backend.
///
/// A clone is a snapshot for reading. It is cheap if it is dropped before the next change.
#[derive(Clone)]
pub struct Transaction {
    backend: Arc<dyn StateBackend>,
    open: Arc<WriteSet>,
    sealed: Arc<WriteSet>,
    empty_range: Option<EmptyRange>,
    prefetched: Option<Arc<PrefetchedValues>>,
    open_bytes: usize,
    seal_count: u64,
    now: Timestamp,
    last_sequence: i64,
    is_sequence_unsaved: bool,
    /// A counter that increases whenever a lookup's result may change.
    pub lookup_version: u64,
}

/// The changes of one commit.
pub struct WriteBatch {
    backend: Arc<dyn StateBackend>,
    changes: Arc<WriteSet>,
}

impl Transaction {
    pub fn new(backend: Arc<dyn StateBackend>, now: Timestamp) -> Self {
        Self {
            backend,
            open: Arc::default(),
            sealed: Arc::default(),
            empty_range: None,
            prefetched: None,
            open_bytes: 0,
            seal_count: 0,
            now,
            last_sequence: 0,
            is_sequence_unsaved: false,
            lookup_version: 0,
        }
    }

    pub fn get_backend(&self) -> &Arc<dyn StateBackend> {
        &self.backend
    }

    /// The time of the engine's current step.
    #[inline]
    pub fn get_time(&self) -> Timestamp {
        self.now
    }

    pub fn set_time(&mut self, now: Timestamp) {
        self.now = now;
    }

    /// Returns an increasing sequence number. The number is at least the Unix time in microseconds, so it also exceeds
    /// the numbers of a run whose state was lost.
    pub fn next_sequence(&mut self) -> i64 {
        self.is_sequence_unsaved = true;
        self.last_sequence = self.last_sequence.max(self.now.to_unix_micros()) + 1;
        self.last_sequence
    }

    pub fn advance_sequence_past(&mut self, sequence: i64) {
        self.last_sequence = self.last_sequence.max(sequence);
    }

    /// An estimate of the memory that the open changes take.
    pub fn get_open_bytes(&self) -> usize {
        self.open_bytes
    }

    pub fn get_seal_count(&self) -> u64 {
        self.seal_count
    }

    #[inline]
    pub fn get(&self, keyspace: Keyspace, key: &[u8]) -> Result<Option<StoredBytes>> {
        if self.empty_range.as_ref().is_some_and(|range| range.contains(keyspace, key)) {
            return Ok(None);
        }
        let get_prefetched = || self.prefetched.as_ref()?.get(keyspace, key);
        match self.get_uncommitted(keyspace, key).or_else(get_prefetched) {
            Some(value) => Ok(value),
            None => self.backend.get(keyspace, key),
        }
    }

    /// Announces that `keys` are about to be read. Their values are kept until the next `prefetch` or `seal`.
    pub fn prefetch(
        &mut self,
        keyspace: Keyspace,
        keys: Vec<StoredBytes>,
        pool: Option<&ThreadPool>,
    ) -> Result<()> {
        self.prefetched = Some(Arc::new(PrefetchedValues::read(&*self.backend, keyspace, keys, pool)?));
        Ok(())
    }

    /// Announces that keys with `prefix` are about to be read and inserted in ascending order, beyond
    /// `after`. One search for the next existing key then replaces a search for each.
    pub fn expect_new_keys(&mut self, keyspace: Keyspace, prefix: &[u8], after: &[u8]) -> Result<()> {
        let next = self.scan_after(keyspace, prefix, Some(after)).next().transpose()?;
        let end = next.map_or_else(|| [prefix, &[u8::MAX]].concat().into(), |(key, _)| key);
        self.empty_range = Some(EmptyRange { keyspace, start: after.into(), end });
        Ok(())
    }

    /// Returns the change to `key` in this transaction or the last batch, if any. The backend's value of an unchanged
    /// key stays the same until `get_seal_count` changes.
    pub fn get_uncommitted(&self, keyspace: Keyspace, key: &[u8]) -> Option<Option<StoredBytes>> {
        let key = SortKey::from(key);
        self.open[keyspace as usize].get(&key).or_else(|| self.sealed[keyspace as usize].get(&key)).cloned()
    }

    pub fn put(&mut self, keyspace: Keyspace, key: &[u8], value: &[u8]) {
        self.open_bytes += key.len() + value.len() + CHANGE_OVERHEAD_BYTES;
        let key = SortKey::from(key);
        if let Some(range) = self.empty_range.as_mut().filter(|range| range.contains(keyspace, &key.bytes)) {
            range.start = key.bytes.clone();
        }
        Arc::make_mut(&mut self.open)[keyspace as usize].insert(key, Some(value.into()));
    }

    pub fn remove(&mut self, keyspace: Keyspace, key: &[u8]) {
        self.open_bytes += key.len() + CHANGE_OVERHEAD_BYTES;
        Arc::make_mut(&mut self.open)[keyspace as usize].insert(key.into(), None);
    }

    /// The keys that start with `prefix`, in order, with their values.
    pub fn scan<'a>(
        &'a self,
        keyspace: Keyspace,
        prefix: &[u8],
    ) -> impl Iterator<Item = Result<(StoredBytes, StoredBytes)>> + use<'a> {
        self.scan_after(keyspace, prefix, None)
    }

    /// Like `scan`, but only the keys greater than `after`.
    pub fn scan_after<'a>(
        &'a self,
        keyspace: Keyspace,
        prefix: &[u8],
        after: Option<&[u8]>,
    ) -> impl Iterator<Item = Result<(StoredBytes, StoredBytes)>> + use<'a> {
        let mut range = get_prefix_range(prefix);
        if let Some(after) = after {
            range.0 = Bound::Excluded(after.into());
        }
        self.scan_range(keyspace, range)
    }

    /// The keys in `range`, in order, with their values.
    pub fn scan_range<'a>(
        &'a self,
        keyspace: Keyspace,
        range: KeyRange,
    ) -> impl Iterator<Item = Result<(StoredBytes, StoredBytes)>> + use<'a> {
        let to_sort_key = |bytes: &StoredBytes| SortKey::from(&**bytes);
        let sort_range = (range.0.as_ref().map(to_sort_key), range.1.as_ref().map(to_sort_key));
        let scan_changes = |changes: &'a WriteSet| {
            changes[keyspace as usize]
                .range(sort_range.clone())
                .map(|(key, value)| Ok((key.bytes.clone(), value.clone())))
        };
        let uncommitted = merge_scans(scan_changes(&self.open), scan_changes(&self.sealed));
        let committed =
            self.backend.scan(keyspace, range).map(|item| item.map(|(key, value)| (key, Some(value))));
        merge_scans(uncommitted, committed)
            .filter_map(|item| item.map(|(key, value)| Some((key, value?))).transpose())
    }

    /// Removes every key that starts with `prefix`. All the removals stay in memory until the commit.
    pub fn remove_all(&mut self, keyspace: Keyspace, prefix: &[u8]) -> Result<()> {
        self.remove_first(keyspace, prefix, usize::MAX).map(drop)
    }

    /// Removes up to `limit` keys that start with `prefix`, and returns the number of removed keys.
    pub fn remove_first(&mut self, keyspace: Keyspace, prefix: &[u8], limit: usize) -> Result<usize> {
        let keys = self
            .scan(keyspace, prefix)
            .take(limit)
            .map(|item| Ok(item?.0))
            .collect::<Result<Vec<StoredBytes>>>()?;
        for key in &keys {
            self.remove(keyspace, key);
        }
        Ok(keys.len())
    }

    pub fn load<T: DeserializeOwned>(&self, key: MetaKey<'_>) -> Result<Option<T>> {
        self.get(Keyspace::Meta, key.encode().as_bytes())?.map(|bytes| decode(&bytes)).transpose()
    }

    pub fn load_all<T: DeserializeOwned>(&self, prefix: MetaPrefix) -> Result<Vec<T>> {
        self.scan(Keyspace::Meta, prefix.get_encoding().as_bytes()).map(|item| decode(&item?.1)).collect()
    }

    pub fn save(&mut self, key: MetaKey<'_>, value: &impl Serialize) {
        self.put(Keyspace::Meta, key.encode().as_bytes(), &encode(value));
    }

    pub fn delete(&mut self, key: MetaKey<'_>) {
        self.remove(Keyspace::Meta, key.encode().as_bytes());
    }

    pub fn delete_all(&mut self, prefix: MetaPrefix) -> Result<()> {
        self.remove_all(Keyspace::Meta, prefix.get_encoding().as_bytes())
    }

    /// Takes the open changes. The previous batch must have been committed.
    pub fn seal(&mut self) -> WriteBatch {
        if std::mem::take(&mut self.is_sequence_unsaved) {
            let last_sequence = self.last_sequence;
            self.save(MetaKey::LastSequence, &last_sequence);
        }
        self.sealed = std::mem::take(&mut self.open);
        self.prefetched = None;
        self.open_bytes = 0;
        self.seal_count += 1;
        WriteBatch { backend: Arc::clone(&self.backend), changes: Arc::clone(&self.sealed) }
    }
}

/// Merges two sorted scans. For a key in both, `newer` takes precedence.
fn merge_scans(
    newer: impl Iterator<Item = ScanItem>,
    older: impl Iterator<Item = ScanItem>,
) -> impl Iterator<Item = ScanItem> {
    let mut newer = newer.peekable();
    let mut older = older.peekable();
    std::iter::from_fn(move || {
        let ordering = match (newer.peek(), older.peek()) {
            (Some(Ok((newer_key, _))), Some(Ok((older_key, _)))) => newer_key.cmp(older_key),
            (None, _) | (_, Some(Err(_))) => Ordering::Greater,
            (Some(_), _) => Ordering::Less,
        };
        match ordering {
            Ordering::Less => newer.next(),
            Ordering::Equal => older.next().and(newer.next()),
            Ordering::Greater => older.next(),
        }
    })
}

impl WriteBatch {
    /// Blocks until the changes are durable.
    pub fn commit(self) -> Result<()> {
        self.commit_with(Vec::new())
    }

    /// Like `commit`, with further mutations that no read needs to see before the commit.
    pub fn commit_with(self, further_mutations: Vec<Mutation>) -> Result<()> {
        let own_mutations = Keyspace::ALL.into_iter().flat_map(|(keyspace, _)| {
            let changes = self.changes[keyspace as usize].iter();
            changes.map(move |(key, value)| Mutation {
                keyspace,
                key: key.bytes.clone(),
                value: value.clone(),
            })
        });
        self.backend.commit(&mut own_mutations.chain(further_mutations))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::storage::MemoryBackend;

    proptest! {
        #![proptest_config(crate::make_proptest_config())]

        #[test]
        fn reads_and_scans_equal_those_of_a_map(steps in prop::collection::vec((0..10_u8, [0..=1_u8, 253..=255_u8, 0..=2_u8]), 0..200)) {
            let mut transaction = Transaction::new(Arc::new(MemoryBackend::default()), Timestamp::default());
            let mut model = BTreeMap::new();
            for (index, (action, key)) in steps.into_iter().enumerate() {
                match action {
                    0 => transaction.seal().commit().unwrap(),
                    1 => transaction.expect_new_keys(Keyspace::Outputs, &key[..1], &key).unwrap(),
                    2..6 => {
                        transaction.put(Keyspace::Outputs, &key, &index.to_be_bytes());
                        model.insert(key.to_vec(), index.to_be_bytes().to_vec());
                    }
                    6..8 => {
                        transaction.remove(Keyspace::Outputs, &key);
                        model.remove(&key[..]);
                    }
                    8 => {
                        let keys = model.keys().map(|key| key[..].into()).chain([key[..].into()]).collect();
                        transaction.prefetch(Keyspace::Outputs, keys, None).unwrap();
                    }
                    _ => {}
                }
                let value = transaction.get(Keyspace::Outputs, &key).unwrap();
                prop_assert_eq!(value.as_deref(), model.get(&key[..]).map(Vec::as_slice));
                let scanned: Vec<Vec<u8>> = transaction.scan(Keyspace::Outputs, &key[..2]).map(|item| item.unwrap().0.to_vec()).collect();
                let expected: Vec<Vec<u8>> = model.keys().filter(|other| other.starts_with(&key[..2])).cloned().collect();
                prop_assert_eq!(scanned, expected);
            }
        }
    }
}
