//! Compiles a query into the routes and derived tables that maintain its result.

use std::sync::Arc;

use anyhow::ensure;
use rowmill_core::derived::{Accumulator, AccumulatorKind, DerivedTable};
use rowmill_core::record::{Table, TableName};
use rowmill_core::transform::{PrivacyStep, QueryLineage, Transform};
use xxhash_rust::xxh3::xxh3_128;

use crate::binder::bind_statement;
use crate::canonical_row::RowCanonicalizer;
use crate::catalog::Catalog;
use crate::error::{QueryError, QueryResult};
use crate::executor::QueryTransform;
use crate::expression::{ColumnId, Expression, Session};
use crate::lineage::trace_lineage;
use crate::plan::{Operator, Output, Pipeline, Program, ResultColumn, explain_program, hash_program};
use crate::planner::Planner;
use crate::relation::{
    AccumulatorCall, Aggregate, QueryContext, Relation, RelationKind, make_row_packer, prune_columns,
};
use crate::result::{DUPLICATE_KEY_MESSAGE, ResultColumns, choose_columns, make_comparison_columns};
use crate::value::{Datum, SqlType};

/// The stack for compiling a query at the limits of its nesting.
const COMPILER_STACK_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    Index,
    /// The key must be among the fields.
    Table,
    /// The sink gets each change of the result as an event.
    Stream,
    /// Each record has the hash of a row as its key, and the row's description as its only field.
    Comparison,
}

pub struct CompileOptions<'a> {
    pub route_name: &'a str,
    /// The name of the result's table, as transforms see it. `None` uses the name of the query's first table.
    pub result_name: Option<&'a str>,
    /// The route's `key`. Empty if it has none.
    pub key: &'a [String],
    pub destination: Destination,
}

/// A transform of the rows of one table.
#[derive(Clone)]
pub struct CompiledStage {
    program: Arc<Program>,
    privacy_steps: Arc<[PrivacyStep]>,
    /// Changes whenever the stage may give other outputs for the same rows.
    pub fingerprint: u64,
}

#[derive(Clone)]
pub struct Feeder {
    pub stage: CompiledStage,
    pub derived_table: Arc<DerivedTable>,
}

pub struct CompiledQuery {
    /// The stage whose records are the query's result.
    pub result_stage: CompiledStage,
    /// Each feeder follows the feeders of the derived tables that it reads.
    pub feeders: Vec<Feeder>,
    /// The source tables and patterns that the query reads, in the order of its text.
    pub tables: Vec<TableName>,
    /// The result's columns, including those that only supply the key.
    pub result_table: Arc<Table>,
    pub hidden_columns: Vec<String>,
    /// For `Destination::Comparison`: the function that hashes a row.
    pub canonicalizer: Option<Arc<RowCanonicalizer>>,
}

impl CompiledStage {
    fn new(program: Arc<Program>, lineage: QueryLineage) -> Self {
        Self {
            fingerprint: hash_program(&program),
            program,
            privacy_steps: Arc::new([PrivacyStep::Query(lineage)]),
        }
    }

    pub fn get_root(&self) -> &TableName {
        &self.program.pipeline.root.name
    }

    pub fn make_transform(&self) -> Box<dyn Transform> {
        Box::new(QueryTransform::new(&self.program, &self.privacy_steps))
    }
}

impl CompiledQuery {
    /// Describes the plan, with the tables and columns that it stores.
    pub fn explain(&self) -> Vec<String> {
        let Output::Result(layout) = &self.result_stage.program.output else { return Vec::new() };
        let mut lines = explain_program(&self.result_stage.program);
        let describe_column =
            |column: &ResultColumn| format!("{} {}", column.name, column.value.sql_type.describe());
        let fields: Vec<String> =
            layout.columns.iter().filter(|column| !column.is_hidden).map(describe_column).collect();
        lines.push(format!("key: {}", self.result_table.get_key_names().join(", ")));
        lines.push(format!("fields: {}", fields.join(", ")));
        lines
    }
}

pub fn compile_query(
    text: &str,
    session: &Session,
    catalog: &mut dyn Catalog,
    options: &CompileOptions<'_>,
) -> QueryResult<CompiledQuery> {
    stacker::grow(COMPILER_STACK_BYTES, || {
        compile(text, &mut QueryContext::new(session.clone()), catalog, options)
    })
}

