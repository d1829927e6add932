//! MySQL's comparison, coercion and ordering of values. Lookups, conditions and `verify` all use it.
//!
//! The types of two operands select a `Comparator`. It encodes each value as a key, so that a
//! condition compares two keys, and a lookup finds a key in an index.

mod coercion;
mod number;
mod set;
mod temporal;

use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
pub use coercion::Coercion;
pub use number::{Number, is_exact_as_double, is_exact_as_float};
pub use set::ConstantSet;
pub use temporal::{parse_datetime, parse_time};
use xxhash_rust::xxh3::xxh3_64;

use super::{Collation, DataType, DateTime, Member, TextProperties, Value, write_text};

/// A value with the type of the field that holds it.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub value: Value<'a>,
    pub data_type: DataType,
    pub text_properties: Option<&'static TextProperties>,
    /// Whether the operand is a constant, which MySQL converts to the type of the compared column.
    pub is_constant: bool,
}

#[derive(Clone)]
pub enum Comparator {
    Text(Arc<Collation>),
    Exact,
    Double,
    Bytes,
    DateTime,
    /// Compares dates, ignoring the time of day.
    Date,
    Time,
    /// Compares the values of an untyped source: numbers by value, and other text exactly.
    Untyped,
}

/// Distinguishes strings that parse as the same number, such as `"1"` and `"01"`. With `Comparator::Untyped`,
/// they equal the number but not each other. They share a key, and this hash of the string distinguishes
/// them. A number has `ANY_TEXT_HASH`, and any other value has `None`.
pub type NumericTextHash = Option<u64>;
pub const ANY_TEXT_HASH: u64 = 0;

#[derive(Clone, Copy, PartialEq)]
enum TypeClass {
    Text,
    Bytes,
    Exact,
    Approximate,
    DateTime,
    Time,
    Other,
}

fn classify_type(data_type: DataType) -> TypeClass {
    match data_type {
        DataType::Text { .. } | DataType::Enum { .. } | DataType::Set => TypeClass::Text,
        DataType::Bytes { .. } => TypeClass::Bytes,
        DataType::Bool
        | DataType::Int { .. }
        | DataType::Bit { .. }
        | DataType::Year
        | DataType::Decimal { .. } => TypeClass::Exact,
        DataType::Float | DataType::Double => TypeClass::Approximate,
        DataType::Date | DataType::DateTime { .. } | DataType::Timestamp { .. } => TypeClass::DateTime,
        DataType::Time { .. } => TypeClass::Time,
        DataType::Unknown
        | DataType::Json
        | DataType::InferredJson
        | DataType::Geometry
        | DataType::Vector { .. }
        | DataType::Object
        | DataType::Nested => TypeClass::Other,
    }
}

impl<'a> From<Member<'a>> for Operand<'a> {
    #[inline]
    fn from(member: Member<'a>) -> Self {
        Self {
            value: member.value(),
            data_type: member.data_type,
            text_properties: member.text_properties,
            is_constant: false,
        }
    }
}

impl<'a> Operand<'a> {
    #[inline]
    pub fn from_constant(value: Value<'a>) -> Self {
        Self { value, data_type: DataType::from_value(value), text_properties: None, is_constant: true }
    }

