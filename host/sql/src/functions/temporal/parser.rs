//! Reads dates and times from text and numbers, with MySQL's lenient rules.

use rowmill_core::record::DateTime;

use super::calendar::{
    MAX_DIGITS, MAX_TIME_MICROS, MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND,
    expand_year, from_micros, has_zero_part, is_storable, round_datetime, to_micros,
};

/// Text of this length or more is first tried as a datetime where a time is expected.
const MIN_DATETIME_LENGTH: usize = 12;

/// A value of one of the three temporal kinds.
#[derive(Clone, Copy)]
pub(super) enum Temporal {
    Date(DateTime),
    DateTime(DateTime),
    /// A duration in microseconds.
    Time(i64),
}

#[derive(Clone, Copy)]
pub(super) struct ParsedText {
    pub value: Temporal,
    /// The number of fractional digits in the text, up to 6.
    pub digits: u8,
    /// Whether `value` is all that the text says: nothing is ignored or clamped.
    pub is_exact: bool,
}

/// The unread part of a text.
pub(super) struct Scanner<'a>(pub &'a [u8]);

impl<'a> Scanner<'a> {
    pub fn starts_with_digit(&self) -> bool {
        self.0.first().is_some_and(u8::is_ascii_digit)
    }

    pub fn consume_byte(&mut self, expected: u8) -> bool {
        let is_match = self.0.first() == Some(&expected);
        self.0 = &self.0[usize::from(is_match)..];
        is_match
    }

    /// Consumes and returns up to `max_length` bytes that satisfy `is_match`.
    pub fn consume_up_to(&mut self, max_length: usize, is_match: impl Fn(&u8) -> bool) -> &'a [u8] {
        let length = self.0.iter().take(max_length).take_while(|byte| is_match(byte)).count();
        let (consumed, rest) = self.0.split_at(length);
        self.0 = rest;
        consumed
    }

    pub fn consume_while(&mut self, is_match: impl Fn(&u8) -> bool) -> &'a [u8] {
        self.consume_up_to(usize::MAX, is_match)
    }

    pub fn consume_digits(&mut self) -> &'a [u8] {
        self.consume_while(u8::is_ascii_digit)
    }

    /// Consumes `separator` if a digit follows it.
    fn consume_separator(&mut self, separator: u8) -> bool {
        self.0.get(1).is_some_and(u8::is_ascii_digit) && self.consume_byte(separator)
    }

    fn is_blank(&self) -> bool {
        self.0.iter().all(is_space)
    }
}

