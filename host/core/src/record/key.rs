//! Formats values and keys as text.

use base64::Engine;

use super::{Value, json};

/// Appends `value` without quotes. Null is written as the empty string, and bytes as base64.
#[inline]
pub fn write_text(value: Value<'_>, out: &mut Vec<u8>) {
    match value {
        Value::Null => {}
        Value::Bool(flag) => out.extend_from_slice(if flag { b"true" } else { b"false" }),
        Value::Int(number) => out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes()),
        Value::Uint(number) => out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes()),
        Value::Float(number) => out.extend_from_slice(zmij::Buffer::new().format(number).as_bytes()),
        Value::Double(number) => out.extend_from_slice(zmij::Buffer::new().format(number).as_bytes()),
        Value::Date(datetime) => datetime.write_date(out),
        Value::Time(time) => time.write(out),
        Value::DateTime(datetime) => datetime.write(b'T', out),
        Value::Timestamp(datetime) => {
            datetime.write(b'T', out);
            out.push(b'Z');
        }
        Value::Decimal(text) | Value::Text(text) | Value::Set(text) | Value::Json(text) => {
            out.extend_from_slice(text.as_bytes());
        }
        Value::Bytes(bytes) => {
            out.extend_from_slice(base64::prelude::BASE64_STANDARD.encode(bytes).as_bytes())
        }
        Value::Geometry(_) | Value::Vector(_) | Value::Object(_) | Value::Array(_) => {
            json::write_value(value, json::Dialect::Exact, out);
        }
    }
}

/// Formats `value` for a message: truncated, and with control characters escaped.
pub fn format_value(value: Value<'_>) -> String {
    const MAX_CHARACTERS: usize = 200;
    let mut text = Vec::new();
    write_text(value, &mut text);
    let mut formatted = String::new();
    for character in String::from_utf8_lossy(&text).chars().take(MAX_CHARACTERS) {
        if character.is_control() {
            formatted.extend(character.escape_debug());
        } else {
            formatted.push(character);
        }
    }
    formatted
}

/// Appends a key as text. Returns `false` if `parts` is empty or a single null.
///
/// A single value is not escaped. The values of a composite key are joined by `_`, with `\` before each
/// `_` and `\` inside them. In a composite key, null is the empty string and empty text is `\e`.
pub(super) fn write_key<'a>(mut parts: impl ExactSizeIterator<Item = Value<'a>>, out: &mut Vec<u8>) -> bool {
    if parts.len() <= 1 {
        return match parts.next() {
            None | Some(Value::Null) => false,
            Some(value) => {
                write_text(value, out);
                true
            }
        };
    }
    let needs_escape = |byte: &u8| matches!(byte, b'_' | b'\\');
    for part in parts {
        let start = out.len();
        write_text(part, out);
        if out.len() == start && part != Value::Null {
            out.extend_from_slice(br"\e");
        } else if out[start..].iter().any(needs_escape) {
            for byte in out.split_off(start) {
                if needs_escape(&byte) {
                    out.push(b'\\');
                }
                out.push(byte);
            }
        }
        out.push(b'_');
    }
    // Removes the trailing separator.
    out.pop();
    true
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn format_key(parts: &[Value]) -> String {
        let mut out = Vec::new();
        assert!(write_key(parts.iter().copied(), &mut out));
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn single_values_are_unescaped_and_composite_keys_are_joined() {
        assert_eq!(format_key(&[Value::Text("a_b")]), "a_b");
        assert_eq!(format_key(&[Value::Text("O1"), Value::Int(-7)]), "O1_-7");
        assert_eq!(format_key(&[Value::Text("O1"), Value::Null]), "O1_");
    }

    #[test]
    fn distinct_composite_keys_do_not_collide() {
        let texts = ["", "a", "_", "\\", "a_", "_a", "a\\", "\\_", "\\e", "e", "__", "\\\\"];
        let parts: Vec<Value> = texts.into_iter().map(Value::Text).chain([Value::Null]).collect();
        let mut seen_keys = HashSet::new();
        for &a in &parts {
            for &b in &parts {
                for &c in &parts {
                    assert!(seen_keys.insert(format_key(&[a, b, c])), "{a:?} {b:?} {c:?}");
                }
            }
        }
    }
}
