//! MySQL's conversions between numbers and text.

use compact_str::{CompactString, format_compact};

use super::Decimal;

/// Digits beyond this many bytes do not change a DECIMAL.
const MAX_DECIMAL_TEXT_BYTES: usize = 400;
/// A floating-point number is written without an exponent if it has at most this many leading or trailing zeros.
const MAX_PLAIN_EXPONENT: i32 = 15;
/// The most characters of a number that is converted to text: a DOUBLE column, another DOUBLE, and a FLOAT.
pub const DOUBLE_COLUMN_TEXT_LENGTH: usize = 24;
pub(super) const DOUBLE_TEXT_LENGTH: usize = 22;
const FLOAT_TEXT_LENGTH: usize = 12;

/// Returns the length of the longest prefix of `text` that is a number, with an optional sign, point and exponent.
pub fn measure_number_prefix(text: &str) -> usize {
    let bytes = text.as_bytes();
    let skip_sign = |start: usize| start + usize::from(matches!(bytes.get(start), Some(b'+' | b'-')));
    let skip_digits =
        |start: usize| start + bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let digits_start = skip_sign(0);
    let mut end = skip_digits(digits_start);
    let has_point = bytes.get(end) == Some(&b'.');
    if has_point {
        end = skip_digits(end + 1);
    }
    if end == digits_start + usize::from(has_point) {
        return 0;
    }
    if matches!(bytes.get(end), Some(b'e' | b'E')) {
        let exponent_start = skip_sign(end + 1);
        if skip_digits(exponent_start) > exponent_start {
            return skip_digits(exponent_start);
        }
    }
    end
}

fn get_number_prefix(text: &str) -> &str {
    &text[..measure_number_prefix(text)]
}

/// Reads the number at the start of `text`, or 0.
pub(super) fn parse_double_prefix(text: &str) -> f64 {
    let prefix = get_number_prefix(text.trim_ascii_start());
    prefix.parse::<f64>().map_or(0.0, |number| number.clamp(f64::MIN, f64::MAX))
}

/// Reads the number at the start of `text`, or 0.
pub(super) fn parse_decimal_prefix(text: &str) -> Decimal {
    let prefix = get_number_prefix(text.trim_ascii_start());
    Decimal::parse(&prefix[..prefix.len().min(MAX_DECIMAL_TEXT_BYTES)]).unwrap_or(Decimal::new(0, 0))
}

/// Reads the digits at the start of `text`, or 0. The result saturates at `i64::MIN` and `u64::MAX`.
pub(super) fn parse_integer_prefix(text: &str) -> i128 {
    let text = text.trim_start_matches([' ', '\t']);
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text).bytes().take_while(u8::is_ascii_digit);
    let magnitude =
        digits.fold(0, |sum: i128, digit| (sum * 10 + i128::from(digit - b'0')).min(u64::MAX.into()));
    if text.starts_with('-') { (-magnitude).max(i64::MIN.into()) } else { magnitude }
}

/// Writes the fewest digits that identify `number`, in scientific notation. Of two that are equally near, it chooses
/// the even one.
pub(super) fn format_shortest(number: f64) -> CompactString {
    let shortest = format_compact!("{number:e}");
    let digit_count = shortest.bytes().take_while(|byte| *byte != b'e').filter(u8::is_ascii_digit).count();
    if digit_count <= f64::DIGITS as usize {
        return shortest;
    }
    let nearest = format_compact!("{number:.*e}", digit_count - 1);
    if nearest.parse() == Ok(number) { nearest } else { shortest }
}

/// Writes a DOUBLE with the fewest digits that identify it: `0.1`, `1e15`, `1.5e-20`.
pub fn format_double(number: f64) -> CompactString {
    choose_notation(&format_shortest(number), usize::MAX)
}

/// Writes a DOUBLE in at most `max_length` characters, as a string function receives it.
pub fn format_narrow_double(number: f64, max_length: usize) -> CompactString {
    let text = choose_notation(&format_shortest(number), max_length);
    if text.len() <= max_length {
        return text;
    }
    let fraction_length = text.find('e').zip(text.find('.')).map_or(0, |(end, point)| end - point - 1);
    let kept_length = fraction_length.saturating_sub(text.len() - max_length);
    choose_notation(&format_compact!("{number:.kept_length$e}"), 0)
}

/// Writes a FLOAT with at most six significant digits.
pub(super) fn format_float(number: f32) -> CompactString {
    choose_notation(&format_compact!("{number:.5e}"), FLOAT_TEXT_LENGTH)
}

/// Writes the shortest digits of `number` with exactly `scale` digits after the point.
pub fn format_fixed(number: f64, scale: u8) -> CompactString {
    let shortest = Decimal::from_double_shortest(number.abs());
    let sign = if number.is_sign_negative() { "-" } else { "" };
    if shortest.get_scale() <= scale.into() {
        return format_compact!("{sign}{}", shortest.round(scale.into()));
    }
    format_compact!("{number:.*}", usize::from(scale))
}

/// Rewrites `scientific` without an exponent, unless that takes too many zeros or more than `max_length` characters.
fn choose_notation(scientific: &str, max_length: usize) -> CompactString {
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or((scientific, "0"));
    let mantissa =
        if mantissa.contains('.') { mantissa.trim_end_matches('0').trim_end_matches('.') } else { mantissa };
    let shortened = format_compact!("{mantissa}e{exponent}");
    let exponent: i32 = exponent.parse().unwrap_or_default();
    match Decimal::parse(&shortened) {
        Some(plain) if plain.is_zero() => mantissa.into(),
        Some(plain)
            if exponent >= -MAX_PLAIN_EXPONENT
                && (exponent < MAX_PLAIN_EXPONENT || plain.get_scale() > 0) =>
        {
            Some(format_compact!("{plain}")).filter(|text| text.len() <= max_length).unwrap_or(shortened)
        }
        _ => shortened,
    }
}
