//! Finds or creates a table. If rowmill created it, alters its columns and key to match the target's schema.

use std::time::Duration;

use anyhow::{Context, Error, Result};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;
use rowmill_core::catalog::Target;
use rowmill_core::record::{DataType, TableName};
use rowmill_core::sink::TargetInspection;
use tokio::time::error::Elapsed;

use super::column_definition::Storage;
use super::design::{ColumnDesign, TableDesign};
use super::{rekey, surrogate_key, to_sink_error};
use crate::sink::schema_backoff::SchemaBackoff;
use crate::sink::{SinkError, Urgency};
use crate::sql::{self, TableDescription, quote_identifier, quote_table};

/// The table comment that marks a table which rowmill created and may alter.
pub const MANAGED_TABLE_COMMENT: &str = "created by rowmill";

/// A key's collation must distinguish all values that the source does, including by trailing spaces.
pub const EXACT_COLLATIONS: [&str; 2] = ["utf8mb4_0900_bin", "utf8mb4_nopad_bin"];

const ROW_TOO_LARGE: u16 = 1118;

/// The ALTER errors caused by existing rows: a duplicate, a null, or a value that cannot be converted. 1071
/// means that the key is too long.
const DATA_ERRORS: [u16; 12] = [1048, 1062, 1071, 1138, 1264, 1265, 1292, 1366, 1406, 1416, 3140, 4025];

fn is_data_error(error: &Error) -> bool {
    sql::get_server_error_code(error).is_some_and(|code| DATA_ERRORS.contains(&code))
}

pub async fn describe(connection: &mut Conn, name: &TableName) -> Result<Option<TableDescription>> {
    let mut described = sql::describe_table(connection, name).await?;
    if let Some(described) = &mut described {
        rekey::hide_marker(described);
        surrogate_key::hide_surrogate_key(described);
    }
    Ok(described)
}

pub struct TablePreparer<'a> {
    pub connection: &'a mut Conn,
    pub name: &'a TableName,
    pub target: &'a Target,
    pub urgency: Urgency,
    pub timeout: Duration,
    pub backoff: &'a SchemaBackoff,
    pub inspection: TargetInspection,
}

