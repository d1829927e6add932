//! The functions that add to dates and times, or subtract them.

use rowmill_core::record::{DataType, DateTime};

use super::calendar::{
    MAX_DIGITS, MAX_TIME_MICROS, from_micros, get_days_in_month, get_time_of_day, has_zero_part,
    to_day_number, to_micros,
};
use super::cast::make_cast;
use super::conversion::{
    ZeroParts, check_date_argument, get_datetime_digits, get_number_digits, get_time_digits, has_date_type,
    has_time_type, make_call, make_temporal_call, make_time_argument, read_date, read_datetime, read_time,
};
use super::interval::{Interval, Part, Unit};
use super::parser::Temporal;
use crate::error::{QueryError, QueryResult};
use crate::expression::{Expression, ExpressionKind, Session, make_decimal, make_integer, make_text};
use crate::functions::{Function, FunctionCall, is_choice};
use crate::value::{Datum, Origin, SqlType};

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["DATE_ADD"], 3..=3, |call| bind_interval_addition(call, 1)),
    Function::new(&["DATE_SUB"], 3..=3, |call| bind_interval_addition(call, -1)),
    Function::new(&["ADDTIME"], 2..=2, |call| bind_time_addition(call, 1)),
    Function::new(&["SUBTIME"], 2..=2, |call| bind_time_addition(call, -1)),
    Function::new(&["TIMESTAMP"], 1..=2, bind_timestamp),
    Function::new(&["DATEDIFF"], 2..=2, bind_date_difference),
    Function::new(&["TIMEDIFF"], 2..=2, bind_time_difference),
    Function::new(&["TIMESTAMPDIFF"], 3..=3, bind_timestamp_difference),
];

/// Returns the type of an addition whose first argument is not temporal.
fn make_text_result_type(session: &Session) -> SqlType {
    SqlType { origin: Origin::DateFunction, ..session.make_text_type(29) }
}

/// `sign` is 1 to add, and -1 to subtract.
fn bind_interval_addition(mut call: FunctionCall<'_>, sign: i64) -> QueryResult<Expression> {
    let start = call.take_argument();
    let amount = call.take_argument();
    let unit = Unit::from_argument(&call.take_argument())?;
    let amount_digits = match (unit.first, unit.last) {
        (_, Part::Microsecond) => MAX_DIGITS,
        (Part::Second, _) => get_number_digits(&amount.sql_type),
        _ => 0,
    };
    let amount = match unit.first {
        _ if unit.is_compound() => make_text(amount, call.session)?,
        Part::Second if amount_digits > 0 => make_decimal(amount, call.session)?,
        _ => make_integer(amount, call.session)?,
    };
    if unit.has_date_part() {
        check_date_argument(&start)?;
    }
    let digits = get_number_digits(&start.sql_type).max(amount_digits);
    let sql_type = match start.sql_type.data_type {
        DataType::Date if !unit.has_time_part() => SqlType::new(DataType::Date),
        DataType::Time { .. } => SqlType::new(DataType::Time { digits }),
        _ if has_date_type(&start) => SqlType::new(DataType::DateTime { digits }),
        _ => make_text_result_type(call.session),
    };
    let name = format!("{} {unit:?}", call.name);
    Ok(make_temporal_call(&name, vec![start, amount], sql_type, move |values| {
        let interval = unit.read_interval(&values[1])?;
        if let (Datum::Time(time), Interval::Micros(micros)) = (&values[0], interval) {
            let sum = time.micros.checked_add(micros.checked_mul(sign)?)?;
            return (-MAX_TIME_MICROS..=MAX_TIME_MICROS).contains(&sum).then_some(Temporal::Time(sum));
        }
        let start = read_date(&values[0], ZeroParts::Rejected)?;
        let datetime = start.get_datetime()?;
        let sum = match interval {
            Interval::Months(months) => add_months(datetime, months.checked_mul(sign)?)?,
            Interval::Micros(micros) => {
                from_micros(to_micros(datetime).checked_add(micros.checked_mul(sign)?)?)?
            }
        };
        let is_date = matches!(start, Temporal::Date(_)) && !unit.has_time_part();
        Some(if is_date { Temporal::Date(sum) } else { Temporal::DateTime(sum) })
    }))
}

/// Returns the months since January of the year 0.
fn to_month_number(date: DateTime) -> i64 {
    i64::from(date.year) * 12 + i64::from(date.month) - 1
}

/// Adds `months`. A day that the resulting month lacks becomes its last day.
fn add_months(datetime: DateTime, months: i64) -> Option<DateTime> {
    let month_number =
        to_month_number(datetime).checked_add(months).filter(|sum| (0..120_000).contains(sum))?;
    let year = (month_number / 12).try_into().ok()?;
    let month = (month_number % 12 + 1).try_into().ok()?;
    Some(DateTime { year, month, day: datetime.day.min(get_days_in_month(year, month)), ..datetime })
}

fn bind_timestamp(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    check_date_argument(&call.arguments[0])?;
    let digits = get_datetime_digits(&call.arguments[0]);
    if call.arguments.len() == 1 {
        return make_cast(call.take_argument(), DataType::DateTime { digits }, call.session);
    }
    let digits = digits.max(get_time_digits(&call.arguments[1]));
    Ok(make_time_addition(call, SqlType::new(DataType::DateTime { digits }), 1))
}

