"""Parsing and validation of the pipeline file: error messages, encodings and environment variables."""

import pytest
from harness import JSONL_SINK, JSONL_SOURCE, mysql

VALID_CONFIG = """\
source:
  type: jsonl
  path: input.jsonl
sinks:
  out: { type: jsonl, path: events.jsonl }
routes:
  - table: t
    sink: out
    transforms:
      - fields: { constants: { n: "${GREETING:-no}" } }
"""


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "line_number", "message"),
    [
        ("    sink: out", "    snk: out", 8, "snk"),
        ("sink: out", "sink: otu", 8, "did you mean `out`"),
        ("  type: jsonl", "  type: jsnl", 2, "did you mean `jsonl`"),
        ("  path: input.jsonl", "  path: input.jsonl\n  start: latest", 4, "has no setting `start`"),
        ("path: events.jsonl", "path: '${NOT_SET}'", 5, "NOT_SET is not set"),
        ("- fields:", "- feilds:", 10, "did you mean `fields`"),
        ("constants:", "konstants:", 10, "unknown field `konstants`"),
        ("- fields:", "- ./absent.wasm:", 10, "cannot read the file"),
        ("- fields:", "- ./input.jsonl:", 10, "not WebAssembly"),
        ("  - table: t", "\t- table: t", 7, "tab"),
        ("source:", "name:\xa0x\nsource:", 1, "no-break spaces"),
        (VALID_CONFIG, "", 1, "the file is empty"),
        ("{ n: ", "{ é: 1.50, z: 007, n: ", 10, "put it in quotes"),
        ("{ n: ", "{ z: [12345678901234567.89], n: ", 10, "put it in quotes"),
        ("fields: { constants: {", "filter: { where: { k: { ge: null },", 10, "`ge` needs a value"),
        (
            "type: jsonl, path: events.jsonl",
            "type: mysql, url: 'mysql://h/d', batch: { interval: soon }",
            5,
            "not a duration",
        ),
        ("type: jsonl, path: events.jsonl", "type: mysql, url: 'mysql://h/d', batch: { rows: 0 }", 5, "nonzero"),
    ],
)
def test_config_error_is_reported_with_line_number(pipeline, valid_text, invalid_text, line_number, message):
    pipeline.append_lines({"k": 1}).config_path.write_text(VALID_CONFIG.replace(valid_text, invalid_text))
    error = pipeline.run_expecting_failure()
    assert f"pipeline.yaml, line {line_number}: " in error
    assert message in error


def test_all_config_errors_are_reported_together(pipeline):
    pipeline.config_path.write_text(
        VALID_CONFIG.replace("sink: out", "sink: nowhere").replace("type: jsonl,", "type: kafkaesque,")
    )
    error = pipeline.run_expecting_failure()
    assert "line 5: " in error
    assert "line 8: " in error


def test_config_with_bom_crlf_and_uppercase_type_is_accepted(pipeline):
    text = VALID_CONFIG.replace("type: jsonl", "type: JSONL").replace("\n", "\r\n\r\n")
    pipeline.append_lines({"k": 1}).config_path.write_bytes(text.encode("utf-8-sig"))
    pipeline.run_once()
    assert pipeline.read_changes() == [("c", None, {"k": 1, "n": "no"})]


def test_environment_variable_value_is_not_parsed_as_yaml(pipeline):
    pipeline.append_lines({"k": 1}).config_path.write_text(VALID_CONFIG)
    pipeline.env["GREETING"] = '" }, drop: [k] # ${HOME}'
    pipeline.run_once()
    assert pipeline.read_changes() == [("c", None, {"k": 1, "n": pipeline.env["GREETING"]})]


@pytest.mark.parametrize(
    "source",
    [
        "mysql://me:hunter2@127.0.0.1:1/d",
        "{ type: mysql, url: 'mysql://me:hunter2@127.0.0.1:1/d' }",
        "{ type: mysql, url: 'mysql://me:hunter2#x@127.0.0.1:1/d' }",
        "{ type: mysql, url: 'me:hunter2@127.0.0.1:1/d' }",
        "{ type: mysql, url: 'mysql://me@127.0.0.1:1/d', password: hunter2, oops: 1 }",
    ],
)
def test_errors_do_not_contain_password(pipeline, source):
    pipeline.config_path.write_text(f"source: {source}\n" + VALID_CONFIG[VALID_CONFIG.index("sinks:") :])
    assert "hunter2" not in pipeline.run_expecting_failure()


def test_unknown_table_is_reported_with_line_number_and_suggestion(source_database, pipeline):
    source_database("CREATE TABLE orders (k INT PRIMARY KEY)")
    error = pipeline.write_config(mysql(source_database), JSONL_SINK, "Order").run_expecting_failure()
    assert ", line " in error
    assert "did you mean `orders`" in error


def test_state_directory_is_private_locked_and_versioned(pipeline):
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK).append_lines({"k": 1}).start().wait_until(pipeline.read_events)
    assert pipeline.state_directory.stat().st_mode & 0o077 == 0
    assert "another rowmill is using" in pipeline.run_expecting_failure()
    pipeline.stop()
    (pipeline.state_directory / "FORMAT").write_text("99\n")
    assert "format 99" in pipeline.run_expecting_failure()
