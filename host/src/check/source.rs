//! Runs the source connector's checks.

use std::sync::Arc;

use rowmill_core::lookup::LookupTableSpec;
use rowmill_core::record::{DataType, Table, TableName};
use rowmill_core::source::SourceState;
use tokio::runtime::Handle;

use super::{CheckPhase, Report};
use crate::config::Pipeline;
use crate::source::SourceTables;

/// The inputs and outputs of `SourceConnector::check`.
pub struct SourceCheck<'a> {
    pub runtime: &'a Handle,
    pub config: &'a Pipeline,
    pub phase: CheckPhase<'a>,
    /// The connector registers the matching source tables in each spec.
    pub lookup_specs: &'a mut [LookupTableSpec],
    /// The connector caches server metadata here, so that the source need not read it again.
    pub source_state: &'a mut SourceState,
    pub tables: &'a mut CheckedTables,
    pub report: &'a mut Report,
}

/// The tables that the source check found. Empty for a source that cannot describe its tables in advance.
#[derive(Default)]
pub struct CheckedTables {
    /// An entry for each table of each route.
    pub routed_tables: Vec<RoutedTable>,
    pub read_tables: SourceTables,
    /// The tables in a route's own database that have the name of a lookup table in the URL's database.
    pub ambiguous_tables: Vec<TableName>,
}

pub struct RoutedTable {
    pub route_index: usize,
    pub table: Arc<Table>,
    /// The ENUM columns whose labels are known exactly.
    pub enum_columns: Vec<EnumColumn>,
}

pub struct EnumColumn {
    pub name: String,
    pub data_type: DataType,
    pub labels: Vec<String>,
}

/// Checks the source, and registers the matching source tables in `lookup_specs`.
pub fn check_source(
    runtime: &Handle,
    config: &Pipeline,
    lookup_specs: &mut [LookupTableSpec],
    phase: CheckPhase<'_>,
    source_state: &mut SourceState,
    report: &mut Report,
) -> CheckedTables {
    let mut tables = CheckedTables::default();
    let mut check =
        SourceCheck { runtime, config, phase, lookup_specs, source_state, tables: &mut tables, report };
    if let Err(error) = config.source.check(&mut check) {
        let may_be_outage = phase != CheckPhase::FirstRun && config.source.is_transient_error(&error);
        report.add_check_failure("the source", &error, may_be_outage);
    }
    tables
}
