//! Parses literals, names, calls, CASE and parentheses.

use sqlparser::ast::helpers::attached_token::AttachedToken;
use sqlparser::ast::{
    CaseWhen, DataType, Expr, Ident, ObjectName, Query, TimezoneInfo, TypedString, Value, ValueWithSpan,
};
use sqlparser::tokenizer::Token;

use super::dialect::ExpressionParser;
use super::special_calls::make_call;
use crate::error::{QueryError, QueryResult};

/// Reserved words that cannot start an expression.
const CLAUSE_WORDS: &str = "ALL AND AS ASC BETWEEN BY CROSS DESC DISTINCT DIV ELSE FROM GROUP HAVING IN INNER INTO IS \
    JOIN LIKE LIMIT NOT ON OR ORDER SELECT THEN UNION USING WHEN WHERE WITH XOR";
/// Functions that are called without parentheses.
const NILADIC_FUNCTIONS: &str = "CURRENT_DATE CURRENT_TIME CURRENT_TIMESTAMP CURRENT_USER LOCALTIME LOCALTIMESTAMP \
    UTC_DATE UTC_TIME UTC_TIMESTAMP";

impl ExpressionParser<'_, '_> {
    pub fn parse_operand(&mut self) -> QueryResult<Expr> {
        let span = self.peek(0).span;
        match &self.peek(0).token {
            Token::Number(..) | Token::SingleQuotedString(_) | Token::HexStringLiteral(_) => {
                Ok(Expr::Value(self.parse_literal()?))
            }
            Token::LParen if self.is_at_subquery() => Ok(Expr::Subquery(self.parse_subquery()?)),
            Token::LParen => {
                let mut items = self.parse_parenthesized_list()?;
                Ok(if items.len() == 1 { Expr::Nested(Box::new(items.remove(0))) } else { Expr::Tuple(items) })
            }
            Token::Word(word) if word.quote_style.is_none() && self.peek(1).token != Token::Period => {
                let word = word.value.to_ascii_uppercase();
                self.parse_word(&word)
            }
            Token::Word(_) => self.parse_column_or_call(),
            Token::AtSign => Err(QueryError::new("a variable is not supported: its value is not part of any row")
                .with_fix("write the value as a literal; to number rows, use ROW_NUMBER() OVER (PARTITION BY ...)")
                .with_span(span)),
            Token::Question | Token::Colon => Err(QueryError::new("a parameter is not supported")
                .with_fix("write the value as a literal; remove a condition that selects changed rows, because rowmill follows every change")
                .with_span(span)),
            _ => Err(self.make_syntax_error("an expression")),
        }
    }

    fn parse_literal(&mut self) -> QueryResult<ValueWithSpan> {
        let span = self.peek(0).span;
        let mut value = match &self.peek(0).token {
            Token::Number(digits, _) => Value::Number(digits.clone(), false),
            Token::HexStringLiteral(digits) => Value::HexStringLiteral(digits.clone()),
            Token::SingleQuotedString(text) => Value::SingleQuotedString(text.clone()),
            _ if self.peek_word(0, "NULL") => Value::Null,
            _ if self.peek_word(0, "TRUE") => Value::Boolean(true),
            _ if self.peek_word(0, "FALSE") => Value::Boolean(false),
            _ => return Err(self.make_syntax_error("a literal")),
        };
        self.parser.advance_token();
        while let Value::SingleQuotedString(text) = &mut value
            && let Token::SingleQuotedString(continuation) = &self.peek(0).token
        {
            text.push_str(continuation);
            self.parser.advance_token();
        }
        Ok(value.with_span(span))
    }

    /// Parses the expression that starts with the next token, which is `word` in upper case.
    fn parse_word(&mut self, word: &str) -> QueryResult<Expr> {
        let is_before_parenthesis = self.peek(1).token == Token::LParen;
        let is_before_string =
            matches!(self.peek(1).token, Token::SingleQuotedString(_) | Token::HexStringLiteral(_));
        let is_in = |words: &str| words.split(' ').any(|candidate| candidate == word);
        match word {
            "NULL" | "TRUE" | "FALSE" => Ok(Expr::Value(self.parse_literal()?)),
            "CASE" => self.parse_case(),
            "INTERVAL" if self.is_at_interval() => self.parse_leading_interval(),
            "EXISTS" => {
                self.parser.advance_token();
                Ok(Expr::Exists { subquery: self.parse_subquery()?, negated: false })
            }
            "ROW" if is_before_parenthesis => {
                self.parser.advance_token();
                Ok(Expr::Tuple(self.parse_parenthesized_list()?))
            }
            "MATCH" => {
                Err(QueryError::new("MATCH is not supported: its score depends on every row of the table")
                    .with_fix("select the text and search it in the target, or use LIKE or REGEXP")
                    .with_span(self.peek(0).span))
            }
            "DATE" if is_before_string => self.parse_typed_string(DataType::Date),
            "TIME" if is_before_string => self.parse_typed_string(DataType::Time(None, TimezoneInfo::None)),
            "TIMESTAMP" if is_before_string => {
                self.parse_typed_string(DataType::Timestamp(None, TimezoneInfo::None))
            }
            _ if is_before_string && is_introducer(word) => {
                let prefix = self.parse_name()?;
                Ok(Expr::Prefixed { prefix, value: Box::new(Expr::Value(self.parse_literal()?)) })
            }
            _ if is_in(CLAUSE_WORDS) => Err(self.make_syntax_error("an expression")),
            _ if is_before_parenthesis => match self.parse_special_call(word)? {
                Some(call) => Ok(call),
                None => self.parse_column_or_call(),
            },
            _ if is_in(NILADIC_FUNCTIONS) => Ok(make_call(word, self.parser.next_token().span, Vec::new())),
            _ => self.parse_column_or_call(),
        }
    }

