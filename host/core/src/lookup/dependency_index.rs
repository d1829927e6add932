//! Stores the image and the lookup keys of each row that performs lookups. Sole owner of `Keyspace::DependentRows`.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::dependents::Dependents;
use super::invalidations::{InvalidatedRow, Invalidations, Priority};
use super::table::split_lookup_keys;
use crate::ids::SubscriptionId;
use crate::row_id::{RowId, read_row_page};
use crate::storage::{Keyspace, StoredBytes, Transaction, decode, encode};
use crate::time::Timestamp;

#[derive(Default, Serialize, Deserialize)]
pub struct DependentRow<'a> {
    /// The subscription's epoch when the row was last read from the source.
    pub epoch: u32,
    /// The version of the lookup tables that the row was last evaluated against.
    pub evaluated_version: u64,
    /// The concatenated lookup keys. Stored keys are sorted and distinct.
    #[serde(with = "serde_bytes")]
    pub lookup_keys: &'a [u8],
    /// The row's image, including the column names.
    #[serde(with = "serde_bytes")]
    pub image: &'a [u8],
    /// The records that the row last produced, if the route is a changelog.
    #[serde(with = "serde_bytes")]
    pub records: &'a [u8],
}

/// The bytes that a `DependentRow` borrows from, if there is one.
#[derive(Default)]
pub struct StoredDependentRow(Option<StoredBytes>);

impl StoredDependentRow {
    pub fn load(transaction: &Transaction, row: &RowId) -> Result<Self> {
        transaction.get(Keyspace::DependentRows, row.as_bytes()).map(Self)
    }

    /// Reads up to `limit` rows with row keys greater than `after`.
    pub fn read_page(
        transaction: &Transaction,
        subscription: SubscriptionId,
        after: Option<&[u8]>,
        limit: usize,
    ) -> Result<Vec<(RowId, Self)>> {
        let page = read_row_page(transaction, Keyspace::DependentRows, subscription, after, limit)?;
        Ok(page.into_iter().map(|(row, stored)| (row, Self(Some(stored)))).collect())
    }

    pub fn decode(&self) -> Result<Option<DependentRow<'_>>> {
        self.0.as_deref().map(decode).transpose()
    }

    pub fn get_byte_count(&self) -> usize {
        self.0.as_ref().map_or(0, |bytes| bytes.len())
    }
}

pub struct DependencyIndex {
    invalidations: Invalidations,
    dependents: Dependents,
}

impl DependencyIndex {
    pub fn open(transaction: &Transaction) -> Result<Self> {
        Ok(Self {
            invalidations: Invalidations::open(transaction)?,
            dependents: Dependents::open(transaction)?,
        })
    }

    /// Records a row that has just been evaluated.
    pub fn track_row(
        &mut self,
        transaction: &mut Transaction,
        row: &RowId,
        dependent: DependentRow<'_>,
    ) -> Result<()> {
        let evaluated_version = self.invalidations.get_version();
        self.replace_row(transaction, row, Some(DependentRow { evaluated_version, ..dependent }))
    }

    pub fn remove_row(&mut self, transaction: &mut Transaction, row: &RowId) -> Result<()> {
        self.replace_row(transaction, row, None)
    }

    /// Moves a row to another id.
    pub fn rename_row(
        &mut self,
        transaction: &mut Transaction,
        old_id: &RowId,
        new_id: &RowId,
    ) -> Result<()> {
        let stored = StoredDependentRow::load(transaction, old_id)?;
        self.remove_row(transaction, old_id)?;
        self.replace_row(transaction, new_id, stored.decode()?)
    }

