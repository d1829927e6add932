//! A table's definition, with the codecs that decode its rows.

use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, Result};
use foldhash::HashMap;
use rowmill_core::record::{Collation, Column, DataType, Table, TableName, TextProperties};
use rowmill_core::settings::TablePattern;
use rowmill_core::source::SourceState;

use super::decode::{Charset, CodePage, Codec};
use super::definition::Definition;
use super::event::Query;
use super::session::Session;
use super::statement::{DdlEffect, Statement};
use crate::sql;

const COLLATION_KEY_PREFIX: &str = "collation/";

pub struct Schema {
    pub definition: Definition,
    pub table: Arc<Table>,
    pub codecs: Vec<Codec>,
}

/// Caches the character sets and collations that were fetched from the server.
#[derive(Default)]
pub struct CharsetCache {
    charsets: HashMap<String, Charset>,
    collations: HashMap<String, Arc<Collation>>,
    /// The state key and serialized value of each collation that has not yet been added to a batch.
    pub unsaved_collations: Vec<(String, Vec<u8>)>,
}

impl CharsetCache {
    pub fn load_collations(&mut self, source_state: &SourceState) -> Result<()> {
        for (_, bytes) in source_state.iter().filter(|(key, _)| key.starts_with(COLLATION_KEY_PREFIX)) {
            let collation: Arc<Collation> = postcard::from_bytes(bytes)?;
            self.collations.insert(collation.name.clone(), collation);
        }
        Ok(())
    }

    /// Builds a table's schema, with collation weights if a matching pattern in `patterns` needs them.
    pub async fn build_schema(
        &mut self,
        session: &mut Session,
        name: &TableName,
        definition: Definition,
        patterns: &[TablePattern],
    ) -> Result<Arc<Schema>> {
        let mut codecs = Vec::new();
        for column in &definition.columns {
            let charset = match column.charset.as_deref() {
                Some(charset) if charset != "binary" && matches!(column.kind, DataType::Text { .. }) => {
                    Some(self.get_charset(session, charset).await?)
                }
                _ => None,
            };
            let mut codec = Codec::new(column.clone(), charset);
            if column.data_type == "json" && session.connection.server_version().0 < 8 {
                codec.omits_double_fraction =
                    session.query::<String>("SELECT CAST(1e0 AS JSON)").await? == ["1"];
            }
            codecs.push(codec);
        }
        let needs_collations =
            patterns.iter().any(|pattern| pattern.needs_collations && pattern.matches(name));
        let mut columns = Vec::new();
        for column in &definition.columns {
            let mut text = None;
            if matches!(column.kind, DataType::Text { .. } | DataType::Enum { .. } | DataType::Set)
                && let Some(charset) = &column.charset
                && let Some(collation_name) = &column.collation
            {
                let collation = if needs_collations {
                    Some(self.get_collation(session, charset, collation_name).await?)
                } else {
                    None
                };
                let properties = TextProperties {
                    collation_name: Some(collation_name.clone()),
                    collation,
                    labels: column.labels.clone(),
                    ..session.get_text_properties()
                };
                text = Some(properties.intern());
            } else if column.get_float_scale().is_some() || column.get_zero_fill_width().is_some() {
                let properties = TextProperties {
                    float_scale: column.get_float_scale(),
                    zero_fill_width: column.get_zero_fill_width(),
                    ..TextProperties::default()
                };
                text = Some(properties.intern());
            } else if column.kind == DataType::Year {
                text = Some(
                    TextProperties {
                        expands_years_in_lists: session.is_mariadb,
                        ..TextProperties::default()
                    }
                    .intern(),
                );
            }
            columns.push(Column { name: column.name.clone(), data_type: column.kind, text_properties: text });
        }
        let table = Table::new(name.clone(), columns, definition.key.clone(), true)
            .with_foreign_keys(definition.foreign_keys.clone());
        Ok(Arc::new(Schema { table: Arc::new(table), definition, codecs }))
    }

    pub async fn get_collation(
        &mut self,
        session: &mut Session,
        charset: &str,
        name: &str,
    ) -> Result<Arc<Collation>> {
        if let Some(cached) = self.collations.get(name) {
            return Ok(Arc::clone(cached));
        }
        let collation = super::collation_cache::read_collation(session, charset, name).await;
        let collation = Arc::new(collation.with_context(|| format!("cannot fetch the collation {name}"))?);
        self.unsaved_collations
            .push((format!("{COLLATION_KEY_PREFIX}{name}"), postcard::to_stdvec(&collation)?));
        self.collations.insert(name.to_owned(), Arc::clone(&collation));
        Ok(collation)
    }

