//! The transforms' access to plugin state during one evaluation.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::keyed::{StateScope, StateValue, read_value};
use super::remote::{RemoteWrite, SharedRemoteState};
use crate::error::lock;
use crate::storage::Transaction;

const MAX_KEY_BYTES: usize = 1024;
const MAX_VALUE_BYTES: usize = 1 << 20;
/// The maximum total size of the reads and writes of one evaluation.
const MAX_ACCESSED_BYTES: usize = 16 << 20;
const NO_EVALUATION: &str = "state can be used only while a record is evaluated";

/// The keys that an evaluation has read, with their packed values. Replaying the reads reproduces the output.
pub type StateReads = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

/// Buffers an evaluation's state writes, so that none takes effect unless the whole evaluation succeeds.
pub struct StateContext {
    /// The engine's transaction, during an evaluation.
    pub(crate) transaction: Option<Transaction>,
    /// The id of the running plugin.
    pub(crate) plugin_id: u64,
    pub(crate) reads: StateReads,
    /// The remote state store. `None` if the state is in the state directory.
    remote: Option<SharedRemoteState>,
    scope: StateScope,
    writes: BTreeMap<Vec<u8>, Option<StateValue>>,
    accessed_bytes: usize,
}

impl StateContext {
    pub(crate) fn new(scope: StateScope, remote: Option<SharedRemoteState>) -> Self {
        Self {
            transaction: None,
            remote,
            plugin_id: 0,
            reads: StateReads::new(),
            scope,
            writes: BTreeMap::new(),
            accessed_bytes: 0,
        }
    }

    /// Starts an evaluation. The values in `reads` override the stored values.
    pub(crate) fn begin(&mut self, reads: StateReads) {
        self.reads = reads;
        self.accessed_bytes = 0;
        self.writes.clear();
    }

    pub fn is_used(&self) -> bool {
        self.accessed_bytes > 0
    }

    fn make_key(&mut self, key: &str, value_bytes: usize) -> Result<Vec<u8>> {
        ensure!(key.len() <= MAX_KEY_BYTES, "a key in the state is over {MAX_KEY_BYTES} bytes");
        ensure!(value_bytes <= MAX_VALUE_BYTES, "a value in the state is over 1 MiB");
        self.accessed_bytes += key.len() + value_bytes + 64;
        ensure!(
            self.accessed_bytes <= MAX_ACCESSED_BYTES,
            "one record has read and written over 16 MiB of state"
        );
        Ok([&self.scope.0, &self.plugin_id.to_be_bytes(), key.as_bytes()].concat())
    }

    pub fn get(&mut self, key: &str) -> Result<Option<&[u8]>> {
        let key = self.make_key(key, 0)?;
        if !self.writes.contains_key(&key) && !self.reads.contains_key(&key) {
            let packed = match &self.remote {
                Some(remote) => lock(remote).get(&key),
                None => read_value(self.transaction.as_ref().context(NO_EVALUATION)?, &key)?,
            };
            self.accessed_bytes += packed.as_ref().map_or(0, Vec::len);
            self.reads.insert(key.clone(), packed);
        }
        Ok(match self.writes.get(&key) {
            Some(written) => written.as_ref().map(|value| value.packed.as_slice()),
            None => self.reads[&key].as_deref(),
        })
    }

    /// Buffers a write of `key`, or a removal if `packed` is `None`.
    pub fn set(&mut self, key: &str, packed: Option<Vec<u8>>, ttl_seconds: Option<u32>) -> Result<()> {
        let key = self.make_key(key, packed.as_ref().map_or(0, Vec::len))?;
        let now = self.transaction.as_ref().context(NO_EVALUATION)?.get_time().to_unix_seconds();
        let expires_at = ttl_seconds.map(|seconds| now + 1 + i64::from(seconds));
        self.writes.insert(key, packed.map(|packed| StateValue { expires_at, packed }));
        Ok(())
    }

    /// Applies the buffered writes. Returns false instead if the route's state would grow beyond `max_bytes`.
    pub fn apply_writes(&mut self, transaction: &mut Transaction, max_bytes: u64) -> Result<bool> {
        if let Some(remote) = &self.remote {
            for (key, value) in std::mem::take(&mut self.writes) {
                let expires_at = value.as_ref().and_then(|value| value.expires_at);
                lock(remote).set(RemoteWrite { key, packed: value.map(|value| value.packed), expires_at });
            }
        }
        self.scope.write_values(transaction, std::mem::take(&mut self.writes).into_iter(), max_bytes)
    }
}
