//! Three-valued logic.

use super::{DynamicBinding, Function, FunctionCall};
use crate::error::QueryResult;
use crate::expression::{Expression, ExpressionKind, Operator};
use crate::value::{Datum, SqlType};

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["AND"], 2..=usize::MAX, |call| Ok(make_conjunction(call.arguments)))
        .with_dynamic_binding(DynamicBinding::Direct),
    Function::new(&["OR"], 2..=usize::MAX, |call| Ok(make_disjunction(call.arguments)))
        .with_dynamic_binding(DynamicBinding::Direct),
    Function::new(&["XOR"], 2..=2, bind_exclusive_or).with_dynamic_binding(DynamicBinding::Direct),
    Function::new(&["NOT"], 1..=1, |mut call| Ok(make_negation(call.arguments.remove(0))))
        .with_dynamic_binding(DynamicBinding::Direct),
    Function::new(&["IS TRUE"], 1..=1, |call| bind_test(call, |truth| Some(truth == Some(true))))
        .with_dynamic_binding(DynamicBinding::Direct),
    Function::new(&["IS FALSE"], 1..=1, |call| bind_test(call, |truth| Some(truth == Some(false))))
        .with_dynamic_binding(DynamicBinding::Direct),
    Function::new(&["ISNULL"], 1..=1, |mut call| Ok(make_null_test(call.arguments.remove(0))))
        .with_dynamic_binding(DynamicBinding::Direct),
];

pub(super) fn make_conjunction(conditions: Vec<Expression>) -> Expression {
    make_connective("AND", conditions, false).with_operator(Operator::And)
}

pub(super) fn make_disjunction(conditions: Vec<Expression>) -> Expression {
    make_connective("OR", conditions, true)
}

/// Builds one flat call, which is `deciding_value` as soon as one of `conditions` is.
fn make_connective(name: &str, conditions: Vec<Expression>, deciding_value: bool) -> Expression {
    let mut operands = Vec::new();
    for condition in conditions {
        match condition.kind {
            ExpressionKind::Call(call) if &*call.name == name => operands.extend(call.arguments),
            _ => operands.push(condition),
        }
    }
    Expression::from_call(name, operands, SqlType::boolean(), move |operands, environment| {
        let mut result = Datum::from_bool(!deciding_value);
        for operand in operands {
            match operand.evaluate_condition(environment)? {
                Some(truth) if truth == deciding_value => return Ok(Datum::from_bool(deciding_value)),
                Some(_) => {}
                None => result = Datum::Null,
            }
        }
        Ok(result)
    })
    .fold()
}

fn bind_exclusive_or(call: FunctionCall<'_>) -> QueryResult<Expression> {
    Ok(Expression::from_call(call.name, call.arguments, SqlType::boolean(), |operands, environment| {
        let left = operands[0].evaluate_condition(environment)?;
        let right = operands[1].evaluate_condition(environment)?;
        Ok(left.zip(right).map_or(Datum::Null, |(left, right)| Datum::from_bool(left != right)))
    }))
}

fn bind_test(call: FunctionCall<'_>, test: fn(Option<bool>) -> Option<bool>) -> QueryResult<Expression> {
    Ok(make_test(call.name, call.arguments, test))
}

fn make_test(name: &str, arguments: Vec<Expression>, test: fn(Option<bool>) -> Option<bool>) -> Expression {
    Expression::from_call(name, arguments, SqlType::boolean(), move |operands, environment| {
        Ok(test(operands[0].evaluate_condition(environment)?).map_or(Datum::Null, Datum::from_bool))
    })
}

pub fn make_negation(condition: Expression) -> Expression {
    make_test("NOT", vec![condition], |truth| truth.map(|truth| !truth))
}

pub fn make_null_test(value: Expression) -> Expression {
    Expression::from_eager_call("ISNULL", vec![value], SqlType::boolean(), |values| {
        Ok(Datum::from_bool(values[0].is_null()))
    })
}
