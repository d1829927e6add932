//! Selects how MySQL converts two operands before it compares them.

use serde::{Deserialize, Serialize};

use super::{Operand, TypeClass, classify_type, parse_datetime};
use crate::record::{Collation, DataType, Value};

/// The conversion of a column for a comparison. The order of the variants is part of the state format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Coercion {
    /// No conversion: the column's own type and collation apply.
    None,
    Exact,
    Double,
    Bytes,
    DateTime,
    Collation(String),
    Date,
}

impl Coercion {
    /// Returns the coercion's name, which is part of the storage key of a lookup table.
    pub fn get_name(&self) -> &str {
        match self {
            Self::None => "declared",
            Self::Exact => "decimal",
            Self::Double => "double",
            Self::Bytes => "bytes",
            Self::DateTime => "datetime",
            Self::Date => "date",
            Self::Collation(name) => name,
        }
    }

    /// Selects the coercion that MySQL applies to compare `column` with `other`. The value of `column` is not read.
    #[inline]
    pub fn select(column: &Operand<'_>, other: &Operand<'_>) -> Self {
        match (classify_type(column.data_type), classify_type(other.data_type)) {
            (TypeClass::Text, TypeClass::Text) => Self::select_collation(column, other),
            (TypeClass::Text, TypeClass::Bytes) => Self::Bytes,
            (TypeClass::Text, TypeClass::Exact)
                if column.text_properties.is_some_and(|text| text.coerces_to_decimal) =>
            {
                Self::Exact
            }
            (TypeClass::Text | TypeClass::Bytes, TypeClass::Exact | TypeClass::Approximate) => Self::Double,
            (TypeClass::Text, TypeClass::DateTime) if is_cast_to_date(column, other) => Self::Date,
            (TypeClass::DateTime, TypeClass::Text) if is_cast_to_date(other, column) => Self::Date,
            (TypeClass::Text | TypeClass::Bytes, TypeClass::DateTime) => Self::DateTime,
            (TypeClass::Exact, TypeClass::Approximate) if may_share_double(column.data_type, other.value) => {
                Self::Double
            }
            (TypeClass::DateTime, TypeClass::Exact | TypeClass::Approximate)
                if is_datetime_constant(other) =>
            {
                Self::None
            }
            (TypeClass::DateTime | TypeClass::Time, TypeClass::Exact) => Self::Exact,
            (TypeClass::DateTime | TypeClass::Time, TypeClass::Approximate) => Self::Double,
            _ => Self::None,
        }
    }

    /// A Unicode character set takes precedence over a non-Unicode one, `utf8mb4` over other Unicode ones,
    /// and a `_bin` collation over another of the same character set. For the other combinations, which MySQL
    /// rejects, the column's collation is used.
    #[inline]
    fn select_collation(column: &Operand<'_>, other: &Operand<'_>) -> Self {
        let Some(other_collation) = other.get_collation() else { return Self::None };
        let is_overridden = column
            .get_collation()
            .is_none_or(|column_collation| has_precedence(other_collation, column_collation));
        if is_overridden { Self::Collation(other_collation.name.clone()) } else { Self::None }
    }
}

#[inline]
fn has_precedence(collation: &Collation, other: &Collation) -> bool {
    if collation.name == other.name {
        return false;
    }
    if collation.get_charset() == other.get_charset() {
        return collation.name.ends_with("_bin") && !other.name.ends_with("_bin");
    }
    get_charset_rank(collation) > get_charset_rank(other)
}

fn get_charset_rank(collation: &Collation) -> u8 {
    match collation.get_charset() {
        "utf8mb4" => 5,
        "utf16" | "utf16le" => 4,
        "utf32" => 3,
        "utf8" | "utf8mb3" | "ucs2" => 2,
        "ascii" => 0,
        _ => 1,
    }
}

/// Whether several values of an exact column can convert to the double `value`.
fn may_share_double(column_type: DataType, value: Value<'_>) -> bool {
    let Some((integer_digits, scale)) = column_type.get_exact_digits() else { return false };
    let is_small = matches!(value, Value::Double(number) if number.abs() < 1e15);
    integer_digits + scale > 15 && !(scale == 0 && is_small)
}

fn is_cast_to_date(text: &Operand<'_>, temporal: &Operand<'_>) -> bool {
    temporal.data_type == DataType::Date && text.text_properties.is_some_and(|text| text.coerces_to_date)
}

fn is_datetime_constant(operand: &Operand<'_>) -> bool {
    operand.is_constant && parse_datetime(&operand.to_text()).is_some()
}
