//! Compiles the queries and views of a pipeline into the routes that the engine runs.

mod cache;
mod catalog;
pub mod definitions;
mod schemaless;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow, ensure};
use cache::RouteSchemas;
pub use cache::SchemaCache;
use catalog::RouteCatalog;
use definitions::SchemaReader;
use rowmill_core::error::describe_error;
use rowmill_core::record::TableName;
use rowmill_core::settings::{DefaultDatabase, TablePattern};
use rowmill_core::source::SourceState;
use rowmill_sql::error::QueryError;
use rowmill_sql::{CompileOptions, CompiledQuery, CompiledStage, compile_query};
pub use schemaless::SchemalessReader;
use tokio::runtime::Handle;

use crate::config::{CompiledRoute, Pipeline, Query, Route};
use crate::sql::quote_table;

/// The longest line of a query that an error message quotes.
const MAX_QUOTED_LINE_CHARACTERS: usize = 200;

/// A pipeline whose queries are compiled.
pub struct CompiledPipeline {
    /// The routes of the file, without those in `errors`, followed by the feeders of their derived tables.
    pub config: Pipeline,
    /// A message for each route that cannot be compiled.
    pub errors: Vec<String>,
    /// A message for each route that keeps its last plan, because it cannot be compiled for the current definitions.
    pub outdated_routes: Vec<String>,
    /// Whether a route keeps its last plan because the source is unreachable.
    pub is_source_unreachable: bool,
    pub cache: SchemaCache,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ViewDetection {
    /// A table that the cache knows is not looked at again, so a restart without queries needs no connection.
    Cached,
    Fresh,
}

struct Compiler<'a> {
    config: &'a Pipeline,
    reader: Box<dyn SchemaReader>,
    previous: &'a SchemaCache,
    result: CompiledPipeline,
}

impl CompiledPipeline {
    pub fn ensure_no_errors(&self) -> Result<()> {
        ensure!(self.errors.is_empty(), self.errors.join("\nerror: "));
        Ok(())
    }

    pub fn has_queries(&self) -> bool {
        self.config.routes.iter().any(|route| route.compiled.is_some())
    }

    /// Whether both have the same plans and the same errors.
    pub fn has_same_plans(&self, other: &Self) -> bool {
        let get_fingerprint =
            |route: &Route| route.compiled.as_ref().map(|compiled| compiled.get_stage().fingerprint);
        self.config.routes.iter().map(get_fingerprint).eq(other.config.routes.iter().map(get_fingerprint))
            && self.errors == other.errors
            && self.outdated_routes == other.outdated_routes
    }
}

/// Compiles the queries of `config` for the source's current definitions, or else for those in `previous`. Metadata that
/// is read from the server is added to `source_state`.
pub fn compile_pipeline(
    runtime: &Handle,
    config: &Pipeline,
    previous: &SchemaCache,
    view_detection: ViewDetection,
    source_state: &mut SourceState,
) -> CompiledPipeline {
    let result = CompiledPipeline {
        config: Pipeline { routes: Vec::new(), ..config.clone() },
        errors: Vec::new(),
        outdated_routes: Vec::new(),
        is_source_unreachable: false,
        cache: SchemaCache { collations: previous.collations.clone(), ..SchemaCache::default() },
    };
    let mut compiler = Compiler {
        config,
        reader: config.source.open_schema_reader(runtime, source_state),
        previous,
        result,
    };
    compiler.detect_views(view_detection);
    let mut feeders = Vec::new();
    for route in &config.routes {
        match compiler.compile_route(route) {
            Ok((route, route_feeders)) => {
                compiler.result.config.routes.push(route);
                feeders.extend(route_feeders);
            }
            Err(error) => compiler.result.errors.push(describe_error(&error)),
        }
    }
    let Compiler { reader, mut result, .. } = compiler;
    source_state.extend(reader.into_source_state());
    result.config.routes.extend(feeders);
    let SchemaCache { routes, collations, .. } = &mut result.cache;
    collations.retain(|name, _| routes.values().any(|schemas| schemas.collation_names.contains(name)));
    result
}

/// Compiles `config` for a command other than `run`, and fails unless every route compiles.
pub fn compile_for_command(
    runtime: &Handle,
    config: &Pipeline,
    state_directory: &Path,
) -> Result<CompiledPipeline> {
    let cache = SchemaCache::load(state_directory);
    let compiled = compile_pipeline(runtime, config, &cache, ViewDetection::Cached, &mut SourceState::new());
    compiled.ensure_no_errors()?;
    Ok(compiled)
}

fn describe_query_error(route: &Route, query: &Query, error: &QueryError) -> Error {
    let prefix = format!("{}: route `{}`", query.location, route.name);
    let Some(position) = error.position.filter(|_| route.query.is_some()) else {
        return anyhow!("{prefix}: {error}");
    };
    let origin =
        query.file.as_ref().map_or_else(|| "the query".to_owned(), |path| path.display().to_string());
    let mut message =
        format!("{prefix}: line {}, column {} of {origin}: {error}", position.line, position.column);
    let line_index = usize::try_from(position.line - 1).unwrap_or(usize::MAX);
    let line = query
        .text
        .trim_start_matches('\u{FEFF}')
        .lines()
        .nth(line_index)
        .unwrap_or_default()
        .replace('\t', " ");
    if (1..=MAX_QUOTED_LINE_CHARACTERS).contains(&line.chars().count()) {
        let width = usize::try_from(position.column).unwrap_or(1);
        message.push_str(&format!("\n    {line}\n    {:>width$}", "^"));
    }
    anyhow!(message)
}

