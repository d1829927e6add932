//! Finds the rows that a foreign-key cascade may have changed. The source logs no events for those rows.
//!
//! The index is a subscription in which each row produces one address per foreign key, derived from that key's values.
//! When a parent row is deleted or changed, the producers of its values are reread. A false positive only costs a read,
//! so values are compared loosely.

use anyhow::Result;
use xxhash_rust::xxh3::Xxh3;

use crate::ids::{SubscriptionId, TargetId};
use crate::outbox::Address;
use crate::output_index::{self, Output, OutputEntry, UNKNOWN_HASH};
use crate::record::{Table, Value, unpack_values, write_text};
use crate::row_id::RowId;
use crate::storage::Transaction;
use crate::subscription::Subscription;

/// No target has this id.
const FOREIGN_KEY_TARGET: TargetId = TargetId(u32::MAX);

/// Identifies one foreign key of one table, with its values.
pub type ForeignKeyHash = [u8; 16];

/// Hashes `values` so that values which a collation may equate get the same hash. Returns `None` if any is null.
pub fn hash_foreign_key<'a>(
    index: SubscriptionId,
    foreign_key_index: usize,
    values: impl Iterator<Item = Value<'a>>,
) -> Option<ForeignKeyHash> {
    let mut hasher = Xxh3::with_seed(u64::from(index.0) << 32 | foreign_key_index as u64);
    let mut folded = Vec::new();
    for value in values {
        folded.clear();
        match value {
            Value::Null => return None,
            Value::Text(text) => {
                folded.extend(deunicode::deunicode(text).bytes().filter(u8::is_ascii_alphanumeric))
            }
            Value::Bytes(bytes) => folded.extend(bytes.iter().filter(|&&byte| byte != 0)),
            other => write_text(other, &mut folded),
        }
        folded.make_ascii_lowercase();
        hasher.update(&folded);
        hasher.update(&[0]);
    }
    Some(hasher.digest128().to_be_bytes())
}

/// The hash of each of the row's foreign keys that has no null.
pub fn hash_foreign_keys(index: SubscriptionId, table: &Table, image: &[u8]) -> Vec<ForeignKeyHash> {
    let values: Vec<Value<'_>> = unpack_values(image).collect();
    let foreign_keys = table.foreign_keys.iter().enumerate();
    foreign_keys
        .filter_map(|(position, foreign_key)| {
            hash_foreign_key(index, position, foreign_key.column_indexes.iter().map(|&column| values[column]))
        })
        .collect()
}

/// Returns the producer prefix of the child rows with `hash`, for `RereadQueue::push_by_prefix`.
pub fn get_children_prefix(hash: &ForeignKeyHash) -> Vec<u8> {
    output_index::get_producer_prefix(&Address::for_document(FOREIGN_KEY_TARGET, hash))
}

/// Indexes the row's current `image`, or removes the row if `image` is `None`. Returns the previous named image.
pub fn update_row(
    transaction: &mut Transaction,
    index: &Subscription,
    table: &Table,
    row: &RowId,
    image: Option<&[u8]>,
) -> Result<Option<Vec<u8>>> {
    let stored = output_index::get_entry(transaction, row)?;
    let old_entry = stored.decode()?;
    let old_outputs = old_entry.as_ref().map_or(&[][..], |entry| &entry.outputs);
    let hashes = image.map(|image| hash_foreign_keys(index.id, table, image)).unwrap_or_default();
    let outputs: Vec<Output<'_>> = hashes
        .iter()
        .map(|hash| Output { address: Address::for_document(FOREIGN_KEY_TARGET, hash), hash: UNKNOWN_HASH })
        .collect();
    for output in old_outputs.iter().filter(|output| !outputs.contains(output)) {
        output_index::remove_producer(transaction, &output.address, row);
    }
    for output in outputs.iter().filter(|output| !old_outputs.contains(output)) {
        output_index::add_producer(transaction, &output.address, row);
    }

    let named_image = image.filter(|_| index.keeps_images).map(|image| table.to_named_image(image));
    let entry =
        OutputEntry { epoch: index.epoch, is_pending_delete: false, outputs, image: named_image.as_deref() };
    match image {
        Some(_) if old_entry.as_ref() != Some(&entry) => output_index::put_entry(transaction, row, &entry),
        None if old_entry.is_some() => output_index::remove_entry(transaction, row),
        Some(_) | None => {}
    }
    Ok(old_entry.and_then(|entry| entry.image).map(<[u8]>::to_vec))
}
