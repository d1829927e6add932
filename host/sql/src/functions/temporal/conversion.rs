//! The implicit conversions of the arguments and results of date and time functions.

use rowmill_core::record::{DataType, DateTime};

use super::calendar::{
    MAX_DIGITS, MICROS_PER_SECOND, get_time_of_day, has_zero_part, is_zero_datetime, round_datetime,
    round_time, truncate_to_date,
};
use super::parser::{
    ParsedText, Temporal, convert_number_to_date, convert_number_to_time, parse_date, parse_time,
};
use crate::error::{QueryError, QueryResult};
use crate::expression::Expression;
use crate::value::{Datum, Json, Origin, SqlType};

/// Where a date with a zero month or day is accepted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ZeroParts {
    /// Everywhere, except for text that is entirely zero.
    Allowed,
    /// In a value that already has a temporal type.
    AllowedInDates,
    Rejected,
}

impl Temporal {
    pub fn get_datetime(self) -> Option<DateTime> {
        match self {
            Self::Date(datetime) | Self::DateTime(datetime) => Some(datetime),
            Self::Time(_) => None,
        }
    }

    /// Returns the duration of a time, or the time of day of a date, in microseconds.
    pub fn get_time_micros(self) -> i64 {
        match self {
            Self::Date(datetime) | Self::DateTime(datetime) => get_time_of_day(datetime),
            Self::Time(micros) => micros,
        }
    }

    /// Converts to `data_type`. A text type gets a fraction only if it is not zero.
    pub fn to_datum(self, data_type: DataType) -> Option<Datum> {
        match data_type {
            DataType::Date => Some(Datum::Date(truncate_to_date(self.get_datetime()?))),
            DataType::DateTime { digits } | DataType::Timestamp { digits } => {
                round_datetime(self.get_datetime()?, digits).map(Datum::DateTime)
            }
            DataType::Time { digits } => Some(Datum::Time(round_time(self.get_time_micros(), digits))),
            _ => {
                let digits = if self.get_time_micros() % MICROS_PER_SECOND == 0 { 0 } else { MAX_DIGITS };
                let own_type = match self {
                    Self::Date(_) => DataType::Date,
                    Self::DateTime(_) => DataType::DateTime { digits },
                    Self::Time(_) => DataType::Time { digits },
                };
                Some(Datum::from_text(self.to_datum(own_type)?.to_text()))
            }
        }
    }
}

/// Converts `value` to a date or a datetime. `None` stands for NULL.
#[inline]
pub(super) fn read_date(value: &Datum, zero_parts: ZeroParts) -> Option<Temporal> {
    let (date, is_converted) = match value {
        Datum::Date(date) | Datum::Json(Json::Date(date)) => (Temporal::Date(*date), false),
        Datum::DateTime(datetime) | Datum::Json(Json::DateTime(datetime) | Json::Timestamp(datetime)) => {
            (Temporal::DateTime(*datetime), false)
        }
        Datum::Json(Json::Text(text)) => return read_json_text(text, parse_date),
        Datum::Text(text) => (read_date_text(text.as_bytes())?, true),
        Datum::Bytes(text) => (read_date_text(text)?, true),
        Datum::Null | Datum::Time(_) | Datum::Json(_) => return None,
        number => {
            let (integer, micros) = split_number(number)?;
            if micros < 0 {
                return None;
            }
            (convert_number_to_date(integer, micros)?, true)
        }
    };
    let accepts_zero_parts = match zero_parts {
        ZeroParts::Allowed => true,
        ZeroParts::AllowedInDates => !is_converted,
        ZeroParts::Rejected => false,
    };
    (accepts_zero_parts || !has_zero_part(date.get_datetime()?)).then_some(date)
}

/// Like `read_date`, for a caller that treats a date as its midnight.
#[inline]
pub(super) fn read_datetime(value: &Datum, zero_parts: ZeroParts) -> Option<DateTime> {
    read_date(value, zero_parts)?.get_datetime()
}

/// A JSON string is read strictly: it has no trailing text, and no zero month or day.
fn read_json_text(text: &str, parse: fn(&[u8]) -> Option<ParsedText>) -> Option<Temporal> {
    let parsed = parse(text.as_bytes()).filter(|parsed| parsed.is_exact)?;
    Some(parsed.value).filter(|value| !value.get_datetime().is_some_and(has_zero_part))
}

fn read_date_text(text: &[u8]) -> Option<Temporal> {
    Some(parse_date(text)?.value).filter(|value| !value.get_datetime().is_some_and(is_zero_datetime))
}

