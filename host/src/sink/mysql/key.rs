//! Selects the unique key that identifies a record's row, and encodes the key's values as an address.

use anyhow::{Context, Result, bail, ensure};
use rowmill_core::outbox::Operation;
use rowmill_core::output_index::MAX_KEY_BYTES;
use rowmill_core::record::{DataType, Record, TableName, Value, unpack_values, write_text};

use crate::sql::{TableDescription, UniqueKey, quote_identifiers, quote_table, write_literal};

/// Returns the record's key fields or, if it has none, the source table's key columns.
pub fn get_record_key_fields(record: &Record) -> Option<Vec<&str>> {
    let source_key: Vec<&str> = record
        .table
        .key_column_indexes
        .iter()
        .map(|&column| record.table.columns[column].name.as_str())
        .collect();
    let has_source_key = !source_key.is_empty() && source_key.iter().all(|name| record.fields.contains(name));
    record.get_key_fields().or(has_source_key.then_some(source_key))
}

pub fn make_missing_key_error(table: &TableName, columns: &[impl AsRef<str>]) -> anyhow::Error {
    anyhow::anyhow!(
        "{table} has no unique key whose columns are all fields of its records, so every change would insert a row\n  fix: ALTER TABLE {} ADD UNIQUE KEY ({});",
        quote_table(table),
        quote_identifiers(columns)
    )
}

/// Returns the fields that form a unique key of the table, preferring the record's own key.
pub fn choose_key(
    table: &TableName,
    described: Option<&TableDescription>,
    record: &Record,
) -> Result<Vec<String>> {
    let own_key = get_record_key_fields(record).with_context(|| {
        format!("no column holds the key of the records for {table}; use `derive-key` with `columns`, or with `hash` and `into`")
    });
    let Some(described) = described else { return Ok(own_key?.into_iter().map(str::to_owned).collect()) };

    let get_field_name =
        |column: usize| record.fields.names().find(|name| described.find_column_index(name) == Some(column));
    let get_key_field_names = |key: &UniqueKey| {
        key.columns.iter().map(|&column| get_field_name(column)).collect::<Option<Vec<&str>>>()
    };
    let usable_keys: Vec<Vec<&str>> = described
        .unique_keys
        .iter()
        .filter(|key| !key.has_expression)
        .filter_map(get_key_field_names)
        .collect();
    let is_own_key = |key: &&Vec<&str>| {
        own_key
            .as_ref()
            .is_ok_and(|own_key| own_key.len() == key.len() && own_key.iter().all(|name| key.contains(name)))
    };
    match usable_keys.iter().find(is_own_key).or(usable_keys.first()) {
        Some(key) => Ok(key.iter().map(|&name| name.to_owned()).collect()),
        None => Err(make_missing_key_error(table, &own_key?)),
    }
}

pub fn check_not_null(key: &[String], record: &Record) -> Result<()> {
    match key.iter().find(|name| record.fields.get(name) == Some(Value::Null)) {
        Some(name) => bail!(
            "`{name}` is null, and a unique key cannot identify a row by null; set a default with `fields: {{ defaults: … }}`, or with COALESCE in a query"
        ),
        None => Ok(()),
    }
}

/// Whether `operation` writes a row that has a NULL in its key.
pub fn is_write_with_null_key(operation: &Operation<'_>) -> bool {
    operation.body.is_some() && unpack_values(operation.address.key).any(|value| value == Value::Null)
}

