//! Functions that measure, search and compare strings.

use rowmill_core::record::DataType;

use super::string::{convert_like_first, split_after, to_count, to_units};
use super::{Function, FunctionCall};
use crate::error::{QueryError, QueryResult};
use crate::expression::{
    Expression, Session, derive_comparison_type, derive_string_type, is_utf8, make_bytes, make_double,
    make_string, make_text,
};
use crate::value::{Datum, DatumComparator, SqlType, compare_text};

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["LENGTH", "OCTET_LENGTH"], 1..=1, |call| bind_byte_measure(call, <[u8]>::len)),
    Function::new(&["BIT_LENGTH"], 1..=1, |call| bind_byte_measure(call, |bytes| bytes.len() * 8)),
    Function::new(&["ASCII"], 1..=1, |call| {
        bind_byte_measure(call, |bytes| bytes.first().map_or(0, |byte| (*byte).into()))
    }),
    Function::new(&["CHAR_LENGTH", "CHARACTER_LENGTH"], 1..=1, bind_character_count),
    Function::new(&["INSTR"], 2..=2, bind_search),
    Function::new(&["LOCATE"], 2..=3, |mut call| {
        call.arguments.swap(0, 1);
        bind_search(call)
    }),
    Function::new(&["FIND_IN_SET"], 2..=2, bind_find_in_set),
    Function::new(&["FIELD"], 2..=usize::MAX, bind_field),
    Function::new(&["STRCMP"], 2..=2, bind_string_comparison),
];

/// Converts to a string of which `Datum::to_bytes` gives the bytes on the server. UTF-8 text is not copied.
pub(super) fn make_encoded(argument: Expression, session: &Session) -> QueryResult<Expression> {
    let string = make_text(argument, session)?;
    if is_utf8(&string.sql_type) { Ok(string) } else { make_bytes(string, session) }
}

/// Converts the arguments of `call` to the string type in which they are compared, and returns its comparator.
pub(super) fn convert_for_comparison(
    call: &mut FunctionCall<'_>,
) -> QueryResult<(Vec<Expression>, DatumComparator)> {
    let string_type =
        derive_comparison_type(call.arguments.iter().map(|argument| &argument.sql_type), call.session)?;
    convert_for_type(call, &string_type)
}

/// Converts the arguments of `call` to the string type of `sql_type`, and returns its comparator.
fn convert_for_type(
    call: &mut FunctionCall<'_>,
    sql_type: &SqlType,
) -> QueryResult<(Vec<Expression>, DatumComparator)> {
    let string_type = derive_string_type([sql_type], call.session)?;
    let strings = call.convert_arguments(|argument, session| make_string(argument, &string_type, session))?;
    Ok((strings, DatumComparator::new(&string_type, call.session)?))
}

fn to_integer_result(count: usize) -> Datum {
    Datum::Int(count.try_into().unwrap_or(i64::MAX))
}

fn bind_byte_measure(mut call: FunctionCall<'_>, measure: fn(&[u8]) -> usize) -> QueryResult<Expression> {
    let string = make_encoded(call.take_argument(), call.session)?;
    Ok(string
        .map(call.name, SqlType::integer(8), move |value| Ok(to_integer_result(measure(&value.to_bytes())))))
}

fn bind_character_count(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let string = make_text(call.take_argument(), call.session)?;
    Ok(string
        .map(call.name, SqlType::integer(8), |value| Ok(to_integer_result(to_units(&value).chars().count()))))
}

/// Whether two strings of units are equal, counting trailing spaces.
fn are_equal_without_padding(comparator: &DatumComparator, left: &str, right: &str) -> bool {
    let count_spaces = |text: &str| text.len() - text.trim_end_matches(' ').len();
    match comparator {
        DatumComparator::Text(collation) => {
            compare_text(collation, left, right).is_eq()
                && (count_spaces(left) == count_spaces(right)
                    || collation.get_weight_string(left) == collation.get_weight_string(right))
        }
        _ => left == right,
    }
}

