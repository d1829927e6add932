//! Hexadecimal, Base64, UUID, IP address and radix notations.

use std::net::Ipv4Addr;

use anyhow::Context;
use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use compact_str::{ToCompactString, format_compact};
use num_bigint::BigInt;
use rowmill_core::record::DataType;
use uuid::Uuid;

use super::bits::{check_double_range, to_bits};
use super::string::MAX_STRING_BYTES;
use super::string_search::make_encoded;
use super::{Function, FunctionCall};
use crate::error::{EvaluationResult, QueryResult};
use crate::expression::{Expression, make_characters, make_integer, make_integer_source, make_number_source};
use crate::value::{Coercibility, Datum, SqlType};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
);
/// The bytes that one line of 76 Base64 characters encodes.
const BASE64_LINE_BYTES: usize = 57;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["HEX"], 1..=1, bind_hex),
    Function::new(&["UNHEX"], 1..=1, bind_unhex),
    Function::new(&["TO_BASE64"], 1..=1, bind_to_base64),
    Function::new(&["FROM_BASE64"], 1..=1, bind_from_base64),
    Function::new(&["BIN_TO_UUID"], 1..=2, bind_bin_to_uuid),
    Function::new(&["UUID_TO_BIN"], 1..=2, bind_uuid_to_bin),
    Function::new(&["IS_UUID"], 1..=1, bind_is_uuid),
    Function::new(&["INET_NTOA"], 1..=1, bind_inet_ntoa),
    Function::new(&["INET_ATON"], 1..=1, bind_inet_aton),
    Function::new(&["CONV"], 3..=3, bind_radix_conversion),
    Function::new(&["BIN"], 1..=1, |call| bind_fixed_radix(call, 2)),
    Function::new(&["OCT"], 1..=1, |call| bind_fixed_radix(call, 8)),
    Function::new(&["CHAR"], 1..=usize::MAX, bind_char),
];

/// The most bytes of `string`.
fn get_byte_length(string: &Expression) -> u64 {
    string.get_text_length() * if string.sql_type.is_binary() { 1 } else { 4 }
}

fn bind_hex(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let argument = call.take_argument();
    if argument.sql_type.data_type.is_number() {
        return Ok(check_double_range(argument).map(
            "HEX NUMBER",
            call.session.make_text_type(16),
            |value| Ok(Datum::Text(format_compact!("{:X}", to_bits(&value)))),
        ));
    }
    let string = make_encoded(argument, call.session)?;
    let sql_type = call.session.make_text_type(get_byte_length(&string) * 2);
    Ok(string.map(call.name, sql_type, |value| {
        let bytes = value.to_bytes();
        Ok(if bytes.len() > MAX_STRING_BYTES / 2 {
            Datum::Null
        } else {
            Datum::from_text(hex::encode_upper(bytes))
        })
    }))
}

fn bind_unhex(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let digits = make_encoded(call.take_argument(), call.session)?;
    let sql_type = SqlType::binary(digits.get_text_length().div_ceil(2), Coercibility::Literal);
    Ok(digits.map(call.name, sql_type, |value| {
        let digits = value.to_bytes();
        let padded = [&b"0"[..digits.len() % 2], &digits].concat();
        Ok(hex::decode(padded).map_or(Datum::Null, |bytes| Datum::Bytes(bytes.into())))
    }))
}

fn bind_to_base64(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let string = make_encoded(call.take_argument(), call.session)?;
    let character_count = get_byte_length(&string).div_ceil(3) * 4;
    Ok(string.map(call.name, call.session.make_text_type(character_count + character_count / 76), |value| {
        let lines: Vec<String> =
            value.to_bytes().chunks(BASE64_LINE_BYTES).map(|line| BASE64.encode(line)).collect();
        let text = lines.join("\n");
        Ok(if text.len() > MAX_STRING_BYTES { Datum::Null } else { Datum::from_text(text) })
    }))
}

fn bind_from_base64(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let text = make_encoded(call.take_argument(), call.session)?;
    let sql_type = SqlType::binary(text.get_text_length() * 3 / 4, Coercibility::Literal);
    Ok(text.map(call.name, sql_type, |value| {
        let mut digits = value.to_bytes().into_owned();
        digits.retain(|byte| !matches!(byte, b' ' | b'\t'..=b'\r' | 0xA0));
        Ok(BASE64.decode(digits).map_or(Datum::Null, |bytes| Datum::Bytes(bytes.into())))
    }))
}

/// Binds `(value, [swap_flag])`. `convert` receives whether the time fields of the binary UUID are swapped.
fn bind_uuid_conversion(
    mut call: FunctionCall<'_>,
    sql_type: SqlType,
    convert: fn(&[u8], bool) -> Option<Datum>,
) -> QueryResult<Expression> {
    let name = call.name;
    let mut arguments = vec![make_encoded(call.take_argument(), call.session)?];
    arguments.extend(call.convert_arguments(make_integer)?);
    Ok(Expression::from_eager_call(name, arguments, sql_type, move |values| {
        if values[0].is_null() {
            return Ok(Datum::Null);
        }
        let is_swapped = values.get(1).is_some_and(|flag| flag.to_integer() != 0);
        convert(&values[0].to_bytes(), is_swapped)
            .with_context(|| format!("the argument `{}` of {name} is not a UUID", values[0].to_text()))
    }))
}

fn bind_bin_to_uuid(call: FunctionCall<'_>) -> QueryResult<Expression> {
    let sql_type = call.session.make_text_type(36);
    bind_uuid_conversion(call, sql_type, |bytes, is_swapped| {
        let mut bytes: [u8; 16] = bytes.try_into().ok()?;
        if is_swapped {
            bytes[..4].rotate_left(2);
            bytes[..8].rotate_left(4);
        }
        Some(Datum::Text(Uuid::from_bytes(bytes).to_compact_string()))
    })
}

