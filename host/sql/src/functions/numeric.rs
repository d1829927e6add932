//! Powers, logarithms, trigonometry and other functions of doubles.

use std::f64::consts::PI;

use super::arithmetic::check_double;
use super::{Function, FunctionCall};
use crate::error::QueryResult;
use crate::expression::{Expression, make_double};
use crate::value::{Datum, SqlType};

/// MySQL shows `PI()` with this many decimals.
const PI_SCALE: u8 = 6;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["PI"], 0..=0, |_| {
        Ok(Expression::from_constant(Datum::Double(PI), SqlType::double(Some(PI_SCALE))))
    }),
    Function::new(&["SIGN"], 1..=1, bind_sign),
    Function::new(&["POW", "POWER"], 2..=2, |call| {
        bind_binary(call, |base, exponent| Some(base.powf(exponent)))
    }),
    Function::new(&["SQRT"], 1..=1, |call| bind_unary(call, |number| (number >= 0.0).then(|| number.sqrt()))),
    Function::new(&["EXP"], 1..=1, |call| bind_unary(call, |number| Some(number.exp()))),
    Function::new(&["LN"], 1..=1, |call| bind_unary(call, compute_logarithm)),
    Function::new(&["LOG"], 1..=2, bind_logarithm),
    Function::new(&["LOG2"], 1..=1, |call| bind_unary(call, |number| (number > 0.0).then(|| number.log2()))),
    Function::new(&["LOG10"], 1..=1, |call| {
        bind_unary(call, |number| (number > 0.0).then(|| number.log10()))
    }),
    Function::new(&["SIN"], 1..=1, |call| bind_unary(call, |angle| Some(angle.sin()))),
    Function::new(&["COS"], 1..=1, |call| bind_unary(call, |angle| Some(angle.cos()))),
    Function::new(&["TAN"], 1..=1, |call| bind_unary(call, |angle| Some(angle.tan()))),
    Function::new(&["COT"], 1..=1, |call| bind_unary(call, |angle| Some(1.0 / angle.tan()))),
    Function::new(&["ASIN"], 1..=1, |call| bind_unary(call, |sine| (sine.abs() <= 1.0).then(|| sine.asin()))),
    Function::new(&["ACOS"], 1..=1, |call| {
        bind_unary(call, |cosine| (cosine.abs() <= 1.0).then(|| cosine.acos()))
    }),
    Function::new(&["ATAN", "ATAN2"], 1..=2, bind_arctangent),
    Function::new(&["DEGREES"], 1..=1, |call| bind_unary(call, |angle| Some(angle * (180.0 / PI) + 0.0))),
    Function::new(&["RADIANS"], 1..=1, |call| bind_unary(call, |angle| Some(angle * (PI / 180.0) + 0.0))),
];

/// `compute` returns `None` outside its domain, where the result is NULL.
fn bind_unary(mut call: FunctionCall<'_>, compute: fn(f64) -> Option<f64>) -> QueryResult<Expression> {
    let name = call.name;
    Ok(make_double(call.take_argument(), call.session)?.map(name, SqlType::double(None), move |value| {
        compute(value.to_double()).map_or(Ok(Datum::Null), |result| check_double(result, name))
    }))
}

fn bind_binary(mut call: FunctionCall<'_>, compute: fn(f64, f64) -> Option<f64>) -> QueryResult<Expression> {
    let name = call.name;
    Ok(Expression::from_strict_call(
        name,
        call.convert_arguments(make_double)?,
        SqlType::double(None),
        move |values| {
            compute(values[0].to_double(), values[1].to_double())
                .map_or(Ok(Datum::Null), |result| check_double(result, name))
        },
    ))
}

fn compute_logarithm(number: f64) -> Option<f64> {
    (number > 0.0).then(|| number.ln())
}

fn bind_logarithm(call: FunctionCall<'_>) -> QueryResult<Expression> {
    if call.arguments.len() == 1 {
        return bind_unary(call, compute_logarithm);
    }
    bind_binary(call, |base, number| {
        Some(compute_logarithm(number)? / compute_logarithm(base).filter(|_| base != 1.0)?)
    })
}

fn bind_arctangent(call: FunctionCall<'_>) -> QueryResult<Expression> {
    if call.arguments.len() == 1 {
        return bind_unary(call, |tangent| Some(tangent.atan()));
    }
    bind_binary(call, |y, x| Some(y.atan2(x)))
}

fn bind_sign(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    Ok(make_double(call.take_argument(), call.session)?.map(call.name, SqlType::integer(4), |value| {
        let number = value.to_double();
        Ok(Datum::Int(i64::from(number > 0.0) - i64::from(number < 0.0)))
    }))
}