/// Writes each key value in a canonical text form, so that a change of the source column's type does not
/// change the addresses of its rows.
///
/// `normalized_key` also ignores case, accents and trailing spaces, as the table's collation may. When one
/// variant of a key is deleted, the rows of the other variants are therefore rewritten. Normalization only
/// groups operations: the server decides which keys are equal. `exact_key` is left empty if it equals
/// `normalized_key`.
pub fn write_address(
    key: &[String],
    record: &Record,
    normalized_key: &mut Vec<u8>,
    exact_key: &mut Vec<u8>,
) -> Result<()> {
    let mut text = Vec::new();
    for name in key {
        text.clear();
        let value =
            record.fields.get(name).ok_or_else(|| record.fields.make_missing_field_error(name)).context(
                "the table's key requires this field (to change the key, alter or drop the table)",
            )?;
        match value {
            Value::Null => {
                Value::Null.pack(exact_key);
                Value::Null.pack(normalized_key);
                continue;
            }
            Value::Bytes(bytes) | Value::Geometry(bytes) | Value::Vector(bytes) => {
                text.extend_from_slice(bytes)
            }
            Value::Text(_) | Value::Set(_) | Value::Json(_) | Value::Object(_) | Value::Array(_) => {
                write_text(value, &mut text)
            }
            _ => {
                write_unquoted(value, &mut text);
                text.truncate(get_trimmed_length(&text));
            }
        }
        ensure!(
            text.len() <= MAX_KEY_BYTES,
            "`{name}` is too long for a key; use `derive-key` with `hash` and `into`"
        );
        Value::Bytes(&text).pack(exact_key);
        match record.fields.get(name) {
            Some(Value::Text(text)) => Value::Bytes(normalize_text(text).as_bytes()).pack(normalized_key),
            _ => Value::Bytes(&text).pack(normalized_key),
        }
    }
    if exact_key == normalized_key {
        exact_key.clear();
    }
    Ok(())
}

fn write_unquoted(value: Value<'_>, output: &mut Vec<u8>) {
    write_literal(value, output);
    output.retain(|&byte| byte != b'\'');
}

/// The length of a number or date without trailing zeros, which a wider type would add.
fn get_trimmed_length(mut text: &[u8]) -> usize {
    if text.contains(&b'.') && !text.contains(&b'e') {
        text = &text[..text.iter().rposition(|&byte| byte != b'0').map_or(0, |last| last + 1)];
        text = text.strip_suffix(b".").unwrap_or(text);
    }
    text.strip_suffix(b" 00:00:00").unwrap_or(text).len()
}

/// Formats a number or date as in an address, without trailing zeros. `None` if there are no zeros to trim.
pub fn format_trimmed_value(value: Value<'_>) -> Option<String> {
    if !matches!(
        value,
        Value::Decimal(_)
            | Value::Float(_)
            | Value::Double(_)
            | Value::DateTime(_)
            | Value::Timestamp(_)
            | Value::Time(_)
    ) {
        return None;
    }
    let mut text = Vec::new();
    write_unquoted(value, &mut text);
    let length = get_trimmed_length(&text);
    (length < text.len()).then(|| String::from_utf8_lossy(&text[..length]).into_owned())
}

/// Lowercases `text`, trims trailing spaces, and transliterates Latin characters (below U+0370) to ASCII.
fn normalize_text(text: &str) -> String {
    let mut normalized_key = String::with_capacity(text.len());
    for character in text.trim_end_matches(' ').chars().flat_map(char::to_lowercase) {
        match deunicode::deunicode_char(character).filter(|_| character < '\u{370}') {
            Some(transliteration) => normalized_key.push_str(transliteration),
            None => normalized_key.push(character),
        }
    }
    normalized_key
}

/// Decodes `address` for key columns of the types `kinds`. `None` if the columns cannot hold the values.
pub fn read_address(address: &[u8], kinds: impl Iterator<Item = DataType>) -> Option<Vec<Value<'_>>> {
    let read_value = |(value, kind): (_, DataType)| {
        let Value::Bytes(bytes) = value else { return (value == Value::Null).then_some(value) };
        let to_text = || std::str::from_utf8(bytes).ok();
        match kind {
            DataType::Bytes { .. } => Some(value),
            // In quotes, a number would be compared as a double.
            _ if kind.is_number() => match to_text()? {
                digits if Value::is_decimal(digits) => Some(Value::Decimal(digits)),
                other => {
                    other.trim().parse().map(Value::Int).or_else(|_| other.parse().map(Value::Double)).ok()
                }
            },
            _ => to_text().map(Value::Text),
        }
    };
    unpack_values(address).zip(kinds).map(read_value).collect()
}
