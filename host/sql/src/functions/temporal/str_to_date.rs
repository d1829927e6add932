//! STR_TO_DATE.

use rowmill_core::record::{DataType, DateTime};

use super::calendar::{
    MAX_DIGITS, MONTH_NAMES, WEEKDAY_NAMES, WeekMode, expand_year, from_day_number, get_year_start,
    has_zero_part, truncate_to_date,
};
use super::conversion::make_temporal_call;
use super::formatting::{TWELVE_HOUR_FORMAT, TWENTY_FOUR_HOUR_FORMAT};
use super::parser::{Scanner, Temporal, is_space, make_datetime, parse_digits, parse_fraction};
use crate::error::QueryResult;
use crate::expression::{Expression, make_text};
use crate::functions::{Function, FunctionCall};
use crate::value::SqlType;

pub(super) const FUNCTIONS: &[Function] = &[Function::new(&["STR_TO_DATE"], 2..=2, bind_str_to_date)];

fn bind_str_to_date(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let text = make_text(call.take_argument(), call.session)?;
    let format = make_text(call.take_argument(), call.session)?;
    let data_type = match format.get_constant() {
        Some(format) if !format.is_null() => get_result_type(&format.to_bytes()),
        _ => DataType::DateTime { digits: MAX_DIGITS },
    };
    Ok(make_temporal_call(call.name, vec![text, format], SqlType::new(data_type), move |values| {
        let mut fields = Fields::default();
        fields.scan_format(&values[1].to_bytes(), &mut Scanner(&values[0].to_bytes()))?;
        let datetime = fields.to_datetime()?;
        let is_valid = match data_type {
            DataType::Time { .. } => truncate_to_date(datetime) == DateTime::default(),
            _ => datetime.year > 0 && !has_zero_part(datetime),
        };
        is_valid.then_some(Temporal::DateTime(datetime))
    }))
}

fn get_result_type(format: &[u8]) -> DataType {
    let mut specifiers = Vec::new();
    let mut bytes = format.iter();
    while bytes.any(|&byte| byte == b'%') {
        specifiers.extend(bytes.next());
    }
    let has_any = |candidates: &[u8]| specifiers.iter().any(|specifier| candidates.contains(specifier));
    let digits = if has_any(b"f") { MAX_DIGITS } else { 0 };
    match (has_any(b"MUVWXYabcjmuvwxy"), has_any(b"HISTfhiklrs")) {
        (true, true) => DataType::DateTime { digits },
        (false, true) => DataType::Time { digits },
        (_, false) => DataType::Date,
    }
}

/// The values that the specifiers have read. Each method returns `None` for text that does not match.
#[derive(Default)]
struct Fields {
    year: i64,
    month: i64,
    day: i64,
    hour: i64,
    minute: i64,
    second: i64,
    micros: i64,
    is_twelve_hour: bool,
    is_afternoon: bool,
    day_of_year: i64,
    /// 0 for a Monday.
    weekday: Option<i64>,
    week: Option<(i64, WeekMode)>,
    /// The year that `%X` or `%x` has read.
    week_year: Option<(i64, WeekMode)>,
}

impl Fields {
    /// Reads until the end of `format` or of the text.
    fn scan_format(&mut self, format: &[u8], text: &mut Scanner<'_>) -> Option<()> {
        let mut format = format.iter();
        while let Some(byte) = format.next() {
            text.consume_while(is_space);
            match byte {
                _ if text.0.is_empty() => break,
                b'%' if let Some(&specifier) = format.next() => self.scan_specifier(specifier, text)?,
                literal if is_space(literal) || text.consume_byte(*literal) => {}
                _ => return None,
            }
        }
        Some(())
    }

