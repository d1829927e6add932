//! Runs a route's query on the server, for `verify --server`.

use anyhow::Result;
use mysql_async::Value;
use mysql_async::prelude::Queryable;

use super::session::Session;
use crate::config::Server;
use crate::source::RowVisitor;

/// The settings under which the server gives the results that rowmill computes.
const QUERY_SETTINGS: &str = ", sql_mode = 'NO_ZERO_DATE,NO_ZERO_IN_DATE', group_concat_max_len = 1073741824, \
                              collation_connection = COLLATION(CONVERT('' USING utf8mb4))";

pub async fn read_query_result(server: &Server, text: &str, visit: RowVisitor<'_>) -> Result<()> {
    let mut session = Session::open(server, QUERY_SETTINGS).await?;
    session.connection.query_drop("START TRANSACTION READ ONLY").await?;
    let mut result = session.connection.query_iter(text.trim_start_matches('\u{FEFF}')).await?;
    while let Some(row) = result.next().await? {
        let into_bytes = |value: Option<Value>| match value {
            Some(Value::Bytes(bytes)) => Some(bytes),
            _ => None,
        };
        visit(&row.unwrap_raw().into_iter().map(into_bytes).collect::<Vec<_>>())?;
    }
    Ok(())
}
