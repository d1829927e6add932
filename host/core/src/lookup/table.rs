//! The key and value encoding of a lookup table's rows.
//!
//! A *lookup key* is a slot (see `storage::groups`) with the first lookup value, followed by a hash of the
//! table and of the other values. So the rows of all tables that refer to one parent are read together. A
//! row's key is its lookup key, followed by the sort key of its primary key.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128};

use crate::error::suggest_alternatives;
use crate::record::{
    Coercion, Column, Comparator, DataType, Fields, Operand, Table, TableName, Value, pack_member,
};
use crate::storage::{Keyspace, Transaction, encode, get_slot};

/// A longer first value is truncated, and followed by its hash.
const MAX_SLOT_BYTES: usize = 80;

/// A lookup that a transform has declared.
#[derive(Clone, PartialEq)]
pub struct LookupDeclaration {
    pub table: String,
    /// The route's database pattern, if `table` names no database. Each row then uses its own database.
    pub database_pattern: Option<String>,
    /// The columns that are compared with the lookup's values.
    pub by: Vec<String>,
    /// The selected columns. `None` selects all columns.
    pub columns: Option<Vec<String>>,
}

impl LookupDeclaration {
    /// Returns the lookup's id. Lookups with the same id share their lookup tables.
    pub fn get_id(&self) -> LookupId {
        LookupId {
            table: self.table.clone(),
            database_pattern: self.database_pattern.clone(),
            by: self.by.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LookupId {
    table: String,
    database_pattern: Option<String>,
    by: Vec<String>,
}

pub struct LookupTable {
    pub declaration: LookupDeclaration,
    /// The schema of the rows that a lookup finds.
    pub row_schema: Arc<Table>,
    /// The coercion of each lookup column. Empty if each column is compared by its own type.
    pub(super) coercions: Vec<Coercion>,
    pub(super) lookup_columns: Vec<(Column, Comparator)>,
    /// The source table's key.
    sort_columns: Vec<(Column, Comparator)>,
    hash_seed: u64,
}

/// The lookup key at the start of a row's `key`.
pub fn get_lookup_key(key: &[u8]) -> &[u8] {
    &key[..get_slot(key).len() + size_of::<u64>()]
}

pub fn split_lookup_keys(mut concatenated: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        if concatenated.is_empty() {
            return None;
        }
        concatenated.split_off(..get_lookup_key(concatenated).len())
    })
}

fn find_column<'a>(table: &'a Table, name: &str) -> Result<&'a Column> {
    let known_names = table.columns.iter().map(|column| column.name.as_str());
    let index = table.find_column_index(name).with_context(|| {
        format!("{} has no column `{name}`{}", table.name, suggest_alternatives(name, known_names))
    })?;
    Ok(&table.columns[index])
}

fn make_untyped_comparator(column_name: &str) -> (Column, Comparator) {
    (
        Column { name: column_name.to_owned(), data_type: DataType::Unknown, text_properties: None },
        Comparator::Untyped,
    )
}

fn make_comparator(table: &Table, column_name: &str, coercion: &Coercion) -> Result<(Column, Comparator)> {
    if !table.has_fixed_columns {
        return Ok(make_untyped_comparator(column_name));
    }
    let column = find_column(table, column_name)
        .map_err(|error| anyhow!("{error}\n  a join's `on` is written {{ lookup_column: record_field }}"))?;
    let comparator = Comparator::new(&column.to_operand(Value::Null), coercion)
        .map_err(|error| anyhow!("lookups cannot compare `{column_name}` of {}: {error}", table.name))?;
    Ok((column.clone(), comparator))
}

fn get_value_or_null<'a>(fields: &'a Fields, name: &str) -> Value<'a> {
    fields.get(name).unwrap_or(Value::Null)
}

impl LookupTable {
    /// Fails if `table` cannot be looked up as declared.
    pub fn new(declaration: &LookupDeclaration, coercions: &[Coercion], table: &Table) -> Result<Self> {
        let fix = if table.has_fixed_columns {
            "give it a primary key"
        } else {
            "name its fields in the source's `key`"
        };
        ensure!(
            !table.is_keyless(),
            "{} is looked up, but has no key that identifies its rows\n  fix: {fix}",
            table.name
        );
        let columns = match &declaration.columns {
            _ if !table.has_fixed_columns => Vec::new(),
            Some(names) => {
                names.iter().map(|name| find_column(table, name).cloned()).collect::<Result<_>>()?
            }
            None => table.columns.clone(),
        };
        let mut lookup_columns = Vec::new();
        for (index, name) in declaration.by.iter().enumerate() {
            lookup_columns.push(make_comparator(
                table,
                name,
                coercions.get(index).unwrap_or(&Coercion::None),
            )?);
        }
        let sort_columns = table
            .get_key_names()
            .iter()
            .map(|name| make_comparator(table, name, &Coercion::None))
            .collect::<Result<_>>()?;
        let mut lookup_table = Self {
            row_schema: Arc::new(Table::new(
                table.name.clone(),
                columns,
                Vec::new(),
                table.has_fixed_columns,
            )),
            coercions: coercions.to_vec(),
            lookup_columns,
            sort_columns,
            ..Self::empty(declaration, &table.name)
        };
        if !coercions.is_empty() {
            lookup_table.hash_seed = xxh3_64_with_seed(&encode(&coercions), lookup_table.hash_seed);
        }
        Ok(lookup_table)
    }

