//! Records, their values and types, and how they are written as keys and as JSON.

mod change;
mod collation;
mod comparison;
mod data_type;
mod debug_json;
mod fields;
mod geometry;
pub mod json;
mod key;
pub mod path;
pub mod schema;
mod table;
mod temporal;
mod text_properties;
mod value;

use std::sync::Arc;

use anyhow::Result;
pub use change::{Cause, Change, SourceInfo};
pub use collation::{Collation, WEIGHTED_RANGES};
pub use comparison::{
    ANY_TEXT_HASH, Coercion, Comparator, ConstantSet, Number, Operand, TypeMismatch, check_constant, compare,
    is_exact_as_double, is_exact_as_float, parse_datetime, parse_time, write_terminated,
};
pub use data_type::DataType;
pub use debug_json::describe_record;
use fields::KeyPart;
pub use fields::{Fields, Member, pack_member, pack_member_header, unpack_members};
pub use key::{format_value, write_text};
use table::get_named_members;
pub use table::{Column, ForeignKey, ImageBuffer, Table, TableName, pack_canonical};
pub use temporal::{DateTime, Time};
pub use text_properties::TextProperties;
pub(crate) use value::split_value;
pub use value::{Value, unpack_values};

/// A scripted update of one part of a document to which several rows contribute.
#[derive(Clone)]
pub struct Script {
    pub source: Arc<str>,
    /// The hash of `source`.
    pub id: u64,
    pub part: String,
    pub params: String,
    pub undo: String,
}

/// A row image that a route is processing. Records are reused to avoid an allocation for each row.
#[derive(Clone, Default)]
pub struct Record {
    pub table: Arc<Table>,
    pub cause: Cause,
    pub fields: Fields,
    /// The key's values. Later changes to the fields that they were taken from do not affect the key.
    key: Vec<KeyPart>,
    /// Whether a transform has set or changed the key.
    has_derived_key: bool,
    /// Whether another row with the same key is an error. Setting the key clears it.
    pub requires_unique_key: bool,
    /// Whether a null in the key identifies a row, as in the key of a GROUP BY. Setting the key clears it.
    pub has_nullable_key: bool,
    /// The record's target. If it is empty, the route's default target applies.
    pub target: String,
    pub routing: Option<String>,
    pub script: Option<Script>,
    /// Whether the record is a delete. With a `script`, only the part that the script writes is removed.
    pub is_delete: bool,
}

impl Record {
    pub fn load(&mut self, table: &Arc<Table>, cause: Cause, image: &[u8]) {
        if !Arc::ptr_eq(&self.table, table) {
            self.table = Arc::clone(table);
        }
        self.cause = cause;
        self.fields.load(table, image);
        self.key.clear();
        self.has_derived_key = false;
        self.requires_unique_key = false;
        self.has_nullable_key = false;
        if get_named_members(image).is_some() {
            let key_names = table.key_column_indexes.iter().map(|&index| table.columns[index].name.as_str());
            self.key.extend(key_names.filter_map(|name| self.fields.get_key_part(name)));
        } else {
            self.key
                .extend(table.key_column_indexes.iter().map(|&index| self.fields.get_column_key_part(index)));
        }
        self.target.clear();
        self.routing = None;
        self.script = None;
        self.is_delete = false;
    }

    /// Copies `other` and reuses the allocations of `self`, which the derived `clone_from` does not.
    pub fn copy_from(&mut self, other: &Self) {
        if !Arc::ptr_eq(&self.table, &other.table) {
            self.table = Arc::clone(&other.table);
        }
        self.fields.copy_from(&other.fields);
        self.key.clone_from(&other.key);
        self.has_derived_key = other.has_derived_key;
        self.requires_unique_key = other.requires_unique_key;
        self.has_nullable_key = other.has_nullable_key;
        self.target.clone_from(&other.target);
        self.routing.clone_from(&other.routing);
        self.script.clone_from(&other.script);
        self.cause = other.cause;
        self.is_delete = other.is_delete;
    }

    /// Whether both records have the same target and the same packed key values. Keys with different packed
    /// values can still have the same text.
    pub fn has_same_target_and_key(&self, other: &Self) -> bool {
        self.target == other.target && self.iter_packed_key().eq(other.iter_packed_key())
    }

    fn iter_packed_key(&self) -> impl Iterator<Item = &[u8]> {
        self.key.iter().map(|part| self.fields.get_packed_value_at(part.offset))
    }

    pub fn set_key_from_fields<'a>(&mut self, names: impl Iterator<Item = &'a str>) -> Result<()> {
        self.has_derived_key = true;
        self.requires_unique_key = false;
        self.has_nullable_key = false;
        self.key.clear();
        for name in names {
            let part =
                self.fields.get_key_part(name).ok_or_else(|| self.fields.make_missing_field_error(name))?;
            self.key.push(part);
        }
        Ok(())
    }

    pub fn set_key(&mut self, key: &str) {
        self.has_derived_key = true;
        self.requires_unique_key = false;
        self.has_nullable_key = false;
        self.key.clear();
        self.key.push(KeyPart { offset: self.fields.append_value(Value::Text(key)), field_id: None });
    }

    /// Appends the key as text. Returns `false` if the key is empty or a single null.
    pub fn write_key(&self, out: &mut Vec<u8>) -> bool {
        key::write_key(self.key.iter().map(|part| self.fields.get_value_at(part.offset)), out)
    }

    pub fn has_null_in_key(&self) -> bool {
        self.key.iter().any(|part| self.fields.get_value_at(part.offset) == Value::Null)
    }

    /// Whether a part of the key was taken from the field `name`, even if the field has been set since.
    pub fn is_key_taken_from(&self, name: &str) -> bool {
        self.fields
            .get_key_part(name)
            .is_some_and(|field_part| self.key.iter().any(|part| part.field_id == field_part.field_id))
    }

    /// Updates the parts of the key that were taken from the field `name` to its current value.
    pub fn update_key_from(&mut self, name: &str) {
        let Some(current) = self.fields.get_key_part(name) else { return };
        for part in self.key.iter_mut().filter(|part| part.field_id == current.field_id) {
            *part = current;
            self.has_derived_key = true;
        }
    }

    /// Whether a transform has set or changed the key, so that several rows may have the same key.
    #[inline]
    pub fn has_derived_key(&self) -> bool {
        self.has_derived_key
    }

    pub fn is_keyed_by(&self, names: &[String]) -> bool {
        let is_key_field =
            |name: &String| self.fields.get_key_part(name).is_some_and(|part| self.key.contains(&part));
        names.len() == self.key.len() && names.iter().all(is_key_field)
    }

    /// The current names of the key fields. `None` if the key is empty, or if no field holds one of its
    /// values.
    pub fn get_key_fields(&self) -> Option<Vec<&str>> {
        let names = self.key.iter().map(|part| self.fields.find_name_at(part.offset));
        names.collect::<Option<Vec<&str>>>().filter(|names| !names.is_empty())
    }
}
