//! The types of a target table's columns.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{check_field_count, find_index};
use crate::record::{DataType, Member, Number, Record, Value, is_exact_as_double};

/// The digits before the point that a DECIMAL has after widening to the maximum scale.
const MIN_WIDENED_INTEGER_DIGITS: u8 = 35;
/// Key lengths are rounded up to a multiple of this, so that few values change the schema.
const KEY_LENGTH_STEP: usize = 64;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ColumnType {
    pub name: String,
    pub data_type: DataType,
    /// The source column's collation. `None` if there is none, or if the source columns differ.
    pub collation: Option<String>,
    /// Whether the column has had an exact number that a double cannot represent.
    pub exceeds_double: bool,
    /// An upper bound of the length of a key column's values, or of the digits before the point of a long decimal.
    pub max_length: u32,
}

impl ColumnType {
    /// The data type that represents every value without loss.
    pub fn get_lossless_type(&self) -> DataType {
        self.to_lossless_type(self.data_type)
    }

    /// Returns `data_type`, or text if `data_type` would round the column's values or is too narrow for them.
    pub fn to_lossless_type(&self, data_type: DataType) -> DataType {
        match data_type {
            DataType::Double if self.exceeds_double => DataType::ANY_TEXT,
            DataType::Decimal { precision, scale }
                if self.data_type.is_number()
                    && u32::from(precision.saturating_sub(scale)) < self.max_length =>
            {
                DataType::ANY_TEXT
            }
            _ => data_type,
        }
    }

    fn widen(&mut self, other: &Self) {
        if self.data_type == DataType::Unknown {
            self.collation.clone_from(&other.collation);
        } else if other.data_type != DataType::Unknown && self.collation != other.collation {
            self.collation = None;
        }
        self.data_type = self.data_type.widen(other.data_type);
        self.exceeds_double |= other.exceeds_double;
        self.max_length = self.max_length.max(other.max_length);
    }

    /// Widens the type to fit `member`. Returns whether the type changed.
    #[inline]
    fn widen_for_member(&mut self, member: Member<'_>, key_names: &[String]) -> bool {
        let mut exceeds_double = false;
        let mut max_length = 0;
        let mut collation = None;
        match member.data_type {
            DataType::Int { bytes: 8, .. }
            | DataType::Bit { .. }
            | DataType::Decimal { precision: 16.., .. }
                if !self.exceeds_double =>
            {
                exceeds_double = !fits_double(member.value());
            }
            DataType::Text { .. } | DataType::Bytes { .. } | DataType::Enum { .. } | DataType::Set => {
                collation = member.text_properties.and_then(|text| text.collation_name.as_ref());
                if key_names.contains(&self.name) {
                    max_length = round_up_length(member.value());
                }
            }
            _ => {}
        }
        if let DataType::Decimal { precision, .. } = member.data_type
            && precision > MIN_WIDENED_INTEGER_DIGITS
            && let Value::Decimal(digits) = member.value()
        {
            let digit_count = digits.trim_start_matches('-').split('.').next().map_or(0, str::len);
            if digit_count > usize::from(MIN_WIDENED_INTEGER_DIGITS) {
                max_length = u32::try_from(digit_count).unwrap_or(u32::MAX);
            }
        }
        let is_covered = self.data_type.widen(member.data_type) == self.data_type
            && !exceeds_double
            && max_length <= self.max_length
            && (member.data_type == DataType::Unknown
                || self.collation.is_none()
                || self.collation.as_ref() == collation);
        if !is_covered {
            self.widen(&Self {
                name: String::new(),
                data_type: member.data_type,
                collation: collation.cloned(),
                exceeds_double,
                max_length,
            });
        }
        !is_covered
    }
}

fn fits_double(value: Value<'_>) -> bool {
    const MAX_EXACT_INTEGER: u64 = 1 << 53;
    match value {
        Value::Int(integer) => integer.unsigned_abs() <= MAX_EXACT_INTEGER,
        Value::Uint(integer) => integer <= MAX_EXACT_INTEGER,
        Value::Decimal(digits) if digits.len() > 15 => Number::parse(digits).is_some_and(|number| {
            number.to_double().abs() < MAX_EXACT_INTEGER as f64 && is_exact_as_double(&number)
        }),
        _ => true,
    }
}

fn round_up_length(value: Value<'_>) -> u32 {
    let length = match value {
        Value::Text(text) | Value::Set(text) => text.chars().count(),
        Value::Bytes(bytes) => bytes.len(),
        _ => 0,
    };
    u32::try_from(length.next_multiple_of(KEY_LENGTH_STEP)).unwrap_or(u32::MAX)
}

/// Widens `columns` to hold the record, and returns whether they have changed. `key_names` names the key columns.
#[inline]
pub fn widen_columns_for_record(
    columns: &mut Vec<ColumnType>,
    record: &Record,
    key_names: &[String],
) -> Result<bool> {
    let mut is_changed = false;
    let mut expected_index = 0;
    for member in record.fields.iter() {
        let index =
            find_index(columns, expected_index, |column| column.name == member.name).unwrap_or(columns.len());
        if index == columns.len() {
            check_field_count(index)?;
            columns.push(ColumnType { name: member.name.to_owned(), ..ColumnType::default() });
            is_changed = true;
        }
        is_changed |= columns[index].widen_for_member(member, key_names);
        expected_index = index + 1;
    }
    Ok(is_changed)
}

pub(super) fn widen_all(columns: &mut Vec<ColumnType>, others: &[ColumnType]) {
    for (expected_index, other) in others.iter().enumerate() {
        match find_index(columns, expected_index, |column| column.name == other.name) {
            Some(index) => columns[index].widen(other),
            None => columns.push(other.clone()),
        }
    }
}

pub(super) fn narrow_all(columns: &mut [ColumnType], current: &[ColumnType]) {
    for (expected_index, other) in
        current.iter().enumerate().filter(|(_, other)| other.data_type != DataType::Unknown)
    {
        if let Some(index) = find_index(columns, expected_index, |column| column.name == other.name) {
            columns[index] = other.clone();
        }
    }
}
