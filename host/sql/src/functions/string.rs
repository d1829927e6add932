//! Functions that build a string from parts of others.
//!
//! One implementation serves text and binary strings: it works on *units*, which are the characters of text, or one
//! character from U+0000 to U+00FF for each byte of a binary string.

use std::borrow::Cow;

use compact_str::CompactString;
use rowmill_core::record::DataType;

use super::{Function, FunctionCall};
use crate::error::QueryResult;
use crate::expression::{Expression, derive_string_type, get_charset, is_utf8, make_integer, make_string};
use crate::value::{Datum, Origin, SqlType};

/// MySQL's default `max_allowed_packet`. A longer result is NULL.
pub(super) const MAX_STRING_BYTES: usize = 64 * 1024 * 1024;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["CONCAT"], 1..=usize::MAX, bind_concat),
    Function::new(&["CONCAT_WS"], 2..=usize::MAX, bind_concat_with_separator),
    Function::new(&["ELT"], 2..=usize::MAX, bind_element),
    Function::new(&["SUBSTRING", "SUBSTR", "MID"], 2..=3, bind_substring),
    Function::new(&["LEFT"], 2..=2, |call| bind_affix(call, |text, count| split_after(text, count).0)),
    Function::new(&["RIGHT"], 2..=2, |call| bind_affix(call, take_last)),
    Function::new(&["SUBSTRING_INDEX"], 3..=3, bind_substring_index),
    Function::new(&["TRIM"], 1..=1, |call| bind_trim(call, trim_both)),
    Function::new(&["TRIM BOTH"], 2..=2, |call| bind_trim(call, trim_both)),
    Function::new(&["LTRIM"], 1..=1, |call| bind_trim(call, |text, affix| text.trim_start_matches(affix))),
    Function::new(&["TRIM LEADING"], 2..=2, |call| {
        bind_trim(call, |text, affix| text.trim_start_matches(affix))
    }),
    Function::new(&["RTRIM"], 1..=1, |call| bind_trim(call, |text, affix| text.trim_end_matches(affix))),
    Function::new(&["TRIM TRAILING"], 2..=2, |call| {
        bind_trim(call, |text, affix| text.trim_end_matches(affix))
    }),
    Function::new(&["LPAD", "RPAD"], 3..=3, bind_pad),
    Function::new(&["REPEAT"], 2..=2, bind_repeat),
    Function::new(&["SPACE"], 1..=1, bind_space),
    Function::new(&["REPLACE"], 3..=3, bind_replace),
    Function::new(&["INSERT"], 4..=4, bind_insert),
    Function::new(&["REVERSE"], 1..=1, bind_reverse),
];

#[inline]
pub(super) fn to_units(value: &Datum) -> Cow<'_, str> {
    match value {
        Datum::Bytes(bytes) => bytes.iter().copied().map(char::from).collect(),
        _ => value.to_text(),
    }
}

#[inline]
fn from_units(units: CompactString, is_binary: bool) -> Datum {
    match is_binary {
        true => Datum::Bytes(units.chars().filter_map(|unit| u8::try_from(unit).ok()).collect()),
        false => Datum::Text(units),
    }
}

/// Converts an integer argument to a count. A negative one gives 0.
pub(super) fn to_count(value: &Datum) -> usize {
    value.to_integer().try_into().unwrap_or(0)
}

/// Returns the value of `count` if it is a constant, and otherwise the greatest count.
fn get_max_count(count: &Expression) -> u64 {
    count.get_constant().map_or(u64::MAX, |count| to_count(count) as u64)
}

/// Splits `text` after `count` characters, or at its end.
pub(super) fn split_after(text: &str, count: usize) -> (&str, &str) {
    text.split_at(text.char_indices().nth(count).map_or(text.len(), |(offset, _)| offset))
}

fn take_last(text: &str, count: usize) -> &str {
    split_after(text, text.chars().count().saturating_sub(count)).1
}

/// Converts the arguments of `call`: those at `integer_indexes` to integers, and the others to strings of the type of
/// the first one. Returns that type too.
pub(super) fn convert_like_first(
    call: &mut FunctionCall<'_>,
    integer_indexes: &[usize],
) -> QueryResult<(Vec<Expression>, SqlType)> {
    let string_type = derive_string_type([&call.arguments[0].sql_type], call.session)?;
    let convert = |(index, argument)| match integer_indexes.contains(&index) {
        true => make_integer(argument, call.session),
        false => make_string(argument, &string_type, call.session),
    };
    Ok((call.arguments.drain(..).enumerate().map(convert).collect::<QueryResult<_>>()?, string_type))
}

/// Converts the arguments of `call` to strings of their common type, and returns that type too.
fn convert_to_common_type(call: &mut FunctionCall<'_>) -> QueryResult<(Vec<Expression>, SqlType)> {
    let string_type =
        derive_string_type(call.arguments.iter().map(|argument| &argument.sql_type), call.session)?;
    Ok((
        call.convert_arguments(|argument, session| make_string(argument, &string_type, session))?,
        string_type,
    ))
}

