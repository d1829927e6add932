//! DATE_FORMAT, TIME_FORMAT and GET_FORMAT.

use compact_str::{CompactString, ToCompactString};
use rowmill_core::record::DateTime;

use super::calendar::{
    Clock, WeekMode, get_day_of_year, get_month_name, get_weekday, get_weekday_name, to_day_number,
};
use super::conversion::{
    ZeroParts, check_date_argument, make_call, make_time_argument, read_date, read_time,
};
use super::parser::Temporal;
use crate::error::QueryResult;
use crate::expression::{Expression, make_characters};
use crate::functions::{Function, FunctionCall};
use crate::value::Datum;

/// The formats that `%r` and `%T` abbreviate.
pub(super) const TWELVE_HOUR_FORMAT: &str = "%I:%i:%S %p";
pub(super) const TWENTY_FOUR_HOUR_FORMAT: &str = "%H:%i:%S";
/// No specifier expands to more than this many characters for each of its own two.
const MAX_EXPANSION_FACTOR: u64 = 6;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["DATE_FORMAT"], 2..=2, |call| {
        check_date_argument(&call.arguments[0])?;
        bind_format(call, |value| read_date(value, ZeroParts::Allowed))
    }),
    Function::new(&["TIME_FORMAT"], 2..=2, |call| {
        bind_format(call, |value| Some(Temporal::Time(read_time(value)?.get_time_micros())))
    }),
    Function::new(&["GET_FORMAT"], 2..=2, |call| {
        Ok(make_call(call.name, call.arguments, call.session.make_text_type(17), |values| {
            get_standard_format(&values[0].to_text(), &values[1].to_text()).map(Datum::from_text)
        }))
    }),
];

fn bind_format(
    mut call: FunctionCall<'_>,
    read_value: fn(&Datum) -> Option<Temporal>,
) -> QueryResult<Expression> {
    let value = make_time_argument(call.take_argument());
    let format = make_characters(call.take_argument(), call.session)?;
    let characters = format.sql_type.get_text_length().saturating_mul(MAX_EXPANSION_FACTOR);
    Ok(make_call(call.name, vec![value, format], call.session.make_text_type(characters), move |values| {
        let value = read_value(&values[0])?;
        let format = Some(values[1].to_text()).filter(|format| !format.is_empty())?;
        let mut formatter = Formatter {
            date: value.get_datetime(),
            clock: Clock::from_micros(value.get_time_micros()),
            output: if value.get_time_micros() < 0 { "-" } else { "" }.into(),
        };
        formatter.write_format(&format)?;
        Some(Datum::Text(formatter.output))
    }))
}

/// Each method returns `None` if the value lacks a part that the format requires.
struct Formatter {
    date: Option<DateTime>,
    clock: Clock,
    output: CompactString,
}

impl Formatter {
    fn write_format(&mut self, format: &str) -> Option<()> {
        let mut characters = format.chars();
        while let Some(character) = characters.next() {
            match character {
                '%' if let Some(specifier) = characters.next() => self.write_specifier(specifier)?,
                literal => self.output.push(literal),
            }
        }
        Some(())
    }

    fn write_specifier(&mut self, specifier: char) -> Option<()> {
        let Clock { hours, minutes, seconds, micros } = self.clock;
        let DateTime { year, month, day, .. } = self.date.unwrap_or_default();
        let dated = self.date.filter(|_| year > 0 || month > 0);
        let get_week = |mode| Some(WeekMode(mode).get_year_and_week(self.date.filter(|_| month > 0)?));
        match specifier {
            'Y' => self.write_number(year.into(), 4),
            'y' => self.write_number((year % 100).into(), 2),
            'm' => self.write_number(month.into(), 2),
            'c' => self.write_number(month.into(), 1),
            'M' => self.output.push_str(get_month_name(self.date?)?),
            'b' => self.output.push_str(&get_month_name(self.date?)?[..3]),
            'd' => self.write_number(day.into(), 2),
            'e' => self.write_number(day.into(), 1),
            'D' => {
                self.write_number(self.date?.day.into(), 1);
                self.output.push_str(get_ordinal_suffix(day));
            }
            'j' => self.write_number(get_day_of_year(self.date?), 3),
            'W' => self.output.push_str(get_weekday_name(dated?)?),
            'a' => self.output.push_str(&get_weekday_name(dated?)?[..3]),
            'w' => self.write_number(get_weekday(to_day_number(dated?) + 1), 1),
            'U' => self.write_number(get_week(0)?.1, 2),
            'u' => self.write_number(get_week(1)?.1, 2),
            'V' => self.write_number(get_week(2)?.1, 2),
            'v' => self.write_number(get_week(3)?.1, 2),
            'X' => self.write_number(get_week(2)?.0, 4),
            'x' => self.write_number(get_week(3)?.0, 4),
            'H' => self.write_number(hours, 2),
            'k' => self.write_number(hours, 1),
            'h' | 'I' => self.write_number((hours + 11) % 12 + 1, 2),
            'l' => self.write_number((hours + 11) % 12 + 1, 1),
            'p' => self.output.push_str(if hours % 24 < 12 { "AM" } else { "PM" }),
            'i' => self.write_number(minutes, 2),
            's' | 'S' => self.write_number(seconds, 2),
            'f' => self.write_number(micros, 6),
            'r' => self.write_format(TWELVE_HOUR_FORMAT)?,
            'T' => self.write_format(TWENTY_FOUR_HOUR_FORMAT)?,
            literal => self.output.push(literal),
        }
        Some(())
    }

    fn write_number(&mut self, number: i64, min_width: usize) {
        let digits = number.to_compact_string();
        for _ in digits.len()..min_width {
            self.output.push('0');
        }
        self.output.push_str(&digits);
    }
}

fn get_ordinal_suffix(day: u8) -> &'static str {
    match day {
        1 | 21 | 31 => "st",
        2 | 22 => "nd",
        3 | 23 => "rd",
        _ => "th",
    }
}

fn get_standard_format(type_name: &str, standard: &str) -> Option<&'static str> {
    let [date, time, datetime] = match standard.to_ascii_uppercase().as_str() {
        "USA" => ["%m.%d.%Y", "%h:%i:%s %p", "%Y-%m-%d %H.%i.%s"],
        "JIS" | "ISO" => ["%Y-%m-%d", "%H:%i:%s", "%Y-%m-%d %H:%i:%s"],
        "EUR" => ["%d.%m.%Y", "%H.%i.%s", "%Y-%m-%d %H.%i.%s"],
        "INTERNAL" => ["%Y%m%d", "%H%i%s", "%Y%m%d%H%i%s"],
        _ => return None,
    };
    Some(match type_name {
        "DATE" => date,
        "TIME" => time,
        _ => datetime,
    })
}