    fn replace_row(
        &mut self,
        transaction: &mut Transaction,
        row: &RowId,
        new: Option<DependentRow<'_>>,
    ) -> Result<()> {
        let stored = StoredDependentRow::load(transaction, row)?;
        let old = stored.decode()?;
        let old_keys: Vec<&[u8]> = old.iter().flat_map(|old| split_lookup_keys(old.lookup_keys)).collect();
        let mut new_keys: Vec<&[u8]> =
            new.iter().flat_map(|new| split_lookup_keys(new.lookup_keys)).collect();
        new_keys.sort_unstable();
        new_keys.dedup();
        for key in old_keys.iter().filter(|key| new_keys.binary_search(key).is_err()) {
            self.dependents.set(transaction, key, row, false)?;
        }
        for key in new_keys.iter().filter(|key| old_keys.binary_search(key).is_err()) {
            self.dependents.set(transaction, key, row, true)?;
        }
        match new {
            Some(new) => transaction.put(
                Keyspace::DependentRows,
                row.as_bytes(),
                &encode(&DependentRow { lookup_keys: &new_keys.concat(), ..new }),
            ),
            None if old.is_some() => transaction.remove(Keyspace::DependentRows, row.as_bytes()),
            None => {}
        }
        Ok(())
    }

    /// Records that the result of `lookup_key` has changed.
    pub fn invalidate(&mut self, transaction: &mut Transaction, lookup_key: &[u8]) {
        self.invalidations.insert(transaction, lookup_key);
    }

    /// Takes the next rows to re-evaluate. The caller must re-evaluate them before the next commit.
    pub fn take_invalidated_rows(
        &mut self,
        transaction: &mut Transaction,
        priority: Priority,
    ) -> Result<Vec<InvalidatedRow>> {
        self.dependents.save(transaction)?;
        self.invalidations.take_rows(transaction, &self.dependents, priority)
    }

    /// Returns the version of the lookup tables, which each invalidation increments.
    pub fn get_version(&self) -> u64 {
        self.invalidations.get_version()
    }

    /// Counts the lookup keys whose dependent rows are not yet re-evaluated.
    pub fn count_invalidations(&self) -> usize {
        self.invalidations.count()
    }

    pub fn has_invalidations_up_to(&self, version: u64) -> bool {
        self.invalidations.has_any_up_to(version)
    }

    /// Returns the time since which the `Priority::Fresh` queue has been non-empty.
    pub fn get_fresh_since(&self) -> Option<Timestamp> {
        self.invalidations.get_fresh_since()
    }

    /// Writes the buffered changes to `transaction`. Call it before each commit.
    pub fn save(&mut self, transaction: &mut Transaction) -> Result<()> {
        self.invalidations.save(transaction);
        self.dependents.save(transaction)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::storage::MemoryBackend;

    const LOOKUP_KEY: [u8; 10] = [1, 0, 0, 0, 0, 0, 0, 0, 0, 0];

    #[test]
    fn a_renamed_row_is_invalidated_under_its_new_id() {
        let now = Timestamp::from_unix_micros(1);
        let mut transaction = Transaction::new(Arc::new(MemoryBackend::default()), now);
        let mut index = DependencyIndex::open(&transaction).unwrap();
        let [old_id, new_id] = [b"old", b"new"].map(|key| RowId::new(SubscriptionId(0), key));
        let dependent =
            DependentRow { lookup_keys: &LOOKUP_KEY, image: &[0; 100], ..DependentRow::default() };
        index.track_row(&mut transaction, &old_id, dependent).unwrap();
        index.rename_row(&mut transaction, &old_id, &new_id).unwrap();
        assert_eq!(StoredDependentRow::load(&transaction, &old_id).unwrap().get_byte_count(), 0);
        assert!(StoredDependentRow::load(&transaction, &new_id).unwrap().get_byte_count() > 100);

        index.invalidate(&mut transaction, &LOOKUP_KEY);
        assert_eq!(index.get_fresh_since(), Some(now));
        assert!(index.has_invalidations_up_to(index.get_version()));
        assert!(!index.has_invalidations_up_to(index.get_version() - 1));
        let invalidated = index.take_invalidated_rows(&mut transaction, Priority::Fresh).unwrap();
        assert_eq!(invalidated.into_iter().map(|invalidated| invalidated.row).collect::<Vec<_>>(), [new_id]);
        assert_eq!(index.get_fresh_since(), None);
    }
}