/// Builds a strict call whose result is the units that `compute` returns, or NULL for `None`.
fn make_string_call(
    name: &str,
    arguments: Vec<Expression>,
    sql_type: SqlType,
    compute: impl Fn(&[Datum]) -> Option<CompactString> + Send + Sync + 'static,
) -> QueryResult<Expression> {
    let is_binary = sql_type.is_binary();
    Ok(Expression::from_strict_call(name, arguments, sql_type, move |values| {
        Ok(compute(values).map_or(Datum::Null, |units| from_units(units, is_binary)))
    }))
}

/// Joins `parts`, unless the result is too long.
#[inline]
fn join_parts<'a>(parts: impl Iterator<Item = &'a Datum>, separator: &str) -> Option<CompactString> {
    let mut joined = CompactString::default();
    for (index, part) in parts.enumerate() {
        if index > 0 {
            joined.push_str(separator);
        }
        joined.push_str(&to_units(part));
        if joined.len() > MAX_STRING_BYTES {
            return None;
        }
    }
    Some(joined)
}

fn bind_concat(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let (parts, string_type) = convert_to_common_type(&mut call)?;
    let sql_type = string_type.with_length(parts.iter().map(Expression::get_text_length).sum());
    make_string_call(call.name, parts, sql_type, |parts| join_parts(parts.iter(), ""))
}

fn bind_concat_with_separator(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let (arguments, string_type) = convert_to_common_type(&mut call)?;
    let separator_length = arguments[0].get_text_length();
    let length: u64 = arguments[1..].iter().map(|part| part.get_text_length() + separator_length).sum();
    let is_binary = string_type.is_binary();
    Ok(Expression::from_eager_call(
        call.name,
        arguments,
        string_type.with_length(length - separator_length),
        move |values| {
            let parts = values[1..].iter().filter(|part| !part.is_null());
            let joined = join_parts(parts, &to_units(&values[0])).filter(|_| !values[0].is_null());
            Ok(joined.map_or(Datum::Null, |units| from_units(units, is_binary)))
        },
    ))
}

fn bind_element(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let position = make_integer(call.take_argument(), call.session)?;
    let is_plain = |argument: &Expression| {
        let sql_type = &argument.sql_type;
        sql_type.is_plain_string() || sql_type.is_null() || matches!(sql_type.data_type, DataType::Int { .. })
    };
    let origin = if call.arguments.iter().all(is_plain) { Origin::Other } else { Origin::Element };
    let (mut arguments, string_type) = convert_to_common_type(&mut call)?;
    let length = arguments.iter().map(Expression::get_text_length).max().unwrap_or(0);
    let sql_type = SqlType { origin, ..string_type.with_length(length) };
    arguments.insert(0, position);
    Ok(Expression::from_call(call.name, arguments, sql_type, |arguments, environment| {
        let position = to_count(&arguments[0].evaluate(environment)?);
        arguments
            .get(position)
            .filter(|_| position > 0)
            .map_or(Ok(Datum::Null), |element| element.evaluate(environment))
    }))
}

fn bind_substring(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let (arguments, string_type) = convert_like_first(&mut call, &[1, 2])?;
    let length = arguments[0].get_text_length().min(arguments.get(2).map_or(u64::MAX, get_max_count));
    make_string_call("SUBSTRING", arguments, string_type.with_length(length), |values| {
        let text = to_units(&values[0]);
        let position = values[1].to_integer();
        let distance = usize::try_from(position.unsigned_abs()).unwrap_or(usize::MAX);
        let start = match position {
            1.. => Some(distance - 1),
            _ => text.chars().count().checked_sub(distance),
        };
        let rest = start.map_or("", |start| split_after(&text, start).1);
        Some(values.get(2).map_or(rest, |length| split_after(rest, to_count(length)).0).into())
    })
}

fn bind_affix(mut call: FunctionCall<'_>, take: fn(&str, usize) -> &str) -> QueryResult<Expression> {
    let (arguments, string_type) = convert_like_first(&mut call, &[1])?;
    let sql_type = string_type.with_length(arguments[0].get_text_length().min(get_max_count(&arguments[1])));
    make_string_call(call.name, arguments, sql_type, move |values| {
        Some(take(&to_units(&values[0]), to_count(&values[1])).into())
    })
}

fn bind_substring_index(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let (arguments, string_type) = convert_like_first(&mut call, &[2])?;
    let sql_type = string_type.with_length(arguments[0].get_text_length());
    // In a multibyte character set, MySQL also finds the last delimiters by a search from the start.
    let charset = get_charset(string_type.get_collation_name().unwrap_or("binary"));
    let searches_backward = matches!(charset, "binary" | "ascii") || charset.starts_with("latin");
    make_string_call(call.name, arguments, sql_type, move |values| {
        let (text, delimiter) = (to_units(&values[0]), to_units(&values[1]));
        let (text, delimiter) = (text.as_ref(), delimiter.as_ref());
        let count = values[2].to_integer();
        if count == 0 || delimiter.is_empty() {
            return Some(CompactString::default());
        }
        let index = usize::try_from(count.unsigned_abs() - 1).unwrap_or(usize::MAX);
        if count > 0 {
            return Some(
                text.match_indices(delimiter).nth(index).map_or(text, |(offset, _)| &text[..offset]).into(),
            );
        }
        let found = match searches_backward {
            true => text.rmatch_indices(delimiter).nth(index),
            false => (text.matches(delimiter).count().checked_sub(index + 1))
                .and_then(|forward_index| text.match_indices(delimiter).nth(forward_index)),
        };
        Some(found.map_or(text, |(offset, _)| &text[offset + delimiter.len()..]).into())
    })
}