    fn get_collation(&self) -> Option<&'static Arc<Collation>> {
        self.text_properties?.collation.as_ref()
    }

    /// The number that an ENUM's label or a SET's labels are stored as.
    fn get_ordinal(&self) -> Option<u64> {
        let (Value::Text(text) | Value::Set(text)) = self.value else { return None };
        self.text_properties?.find_ordinal(self.data_type, text)
    }

    /// The value as the server casts it to text.
    fn to_text(self) -> Cow<'a, str> {
        let mut text = Vec::new();
        match self.value {
            Value::Text(text) | Value::Set(text) | Value::Decimal(text) => return Cow::Borrowed(text),
            Value::Bytes(bytes) => return String::from_utf8_lossy(bytes),
            Value::DateTime(datetime) | Value::Timestamp(datetime) => datetime.write(b' ', &mut text),
            other => write_text(other, &mut text),
        }
        Cow::Owned(String::from_utf8_lossy(&text).into_owned())
    }

    #[inline]
    fn to_number(self) -> Number {
        match self.value {
            Value::Bool(flag) => Number::Integer(flag.into()),
            Value::Int(number) => Number::Integer(number.into()),
            Value::Uint(number) => Number::Integer(number.into()),
            Value::Float(number)
                if let Some(scale) = self.text_properties.and_then(|text| text.float_scale) =>
            {
                Number::from_double(format!("{number:.scale$}").parse().unwrap_or(number.into()))
            }
            // A FLOAT of 0.1 is not the DOUBLE 0.1.
            Value::Float(number) => Number::from_double(number.into()),
            Value::Double(number) => Number::from_double(number),
            Value::Date(_) | Value::DateTime(_) | Value::Timestamp(_) | Value::Time(_) => {
                temporal::to_number(self.value)
            }
            _ => match self.get_ordinal() {
                Some(ordinal) => Number::Integer(ordinal.into()),
                None => Number::parse_prefix(&self.to_text()).unwrap_or(Number::Integer(0)),
            },
        }
    }

    /// Converts a constant as MySQL does before it compares one with a column of `column_type`.
    #[inline]
    pub fn convert_constant_for(self, column_type: DataType) -> Self {
        if !self.is_constant || column_type != DataType::Year || self.value == Value::Null {
            return self;
        }
        let year = match self.to_number() {
            Number::Integer(0) if matches!(self.value, Value::Text("0" | "00")) => 2000,
            Number::Integer(year @ 1..=69) => year + 2000,
            Number::Integer(year @ 70..=99) => year + 1900,
            _ => return self,
        };
        Self::from_constant(i64::try_from(year).map_or(self.value, Value::Int))
    }
}

impl Comparator {
    /// Selects the comparator of `column`. Fails for a type without an order, or an unsupported collation.
    pub fn new(column: &Operand<'_>, coercion: &Coercion) -> Result<Self> {
        let make_text_comparator = |collation: Option<Arc<Collation>>| {
            let collation = collation.unwrap_or_default();
            ensure!(
                !collation.is_unsupported,
                "rowmill cannot reproduce its collation {}\n  fix: give the column a utf8mb4 collation",
                collation.name
            );
            Ok(Self::Text(collation))
        };
        Ok(match (coercion, classify_type(column.data_type)) {
            (Coercion::Collation(name), _) => make_text_comparator(TextProperties::find_collation(name))?,
            (Coercion::None, TypeClass::Text) => make_text_comparator(column.get_collation().cloned())?,
            (Coercion::Exact, _) | (Coercion::None, TypeClass::Exact) => Self::Exact,
            (Coercion::Double, _) | (Coercion::None, TypeClass::Approximate) => Self::Double,
            (Coercion::Bytes, _) | (Coercion::None, TypeClass::Bytes) => Self::Bytes,
            (Coercion::DateTime, _) | (Coercion::None, TypeClass::DateTime) => Self::DateTime,
            (Coercion::Date, _) => Self::Date,
            (Coercion::None, TypeClass::Time) => Self::Time,
            (Coercion::None, TypeClass::Other) => bail!("it is not a number, text, bytes, a date or a time"),
        })
    }

    /// Returns the comparator's name, which is part of the fingerprint of a stored lookup table. Comparators with the
    /// same name write the same keys.
    pub fn get_name(&self) -> String {
        match self {
            Self::Text(collation) => format!("text {}", collation.name),
            Self::Exact => "exact".to_owned(),
            Self::Double => "float".to_owned(),
            Self::Bytes => "bytes".to_owned(),
            // The stored name of this comparator. Changing it reloads the lookup tables.
            Self::DateTime => "moment".to_owned(),
            Self::Date => "date".to_owned(),
            Self::Time => "time".to_owned(),
            Self::Untyped => String::new(),
        }
    }

