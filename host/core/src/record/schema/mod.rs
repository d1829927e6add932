//! The types of a target's fields, inferred from the records that are written to it. No I/O.

mod columns;
mod date_text;
mod mapping;

pub use columns::{ColumnType, widen_columns_for_record};
pub use mapping::{FieldType, Magnitude, MappedField, widen_mapping_for_record};
use serde::{Deserialize, Serialize};

const MAX_FIELDS: usize = 4096;

/// The types of a target's fields. A sink uses one of the two lists. They are append-only, so a column's index is a
/// stable identifier.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TargetSchema {
    /// The columns, if the target is a table.
    pub columns: Vec<ColumnType>,
    /// The fields, if the target is an index.
    pub mapping: Vec<MappedField>,
}

impl TargetSchema {
    /// Widens the types so that they also represent the values of `other`.
    pub fn widen(&mut self, other: &Self) {
        columns::widen_all(&mut self.columns, &other.columns);
        mapping::widen_all(&mut self.mapping, &other.mapping);
    }

    /// Sets each field to its type in `current`. Fields that `current` lacks are unchanged.
    pub fn narrow(&mut self, current: &Self) {
        columns::narrow_all(&mut self.columns, &current.columns);
        mapping::narrow_all(&mut self.mapping, &current.mapping);
    }
}

/// Finds a matching item, starting at `start_index` and wrapping around: most records have the same field order.
#[inline]
pub fn find_index<T>(items: &[T], start_index: usize, is_match: impl Fn(&T) -> bool) -> Option<usize> {
    (start_index..items.len()).chain(0..start_index.min(items.len())).find(|&index| is_match(&items[index]))
}

fn check_field_count(field_count: usize) -> anyhow::Result<()> {
    anyhow::ensure!(
        field_count < MAX_FIELDS,
        "the target would have over {MAX_FIELDS} different fields; keep such data in one JSON field"
    );
    Ok(())
}
