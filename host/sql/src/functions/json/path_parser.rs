//! Parses JSON paths, at bind time if they are constant.

use std::borrow::Cow;

use anyhow::{Context, ensure};
use compact_str::CompactString;
use rowmill_core::record::{Value, format_value};

use super::path::{ArrayIndex, JsonPath, Leg};
use crate::error::{EvaluationResult, QueryError, QueryResult};
use crate::expression::Expression;
use crate::value::{Datum, parse_json_string};

/// Whether a function accepts paths with `*`, `**` or a range.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wildcards {
    Allowed,
    Forbidden,
}

/// An argument that is a path.
pub(super) struct PathArgument {
    pub constant: Option<JsonPath>,
    wildcards: Wildcards,
}

impl PathArgument {
    pub fn new(argument: &Expression, wildcards: Wildcards) -> QueryResult<Self> {
        let constant = argument.get_constant().filter(|value| !value.is_null());
        let constant = constant.map(|value| parse_path(&value.to_text(), wildcards)).transpose();
        Ok(Self { constant: constant.map_err(|error| QueryError::new(error.to_string()))?, wildcards })
    }

    pub fn from_arguments(arguments: &[Expression], wildcards: Wildcards) -> QueryResult<Vec<Self>> {
        arguments.iter().map(|argument| Self::new(argument, wildcards)).collect()
    }

    /// Returns the path, given the argument's `value`.
    pub fn get_path(&self, value: &Datum) -> EvaluationResult<Cow<'_, JsonPath>> {
        match &self.constant {
            Some(path) => Ok(Cow::Borrowed(path)),
            None => parse_path(&value.to_text(), self.wildcards).map(Cow::Owned),
        }
    }
}

fn parse_path(text: &str, wildcards: Wildcards) -> EvaluationResult<JsonPath> {
    let quote_path = || format!("`{}`", format_value(Value::Text(text)));
    let legs = PathParser { rest: text }.parse_legs().with_context(|| {
        format!(
            "{} is not a valid JSON path; write it like $.name[0], with double quotes around a key that is not \
             an identifier",
            quote_path()
        )
    })?;
    let path = JsonPath { legs };
    ensure!(
        wildcards == Wildcards::Allowed || !path.can_match_many(),
        "the JSON path {} has a wildcard or a range, but this function requires a path to one value",
        quote_path()
    );
    Ok(path)
}

/// Each method returns `None` for invalid syntax.
struct PathParser<'a> {
    rest: &'a str,
}

impl PathParser<'_> {
    /// Consumes whitespace, and `token` if it follows.
    fn consume_token(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_ascii_start();
        let Some(rest) = self.rest.strip_prefix(token) else { return false };
        self.rest = rest;
        true
    }

    fn expect_token(&mut self, token: &str) -> Option<()> {
        self.consume_token(token).then_some(())
    }

    fn parse_legs(&mut self) -> Option<Vec<Leg>> {
        self.expect_token("$")?;
        let mut legs = Vec::new();
        while !self.rest.trim_ascii_start().is_empty() {
            if self.consume_token(".") {
                legs.push(if self.consume_token("*") {
                    Leg::AllMembers
                } else {
                    Leg::Member(self.parse_key()?)
                });
            } else if self.consume_token("[") {
                legs.push(self.parse_subscript()?);
                self.expect_token("]")?;
            } else if self.consume_token("**") && !self.rest.starts_with('*') {
                legs.push(Leg::Descendants);
            } else {
                return None;
            }
        }
        (legs.last() != Some(&Leg::Descendants)).then_some(legs)
    }

    fn parse_key(&mut self) -> Option<CompactString> {
        if let Some((key, length)) = parse_json_string(self.rest) {
            self.rest = &self.rest[length..];
            return Some(key);
        }
        let is_identifier_part =
            |character: char| character.is_alphanumeric() || matches!(character, '_' | '$');
        let length = self.rest.find(|character| !is_identifier_part(character)).unwrap_or(self.rest.len());
        let (key, rest) = self.rest.split_at(length);
        self.rest = rest;
        key.starts_with(|first: char| !first.is_numeric()).then(|| key.into())
    }

    fn parse_subscript(&mut self) -> Option<Leg> {
        if self.consume_token("*") {
            return Some(Leg::AllElements);
        }
        let first = self.parse_index()?;
        let starts_with_space = |text: &str| text.starts_with(|first: char| first.is_ascii_whitespace());
        if !(starts_with_space(self.rest) && self.consume_token("to")) {
            return Some(Leg::Element(first));
        }
        if !starts_with_space(self.rest) {
            return None;
        }
        match (first, self.parse_index()?) {
            (ArrayIndex::FromStart(start), ArrayIndex::FromStart(end)) if start > end => None,
            (ArrayIndex::FromLast(start), ArrayIndex::FromLast(end)) if start < end => None,
            (first, last) => Some(Leg::ElementRange(first, last)),
        }
    }

    fn parse_index(&mut self) -> Option<ArrayIndex> {
        if !self.consume_token("last") {
            return self.parse_integer().map(ArrayIndex::FromStart);
        }
        let Some(offset) = self.rest.trim_ascii_start().strip_prefix('-') else {
            return Some(ArrayIndex::FromLast(0));
        };
        self.rest = offset.trim_ascii_start();
        self.parse_integer().map(ArrayIndex::FromLast)
    }

    fn parse_integer(&mut self) -> Option<usize> {
        let (digits, rest) = self.rest.split_at(self.rest.bytes().take_while(u8::is_ascii_digit).count());
        self.rest = rest;
        digits.parse::<u32>().ok()?.try_into().ok()
    }
}