    /// Builds a lookup table without columns, for a source that sends no schema before a table's first row.
    pub fn empty(declaration: &LookupDeclaration, name: &TableName) -> Self {
        let mut hash_seed = xxh3_64(&encode(&(&declaration.table, &declaration.by)));
        if let Some(pattern) = &declaration.database_pattern {
            hash_seed = xxh3_64_with_seed(&encode(&(pattern, &name.database)), hash_seed);
        }
        Self {
            row_schema: Arc::new(Table::new(name.clone(), Vec::new(), Vec::new(), false)),
            coercions: Vec::new(),
            lookup_columns: declaration.by.iter().map(|name| make_untyped_comparator(name)).collect(),
            sort_columns: Vec::new(),
            hash_seed,
            declaration: declaration.clone(),
        }
    }

    /// Returns the names of the stored columns and of the key columns.
    pub fn get_column_names(&self) -> impl Iterator<Item = &String> {
        let key_columns = self.lookup_columns.iter().chain(&self.sort_columns).map(|(column, _)| column);
        self.row_schema.columns.iter().chain(key_columns).map(|column| &column.name)
    }

    /// Returns a hash that changes whenever the same rows would be stored differently.
    pub fn get_fingerprint(&self) -> u64 {
        let column_names: Vec<&str> =
            self.row_schema.columns.iter().map(|column| column.name.as_str()).collect();
        let key_columns = self.lookup_columns.iter().chain(&self.sort_columns);
        let comparator_names: Vec<String> =
            key_columns.map(|(_, comparator)| comparator.get_name()).collect();
        xxh3_64(&encode(&(&self.declaration.columns, column_names, comparator_names)))
    }

