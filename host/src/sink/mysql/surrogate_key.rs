//! Lets the key of a table that rowmill created hold NULL, as the key of a GROUP BY can. No I/O.
//!
//! A primary key cannot hold NULL. So at the first such key, the table gets a surrogate primary key, and the records'
//! key becomes a unique key of nullable columns. A unique key does not find a row by NULL, so such a row is deleted and
//! inserted instead of upserted.

use rowmill_core::record::Record;
use rowmill_core::record::schema::{ColumnType, TargetSchema};

use crate::sql::TableDescription;

pub const SURROGATE_COLUMN: &str = "_rowmill_id";

/// The unique key that replaces the primary key.
pub const RECORD_KEY: &str = "_rowmill_record_key";

/// Whether a record of the target has had a NULL in its key.
pub fn is_required(schema: &TargetSchema) -> bool {
    schema.columns.iter().any(|column| column.name == SURROGATE_COLUMN)
}

/// Whether `record` has a NULL in the target's key, and its query gives that a meaning.
pub fn has_valid_null_key(record: &Record, key: &[String]) -> bool {
    record.has_nullable_key && record.has_null_in_key() && record.is_keyed_by(key)
}

/// Adds the surrogate column to `schema`, without a type, because no record has it. Returns whether it was missing.
pub fn require(schema: &mut TargetSchema) -> bool {
    let is_missing = !is_required(schema);
    if is_missing {
        schema.columns.push(ColumnType { name: SURROGATE_COLUMN.to_owned(), ..ColumnType::default() });
    }
    is_missing
}

pub fn is_present(described: &TableDescription) -> bool {
    described.find_column_index(SURROGATE_COLUMN).is_some()
}

/// Describes the records' key as the primary key, and removes the surrogate key from the description.
pub fn hide_surrogate_key(described: &mut TableDescription) {
    let Some(column) = described.find_column_index(SURROGATE_COLUMN) else { return };
    described.unique_keys.retain(|key| key.columns != [column]);
    for key in &mut described.unique_keys {
        key.is_primary = key.name == RECORD_KEY;
    }
}

/// Returns the ALTER clause that makes `parts` the records' key.
pub fn build_add_key_clause(described: &TableDescription, parts: &str) -> String {
    if is_present(described) {
        format!("ADD UNIQUE KEY {RECORD_KEY} ({parts})")
    } else {
        format!("ADD PRIMARY KEY ({parts})")
    }
}