fn parse_uuid(text: &[u8]) -> Option<Uuid> {
    Uuid::try_parse_ascii(text).ok().filter(|_| !text.starts_with(b"urn"))
}

fn bind_uuid_to_bin(call: FunctionCall<'_>) -> QueryResult<Expression> {
    bind_uuid_conversion(call, SqlType::binary(16, Coercibility::Literal), |text, is_swapped| {
        let mut bytes = parse_uuid(text)?.into_bytes();
        if is_swapped {
            bytes[..8].rotate_left(4);
            bytes[..4].rotate_left(2);
        }
        Some(Datum::Bytes(bytes.into()))
    })
}

fn bind_is_uuid(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let text = make_encoded(call.take_argument(), call.session)?;
    Ok(text.map(call.name, SqlType::boolean(), |value| {
        Ok(Datum::from_bool(parse_uuid(&value.to_bytes()).is_some()))
    }))
}

fn bind_inet_ntoa(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    Ok(make_integer(call.take_argument(), call.session)?.map(
        call.name,
        call.session.make_text_type(31),
        |value| {
            let address = u32::try_from(value.to_integer()).map(Ipv4Addr::from);
            Ok(address.map_or(Datum::Null, |address| Datum::Text(address.to_compact_string())))
        },
    ))
}

fn bind_inet_aton(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let text = make_characters(call.take_argument(), call.session)?;
    Ok(text.map(call.name, SqlType::unsigned(8), |value| {
        Ok(parse_address(&value.to_text()).map_or(Datum::Null, Datum::Uint))
    }))
}

/// Parses up to four bytes. In a short form such as `127.1`, the last one is the address's last byte.
fn parse_address(text: &str) -> Option<u64> {
    if text.is_empty() || text.ends_with('.') || text.contains('+') {
        return None;
    }
    let parse_byte = |digits: &str| if digits.is_empty() { Some(0) } else { digits.parse().ok() };
    let parts: Vec<u8> = text.split('.').map(parse_byte).collect::<Option<_>>()?;
    let (last, leading) = parts.split_last()?;
    let mut bytes = [0, 0, 0, *last];
    bytes[..3].get_mut(..leading.len())?.copy_from_slice(leading);
    Some(u32::from_be_bytes(bytes).into())
}

fn bind_fixed_radix(mut call: FunctionCall<'_>, radix: i64) -> QueryResult<Expression> {
    call.arguments.extend([10, radix].map(Expression::from_integer));
    bind_radix_conversion(call)
}

fn bind_radix_conversion(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let number = call.take_argument();
    let is_bits = number.sql_type.is_hex_literal || matches!(number.sql_type.data_type, DataType::Bit { .. });
    let mut arguments =
        vec![if is_bits { make_number_source(number)? } else { make_characters(number, call.session)? }];
    arguments.extend(call.convert_arguments(make_integer)?);
    Ok(Expression::from_strict_call("CONV", arguments, call.session.make_text_type(65), |values| {
        let [source_radix, target_radix] = [values[1].to_integer(), values[2].to_integer()];
        let to_radix =
            |radix: i64| u32::try_from(radix.unsigned_abs()).ok().filter(|radix| (2..=36).contains(radix));
        let (Some(source), Some(target)) = (to_radix(source_radix), to_radix(target_radix)) else {
            return Ok(Datum::Null);
        };
        let bits = match &values[0] {
            Datum::Text(digits) if digits.is_empty() => return Ok(Datum::Null),
            Datum::Text(digits) => parse_digits(digits, source, source_radix < 0)?,
            other => to_bits(other),
        };
        let integer = if target_radix < 0 { BigInt::from(bits.cast_signed()) } else { BigInt::from(bits) };
        Ok(Datum::from_text(integer.to_str_radix(target).to_ascii_uppercase()))
    }))
}

/// Reads the digits at the start of `text` as 64 bits.
fn parse_digits(text: &str, radix: u32, is_signed: bool) -> EvaluationResult<u64> {
    let text = text.trim_ascii_start();
    let digits =
        text.strip_prefix(['+', '-']).unwrap_or(text).chars().map_while(|digit| digit.to_digit(radix));
    let magnitude =
        digits.fold(0, |sum: i128, digit| (sum * i128::from(radix) + i128::from(digit)).min(1 << 64));
    let integer = if text.starts_with('-') { -magnitude } else { magnitude };
    if is_signed {
        return Ok(i64::try_from(integer.clamp(i64::MIN.into(), i64::MAX.into()))?.cast_unsigned());
    }
    let overflow_bits = if integer < 0 { 0 } else { u64::MAX };
    Ok(u64::try_from(magnitude)
        .map_or(overflow_bits, |bits| if integer < 0 { bits.wrapping_neg() } else { bits }))
}

fn bind_char(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let codes =
        call.convert_arguments(|code, session| Ok(check_double_range(make_integer_source(code, session)?)))?;
    let sql_type = SqlType::binary(codes.len() as u64 * 4, Coercibility::Literal);
    Ok(Expression::from_eager_call(call.name, codes, sql_type, |codes| {
        let mut bytes = Vec::new();
        for code in codes.iter().filter(|code| !code.is_null()) {
            let low_bytes = &to_bits(code).to_be_bytes()[4..];
            bytes.extend_from_slice(
                &low_bytes[low_bytes[..3].iter().take_while(|byte| **byte == 0).count()..],
            );
        }
        Ok(Datum::Bytes(bytes.into()))
    }))
}
