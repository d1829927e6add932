//! Connects the expression parser to sqlparser's parser of clauses.

use std::any::TypeId;
use std::cell::{Cell, RefCell};

use sqlparser::ast::Expr;
use sqlparser::dialect::{Dialect, MySqlDialect};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan};

use super::MAX_NESTING_DEPTH;
use crate::error::{QueryError, QueryResult};

#[derive(Debug, Default)]
pub(super) struct QueryDialect {
    /// The number of expressions that enclose the current one.
    pub depth: Cell<usize>,
    /// The greatest height among the operands of the current expression, including those in subqueries.
    pub operand_height: Cell<usize>,
    /// The first error in an expression. sqlparser replaces an error when it backtracks.
    first_error: RefCell<Option<QueryError>>,
}

impl QueryDialect {
    /// Returns the cause of the failure that sqlparser reports as `error`.
    pub fn explain_error(&self, error: &ParserError) -> QueryError {
        if let Some(first_error) = self.first_error.take() {
            return first_error;
        }
        let (ParserError::ParserError(message) | ParserError::TokenizerError(message)) = error else {
            return make_nesting_error();
        };
        // sqlparser gives the position only in its message.
        let (description, position) = message.rsplit_once(" at Line: ").unwrap_or((message, ""));
        let (line, column) = position.split_once(", Column: ").unwrap_or_default();
        let location = Location::new(line.parse().unwrap_or(0), column.parse().unwrap_or(0));
        let description = description.replacen("Expected:", "expected", 1).replacen("found:", "found", 1);
        QueryError::new(format!("syntax error: {description}")).with_span(Span::new(location, location))
    }
}

pub(super) fn make_nesting_error() -> QueryError {
    QueryError::new(format!("the query is nested more than {MAX_NESTING_DEPTH} levels deep"))
        .with_fix("compute parts of the expression in a CTE")
}

impl Dialect for QueryDialect {
    fn dialect(&self) -> TypeId {
        TypeId::of::<MySqlDialect>()
    }

    /// Parses a whole expression, so that sqlparser finds no operator after it.
    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        let result = ExpressionParser { parser, dialect: self }.parse_expression();
        Some(result.map_err(|error| {
            self.first_error.borrow_mut().get_or_insert(error);
            // sqlparser does not backtrack after this error.
            ParserError::RecursionLimitExceeded
        }))
    }

    fn get_next_precedence(&self, _parser: &Parser) -> Option<Result<u8, ParserError>> {
        Some(Ok(0))
    }

    fn is_identifier_start(&self, character: char) -> bool {
        MySqlDialect {}.is_identifier_start(character)
    }

    fn is_identifier_part(&self, character: char) -> bool {
        MySqlDialect {}.is_identifier_part(character)
    }

    fn is_table_factor_alias(&self, is_explicit: bool, keyword: &Keyword, parser: &mut Parser) -> bool {
        MySqlDialect {}.is_table_factor_alias(is_explicit, keyword, parser)
    }

    fn supports_string_literal_table_alias(&self, _is_explicit: bool) -> bool {
        false
    }

    fn supports_limit_comma(&self) -> bool {
        true
    }

    fn supports_table_hints(&self) -> bool {
        true
    }

    fn supports_table_partitions(&self) -> bool {
        true
    }

    fn supports_select_modifiers(&self) -> bool {
        true
    }

    fn supports_cross_join_constraint(&self) -> bool {
        true
    }

    fn supports_group_by_with_modifier(&self) -> bool {
        true
    }

    fn supports_parens_around_table_factor(&self) -> bool {
        true
    }
}

/// Whether `token` is the unquoted word `expected`, in any case.
pub(super) fn is_word(token: &Token, expected: &str) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(expected))
}

/// Parses expressions from the tokens of sqlparser's parser, and calls that parser for subqueries.
pub(super) struct ExpressionParser<'a, 'b> {
    pub parser: &'a mut Parser<'b>,
    pub dialect: &'a QueryDialect,
}

impl ExpressionParser<'_, '_> {
    /// Returns the token that is `offset` tokens after the next one.
    pub fn peek(&self, offset: usize) -> &TokenWithSpan {
        self.parser.token_at(self.parser.index() + offset)
    }

    pub fn peek_word(&self, offset: usize, word: &str) -> bool {
        is_word(&self.peek(offset).token, word)
    }

    pub fn consume_word(&mut self, word: &str) -> bool {
        let is_found = self.peek_word(0, word);
        if is_found {
            self.parser.advance_token();
        }
        is_found
    }

    pub fn consume_any_word(&mut self, words: &[&'static str]) -> Option<&'static str> {
        words.iter().copied().find(|word| self.consume_word(word))
    }

    pub fn expect_word(&mut self, word: &str) -> QueryResult<()> {
        if self.consume_word(word) { Ok(()) } else { Err(self.make_syntax_error(word)) }
    }

    pub fn expect_token(&mut self, token: &Token) -> QueryResult<()> {
        if self.parser.consume_token(token) {
            Ok(())
        } else {
            Err(self.make_syntax_error(&format!("`{token}`")))
        }
    }

    pub fn make_syntax_error(&self, expected: &str) -> QueryError {
        let found = self.peek(0);
        if found.token == Token::EOF {
            return QueryError::new(format!("syntax error: expected {expected}, found the end of the query"))
                .with_span(self.parser.get_current_token().span);
        }
        QueryError::new(format!("syntax error: expected {expected}, found `{found}`")).with_span(found.span)
    }
}
