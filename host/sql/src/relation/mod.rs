//! The logical plan: a tree of relational operators with resolved names and types.
//!
//! All columns of a query are numbered in one sequence. A relation *defines* some of them, and may read *outer columns*,
//! which an enclosing query or an earlier table of a join defines.

mod context;
mod expressions;
mod keys;
mod pruning;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use context::QueryContext;
pub use expressions::{
    describe_expression, get_column, get_equality_operands, get_signature, make_column_unpacker,
    make_key_value, make_row_packer, rewrite_expression, split_conjunction, visit_expression,
};
pub use keys::{find_unique_keys, is_determined};
pub use pruning::prune_columns;
use rowmill_core::derived::Accumulator;

use crate::catalog::SourceTable;
use crate::error::EvaluationResult;
use crate::expression::{ColumnId, Expression};
use crate::value::{Datum, SortKeyEncoder};

pub type ColumnSet = BTreeSet<ColumnId>;

/// A column with the expression that computes it.
pub type Assignment = (ColumnId, Expression);

pub struct Relation {
    pub kind: RelationKind,
    /// The columns that the relation provides. After `prune_columns`, only those that are read.
    pub columns: ColumnSet,
    pub outer_columns: ColumnSet,
}

#[derive(Clone)]
pub enum RelationKind {
    Table(TableReference),
    /// The one row of a SELECT without FROM.
    SingleRow,
    /// An inner join. With one input, it is a filter.
    Join {
        inputs: Vec<Arc<Relation>>,
        conditions: Vec<Expression>,
    },
    LeftJoin {
        left: Arc<Relation>,
        right: Arc<Relation>,
        conditions: Vec<Expression>,
    },
    /// Adds computed columns to those of `input`.
    Extend {
        input: Arc<Relation>,
        assignments: Vec<Assignment>,
    },
    Aggregate(Aggregate),
    Ordered(Ordered),
    /// UNION ALL. Each branch assigns the same columns.
    Union(Vec<Branch>),
    Recursive(Recursive),
    /// The reference of a recursive CTE to itself. `marker` is that of the `Recursive`.
    SelfReference {
        marker: ColumnId,
        columns: Vec<ColumnId>,
    },
}

#[derive(Clone)]
pub struct TableReference {
    pub table: Arc<SourceTable>,
    pub columns: Vec<ColumnId>,
    /// The table's key, if it has one, and then its other unique keys.
    pub unique_keys: Vec<Vec<ColumnId>>,
}

#[derive(Clone)]
pub struct Branch {
    pub input: Arc<Relation>,
    pub assignments: Vec<Assignment>,
}

#[derive(Clone)]
pub struct SortKey {
    pub expression: Expression,
    pub encoder: SortKeyEncoder,
    pub is_descending: bool,
}

#[derive(Clone)]
pub struct Aggregate {
    pub input: Arc<Relation>,
    /// The GROUP BY values. Without any, there is exactly one row, even if `input` is empty.
    pub keys: Vec<Assignment>,
    pub calls: Vec<AccumulatorCall>,
}

/// Combines the values of a `List` accumulator into its result.
pub type ListFinisher = Arc<dyn Fn(Vec<Datum>) -> EvaluationResult<Datum> + Send + Sync>;

#[derive(Clone)]
pub struct AccumulatorCall {
    pub column: ColumnId,
    pub accumulator: Accumulator,
    pub value: Expression,
    pub sort_keys: Vec<SortKey>,
    /// For a `List`: the function's name with its parameters, and the function.
    pub finisher: Option<(String, ListFinisher)>,
}

