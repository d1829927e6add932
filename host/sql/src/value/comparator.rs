//! Orders values that have been converted to one kind.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::sync::Arc;

use rowmill_core::record::{Collation, DataType, DateTime, write_terminated};

use super::{Datum, SqlType};
use crate::error::{QueryError, QueryResult};
use crate::expression::Session;

thread_local! {
    /// Holds collation keys, so that comparing text does not allocate.
    static KEY_BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Compares values that are not NULL.
#[derive(Clone)]
pub enum DatumComparator {
    Integer,
    Decimal,
    Double,
    Text(Arc<Collation>),
    Bytes,
    /// Dates, datetimes or times.
    Temporal,
    Json,
}

impl DatumComparator {
    /// Selects the comparator of two values of `sql_type`. ENUM and SET values compare as text.
    pub fn new(sql_type: &SqlType, session: &Session) -> QueryResult<Self> {
        Ok(match sql_type.data_type {
            DataType::Decimal { .. } => Self::Decimal,
            DataType::Float | DataType::Double => Self::Double,
            DataType::Bytes { .. } | DataType::Geometry => Self::Bytes,
            DataType::Vector { .. } => {
                return Err(QueryError::new("a VECTOR cannot be compared or sorted"));
            }
            _ if sql_type.is_text() || sql_type.is_dynamic => Self::Text(session.get_collation(sql_type)?),
            _ if sql_type.is_temporal() => Self::Temporal,
            _ if sql_type.is_json() => Self::Json,
            _ => Self::Integer,
        })
    }

    /// Comparators with the same name behave the same.
    pub fn get_name(&self) -> &str {
        match self {
            Self::Integer => "integer",
            Self::Decimal => "decimal",
            Self::Double => "double",
            Self::Text(collation) => &collation.name,
            Self::Bytes => "binary",
            Self::Temporal => "temporal",
            Self::Json => "json",
        }
    }

    #[inline]
    pub fn compare(&self, left: &Datum, right: &Datum) -> Ordering {
        match self {
            Self::Integer => left.to_wide_integer().cmp(&right.to_wide_integer()),
            Self::Decimal => left.to_decimal().cmp(&right.to_decimal()),
            Self::Double => left.to_double().partial_cmp(&right.to_double()).unwrap_or(Ordering::Equal),
            Self::Text(collation) => compare_text(collation, &left.to_text(), &right.to_text()),
            Self::Bytes => left.to_bytes().cmp(&right.to_bytes()),
            Self::Temporal => get_temporal_rank(left).cmp(&get_temporal_rank(right)),
            Self::Json => match (left, right) {
                (Datum::Json(left), Datum::Json(right)) => left.compare(right),
                _ => Ordering::Equal,
            },
        }
    }

    /// Appends a prefix-free key whose byte order is the order of `compare`.
    #[inline]
    pub fn write_key(&self, value: &Datum, out: &mut Vec<u8>) {
        match self {
            Self::Integer => write_integer_key(value.to_wide_integer(), out),
            Self::Decimal => value.to_decimal().write_sort_key(out),
            Self::Double => {
                // Adding zero turns -0 into 0.
                let number = value.to_double() + 0.0;
                let mask = if number < 0.0 { u64::MAX } else { 1 << 63 };
                out.extend_from_slice(&(number.to_bits() ^ mask).to_be_bytes());
            }
            Self::Text(collation) => KEY_BUFFER.with_borrow_mut(|key| {
                key.clear();
                collation.write_key(&value.to_text(), key);
                write_terminated(key, out);
            }),
            Self::Bytes => write_terminated(&value.to_bytes(), out),
            Self::Temporal => write_integer_key(get_temporal_rank(value).into(), out),
            Self::Json => {
                if let Datum::Json(json) = value {
                    json.write_sort_key(out);
                }
            }
        }
    }
}

pub fn compare_text(collation: &Collation, left: &str, right: &str) -> Ordering {
    if left == right {
        return Ordering::Equal;
    }
    KEY_BUFFER.with_borrow_mut(|keys| {
        keys.clear();
        collation.write_key(left, keys);
        let left_length = keys.len();
        collation.write_key(right, keys);
        keys[..left_length].cmp(&keys[left_length..])
    })
}

/// Maps a date, a datetime or a time to an integer of the same order.
#[inline]
fn get_temporal_rank(value: &Datum) -> i64 {
    match value {
        Datum::Date(datetime) | Datum::DateTime(datetime) => {
            let DateTime { year, month, day, hour, minute, second, micros, .. } = *datetime;
            let days = (i64::from(year) * 13 + i64::from(month)) * 32 + i64::from(day);
            let seconds = ((days * 24 + i64::from(hour)) * 60 + i64::from(minute)) * 60 + i64::from(second);
            seconds * 1_000_000 + i64::from(micros)
        }
        Datum::Time(time) => time.micros,
        _ => 0,
    }
}

/// Appends the sign and the length in one byte, and then the significant bytes.
#[inline]
fn write_integer_key(integer: i128, out: &mut Vec<u8>) {
    let magnitude = if integer < 0 { !integer } else { integer };
    let length = u8::try_from(16 - magnitude.leading_zeros() / 8).unwrap_or(16);
    out.push(if integer < 0 { 0x7F - length } else { 0x80 + length });
    out.extend_from_slice(&integer.to_be_bytes()[usize::from(16 - length)..]);
}
