//! Assigns ids to the rows of a table without a key. Sole owner of `Keyspace::RowCounts`.
//!
//! Such a table is a multiset. A row's id is the hash of its values and its *occurrence*: 0 for the first
//! of several equal rows, 1 for the second. A delete removes the last occurrence.
//!
//! A scan starts a new epoch, in which every count starts from 0. Changes after the scan's snapshot add to
//! the same counts, so a count can be negative until the scan reaches the row.

use std::borrow::Cow;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::ids::SubscriptionId;
use crate::record::{Value, unpack_members};
use crate::row_id::RowId;
use crate::storage::{Keyspace, Transaction, decode, encode};
use crate::subscription::Subscription;

#[derive(Serialize, Deserialize)]
struct StoredCount {
    epoch: u32,
    count: i64,
}

/// The number of rows in a table that have the same values.
pub struct RowCount {
    /// The subscription and the packed hash: the prefix of each occurrence's id.
    key: RowId,
    count: i64,
}

/// Returns the id prefix of all rows with `packed_values`.
pub fn get_id_prefix(subscription: SubscriptionId, packed_values: &[u8]) -> RowId {
    let mut packed_hash = Vec::new();
    Value::Bytes(&xxh3_128(packed_values).to_be_bytes()).pack(&mut packed_hash);
    RowId::new(subscription, &packed_hash)
}

/// Removes the names from a named image.
fn get_packed_values(image: &[u8]) -> Cow<'_, [u8]> {
    let Value::Object(object) = Value::unpack(image) else { return Cow::Borrowed(image) };
    let mut values = Vec::with_capacity(image.len());
    for member in unpack_members(object) {
        member.pack_value(&mut values);
    }
    Cow::Owned(values)
}

impl RowCount {
    pub fn load(transaction: &Transaction, subscription: &Subscription, image: &[u8]) -> Result<Self> {
        let key = get_id_prefix(subscription.id, &get_packed_values(image));
        let stored = transaction
            .get(Keyspace::RowCounts, key.as_bytes())?
            .map(|bytes| decode::<StoredCount>(&bytes))
            .transpose()?;
        let count =
            stored.filter(|stored| stored.epoch == subscription.epoch).map_or(0, |stored| stored.count);
        Ok(Self { key, count })
    }

    pub fn get_count(&self) -> i64 {
        self.count
    }

    pub fn make_row_id(&self, occurrence: i64) -> RowId {
        let mut bytes = self.key.as_bytes().to_vec();
        Value::Int(occurrence).pack(&mut bytes);
        RowId::from_bytes(&bytes)
    }

    /// Returns the id of the next occurrence, or `None` if that row was deleted before the scan reached it.
    pub fn get_next_row(&self) -> Option<RowId> {
        (self.count >= 0).then(|| self.make_row_id(self.count))
    }

    /// Returns the id of the last occurrence, which a delete removes. If none is counted, the id has no entry.
    pub fn get_last_row(&self) -> RowId {
        self.make_row_id(self.count.max(0) - 1)
    }

    /// Adds `difference` to the count, and saves it.
    pub fn add(self, transaction: &mut Transaction, subscription: &Subscription, difference: i64) {
        let count = self.count + difference;
        if count == 0 || (count < 0 && !subscription.is_scanning()) {
            transaction.remove(Keyspace::RowCounts, self.key.as_bytes());
        } else {
            transaction.put(
                Keyspace::RowCounts,
                self.key.as_bytes(),
                &encode(&StoredCount { epoch: subscription.epoch, count }),
            );
        }
    }
}

/// Removes the count of a stale row, unless the refresh has found an equal row.
pub fn remove_stale_count(
    transaction: &mut Transaction,
    subscription: &Subscription,
    row: &RowId,
) -> Result<()> {
    const PACKED_OCCURRENCE_BYTES: usize = 9;
    let key = &row.as_bytes()[..row.as_bytes().len().saturating_sub(PACKED_OCCURRENCE_BYTES)];
    if let Some(stored) = transaction.get(Keyspace::RowCounts, key)?
        && decode::<StoredCount>(&stored)?.epoch != subscription.epoch
    {
        transaction.remove(Keyspace::RowCounts, key);
    }
    Ok(())
}

pub fn has_counts(transaction: &Transaction, id: SubscriptionId) -> Result<bool> {
    Ok(transaction.scan(Keyspace::RowCounts, &id.0.to_be_bytes()).next().transpose()?.is_some())
}
