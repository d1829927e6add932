//! Compares a table's rows with the expected ones, for `verify`.

use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;
use futures_util::future::LocalBoxFuture;
use rowmill_core::catalog::Target;
use rowmill_core::outbox::Address;
use rowmill_core::record::{
    Coercion, Comparator, DataType, ImageBuffer, Operand, Value, format_value, json, unpack_values,
    write_text,
};
use rowmill_core::source::RowFilter;

use super::encoder::read_body;
use super::fit::is_changed_by_column;
use super::key::read_address;
use super::listing::{TableScan, TargetTable};
use crate::sql::{ColumnDescription, format_literal};
use crate::verify::compare::{FieldDifference, JsonEquality, canonicalize_json, get_comparison_key};
use crate::verify::reader::{
    Comparison, ComparisonScope, ExpectedDocument, StorageFidelity, TargetReader, format_bytes,
};

impl TargetReader for TargetTable {
    fn get_storage_fidelity(&self) -> StorageFidelity {
        StorageFidelity::Unmodified
    }

    fn compare_documents<'a>(
        &'a mut self,
        target: &'a Target,
        scope: ComparisonScope,
        documents: &'a [ExpectedDocument<'_>],
    ) -> LocalBoxFuture<'a, Result<Vec<Comparison>>> {
        Box::pin(compare_rows(self, target, scope, documents))
    }

    fn scan_addresses<'a>(
        &'a mut self,
        target: &'a Target,
        visit: &'a mut dyn FnMut(Address<'_>) -> Result<()>,
    ) -> LocalBoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let mut scan = TableScan::default();
            while let Some(rows) = self.read_page(&mut scan).await? {
                self.visit_addresses(target, &rows, |address, _| visit(address))?;
            }
            Ok(())
        })
    }
}

async fn compare_rows(
    table: &mut TargetTable,
    target: &Target,
    scope: ComparisonScope,
    documents: &[ExpectedDocument<'_>],
) -> Result<Vec<Comparison>> {
    let rows = fetch_rows(table, documents).await?;
    let mut rows_by_key = HashMap::default();
    table.visit_addresses(target, &rows, |address, image| {
        rows_by_key.insert(get_exact_key(&address).to_vec(), image);
        Ok(())
    })?;
    let columns = &table.schema.definition.columns;
    let find_column_index =
        |name: &str| columns.iter().position(|column| column.name.to_lowercase() == name.to_lowercase());
    let column_indexes: Vec<Option<usize>> =
        target.schema.columns.iter().map(|field| find_column_index(&field.name)).collect();

    let diff_row = |document: &ExpectedDocument<'_>, image: &[u8]| {
        let body = document.operations.last().and_then(|operation| operation.body);
        let (ComparisonScope::AllFields, Some(body)) = (scope, body) else { return Vec::new() };
        let row: Vec<Value<'_>> = unpack_values(image).collect();
        let diff_field = |(field_index, expected): (usize, Value<'_>)| match column_indexes[field_index] {
            Some(index) if columns[index].generated.is_some() => None,
            Some(index) => diff_column(&columns[index], expected, row[index]),
            None if expected == Value::Null => None,
            None => Some(FieldDifference {
                name: target.schema.columns[field_index].name.clone(),
                expected: format_value(expected),
                actual: "no column".to_owned(),
            }),
        };
        read_body(body).filter_map(diff_field).collect()
    };
    let compare_row = |document: &ExpectedDocument<'_>| {
        rows_by_key.get(get_exact_key(&document.address)).map(|image| diff_row(document, image))
    };
    Ok(documents.iter().map(compare_row).collect())
}

