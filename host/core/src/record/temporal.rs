//! MySQL's date and time values: components may be zero, and the fraction has a fixed number of digits.

use jiff::tz::Offset;
use jiff::{Timestamp, civil};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DateTime {
    pub year: u16,
    pub month: u8,
    pub day: u8,
    pub hour: u8,
    pub minute: u8,
    pub second: u8,
    pub micros: u32,
    /// The number of fractional digits to write.
    pub fraction_digits: u8,
}

/// A signed duration.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Time {
    pub micros: i64,
    pub fraction_digits: u8,
}

#[inline]
fn to_padded_digits<const WIDTH: usize>(number: impl Into<u64>) -> [u8; WIDTH] {
    let mut number = number.into();
    let mut digits = [b'0'; WIDTH];
    for digit in digits.iter_mut().rev() {
        *digit += (number % 10) as u8;
        number /= 10;
    }
    digits
}

/// Appends `:MM:SS` and the fraction.
fn write_minutes_and_seconds(minute: u64, second: u64, micros: u64, digits: u8, out: &mut Vec<u8>) {
    let [m0, m1] = to_padded_digits(minute);
    let [s0, s1] = to_padded_digits(second);
    out.extend_from_slice(&[b':', m0, m1, b':', s0, s1]);
    if digits > 0 {
        out.push(b'.');
        out.extend_from_slice(&to_padded_digits::<6>(micros)[..usize::from(digits)]);
    }
}

impl DateTime {
    /// Converts a Unix timestamp to UTC. `seconds` = 0 is MySQL's zero timestamp.
    pub fn from_epoch(seconds: u32, micros: u32, digits: u8) -> Self {
        match Timestamp::from_second(seconds.into()) {
            Ok(instant) if seconds > 0 => {
                Self { micros, ..Self::from_civil(Offset::UTC.to_datetime(instant), digits) }
            }
            _ => Self { fraction_digits: digits, ..Self::default() },
        }
    }

    pub fn from_civil(datetime: civil::DateTime, digits: u8) -> Self {
        let [month, day, hour, minute, second] =
            [datetime.month(), datetime.day(), datetime.hour(), datetime.minute(), datetime.second()]
                .map(i8::unsigned_abs);
        Self {
            year: datetime.year().unsigned_abs(),
            month,
            day,
            hour,
            minute,
            second,
            micros: datetime.subsec_nanosecond().unsigned_abs() / 1000,
            fraction_digits: digits,
        }
    }

    /// Whether every component is within MySQL's range.
    pub fn is_in_range(self) -> bool {
        self.year <= 9999
            && self.month <= 12
            && self.day <= 31
            && self.hour <= 23
            && self.minute <= 59
            && self.second <= 59
            && self.micros < 1_000_000
            && self.fraction_digits <= 6
    }

    /// Whether the date exists in the calendar.
    pub fn is_valid_date(self) -> bool {
        civil::Date::new(self.year.cast_signed(), self.month.cast_signed(), self.day.cast_signed()).is_ok()
    }

    pub fn write_date(self, out: &mut Vec<u8>) {
        let [y0, y1, y2, y3] = to_padded_digits(self.year);
        let [m0, m1] = to_padded_digits(self.month);
        let [d0, d1] = to_padded_digits(self.day);
        out.extend_from_slice(&[y0, y1, y2, y3, b'-', m0, m1, b'-', d0, d1]);
    }

    pub fn write(self, separator: u8, out: &mut Vec<u8>) {
        self.write_date(out);
        out.push(separator);
        out.extend_from_slice(&to_padded_digits::<2>(self.hour));
        write_minutes_and_seconds(
            self.minute.into(),
            self.second.into(),
            self.micros.into(),
            self.fraction_digits,
            out,
        );
    }

    pub(super) fn to_bytes(self) -> [u8; 12] {
        let [y0, y1] = self.year.to_be_bytes();
        let [u0, u1, u2, u3] = self.micros.to_be_bytes();
        [
            y0,
            y1,
            self.month,
            self.day,
            self.hour,
            self.minute,
            self.second,
            u0,
            u1,
            u2,
            u3,
            self.fraction_digits,
        ]
    }

    pub(super) fn from_bytes(bytes: [u8; 12]) -> Self {
        let [y0, y1, month, day, hour, minute, second, u0, u1, u2, u3, digits] = bytes;
        let year = u16::from_be_bytes([y0, y1]);
        let micros = u32::from_be_bytes([u0, u1, u2, u3]);
        Self { year, month, day, hour, minute, second, micros, fraction_digits: digits }
    }
}

impl Time {
    pub fn new(is_negative: bool, [hours, minutes, seconds, micros]: [u32; 4], digits: u8) -> Self {
        let seconds = (i64::from(hours) * 60 + i64::from(minutes)) * 60 + i64::from(seconds);
        let micros = seconds.saturating_mul(1_000_000).saturating_add(micros.into());
        Self { micros: if is_negative { -micros } else { micros }, fraction_digits: digits }
    }

    pub fn write(self, out: &mut Vec<u8>) {
        let seconds = self.micros.unsigned_abs() / 1_000_000;
        let micros = self.micros.unsigned_abs() % 1_000_000;
        let hours = seconds / 3600;
        if self.micros < 0 {
            out.push(b'-');
        }
        if hours < 10 {
            out.push(b'0');
        }
        out.extend_from_slice(itoa::Buffer::new().format(hours).as_bytes());
        write_minutes_and_seconds(seconds / 60 % 60, seconds % 60, micros, self.fraction_digits, out);
    }

    pub(super) fn to_bytes(self) -> [u8; 9] {
        let mut bytes = [self.fraction_digits; 9];
        bytes[..8].copy_from_slice(&self.micros.to_be_bytes());
        bytes
    }

    pub(super) fn from_bytes([micros @ .., digits]: [u8; 9]) -> Self {
        Self { micros: i64::from_be_bytes(micros), fraction_digits: digits }
    }
}
