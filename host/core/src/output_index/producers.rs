//! The producer index: which rows produce each address.
//!
//! A key is the document, the name of the part, the address's variant and the row's id.

use anyhow::Result;

use crate::ids::{SubscriptionId, TargetId};
use crate::outbox::Address;
use crate::row_id::RowId;
use crate::storage::{Keyspace, StoredBytes, Transaction, encode_into};

/// The size limit of a row key, and of a document key plus its part name. Together they fit the store's 64 KiB keys.
pub const MAX_KEY_BYTES: usize = 16 << 10;
/// No subscription has this id, so it sorts after every producer of an address.
const AFTER_ALL_SUBSCRIPTIONS: u32 = u32::MAX;

pub struct Producer {
    pub row: RowId,
    /// Whether the row produces exactly the searched address, not another part or variant.
    pub is_exact_address_match: bool,
}

fn append_with_length(bytes: &[u8], key: &mut Vec<u8>) {
    key.extend_from_slice(&u16::try_from(bytes.len()).unwrap_or(u16::MAX).to_be_bytes());
    key.extend_from_slice(bytes);
}

fn read_length(bytes: &[u8]) -> usize {
    u16::from_be_bytes([bytes[0], bytes[1]]).into()
}

/// Returns the key prefix of all parts of the document at `address`.
pub fn get_document_prefix(address: &Address<'_>) -> Vec<u8> {
    let mut prefix = Vec::with_capacity(address.key.len() + 96);
    prefix.extend_from_slice(&address.target.0.to_be_bytes());
    append_with_length(address.key, &mut prefix);
    prefix
}

/// Returns the key prefix of the producers of exactly `address`.
pub fn get_producer_prefix(address: &Address<'_>) -> Vec<u8> {
    let mut prefix = get_document_prefix(address);
    append_with_length(address.part.map_or("", |part| part.name).as_bytes(), &mut prefix);
    encode_into(&address.get_variant(), &mut prefix);
    prefix
}

fn make_key(address: &Address<'_>, row: &RowId) -> Vec<u8> {
    let mut key = get_producer_prefix(address);
    key.extend_from_slice(row.as_bytes());
    key
}

/// Splits `key` into its producer prefix and its row. `document_length` is the length of its document prefix.
fn split_key(key: &[u8], document_length: usize) -> Result<(&[u8], RowId)> {
    let variant_start = document_length + size_of::<u16>() + read_length(&key[document_length..]);
    let (_variant, row): (u64, _) = postcard::take_from_bytes(&key[variant_start..])?;
    Ok((&key[..key.len() - row.len()], RowId::from_bytes(row)))
}

fn find_next_key(
    transaction: &Transaction,
    prefix: &[u8],
    after: Option<&[u8]>,
) -> Result<Option<StoredBytes>> {
    let item = transaction.scan_after(Keyspace::Producers, prefix, after).next().transpose()?;
    Ok(item.map(|(key, _)| key))
}

pub fn add_producer(transaction: &mut Transaction, address: &Address<'_>, row: &RowId) {
    transaction.put(Keyspace::Producers, &make_key(address, row), &[]);
}

pub fn remove_producer(transaction: &mut Transaction, address: &Address<'_>, row: &RowId) {
    transaction.remove(Keyspace::Producers, &make_key(address, row));
}

