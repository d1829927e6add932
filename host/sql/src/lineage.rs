//! Finds the source columns that each result column is computed from, for the analysis of masked fields.
//!
//! A count or a condition does not carry the values that it reads. Two columns that a condition equates carry each
//! other's values.

use std::collections::{BTreeMap, BTreeSet};

use rowmill_core::derived::AccumulatorKind;
use rowmill_core::record::TableName;
use rowmill_core::transform::{QueryLineage, ResultField, SourceField};

use crate::expression::{Call, ColumnId, Expression, ExpressionKind, SubqueryId};
use crate::relation::{
    Assignment, QueryContext, Relation, RelationKind, get_equality_operands, visit_expression,
};
use crate::result::ResultColumns;
use crate::value::{Datum, JsonShape};

/// Where the values of each column of a query come from.
struct ColumnGraph<'a> {
    context: &'a QueryContext,
    tables: BTreeMap<ColumnId, &'a TableName>,
    definitions: BTreeMap<ColumnId, Vec<Expression>>,
    equal_columns: BTreeMap<ColumnId, Vec<ColumnId>>,
    visited_subqueries: BTreeSet<SubqueryId>,
}

pub fn trace_lineage(context: &QueryContext, relation: &Relation, result: &ResultColumns) -> QueryLineage {
    let mut graph = ColumnGraph {
        context,
        tables: BTreeMap::new(),
        definitions: BTreeMap::new(),
        equal_columns: BTreeMap::new(),
        visited_subqueries: BTreeSet::new(),
    };
    graph.add_relation(relation);
    let mut fields = Vec::new();
    for column in &result.columns {
        let mut members = Vec::new();
        graph.collect_members(&column.value, &column.name, &mut BTreeSet::new(), &mut members);
        for (path, value) in members {
            fields.push(ResultField {
                path,
                sources: graph.find_sources(value),
                is_key_only: column.is_hidden,
            });
        }
    }
    let key_names = result.key_indexes.iter().map(|index| result.columns[*index].name.clone()).collect();
    QueryLineage { fields, key_names }
}

/// Returns `.a.b` for a call that extracts the constant path `$.a.b` from its first argument.
fn get_extracted_path(call: &Call) -> Option<&str> {
    let ([_, path], "JSON_EXTRACT" | "JSON_VALUE") =
        (call.arguments.as_slice(), call.name.trim_start_matches("dynamic "))
    else {
        return None;
    };
    let Datum::Text(path) = path.get_constant()? else { return None };
    path.strip_prefix('$').filter(|members| {
        members.chars().all(|character| character.is_alphanumeric() || "._".contains(character))
    })
}

impl<'a> ColumnGraph<'a> {
    fn add_relation(&mut self, relation: &'a Relation) {
        match &relation.kind {
            RelationKind::Table(reference) => {
                self.tables.extend(relation.columns.iter().map(|column| (*column, &reference.table.name)))
            }
            RelationKind::Join { conditions, .. } | RelationKind::LeftJoin { conditions, .. } => {
                conditions.iter().for_each(|condition| self.add_equality(condition))
            }
            RelationKind::Extend { assignments, .. } => self.add_assignments(assignments),
            RelationKind::Aggregate(aggregate) => {
                self.add_assignments(&aggregate.keys);
                for call in
                    aggregate.calls.iter().filter(|call| call.accumulator.kind != AccumulatorKind::Count)
                {
                    self.definitions.entry(call.column).or_default().push(call.value.clone());
                }
            }
            RelationKind::Union(branches) => {
                branches.iter().for_each(|branch| self.add_assignments(&branch.assignments))
            }
            RelationKind::Recursive(recursive) => {
                for branch in recursive.anchors.iter().chain(&recursive.steps) {
                    self.add_assignments(&branch.assignments);
                }
                for (reference, column) in recursive.reference_columns.iter().zip(&recursive.columns) {
                    self.definitions
                        .entry(*reference)
                        .or_default()
                        .push(self.context.make_reference(*column));
                }
            }
            RelationKind::SingleRow | RelationKind::Ordered(_) | RelationKind::SelfReference { .. } => {}
        }
        for expression in relation.kind.get_expressions() {
            self.add_subqueries(expression);
        }
        for input in relation.kind.get_inputs() {
            self.add_relation(input);
        }
    }

    fn add_subqueries(&mut self, expression: &Expression) {
        visit_expression(expression, &mut |node| {
            if let ExpressionKind::Subquery(id) = node.kind
                && self.visited_subqueries.insert(id)
            {
                let subquery = self.context.get_subquery(id);
                self.add_relation(&subquery.relation);
                subquery.value.iter().for_each(|value| self.add_subqueries(value));
            }
        });
    }

