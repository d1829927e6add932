//! Parses the calls that have keywords among their arguments, and rewrites them as plain calls. A unit becomes a
//! string argument: `a + INTERVAL 1 DAY` is `DATE_ADD(a, 1, 'DAY')`.

use sqlparser::ast::{
    CastKind, DataType, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentList,
    FunctionArguments, Ident, ObjectName, TypeModifier, Value,
};
use sqlparser::tokenizer::{Span, Token};

use super::dialect::ExpressionParser;
use super::operators::Precedence;
use crate::error::{QueryError, QueryResult};

const SIMPLE_UNITS: [&str; 9] =
    ["MICROSECOND", "SECOND", "MINUTE", "HOUR", "DAY", "WEEK", "MONTH", "QUARTER", "YEAR"];
const COMPOUND_UNITS: [&str; 11] = [
    "SECOND_MICROSECOND",
    "MINUTE_MICROSECOND",
    "MINUTE_SECOND",
    "HOUR_MICROSECOND",
    "HOUR_SECOND",
    "HOUR_MINUTE",
    "DAY_MICROSECOND",
    "DAY_SECOND",
    "DAY_MINUTE",
    "DAY_HOUR",
    "YEAR_MONTH",
];

pub(super) fn make_call(name: &str, span: Span, arguments: Vec<Expr>) -> Expr {
    let args =
        arguments.into_iter().map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))).collect();
    Expr::Function(Function {
        name: ObjectName::from(vec![Ident::with_span(span, name)]),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList {
            duplicate_treatment: None,
            args,
            clauses: Vec::new(),
        }),
        within_group: Vec::new(),
        filter: None,
        null_treatment: None,
        over: None,
    })
}

/// Builds a cast. Every target type is a `DataType::Custom` with an upper-case name and numeric parameters.
pub(super) fn make_cast(operand: Expr, type_name: &str, parameters: Vec<TypeModifier>) -> Expr {
    let data_type = DataType::Custom(ObjectName::from(vec![Ident::new(type_name)]), parameters);
    Expr::Cast { kind: CastKind::Cast, expr: Box::new(operand), data_type, format: None }
}

fn make_charset_conversion(operand: Expr, charset: Ident) -> Expr {
    Expr::Convert {
        is_try: false,
        expr: Box::new(operand),
        data_type: None,
        charset: Some(ObjectName::from(vec![charset])),
        target_before_value: false,
        styles: Vec::new(),
    }
}

fn make_string(text: &str, span: Span) -> Expr {
    Expr::Value(Value::SingleQuotedString(text.to_owned()).with_span(span))
}

impl ExpressionParser<'_, '_> {
    /// Parses the call of `name`, which is the next token. Returns `None` if its arguments have no special syntax.
    pub fn parse_special_call(&mut self, name: &str) -> QueryResult<Option<Expr>> {
        let parse_arguments: fn(&mut Self, &str, Span) -> QueryResult<Expr> = match name {
            "CAST" | "CONVERT" => Self::parse_cast,
            "CHAR" => Self::parse_char,
            "DATE_ADD" | "DATE_SUB" | "ADDDATE" | "SUBDATE" => Self::parse_date_arithmetic,
            "EXTRACT" | "TIMESTAMPADD" | "TIMESTAMPDIFF" | "GET_FORMAT" => Self::parse_unit_call,
            "JSON_OBJECT" | "JSON_OBJECTAGG" => Self::parse_members,
            "POSITION" => Self::parse_position,
            "SUBSTRING" | "SUBSTR" | "MID" => Self::parse_substring,
            "TRIM" => Self::parse_trim,
            _ => return Ok(None),
        };
        let span = self.parser.next_token().span;
        self.expect_token(&Token::LParen)?;
        let call = parse_arguments(self, name, span)?;
        self.expect_token(&Token::RParen)?;
        Ok(Some(call))
    }

