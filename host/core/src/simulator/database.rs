//! A model of the source database. Every value is an integer.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use crate::record::{Column, DataType, ForeignKey, Table, TableName, Value};

pub const DATABASE_NAME: &str = "shop";

/// Every table starts with these columns. In `Child`, `GROUP` refers to a row of `Parent`.
pub const COLUMN_NAMES: [&str; 3] = ["id", "group", "value"];
pub const ID: usize = 0;
pub const GROUP: usize = 1;
pub const VALUE: usize = 2;

pub type Row = Vec<i64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TableId {
    Parent,
    Child,
    /// A table without a key.
    Keyless,
    /// A table whose rows are inserted, and may be purged, but are never updated.
    Readings,
}

impl TableId {
    pub const ALL: [Self; 4] = [Self::Parent, Self::Child, Self::Keyless, Self::Readings];

    pub fn get_name(self) -> TableName {
        TableName::new(DATABASE_NAME, format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone)]
pub struct ModelTable {
    pub schema: Arc<Table>,
    /// The rows, in ascending order.
    pub rows: Rc<Vec<Row>>,
}

pub type Tables = BTreeMap<TableId, ModelTable>;

#[derive(Clone, Debug)]
pub enum LogEvent {
    Change {
        before: Option<Row>,
        after: Option<Row>,
        /// Whether the source sends only the column `ID`.
        is_partial: bool,
    },
    /// A column was added or renamed, or the key has changed.
    Altered,
    /// Another table was renamed to this name.
    #[cfg(test)]
    Replaced,
    Truncated,
    Dropped,
    Created,
    /// Rows have changed without events.
    Gap,
}

pub struct LogEntry {
    pub table: TableId,
    pub event: LogEvent,
    pub tables_after: Tables,
}

/// The unlogged action on the child rows when their parent row is deleted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnDelete {
    /// There is no foreign key.
    Nothing,
    Cascade,
    /// Sets the children's group to `NULL_GROUP`.
    SetNull,
}

const NULL_GROUP: i64 = -1;

pub struct Database {
    pub tables: Tables,
    /// The change log. A position is the number of preceding entries.
    pub log: Vec<LogEntry>,
    /// Whether changes are logged without their non-key columns, as with `binlog_row_image = MINIMAL`.
    pub logs_partial_images: bool,
    /// Whether a snapshot of a keyless table is inexact, and has only one of several equal rows.
    pub undercounts_duplicates: bool,
    initial_tables: Tables,
    on_delete: OnDelete,
}

pub fn pack_row(row: &[i64]) -> Vec<u8> {
    let mut image = Vec::new();
    for &value in row {
        Value::Int(value).pack(&mut image);
    }
    image
}

impl Database {
    pub fn new(on_delete: OnDelete) -> Self {
        let mut database = Self {
            tables: Tables::new(),
            log: Vec::new(),
            logs_partial_images: false,
            undercounts_duplicates: false,
            initial_tables: Tables::new(),
            on_delete,
        };
        for table in TableId::ALL {
            database.tables.insert(
                table,
                ModelTable { schema: database.make_schema(table, COLUMN_NAMES.len()), rows: Rc::default() },
            );
        }
        database.initial_tables = database.tables.clone();
        database
    }

    fn make_schema(&self, table: TableId, column_count: usize) -> Arc<Table> {
        let make_column = |index: usize| Column {
            name: COLUMN_NAMES.get(index).map_or_else(|| format!("extra{index}"), |name| (*name).to_owned()),
            data_type: DataType::from_value(Value::Int(0)),
            text_properties: None,
        };
        let key = if table == TableId::Keyless { Vec::new() } else { vec![ID] };
        let mut foreign_keys = Vec::new();
        if table == TableId::Child && self.on_delete != OnDelete::Nothing {
            foreign_keys.push(ForeignKey {
                column_indexes: vec![GROUP],
                parent: TableId::Parent.get_name(),
                parent_columns: vec![COLUMN_NAMES[ID].to_owned()],
                cascades_on_delete: true,
                cascades_on_update: false,
            });
        }
        Arc::new(
            Table::new(table.get_name(), (0..column_count).map(make_column).collect(), key, true)
                .with_foreign_keys(foreign_keys),
        )
    }

    pub fn get_tables_at(&self, position: usize) -> &Tables {
        position.checked_sub(1).map_or(&self.initial_tables, |index| &self.log[index].tables_after)
    }

    pub fn get_rows(&self, table: TableId) -> &[Row] {
        self.tables.get(&table).map_or(&[], |model| &model.rows)
    }

    pub fn find_row(&self, table: TableId, id: i64) -> Option<&Row> {
        self.get_rows(table).iter().find(|row| row[ID] == id)
    }

    fn edit_rows(&mut self, table: TableId, edit: impl FnOnce(&mut Vec<Row>)) {
        if let Some(model) = self.tables.get_mut(&table) {
            let rows = Rc::make_mut(&mut model.rows);
            edit(rows);
            rows.sort();
        }
    }

    fn append_to_log(&mut self, table: TableId, event: LogEvent) {
        self.log.push(LogEntry { table, event, tables_after: self.tables.clone() });
    }

