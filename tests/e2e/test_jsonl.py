"""The jsonl source and sink."""

import json

import pytest
from harness import JSONL_SINK, JSONL_SOURCE, elasticsearch, mysql


def build_event(operation, before=None, after=None, table="t"):
    return {"op": operation, "before": before, "after": after, "source": {"db": "d", "table": table}}


def test_numbers_and_text_pass_through_unchanged(pipeline):
    row = '{"big":18446744073709551615,"huge":123456789012345678901234567890,"exact":0.10,"s":"é\\n\\"","j":{"a":[1.50,"x y"]},"n":null}'
    pipeline.write_config({**JSONL_SOURCE, "path": "-"}, {**JSONL_SINK, "path": "-"})
    output = pipeline.run_once(input=row.replace(",", " , ")).stdout
    assert f'"after":{row},' in output


def test_debezium_events_are_parsed_with_and_without_schemas(pipeline):
    event_with_schema = {"schema": {}, "payload": build_event("u", {"k": 1}, {"k": 2})}
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK).append_lines(
        build_event("r", None, {"k": 1}), event_with_schema, "null", build_event("c", None, {"k": 9}, "other")
    )
    pipeline.append_lines(build_event("d", {"k": 2}), build_event("t")).run_once()
    assert pipeline.read_changes() == [
        ("r", None, {"k": 1}),
        ("u", {"k": 1}, {"k": 2}),
        ("d", {"k": 2}, None),
        ("t", None, None),
    ]


def test_bom_crlf_blank_lines_and_missing_final_newline_are_accepted(pipeline):
    (pipeline.directory / "input.jsonl").write_bytes(b'\xef\xbb\xbf{"k":1}\r\n\r\n  \r\n{"k":2}')
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK).run_once()
    assert [after for _, _, after in pipeline.read_changes()] == [{"k": 1}, {"k": 2}]


@pytest.mark.parametrize("malformed_line", ['{"k":', "[1]", json.dumps(build_event("x", None, {})), '{"k":1e999}'])
def test_malformed_line_is_reported_by_number_without_data_loss(pipeline, malformed_line):
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK).append_lines({"k": 1}, malformed_line, {"k": 3})
    assert "input.jsonl, line 2: " in pipeline.run_expecting_failure()
    input_path = pipeline.directory / "input.jsonl"
    input_path.write_text(input_path.read_text().replace(f"\n{malformed_line}\n", '\n{"k":2}\n'))
    pipeline.run_once()
    assert [after["k"] for _, _, after in pipeline.read_changes()] == [1, 2, 3]


def test_file_is_tailed_and_resumed_after_restart(pipeline):
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK).append_lines({"k": 1}).start().wait_until(pipeline.read_events)
    pipeline.append_lines({"k": 2}).wait_until(lambda: len(pipeline.read_events()) == 2)
    pipeline.stop()
    pipeline.append_lines({"k": 3}).run_once()
    assert [after["k"] for _, _, after in pipeline.read_changes()] == [1, 2, 3]


def test_edited_file_requires_resync_which_deletes_removed_rows(search, unique_name, pipeline):
    pipeline.write_config({**JSONL_SOURCE, "key": ["k"]}, elasticsearch(search), unique_name)
    pipeline.append_lines({"k": 1}, {"k": 2}).run_once()
    (pipeline.directory / "input.jsonl").write_text('{"k":2,"new":true}\n')
    assert "rowmill resync" in pipeline.run_expecting_failure()
    pipeline.resync()
    pipeline.run_once()
    assert search.read_documents(unique_name) == {"2": {"k": 2, "new": True}}


def test_keyed_file_is_reprocessed_after_route_change(search, unique_name, pipeline):
    source = {**JSONL_SOURCE, "key": ["k"]}
    pipeline.write_config(source, elasticsearch(search), unique_name)
    pipeline.append_lines({"k": 1, "c": "a"}, {"k": 2, "c": "b"}, {"k": 1, "c": "z"}).run_once()
    pipeline.write_config(
        source, elasticsearch(search), {"table": unique_name, "transforms": [{"derive-key": {"columns": ["c"]}}]}
    ).run_once()
    assert search.read_documents(unique_name) == {"z": {"k": 1, "c": "z"}, "b": {"k": 2, "c": "b"}}


def test_keyless_events_are_upserted_by_derived_key(search, unique_name, pipeline):
    route = {"table": "t", "target": unique_name, "transforms": [{"derive-key": {"columns": ["c"]}}]}
    pipeline.write_config(JSONL_SOURCE, elasticsearch(search), route).append_lines(
        *(build_event("c", None, {"c": code}) for code in "abc")
    )
    pipeline.append_lines(build_event("u", {"c": "a"}, {"c": "z"}), build_event("d", {"c": "b"})).run_once()
    assert search.read_documents(unique_name) == {"z": {"c": "z"}, "c": {"c": "c"}}


