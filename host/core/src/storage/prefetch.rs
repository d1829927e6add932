//! Reads many keys from the backend at once. Reading them in key order and on several threads is faster than reading
//! each one when it is needed.

use std::sync::Mutex;

use anyhow::Result;
use foldhash::HashMap;
use rayon::ThreadPool;

use super::backend::{StateBackend, StoredBytes};
use super::keys::Keyspace;
use crate::error::lock;

/// The number of adjacent keys that a thread takes at a time.
const KEYS_PER_TASK: usize = 64;
/// A larger value is not kept, so that the memory usage is proportional to the number of keys.
const MAX_VALUE_BYTES: usize = 4 << 10;

/// The backend's values of some keys of one keyspace.
pub struct PrefetchedValues {
    keyspace: Keyspace,
    values: HashMap<StoredBytes, Option<StoredBytes>>,
}

impl PrefetchedValues {
    /// Reads `keys` on the calling thread and on the threads of `pool`.
    pub fn read(
        backend: &dyn StateBackend,
        keyspace: Keyspace,
        mut keys: Vec<StoredBytes>,
        pool: Option<&ThreadPool>,
    ) -> Result<Self> {
        keys.sort_unstable();
        keys.dedup();
        let tasks = Mutex::new(keys.chunks(KEYS_PER_TASK));
        let results = Mutex::new(Vec::with_capacity(keys.len()));
        let take_task = || lock(&tasks).next();
        let run_tasks = || {
            while let Some(task_keys) = take_task() {
                let task_results: Vec<_> = task_keys
                    .iter()
                    .map(|key| (key, backend.get(keyspace, key)))
                    .filter(|(_, result)| !matches!(result, Ok(Some(value)) if value.len() > MAX_VALUE_BYTES))
                    .collect();
                lock(&results).extend(task_results);
            }
        };
        match pool {
            Some(pool) => pool.in_place_scope(|scope| {
                scope.spawn_broadcast(|_, _| run_tasks());
                run_tasks();
            }),
            None => run_tasks(),
        }
        let values = lock(&results)
            .drain(..)
            .map(|(key, result)| Ok((key.clone(), result?)))
            .collect::<Result<_>>()?;
        Ok(Self { keyspace, values })
    }

    /// Returns `None` if `key` was not prefetched.
    #[inline]
    pub fn get(&self, keyspace: Keyspace, key: &[u8]) -> Option<Option<StoredBytes>> {
        if keyspace != self.keyspace {
            return None;
        }
        self.values.get(key).cloned()
    }
}