    fn parse_cast(&mut self, name: &str, _span: Span) -> QueryResult<Expr> {
        let operand = self.parse_expression()?;
        if name == "CAST" {
            self.expect_word("AS")?;
        } else if self.consume_word("USING") {
            return Ok(make_charset_conversion(operand, self.parse_name()?));
        } else {
            self.expect_token(&Token::Comma)?;
        }
        let type_name = self.parse_name()?.value.to_ascii_uppercase();
        match type_name.as_str() {
            "SIGNED" | "UNSIGNED" => self.consume_any_word(&["INTEGER", "INT"]),
            "DOUBLE" => self.consume_any_word(&["PRECISION"]),
            _ => None,
        };
        let parameters = self.parse_type_parameters()?;
        let has_charset = type_name == "CHAR"
            && (self.consume_word("CHARSET") || (self.consume_word("CHARACTER") && self.consume_word("SET")));
        if !has_charset {
            return Ok(make_cast(operand, &type_name, parameters));
        }
        let charset = self.parse_name()?;
        if charset.value.eq_ignore_ascii_case("binary") {
            return Ok(make_cast(operand, "BINARY", parameters));
        }
        let converted = make_charset_conversion(operand, charset.clone());
        if parameters.is_empty() {
            return Ok(converted);
        }
        Ok(make_charset_conversion(make_cast(converted, "CHAR", parameters), charset))
    }

    fn parse_type_parameters(&mut self) -> QueryResult<Vec<TypeModifier>> {
        let mut parameters = Vec::new();
        if !self.parser.consume_token(&Token::LParen) {
            return Ok(parameters);
        }
        while parameters.is_empty() || self.parser.consume_token(&Token::Comma) {
            let Token::Number(digits, _) = &self.peek(0).token else {
                return Err(self.make_syntax_error("a number"));
            };
            parameters.push(TypeModifier::Number(digits.clone(), false));
            self.parser.advance_token();
        }
        self.expect_token(&Token::RParen)?;
        Ok(parameters)
    }

    fn parse_char(&mut self, name: &str, span: Span) -> QueryResult<Expr> {
        let call = make_call(name, span, self.parse_list()?);
        Ok(if self.consume_word("USING") { make_charset_conversion(call, self.parse_name()?) } else { call })
    }

    /// Whether the next token starts `INTERVAL n unit`, as opposed to a call of the function `INTERVAL(n, ...)`.
    pub fn is_at_interval(&self) -> bool {
        let has_argument_list = || {
            self.peek(1).token == Token::LParen
                && self.peek(self.find_at_same_level(2, |token| *token == Token::Comma)).token == Token::Comma
                && !self.peek_word(2, "SELECT")
        };
        self.peek_word(0, "INTERVAL") && !has_argument_list()
    }