    fn add_assignments(&mut self, assignments: &[Assignment]) {
        for (column, value) in assignments {
            // A column that is unpacked after a GROUP BY keeps the definition that it had before.
            if !value.get_call_name().is_some_and(|name| name.starts_with("unpack ")) {
                self.definitions.entry(*column).or_default().push(value.clone());
            }
        }
    }

    fn add_equality(&mut self, condition: &Expression) {
        for (left, right) in get_equality_operands(condition) {
            let [left, right] =
                [left, right].map(|operand| Vec::from_iter(self.context.collect_columns([operand])));
            if let ([left], [right]) = (left.as_slice(), right.as_slice()) {
                self.equal_columns.entry(*left).or_default().push(*right);
            }
        }
    }

    /// Splits `value` into the members of the JSON objects that the query builds, and appends each with its path.
    fn collect_members<'e>(
        &'e self,
        value: &'e Expression,
        path: &str,
        visited: &mut BTreeSet<ColumnId>,
        members: &mut Vec<(String, &'e Expression)>,
    ) {
        let shape = value.sql_type.json_shape.as_deref();
        let inputs: &[Expression] = match &value.kind {
            _ if !matches!(shape, Some(JsonShape::Object(_) | JsonShape::Array(_))) => &[],
            ExpressionKind::Column(column) if visited.insert(*column) => {
                self.definitions.get(column).map_or(&[], Vec::as_slice)
            }
            ExpressionKind::Subquery(id) => self.context.get_subquery(*id).value.as_slice(),
            ExpressionKind::Call(call) => &call.arguments,
            ExpressionKind::Column(_) | ExpressionKind::Constant(_) => &[],
        };
        if inputs.is_empty() {
            return members.push((path.to_owned(), value));
        }
        let is_constructor = value.get_call_name().is_some_and(|name| name.starts_with("JSON_OBJECT"));
        for (index, input) in inputs.iter().enumerate() {
            match shape {
                Some(JsonShape::Object(keys)) if is_constructor && keys.len() == inputs.len() => {
                    self.collect_members(input, &format!("{path}.{}", keys[index].0), visited, members)
                }
                _ => self.collect_members(input, path, visited, members),
            }
        }
    }

    fn find_sources(&self, value: &Expression) -> Vec<SourceField> {
        let mut sources = Vec::new();
        // Each column, with the path that is extracted from it.
        let mut pending = Vec::new();
        let mut visited_paths = BTreeMap::<ColumnId, String>::new();
        self.collect_inputs(value, "", &mut pending);
        while let Some((column, mut inner_path)) = pending.pop() {
            match visited_paths.get(&column) {
                Some(visited) if visited.is_empty() || *visited == inner_path => continue,
                // A column that is read at two paths counts as a whole, which also ends a recursive CTE.
                Some(_) => inner_path.clear(),
                None => {}
            }
            if let Some(&table) = self.tables.get(&column) {
                let path = format!("{}{inner_path}", self.context.get_column(column).name);
                sources.push(SourceField { table: table.clone(), path });
            }
            for definition in self.definitions.get(&column).into_iter().flatten() {
                self.collect_inputs(definition, &inner_path, &mut pending);
            }
            let equal_columns = self.equal_columns.get(&column).into_iter().flatten();
            pending.extend(equal_columns.map(|other| (*other, inner_path.clone())));
            visited_paths.insert(column, inner_path);
        }
        sources
    }

    /// Appends the columns that the part `inner_path` of `value` is computed from, each with the part that is read.
    fn collect_inputs(&self, value: &Expression, inner_path: &str, inputs: &mut Vec<(ColumnId, String)>) {
        match &value.kind {
            _ if value.sql_type.is_predicate => {}
            ExpressionKind::Constant(_) => {}
            ExpressionKind::Column(column) => inputs.push((*column, inner_path.to_owned())),
            ExpressionKind::Subquery(id) => {
                if let Some(value) = &self.context.get_subquery(*id).value {
                    self.collect_inputs(value, inner_path, inputs);
                }
            }
            ExpressionKind::Call(call) => match get_extracted_path(call) {
                Some(path) => self.collect_inputs(&call.arguments[0], &format!("{path}{inner_path}"), inputs),
                None => {
                    let is_conversion = call.arguments.len() == 1
                        && !["JSON_OBJECT", "JSON_ARRAY"].iter().any(|name| call.name.starts_with(name));
                    for argument in &call.arguments {
                        self.collect_inputs(argument, if is_conversion { inner_path } else { "" }, inputs);
                    }
                }
            },
        }
    }
}