/// Converts `value` where a time is expected. A date or a datetime keeps its kind.
pub(super) fn read_time(value: &Datum) -> Option<Temporal> {
    match value {
        Datum::Time(time) | Datum::Json(Json::Time(time)) => Some(Temporal::Time(time.micros)),
        Datum::Date(date) => Some(Temporal::Date(*date)),
        Datum::DateTime(datetime) => Some(Temporal::DateTime(*datetime)),
        Datum::Json(Json::Text(text)) if text.contains(':') => read_json_text(text, parse_time),
        Datum::Text(text) => Some(parse_time(text.as_bytes())?.value),
        Datum::Bytes(text) => Some(parse_time(text)?.value),
        Datum::Null | Datum::Json(_) => None,
        number => {
            let (integer, micros) = split_number(number)?;
            convert_number_to_time(integer, micros)
        }
    }
}

/// Returns the integer part of a number, and its fraction in rounded millionths. Both have the number's sign.
pub(super) fn split_number(number: &Datum) -> Option<(i64, i64)> {
    let (integer, nanos) = split_number_into_nanos(number)?;
    Some((integer, (nanos + nanos.signum() * 500) / 1000))
}

/// Returns the integer part of a number, and its fraction in billionths.
pub(super) fn split_number_into_nanos(number: &Datum) -> Option<(i64, i64)> {
    const NANOS_PER_SECOND: i128 = 1_000_000_000;
    let nanos = match number {
        Datum::Int(integer) => return Some((*integer, 0)),
        other => other.to_decimal().truncate(9).to_unscaled(9)?,
    };
    Some(((nanos / NANOS_PER_SECOND).try_into().ok()?, (nanos % NANOS_PER_SECOND).try_into().ok()?))
}

/// Returns the fractional digits of a result that is computed from a number of `sql_type`.
pub(super) fn get_number_digits(sql_type: &SqlType) -> u8 {
    match sql_type.data_type {
        DataType::Unknown => 0,
        _ => {
            sql_type.get_scale().and_then(|scale| scale.try_into().ok()).unwrap_or(MAX_DIGITS).min(MAX_DIGITS)
        }
    }
}

/// Returns the fractional digits of `argument` as a datetime.
pub(super) fn get_datetime_digits(argument: &Expression) -> u8 {
    get_digits(argument, parse_date)
}

/// Returns the fractional digits of `argument` as a time.
pub(super) fn get_time_digits(argument: &Expression) -> u8 {
    get_digits(argument, parse_time)
}

fn get_digits(argument: &Expression, parse: fn(&[u8]) -> Option<ParsedText>) -> u8 {
    let parsed = match argument.get_constant() {
        Some(text @ (Datum::Text(_) | Datum::Bytes(_))) => parse(&text.to_bytes()),
        _ => None,
    };
    parsed.map_or_else(|| get_number_digits(&argument.sql_type), |parsed| parsed.digits)
}

pub(super) fn has_date_type(expression: &Expression) -> bool {
    matches!(
        expression.sql_type.data_type,
        DataType::Date | DataType::DateTime { .. } | DataType::Timestamp { .. }
    )
}

pub(super) fn has_time_type(expression: &Expression) -> bool {
    matches!(expression.sql_type.data_type, DataType::Time { .. })
}

/// Prepares an argument for `read_time`. In MySQL, the text that DATE_ADD returns remains a date, whereas other text
/// such as '2026-01-31' is the time 00:20:26.
pub(super) fn make_time_argument(argument: Expression) -> Expression {
    if argument.sql_type.origin != Origin::DateFunction {
        return argument;
    }
    let sql_type = argument.sql_type.clone();
    make_call("date text with time", vec![argument], sql_type, |values| {
        let text = values[0].to_text();
        Some(if text.contains(':') {
            values[0].clone()
        } else {
            Datum::from_text(format!("{text} 00:00:00"))
        })
    })
}

/// Refuses a TIME where a date is expected.
pub(super) fn check_date_argument(argument: &Expression) -> QueryResult<()> {
    if has_time_type(argument) {
        return Err(QueryError::new("a TIME is used as a date, so the result depends on the current date")
            .with_fix("combine it with a date: TIMESTAMP(date, time)"));
    }
    Ok(())
}

/// Creates a call that is NULL if an argument is NULL, or if `compute` returns `None`.
pub(super) fn make_call(
    name: &str,
    arguments: Vec<Expression>,
    sql_type: SqlType,
    compute: impl Fn(&[Datum]) -> Option<Datum> + Send + Sync + 'static,
) -> Expression {
    let name = format!("{name} {}", sql_type.describe());
    Expression::from_strict_call(&name, arguments, sql_type, move |values| {
        Ok(compute(values).unwrap_or_default())
    })
}

/// Like `make_call`, and converts the result to `sql_type`.
pub(super) fn make_temporal_call(
    name: &str,
    arguments: Vec<Expression>,
    sql_type: SqlType,
    compute: impl Fn(&[Datum]) -> Option<Temporal> + Send + Sync + 'static,
) -> Expression {
    let data_type = sql_type.data_type;
    make_call(name, arguments, sql_type, move |values| compute(values)?.to_datum(data_type))
}
