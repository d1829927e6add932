//! Parses JSON text.

use anyhow::{Error, anyhow, ensure};
use compact_str::CompactString;
use rowmill_core::record::{Value, write_text};

use super::json::MAX_DEPTH;
use super::json_text::format_json_double;
use super::{Decimal, Json};
use crate::error::EvaluationResult;

/// How a number is read that is not a 64-bit integer.
#[derive(Clone, Copy, PartialEq)]
enum NumberMode {
    /// As a double, like MySQL's parser.
    Double,
    /// As a decimal, unless it is the text of a double.
    Exact,
}

impl Json {
    /// Parses `text` as MySQL parses a string argument.
    pub fn parse(text: &str) -> EvaluationResult<Self> {
        Parser::parse_document(text, NumberMode::Double)
    }

    /// Converts the value of a record's JSON field. Its numbers keep every digit.
    pub fn from_value(value: Value<'_>) -> EvaluationResult<Self> {
        if let Value::Json(text) = value {
            return Parser::parse_document(text, NumberMode::Exact);
        }
        let mut text = Vec::new();
        write_text(value, &mut text);
        Parser::parse_document(std::str::from_utf8(&text)?, NumberMode::Exact)
    }
}

/// serde_json cannot replace this parser: it does not report the text of a number.
struct Parser<'a> {
    text: &'a str,
    offset: usize,
    number_mode: NumberMode,
}

impl<'a> Parser<'a> {
    fn parse_document(text: &'a str, number_mode: NumberMode) -> EvaluationResult<Json> {
        let mut parser = Self { text, offset: 0, number_mode };
        let document = parser.parse_value(0)?;
        parser.skip_whitespace();
        if parser.offset < text.len() {
            return Err(parser.make_error("the end of the text"));
        }
        Ok(document)
    }

    fn make_error(&self, expected: &str) -> Error {
        anyhow!("invalid JSON text: expected {expected} at byte {}", self.offset)
    }

    fn peek_byte(&self) -> Option<u8> {
        self.text.as_bytes().get(self.offset).copied()
    }

    /// Consumes `token` if the remaining text starts with it.
    #[inline]
    fn consume_token(&mut self, token: &str) -> bool {
        let is_match = self.text.as_bytes()[self.offset..].starts_with(token.as_bytes());
        if is_match {
            self.offset += token.len();
        }
        is_match
    }

    fn skip_whitespace(&mut self) {
        while matches!(self.peek_byte(), Some(b' ' | b'\t' | b'\n' | b'\r')) {
            self.offset += 1;
        }
    }

    fn parse_value(&mut self, parent_count: usize) -> EvaluationResult<Json> {
        self.skip_whitespace();
        match self.peek_byte() {
            Some(b'[') => {
                let elements = self.parse_list("]", parent_count, Self::parse_value)?;
                Ok(Json::from_elements(elements))
            }
            Some(b'{') => Ok(Json::from_members(self.parse_list("}", parent_count, Self::parse_member)?)),
            Some(b'"') => Ok(Json::Text(self.parse_string()?)),
            Some(b'-' | b'0'..=b'9') => self.parse_number(),
            _ if self.consume_token("null") => Ok(Json::Null),
            _ if self.consume_token("true") => Ok(Json::Bool(true)),
            _ if self.consume_token("false") => Ok(Json::Bool(false)),
            _ => Err(self.make_error("a value")),
        }
    }

    /// Parses an opening bracket, and the items up to `closing_bracket`.
    fn parse_list<T>(
        &mut self,
        closing_bracket: &str,
        parent_count: usize,
        parse_item: fn(&mut Self, usize) -> EvaluationResult<T>,
    ) -> EvaluationResult<Vec<T>> {
        ensure!(parent_count < MAX_DEPTH, "a JSON text is nested more than {MAX_DEPTH} levels deep");
        self.offset += 1;
        let mut items = Vec::new();
        loop {
            self.skip_whitespace();
            if self.consume_token(closing_bracket) {
                return Ok(items);
            }
            if !items.is_empty() && !self.consume_token(",") {
                return Err(self.make_error("a comma or a closing bracket"));
            }
            items.push(parse_item(self, parent_count + 1)?);
        }
    }

    fn parse_member(&mut self, parent_count: usize) -> EvaluationResult<(CompactString, Json)> {
        self.skip_whitespace();
        let key = self.parse_string()?;
        self.skip_whitespace();
        if !self.consume_token(":") {
            return Err(self.make_error("a colon"));
        }
        Ok((key, self.parse_value(parent_count)?))
    }

    fn parse_string(&mut self) -> EvaluationResult<CompactString> {
        let (text, length) =
            parse_json_string(&self.text[self.offset..]).ok_or_else(|| self.make_error("a valid string"))?;
        self.offset += length;
        Ok(text)
    }

    fn consume_digits(&mut self) -> EvaluationResult<()> {
        let start = self.offset;
        while matches!(self.peek_byte(), Some(b'0'..=b'9')) {
            self.offset += 1;
        }
        if self.offset == start { Err(self.make_error("a digit")) } else { Ok(()) }
    }

    fn parse_number(&mut self) -> EvaluationResult<Json> {
        let start = self.offset;
        self.consume_token("-");
        if !self.consume_token("0") {
            self.consume_digits()?;
        }
        if self.consume_token(".") {
            self.consume_digits()?;
        }
        let has_exponent = self.consume_token("e") || self.consume_token("E");
        if has_exponent {
            if !self.consume_token("+") {
                self.consume_token("-");
            }
            self.consume_digits()?;
        }
        let number = &self.text[start..self.offset];
        // MySQL's parser gives an integer the unsigned type from 2^32 on.
        if let Some(integer) = number.parse::<u64>().ok().filter(|&integer| integer > u32::MAX.into()) {
            return Ok(Json::Uint(integer));
        }
        if let Ok(integer) = number.parse() {
            return Ok(Json::Int(integer));
        }
        let double: f64 = number.parse()?;
        ensure!(
            double.is_finite(),
            "invalid JSON text: the number at byte {start} is too large for a double"
        );
        if self.number_mode == NumberMode::Exact
            && !has_exponent
            && format_json_double(double) != number
            && let Some(decimal) = Decimal::parse(number)
        {
            return Ok(Json::Decimal(decimal));
        }
        Ok(Json::Double(double))
    }
}

/// Parses the string literal at the start of `text`. Returns its value, and its length in bytes.
pub fn parse_json_string(text: &str) -> Option<(CompactString, usize)> {
    let content = text.strip_prefix('"')?;
    let length = content.bytes().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?;
    if content.as_bytes()[length] == b'"' {
        return Some((content[..length].into(), length + 2));
    }
    let mut strings = serde_json::Deserializer::from_str(text).into_iter::<String>();
    let value = strings.next()?.ok()?;
    Some((value.into(), strings.byte_offset()))
}
