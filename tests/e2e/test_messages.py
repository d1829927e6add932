"""Message formats shared by the JSON Lines and Kafka sources, and the `generate` source."""

import json
import time
from decimal import Decimal

import pytest
from harness import JSONL_SINK, JSONL_SOURCE, mysql, select_rows


def build_debezium_event(**fields):
    """Returns an insert event with an embedded schema. `fields` maps each field name to `(schema, value)`."""
    after_schema = {
        "type": "struct",
        "field": "after",
        "fields": [{"field": name, **schema} for name, (schema, _) in fields.items()],
    }
    after = {name: value for name, (_, value) in fields.items()}
    return {
        "schema": {"type": "struct", "fields": [after_schema]},
        "payload": {"op": "c", "before": None, "after": after},
    }


def build_debezium_schema(name):
    return {"type": "int64", "name": f"io.debezium.{name}"}


def test_debezium_values_are_decoded_by_schema(pipeline):
    decimal_schema = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
    event = build_debezium_event(
        small=(decimal_schema, "+w=="),
        large=(decimal_schema, "AY7pD/bDc+DuTj8K0g=="),
        absent=(decimal_schema, None),
        day=(build_debezium_schema("time.Date"), -1),
        at=(build_debezium_schema("time.Timestamp"), 1767323045678),
        micro_timestamp=(build_debezium_schema("time.MicroTimestamp"), -1),
        micro_time=(build_debezium_schema("time.MicroTime"), -1500000),
        instant=(build_debezium_schema("time.ZonedTimestamp"), "2026-01-02T03:04:05.6+01:00"),
        document=(build_debezium_schema("data.Json"), '{"a": 1.50}'),
        labels=(build_debezium_schema("data.EnumSet"), "a,b"),
        bits=(build_debezium_schema("data.Bits"), "AQI="),
        raw=({"type": "bytes"}, "AP8="),
    )
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK).append_lines(event).run_once()
    assert pipeline.read_events()[0]["after"] == {
        "small": Decimal("-0.05"),
        "large": Decimal("1234567890123456789012345678.90"),
        "absent": None,
        "day": "1969-12-31",
        "at": "2026-01-02T03:04:05.678",
        "micro_timestamp": "1969-12-31T23:59:59.999999",
        "micro_time": "-00:00:01.500000",
        "instant": "2026-01-02T02:04:05.6Z",
        "document": {"a": Decimal("1.50")},
        "labels": ["a", "b"],
        "bits": 513,
        "raw": "AP8=",
    }


def build_canal_event(event_type, data, old=None):
    types = {"k": "bigint(20) unsigned", "n": "decimal(6,2)", "s": "varchar(9)"}
    return {
        "database": "d",
        "table": "t",
        "type": event_type,
        "isDdl": data is None,
        "pkNames": ["k"],
        "mysqlType": types,
        "data": data,
        "old": old,
        "es": 1,
    }


def build_maxwell_event(event_type, data, **extra_fields):
    return {
        "database": "d",
        "table": "t",
        "type": event_type,
        "ts": 1,
        "data": data,
        "primary_key_columns": ["k"],
        **extra_fields,
    }


MESSAGES_BY_FORMAT = {
    "canal": [
        build_canal_event(
            "INSERT",
            [{"k": "1", "n": "1.50", "s": "007"}, {"k": "2", "n": None, "s": "b"}, {"k": "3", "n": None, "s": "c"}],
        ),
        build_canal_event("ALTER", None),
        build_canal_event("UPDATE", [{"k": "4", "n": None, "s": "b"}], [{"k": "2"}]),
        build_canal_event("DELETE", [{"k": "3", "n": None, "s": "c"}]),
    ],
    "maxwell": [
        build_maxwell_event("bootstrap-start", {}),
        json.dumps(build_maxwell_event("bootstrap-insert", {"k": 1, "n": 1.5, "s": "007"})).replace("1.5", "1.50"),
        *(build_maxwell_event("insert", {"k": k, "n": None, "s": s}) for k, s in [(2, "b"), (3, "c")]),
        build_maxwell_event("update", {"k": 4, "n": None, "s": "b"}, old={"k": 2}),
        build_maxwell_event("delete", {"k": 3, "n": None, "s": "c"}),
    ],
    "plain": [
        '{"what": "INSERT", "k": 1, "n": 1.50, "s": "007"}',
        *(
            {"what": operation, "k": k, "n": None, "s": s}
            for operation, k, s in [("insert", 3, "c"), ("U", 4, "b"), (9, 3, "c")]
        ),
    ],
}


@pytest.mark.parametrize("message_format", MESSAGES_BY_FORMAT)
def test_all_message_formats_produce_same_rows(target_database, pipeline, message_format):
    settings = {"operation": "what", "operations": {"9": "delete"}, "key": "k"} if message_format == "plain" else {}
    pipeline.write_config({**JSONL_SOURCE, **settings}, mysql(target_database))
    pipeline.append_lines(*MESSAGES_BY_FORMAT[message_format]).run_once()
    assert select_rows(target_database) == [(1, Decimal("1.50"), "007"), (4, None, "b")]


def test_generated_rows_are_deterministic_resumable_and_rate_limited(create_pipeline):
    columns = {
        "id": "serial",
        "n": "int -5..5",
        "amount": "decimal 0..9.99",
        "code": "text 3 or null",
        "kind": ["a", 1],
        "u": "uuid",
        "at": "datetime",
    }

    def generate_rows(directory_name, **settings):
        pipeline = create_pipeline(directory_name)
        pipeline.write_config({"type": "generate", "columns": columns, **settings}, JSONL_SINK).run_once()
        return [event["after"] for event in pipeline.read_events()]

    rows = generate_rows("a", count=500, seed=1)
    assert [row["id"] for row in rows] == list(range(1, 501))
    assert {row["n"] for row in rows} == set(range(-5, 6))
    assert {row["kind"] for row in rows} == {"a", 1}
    assert {row["amount"].as_tuple().exponent for row in rows} == {-2}
    assert {row["code"] and len(row["code"]) for row in rows} == {3, None}
    assert generate_rows("b", count=200, seed=1) == rows[:200] != generate_rows("c", count=200, seed=2)
    start_time = time.monotonic()
    assert generate_rows("b", count=500, seed=1, rate=500) == rows
    assert time.monotonic() - start_time > 0.5
