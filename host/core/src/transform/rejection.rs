//! The reason for parking a row, and the redaction of row data from it.

use anyhow::Error;
use foldhash::HashSet;

use super::privacy::Privacy;
use crate::error::describe_error;
use crate::lookup::CoercedLookup;
use crate::record::{Fields, write_text};

const MAX_SUMMARY_BYTES: usize = 400;
/// The maximum length of the prefix of each value that is searched for in a reason.
const MAX_SEARCHED_BYTES: usize = 1 << 20;
/// A value with more words than this is long: its individual words are too common to identify it.
const MAX_WORDS_OF_SHORT_VALUE: usize = 8;
/// A long value counts as quoted if the reason has this many consecutive words of it.
const MIN_QUOTED_WORDS: usize = 3;
/// Shorter text is too likely to occur in a reason by coincidence.
const MIN_REDACTED_BYTES: usize = 3;
const QUOTES: [char; 2] = ['\'', '"'];

/// The context of an error that a transform returned.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{name}")]
pub struct StageFailure {
    pub name: String,
    pub origin: RejectionOrigin,
}

#[derive(Clone)]
pub struct Rejection {
    pub reason: String,
    pub origin: RejectionOrigin,
}

/// The origin of a reason, which determines where row data can occur in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RejectionOrigin {
    /// The host or a standard plugin. Row data occurs only between backticks.
    Rowmill,
    /// Like `Rowmill`, but the reason starts with the description of another row, followed by this text.
    AfterOtherRow(&'static str),
    /// A query. Row data occurs only between backticks, and may be computed or come from another table.
    Query,
    /// Row data occurs in quotes and brackets.
    Sink,
    /// Row data can occur anywhere.
    UserPlugin,
    /// Not an error: the row is re-evaluated after a lookup table is loaded, or when its route is next
    /// scheduled.
    Deferred,
}

impl From<String> for Rejection {
    fn from(reason: String) -> Self {
        Self { reason, origin: RejectionOrigin::Rowmill }
    }
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        let author = match error.downcast_ref() {
            Some(StageFailure { origin: RejectionOrigin::UserPlugin, .. }) => RejectionOrigin::UserPlugin,
            _ if error.is::<CoercedLookup>() => RejectionOrigin::Deferred,
            Some(StageFailure { origin, .. }) => *origin,
            None => RejectionOrigin::Rowmill,
        };
        Self { reason: describe_error(&error), origin: author }
    }
}

fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn split_words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character| !is_word_character(character)).filter(|word| !word.is_empty())
}

/// Splits `text` into pairs of a word and the separator character after it. Either may be empty.
fn split_tokens(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split_inclusive(|character| !is_word_character(character)).map(|token| {
        let word = token.trim_end_matches(|character| !is_word_character(character));
        token.split_at(word.len())
    })
}

/// Returns the non-empty text of each field whose name satisfies `is_selected`.
fn collect_texts(images: &[Fields], is_selected: impl Fn(&str) -> bool) -> Vec<String> {
    let members = images.iter().flat_map(Fields::iter).filter(|member| is_selected(member.name));
    let to_text = |value| {
        let mut text = Vec::new();
        write_text(value, &mut text);
        String::from_utf8_lossy(&text[..text.len().min(MAX_SEARCHED_BYTES)]).into_owned()
    };
    members.map(|member| to_text(member.value())).filter(|text| !text.is_empty()).collect()
}

impl Rejection {
    /// Builds the rejection of a row whose evaluation was deferred.
    pub fn new_deferred() -> Self {
        Self {
            reason: "deferred until the route is next scheduled".to_owned(),
            origin: RejectionOrigin::Deferred,
        }
    }

    /// Replaces in the reason the values of `images` that the route masks or drops, and each word of them.
    pub fn redact(&mut self, images: &[Fields], privacy: &Privacy) {
        if self.origin == RejectionOrigin::Query && privacy.query_redaction.hides_values {
            self.reason = replace_backticked_span(&self.reason, "***");
        }
        let hidden = &privacy.hidden_fields;
        if self.origin != RejectionOrigin::UserPlugin || hidden.is_empty() {
            return;
        }
        let values = collect_texts(images, |name| hidden.has_hidden_value(name));
        for text in values.iter().filter(|text| text.len() >= MIN_REDACTED_BYTES) {
            self.reason = self.reason.replace(text, "***");
        }
        let words: HashSet<String> =
            values.iter().flat_map(|text| split_words(text)).map(str::to_lowercase).collect();
        let mut redacted = String::new();
        for (word, separator) in split_tokens(&self.reason) {
            redacted += if words.contains(&word.to_lowercase()) { "***" } else { word };
            redacted += separator;
        }
        self.reason = redacted;
    }

    /// Returns the reason's first line without row data, for the status. Words for which `is_field_name`
    /// returns `true` are kept.
    pub fn summarize(&self, images: &[Fields], is_field_name: impl Fn(&str) -> bool) -> String {
        let reason = match self.origin {
            RejectionOrigin::Query => &replace_backticked_span(&self.reason, "…"),
            _ => &self.reason,
        };
        let line = reason.lines().next().unwrap_or_default();
        let line = &line[..line.floor_char_boundary(MAX_SUMMARY_BYTES)];
        let values = collect_texts(images, |_| true);
        match self.origin {
            RejectionOrigin::Deferred | RejectionOrigin::Query => line.to_owned(),
            RejectionOrigin::AfterOtherRow(text) => format!("another row {text}"),
            RejectionOrigin::Rowmill => remove_backticked_values(line, &values, is_field_name),
            RejectionOrigin::Sink => remove_row_data(
                &remove_quoted_span(line, &is_field_name),
                &HashSet::default(),
                &is_field_name,
            ),
            RejectionOrigin::UserPlugin => {
                remove_row_data(line, &collect_data_words(line, &values), is_field_name)
            }
        }
    }
}