    pub async fn parse_statement(&mut self, session: &mut Session, query: &Query<'_>) -> Result<Statement> {
        let mut charset = Charset::Utf8;
        if let Some(collation) = query.collation.filter(|_| !query.text.is_ascii()) {
            let name: Vec<String> = session
                .query(&format!(
                    "SELECT CHARACTER_SET_NAME FROM information_schema.COLLATIONS WHERE ID = {collation}"
                ))
                .await?;
            if let Some(name) = name.first().filter(|name| *name != "binary") {
                charset = self.get_charset(session, name).await?;
            }
        }
        let mut buffer = String::new();
        // A statement may contain binary strings, which are invalid in its character set.
        let sql = charset
            .decode(&query.text, &mut buffer)
            .map_or_else(|| String::from_utf8_lossy(&query.text), Into::into);
        Ok(match Statement::parse(&sql, &query.database, query.backslash_escapes) {
            Statement::Ddl(
                tables,
                DdlEffect::CopiesRows | DdlEffect::DropsForeignKey | DdlEffect::ChangesColumns,
            ) if query.zeroes_dates => Statement::Ddl(tables, DdlEffect::ChangesRows),
            statement => statement,
        })
    }

    async fn get_charset(&mut self, session: &mut Session, name: &str) -> Result<Charset> {
        if let Some(cached) = Charset::from_unicode_name(name).or_else(|| self.charsets.get(name).cloned()) {
            return Ok(cached);
        }
        let code_page = fetch_code_page(session, name)
            .await
            .with_context(|| format!("cannot fetch the character set {name}"))?;
        Ok(self.charsets.entry(name.to_owned()).or_insert(Charset::Legacy(Arc::new(code_page))).clone())
    }
}

/// Builds a code page by converting every possible single-character byte sequence on the server.
async fn fetch_code_page(session: &mut Session, name: &str) -> Result<CodePage> {
    // The range of each byte, for sequences of one to four bytes.
    const SEQUENCE_RANGES: [&[RangeInclusive<u8>]; 4] = [
        &[0..=0xFF],
        &[0x80..=0xFF, 0x30..=0xFF],
        &[0x8F..=0x8F, 0xA1..=0xFE, 0xA1..=0xFE],
        &[0x81..=0x84, 0x30..=0x39, 0x81..=0xFE, 0x30..=0x39],
    ];
    let quoted_name = sql::quote_identifier(name);
    let name_literal = sql::format_literal(rowmill_core::record::Value::Text(name));
    let max_lengths = session
        .query(&format!(
            "SELECT MAXLEN FROM information_schema.CHARACTER_SETS WHERE CHARACTER_SET_NAME = {name_literal}"
        ))
        .await?;
    let max_length = max_lengths.first().copied().unwrap_or(1);
    let mut rows = Vec::new();
    for byte_ranges in SEQUENCE_RANGES.iter().take(max_length) {
        let mut tables = Vec::new();
        let mut columns = Vec::new();
        for (index, range) in byte_ranges.iter().enumerate() {
            let selects: Vec<String> =
                range.clone().map(|byte| format!("SELECT '{byte:02X}' AS h")).collect();
            tables.push(format!("({}) b{index}", selects.join(" UNION ALL ")));
            columns.push(format!("b{index}.h"));
        }
        let tables = tables.join(",");
        let hex_digits = format!("CONCAT({})", columns.join(","));
        let character = format!("CONVERT(UNHEX({hex_digits}) USING {quoted_name})");
        let select = format!(
            "SELECT UNHEX({hex_digits}), CONVERT({character} USING utf8mb4) FROM {tables} WHERE HEX({character}) = {hex_digits} AND CHAR_LENGTH({character}) = 1"
        );
        rows.extend(session.query::<(Vec<u8>, Vec<u8>)>(&select).await?);
    }
    let mappings = rows.into_iter().filter_map(|(bytes, utf8_bytes)| {
        let character = std::str::from_utf8(&utf8_bytes).ok()?.chars().next()?;
        Some((bytes, character))
    });
    Ok(CodePage::new(name, mappings))
}
