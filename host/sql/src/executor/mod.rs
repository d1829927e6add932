//! Runs a program on one row of its root.

mod aggregation;
mod fields;
mod output;
mod recursion;
mod transform;

use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};
use rowmill_core::lookup::LookupContext;
use rowmill_core::record::{DataType, Operand, Record, Value, unpack_values};
pub use transform::QueryTransform;

use crate::expression::{ColumnId, Environment, SubqueryId};
use crate::plan::{Lookup, Operator, Program, Unnest};
use crate::relation::Numbering;
use crate::value::Datum;

/// The most rows that the operators may produce for one row of the root.
const MAX_INTERMEDIATE_ROWS: usize = 10_000_000;

/// `Break` if the consumer needs no further rows.
type Flow = Result<ControlFlow<()>>;
/// Receives each row of a sequence of operators, in the executor's registers.
type Consumer<'a, 'b> = &'b mut dyn FnMut(&mut Executor<'a>) -> Flow;

const CONTINUE: Flow = Ok(ControlFlow::Continue(()));

/// The allocations that are reused from one row to the next.
#[derive(Default)]
struct Buffers {
    registers: Vec<Datum>,
    /// Empty lists for the values of looked-up rows.
    value_lists: Vec<Vec<Datum>>,
    lookup_values: Vec<u8>,
    lookup_row: Record,
}

struct Executor<'a> {
    program: &'a Program,
    buffers: &'a mut Buffers,
    lookups: Option<&'a mut LookupContext>,
    active_recursions: Vec<recursion::ActiveRecursion<'a>>,
    row_count: usize,
}

impl Environment for Executor<'_> {
    #[inline]
    fn get_column(&self, column: ColumnId) -> &Datum {
        &self.buffers.registers[column.0]
    }

    fn evaluate_subquery(&mut self, subquery: SubqueryId) -> Result<Datum> {
        let plan = &self.program.subqueries[&subquery];
        let Some(value) = &plan.value else {
            let flow = self.run(&plan.operators, &mut |_| Ok(ControlFlow::Break(())))?;
            return Ok(Datum::from_bool(flow.is_break()));
        };
        let mut result = None;
        self.run_to_end(&plan.operators, |executor| {
            ensure!(result.is_none(), "a scalar subquery returns more than one row; add an aggregate function, or ORDER BY with LIMIT 1");
            result = Some(value.evaluate(executor)?);
            Ok(())
        })?;
        Ok(result.unwrap_or_default())
    }
}

impl<'a> Executor<'a> {
    #[inline]
    fn set_column(&mut self, column: ColumnId, value: Datum) {
        self.buffers.registers[column.0] = value;
    }

    fn set_columns(&mut self, columns: &[ColumnId], values: impl IntoIterator<Item = Datum>) {
        for (column, value) in columns.iter().zip(values) {
            self.set_column(*column, value);
        }
    }

    fn get_columns(&self, columns: &[ColumnId]) -> Vec<Datum> {
        columns.iter().map(|column| self.get_column(*column).clone()).collect()
    }

    fn count_rows(&mut self, row_count: usize) -> Result<()> {
        self.row_count += row_count;
        ensure!(
            self.row_count <= MAX_INTERMEDIATE_ROWS,
            "the query joins over {MAX_INTERMEDIATE_ROWS} rows to one row; join each table by an equality"
        );
        Ok(())
    }

    fn run_to_end(
        &mut self,
        operators: &'a [Operator],
        mut consume: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.run(operators, &mut |executor| consume(executor).map(ControlFlow::Continue)).map(drop)
    }

    fn run(&mut self, mut operators: &'a [Operator], consume: Consumer<'a, '_>) -> Flow {
        while let Some((operator, rest)) = operators.split_first() {
            match operator {
                Operator::Filter(condition) => {
                    if condition.evaluate_condition(self)? != Some(true) {
                        return CONTINUE;
                    }
                }
                Operator::Assign(assignments) => {
                    for (column, expression) in assignments {
                        let value = expression.evaluate(self)?;
                        self.set_column(*column, value);
                    }
                }
                Operator::Unpack { source, columns } => {
                    let packed = self.get_column(*source).clone();
                    self.set_columns(columns, unpack_values(&packed.to_bytes()).map(Datum::unpack));
                }
                _ => {
                    return recursion::grow_stack(|| {
                        self.produce_rows(operator, &mut |executor| executor.run(rest, consume))
                    });
                }
            }
            operators = rest;
        }
        consume(self)
    }

