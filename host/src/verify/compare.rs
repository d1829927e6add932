//! Compares the values in a target with the expected values. Performs no I/O.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rowmill_core::record::{Comparator, Operand, Value, format_value};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The maximum depth to canonicalize. More deeply nested JSON is compared by its text.
const MAX_DEPTH: usize = 100;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Difference {
    Missing,
    Stale(Vec<FieldDifference>),
    /// The target has a document that no row produces.
    Foreign,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct FieldDifference {
    pub name: String,
    pub expected: String,
    pub actual: String,
}

type JsonObject<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Clone, Copy, PartialEq)]
pub enum JsonEquality {
    Exact,
    /// For a value that a script has parsed and serialized: a fraction is a double, and the elements of a
    /// top-level array are unordered.
    Scripted,
}

/// Returns a text that is identical for values that are equal under `equality`.
pub fn canonicalize_json(json: &RawValue, equality: JsonEquality, depth: usize) -> String {
    let text = json.get();
    let canonicalize_child = |child: &RawValue| canonicalize_json(child, equality, depth + 1);
    match text.as_bytes()[0] {
        _ if depth > MAX_DEPTH => text.to_owned(),
        b'{' => {
            let object: JsonObject<'_> = serde_json::from_str(text).unwrap_or_default();
            let members: String = object
                .into_iter()
                .map(|(name, value)| format!("{name:?}:{},", canonicalize_child(value)))
                .collect();
            format!("{{{members}}}")
        }
        b'[' => {
            let array: Vec<&RawValue> = serde_json::from_str(text).unwrap_or_default();
            let mut elements: Vec<String> = array.into_iter().map(canonicalize_child).collect();
            if equality == JsonEquality::Scripted && depth == 0 {
                elements.sort();
            }
            format!("[{}]", elements.join(","))
        }
        b'"' => format!("{:?}", serde_json::from_str::<String>(text).unwrap_or_default()),
        b'-' | b'0'..=b'9' => {
            let is_double = equality == JsonEquality::Scripted && text.contains(['.', 'e', 'E']);
            let comparator = if is_double { Comparator::Double } else { Comparator::Exact };
            hex::encode(get_comparison_key(&comparator, Value::Text(text)).unwrap_or_default())
        }
        _ => text.to_owned(),
    }
}

pub fn get_comparison_key(comparator: &Comparator, value: Value<'_>) -> Option<Vec<u8>> {
    let mut key = Vec::new();
    comparator.write_key(&Operand::from_constant(value), &mut key).map(|_| key)
}

impl FieldDifference {
    fn from_json(name: &str, expected: Option<&RawValue>, actual: Option<&RawValue>) -> Self {
        let format_json = |json: Option<&RawValue>| match json {
            Some(json) => format_value(Value::Json(json.get())),
            None => "nothing".to_owned(),
        };
        Self { name: name.to_owned(), expected: format_json(expected), actual: format_json(actual) }
    }
}

/// Returns the top-level fields in which two documents differ, except `stamp_field`.
pub fn diff_document(
    expected: &[u8],
    actual: &RawValue,
    stamp_field: Option<&str>,
) -> Result<Vec<FieldDifference>> {
    if expected == actual.get().as_bytes() {
        return Ok(Vec::new());
    }
    let expected: JsonObject<'_> = serde_json::from_slice(expected)?;
    let actual: JsonObject<'_> = serde_json::from_str(actual.get())?;
    let names: BTreeSet<&String> =
        expected.keys().chain(actual.keys()).filter(|name| Some(name.as_str()) != stamp_field).collect();
    let canonicalize = |json: &RawValue| canonicalize_json(json, JsonEquality::Exact, 0);
    let mut differences = Vec::new();
    for name in names {
        let expected_value = expected.get(name).copied();
        let actual_value = actual.get(name).copied();
        let is_equal = expected_value.map(RawValue::get) == actual_value.map(RawValue::get)
            || expected_value.map(canonicalize) == actual_value.map(canonicalize);
        if !is_equal {
            differences.push(FieldDifference::from_json(name, expected_value, actual_value));
        }
    }
    Ok(differences)
}

/// Returns those of `owned_fields` in which `actual` differs from the result of `update_bodies`, which are
/// the script parameters that `partial` and `nested` produce.
pub fn diff_owned_fields<'a>(
    update_bodies: &[&[u8]],
    actual: &RawValue,
    owned_fields: impl Iterator<Item = &'a str>,
) -> Result<Vec<FieldDifference>> {
    #[derive(Deserialize)]
    struct Update<'a> {
        #[serde(borrow)]
        doc: JsonObject<'a>,
        /// Present if the update writes an array element.
        path: Option<&'a RawValue>,
    }
    let updates: Vec<Update<'_>> =
        update_bodies.iter().map(|body| serde_json::from_slice(body)).collect::<Result<_, _>>()?;
    let actual: JsonObject<'_> = serde_json::from_str(actual.get())?;
    let canonicalize = |json: &RawValue| canonicalize_json(json, JsonEquality::Scripted, 0);
    let mut differences = Vec::new();
    for name in owned_fields {
        let mut array_elements = Vec::new();
        let mut whole_values = Vec::new();
        for update in &updates {
            let Some(&value) = update.doc.get(name) else { continue };
            if update.path.is_some() {
                // The element is wrapped in an array, whose brackets are removed here.
                let array_text = value.get();
                array_elements.push(&array_text[1..array_text.len() - 1]);
            } else {
                whole_values.push(value);
            }
        }
        let merged_array = if array_elements.is_empty() {
            None
        } else {
            Some(RawValue::from_string(format!("[{}]", array_elements.join(",")))?)
        };
        // If several tables write one field, the last change wins, so any of their values is valid.
        let valid_values: Vec<&RawValue> = merged_array.as_deref().into_iter().chain(whole_values).collect();
        let actual_value = actual.get(name).copied();
        let is_valid = match actual_value {
            Some(value) => valid_values.iter().any(|valid| canonicalize(valid) == canonicalize(value)),
            None => valid_values.is_empty(),
        };
        if !is_valid {
            differences.push(FieldDifference::from_json(name, valid_values.first().copied(), actual_value));
        }
    }
    Ok(differences)
}
