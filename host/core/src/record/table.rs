//! Source tables, and their rows as packed images.
//!
//! A positional image is the packed values of the table's columns, in order. A named image is one packed
//! object, which includes the column names and so stays readable after a schema change.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::value::{split_value, to_u32};
use super::{
    DataType, Fields, Number, Operand, TextProperties, Value, format_value, pack_member, unpack_members,
    unpack_values, write_text,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    /// The database name. Empty if the source has no databases.
    pub database: String,
    pub name: String,
}

impl TableName {
    pub fn new(database: impl Into<String>, name: impl Into<String>) -> Self {
        Self { database: database.into(), name: name.into() }
    }

    /// Describes a row for a message, as in `shop.orders (id=7)`. Replaces the values of the columns for
    /// which `is_masked` returns `true`.
    pub fn describe_row(
        &self,
        key_names: &[String],
        row_key: &[u8],
        is_masked: impl Fn(&str) -> bool,
    ) -> String {
        let describe_column = |(name, value): (&String, Value<'_>)| {
            if is_masked(name) { format!("{name}=***") } else { format!("{name}={}", format_value(value)) }
        };
        let columns: Vec<String> =
            key_names.iter().zip(unpack_values(row_key)).map(describe_column).collect();
        if columns.is_empty() {
            format!("a row of {self}")
        } else {
            format!("{self} ({})", columns.join(", "))
        }
    }

    /// Parses `name` or `database.name`. A part that contains a dot must be in backticks.
    pub fn parse(text: &str) -> Self {
        let unquote = |part: &str| match part.strip_prefix('`').and_then(|rest| rest.strip_suffix('`')) {
            Some(quoted) => quoted.replace("``", "`"),
            None => part.to_owned(),
        };
        let mut is_quoted = false;
        let separator = text.find(|character| {
            is_quoted ^= character == '`' && text.starts_with('`');
            character == '.' && !is_quoted
        });
        match separator {
            Some(index) => Self::new(unquote(&text[..index]), unquote(&text[index + 1..])),
            None => Self::new("", unquote(text)),
        }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.database.as_str() {
            "" => formatter.write_str(&self.name),
            database => write!(formatter, "{database}.{}", self.name),
        }
    }
}

#[derive(Clone)]
pub struct Column {
    pub name: String,
    pub data_type: DataType,
    pub text_properties: Option<&'static TextProperties>,
}

impl Column {
    /// Combines `value` with this column's type for a comparison.
    #[inline]
    pub fn to_operand<'a>(&self, value: Value<'a>) -> Operand<'a> {
        Operand {
            value,
            data_type: self.data_type,
            text_properties: self.text_properties,
            is_constant: false,
        }
    }
}

/// A foreign key with a cascading action, whose row changes the source does not log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForeignKey {
    pub column_indexes: Vec<usize>,
    pub parent: TableName,
    pub parent_columns: Vec<String>,
    pub cascades_on_delete: bool,
    pub cascades_on_update: bool,
}

#[derive(Default)]
pub struct Table {
    pub name: TableName,
    /// The columns. Without `has_fixed_columns`, this holds only the key columns.
    pub columns: Vec<Column>,
    /// The indexes of the columns that identify a row. Empty for a keyless table.
    pub key_column_indexes: Vec<usize>,
    /// Whether every row has the same columns, and the source can reread rows.
    pub has_fixed_columns: bool,
    /// Whether the key columns only supply the records' default key, and no state is stored for the rows.
    pub is_untracked: bool,
    pub foreign_keys: Vec<ForeignKey>,

    /// The columns as fields without values, which `Fields::load` copies for a positional image.
    pub(super) field_template: Fields,
}

impl Table {
    pub fn new(name: TableName, columns: Vec<Column>, key: Vec<usize>, has_fixed_columns: bool) -> Self {
        Self {
            field_template: Fields::from_columns(&columns),
            name,
            columns,
            key_column_indexes: key,
            has_fixed_columns,
            is_untracked: false,
            foreign_keys: Vec::new(),
        }
    }

    pub fn with_foreign_keys(self, foreign_keys: Vec<ForeignKey>) -> Self {
        Self { foreign_keys, ..self }
    }

    #[inline]
    pub fn is_keyless(&self) -> bool {
        self.key_column_indexes.is_empty() || self.is_untracked
    }

    /// Creates a table for a source that sends named images.
    pub fn new_schemaless(name: TableName, key: &[String], is_untracked: bool) -> Self {
        let columns = key.iter().map(|name| Column {
            name: name.clone(),
            data_type: DataType::Unknown,
            text_properties: None,
        });
        Self { is_untracked, ..Self::new(name, columns.collect(), (0..key.len()).collect(), false) }
    }

