//! A source table's columns, key and foreign keys, as the server describes them.

use anyhow::{Result, bail};
use mysql_async::Row;
use rowmill_core::record::{DataType, ForeignKey, TableName, Value};
use serde::{Deserialize, Serialize};

use super::session::{Session, get_text};
use super::statement::StatementParser;
use super::tokens::{Token, tokenize};
use crate::sql::{self, ColumnDescription, TableDescription};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub columns: Vec<ColumnDescription>,
    pub key: Vec<usize>,
    pub foreign_keys: Vec<ForeignKey>,
    /// Whether DDL ahead of the stream has dropped a constraint, so that `foreign_keys` may be incomplete.
    pub may_lack_foreign_keys: bool,
    /// Whether the table has cascading foreign keys, which `foreign_keys` omits because the server logs their effects.
    pub has_logged_cascades: bool,
}

/// Selects the foreign keys that a definition includes.
#[derive(Clone, Copy, PartialEq)]
pub enum ForeignKeyFilter {
    None,
    /// Foreign keys with a CASCADE or SET NULL action.
    Cascading,
    All,
}

impl Definition {
    /// Reads the current definition. Returns `None` if the table does not exist.
    pub async fn read(
        session: &mut Session,
        name: &TableName,
        filter: ForeignKeyFilter,
    ) -> Result<Option<Self>> {
        // SHOW CREATE TABLE waits for DDL that is already logged but still holds its metadata lock.
        let create_statement = match session
            .query::<Row>(&format!("SHOW CREATE TABLE {}", sql::quote_table(name)))
            .await
        {
            Err(error) if matches!(sql::get_server_error_code(&error), Some(1049 | 1146)) => return Ok(None),
            Err(error) if matches!(sql::get_server_error_code(&error), Some(1044 | 1142)) => {
                bail!(
                    "the source's user is not permitted to read {name}\n  fix: GRANT SELECT ON {} TO that user;",
                    sql::quote_table(name)
                )
            }
            result => result?.first().map(|row| get_text(row, 1)).unwrap_or_default(),
        };
        let Some(described) =
            sql::run_with_timeout(session.server.timeout, sql::describe_table(&mut session.connection, name))
                .await?
        else {
            return Ok(None);
        };
        if let Some(column) = described.columns.iter().find(|column| column.kind == DataType::Unknown) {
            bail!(
                "rowmill cannot read {name}: its column `{}` has the type {}",
                column.name,
                column.data_type
            );
        }
        let tokens: Vec<Token> = tokenize(&create_statement, true).collect();
        if tokens.windows(3).any(|tokens| {
            tokens[0].is_keyword("WITH")
                && tokens[1].is_keyword("SYSTEM")
                && tokens[2].is_keyword("VERSIONING")
        }) {
            bail!(
                "rowmill cannot read {name}: it is system-versioned, and its binlog mixes old rows with current ones"
            );
        }
        let is_row_identifier = |key: &&sql::UniqueKey| {
            key.is_primary
                || (key.covers_full_columns()
                    && key.columns.iter().all(|&column| !described.columns[column].nullable))
        };
        let key = described
            .unique_keys
            .iter()
            .find(is_row_identifier)
            .map(|key| key.columns.clone())
            .unwrap_or_default();
        let mut foreign_keys = parse_foreign_keys(&tokens, name, &described);
        foreign_keys.retain(|foreign_key| {
            filter == ForeignKeyFilter::All
                || foreign_key.cascades_on_delete
                || foreign_key.cascades_on_update
        });
        let has_logged_cascades = filter == ForeignKeyFilter::None && !foreign_keys.is_empty();
        if filter == ForeignKeyFilter::None {
            foreign_keys.clear();
        }
        Ok(Some(Self {
            columns: described.columns,
            key,
            foreign_keys,
            may_lack_foreign_keys: false,
            has_logged_cascades,
        }))
    }

    /// Returns the columns whose values and text representation are preserved by the change from `old`.
    pub fn find_unchanged_columns(&self, old: &Self) -> Vec<String> {
        let is_unchanged = |new: &&ColumnDescription| {
            old.columns.iter().any(|old| old.name == new.name && keeps_values(old, new))
        };
        // A generated column is recomputed under the session settings of the ALTER statement.
        let unchanged = self.columns.iter().filter(is_unchanged).filter(|column| column.generated.is_none());
        unchanged.map(|column| column.name.clone()).collect()
    }

