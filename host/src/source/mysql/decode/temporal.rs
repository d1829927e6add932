//! Decodes MySQL's binary date and time formats.

use anyhow::{Result, bail, ensure};
use rowmill_core::record::{DataType, DateTime, Time, Value};

use super::ByteReader;

/// Returns `count` bits of `number`, at most eight, starting at bit `shift`.
fn extract_bits(number: u64, shift: u32, count: u32) -> u8 {
    (number >> shift & ((1 << count) - 1)).to_le_bytes()[0]
}

pub fn to_date_value(data_type: DataType, date_time: DateTime) -> Result<Value<'static>> {
    ensure!(date_time.is_in_range(), "a date or time has a part that is out of range");
    Ok(match data_type {
        DataType::Date => Value::Date(date_time),
        DataType::DateTime { .. } => Value::DateTime(date_time),
        DataType::Timestamp { .. } => Value::Timestamp(date_time),
        _ => bail!("a date value is in a column that has no date type"),
    })
}

/// Returns the size of the fractional seconds: one byte for every two digits.
fn get_fraction_width(digits: u8) -> usize {
    digits.div_ceil(2).into()
}

fn to_micros(fraction: u64, digits: u8) -> Result<u32> {
    let micros = fraction * [0, 10_000, 100, 1][get_fraction_width(digits)];
    ensure!(micros < 1_000_000, "a fraction of a second is too large");
    Ok(u32::try_from(micros)?)
}

fn read_fraction(bytes: &mut ByteReader<'_>, digits: u8) -> Result<u32> {
    to_micros(bytes.read_uint_be(get_fraction_width(digits))?, digits)
}

pub fn read_date(bytes: &mut ByteReader<'_>) -> Result<DateTime> {
    let stored = bytes.read_uint_le(3)?;
    Ok(DateTime {
        year: u16::try_from(stored >> 9)?,
        month: extract_bits(stored, 5, 4),
        day: extract_bits(stored, 0, 5),
        ..DateTime::default()
    })
}

/// Unpacks the 39-bit date and time format that columns and binary JSON share.
pub fn unpack_datetime(packed: u64, micros: u32, digits: u8) -> Result<DateTime> {
    let months = packed >> 22;
    Ok(DateTime {
        year: u16::try_from(months / 13)?,
        month: u8::try_from(months % 13)?,
        day: extract_bits(packed, 17, 5),
        hour: extract_bits(packed, 12, 5),
        minute: extract_bits(packed, 6, 6),
        second: extract_bits(packed, 0, 6),
        micros,
        fraction_digits: digits,
    })
}

pub fn read_datetime(bytes: &mut ByteReader<'_>, digits: u8) -> Result<DateTime> {
    let packed = bytes.read_uint_be(5)? ^ 1 << 39;
    unpack_datetime(packed, read_fraction(bytes, digits)?, digits)
}

pub fn read_timestamp(bytes: &mut ByteReader<'_>, digits: u8) -> Result<DateTime> {
    let seconds = u32::from_be_bytes(bytes.read_array()?);
    Ok(DateTime::from_epoch(seconds, read_fraction(bytes, digits)?, digits))
}

pub fn unpack_time(is_negative: bool, packed: u64, micros: u32, digits: u8) -> Result<Time> {
    Ok(Time::new(
        is_negative,
        [
            u32::try_from(packed >> 12)?,
            extract_bits(packed, 6, 6).into(),
            extract_bits(packed, 0, 6).into(),
            micros,
        ],
        digits,
    ))
}

/// Reads a TIME value. The time and its fraction form one signed integer, stored with a bias.
pub fn read_time(bytes: &mut ByteReader<'_>, digits: u8) -> Result<Time> {
    let fraction_bits = 8 * get_fraction_width(digits);
    let stored = bytes.read_uint_be(3 + get_fraction_width(digits))?;
    let bias = 1 << (23 + fraction_bits);
    let magnitude = stored.abs_diff(bias);
    unpack_time(
        stored < bias,
        magnitude >> fraction_bits,
        to_micros(magnitude & ((1 << fraction_bits) - 1), digits)?,
        digits,
    )
}

/// Returns the pair of decimal digits at `index`, counted from the end of a number such as 20260102030405.
fn extract_digit_pair(number: u64, index: u32) -> u8 {
    (number / 100_u64.pow(index) % 100) as u8
}

/// Reads the format of tables that were created before MySQL 5.6.
pub fn read_old_datetime(bytes: &mut ByteReader<'_>) -> Result<DateTime> {
    let stored = bytes.read_uint_le(8)?;
    let [second, minute, hour, day, month] = [0, 1, 2, 3, 4].map(|index| extract_digit_pair(stored, index));
    Ok(DateTime {
        year: u16::try_from(stored / 100_u64.pow(5))?,
        month,
        day,
        hour,
        minute,
        second,
        ..DateTime::default()
    })
}

pub fn read_old_time(bytes: &mut ByteReader<'_>) -> Result<Time> {
    let signed = (bytes.read_uint_le(3)? << 40).cast_signed() >> 40;
    let magnitude = signed.unsigned_abs();
    Ok(Time::new(
        signed < 0,
        [
            u32::try_from(magnitude / 10_000)?,
            extract_digit_pair(magnitude, 1).into(),
            extract_digit_pair(magnitude, 0).into(),
            0,
        ],
        0,
    ))
}
