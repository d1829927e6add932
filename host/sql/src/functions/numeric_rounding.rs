//! ROUND, TRUNCATE, FLOOR, CEILING and FORMAT.

use compact_str::{CompactString, ToCompactString, format_compact};

use super::arithmetic::{check_double, check_integer, make_integer_type, make_unary_operand};
use super::{Function, FunctionCall};
use crate::error::{QueryError, QueryResult};
use crate::expression::{Expression, make_integer};
use crate::value::{Datum, Decimal, MAX_DECIMAL_SCALE, SqlType, format_fixed};

/// A number with more digits may not fit a BIGINT.
const MAX_BIGINT_DIGITS: u32 = 18;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["ROUND"], 1..=2, |call| bind_rounding(call, Decimal::round, f64::round_ties_even)),
    Function::new(&["TRUNCATE"], 2..=2, |call| bind_rounding(call, Decimal::truncate, f64::trunc)),
    Function::new(&["FLOOR"], 1..=1, |call| bind_whole_number(call, -1, f64::floor)),
    Function::new(&["CEILING", "CEIL"], 1..=1, |call| bind_whole_number(call, 1, f64::ceil)),
    Function::new(&["FORMAT"], 2..=3, bind_format),
];

fn to_scale(value: &Datum) -> i32 {
    value.to_integer().clamp(-1000, 1000).try_into().unwrap_or_default()
}

/// Rounds as MySQL does, by way of a product with a power of ten.
fn round_double(number: f64, scale: i32, round: fn(f64) -> f64) -> f64 {
    let factor = Decimal::parse(&format_compact!("1e{}", scale.abs()))
        .map_or(f64::INFINITY, |power| power.to_double());
    match (scale < 0, (number * factor).is_finite()) {
        (true, _) if factor.is_infinite() => 0.0,
        (true, _) => round(number / factor) * factor,
        (false, true) => round(number * factor) / factor,
        (false, false) => number,
    }
}

fn bind_rounding(
    mut call: FunctionCall<'_>,
    round_exact: fn(&Decimal, i32) -> Decimal,
    round_approximate: fn(f64) -> f64,
) -> QueryResult<Expression> {
    let name = call.name;
    let number = make_unary_operand(call.take_argument(), call.session)?;
    let scale =
        make_integer(call.take_optional_argument().unwrap_or(Expression::from_integer(0)), call.session)?;
    if number.sql_type.is_floating_point() {
        return Ok(Expression::from_strict_call(
            name,
            vec![number, scale],
            SqlType::double(None),
            move |values| {
                check_double(
                    round_double(values[0].to_double(), to_scale(&values[1]), round_approximate),
                    name,
                )
            },
        ));
    }
    if number.sql_type.is_integer() {
        let is_unsigned = number.sql_type.is_unsigned();
        let sql_type = make_integer_type(MAX_BIGINT_DIGITS, is_unsigned);
        return Ok(Expression::from_strict_call(name, vec![number, scale], sql_type, move |values| {
            let rounded = round_exact(&values[0].to_decimal(), to_scale(&values[1]).min(0));
            check_integer(rounded.to_unscaled(0), is_unsigned, name)
        }));
    }
    let number_scale = number.sql_type.get_scale().unwrap_or(0);
    let result_scale = match scale.get_constant() {
        Some(scale) => to_scale(scale).max(0).unsigned_abs().min(number_scale),
        None => number_scale,
    };
    let carry_digits = u32::from(
        name == "ROUND"
            && (result_scale < number_scale || scale.get_constant().is_none_or(|scale| to_scale(scale) < 0)),
    );
    let sql_type = SqlType::decimal(number.get_integer_digits() + carry_digits + result_scale, result_scale);
    Ok(Expression::from_strict_call(name, vec![number, scale], sql_type, move |values| {
        Ok(Datum::Decimal(round_exact(
            &values[0].to_decimal(),
            to_scale(&values[1]).min(result_scale.cast_signed()),
        )))
    }))
}

/// `direction` is the sign of the change: -1 for FLOOR, and 1 for CEILING.
fn bind_whole_number(
    mut call: FunctionCall<'_>,
    direction: i64,
    round: fn(f64) -> f64,
) -> QueryResult<Expression> {
    let name = call.name;
    let number = make_unary_operand(call.take_argument(), call.session)?;
    if number.sql_type.is_floating_point() {
        return Ok(
            number.map(name, SqlType::double(None), move |value| Ok(Datum::Double(round(value.to_double()))))
        );
    }
    if number.sql_type.is_integer() {
        let sql_type = make_integer_type(MAX_BIGINT_DIGITS, number.sql_type.is_unsigned());
        return Ok(number.with_type(sql_type));
    }
    let digit_count = number.get_integer_digits() + u32::from(number.sql_type.get_scale() != Some(0));
    let is_integer = digit_count <= MAX_BIGINT_DIGITS;
    let sql_type = if is_integer { SqlType::integer(8) } else { SqlType::decimal(digit_count, 0) };
    Ok(number.map(name, sql_type, move |value| {
        let number = value.to_decimal();
        let mut whole = number.truncate(0);
        if number.cmp(&whole) == direction.cmp(&0) {
            whole = whole.add_exact(&Decimal::from(direction));
        }
        if is_integer { check_integer(whole.to_unscaled(0), false, name) } else { Ok(Datum::Decimal(whole)) }
    }))
}

fn bind_format(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let number = make_unary_operand(call.take_argument(), call.session)?;
    let scale = make_integer(call.take_argument(), call.session)?;
    let locale = call.take_optional_argument().unwrap_or(Expression::from_text("en_US", call.session));
    let separators =
        match locale.get_constant().map(|locale| locale.to_text().to_ascii_lowercase()).as_deref() {
            Some("en_us" | "en_gb" | "zh_cn" | "ja_jp") => (',', '.'),
            Some("de_de") => ('.', ','),
            _ => {
                return Err(QueryError::new(
                    "FORMAT supports only the locales en_US, en_GB, de_DE, zh_CN and ja_JP",
                )
                .with_fix("omit the locale, and exchange the separators with REPLACE"));
            }
        };
    let integer_digits =
        if number.sql_type.is_floating_point() { 309 } else { number.get_integer_digits() + 1 };
    let sql_type = call.session.make_text_type((integer_digits * 4 / 3 + MAX_DECIMAL_SCALE + 2).into());
    Ok(Expression::from_strict_call(call.name, vec![number, scale, locale], sql_type, move |values| {
        let scale = to_scale(&values[1]).clamp(0, MAX_DECIMAL_SCALE.cast_signed());
        let digits = match &values[0] {
            Datum::Double(number) => {
                format_fixed(round_double(*number, scale, f64::round_ties_even), scale.try_into()?)
            }
            exact => exact.to_decimal().round(scale).to_compact_string(),
        };
        Ok(Datum::Text(group_digits(&digits, separators)))
    }))
}

fn group_digits(number: &str, (group_separator, decimal_separator): (char, char)) -> CompactString {
    let point_index = number.find('.').unwrap_or(number.len());
    let mut grouped = CompactString::default();
    for (index, character) in number.char_indices() {
        grouped.push(if character == '.' { decimal_separator } else { character });
        if character != '-' && index + 1 < point_index && (point_index - index - 1).is_multiple_of(3) {
            grouped.push(group_separator);
        }
    }
    grouped
}