    pub fn has_generated_columns(&self) -> bool {
        self.columns.iter().any(|column| column.generated.is_some())
    }

    /// Whether a generated column depends on the session's time zone, padding or precision settings.
    pub fn has_session_dependent_columns(&self) -> bool {
        const SESSION_DEPENDENT_WORDS: [&str; 5] = ["/", "unix", "week", "name(", "format"];
        let is_session_dependent = |expression: &String| {
            let expression = expression.to_lowercase();
            let mut operands = self
                .columns
                .iter()
                .filter(|column| ["timestamp", "char"].contains(&column.data_type.as_str()));
            SESSION_DEPENDENT_WORDS.iter().any(|word| expression.contains(word))
                || operands.any(|column| expression.contains(&column.name.to_lowercase()))
        };
        self.columns.iter().filter_map(|column| column.generated.as_ref()).any(is_session_dependent)
    }

    pub fn has_same_key(&self, old: &Self) -> bool {
        self.iter_key_columns().eq(old.iter_key_columns())
    }

    /// Iterates over the name and collation of each key column.
    fn iter_key_columns(&self) -> impl Iterator<Item = (&String, &Option<String>)> {
        self.key.iter().map(|&index| (&self.columns[index].name, &self.columns[index].collation))
    }

    /// Whether text and ENUM members still compare as they did under `old`.
    pub fn has_same_comparison_rules(&self, old: &Self) -> bool {
        self.columns.iter().all(|new| {
            let mut same_name_columns = old.columns.iter().filter(|old| old.name == new.name);
            same_name_columns.all(|old| old.collation == new.collation && new.labels.starts_with(&old.labels))
        })
    }

    /// Counts the trailing hidden columns: one for each expression in an index, or on MariaDB one for each
    /// unique hash index.
    pub async fn count_hidden_columns(session: &mut Session, name: &TableName) -> Result<usize> {
        let database = sql::format_literal(Value::Text(&name.database));
        let table = sql::format_literal(Value::Text(&name.name));
        let (count_argument, condition) = if session.is_mariadb {
            ("DISTINCT INDEX_NAME", "NON_UNIQUE = 0 AND INDEX_TYPE = 'HASH'")
        } else {
            ("*", "COLUMN_NAME IS NULL")
        };
        let select = format!(
            "SELECT COUNT({count_argument}) FROM information_schema.STATISTICS WHERE TABLE_SCHEMA = {database} AND TABLE_NAME = {table} AND {condition}"
        );
        Ok(session.query(&select).await?.pop().unwrap_or(0))
    }

    /// Whether any ENUM or SET label is lossy. Such members can be reordered without a visible definition change.
    pub fn has_ambiguous_labels(&self) -> bool {
        self.columns
            .iter()
            .flat_map(|column| &column.labels)
            .any(|label| ColumnDescription::is_lossy_label(label))
    }

    pub fn has_same_columns(&self, other: &Self) -> bool {
        self.columns == other.columns
    }
}

