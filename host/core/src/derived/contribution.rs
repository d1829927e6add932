//! Decodes and validates contributions.

use anyhow::{Result, bail, ensure};

use super::definition::{AccumulatorKind, CONTRIBUTION_FIELD, DerivedTable, MAX_GROUP_KEY_BYTES};
use crate::record::{Record, Value, split_value, unpack_values};

/// A contribution's input to one accumulator.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    /// The output of `write_accumulator_input`.
    pub encoded: &'a [u8],
    pub sort_key: &'a [u8],
    pub packed_value: &'a [u8],
}

impl<'a> Input<'a> {
    /// Decodes the first input in `bytes`.
    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Self {
        let (packed_sort_key, rest) = split_value(bytes);
        let packed_value = split_value(rest).0;
        let sort_key = match Value::unpack(packed_sort_key) {
            Value::Bytes(sort_key) => sort_key,
            _ => &[],
        };
        Self { encoded: &bytes[..packed_sort_key.len() + packed_value.len()], sort_key, packed_value }
    }

    #[inline]
    pub fn get_value(self) -> Value<'a> {
        Value::unpack(self.packed_value)
    }
}

/// Returns the packed group key, which is also the row key of the group's row.
#[inline]
pub(super) fn get_row_key(contribution: &[u8]) -> &[u8] {
    split_value(contribution).0
}

#[inline]
pub(super) fn iter_inputs(contribution: &[u8]) -> impl Iterator<Item = Input<'_>> {
    let mut rest = split_value(contribution).1;
    std::iter::from_fn(move || {
        let input = (!rest.is_empty()).then(|| Input::decode(rest))?;
        rest = &rest[input.encoded.len()..];
        Some(input)
    })
}

/// Returns the contribution in a feeder's `record`. Fails if the contribution does not fit `table`.
pub fn get_contribution<'a>(record: &'a Record, table: &DerivedTable) -> Result<&'a [u8]> {
    let Some(Value::Bytes(contribution)) = record.fields.get(CONTRIBUTION_FIELD) else {
        bail!("a feeder's record has no binary field `{CONTRIBUTION_FIELD}`");
    };
    let mut values = unpack_values(contribution);
    ensure!(
        matches!(values.next(), Some(Value::Bytes(key)) if key.len() <= MAX_GROUP_KEY_BYTES),
        "a contribution does not start with a group key of at most {MAX_GROUP_KEY_BYTES} bytes"
    );
    for (index, accumulator) in table.accumulators.iter().enumerate() {
        let (Some(Value::Bytes(_)), Some(value)) = (values.next(), values.next()) else {
            bail!("a contribution has no input for accumulator {index}");
        };
        ensure!(
            accumulator.kind != AccumulatorKind::Sum
                || matches!(value, Value::Null | Value::Int(_) | Value::Uint(_) | Value::Decimal(_)),
            "the input of the sum in accumulator {index} is not an integer or a decimal"
        );
    }
    ensure!(values.next().is_none(), "a contribution has more inputs than its table has accumulators");
    Ok(contribution)
}
