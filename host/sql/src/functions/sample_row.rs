//! Evaluates SQL text on one row with date, time and JSON columns, for tests.

use rowmill_core::record::{Column, DataType, DateTime, TextProperties, Time, Value, parse_datetime};
use sqlparser::ast;

use crate::error::{EvaluationResult, QueryResult};
use crate::expression::{
    ColumnId, Environment, Expression, NameResolver, Session, SubqueryId, bind_expression,
};
use crate::syntax::parse_query;
use crate::value::{Datum, SqlType};

pub struct SampleRow {
    session: Session,
    columns: Vec<(Column, Datum)>,
}

impl SampleRow {
    pub fn new() -> Self {
        let text_properties =
            TextProperties { collation_name: Some("utf8mb4_bin".to_owned()), ..TextProperties::default() }
                .intern();
        let make_datetime =
            |text, fraction_digits| DateTime { fraction_digits, ..parse_datetime(text).unwrap() };
        let timestamp_type = DataType::Timestamp { digits: 0 };
        let fields = [
            ("leap_day", DataType::Date, Value::Date(make_datetime("2024-02-29", 0))),
            ("zero_date", DataType::Date, Value::Date(DateTime::default())),
            (
                "created_at",
                DataType::DateTime { digits: 3 },
                Value::DateTime(make_datetime("2024-02-29 13:04:05.678", 3)),
            ),
            ("updated_at", timestamp_type, Value::Timestamp(make_datetime("2024-02-29 13:04:05", 0))),
            ("zero_timestamp", timestamp_type, Value::Timestamp(DateTime::default())),
            ("duration", DataType::Time { digits: 0 }, Value::Time(Time::new(true, [100, 2, 3, 0], 0))),
            ("datetime_text", DataType::Text { characters: 30 }, Value::Text("2024-02-29 13:04:05")),
            (
                "price",
                DataType::Decimal { precision: 30, scale: 2 },
                Value::Decimal("12345678901234567890.50"),
            ),
            ("flags", DataType::Bit { bits: 9 }, Value::Uint(257)),
            ("size", DataType::Enum { characters: 2 }, Value::Text("12")),
            ("document", DataType::Json, Value::Json(r#"{"a":[1,{"b":2.5}],"c":"x"}"#)),
            ("untyped", DataType::Unknown, Value::Bool(true)),
        ];
        let columns = fields.map(|(name, data_type, value)| {
            let text_properties = matches!(data_type, DataType::Text { .. }).then_some(text_properties);
            let column = Column { name: name.to_owned(), data_type, text_properties };
            let value = Datum::from_value(value, &SqlType::from_column(&column)).unwrap();
            (column, value)
        });
        Self { session: Session::new(text_properties), columns: columns.into() }
    }
}

impl NameResolver for SampleRow {
    fn get_session(&self) -> &Session {
        &self.session
    }

    fn resolve(&mut self, node: &ast::Expr) -> QueryResult<Option<Expression>> {
        let ast::Expr::Identifier(name) = node else { return Ok(None) };
        let index = self.columns.iter().position(|(column, _)| column.name == name.value).unwrap();
        Ok(Some(Expression::from_column(ColumnId(index), SqlType::from_column(&self.columns[index].0))))
    }
}

impl Environment for SampleRow {
    fn get_column(&self, column: ColumnId) -> &Datum {
        &self.columns[column.0].1
    }

    fn evaluate_subquery(&mut self, _: SubqueryId) -> EvaluationResult<Datum> {
        unreachable!("the resolver binds no subqueries")
    }
}

pub fn bind_text(text: &str) -> QueryResult<Expression> {
    let query = parse_query(&format!("SELECT {text}"))?;
    let ast::SelectItem::UnnamedExpr(node) = &query.body.as_select().unwrap().projection[0] else {
        panic!("`{text}` is not an expression");
    };
    bind_expression(node, &mut SampleRow::new())
}

pub fn evaluate_text(text: &str) -> EvaluationResult<Datum> {
    bind_text(text)?.evaluate(&mut SampleRow::new())
}

/// Checks each expression's result as text, or as `NULL`.
#[track_caller]
pub fn assert_results(cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        let result = evaluate_text(text).unwrap_or_else(|error| panic!("{text}: {error}"));
        assert_eq!(if result.is_null() { "NULL".into() } else { result.to_text() }, *expected, "{text}");
    }
}

/// Checks that each expression is accepted, and fails for the row with a message that contains the expected text.
#[track_caller]
pub fn assert_errors(cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        assert!(bind_text(text).is_ok(), "`{text}` is refused");
        let Err(error) = evaluate_text(text) else { panic!("`{text}` has a result") };
        assert!(error.to_string().contains(expected), "{text}: {error}");
    }
}

/// Checks that each expression is refused, with a message that contains the expected text.
#[track_caller]
pub fn assert_refusals(cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        let Err(error) = bind_text(text) else { panic!("`{text}` is accepted") };
        assert!(error.message.contains(expected), "{text}: {error}");
    }
}