/// Finds the producers that are affected when `row` retracts `address`: those of the same part or, for a whole
/// document, of any part. Returns one row per address, from a subscription for which `is_active` is true.
pub fn find_affected_producers(
    transaction: &Transaction,
    address: &Address<'_>,
    row: &RowId,
    is_active: impl Fn(SubscriptionId) -> bool,
) -> Result<Vec<Producer>> {
    let exact_prefix = get_producer_prefix(address);
    let mut prefix = get_document_prefix(address);
    let document_length = prefix.len();
    if let Some(part) = address.part {
        append_with_length(part.name.as_bytes(), &mut prefix);
    }

    // Rows that share an address tend to be deleted in key order, so search after `row` to avoid their tombstones. No
    // other address is skipped if `address` sorts first.
    let mut next_key = None;
    if address.get_variant() == 0 {
        let is_remaining_producer = |key: &StoredBytes| {
            key.strip_prefix(exact_prefix.as_slice())
                .is_some_and(|row| is_active(RowId::from_bytes(row).get_subscription()))
        };
        next_key =
            find_next_key(transaction, &prefix, Some(&make_key(address, row)))?.filter(is_remaining_producer);
    }
    if next_key.is_none() {
        next_key = find_next_key(transaction, &prefix, None)?;
    }

    let mut producers = Vec::new();
    while let Some(key) = next_key {
        let (producer_prefix, row) = split_key(&key, document_length)?;
        let mut next_subscription = row.get_subscription().0 + 1;
        if is_active(row.get_subscription()) {
            next_subscription = AFTER_ALL_SUBSCRIPTIONS;
            producers.push(Producer { row, is_exact_address_match: producer_prefix == exact_prefix });
        }
        next_key = find_next_key(
            transaction,
            &prefix,
            Some(&[producer_prefix, &next_subscription.to_be_bytes()].concat()),
        )?;
    }
    Ok(producers)
}

/// Returns the first producer of `address` for which `is_match` is true. Tests up to `max_rows` per subscription.
pub fn find_producer(
    transaction: &Transaction,
    address: &Address<'_>,
    max_rows: usize,
    is_match: impl Fn(&RowId) -> Result<bool>,
) -> Result<Option<RowId>> {
    let prefix = get_producer_prefix(address);
    let mut after: Option<Vec<u8>> = None;
    let mut last_subscription = None;
    let mut row_count = 0;
    while let Some(key) = find_next_key(transaction, &prefix, after.as_deref())? {
        let row = RowId::from_bytes(&key[prefix.len()..]);
        if is_match(&row)? {
            return Ok(Some(row));
        }
        let subscription = row.get_subscription();
        if last_subscription.replace(subscription) != Some(subscription) {
            row_count = 0;
        }
        row_count += 1;
        after = Some(if row_count < max_rows {
            key.to_vec()
        } else {
            [prefix.as_slice(), &(subscription.0 + 1).to_be_bytes()].concat()
        });
    }
    Ok(None)
}

/// The rows that produce any part of the document at `address`.
pub fn get_document_producers(transaction: &Transaction, address: &Address<'_>) -> Result<Vec<Producer>> {
    let exact_prefix = get_producer_prefix(address);
    let prefix = get_document_prefix(address);
    let mut producers = Vec::new();
    for item in transaction.scan(Keyspace::Producers, &prefix) {
        let (key, _) = item?;
        let (producer_prefix, row) = split_key(&key, prefix.len())?;
        producers.push(Producer { row, is_exact_address_match: producer_prefix == exact_prefix });
    }
    Ok(producers)
}

/// Reads up to `limit` keys greater than `after` that start with `producer_prefix`, a result of `get_producer_prefix`.
/// The rest of each key is a row id.
pub fn read_producer_page(
    transaction: &Transaction,
    producer_prefix: &[u8],
    after: Option<&[u8]>,
    limit: usize,
) -> Result<Vec<StoredBytes>> {
    transaction
        .scan_after(Keyspace::Producers, producer_prefix, after)
        .take(limit)
        .map(|item| Ok(item?.0))
        .collect()
}

