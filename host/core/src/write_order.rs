//! Prevents the replay of an old change from overwriting a newer change, where several rows produce one address.
//!
//! Sole owner of `Keyspace::LastWriteSequences` (for stateful routes and keyless rows), `Keyspace::LastWriters` (for
//! other routes) and `Keyspace::RetainedRows`.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::catalog::Target;
use crate::ids::SubscriptionId;
use crate::outbox::Address;
use crate::output_index;
use crate::record::Cause;
use crate::row_id::{RowId, read_row_page};
use crate::state::StateReads;
use crate::storage::{Keyspace, Transaction, decode, decode_all, encode};

fn make_key(target: &Target, address: &Address<'_>) -> [u8; 16] {
    xxh3_128(&encode(&(address, Some(target.first_generation)))).to_be_bytes()
}

/// Whether a change after the one with `sequence` has written `address`, since the target was last refilled.
pub fn is_superseded(
    transaction: &Transaction,
    target: &Target,
    address: &Address<'_>,
    sequence: i64,
) -> Result<bool> {
    let Some(stored) = transaction.get(Keyspace::LastWriteSequences, &make_key(target, address))? else {
        return Ok(false);
    };
    let numbers: Vec<i64> = decode_all(&stored)?;
    // The value omits the generation if that is the target's `first_generation`.
    let generation = numbers.get(1).map_or(target.first_generation, |generation| generation.cast_unsigned());
    Ok(generation == target.generation
        && numbers.first().is_some_and(|&last_sequence| last_sequence > sequence))
}

pub fn record_sequence(transaction: &mut Transaction, target: &Target, address: &Address<'_>, sequence: i64) {
    let value = if target.generation == target.first_generation {
        encode(&sequence)
    } else {
        encode(&(sequence, target.generation.cast_signed()))
    };
    transaction.put(Keyspace::LastWriteSequences, &make_key(target, address), &value);
}

/// Returns the row whose change last wrote `address`, if that row still produces the address.
pub fn get_last_writer(
    transaction: &Transaction,
    target: &Target,
    address: &Address<'_>,
) -> Result<Option<RowId>> {
    let Some(stored) = transaction.get(Keyspace::LastWriters, &make_key(target, address))? else {
        return Ok(None);
    };
    let row = RowId::from_bytes(&stored);
    let stored_entry = output_index::get_entry(transaction, &row)?;
    let is_producer = stored_entry
        .decode()?
        .is_some_and(|entry| entry.outputs.iter().any(|output| output.address == *address));
    Ok(is_producer.then_some(row))
}

pub fn set_last_writer(transaction: &mut Transaction, target: &Target, address: &Address<'_>, row: &RowId) {
    transaction.put(Keyspace::LastWriters, &make_key(target, address), row.as_bytes());
}

/// Removes the records of an address that `subscription` has retracted.
pub fn forget_address(
    transaction: &mut Transaction,
    subscription: SubscriptionId,
    target: &Target,
    address: &Address<'_>,
) -> Result<()> {
    let key = make_key(target, address);
    let retained_id = make_retained_id(subscription, target, address);
    for (keyspace, key) in [
        (Keyspace::LastWriteSequences, &key[..]),
        (Keyspace::LastWriters, &key[..]),
        (Keyspace::RetainedRows, retained_id.as_bytes()),
    ] {
        // The retained row is needed to fill the target that replaces a superseded one.
        let is_needed = keyspace == Keyspace::RetainedRows && target.is_superseded;
        if !is_needed && transaction.get(keyspace, key)?.is_some() {
            transaction.remove(keyspace, key);
        }
    }
    Ok(())
}

/// A deleted row that was the last to write a document: a transform ignored the delete, or the delete updated the state
/// behind a document that other rows share. A refresh replays the row to restore the document.
#[derive(Serialize, Deserialize)]
pub struct RetainedRow {
    /// The row's image, including the column names.
    pub image: Vec<u8>,
    pub cause: Cause,
    /// 0 if the delete has yet to update the state.
    pub sequence: i64,
    pub reads: StateReads,
}

/// Builds the id of the row retained for `address`. It uses the target's name, which a successor target keeps.
fn make_retained_id(subscription: SubscriptionId, target: &Target, address: &Address<'_>) -> RowId {
    RowId::new(
        subscription,
        &xxh3_128(&encode(&(&target.name, address.key, address.routing, address.part))).to_be_bytes(),
    )
}

/// Stores `row` as the retained row of `address`, replacing any earlier one.
pub fn retain_row(
    transaction: &mut Transaction,
    subscription: SubscriptionId,
    target: &Target,
    address: &Address<'_>,
    row: &RetainedRow,
) {
    transaction.put(
        Keyspace::RetainedRows,
        make_retained_id(subscription, target, address).as_bytes(),
        &encode(row),
    );
}

/// Stores a row whose delete has yet to update the state, under a new id.
pub fn retain_unapplied_row(
    transaction: &mut Transaction,
    subscription: SubscriptionId,
    row: &RetainedRow,
) -> RowId {
    let id = RowId::new(subscription, &i128::from(transaction.next_sequence()).to_be_bytes());
    transaction.put(Keyspace::RetainedRows, id.as_bytes(), &encode(row));
    id
}

pub fn load_retained_row(transaction: &Transaction, id: &RowId) -> Result<Option<RetainedRow>> {
    transaction.get(Keyspace::RetainedRows, id.as_bytes())?.map(|stored| decode(&stored)).transpose()
}

/// The id of the retained row that has written `address` last, if there is one.
pub fn find_retained_writer(
    transaction: &Transaction,
    subscription: SubscriptionId,
    target: &Target,
    address: &Address<'_>,
) -> Result<Option<RowId>> {
    let id = make_retained_id(subscription, target, address);
    let Some(retained) = load_retained_row(transaction, &id)? else { return Ok(None) };
    Ok((!is_superseded(transaction, target, address, retained.sequence)?).then_some(id))
}

pub fn remove_retained_row(transaction: &mut Transaction, id: &RowId) {
    transaction.remove(Keyspace::RetainedRows, id.as_bytes());
}

/// Reads up to `limit` retained rows with row keys greater than `after`.
pub fn read_retained_page(
    transaction: &Transaction,
    subscription: SubscriptionId,
    after: Option<&[u8]>,
    limit: usize,
) -> Result<Vec<(RowId, RetainedRow)>> {
    let page = read_row_page(transaction, Keyspace::RetainedRows, subscription, after, limit)?;
    page.into_iter().map(|(id, stored)| Ok((id, decode(&stored)?))).collect()
}

pub fn clear_retained_rows(transaction: &mut Transaction) -> Result<()> {
    transaction.remove_all(Keyspace::RetainedRows, &[])
}

pub fn clear_retained_rows_of(transaction: &mut Transaction, subscription: SubscriptionId) -> Result<()> {
    transaction.remove_all(Keyspace::RetainedRows, &subscription.0.to_be_bytes())
}
