"""Plugin state: each source change updates the state exactly once."""

import time

import pytest
from harness import JSONL_SINK, JSONL_SOURCE, mysql, select_rows

TABLE_SQL = "CREATE TABLE t (k INT PRIMARY KEY, g INT, act TEXT)"
COUNTS_QUERY = "SELECT g, COUNT(*) FROM t GROUP BY g"


def build_counting_route(pipeline, version=0, **settings):
    probe = {pipeline.install_probe_plugin(version): {"count": "g", **settings}}
    return {
        "table": "t",
        "transforms": [probe, {"derive-key": {"columns": ["g"]}}, {"fields": {"keep": ["g", "count", "version"]}}],
    }


def has_exact_counts(source_database, target_database):
    return select_rows(target_database, columns="g, count") == sorted(source_database(COUNTS_QUERY), key=repr)


def test_reload_preserves_state_and_refreshes_outputs(source_database, target_database, pipeline):
    source_database(f"{TABLE_SQL}; INSERT INTO t VALUES (3, 1, ''), (4, 2, '')")
    pipeline.write_config(mysql(source_database), mysql(target_database), build_counting_route(pipeline))
    pipeline.start().wait_until(lambda: has_exact_counts(source_database, target_database))
    # The most recent change has the lowest key, so refresh order differs from change order.
    source_database("INSERT INTO t VALUES (1, 1, '')")
    pipeline.wait_until(lambda: has_exact_counts(source_database, target_database))
    pipeline.install_probe_plugin(7)
    pipeline.wait_for_log("refreshed")
    pipeline.wait_until_equal(lambda: select_rows(target_database, columns="g, count, version"), [(1, 2, 7), (2, 1, 7)])
    pipeline.stop()
    target_database("DROP TABLE t")
    pipeline.run_once()
    assert has_exact_counts(source_database, target_database)


@pytest.mark.parametrize(("settings", "expected_count"), [({}, 2), ({"expiry": 0}, 1)])
def test_state_expires_only_if_expiry_is_set(pipeline, settings, expected_count):
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK, build_counting_route(pipeline, **settings)).append_lines(
        {"g": 1}
    ).run_once()
    start_timestamp = int(time.time())
    pipeline.wait_until(lambda: time.time() > start_timestamp + 1)
    pipeline.append_lines({"g": 1}).run_once()
    assert pipeline.read_events()[-1]["after"]["count"] == expected_count


def test_exceeding_state_limit_parks_row(pipeline):
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK, build_counting_route(pipeline), limits={"state": "100B"})
    pipeline.append_lines(*({"g": g} for g in range(10)), {"g": 0})
    assert "raise `limits.state`" in pipeline.run_expecting_failure()
    assert pipeline.read_events()[-1]["after"] == {"g": 0, "version": 0, "count": 2}


def test_state_is_preserved_when_plugin_with_same_file_name_is_prepended(pipeline):
    for directory_name in ("old", "new"):
        (pipeline.directory / directory_name).mkdir()
        (pipeline.directory / pipeline.install_probe_plugin()).rename(
            pipeline.directory / directory_name / "plugin.wasm"
        )
    old_plugin, new_plugin = ({f"./{directory_name}/plugin.wasm": {"count": "g"}} for directory_name in ("old", "new"))
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK, {"table": "t", "transforms": [old_plugin]})
    pipeline.append_lines({"g": 1}, {"g": 1}).run_once()
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK, {"table": "t", "transforms": [new_plugin, old_plugin]})
    pipeline.append_lines({"g": 1}).run_once()
    assert pipeline.read_events()[-1]["after"]["count"] == 3
