//! The parts of the pipeline file that the engine uses.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use wildmatch::WildMatch;

use crate::derived::{DerivedTable, is_derived};
use crate::ids::SinkIndex;
use crate::record::TableName;

const WILDCARDS: [char; 2] = ['*', '?'];

/// A line of the pipeline file.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceLocation {
    pub file: PathBuf,
    pub line: u64,
}

impl fmt::Display for SourceLocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}, line {}", self.file.display(), self.line)
    }
}

/// The resolution of a table name that has no database.
#[derive(Clone, Default)]
pub enum DefaultDatabase {
    /// The table of that name in any database.
    #[default]
    Any,
    Named(String),
    /// There is no default, so every name must include a database.
    Missing,
}

/// A table name in which `*` matches any characters, and `?` matches one character.
#[derive(Clone)]
pub struct TablePattern {
    /// The configured name, with the default database if it names none.
    pub qualified_name: TableName,
    pub location: SourceLocation,
    /// The columns that the table is looked up by. Empty for a route's own table.
    pub lookup_columns: Vec<String>,
    /// Whether a transform may compare the table's text.
    pub needs_collations: bool,
    database: WildMatch,
    name: WildMatch,
    is_exact: bool,
}

impl TablePattern {
    pub fn new(
        mut name: TableName,
        default_database: &DefaultDatabase,
        location: SourceLocation,
    ) -> Result<Self> {
        ensure!(!name.name.is_empty(), "`table` is empty");
        let is_exact = !name.name.contains(WILDCARDS) && !name.database.contains(WILDCARDS);
        if name.database.is_empty() {
            match default_database {
                DefaultDatabase::Any => {}
                DefaultDatabase::Named(database) => name.database.clone_from(database),
                DefaultDatabase::Missing => bail!(
                    "the source's URL names no database; end it with one, or write `database.{}`",
                    name.name
                ),
            }
        }
        Ok(Self {
            is_exact,
            database: WildMatch::new(&name.database),
            name: WildMatch::new(&name.name),
            qualified_name: name,
            lookup_columns: Vec::new(),
            needs_collations: false,
            location,
        })
    }

    /// Whether `table` matches the pattern. A wildcard does not match a derived table, or a sink's `_rowmill` metadata tables.
    pub fn matches(&self, table: &TableName) -> bool {
        if is_derived(table) {
            return self.qualified_name == *table;
        }
        self.name.matches(&table.name)
            && (self.qualified_name.database.is_empty() || self.database.matches(&table.database))
            && (self.is_exact || !table.name.starts_with("_rowmill"))
    }

    /// Whether the pattern has no wildcard.
    pub fn is_exact(&self) -> bool {
        self.is_exact
    }

    /// The database part, if it has a wildcard.
    pub fn get_database_pattern(&self) -> Option<&str> {
        Some(self.qualified_name.database.as_str()).filter(|database| database.contains(WILDCARDS))
    }

    /// Builds the error message for a route with lookups whose own `table` has no key.
    pub fn describe_missing_key(&self, table: &TableName) -> String {
        format!(
            "{}: the route looks rows up, but {table} has no key that identifies the rows to re-evaluate\n  fix: give it a primary key",
            self.location
        )
    }
}

#[derive(Clone)]
pub struct RouteSettings {
    /// Identifies the route in the state directory.
    pub name: String,
    pub tables: TablePattern,
    pub sink: SinkIndex,
    /// The default target. `None` uses the source table's name.
    pub target: Option<String>,
    /// Whether a change to the route starts a refresh.
    pub refreshes_on_change: bool,
    /// The table that the route's records contribute to, if the route is a feeder. A feeder does not write to `sink`.
    pub derived_table: Option<Arc<DerivedTable>>,
    /// The name of the query's route, if this is that route or one of its feeders.
    pub owner: Option<String>,
    /// The table that a changelog's events name, if that is not the table that the route reads.
    pub event_table: Option<TableName>,
}

impl RouteSettings {
    /// Returns the name under which the route is reported: a feeder has the name of its owner.
    pub fn get_display_name(&self) -> &String {
        self.owner.as_ref().unwrap_or(&self.name)
    }

    #[inline]
    pub fn is_feeder(&self) -> bool {
        self.derived_table.is_some()
    }

    pub fn get_derived_table_name(&self) -> Option<&TableName> {
        self.derived_table.as_ref().map(|derived| &derived.table.name)
    }

    pub fn reads_derived_table(&self) -> bool {
        is_derived(&self.tables.qualified_name)
    }
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// A subscription with more parked rows than this pauses.
    pub parked_rows: usize,
    /// The source is not read while the backlog has at least this many bytes.
    pub outbox_bytes: u64,
    /// The maximum size of one route's plugin state.
    pub state_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { parked_rows: 1000, outbox_bytes: 10 << 30, state_bytes: 64 << 30 }
    }
}
