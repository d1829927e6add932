//! The source fields that each field of a query's result is computed from.

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::record::TableName;

/// A column of a source table or pattern, or a dotted path inside a JSON column.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SourceField {
    pub table: TableName,
    pub path: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ResultField {
    /// A column of the result, or a dotted path inside an object that the query builds.
    pub path: String,
    pub sources: Vec<SourceField>,
    /// Whether the column only supplies the key, so that transforms do not see it as a field.
    pub is_key_only: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct QueryLineage {
    pub fields: Vec<ResultField>,
    /// The result's key columns.
    pub key_names: Vec<String>,
}

/// Whether two names or patterns of tables may match the same table.
pub fn may_be_same_table(left: &TableName, right: &TableName) -> bool {
    let is_pattern = |text: &str| text.contains(['*', '?']);
    let may_overlap = |left: &str, right: &str| {
        left.is_empty()
            || right.is_empty()
            || WildMatch::new(left).matches(right)
            || WildMatch::new(right).matches(left)
            || (is_pattern(left) && is_pattern(right))
    };
    may_overlap(&left.database, &right.database) && may_overlap(&left.name, &right.name)
}

/// Returns the part of `path` that is inside `ancestor`, with its leading dot. It is empty if `path` is `ancestor` or
/// contains it, and `None` if the two do not overlap.
pub(super) fn get_inner_path<'a>(path: &'a str, ancestor: &str) -> Option<&'a str> {
    let mut length = 0;
    for (name, other) in path.split('.').zip(ancestor.split('.')) {
        if name.to_lowercase() != other.to_lowercase() {
            return None;
        }
        length += name.len() + 1;
    }
    Some(&path[length - 1..])
}

impl SourceField {
    /// Returns `get_inner_path` of the two paths, if the tables may be the same.
    pub(super) fn get_part_inside(&self, ancestor: &Self) -> Option<&str> {
        get_inner_path(&self.path, &ancestor.path).filter(|_| may_be_same_table(&self.table, &ancestor.table))
    }
}

impl ResultField {
    /// Returns the sources of the part `inner_path` of the field.
    pub(super) fn get_sources_of_part(&self, inner_path: &str) -> Vec<SourceField> {
        let extend_path = |source: &SourceField| SourceField {
            table: source.table.clone(),
            path: format!("{}{inner_path}", source.path),
        };
        self.sources.iter().map(extend_path).collect()
    }
}

impl QueryLineage {
    /// Returns each field that is computed from `source`, with the path at which the result has that value.
    pub(super) fn find_uses(&self, source: &SourceField) -> Vec<(&ResultField, String)> {
        let mut uses = Vec::new();
        for field in &self.fields {
            let inner_paths = field.sources.iter().filter_map(|other| source.get_part_inside(other));
            uses.extend(inner_paths.map(|inner_path| (field, format!("{}{inner_path}", field.path))));
        }
        uses
    }
}
