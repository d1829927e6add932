//! Durable queue of the rows that must be evaluated again from their current values. Sole owner of
//! `Keyspace::RereadQueue` and `Keyspace::FanOuts`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::ids::SubscriptionId;
use crate::record::unpack_values;
use crate::row_id::{RowId, read_row_page};
use crate::storage::{Keyspace, Transaction};
use crate::{output_index, select_step_size};

/// The first byte of an entry that selects rows by foreign key values. No packed value starts with this byte.
const FOREIGN_KEY_TAG: u8 = 0xFE;
const ROWS_PER_READ: usize = select_step_size(1000, 3);
/// A fan-out queues this many rows immediately, and the rest in steps.
const INITIAL_FAN_OUT_ROWS: usize = select_step_size(64, 2);
const FAN_OUT_ROWS_PER_STEP: usize = select_step_size(2000, 3);

#[derive(Default)]
pub struct RereadQueue {
    /// The non-empty queues.
    queues: BTreeMap<SubscriptionId, Queue>,
    may_have_fan_outs: bool,
}

#[derive(Default)]
struct Queue {
    entry_count: usize,
    pass_count: u64,
    /// The last entry that was taken. Resuming after it avoids scanning the preceding tombstones.
    cursor: Option<Vec<u8>>,
    /// The entries that were taken, and not changed or requeued since. The requested chunk is valid for them.
    in_flight: BTreeSet<Vec<u8>>,
}

pub struct RereadBatch {
    /// The index of the foreign key that `values` are for. `None` if they are row keys.
    pub foreign_key_index: Option<usize>,
    /// Lists of packed values.
    pub values: Vec<Vec<u8>>,
}

/// Splits an entry into the index of its foreign key and its packed values.
fn split_entry(entry: &[u8]) -> (Option<usize>, &[u8]) {
    match entry {
        [FOREIGN_KEY_TAG, index, values @ ..] => (Some(usize::from(*index)), values),
        row_key => (None, row_key),
    }
}

impl RereadQueue {
    pub fn open(transaction: &Transaction) -> Result<Self> {
        let mut queue = Self { may_have_fan_outs: true, ..Self::default() };
        for item in transaction.scan(Keyspace::RereadQueue, &[]) {
            queue.queues.entry(RowId::from_bytes(&item?.0).get_subscription()).or_default().entry_count += 1;
        }
        Ok(queue)
    }

    pub fn iter_subscription_ids(&self) -> impl Iterator<Item = SubscriptionId> {
        self.queues.keys().copied()
    }

    pub fn has_entries(&self, id: SubscriptionId) -> bool {
        self.queues.contains_key(&id)
    }

    /// Whether any of the subscription's rows is queued, or a fan-out may be about to queue one.
    pub fn is_pending(&self, id: SubscriptionId) -> bool {
        self.may_have_fan_outs || self.has_entries(id)
    }

    /// Queues `row` if an unfinished fan-out may include it. Returns whether it is queued.
    pub fn push_if_fan_out_pending(&mut self, transaction: &mut Transaction, row: &RowId) -> Result<bool> {
        if self.may_have_fan_outs && output_index::get_entry(transaction, row)?.exists() {
            self.push(transaction, row)?;
        }
        self.contains(transaction, row)
    }

    /// Returns the number of passes over the subscription's queue since it was last empty.
    pub fn get_pass_count(&self, id: SubscriptionId) -> u64 {
        self.queues.get(&id).map_or(0, |queue| queue.pass_count)
    }

    pub fn push(&mut self, transaction: &mut Transaction, row: &RowId) -> Result<()> {
        let queue = self.queues.entry(row.get_subscription()).or_default();
        queue.in_flight.remove(row.get_row_key());
        if transaction.get(Keyspace::RereadQueue, row.as_bytes())?.is_none() {
            transaction.put(Keyspace::RereadQueue, row.as_bytes(), &[]);
            queue.entry_count += 1;
        }
        Ok(())
    }

    /// Queues all rows that have the packed `values` in one of their table's foreign keys.
    pub fn push_by_foreign_key(
        &mut self,
        transaction: &mut Transaction,
        id: SubscriptionId,
        foreign_key_index: usize,
        values: &[u8],
    ) -> Result<()> {
        self.push(
            transaction,
            &RowId::new(id, &[&[FOREIGN_KEY_TAG, u8::try_from(foreign_key_index)?], values].concat()),
        )
    }

    pub fn contains(&self, transaction: &Transaction, row: &RowId) -> Result<bool> {
        Ok(self.has_entries(row.get_subscription())
            && transaction.get(Keyspace::RereadQueue, row.as_bytes())?.is_some())
    }

