//! A uniform sample of the addresses that a target holds: those with the smallest hashes. Sole owner of
//! `Keyspace::Samples`.
//!
//! Looking up the sampled addresses detects a large loss of rows, at a cost independent of the target's size.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::ids::TargetId;
use crate::outbox::{Address, Operation};
use crate::output_index::{self, Output, UNKNOWN_HASH};
use crate::storage::{Keyspace, Transaction, decode, encode};

const SAMPLE_SIZE: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
struct SampledAddress {
    key: Vec<u8>,
    routing: Option<Vec<u8>>,
}

#[derive(Clone, Default)]
pub struct Sample {
    /// Keyed by the hash of the address's key.
    addresses: BTreeMap<u64, SampledAddress>,
    unsaved_hashes: BTreeSet<u64>,
}

struct SampleChange {
    target: TargetId,
    hash: u64,
    /// `None` for a removal.
    address: Option<SampledAddress>,
}

#[derive(Default)]
pub struct SampleChanges(Vec<SampleChange>);

impl SampleChanges {
    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// The targets whose samples have lost an address.
    pub(crate) fn get_shrunk_targets(&self) -> impl Iterator<Item = TargetId> {
        self.0.iter().filter(|change| change.address.is_none()).map(|change| change.target)
    }

    pub(crate) fn save(self, transaction: &mut Transaction) {
        for SampleChange { target, hash, address } in self.0 {
            let key = [&target.0.to_be_bytes()[..], &hash.to_be_bytes()].concat();
            match address {
                Some(address) => transaction.put(Keyspace::Samples, &key, &encode(&address)),
                None => transaction.remove(Keyspace::Samples, &key),
            }
        }
    }
}

impl Sample {
    pub fn load(transaction: &Transaction, target: TargetId) -> Result<Self> {
        let mut sample = Self::default();
        for item in transaction.scan(Keyspace::Samples, &target.0.to_be_bytes()) {
            let address: SampledAddress = decode(&item?.1)?;
            sample.addresses.insert(xxh3_64(&address.key), address);
        }
        Ok(sample)
    }

    /// Whether the sample is too small to detect lost rows, unless the target is equally small.
    pub(crate) fn is_depleted(&self) -> bool {
        self.addresses.len() < SAMPLE_SIZE / 4
    }

    /// Adds the addresses that the output index has for `target`, and saves the sample.
    pub(crate) fn replenish(&mut self, target: TargetId, transaction: &mut Transaction) -> Result<()> {
        output_index::visit_producers(transaction, target, |key, row| {
            if !self.would_keep(key) {
                return Ok(());
            }
            let stored = output_index::get_entry(transaction, row)?;
            let is_written = |output: &&Output<'_>| {
                output.hash != UNKNOWN_HASH && output.address.target == target && output.address.key == key
            };
            if let Some(output) = stored.decode()?.unwrap_or_default().outputs.iter().find(is_written) {
                self.insert(&output.address);
            }
            Ok(())
        })?;
        self.take_changes(target).save(transaction);
        Ok(())
    }

    #[inline]
    fn would_keep(&self, key: &[u8]) -> bool {
        self.addresses.len() < SAMPLE_SIZE
            || self.addresses.last_key_value().is_some_and(|(&largest_hash, _)| xxh3_64(key) <= largest_hash)
    }

    fn insert(&mut self, address: &Address<'_>) {
        let hash = xxh3_64(address.key);
        if self.addresses.get(&hash).is_some_and(|known| known.routing.as_deref() == address.routing) {
            return;
        }
        self.addresses.insert(
            hash,
            SampledAddress { key: address.key.to_vec(), routing: address.routing.map(<[u8]>::to_vec) },
        );
        self.unsaved_hashes.insert(hash);
        if self.addresses.len() > SAMPLE_SIZE
            && let Some((largest_hash, _)) = self.addresses.pop_last()
        {
            self.unsaved_hashes.insert(largest_hash);
        }
    }

    pub fn remove(&mut self, key: &[u8]) {
        let hash = xxh3_64(key);
        if self.addresses.remove(&hash).is_some() {
            self.unsaved_hashes.insert(hash);
        }
    }

    /// Updates the sample for a delivered operation. Retracting a part also removes the document, which may be deleted.
    #[inline]
    pub fn record_applied(&mut self, operation: &Operation<'_>) {
        if self.would_keep(operation.address.key) {
            match operation.body {
                Some(_) => self.insert(&operation.address),
                None => self.remove(operation.address.key),
            }
        }
    }

    pub fn clear(&mut self) {
        self.unsaved_hashes.extend(std::mem::take(&mut self.addresses).into_keys());
    }

    pub fn get_addresses(&self, target: TargetId) -> Vec<Address<'_>> {
        let sampled = self.addresses.values();
        sampled
            .map(|address| Address {
                routing: address.routing.as_deref(),
                ..Address::for_document(target, &address.key)
            })
            .collect()
    }

    /// Whether `missing_count` missing addresses suggest that over half of the target's rows are gone. For a
    /// full sample, the bound is four standard deviations below one half.
    pub fn indicates_loss(&self, missing_count: usize) -> bool {
        match self.addresses.len() {
            SAMPLE_SIZE => missing_count * 8 > SAMPLE_SIZE * 3,
            size => missing_count * 2 > size,
        }
    }

    pub fn take_changes(&mut self, target: TargetId) -> SampleChanges {
        let hashes = std::mem::take(&mut self.unsaved_hashes).into_iter();
        SampleChanges(
            hashes
                .map(|hash| SampleChange { target, hash, address: self.addresses.get(&hash).cloned() })
                .collect(),
        )
    }
}
