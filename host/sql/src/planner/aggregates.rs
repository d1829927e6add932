//! Plans aggregates, and the sorted partitions that are built on them.

use std::sync::Arc;

use rowmill_core::derived::{Accumulator, AccumulatorKind};
use rowmill_core::record::DataType;

use super::Planner;
use super::conditions::{Probe, make_filters, reads_table, substitute_columns};
use crate::error::QueryResult;
use crate::expression::Expression;
use crate::plan::{Operator, Unnest};
use crate::relation::{
    AccumulatorCall, Aggregate, Assignment, ListFinisher, Numbering, Ordered, Relation, RelationKind,
    get_column, get_equality_operands, make_key_value, make_row_packer,
};
use crate::value::{Datum, SqlType};

/// An `Ordered` as an aggregate that packs each partition's rows, and the operator that unpacks them.
pub struct LoweredOrder {
    pub aggregate: Arc<Relation>,
    pub unnest: Operator,
    /// Maps each partition value that is a column to the aggregate's key.
    partition_keys: Vec<Assignment>,
}

/// Whether `conditions` keep only the first row of each partition.
fn selects_first_row(ordered: &Ordered, conditions: &[Expression]) -> bool {
    conditions.iter().flat_map(get_equality_operands).any(|(operand, value)| {
        matches!(value.get_constant(), Some(Datum::Int(1) | Datum::Uint(1)))
            && get_column(operand)
                .is_some_and(|column| ordered.numberings.contains(&(column, Numbering::RowNumber)))
    })
}