    /// Appends a key that is equal for equal values. Returns `None` if no value can equal `operand`.
    #[inline]
    pub fn write_key(&self, operand: &Operand<'_>, out: &mut Vec<u8>) -> Option<NumericTextHash> {
        match (self, operand.value) {
            (_, Value::Null) => return None,
            (Self::Exact, _) => operand.to_number().write_key(out),
            (Self::Double, _) => Number::from_double(operand.to_number().to_double()).write_key(out),
            (Self::Text(collation), _) => collation.write_key(&operand.to_text(), out),
            (Self::Bytes, Value::Bytes(bytes)) => out.extend_from_slice(bytes),
            (Self::Bytes, _) => match operand.get_collation() {
                Some(collation) => collation.write_encoded(&operand.to_text(), out),
                None => out.extend_from_slice(operand.to_text().as_bytes()),
            },
            (Self::Date, _) => {
                let datetime = parse_datetime(&operand.to_text())?;
                out.extend_from_slice(
                    &DateTime { hour: 0, minute: 0, second: 0, micros: 0, ..datetime }.to_bytes(),
                );
            }
            (
                Self::DateTime,
                Value::Date(datetime) | Value::DateTime(datetime) | Value::Timestamp(datetime),
            ) => {
                out.extend_from_slice(&DateTime { fraction_digits: 0, ..datetime }.to_bytes());
            }
            (Self::DateTime, Value::Time(_))
            | (Self::Time, Value::Date(_) | Value::DateTime(_) | Value::Timestamp(_)) => return None,
            (Self::DateTime, _) => out.extend_from_slice(&parse_datetime(&operand.to_text())?.to_bytes()),
            (Self::Time, Value::Time(time)) => Number::Integer(time.micros.into()).write_key(out),
            (Self::Time, _) => Number::Integer(parse_time(&operand.to_text())?.into()).write_key(out),
            (Self::Untyped, _) => return Some(write_untyped_key(operand, out)),
        }
        Some(None)
    }

    /// Appends a prefix-free key that sorts as ORDER BY sorts the column's values.
    pub fn write_sort_key(&self, operand: &Operand<'_>, out: &mut Vec<u8>) {
        if let Some(ordinal) = operand.get_ordinal() {
            return Number::Integer(ordinal.into()).write_key(out);
        }
        match (self, operand.value) {
            (_, Value::Int(_) | Value::Uint(_)) => operand.to_number().write_key(out),
            (_, Value::Time(time)) => Number::Integer(time.micros.into()).write_key(out),
            (_, Value::Float(number)) => number::write_double_sort_key(number.into(), out),
            (_, Value::Double(number)) => number::write_double_sort_key(number, out),
            (_, Value::Decimal(digits)) => number::write_decimal_sort_key(digits, out),
            (_, Value::Bytes(bytes)) => write_terminated(bytes, out),
            (Self::Text(collation), Value::Text(text)) => {
                let mut key = Vec::new();
                collation.write_key(text, &mut key);
                write_terminated(&key, out);
            }
            _ => write_terminated(operand.to_text().as_bytes(), out),
        }
    }

    /// Compares the operands. Returns `None` if either is null, or cannot be converted.
    fn compare(&self, left: &Operand<'_>, right: &Operand<'_>) -> Option<Ordering> {
        match self {
            Self::Exact => Some(left.to_number().cmp(&right.to_number())),
            Self::Double => left.to_number().to_double().partial_cmp(&right.to_number().to_double()),
            Self::Text(_) | Self::Bytes | Self::DateTime | Self::Date | Self::Time | Self::Untyped => {
                let mut left_key = Vec::new();
                let mut right_key = Vec::new();
                self.write_key(left, &mut left_key)?;
                self.write_key(right, &mut right_key)?;
                Some(left_key.cmp(&right_key))
            }
        }
    }
}

