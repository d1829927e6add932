//! JSON for a native JSON column.
//!
//! MySQL's JSON parser reads every number with a fraction as a double, and not always the nearest
//! one. A document with a number that this would change is built from SQL literals instead.

use indexmap::IndexMap;
use rowmill_core::record::json::write_list;
use rowmill_core::record::{Value, write_text};
use serde_json::value::RawValue;

use crate::sql::write_literal;

/// MySQL's nesting limit for JSON documents.
const MAX_DEPTH: u32 = 100;

pub fn write_document(json: &str, output: &mut Vec<u8>) {
    let start = output.len();
    output.extend_from_slice(b"CAST(");
    if may_lose_precision(json) && write_expression(json, 0, output) == Some(true) {
        output.extend_from_slice(b" AS JSON)");
        return;
    }
    output.truncate(start);
    write_literal(Value::Json(json), output);
}

/// Like `write_document`, for a packed object or array.
pub fn write_packed_document(value: Value<'_>, output: &mut Vec<u8>) {
    let mut json = Vec::new();
    write_text(value, &mut json);
    write_document(&String::from_utf8_lossy(&json), output);
}

/// A fast check for numbers in `json` that may lose precision. Digits inside strings can cause false positives.
fn may_lose_precision(json: &str) -> bool {
    let mut tokens =
        json.split(|character: char| !matches!(character, '0'..='9' | '.' | '-' | '+' | 'e' | 'E'));
    tokens.any(|token| {
        token.starts_with(|first: char| first.is_ascii_digit() || first == '-')
            && make_exact_literal(token).is_some()
    })
}

/// Returns an SQL literal for `number`, or `None` if MySQL's JSON parser preserves it.
fn make_exact_literal(number: &str) -> Option<String> {
    let double: f64 = number.parse().ok().filter(|double: &f64| double.is_finite())?;
    if number.parse::<i64>().is_ok() || number.parse::<u64>().is_ok() {
        return None;
    }
    let reads_as_double =
        double.to_string() == number.strip_suffix(".0").unwrap_or(number) && number.contains('.');
    let is_decimal = Value::is_decimal(number);
    if is_decimal && reads_as_double && number.len() <= 15 {
        None
    } else if is_decimal && !reads_as_double && number.len() <= 65 {
        Some(number.to_owned())
    } else {
        Some(format!("{double:e}"))
    }
}

/// Appends an SQL expression for `json`, and returns whether it contains an exact number literal. Returns
/// `None` if `json` is invalid or deeper than `MAX_DEPTH`.
fn write_expression(json: &str, depth: u32, output: &mut Vec<u8>) -> Option<bool> {
    let start = output.len();
    let mut has_exact_literal = Some(false);
    let mut write_child = |child: &RawValue, output: &mut Vec<u8>| {
        if let Some(previous) = has_exact_literal {
            has_exact_literal =
                write_expression(child.get(), depth + 1, output).map(|current| current || previous);
        }
    };
    match json.as_bytes().first().filter(|_| depth <= MAX_DEPTH)? {
        b'[' => {
            output.extend_from_slice(b"JSON_ARRAY");
            write_list(b"()", serde_json::from_str::<Vec<&RawValue>>(json).ok()?, output, write_child);
        }
        b'{' => {
            output.extend_from_slice(b"JSON_OBJECT");
            write_list(
                b"()",
                serde_json::from_str::<IndexMap<String, &RawValue>>(json).ok()?,
                output,
                |(name, child), output| {
                    write_literal(Value::Text(&name), output);
                    output.push(b',');
                    write_child(child, output);
                },
            );
        }
        _ => {
            if let Some(literal) = make_exact_literal(json) {
                output.extend(literal.bytes());
                has_exact_literal = Some(true);
            }
        }
    }
    if !has_exact_literal? {
        output.truncate(start);
        output.extend_from_slice(b"CAST(");
        write_literal(Value::Json(json), output);
        output.extend_from_slice(b" AS JSON)");
    }
    has_exact_literal
}
