//! The lossless stored form of JSON values. It is part of the state directory's format.

use std::sync::Arc;

use compact_str::ToCompactString;
use rowmill_core::record::{DataType, Value, pack_member_header, unpack_members, unpack_values};

use super::{Decimal, Json};

impl Json {
    /// Appends one `Value::Array` whose only element is this value. The array distinguishes a JSON scalar from
    /// an SQL scalar.
    pub fn pack(&self, out: &mut Vec<u8>) {
        Value::pack_array(out, |out| self.pack_element(out));
    }

    /// Reverses `pack`.
    pub fn unpack(value: Value<'_>) -> Self {
        let Value::Array(packed) = value else { return Self::Null };
        Self::unpack_element(Value::unpack(packed))
    }

    /// Appends the core value that has this value's type.
    pub(super) fn pack_element(&self, out: &mut Vec<u8>) {
        match self {
            Self::Null => Value::Null.pack(out),
            Self::Bool(flag) => Value::Bool(*flag).pack(out),
            Self::Int(number) => Value::Int(*number).pack(out),
            Self::Uint(number) => Value::Uint(*number).pack(out),
            Self::Double(number) => Value::Double(*number).pack(out),
            Self::Decimal(number) => Value::Decimal(&number.to_compact_string()).pack(out),
            Self::Text(text) => Value::Text(text).pack(out),
            Self::Date(date) => Value::Date(*date).pack(out),
            Self::Time(time) => Value::Time(*time).pack(out),
            Self::DateTime(datetime) => Value::DateTime(*datetime).pack(out),
            Self::Timestamp(datetime) => Value::Timestamp(*datetime).pack(out),
            Self::Array(elements) => Value::pack_array(out, |out| {
                for element in elements.iter() {
                    element.pack_element(out);
                }
            }),
            Self::Object(members) => Value::pack_object(out, |out| {
                for (key, value) in members.iter() {
                    pack_member_header(key, DataType::Unknown, out);
                    value.pack_element(out);
                }
            }),
        }
    }

    fn unpack_element(value: Value<'_>) -> Self {
        match value {
            Value::Bool(flag) => Self::Bool(flag),
            Value::Int(number) => Self::Int(number),
            Value::Uint(number) => Self::Uint(number),
            Value::Double(number) => Self::Double(number),
            Value::Decimal(digits) => Decimal::parse(digits).map_or(Self::Null, Self::Decimal),
            Value::Text(text) => Self::Text(text.into()),
            Value::Date(date) => Self::Date(date),
            Value::Time(time) => Self::Time(time),
            Value::DateTime(datetime) => Self::DateTime(datetime),
            Value::Timestamp(datetime) => Self::Timestamp(datetime),
            Value::Array(elements) => {
                Self::from_elements(unpack_values(elements).map(Self::unpack_element).collect())
            }
            Value::Object(members) => {
                let members = unpack_members(members)
                    .map(|member| (member.name.into(), Self::unpack_element(member.value())));
                Self::Object(Arc::new(members.collect()))
            }
            _ => Self::Null,
        }
    }
}
