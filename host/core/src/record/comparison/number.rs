//! Arbitrary-precision numbers in a canonical form.

use std::cmp::Ordering;

/// The maximum length of the prefix that `Number::parse_prefix` parses.
const MAX_PREFIX_BYTES: usize = 400;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Number {
    Integer(i128),
    /// A number that has a fraction, or exceeds `i128`. The digits have no leading or trailing zeros.
    Decimal {
        is_negative: bool,
        integer_part: String,
        fraction: String,
    },
}

impl Number {
    /// The shortest decimal that converts to `number`.
    pub fn from_double(number: f64) -> Self {
        Self::from_digits(&number.clamp(f64::MIN, f64::MAX).to_string())
    }

    /// Parses `text`. Returns `None` unless all of `text`, apart from surrounding spaces, is a number.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim_matches(' ');
        if !text.bytes().all(is_number_byte) {
            return None;
        }
        let double: f64 = text.parse().ok()?;
        Some(if text.contains(['e', 'E']) { Self::from_double(double) } else { Self::from_digits(text) })
    }

    /// Parses the longest numeric prefix of `text`, as MySQL does to compare text with a number.
    pub fn parse_prefix(text: &str) -> Option<Self> {
        let text = text.trim_start_matches([' ', '\t']);
        let length = text.bytes().take(MAX_PREFIX_BYTES).take_while(|&byte| is_number_byte(byte)).count();
        (1..=length).rev().find_map(|end| Self::parse(&text[..end]))
    }

    fn from_digits(text: &str) -> Self {
        if let Ok(integer) = text.parse() {
            return Self::Integer(integer);
        }
        let is_negative = text.starts_with('-');
        let digits = text.trim_start_matches(['-', '+']);
        let (integer_part, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let integer_part = integer_part.trim_start_matches('0');
        let fraction = fraction.trim_end_matches('0');
        let sign = if is_negative { "-" } else { "" };
        match format!("{sign}0{integer_part}").parse() {
            Ok(integer) if fraction.is_empty() => Self::Integer(integer),
            _ => Self::Decimal {
                is_negative,
                integer_part: integer_part.to_owned(),
                fraction: fraction.to_owned(),
            },
        }
    }

    pub fn to_double(&self) -> f64 {
        match self {
            Self::Integer(integer) => *integer as f64,
            Self::Decimal { .. } => self.to_string().parse().unwrap_or_default(),
        }
    }

    /// The number of digits after the point.
    pub fn get_scale(&self) -> usize {
        match self {
            Self::Integer(_) => 0,
            Self::Decimal { fraction, .. } => fraction.len(),
        }
    }

    /// Appends a key that is equal for equal numbers. The keys of integers also preserve order: the first
    /// byte encodes the sign and the length, and is never 0 or 1.
    #[inline]
    pub(super) fn write_key(&self, out: &mut Vec<u8>) {
        match self {
            &Self::Integer(integer) => {
                let skipped_byte_count =
                    (if integer < 0 { !integer } else { integer }).leading_zeros() as usize / 8;
                let length = u8::try_from(16 - skipped_byte_count).unwrap_or(16);
                out.push(if integer < 0 { 0x7F - length } else { 0x80 + length });
                out.extend_from_slice(&integer.to_be_bytes()[skipped_byte_count..]);
            }
            Self::Decimal { is_negative, integer_part, fraction } => {
                let sign = if *is_negative { "-" } else { "" };
                out.extend(["\x01", sign, integer_part, ".", fraction].into_iter().flat_map(str::bytes));
            }
        }
    }

    /// Returns whether the number is negative, and a sort key of its magnitude.
    fn split_sign(&self) -> (bool, (usize, String, &str)) {
        match self {
            Self::Integer(0) => (false, (0, String::new(), "")),
            Self::Integer(integer) => {
                let integer_part = integer.unsigned_abs().to_string();
                (*integer < 0, (integer_part.len(), integer_part, ""))
            }
            Self::Decimal { is_negative, integer_part, fraction } => {
                (*is_negative, (integer_part.len(), integer_part.clone(), fraction))
            }
        }
    }
}

impl std::fmt::Display for Number {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Integer(integer) => integer.fmt(formatter),
            Self::Decimal { is_negative, integer_part, fraction } => {
                let sign = if *is_negative { "-" } else { "" };
                let point = if fraction.is_empty() { "" } else { "." };
                write!(formatter, "{sign}{integer_part:0>1}{point}{fraction}")
            }
        }
    }
}

impl Ord for Number {
    fn cmp(&self, other: &Self) -> Ordering {
        if let (Self::Integer(left), Self::Integer(right)) = (self, other) {
            return left.cmp(right);
        }
        match (self.split_sign(), other.split_sign()) {
            ((false, left), (false, right)) => left.cmp(&right),
            ((true, left), (true, right)) => right.cmp(&left),
            ((is_left_negative, _), (is_right_negative, _)) => is_right_negative.cmp(&is_left_negative),
        }
    }
}

impl PartialOrd for Number {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

fn is_number_byte(byte: u8) -> bool {
    matches!(byte, b'0'..=b'9' | b'+' | b'-' | b'.' | b'e' | b'E')
}

/// Whether `number` round-trips through the nearest double.
pub fn is_exact_as_double(number: &Number) -> bool {
    Number::from_double(number.to_double()) == *number
}

/// Whether `number` round-trips through the nearest 32-bit float.
pub fn is_exact_as_float(number: &Number) -> bool {
    let float: f32 = number.to_string().parse().unwrap_or(f32::INFINITY);
    float.is_finite()
        && (Number::from_digits(&float.to_string()) == *number
            || Number::from_double(float.into()) == *number)
}

pub(super) fn write_double_sort_key(number: f64, out: &mut Vec<u8>) {
    let mask = if number.is_sign_negative() { u64::MAX } else { 1 << 63 };
    out.extend((number.to_bits() ^ mask).to_be_bytes());
}

/// Appends the sort key of `decimal`. Only keys with the same scale are comparable, as within one column.
pub(super) fn write_decimal_sort_key(decimal: &str, out: &mut Vec<u8>) {
    let (mask, digits) = decimal.strip_prefix('-').map_or((0, decimal), |digits| (0xFF, digits));
    let length = u8::try_from(digits.len()).unwrap_or(u8::MAX) | 0x80;
    out.push(length ^ mask);
    out.extend(digits.bytes().map(|byte| byte ^ mask));
}
