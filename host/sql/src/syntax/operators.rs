//! Parses operators with MySQL's precedence.

use sqlparser::ast::{BinaryOperator, Expr, InTarget, MemberOf, ObjectName, UnaryOperator};
use sqlparser::tokenizer::Token;

use super::MAX_NESTING_DEPTH;
use super::dialect::{ExpressionParser, make_nesting_error};
use super::special_calls::make_cast;
use crate::error::{QueryError, QueryResult};

/// A later level binds more tightly.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Precedence {
    Lowest,
    Or,
    Xor,
    And,
    Comparison,
    Predicate,
    BitOr,
    BitAnd,
    Shift,
    Sum,
    Product,
    BitXor,
    Unary,
    Postfix,
}

const PREDICATE_WORDS: [&str; 6] = ["IN", "BETWEEN", "LIKE", "REGEXP", "RLIKE", "MEMBER"];

impl ExpressionParser<'_, '_> {
    pub fn parse_expression(&mut self) -> QueryResult<Expr> {
        self.parse_above(Precedence::Lowest)
    }

    /// Parses an expression whose operators bind more tightly than `minimum`, and limits its height.
    pub fn parse_above(&mut self, minimum: Precedence) -> QueryResult<Expr> {
        let outer_depth = self.dialect.depth.get();
        if outer_depth >= MAX_NESTING_DEPTH {
            return Err(make_nesting_error().with_span(self.peek(0).span));
        }
        self.dialect.depth.set(outer_depth + 1);
        let sibling_height = self.dialect.operand_height.replace(0);
        let mut expression = self.parse_unary(minimum)?;
        self.add_height(1)?;
        while let Some(precedence) = self.peek_precedence().filter(|precedence| *precedence > minimum) {
            expression = self.parse_operator(expression, precedence)?;
            self.add_height(1)?;
        }
        self.dialect.operand_height.update(|height| height.max(sibling_height));
        self.dialect.depth.set(outer_depth);
        Ok(expression)
    }

    fn add_height(&self, level_count: usize) -> QueryResult<()> {
        self.dialect.operand_height.update(|height| height + level_count);
        if self.dialect.operand_height.get() > MAX_NESTING_DEPTH {
            return Err(make_nesting_error().with_span(self.parser.get_current_token().span));
        }
        Ok(())
    }

    fn parse_unary(&mut self, minimum: Precedence) -> QueryResult<Expr> {
        let (op, operand_precedence) = match self.peek(0).token {
            Token::Plus => (UnaryOperator::Plus, Precedence::Unary),
            Token::Minus => (UnaryOperator::Minus, Precedence::Unary),
            Token::Tilde => (UnaryOperator::BitwiseNot, Precedence::Unary),
            Token::ExclamationMark => (UnaryOperator::Not, Precedence::Unary),
            _ if minimum <= Precedence::And && self.peek_word(0, "NOT") => {
                (UnaryOperator::Not, Precedence::And)
            }
            _ if self.peek_word(0, "BINARY") => {
                self.parser.advance_token();
                return Ok(make_cast(self.parse_above(Precedence::Unary)?, "BINARY", Vec::new()));
            }
            _ => return self.parse_operand(),
        };
        self.parser.advance_token();
        Ok(match (op, self.parse_above(operand_precedence)?) {
            (UnaryOperator::Not, Expr::Exists { subquery, negated }) => {
                Expr::Exists { subquery, negated: !negated }
            }
            (op, operand) => Expr::UnaryOp { op, expr: Box::new(operand) },
        })
    }

