//! Turns the rows of a pipeline into records.

use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use foldhash::HashMap;
use rowmill_core::derived::{CONTRIBUTION_FIELD, write_accumulator_input, write_group_key};
use rowmill_core::record::{Cause, Column, DataType, Record, Table, TableName, Value, pack_member};

use super::Executor;
use crate::expression::{ColumnId, Environment};
use crate::plan::{Output, ResultLayout};
use crate::planner::shorten_key;
use crate::relation::{AccumulatorCall, SortKey};
use crate::result::DUPLICATE_KEY_MESSAGE;

static CONTRIBUTION_TABLE: LazyLock<Arc<Table>> = LazyLock::new(|| {
    let column = Column {
        name: CONTRIBUTION_FIELD.to_owned(),
        data_type: DataType::Bytes { length: u32::MAX },
        text_properties: None,
    };
    Arc::new(Table::new(TableName::default(), vec![column], Vec::new(), true))
});

#[derive(Default)]
pub struct OutputBuffers {
    image: Vec<u8>,
    payload: Vec<u8>,
    key: Vec<u8>,
    value: Vec<u8>,
}

/// Returns the id of a document whose single key is null or empty. A key that looks like such an id gets a further backslash.
fn escape_key(value: Value<'_>) -> Option<String> {
    match value {
        Value::Null => Some(r"\N".to_owned()),
        Value::Text("") | Value::Set("") | Value::Bytes([]) => Some(r"\e".to_owned()),
        Value::Text(text) if text.starts_with('\\') && matches!(text.trim_start_matches('\\'), "N" | "e") => {
            Some(format!(r"\{text}"))
        }
        _ => None,
    }
}

impl Executor<'_> {
    /// Loads the output of the current row into `record`. Returns false if the row has none.
    pub(super) fn write_output(
        &mut self,
        cause: Cause,
        buffers: &mut OutputBuffers,
        record: &mut Record,
    ) -> Result<bool> {
        buffers.image.clear();
        buffers.payload.clear();
        match &self.program.output {
            // A row with a null probe key matches no lookup.
            Output::Contribution { key_prefix: Some(column), .. } if self.get_column(*column).is_null() => {
                return Ok(false);
            }
            Output::Contribution { key_prefix, keys, calls } => {
                self.write_contribution(*key_prefix, keys, calls, buffers)?;
                record.load(&CONTRIBUTION_TABLE, cause, &buffers.image);
            }
            Output::Result(layout) => {
                self.write_result_image(layout, buffers)?;
                record.load(&layout.table, cause, &buffers.image);
                set_result_key(layout, record)?;
            }
        }
        Ok(true)
    }

    fn write_contribution(
        &mut self,
        key_prefix: Option<ColumnId>,
        keys: &[SortKey],
        calls: &[AccumulatorCall],
        buffers: &mut OutputBuffers,
    ) -> Result<()> {
        let OutputBuffers { image, payload, key, value } = buffers;
        key.clear();
        if let Some(column) = key_prefix {
            key.extend_from_slice(&self.get_column(column).to_bytes());
        }
        self.write_sort_key(keys, key)?;
        shorten_key(key);
        write_group_key(key, payload);
        for call in calls {
            key.clear();
            value.clear();
            let input = call.value.evaluate(self)?;
            if !input.is_null() {
                self.write_sort_key(&call.sort_keys, key)?;
            }
            input.pack(value);
            write_accumulator_input(key, Value::unpack(value), payload);
        }
        Value::Bytes(payload).pack(image);
        Ok(())
    }

    fn write_result_image(&mut self, layout: &ResultLayout, buffers: &mut OutputBuffers) -> Result<()> {
        let OutputBuffers { image, payload, value: packed, .. } = buffers;
        // An image that starts with an object is read as a named image.
        let starts_with_object =
            layout.table.columns.first().is_some_and(|column| column.data_type == DataType::Object);
        if layout.table.has_fixed_columns && !starts_with_object {
            for column in &layout.columns {
                column.encoder.pack(&column.value.evaluate(self)?, image)?;
            }
            return Ok(());
        }
        for (column, definition) in layout.columns.iter().zip(&layout.table.columns) {
            packed.clear();
            column.encoder.pack(&column.value.evaluate(self)?, packed)?;
            let value = Value::unpack(packed);
            let data_type = if definition.data_type == DataType::Unknown {
                DataType::from_value(value)
            } else {
                definition.data_type
            };
            pack_member(&column.name, data_type, value, payload);
        }
        Value::Object(payload).pack(image);
        Ok(())
    }
}

fn set_result_key(layout: &ResultLayout, record: &mut Record) -> Result<()> {
    let get_name = |index: &usize| layout.columns[*index].name.as_str();
    if let [index] = layout.key.column_indexes.as_slice()
        && layout.key.escapes_missing_values
        && let Some(key) = record.fields.get(get_name(index)).and_then(escape_key)
    {
        record.set_key(&key);
        record.requires_unique_key = true;
    } else if !layout.key.is_root_key {
        record.set_key_from_fields(layout.key.column_indexes.iter().map(get_name))?;
        record.requires_unique_key = !layout.key.is_proven_unique;
        record.has_nullable_key = layout.key.is_nullable;
    }
    for column in layout
        .key
        .column_indexes
        .iter()
        .map(|index| &layout.columns[*index])
        .filter(|column| column.is_hidden)
    {
        record.fields.retain(|name| name != column.name);
    }
    Ok(())
}

/// Fails if two of `records`, which one row of the root has produced, have the same key and different fields.
pub fn check_distinct_keys<'a>(records: impl Iterator<Item = &'a Record>) -> Result<()> {
    let mut records_by_key = HashMap::<Vec<u8>, &Record>::default();
    for record in records {
        let mut key = Vec::new();
        record.write_key(&mut key);
        if let Some(other) = records_by_key.insert(key, record) {
            let values = record.fields.iter().map(|member| member.value());
            ensure!(values.eq(other.fields.iter().map(|member| member.value())), DUPLICATE_KEY_MESSAGE);
        }
    }
    Ok(())
}
