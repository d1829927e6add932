//! The cases in which MySQL converts an argument to a date or a time by the call that computes it, not by its value.

use std::ops::Range;

use anyhow::ensure;

use super::calendar::{MAX_DIGITS, has_zero_part};
use super::conversion::{ZeroParts, has_date_type};
use crate::error::{EvaluationResult, QueryError, QueryResult};
use crate::expression::{Expression, ExpressionKind};
use crate::value::{Datum, Origin, SqlType};

/// Returns the indexes of the arguments that `function_name` reads as a date or a time, and whether those may have a
/// zero month or day.
fn find_temporal_arguments(function_name: &str) -> Option<(Range<usize>, ZeroParts)> {
    Some(match function_name {
        "YEAR" | "QUARTER" | "MONTH" | "DAY" | "DAYOFMONTH" | "HOUR" | "MINUTE" | "SECOND"
        | "MICROSECOND" | "TIME_TO_SEC" | "MONTHNAME" | "LAST_DAY" | "DATE" | "TIME" | "CAST AS DATE"
        | "CAST AS TIME" | "CAST AS DATETIME" | "DATE_FORMAT" | "TIME_FORMAT" | "UNIX_TIMESTAMP" => {
            (0..1, ZeroParts::Allowed)
        }
        "ADDTIME" | "SUBTIME" | "TIMESTAMP" | "TIMEDIFF" => (0..2, ZeroParts::Allowed),
        "EXTRACT" => (1..2, ZeroParts::Allowed),
        "TO_DAYS" | "TO_SECONDS" | "DAYOFYEAR" | "WEEKDAY" | "DAYOFWEEK" | "WEEKOFYEAR" | "WEEK"
        | "YEARWEEK" | "DAYNAME" | "DATE_ADD" | "DATE_SUB" | "CONVERT_TZ" => (0..1, ZeroParts::Rejected),
        "DATEDIFF" => (0..2, ZeroParts::Rejected),
        "TIMESTAMPDIFF" => (1..3, ZeroParts::Rejected),
        _ => return None,
    })
}

/// Converts those of `arguments` that `function_name` reads as a date or a time.
pub fn convert_arguments(function_name: &str, arguments: Vec<Expression>) -> QueryResult<Vec<Expression>> {
    let Some((indexes, zero_parts)) = find_temporal_arguments(function_name) else { return Ok(arguments) };
    let mut converted = Vec::with_capacity(arguments.len());
    for (index, mut argument) in arguments.into_iter().enumerate() {
        if indexes.contains(&index) {
            argument = convert_null_if_result(argument)?;
            if zero_parts == ZeroParts::Rejected {
                argument = reject_inner_zero_parts(argument);
            }
        }
        converted.push(argument);
    }
    Ok(converted)
}

/// A function that rejects zero parts makes the calls in its argument reject them too, so `TO_DAYS(IFNULL(a, b))` uses
/// `b` if `a` is the zero date. This replaces each such inner date of `date` by NULL.
fn reject_inner_zero_parts(mut date: Expression) -> Expression {
    let has_date_result = has_date_type(&date);
    let ExpressionKind::Call(call) = &mut date.kind else { return date };
    // These functions handle the zero parts of their arguments themselves.
    let names = ["DATE_ADD", "DATE_SUB", "CONVERT_TZ", "GREATEST", "LEAST"];
    if !has_date_result || names.iter().any(|name| call.name.starts_with(name)) {
        return date;
    }
    let convert = |argument: Expression| {
        if !has_date_type(&argument) {
            return argument;
        }
        let sql_type = argument.sql_type.clone();
        reject_inner_zero_parts(argument).map("NULL IF ZERO PART", sql_type, |value| {
            Ok(if is_date_with_zero_part(&value) { Datum::Null } else { value })
        })
    };
    call.arguments = std::mem::take(&mut call.arguments).into_iter().map(convert).collect();
    date
}

fn is_date_with_zero_part(value: &Datum) -> bool {
    matches!(value, Datum::Date(date) | Datum::DateTime(date) if has_zero_part(*date))
}

/// Fails if `result` is a date with a zero month or day, which `function_name` returns in MySQL only in some contexts.
pub fn check_no_zero_part(result: &Datum, function_name: &str) -> EvaluationResult<()> {
    ensure!(
        !is_date_with_zero_part(result),
        "{function_name} returns the invalid date `{}`, which MySQL takes for NULL in some expressions\n  fix: exclude such values with IF, as in IF(a = 0, NULL, a)",
        result.to_text()
    );
    Ok(())
}

/// MySQL reads the result of NULLIF as an integer where a date or a time is expected. That loses a fraction, and all
/// of the text '2026-01-31' but its year, so only whole dates and times are accepted.
pub(super) fn convert_null_if_result(argument: Expression) -> QueryResult<Expression> {
    let Origin::NullIf(source_type) = argument.sql_type.origin else { return Ok(argument) };
    let source_type = SqlType::new(source_type);
    if !source_type.is_temporal() || source_type.get_scale() != Some(0) {
        return Err(QueryError::new(
            "the result of NULLIF is used as a date or a time, and MySQL converts it to an integer first",
        )
        .with_fix("write IF(a = b, NULL, a) instead of NULLIF(a, b)"));
    }
    // As for text, the function's result has all fractional digits.
    let sql_type =
        SqlType::decimal(source_type.get_integer_digits() + u32::from(MAX_DIGITS), MAX_DIGITS.into());
    Ok(argument.map("DIGITS", sql_type, |value| {
        let mut text = value.to_compact_text();
        let is_negative = text.starts_with('-');
        text.retain(|character| character.is_ascii_digit());
        let magnitude = Datum::Text(text).to_decimal();
        Ok(Datum::Decimal(if is_negative { magnitude.negate() } else { magnitude }))
    }))
}