/// Binds `(text, needle, [start])`.
fn bind_search(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let (arguments, string_type) = convert_like_first(&mut call, &[2])?;
    let comparator = DatumComparator::new(&string_type, call.session)?;
    let measures_utf8_bytes = string_type.is_text() && is_utf8(&string_type);
    Ok(Expression::from_strict_call("INSTR", arguments, SqlType::integer(8), move |values| {
        let (text, needle) = (to_units(&values[0]), to_units(&values[1]));
        let start = values.get(2).map_or(1, to_count);
        if needle.is_empty() && measures_utf8_bytes {
            // MySQL gives this position in bytes.
            let is_in_text = (1..=text.chars().count() + 1).contains(&start);
            return Ok(to_integer_result(if is_in_text {
                split_after(&text, start - 1).0.len() + 1
            } else {
                0
            }));
        }
        let needle_length = needle.chars().count();
        let offsets = text.char_indices().map(|(offset, _)| offset).chain([text.len()]);
        // MySQL compares the needle with each part of the text that has as many bytes.
        let is_match = |offset: usize| {
            let rest = &text[offset..];
            let part = if measures_utf8_bytes {
                rest.get(..needle.len())
            } else {
                Some(split_after(rest, needle_length).0)
            };
            part.is_some_and(|part| are_equal_without_padding(&comparator, part, &needle))
        };
        let skipped_count = start.checked_sub(1).and_then(|skipped| offsets.skip(skipped).position(is_match));
        Ok(to_integer_result(skipped_count.map_or(0, |count| start + count)))
    }))
}

fn bind_find_in_set(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let list_type = call.arguments[1].sql_type.clone();
    // For a SET column, MySQL uses its collation, and gives the member's position in its definition.
    let returns_definition_position = list_type.data_type == DataType::Set;
    let (arguments, comparator) = match returns_definition_position {
        true => convert_for_type(&mut call, &list_type)?,
        false => convert_for_comparison(&mut call)?,
    };
    let measures_utf8_bytes = arguments[1].sql_type.is_text() && is_utf8(&arguments[1].sql_type);
    Ok(Expression::from_strict_call(call.name, arguments, SqlType::integer(4), move |values| {
        let (needle, list) = (to_units(&values[0]), to_units(&values[1]));
        // MySQL does not search a list that has fewer bytes than the needle.
        let is_searched = !list.is_empty()
            && (returns_definition_position || !measures_utf8_bytes || list.len() >= needle.len());
        let mut members = list.split(',').enumerate().filter(|_| is_searched);
        Ok(match members.find(|(_, member)| are_equal_without_padding(&comparator, member, &needle)) {
            Some((_, member))
                if returns_definition_position && let Some(mask) = list_type.find_ordinal(member) =>
            {
                Datum::Int((mask.trailing_zeros() + 1).into())
            }
            found => to_integer_result(found.map_or(0, |(index, _)| index + 1)),
        })
    }))
}

fn bind_field(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let are_all =
        |predicate: fn(&SqlType) -> bool| call.arguments.iter().all(|argument| predicate(&argument.sql_type));
    let (arguments, comparator) = if are_all(|sql_type| !sql_type.data_type.is_number()) {
        let first_type = call.arguments[0].sql_type.clone();
        convert_for_type(&mut call, &first_type)?
    } else if are_all(SqlType::is_exact_number) {
        (std::mem::take(&mut call.arguments), DatumComparator::Decimal)
    } else {
        (call.convert_arguments(make_double)?, DatumComparator::Double)
    };
    Ok(Expression::from_eager_call(call.name, arguments, SqlType::integer(4), move |values| {
        let is_match = |value: &Datum| {
            !values[0].is_null() && !value.is_null() && comparator.compare(&values[0], value).is_eq()
        };
        Ok(to_integer_result(values[1..].iter().position(is_match).map_or(0, |index| index + 1)))
    }))
}

fn bind_string_comparison(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    if !call.arguments.iter().all(|argument| argument.sql_type.is_string() || argument.sql_type.is_null()) {
        return Err(QueryError::new("STRCMP supports only strings").with_fix("CAST the arguments to CHAR"));
    }
    let (arguments, comparator) = convert_for_comparison(&mut call)?;
    // MySQL counts STRCMP as a condition, so JSON holds both -1 and 1 as `true`.
    let sql_type = SqlType { is_predicate: true, ..SqlType::integer(4) };
    Ok(Expression::from_strict_call(call.name, arguments, sql_type, move |values| {
        Ok(Datum::Int(comparator.compare(&values[0], &values[1]) as i64))
    }))
}