fn trim_both<'a>(text: &'a str, affix: &str) -> &'a str {
    text.trim_start_matches(affix).trim_end_matches(affix)
}

fn bind_trim(
    mut call: FunctionCall<'_>,
    trim: for<'a> fn(&'a str, &str) -> &'a str,
) -> QueryResult<Expression> {
    let (arguments, string_type) = convert_like_first(&mut call, &[])?;
    let sql_type = string_type.with_length(arguments[0].get_text_length());
    make_string_call(call.name, arguments, sql_type, move |values| {
        let text = to_units(&values[0]);
        let affix = values.get(1).map_or(Cow::Borrowed(" "), to_units);
        Some(if affix.is_empty() { &text } else { trim(&text, &affix) }.into())
    })
}

fn bind_pad(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let (arguments, string_type) = convert_like_first(&mut call, &[1])?;
    let sql_type = string_type.with_length(get_max_count(&arguments[1]));
    let pads_start = call.name == "LPAD";
    make_string_call(call.name, arguments, sql_type, move |values| {
        let length = usize::try_from(values[1].to_integer()).ok()?;
        let (text, filler) = (to_units(&values[0]), to_units(&values[2]));
        let missing_count = length.saturating_sub(text.chars().count());
        if missing_count == 0 {
            return Some(split_after(&text, length).0.into());
        }
        // MySQL reserves four bytes for each character.
        if length > MAX_STRING_BYTES / 4 {
            return None;
        }
        if filler.is_empty() {
            return Some(CompactString::default());
        }
        let padding = filler.chars().cycle().take(missing_count);
        Some(if pads_start {
            padding.chain(text.chars()).collect()
        } else {
            text.chars().chain(padding).collect()
        })
    })
}

fn bind_repeat(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let (arguments, string_type) = convert_like_first(&mut call, &[1])?;
    let sql_type =
        string_type.with_length(arguments[0].get_text_length().saturating_mul(get_max_count(&arguments[1])));
    make_string_call("REPEAT", arguments, sql_type, |values| {
        let (text, count) = (to_units(&values[0]), to_count(&values[1]));
        (text.len().saturating_mul(count) <= MAX_STRING_BYTES).then(|| text.repeat(count).into())
    })
}

fn bind_space(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    call.arguments.insert(0, Expression::from_text(" ", call.session));
    bind_repeat(call)
}

fn bind_replace(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let (arguments, string_type) = convert_like_first(&mut call, &[])?;
    let length = arguments[0].get_text_length();
    let min_match_length =
        arguments[1].get_constant().map_or(1, |old| to_units(old).chars().count().max(1) as u64);
    let growth = arguments[2]
        .get_text_length()
        .saturating_sub(min_match_length)
        .saturating_mul(length / min_match_length);
    make_string_call(call.name, arguments, string_type.with_length(length.saturating_add(growth)), |values| {
        let [text, old, new] = [0, 1, 2].map(|index| to_units(&values[index]));
        if old.is_empty() {
            return Some(text.into());
        }
        let growth = new.len().saturating_sub(old.len()).saturating_mul(text.matches(old.as_ref()).count());
        (text.len().saturating_add(growth) <= MAX_STRING_BYTES)
            .then(|| text.replace(old.as_ref(), &new).into())
    })
}

fn bind_insert(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let (arguments, string_type) = convert_like_first(&mut call, &[1, 2])?;
    let sql_type = string_type.with_length(arguments[0].get_text_length() + arguments[3].get_text_length());
    let measures_utf8_bytes = string_type.is_text() && is_utf8(&string_type);
    make_string_call(call.name, arguments, sql_type, move |values| {
        let text = to_units(&values[0]);
        let (prefix, rest) = split_after(&text, to_count(&values[1]).wrapping_sub(1));
        // MySQL checks the position against the length in bytes, so it appends to text with multibyte characters.
        let appends =
            measures_utf8_bytes && !text.is_ascii() && to_count(&values[1]) == text.chars().count() + 1;
        if rest.is_empty() && !appends {
            return Some(prefix.into());
        }
        let suffix = split_after(rest, values[2].to_integer().try_into().unwrap_or(usize::MAX)).1;
        let result = [prefix, &to_units(&values[3]), suffix].concat();
        (result.len() <= MAX_STRING_BYTES).then(|| result.into())
    })
}

fn bind_reverse(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let (arguments, string_type) = convert_like_first(&mut call, &[])?;
    let sql_type = string_type.with_length(arguments[0].get_text_length());
    make_string_call(call.name, arguments, sql_type, |values| {
        Some(to_units(&values[0]).chars().rev().collect())
    })
}