def test_partial_output_event_is_truncated_and_other_content_is_kept(pipeline):
    output = pipeline.directory / "events.jsonl"
    output.write_text('"mine"')
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK).append_lines({"k": 1}).run_once()
    output.write_text(output.read_text() + '{"before":null,"af')
    pipeline.append_lines({"k": 2}).run_once()
    existing_line, *events = pipeline.read_events()
    assert (existing_line, [event["after"]["k"] for event in events]) == ("mine", [1, 2])


@pytest.mark.smoke
def test_mysql_changes_become_debezium_events(source_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, shown INT); INSERT INTO t VALUES (1, 1)")
    pipeline.write_config(
        mysql(source_database), JSONL_SINK, {"table": "t", "transforms": [{"filter": {"where": {"shown": [1, 2]}}}]}
    ).run_once()
    source_database("""INSERT INTO t VALUES (2, 0); UPDATE t SET shown = 2 WHERE k = 1; UPDATE t SET k = 3 WHERE k = 1;
          UPDATE t SET shown = 1 WHERE k = 2; UPDATE t SET shown = 0 WHERE k = 3; DELETE FROM t; TRUNCATE t""")
    pipeline.run_once()

    def build_row(key, shown):
        return {"k": key, "shown": shown}

    assert pipeline.read_changes() == [
        ("r", None, build_row(1, 1)),
        ("u", build_row(1, 1), build_row(1, 2)),
        ("d", build_row(1, 2), None),
        ("c", None, build_row(3, 2)),
        ("c", None, build_row(2, 1)),
        ("d", build_row(3, 2), None),
        ("d", build_row(2, 1), None),
        ("t", None, None),
    ]
    update = pipeline.read_events()[1]
    assert list(update) == ["before", "after", "source", "op", "ts_ms"]
    source_info = update["source"]
    assert (source_info["db"], source_info["table"], source_info["key"]) == (source_database.database, "t", "1")


def test_parked_keyless_record_does_not_overwrite_newer_record(search, unique_name, pipeline):
    route = {"table": unique_name, "transforms": [{"derive-key": {"columns": ["k"]}}, pipeline.install_probe_plugin()]}
    pipeline.write_config(JSONL_SOURCE, elasticsearch(search), route).append_lines(
        {"k": 1, "act": "fail"}, {"k": 2, "act": "fail"}, {"k": 1, "act": "new"}
    )
    assert "has 2 parked" in pipeline.run_expecting_failure()
    pipeline.install_probe_plugin(1)
    pipeline.run_once()
    assert {key: document["act"] for key, document in search.read_documents(unique_name).items()} == {
        "1": "new",
        "2": "fail",
    }


def test_added_route_requires_resync_to_receive_earlier_lines(search, unique_name, pipeline):
    source = {**JSONL_SOURCE, "key": ["k"], "table": "t"}
    pipeline.write_config(source, elasticsearch(search), {"table": "t", "target": unique_name})
    pipeline.append_lines({"k": 1}).run_once()
    pipeline.write_config(source, elasticsearch(search), {"table": "t", "target": f"{unique_name}-2"})
    assert "rowmill resync" in pipeline.run_expecting_failure()
    pipeline.resync()
    pipeline.run_once()
    assert search.read_documents(f"{unique_name}-2") == {"1": {"k": 1}}


@pytest.mark.parametrize(
    "removal_event",
    [
        {"op": "d", "before": {"k": 1}},
        {"op": "u", "before": None, "after": {"k": 1, "s": "void"}},
        {"k": 1, "s": "void"},
    ],
)
def test_stream_emits_delete_without_full_before_image(pipeline, removal_event):
    route = {
        "table": "t",
        "transforms": [{"filter": {"where": {"s": "paid"}}}, {"derive-key": {"columns": ["s", "k"]}}],
    }
    pipeline.write_config({**JSONL_SOURCE, "key": ["k"]}, JSONL_SINK, route).append_lines(
        {"k": 1, "s": "paid"}
    ).run_once()
    pipeline.append_lines(removal_event).run_once()
    assert [(event["op"], event["source"]["key"]) for event in pipeline.read_events()] == [
        ("c", "paid_1"),
        ("d", "paid_1"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"), [('[{"k": 1}]', "the message is an array"), ('{"k": 1}\r{"k": 2}', "CR alone")]
)
def test_json_array_and_cr_line_endings_are_identified_in_error(pipeline, text, cause):
    assert cause in pipeline.write_config(JSONL_SOURCE, JSONL_SINK).append_lines(text).run_expecting_failure()