    fn peek_binary_operator(&self) -> Option<(BinaryOperator, Precedence)> {
        Some(match &self.peek(0).token {
            Token::StringConcat => (BinaryOperator::Or, Precedence::Or),
            Token::Overlap => (BinaryOperator::And, Precedence::And),
            Token::Eq => (BinaryOperator::Eq, Precedence::Comparison),
            Token::Neq => (BinaryOperator::NotEq, Precedence::Comparison),
            Token::Lt => (BinaryOperator::Lt, Precedence::Comparison),
            Token::LtEq => (BinaryOperator::LtEq, Precedence::Comparison),
            Token::Gt => (BinaryOperator::Gt, Precedence::Comparison),
            Token::GtEq => (BinaryOperator::GtEq, Precedence::Comparison),
            Token::Spaceship => (BinaryOperator::Spaceship, Precedence::Comparison),
            Token::Pipe => (BinaryOperator::BitwiseOr, Precedence::BitOr),
            Token::Ampersand => (BinaryOperator::BitwiseAnd, Precedence::BitAnd),
            Token::ShiftLeft => (BinaryOperator::PGBitwiseShiftLeft, Precedence::Shift),
            Token::ShiftRight => (BinaryOperator::PGBitwiseShiftRight, Precedence::Shift),
            Token::Plus => (BinaryOperator::Plus, Precedence::Sum),
            Token::Minus => (BinaryOperator::Minus, Precedence::Sum),
            Token::Mul => (BinaryOperator::Multiply, Precedence::Product),
            Token::Div => (BinaryOperator::Divide, Precedence::Product),
            Token::Mod => (BinaryOperator::Modulo, Precedence::Product),
            Token::Caret => (BinaryOperator::BitwiseXor, Precedence::BitXor),
            Token::Arrow => (BinaryOperator::Arrow, Precedence::Postfix),
            Token::LongArrow => (BinaryOperator::LongArrow, Precedence::Postfix),
            _ if self.peek_word(0, "OR") => (BinaryOperator::Or, Precedence::Or),
            _ if self.peek_word(0, "XOR") => (BinaryOperator::Xor, Precedence::Xor),
            _ if self.peek_word(0, "AND") => (BinaryOperator::And, Precedence::And),
            _ if self.peek_word(0, "DIV") => (BinaryOperator::MyIntegerDivide, Precedence::Product),
            _ if self.peek_word(0, "MOD") => (BinaryOperator::Modulo, Precedence::Product),
            _ => return None,
        })
    }

    /// Returns the precedence of the next token, if it is an operator.
    pub fn peek_precedence(&self) -> Option<Precedence> {
        if let Some((_, precedence)) = self.peek_binary_operator() {
            return Some(precedence);
        }
        if self.peek_word(0, "IS") {
            return Some(Precedence::Comparison);
        }
        if self.peek_word(0, "COLLATE") {
            return Some(Precedence::Postfix);
        }
        // MEMBER is not reserved, so without OF it is an alias.
        if self.peek_word(0, "MEMBER") && !self.peek_word(1, "OF") {
            return None;
        }
        let offset = usize::from(self.peek_word(0, "NOT"));
        PREDICATE_WORDS.iter().any(|word| self.peek_word(offset, word)).then_some(Precedence::Predicate)
    }

    fn parse_operator(&mut self, left: Expr, precedence: Precedence) -> QueryResult<Expr> {
        let Some((op, _)) = self.peek_binary_operator() else {
            if self.consume_word("IS") {
                return self.parse_is_test(Box::new(left));
            }
            if self.consume_word("COLLATE") {
                let collation = ObjectName::from(vec![self.parse_name()?]);
                return Ok(Expr::Collate { expr: Box::new(left), collation });
            }
            return self.parse_predicate(Box::new(left));
        };
        if matches!(op, BinaryOperator::And | BinaryOperator::Or) {
            return self.parse_chain(left, &op, precedence);
        }
        self.parser.advance_token();
        if precedence == Precedence::Sum && self.is_at_interval() {
            let name = if op == BinaryOperator::Plus { "DATE_ADD" } else { "DATE_SUB" };
            return self.parse_interval_call(name, left);
        }
        let left = Box::new(left);
        if precedence == Precedence::Comparison
            && self.peek(1).token == Token::LParen
            && let Some(quantifier) = self.consume_any_word(&["ALL", "ANY", "SOME"])
        {
            let right = Box::new(Expr::Subquery(self.parse_subquery()?));
            return Ok(match quantifier {
                "ALL" => Expr::AllOp { left, compare_op: op, right },
                _ => Expr::AnyOp { left, compare_op: op, right, is_some: quantifier == "SOME" },
            });
        }
        Ok(Expr::BinaryOp { left, op, right: Box::new(self.parse_above(precedence)?) })
    }