/// Visits the document key and the row of every output in `target`.
pub fn visit_producers(
    transaction: &Transaction,
    target: TargetId,
    mut visit: impl FnMut(&[u8], &RowId) -> Result<()>,
) -> Result<()> {
    const KEY_START: usize = size_of::<u32>() + size_of::<u16>();
    for item in transaction.scan(Keyspace::Producers, &target.0.to_be_bytes()) {
        let (key, _) = item?;
        let document_length = KEY_START + read_length(&key[size_of::<u32>()..]);
        visit(&key[KEY_START..document_length], &split_key(&key, document_length)?.1)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::sync::Arc;

    use super::*;
    use crate::outbox::Part;
    use crate::storage::MemoryBackend;
    use crate::time::Timestamp;

    /// A search from the first producer would skip the tombstones of all rows that were deleted before.
    #[test]
    fn the_search_for_a_remaining_producer_starts_after_the_retracting_row() {
        let mut transaction = Transaction::new(Arc::new(MemoryBackend::default()), Timestamp::default());
        let address = Address::for_document(TargetId(0), b"key");
        let make_row = |key: u8| RowId::new(SubscriptionId(0), &[key]);
        for key in [1, 3, 4] {
            add_producer(&mut transaction, &address, &make_row(key));
        }
        for (retracting_key, expected_key) in [(2, 3), (5, 1)] {
            let producers =
                find_affected_producers(&transaction, &address, &make_row(retracting_key), |_| true);
            let rows: Vec<RowId> = producers.unwrap().into_iter().map(|producer| producer.row).collect();
            assert_eq!(rows, [make_row(expected_key)]);
        }
    }

    #[test]
    fn find_producer_tests_at_most_max_rows_of_each_subscription() {
        let mut transaction = Transaction::new(Arc::new(MemoryBackend::default()), Timestamp::default());
        let address = Address::for_document(TargetId(0), b"key");
        let make_row = |(subscription, key): (u32, u8)| RowId::new(SubscriptionId(subscription), &[key]);
        for subscription in 0..2 {
            for key in 0..5 {
                add_producer(&mut transaction, &address, &make_row((subscription, key)));
            }
        }
        let tested_rows = RefCell::new(Vec::new());
        let found = find_producer(&transaction, &address, 2, |row| {
            tested_rows.borrow_mut().push(row.clone());
            Ok(false)
        });
        assert_eq!(found.unwrap(), None);
        assert_eq!(tested_rows.into_inner(), [(0, 0), (0, 1), (1, 0), (1, 1)].map(make_row));
    }

    #[test]
    fn the_producers_of_a_document_are_listed_with_their_parts() {
        let mut transaction = Transaction::new(Arc::new(MemoryBackend::default()), Timestamp::default());
        let make_row = |key: u8| RowId::new(SubscriptionId(0), &[key]);
        let document = Address::for_document(TargetId(1), b"key");
        let part = Address { part: Some(Part { name: "part", script: 1, undo: "" }), ..document };
        let other_document = Address::for_document(TargetId(1), b"other");
        let other_target = Address::for_document(TargetId(2), b"key");
        for (address, key) in [(document, 1), (part, 2), (other_document, 3), (other_target, 4)] {
            add_producer(&mut transaction, &address, &make_row(key));
        }

        let producers = get_document_producers(&transaction, &part).unwrap();
        let matches: Vec<_> =
            producers.into_iter().map(|producer| (producer.row, producer.is_exact_address_match)).collect();
        assert_eq!(matches, [(make_row(1), false), (make_row(2), true)]);

        let mut visited = Vec::new();
        let visit = |key: &[u8], row: &RowId| {
            visited.push((String::from_utf8(key.to_vec())?, row.clone()));
            Ok(())
        };
        visit_producers(&transaction, TargetId(1), visit).unwrap();
        assert_eq!(
            visited,
            [("key", 1), ("key", 2), ("other", 3)].map(|(key, row)| (key.to_owned(), make_row(row)))
        );
    }

    #[test]
    fn the_producers_of_an_inactive_subscription_are_not_affected() {
        let mut transaction = Transaction::new(Arc::new(MemoryBackend::default()), Timestamp::default());
        let address = Address::for_document(TargetId(0), b"key");
        let make_row = |subscription: u32| RowId::new(SubscriptionId(subscription), &[1]);
        for subscription in 1..=2 {
            add_producer(&mut transaction, &address, &make_row(subscription));
        }
        let producers =
            find_affected_producers(&transaction, &address, &make_row(0), |id| id != SubscriptionId(1));
        let rows: Vec<RowId> = producers.unwrap().into_iter().map(|producer| producer.row).collect();
        assert_eq!(rows, [make_row(2)]);
    }
}
