//! The common type of the branches of UNION, CASE and COALESCE, and the conversion to it.

use std::sync::Arc;

use anyhow::{bail, ensure};
use rowmill_core::record::DataType;

use super::{
    Expression, Session, derive_string_type, make_decimal, make_double, make_number_source, make_stored,
    make_string,
};
use crate::error::{QueryError, QueryResult};
use crate::functions::{json, temporal};
use crate::value::{Datum, JsonShape, SqlType};

/// Returns the type that holds the values of all `types`.
pub fn unify_types(types: &[SqlType], session: &Session) -> QueryResult<SqlType> {
    if types.iter().any(|sql_type| sql_type.is_dynamic) {
        return Ok(SqlType::dynamic());
    }
    let types: Vec<&SqlType> = types.iter().filter(|sql_type| !sql_type.is_null()).collect();
    let widened = types.iter().fold(DataType::Unknown, |widened, sql_type| widened.widen(sql_type.data_type));
    let are_all = |predicate: fn(&SqlType) -> bool| types.iter().all(|sql_type| predicate(sql_type));
    if types.is_empty() {
        Ok(SqlType::new(DataType::Unknown))
    } else if are_all(|sql_type| sql_type.data_type.is_number()) {
        Ok(unify_numbers(&types, widened))
    } else if are_all(SqlType::is_json) {
        Ok(unify_json(&types, widened))
    } else if are_all(SqlType::is_temporal) {
        if matches!(widened, DataType::Text { .. }) {
            return Err(QueryError::new(
                "a TIME cannot be combined with a date: MySQL adds the current date to it",
            )
            .with_fix("cast both values to CHAR"));
        }
        Ok(SqlType::new(widened))
    } else if matches!(widened, DataType::Geometry | DataType::Vector { .. }) {
        Ok(SqlType::new(widened))
    } else {
        let string_type = derive_string_type(types.iter().copied(), session)?;
        let get_length = |sql_type: &&SqlType| {
            let character_size = if string_type.is_binary() && sql_type.is_text() { 4 } else { 1 };
            sql_type.get_text_length() * character_size
        };
        Ok(string_type.with_length(types.iter().map(get_length).max().unwrap_or(0)))
    }
}

fn unify_numbers(types: &[&SqlType], widened: DataType) -> SqlType {
    match widened {
        DataType::Float | DataType::Double => {
            let fits_float = |sql_type: &&SqlType| {
                matches!(
                    sql_type.data_type,
                    DataType::Float
                        | DataType::Int { bytes: ..=3, .. }
                        | DataType::Int { bytes: 8, unsigned: false }
                        | DataType::Year
                )
            };
            let data_type = if types.iter().all(fits_float) { DataType::Float } else { DataType::Double };
            let scales: Option<Vec<u8>> = types.iter().map(|sql_type| sql_type.get_fixed_scale()).collect();
            SqlType {
                float_scale: scales.and_then(|scales| scales.into_iter().max()),
                ..SqlType::new(data_type)
            }
        }
        DataType::Decimal { scale, .. } => {
            let integer_digits =
                types.iter().map(|sql_type| sql_type.get_integer_digits()).max().unwrap_or(0);
            SqlType::decimal(integer_digits + u32::from(scale), scale.into())
        }
        // Only a source's boolean field keeps its type. A choice between conditions is an integer.
        DataType::Bool if types.iter().all(|sql_type| sql_type.is_predicate) => SqlType::integer(1),
        _ => SqlType::new(widened),
    }
}

fn unify_json(types: &[&SqlType], widened: DataType) -> SqlType {
    // Without a shape, the result is treated as a source's JSON column, which an index does not make searchable.
    let shapes = types.iter().map(|sql_type| JsonShape::from_type(sql_type));
    let has_shape = types.iter().any(|sql_type| sql_type.json_shape.is_some());
    let shape = shapes.reduce(|left, right| left.unify(&right)).filter(|_| has_shape);
    SqlType { json_shape: shape.map(Arc::new), ..SqlType::new(widened) }
}