pub(super) fn is_space(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

/// Returns the value of ASCII `digits`, saturating.
pub(super) fn parse_digits(digits: &[u8]) -> i64 {
    digits.iter().fold(0, |value: i64, digit| value.saturating_mul(10).saturating_add((digit - b'0').into()))
}

/// Returns the microseconds of the `digits` after a point, rounded, so up to a whole second.
pub(super) fn parse_fraction(digits: &[u8]) -> i64 {
    let mut padded = [b'0'; 7];
    let length = digits.len().min(padded.len());
    padded[..length].copy_from_slice(&digits[..length]);
    (parse_digits(&padded) + 5) / 10
}

fn count_fraction_digits(digits: &[u8]) -> u8 {
    u8::try_from(digits.len()).unwrap_or(MAX_DIGITS).min(MAX_DIGITS)
}

/// Combines the components from the year to the second. `micros` may be a whole second.
pub(super) fn make_datetime(
    [year, month, day, hour, minute, second]: [i64; 6],
    micros: i64,
) -> Option<DateTime> {
    let datetime = DateTime {
        year: year.try_into().ok()?,
        month: month.try_into().ok()?,
        day: day.try_into().ok()?,
        hour: hour.try_into().ok()?,
        minute: minute.try_into().ok()?,
        second: second.try_into().ok()?,
        ..DateTime::default()
    };
    if !is_storable(datetime) {
        return None;
    }
    round_datetime(DateTime { micros: micros.try_into().ok()?, ..datetime }, MAX_DIGITS)
}

/// The components of a date or datetime, before validation.
#[derive(Default)]
struct DateFields<'a> {
    /// The digits from the year to the second.
    parts: [&'a [u8]; 6],
    part_count: usize,
    fraction: &'a [u8],
    utc_offset: Option<&'a [u8]>,
    has_short_year: bool,
    has_delimiter: bool,
    has_space: bool,
    has_trailing_text: bool,
}

impl<'a> DateFields<'a> {
    const DAY_INDEX: usize = 2;
    const SECOND_INDEX: usize = 5;

    /// Splits `text`. Any punctuation separates two components. Without punctuation, they have fixed widths.
    fn scan(text: &'a [u8]) -> Option<Self> {
        let mut scanner = Scanner(text);
        scanner.consume_while(is_space);
        if !scanner.starts_with_digit() {
            return None;
        }
        let mut lookahead = Scanner(scanner.0);
        let digit_count = lookahead.consume_while(|byte| byte.is_ascii_digit() || *byte == b'T').len();
        let has_fixed_widths = matches!(lookahead.0.first(), None | Some(b'.'));
        let mut fields = Self::default();
        while fields.part_count < fields.parts.len() && scanner.starts_with_digit() {
            let index = fields.part_count;
            let max_length = match (index, digit_count) {
                _ if !has_fixed_widths => usize::MAX,
                (0, 4 | 8 | 14..) => 4,
                _ => 2,
            };
            fields.parts[index] = scanner.consume_up_to(max_length, u8::is_ascii_digit);
            fields.part_count += 1;
            if parse_digits(fields.parts[index]) > 999_999 {
                return None;
            }
            if index == Self::SECOND_INDEX || (index == Self::DAY_INDEX && scanner.consume_byte(b'T')) {
                continue;
            }
            let delimiter = scanner.consume_while(|byte| byte.is_ascii_punctuation() || is_space(byte));
            let has_space = delimiter.iter().any(is_space);
            if has_space && index != Self::DAY_INDEX {
                return None;
            }
            fields.has_delimiter |= !delimiter.is_empty();
            fields.has_space |= has_space;
        }
        if fields.part_count == fields.parts.len() {
            if scanner.consume_byte(b'.') {
                fields.fraction = scanner.consume_digits();
            }
            if matches!(scanner.0.first(), Some(b'+' | b'-')) {
                fields.utc_offset = Some(std::mem::take(&mut scanner.0));
            }
        }
        fields.has_short_year = fields.parts[0].len() == 2 || (has_fixed_widths && digit_count == 1);
        fields.has_trailing_text = !scanner.is_blank();
        Some(fields)
    }

    fn validate(&self) -> Option<ParsedText> {
        if self.part_count <= Self::DAY_INDEX {
            return None;
        }
        let mut parts = self.parts.map(parse_digits);
        let micros = parse_fraction(self.fraction);
        if self.has_short_year && (parts != [0; 6] || micros != 0) {
            parts[0] = expand_year(parts[0]);
        }
        let mut datetime = make_datetime(parts, micros)?;
        if let Some(offset) = self.utc_offset {
            let offset = offset.trim_ascii_end();
            if offset.len() != "+00:00".len() || offset == b"-00:00" || has_zero_part(datetime) {
                return None;
            }
            datetime = from_micros(to_micros(datetime) - parse_utc_offset(offset)?)?;
        }
        let has_time = self.part_count > Self::DAY_INDEX + 1;
        Some(ParsedText {
            value: if has_time { Temporal::DateTime(datetime) } else { Temporal::Date(datetime) },
            digits: count_fraction_digits(self.fraction),
            is_exact: !self.has_trailing_text,
        })
    }
}

/// Reads an offset from `-13:59` to `+14:00`, as microseconds.
pub(super) fn parse_utc_offset(text: &[u8]) -> Option<i64> {
    let mut scanner = Scanner(text);
    let sign = if scanner.consume_byte(b'-') { -1 } else { scanner.consume_byte(b'+').then_some(1)? };
    let hours = parse_digits(scanner.consume_digits());
    scanner.consume_separator(b':').then_some(())?;
    let minutes = parse_digits(scanner.consume_digits());
    if text.len() < "+0:0".len() || !scanner.0.is_empty() || hours > 14 || minutes > 59 {
        return None;
    }
    let offset = sign * (hours * MICROS_PER_HOUR + minutes * MICROS_PER_MINUTE);
    (-14 * MICROS_PER_HOUR < offset && offset <= 14 * MICROS_PER_HOUR).then_some(offset)
}

/// Reads a date or a datetime. Its month and day may be zero.
pub(super) fn parse_date(text: &[u8]) -> Option<ParsedText> {
    DateFields::scan(text)?.validate()
}

/// Reads `[-][D ]hh:mm[:ss][.f]`, `[-]hhmmss[.f]`, or a datetime.
pub(super) fn parse_time(text: &[u8]) -> Option<ParsedText> {
    let mut scanner = Scanner(text);
    scanner.consume_while(is_space);
    let sign = if scanner.consume_byte(b'-') { -1 } else { 1 };
    if scanner.0.len() >= MIN_DATETIME_LENGTH
        && let Some(fields) = DateFields::scan(scanner.0)
        && (fields.has_space || !fields.has_delimiter)
    {
        return fields.validate();
    }
    let unread_length = scanner.0.len();
    let [days, hours, minutes, seconds] = scan_time_parts(&mut scanner)?;
    let fraction = if scanner.consume_separator(b'.') { scanner.consume_digits() } else { &[] };
    if scanner.0 == b"." {
        scanner.0 = &[];
    }
    let has_exponent =
        matches!(scanner.0, [b'e' | b'E', b'0'..=b'9', ..] | [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..]);
    if scanner.0.len() == unread_length || has_exponent || minutes > 59 || seconds > 59 {
        return None;
    }
    let micros = days.min(100) * MICROS_PER_DAY
        + hours.min(1000) * MICROS_PER_HOUR
        + minutes * MICROS_PER_MINUTE
        + seconds * MICROS_PER_SECOND
        + parse_time_fraction(fraction);
    Some(ParsedText {
        value: Temporal::Time(sign * micros.min(MAX_TIME_MICROS)),
        digits: count_fraction_digits(fraction),
        is_exact: scanner.is_blank() && micros <= MAX_TIME_MICROS,
    })
}

/// Unlike in a datetime, MySQL rounds the microseconds of a time by the last digit, not by the seventh.
fn parse_time_fraction(digits: &[u8]) -> i64 {
    let (kept_digits, excess_digits) = digits.split_at(digits.len().min(MAX_DIGITS.into()));
    parse_fraction(kept_digits) + i64::from(excess_digits.last() >= Some(&b'5'))
}

/// Reads the days, hours, minutes and seconds of a time.
fn scan_time_parts(scanner: &mut Scanner<'_>) -> Option<[i64; 4]> {
    let read_part = |scanner: &mut Scanner<'_>| {
        Some(parse_digits(scanner.consume_digits())).filter(|&part| part <= u32::MAX.into())
    };
    let first = read_part(scanner)?;
    let has_space = !scanner.consume_while(is_space).is_empty();
    let (mut parts, start_index) = if has_space && scanner.0.len() > 1 && scanner.starts_with_digit() {
        ([first, 0, 0, 0], 1)
    } else if scanner.consume_separator(b':') {
        ([0, first, 0, 0], 2)
    } else {
        return Some([0, first / 10_000, first / 100 % 100, first % 100]);
    };
    for index in start_index..parts.len() {
        parts[index] = read_part(scanner)?;
        if index + 1 == parts.len() || !scanner.consume_separator(b':') {
            break;
        }
    }
    Some(parts)
}