/// Refuses an IF or a CASE of a DATE and another type, of which MySQL reads each branch in its own type.
fn check_no_mixed_choice(call: &FunctionCall<'_>) -> QueryResult<()> {
    let is_date = |expression: &Expression| expression.sql_type.data_type == DataType::Date;
    let is_mixed = |argument: &Expression| match &argument.kind {
        ExpressionKind::Call(choice) if is_choice(argument) => {
            !is_date(argument) && choice.arguments.iter().any(is_date)
        }
        _ => false,
    };
    if call.arguments.iter().any(is_mixed) {
        return Err(QueryError::new(format!(
            "an argument of {} chooses between a DATE and another type",
            call.name
        ))
        .with_fix("convert each branch with CAST(... AS DATETIME)"));
    }
    Ok(())
}

fn bind_time_addition(call: FunctionCall<'_>, sign: i64) -> QueryResult<Expression> {
    if has_date_type(&call.arguments[1]) {
        return Err(QueryError::new(format!("the second argument of {} is a date, not a time", call.name))
            .with_fix("take its time of day with TIME(...)"));
    }
    if call.arguments[1].sql_type.origin == Origin::DateFunction {
        return Err(QueryError::new(format!(
            "the second argument of {} is the text that a date function returns",
            call.name
        ))
        .with_fix("convert it with CAST(... AS TIME)"));
    }
    check_no_mixed_choice(&call)?;
    let digits = get_time_digits(&call.arguments[0]).max(get_time_digits(&call.arguments[1]));
    let sql_type = match &call.arguments[0] {
        start if has_date_type(start) => SqlType::new(DataType::DateTime { digits }),
        start if has_time_type(start) => SqlType::new(DataType::Time { digits }),
        _ => make_text_result_type(call.session),
    };
    Ok(make_time_addition(call, sql_type, sign))
}

fn make_time_addition(call: FunctionCall<'_>, sql_type: SqlType, sign: i64) -> Expression {
    let starts_with_date = matches!(sql_type.data_type, DataType::DateTime { .. });
    let arguments = call.arguments.into_iter().map(make_time_argument).collect();
    make_temporal_call(call.name, arguments, sql_type, move |values| {
        let Temporal::Time(micros) = read_time(&values[1])? else { return None };
        let start = if starts_with_date {
            read_date(&values[0], ZeroParts::Allowed)?
        } else {
            read_time(&values[0])?
        };
        match start {
            Temporal::Time(start) => {
                Some(Temporal::Time((start + sign * micros).clamp(-MAX_TIME_MICROS, MAX_TIME_MICROS)))
            }
            Temporal::Date(start) | Temporal::DateTime(start) => {
                let sum = from_micros(to_micros(start) + sign * micros)?;
                (!has_zero_part(sum)).then_some(Temporal::DateTime(sum))
            }
        }
    })
}

fn read_two_datetimes(values: &[Datum]) -> Option<(DateTime, DateTime)> {
    read_datetime(&values[0], ZeroParts::Rejected).zip(read_datetime(&values[1], ZeroParts::Rejected))
}

fn bind_date_difference(call: FunctionCall<'_>) -> QueryResult<Expression> {
    call.arguments.iter().try_for_each(check_date_argument)?;
    Ok(make_call(call.name, call.arguments, SqlType::integer(4), |values| {
        let (end, start) = read_two_datetimes(values)?;
        Some(Datum::Int(to_day_number(end) - to_day_number(start)))
    }))
}

fn bind_time_difference(call: FunctionCall<'_>) -> QueryResult<Expression> {
    if call.arguments.iter().any(|argument| argument.sql_type.origin == Origin::DateFunction) {
        return Err(QueryError::new("an argument of TIMEDIFF is the text that a date function returns")
            .with_fix("convert it with CAST(... AS DATETIME) or CAST(... AS TIME)"));
    }
    check_no_mixed_choice(&call)?;
    let digits = get_time_digits(&call.arguments[0]).max(get_time_digits(&call.arguments[1]));
    let read_argument = if call.arguments.iter().any(has_date_type) {
        |value: &Datum| read_date(value, ZeroParts::Allowed)
    } else {
        read_time
    };
    Ok(make_temporal_call(
        call.name,
        call.arguments,
        SqlType::new(DataType::Time { digits }),
        move |values| match (read_argument(&values[0])?, read_argument(&values[1])?) {
            (Temporal::Time(end), Temporal::Time(start)) => Some(Temporal::Time(end - start)),
            (Temporal::Date(end), Temporal::Date(start))
            | (Temporal::DateTime(end), Temporal::DateTime(start)) => {
                Some(Temporal::Time(to_micros(end) - to_micros(start)))
            }
            _ => None,
        },
    ))
}

fn bind_timestamp_difference(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let unit = Unit::from_argument(&call.take_argument())?;
    if unit.is_compound() {
        return Err(QueryError::new("TIMESTAMPDIFF does not accept a compound unit")
            .with_fix("use a single unit, such as SECOND or MONTH"));
    }
    call.arguments.iter().try_for_each(check_date_argument)?;
    let name = format!("{} {unit:?}", call.name);
    Ok(make_call(&name, call.arguments, SqlType::integer(8), move |values| {
        let (start, end) = read_two_datetimes(values)?;
        let micros = to_micros(end) - to_micros(start);
        Some(Datum::Int(match unit.last.get_length() {
            Interval::Micros(length) => micros / length,
            Interval::Months(length) if micros < 0 => -count_whole_months(end, start) / length,
            Interval::Months(length) => count_whole_months(start, end) / length,
        }))
    }))
}

fn count_whole_months(earlier: DateTime, later: DateTime) -> i64 {
    let is_last_month_partial = (later.day, get_time_of_day(later)) < (earlier.day, get_time_of_day(earlier));
    to_month_number(later) - to_month_number(earlier) - i64::from(is_last_month_partial)
}
