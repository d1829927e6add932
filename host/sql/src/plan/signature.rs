//! Hashes what a program computes. The hash does not depend on aliases, formatting or columns that are not read.

use foldhash::HashMap;
use xxhash_rust::xxh3::Xxh3;

use super::{FieldEncoding, Operator, Output, Program, TableAccess};
use crate::expression::{ColumnId, Expression, ExpressionKind};
use crate::relation::{AccumulatorCall, SortKey, describe_expression};

/// Increase this when a change to the evaluation gives other results, or to the packing other bytes, for the same plan.
const SEMANTICS_VERSION: u64 = 1;

struct Signature<'a> {
    program: &'a Program,
    hasher: Xxh3,
    /// Numbers the columns in the order of their first use.
    column_numbers: HashMap<ColumnId, usize>,
    subquery_numbers: HashMap<usize, usize>,
}

pub fn hash_program(program: &Program) -> u64 {
    let mut signature = Signature {
        program,
        hasher: Xxh3::with_seed(SEMANTICS_VERSION),
        column_numbers: HashMap::default(),
        subquery_numbers: HashMap::default(),
    };
    signature.add_table(&program.pipeline.root);
    signature.add_operators(&program.pipeline.operators);
    signature.add_output(&program.output);
    signature.hasher.digest()
}

impl Signature<'_> {
    fn add_text(&mut self, text: &str) {
        self.hasher.update(&(text.len() as u64).to_le_bytes());
        self.hasher.update(text.as_bytes());
    }

    fn get_column_number(&mut self, column: ColumnId) -> usize {
        let next_number = self.column_numbers.len();
        *self.column_numbers.entry(column).or_insert(next_number)
    }

    fn add_columns(&mut self, columns: impl IntoIterator<Item = ColumnId>) {
        let numbers: Vec<usize> = columns.into_iter().map(|column| self.get_column_number(column)).collect();
        self.add_text(&format!("{numbers:?}"));
    }

    fn add_expression(&mut self, expression: &Expression) {
        let description = describe_expression(expression, &mut |leaf| self.describe_leaf(leaf));
        self.add_text(&description);
    }

    fn describe_leaf(&mut self, leaf: &Expression) -> String {
        let subquery = match leaf.kind {
            ExpressionKind::Column(column) => return format!("#{}", self.get_column_number(column)),
            ExpressionKind::Subquery(subquery) => subquery,
            _ => return String::new(),
        };
        if !self.subquery_numbers.contains_key(&subquery.0) {
            self.subquery_numbers.insert(subquery.0, self.subquery_numbers.len());
            let plan = &self.program.subqueries[&subquery];
            self.add_operators(&plan.operators);
            for value in plan.value.iter() {
                self.add_expression(value);
            }
        }
        format!("subquery {}", self.subquery_numbers[&subquery.0])
    }

    fn add_table(&mut self, table: &TableAccess) {
        self.add_text(&table.name.to_string());
        for field in &table.fields {
            self.add_text(&field.name);
            self.add_columns([field.column]);
            if let FieldEncoding::Source { sql_type, is_required } = &field.encoding {
                self.add_text(&format!("{} {is_required}", sql_type.describe()));
            }
        }
    }

    /// Adds what `AccumulatorCall::iter_expressions` omits.
    fn add_calls(&mut self, calls: &[AccumulatorCall]) {
        for call in calls {
            let directions: Vec<bool> =
                call.sort_keys.iter().map(|key: &SortKey| key.is_descending).collect();
            let finisher = call.finisher.as_ref().map(|(name, _)| name);
            self.add_text(&format!("{:?} {directions:?} {finisher:?}", call.accumulator));
        }
    }

    fn add_operators(&mut self, operators: &[Operator]) {
        self.add_text(&operators.len().to_string());
        for operator in operators {
            self.add_parameters(operator);
            for sequence in operator.get_nested_sequences() {
                self.add_operators(sequence);
            }
            for expression in operator.get_expressions() {
                self.add_expression(expression);
            }
            self.add_columns(operator.get_assigned_columns());
        }
    }

    fn add_parameters(&mut self, operator: &Operator) {
        let (name, column) = match operator {
            Operator::Filter(_) => ("filter", None),
            Operator::Assign(_) => ("assign", None),
            Operator::Optional { .. } => ("optional", None),
            Operator::Union(_) => ("union", None),
            Operator::Iterate(_) => ("iterate", None),
            Operator::Unpack { source, .. } => ("unpack", Some(*source)),
            Operator::Repeat(column) => ("repeat", Some(*column)),
            Operator::Recurse { recursion, .. } => ("recurse", Some(recursion.marker)),
            Operator::RecurseAgain { marker, .. } => ("recurse again", Some(*marker)),
            Operator::Lookup(lookup) => {
                self.add_table(&lookup.table);
                self.add_text(&format!("{:?}", lookup.by));
                ("lookup", None)
            }
            Operator::Aggregate { calls, .. } => {
                self.add_calls(calls);
                ("aggregate", None)
            }
            Operator::Unnest(unnest) => {
                let numberings: Vec<_> = unnest.numberings.iter().map(|(_, numbering)| numbering).collect();
                self.add_text(&format!("{} {:?} {numberings:?}", unnest.offset, unnest.limit));
                ("unnest", Some(unnest.source))
            }
        };
        self.add_text(name);
        self.add_columns(column);
    }

    fn add_output(&mut self, output: &Output) {
        for expression in output.get_expressions() {
            self.add_expression(expression);
        }
        match output {
            Output::Contribution { key_prefix, calls, .. } => {
                self.add_columns(*key_prefix);
                self.add_calls(calls);
            }
            Output::Result(layout) => {
                self.add_text(&format!("{:?}", layout.key));
                for column in &layout.columns {
                    self.add_text(&format!("{} {}", column.name, column.is_hidden));
                }
            }
        }
    }
}
