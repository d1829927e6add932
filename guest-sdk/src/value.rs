//! Conversions between [`Value`] and Rust's types.

use crate::{Date, Datetime, Time, Value};

/// A type that [`Record::get`](crate::Record::get) can return. Only `Option` and `Value` accept null.
pub trait FromValue: Sized {
    /// Converts `value`, or returns it as the error if it is not convertible to `Self`.
    fn from_value(value: Value) -> Result<Self, Value>;
}

impl FromValue for Value {
    fn from_value(value: Value) -> Result<Self, Value> {
        Ok(value)
    }
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: Value) -> Result<Self, Value> {
        match value {
            Value::Null => Ok(None),
            value => T::from_value(value).map(Some),
        }
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<&serde_json::Value> for Value {
    fn from(json: &serde_json::Value) -> Self {
        use serde_json::Value as Json;
        match json {
            Json::Null => Self::Null,
            Json::Bool(flag) => Self::Boolean(*flag),
            Json::Number(number) => (number.as_i64().map(Self::Signed))
                .or(number.as_u64().map(Self::Unsigned))
                .unwrap_or(number.as_f64().into()),
            Json::String(text) => Self::Text(text.clone()),
            Json::Array(_) | Json::Object(_) => Self::Json(json.to_string()),
        }
    }
}

macro_rules! implement_conversions {
    ($($type:ty: $variant:ident $(, $pattern:pat => $converted:expr)*;)*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value)
            }
        }

        impl FromValue for $type {
            fn from_value(value: Value) -> Result<Self, Value> {
                match value {
                    Value::$variant(inner) => Ok(inner),
                    $($pattern => $converted,)*
                    value => Err(value),
                }
            }
        }
    )*};
}

implement_conversions! {
    bool: Boolean, Value::Signed(number) => Ok(number != 0), Value::Unsigned(number) => Ok(number != 0);
    i64: Signed, Value::Unsigned(number) => number.try_into().map_err(|_| Value::Unsigned(number));
    u64: Unsigned, Value::Signed(number) => number.try_into().map_err(|_| Value::Signed(number));
    f64: Float,
        Value::Signed(number) => Ok(number as f64),
        Value::Unsigned(number) => Ok(number as f64),
        Value::Decimal(digits) => digits.parse().map_err(|_| Value::Decimal(digits));
    String: Text;
    Vec<u8>: Bytes;
    Date: Date;
    Time: Time;
    Datetime: Datetime, Value::Timestamp(utc) => Ok(utc);
}

impl Value {
    /// The name of the value's type, for messages that must not show the value.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean(_) => "a boolean",
            Self::Signed(_) => "a signed integer",
            Self::Unsigned(_) => "an unsigned integer",
            Self::Float(_) => "a float",
            Self::Decimal(_) => "a decimal",
            Self::Text(_) => "text",
            Self::Bytes(_) => "bytes",
            Self::Date(_) => "a date",
            Self::Time(_) => "a time",
            Self::Datetime(_) => "a datetime",
            Self::Timestamp(_) => "a timestamp",
            Self::Json(_) => "JSON",
        }
    }
}