/// Reads the rows that have the keys of `documents`.
async fn fetch_rows(table: &mut TargetTable, documents: &[ExpectedDocument<'_>]) -> Result<ImageBuffer> {
    let TargetTable { reader, schema } = table;
    let mut keys = ImageBuffer::default();
    for document in documents {
        let key_types =
            schema.table.key_column_indexes.iter().map(|&column| schema.table.columns[column].data_type);
        if let Some(key) = read_address(get_exact_key(&document.address), key_types) {
            let mut packed_key = Vec::new();
            for value in &key {
                value.pack(&mut packed_key);
            }
            keys.push(&packed_key);
        }
    }
    if keys.is_empty() {
        return Ok(ImageBuffer::default());
    }
    let filter = RowFilter { columns: schema.table.key_column_indexes.clone(), values: Arc::new(keys) };
    reader.read_matching_rows(schema, &filter).await
}

/// Returns the exact key of `address`. It is stored in `routing` if it differs from the normalized `key`.
fn get_exact_key<'a>(address: &Address<'a>) -> &'a [u8] {
    address.routing.unwrap_or(address.key)
}

pub fn describe_address(target: &Target, address: &Address<'_>) -> String {
    let mut key_columns = Vec::new();
    for (name, value) in target.key.iter().zip(unpack_values(get_exact_key(address))) {
        let text = if let Value::Bytes(bytes) = value { format_bytes(bytes) } else { "NULL".to_owned() };
        key_columns.push(format!("{name}={text}"));
    }
    key_columns.join(", ")
}

/// Returns the difference, or `None` if `actual` is the value that `column` stores for `expected`.
fn diff_column(
    column: &ColumnDescription,
    expected: Value<'_>,
    actual: Value<'_>,
) -> Option<FieldDifference> {
    let to_bytes = |value: Value<'_>| to_unpadded_bytes(column, value);
    let parse_float = |value: Value<'_>| String::from_utf8_lossy(&to_bytes(value)).parse::<f32>().ok();
    let is_equal = match column.kind {
        _ if expected == actual => true,
        _ if expected == Value::Null || actual == Value::Null => false,
        DataType::Json => canonicalize_json_column(expected) == canonicalize_json_column(actual),
        DataType::Float => {
            parse_float(expected) == parse_float(actual) && !is_changed_by_column(expected, column, false)
        }
        DataType::Enum { .. } | DataType::Set => to_bytes(expected).eq_ignore_ascii_case(&to_bytes(actual)),
        data_type => {
            match Comparator::new(&Operand { data_type, ..Operand::from_constant(actual) }, &Coercion::None) {
                Ok(Comparator::Text(_) | Comparator::Bytes) | Err(_) => {
                    to_bytes(expected) == to_bytes(actual)
                }
                Ok(comparator) => {
                    get_comparison_key(&comparator, expected) == get_comparison_key(&comparator, actual)
                }
            }
        }
    };
    if is_equal {
        return None;
    }
    let format_nullable =
        |value: Value<'_>| if value == Value::Null { "null".to_owned() } else { format_value(value) };
    Some(FieldDifference {
        name: column.name.clone(),
        expected: format_nullable(expected),
        actual: format_nullable(actual),
    })
}

/// Returns the bytes or text of `value`, without the trailing padding of a CHAR or BINARY `column`.
fn to_unpadded_bytes(column: &ColumnDescription, value: Value<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    match value {
        Value::Bytes(raw) | Value::Geometry(raw) | Value::Vector(raw) => bytes.extend_from_slice(raw),
        Value::Bool(_) | Value::Float(_) | Value::DateTime(_) | Value::Timestamp(_) => {
            bytes.extend(format_literal(value).trim_matches('\'').bytes())
        }
        other => write_text(other, &mut bytes),
    }
    let padding_byte = match column.data_type.as_str() {
        "char" => b' ',
        "binary" => 0,
        _ => return bytes,
    };
    while bytes.last() == Some(&padding_byte) {
        bytes.pop();
    }
    bytes
}

/// Returns the canonical text of `value` in a JSON column, or `None` if `value` is not valid JSON.
fn canonicalize_json_column(value: Value<'_>) -> Option<String> {
    let mut text = Vec::new();
    // MySQL parses text that is written to a JSON column.
    if let Value::Text(_) = value {
        write_text(value, &mut text)
    } else {
        json::write_value(value, json::Dialect::Exact, &mut text)
    }
    serde_json::from_slice(&text).ok().map(|json| canonicalize_json(json, JsonEquality::Exact, 0))
}
