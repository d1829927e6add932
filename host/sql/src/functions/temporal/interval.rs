//! The units of intervals, and the values of `INTERVAL amount unit`.

use super::calendar::{MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND};
use super::conversion::split_number_into_nanos;
use super::parser::{Scanner, is_space, parse_digits};
use crate::error::{QueryError, QueryResult};
use crate::expression::Expression;
use crate::value::Datum;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Part {
    Year,
    Quarter,
    Month,
    Week,
    Day,
    Hour,
    Minute,
    Second,
    Microsecond,
}

#[derive(Clone, Copy)]
pub(super) enum Interval {
    Months(i64),
    Micros(i64),
}

impl Part {
    fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "YEAR" => Self::Year,
            "QUARTER" => Self::Quarter,
            "MONTH" => Self::Month,
            "WEEK" => Self::Week,
            "DAY" => Self::Day,
            "HOUR" => Self::Hour,
            "MINUTE" => Self::Minute,
            "SECOND" => Self::Second,
            "MICROSECOND" => Self::Microsecond,
            _ => return None,
        })
    }

    pub fn get_length(self) -> Interval {
        match self {
            Self::Year => Interval::Months(12),
            Self::Quarter => Interval::Months(3),
            Self::Month => Interval::Months(1),
            Self::Week => Interval::Micros(7 * MICROS_PER_DAY),
            Self::Day => Interval::Micros(MICROS_PER_DAY),
            Self::Hour => Interval::Micros(MICROS_PER_HOUR),
            Self::Minute => Interval::Micros(MICROS_PER_MINUTE),
            Self::Second => Interval::Micros(MICROS_PER_SECOND),
            Self::Microsecond => Interval::Micros(1),
        }
    }
}

/// A unit such as `DAY`, or a range of parts such as `DAY_SECOND`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Unit {
    pub first: Part,
    pub last: Part,
}

impl Unit {
    /// Reads the constant in which the parser passes a unit.
    pub fn from_argument(argument: &Expression) -> QueryResult<Self> {
        let name = argument.get_constant().map(Datum::to_text).unwrap_or_default();
        let (first, last) = name.split_once('_').unwrap_or((&name, &name));
        match (Part::from_name(first), Part::from_name(last)) {
            (Some(first), Some(last)) if first <= last => Ok(Self { first, last }),
            _ => Err(QueryError::new(format!("`{name}` is not a unit of time"))
                .with_fix("use a unit such as SECOND, DAY, MONTH or HOUR_MINUTE")),
        }
    }

    pub fn is_compound(self) -> bool {
        self.first != self.last
    }

    pub fn has_time_part(self) -> bool {
        self.last > Part::Day
    }

    pub fn has_date_part(self) -> bool {
        self.first <= Part::Day
    }

    /// Returns the parts, from the largest to the smallest.
    pub fn get_parts(self) -> &'static [Part] {
        use Part::*;
        const CLOCK_PARTS: [Part; 5] = [Day, Hour, Minute, Second, Microsecond];
        match (self.first, self.last) {
            (Year, Year) => &[Year],
            (Year, _) => &[Year, Month],
            (Quarter, _) => &[Quarter],
            (Month, _) => &[Month],
            (Week, _) => &[Week],
            (first, last) => &CLOCK_PARTS[first as usize - Day as usize..=last as usize - Day as usize],
        }
    }

    /// Returns the interval of `amount` units. `amount` is text for a compound unit, and otherwise a number.
    pub fn read_interval(self, amount: &Datum) -> Option<Interval> {
        let total = match amount {
            _ if self.is_compound() => self.parse_compound_amount(&amount.to_bytes())?,
            Datum::Int(count) => multiply_length(self.last, *count)?,
            seconds => {
                let (integer, nanos) = split_number_into_nanos(seconds)?;
                multiply_length(Part::Second, integer)?.checked_add(nanos / 1000)?
            }
        };
        Some(match self.last.get_length() {
            Interval::Months(_) => Interval::Months(total),
            Interval::Micros(_) => Interval::Micros(total),
        })
    }

    /// Reads numbers with any separators. If there are too few, they belong to the smallest parts.
    fn parse_compound_amount(self, text: &[u8]) -> Option<i64> {
        let parts = self.get_parts();
        let mut scanner = Scanner(text);
        scanner.consume_while(is_space);
        let sign = if scanner.consume_byte(b'-') { -1 } else { 1 };
        let mut numbers = split_numbers(scanner.0).rev();
        let mut total: i64 = 0;
        for (&part, digits) in parts.iter().rev().zip(&mut numbers) {
            let mut count = parse_digits(digits);
            if part == Part::Microsecond && digits.len() < 6 {
                count *= 10_i64.pow(6 - u32::try_from(digits.len()).ok()?);
            }
            total = total.checked_add(multiply_length(part, count)?)?;
        }
        numbers.next().is_none().then_some(sign * total)
    }
}

fn split_numbers(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.split(|byte| !byte.is_ascii_digit()).filter(|digits| !digits.is_empty())
}

/// Returns the months or microseconds in `count` of `part`.
fn multiply_length(part: Part, count: i64) -> Option<i64> {
    let (Interval::Months(length) | Interval::Micros(length)) = part.get_length();
    length.checked_mul(count)
}
