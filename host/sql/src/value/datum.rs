//! An owned SQL value.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Context;
use compact_str::{CompactString, ToCompactString};
use rowmill_core::record::{DataType, DateTime, Time, Value};

use super::number_text::{
    DOUBLE_TEXT_LENGTH, format_float, format_narrow_double, parse_decimal_prefix, parse_double_prefix,
    parse_integer_prefix,
};
use super::{Decimal, Json, SqlType};
use crate::error::EvaluationResult;

/// A value of an expression. Its variant follows from the expression's `SqlType`, unless that type is dynamic.
#[derive(Clone, Debug, Default)]
pub enum Datum {
    #[default]
    Null,
    /// A signed integer, a boolean or a year.
    Int(i64),
    /// An unsigned integer or a BIT.
    Uint(u64),
    Decimal(Decimal),
    Float(f32),
    Double(f64),
    /// Text, or the labels of an ENUM or a SET.
    Text(CompactString),
    /// A binary string, or a geometry or a vector in its stored form.
    Bytes(Arc<[u8]>),
    Date(DateTime),
    /// A DATETIME, or a TIMESTAMP in UTC.
    DateTime(DateTime),
    Time(Time),
    Json(Json),
}

impl Datum {
    #[inline]
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    #[inline]
    pub fn from_bool(flag: bool) -> Self {
        Self::Int(flag.into())
    }

    #[inline]
    pub fn from_text(text: impl Into<CompactString>) -> Self {
        Self::Text(text.into())
    }

    /// Converts a record's value. If `sql_type` is dynamic, a fraction becomes a decimal, and a boolean becomes a
    /// JSON boolean, so that a result keeps it as `true` or `false`.
    #[inline]
    pub fn from_value(value: Value<'_>, sql_type: &SqlType) -> EvaluationResult<Self> {
        Ok(match value {
            Value::Json(_) | Value::Object(_) | Value::Array(_) => Self::Json(Json::from_value(value)?),
            Value::Bool(flag) if sql_type.is_dynamic || sql_type.is_json() => Self::Json(Json::Bool(flag)),
            Value::Double(number) if sql_type.is_dynamic => {
                Self::Decimal(Decimal::from_double_shortest(number))
            }
            Value::Decimal(digits) => Self::Decimal(
                Decimal::parse(digits).with_context(|| format!("`{digits}` is not a decimal number"))?,
            ),
            Value::Int(number)
                if number >= 0 && matches!(sql_type.data_type, DataType::Int { unsigned: true, .. }) =>
            {
                Self::Uint(number.cast_unsigned())
            }
            _ => Self::unpack(value),
        })
    }

    /// Calls `visit` with the value as a record holds it.
    #[inline]
    pub fn with_value<R>(&self, visit: impl FnOnce(Value<'_>) -> R) -> R {
        match self {
            Self::Null => visit(Value::Null),
            Self::Int(number) => visit(Value::Int(*number)),
            Self::Uint(number) => visit(Value::Uint(*number)),
            Self::Decimal(number) => visit(Value::Decimal(&number.to_compact_string())),
            Self::Float(number) => visit(Value::Float(*number)),
            Self::Double(number) => visit(Value::Double(*number)),
            Self::Text(text) => visit(Value::Text(text)),
            Self::Bytes(bytes) => visit(Value::Bytes(bytes)),
            Self::Date(date) => visit(Value::Date(*date)),
            Self::DateTime(datetime) => visit(Value::DateTime(*datetime)),
            Self::Time(time) => visit(Value::Time(*time)),
            Self::Json(json) => visit(Value::Json(&json.to_compact_text())),
        }
    }

    /// Appends one packed `Value`, from which `unpack` restores the datum exactly. It is part of the state format.
    #[inline]
    pub fn pack(&self, out: &mut Vec<u8>) {
        match self {
            Self::Json(json) => json.pack(out),
            _ => self.with_value(|value| value.pack(out)),
        }
    }

    #[inline]
    pub fn unpack(value: Value<'_>) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(flag) => Self::from_bool(flag),
            Value::Int(number) => Self::Int(number),
            Value::Uint(number) => Self::Uint(number),
            Value::Decimal(digits) => Decimal::parse(digits).map_or(Self::Null, Self::Decimal),
            Value::Float(number) => Self::Float(number),
            Value::Double(number) => Self::Double(number),
            Value::Text(text) | Value::Set(text) => Self::from_text(text),
            Value::Bytes(bytes) | Value::Geometry(bytes) | Value::Vector(bytes) => Self::Bytes(bytes.into()),
            Value::Date(date) => Self::Date(date),
            Value::DateTime(datetime) | Value::Timestamp(datetime) => Self::DateTime(datetime),
            Value::Time(time) => Self::Time(time),
            Value::Json(_) | Value::Object(_) | Value::Array(_) => Self::Json(Json::unpack(value)),
        }
    }
}

