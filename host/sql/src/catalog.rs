//! The source's tables and views, as the compiler needs them.

use std::sync::Arc;

use rowmill_core::record::{Column, TableName};

use crate::error::QueryResult;

/// A table, or all tables that match a pattern.
pub struct SourceTable {
    pub name: TableName,
    pub is_pattern: bool,
    /// `None` if the source's messages declare no columns.
    pub columns: Option<Vec<Column>>,
    /// The columns that identify a row. Empty for a table without a key.
    pub key: Vec<String>,
    /// Further sets of columns in which no two rows are equal, unless one has a null.
    pub unique_keys: Vec<Vec<String>>,
}

impl SourceTable {
    /// Whether the engine can keep a lookup table that compares this table's columns as SQL does.
    pub(crate) fn supports_lookups(&self) -> bool {
        !self.is_pattern && !self.key.is_empty() && self.columns.is_some()
    }
}

pub struct View {
    /// The view's SELECT, in which every table has its database.
    pub definition: String,
    pub column_names: Vec<String>,
}

pub enum CatalogEntry {
    Table(Arc<SourceTable>),
    View(View),
}

pub trait Catalog {
    /// Finds a table or a view. The database of `name` is empty if the query names none.
    fn find(&mut self, name: &TableName) -> QueryResult<CatalogEntry>;
}
