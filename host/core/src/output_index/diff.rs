//! Computes the writes and retractions that replace a row's old outputs with its new outputs.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::entries::Output;
use crate::outbox::{Address, coalesce_operations};

/// Up to this number of old outputs, a linear search is faster than building a map.
const MAX_LINEAR_SEARCH_OUTPUTS: usize = 8;

/// An encoded record.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Write<'a> {
    #[serde(borrow)]
    pub address: Address<'a>,
    /// `None` if the record's shape is delete.
    #[serde(with = "serde_bytes")]
    pub body: Option<&'a [u8]>,
    #[serde(with = "postcard::fixint::le")]
    pub hash: u64,
    /// False if another row with the same address is an error: the address comes from another unique key of the target
    /// table than the record's key, or a query's key is not proven unique.
    pub is_key_unambiguous: bool,
    /// A transform has set the key, so several rows may produce the address.
    pub has_derived_key: bool,
    /// Other subscriptions write to the target too.
    pub is_shared_target: bool,
}

pub struct Retraction<'a> {
    pub address: Address<'a>,
    /// Whether the row produced the address. Only a delete record retracts other addresses.
    pub was_produced: bool,
}

#[derive(Default)]
pub struct Diff<'a> {
    /// The retractions, which are sent before the writes.
    pub retractions: Vec<Retraction<'a>>,
    /// The writes, each with the row's previous hash at its address.
    pub writes: Vec<(Write<'a>, Option<u64>)>,
    /// The row's new outputs.
    pub outputs: Vec<Output<'a>>,
}

/// Compares `writes` with `old_outputs`. Of several writes to one address, the last applies.
pub fn compute_diff<'a>(old_outputs: &[Output<'a>], mut writes: Vec<Write<'a>>) -> Diff<'a> {
    coalesce_operations(&mut writes, |write| write.address);
    let index_by_address: Option<HashMap<Address<'a>, usize>> = (old_outputs.len()
        > MAX_LINEAR_SEARCH_OUTPUTS)
        .then(|| old_outputs.iter().enumerate().map(|(index, output)| (output.address, index)).collect());
    let find_old_index = |address: &Address<'a>| match &index_by_address {
        Some(index_by_address) => index_by_address.get(address).copied(),
        None => old_outputs.iter().position(|output| output.address == *address),
    };

    let mut diff = Diff::default();
    let mut is_rewritten = vec![false; old_outputs.len()];
    for write in writes {
        let mut old_hash = None;
        if let Some(index) = find_old_index(&write.address) {
            is_rewritten[index] = true;
            old_hash = Some(old_outputs[index].hash);
        }
        if write.body.is_none() {
            diff.retractions.push(Retraction { address: write.address, was_produced: old_hash.is_some() });
            continue;
        }
        diff.outputs.push(Output { address: write.address, hash: write.hash });
        if old_hash != Some(write.hash) {
            diff.writes.push((write, old_hash));
        }
    }
    for (output, is_rewritten) in old_outputs.iter().zip(is_rewritten) {
        if !is_rewritten {
            diff.retractions.push(Retraction { address: output.address, was_produced: true });
        }
    }
    diff
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::ids::TargetId;

    proptest! {
        #![proptest_config(crate::make_proptest_config())]

        #[test]
        fn the_target_equals_the_last_records_and_gets_no_redundant_write(
            versions in prop::collection::vec(prop::collection::vec(((0..24_u8).prop_map(u8::to_be_bytes), prop::bool::weighted(0.9), 1..3_u64), 0..20), 1..8)
        ) {
            let mut outputs = Vec::new();
            let mut target = BTreeMap::new();
            for records in &versions {
                let mut expected = BTreeMap::new();
                let mut writes = Vec::new();
                for (key, has_body, hash) in records {
                    let address = Address::for_document(TargetId(0), key);
                    let body = has_body.then_some(&[][..]);
                    writes.push(Write { address, body, hash: *hash, is_key_unambiguous: true, has_derived_key: false, is_shared_target: false });
                    if *has_body { expected.insert(&key[..], *hash); } else { expected.remove(&key[..]); }
                }
                let diff = compute_diff(&outputs, writes);
                for retraction in &diff.retractions {
                    prop_assert!(!expected.contains_key(retraction.address.key));
                    prop_assert_eq!(target.remove(retraction.address.key).is_some(), retraction.was_produced);
                }
                for (write, old_hash) in &diff.writes {
                    prop_assert_ne!(*old_hash, Some(write.hash));
                    prop_assert_eq!(target.insert(write.address.key, write.hash), *old_hash);
                }
                prop_assert_eq!(&target, &expected);
                outputs = diff.outputs;
            }
        }
    }
}
