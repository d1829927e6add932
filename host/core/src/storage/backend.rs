//! The interface of the key-value store.

use std::ops::Bound;

use anyhow::Result;

use super::keys::Keyspace;

/// Immutable bytes that are cheap to clone.
pub type StoredBytes = byteview::ByteView;
pub type KeyRange = (Bound<StoredBytes>, Bound<StoredBytes>);
/// Keys with their values, in ascending order.
pub type Scan<'a> = Box<dyn Iterator<Item = Result<(StoredBytes, StoredBytes)>> + 'a>;

pub struct Mutation {
    pub keyspace: Keyspace,
    pub key: StoredBytes,
    /// `None` removes the key.
    pub value: Option<StoredBytes>,
}

/// An ordered key-value store. Every error that it returns has a `StorageError` in its chain.
pub trait StateBackend: Send + Sync {
    fn get(&self, keyspace: Keyspace, key: &[u8]) -> Result<Option<StoredBytes>>;

    fn scan(&self, keyspace: Keyspace, range: KeyRange) -> Scan<'_>;

    /// Applies `mutations` atomically, and returns when they are durable. Commits never overlap each other, but reads
    /// may run concurrently.
    fn commit(&self, mutations: &mut dyn Iterator<Item = Mutation>) -> Result<()>;
}

/// The range of the keys that start with `prefix`.
pub fn get_prefix_range(prefix: &[u8]) -> KeyRange {
    let end = match prefix.iter().rposition(|&byte| byte != u8::MAX) {
        Some(index) => {
            let mut successor = prefix[..=index].to_vec();
            successor[index] += 1;
            Bound::Excluded(successor.into())
        }
        None => Bound::Unbounded,
    };
    (Bound::Included(prefix.into()), end)
}
