//! The sample rows that a source provides for `run --dry-run`.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rowmill_core::lookup::LookupTableSpec;
use rowmill_core::record::{Cause, Change, Fields, ImageBuffer, Table};
use rowmill_core::source::{RowFilter, SourceEvent, SourceStart, SourceState};
use rowmill_core::storage::Transaction;
use rowmill_core::transform::TransformChain;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::config::{Pipeline, Route};
use crate::source::{SourceConnector, SourceContext};

/// The number of rows of a route that are printed.
pub const ROWS_PER_SAMPLE: usize = 3;
/// The number of rows of a table that are read for a derived table, or for a lookup of all rows.
pub const ROWS_PER_AGGREGATION: usize = 1000;
/// The maximum number of batches to read from a file or a topic.
const MAX_BATCHES: usize = 50;
const BATCH_TIMEOUT: Duration = Duration::from_secs(5);

/// The argument of `SourceConnector::sample_rows`.
pub struct SampleRequest<'a> {
    pub runtime: &'a Handle,
    pub config: &'a Pipeline,
    /// The transform chain of each route.
    pub chains: &'a [TransformChain],
    pub source_state: &'a SourceState,
    /// The connector registers the matching source tables in each spec.
    pub lookup_specs: &'a mut [LookupTableSpec],
    /// Receives the rows of the lookup tables, unless the sample has a `LookupReader`.
    pub transaction: &'a mut Transaction,
}

pub struct Sample {
    pub rows: Vec<SampleRow>,
    pub lookup_reader: Option<Box<dyn LookupReader>>,
}

pub struct SampleRow {
    pub route_index: usize,
    pub table: Arc<Table>,
    pub cause: Cause,
    /// The before image if `cause` is `Delete`. Only a feeder gets such rows.
    pub image: Vec<u8>,
}

/// Fetches the rows of lookup tables on demand.
pub trait LookupReader {
    fn get_tables(&self) -> Vec<Arc<Table>>;

    /// Reads the matching rows of a lookup table. `table_index` is an index into the result of `get_tables`.
    fn read_matching_rows(
        &mut self,
        runtime: &Handle,
        table_index: usize,
        filter: &RowFilter,
    ) -> Result<ImageBuffer>;
}

/// Returns how many rows of its table `route` needs.
pub fn get_sample_size(route: &Route) -> usize {
    if route.is_feeder() { ROWS_PER_AGGREGATION } else { ROWS_PER_SAMPLE }
}

/// Starts `source` read-only and with empty state, and samples its first batches.
pub fn sample_stream(
    source: &(impl SourceConnector + ?Sized),
    request: &mut SampleRequest<'_>,
) -> Result<Sample> {
    let (sender, mut batches) = mpsc::channel(1);
    let mut samples = Vec::<SampleRow>::new();
    let mut context = SourceContext::new(request.config, Path::new(""), request.runtime);
    context.is_read_only = true;
    let start = SourceStart {
        requirements: super::get_requirements(request.config, request.lookup_specs),
        ..SourceStart::default()
    };
    let _source = source.start(&context, start, sender)?;
    let mut fields = Fields::default();
    let mut sample_counts = vec![0; request.config.routes.len()];
    for _ in 0..MAX_BATCHES {
        let Ok(Some(batch)) =
            request.runtime.block_on(async { tokio::time::timeout(BATCH_TIMEOUT, batches.recv()).await })
        else {
            break;
        };
        for event in batch?.events {
            let (table, changes, source_info) = match event {
                SourceEvent::Changes(table, changes, source_info) => (table, changes, source_info),
                SourceEvent::CaughtUp | SourceEvent::Ended => {
                    return Ok(Sample { rows: samples, lookup_reader: None });
                }
                _ => continue,
            };
            for Change { cause, before, after, .. } in changes.iter(&source_info) {
                if let Some(image) = after {
                    fields.load(&table, image);
                    for spec in
                        request.lookup_specs.iter_mut().filter(|spec| spec.tables.matches(&table.name))
                    {
                        spec.set_table(&table)?.insert(request.transaction, &fields, 0)?;
                    }
                }
                for (route_index, route) in request.config.routes.iter().enumerate() {
                    if let Some(image) = after.or(before.filter(|_| route.is_feeder()))
                        && route.tables.matches(&table.name)
                        && sample_counts[route_index] < get_sample_size(route)
                    {
                        sample_counts[route_index] += 1;
                        let table = Arc::clone(&table);
                        samples.push(SampleRow { route_index, table, cause, image: image.to_vec() });
                    }
                }
            }
        }
    }
    Ok(Sample { rows: samples, lookup_reader: None })
}
