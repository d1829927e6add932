//! The functions that return a part or a property of a date or a time.

use rowmill_core::record::{DataType, DateTime};

use super::calendar::{
    Clock, MICROS_PER_SECOND, WeekMode, get_day_of_year, get_days_in_month, get_month_name, get_weekday,
    get_weekday_name, has_zero_part, to_day_number, to_micros, truncate_to_date,
};
use super::conversion::{
    ZeroParts, check_date_argument, has_date_type, make_call, make_time_argument, read_datetime, read_time,
};
use super::interval::{Part, Unit};
use crate::error::{QueryError, QueryResult};
use crate::expression::{Expression, ExpressionKind, make_integer};
use crate::functions::{Function, FunctionCall};
use crate::value::{Datum, Origin, SqlType};

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["YEAR"], 1..=1, |call| {
        let sql_type = SqlType { origin: Origin::YearFunction, ..SqlType::unsigned(2) };
        bind_date_property(call, sql_type, |date| Some(Datum::Uint(date.year.into())))
    }),
    Function::new(&["QUARTER"], 1..=1, |call| bind_part(call, Part::Quarter)),
    Function::new(&["MONTH"], 1..=1, |call| bind_part(call, Part::Month)),
    Function::new(&["DAY", "DAYOFMONTH"], 1..=1, |call| bind_part(call, Part::Day)),
    Function::new(&["HOUR"], 1..=1, |call| {
        bind_time_property(call, |micros| Clock::from_micros(micros).hours)
    }),
    Function::new(&["MINUTE"], 1..=1, |call| {
        bind_time_property(call, |micros| Clock::from_micros(micros).minutes)
    }),
    Function::new(&["SECOND"], 1..=1, |call| {
        bind_time_property(call, |micros| Clock::from_micros(micros).seconds)
    }),
    Function::new(&["MICROSECOND"], 1..=1, |call| {
        bind_time_property(call, |micros| Clock::from_micros(micros).micros)
    }),
    Function::new(&["TIME_TO_SEC"], 1..=1, |call| {
        bind_time_property(call, |micros| micros / MICROS_PER_SECOND)
    }),
    Function::new(&["EXTRACT"], 2..=2, |mut call| {
        let unit = Unit::from_argument(&call.take_argument())?;
        bind_extract(call, unit)
    }),
    Function::new(&["TO_DAYS"], 1..=1, |call| bind_calendar_property(call, 4, to_day_number)),
    Function::new(&["TO_SECONDS"], 1..=1, |call| {
        bind_calendar_property(call, 8, |datetime| to_micros(datetime) / MICROS_PER_SECOND)
    }),
    Function::new(&["DAYOFYEAR"], 1..=1, |call| bind_calendar_property(call, 4, get_day_of_year)),
    Function::new(&["WEEKDAY"], 1..=1, |call| {
        bind_calendar_property(call, 4, |date| get_weekday(to_day_number(date)))
    }),
    Function::new(&["DAYOFWEEK"], 1..=1, |call| {
        bind_calendar_property(call, 4, |date| get_weekday(to_day_number(date) + 1) + 1)
    }),
    Function::new(&["WEEKOFYEAR"], 1..=1, |call| {
        bind_calendar_property(call, 4, |date| WeekMode::ISO.get_year_and_week(date).1)
    }),
    Function::new(&["WEEK"], 1..=2, |call| bind_week(call, |date, mode| mode.get_year_and_week(date).1)),
    Function::new(&["YEARWEEK"], 1..=2, |call| {
        bind_week(call, |date, mode| {
            let (year, week) = mode.without_week_zero().get_year_and_week(date);
            year * 100 + week
        })
    }),
    Function::new(&["DAYNAME"], 1..=1, |call| {
        let sql_type = SqlType { origin: Origin::DateFunction, ..call.session.make_text_type(9) };
        bind_date_property(call, sql_type, |date| {
            get_weekday_name(date).filter(|_| !has_zero_part(date)).map(Datum::from_text)
        })
    }),
    Function::new(&["MONTHNAME"], 1..=1, |call| {
        let sql_type = call.session.make_text_type(9);
        bind_date_property(call, sql_type, |date| get_month_name(date).map(Datum::from_text))
    }),
    Function::new(&["LAST_DAY"], 1..=1, |call| {
        bind_date_property(call, SqlType::new(DataType::Date), |date| {
            let day = get_days_in_month(date.year, date.month);
            (date.month > 0).then(|| Datum::Date(DateTime { day, ..truncate_to_date(date) }))
        })
    }),
];