/// Returns true only for changes that are known to preserve every value, even without strict mode.
fn keeps_values(old: &ColumnDescription, new: &ColumnDescription) -> bool {
    let is_unsigned = |column: &ColumnDescription| column.full_type.contains("unsigned");
    let is_same_charset = old.charset == new.charset;
    // The length of a TEXT type is in bytes. That of a CHAR or VARCHAR is in characters of up to four bytes.
    let get_max_bytes = |column: &ColumnDescription, length: u32| {
        u64::from(length) * if column.data_type.ends_with("char") { 4 } else { 1 }
    };
    let is_wider = match (old.kind, new.kind, new.data_type.as_str()) {
        _ if old.full_type == new.full_type && is_same_charset => old.kind == new.kind,
        (
            DataType::Int { bytes: old_bytes, unsigned: was_unsigned },
            DataType::Int { bytes, unsigned },
            _,
        ) => old_bytes <= bytes && was_unsigned == unsigned,
        (
            DataType::Decimal { precision: old_precision, scale: old_scale },
            DataType::Decimal { precision, scale },
            _,
        ) => old_precision <= precision && old_scale == scale && (is_unsigned(old) || !is_unsigned(new)),
        // MariaDB's UUID and INET types have no character set, and normalize their text.
        (DataType::Text { .. }, DataType::Text { .. }, _)
            if old.charset.is_none() || new.charset.is_none() =>
        {
            false
        }
        (DataType::Text { .. } | DataType::Enum { .. } | DataType::Set, ..)
            if !is_same_charset && !is_subset_of_utf8mb4(old, new) =>
        {
            false
        }
        // CHAR drops trailing spaces, and BINARY adds zeros.
        (DataType::Text { characters: old_length }, DataType::Text { characters }, "char") => {
            old.data_type == "char" && old_length <= characters
        }
        // Under PAD_CHAR_TO_FULL_LENGTH the padding becomes part of the value.
        (DataType::Text { .. }, DataType::Text { .. }, _) if old.data_type == "char" => false,
        (DataType::Text { characters: old_length }, DataType::Text { characters }, "varchar") => {
            old_length <= characters
        }
        (DataType::Text { characters: old_length }, DataType::Text { characters: bytes }, _) => {
            let growth_factor = if is_same_charset || old.data_type.ends_with("char") { 1 } else { 3 };
            bytes == u32::MAX || get_max_bytes(old, old_length) * growth_factor <= u64::from(bytes)
        }
        (DataType::Bytes { length: old_length }, DataType::Bytes { length }, data_type) => {
            data_type != "binary" && old_length <= length
        }
        // Values are converted by label, but a numeric label can be interpreted as an index.
        (DataType::Enum { .. }, DataType::Enum { .. }, _) => {
            old.collation == new.collation
                && old.labels.iter().all(|label| new.labels.contains(label))
                && (new.labels.starts_with(&old.labels)
                    || new.labels.iter().all(|label| label.parse::<u32>().is_err()))
        }
        (DataType::Set, DataType::Set, _) => {
            old.collation == new.collation && new.labels.starts_with(&old.labels)
        }
        _ => false,
    };
    is_wider
        && (new.nullable || !old.nullable)
        && old.generated == new.generated
        && (old.auto_increment || !new.auto_increment)
}

/// Whether `new` is utf8mb4, and every byte sequence in the character set of `old` converts to it.
fn is_subset_of_utf8mb4(old: &ColumnDescription, new: &ColumnDescription) -> bool {
    new.charset.as_deref() == Some("utf8mb4")
        && matches!(old.charset.as_deref(), Some("utf8" | "utf8mb3" | "latin1"))
}

/// Parses the output of SHOW CREATE TABLE, because some servers hide foreign keys in `information_schema`
/// from a user who has only SELECT.
fn parse_foreign_keys(tokens: &[Token], table: &TableName, described: &TableDescription) -> Vec<ForeignKey> {
    let parse_column_list = |parser: &mut StatementParser<'_>| {
        let list_end = parser.tokens.iter().position(|token| *token == Token::Punctuation(')'))?;
        let (list, rest) = parser.tokens.split_at(list_end);
        parser.tokens = &rest[1..];
        Some(list.iter().filter_map(Token::as_identifier).map(str::to_owned).collect::<Vec<String>>())
    };
    let parse_foreign_key = |tokens: &[Token]| {
        let mut parser = StatementParser { tokens, database: &table.database };
        if !parser.consume_keywords(&["KEY"]) {
            return None;
        }
        let column_names = parse_column_list(&mut parser)?;
        let columns =
            column_names.iter().map(|name| described.find_column_index(name)).collect::<Option<_>>()?;
        if !parser.consume_keywords(&["REFERENCES"]) {
            return None;
        }
        let parent = parser.parse_table_name()?;
        let parent_columns = parse_column_list(&mut parser)?;
        let actions = parser.tokens.split(|token| matches!(token, Token::Punctuation(_))).next()?;
        let has_action = |event: &str| {
            actions
                .windows(2)
                .any(|pair| pair[0].is_keyword(event) && pair[1].is_any_keyword(&["CASCADE", "SET"]))
        };
        Some(ForeignKey {
            column_indexes: columns,
            parent,
            parent_columns,
            cascades_on_delete: has_action("DELETE"),
            cascades_on_update: has_action("UPDATE"),
        })
    };
    tokens.split(|token| token.is_keyword("FOREIGN")).skip(1).filter_map(parse_foreign_key).collect()
}
