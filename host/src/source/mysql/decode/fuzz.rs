//! Seeded fuzz tests. For any input, a decoder must return an error or serializable values, without a panic
//! and without output that is much larger than the input.

use rand::prelude::*;
use rowmill_core::record::{DataType, Value, json, unpack_values};

use super::column_format::types::*;
use super::{ByteReader, Charset, Codec, RowsEvent, TableMap, decimal, inflate, jsonb};
use crate::source::mysql::event;
use crate::source::mysql::gtid::GtidSet;
use crate::source::mysql::statement::Statement;
use crate::sql::ColumnDescription;

const ITERATION_COUNT: usize = 60_000;

/// `{"a": [1, "x", 2.5], "b": 8.250}` as MySQL stores it.
const DOCUMENT: &[u8] = &[
    0, 2, 0, 52, 0, 18, 0, 1, 0, 19, 0, 1, 0, 2, 20, 0, 15, 43, 0, b'a', b'b', 3, 0, 23, 0, 5, 1, 0, 12, 13,
    0, 11, 15, 0, 1, b'x', 0, 0, 0, 0, 0, 0, 4, 64, DECIMAL, 6, 6, 3, 0x80, 8, 0, 250,
];

fn corrupt_bytes(bytes: &[u8], rng: &mut StdRng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..rng.random_range(1..4) {
        let index = rng.random_range(0..=bytes.len());
        match (rng.random_range(0..8), bytes.get_mut(index)) {
            (0, _) => bytes.truncate(index),
            (1, _) | (_, None) => bytes.insert(index, rng.random()),
            (2..=4, Some(byte)) => *byte = *[0, 1, 2, 0x7F, 0x80, 0xFE, 0xFF].choose(rng).unwrap(),
            (_, Some(byte)) => *byte = rng.random(),
        }
    }
    bytes
}

fn format_as_json(packed: &[u8]) -> String {
    let mut text = Vec::new();
    json::write_list(b"[]", unpack_values(packed), &mut text, |value, output| {
        json::write_value(value, json::Dialect::Exact, output)
    });
    String::from_utf8(text).unwrap()
}

/// Returns a table map and a row event with a column of every type, and the codecs of those columns.
fn build_sample() -> (Vec<u8>, Vec<u8>, Vec<Codec>) {
    let json = [&[u8::try_from(DOCUMENT.len()).unwrap(), 0, 0, 0], DOCUMENT].concat();
    let point = [&[25, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0, 0, 0][..], &[0; 16]].concat();
    let columns: [(u8, &[u8], DataType, &[u8]); 17] = [
        (INT24, &[], DataType::Int { bytes: 3, unsigned: false }, &[0xFB, 0xFF, 0xFF]),
        (BIT, &[1, 1], DataType::Bit { bits: 9 }, &[1, 2]),
        (YEAR, &[], DataType::Year, &[0]),
        (FLOAT, &[4], DataType::Float, &[0, 0, 0xC0, 0x3F]),
        (DOUBLE, &[8], DataType::Double, &[0, 0, 0, 0, 0, 0, 4, 64]),
        (DECIMAL, &[6, 3], DataType::Decimal { precision: 6, scale: 3 }, &[0x7F, 0xF7, 0xFF, 5]),
        (DATE, &[], DataType::Date, &[0x22, 0xD4, 0x0F]),
        (TIME, &[2], DataType::Time { digits: 2 }, &[0x7F, 0xFF, 0xFF, 0xCE]),
        (DATETIME, &[3], DataType::DateTime { digits: 3 }, &[0x99, 0xB8, 0xC4, 0x31, 0x05, 0x1A, 0x7C]),
        (TIMESTAMP, &[0], DataType::Timestamp { digits: 0 }, &[0, 0, 0, 1]),
        (OLD_DATETIME, &[], DataType::DateTime { digits: 0 }, &20_260_102_030_405_u64.to_le_bytes()),
        (OLD_TIME, &[], DataType::Time { digits: 0 }, &(-10_203_i32).to_le_bytes()[..3]),
        (STRING, &[ENUM, 1], DataType::Enum { characters: 1 }, &[2]),
        (STRING, &[SET, 1], DataType::Set, &[3]),
        (VARCHAR, &[9, 0], DataType::Text { characters: 9 }, &[2, 0xC3, 0xA9]),
        (JSON, &[4], DataType::Json, &json),
        (GEOMETRY, &[4], DataType::Geometry, &point),
    ];
    let metadata: Vec<u8> = columns.iter().flat_map(|column| column.1).copied().collect();
    let types = columns.map(|column| column.0);
    let table_map = [
        &[7, 0, 0, 0, 0, 0, 0, 0, 1, b'd', 0, 1, b't', 0, 17][..],
        &types,
        &[u8::try_from(metadata.len()).unwrap()],
        &metadata,
    ]
    .concat();
    let mut rows = vec![7, 0, 0, 0, 0, 0, 0, 0, 2, 0, 17, 0xFF, 0xFF, 1, 0, 0, 0];
    rows.extend(columns.iter().flat_map(|column| column.3));
    let create_codec = |kind| {
        let column = ColumnDescription {
            name: String::new(),
            data_type: String::new(),
            full_type: String::new(),
            kind,
            charset: None,
            collation: None,
            labels: vec!["a".to_owned(), "b".to_owned()],
            nullable: true,
            generated: None,
            auto_increment: false,
        };
        Codec::new(column, matches!(kind, DataType::Text { .. }).then_some(Charset::Utf8))
    };
    (table_map, rows, columns.iter().map(|column| create_codec(column.2)).collect())
}