fn compile(
    text: &str,
    context: &mut QueryContext,
    catalog: &mut dyn Catalog,
    options: &CompileOptions<'_>,
) -> QueryResult<CompiledQuery> {
    let query = bind_statement(text, context, catalog)?;
    let mut tables: Vec<TableName> = Vec::new();
    for table in &context.tables {
        if !tables.contains(&table.name) {
            tables.push(table.name.clone());
        }
    }
    let mut result_name =
        tables.first().cloned().ok_or_else(|| QueryError::new("the query reads no table"))?;
    if let Some(name) = options.result_name {
        name.clone_into(&mut result_name.name);
    }
    let (mut result, canonicalizer) = match options.destination {
        Destination::Comparison => make_comparison_columns(context, &query)
            .map(|(result, canonicalizer)| (result, Some(canonicalizer)))?,
        _ => (choose_columns(context, &query, options)?, None),
    };
    let relation = prune_columns(
        context,
        &query.relation,
        &context.collect_columns(result.columns.iter().map(|column| &column.value)),
    );

    let lineage = trace_lineage(context, &relation, &result);

    let mut planner = Planner::new(context, options.route_name);
    let mut pipelines = planner.plan_roots(&relation, Vec::new())?;
    let pipeline = match pipelines.as_slice() {
        [only] if options.destination != Destination::Stream && has_tracked_root(&mut planner, only) => {
            pipelines.remove(0)
        }
        _ => store_result(&mut planner, &relation, pipelines, &mut result)?,
    };
    let is_root_key = result.get_key_columns().is_some_and(|key| is_key_of_root(&relation, &pipeline, &key));
    let layout = result.into_layout(result_name, is_root_key, options.destination);
    let result_table = Arc::clone(&layout.table);
    let hidden_columns =
        layout.columns.iter().filter(|column| column.is_hidden).map(|column| column.name.clone()).collect();
    let program = planner.link(pipeline, Output::Result(layout))?;

    let mut derived_plans = Vec::new();
    program.collect_derived_plans(&mut derived_plans);
    let mut feeders = Vec::new();
    for plan in derived_plans {
        for feeder in &plan.feeders {
            feeders.push(Feeder {
                stage: CompiledStage::new(Arc::clone(feeder), QueryLineage::default()),
                derived_table: Arc::clone(&plan.definition),
            });
        }
    }
    Ok(CompiledQuery {
        result_stage: CompiledStage::new(Arc::new(program), lineage),
        feeders,
        tables,
        result_table,
        hidden_columns,
        canonicalizer,
    })
}

/// Whether the engine can find the rows of the pipeline's root again, or never needs to.
fn has_tracked_root(planner: &mut Planner<'_>, pipeline: &Pipeline) -> bool {
    let tables = &planner.get_context().tables;
    tables.len() == 1 || !tables.iter().any(|table| table.name == pipeline.root.name && table.key.is_empty())
}

/// Whether `key` is the key of the table reference that is the root of `pipeline`.
fn is_key_of_root(relation: &Relation, pipeline: &Pipeline, key: &[ColumnId]) -> bool {
    match &relation.kind {
        RelationKind::Table(reference) => {
            reference.unique_keys.first().is_some_and(|own_key| own_key == key)
                && pipeline.root.derived_plan.is_none()
                && key.iter().all(|column| pipeline.root.fields.iter().any(|field| field.column == *column))
        }
        kind => kind.get_inputs().into_iter().any(|input| is_key_of_root(input, pipeline, key)),
    }
}

/// Stores the result in a derived table with one row for each key, and returns a pipeline that reads it.
fn store_result(
    planner: &mut Planner<'_>,
    relation: &Arc<Relation>,
    pipelines: Vec<Pipeline>,
    result: &mut ResultColumns,
) -> QueryResult<Pipeline> {
    let context = planner.get_context();
    let key = make_row_packer(
        result.key_indexes.iter().map(|index| result.columns[*index].value.clone()).collect(),
    );
    let row = make_row_packer(result.columns.iter().map(|column| column.value.clone()).collect());
    let source = context.add_column("row", row.sql_type.clone());
    let version_hash = Expression::from_strict_call("hash", vec![row.clone()], row.sql_type.clone(), |row| {
        Ok(Datum::Bytes(xxh3_128(&row[0].to_bytes()).to_be_bytes().into()))
    });
    let mut aggregate = Aggregate {
        input: Arc::clone(relation),
        keys: vec![(context.add_column("key", key.sql_type.clone()), key)],
        calls: vec![AccumulatorCall {
            column: source,
            accumulator: Accumulator { kind: AccumulatorKind::Min, is_distinct: false },
            value: row,
            sort_keys: Vec::new(),
            finisher: None,
        }],
    };
    let mut operators = Vec::new();
    if !result.is_key_proven_unique {
        let version_count = context.add_column("version count", SqlType::integer(8));
        aggregate.calls.push(AccumulatorCall {
            column: version_count,
            accumulator: Accumulator { kind: AccumulatorKind::Count, is_distinct: true },
            value: Expression::from_constant(Datum::Int(1), SqlType::integer(1)),
            sort_keys: vec![context.make_sort_key(version_hash)?],
            finisher: None,
        });
        let arguments = vec![context.make_reference(version_count)];
        operators.push(Operator::Filter(Expression::from_strict_call(
            "is unique",
            arguments,
            SqlType::boolean(),
            |count| {
                ensure!(count[0].to_integer() <= 1, DUPLICATE_KEY_MESSAGE);
                Ok(Datum::from_bool(true))
            },
        )));
        result.is_key_proven_unique = true;
    }
    let mut columns = Vec::new();
    for ResultColumn { name, value, .. } in &mut result.columns {
        let column = context.add_column(name, value.sql_type.clone());
        *value = context.make_reference(column);
        columns.push(column);
    }
    operators.push(Operator::Unpack { source, columns });
    Ok(Pipeline { root: planner.store_groups(&aggregate, pipelines)?, operators })
}
