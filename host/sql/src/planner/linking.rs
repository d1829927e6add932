//! Completes a pipeline with its subqueries and lookup declarations.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use rowmill_core::lookup::LookupDeclaration;
use rowmill_core::record::TableName;

use super::Planner;
use crate::error::QueryResult;
use crate::expression::{Expression, ExpressionKind, SubqueryId};
use crate::plan::{Operator, Output, Pipeline, Program, SubqueryPlan, visit_operators};
use crate::relation::{Aggregate, Subquery, visit_expression};
use crate::value::{Datum, SqlType};

fn collect_subqueries<'a>(
    operators: &'a [Operator],
    mut expressions: Vec<&'a Expression>,
) -> Vec<SubqueryId> {
    visit_operators(operators, &mut |operator| expressions.extend(operator.get_expressions()));
    let mut subqueries = Vec::new();
    for expression in expressions {
        visit_expression(expression, &mut |node| {
            if let ExpressionKind::Subquery(subquery) = node.kind {
                subqueries.push(subquery);
            }
        });
    }
    subqueries
}

/// Formats `name` as `TableName::parse` reads it.
fn format_table_name(name: &TableName) -> String {
    if [&name.database, &name.name].iter().any(|part| part.contains(['.', '`'])) {
        format!("`{}`.`{}`", name.database.replace('`', "``"), name.name.replace('`', "``"))
    } else {
        name.to_string()
    }
}

impl Planner<'_> {
    pub fn link(&mut self, pipeline: Pipeline, output: Output) -> QueryResult<Program> {
        let mut subqueries = BTreeMap::new();
        let mut pending = collect_subqueries(&pipeline.operators, output.get_expressions());
        while let Some(subquery) = pending.pop() {
            if let Entry::Vacant(entry) = subqueries.entry(subquery) {
                let plan = self.get_subquery_plan(subquery)?;
                pending.extend(collect_subqueries(&plan.operators, plan.value.iter().collect()));
                entry.insert(plan);
            }
        }
        let mut program = Program {
            pipeline,
            output,
            subqueries,
            lookup_declarations: Vec::new(),
            lookup_handles: Vec::new(),
            lookup_tables: Vec::new(),
            register_count: self.context.get_column_count(),
        };
        let mut declarations = Vec::new();
        let mut handles = vec![0; self.lookup_count];
        let mut tables = Vec::new();
        let read_columns = program.collect_read_columns();
        for lookup in program.get_lookups() {
            // A column that only selects the rows need not be stored.
            let mut table = lookup.table.clone();
            table.fields.retain(|field| read_columns.contains(&field.column));
            handles[lookup.id] = declarations.len();
            declarations.push(LookupDeclaration {
                table: format_table_name(&lookup.table.name),
                database_pattern: None,
                by: lookup.by.clone(),
                columns: Some(table.fields.iter().map(|field| field.name.clone()).collect()),
            });
            tables.push(table);
        }
        program.lookup_declarations = declarations;
        program.lookup_handles = handles;
        program.lookup_tables = tables;
        Ok(program)
    }

    fn get_subquery_plan(&mut self, subquery: SubqueryId) -> QueryResult<Arc<SubqueryPlan>> {
        if let Some(plan) = self.subquery_plans.get(&subquery) {
            return Ok(Arc::clone(plan));
        }
        let Subquery { relation, value, .. } = self.context.get_subquery(subquery).clone();
        let mut stored = None;
        if value.is_none() {
            // A stored group changes only when the first matching row appears or the last one disappears.
            let key = Expression::from_constant(Datum::Int(1), SqlType::integer(1));
            let keys = vec![(self.context.add_column("exists", key.sql_type.clone()), key)];
            stored = self.try_store_aggregate(&Aggregate {
                input: Arc::clone(&relation),
                keys,
                calls: Vec::new(),
            })?;
        }
        let operators = match stored {
            Some(operators) => operators,
            None => self.plan(&relation, Vec::new())?,
        };
        let plan = Arc::new(SubqueryPlan { operators, value });
        self.subquery_plans.insert(subquery, Arc::clone(&plan));
        Ok(plan)
    }
}