/// Sorts each partition of `input`, keeps a range of its rows, and numbers them.
#[derive(Clone)]
pub struct Ordered {
    pub input: Arc<Relation>,
    pub partition: Vec<Expression>,
    /// The ORDER BY values.
    pub sort_keys: Vec<SortKey>,
    /// The values that order rows with equal `sort_keys`.
    pub tie_breakers: Vec<SortKey>,
    pub offset: usize,
    pub limit: Option<usize>,
    pub numberings: Vec<(ColumnId, Numbering)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Numbering {
    RowNumber,
    Rank,
    DenseRank,
}

#[derive(Clone)]
pub struct Recursive {
    /// A column without a value. It is an outer column of every relation that contains the self-reference.
    pub marker: ColumnId,
    pub columns: Vec<ColumnId>,
    /// The columns of the self-reference, in the order of `columns`.
    pub reference_columns: Vec<ColumnId>,
    /// The branches that do not refer to the CTE. Like `steps`, each assigns `columns` in order.
    pub anchors: Vec<Branch>,
    pub steps: Vec<Branch>,
    /// The keys that identify duplicate rows under UNION DISTINCT. Empty under UNION ALL.
    pub distinct_keys: Vec<SortKey>,
}

/// A scalar subquery, or without `value` an EXISTS.
#[derive(Clone)]
pub struct Subquery {
    pub relation: Arc<Relation>,
    pub value: Option<Expression>,
    pub outer_columns: ColumnSet,
}

fn get_assigned_columns(assignments: &[Assignment]) -> impl Iterator<Item = ColumnId> {
    assignments.iter().map(|(column, _)| *column)
}

fn get_assigned_values(assignments: &[Assignment]) -> impl Iterator<Item = &Expression> {
    assignments.iter().map(|(_, expression)| expression)
}

impl AccumulatorCall {
    pub fn iter_expressions(&self) -> impl Iterator<Item = &Expression> {
        self.sort_keys.iter().map(|key| &key.expression).chain([&self.value])
    }
}

impl RelationKind {
    pub fn get_inputs(&self) -> Vec<&Arc<Relation>> {
        match self {
            Self::Table(_) | Self::SingleRow | Self::SelfReference { .. } => Vec::new(),
            Self::Join { inputs, .. } => inputs.iter().collect(),
            Self::LeftJoin { left, right, .. } => vec![left, right],
            Self::Extend { input, .. }
            | Self::Aggregate(Aggregate { input, .. })
            | Self::Ordered(Ordered { input, .. }) => vec![input],
            Self::Union(branches) => branches.iter().map(|branch| &branch.input).collect(),
            Self::Recursive(recursive) => {
                recursive.anchors.iter().chain(&recursive.steps).map(|branch| &branch.input).collect()
            }
        }
    }

    pub fn get_inputs_mut(&mut self) -> Vec<&mut Arc<Relation>> {
        fn get_branch_input(branch: &mut Branch) -> &mut Arc<Relation> {
            &mut branch.input
        }
        match self {
            Self::Table(_) | Self::SingleRow | Self::SelfReference { .. } => Vec::new(),
            Self::Join { inputs, .. } => inputs.iter_mut().collect(),
            Self::LeftJoin { left, right, .. } => vec![left, right],
            Self::Extend { input, .. } => vec![input],
            Self::Aggregate(aggregate) => vec![&mut aggregate.input],
            Self::Ordered(ordered) => vec![&mut ordered.input],
            Self::Union(branches) => branches.iter_mut().map(get_branch_input).collect(),
            Self::Recursive(recursive) => {
                recursive.anchors.iter_mut().chain(&mut recursive.steps).map(get_branch_input).collect()
            }
        }
    }

    /// Returns the expressions of this operator, without those of its inputs.
    pub fn get_expressions(&self) -> Vec<&Expression> {
        match self {
            Self::Table(_) | Self::SingleRow | Self::SelfReference { .. } => Vec::new(),
            Self::Join { conditions, .. } | Self::LeftJoin { conditions, .. } => conditions.iter().collect(),
            Self::Extend { assignments, .. } => get_assigned_values(assignments).collect(),
            Self::Aggregate(Aggregate { keys, calls, .. }) => get_assigned_values(keys)
                .chain(calls.iter().flat_map(AccumulatorCall::iter_expressions))
                .collect(),
            Self::Ordered(ordered) => {
                let sort_keys = ordered.sort_keys.iter().chain(&ordered.tie_breakers);
                sort_keys.map(|key| &key.expression).chain(&ordered.partition).collect()
            }
            Self::Union(branches) => {
                branches.iter().flat_map(|branch| get_assigned_values(&branch.assignments)).collect()
            }
            Self::Recursive(recursive) => {
                let branches = recursive.anchors.iter().chain(&recursive.steps);
                branches.flat_map(|branch| get_assigned_values(&branch.assignments)).collect()
            }
        }
    }

    /// Returns the columns that this operator assigns itself.
    fn get_own_columns(&self) -> ColumnSet {
        match self {
            Self::SingleRow | Self::Join { .. } | Self::LeftJoin { .. } => ColumnSet::new(),
            Self::Table(TableReference { columns, .. })
            | Self::SelfReference { columns, .. }
            | Self::Recursive(Recursive { columns, .. }) => columns.iter().copied().collect(),
            Self::Extend { assignments, .. } => get_assigned_columns(assignments).collect(),
            Self::Aggregate(Aggregate { keys, calls, .. }) => {
                get_assigned_columns(keys).chain(calls.iter().map(|call| call.column)).collect()
            }
            Self::Ordered(ordered) => ordered.numberings.iter().map(|(column, _)| *column).collect(),
            Self::Union(branches) => {
                branches.iter().flat_map(|branch| get_assigned_columns(&branch.assignments)).collect()
            }
        }
    }

    /// Whether the relation also provides the columns of its inputs.
    fn passes_input_columns(&self) -> bool {
        matches!(self, Self::Join { .. } | Self::LeftJoin { .. } | Self::Extend { .. } | Self::Ordered(_))
    }
}
