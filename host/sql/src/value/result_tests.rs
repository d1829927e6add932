//! Checks what a sink receives for a query's result, and how JSON values are stored.

use std::sync::Arc;

use rowmill_core::record::json::{Dialect, write_value};
use rowmill_core::record::path::visit_path;
use rowmill_core::record::schema::{FieldType, MappedField, widen_mapping_for_record};
use rowmill_core::record::{Cause, Record, Table, TableName, Value, pack_member_header};

use super::{Datum, Json, ResultEncoder};
use crate::functions::sample_row::{bind_text, evaluate_text};

/// Returns a record whose field `result` has the value of `value_text`, encoded for the type of `type_text`.
fn make_record(type_text: &str, value_text: &str) -> Record {
    let encoder = ResultEncoder::new(&bind_text(type_text).unwrap().sql_type);
    let column = encoder.make_column("result");
    // A positional image cannot start with an object, so the image is a named one.
    let mut image = Vec::new();
    Value::pack_object(&mut image, |out| {
        pack_member_header(&column.name, column.data_type, out);
        encoder.pack(&evaluate_text(value_text).unwrap(), out).unwrap();
    });
    let table = Table::new(TableName::default(), vec![column], Vec::new(), true);
    let mut record = Record::default();
    record.load(&Arc::new(table), Cause::default(), &image);
    record
}

fn format_result(record: &Record) -> String {
    let mut json = Vec::new();
    write_value(record.fields.get("result").unwrap(), Dialect::Exact, &mut json);
    String::from_utf8(json).unwrap()
}

fn format_field(field: &MappedField) -> String {
    let type_name = match &field.field_type {
        FieldType::Integer { .. } => "Integer".to_owned(),
        FieldType::Text { .. } => "Text".to_owned(),
        FieldType::DateText { .. } => "DateText".to_owned(),
        FieldType::Decimal { scale, .. } => format!("Decimal({scale})"),
        other => format!("{other:?}"),
    };
    let members: Vec<String> =
        field.fields.iter().map(|member| format!("{}: {}", member.name, format_field(member))).collect();
    if members.is_empty() { type_name } else { format!("{type_name}({})", members.join(", ")) }
}

#[test]
fn json_results_keep_their_text_and_are_mapped_by_shape() {
    let cases = [
        (
            "JSON_OBJECT('a', 1.50, 'b', leap_day, 'c', created_at, 'd', TRUE)",
            "Object(a: Decimal(2), b: Date, c: DateText, d: Boolean)",
        ),
        (
            "JSON_OBJECT('a', IF(price, NULL, 1), 'b', NULL, 'c', price)",
            "Object(a: Integer, b: Unknown, c: Double)",
        ),
        (
            "JSON_OBJECT('a', document, 'b', document->'$.c', 'c', untyped)",
            "Object(a: Json, b: Text, c: Boolean)",
        ),
        ("JSON_ARRAY(NULL, JSON_OBJECT('b', 1), JSON_OBJECT('a', 'x'))", "Nested(b: Integer, a: Text)"),
        ("JSON_ARRAY(JSON_OBJECT('a', 1), JSON_OBJECT('a', 'x'))", "Nested(a: Text)"),
        ("IF(price, JSON_ARRAY(), JSON_ARRAY(JSON_OBJECT('a', 1)))", "Nested"),
        ("IFNULL(JSON_ARRAY(JSON_OBJECT('a', 1.5)), JSON_ARRAY())", "Nested(a: Decimal(1))"),
        (
            "JSON_SET(JSON_OBJECT('a', 1), '$.b', JSON_ARRAY(leap_day), '$.a', 1.5)",
            "Object(a: Decimal(1), b: DateText)",
        ),
        ("JSON_ARRAY('x', NULL)", "Text"),
        ("JSON_ARRAY()", "Unknown"),
        ("document->'$.a[1]'", "Object(b: Double)"),
        ("document", "Json"),
    ];
    for (text, expected_mapping) in cases {
        let record = make_record(text, text);
        let Datum::Json(json) = evaluate_text(text).unwrap() else { panic!("{text} is not JSON") };
        assert_eq!(format_result(&record), json.to_compact_text(), "{text}");
        let mut mapping = Vec::new();
        widen_mapping_for_record(&mut mapping, &record).unwrap();
        assert_eq!(format_field(&mapping[0]), expected_mapping, "{text}");
    }
}

#[test]
fn a_value_that_differs_from_its_shape_is_still_complete() {
    let shape = "JSON_ARRAY(JSON_OBJECT('a', 1))";
    for json in [r#"[1,{"a":2}]"#, r#"[{"a":[1],"b":{"c":null}}]"#, r#"{"a":1}"#, "null"] {
        assert_eq!(format_result(&make_record(shape, &format!("CAST('{json}' AS JSON)"))), json);
    }
}

#[test]
fn a_path_finds_the_objects_after_a_null_element() {
    let text = "JSON_ARRAY(JSON_OBJECT('a', 1), NULL, JSON_OBJECT('a', 2))";
    let mut match_count = 0;
    visit_path(&make_record(text, text), "result.a", |_| match_count += 1).unwrap();
    assert_eq!(match_count, 2);
}

#[test]
fn scalar_results_are_written_as_columns_of_their_type() {
    let cases = [
        ("updated_at", r#""2024-02-29T13:04:05Z""#),
        ("updated_at + INTERVAL 1 DAY", r#""2024-03-01T13:04:05""#),
        ("1 / 3", "0.3333"),
        ("price > 1", "1"),
        ("untyped", "true"),
    ];
    for (text, expected) in cases {
        assert_eq!(format_result(&make_record(text, text)), expected, "{text}");
    }
}

#[test]
fn packing_keeps_the_types_of_json_scalars() {
    let text = "JSON_ARRAY(price, 1e0, 4294967296, leap_day, created_at, updated_at, duration, TRUE, NULL, document)";
    for text in [text, "CAST(1 AS JSON)", "CAST('null' AS JSON)"] {
        let value = evaluate_text(text).unwrap();
        let mut packed = Vec::new();
        value.pack(&mut packed);
        assert_eq!(format!("{:?}", Datum::unpack(Value::unpack(&packed))), format!("{value:?}"));
    }
}

#[test]
fn json_from_a_source_keeps_every_digit() {
    let text = "[1.50,0.1,1e20,123456789012345678901234567890.123]";
    assert_eq!(Json::from_value(Value::Json(text)).unwrap().to_compact_text(), text);
}
