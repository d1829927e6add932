//! Plugins' state on a server, such as Redis.
//!
//! A plugin never blocks on the network. An uncached key reads as absent, and is recorded as missing. That evaluation
//! is discarded, and repeated after one request has fetched all missing keys. Writes are buffered, and sent before each
//! commit. The commit stores the writes that the server has not confirmed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::storage::{MetaKey, Transaction};

#[derive(Clone, Serialize, Deserialize)]
pub struct RemoteWrite {
    pub key: Vec<u8>,
    /// `None` removes the key.
    pub packed: Option<Vec<u8>>,
    /// The expiry time, in Unix seconds.
    pub expires_at: Option<i64>,
}

/// Executes requests in order, and retries each until it succeeds. A call waits only briefly for its
/// response; after that the request stays *outstanding*. An error stops the pipeline.
pub trait RemoteStateStore: Send {
    /// Fetches the packed value of each key. Returns `None` if the request is outstanding.
    fn fetch(&mut self, keys: &[Vec<u8>]) -> Result<Option<Vec<Option<Vec<u8>>>>>;

    /// Applies all of `writes` or none, unless the lease of `generation` has been revoked.
    fn write(&mut self, writes: &[RemoteWrite], generation: u64) -> Result<()>;

    fn has_outstanding_request(&mut self) -> Result<bool>;
}

pub type SharedRemoteState = Arc<Mutex<RemoteState>>;

#[derive(PartialEq)]
pub(crate) enum FetchOutcome {
    NothingMissing,
    Fetched,
    Unavailable,
}

pub struct RemoteState {
    store: Box<dyn RemoteStateStore>,
    /// The values that were fetched or written since the last flush.
    cache: HashMap<Vec<u8>, Option<Vec<u8>>>,
    missing_keys: BTreeSet<Vec<u8>>,
    unsent_writes: BTreeMap<Vec<u8>, RemoteWrite>,
    unconfirmed_writes: Vec<RemoteWrite>,
}

impl RemoteState {
    pub fn new(store: Box<dyn RemoteStateStore>) -> SharedRemoteState {
        Arc::new(Mutex::new(Self {
            store,
            cache: HashMap::default(),
            missing_keys: BTreeSet::new(),
            unsent_writes: BTreeMap::new(),
            unconfirmed_writes: Vec::new(),
        }))
    }

    /// Queues the writes that the last process has left unconfirmed.
    pub(crate) fn recover(&mut self, transaction: &Transaction) -> Result<()> {
        for write in
            transaction.load::<Vec<RemoteWrite>>(MetaKey::UnconfirmedRemoteWrites)?.unwrap_or_default()
        {
            self.unconfirmed_writes.push(write.clone());
            self.set(write);
        }
        Ok(())
    }

    /// Returns the cached value. An uncached key returns `None`, and is added to `missing_keys`.
    pub(super) fn get(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        let cached = self.cache.get(key).cloned();
        if cached.is_none() {
            self.missing_keys.insert(key.to_vec());
        }
        cached.flatten()
    }

    pub(super) fn set(&mut self, write: RemoteWrite) {
        self.cache.insert(write.key.clone(), write.packed.clone());
        self.unsent_writes.insert(write.key.clone(), write);
    }

    pub(crate) fn is_unavailable(&mut self) -> Result<bool> {
        self.store.has_outstanding_request()
    }

    pub(crate) fn has_unconfirmed_writes(&self) -> bool {
        !self.unconfirmed_writes.is_empty()
    }

    pub(crate) fn fetch_missing(&mut self) -> Result<FetchOutcome> {
        let keys: Vec<Vec<u8>> = std::mem::take(&mut self.missing_keys).into_iter().collect();
        if keys.is_empty() {
            return Ok(FetchOutcome::NothingMissing);
        }
        if self.is_unavailable()? {
            return Ok(FetchOutcome::Unavailable);
        }
        let Some(values) = self.store.fetch(&keys)? else { return Ok(FetchOutcome::Unavailable) };
        self.cache.extend(keys.into_iter().zip(values));
        Ok(FetchOutcome::Fetched)
    }

    /// Sends the buffered writes, and clears the cache, because other group members may change the cached keys.
    pub(crate) fn flush(&mut self, transaction: &mut Transaction, generation: u64) -> Result<()> {
        self.cache.clear();
        let writes: Vec<RemoteWrite> = std::mem::take(&mut self.unsent_writes).into_values().collect();
        if writes.is_empty() && self.unconfirmed_writes.is_empty() {
            return Ok(());
        }
        if !writes.is_empty() {
            self.store.write(&writes, generation)?;
        }
        if !self.is_unavailable()? {
            if !std::mem::take(&mut self.unconfirmed_writes).is_empty() {
                transaction.delete(MetaKey::UnconfirmedRemoteWrites);
            }
        } else if !writes.is_empty() {
            self.unconfirmed_writes.extend(writes);
            transaction.save(MetaKey::UnconfirmedRemoteWrites, &self.unconfirmed_writes);
        }
        Ok(())
    }
}