/// Reads YYMMDD, YYYYMMDD, YYMMDDhhmmss or YYYYMMDDhhmmss. The month and the day may be zero.
pub(super) fn convert_number_to_date(number: i64, micros: i64) -> Option<Temporal> {
    const TIME_FACTOR: i64 = 1_000_000;
    let (full_number, has_time) = match number {
        0 | 10_000_101_000_000.. => (number, true),
        101..=691_231 => ((number + 20_000_000) * TIME_FACTOR, false),
        700_101..=991_231 => ((number + 19_000_000) * TIME_FACTOR, false),
        991_232..=99_991_231 => (number * TIME_FACTOR, false),
        101_000_000..=691_231_235_959 => (number + 20_000_000 * TIME_FACTOR, true),
        700_101_000_000..=991_231_235_959 => (number + 19_000_000 * TIME_FACTOR, true),
        991_231_235_960.. => (number, true),
        _ => return None,
    };
    let mut parts = [10, 8, 6, 4, 2, 0].map(|exponent| full_number / 10_i64.pow(exponent));
    for part in &mut parts[1..] {
        *part %= 100;
    }
    if has_time {
        make_datetime(parts, micros).map(Temporal::DateTime)
    } else {
        make_datetime(parts, 0).map(Temporal::Date)
    }
}

/// Reads hhmmss or a datetime. `number` and `micros` have the same sign.
pub(super) fn convert_number_to_time(number: i64, micros: i64) -> Option<Temporal> {
    if number >= 10_000_000_000 {
        return convert_number_to_date(number, micros)
            .filter(|datetime| !datetime.get_datetime().is_some_and(has_zero_part));
    }
    let [hours, minutes, seconds] = [number / 10_000, number / 100 % 100, number % 100];
    if hours.abs() > 838 || minutes.abs() > 59 || seconds.abs() > 59 {
        return None;
    }
    let total = hours * MICROS_PER_HOUR + minutes * MICROS_PER_MINUTE + seconds * MICROS_PER_SECOND + micros;
    Some(Temporal::Time(total.clamp(-MAX_TIME_MICROS, MAX_TIME_MICROS)))
}