    pub fn find_column_index(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    /// Finds the column `name`. It is at `expected_index` unless the schema has changed.
    #[inline]
    pub(super) fn find_column(&self, name: &str, expected_index: usize) -> Option<&Column> {
        let expected = self.columns.get(expected_index).filter(|column| column.name == name);
        expected.or_else(|| self.columns.iter().find(|column| column.name == name))
    }

    /// Appends the packed values of the row's key, which identify the row in the output index.
    pub fn write_row_key(&self, image: &[u8], out: &mut Vec<u8>) {
        match get_named_members(image) {
            Some(object) => {
                for &column in &self.key_column_indexes {
                    let member =
                        unpack_members(object).find(|member| member.name == self.columns[column].name);
                    let value = member.map_or(Value::Null, |member| member.value());
                    if self.has_fixed_columns { value.pack(out) } else { pack_canonical(value, out) }
                }
            }
            None => write_columns(image, &self.key_column_indexes, out),
        }
    }

    pub fn get_key_names(&self) -> Vec<String> {
        if self.is_untracked {
            return Vec::new();
        }
        self.key_column_indexes.iter().map(|&index| self.columns[index].name.clone()).collect()
    }

    /// Converts `image` to a named image, which can be stored across schema changes.
    pub fn to_named_image(&self, image: &[u8]) -> Vec<u8> {
        if get_named_members(image).is_some() {
            return image.to_vec();
        }
        let mut packed = Vec::with_capacity(image.len() + self.field_template.get_byte_count());
        Value::pack_object(&mut packed, |out| {
            for (column, value) in self.columns.iter().zip(unpack_values(image)) {
                pack_member(&column.name, column.data_type, value, out);
            }
        });
        packed
    }
}

/// Packs a key value of an untyped source, so that `1`, `1.0` and `"1"` identify the same row.
pub fn pack_canonical(value: Value<'_>, out: &mut Vec<u8>) {
    if matches!(value, Value::Null | Value::Int(_) | Value::Bytes(_)) {
        return value.pack(out);
    }
    let mut text = Vec::new();
    write_text(value, &mut text);
    let text = String::from_utf8_lossy(&text);
    // `"01"` and `"1.10"` are not canonical numbers, so they stay text.
    match Number::parse(&text).map(|number| number.to_string()) {
        Some(digits) if DataType::from_value(value).is_number() || digits == text => {
            Value::from_digits(&digits).pack(out)
        }
        _ => Value::Text(&text).pack(out),
    }
}

/// Appends the packed values at `column_indexes` of a positional image.
fn write_columns(image: &[u8], column_indexes: &[usize], out: &mut Vec<u8>) {
    for &index in column_indexes {
        let rest = (0..index).fold(image, |rest, _| split_value(rest).1);
        out.extend_from_slice(split_value(rest).0);
    }
}

/// The packed members of a named image. `None` for a positional image.
pub(super) fn get_named_members(image: &[u8]) -> Option<&[u8]> {
    Value::get_object_members(image)
}

/// Images that are concatenated in one buffer.
#[derive(Default, Serialize, Deserialize)]
pub struct ImageBuffer {
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    end_offsets: Vec<u32>,
}

impl ImageBuffer {
    pub fn with_capacity(byte_count: usize) -> Self {
        Self { bytes: Vec::with_capacity(byte_count), end_offsets: Vec::new() }
    }

    pub fn reserve(&mut self, byte_count: usize) {
        self.bytes.reserve(byte_count);
    }

    /// Adds the image that `write` appends.
    pub fn push_with<E>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<(), E> {
        write(&mut self.bytes)?;
        self.end_offsets.push(to_u32(self.bytes.len()));
        Ok(())
    }

    pub fn push(&mut self, image: &[u8]) {
        self.bytes.extend_from_slice(image);
        self.end_offsets.push(to_u32(self.bytes.len()));
    }

    pub fn len(&self) -> usize {
        self.end_offsets.len()
    }

    pub fn is_empty(&self) -> bool {
        self.end_offsets.is_empty()
    }

    pub fn get_byte_count(&self) -> usize {
        self.bytes.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        self.end_offsets.iter().map(move |&end| {
            let image = &self.bytes[start..end as usize];
            start = end as usize;
            image
        })
    }
}

impl<T: AsRef<[u8]>> FromIterator<T> for ImageBuffer {
    fn from_iter<I: IntoIterator<Item = T>>(iterable: I) -> Self {
        let mut images = Self::default();
        for image in iterable {
            images.push(image.as_ref());
        }
        images
    }
}
