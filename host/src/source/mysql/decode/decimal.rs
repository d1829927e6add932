//! MySQL's binary decimals: groups of nine digits in four bytes, and a shorter group at each end.

use anyhow::{Result, ensure};

use super::ByteReader;

/// The size in bytes of a group, indexed by its digit count.
const GROUP_WIDTHS: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

/// Appends the decimal to `output` as text, with exactly `scale` fraction digits.
pub fn decode(bytes: &mut ByteReader<'_>, precision: u8, scale: u8, output: &mut String) -> Result<()> {
    ensure!(precision > 0 && scale <= precision, "invalid decimal precision {precision} with scale {scale}");
    let integer_digits = usize::from(precision - scale);
    let scale = usize::from(scale);
    // The first bit is set for a positive number, and a negative one has all bits flipped.
    let is_negative = bytes.0.first().is_some_and(|first| first & 0x80 == 0);
    let mut is_first_group = true;
    let mut read_group = |digits: usize| {
        let bits = 8 * GROUP_WIDTHS[digits];
        let mut number = bytes.read_uint_be(GROUP_WIDTHS[digits])?;
        if digits > 0 && is_first_group {
            is_first_group = false;
            number ^= 1 << (bits - 1);
        }
        Ok::<u64, anyhow::Error>(if is_negative { number ^ ((1 << bits) - 1) } else { number })
    };
    let append_group = |number: u64, digits: usize, is_padded: bool, output: &mut String| {
        let mut buffer = itoa::Buffer::new();
        let text = if number == 0 { "" } else { buffer.format(number) };
        ensure!(text.len() <= digits, "a decimal has a group with too many digits");
        if is_padded {
            output.push_str(&"000000000"[..digits - text.len()]);
        }
        output.push_str(text);
        Ok(())
    };

    let sign_index = output.len();
    if is_negative {
        output.push('-');
    }
    let digits_start = output.len();
    for digits in std::iter::once(integer_digits % 9).chain(std::iter::repeat_n(9, integer_digits / 9)) {
        append_group(read_group(digits)?, digits, output.len() > digits_start, output)?;
    }
    if output.len() == digits_start {
        output.push('0');
    }
    if scale > 0 {
        output.push('.');
    }
    for digits in std::iter::repeat_n(9, scale / 9).chain([scale % 9]) {
        append_group(read_group(digits)?, digits, true, output)?;
    }
    if is_negative && output[digits_start..].bytes().all(|byte| matches!(byte, b'0' | b'.')) {
        output.remove(sign_index);
    }
    Ok(())
}
