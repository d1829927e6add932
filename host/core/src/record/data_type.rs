//! The declared type of a field, from which sinks derive mappings and columns.

use serde::{Deserialize, Serialize};

use super::Value;

/// The limits of MySQL's DECIMAL.
const MAX_DECIMAL_PRECISION: u8 = 65;
const MAX_DECIMAL_SCALE: u8 = 30;

/// The type of a field. New variants go at the end: their order is part of the state directory's format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DataType {
    /// Only nulls have been seen.
    #[default]
    Unknown,
    Bool,
    Int {
        bytes: u8,
        unsigned: bool,
    },
    Bit {
        bits: u8,
    },
    Year,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Text {
        characters: u32,
    },
    Enum {
        characters: u32,
    },
    Set,
    Bytes {
        length: u32,
    },
    Date,
    Time {
        digits: u8,
    },
    DateTime {
        digits: u8,
    },
    Timestamp {
        digits: u8,
    },
    Json,
    Geometry,
    Vector {
        dimensions: u32,
    },
    Object,
    Nested,
    /// JSON that no column declares. An index maps it by its contents.
    InferredJson,
}

impl DataType {
    pub const ANY_TEXT: Self = Self::Text { characters: u32::MAX };

    /// Infers the type of a value that no column declares.
    pub fn from_value(value: Value<'_>) -> Self {
        match value {
            Value::Null => Self::Unknown,
            Value::Bool(_) => Self::Bool,
            Value::Int(_) => Self::Int { bytes: 8, unsigned: false },
            Value::Uint(_) => Self::Int { bytes: 8, unsigned: true },
            Value::Float(_) => Self::Float,
            Value::Double(_) => Self::Double,
            Value::Date(_) => Self::Date,
            Value::Time(time) => Self::Time { digits: time.fraction_digits },
            Value::DateTime(datetime) => Self::DateTime { digits: datetime.fraction_digits },
            Value::Timestamp(datetime) => Self::Timestamp { digits: datetime.fraction_digits },
            Value::Decimal(digits) => {
                let scale = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len());
                Self::Decimal {
                    precision: MAX_DECIMAL_PRECISION,
                    scale: u8::try_from(scale).unwrap_or(MAX_DECIMAL_SCALE).min(MAX_DECIMAL_SCALE),
                }
            }
            Value::Text(_) => Self::ANY_TEXT,
            Value::Set(_) => Self::Set,
            Value::Json(_) => Self::InferredJson,
            Value::Bytes(_) => Self::Bytes { length: u32::MAX },
            Value::Geometry(_) => Self::Geometry,
            Value::Vector(bytes) => {
                Self::Vector { dimensions: super::value::to_u32(bytes.len() / size_of::<f32>()) }
            }
            Value::Object(_) => Self::Object,
            Value::Array(_) => Self::Nested,
        }
    }

    /// Returns the type of a field of type `self` after `value` is assigned to it. Assigning 0 to a decimal field does
    /// not make it an integer field.
    pub fn get_type_after_assignment(self, value: Value<'_>) -> Self {
        match Self::from_value(value) {
            Self::Unknown => self,
            Self::Bool => Self::Bool,
            Self::InferredJson if self == Self::Json => Self::Json,
            new_type if new_type.is_number() && self.is_number() => self.widen(new_type),
            new_type => new_type,
        }
    }

    pub fn is_number(self) -> bool {
        self.get_exact_digits().is_some() || matches!(self, Self::Float | Self::Double)
    }

    /// Returns the digit counts before and after the point, or `None` if the type is not an exact number.
    pub fn get_exact_digits(self) -> Option<(u8, u8)> {
        match self {
            Self::Decimal { precision, scale } => Some((precision.saturating_sub(scale), scale)),
            // Integers of 1, 2, 3, 4 and 8 bytes have up to 3, 6, 8, 10 and 20 digits by this estimate.
            _ => self.get_integer_layout().map(|(bytes, _)| (bytes * 5 / 2 + u8::from(bytes < 4), 0)),
        }
    }

    /// Returns the size in bytes and whether the type is unsigned, or `None` if it is not an integer type.
    fn get_integer_layout(self) -> Option<(u8, bool)> {
        match self {
            Self::Bool => Some((1, false)),
            Self::Year => Some((2, false)),
            Self::Int { bytes, unsigned } => Some((bytes, unsigned)),
            Self::Bit { bits } => Some((if bits > 32 { 8 } else { bits.div_ceil(8) }, true)),
            _ => None,
        }
    }

    /// Returns a type that can represent every value of `self` and of `other`.
    #[inline]
    pub fn widen(self, other: Self) -> Self {
        if self == other { self } else { self.widen_unequal(other) }
    }

    fn widen_unequal(self, other: Self) -> Self {
        use DataType::*;
        match (self, other) {
            (Unknown, data_type) | (data_type, Unknown) => data_type,
            (Bit { bits: left }, Bit { bits: right }) => Bit { bits: left.max(right) },
            (Enum { characters: left }, Enum { characters: right }) => Enum { characters: left.max(right) },
            (
                Text { characters: left } | Enum { characters: left },
                Text { characters: right } | Enum { characters: right },
            ) => Text { characters: left.max(right) },
            (Bytes { length: left }, Bytes { length: right }) => Bytes { length: left.max(right) },
            (Bytes { .. }, _) | (_, Bytes { .. }) => Bytes { length: u32::MAX },
            (Time { digits: left }, Time { digits: right }) => Time { digits: left.max(right) },
            (Timestamp { digits: left }, Timestamp { digits: right }) => {
                Timestamp { digits: left.max(right) }
            }
            (
                DateTime { digits: left } | Timestamp { digits: left },
                DateTime { digits: right } | Timestamp { digits: right },
            ) => DateTime { digits: left.max(right) },
            (Date, DateTime { digits } | Timestamp { digits })
            | (DateTime { digits } | Timestamp { digits }, Date) => DateTime { digits },
            (Vector { dimensions: left }, Vector { dimensions: right }) => {
                Vector { dimensions: left.max(right) }
            }
            (Object, Nested) | (Nested, Object) => Nested,
            (Json | InferredJson | Object | Nested, Json | InferredJson | Object | Nested) => Json,
            (left, right) if left.is_number() && right.is_number() => left.widen_numbers(right),
            _ => Self::ANY_TEXT,
        }
    }

    fn widen_numbers(self, other: Self) -> Self {
        if let (Some((left, is_left_unsigned)), Some((right, is_right_unsigned))) =
            (self.get_integer_layout(), other.get_integer_layout())
        {
            let unsigned = is_left_unsigned && is_right_unsigned;
            // A signed type needs one more byte for the range of an unsigned type.
            let get_required_bytes =
                |bytes: u8, was_unsigned: bool| bytes + u8::from(was_unsigned && !unsigned);
            match get_required_bytes(left, is_left_unsigned).max(get_required_bytes(right, is_right_unsigned))
            {
                bytes @ ..=4 => return Self::Int { bytes, unsigned },
                5..=8 => return Self::Int { bytes: 8, unsigned },
                _ => {}
            }
        }
        match (self.get_exact_digits(), other.get_exact_digits()) {
            (Some((left, left_scale)), Some((right, right_scale))) => {
                let scale = left_scale.max(right_scale);
                Self::Decimal { precision: (left.max(right) + scale).min(MAX_DECIMAL_PRECISION), scale }
            }
            _ => Self::Double,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::DataType::*;

    #[test]
    fn widening_is_commutative_and_idempotent() {
        let int = |bytes, unsigned| Int { bytes, unsigned };
        let cases = [
            (int(1, true), int(1, false), int(2, false)),
            (int(4, true), int(2, false), int(8, false)),
            (int(8, true), int(1, false), Decimal { precision: 20, scale: 0 }),
            (
                Decimal { precision: 6, scale: 3 },
                Decimal { precision: 6, scale: 1 },
                Decimal { precision: 8, scale: 3 },
            ),
            (Float, int(4, false), Double),
            (Date, Timestamp { digits: 3 }, DateTime { digits: 3 }),
            (Enum { characters: 9 }, Text { characters: 4 }, Text { characters: 9 }),
            (int(4, false), Text { characters: 4 }, Text { characters: u32::MAX }),
            (Unknown, Json, Json),
        ];
        for (left, right, expected) in cases {
            assert_eq!((left.widen(right), right.widen(left)), (expected, expected));
            assert_eq!((expected.widen(left), expected.widen(right)), (expected, expected));
        }
    }
}
