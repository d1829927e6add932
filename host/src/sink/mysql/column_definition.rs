//! Derives a field's column definition, for a table that rowmill created. No I/O.

use rowmill_core::record::DataType;
use rowmill_core::record::schema::ColumnType;

use crate::sql::ColumnDescription;

const MAX_KEY_BYTES: u32 = 3072;

/// A longer column is LONGTEXT or LONGBLOB, unless it is in the key.
const MAX_INLINE_LENGTH: u32 = 255;

/// How text and binary columns are declared. The variants are tried in order while the server reports that
/// the row size is too large.
#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    Inline,
    /// Uses the source's character sets, in which the source row is known to fit.
    SourceCharset,
    OffPage,
}

/// Returns the column type for `field`, as `describe` reports it. `key_bytes` is set for a key column.
pub fn get_column_kind(field: &ColumnType, key_bytes: Option<u32>) -> DataType {
    let get_length = |declared: u32, bytes_per_unit: u32| match key_bytes {
        Some(key_bytes) if field.max_length <= key_bytes / bytes_per_unit => {
            declared.clamp(1, key_bytes / bytes_per_unit)
        }
        _ => declared.max(1),
    };
    match field.get_lossless_type() {
        DataType::Bool => DataType::Int { bytes: 1, unsigned: false },
        DataType::Text { characters } | DataType::Enum { characters } => {
            DataType::Text { characters: get_length(characters, 4) }
        }
        DataType::Json | DataType::InferredJson | DataType::Object | DataType::Nested
            if key_bytes.is_none() =>
        {
            DataType::Json
        }
        DataType::Set
        | DataType::Unknown
        | DataType::Json
        | DataType::InferredJson
        | DataType::Object
        | DataType::Nested => DataType::Text { characters: get_length(u32::MAX, 4) },
        DataType::Bytes { length } => DataType::Bytes { length: get_length(length, 1) },
        // Stored as binary, which every server version supports and the VECTOR functions accept.
        DataType::Vector { .. } => DataType::Bytes { length: get_length(u32::MAX, 1) },
        kind => kind,
    }
}

/// Returns the size of a column in an index without a prefix length.
pub fn get_key_bytes(kind: DataType) -> u32 {
    match kind {
        DataType::Text { characters } => characters.saturating_mul(4),
        DataType::Bytes { length } => length,
        DataType::Decimal { .. } => 32,
        _ => 8,
    }
}

/// Returns the size limit for each key column: `MAX_KEY_BYTES` minus the short columns, divided evenly among
/// the others.
pub fn get_key_bytes_per_column(kinds: impl Iterator<Item = DataType>) -> u32 {
    let mut sizes: Vec<u32> = kinds.map(get_key_bytes).collect();
    sizes.sort_unstable_by(|left, right| right.cmp(left));
    let mut remaining = MAX_KEY_BYTES;
    loop {
        let share = remaining / u32::try_from(sizes.len().max(1)).unwrap_or(1);
        match sizes.pop() {
            Some(size) if size <= share && !sizes.is_empty() => remaining -= size,
            _ => return share,
        }
    }
}

/// Returns the type that holds the values of both `column` and `required`.
pub fn widen(column: &ColumnDescription, required: DataType, field: &ColumnType) -> DataType {
    field.to_lossless_type(column.kind.widen(required))
}

/// Whether a column of type `actual` returns values of type `required` without converting them to another type.
pub fn is_same_type(actual: DataType, required: DataType) -> bool {
    match (actual, required) {
        (
            DataType::Int { .. } | DataType::Decimal { .. },
            DataType::Int { .. } | DataType::Decimal { .. },
        ) => actual.get_exact_digits().zip(required.get_exact_digits()).is_some_and(
            |((actual_digits, _), (required_digits, _))| actual_digits >= required_digits.min(35),
        ),
        _ => std::mem::discriminant(&actual) == std::mem::discriminant(&required),
    }
}

pub fn get_source_charset(field: &ColumnType) -> Option<&str> {
    field.collation.as_deref()?.split('_').next()
}

/// Returns the SQL type of a non-key column for values of type `kind`.
pub fn get_plain_type(kind: DataType) -> String {
    get_type_name(
        get_column_kind(&ColumnType { data_type: kind, ..ColumnType::default() }, None),
        MAX_INLINE_LENGTH,
    )
}

/// Returns the SQL type of a non-key column under `storage`.
pub fn get_value_type(kind: DataType, field: &ColumnType, storage: Storage) -> String {
    let type_name = get_type_name(kind, if storage == Storage::OffPage { 0 } else { MAX_INLINE_LENGTH });
    match (kind, storage, get_source_charset(field)) {
        (DataType::Text { .. }, Storage::SourceCharset, Some(charset)) => {
            format!("{type_name} CHARACTER SET {}", crate::sql::quote_identifier(charset))
        }
        _ => type_name,
    }
}

pub fn get_key_type(kind: DataType, collation: &str) -> String {
    match kind {
        DataType::Text { .. } => format!("{} COLLATE {collation}", get_type_name(kind, MAX_KEY_BYTES / 4)),
        _ => get_type_name(kind, MAX_KEY_BYTES),
    }
}

fn get_type_name(kind: DataType, max_inline_length: u32) -> String {
    match kind {
        DataType::Int { bytes, unsigned } => {
            let size_prefix = ["TINY", "SMALL", "MEDIUM", ""].get(usize::from(bytes) - 1).unwrap_or(&"BIG");
            format!("{size_prefix}INT{}", if unsigned { " UNSIGNED" } else { "" })
        }
        DataType::Bit { bits } => format!("BIT({bits})"),
        DataType::Decimal { precision, scale } => format!("DECIMAL({precision},{scale})"),
        DataType::Text { characters } if characters <= max_inline_length => format!("VARCHAR({characters})"),
        DataType::Bytes { length } if length <= max_inline_length => format!("VARBINARY({length})"),
        DataType::Time { digits } => format!("TIME({digits})"),
        DataType::DateTime { digits } => format!("DATETIME({digits})"),
        DataType::Timestamp { digits } => format!("TIMESTAMP({digits})"),
        DataType::Year => "YEAR".to_owned(),
        DataType::Float => "FLOAT".to_owned(),
        DataType::Double => "DOUBLE".to_owned(),
        DataType::Date => "DATE".to_owned(),
        DataType::Geometry => "GEOMETRY".to_owned(),
        DataType::Json | DataType::InferredJson | DataType::Object | DataType::Nested => "JSON".to_owned(),
        DataType::Bytes { .. } | DataType::Vector { .. } => "LONGBLOB".to_owned(),
        DataType::Text { .. }
        | DataType::Enum { .. }
        | DataType::Set
        | DataType::Bool
        | DataType::Unknown => "LONGTEXT".to_owned(),
    }
}
