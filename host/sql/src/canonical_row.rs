//! Reduces a row of a query's result to what SQL determines about it, so that it can be compared with the server's.

use rowmill_core::record::DataType;
use serde_json::Value as JsonValue;
use xxhash_rust::xxh3::xxh3_128;

use crate::error::QueryResult;
use crate::expression::Session;
use crate::value::{Datum, Decimal, SortKeyEncoder, SqlType};

/// The significant digits that are compared. The order of additions decides the last digits of a sum.
const DOUBLE_DIGITS: usize = 12;
const FLOAT_DIGITS: usize = 5;
const MAX_DISPLAYED_CHARACTERS: usize = 60;

enum ColumnKind {
    /// Compared under its collation, because a group may be labelled with any of its spellings.
    Text(SortKeyEncoder),
    Approximate {
        digits: usize,
    },
    Json,
    /// The server sends the result of IF or CASE with the scale of the chosen branch.
    Decimal,
    Bit,
    Exact,
}

pub struct RowCanonicalizer {
    columns: Vec<ColumnKind>,
    /// Whether the query concatenates values in an order that it leaves open.
    has_unordered_text: bool,
}

/// Sorts the elements of each array, and rounds each number.
fn canonicalize_json(json: &JsonValue, canonicalize_text: &impl Fn(&str) -> String) -> String {
    let join_sorted = |mut parts: Vec<String>| {
        parts.sort();
        parts.join(",")
    };
    match json {
        JsonValue::Array(elements) => {
            format!(
                "[{}]",
                join_sorted(
                    elements.iter().map(|element| canonicalize_json(element, canonicalize_text)).collect()
                )
            )
        }
        JsonValue::Object(members) => {
            let members = members
                .iter()
                .map(|(name, value)| format!("{name:?}:{}", canonicalize_json(value, canonicalize_text)));
            format!("{{{}}}", join_sorted(members.collect()))
        }
        JsonValue::Number(number) if number.is_f64() => {
            round_number(number.as_f64().unwrap_or_default(), DOUBLE_DIGITS)
        }
        JsonValue::String(text) => format!("{:?}", canonicalize_text(text)),
        scalar => scalar.to_string(),
    }
}

fn round_number(number: f64, digits: usize) -> String {
    // Adding zero turns -0 into 0.
    format!("{:.*e}", digits - 1, number + 0.0)
}

impl RowCanonicalizer {
    pub(crate) fn new(types: &[SqlType], has_unordered_text: bool, session: &Session) -> QueryResult<Self> {
        let mut columns = Vec::new();
        for sql_type in types {
            columns.push(match sql_type.data_type {
                DataType::Text { .. } => ColumnKind::Text(SortKeyEncoder::new(sql_type, session)?),
                DataType::Double => ColumnKind::Approximate { digits: DOUBLE_DIGITS },
                DataType::Float => ColumnKind::Approximate { digits: FLOAT_DIGITS },
                DataType::Decimal { .. } => ColumnKind::Decimal,
                DataType::Bit { .. } => ColumnKind::Bit,
                _ if sql_type.is_json() => ColumnKind::Json,
                _ => ColumnKind::Exact,
            });
        }
        Ok(Self { columns, has_unordered_text })
    }

    /// Converts `values` to the form in which the server's text protocol sends them.
    pub(crate) fn format_values(&self, values: &[Datum]) -> Vec<Option<Vec<u8>>> {
        let format_value = |(value, kind): (&Datum, &ColumnKind)| match (value, kind) {
            (Datum::Null, _) => None,
            (Datum::Uint(bits), ColumnKind::Bit) => Some(bits.to_be_bytes().to_vec()),
            _ => Some(value.to_bytes().into_owned()),
        };
        values.iter().zip(&self.columns).map(format_value).collect()
    }

    fn canonicalize_text(&self, text: &str) -> String {
        let mut characters: Vec<char> = text.chars().collect();
        if self.has_unordered_text {
            characters.sort_unstable();
        }
        characters.into_iter().collect()
    }

    /// Returns a hash that is equal for rows that are equally valid answers.
    pub fn hash_row(&self, values: &[Option<Vec<u8>>]) -> u128 {
        let mut parts: Vec<Option<Vec<u8>>> = Vec::new();
        for (value, kind) in values.iter().zip(&self.columns) {
            parts.push(value.as_ref().map(|bytes| self.canonicalize_value(bytes, kind)));
        }
        xxh3_128(format!("{parts:?}").as_bytes())
    }

    fn canonicalize_value(&self, bytes: &[u8], kind: &ColumnKind) -> Vec<u8> {
        let text = String::from_utf8_lossy(bytes);
        match kind {
            ColumnKind::Text(encoder) => {
                let mut key = Vec::new();
                encoder.write_key(&Datum::from_text(self.canonicalize_text(&text)), &mut key);
                key
            }
            ColumnKind::Approximate { digits } if let Ok(number) = text.parse() => {
                round_number(number, *digits).into_bytes()
            }
            ColumnKind::Json if let Ok(json) = serde_json::from_str(&text) => {
                canonicalize_json(&json, &|text| self.canonicalize_text(text)).into_bytes()
            }
            ColumnKind::Decimal if let Some(number) = Decimal::parse(&text) => {
                number.strip_trailing_zeros().to_string().into_bytes()
            }
            ColumnKind::Bit => bytes.iter().copied().skip_while(|byte| *byte == 0).collect(),
            _ => bytes.to_vec(),
        }
    }
}

/// Formats a row for a message.
pub fn describe_row(values: &[Option<Vec<u8>>]) -> String {
    let describe_value = |value: &Option<Vec<u8>>| match value {
        Some(bytes) => String::from_utf8_lossy(bytes)
            .chars()
            .take(MAX_DISPLAYED_CHARACTERS)
            .flat_map(char::escape_debug)
            .collect(),
        None => "NULL".to_owned(),
    };
    format!("({})", values.iter().map(describe_value).collect::<Vec<String>>().join(", "))
}
