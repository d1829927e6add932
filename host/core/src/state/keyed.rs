//! The values in the state directory, with their sizes and expiry times.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::storage::{Keyspace, MetaKey, MetaPrefix, Transaction, decode, encode};
use crate::time::Timestamp;

const MAX_EXPIRED_PER_STEP: usize = 2000;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

/// The prefix of a route's state keys. The plugin's id follows it.
#[derive(Clone, Copy)]
pub struct StateScope(pub(super) [u8; 8]);

#[derive(Serialize, Deserialize)]
pub(super) struct StateValue {
    /// The expiry time, in Unix seconds.
    pub expires_at: Option<i64>,
    #[serde(with = "serde_bytes")]
    pub packed: Vec<u8>,
}

impl StateValue {
    fn is_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|expires_at| expires_at <= now.to_unix_seconds())
    }
}

pub(super) fn read_value(transaction: &Transaction, key: &[u8]) -> Result<Option<Vec<u8>>> {
    let value = transaction
        .get(Keyspace::PluginState, key)?
        .map(|stored| decode::<StateValue>(&stored))
        .transpose()?;
    Ok(value.filter(|value| !value.is_expired(transaction.get_time())).map(|value| value.packed))
}

impl StateScope {
    pub fn for_route(name: &str) -> Self {
        Self(xxh3_64(name.as_bytes()).to_be_bytes())
    }

    /// Loads the size of the route's state in bytes. Returns `None` if the route has never used state.
    pub fn load_size(self, transaction: &Transaction) -> Result<Option<u64>> {
        transaction.load(MetaKey::StateSize(self.0))
    }

    pub fn clear_values(self, transaction: &mut Transaction) -> Result<()> {
        if self.load_size(transaction)?.is_some() {
            transaction.save(MetaKey::StateSize(self.0), &0_u64);
        }
        transaction.remove_all(Keyspace::PluginState, &self.0)
    }

    /// Applies `writes`. Returns false instead if the route's state would grow beyond `max_bytes`.
    pub(super) fn write_values(
        self,
        transaction: &mut Transaction,
        writes: impl Iterator<Item = (Vec<u8>, Option<StateValue>)>,
        max_bytes: u64,
    ) -> Result<bool> {
        let old_size = self.load_size(transaction)?.unwrap_or(0);
        let mut size = old_size;
        let mut changes = Vec::new();
        for (key, value) in writes {
            let encoded = value.as_ref().map(encode);
            size += encoded.as_ref().map_or(0, |encoded| (key.len() + encoded.len()) as u64);
            if let Some(old) = transaction.get(Keyspace::PluginState, &key)? {
                size = size.saturating_sub((key.len() + old.len()) as u64);
            }
            changes.push((key, encoded, value.and_then(|value| value.expires_at)));
        }
        if size > max_bytes.max(old_size) {
            return Ok(false);
        }
        transaction.save(MetaKey::StateSize(self.0), &size);
        for (key, encoded, expires_at) in changes {
            match encoded {
                Some(encoded) => transaction.put(Keyspace::PluginState, &key, &encoded),
                None => transaction.remove(Keyspace::PluginState, &key),
            }
            if let Some(expires_at) = expires_at {
                transaction.put(
                    Keyspace::StateExpiry,
                    &[&expires_at.to_be_bytes(), key.as_slice()].concat(),
                    &[],
                );
            }
        }
        Ok(true)
    }
}

/// Removes the state of all routes, for a source that is about to send its whole input again.
pub fn clear_all_state(transaction: &mut Transaction) -> Result<()> {
    for keyspace in [Keyspace::PluginState, Keyspace::StateExpiry, Keyspace::ReplayRecords] {
        transaction.remove_all(keyspace, &[])?;
    }
    transaction.delete_all(MetaPrefix::StateSizes)
}

/// Removes expired values, up to `MAX_EXPIRED_PER_STEP` per step.
#[derive(Default)]
pub struct ExpiryCursor {
    next_check: Timestamp,
    last_key: Option<Vec<u8>>,
}

impl ExpiryCursor {
    pub fn remove_expired(&mut self, transaction: &mut Transaction) -> Result<()> {
        let now = transaction.get_time();
        if now < self.next_check {
            return Ok(());
        }
        let mut due_keys = Vec::new();
        for item in transaction
            .scan_after(Keyspace::StateExpiry, &[], self.last_key.as_deref())
            .take(MAX_EXPIRED_PER_STEP)
        {
            let (expiry_key, _) = item?;
            if expiry_key[..size_of::<i64>()] > now.to_unix_seconds().to_be_bytes()[..] {
                break;
            }
            due_keys.push(expiry_key);
        }
        for expiry_key in &due_keys {
            transaction.remove(Keyspace::StateExpiry, expiry_key);
            let key = &expiry_key[size_of::<i64>()..];
            // The value may have been overwritten with a later expiry time.
            if let Some(stored) = transaction.get(Keyspace::PluginState, key)?
                && decode::<StateValue>(&stored)?.is_expired(now)
            {
                let scope = StateScope(key[..size_of::<StateScope>()].try_into()?);
                scope.write_values(transaction, [(key.to_vec(), None)].into_iter(), u64::MAX)?;
            }
            self.last_key = Some(expiry_key.to_vec());
        }
        if due_keys.len() < MAX_EXPIRED_PER_STEP {
            self.next_check = now + EXPIRY_INTERVAL;
        }
        Ok(())
    }
}