/// Compares `field` with `other`. `None` is SQL's NULL. Fails if `other` is a constant that cannot be
/// converted to the field's type, such as `lots` for a number, which is a configuration error.
pub fn compare(field: &Operand<'_>, other: &Operand<'_>) -> Result<Option<Ordering>> {
    let other = &other.convert_constant_for(field.data_type);
    let is_untyped = field.text_properties.is_none_or(|text| text.collation_name.is_none());
    match (field.value, other.value) {
        (Value::Null, _) | (_, Value::Null) => return Ok(None),
        (Value::Int(left), Value::Int(right)) => return Ok(Some(left.cmp(&right))),
        (Value::Json(json), _) => return Ok(Some(compare_json(json, other))),
        (Value::Text(text), Value::Bool(flag)) if is_untyped && text == flag.to_string() => {
            return Ok(Some(Ordering::Equal));
        }
        // As in a lookup of an untyped source, only text that parses completely as a number can equal a number.
        (Value::Text(text), _) if is_untyped && other.data_type.is_number() => {
            let tiebreak = if Number::parse(text).is_some() { Ordering::Equal } else { Ordering::Greater };
            return Ok(Some(field.to_number().cmp(&other.to_number()).then(tiebreak)));
        }
        _ => {}
    }
    check_constant(field.data_type, other)?;
    Ok(Comparator::new(field, &Coercion::select(field, other))?.compare(field, other))
}

/// Fails if `operand` is a text constant that cannot be converted to `field_data_type`.
pub fn check_constant(field_data_type: DataType, operand: &Operand<'_>) -> Result<(), TypeMismatch> {
    let Value::Text(text) = operand.value else { return Ok(()) };
    if !operand.is_constant {
        return Ok(());
    }
    let field_type = match classify_type(field_data_type) {
        TypeClass::Exact | TypeClass::Approximate
            if field_data_type.is_number() && Number::parse_prefix(text).is_none() =>
        {
            "a number"
        }
        TypeClass::DateTime if parse_datetime(text).is_none() => "a date or time",
        TypeClass::Time if parse_time(text).is_none() => "a date or time",
        _ => return Ok(()),
    };
    Err(TypeMismatch { field_type, constant: text.to_owned() })
}

#[derive(Debug, thiserror::Error)]
#[error("is {field_type}, and `{constant}` is not")]
pub struct TypeMismatch {
    field_type: &'static str,
    constant: String,
}

/// Compares `json` with `other`: by value if they have the same JSON type, and otherwise by type precedence.
fn compare_json(json: &str, other: &Operand<'_>) -> Ordering {
    let other_type = match other.value {
        Value::Json(other_json) => get_json_type(other_json),
        Value::Bool(_) => JsonType::Boolean,
        _ if other.data_type.is_number() => JsonType::Number,
        _ => JsonType::String,
    };
    let decode = |json: &str| serde_json::from_str::<String>(json).unwrap_or_else(|_| json.to_owned());
    let other_text = match other.value {
        Value::Json(other_json) => decode(other_json),
        _ => other.to_text().into_owned(),
    };
    get_json_type(json).cmp(&other_type).then_with(|| match Number::parse(json) {
        Some(number) => number.cmp(&other.to_number()),
        None => decode(json).cmp(&other_text),
    })
}

/// The JSON types, in ascending order of MySQL's precedence.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum JsonType {
    Null,
    Number,
    String,
    Object,
    Array,
    Boolean,
}

fn get_json_type(json: &str) -> JsonType {
    match json.as_bytes().first() {
        Some(b'n') => JsonType::Null,
        Some(b'"') => JsonType::String,
        Some(b'{') => JsonType::Object,
        Some(b'[') => JsonType::Array,
        Some(b't' | b'f') => JsonType::Boolean,
        _ => JsonType::Number,
    }
}

