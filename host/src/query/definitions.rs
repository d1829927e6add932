//! What a source reports about its tables and views, in a form that can be stored.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use rowmill_core::record::{Collation, Column, DataType, TableName, TextProperties};
use rowmill_core::settings::TablePattern;
use rowmill_core::source::SourceState;
use serde::{Deserialize, Serialize};

pub type Collations = BTreeMap<String, Arc<Collation>>;

/// Reads the definitions that queries are compiled against. Must be read-only.
pub trait SchemaReader {
    fn list_views(&mut self) -> Result<Vec<TableName>>;

    /// Describes the view or table that `pattern` names, or what its tables have in common.
    fn read_definition(&mut self, pattern: &TablePattern) -> Result<Definition>;

    /// Returns the properties of a literal, which name the connection's collation.
    fn read_literal_properties(&mut self) -> Result<TextProperties>;

    fn read_collation(&mut self, name: &str) -> Result<Arc<Collation>>;

    /// Returns the metadata that has been fetched, so that the source need not fetch it again.
    fn into_source_state(self: Box<Self>) -> SourceState {
        SourceState::new()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Definition {
    Table(TableDefinition),
    View { select: String, column_names: Vec<String> },
}

/// The fields are those of `rowmill_sql::catalog::SourceTable`.
#[derive(Clone, Serialize, Deserialize)]
pub struct TableDefinition {
    pub columns: Option<Vec<ColumnDefinition>>,
    pub key: Vec<String>,
    pub unique_keys: Vec<Vec<String>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ColumnDefinition {
    pub name: String,
    pub data_type: DataType,
    /// Without the weights of their collation.
    pub properties: Option<TextProperties>,
}

/// Interns `properties` with the weights of their collation, if `collations` has them.
pub fn intern_properties(properties: TextProperties, collations: &Collations) -> &'static TextProperties {
    let collation = properties.collation_name.as_ref().and_then(|name| collations.get(name)).cloned();
    TextProperties { collation, ..properties }.intern()
}

impl ColumnDefinition {
    pub fn new(column: &Column) -> Self {
        Self {
            name: column.name.clone(),
            data_type: column.data_type,
            properties: column
                .text_properties
                .map(|properties| TextProperties { collation: None, ..properties.clone() }),
        }
    }

    pub fn to_column(&self, collations: &Collations) -> Column {
        let text_properties =
            self.properties.clone().map(|properties| intern_properties(properties, collations));
        Column { name: self.name.clone(), data_type: self.data_type, text_properties }
    }
}
