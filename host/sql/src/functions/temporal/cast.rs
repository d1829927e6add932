//! Temporal literals, and casts to the temporal types.

use std::ops::RangeInclusive;

use rowmill_core::record::DataType;

use super::calendar::{expand_year, has_zero_part};
use super::conversion::{
    ZeroParts, check_date_argument, get_time_digits, has_date_type, make_call, make_temporal_call,
    make_time_argument, read_date, read_datetime, read_time,
};
use super::parser::{Scanner, Temporal, is_space, parse_date, parse_digits, parse_time};
use crate::error::{QueryError, QueryResult};
use crate::expression::{Expression, Session, make_integer};
use crate::functions::Function;
use crate::value::{Datum, SqlType};

/// The values of the YEAR type, other than 0.
const YEAR_RANGE: RangeInclusive<i64> = 1901..=2155;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["DATE"], 1..=1, |mut call| make_cast(call.take_argument(), DataType::Date, call.session)),
    Function::new(&["TIME"], 1..=1, |mut call| {
        let digits = get_time_digits(&call.arguments[0]);
        make_cast(call.take_argument(), DataType::Time { digits }, call.session)
    }),
];

/// Binds `DATE 'text'`, `TIME 'text'` or `TIMESTAMP 'text'`. The text determines the fractional digits.
pub fn make_literal(data_type: DataType, text: &str) -> QueryResult<Expression> {
    let (parsed, example) = match data_type {
        DataType::Date => (parse_date(text.as_bytes()), "DATE '2026-01-31'"),
        DataType::Time { .. } => (parse_time(text.as_bytes()), "TIME '23:59:59'"),
        _ => (parse_date(text.as_bytes()), "TIMESTAMP '2026-01-31 23:59:59'"),
    };
    let literal = parsed.filter(|parsed| parsed.is_exact).and_then(|parsed| {
        let digits = parsed.digits;
        let literal_type = match (data_type, parsed.value) {
            (_, Temporal::Date(date) | Temporal::DateTime(date)) if has_zero_part(date) => return None,
            (DataType::Date, Temporal::Date(_)) => DataType::Date,
            (DataType::Time { .. }, Temporal::Time(_)) => DataType::Time { digits },
            (DataType::DateTime { .. }, Temporal::DateTime(_)) => DataType::DateTime { digits },
            _ => return None,
        };
        Some(Expression::from_constant(parsed.value.to_datum(literal_type)?, SqlType::new(literal_type)))
    });
    literal.ok_or_else(|| {
        QueryError::new(format!("`{text}` is not a valid literal of its type"))
            .with_fix(format!("write it like {example}"))
    })
}

/// Binds a CAST to DATE, TIME, DATETIME or YEAR.
pub fn make_cast(expression: Expression, data_type: DataType, session: &Session) -> QueryResult<Expression> {
    match (expression.sql_type.data_type, data_type) {
        // A cast keeps the zero value of a DATE or a DATETIME, but not that of a TIMESTAMP.
        (DataType::Timestamp { .. }, DataType::Date | DataType::DateTime { .. }) => {
            Ok(make_temporal_call("CAST of TIMESTAMP", vec![expression], SqlType::new(data_type), |values| {
                read_date(&values[0], ZeroParts::Rejected)
            }))
        }
        _ => make_conversion(expression, data_type, session),
    }
}

/// Converts `expression` to `data_type`, which is temporal or YEAR, as for a branch of CASE or UNION.
pub fn make_conversion(
    expression: Expression,
    data_type: DataType,
    session: &Session,
) -> QueryResult<Expression> {
    let sql_type = SqlType::new(data_type);
    match data_type {
        _ if expression.sql_type.data_type == data_type => Ok(expression),
        DataType::Year => make_year_cast(expression, session),
        DataType::Time { .. } => {
            Ok(make_temporal_call("CAST", vec![make_time_argument(expression)], sql_type, |values| {
                read_time(&values[0])
            }))
        }
        _ => {
            check_date_argument(&expression)?;
            Ok(make_temporal_call("CAST", vec![expression], sql_type, |values| {
                read_date(&values[0], ZeroParts::AllowedInDates)
            }))
        }
    }
}

fn make_year_cast(expression: Expression, session: &Session) -> QueryResult<Expression> {
    check_date_argument(&expression)?;
    let is_string = matches!(expression.sql_type.data_type, DataType::Text { .. } | DataType::Bytes { .. });
    let argument =
        if is_string || has_date_type(&expression) { expression } else { make_integer(expression, session)? };
    Ok(make_call("CAST", vec![argument], SqlType::new(DataType::Year), |values| {
        let year = match &values[0] {
            Datum::Int(0) => return Some(Datum::Int(0)),
            Datum::Int(number) => *number,
            date @ (Datum::Date(_) | Datum::DateTime(_)) => {
                let year = read_datetime(date, ZeroParts::Allowed)?.year.into();
                return (year == 0 || YEAR_RANGE.contains(&year)).then_some(Datum::Int(year));
            }
            text => {
                let text = text.to_bytes();
                let mut scanner = Scanner(&text);
                scanner.consume_while(is_space);
                scanner.consume_byte(b'+');
                scanner.starts_with_digit().then(|| parse_digits(scanner.consume_digits()))?
            }
        };
        Some(expand_year(year)).filter(|year| YEAR_RANGE.contains(year)).map(Datum::Int)
    }))
}
