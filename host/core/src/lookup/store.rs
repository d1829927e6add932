//! Keeps the lookup tables in sync with their source tables. Sole writer of `Keyspace::LookupRows`.
//!
//! A lookup table's subscription has an output index like any other. Each row's output is its key in the
//! lookup table, with a hash of the stored columns, so a change to another column invalidates nothing.

use std::sync::Arc;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::context::CoercedLookup;
use super::specs::LookupTableSpec;
use super::table::{LookupTable, get_lookup_key};
use crate::ids::{CommitId, SpecIndex, SubscriptionId, TargetId};
use crate::outbox::{Address, Operation, OperationBuffer, Outbox, OutboxId, Segment, SegmentMerger};
use crate::output_index::{self, Output, OutputEntry};
use crate::record::{Fields, Table};
use crate::row_id::RowId;
use crate::storage::{Keyspace, MetaKey, Transaction, get_slot};
use crate::subscription::Subscription;

const BACKLOG_ROWS_PER_STEP: usize = 2000;
const BACKLOG_BYTES_PER_STEP: u64 = 1 << 20;
/// A lookup table's addresses belong to no target.
const NO_TARGET: TargetId = TargetId(0);

/// The lookup keys whose results a write has changed.
pub type InvalidatedKeys = Vec<Vec<u8>>;

pub struct LookupStore {
    specs: Vec<LookupTableSpec>,
    /// The changes to the tables that are being loaded. An outbox sorts them by lookup key before they are applied.
    backlog: Arc<Outbox>,
    uncommitted_backlog: OperationBuffer,
    last_backlog_commit: CommitId,
    backlog_merge: Option<(Vec<Segment>, SegmentMerger)>,
    /// Buffers for a row's fields, key and stored columns, reused across rows.
    scratch: (Fields, Vec<u8>, Vec<u8>),
}

impl LookupStore {
    pub fn open(transaction: &Transaction) -> Result<Self> {
        let backlog = Arc::new(Outbox::open(transaction.get_backend(), OutboxId::LookupBacklog)?);
        Ok(Self {
            specs: Vec::new(),
            backlog,
            uncommitted_backlog: OperationBuffer::default(),
            last_backlog_commit: CommitId::default(),
            backlog_merge: None,
            scratch: Default::default(),
        })
    }

    pub fn get_specs(&self) -> &Vec<LookupTableSpec> {
        &self.specs
    }

    pub fn get_specs_mut(&mut self) -> &mut Vec<LookupTableSpec> {
        &mut self.specs
    }

    /// Sets the specs, and restores the coerced specs of earlier runs, because rows still depend on their tables.
    pub fn set_specs(&mut self, transaction: &mut Transaction, specs: Vec<LookupTableSpec>) -> Result<()> {
        self.specs = specs;
        let lookups: Vec<CoercedLookup> = transaction.load(MetaKey::CoercedLookups)?.unwrap_or_default();
        for lookup in &lookups {
            let spec = LookupTableSpec::make_coerced(&self.specs, lookup);
            self.specs.extend(spec);
        }
        if !lookups.is_empty() {
            self.save_coerced_lookups(transaction);
        }
        Ok(())
    }

    /// Adds the spec for `lookup`, and returns its index. Returns `None` if no spec was added.
    pub fn add_coerced_spec(
        &mut self,
        transaction: &mut Transaction,
        lookup: &CoercedLookup,
    ) -> Option<SpecIndex> {
        self.specs.push(LookupTableSpec::make_coerced(&self.specs, lookup)?);
        self.save_coerced_lookups(transaction);
        Some(SpecIndex(self.specs.len() - 1))
    }

    fn save_coerced_lookups(&self, transaction: &mut Transaction) {
        let coerced = self.specs.iter().filter(|spec| !spec.coercions.is_empty());
        let lookups: Vec<CoercedLookup> = coerced
            .map(|spec| CoercedLookup { id: spec.declaration.get_id(), coercions: spec.coercions.clone() })
            .collect();
        transaction.save(MetaKey::CoercedLookups, &lookups);
    }

    /// Stores the row's current `image`.
    pub fn put_row(
        &mut self,
        transaction: &mut Transaction,
        subscription: &Subscription,
        row: &RowId,
        lookup_table: &LookupTable,
        table: &Table,
        image: &[u8],
    ) -> Result<InvalidatedKeys> {
        let (mut fields, mut key, mut columns) = std::mem::take(&mut self.scratch);
        fields.load(table, image);
        key.clear();
        columns.clear();
        let is_findable = lookup_table.write_row(&fields, &mut key, &mut columns);
        let outcome =
            self.replace_row(transaction, subscription, row, is_findable.then_some((&key, &columns)));
        self.scratch = (fields, key, columns);
        outcome
    }

    pub fn remove_row(
        &mut self,
        transaction: &mut Transaction,
        subscription: &Subscription,
        row: &RowId,
    ) -> Result<InvalidatedKeys> {
        self.replace_row(transaction, subscription, row, None)
    }