    fn scan_specifier(&mut self, specifier: u8, text: &mut Scanner<'_>) -> Option<()> {
        match specifier {
            b'Y' => {
                let unread_length = text.0.len();
                let year = scan_number(text, 4)?;
                self.year = if unread_length - text.0.len() <= 2 { expand_year(year) } else { year };
            }
            b'y' => self.year = expand_year(scan_number(text, 2)?),
            b'm' | b'c' => self.month = scan_number(text, 2)?,
            b'M' => self.month = scan_name(text, MONTH_NAMES)? + 1,
            b'b' => self.month = scan_name(text, MONTH_NAMES.map(|name| &name[..3]))? + 1,
            b'd' | b'e' => self.day = scan_number(text, 2)?,
            b'D' => {
                self.day = scan_number(text, 2)?;
                text.consume_up_to("th".len(), |_| true);
            }
            b'j' => self.day_of_year = scan_number(text, 3)?,
            b'W' => self.weekday = Some(scan_name(text, WEEKDAY_NAMES)?),
            b'a' => self.weekday = Some(scan_name(text, WEEKDAY_NAMES.map(|name| &name[..3]))?),
            b'w' => self.weekday = Some((scan_number(text, 1).filter(|&weekday| weekday < 7)? + 6) % 7),
            b'U' => self.scan_week(text, WeekMode(0))?,
            b'u' => self.scan_week(text, WeekMode(1))?,
            b'V' => self.scan_week(text, WeekMode(2))?,
            b'v' => self.scan_week(text, WeekMode(3))?,
            b'X' => self.week_year = Some((scan_number(text, 4)?, WeekMode(2))),
            b'x' => self.week_year = Some((scan_number(text, 4)?, WeekMode(3))),
            b'H' | b'k' => self.hour = scan_number(text, 2)?,
            b'h' | b'I' | b'l' => {
                self.hour = scan_number(text, 2)?;
                self.is_twelve_hour = true;
            }
            b'p' => {
                let marker = text.consume_up_to("AM".len(), |_| true);
                self.is_afternoon = marker.eq_ignore_ascii_case(b"PM");
                (self.is_twelve_hour && (self.is_afternoon || marker.eq_ignore_ascii_case(b"AM")))
                    .then_some(())?;
            }
            b'i' => self.minute = scan_number(text, 2)?,
            b's' | b'S' => self.second = scan_number(text, 2)?,
            b'f' => {
                text.starts_with_digit().then_some(())?;
                self.micros = parse_fraction(text.consume_up_to(MAX_DIGITS.into(), u8::is_ascii_digit));
            }
            b'r' => self.scan_format(TWELVE_HOUR_FORMAT.as_bytes(), text)?,
            b'T' => self.scan_format(TWENTY_FOUR_HOUR_FORMAT.as_bytes(), text)?,
            b'.' => _ = text.consume_while(u8::is_ascii_punctuation),
            b'@' => _ = text.consume_while(u8::is_ascii_alphabetic),
            b'#' => _ = text.consume_digits(),
            _ => return None,
        }
        Some(())
    }

    fn scan_week(&mut self, text: &mut Scanner<'_>, mode: WeekMode) -> Option<()> {
        let week = scan_number(text, 2).filter(|&week| week <= 53 && (week > 0 || mode.has_week_zero()))?;
        self.week = Some((week, mode));
        Some(())
    }

    fn to_datetime(&self) -> Option<DateTime> {
        let hour = match self.hour {
            hour if !self.is_twelve_hour => hour,
            hour @ 1..=12 => hour % 12 + if self.is_afternoon { 12 } else { 0 },
            _ => return None,
        };
        let day_number = match (self.week, self.weekday) {
            (Some((week, mode)), Some(weekday)) => Some(self.get_day_number_in_week(week, mode, weekday)?),
            _ => (self.day_of_year > 0).then(|| get_year_start(self.year) + self.day_of_year - 1),
        };
        let [year, month, day] = match day_number {
            Some(day_number) => {
                let date = from_day_number(day_number)?;
                [date.year.into(), date.month.into(), date.day.into()]
            }
            None => [self.year, self.month, self.day],
        };
        make_datetime([year, month, day, hour, self.minute, self.second], self.micros)
    }

    /// `%V` requires `%X`, and `%v` requires `%x`. `%U` and `%u` accept neither.
    fn get_day_number_in_week(&self, week: i64, mode: WeekMode, weekday: i64) -> Option<i64> {
        let year = match self.week_year {
            Some((year, year_mode)) if year_mode.0 == mode.0 => year,
            None if mode.has_week_zero() => self.year,
            _ => return None,
        };
        let days_since_week_start = if mode.starts_on_monday() { weekday } else { (weekday + 1) % 7 };
        Some(mode.get_first_week_start(year) + (week - 1) * 7 + days_since_week_start)
    }
}

/// Reads a number of up to `max_length` characters, which include an optional `+`.
fn scan_number(text: &mut Scanner<'_>, max_length: usize) -> Option<i64> {
    let sign_length = usize::from(text.consume_byte(b'+'));
    let digits = text.consume_up_to(max_length - sign_length, u8::is_ascii_digit);
    (!digits.is_empty()).then(|| parse_digits(digits))
}

/// Reads a word that is a prefix of exactly one of `names`, and returns the index of that name.
fn scan_name<const N: usize>(text: &mut Scanner<'_>, names: [&str; N]) -> Option<i64> {
    let word = text.consume_while(u8::is_ascii_alphabetic);
    let mut matches = (0..).zip(names).filter(|(_, name)| {
        name.as_bytes().get(..word.len()).is_some_and(|prefix| prefix.eq_ignore_ascii_case(word))
    });
    let (index, _) = matches.next()?;
    matches.next().is_none().then_some(index)
}