    /// Runs an operator that can produce several rows.
    fn produce_rows(&mut self, operator: &'a Operator, consume: Consumer<'a, '_>) -> Flow {
        match operator {
            Operator::Lookup(lookup) => self.look_up(lookup, consume),
            Operator::Optional { operators, defaults } => {
                let mut has_row = false;
                let flow = self.run(operators, &mut |executor| {
                    has_row = true;
                    consume(executor)
                })?;
                if has_row {
                    return Ok(flow);
                }
                for (column, value) in defaults {
                    self.set_column(*column, value.clone());
                }
                consume(self)
            }
            Operator::Union(branches) => {
                self.repeat(branches, |executor, branch| executor.run(branch, consume))
            }
            Operator::Aggregate { input, keys, calls } => self.aggregate(input, keys, calls, consume),
            Operator::Unnest(unnest) => self.unnest(unnest, consume),
            Operator::Repeat(column) => {
                self.repeat(0..self.get_column(*column).to_integer(), |executor, _| consume(executor))
            }
            Operator::Iterate(iteration) => self.iterate(iteration, consume),
            Operator::Recurse { recursion, argument } => {
                self.recurse(recursion, argument, &recursion.columns, consume)
            }
            Operator::RecurseAgain { marker, argument, columns } => {
                let mut recursions = self.active_recursions.iter().rev().map(|active| active.recursion);
                let recursion = recursions
                    .find(|recursion| recursion.marker == *marker)
                    .context("no recursion is active")?;
                self.recurse(recursion, argument, columns, consume)
            }
            Operator::Filter(_) | Operator::Assign(_) | Operator::Unpack { .. } => {
                self.run(std::slice::from_ref(operator), consume)
            }
        }
    }

    /// Calls `produce` for each of `items`, until it breaks.
    #[inline]
    fn repeat<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut produce: impl FnMut(&mut Self, T) -> Flow,
    ) -> Flow {
        for item in items {
            self.count_rows(1)?;
            if produce(self, item)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        CONTINUE
    }

    fn look_up(&mut self, lookup: &'a Lookup, consume: Consumer<'a, '_>) -> Flow {
        let mut values = self.buffers.value_lists.pop().unwrap_or_default();
        for expression in &lookup.values {
            values.push(expression.evaluate(self)?);
        }
        let row_count = self.read_rows(lookup, &mut values)?;
        let fields = &self.program.get_lookup_table(lookup).fields;
        let mut row_values = values.drain(..);
        let flow = self.repeat(0..row_count, |executor, _| {
            for (field, value) in fields.iter().zip(&mut row_values) {
                executor.set_column(field.column, value);
            }
            consume(executor)
        });
        drop(row_values);
        self.buffers.value_lists.push(values);
        flow
    }

    /// Replaces the lookup's `values` by the fields of all matching rows, and returns the number of rows. The rows are
    /// read first, because the lookup context serves one lookup at a time.
    fn read_rows(&mut self, lookup: &Lookup, values: &mut Vec<Datum>) -> Result<usize> {
        let Buffers { lookup_values, lookup_row, .. } = &mut *self.buffers;
        lookup_values.clear();
        for value in values.drain(..) {
            value.with_value(|value| value.pack(lookup_values));
        }
        let to_operand = |value| Operand {
            value,
            data_type: DataType::from_value(value),
            text_properties: None,
            is_constant: false,
        };
        let mut operands: Vec<Operand<'_>> = unpack_values(lookup_values).map(to_operand).collect();
        let context = self.lookups.as_deref_mut().context("the query's lookups are not bound")?;
        let Some(prepared) = context.prepare_lookup(self.program.lookup_handles[lookup.id], &mut operands)?
        else {
            return Ok(0);
        };
        let table = self.program.get_lookup_table(lookup);
        let mut row_count = 0;
        context.visit_rows(&prepared, |load| {
            load(lookup_row)?;
            fields::read_fields(table, &lookup_row.fields, values)?;
            row_count += 1;
            Ok(row_count <= MAX_INTERMEDIATE_ROWS)
        })?;
        Ok(row_count)
    }

    fn unnest(&mut self, unnest: &Unnest, consume: Consumer<'a, '_>) -> Flow {
        let source = self.get_column(unnest.source).clone();
        let packed = source.to_bytes();
        let values: Vec<Value<'_>> = unpack_values(&packed).collect();
        let rows = (1..).zip(values.chunks(unnest.columns.len() + 1));
        let (mut rank, mut dense_rank, mut rank_key) = (0, 0, None);
        self.repeat(
            rows.skip(unnest.offset).take(unnest.limit.unwrap_or(usize::MAX)),
            |executor, (row_number, row)| {
                if rank_key.replace(row[0]) != Some(row[0]) {
                    rank = row_number;
                    dense_rank += 1;
                }
                executor.set_columns(&unnest.columns, row[1..].iter().copied().map(Datum::unpack));
                for (column, numbering) in &unnest.numberings {
                    let number = match numbering {
                        Numbering::RowNumber => row_number,
                        Numbering::Rank => rank,
                        Numbering::DenseRank => dense_rank,
                    };
                    executor.set_column(*column, Datum::Uint(number));
                }
                consume(executor)
            },
        )
    }
}
