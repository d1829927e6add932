//! Counts the first few distinct values of a minimum without sort keys.
//!
//! Such a minimum is usually a group's label, which is the same in all of its rows. Counting it in the group's own state
//! avoids a store entry for each row.

use serde::{Deserialize, Serialize};

use crate::select_step_size;

const MAX_SPELLINGS: usize = select_step_size(4, 1);

#[derive(Serialize, Deserialize)]
struct Spelling {
    #[serde(with = "serde_bytes")]
    packed_value: Vec<u8>,
    input_count: u64,
}

/// The inputs that are not counted here are in a multiset. All inputs with one value are in the same one of the two.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Spellings {
    counted: Vec<Spelling>,
    uncounted_count: u64,
}

impl Spellings {
    fn find_index(&self, packed_value: &[u8]) -> Option<usize> {
        self.counted.iter().position(|spelling| spelling.packed_value == packed_value)
    }

    /// Returns false if the caller must add the input to the multiset.
    pub fn insert(&mut self, packed_value: &[u8]) -> bool {
        if let Some(index) = self.find_index(packed_value) {
            self.counted[index].input_count += 1;
        } else if self.uncounted_count == 0 && self.counted.len() < MAX_SPELLINGS {
            self.counted.push(Spelling { packed_value: packed_value.to_vec(), input_count: 1 });
        } else {
            self.uncounted_count += 1;
            return false;
        }
        true
    }

    /// Returns false if the caller must remove the input from the multiset.
    pub fn remove(&mut self, packed_value: &[u8]) -> bool {
        let Some(index) = self.find_index(packed_value) else {
            self.uncounted_count -= 1;
            return false;
        };
        self.counted[index].input_count -= 1;
        if self.counted[index].input_count == 0 {
            self.counted.swap_remove(index);
        }
        true
    }

    pub fn iter_values(&self) -> impl Iterator<Item = &[u8]> {
        self.counted.iter().map(|spelling| spelling.packed_value.as_slice())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::make_proptest_config())]
        #[test]
        fn each_input_is_removed_from_where_it_was_added(steps in prop::collection::vec((0..4_u8, 0..3_u8), 0..100)) {
            let mut spellings = Spellings::default();
            let mut inputs = BTreeSet::new();
            let mut multiset = BTreeSet::new();
            for (value, id) in steps {
                if inputs.remove(&(value, id)) {
                    prop_assert_eq!(spellings.remove(&[value]), !multiset.remove(&(value, id)));
                } else {
                    inputs.insert((value, id));
                    if !spellings.insert(&[value]) {
                        multiset.insert((value, id));
                    }
                }
                let counted_values = spellings.iter_values().map(|value| value[0]);
                let actual: BTreeSet<u8> = counted_values.chain(multiset.iter().map(|(value, _)| *value)).collect();
                prop_assert_eq!(actual, inputs.iter().map(|(value, _)| *value).collect::<BTreeSet<u8>>());
            }
        }
    }
}