/// Binds a function of one date, whose month and day may be zero.
fn bind_date_property(
    call: FunctionCall<'_>,
    sql_type: SqlType,
    get_property: fn(DateTime) -> Option<Datum>,
) -> QueryResult<Expression> {
    check_date_argument(&call.arguments[0])?;
    Ok(make_call(call.name, call.arguments, sql_type, move |values| {
        get_property(read_datetime(&values[0], ZeroParts::Allowed)?)
    }))
}

/// Binds a function from one date without zero parts to an integer of `result_bytes` bytes.
fn bind_calendar_property(
    call: FunctionCall<'_>,
    result_bytes: u8,
    get_property: fn(DateTime) -> i64,
) -> QueryResult<Expression> {
    check_date_argument(&call.arguments[0])?;
    Ok(make_call(call.name, call.arguments, SqlType::integer(result_bytes), move |values| {
        Some(Datum::Int(get_property(read_datetime(&values[0], ZeroParts::Rejected)?)))
    }))
}

/// Binds a function of one time, which `get_property` receives in microseconds.
fn bind_time_property(mut call: FunctionCall<'_>, get_property: fn(i64) -> i64) -> QueryResult<Expression> {
    Ok(make_call(
        call.name,
        vec![make_time_argument(call.take_argument())],
        SqlType::integer(4),
        move |values| Some(Datum::Int(get_property(read_time(&values[0])?.get_time_micros()))),
    ))
}

fn bind_week(mut call: FunctionCall<'_>, get_week: fn(DateTime, WeekMode) -> i64) -> QueryResult<Expression> {
    let mut arguments = vec![call.take_argument()];
    check_date_argument(&arguments[0])?;
    if let Some(mode) = call.take_optional_argument() {
        arguments.push(make_integer(mode, call.session)?);
    }
    Ok(Expression::from_eager_call(call.name, arguments, SqlType::integer(4), move |values| {
        let mode = WeekMode(values.get(1).map_or(0, Datum::to_integer));
        let date = read_datetime(&values[0], ZeroParts::Rejected);
        Ok(date.map_or(Datum::Null, |date| Datum::Int(get_week(date, mode))))
    }))
}

fn bind_part(call: FunctionCall<'_>, part: Part) -> QueryResult<Expression> {
    bind_extract(call, Unit { first: part, last: part })
}

/// The result has the digits of the unit's parts in sequence, as in 202601 for YEAR_MONTH.
fn bind_extract(mut call: FunctionCall<'_>, unit: Unit) -> QueryResult<Expression> {
    let argument = make_time_argument(call.take_argument());
    if !unit.has_time_part() {
        check_date_argument(&argument)?;
    } else if unit.has_date_part()
        && has_date_type(&argument)
        && !matches!(argument.kind, ExpressionKind::Column(_))
    {
        return Err(QueryError::new("EXTRACT with a unit such as DAY_HOUR supports only a column: for most date expressions, MySQL omits the day")
            .with_fix("use DATE_FORMAT, as in DATE_FORMAT(date, '%d%H')"));
    }
    let sql_type = SqlType::integer(if unit.is_compound() && unit.last == Part::Microsecond { 8 } else { 4 });
    Ok(make_call(&format!("EXTRACT {unit:?}"), vec![argument], sql_type, move |values| {
        let (date, micros) = if unit.has_time_part() {
            let time = read_time(&values[0])?;
            (time.get_datetime().unwrap_or_default(), time.get_time_micros())
        } else {
            (read_datetime(&values[0], ZeroParts::Allowed)?, 0)
        };
        let mut number = 0;
        for &part in unit.get_parts() {
            number *= if part == Part::Microsecond { MICROS_PER_SECOND } else { 100 };
            number += get_part(part, date, Clock::from_micros(micros))?;
        }
        Some(Datum::Int(if micros < 0 { -number } else { number }))
    }))
}

fn get_part(part: Part, date: DateTime, clock: Clock) -> Option<i64> {
    Some(match part {
        Part::Year => date.year.into(),
        Part::Quarter => date.month.div_ceil(3).into(),
        Part::Month => date.month.into(),
        Part::Week if date.month == 0 => return None,
        Part::Week => WeekMode(0).get_year_and_week(date).1,
        Part::Day => date.day.into(),
        Part::Hour => clock.hours,
        Part::Minute => clock.minutes,
        Part::Second => clock.seconds,
        Part::Microsecond => clock.micros,
    })
}
