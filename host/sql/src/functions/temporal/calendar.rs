//! MySQL's calendar: day numbers, weeks, and the ranges of its types.
//!
//! The calendar is Gregorian, except that the year 0 is not a leap year. A stored date can have a zero month or
//! day, or a day that its month lacks, so day numbers are computed without validation.

use jiff::{SignedDuration, civil};
use rowmill_core::record::{DateTime, Time};

pub(super) const MAX_DIGITS: u8 = 6;
pub(super) const MICROS_PER_SECOND: i64 = 1_000_000;
pub(super) const MICROS_PER_MINUTE: i64 = 60 * MICROS_PER_SECOND;
pub(super) const MICROS_PER_HOUR: i64 = 60 * MICROS_PER_MINUTE;
pub(super) const MICROS_PER_DAY: i64 = 24 * MICROS_PER_HOUR;
/// 838:59:59, the largest TIME.
pub(super) const MAX_TIME_MICROS: i64 = 839 * MICROS_PER_HOUR - MICROS_PER_SECOND;
/// The day number of 1970-01-01.
pub(super) const EPOCH_DAY_NUMBER: i64 = 719_528;
/// The day number of 9999-12-31.
pub(super) const MAX_DAY_NUMBER: i64 = 3_652_424;

pub(super) const MONTH_NAMES: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
pub(super) const WEEKDAY_NAMES: [&str; 7] =
    ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

pub(super) fn get_month_name(date: DateTime) -> Option<&'static str> {
    MONTH_NAMES.get(usize::from(date.month.checked_sub(1)?)).copied()
}

pub(super) fn get_weekday_name(date: DateTime) -> Option<&'static str> {
    WEEKDAY_NAMES.get(usize::try_from(get_weekday(to_day_number(date))).ok()?).copied()
}

fn is_leap_year(year: i64) -> bool {
    year % 4 == 0 && (year % 100 != 0 || year % 400 == 0) && year != 0
}

pub(super) fn get_days_in_month(year: u16, month: u8) -> u8 {
    match month {
        2 => 28 + u8::from(is_leap_year(year.into())),
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    }
}

pub(super) fn has_zero_part(date: DateTime) -> bool {
    date.month == 0 || date.day == 0
}

pub(super) fn is_zero_datetime(datetime: DateTime) -> bool {
    DateTime { fraction_digits: 0, ..datetime } == DateTime::default()
}

/// Whether every component is in range, and the month has the day. The month and the day may be zero.
pub(super) fn is_storable(datetime: DateTime) -> bool {
    datetime.is_in_range() && datetime.day <= get_days_in_month(datetime.year, datetime.month)
}

/// Converts a two-digit year to one from 1970 to 2069.
pub(super) fn expand_year(year: i64) -> i64 {
    match year {
        0..70 => year + 2000,
        70..100 => year + 1900,
        _ => year,
    }
}

/// Returns the day number of January 1 of `year`.
pub(super) fn get_year_start(year: i64) -> i64 {
    let previous_year = year - 1;
    365 * year + previous_year / 4 - previous_year / 100 + previous_year / 400 + 1
}

pub(super) fn get_day_of_year(date: DateTime) -> i64 {
    if date.year == 0 && date.month == 0 {
        return 0;
    }
    const DAYS_BEFORE_MONTH: [i64; 13] = [-31, 0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334];
    let leap_day_count = i64::from(date.month > 2 && is_leap_year(date.year.into()));
    DAYS_BEFORE_MONTH[usize::from(date.month.min(12))] + leap_day_count + i64::from(date.day)
}

/// Returns the value of TO_DAYS.
pub(super) fn to_day_number(date: DateTime) -> i64 {
    get_year_start(date.year.into()) + get_day_of_year(date) - 1
}

/// Returns the date of `day_number`. As in MySQL, a day of the year 0 becomes the zero date.
pub(super) fn from_day_number(day_number: i64) -> Option<DateTime> {
    if !(0..=MAX_DAY_NUMBER).contains(&day_number) {
        return None;
    }
    if day_number < get_year_start(1) {
        return Some(DateTime::default());
    }
    let since_epoch = SignedDuration::from_hours((day_number - EPOCH_DAY_NUMBER) * 24);
    Some(DateTime::from_civil(civil::date(1970, 1, 1).checked_add(since_epoch).ok()?.into(), 0))
}

pub(super) fn get_time_of_day(datetime: DateTime) -> i64 {
    Time::new(
        false,
        [datetime.hour.into(), datetime.minute.into(), datetime.second.into(), datetime.micros],
        0,
    )
    .micros
}

