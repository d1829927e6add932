//! Finds the values in a standard plugin's settings that an ENUM column can never hold.

use std::cmp::Ordering;

use rowmill_core::error::suggest_alternatives;
use rowmill_core::record::{Operand, Record, Value, compare};
use serde_json::Value as Json;

use super::EnumColumn;
use crate::config::Transform;

/// Returns each field that `settings` test for equality, with the value or array of values.
fn find_equality_tests<'a>(plugin: &str, settings: &'a Json) -> Vec<(&'a str, &'a Json)> {
    let mut tests = Vec::new();
    match plugin {
        "logical-delete" => {
            if let Some(field) = settings["column"].as_str() {
                tests.push((field, &settings["values"]));
            }
        }
        "filter" => {
            for (field, condition) in settings["where"].as_object().into_iter().flatten() {
                tests.push((field.as_str(), condition));
                for operator in ["eq", "ne", "in", "not_in"] {
                    tests.push((field.as_str(), &condition[operator]));
                }
            }
        }
        _ => {}
    }
    tests
}

/// Returns a warning for each unknown label. These are not errors, because the label may be added later.
/// `record` is the plugin's input.
pub fn find_unknown_labels(
    plugin: &str,
    transform: &Transform,
    enum_columns: &[EnumColumn],
    record: &Record,
) -> Vec<String> {
    let settings = serde_json::from_str(&transform.settings).unwrap_or_default();
    let mut warnings = Vec::new();
    for (field, values) in find_equality_tests(plugin, &settings) {
        let Some(member) = record.fields.get_member(field) else { continue };
        let is_tested_column =
            |column: &&EnumColumn| column.name == field && column.data_type == member.data_type;
        let Some(EnumColumn { labels, .. }) = enum_columns.iter().find(is_tested_column) else { continue };
        let is_equal = |label: &str, text: &str| {
            let label = Operand { value: Value::Text(label), ..member.into() };
            matches!(compare(&label, &Operand::from_constant(Value::Text(text))), Ok(Some(Ordering::Equal)))
        };
        for text in values.as_array().into_iter().flatten().chain([values]).filter_map(Json::as_str) {
            if text.is_empty() || labels.iter().any(|label| is_equal(label, text)) {
                continue;
            }
            let hint = suggest_alternatives(text, labels.iter().map(String::as_str));
            warnings.push(format!(
                "{}: {plugin}: the ENUM `{field}` has no label `{text}`{hint}",
                transform.location
            ));
        }
    }
    warnings
}
