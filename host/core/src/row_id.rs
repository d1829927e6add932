//! Row ids, the keys of all data that is stored for source rows.

use anyhow::Result;

use crate::ids::SubscriptionId;
use crate::record::{Table, pack_canonical, unpack_values};
use crate::storage::{Keyspace, StoredBytes, Transaction};

/// A subscription's id, followed by the packed values of the row's key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowId(Vec<u8>);

impl RowId {
    pub fn new(subscription: SubscriptionId, row_key: &[u8]) -> Self {
        Self([&subscription.0.to_be_bytes(), row_key].concat())
    }

    pub fn from_image(subscription: SubscriptionId, table: &Table, image: &[u8]) -> Self {
        let mut bytes = Vec::with_capacity(32);
        bytes.extend_from_slice(&subscription.0.to_be_bytes());
        table.write_row_key(image, &mut bytes);
        Self(bytes)
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }

    #[inline]
    pub fn get_subscription(&self) -> SubscriptionId {
        SubscriptionId(u32::from_be_bytes([self.0[0], self.0[1], self.0[2], self.0[3]]))
    }

    #[inline]
    pub fn get_row_key(&self) -> &[u8] {
        &self.0[size_of::<u32>()..]
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Returns the id of a row of an untyped source, with the key in the encoding of `Table::write_row_key`.
    pub fn to_canonical(&self) -> Self {
        let mut bytes = self.get_subscription().0.to_be_bytes().to_vec();
        for value in unpack_values(self.get_row_key()) {
            pack_canonical(value, &mut bytes);
        }
        Self(bytes)
    }
}

/// Reads a page of a subscription's rows in `keyspace`: up to `limit` rows or about 4 MiB, with row keys
/// greater than `after`.
pub fn read_row_page(
    transaction: &Transaction,
    keyspace: Keyspace,
    subscription: SubscriptionId,
    after: Option<&[u8]>,
    limit: usize,
) -> Result<Vec<(RowId, StoredBytes)>> {
    const MAX_PAGE_BYTES: usize = 4 << 20;
    let after = after.map(|row_key| RowId::new(subscription, row_key));
    let mut rows = Vec::new();
    let mut byte_count = 0;
    for item in transaction
        .scan_after(keyspace, &subscription.0.to_be_bytes(), after.as_ref().map(RowId::as_bytes))
        .take(limit)
    {
        let (key, value) = item?;
        byte_count += value.len();
        rows.push((RowId::from_bytes(&key), value));
        if byte_count > MAX_PAGE_BYTES {
            break;
        }
    }
    Ok(rows)
}