fn decode_rows(table_map: &[u8], event_type: u8, rows: &[u8], codecs: &[Codec]) -> Option<Vec<String>> {
    let layout = TableMap::parse(table_map)
        .ok()?
        .parse_layout()
        .ok()
        .filter(|layout| layout.is_compatible_with(codecs))?;
    let changes = RowsEvent::from_event_type(event_type)?.decode(rows, &layout, codecs).ok()?;
    assert!(changes.images.get_byte_count() <= 64 * rows.len());
    Some(changes.images.iter().map(format_as_json).collect())
}

#[test]
fn corrupt_row_events_fail_or_decode_to_valid_json() {
    let (table_map, rows, codecs) = build_sample();
    let expected = r#"[-5,258,0,1.5,2.5,-8.250,"2026-01-02","-00:00:00.50","2026-01-02T03:04:05.678","1970-01-01T00:00:01Z","2026-01-02T03:04:05","-01:02:03","b",["a","b"],"é",{"a":[1,"x",2.5],"b":8.250},{"type":"Point","coordinates":[0.0,0.0]}]"#;
    assert_eq!(decode_rows(&table_map, 30, &rows, &codecs).unwrap(), [expected]);

    let mut rng = StdRng::seed_from_u64(4);
    let mut decoded_count = 0;
    for iteration in 0..ITERATION_COUNT {
        let table_map =
            if iteration % 4 == 0 { corrupt_bytes(&table_map, &mut rng) } else { table_map.clone() };
        let event_type = *[30, 30, 30, 31, 32, 39, 23, 169].choose(&mut rng).unwrap();
        for row in decode_rows(&table_map, event_type, &corrupt_bytes(&rows, &mut rng), &codecs)
            .into_iter()
            .flatten()
        {
            assert!(serde_json::from_str::<serde::de::IgnoredAny>(&row).is_ok(), "{row}");
            decoded_count += 1;
        }
    }
    assert!(
        decoded_count > ITERATION_COUNT / 20,
        "only {decoded_count} corrupted rows reached the value decoders"
    );
}

#[test]
fn cyclic_json_is_rejected() {
    // An array of 60 entries, each of which is that array again.
    let stored = [&[2, 60, 0, 184, 0][..], &[2, 0, 0].repeat(60)].concat();
    assert!(jsonb::pack_json(&stored, false, &mut Vec::new()).is_err());
}

#[test]
fn corrupt_decimals_fail_or_decode_to_valid_text() {
    let mut rng = StdRng::seed_from_u64(5);
    for _ in 0..ITERATION_COUNT {
        let mut stored = corrupt_bytes(&[0x80; 1], &mut rng);
        stored.extend([0; 40]);
        let precision = rng.random_range(0..70);
        let scale = rng.random_range(0..35);
        let mut text = String::new();
        if decimal::decode(&mut ByteReader(&stored), precision, scale, &mut text).is_ok() {
            assert!(Value::is_decimal(&text), "{text}");
        }
    }
}

#[test]
fn corrupt_statements_and_gtid_sets_do_not_panic() {
    let sql = "ALTER /*!50000 TABLE*/ `d`.\"t\" CHANGE COLUMN a b INT DEFAULT 'é\\'', RENAME TO u -- x\n, EXCHANGE PARTITION p WITH TABLE v";
    let query =
        [&[0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 7, 0, 4, 45, 0, 45, 0, 45, 0, b'd', 0], sql.as_bytes()].concat();
    let compressed = [&[0x81, 3][..], &miniz_oxide::deflate::compress_to_vec_zlib(b"abc", 6)].concat();
    assert_eq!(inflate(&compressed).unwrap(), b"abc");

    let mut rng = StdRng::seed_from_u64(6);
    let mut ddl_count = 0;
    for _ in 0..ITERATION_COUNT / 3 {
        if let Ok(query) =
            event::parse_query(event::types::QUERY, ByteReader(&corrupt_bytes(&query, &mut rng)))
        {
            let statement = Statement::parse(&String::from_utf8_lossy(&query.text), "d", true);
            if matches!(statement, Statement::Ddl(..)) {
                ddl_count += 1;
            }
        }
        assert!(inflate(&corrupt_bytes(&compressed, &mut rng)).map_or(0, |bytes| bytes.len()) <= 1000);
        let _ = GtidSet::parse(&String::from_utf8_lossy(&corrupt_bytes(
            b"3e11fa47-71ca-11e1-9e33-c80aa9429562:1-3:t:7,0-1-9",
            &mut rng,
        )));
    }
    assert!(ddl_count > ITERATION_COUNT / 10);
}
