//! The query of a route.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rowmill_core::settings::SourceLocation;
use rowmill_sql::syntax::MAX_QUERY_BYTES;
use rowmill_sql::{CompiledQuery, CompiledStage, Feeder};

use super::diagnostics::Diagnostics;
use super::file;

#[derive(Clone)]
pub struct Query {
    /// The SQL, in which `${NAME}` is not expanded.
    pub text: String,
    /// The route's `query_file`.
    pub file: Option<PathBuf>,
    pub location: SourceLocation,
}

/// The part of a compiled query that a route runs before its transforms.
#[derive(Clone)]
pub enum CompiledRoute {
    Query(Arc<CompiledQuery>),
    /// Fills a derived table for the query of the route `owner`.
    Feeder {
        owner: String,
        feeder: Feeder,
    },
}

impl CompiledRoute {
    pub fn get_stage(&self) -> &CompiledStage {
        match self {
            Self::Query(query) => &query.result_stage,
            Self::Feeder { feeder, .. } => &feeder.stage,
        }
    }
}

/// Returns the route's `query`, or the contents of its `query_file`.
pub(super) fn validate(route: &file::Route, diagnostics: &mut Diagnostics) -> Option<Query> {
    if let Some(text) = &route.query {
        return Some(Query {
            text: text.value.clone(),
            file: None,
            location: diagnostics.get_location(text),
        });
    }
    let setting = route.query_file.as_ref()?;
    let path = diagnostics.parse_text(Some(setting))?;
    let path = diagnostics.resolve_path(&path);
    let text = diagnostics.ok_or_report(setting, read_query_file(&path))?;
    Some(Query { text, file: Some(path), location: diagnostics.get_location(setting) })
}

fn read_query_file(path: &Path) -> Result<String> {
    let error_context = || format!("cannot read the query file {}", path.display());
    let size = std::fs::metadata(path).with_context(error_context)?.len();
    ensure!(
        size <= MAX_QUERY_BYTES as u64,
        "{} has {size} bytes; the limit of a query is {MAX_QUERY_BYTES}",
        path.display()
    );
    let text = std::fs::read_to_string(path).with_context(error_context)?;
    // A comment ends only at a line feed, so in a file with CR line ends it would hide the rest of the query.
    Ok(if text.contains('\n') { text } else { text.replace('\r', "\n") })
}
