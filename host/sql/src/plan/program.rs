//! A pipeline with everything that is needed to run it as a transform.

use std::collections::BTreeMap;
use std::sync::Arc;

use rowmill_core::derived::DerivedTable;
use rowmill_core::lookup::LookupDeclaration;
use rowmill_core::record::Table;

use super::{Lookup, Operator, Pipeline, TableAccess, visit_operators};
use crate::expression::{ColumnId, Expression, SubqueryId};
use crate::relation::{AccumulatorCall, ColumnSet, SortKey, get_column, visit_expression};
use crate::value::ResultEncoder;

pub struct Program {
    pub pipeline: Pipeline,
    pub output: Output,
    pub subqueries: BTreeMap<SubqueryId, Arc<SubqueryPlan>>,
    pub lookup_declarations: Vec<LookupDeclaration>,
    /// Maps `Lookup::id` to an index into `lookup_declarations`.
    pub lookup_handles: Vec<usize>,
    /// For each of `lookup_declarations`, the lookup's table with only the fields that the program reads.
    pub lookup_tables: Vec<TableAccess>,
    pub register_count: usize,
}

/// The plan of a scalar subquery, or without `value` of an EXISTS.
pub struct SubqueryPlan {
    pub operators: Vec<Operator>,
    pub value: Option<Expression>,
}

pub struct DerivedPlan {
    pub definition: Arc<DerivedTable>,
    /// What the table holds, for `rowmill explain`.
    pub description: String,
    pub feeders: Vec<Arc<Program>>,
}

/// What a program makes of each row of its pipeline.
#[derive(Clone)]
pub enum Output {
    /// A contribution to the group that `key_prefix` and `keys` identify.
    Contribution {
        key_prefix: Option<ColumnId>,
        keys: Vec<SortKey>,
        calls: Vec<AccumulatorCall>,
    },
    Result(ResultLayout),
}

#[derive(Clone)]
pub struct ResultLayout {
    /// Has a column for each of `columns`.
    pub table: Arc<Table>,
    pub columns: Vec<ResultColumn>,
    pub key: ResultKey,
}

#[derive(Clone)]
pub struct ResultColumn {
    pub name: String,
    pub value: Expression,
    pub encoder: ResultEncoder,
    /// Whether the column only supplies the key, and is not a field of the record.
    pub is_hidden: bool,
}

#[derive(Clone, Debug)]
pub struct ResultKey {
    pub column_indexes: Vec<usize>,
    /// Whether the key is that of the root's row, so that no other row of the root can produce it.
    pub is_root_key: bool,
    /// Whether the query proves that no two rows have the same key, unless it is null.
    pub is_proven_unique: bool,
    /// Whether a key that is null or empty is replaced by text that a document can have as its id.
    pub escapes_missing_values: bool,
    /// Whether a null in the key identifies a row of a table.
    pub is_nullable: bool,
}

impl Output {
    pub fn get_expressions(&self) -> Vec<&Expression> {
        match self {
            Self::Contribution { keys, calls, .. } => {
                let key_values = keys.iter().map(|key| &key.expression);
                key_values.chain(calls.iter().flat_map(AccumulatorCall::iter_expressions)).collect()
            }
            Self::Result(layout) => layout.columns.iter().map(|column| &column.value).collect(),
        }
    }
}

impl Program {
    /// Returns the table of `lookup`, with only the fields that the program reads.
    #[inline]
    pub fn get_lookup_table(&self, lookup: &Lookup) -> &TableAccess {
        &self.lookup_tables[self.lookup_handles[lookup.id]]
    }

    /// Returns the registers that an operator, a subquery or the output reads.
    pub fn collect_read_columns(&self) -> ColumnSet {
        let mut columns = ColumnSet::new();
        let mut expressions = self.output.get_expressions();
        expressions.extend(self.subqueries.values().flat_map(|subquery| &subquery.value));
        self.visit_all_operators(&mut |operator| {
            expressions.extend(operator.get_expressions());
            match operator {
                Operator::Unpack { source, .. } | Operator::Repeat(source) => drop(columns.insert(*source)),
                Operator::Unnest(unnest) => drop(columns.insert(unnest.source)),
                _ => {}
            }
        });
        for expression in expressions {
            visit_expression(expression, &mut |node| columns.extend(get_column(node)));
        }
        columns
    }

    fn visit_all_operators<'a>(&'a self, visit: &mut impl FnMut(&'a Operator)) {
        visit_operators(&self.pipeline.operators, visit);
        for subquery in self.subqueries.values() {
            visit_operators(&subquery.operators, visit);
        }
    }

    /// Returns the lookups of the pipeline and of its subqueries.
    pub fn get_lookups(&self) -> Vec<&Lookup> {
        let mut lookups = Vec::new();
        self.visit_all_operators(&mut |operator| {
            if let Operator::Lookup(lookup) = operator {
                lookups.push(lookup);
            }
        });
        lookups
    }

    /// Returns the root, and then each table that is looked up.
    pub fn get_tables(&self) -> Vec<&TableAccess> {
        let lookup_tables = self.get_lookups().into_iter().map(|lookup| &lookup.table);
        [&self.pipeline.root].into_iter().chain(lookup_tables).collect()
    }

    /// Appends the derived tables that the program needs and `plans` lacks. Each follows the tables that it is built from.
    pub fn collect_derived_plans(&self, plans: &mut Vec<Arc<DerivedPlan>>) {
        for plan in self.get_tables().into_iter().flat_map(|table| &table.derived_plan) {
            if plans.iter().all(|known| known.definition.table.name != plan.definition.table.name) {
                for feeder in &plan.feeders {
                    feeder.collect_derived_plans(plans);
                }
                plans.push(Arc::clone(plan));
            }
        }
    }
}