/// Converts `expression` to `sql_type` as a column of that type stores it. A value that does not fit is an error.
pub fn make_conversion(
    expression: Expression,
    sql_type: &SqlType,
    session: &Session,
) -> QueryResult<Expression> {
    if sql_type.is_dynamic {
        return Ok(make_stored(expression).with_type(sql_type.clone()));
    }
    if expression.sql_type.is_null() || expression.sql_type.data_type == sql_type.data_type {
        return Ok(expression.with_type(sql_type.clone()));
    }
    let converted = match sql_type.data_type {
        DataType::Unknown => expression.map("AS null", sql_type.clone(), |value| {
            bail!(
                "the value `{}` does not fit a column whose type is that of NULL\n  fix: CAST the NULL",
                value.to_text()
            )
        }),
        DataType::Decimal { .. } => make_bounded_decimal(expression, sql_type, session)?,
        DataType::Double => make_double(expression, session)?,
        #[expect(clippy::cast_possible_truncation, reason = "a FLOAT holds the nearest value")]
        DataType::Float => make_number_source(expression)?
            .map("FLOAT", sql_type.clone(), |value| Ok(Datum::Float(value.to_double() as f32))),
        _ if sql_type.is_integer() => make_bounded_integer(make_number_source(expression)?, sql_type),
        _ if sql_type.is_temporal() => temporal::make_conversion(expression, sql_type.data_type, session)?,
        _ if sql_type.is_json() && expression.sql_type.is_json() => expression,
        _ if sql_type.is_json() => json::make_cast(expression, session)?,
        _ if sql_type.is_string() => {
            make_bounded_string(make_string(expression, sql_type, session)?, sql_type)
        }
        DataType::Vector { .. } if matches!(expression.sql_type.data_type, DataType::Vector { .. }) => {
            expression
        }
        _ => {
            let (source, target) = (expression.sql_type.describe(), sql_type.describe());
            return Err(QueryError::new(format!("a {source} value cannot be converted to {target}")));
        }
    };
    Ok(converted.with_type(sql_type.clone()))
}

fn make_bounded_integer(expression: Expression, sql_type: &SqlType) -> Expression {
    let bit_count = match sql_type.data_type {
        DataType::Int { bytes, .. } => u32::from(bytes) * 8,
        _ => 64,
    };
    let is_unsigned = sql_type.is_unsigned() && sql_type.data_type != DataType::Year;
    let range =
        if is_unsigned { 0..1_i128 << bit_count } else { -1 << (bit_count - 1)..1 << (bit_count - 1) };
    let type_name = sql_type.describe();
    expression.map(&format!("AS {type_name}"), sql_type.clone(), move |value| {
        let integer = value.to_wide_integer();
        ensure!(range.contains(&integer), "the value `{}` is out of range for {type_name}", value.to_text());
        Ok(if is_unsigned { Datum::Uint(integer.try_into()?) } else { Datum::Int(integer.try_into()?) })
    })
}

fn make_bounded_decimal(
    expression: Expression,
    sql_type: &SqlType,
    session: &Session,
) -> QueryResult<Expression> {
    let decimal = make_decimal(expression, session)?;
    let integer_digits = sql_type.get_integer_digits();
    if decimal.get_integer_digits() <= integer_digits && decimal.sql_type.get_scale() <= sql_type.get_scale()
    {
        return Ok(decimal);
    }
    let type_name = sql_type.describe();
    let rounded = make_stored(decimal.with_type(sql_type.clone()));
    Ok(rounded.map(&format!("CHECK {type_name}"), sql_type.clone(), move |value| {
        let fits = value.to_decimal().count_integer_digits() <= integer_digits;
        ensure!(fits, "the value `{}` is out of range for {type_name}", value.to_text());
        Ok(value)
    }))
}

fn make_bounded_string(string: Expression, sql_type: &SqlType) -> Expression {
    let max_length = sql_type.get_text_length();
    if string.get_text_length() <= max_length {
        return string;
    }
    let type_name = sql_type.describe();
    string.map(&format!("CHECK {type_name}"), sql_type.clone(), move |value| {
        let length = match &value {
            Datum::Text(text) => text.chars().count(),
            _ => value.to_bytes().len(),
        };
        ensure!(
            length as u64 <= max_length,
            "a string of length {length} is too long for {type_name}\n  fix: CAST the first SELECT's column to a longer CHAR"
        );
        Ok(value)
    })
}
