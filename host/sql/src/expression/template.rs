//! Expressions over placeholders, which use an argument's value several times without copying its expression.

use anyhow::bail;

use super::call::with_values;
use super::{ColumnId, Environment, Expression, ExpressionKind, SubqueryId};
use crate::error::{EvaluationResult, QueryResult};
use crate::value::Datum;

/// The values of a call's arguments that are not constant, as the columns of a template.
pub(super) struct ArgumentValues<'a>(pub &'a [Datum]);

impl Environment for ArgumentValues<'_> {
    fn get_column(&self, column: ColumnId) -> &Datum {
        &self.0[column.0]
    }

    fn evaluate_subquery(&mut self, _subquery: SubqueryId) -> EvaluationResult<Datum> {
        bail!("a template refers to a subquery")
    }
}

/// Stand-ins for the arguments of a call.
pub(super) struct Placeholders {
    /// For each argument, the constant itself or a reference to its value in `ArgumentValues`.
    pub expressions: Vec<Expression>,
    /// The indexes of the arguments that are not constant.
    pub variable_indexes: Vec<usize>,
}

impl Placeholders {
    pub fn new(arguments: &[Expression]) -> Self {
        let mut placeholders = Self { expressions: Vec::new(), variable_indexes: Vec::new() };
        for (index, argument) in arguments.iter().enumerate() {
            let column = ColumnId(placeholders.variable_indexes.len());
            let reference = Expression::from_column(column, argument.sql_type.clone());
            placeholders.expressions.push(match argument.kind {
                ExpressionKind::Constant(_) => argument.clone(),
                ExpressionKind::Column(_) => reference,
                // MySQL compares a column differently from other expressions.
                _ => reference.map("placeholder", argument.sql_type.clone(), Ok),
            });
            if argument.get_constant().is_none() {
                placeholders.variable_indexes.push(index);
            }
        }
        placeholders
    }

    /// Calls `compute` with the values that the placeholders refer to.
    #[inline]
    pub fn with_values(
        variable_indexes: &[usize],
        arguments: &[Expression],
        environment: &mut dyn Environment,
        compute: impl FnOnce(&[Datum]) -> EvaluationResult<Datum>,
    ) -> EvaluationResult<Datum> {
        with_values(variable_indexes.iter().map(|&index| &arguments[index]), environment, compute)
    }
}

/// Builds a call that evaluates each argument once, and then the expression that `build` makes of their placeholders.
pub fn make_template_call(
    name: &str,
    arguments: Vec<Expression>,
    build: impl FnOnce(Vec<Expression>) -> QueryResult<Expression>,
) -> QueryResult<Expression> {
    let Placeholders { expressions, variable_indexes } = Placeholders::new(&arguments);
    let template = build(expressions)?;
    let sql_type = template.sql_type.clone();
    let call = Expression::from_call(name, arguments, sql_type, move |arguments, environment| {
        Placeholders::with_values(&variable_indexes, arguments, environment, |values| {
            template.evaluate(&mut ArgumentValues(values))
        })
    });
    Ok(call.fold())
}

/// Converts the values of an expression, for a call that keeps the unconverted expression as its argument.
pub struct Converter {
    template: Expression,
}

impl Converter {
    pub fn new(
        operand: &Expression,
        convert: impl FnOnce(Expression) -> QueryResult<Expression>,
    ) -> QueryResult<Self> {
        let placeholder = match operand.kind {
            ExpressionKind::Constant(_) => operand.clone(),
            _ => Expression::from_column(ColumnId(0), operand.sql_type.clone()),
        };
        Ok(Self { template: convert(placeholder)? })
    }

    #[inline]
    pub fn convert(&self, value: Datum) -> EvaluationResult<Datum> {
        match self.template.kind {
            ExpressionKind::Column(_) => Ok(value),
            _ => self.template.evaluate(&mut ArgumentValues(&[value])),
        }
    }
}
