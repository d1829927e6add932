//! The functions that build a date or a time from numbers.

use rowmill_core::record::{DataType, DateTime};

use super::arguments::check_no_zero_part;
use super::calendar::{
    MAX_DAY_NUMBER, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND, expand_year, from_day_number,
    get_year_start,
};
use super::conversion::{get_number_digits, make_temporal_call, split_number};
use super::parser::Temporal;
use crate::error::QueryResult;
use crate::expression::{Expression, make_decimal, make_integer};
use crate::functions::{Function, FunctionCall};
use crate::value::SqlType;

/// From this day number on, FROM_DAYS returns the zero date instead of NULL.
const FIRST_ZERO_DAY_NUMBER: i64 = MAX_DAY_NUMBER + 76;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["FROM_DAYS"], 1..=1, bind_from_days),
    Function::new(&["MAKEDATE"], 2..=2, bind_make_date),
    Function::new(&["MAKETIME"], 3..=3, bind_make_time),
    Function::new(&["SEC_TO_TIME"], 1..=1, bind_seconds_to_time),
];

fn take_integer(call: &mut FunctionCall<'_>) -> QueryResult<Expression> {
    make_integer(call.take_argument(), call.session)
}

fn bind_from_days(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let arguments = vec![take_integer(&mut call)?];
    let date =
        make_temporal_call(call.name, arguments, SqlType::new(DataType::Date), |values| {
            match values[0].to_integer() {
                day_number @ 0..FIRST_ZERO_DAY_NUMBER => from_day_number(day_number).map(Temporal::Date),
                _ => Some(Temporal::Date(DateTime::default())),
            }
        });
    Ok(date.map("NONZERO", SqlType::new(DataType::Date), |date| {
        check_no_zero_part(&date, "FROM_DAYS").map(|()| date)
    }))
}

fn bind_make_date(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let arguments = vec![take_integer(&mut call)?, take_integer(&mut call)?];
    Ok(make_temporal_call(call.name, arguments, SqlType::new(DataType::Date), |values| {
        let (year @ 0..=9999, day_of_year @ 1..) = (values[0].to_integer(), values[1].to_integer()) else {
            return None;
        };
        from_day_number(get_year_start(expand_year(year)).checked_add(day_of_year - 1)?).map(Temporal::Date)
    }))
}

fn bind_make_time(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let digits = get_number_digits(&call.arguments[2].sql_type);
    let arguments = vec![
        take_integer(&mut call)?,
        take_integer(&mut call)?,
        make_decimal(call.take_argument(), call.session)?,
    ];
    Ok(make_temporal_call(call.name, arguments, SqlType::new(DataType::Time { digits }), |values| {
        let hours = values[0].to_integer().clamp(-1000, 1000);
        let (minutes @ 0..60, (seconds @ 0..60, micros @ 0..)) =
            (values[1].to_integer(), split_number(&values[2])?)
        else {
            return None;
        };
        let magnitude = hours.abs() * MICROS_PER_HOUR
            + minutes * MICROS_PER_MINUTE
            + seconds * MICROS_PER_SECOND
            + micros;
        Some(Temporal::Time(if hours < 0 { -magnitude } else { magnitude }))
    }))
}

fn bind_seconds_to_time(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let digits = get_number_digits(&call.arguments[0].sql_type);
    let arguments = vec![make_decimal(call.take_argument(), call.session)?];
    Ok(make_temporal_call(call.name, arguments, SqlType::new(DataType::Time { digits }), |values| {
        let (seconds, micros) = split_number(&values[0]).unwrap_or_else(|| (values[0].to_integer(), 0));
        Some(Temporal::Time(seconds.saturating_mul(MICROS_PER_SECOND).saturating_add(micros)))
    }))
}
