//! The state of one accumulator of one group.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::contribution::Input;
use super::definition::{Accumulator, AccumulatorKind};
use super::extremum::Extremum;
use super::multiset::{Direction, Multiset, is_truncated};
use super::spellings::Spellings;
use super::sum::{ExactSum, Sign};
use crate::record::Value;
use crate::storage::{Keyspace, Transaction, decode, encode};

/// The order of the variants is part of the state format.
#[derive(Serialize, Deserialize)]
pub(super) enum AccumulatorState {
    /// The packed value.
    Constant(#[serde(with = "serde_bytes")] Vec<u8>),
    Count(i64),
    Sum {
        value_count: i64,
        sum: ExactSum,
    },
    Extremum(Extremum, Spellings),
    List {
        value_count: usize,
        byte_count: usize,
    },
}

/// Identifies one accumulator of one group.
#[derive(Clone, Copy)]
pub(super) struct AccumulatorId<'a> {
    pub group_key: &'a [u8],
    pub index: u16,
    pub accumulator: Accumulator,
}

impl AccumulatorId<'_> {
    fn get_multiset(self) -> Multiset {
        let is_descending = self.accumulator.kind == AccumulatorKind::Max;
        Multiset {
            prefix: [self.group_key, &self.index.to_be_bytes()].concat(),
            direction: if is_descending { Direction::Descending } else { Direction::Ascending },
        }
    }

    /// Counts the occurrences of the input's sort key. Returns whether the set of distinct sort keys has changed.
    fn count_occurrence(self, transaction: &mut Transaction, input: Input<'_>, sign: Sign) -> Result<bool> {
        let hash = xxh3_128(input.sort_key).to_be_bytes();
        let key = [self.group_key, &self.index.to_be_bytes(), &hash].concat();
        let stored = transaction.get(Keyspace::GroupValues, &key)?;
        let old_count: i64 = stored.map_or(Ok(0), |bytes| decode(&bytes))?;
        let new_count = old_count + sign.to_integer();
        if new_count == 0 {
            transaction.remove(Keyspace::GroupValues, &key);
        } else {
            transaction.put(Keyspace::GroupValues, &key, &encode(&new_count));
        }
        Ok(old_count == 0 || new_count == 0)
    }
}

impl AccumulatorState {
    pub fn new(accumulator: Accumulator) -> Self {
        match accumulator.kind {
            AccumulatorKind::Constant => Self::Constant(Vec::new()),
            AccumulatorKind::Count => Self::Count(0),
            AccumulatorKind::Sum => Self::Sum { value_count: 0, sum: ExactSum::ZERO },
            AccumulatorKind::Min | AccumulatorKind::Max => {
                Self::Extremum(Extremum::default(), Spellings::default())
            }
            AccumulatorKind::List => Self::List { value_count: 0, byte_count: 0 },
        }
    }

    /// Adds or subtracts the `input` of the contribution with `contribution_id`.
    pub fn apply(
        &mut self,
        transaction: &mut Transaction,
        id: AccumulatorId<'_>,
        contribution_id: &[u8],
        input: Input<'_>,
        sign: Sign,
    ) -> Result<()> {
        let value = input.get_value();
        match self {
            Self::Constant(packed_value) if sign == Sign::Plus => input.packed_value.clone_into(packed_value),
            Self::Constant(_) => {}
            _ if value == Value::Null => {}
            Self::Count(_) | Self::Sum { .. }
                if id.accumulator.is_distinct && !id.count_occurrence(transaction, input, sign)? => {}
            Self::Count(count) => *count += sign.to_integer(),
            Self::Sum { value_count, sum } => {
                *value_count += sign.to_integer();
                sum.add(value, sign)?;
            }
            Self::Extremum(extremum, spellings) => {
                let is_counted = id.accumulator.kind == AccumulatorKind::Min
                    && input.sort_key.is_empty()
                    && !is_truncated(input)
                    && match sign {
                        Sign::Plus => spellings.insert(input.packed_value),
                        Sign::Minus => spellings.remove(input.packed_value),
                    };
                if is_counted {
                    return Ok(());
                }
                let multiset = id.get_multiset();
                let key = multiset.make_key(input, contribution_id);
                match sign {
                    Sign::Plus => extremum.insert(transaction, &multiset, key, input),
                    Sign::Minus => extremum.remove(transaction, &multiset, &key),
                }
            }
            Self::List { value_count, byte_count } => {
                let multiset = id.get_multiset();
                let key = multiset.make_key(input, contribution_id);
                match sign {
                    Sign::Plus => multiset.insert(transaction, &key, input.sort_key, input.packed_value),
                    Sign::Minus => multiset.remove(transaction, &key),
                }
                let size = input.packed_value.len();
                (*value_count, *byte_count) = match sign {
                    Sign::Plus => (*value_count + 1, *byte_count + size),
                    Sign::Minus => (*value_count - 1, *byte_count - size),
                };
            }
        }
        Ok(())
    }

    /// Returns the size of a list's packed values, or 0 for another accumulator.
    pub fn get_list_bytes(&self) -> usize {
        if let Self::List { byte_count, .. } = self { *byte_count } else { 0 }
    }

    /// Appends the packed value of the accumulator's column to `image`.
    pub fn write_value(
        &mut self,
        transaction: &mut Transaction,
        id: AccumulatorId<'_>,
        image: &mut Vec<u8>,
    ) -> Result<()> {
        match self {
            Self::Constant(packed_value) if packed_value.is_empty() => Value::Null.pack(image),
            Self::Constant(packed_value) => image.extend_from_slice(packed_value),
            Self::Count(count) => Value::Int(*count).pack(image),
            Self::Sum { value_count: 0, .. } => Value::Null.pack(image),
            Self::Sum { sum, .. } => Value::Decimal(&sum.to_text()).pack(image),
            Self::Extremum(extremum, spellings) => {
                let first_value = extremum.find_value(transaction, &id.get_multiset())?;
                match spellings.iter_values().chain(first_value.as_deref()).min() {
                    Some(packed_value) => image.extend_from_slice(packed_value),
                    None => Value::Null.pack(image),
                }
            }
            Self::List { value_count, .. } => {
                Value::Bytes(&id.get_multiset().read_values(transaction, *value_count)?).pack(image)
            }
        }
        Ok(())
    }
}
