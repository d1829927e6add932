//! The `comparison` interface.

use std::cmp::Ordering;

use anyhow::{Context, Error, Result, ensure};
use rowmill_core::record::path::{find_attached_column, has_path_root, visit_path};
use rowmill_core::record::{
    Column, ConstantSet, DataType, Operand, Record, TextProperties, TypeMismatch, Value, compare, json,
    unpack_values,
};

use super::bindings::{comparison, value_from_guest, wit};
use super::guest::{Guest, INVALID_ROW_HANDLE_MESSAGE, get_row_mut};

const MAX_CONSTANT_SETS: usize = 10_000;
/// The maximum number of cached attached row types. Beyond it, text is compared exactly, without its collation.
const MAX_ATTACHED_TYPES: usize = 1000;

/// Returns the field `name`, or else the single value at the path `name`, which is packed into `buffer`.
fn find_operand<'a>(record: &'a Record, name: &str, buffer: &'a mut Vec<u8>) -> Result<Operand<'a>> {
    if let Some(member) = record.fields.get_member(name) {
        return Ok(member.into());
    }
    if record.table.has_fixed_columns && !has_path_root(record, name) {
        return Err(record.fields.make_missing_field_error(name));
    }
    // Inside a JSON column, values of different types compare by the precedence of their types.
    let is_in_json_column = record.table.has_fixed_columns
        && name
            .split_once('.')
            .and_then(|(root, _)| record.fields.get_member(root))
            .is_some_and(|root| root.data_type == DataType::Json);
    visit_path(record, name, |value| {
        if is_in_json_column && value != Value::Null {
            let mut text = Vec::new();
            json::write_value(value, json::Dialect::Exact, &mut text);
            Value::Json(&String::from_utf8_lossy(&text)).pack(buffer);
        } else {
            value.pack(buffer);
        }
    })?;
    let mut values = unpack_values(buffer);
    let value = values.next().unwrap_or(Value::Null);
    ensure!(values.next().is_none(), "cannot compare `{name}`, which names several values");
    Ok(match find_attached_column(record, name) {
        Some(column) => column.to_operand(value),
        None => Operand { is_constant: false, ..Operand::from_constant(value) },
    })
}

fn describe_comparison_error(name: &str, error: &Error) -> String {
    if error.is::<TypeMismatch>() {
        format!("`{name}` {error}")
    } else {
        format!("cannot compare `{name}`: {error}")
    }
}

fn compare_field(record: &Record, name: &str, other: &Operand<'_>) -> Result<Option<i32>, String> {
    let mut buffer = Vec::new();
    let field = find_operand(record, name, &mut buffer).map_err(|error| error.to_string())?;
    let ordering = compare(&field, other).map_err(|error| describe_comparison_error(name, &error))?;
    Ok(ordering.map(|ordering: Ordering| ordering as i32))
}

impl comparison::Host for Guest {
    fn compare(
        &mut self,
        row: u32,
        field: u32,
        mut constant: wit::Value,
    ) -> Result<Result<Option<i32>, String>> {
        let constant = Operand::from_constant(value_from_guest(&mut constant)?);
        Ok(compare_field(self.get_row(row)?, self.names.resolve(field)?, &constant))
    }

    fn compare_fields(
        &mut self,
        row: u32,
        field: u32,
        other_row: u32,
        other_field: u32,
    ) -> Result<Result<Option<i32>, String>> {
        Ok(match find_operand(self.get_row(other_row)?, self.names.resolve(other_field)?, &mut Vec::new()) {
            Ok(other) => compare_field(self.get_row(row)?, self.names.resolve(field)?, &other),
            Err(error) => Err(error.to_string()),
        })
    }

    fn prepare_set(&mut self, constants: Vec<wit::Value>) -> Result<u32> {
        ensure!(
            self.rows.is_empty(),
            "a constant set must be prepared in `configure`, before the first record"
        );
        ensure!(
            self.constant_sets.len() < MAX_CONSTANT_SETS,
            "the plugin has prepared over {MAX_CONSTANT_SETS} constant sets"
        );
        let mut packed = Vec::new();
        for mut constant in constants {
            value_from_guest(&mut constant)?.pack(&mut packed);
        }
        self.count_added_bytes(packed.len())?;
        self.constant_sets.push(ConstantSet::new(packed));
        Ok(u32::try_from(self.constant_sets.len() - 1)?)
    }

    fn is_in_set(&mut self, row: u32, field: u32, constants: u32) -> Result<Result<Option<bool>, String>> {
        let record = self.rows.get(row as usize).context(INVALID_ROW_HANDLE_MESSAGE)?;
        let name = self.names.resolve(field)?;
        let constants = self
            .constant_sets
            .get_mut(constants as usize)
            .context("a set handle did not come from `prepare-set`")?;
        Ok(match find_operand(record, name, &mut Vec::new()) {
            Ok(field) => constants.contains(&field).map_err(|error| describe_comparison_error(name, &error)),
            Err(error) => Err(error.to_string()),
        })
    }
}

impl Guest {
    /// Records the collations of `child`'s text columns on `field`, which holds attached rows of that type.
    pub(super) fn set_attached_text_properties(&mut self, row: u32, field: u32, child: u32) -> Result<()> {
        let child = self.rows.get(child as usize).context(INVALID_ROW_HANDLE_MESSAGE)?;
        let get_columns = || {
            child
                .fields
                .iter()
                .filter(|member| member.text_properties.is_some())
                .map(|member| (member.name, member.data_type, member.text_properties))
        };
        let mut properties =
            self.attached_types.iter().copied().find(|cached| cached.has_attached_columns(get_columns()));
        if properties.is_none() && self.attached_types.len() < MAX_ATTACHED_TYPES {
            let attached_columns = get_columns()
                .map(|(name, data_type, text)| Column {
                    name: name.to_owned(),
                    data_type,
                    text_properties: text,
                })
                .collect();
            properties = Some(TextProperties { attached_columns, ..TextProperties::default() }.intern());
            self.attached_types.extend(properties);
        }
        let record = get_row_mut(&mut self.rows, row)?;
        let name = self.names.resolve(field)?;
        if let Some(properties) = properties {
            record.fields.set_text_properties(name, properties);
        }
        Ok(())
    }
}