impl TablePreparer<'_> {
    pub async fn prepare(
        mut self,
        existing: Option<TableDescription>,
    ) -> Result<(TargetInspection, TableDescription), SinkError> {
        let described = match existing {
            Some(described) if described.comment != MANAGED_TABLE_COMMENT => described,
            Some(described) => self.alter(described).await?,
            None => self.create().await.map_err(to_sink_error)?,
        };
        let select = format!("SELECT 1 FROM {} LIMIT 1", quote_table(self.name));
        let first_row = sql::run_with_timeout(self.timeout, async {
            Ok(self.connection.query_first::<u8, _>(select).await?)
        })
        .await;
        // The server has just responded, so a timeout means that the table is locked.
        let first_row = first_row.map_err(|error| {
            if error.is::<Elapsed>() { SinkError::Unavailable(error) } else { to_sink_error(error) }
        })?;
        let identity = described.create_time.clone();
        let is_created = Some(described.comment == MANAGED_TABLE_COMMENT);
        Ok((
            TargetInspection { identity, is_created, has_contents: first_row.is_some(), ..self.inspection },
            described,
        ))
    }

    async fn get_key_collation(&mut self) -> Result<String> {
        let select =
            "SELECT COLLATION_NAME FROM information_schema.COLLATIONS WHERE COLLATION_NAME IN (?, ?)";
        let collation =
            self.connection.exec_first(select, (EXACT_COLLATIONS[0], EXACT_COLLATIONS[1])).await?;
        Ok(collation.unwrap_or_else(|| "utf8mb4_bin".to_owned()))
    }

    async fn reload_description(&mut self) -> Result<TableDescription> {
        describe(self.connection, self.name)
            .await?
            .with_context(|| format!("the sink's user cannot see {}; grant it SELECT", self.name))
    }

    async fn create(&mut self) -> Result<TableDescription> {
        let collation = self.get_key_collation().await?;
        let table = quote_table(self.name);
        let design = TableDesign::new(self.target, None, &collation, false);
        let options = format!(
            "ENGINE = InnoDB ROW_FORMAT = DYNAMIC DEFAULT CHARSET = utf8mb4 COMMENT = '{MANAGED_TABLE_COMMENT}'"
        );
        self.run_ddl(|storage| {
            format!(
                "CREATE TABLE IF NOT EXISTS {table} ({}) {options}",
                design.get_create_clauses(storage).join(", ")
            )
        })
        .await?;
        tracing::info!(table = %self.name, "created the table");
        self.inspection.previous_identity = Some(String::new());
        let described = self.reload_description().await?;
        if !self.lacks_surrogate_key(&described) {
            return Ok(described);
        }
        self.add_surrogate_key(&described).await?;
        self.reload_description().await
    }

    fn lacks_surrogate_key(&self, described: &TableDescription) -> bool {
        surrogate_key::is_required(&self.target.schema) && !surrogate_key::is_present(described)
    }

    async fn add_surrogate_key(&mut self, described: &TableDescription) -> Result<()> {
        let clauses = rekey::build_surrogate_clauses(described).join(", ");
        let statement = format!("ALTER TABLE {} {clauses}", quote_table(self.name));
        self.connection.query_drop(&statement).await.with_context(|| format!("cannot run: {statement:.500}"))
    }

    /// Runs the statement with each `Storage` in turn, until it no longer fails with `ROW_TOO_LARGE`.
    async fn run_ddl(&mut self, make_statement: impl Fn(Storage) -> String) -> Result<()> {
        let mut result = Ok(());
        for (storage, disables_strict_mode) in [
            (Storage::Inline, false),
            (Storage::SourceCharset, false),
            (Storage::OffPage, false),
            (Storage::OffPage, true),
        ] {
            // Without `innodb_strict_mode`, the server checks the size of each actual row, not the maximum
            // row size.
            if disables_strict_mode && self.connection.query_drop("SET innodb_strict_mode = 0").await.is_err()
            {
                break;
            }
            let statement = make_statement(storage);
            result = self
                .connection
                .query_drop(&statement)
                .await
                .with_context(|| format!("cannot run: {statement:.500}"));
            if disables_strict_mode {
                self.connection.query_drop("SET innodb_strict_mode = DEFAULT").await?;
            }
            if result.as_ref().err().and_then(sql::get_server_error_code) != Some(ROW_TOO_LARGE) {
                break;
            }
        }
        result
    }

    async fn run_alter(&mut self, design: &TableDesign<'_>, key_change: Option<rekey::Method>) -> Result<()> {
        let table = quote_table(self.name);
        // Between BIT and text, the server would convert the bytes and not the number.
        for column in design.get_changed_columns() {
            let kinds = [column.existing.map_or(DataType::Unknown, |existing| existing.kind), column.kind];
            if kinds.iter().any(|kind| matches!(kind, DataType::Bit { .. }))
                && kinds.iter().any(|kind| matches!(kind, DataType::Text { .. } | DataType::Bytes { .. }))
            {
                let nullability = if column.existing.is_some_and(|existing| existing.nullable) {
                    "NULL"
                } else {
                    "NOT NULL"
                };
                self.connection
                    .query_drop(format!(
                        "ALTER TABLE {table} MODIFY {} BIGINT UNSIGNED {nullability}",
                        quote_identifier(&column.field.name)
                    ))
                    .await?;
            }
        }
        self.run_ddl(|storage| {
            format!("ALTER TABLE {table} {}", design.get_alter_clauses(storage, key_change).join(", "))
        })
        .await?;
        // A decimal key that was converted to text must equal its address, which has no trailing zeros.
        for column in
            design.get_changed_columns().filter(|column| self.target.key.contains(&column.field.name))
        {
            if let (Some(DataType::Decimal { scale: 1.., .. }), DataType::Text { .. }) =
                (column.existing.map(|existing| existing.kind), column.kind)
            {
                let name = quote_identifier(&column.field.name);
                self.connection
                    .query_drop(format!(
                        "UPDATE {table} SET {name} = TRIM(TRAILING '.' FROM TRIM(TRAILING '0' FROM {name}))"
                    ))
                    .await?;
            }
        }
        Ok(())
    }

    /// Fails with `LongOperation` if the urgency does not allow waiting for an ALTER.
    fn check_urgency(&self) -> Result<(), SinkError> {
        match self.urgency {
            Urgency::Immediate => Err(SinkError::LongOperation(format!("altering the table {}", self.name))),
            Urgency::Background => Ok(()),
        }
    }

    async fn record_alteration(
        &mut self,
        previous: &TableDescription,
    ) -> Result<TableDescription, SinkError> {
        tracing::info!(table = %self.name, "altered the table");
        self.inspection.previous_identity.get_or_insert_with(|| previous.create_time.clone());
        self.inspection.is_altered = true;
        self.reload_description().await.map_err(to_sink_error)
    }

    async fn alter(&mut self, mut described: TableDescription) -> Result<TableDescription, SinkError> {
        let collation = self.get_key_collation().await.map_err(to_sink_error)?;
        if self.lacks_surrogate_key(&described) {
            self.check_urgency()?;
            self.add_surrogate_key(&described).await.map_err(to_sink_error)?;
            described = self.record_alteration(&described).await?;
        }
        let target = self.target;
        let has_key = rekey::get_current_key(&described)
            .is_some_and(|key| rekey::is_key_of(&described, key, target.key.iter()));
        let mut design = TableDesign::new(target, Some(&described), &collation, false);
        let mut key_change = (target.is_rekeying && !has_key).then_some(rekey::Method::PrimaryKey);
        if key_change.is_some() || design.get_changed_columns().next().is_some() {
            self.check_urgency()?;
            let mut result = self.run_alter(&design, key_change).await;
            if result.as_ref().is_err_and(is_data_error) {
                key_change = key_change.map(|_| rekey::Method::UniqueKey);
                if key_change.is_none() {
                    design.widen_to_text();
                }
                result = self.run_alter(&design, key_change).await;
            }
            result.map_err(to_sink_error)?;
            described = self.record_alteration(&described).await?;
        }
        if !target.is_rekeying
            && described.find_column_index(rekey::MARKER_COLUMN).is_some()
            && self.finish_rekey(&described, &collation).await?
        {
            described = self.record_alteration(&described).await?;
        }
        if target.may_narrow_schema && self.narrow_columns(&described, &collation).await? {
            described = self.record_alteration(&described).await?;
        }
        Ok(described)
    }

    /// Whether the backoff for `change` has elapsed. If not, its last error is recorded in `inspection`.
    fn can_attempt_change(&mut self, change: &str) -> Result<bool, SinkError> {
        match self.backoff.get_problem(self.target.id, change) {
            Some(problem) => {
                self.inspection.schema_problem = Some(problem);
                Ok(false)
            }
            None => self.check_urgency().map(|()| true),
        }
    }

    /// Returns whether `change` was applied. If existing rows prevent it, the table stays in use unchanged.
    fn handle_change_result(&mut self, change: &str, result: Result<bool>) -> Result<bool, SinkError> {
        match result {
            Ok(true) => return Ok(true),
            Err(error) if !is_data_error(&error) => return Err(to_sink_error(error)),
            Ok(false) | Err(_) => {}
        }
        let problem = format!(
            "cannot {change} in {}: it has rows that do not fit\n  fix: find them with `rowmill verify`, and update or delete them",
            self.name
        );
        self.backoff.record_failure(self.target.id, change, &problem);
        self.inspection.schema_problem = Some(problem);
        Ok(false)
    }

    async fn narrow_columns(
        &mut self,
        described: &TableDescription,
        collation: &str,
    ) -> Result<bool, SinkError> {
        let design = TableDesign::new(self.target, Some(described), collation, true);
        let narrowed: Vec<&ColumnDesign<'_>> =
            design.get_changed_columns().filter(|column| column.is_narrowed).collect();
        let change = format!(
            "change the type of {}",
            sql::quote_identifiers(narrowed.iter().map(|column| &column.field.name))
        );
        if narrowed.is_empty() || !self.can_attempt_change(&change)? {
            return Ok(false);
        }
        let alteration = async {
            let conditions: Vec<String> = narrowed
                .iter()
                .filter_map(|column| get_rounding_condition(column))
                .chain(["FALSE".to_owned()])
                .collect();
            let select =
                format!("SELECT 1 FROM {} WHERE {} LIMIT 1", quote_table(self.name), conditions.join(" OR "));
            if self.connection.query_first::<u8, _>(select).await?.is_some() {
                return Ok(false);
            }
            self.run_alter(&design, None).await.map(|()| true)
        };
        let result = alteration.await;
        self.handle_change_result(&change, result)
    }

    async fn finish_rekey(
        &mut self,
        described: &TableDescription,
        collation: &str,
    ) -> Result<bool, SinkError> {
        let change = "change the primary key";
        let key_parts = TableDesign::new(self.target, Some(described), collation, false).get_key_parts();
        if !self.can_attempt_change(change)? {
            return Ok(false);
        }
        let alteration = async {
            let select = "SELECT DISTINCT INDEX_NAME FROM information_schema.STATISTICS WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?";
            let mut old_key_names: Vec<String> =
                self.connection.exec(select, (&self.name.database, &self.name.name)).await?;
            old_key_names.retain(|name| name.starts_with(rekey::OLD_KEY_PREFIX));
            let clauses = rekey::build_finish_clauses(described, &key_parts, &old_key_names).join(", ");
            self.connection.query_drop(format!("ALTER TABLE {} {clauses}", quote_table(self.name))).await?;
            Ok(true)
        };
        let result = alteration.await;
        self.handle_change_result(change, result)
    }
}

/// Returns an SQL condition that matches the rows whose value the new type would silently round.
fn get_rounding_condition(column: &ColumnDesign<'_>) -> Option<String> {
    let name = quote_identifier(&column.field.name);
    let (exact_type, rounded_type) = match column.kind {
        DataType::Date => ("DATETIME(6)".to_owned(), "DATE".to_owned()),
        DataType::DateTime { digits } | DataType::Timestamp { digits } => {
            ("DATETIME(6)".to_owned(), format!("DATETIME({digits})"))
        }
        DataType::Time { digits } => ("TIME(6)".to_owned(), format!("TIME({digits})")),
        kind => {
            let (_, scale) = kind.get_exact_digits()?;
            // Text such as `007` would lose its leading zeros.
            return Some(format!(
                "{name} <> CAST({name} AS DECIMAL(65, {scale})) OR CAST({name} AS CHAR) REGEXP '^([ +]|-?0[0-9])'"
            ));
        }
    };
    Some(format!("CAST({name} AS {exact_type}) <> CAST({name} AS {rounded_type})"))
}
