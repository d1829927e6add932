//! The `StateBackend` on fjall.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use fjall::compaction::Leveled;
use fjall::config::PartitioningPolicy;
use fjall::{CompressionType, Database, KeyspaceCreateOptions, OwnedWriteBatch, PersistMode, Slice};
use rowmill_core::storage::{KeyRange, Keyspace, Mutation, Scan, StateBackend, StoredBytes};

use super::commits::CommitCounter;
use super::errors::classify_error;
use super::memtables;

pub(super) const STORE_DIRECTORY_NAME: &str = "store";
/// The timeout for acquiring the store's lock. A command that only reads the state releases it sooner.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(50);
const CACHE_BYTES: u64 = 16 << 20;
const MAX_JOURNAL_BYTES: u64 = 64 << 20;
const INITIAL_BATCH_CAPACITY: usize = 4096;

pub struct Store {
    pub(super) database: Database,
    /// The keyspaces, in the order of `Keyspace::ALL`.
    keyspaces: Vec<fjall::Keyspace>,
    commit_counter: CommitCounter,
}

fn get_memtable_bytes(keyspace: Keyspace) -> u64 {
    let mebibytes = match keyspace {
        Keyspace::SegmentPages | Keyspace::LookupRows => 8,
        Keyspace::Dependents | Keyspace::DependentRows => 6,
        Keyspace::Outputs | Keyspace::Groups | Keyspace::GroupValues => 4,
        Keyspace::Producers | Keyspace::PluginState | Keyspace::ReplayRecords | Keyspace::LastImages => 3,
        Keyspace::RereadQueue
        | Keyspace::LastWriteSequences
        | Keyspace::LastWriters
        | Keyspace::RowCounts
        | Keyspace::Invalidations
        | Keyspace::Spool => 2,
        _ => 1,
    };
    mebibytes << 20
}

fn open_database(directory: &Path) -> Result<Database> {
    let started_at = Instant::now();
    loop {
        // With several workers, the first one spins while another compacts.
        let builder = Database::builder(directory.join(STORE_DIRECTORY_NAME))
            .worker_threads(1)
            .cache_size(CACHE_BYTES)
            .max_journaling_size(MAX_JOURNAL_BYTES)
            .journal_compression(CompressionType::None);
        match builder.open() {
            Ok(database) => return Ok(database),
            Err(fjall::Error::Locked) if started_at.elapsed() < LOCK_TIMEOUT => {
                std::thread::sleep(LOCK_POLL_INTERVAL)
            }
            Err(fjall::Error::Locked) => bail!(
                "another rowmill is using {}; stop it, or give this one its own --state",
                directory.display()
            ),
            Err(error) => {
                return Err(classify_error(error)
                    .context(format!("cannot open the state in {}", directory.display())));
            }
        }
    }
}

pub(super) fn open_keyspace(database: &Database, name: &str, memtable_bytes: u64) -> Result<fjall::Keyspace> {
    let make_options = || {
        // The default levels suit far larger memtables: every few flushes would rewrite 256 MB.
        let levels = Leveled::default().with_l0_threshold(8).with_table_target_size(16 << 20);
        // Partition the filters below the first level: a whole filter exceeds the cache, so every read would load it.
        KeyspaceCreateOptions::default()
            .max_memtable_size(memtable_bytes)
            .compaction_strategy(Arc::new(levels))
            .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
            .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
    };
    database.keyspace(name, make_options).map_err(classify_error)
}

impl Store {
    pub(super) fn open(directory: &Path) -> Result<Self> {
        let database = open_database(directory)?;
        let mut keyspaces = Vec::new();
        for (keyspace, name) in Keyspace::ALL {
            keyspaces.push(open_keyspace(&database, name, get_memtable_bytes(keyspace))?);
        }
        let commit_counter = CommitCounter::open(directory, &keyspaces[Keyspace::Meta as usize])?;
        Ok(Self { database, keyspaces, commit_counter })
    }

    #[inline]
    pub(super) fn get_keyspace(&self, keyspace: Keyspace) -> &fjall::Keyspace {
        &self.keyspaces[keyspace as usize]
    }
}

impl StateBackend for Store {
    fn get(&self, keyspace: Keyspace, key: &[u8]) -> Result<Option<StoredBytes>> {
        Ok(self.get_keyspace(keyspace).get(key).map_err(classify_error)?.map(StoredBytes::from))
    }

    fn scan(&self, keyspace: Keyspace, (start, end): KeyRange) -> Scan<'_> {
        Box::new(self.get_keyspace(keyspace).range((start.map(Slice::from), end.map(Slice::from))).map(
            |guard| {
                let (key, value) = guard.into_inner().map_err(classify_error)?;
                Ok((key.into(), value.into()))
            },
        ))
    }

    fn commit(&self, mutations: &mut dyn Iterator<Item = Mutation>) -> Result<()> {
        memtables::wait_for_capacity(
            Keyspace::ALL
                .iter()
                .map(|&(keyspace, _)| (self.get_keyspace(keyspace), get_memtable_bytes(keyspace))),
        )?;
        let mut batch = OwnedWriteBatch::with_capacity(self.database.clone(), INITIAL_BATCH_CAPACITY)
            .durability(Some(PersistMode::SyncData));
        for Mutation { keyspace, key, value } in mutations {
            match value {
                Some(value) => batch.insert(self.get_keyspace(keyspace), key, value),
                None => batch.remove(self.get_keyspace(keyspace), key),
            }
        }
        self.commit_counter.commit(batch, self.get_keyspace(Keyspace::Meta))
    }
}