/// Conversions that depend only on the variant. NULL gives empty text or 0.
impl Datum {
    #[inline]
    pub fn to_text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => Cow::Borrowed(text),
            Self::Bytes(bytes) => String::from_utf8_lossy(bytes),
            _ => Cow::Owned(self.to_compact_text().into_string()),
        }
    }

    pub fn to_compact_text(&self) -> CompactString {
        let mut buffer = Vec::new();
        match self {
            Self::Null => {}
            Self::Int(number) => return number.to_compact_string(),
            Self::Uint(number) => return number.to_compact_string(),
            Self::Decimal(number) => return number.to_compact_string(),
            Self::Float(number) => return format_float(*number),
            Self::Double(number) => return format_narrow_double(*number, DOUBLE_TEXT_LENGTH),
            Self::Text(text) => return text.clone(),
            Self::Bytes(bytes) => return CompactString::from_utf8_lossy(bytes),
            Self::Json(json) => return json.to_compact_string(),
            Self::Date(date) => date.write_date(&mut buffer),
            Self::DateTime(datetime) => datetime.write(b' ', &mut buffer),
            Self::Time(time) => time.write(&mut buffer),
        }
        CompactString::from_utf8_lossy(&buffer)
    }

    #[inline]
    pub fn to_bytes(&self) -> Cow<'_, [u8]> {
        match self {
            Self::Text(text) => Cow::Borrowed(text.as_bytes()),
            Self::Bytes(bytes) => Cow::Borrowed(bytes),
            _ => Cow::Owned(self.to_compact_text().as_bytes().to_vec()),
        }
    }

    /// Rounds a number, or reads the digits at the start of text. The result saturates.
    #[inline]
    pub fn to_integer(&self) -> i64 {
        let integer = self.to_wide_integer();
        i64::try_from(integer).unwrap_or(if integer < 0 { i64::MIN } else { i64::MAX })
    }

    /// Like `to_integer`, in a range that includes signed and unsigned integers.
    #[inline]
    pub fn to_wide_integer(&self) -> i128 {
        match self {
            Self::Int(number) => (*number).into(),
            Self::Uint(number) => (*number).into(),
            _ => self.round_to_integer(),
        }
    }

    #[expect(clippy::cast_possible_truncation, reason = "the cast of a double saturates")]
    fn round_to_integer(&self) -> i128 {
        match self {
            Self::Float(_) | Self::Double(_) => self.to_double().round_ties_even() as i128,
            Self::Text(_) | Self::Bytes(_) => parse_integer_prefix(&self.to_text()),
            Self::Json(json) => json.to_number().to_wide_integer(),
            _ => {
                let number = self.to_decimal();
                number.to_unscaled(0).unwrap_or(if number.is_negative() { i128::MIN } else { i128::MAX })
            }
        }
    }

    #[inline]
    pub fn to_double(&self) -> f64 {
        match self {
            Self::Int(number) => *number as f64,
            Self::Uint(number) => *number as f64,
            Self::Float(number) => (*number).into(),
            Self::Double(number) => *number,
            Self::Text(_) | Self::Bytes(_) => parse_double_prefix(&self.to_text()),
            Self::Json(json) => json.to_number().to_double(),
            _ => self.to_decimal().to_double(),
        }
    }

    /// A date gives YYYYMMDD, a datetime YYYYMMDDhhmmss and a time hhmmss, each with its fraction.
    #[inline]
    pub fn to_decimal(&self) -> Decimal {
        match self {
            Self::Null => Decimal::new(0, 0),
            Self::Int(number) => Decimal::from(*number),
            Self::Uint(number) => Decimal::from(*number),
            Self::Decimal(number) => number.clone(),
            Self::Float(_) | Self::Double(_) => Decimal::from_double_shortest(self.to_double()),
            Self::Text(_) | Self::Bytes(_) => parse_decimal_prefix(&self.to_text()),
            Self::Json(json) => json.to_number().to_decimal(),
            Self::Date(_) | Self::DateTime(_) | Self::Time(_) => {
                let mut text = self.to_compact_text();
                let is_negative = text.starts_with('-');
                text.retain(|character| character.is_ascii_digit() || character == '.');
                let magnitude = parse_decimal_prefix(&text);
                if is_negative { magnitude.negate() } else { magnitude }
            }
        }
    }
}
