//! Declarations and tables for the unit tests of lookups.

use super::table::LookupDeclaration;
use crate::record::{Column, DataType, Fields, Table, TableName, Value};

/// Declares a lookup in the table `parent`.
pub fn declare_lookup(by: &[&str], columns: Option<&[&str]>) -> LookupDeclaration {
    let to_strings = |names: &[&str]| names.iter().map(ToString::to_string).collect();
    LookupDeclaration {
        table: "parent".to_owned(),
        database_pattern: None,
        by: to_strings(by),
        columns: columns.map(to_strings),
    }
}

/// Builds the table `parent`, with the key `id` and the column `code` of `code_type`.
pub fn make_parent_table(code_type: DataType) -> Table {
    let columns = [("id", DataType::from_value(Value::Int(0))), ("code", code_type)]
        .map(|(name, data_type)| Column { name: name.to_owned(), data_type, text_properties: None });
    Table::new(TableName::new("shop", "parent"), columns.into(), vec![0], true)
}

pub fn make_parent_row(id: i64, code: Value<'_>) -> Fields {
    let mut fields = Fields::default();
    fields.set("id", Value::Int(id));
    fields.set("code", code);
    fields
}