    fn parse_typed_string(&mut self, data_type: DataType) -> QueryResult<Expr> {
        self.parser.advance_token();
        Ok(Expr::TypedString(TypedString {
            data_type,
            value: self.parse_literal()?,
            uses_odbc_syntax: false,
        }))
    }

    /// Parses an identifier, or a string that names a character set or a collation.
    pub fn parse_name(&mut self) -> QueryResult<Ident> {
        let token = self.peek(0);
        let name = match &token.token {
            Token::Word(word) => word.to_ident(token.span),
            Token::SingleQuotedString(text) => Ident::with_span(token.span, text),
            _ => return Err(self.make_syntax_error("a name")),
        };
        self.parser.advance_token();
        Ok(name)
    }

    fn parse_column_or_call(&mut self) -> QueryResult<Expr> {
        let mut parts = vec![self.parse_name()?];
        while self.parser.consume_token(&Token::Period) {
            parts.push(self.parse_name()?);
        }
        if self.peek(0).token == Token::LParen {
            return self
                .parser
                .parse_function(ObjectName::from(parts))
                .map_err(|error| self.dialect.explain_error(&error));
        }
        Ok(if parts.len() == 1 { Expr::Identifier(parts.remove(0)) } else { Expr::CompoundIdentifier(parts) })
    }

    fn parse_case(&mut self) -> QueryResult<Expr> {
        let case_token = AttachedToken(self.parser.next_token());
        let operand = if self.peek_word(0, "WHEN") { None } else { Some(Box::new(self.parse_expression()?)) };
        let mut conditions = Vec::new();
        while conditions.is_empty() || self.peek_word(0, "WHEN") {
            self.expect_word("WHEN")?;
            let condition = self.parse_expression()?;
            self.expect_word("THEN")?;
            conditions.push(CaseWhen { condition, result: self.parse_expression()? });
        }
        let else_result = self.parse_expression_after("ELSE")?.map(Box::new);
        let end_token = AttachedToken(self.peek(0).clone());
        self.expect_word("END")?;
        Ok(Expr::Case { case_token, end_token, operand, conditions, else_result })
    }

    /// Parses `word` and an expression, if `word` is next.
    pub fn parse_expression_after(&mut self, word: &str) -> QueryResult<Option<Expr>> {
        self.consume_word(word).then(|| self.parse_expression()).transpose()
    }

    pub fn parse_list(&mut self) -> QueryResult<Vec<Expr>> {
        let mut items = vec![self.parse_expression()?];
        while self.parser.consume_token(&Token::Comma) {
            items.push(self.parse_expression()?);
        }
        Ok(items)
    }

    pub fn parse_parenthesized_list(&mut self) -> QueryResult<Vec<Expr>> {
        self.expect_token(&Token::LParen)?;
        let items = self.parse_list()?;
        self.expect_token(&Token::RParen)?;
        Ok(items)
    }

    pub fn parse_subquery(&mut self) -> QueryResult<Box<Query>> {
        self.expect_token(&Token::LParen)?;
        let query = self.parser.parse_query().map_err(|error| self.dialect.explain_error(&error))?;
        self.expect_token(&Token::RParen)?;
        Ok(query)
    }

    /// Whether the next token is a parenthesis around a query. In `((SELECT 1) + 1)`, the first one is not.
    pub fn is_at_subquery(&self) -> bool {
        let opening_count = (0..).take_while(|&offset| self.peek(offset).token == Token::LParen).count();
        if opening_count == 0
            || !(self.peek_word(opening_count, "SELECT") || self.peek_word(opening_count, "WITH"))
        {
            return false;
        }
        let mut offset = opening_count;
        for _ in 1..opening_count {
            offset = self.find_at_same_level(offset, |_| false) + 1;
            let continues_query = self.peek(offset).token == Token::RParen
                || ["UNION", "INTERSECT", "EXCEPT", "ORDER", "LIMIT"]
                    .iter()
                    .any(|word| self.peek_word(offset, word));
            if !continues_query {
                return false;
            }
        }
        true
    }

    /// Returns the offset of the first token from `start` that satisfies `predicate` outside nested parentheses, or
    /// that ends the enclosing parentheses or the query.
    pub fn find_at_same_level(&self, start: usize, predicate: impl Fn(&Token) -> bool) -> usize {
        let mut depth = 0_usize;
        let mut offset = start;
        loop {
            match &self.peek(offset).token {
                Token::EOF => return offset,
                token if depth == 0 && (*token == Token::RParen || predicate(token)) => return offset,
                Token::LParen => depth += 1,
                Token::RParen => depth -= 1,
                _ => {}
            }
            offset += 1;
        }
    }
}

/// Whether `word` is an underscore and a character set, as opposed to a column such as `_id` before its alias.
fn is_introducer(word: &str) -> bool {
    word == "_BINARY"
        || word.strip_prefix('_').and_then(crate::expression::get_default_collation_name).is_some()
}
