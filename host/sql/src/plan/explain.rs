//! Describes a plan for `rowmill explain`.

use std::sync::Arc;

use super::{DerivedPlan, Operator, Program, TableAccess};
use crate::expression::{Expression, ExpressionKind};
use crate::relation::visit_expression;

struct Explanation<'a> {
    derived_plans: &'a [Arc<DerivedPlan>],
    lines: Vec<String>,
}

/// Returns the lines that describe `program` and the derived tables that it needs.
pub fn explain_program(program: &Program) -> Vec<String> {
    let mut derived_plans = Vec::new();
    program.collect_derived_plans(&mut derived_plans);
    let mut explanation = Explanation { derived_plans: &derived_plans, lines: Vec::new() };
    explanation.add_program(program, 0);
    for (index, plan) in derived_plans.iter().enumerate() {
        explanation.add_line(0, format!("derived table {}: {}", index + 1, plan.description));
        for feeder in &plan.feeders {
            explanation.add_program(feeder, 1);
        }
    }
    explanation.lines
}

impl Explanation<'_> {
    fn add_line(&mut self, depth: usize, text: String) {
        self.lines.push(format!("{}{text}", "  ".repeat(depth)));
    }

    fn get_table_name(&self, table: &TableAccess) -> String {
        match self.derived_plans.iter().position(|plan| plan.definition.table.name == table.name) {
            Some(index) => format!("derived table {}", index + 1),
            None => table.name.to_string(),
        }
    }

    fn add_program(&mut self, program: &Program, depth: usize) {
        let root = &program.pipeline.root;
        let storage = if program.lookup_declarations.is_empty() { "" } else { "; stores its rows" };
        let columns = describe_columns(root, "reads");
        self.add_line(depth, format!("for each row of {}{columns}{storage}", self.get_table_name(root)));
        self.add_operators(program, &program.pipeline.operators, depth + 1);
        self.add_subqueries(program, program.output.get_expressions(), depth + 1);
    }

    fn add_subqueries(&mut self, program: &Program, expressions: Vec<&Expression>, depth: usize) {
        for expression in expressions {
            visit_expression(expression, &mut |node| {
                if let ExpressionKind::Subquery(subquery) = node.kind {
                    let plan = &program.subqueries[&subquery];
                    self.add_line(depth, if plan.value.is_some() { "subquery" } else { "exists" }.to_owned());
                    self.add_operators(program, &plan.operators, depth + 1);
                }
            });
        }
    }

    fn add_operators(&mut self, program: &Program, operators: &[Operator], depth: usize) {
        for operator in operators {
            if let Some(text) = self.describe_operator(program, operator) {
                self.add_line(depth, text);
            }
            for sequence in operator.get_nested_sequences() {
                let is_union = matches!(operator, Operator::Union(_));
                if is_union {
                    self.add_line(depth + 1, "branch".to_owned());
                }
                self.add_operators(program, sequence, depth + 1 + usize::from(is_union));
            }
            self.add_subqueries(program, operator.get_expressions(), depth);
        }
    }

    fn describe_operator(&self, program: &Program, operator: &Operator) -> Option<String> {
        let text = match operator {
            Operator::Lookup(lookup) => {
                let name = self.get_table_name(&lookup.table);
                let columns = describe_columns(program.get_lookup_table(lookup), "stores");
                return Some(match (lookup.by.is_empty(), &lookup.table.derived_plan) {
                    (true, _) => format!("scan all rows of {name}{columns}"),
                    (false, Some(_)) => format!("look up {name}"),
                    (false, None) => format!("look up {name} by {}{columns}", lookup.by.join(", ")),
                });
            }
            Operator::Filter(_) => "filter",
            Operator::Optional { .. } => "left join",
            Operator::Union(_) => "union",
            Operator::Aggregate { .. } => "aggregate in memory",
            Operator::Unnest(_) => "number the sorted rows",
            Operator::Iterate(_) => "recurse from the anchor",
            Operator::Recurse { .. } => "recurse towards the anchor",
            Operator::RecurseAgain { .. } => "recurse again",
            Operator::Assign(_) | Operator::Unpack { .. } | Operator::Repeat(_) => return None,
        };
        Some(text.to_owned())
    }
}

fn describe_columns(table: &TableAccess, verb: &str) -> String {
    if table.derived_plan.is_some() || table.fields.is_empty() {
        return String::new();
    }
    let names: Vec<&str> = table.fields.iter().map(|field| field.name.as_str()).collect();
    format!("; {verb} {}", names.join(", "))
}