impl Planner<'_> {
    /// Splits `conditions` into the equalities that select groups by one of `keys`, rewritten to read its value, and
    /// the others.
    fn push_key_equalities(
        &self,
        relation: &Relation,
        keys: &[Assignment],
        conditions: &[Expression],
    ) -> (Vec<Expression>, Vec<Expression>) {
        let classified = self.classify_conditions(&relation.columns, conditions);
        let mut pushed = Vec::new();
        let mut remaining = [classified.local, classified.others].concat();
        for probe in classified.probes {
            if probe.is_on_plain_column()
                && keys.iter().any(|(column, _)| get_column(&probe.inner) == Some(*column))
            {
                pushed.push(substitute_columns(&probe.condition, keys));
            } else {
                remaining.push(probe.condition);
            }
        }
        (pushed, remaining)
    }

    pub(super) fn plan_aggregate(
        &mut self,
        relation: &Arc<Relation>,
        aggregate: &Aggregate,
        conditions: Vec<Expression>,
    ) -> QueryResult<Vec<Operator>> {
        let (pushed, remaining) = self.push_key_equalities(relation, &aggregate.keys, &conditions);
        if pushed.is_empty()
            && !aggregate.keys.is_empty()
            && let Some(operators) = self.try_materialize(relation, &conditions)?
        {
            return Ok(operators);
        }
        let input = self.context.make_join(vec![Arc::clone(&aggregate.input)], pushed);
        let aggregate = Aggregate { input, ..aggregate.clone() };
        // A stored list would be rewritten for each change, which costs as much as reading the group's rows.
        let has_list = aggregate.calls.iter().any(|call| call.accumulator.kind == AccumulatorKind::List);
        let is_worth_storing = !has_list || aggregate.input.outer_columns.is_empty();
        let stored = if is_worth_storing { self.try_store_aggregate(&aggregate)? } else { None };
        let mut operators = match stored {
            Some(operators) => operators,
            None => self.plan_in_memory(aggregate)?,
        };
        operators.extend(make_filters(remaining));
        Ok(operators)
    }

    /// Plans `aggregate` as a lookup of a derived table. Returns `None` unless it is correlated only by equalities.
    pub(super) fn try_store_aggregate(
        &mut self,
        aggregate: &Aggregate,
    ) -> QueryResult<Option<Vec<Operator>>> {
        let mut probes: Vec<Probe> = Vec::new();
        let Some(input) = self.decorrelate(&aggregate.input, &mut probes).filter(|input| reads_table(input))
        else {
            return Ok(None);
        };
        let mut aggregate = Aggregate { input, ..aggregate.clone() };
        let is_correlated =
            !self.context.make_relation(RelationKind::Aggregate(aggregate.clone())).outer_columns.is_empty();
        if is_correlated || !probes.iter().all(|probe| self.has_equality_keys(probe)) {
            return Ok(None);
        }
        let checks = self.add_spelling_checks(&mut aggregate, &probes)?;
        let mut operators = vec![self.look_up_groups(&aggregate, &probes)?];
        operators.extend(checks);
        if !aggregate.keys.is_empty() {
            return Ok(Some(operators));
        }
        let get_empty_result = |call: &AccumulatorCall| match call.accumulator.kind {
            AccumulatorKind::Count => (call.column, Datum::Int(0)),
            _ => (call.column, Datum::Null),
        };
        Ok(Some(vec![Operator::Optional {
            operators,
            defaults: aggregate.calls.iter().map(get_empty_result).collect(),
        }]))
    }

    fn plan_in_memory(&mut self, aggregate: Aggregate) -> QueryResult<Vec<Operator>> {
        let mut keys = Vec::new();
        for (column, value) in aggregate.keys {
            keys.push((column, self.context.make_sort_key(value)?));
        }
        Ok(vec![Operator::Aggregate {
            input: self.plan(&aggregate.input, Vec::new())?,
            keys,
            calls: aggregate.calls,
        }])
    }

    pub(super) fn plan_ordered(
        &mut self,
        relation: &Arc<Relation>,
        ordered: &Ordered,
        conditions: Vec<Expression>,
    ) -> QueryResult<Vec<Operator>> {
        let lowered = self.lower_ordered(relation, ordered, &conditions);
        let (pushed, remaining) = self.push_key_equalities(relation, &lowered.partition_keys, &conditions);
        if pushed.is_empty()
            && let Some(operators) = self.try_materialize(relation, &conditions)?
        {
            return Ok(operators);
        }
        let mut operators = self.plan(&lowered.aggregate, pushed)?;
        operators.push(lowered.unnest);
        operators.extend(make_filters(remaining));
        Ok(operators)
    }

    /// `conditions` are those that the caller applies to the rows.
    pub(super) fn lower_ordered(
        &mut self,
        relation: &Relation,
        ordered: &Ordered,
        conditions: &[Expression],
    ) -> LoweredOrder {
        let columns: Vec<_> = relation.columns.intersection(&ordered.input.columns).copied().collect();
        let needs_ranks = ordered.numberings.iter().any(|(_, numbering)| *numbering != Numbering::RowNumber);
        let rank_key = match needs_ranks {
            true => make_key_value(&ordered.sort_keys),
            false => Expression::from_constant(Datum::Null, SqlType::new(DataType::Unknown)),
        };
        let values = columns.iter().map(|column| self.context.make_reference(*column));
        let row = make_row_packer([rank_key].into_iter().chain(values).collect());
        let source = self.context.add_column("sorted rows", row.sql_type.clone());
        let needs_one_row =
            ordered.offset == 0 && (ordered.limit == Some(1) || selects_first_row(ordered, conditions));
        let concatenate_rows: ListFinisher = Arc::new(|rows| {
            let mut packed = Vec::new();
            for row in rows {
                packed.extend_from_slice(&row.to_bytes());
            }
            Ok(Datum::Bytes(packed.into()))
        });
        let kind = if needs_one_row { AccumulatorKind::Min } else { AccumulatorKind::List };
        let call = AccumulatorCall {
            column: source,
            accumulator: Accumulator { kind, is_distinct: false },
            value: row,
            sort_keys: [ordered.sort_keys.as_slice(), &ordered.tie_breakers].concat(),
            finisher: (!needs_one_row).then(|| ("rows".to_owned(), concatenate_rows)),
        };
        let mut keys = Vec::new();
        let mut partition_keys = Vec::new();
        for value in &ordered.partition {
            let key = self.context.add_column("partition", value.sql_type.clone());
            keys.push((key, value.clone()));
            partition_keys.extend(get_column(value).map(|column| (column, self.context.make_reference(key))));
        }
        let aggregate = Aggregate { input: Arc::clone(&ordered.input), keys, calls: vec![call] };
        let Ordered { offset, limit, numberings, .. } = ordered.clone();
        LoweredOrder {
            aggregate: self.context.make_relation(RelationKind::Aggregate(aggregate)),
            unnest: Operator::Unnest(Unnest { source, columns, offset, limit, numberings }),
            partition_keys,
        }
    }
}