pub(super) fn truncate_to_date(datetime: DateTime) -> DateTime {
    DateTime { year: datetime.year, month: datetime.month, day: datetime.day, ..DateTime::default() }
}

/// Returns the microseconds since the start of day number 0.
pub(super) fn to_micros(datetime: DateTime) -> i64 {
    to_day_number(datetime) * MICROS_PER_DAY + get_time_of_day(datetime)
}

/// Reverses `to_micros`.
pub(super) fn from_micros(micros: i64) -> Option<DateTime> {
    let clock = Clock::from_micros(micros.rem_euclid(MICROS_PER_DAY));
    Some(DateTime {
        hour: clock.hours.try_into().ok()?,
        minute: clock.minutes.try_into().ok()?,
        second: clock.seconds.try_into().ok()?,
        micros: clock.micros.try_into().ok()?,
        ..from_day_number(micros.div_euclid(MICROS_PER_DAY))?
    })
}

/// The components of a duration's magnitude.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    pub hours: i64,
    pub minutes: i64,
    pub seconds: i64,
    pub micros: i64,
}

impl Clock {
    pub fn from_micros(micros: i64) -> Self {
        let magnitude = micros.saturating_abs();
        Self {
            hours: magnitude / MICROS_PER_HOUR,
            minutes: magnitude / MICROS_PER_MINUTE % 60,
            seconds: magnitude / MICROS_PER_SECOND % 60,
            micros: magnitude % MICROS_PER_SECOND,
        }
    }
}

/// Rounds `micros` to `digits` fractional digits of a second, half away from zero.
fn round_micros(micros: i64, digits: u8) -> i64 {
    let unit = 10_i64.pow(MAX_DIGITS.saturating_sub(digits).into());
    (micros + micros.signum() * (unit / 2)) / unit * unit
}

/// Returns the TIME with `digits` fractional digits that is nearest to `micros`.
pub(super) fn round_time(micros: i64, digits: u8) -> Time {
    Time {
        micros: round_micros(micros.clamp(-MAX_TIME_MICROS, MAX_TIME_MICROS), digits),
        fraction_digits: digits,
    }
}

/// Rounds to `digits` fractional digits. `datetime.micros` may be a whole second. Returns `None` if the next
/// second does not exist.
pub(super) fn round_datetime(datetime: DateTime, digits: u8) -> Option<DateTime> {
    let micros = round_micros(datetime.micros.into(), digits);
    if micros < MICROS_PER_SECOND {
        return Some(DateTime { micros: micros.try_into().ok()?, fraction_digits: digits, ..datetime });
    }
    if has_zero_part(datetime) {
        return None;
    }
    let next_second = from_micros(to_micros(DateTime { micros: 0, ..datetime }) + MICROS_PER_SECOND)?;
    Some(DateTime { fraction_digits: digits, ..next_second })
}

/// Returns 0 for a Monday, and 6 for a Sunday.
pub(super) fn get_weekday(day_number: i64) -> i64 {
    (day_number + 5).rem_euclid(7)
}

/// The mode argument of WEEK.
#[derive(Clone, Copy)]
pub(super) struct WeekMode(pub i64);

impl WeekMode {
    pub const ISO: Self = Self(3);

    pub fn starts_on_monday(self) -> bool {
        self.0 & 1 != 0
    }

    /// Whether the days before week 1 are week 0, instead of a week of the previous year.
    pub fn has_week_zero(self) -> bool {
        self.0 & 2 == 0
    }

    pub fn without_week_zero(self) -> Self {
        Self(self.0 | 2)
    }

    /// Returns the day number on which week 1 of `year` starts.
    pub fn get_first_week_start(self, year: i64) -> i64 {
        let requires_whole_week = self.starts_on_monday() == (self.0 & 4 != 0);
        let year_start = get_year_start(year);
        let days_in_previous_year = get_weekday(year_start + i64::from(!self.starts_on_monday()));
        let is_first_week = days_in_previous_year <= if requires_whole_week { 0 } else { 3 };
        year_start - days_in_previous_year + if is_first_week { 0 } else { 7 }
    }

    /// Returns the year to which the week of `date` belongs, and the week's number.
    pub fn get_year_and_week(self, date: DateTime) -> (i64, i64) {
        let day_number = to_day_number(date);
        let mut year = i64::from(date.year);
        if !self.has_week_zero() {
            if day_number < self.get_first_week_start(year) {
                year -= 1;
            } else if day_number >= self.get_first_week_start(year + 1) {
                year += 1;
            }
        }
        (year, (day_number - self.get_first_week_start(year)).div_euclid(7) + 1)
    }
}
