//! Checksums and message digests.

use md5::{Digest, Md5};
use sha1::Sha1;
use sha2::{Sha224, Sha256, Sha384, Sha512};

use super::string_search::make_encoded;
use super::{Function, FunctionCall};
use crate::error::QueryResult;
use crate::expression::{Expression, make_integer};
use crate::value::{Datum, SqlType};

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["MD5"], 1..=1, bind_digest::<Md5>),
    Function::new(&["SHA1", "SHA"], 1..=1, bind_digest::<Sha1>),
    Function::new(&["SHA2"], 2..=2, bind_sha2),
    Function::new(&["CRC32"], 1..=1, bind_crc32),
];

fn compute_digest<D: Digest>(value: &Datum) -> Datum {
    Datum::from_text(hex::encode(D::digest(value.to_bytes())))
}

fn bind_digest<D: Digest>(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let sql_type = call.session.make_text_type(<D as Digest>::output_size() as u64 * 2);
    Ok(make_encoded(call.take_argument(), call.session)?
        .map(call.name, sql_type, |value| Ok(compute_digest::<D>(&value))))
}

fn bind_sha2(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let message = make_encoded(call.take_argument(), call.session)?;
    let bit_count = make_integer(call.take_argument(), call.session)?;
    let length = match bit_count.get_constant().map(Datum::to_integer) {
        Some(0 | 256) => 64,
        Some(224) => 56,
        Some(384) => 96,
        _ => 128,
    };
    Ok(Expression::from_strict_call(
        call.name,
        vec![message, bit_count],
        call.session.make_text_type(length),
        |values| {
            Ok(match values[1].to_integer() {
                224 => compute_digest::<Sha224>(&values[0]),
                0 | 256 => compute_digest::<Sha256>(&values[0]),
                384 => compute_digest::<Sha384>(&values[0]),
                512 => compute_digest::<Sha512>(&values[0]),
                _ => Datum::Null,
            })
        },
    ))
}

fn bind_crc32(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let message = make_encoded(call.take_argument(), call.session)?;
    Ok(message.map(call.name, SqlType::unsigned(4), |value| {
        Ok(Datum::Uint(crc32fast::hash(&value.to_bytes()).into()))
    }))
}
