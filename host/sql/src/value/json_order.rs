//! MySQL's order of JSON values.

use std::cmp::Ordering;

use super::{Decimal, Json};

/// The classes of values that compare with each other, in ascending order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// Follows the last element in an array's sort key.
    ArrayEnd,
    Null,
    Number,
    Text,
    Object,
    Array,
    Bool,
    Date,
    Time,
    DateTime,
}

impl Json {
    fn get_rank(&self) -> Rank {
        match self {
            Self::Null => Rank::Null,
            Self::Int(_) | Self::Uint(_) | Self::Double(_) | Self::Decimal(_) => Rank::Number,
            Self::Text(_) => Rank::Text,
            Self::Object(_) => Rank::Object,
            Self::Array(_) => Rank::Array,
            Self::Bool(_) => Rank::Bool,
            Self::Date(_) => Rank::Date,
            Self::Time(_) => Rank::Time,
            Self::DateTime(_) | Self::Timestamp(_) => Rank::DateTime,
        }
    }

    /// Compares as MySQL's `<` does.
    pub fn compare(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Int(left), Self::Int(right)) => left.cmp(right),
            (Self::Text(left), Self::Text(right)) => left.cmp(right),
            _ => self.get_rank().cmp(&other.get_rank()).then_with(|| {
                let [mut left_key, mut right_key] = [Vec::new(), Vec::new()];
                self.write_sort_key(&mut left_key);
                other.write_sort_key(&mut right_key);
                left_key.cmp(&right_key)
            }),
        }
    }

    /// Appends a prefix-free key whose byte order is the order of `compare`.
    pub fn write_sort_key(&self, out: &mut Vec<u8>) {
        out.push(self.get_rank() as u8);
        match self {
            Self::Null => {}
            Self::Bool(flag) => out.push((*flag).into()),
            Self::Int(number) => Decimal::from(*number).write_sort_key(out),
            Self::Uint(number) => Decimal::from(*number).write_sort_key(out),
            Self::Double(number) => Decimal::from_double_shortest(*number).write_sort_key(out),
            Self::Decimal(number) => number.write_sort_key(out),
            Self::Text(text) => write_text_key(text, out),
            Self::Time(time) => out.extend_from_slice(&(time.micros ^ i64::MIN).to_be_bytes()),
            Self::Date(datetime) | Self::DateTime(datetime) | Self::Timestamp(datetime) => {
                out.extend_from_slice(&datetime.year.to_be_bytes());
                out.extend([datetime.month, datetime.day, datetime.hour, datetime.minute, datetime.second]);
                out.extend_from_slice(&datetime.micros.to_be_bytes());
            }
            Self::Array(elements) => {
                for element in elements.iter() {
                    element.write_sort_key(out);
                }
                out.push(Rank::ArrayEnd as u8);
            }
            Self::Object(members) => {
                out.extend_from_slice(&(members.len() as u64).to_be_bytes());
                for (key, value) in members.iter() {
                    write_text_key(key, out);
                    value.write_sort_key(out);
                }
            }
        }
    }
}

/// Appends each byte plus 1, and then 0. UTF-8 has no byte 255.
fn write_text_key(text: &str, out: &mut Vec<u8>) {
    out.extend(text.bytes().map(|byte| byte + 1));
    out.push(0);
}
