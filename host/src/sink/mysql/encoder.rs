//! Encodes a record as a row body: each field's index in the target's schema, and its value.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mysql_async::Conn;
use rowmill_core::catalog::Target;
use rowmill_core::record::schema::{TargetSchema, find_index, widen_columns_for_record};
use rowmill_core::record::{Record, TableName, Value, unpack_values};
use rowmill_core::sink::Encoder;

use super::descriptions::TableDescriptions;
use super::{key, surrogate_key};
use crate::source::SourceTables;
use crate::sql;

pub(super) const SCRIPTS_UNSUPPORTED: &str =
    "`partial`, `nested` and other scripts need an elasticsearch sink";

pub struct RowEncoder {
    pub descriptions: Arc<TableDescriptions>,
}

pub(super) async fn check_replication_loop(
    connection: &mut Conn,
    table: &TableName,
    source_tables: &SourceTables,
) -> Result<()> {
    ensure!(
        !source_tables.includes(&sql::query_server_identity(connection).await?, table),
        "{table} is both a source table and a target on the same server, so every write would cause a replication loop; \
         give the route another `target`, or the sink another database"
    );
    Ok(())
}

/// Decodes `body` into field indexes and values.
pub fn read_body(body: &[u8]) -> impl Iterator<Item = (usize, Value<'_>)> {
    let mut field_index = 0;
    let mut values = unpack_values(&body[1..]);
    let is_sequential = body[0] == SEQUENTIAL_FORMAT;
    std::iter::from_fn(move || {
        if !is_sequential && let Value::Uint(explicit_index) = values.next()? {
            field_index = usize::try_from(explicit_index).ok()?;
        }
        field_index += 1;
        Some((field_index - 1, values.next()?))
    })
}

/// The format tag of a body whose values belong to fields 0, 1, 2 and so on.
const SEQUENTIAL_FORMAT: u8 = 0;
/// The format tag of a body in which each value is preceded by its field index.
const INDEXED_FORMAT: u8 = 1;

impl Encoder for RowEncoder {
    fn normalize_target_name(&self, name: &str) -> Result<String> {
        ensure!(
            (1..=64).contains(&name.chars().count())
                && !name.ends_with(' ')
                && !name.contains(|character: char| character.is_control() || character > '\u{ffff}'),
            "`{}` is not a valid table name; set a `target` of 1 to 64 printable characters up to U+FFFF, without a trailing space",
            name.escape_debug()
        );
        Ok(name.to_owned())
    }

    fn prefetch_key(&self, target: &str) {
        self.descriptions.request(target);
    }

    fn choose_key(&self, target: &str, record: &Record) -> Result<Option<Vec<String>>> {
        self.descriptions.choose_key(target, record)
    }

    fn is_key_pending(&self, target: &str) -> bool {
        self.descriptions.is_key_pending(target)
    }

    fn get_record_key_fields(&self, record: &Record) -> Option<Vec<String>> {
        Some(key::get_record_key_fields(record)?.into_iter().map(str::to_owned).collect())
    }

    fn is_key_unambiguous(&self, target: &Target, record: &Record, _: &[u8]) -> bool {
        record.is_keyed_by(&target.key)
    }

    fn learn_schema(&self, schema: &mut TargetSchema, key: &[String], record: &Record) -> Result<bool> {
        let is_widened = widen_columns_for_record(&mut schema.columns, record, key)?;
        let needs_surrogate_key =
            surrogate_key::has_valid_null_key(record, key) && surrogate_key::require(schema);
        Ok(is_widened || needs_surrogate_key)
    }

    fn write_address(
        &self,
        target: &Target,
        record: &Record,
        normalized_key: &mut Vec<u8>,
        exact_key: &mut Vec<u8>,
    ) -> Result<()> {
        ensure!(record.script.is_none(), SCRIPTS_UNSUPPORTED);
        if !surrogate_key::has_valid_null_key(record, &target.key) {
            key::check_not_null(&target.key, record)?;
        }
        key::write_address(&target.key, record, normalized_key, exact_key)
    }

    fn write_body(&self, target: &Target, record: &Record, output: &mut Vec<u8>) -> Result<()> {
        let mut schema_columns = target.schema.columns.iter();
        let is_sequential =
            record.fields.names().all(|name| schema_columns.next().is_some_and(|field| field.name == name));
        output.push(if is_sequential { SEQUENTIAL_FORMAT } else { INDEXED_FORMAT });
        let mut field_index = 0;
        for member in record.fields.iter() {
            if !is_sequential {
                field_index =
                    find_index(&target.schema.columns, field_index, |column| column.name == member.name)
                        .context("a field of the record is missing from the target's schema")?;
                Value::Uint(field_index as u64).pack(output);
            }
            member.pack_value(output);
        }
        Ok(())
    }
}