impl Compiler<'_> {
    fn detect_views(&mut self, view_detection: ViewDetection) {
        let routes =
            self.config.routes.iter().filter(|route| route.query.is_none() && route.tables.is_exact());
        let names: Vec<&TableName> = routes.map(|route| &route.tables.qualified_name).collect();
        let is_known_table = |name: &&TableName| {
            view_detection == ViewDetection::Cached && self.previous.is_view.get(*name) == Some(&false)
        };
        // If the source cannot be reached, its check reports that.
        let views = if names.iter().all(is_known_table) { None } else { self.reader.list_views().ok() };
        for name in names {
            let is_view =
                views.as_ref().map(|views| views.contains(name)).or(self.previous.is_view.get(name).copied());
            self.result.cache.is_view.extend(is_view.map(|is_view| (name.clone(), is_view)));
        }
    }

    /// Returns the query of `route`, which selects all columns if the route names a view, or a table and a key.
    fn get_query(&self, route: &Route) -> Option<Query> {
        let name = &route.tables.qualified_name;
        let is_implied = !route.key.is_empty() || self.result.cache.is_view.get(name) == Some(&true);
        let make_query = || Query {
            text: format!("SELECT * FROM {}", quote_table(name)),
            file: None,
            location: route.tables.location.clone(),
        };
        route.query.clone().or_else(|| is_implied.then(make_query))
    }

    /// Returns the route with its plan, and its feeders.
    fn compile_route(&mut self, route: &Route) -> Result<(Route, Vec<Route>)> {
        let Some(query) = self.get_query(route) else { return Ok((route.clone(), Vec::new())) };
        let compiled = match self.compile_query(route, &query, None) {
            Ok(compiled) => compiled,
            Err(failure) => {
                let cached =
                    self.previous.routes.get(&route.name).filter(|schemas| schemas.query_text == query.text);
                let Some(Ok(compiled)) =
                    cached.map(|schemas| self.compile_query(route, &query, Some(schemas)))
                else {
                    return Err(failure.error);
                };
                if failure.is_transient {
                    self.result.is_source_unreachable = true;
                } else {
                    self.result.outdated_routes.push(describe_error(&failure.error));
                }
                compiled
            }
        };
        let make_pattern = |stage: &CompiledStage| {
            TablePattern::new(stage.get_root().clone(), &DefaultDatabase::Any, query.location.clone())
        };
        let mut feeders: Vec<Route> = Vec::new();
        for (index, feeder) in compiled.feeders.iter().enumerate() {
            let table_name = &feeder.derived_table.table.name;
            let branch = compiled.feeders[..index]
                .iter()
                .filter(|other| other.derived_table.table.name == *table_name)
                .count();
            feeders.push(Route {
                name: format!("{table_name}/{branch}"),
                tables: make_pattern(&feeder.stage)?,
                sink_index: route.sink_index,
                target: None,
                transforms: Vec::new(),
                refreshes_on_change: true,
                query: None,
                key: Vec::new(),
                compiled: Some(CompiledRoute::Feeder { owner: route.name.clone(), feeder: feeder.clone() }),
            });
        }
        let route = Route {
            tables: make_pattern(&compiled.result_stage)?,
            target: Some(compiled.result_table.name.name.clone()),
            compiled: Some(CompiledRoute::Query(Arc::new(compiled))),
            query: Some(query.clone()),
            ..route.clone()
        };
        Ok((route, feeders))
    }

    /// Compiles for the definitions in `cached`, or without it for those of the source.
    fn compile_query(
        &mut self,
        route: &Route,
        query: &Query,
        cached: Option<&RouteSchemas>,
    ) -> Result<CompiledQuery, Failure> {
        let table_name = route.query.is_none().then_some(&route.tables.qualified_name.name);
        let options = CompileOptions {
            route_name: &route.name,
            result_name: route.target.as_ref().or(table_name).map(String::as_str),
            key: &route.key,
            destination: self.config.sinks[route.sink_index].connector.get_query_destination(),
        };
        let mut catalog = RouteCatalog {
            reader: if cached.is_some() { None } else { Some(self.reader.as_mut()) },
            schemas: cached.cloned().unwrap_or_else(|| RouteSchemas {
                query_text: query.text.clone(),
                ..RouteSchemas::default()
            }),
            collations: &mut self.result.cache.collations,
            default_database: &self.config.source.get_capabilities().default_database,
            source_error: None,
        };
        let source = &self.config.source;
        let session = catalog.open_session(&query.text).map_err(|error| Failure {
            is_transient: source.is_transient_error(&error),
            error: error.context(format!("{}: route `{}`: the source", query.location, route.name)),
        })?;
        let compiled =
            compile_query(&query.text, &session, &mut catalog, &options).map_err(|error| Failure {
                is_transient: catalog
                    .source_error
                    .as_ref()
                    .is_some_and(|error| source.is_transient_error(error)),
                error: describe_query_error(route, query, &error),
            })?;
        if compiled.result_table.name.name.contains(['*', '?']) {
            let error = QueryError::new("the query reads a table pattern, so it has no default target")
                .with_fix("set `target`");
            return Err(Failure { is_transient: false, error: describe_query_error(route, query, &error) });
        }
        self.result.cache.routes.insert(route.name.clone(), catalog.schemas);
        Ok(compiled)
    }
}

struct Failure {
    error: Error,
    /// Whether the cause may be an outage of the source.
    is_transient: bool,
}