    /// Parses a chain of AND or of OR as a balanced tree, so that its length is not limited.
    fn parse_chain(&mut self, first: Expr, op: &BinaryOperator, precedence: Precedence) -> QueryResult<Expr> {
        let mut operands = vec![first];
        while self.peek_precedence() == Some(precedence) {
            self.parser.advance_token();
            operands.push(self.parse_above(precedence)?);
        }
        self.add_height(operands.len().ilog2() as usize)?;
        Ok(build_balanced_tree(operands, op))
    }

    fn parse_is_test(&mut self, operand: Box<Expr>) -> QueryResult<Expr> {
        let is_negated = self.consume_word("NOT");
        if self.peek_word(0, "DISTINCT") {
            return Err(QueryError::new("MySQL has no IS DISTINCT FROM")
                .with_fix("use `a <=> b` for IS NOT DISTINCT FROM, and `NOT a <=> b` for IS DISTINCT FROM")
                .with_span(self.peek(0).span));
        }
        match (self.consume_any_word(&["NULL", "UNKNOWN", "TRUE", "FALSE"]), is_negated) {
            (Some("TRUE"), false) => Ok(Expr::IsTrue(operand)),
            (Some("TRUE"), true) => Ok(Expr::IsNotTrue(operand)),
            (Some("FALSE"), false) => Ok(Expr::IsFalse(operand)),
            (Some("FALSE"), true) => Ok(Expr::IsNotFalse(operand)),
            (Some(_), false) => Ok(Expr::IsNull(operand)),
            (Some(_), true) => Ok(Expr::IsNotNull(operand)),
            (None, _) => Err(self.make_syntax_error("NULL, TRUE, FALSE or UNKNOWN")),
        }
    }

    fn parse_predicate(&mut self, expr: Box<Expr>) -> QueryResult<Expr> {
        let negated = self.consume_word("NOT");
        match self.consume_any_word(&PREDICATE_WORDS) {
            Some("IN") => {
                let target = if self.is_at_subquery() {
                    InTarget::Subquery(self.parse_subquery()?)
                } else {
                    InTarget::List(self.parse_parenthesized_list()?)
                };
                Ok(Expr::In { expr, target, negated, global: false })
            }
            Some("BETWEEN") => {
                let low = Box::new(self.parse_above(Precedence::Predicate)?);
                self.expect_word("AND")?;
                let high = Box::new(self.parse_above(Precedence::Comparison)?);
                Ok(Expr::Between { expr, negated, low, high })
            }
            Some("LIKE") => {
                let pattern = Box::new(self.parse_above(Precedence::Predicate)?);
                let mut escape_char = None;
                if self.consume_word("ESCAPE") {
                    escape_char = Some(Box::new(self.parse_above(Precedence::Predicate)?));
                }
                Ok(Expr::Like { negated, any: false, expr, pattern, escape_char })
            }
            Some("REGEXP" | "RLIKE") => {
                let pattern = Box::new(self.parse_above(Precedence::Predicate)?);
                Ok(Expr::RLike { negated, expr, pattern, regexp: true })
            }
            _ if negated => Err(self.make_syntax_error("IN, BETWEEN, LIKE or REGEXP after NOT")),
            _ => {
                self.expect_word("OF")?;
                Ok(Expr::MemberOf(MemberOf { value: expr, array: Box::new(self.parse_operand()?) }))
            }
        }
    }
}

/// Joins `operands`, which must not be empty, in their order.
fn build_balanced_tree(mut operands: Vec<Expr>, op: &BinaryOperator) -> Expr {
    if operands.len() == 1 {
        return operands.remove(0);
    }
    let second_half = operands.split_off(operands.len().div_ceil(2));
    Expr::BinaryOp {
        left: Box::new(build_balanced_tree(operands, op)),
        op: op.clone(),
        right: Box::new(build_balanced_tree(second_half, op)),
    }
}
