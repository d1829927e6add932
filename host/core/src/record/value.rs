//! Typed values, and their packed encoding in memory and in storage.
//!
//! A packed value is a tag and a payload, which has a fixed size or a length prefix. Only this module encodes
//! values, so decoding does not validate them. The tags are part of the state directory's format.

use super::{DateTime, Time};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Uint(u64),
    Float(f32),
    Double(f64),
    Date(DateTime),
    Time(Time),
    DateTime(DateTime),
    /// A date and time in UTC.
    Timestamp(DateTime),
    /// A JSON number without an exponent.
    Decimal(&'a str),
    Text(&'a str),
    /// Labels, joined by commas.
    Set(&'a str),
    /// Valid JSON without whitespace between tokens.
    Json(&'a str),
    Bytes(&'a [u8]),
    /// A geometry in MySQL's storage format: an SRID, then well-known binary.
    Geometry(&'a [u8]),
    /// Little-endian 32-bit floats.
    Vector(&'a [u8]),
    /// Packed members.
    Object(&'a [u8]),
    /// Packed objects and nulls.
    Array(&'a [u8]),
}

mod tag {
    pub const NULL: u8 = 0;
    pub const FALSE: u8 = 1;
    pub const TRUE: u8 = 2;
    pub const INT: u8 = 3;
    pub const UINT: u8 = 4;
    pub const FLOAT: u8 = 5;
    pub const DOUBLE: u8 = 6;
    pub const TIME: u8 = 7;
    pub const DATE: u8 = 8;
    pub const DATETIME: u8 = 9;
    pub const TIMESTAMP: u8 = 10;
    pub const DECIMAL: u8 = 11;
    pub const TEXT: u8 = 12;
    pub const SET: u8 = 13;
    pub const JSON: u8 = 14;
    pub const BYTES: u8 = 15;
    pub const GEOMETRY: u8 = 16;
    pub const VECTOR: u8 = 17;
    pub const OBJECT: u8 = 18;
    pub const ARRAY: u8 = 19;
}

/// The packed size for each tag below `DECIMAL`.
const FIXED_SIZES: [usize; tag::DECIMAL as usize] = [1, 1, 1, 9, 9, 5, 9, 10, 13, 13, 13];
/// The size of a tag and a length prefix.
const HEADER_SIZE: usize = 5;

/// Converts a buffer size or offset to `u32`. The batches of sources and plugins are far smaller than 4 GiB.
pub(super) fn to_u32(size: usize) -> u32 {
    u32::try_from(size).expect("a buffer of rows is under 4 GiB")
}

#[inline]
fn read_array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *bytes.first_chunk().expect("a packed value is complete")
}

#[inline]
pub(super) fn decode_utf8(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).expect("packed text is UTF-8")
}

/// Splits `packed` after its first value.
#[inline]
pub(crate) fn split_value(packed: &[u8]) -> (&[u8], &[u8]) {
    packed.split_at(match FIXED_SIZES.get(usize::from(packed[0])) {
        Some(&size) => size,
        None => HEADER_SIZE + u32::from_le_bytes(read_array(&packed[1..])) as usize,
    })
}

/// Iterates over concatenated packed values.
pub fn unpack_values(mut packed: &[u8]) -> impl Iterator<Item = Value<'_>> {
    std::iter::from_fn(move || {
        if packed.is_empty() {
            return None;
        }
        let (first, rest) = split_value(packed);
        packed = rest;
        Some(Value::unpack(first))
    })
}

impl<'a> Value<'a> {
    // Inlining avoids constructing the enum where the caller knows the variant.
    #[inline(always)]
    pub fn pack(self, out: &mut Vec<u8>) {
        #[inline(always)]
        fn pack_fixed<const N: usize>(out: &mut Vec<u8>, tag: u8, payload: [u8; N]) {
            out.push(tag);
            out.extend_from_slice(&payload);
        }
        #[inline(always)]
        fn pack_sized(out: &mut Vec<u8>, tag: u8, payload: &[u8]) {
            pack_fixed(out, tag, to_u32(payload.len()).to_le_bytes());
            out.extend_from_slice(payload);
        }
        match self {
            Self::Null => out.push(tag::NULL),
            Self::Bool(flag) => out.push(if flag { tag::TRUE } else { tag::FALSE }),
            // Big-endian, so that ascending keys are adjacent in the store.
            Self::Int(number) => pack_fixed(out, tag::INT, number.to_be_bytes()),
            Self::Uint(number) => pack_fixed(out, tag::UINT, number.to_be_bytes()),
            Self::Float(number) => pack_fixed(out, tag::FLOAT, number.to_be_bytes()),
            Self::Double(number) => pack_fixed(out, tag::DOUBLE, number.to_be_bytes()),
            Self::Time(time) => pack_fixed(out, tag::TIME, time.to_bytes()),
            Self::Date(datetime) => pack_fixed(out, tag::DATE, datetime.to_bytes()),
            Self::DateTime(datetime) => pack_fixed(out, tag::DATETIME, datetime.to_bytes()),
            Self::Timestamp(datetime) => pack_fixed(out, tag::TIMESTAMP, datetime.to_bytes()),
            Self::Decimal(text) => pack_sized(out, tag::DECIMAL, text.as_bytes()),
            Self::Text(text) => pack_sized(out, tag::TEXT, text.as_bytes()),
            Self::Set(text) => pack_sized(out, tag::SET, text.as_bytes()),
            Self::Json(text) => pack_sized(out, tag::JSON, text.as_bytes()),
            Self::Bytes(bytes) => pack_sized(out, tag::BYTES, bytes),
            Self::Geometry(bytes) => pack_sized(out, tag::GEOMETRY, bytes),
            Self::Vector(bytes) => pack_sized(out, tag::VECTOR, bytes),
            Self::Object(bytes) => pack_sized(out, tag::OBJECT, bytes),
            Self::Array(bytes) => pack_sized(out, tag::ARRAY, bytes),
        }
    }

    /// Packs an object whose members `write` appends.
    #[inline]
    pub fn pack_object(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
        Value::Object(&[]).pack_with_payload(out, write);
    }

    /// Packs an array whose elements `write` appends.
    #[inline]
    pub fn pack_array(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
        Value::Array(&[]).pack_with_payload(out, write);
    }

    /// Packs `self`, whose payload is empty, with the payload that `write` appends.
    #[inline]
    fn pack_with_payload(self, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
        self.pack(out);
        let start = out.len();
        write(out);
        let size = to_u32(out.len() - start).to_le_bytes();
        out[start - size.len()..start].copy_from_slice(&size);
    }

    /// Reads the first packed value.
    #[inline]
    pub fn unpack(packed: &'a [u8]) -> Self {
        let fixed_payload = &packed[1..];
        let get_sized_payload = || &split_value(packed).0[HEADER_SIZE..];
        match packed[0] {
            tag::NULL => Self::Null,
            tag::FALSE => Self::Bool(false),
            tag::TRUE => Self::Bool(true),
            tag::INT => Self::Int(i64::from_be_bytes(read_array(fixed_payload))),
            tag::UINT => Self::Uint(u64::from_be_bytes(read_array(fixed_payload))),
            tag::FLOAT => Self::Float(f32::from_be_bytes(read_array(fixed_payload))),
            tag::DOUBLE => Self::Double(f64::from_be_bytes(read_array(fixed_payload))),
            tag::TIME => Self::Time(Time::from_bytes(read_array(fixed_payload))),
            tag::DATE => Self::Date(DateTime::from_bytes(read_array(fixed_payload))),
            tag::DATETIME => Self::DateTime(DateTime::from_bytes(read_array(fixed_payload))),
            tag::TIMESTAMP => Self::Timestamp(DateTime::from_bytes(read_array(fixed_payload))),
            tag::DECIMAL => Self::Decimal(decode_utf8(get_sized_payload())),
            tag::TEXT => Self::Text(decode_utf8(get_sized_payload())),
            tag::SET => Self::Set(decode_utf8(get_sized_payload())),
            tag::JSON => Self::Json(decode_utf8(get_sized_payload())),
            tag::BYTES => Self::Bytes(get_sized_payload()),
            tag::GEOMETRY => Self::Geometry(get_sized_payload()),
            tag::VECTOR => Self::Vector(get_sized_payload()),
            tag::OBJECT => Self::Object(get_sized_payload()),
            tag::ARRAY => Self::Array(get_sized_payload()),
            other => unreachable!("no value is packed with tag {other}"),
        }
    }

    /// The members of the first packed value, if it is an object.
    pub(super) fn get_object_members(packed: &[u8]) -> Option<&[u8]> {
        (packed.first() == Some(&tag::OBJECT)).then(|| &split_value(packed).0[HEADER_SIZE..])
    }

    /// Yields the packed members of the first value if it is an object, or of each object if it is an array.
    #[inline]
    pub(super) fn iter_objects(packed: &[u8]) -> impl Iterator<Item = &[u8]> {
        let mut rest = match packed[0] {
            tag::OBJECT => split_value(packed).0,
            tag::ARRAY => &split_value(packed).0[HEADER_SIZE..],
            _ => &[],
        };
        std::iter::from_fn(move || {
            while let [tag::NULL, after_null @ ..] = rest {
                rest = after_null;
            }
            let object = Self::get_object_members(rest)?;
            rest = &rest[HEADER_SIZE + object.len()..];
            Some(object)
        })
    }

    pub(super) fn is_bytes(packed: &[u8]) -> bool {
        packed[0] == tag::BYTES
    }

    /// Returns an `Int` or `Uint` if `digits` fits one, and otherwise a `Decimal`. `digits` must satisfy
    /// `is_decimal`.
    pub fn from_digits(digits: &'a str) -> Self {
        digits
            .parse()
            .map(Self::Int)
            .or_else(|_| digits.parse().map(Self::Uint))
            .unwrap_or(Self::Decimal(digits))
    }

    /// Whether `text` is a valid payload for `Decimal`.
    pub fn is_decimal(text: &str) -> bool {
        let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
        let unsigned = text.strip_prefix('-').unwrap_or(text);
        let (integer_part, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "0"));
        is_digits(integer_part)
            && is_digits(fraction)
            && (integer_part == "0" || !integer_part.starts_with('0'))
    }
}
