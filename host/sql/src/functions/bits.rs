//! The bit operators, on 64-bit unsigned integers.

use anyhow::Context;

use super::{Function, FunctionCall};
use crate::error::{QueryError, QueryResult};
use crate::expression::{Expression, make_integer_source};
use crate::value::{Datum, SqlType};

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["&"], 2..=2, |call| bind_operator(call, |left, right| left & right)),
    Function::new(&["|"], 2..=2, |call| bind_operator(call, |left, right| left | right)),
    Function::new(&["^"], 2..=2, |call| bind_operator(call, |left, right| left ^ right)),
    Function::new(&["<<"], 2..=2, |call| {
        bind_operator(call, |bits, count| if count < 64 { bits << count } else { 0 })
    }),
    Function::new(&[">>"], 2..=2, |call| {
        bind_operator(call, |bits, count| if count < 64 { bits >> count } else { 0 })
    }),
    Function::new(&["~"], 1..=1, |call| bind_operator(call, |bits, _| !bits)),
    Function::new(&["BIT_COUNT"], 1..=1, bind_bit_count),
];

/// Converts a value to 64 bits. A negative number gives its two's complement.
#[inline]
pub(super) fn to_bits(value: &Datum) -> u64 {
    match value {
        Datum::Uint(bits) => *bits,
        Datum::Text(_) | Datum::Bytes(_) | Datum::Json(_)
            if let Ok(bits) = value.to_wide_integer().try_into() =>
        {
            bits
        }
        _ => value.to_integer().cast_unsigned(),
    }
}

/// Makes a value outside the range of BIGINT an error. MySQL's result for one depends on where the value comes from.
fn check_signed_range(operand: Expression) -> Expression {
    operand.map("CHECK BIGINT", SqlType::integer(8), |value| {
        let integer = value.to_wide_integer().try_into().ok().map(Datum::Int);
        integer.with_context(|| format!("the value `{}` is out of range for BIGINT", value.to_text()))
    })
}

/// Applies `check_signed_range` to a floating-point operand.
pub(super) fn check_double_range(operand: Expression) -> Expression {
    if operand.sql_type.is_floating_point() { check_signed_range(operand) } else { operand }
}

fn take_operands(call: &mut FunctionCall<'_>) -> QueryResult<Vec<Expression>> {
    if call.arguments.iter().any(|operand| operand.sql_type.is_binary() && !operand.sql_type.is_hex_literal) {
        return Err(QueryError::new(format!("{} on a binary string is not supported", call.name))
            .with_fix("convert the string to a number with CAST(CONV(HEX(...), 16, 10) AS UNSIGNED)"));
    }
    call.convert_arguments(|operand, session| {
        let source = make_integer_source(operand, session)?;
        Ok(if source.sql_type.is_string() { check_signed_range(source) } else { check_double_range(source) })
    })
}

fn bind_operator(mut call: FunctionCall<'_>, compute: fn(u64, u64) -> u64) -> QueryResult<Expression> {
    Ok(Expression::from_strict_call(
        call.name,
        take_operands(&mut call)?,
        SqlType::unsigned(8),
        move |values| Ok(Datum::Uint(compute(to_bits(&values[0]), values.get(1).map_or(0, to_bits)))),
    ))
}

fn bind_bit_count(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    Ok(Expression::from_strict_call(call.name, take_operands(&mut call)?, SqlType::integer(8), |values| {
        Ok(Datum::Int(to_bits(&values[0]).count_ones().into()))
    }))
}
