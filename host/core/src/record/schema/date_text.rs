//! Detects the date format of text, and returns it in the pattern syntax of an index's mapping.

use jiff::civil;

/// The format in which MySQL prints a DATETIME.
const SQL_FORMAT: &str = "uuuu-MM-dd HH:mm:ss[.SSSSSS][.SSS]";

pub enum DateFormat {
    /// ISO 8601, which the mapping's default format reads.
    Iso,
    Custom(String),
}

/// Detects the date format of `text`. `strftime_format` is the format that a plugin declares for `text`.
#[inline]
pub fn detect_date_format(text: &str, strftime_format: Option<&str>) -> Option<DateFormat> {
    let is_date_shaped = text.len() >= 10 && text.as_bytes()[4] == b'-' && text.as_bytes()[7] == b'-';
    let detected = if is_date_shaped { detect_standard_format(text) } else { None };
    match (detected, strftime_format) {
        (Some(format), None) => Some(format),
        (Some(format), Some(declared)) if declared.starts_with("%Y-%m-%d") || declared.starts_with("%F") => {
            Some(format)
        }
        (_, declared) => translate_strftime(declared?).map(DateFormat::Custom),
    }
}

/// Whether `text` has a digit wherever `template` has a 0, and the same character elsewhere.
fn matches_template(text: &str, template: &str) -> bool {
    let is_match =
        |(byte, expected): (u8, u8)| if expected == b'0' { byte.is_ascii_digit() } else { byte == expected };
    text.len() == template.len() && text.bytes().zip(template.bytes()).all(is_match)
}

/// Whether `zone` is `+hh:mm` or `+hhmm`, with either sign, and less than 18 hours.
fn is_utc_offset(zone: &str) -> bool {
    let Some(offset) = zone.strip_prefix(['+', '-']) else { return false };
    (matches_template(offset, "00:00") || matches_template(offset, "0000"))
        && offset < "18"
        && offset[offset.len() - 2..] < *"60"
}

fn detect_standard_format(text: &str) -> Option<DateFormat> {
    let (date, rest) = text.split_at_checked(10)?;
    if !matches_template(date, "0000-00-00") || date.parse::<civil::Date>().is_err() {
        return None;
    }
    if rest.is_empty() {
        return Some(DateFormat::Iso);
    }
    if matches_template(rest.trim_end_matches('Z'), "T00:00") {
        let is_valid = rest.len() <= "T00:00Z".len() && rest[1..6].parse::<civil::Time>().is_ok();
        return is_valid.then_some(DateFormat::Iso);
    }
    let time = rest.get(1..9)?;
    let rest = &rest[9..];
    if !matches_template(time, "00:00:00") || time.ends_with("60") || time.parse::<civil::Time>().is_err() {
        return None;
    }
    let fraction_digit_count =
        rest.strip_prefix('.').map(|digits| digits.bytes().take_while(u8::is_ascii_digit).count());
    let zone = &rest[fraction_digit_count.map_or(0, |digit_count| digit_count + 1)..];
    match (text.as_bytes()[10], fraction_digit_count) {
        (b'T', None | Some(1..=9)) if zone.is_empty() || zone == "Z" || is_utc_offset(zone) => {
            Some(DateFormat::Iso)
        }
        (b' ', None | Some(3 | 6)) if zone.is_empty() => Some(DateFormat::Custom(SQL_FORMAT.to_owned())),
        _ => None,
    }
}

/// Translates a strftime `format` to a mapping pattern. Returns `None` unless `format` identifies a calendar date, and
/// each of its specifiers has an equivalent.
fn translate_strftime(format: &str) -> Option<String> {
    const SPECIFIERS: [(&str, &str); 27] = [
        ("%Y", "uuuu"),
        ("%m", "MM"),
        ("%d", "dd"),
        ("%-m", "M"),
        ("%-d", "d"),
        ("%b", "MMM"),
        ("%a", "EEE"),
        ("%F", "uuuu-MM-dd"),
        ("%H", "HH"),
        ("%-H", "H"),
        ("%I", "hh"),
        ("%p", "a"),
        ("%M", "mm"),
        ("%S", "ss"),
        ("%T", "HH:mm:ss"),
        ("%R", "HH:mm"),
        ("%3f", "SSS"),
        ("%6f", "SSSSSS"),
        ("%9f", "SSSSSSSSS"),
        ("%.3f", ".SSS"),
        ("%.6f", ".SSSSSS"),
        ("%.9f", ".SSSSSSSSS"),
        ("%z", "xx"),
        ("%:z", "xxx"),
        ("%Z", "'UTC'"),
        ("%e", "ppd"),
        ("%j", "DDD"),
    ];
    let mut pattern = String::new();
    let mut rest = format;
    while let Some(character) = rest.chars().next() {
        if let Some((specifier, equivalent)) =
            SPECIFIERS.iter().find(|(specifier, _)| rest.starts_with(specifier))
        {
            pattern += equivalent;
            rest = &rest[specifier.len()..];
            continue;
        }
        match character {
            ' ' | '-' | '/' | '.' | ',' | ':' => pattern.push(character),
            '%' | '\'' | '|' => return None,
            // Two quotes in a row would be read as a quote.
            _ if pattern.ends_with('\'') => pattern.insert(pattern.len() - 1, character),
            _ => pattern.extend(['\'', character, '\'']),
        }
        rest = &rest[character.len_utf8()..];
    }
    is_complete_format(format).then_some(pattern)
}

/// Whether the strftime `format` has a year and a day, and has either both or neither of `%I` and `%p`.
fn is_complete_format(format: &str) -> bool {
    let has_any = |specifiers: &[&str]| specifiers.iter().any(|specifier| format.contains(specifier));
    let has_year = has_any(&["%Y", "%F"]);
    let has_day = has_any(&["%F", "%j"]) || (has_any(&["%m", "%-m", "%b"]) && has_any(&["%d", "%-d", "%e"]));
    has_year && has_day && has_any(&["%I"]) == has_any(&["%p"])
}