    fn parse_unit(&mut self, units: &[&'static str]) -> QueryResult<Expr> {
        let span = self.peek(0).span;
        let unit = units
            .iter()
            .find(|unit| self.consume_word(unit) || self.consume_word(&format!("SQL_TSI_{unit}")));
        match unit {
            Some(unit) => Ok(make_string(unit, span)),
            None => Err(self.make_syntax_error(&format!("one of {}", units.join(", ")))),
        }
    }

    fn parse_interval_unit(&mut self) -> QueryResult<Expr> {
        self.parse_unit(&[SIMPLE_UNITS.as_slice(), &COMPOUND_UNITS].concat())
    }

    /// Parses `INTERVAL n unit` as the call `name(date, n, unit)`.
    pub fn parse_interval_call(&mut self, name: &str, date: Expr) -> QueryResult<Expr> {
        let span = self.peek(0).span;
        self.expect_word("INTERVAL")?;
        Ok(make_call(name, span, vec![date, self.parse_expression()?, self.parse_interval_unit()?]))
    }

    /// Parses `INTERVAL n unit + date`.
    pub fn parse_leading_interval(&mut self) -> QueryResult<Expr> {
        let span = self.parser.next_token().span;
        let amount = self.parse_expression()?;
        let unit = self.parse_interval_unit()?;
        self.expect_token(&Token::Plus)?;
        let date = self.parse_above(Precedence::Unary)?;
        if self.peek_precedence().is_some_and(|precedence| precedence > Precedence::And) {
            return Err(QueryError::new("an operator after `INTERVAL n unit + date` is ambiguous")
                .with_fix("write `date + INTERVAL n unit`")
                .with_span(span));
        }
        Ok(make_call("DATE_ADD", span, vec![date, amount, unit]))
    }

    fn parse_date_arithmetic(&mut self, name: &str, span: Span) -> QueryResult<Expr> {
        let date = self.parse_expression()?;
        self.expect_token(&Token::Comma)?;
        let function_name = if name.contains("ADD") { "DATE_ADD" } else { "DATE_SUB" };
        if name == function_name || self.is_at_interval() {
            return self.parse_interval_call(function_name, date);
        }
        Ok(make_call(function_name, span, vec![date, self.parse_expression()?, make_string("DAY", span)]))
    }

    fn parse_unit_call(&mut self, name: &str, span: Span) -> QueryResult<Expr> {
        let unit = match name {
            "EXTRACT" => self.parse_interval_unit()?,
            "GET_FORMAT" => self.parse_unit(&["DATE", "TIME", "DATETIME", "TIMESTAMP"])?,
            _ => self.parse_unit(&SIMPLE_UNITS)?,
        };
        if name == "EXTRACT" {
            self.expect_word("FROM")?;
        } else {
            self.expect_token(&Token::Comma)?;
        }
        if name == "TIMESTAMPADD" {
            let amount = self.parse_expression()?;
            self.expect_token(&Token::Comma)?;
            return Ok(make_call("DATE_ADD", span, vec![self.parse_expression()?, amount, unit]));
        }
        let mut arguments = self.parse_list()?;
        arguments.insert(0, unit);
        Ok(make_call(name, span, arguments))
    }

    /// Parses `key, value` pairs, which may also be in standard SQL: `key : value` or `[KEY] key VALUE value`.
    fn parse_members(&mut self, name: &str, span: Span) -> QueryResult<Expr> {
        let mut arguments = Vec::new();
        while self.peek(0).token != Token::RParen {
            if !arguments.is_empty() {
                self.expect_token(&Token::Comma)?;
            }
            self.consume_word("KEY");
            arguments.push(self.parse_expression()?);
            if !(self.consume_word("VALUE") || self.parser.consume_token(&Token::Colon)) {
                self.expect_token(&Token::Comma)?;
            }
            arguments.push(self.parse_expression()?);
        }
        Ok(make_call(name, span, arguments))
    }

    fn parse_position(&mut self, _name: &str, span: Span) -> QueryResult<Expr> {
        let needle = self.parse_above(Precedence::Predicate)?;
        self.expect_word("IN")?;
        Ok(make_call("LOCATE", span, vec![needle, self.parse_expression()?]))
    }

    fn parse_substring(&mut self, name: &str, span: Span) -> QueryResult<Expr> {
        let mut arguments = self.parse_list()?;
        if arguments.len() == 1 {
            self.expect_word("FROM")?;
            arguments.push(self.parse_expression()?);
            arguments.extend(self.parse_expression_after("FOR")?);
        }
        Ok(make_call(name, span, arguments))
    }

    /// Parses `[side] [affix FROM] text` as `TRIM(text)`, or as
    /// `TRIM BOTH(text, affix)`, `TRIM LEADING(text, affix)` or `TRIM TRAILING(text, affix)`.
    fn parse_trim(&mut self, name: &str, span: Span) -> QueryResult<Expr> {
        let side = self.consume_any_word(&["BOTH", "LEADING", "TRAILING"]);
        let first = if side.is_some() && self.peek_word(0, "FROM") {
            make_string(" ", span)
        } else {
            self.parse_expression()?
        };
        if side.is_none() && !self.peek_word(0, "FROM") {
            return Ok(make_call(name, span, vec![first]));
        }
        self.expect_word("FROM")?;
        Ok(make_call(
            &format!("TRIM {}", side.unwrap_or("BOTH")),
            span,
            vec![self.parse_expression()?, first],
        ))
    }
}
