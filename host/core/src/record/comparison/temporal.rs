//! MySQL's conversions between dates or times, and text or numbers.

use super::Number;
use crate::record::{DateTime, Value, write_text};

/// Converts a date to YYYYMMDD, a datetime to YYYYMMDDhhmmss and a time to hhmmss, each with its fraction.
pub(super) fn to_number(value: Value<'_>) -> Number {
    let mut text = Vec::new();
    write_text(value, &mut text);
    let sign = if text.starts_with(b"-") { "-" } else { "" };
    text.retain(|byte| byte.is_ascii_digit() || *byte == b'.');
    Number::parse(&format!("{sign}{}", String::from_utf8_lossy(&text))).unwrap_or(Number::Integer(0))
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// The microseconds of a leading `.ffffff`, and the rest of `text`.
fn split_fraction(text: &str) -> Option<(u32, &str)> {
    let Some(after_point) = text.strip_prefix('.') else { return Some((0, text)) };
    let (digits, rest) = split_digits(after_point);
    Some((format!("{digits:0<6.6}").parse().ok()?, rest))
}

/// Splits `text` into the digits of its components, from the year to the second, and the remaining text.
fn split_datetime_parts(text: &str) -> (Vec<&str>, &str) {
    let (first, mut rest) = split_digits(text.trim());
    let mut parts = Vec::new();
    if first.len() > 4 {
        let (year, other_digits) = first.split_at(if matches!(first.len(), 8 | 14) { 4 } else { 2 });
        parts.push(year);
        parts.extend(
            (0..other_digits.len())
                .step_by(2)
                .map(|start| &other_digits[start..other_digits.len().min(start + 2)]),
        );
    } else {
        parts.push(first);
        while parts.len() < 6 {
            let is_separator = |character: char| {
                character.is_ascii_punctuation() || (parts.len() == 3 && matches!(character, ' ' | 'T'))
            };
            let (part, after) = split_digits(rest.trim_start_matches(is_separator));
            if part.is_empty() {
                break;
            }
            parts.push(part);
            rest = after;
        }
    }
    (parts, rest)
}

/// Reads `2026-01-02 03:04:05.6` with any punctuation, or without any. The time is optional, the year may
/// have two digits, and a final `Z` or `+01:00` converts to UTC.
pub fn parse_datetime(text: &str) -> Option<DateTime> {
    let (parts, rest) = split_datetime_parts(text);
    if !(3..=6).contains(&parts.len()) {
        return None;
    }
    let get_part = |index: usize| parts.get(index).map_or(Some(0), |part| part.parse::<u8>().ok());
    let month = get_part(1)?;
    let day = get_part(2)?;
    let (micros, zone) = split_fraction(rest)?;
    let year = match parts[0].parse::<u16>().ok()? {
        0 if (month, day) == (0, 0) => 0,
        year @ 0..=69 if parts[0].len() == 2 => year + 2000,
        year @ 70..=99 if parts[0].len() == 2 => year + 1900,
        year => year,
    };
    let datetime = DateTime {
        year,
        month,
        day,
        hour: get_part(3)?,
        minute: get_part(4)?,
        second: get_part(5)?,
        micros,
        fraction_digits: 0,
    };
    if !datetime.is_in_range() {
        return None;
    }
    if zone.starts_with(['+', '-']) { convert_to_utc(datetime, zone) } else { Some(datetime) }
}

fn convert_to_utc(datetime: DateTime, utc_offset: &str) -> Option<DateTime> {
    let mut iso_text = Vec::new();
    DateTime { fraction_digits: 6, ..datetime }.write(b'T', &mut iso_text);
    let instant: jiff::Timestamp =
        format!("{}{utc_offset}", String::from_utf8_lossy(&iso_text)).parse().ok()?;
    Some(DateTime::from_civil(jiff::tz::Offset::UTC.to_datetime(instant), 0))
}

/// Reads `[-][D ]hh:mm[:ss][.f]` or `[-]hhmmss[.f]` as microseconds.
pub fn parse_time(text: &str) -> Option<i64> {
    let text = text.trim();
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let parse_part = |digits: &str| digits.parse::<u32>().ok().map(i64::from);
    let (days, text) = match text.split_once(' ') {
        Some((days, rest)) => (Some(parse_part(days)?), rest),
        None => (None, text),
    };
    let (clock, fraction) = text.split_at(text.find('.').unwrap_or(text.len()));
    let parts: Vec<i64> = clock.split(':').map(parse_part).collect::<Option<_>>()?;
    let (hours, minutes, seconds) = match parts[..] {
        [hours] if days.is_some() => (hours, 0, 0),
        [packed] => (packed / 10_000, packed / 100 % 100, packed % 100),
        [hours, minutes] => (hours, minutes, 0),
        [hours, minutes, seconds] => (hours, minutes, seconds),
        _ => return None,
    };
    if minutes > 59 || seconds > 59 {
        return None;
    }
    let seconds = ((days.unwrap_or(0) * 24 + hours) * 60 + minutes) * 60 + seconds;
    let (micros, _) = split_fraction(fraction)?;
    Some(sign * seconds.checked_mul(1_000_000)?.checked_add(micros.into())?)
}
