//! Binds literals.

use rowmill_core::record::DataType;
use sqlparser::ast::{self, Value};

use super::{Expression, Session, make_string};
use crate::error::{QueryError, QueryResult};
use crate::functions::temporal;
use crate::value::{Coercibility, Datum, Decimal, MAX_DECIMAL_PRECISION, MAX_DECIMAL_SCALE, SqlType};

impl Expression {
    pub(crate) fn from_integer(integer: i64) -> Self {
        let bytes = if integer.unsigned_abs() < 1_000_000_000 { 4 } else { 8 };
        Self::from_constant(Datum::Int(integer), SqlType::integer(bytes))
    }

    pub(crate) fn from_text(text: &str, session: &Session) -> Self {
        Self::from_constant(Datum::from_text(text), session.make_text_type(text.chars().count() as u64))
    }

    pub(crate) fn null() -> Self {
        Self::from_constant(Datum::Null, SqlType::new(DataType::Unknown))
    }
}

pub(super) fn bind_literal(value: &Value, session: &Session) -> QueryResult<Expression> {
    match value {
        Value::Null => Ok(Expression::null()),
        Value::Boolean(flag) => Ok(Expression::from_constant(Datum::from_bool(*flag), SqlType::boolean())),
        Value::Number(digits, _) => bind_number(digits),
        Value::SingleQuotedString(text) => Ok(Expression::from_text(text, session)),
        Value::HexStringLiteral(digits) if let Ok(bytes) = hex::decode(digits) => {
            let binary_type = SqlType::binary(bytes.len() as u64, Coercibility::Literal);
            Ok(Expression::from_constant(
                Datum::Bytes(bytes.into()),
                SqlType { is_hex_literal: true, ..binary_type },
            ))
        }
        _ => Err(QueryError::new(format!("the literal {value} is not supported"))),
    }
}

pub(super) fn bind_number(digits: &str) -> QueryResult<Expression> {
    if let Ok(integer) = digits.parse() {
        return Ok(Expression::from_integer(integer));
    }
    if let Ok(integer) = digits.parse() {
        return Ok(Expression::from_constant(Datum::Uint(integer), SqlType::unsigned(8)));
    }
    if digits.contains(['e', 'E']) {
        return match digits.parse::<f64>() {
            Ok(number) if number.is_finite() => {
                Ok(Expression::from_constant(Datum::Double(number), SqlType::double(None)))
            }
            _ => Err(QueryError::new(format!("the number {digits} is out of range for DOUBLE"))),
        };
    }
    let get_precision = |number: &Decimal| number.count_integer_digits().max(1) + number.get_scale();
    match Decimal::parse(digits) {
        Some(number) if get_precision(&number) <= MAX_DECIMAL_PRECISION && number.get_scale() <= MAX_DECIMAL_SCALE => {
            let decimal_type = SqlType::decimal(get_precision(&number), number.get_scale());
            Ok(Expression::from_constant(Datum::Decimal(number), decimal_type))
        }
        _ => Err(QueryError::new(format!(
            "the number has more than {MAX_DECIMAL_PRECISION} digits, or more than {MAX_DECIMAL_SCALE} after the point"
        ))
        .with_fix("round it, or append `e0` to make it a DOUBLE")),
    }
}

/// Binds a literal such as `_utf8mb4'text'`, whose bytes are read in the character set of `introducer`.
pub(super) fn bind_introduced_literal(
    introducer: &str,
    literal: Expression,
    session: &Session,
) -> QueryResult<Expression> {
    let charset = introducer.trim_start_matches('_');
    let bytes = literal.get_constant().map(Datum::to_bytes).unwrap_or_default();
    let binary_type = SqlType::binary(bytes.len() as u64, Coercibility::Literal);
    let binary = Expression::from_constant(Datum::Bytes(bytes.as_ref().into()), binary_type);
    if charset.eq_ignore_ascii_case("binary") {
        return Ok(binary);
    }
    let text_type = SqlType::text(0, session.find_charset_properties(charset)?, Coercibility::Literal);
    match make_string(binary, &text_type, session)?.get_constant() {
        Some(text) => {
            let length = text.to_text().chars().count() as u64;
            Ok(Expression::from_constant(text.clone(), text_type.with_length(length)))
        }
        None => Err(QueryError::new(format!(
            "the literal after {introducer} cannot be read in that character set"
        ))
        .with_fix("write the text without an introducer")),
    }
}

pub(super) fn bind_temporal_literal(literal: &ast::TypedString) -> QueryResult<Expression> {
    let data_type = match literal.data_type {
        ast::DataType::Date => DataType::Date,
        ast::DataType::Time(..) => DataType::Time { digits: 0 },
        _ => DataType::DateTime { digits: 0 },
    };
    match &literal.value.value {
        Value::SingleQuotedString(text) => temporal::make_literal(data_type, text),
        _ => Err(QueryError::new(format!("syntax error: expected a string after {}", literal.data_type))),
    }
}