    /// Replaces one row with the id `old_id`, if there is one, with a row that starts with `new_values`. Does nothing
    /// if the write would violate a constraint, such as a unique key.
    pub fn write_row(&mut self, table: TableId, old_id: Option<i64>, new_values: Option<[i64; 3]>) {
        let Some(column_count) = self.tables.get(&table).map(|model| model.schema.columns.len()) else {
            return;
        };
        let before = old_id.and_then(|id| self.find_row(table, id)).cloned();
        let after: Option<Row> = new_values
            .map(|values| values.into_iter().chain(std::iter::repeat(0)).take(column_count).collect());
        if before == after
            || after.as_ref().is_some_and(|row| self.violates_constraint(table, before.as_ref(), row))
        {
            return;
        }
        self.edit_rows(table, |rows| {
            if let Some(index) = rows.iter().position(|row| Some(row) == before.as_ref()) {
                rows.remove(index);
            }
            rows.extend(after.clone());
        });
        if let (TableId::Parent, Some(parent), None) = (table, &before, &after) {
            self.cascade_delete(parent[ID]);
        }
        self.append_to_log(table, LogEvent::Change { before, after, is_partial: self.logs_partial_images });
    }

    fn cascade_delete(&mut self, parent_id: i64) {
        match self.on_delete {
            OnDelete::Nothing => {}
            OnDelete::Cascade => {
                self.edit_rows(TableId::Child, |rows| rows.retain(|child| child[GROUP] != parent_id))
            }
            OnDelete::SetNull => self.edit_rows(TableId::Child, |rows| {
                for child in rows.iter_mut().filter(|child| child[GROUP] == parent_id) {
                    child[GROUP] = NULL_GROUP;
                }
            }),
        }
    }

    fn violates_constraint(&self, table: TableId, before: Option<&Row>, after: &Row) -> bool {
        let has_new_id = before.is_none_or(|before| before[ID] != after[ID]);
        let is_duplicate =
            table != TableId::Keyless && has_new_id && self.find_row(table, after[ID]).is_some();
        let breaks_foreign_key = match table {
            TableId::Parent => has_new_id && before.is_some(),
            TableId::Child => self.find_row(TableId::Parent, after[GROUP]).is_none(),
            TableId::Keyless | TableId::Readings => false,
        };
        is_duplicate || (self.on_delete != OnDelete::Nothing && breaks_foreign_key)
    }

    pub fn add_column(&mut self, table: TableId, default_value: i64) {
        let Some(model) = self.tables.get(&table).cloned() else { return };
        let columns = self.make_schema(table, model.schema.columns.len() + 1).columns.clone();
        let schema = Table::new(table.get_name(), columns, model.schema.key_column_indexes.clone(), true)
            .with_foreign_keys(model.schema.foreign_keys.clone());
        self.tables.insert(table, ModelTable { schema: Arc::new(schema), ..model });
        self.edit_rows(table, |rows| rows.iter_mut().for_each(|row| row.push(default_value)));
        self.append_to_log(table, LogEvent::Altered);
    }

    /// Changes the key of `table`. Used for `TableId::Readings`, whose ids are unique under any key.
    pub fn change_key(&mut self, table: TableId, key: Vec<usize>) {
        let Some(model) = self.tables.get_mut(&table) else { return };
        model.schema = Arc::new(Table::new(table.get_name(), model.schema.columns.clone(), key, true));
        self.append_to_log(table, LogEvent::Altered);
    }

    pub fn truncate(&mut self, table: TableId) {
        if self.tables.contains_key(&table) {
            self.edit_rows(table, Vec::clear);
            self.append_to_log(table, LogEvent::Truncated);
        }
    }

    pub fn drop_table(&mut self, table: TableId) {
        if self.tables.remove(&table).is_some() {
            self.append_to_log(table, LogEvent::Dropped);
        }
    }

    /// Gives `model` the name of `table`, as `RENAME TABLE` does.
    #[cfg(test)]
    pub fn replace_table(&mut self, table: TableId, model: ModelTable) {
        self.tables.insert(table, model);
        self.append_to_log(table, LogEvent::Replaced);
    }

    #[cfg(test)]
    pub fn rename_column(&mut self, table: TableId, column_index: usize, name: &str) {
        let Some(model) = self.tables.get_mut(&table) else { return };
        let mut columns = model.schema.columns.clone();
        name.clone_into(&mut columns[column_index].name);
        let schema = Table::new(table.get_name(), columns, model.schema.key_column_indexes.clone(), true);
        model.schema = Arc::new(schema.with_foreign_keys(model.schema.foreign_keys.clone()));
        self.append_to_log(table, LogEvent::Altered);
    }

    pub fn create_missing_tables(&mut self) {
        for table in TableId::ALL {
            if !self.tables.contains_key(&table) {
                self.tables.insert(
                    table,
                    ModelTable { schema: self.make_schema(table, COLUMN_NAMES.len()), rows: Rc::default() },
                );
                self.append_to_log(table, LogEvent::Created);
            }
        }
    }

    /// Replaces the events of the changes that `write` makes to `table` by one `LogEvent::Gap`.
    pub fn write_without_events(&mut self, table: TableId, write: impl FnOnce(&mut Self)) {
        let position = self.log.len();
        write(self);
        if self.log.len() > position {
            self.log.truncate(position);
            self.append_to_log(table, LogEvent::Gap);
        }
    }
}
