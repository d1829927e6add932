//! Writes JSON values as text.

use std::fmt;

use compact_str::CompactString;
use rowmill_core::record::json::write_string;
use rowmill_core::record::{DateTime, Time, Value, write_text};

use super::{Json, format_double};

/// Inside JSON, every time has six fractional digits.
const FRACTION_DIGITS: u8 = 6;

/// Formats a double as MySQL does inside JSON, where it never looks like an integer.
pub(super) fn format_json_double(number: f64) -> CompactString {
    let mut text = format_double(number);
    if !text.contains(['.', 'e']) {
        text.push_str(".0");
    }
    text
}

impl Json {
    /// Returns the text without whitespace between tokens, as `Value::Json` requires.
    pub fn to_compact_text(&self) -> String {
        self.format_text("")
    }

    /// Returns the value of a string, and the JSON text of any other value, without enclosing quotes.
    pub fn to_unquoted_text(&self) -> CompactString {
        match self {
            Self::Text(text) => text.clone(),
            other => other.format_text(" ").trim_matches('"').into(),
        }
    }

    fn format_text(&self, padding: &str) -> String {
        let mut text = Vec::new();
        self.write_text(padding, &mut text);
        String::from_utf8(text).expect("JSON text is UTF-8")
    }

    /// Appends the text, with `padding` after each comma and colon.
    fn write_text(&self, padding: &str, out: &mut Vec<u8>) {
        let write_separator = |separator: u8, out: &mut Vec<u8>| {
            out.push(separator);
            out.extend_from_slice(padding.as_bytes());
        };
        match self {
            Self::Null => out.extend_from_slice(b"null"),
            Self::Bool(flag) => write_text(Value::Bool(*flag), out),
            Self::Int(number) => write_text(Value::Int(*number), out),
            Self::Uint(number) => write_text(Value::Uint(*number), out),
            Self::Double(number) => out.extend_from_slice(format_json_double(*number).as_bytes()),
            Self::Decimal(number) => out.extend_from_slice(number.to_string().as_bytes()),
            Self::Text(text) => write_string(text, out),
            Self::Date(date) => write_quoted(out, |out| date.write_date(out)),
            Self::Time(time) => {
                write_quoted(out, |out| Time { fraction_digits: FRACTION_DIGITS, ..*time }.write(out));
            }
            Self::DateTime(datetime) | Self::Timestamp(datetime) => {
                write_quoted(out, |out| {
                    DateTime { fraction_digits: FRACTION_DIGITS, ..*datetime }.write(b' ', out)
                });
            }
            Self::Array(elements) => {
                out.push(b'[');
                for (index, element) in elements.iter().enumerate() {
                    if index > 0 {
                        write_separator(b',', out);
                    }
                    element.write_text(padding, out);
                }
                out.push(b']');
            }
            Self::Object(members) => {
                out.push(b'{');
                for (index, (key, value)) in members.iter().enumerate() {
                    if index > 0 {
                        write_separator(b',', out);
                    }
                    write_string(key, out);
                    write_separator(b':', out);
                    value.write_text(padding, out);
                }
                out.push(b'}');
            }
        }
    }
}

fn write_quoted(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.push(b'"');
    write(out);
    out.push(b'"');
}

/// MySQL's text form, which has a space after each comma and colon.
impl fmt::Display for Json {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.format_text(" "))
    }
}