fn write_untyped_key(operand: &Operand<'_>, out: &mut Vec<u8>) -> NumericTextHash {
    if DataType::from_value(operand.value).is_number() {
        operand.to_number().write_key(out);
        return Some(ANY_TEXT_HASH);
    }
    let start = out.len();
    let text = operand.to_text();
    // The key of a number never starts with 0.
    out.push(0);
    out.extend_from_slice(text.as_bytes());
    let number = Number::parse(&text)?;
    let spelling = xxh3_64(&out[start..]).max(ANY_TEXT_HASH + 1);
    out.truncate(start);
    number.write_key(out);
    Some(spelling)
}

/// Appends `bytes` in an order-preserving, prefix-free encoding: 0 is escaped as `0 1`, and `0 0` terminates.
pub fn write_terminated(bytes: &[u8], out: &mut Vec<u8>) {
    for &byte in bytes {
        out.push(byte);
        if byte == 0 {
            out.push(1);
        }
    }
    out.extend_from_slice(&[0, 0]);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn get_key(comparator: &Comparator, value: Value) -> Vec<u8> {
        let mut out = Vec::new();
        comparator.write_key(&Operand::from_constant(value), &mut out).unwrap();
        out
    }

    #[test]
    fn numbers_have_equal_keys_only_if_they_are_equal() {
        use Value::*;
        let equivalence_classes = [
            vec![Int(0), Double(-0.0), Decimal("-0.00"), Text("+.0"), Bool(false)],
            vec![
                Int(700),
                Uint(700),
                Decimal("700.0"),
                Double(7e2),
                Float(700.0),
                Text(" 0700"),
                Text("7E2"),
            ],
            vec![Decimal("-0.50"), Float(-0.5), Text("-.5")],
            vec![Decimal("0.1"), Double(0.1)],
            vec![Float(0.1)],
            vec![Uint(u64::MAX), Decimal("18446744073709551615.0")],
            vec![Uint(u64::MAX - 1)],
            vec![Int(-1)],
        ];
        for comparator in [Comparator::Exact, Comparator::Untyped] {
            for (class_index, class) in equivalence_classes.iter().enumerate() {
                for &value in class {
                    for (other_index, other_class) in equivalence_classes.iter().enumerate() {
                        let has_equal_key =
                            get_key(&comparator, value) == get_key(&comparator, other_class[0]);
                        assert_eq!(has_equal_key, class_index == other_index, "{value:?} {other_class:?}");
                    }
                }
            }
        }
    }

    fn get_sort_key(value: Value) -> Vec<u8> {
        let mut key = Vec::new();
        Comparator::Exact.write_sort_key(&Operand::from_constant(value), &mut key);
        key
    }

    /// Formats `hundredths` / 100 with a scale of 2.
    fn format_decimal(hundredths: i64) -> String {
        let sign = if hundredths < 0 { "-" } else { "" };
        format!("{sign}{}.{:02}", (hundredths / 100).abs(), (hundredths % 100).abs())
    }

    /// Generates integers for which every bit length is equally likely.
    fn generate_integer() -> impl Strategy<Value = i64> {
        (any::<i64>(), 0..64u32).prop_map(|(integer, shift)| integer >> shift)
    }

    proptest! {
        #![proptest_config(crate::make_proptest_config())]

        #[test]
        fn integer_sort_keys_preserve_order(left in generate_integer(), right in generate_integer()) {
            let left_key = get_sort_key(Value::Int(left));
            let right_key = get_sort_key(Value::Int(right));
            prop_assert_eq!(left_key.cmp(&right_key), left.cmp(&right));
        }

        #[test]
        fn decimal_sort_keys_preserve_order(left in generate_integer(), right in generate_integer()) {
            let left_key = get_sort_key(Value::Decimal(&format_decimal(left)));
            let right_key = get_sort_key(Value::Decimal(&format_decimal(right)));
            prop_assert_eq!(left_key.cmp(&right_key), left.cmp(&right));
        }
    }
}