/// Replaces the text from the first backtick to the last. A value may contain a backtick, so they cannot be paired.
fn replace_backticked_span(reason: &str, replacement: &str) -> String {
    let Some((start, rest)) = reason.split_once('`') else { return reason.to_owned() };
    let end = rest.rsplit_once('`').map_or("", |(_, end)| end);
    format!("{start}`{replacement}`{end}")
}

/// Replaces by `…` each span between backticks that contains one of `values`.
fn remove_backticked_values(line: &str, values: &[String], is_field_name: impl Fn(&str) -> bool) -> String {
    let contains_value = |span: &str| {
        values.iter().any(|value| value.len() > 1 && span.to_lowercase().contains(&value.to_lowercase()))
    };
    let mut spans = Vec::new();
    for (index, span) in line.split('`').enumerate() {
        let is_in_backticks = index % 2 == 1;
        let is_data = is_in_backticks && !is_field_name(span) && contains_value(span);
        spans.push(if is_data { "…" } else { span });
    }
    spans.join("`")
}

/// Removes the text from the first quote to the last, except field names. A value may contain a quote, so
/// quotes cannot be paired.
fn remove_quoted_span(line: &str, is_field_name: impl Fn(&str) -> bool) -> String {
    let (Some(first), Some(last)) = (line.find(QUOTES), line.rfind(QUOTES)) else { return line.to_owned() };
    let may_be_truncated = line.len() >= MAX_SUMMARY_BYTES - char::MAX.len_utf8();
    if first == last || may_be_truncated {
        return format!("{}…", &line[..first]);
    }
    let names: Vec<&str> = line[first..last].split(QUOTES).filter(|word| is_field_name(word)).collect();
    let replacement = if names.is_empty() { "…".to_owned() } else { names.join(" ") };
    format!("{}'{replacement}'{}", &line[..first], &line[last + 1..])
}

/// Returns the lowercase words of those `values` that are short, look like JSON, or are quoted in `line`.
fn collect_data_words(line: &str, values: &[String]) -> HashSet<String> {
    let line_words: Vec<&str> = split_words(line).collect();
    let is_quoted =
        |value: &str| line_words.windows(MIN_QUOTED_WORDS).any(|words| value.contains(&words.join(" ")));
    let mut data_words = HashSet::default();
    for value in values {
        let is_short = split_words(value).nth(MAX_WORDS_OF_SHORT_VALUE).is_none();
        if is_short || value.starts_with(['{', '[']) || is_quoted(value) {
            data_words.extend(split_words(value).map(str::to_lowercase));
        }
    }
    data_words
}

/// Replaces by `…` the words that are among `data_words`, are in quotes or brackets, or have a digit.
fn remove_row_data(line: &str, data_words: &HashSet<String>, is_field_name: impl Fn(&str) -> bool) -> String {
    let mut summary = String::new();
    let mut closing_delimiter = None;
    for (word, separator) in split_tokens(line) {
        let is_data = closing_delimiter.is_some()
            || word.contains(char::is_numeric)
            || (word.len() >= MIN_REDACTED_BYTES && data_words.contains(&word.to_lowercase()));
        let trimmed_summary =
            summary.trim_end_matches(|character| !is_word_character(character) && character != '…');
        if word.is_empty() || is_field_name(word) || !is_data {
            summary += word;
        } else if trimmed_summary.ends_with('…') {
            summary.truncate(trimmed_summary.len());
        } else {
            summary.push('…');
        }
        let delimiter = separator.chars().next();
        closing_delimiter = match delimiter {
            _ if closing_delimiter.is_some() => closing_delimiter.filter(|_| closing_delimiter != delimiter),
            Some('[') => Some(']'),
            Some('\'' | '"' | '`') if word.is_empty() => delimiter,
            _ => None,
        };
        if let Some(delimiter) = delimiter
            && (delimiter.is_ascii() || delimiter == '…')
        {
            summary.push(delimiter);
        }
    }
    summary
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Value;

    #[test]
    fn summary_names_fields_and_omits_values() {
        let mut row = Fields::default();
        row.set("s", Value::Text("very soon"));
        row.set("email", Value::Text("ann@example.com"));
        row.set("post", Value::Text("the record has no key to the field, and the sink rejected it"));
        let cases = [
            (
                RejectionOrigin::Sink,
                "failed to parse field [s] in document with id '1'. Preview of field's value: 'very so'",
                "failed to parse field [s] in document with id '…'",
            ),
            (
                RejectionOrigin::Sink,
                "Data too long for column 's' at row 12",
                "Data too long for column 's' at row …",
            ),
            (
                RejectionOrigin::UserPlugin,
                "p.wasm: the bad address ANN@Example.com\n  in apply",
                "p.wasm: the bad address …",
            ),
            (
                RejectionOrigin::Rowmill,
                "the record has no key; use `derive-key`",
                "the record has no key; use `derive-key`",
            ),
            (RejectionOrigin::Rowmill, "`logs-very soon` is no index name", "`…` is no index name"),
            (RejectionOrigin::Query, "the value `a`\nb` is too long", "the value `…` is too long"),
        ];
        for (author, reason, expected) in cases {
            let rejection = Rejection { reason: reason.to_owned(), origin: author };
            assert_eq!(rejection.summarize(std::slice::from_ref(&row), |name| name == "s"), expected);
        }
    }
}