    /// Appends the lookup key of `operands` to `key`, and the spelling of each operand that has one (see
    /// `Comparator::write_key`) to `spellings`. Returns false, with `key` unchanged, if no row can match.
    pub(super) fn write_lookup_key<'a>(
        &self,
        operands: impl Iterator<Item = Operand<'a>>,
        key: &mut Vec<u8>,
        spellings: &mut Vec<u8>,
    ) -> bool {
        let start = key.len();
        let mut hash = self.hash_seed;
        // The slot's length, which is set below.
        key.push(0);
        for (index, ((_, comparator), operand)) in self.lookup_columns.iter().zip(operands).enumerate() {
            let value_start = key.len();
            let Some(spelling) = comparator.write_key(&operand, key) else {
                key.truncate(start);
                return false;
            };
            if let Some(spelling) = spelling {
                spellings.extend(spelling.to_le_bytes());
            }
            if index > 0 {
                hash = xxh3_64_with_seed(&key[value_start..], hash);
                key.truncate(value_start);
            } else if key.len() - value_start > MAX_SLOT_BYTES {
                let value_hash = xxh3_128(&key[value_start..]);
                key.truncate(value_start + MAX_SLOT_BYTES);
                key.extend(value_hash.to_be_bytes());
            }
        }
        key[start] = u8::try_from(key.len() - start - 1).unwrap_or(u8::MAX);
        key.extend(hash.to_be_bytes());
        true
    }

    /// Appends the row's key and its stored value. Returns false if no lookup can find the row.
    pub fn write_row(&self, fields: &Fields, key: &mut Vec<u8>, value: &mut Vec<u8>) -> bool {
        let to_operand = |column: &Column| column.to_operand(get_value_or_null(fields, &column.name));
        if !self.write_lookup_key(
            self.lookup_columns.iter().map(|(column, _)| to_operand(column)),
            key,
            value,
        ) {
            return false;
        }
        for (column, comparator) in &self.sort_columns {
            comparator.write_sort_key(&to_operand(column), key);
        }
        // During a refresh, two rows may have keys that their collation treats as equal.
        for (column, _) in &self.sort_columns {
            if let text @ Value::Text(_) = get_value_or_null(fields, &column.name) {
                text.pack(key);
            }
        }
        self.write_columns(fields, value);
        true
    }

    pub(super) fn write_columns(&self, fields: &Fields, output: &mut Vec<u8>) {
        if self.row_schema.has_fixed_columns {
            for column in &self.row_schema.columns {
                get_value_or_null(fields, &column.name).pack(output);
            }
        } else if let Some(names) = &self.declaration.columns {
            let mut object = Vec::new();
            for name in names {
                let value = get_value_or_null(fields, name);
                pack_member(name, DataType::from_value(value), value, &mut object);
            }
            Value::Object(&object).pack(output);
        } else {
            fields.pack_as_object(output);
        }
    }

    /// Adds a row outside of any subscription, for a preview or a sample. If the table has no key, its rows
    /// are ordered by `row_index`.
    pub fn insert(&self, transaction: &mut Transaction, fields: &Fields, row_index: usize) -> Result<()> {
        let mut key = Vec::new();
        let mut value = Vec::new();
        if self.write_row(fields, &mut key, &mut value) {
            if self.sort_columns.is_empty() {
                key.extend(row_index.to_be_bytes());
            }
            transaction.change_groups(Keyspace::LookupRows, &mut vec![(&key, Some(&value))])?;
            transaction.lookup_version += 1;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lookup::fixtures::{declare_lookup, make_parent_table};

    #[test]
    fn a_lookup_key_does_not_depend_on_the_keys_before_it() {
        let declaration = declare_lookup(&["name"], None);
        let table = LookupTable::empty(&declaration, &TableName::default());
        let mut keys = Vec::new();
        for text in ["a".to_owned(), "b".repeat(3 * MAX_SLOT_BYTES), "c".repeat(4 * MAX_SLOT_BYTES)] {
            let operand = table.lookup_columns[0].0.to_operand(Value::Text(&text));
            let mut single_key = Vec::new();
            for output in [&mut single_key, &mut keys] {
                assert!(table.write_lookup_key([operand].into_iter(), output, &mut Vec::new()));
            }
            assert_eq!(split_lookup_keys(&keys).last(), Some(&single_key[..]));
        }
    }

    fn make_lookup_key(table: &LookupTable, texts: &[&str]) -> Vec<u8> {
        let operands = texts.iter().map(|text| table.lookup_columns[0].0.to_operand(Value::Text(text)));
        // Lookup keys are concatenated, so a key rarely starts at the offset 0.
        let mut keys = vec![0; 10];
        assert!(table.write_lookup_key(operands, &mut keys, &mut Vec::new()));
        keys.split_off(10)
    }

    #[test]
    fn only_the_first_value_of_a_lookup_key_selects_its_slot() {
        let table = LookupTable::empty(&declare_lookup(&["first", "second"], None), &TableName::default());
        let [key, other_second, other_first] =
            [["a", "x"], ["a", "y"], ["b", "x"]].map(|texts| make_lookup_key(&table, &texts));
        assert_ne!(key, other_second);
        assert_eq!(get_slot(&key), get_slot(&other_second));
        assert_ne!(get_slot(&key), get_slot(&other_first));
    }

    /// Lookup keys are stored, so this limit is part of the state format.
    #[test]
    fn a_first_value_of_over_80_bytes_is_truncated_and_followed_by_its_hash() {
        let table = LookupTable::empty(&declare_lookup(&["name"], None), &TableName::default());
        // The key of untyped text starts with one tag byte, and a slot starts with one length byte.
        for (text_length, slot_length) in [(78, 80), (79, 81), (80, 97), (300, 97)] {
            assert_eq!(get_slot(&make_lookup_key(&table, &[&"a".repeat(text_length)])).len(), slot_length);
        }
    }

    #[test]
    fn the_fingerprint_changes_with_the_stored_columns_and_with_the_comparators() {
        let get_fingerprint = |columns, code| {
            let table = make_parent_table(DataType::from_value(code));
            LookupTable::new(&declare_lookup(&["code"], Some(columns)), &[], &table)
                .unwrap()
                .get_fingerprint()
        };
        let fingerprint = get_fingerprint(&["id"], Value::Int(0));
        assert_ne!(fingerprint, get_fingerprint(&["id", "code"], Value::Int(0)));
        assert_ne!(fingerprint, get_fingerprint(&["id"], Value::Bytes(b"")));
    }

    #[test]
    fn the_column_names_include_the_lookup_columns_and_the_key() {
        let source_table = make_parent_table(DataType::from_value(Value::Int(0)));
        let table = LookupTable::new(&declare_lookup(&["code"], Some(&[])), &[], &source_table).unwrap();
        assert_eq!(table.get_column_names().collect::<Vec<_>>(), ["code", "id"]);
    }
}
