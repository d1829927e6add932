//! Bounds the memory of the store's unflushed memtables.
//!
//! fjall seals full memtables on its worker thread. While that thread compacts, the memtable grows without
//! limit, and each write adds a request to a queue that deadlocks the worker once it is full. So the writer
//! seals memtables itself, and waits while too many are sealed.

use std::time::{Duration, Instant};

use anyhow::Result;
use fjall::{AbstractTree, Keyspace};

use super::errors::classify_error;

/// The maximum total size of the sealed memtables of all keyspaces.
const MAX_SEALED_BYTES: u64 = 24 << 20;
/// With more sealed memtables in one keyspace, fjall blocks on its worker, even if the worker has failed.
const MAX_SEALED_PER_KEYSPACE: usize = 3;
/// The maximum wait for a flush. A failed worker never flushes, so the write then proceeds and reports the error.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Seals full memtables, and waits while too many are sealed. Call before each write. `keyspaces` pairs each
/// keyspace with its maximum memtable size.
pub fn wait_for_capacity<'a>(keyspaces: impl Iterator<Item = (&'a Keyspace, u64)> + Clone) -> Result<()> {
    let started_at = Instant::now();
    loop {
        let mut has_full_memtable = false;
        let mut sealed_bytes = 0;
        for (keyspace, memtable_bytes) in keyspaces.clone() {
            if keyspace.tree.active_memtable().size() > memtable_bytes {
                if keyspace.sealed_memtable_count() < MAX_SEALED_PER_KEYSPACE {
                    keyspace.rotate_memtable().map_err(classify_error)?;
                } else {
                    has_full_memtable = true;
                }
            }
            sealed_bytes += keyspace.sealed_memtable_count() as u64 * memtable_bytes;
        }
        if (!has_full_memtable && sealed_bytes <= MAX_SEALED_BYTES) || started_at.elapsed() > FLUSH_TIMEOUT {
            return Ok(());
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use rowmill_core::storage::Keyspace;

    use super::*;
    use crate::store::{begin_transaction, open_state};

    #[test]
    fn commits_wait_for_a_busy_worker() {
        let directory = tempfile::tempdir().unwrap();
        let store = open_state(directory.path()).unwrap();
        let mut transaction = begin_transaction(&store);
        let flush_lock = store.get_keyspace(Keyspace::Outputs).tree.get_flush_lock();
        let writer = std::thread::spawn(move || {
            for key in 0..48_u8 {
                transaction.put(Keyspace::Outputs, &[key], &vec![key; 1 << 20]);
                transaction.seal().commit().unwrap();
            }
        });
        std::thread::sleep(FLUSH_TIMEOUT / 2);
        assert!(store.database.write_buffer_size() < MAX_SEALED_BYTES);
        drop(flush_lock);
        writer.join().unwrap();
        assert_eq!(begin_transaction(&store).scan(Keyspace::Outputs, &[]).count(), 48);
    }
}
