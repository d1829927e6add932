//! Plans the lookups of source tables.

use std::sync::Arc;

use super::Planner;
use super::conditions::{Probe, make_filters};
use crate::error::QueryResult;
use crate::expression::Expression;
use crate::plan::{Field, FieldEncoding, Lookup, Operator, TableAccess};
use crate::relation::{ColumnSet, Relation, TableReference, get_column};

const MAX_LOOKUP_COLUMNS: usize = 16;

impl Planner<'_> {
    pub(super) fn plan_table(
        &mut self,
        relation: &Arc<Relation>,
        reference: &TableReference,
        conditions: Vec<Expression>,
    ) -> QueryResult<Vec<Operator>> {
        if !reference.table.supports_lookups() {
            return self.materialize(relation, &conditions);
        }
        let classified = self.classify_conditions(&relation.columns, &conditions);
        if !classified.probes.iter().any(Probe::is_on_plain_column)
            && let Some(operators) = self.try_materialize(relation, &conditions)?
        {
            return Ok(operators);
        }
        // The first lookup column decides which rows are stored together, so the constants go last.
        let mut by = Vec::new();
        let mut values = Vec::new();
        let mut remaining = classified.others;
        for condition in classified.probes.into_iter().map(|probe| probe.condition).chain(classified.local) {
            let probe = self.find_probe(&relation.columns, &condition).filter(Probe::is_on_plain_column);
            let name = probe
                .as_ref()
                .and_then(|probe| get_column(&probe.inner))
                .map(|column| &self.context.get_column(column).name);
            match probe.zip(name) {
                Some((probe, name)) if !by.contains(name) && by.len() < MAX_LOOKUP_COLUMNS => {
                    by.push(name.clone());
                    values.push(probe.outer);
                }
                _ => remaining.push(condition),
            }
        }
        let table = self.make_table_access(reference, &relation.columns);
        let mut operators = vec![self.make_lookup(table, by, values)];
        operators.extend(make_filters(remaining));
        Ok(operators)
    }

    pub(super) fn make_table_access(&self, reference: &TableReference, columns: &ColumnSet) -> TableAccess {
        let fields = columns.iter().map(|&column| {
            let info = self.context.get_column(column);
            let encoding =
                FieldEncoding::Source { sql_type: info.sql_type.clone(), is_required: info.is_required };
            Field { name: info.name.clone(), column, encoding }
        });
        TableAccess { name: reference.table.name.clone(), derived_plan: None, fields: fields.collect() }
    }

    pub(super) fn make_lookup(
        &mut self,
        table: TableAccess,
        by: Vec<String>,
        values: Vec<Expression>,
    ) -> Operator {
        self.lookup_count += 1;
        Operator::Lookup(Lookup { id: self.lookup_count - 1, table, by, values })
    }
}
