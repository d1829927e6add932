//! The DDL that a running source has read, for the compilation of queries.

use std::collections::BTreeSet;

use rowmill_core::record::TableName;
use rowmill_core::settings::TablePattern;

#[derive(Default)]
pub struct SchemaChanges {
    /// The tables that DDL has named.
    pub tables: BTreeSet<TableName>,
    /// Whether any table or view may have changed.
    pub has_unknown_changes: bool,
}

impl SchemaChanges {
    pub fn is_empty(&self) -> bool {
        self.tables.is_empty() && !self.has_unknown_changes
    }

    pub fn may_affect(&self, pattern: &TablePattern) -> bool {
        self.has_unknown_changes || self.tables.iter().any(|table| pattern.matches(table))
    }
}