    /// Replaces the row with `new`, its key and stored columns, or removes the row if `new` is `None`.
    fn replace_row(
        &mut self,
        transaction: &mut Transaction,
        subscription: &Subscription,
        row: &RowId,
        new: Option<(&[u8], &[u8])>,
    ) -> Result<InvalidatedKeys> {
        let stored = output_index::get_entry(transaction, row)?;
        let old_entry = stored.decode()?;
        let old_output = old_entry.as_ref().and_then(|entry| entry.outputs.first().copied());
        let new_output = new.map(|(key, columns)| Output {
            address: Address::for_document(NO_TARGET, key),
            hash: xxh3_64(columns),
        });

        let mut invalidated_keys = Vec::new();
        if let Some(old) = old_output
            && Some(old.address) != new_output.map(|new| new.address)
        {
            invalidated_keys.extend(self.write(transaction, subscription, old.address.key, None)?);
        }
        if let Some((key, columns)) = new
            && old_output != new_output
        {
            invalidated_keys.extend(self.write(transaction, subscription, key, Some(columns))?);
        }

        match new_output.map(|output| OutputEntry {
            epoch: subscription.epoch,
            outputs: vec![output],
            ..OutputEntry::default()
        }) {
            Some(entry) if old_entry.as_ref() != Some(&entry) => {
                output_index::put_entry(transaction, row, &entry)
            }
            None if old_entry.is_some() => output_index::remove_entry(transaction, row),
            Some(_) | None => {}
        }
        Ok(invalidated_keys)
    }

    /// Writes or deletes `key`. Returns the lookup key to invalidate, if rows may depend on it.
    fn write(
        &mut self,
        transaction: &mut Transaction,
        subscription: &Subscription,
        key: &[u8],
        columns: Option<&[u8]>,
    ) -> Result<Option<Vec<u8>>> {
        if subscription.is_lookup_table_pending && !subscription.is_inactive {
            let (slot, member) = key.split_at(get_slot(key).len());
            let address = Address { routing: Some(member), ..Address::for_document(NO_TARGET, slot) };
            self.uncommitted_backlog.push(&Operation::without_row(SubscriptionId(0), address, columns));
            return Ok(None);
        }
        transaction.lookup_version += 1;
        transaction.change_groups(Keyspace::LookupRows, &mut vec![(key, columns)])?;
        Ok((!subscription.is_inactive).then(|| get_lookup_key(key).to_vec()))
    }

    pub fn get_uncommitted_bytes(&self) -> usize {
        self.uncommitted_backlog.get_byte_count()
    }

    pub fn take_uncommitted_backlog(&mut self, commit: CommitId) -> Option<(Arc<Outbox>, OperationBuffer)> {
        if self.get_uncommitted_bytes() == 0 {
            return None;
        }
        self.last_backlog_commit = commit;
        Some((Arc::clone(&self.backlog), self.uncommitted_backlog.take()))
    }

    /// The last commit that adds to the backlog.
    pub fn get_last_backlog_commit(&self) -> CommitId {
        self.last_backlog_commit
    }

    pub fn get_backlog_bytes(&self) -> u64 {
        self.backlog.get_undelivered_bytes()
    }

    pub fn is_merging_backlog(&self) -> bool {
        self.backlog_merge.is_some()
    }

    /// Applies the next part of the committed backlog.
    pub fn merge_backlog(&mut self, transaction: &mut Transaction) -> Result<()> {
        let (segments, merger) = match &mut self.backlog_merge {
            Some(merge) => merge,
            None => {
                let (segments, _) = self.backlog.take_segments_up_to(u64::MAX);
                let mut merger = SegmentMerger::new(&self.backlog, &segments)?;
                merger.splits_documents = true;
                self.backlog_merge.insert((segments, merger))
            }
        };
        let Some(batch) = merger.next_batch(BACKLOG_ROWS_PER_STEP, BACKLOG_BYTES_PER_STEP)? else {
            self.backlog.remove(segments, transaction);
            self.backlog_merge = None;
            return Ok(());
        };
        let operations = batch.decode_operations()?;
        let join_key = |operation: &Operation<'_>| {
            [operation.address.key, operation.address.routing.unwrap_or_default()].concat()
        };
        let keys: Vec<Vec<u8>> = operations.iter().map(join_key).collect();
        let mut changes =
            keys.iter().zip(&operations).map(|(key, operation)| (key.as_slice(), operation.body)).collect();
        transaction.lookup_version += 1;
        transaction.change_groups(Keyspace::LookupRows, &mut changes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lookup::fixtures::declare_lookup;
    use crate::record::Coercion;
    use crate::settings::{DefaultDatabase, SourceLocation};
    use crate::storage::MemoryBackend;
    use crate::time::Timestamp;

    /// Opens a store whose routes have one lookup for each of `columns`.
    fn open_store(transaction: &mut Transaction, columns: &[&str]) -> LookupStore {
        let lookups: Vec<_> = columns
            .iter()
            .map(|column| (declare_lookup(&[column], None), SourceLocation::default()))
            .collect();
        let mut store = LookupStore::open(transaction).unwrap();
        store
            .set_specs(transaction, LookupTableSpec::collect(lookups.iter(), &DefaultDatabase::Any).unwrap())
            .unwrap();
        store
    }

    #[test]
    fn a_coerced_spec_is_added_once_and_is_kept_until_its_lookup_is_removed() {
        let mut transaction = Transaction::new(Arc::new(MemoryBackend::default()), Timestamp::default());
        let mut store = open_store(&mut transaction, &["id", "code"]);
        for (coercion, expected_index) in
            [(Coercion::Double, Some(2)), (Coercion::Double, None), (Coercion::Date, Some(3))]
        {
            let lookup =
                CoercedLookup { id: declare_lookup(&["code"], None).get_id(), coercions: vec![coercion] };
            assert_eq!(
                store.add_coerced_spec(&mut transaction, &lookup).map(|index| index.0),
                expected_index
            );
        }
        assert_eq!(open_store(&mut transaction, &["code"]).get_specs().len(), 3);
        assert_eq!(open_store(&mut transaction, &["id"]).get_specs().len(), 1);
        assert_eq!(open_store(&mut transaction, &["code"]).get_specs().len(), 1);
    }
}
