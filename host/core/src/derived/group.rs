//! One group of a derived table: its accumulators, and the row that its consumers have last received.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::accumulator::{AccumulatorId, AccumulatorState};
use super::contribution::iter_inputs;
use super::definition::DerivedTable;
use super::sum::Sign;
use crate::error::StorageError;
use crate::ids::DerivedTableId;
use crate::record::Value;
use crate::select_step_size;
use crate::storage::{Keyspace, Transaction, decode, encode};

/// The size limit of the packed values of one list.
pub const MAX_LIST_BYTES: usize = select_step_size(8 << 20, 4000);
/// A larger image is stored separately, so that the size of a cached group does not depend on its lists.
const MAX_INLINE_IMAGE_BYTES: usize = select_step_size(512, 100);

/// A derived table's id, followed by the row key of a group.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct GroupKey(pub Vec<u8>);

impl GroupKey {
    pub fn new(table: DerivedTableId, row_key: &[u8]) -> Self {
        Self([&table.0.to_be_bytes(), row_key].concat())
    }

    /// Builds the key of the group whose group key is empty.
    pub fn for_empty_group(table: DerivedTableId) -> Self {
        let mut key = Self::new(table, &[]);
        Value::Bytes(&[]).pack(&mut key.0);
        key
    }

    pub fn get_row_key(&self) -> &[u8] {
        &self.0[size_of::<DerivedTableId>()..]
    }

    /// Builds the key of a separately stored image. No accumulator has the index `u16::MAX`.
    fn make_image_key(&self) -> Vec<u8> {
        [self.0.as_slice(), &u16::MAX.to_be_bytes()].concat()
    }
}

#[derive(Default, Serialize, Deserialize)]
enum PublishedRow {
    #[default]
    Absent,
    Inline(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The image is in `Keyspace::GroupValues`.
    Separate,
}

/// The order of the fields is part of the state format.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Group {
    contribution_count: i64,
    accumulators: Vec<AccumulatorState>,
    row: PublishedRow,
    /// Whether the group's key is in `Keyspace::PendingGroups`.
    pub is_pending: bool,
    /// Whether a list exceeded `MAX_LIST_BYTES` at the last publication.
    pub is_oversized: bool,
    /// The encoded size of the group when it was loaded.
    #[serde(skip)]
    pub loaded_bytes: usize,
}

impl Group {
    pub fn load(transaction: &Transaction, key: &GroupKey, table: &DerivedTable) -> Result<Self> {
        if let Some(stored) = transaction.get(Keyspace::Groups, &key.0)? {
            return Ok(Self { loaded_bytes: stored.len(), ..decode(&stored)? });
        }
        let mut group = Self::default();
        group.reset_accumulators(table);
        Ok(group)
    }

    fn reset_accumulators(&mut self, table: &DerivedTable) {
        self.accumulators = table.accumulators.iter().copied().map(AccumulatorState::new).collect();
    }

    pub fn save(&self, transaction: &mut Transaction, key: &GroupKey) {
        if self.contribution_count == 0 && !self.is_pending && matches!(self.row, PublishedRow::Absent) {
            transaction.remove(Keyspace::Groups, &key.0);
        } else {
            transaction.put(Keyspace::Groups, &key.0, &encode(self));
        }
    }

    /// Replaces the contribution `old` by `new`. Both belong to this group, and have the id `contribution_id`.
    pub fn replace_contribution(
        &mut self,
        transaction: &mut Transaction,
        key: &GroupKey,
        table: &DerivedTable,
        contribution_id: &[u8],
        old: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<()> {
        self.contribution_count += i64::from(new.is_some()) - i64::from(old.is_some());
        let mut old_inputs = old.into_iter().flat_map(iter_inputs);
        let mut new_inputs = new.into_iter().flat_map(iter_inputs);
        for (id, state) in iter_accumulator_ids(key, table).zip(&mut self.accumulators) {
            let (old_input, new_input) = (old_inputs.next(), new_inputs.next());
            if old_input.map(|input| input.encoded) == new_input.map(|input| input.encoded) {
                continue;
            }
            if let Some(input) = old_input {
                state.apply(transaction, id, contribution_id, input, Sign::Minus)?;
            }
            if let Some(input) = new_input {
                state.apply(transaction, id, contribution_id, input, Sign::Plus)?;
            }
        }
        Ok(())
    }

    pub fn has_oversized_list(&self) -> bool {
        self.accumulators.iter().any(|state| state.get_list_bytes() > MAX_LIST_BYTES)
    }

    /// Computes the image of the group's row from its accumulators. Returns `None` if the group has no row.
    pub fn compute_image(
        &mut self,
        transaction: &mut Transaction,
        key: &GroupKey,
        table: &DerivedTable,
    ) -> Result<Option<Vec<u8>>> {
        if self.contribution_count == 0 {
            if !table.keeps_empty_group || Value::unpack(key.get_row_key()) != Value::Bytes(&[]) {
                return Ok(None);
            }
            self.reset_accumulators(table);
        }
        let mut image = Vec::with_capacity(128);
        image.extend_from_slice(key.get_row_key());
        for (id, state) in iter_accumulator_ids(key, table).zip(&mut self.accumulators) {
            state.write_value(transaction, id, &mut image)?;
        }
        Ok(Some(image))
    }

    pub fn read_published_image(&self, transaction: &Transaction, key: &GroupKey) -> Result<Option<Vec<u8>>> {
        Ok(match &self.row {
            PublishedRow::Absent => None,
            PublishedRow::Inline(image) => Some(image.clone()),
            PublishedRow::Separate => {
                let stored = transaction.get(Keyspace::GroupValues, &key.make_image_key())?;
                Some(stored.context("the row of a group is missing").context(StorageError::Corrupt)?.to_vec())
            }
        })
    }

    pub fn set_published_image(
        &mut self,
        transaction: &mut Transaction,
        key: &GroupKey,
        image: Option<&[u8]>,
    ) {
        if matches!(self.row, PublishedRow::Separate) {
            transaction.remove(Keyspace::GroupValues, &key.make_image_key());
        }
        self.row = match image {
            None => PublishedRow::Absent,
            Some(image) if image.len() <= MAX_INLINE_IMAGE_BYTES => PublishedRow::Inline(image.to_vec()),
            Some(image) => {
                transaction.put(Keyspace::GroupValues, &key.make_image_key(), image);
                PublishedRow::Separate
            }
        };
    }
}

fn iter_accumulator_ids<'a>(
    key: &'a GroupKey,
    table: &'a DerivedTable,
) -> impl Iterator<Item = AccumulatorId<'a>> {
    let indexed = (0..u16::MAX).zip(&table.accumulators);
    indexed.map(|(index, &accumulator)| AccumulatorId { group_key: &key.0, index, accumulator })
}
