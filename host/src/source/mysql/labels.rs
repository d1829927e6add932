//! Fetches the ENUM and SET labels that a table's definition does not report correctly.
//!
//! The server describes tables in three-byte UTF-8, which replaces an emoji with a question mark. The
//! real label can only be selected from a row that contains the member.

use anyhow::{Context, Result};
use mysql_async::prelude::Queryable;
use rowmill_core::record::DataType;

use super::decode::UnknownLabel;
use super::schema::Schema;
use super::session::Session;
use crate::sql;

/// Stores the label in the column's codec. Returns false if no current row contains the member.
pub async fn fetch_label(
    session: &mut Session,
    schema: &Schema,
    UnknownLabel { column, index }: &UnknownLabel,
) -> Result<bool> {
    let codec = schema.codecs.iter().find(|codec| codec.column.name == *column);
    let codec = codec.with_context(|| format!("the column `{column}` no longer exists"))?;
    let quoted_name = sql::quote_identifier(column);
    let is_set = codec.column.kind == DataType::Set;
    let condition = if is_set {
        format!("{quoted_name} & (1 << {index})")
    } else {
        format!("{quoted_name} + 0 = {}", index + 1)
    };
    let select = format!(
        "SELECT CAST({quoted_name} AS UNSIGNED), CONVERT({quoted_name} USING utf8mb4) FROM {} WHERE {condition} LIMIT 1",
        sql::quote_table(&schema.table.name)
    );
    // No timeout: the query may scan the whole table, but runs only once for each member.
    let row = session.connection.query_first::<(u64, Option<String>), _>(select).await?;
    let Some((member_bits, Some(text))) = row else { return Ok(false) };
    let label = if is_set {
        let preceding_member_count = (member_bits & ((1 << index) - 1)).count_ones();
        text.split(',').nth(preceding_member_count as usize)
    } else {
        Some(text.as_str())
    };
    let Some(label) = label else { return Ok(false) };
    codec.set_label(*index, label);
    Ok(true)
}
