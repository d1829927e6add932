//! A `StateBackend` in memory, for the simulator and for previews.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Mutex;

use anyhow::Result;

use super::backend::{KeyRange, Mutation, Scan, StateBackend, StoredBytes};
use super::keys::Keyspace;
use crate::error::lock;

#[derive(Default)]
pub struct MemoryBackend {
    keyspaces: Mutex<[BTreeMap<StoredBytes, StoredBytes>; Keyspace::ALL.len()]>,
}

impl Clone for MemoryBackend {
    fn clone(&self) -> Self {
        Self { keyspaces: Mutex::new(lock(&self.keyspaces).clone()) }
    }
}

impl StateBackend for MemoryBackend {
    fn get(&self, keyspace: Keyspace, key: &[u8]) -> Result<Option<StoredBytes>> {
        Ok(lock(&self.keyspaces)[keyspace as usize].get(key).cloned())
    }

    fn scan(&self, keyspace: Keyspace, mut range: KeyRange) -> Scan<'_> {
        Box::new(std::iter::from_fn(move || {
            let keyspaces = lock(&self.keyspaces);
            let (key, value) = keyspaces[keyspace as usize]
                .range::<StoredBytes, _>((range.0.as_ref(), range.1.as_ref()))
                .next()?;
            range.0 = Bound::Excluded(key.clone());
            Some(Ok((key.clone(), value.clone())))
        }))
    }

    fn commit(&self, mutations: &mut dyn Iterator<Item = Mutation>) -> Result<()> {
        let mut keyspaces = lock(&self.keyspaces);
        for Mutation { keyspace, key, value } in mutations {
            match value {
                Some(value) => keyspaces[keyspace as usize].insert(key, value),
                None => keyspaces[keyspace as usize].remove(&key),
            };
        }
        Ok(())
    }
}
