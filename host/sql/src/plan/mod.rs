//! The physical plan: sequences of operators that extend one row of a root table by lookups.
//!
//! Each column has a register. An operator assigns some registers, and then runs the rest of its sequence once for each
//! row that it produces.

mod explain;
mod program;
mod signature;

use std::sync::Arc;

pub use explain::explain_program;
pub use program::{DerivedPlan, Output, Program, ResultColumn, ResultKey, ResultLayout, SubqueryPlan};
use rowmill_core::record::TableName;
pub use signature::hash_program;

use crate::expression::{ColumnId, Expression};
use crate::relation::{AccumulatorCall, Assignment, ListFinisher, Numbering, SortKey};
use crate::value::{Datum, SqlType};

#[derive(Clone)]
pub enum Operator {
    Filter(Expression),
    Assign(Vec<Assignment>),
    Lookup(Lookup),
    /// Produces the rows of `operators`, or one row of `defaults` if there are none.
    Optional {
        operators: Vec<Operator>,
        defaults: Vec<(ColumnId, Datum)>,
    },
    Union(Vec<Vec<Operator>>),
    /// Groups the rows of `input` in memory.
    Aggregate {
        input: Vec<Operator>,
        keys: Vec<(ColumnId, SortKey)>,
        calls: Vec<AccumulatorCall>,
    },
    /// Assigns the values that are packed in `source`.
    Unpack {
        source: ColumnId,
        columns: Vec<ColumnId>,
    },
    Unnest(Unnest),
    /// Produces as many rows as the column's value.
    Repeat(ColumnId),
    Iterate(Iteration),
    /// Produces the rows of a recursive CTE in which one column equals `argument`.
    Recurse {
        recursion: Arc<Recursion>,
        argument: Expression,
    },
    /// The same, from inside the body of the recursion with this `marker`.
    RecurseAgain {
        marker: ColumnId,
        argument: Expression,
        columns: Vec<ColumnId>,
    },
}

/// The columns that are read from one table.
#[derive(Clone)]
pub struct TableAccess {
    pub name: TableName,
    pub derived_plan: Option<Arc<DerivedPlan>>,
    pub fields: Vec<Field>,
}

#[derive(Clone)]
pub struct Field {
    pub name: String,
    pub column: ColumnId,
    pub encoding: FieldEncoding,
}

#[derive(Clone)]
pub enum FieldEncoding {
    /// A column of a source table. A message may lack it unless it `is_required`.
    Source {
        sql_type: SqlType,
        is_required: bool,
    },
    /// The result of an accumulator other than a list.
    Packed,
    List(ListFinisher),
}

/// Produces the rows of a table in which the columns `by` equal `values`.
#[derive(Clone)]
pub struct Lookup {
    /// Identifies the lookup within its query.
    pub id: usize,
    pub table: TableAccess,
    pub by: Vec<String>,
    pub values: Vec<Expression>,
}

/// Produces a range of the sorted rows that are packed in `source`. Each row starts with the key that ranks it.
#[derive(Clone)]
pub struct Unnest {
    pub source: ColumnId,
    pub columns: Vec<ColumnId>,
    pub offset: usize,
    pub limit: Option<usize>,
    pub numberings: Vec<(ColumnId, Numbering)>,
}

/// Produces the current row of a recursive CTE, and every row that follows from it.
#[derive(Clone)]
pub struct Iteration {
    pub columns: Vec<ColumnId>,
    pub reference_columns: Vec<ColumnId>,
    /// Assigns `columns` for each row that follows from `reference_columns`.
    pub step: Vec<Operator>,
    pub distinct_keys: Vec<SortKey>,
}

pub struct Recursion {
    pub marker: ColumnId,
    pub parameter: ColumnId,
    /// Assigns `columns` for each row that matches `parameter`.
    pub body: Vec<Operator>,
    pub columns: Vec<ColumnId>,
    /// The registers that `body` assigns, which a nested call must restore.
    pub assigned_columns: Vec<ColumnId>,
}

/// A root table, and the operators that each of its rows passes through.
#[derive(Clone)]
pub struct Pipeline {
    pub root: TableAccess,
    pub operators: Vec<Operator>,
}

impl Operator {
    pub fn get_nested_sequences(&self) -> Vec<&[Operator]> {
        match self {
            Self::Optional { operators, .. } | Self::Aggregate { input: operators, .. } => vec![operators],
            Self::Union(branches) => branches.iter().map(Vec::as_slice).collect(),
            Self::Iterate(iteration) => vec![&iteration.step],
            Self::Recurse { recursion, .. } => vec![&recursion.body],
            _ => Vec::new(),
        }
    }

    /// Returns the operator's own expressions, without those of nested operators.
    pub fn get_expressions(&self) -> Vec<&Expression> {
        match self {
            Self::Filter(expression)
            | Self::Recurse { argument: expression, .. }
            | Self::RecurseAgain { argument: expression, .. } => vec![expression],
            Self::Assign(assignments) => assignments.iter().map(|(_, value)| value).collect(),
            Self::Lookup(lookup) => lookup.values.iter().collect(),
            Self::Aggregate { keys, calls, .. } => {
                let key_values = keys.iter().map(|(_, key)| &key.expression);
                key_values.chain(calls.iter().flat_map(AccumulatorCall::iter_expressions)).collect()
            }
            Self::Iterate(iteration) => iteration.distinct_keys.iter().map(|key| &key.expression).collect(),
            Self::Optional { .. }
            | Self::Union(_)
            | Self::Unpack { .. }
            | Self::Unnest(_)
            | Self::Repeat(_) => Vec::new(),
        }
    }

    /// Returns the registers that the operator assigns itself.
    pub fn get_assigned_columns(&self) -> Vec<ColumnId> {
        match self {
            Self::Filter(_) | Self::Union(_) | Self::Repeat(_) => Vec::new(),
            Self::Assign(assignments) => assignments.iter().map(|(column, _)| *column).collect(),
            Self::Lookup(lookup) => lookup.table.fields.iter().map(|field| field.column).collect(),
            Self::Optional { defaults, .. } => defaults.iter().map(|(column, _)| *column).collect(),
            Self::Aggregate { keys, calls, .. } => {
                keys.iter().map(|(column, _)| *column).chain(calls.iter().map(|call| call.column)).collect()
            }
            Self::Unpack { columns, .. } | Self::RecurseAgain { columns, .. } => columns.clone(),
            Self::Unnest(unnest) => unnest
                .numberings
                .iter()
                .map(|(column, _)| *column)
                .chain(unnest.columns.iter().copied())
                .collect(),
            Self::Iterate(iteration) => [iteration.columns.as_slice(), &iteration.reference_columns].concat(),
            Self::Recurse { recursion, .. } => {
                [recursion.columns.as_slice(), &[recursion.parameter]].concat()
            }
        }
    }
}

/// Calls `visit` for each of `operators` and for all operators nested in them.
pub fn visit_operators<'a>(operators: &'a [Operator], visit: &mut impl FnMut(&'a Operator)) {
    for operator in operators {
        visit(operator);
        for sequence in operator.get_nested_sequences() {
            visit_operators(sequence, visit);
        }
    }
}
