//! Converts the operands of a comparison of which at least one is temporal.

use rowmill_core::record::DataType;

use super::arguments::convert_null_if_result;
use super::calendar::{MAX_DIGITS, has_zero_part, is_zero_datetime};
use super::conversion::{
    ZeroParts, check_date_argument, has_date_type, has_time_type, make_temporal_call, read_date,
    read_datetime, read_time,
};
use super::parser::{Temporal, parse_date, parse_time};
use crate::error::{QueryError, QueryResult};
use crate::expression::{Expression, ExpressionKind, Session, make_double, make_text};
use crate::value::{Datum, SqlType};

/// Converts `operand` as MySQL does to compare it with `other`. Neither is JSON or the NULL literal.
///
/// After the conversion of both, they are both dates or datetimes, both times, both strings or both numbers.
pub fn make_comparison_operand(
    operand: Expression,
    other: &Expression,
    session: &Session,
) -> QueryResult<Expression> {
    if has_date_type(&operand) || has_date_type(other) {
        check_date_argument(&operand)?;
    }
    let is_operand_temporal = operand.sql_type.is_temporal();
    if is_operand_temporal && other.sql_type.is_temporal() {
        return Ok(operand);
    }
    let (temporal, plain) = if is_operand_temporal { (&operand, other) } else { (other, &operand) };
    if plain.sql_type.data_type == DataType::Year {
        return Err(QueryError::new("a YEAR is compared with a date or a time")
            .with_fix("compare it with YEAR(date)"));
    }
    let is_string = plain.sql_type.is_string();
    if is_string && has_date_type(temporal) {
        return if is_operand_temporal { Ok(operand) } else { convert_text_to_date(operand, other) };
    }
    match convert_constant_to_column_type(plain, temporal) {
        Some(_) if is_operand_temporal => Ok(operand),
        Some(constant) => Ok(constant),
        None if is_string && plain.get_constant().is_none() => {
            Err(QueryError::new("a TIME is compared with text that is not a constant")
                .with_fix("convert the text with CAST(... AS TIME)"))
        }
        None if is_string => make_text(operand, session),
        None => make_double(operand, session),
    }
}

fn convert_text_to_date(text: Expression, date: &Expression) -> QueryResult<Expression> {
    let datetime_type = DataType::DateTime { digits: MAX_DIGITS };
    let data_type = match text.get_constant() {
        Some(value) if !value.is_null() && !is_valid_or_zero_date(value) => {
            return Err(QueryError::new(format!(
                "`{}` is compared with a date, but it is not a valid date",
                value.to_text()
            ))
            .with_fix("write it like '2026-01-31' or '2026-01-31 23:59:59'"));
        }
        // MySQL drops the time of the text only if neither operand is a constant.
        None if date.sql_type.data_type == DataType::Date && date.get_constant().is_none() => DataType::Date,
        _ => datetime_type,
    };
    let operand = convert_null_if_result(text)?;
    // Invalid text compares as the zero date.
    Ok(make_temporal_call("comparison operand", vec![operand], SqlType::new(data_type), |values| {
        Some(Temporal::DateTime(read_datetime(&values[0], ZeroParts::Rejected).unwrap_or_default()))
    }))
}

fn is_valid_or_zero_date(text: &Datum) -> bool {
    let exact = parse_date(&text.to_bytes()).filter(|parsed| parsed.is_exact);
    let is_zero = exact.and_then(|parsed| parsed.value.get_datetime()).is_some_and(is_zero_datetime);
    is_zero || read_date(text, ZeroParts::Rejected).is_some()
}

/// MySQL converts a constant to the type of the column that it is compared with, if the column could store it.
fn convert_constant_to_column_type(constant: &Expression, column: &Expression) -> Option<Expression> {
    let (Some(value), ExpressionKind::Column(_)) = (constant.get_constant(), &column.kind) else {
        return None;
    };
    let converted = match value {
        Datum::Text(text) => parse_time(text.as_bytes()).filter(|parsed| parsed.is_exact)?.value,
        _ if has_time_type(column) => read_time(value)?,
        _ => {
            let datetime = read_datetime(value, ZeroParts::Allowed)?;
            (is_zero_datetime(datetime) || !has_zero_part(datetime))
                .then_some(Temporal::DateTime(datetime))?
        }
    };
    let data_type = column.sql_type.data_type;
    Some(Expression::from_constant(converted.to_datum(data_type)?, SqlType::new(data_type)))
}
