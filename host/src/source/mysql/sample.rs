//! Reads sample rows, and the rows that they look up, for `run --dry-run`.

use std::sync::Arc;

use anyhow::{Context, Result};
use rowmill_core::derived::is_derived;
use rowmill_core::record::{Cause, ImageBuffer, Table, TableName};
use rowmill_core::settings::TablePattern;
use rowmill_core::source::RowFilter;
use tokio::runtime::Handle;

use super::{MysqlSource, Schema, TableReader};
use crate::check::sample::{
    LookupReader, ROWS_PER_AGGREGATION, Sample, SampleRequest, SampleRow, get_sample_size,
};

const MAX_TABLES_PER_PATTERN: usize = 3;

pub async fn sample_tables(source: &MysqlSource, request: &mut SampleRequest<'_>) -> Result<Sample> {
    let mut table_reader = source.open_table_reader(request.source_state).await?;
    let mut samples = Vec::new();
    let mut schemas = Vec::new();
    let patterns: Vec<TablePattern> = request.lookup_specs.iter().map(|spec| spec.tables.clone()).collect();
    for (route_index, route) in request.config.routes.iter().enumerate() {
        for name in
            table_reader.find_tables(&route.tables).await?.iter().flatten().take(MAX_TABLES_PER_PATTERN)
        {
            let mut pattern = route.tables.clone();
            pattern.needs_collations = request.chains[route_index].may_compare_text();
            // `check` has reported a table that cannot be read.
            let Ok(Some(schema)) = table_reader.read_schema(name, &[pattern], &[]).await else {
                continue;
            };
            let (rows, _) = table_reader.read_chunk(&schema, None, None, get_sample_size(route)).await?;
            samples.extend(rows.iter().map(|image| SampleRow {
                route_index,
                table: Arc::clone(&schema.table),
                cause: Cause::Snapshot,
                image: image.to_vec(),
            }));
        }
    }
    for spec in request.lookup_specs.iter_mut().filter(|spec| !is_derived(&spec.tables.qualified_name)) {
        let is_needed = |name: &&TableName| {
            spec.tables.is_exact()
                || samples.iter().any(|sample: &SampleRow| sample.table.name.database == name.database)
        };
        let names: Vec<TableName> = table_reader
            .find_tables(&spec.tables)
            .await?
            .iter()
            .flatten()
            .filter(is_needed)
            .cloned()
            .collect();
        for name in names {
            let schema = table_reader
                .read_schema(&name, &patterns, &[])
                .await?
                .with_context(|| format!("the lookup table {name} no longer exists"))?;
            spec.set_table(&schema.table)?;
            schemas.push(schema);
        }
    }
    Ok(Sample { rows: samples, lookup_reader: Some(Box::new(MysqlLookupReader { table_reader, schemas })) })
}

struct MysqlLookupReader {
    table_reader: TableReader,
    /// The schema of each lookup table.
    schemas: Vec<Arc<Schema>>,
}

impl LookupReader for MysqlLookupReader {
    fn get_tables(&self) -> Vec<Arc<Table>> {
        self.schemas.iter().map(|schema| Arc::clone(&schema.table)).collect()
    }

    fn read_matching_rows(
        &mut self,
        runtime: &Handle,
        table_index: usize,
        filter: &RowFilter,
    ) -> Result<ImageBuffer> {
        let schema = &self.schemas[table_index];
        if filter.columns.is_empty() {
            return Ok(runtime
                .block_on(self.table_reader.read_chunk(schema, None, None, ROWS_PER_AGGREGATION))?
                .0);
        }
        runtime.block_on(self.table_reader.read_matching_rows(schema, filter))
    }
}
