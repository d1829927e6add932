//! Formats SQL identifiers and literals. The session must be utf8mb4, in UTC, without NO_BACKSLASH_ESCAPES.

use rowmill_core::record::{TableName, Value, write_text};

pub fn quote_identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn quote_identifiers(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    names.into_iter().map(|name| quote_identifier(name.as_ref())).collect::<Vec<String>>().join(",")
}

pub fn quote_table(table: &TableName) -> String {
    format!("{}.{}", quote_identifier(&table.database), quote_identifier(&table.name))
}

pub fn format_literal(value: Value<'_>) -> String {
    let mut sql = Vec::new();
    write_literal(value, &mut sql);
    String::from_utf8_lossy(&sql).into_owned()
}

#[inline]
pub fn write_literal(value: Value<'_>, out: &mut Vec<u8>) {
    match value {
        Value::Null => out.extend_from_slice(b"NULL"),
        Value::Bool(flag) => out.push(b'0' + u8::from(flag)),
        // MySQL parses a double and narrows it, so only the exactly widened value round-trips.
        Value::Float(number) => write_text(Value::Double(number.into()), out),
        Value::Int(_) | Value::Uint(_) | Value::Double(_) | Value::Decimal(_) => write_text(value, out),
        Value::Text(text) | Value::Set(text) | Value::Json(text) => write_string(text.as_bytes(), out),
        Value::DateTime(datetime) | Value::Timestamp(datetime) => {
            out.push(b'\'');
            datetime.write(b' ', out);
            out.push(b'\'');
        }
        Value::Date(_) | Value::Time(_) | Value::Object(_) | Value::Array(_) => {
            let mut text = Vec::new();
            write_text(value, &mut text);
            write_string(&text, out);
        }
        Value::Bytes(bytes) | Value::Geometry(bytes) | Value::Vector(bytes) => {
            out.extend_from_slice(b"_binary x'");
            out.extend_from_slice(hex::encode(bytes).as_bytes());
            out.push(b'\'');
        }
    }
}

#[inline]
fn write_string(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'\'');
    let mut start = 0;
    for special_index in memchr::memchr2_iter(b'\'', b'\\', text) {
        // Both this segment and the next include the special byte, which escapes it by doubling.
        out.extend_from_slice(&text[start..=special_index]);
        start = special_index;
    }
    out.extend_from_slice(&text[start..]);
    out.push(b'\'');
}