    /// Dequeues `row`. Call it when the row has been evaluated with its current values.
    #[inline]
    pub fn remove(&mut self, transaction: &mut Transaction, row: &RowId) -> Result<()> {
        let Some(queue) = self.queues.get_mut(&row.get_subscription()) else { return Ok(()) };
        if queue.in_flight.remove(row.get_row_key())
            || transaction.get(Keyspace::RereadQueue, row.as_bytes())?.is_some()
        {
            transaction.remove(Keyspace::RereadQueue, row.as_bytes());
            queue.entry_count -= 1;
            if queue.entry_count == 0 {
                self.queues.remove(&row.get_subscription());
            }
        }
        Ok(())
    }

    /// Marks the next entries of one kind as in flight. They stay queued until they are removed.
    pub fn take_batch(
        &mut self,
        transaction: &Transaction,
        id: SubscriptionId,
    ) -> Result<Option<RereadBatch>> {
        let Some(queue) = self.queues.get_mut(&id) else { return Ok(None) };
        let limit = ROWS_PER_READ.min(queue.entry_count);
        let mut page = read_row_page(transaction, Keyspace::RereadQueue, id, queue.cursor.as_deref(), limit)?;
        if page.is_empty() {
            queue.pass_count += 1;
            page = read_row_page(transaction, Keyspace::RereadQueue, id, None, limit)?;
        }
        let Some((first, _)) = page.first() else { return Ok(None) };
        let foreign_key_index = split_entry(first.get_row_key()).0;
        let entries: Vec<&[u8]> = page
            .iter()
            .map(|(row, _)| row.get_row_key())
            .take_while(|entry| split_entry(entry).0 == foreign_key_index)
            .collect();
        queue.cursor = entries.last().map(|entry| entry.to_vec());
        queue.in_flight = entries.iter().map(|entry| entry.to_vec()).collect();
        Ok(Some(RereadBatch {
            foreign_key_index,
            values: entries.iter().map(|entry| split_entry(entry).1.to_vec()).collect(),
        }))
    }

    /// Whether `entry` is a row key, not a list of foreign key values.
    pub fn is_single_row(entry: &RowId) -> bool {
        split_entry(entry.get_row_key()).0.is_none()
    }

    pub fn count_values(entry: &RowId) -> usize {
        unpack_values(split_entry(entry.get_row_key()).1).count()
    }

    pub fn is_in_flight(&self, row: &RowId) -> bool {
        self.queues
            .get(&row.get_subscription())
            .is_some_and(|queue| queue.in_flight.contains(row.get_row_key()))
    }

    pub fn get_in_flight(&self, id: SubscriptionId) -> Vec<RowId> {
        self.queues
            .get(&id)
            .into_iter()
            .flat_map(|queue| &queue.in_flight)
            .map(|entry| RowId::new(id, entry))
            .collect()
    }

    pub fn clear(&mut self, transaction: &mut Transaction, id: SubscriptionId) -> Result<()> {
        if self.queues.remove(&id).is_some() {
            transaction.remove_all(Keyspace::RereadQueue, &id.0.to_be_bytes())?;
        }
        Ok(())
    }

    /// Queues every producer of the address with `producer_prefix`.
    pub fn push_by_prefix(&mut self, transaction: &mut Transaction, producer_prefix: &[u8]) -> Result<()> {
        self.fan_out_page(transaction, producer_prefix, None, INITIAL_FAN_OUT_ROWS).map(drop)
    }

    /// Queues up to `limit` producers, and stores the cursor. Returns whether the fan-out is complete.
    fn fan_out_page(
        &mut self,
        transaction: &mut Transaction,
        producer_prefix: &[u8],
        after: Option<&[u8]>,
        limit: usize,
    ) -> Result<bool> {
        let keys = output_index::read_producer_page(transaction, producer_prefix, after, limit)?;
        for key in &keys {
            self.push(transaction, &RowId::from_bytes(&key[producer_prefix.len()..]))?;
        }
        let Some(last_key) = keys.get(limit - 1) else { return Ok(true) };
        transaction.put(Keyspace::FanOuts, producer_prefix, last_key);
        self.may_have_fan_outs = true;
        Ok(false)
    }

    /// Runs one step of an unfinished fan-out. Returns whether there was one.
    pub fn advance_fan_outs(&mut self, transaction: &mut Transaction) -> Result<bool> {
        if !self.may_have_fan_outs {
            return Ok(false);
        }
        let next = transaction.scan(Keyspace::FanOuts, &[]).next().transpose()?;
        self.may_have_fan_outs = next.is_some();
        if let Some((producer_prefix, last_key)) = next
            && self.fan_out_page(transaction, &producer_prefix, Some(&last_key), FAN_OUT_ROWS_PER_STEP)?
        {
            transaction.remove(Keyspace::FanOuts, &producer_prefix);
        }
        Ok(self.may_have_fan_outs)
    }
}
