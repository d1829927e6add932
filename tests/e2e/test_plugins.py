"""Plugins loaded from files: compilation cache, failure handling and parallel execution."""

import os
import time

import pytest
from harness import JSONL_SINK, JSONL_SOURCE, elasticsearch, insert_rows, mysql, select_rows


def test_compiled_plugins_are_cached(pipeline):
    pipeline.env["XDG_CACHE_HOME"] = str(pipeline.directory / "cache")
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK, {"table": "t", "transforms": [pipeline.install_probe_plugin()]})
    pipeline.append_lines({"k": 1}).run_once()
    assert any(file.stat().st_size > 10_000 for file in (pipeline.directory / "cache" / "rowmill").rglob("*"))


def test_frequently_loaded_cached_plugin_does_not_increase_peak_memory(pipeline):
    pipeline.env["XDG_CACHE_HOME"] = str(pipeline.directory / "cache")
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK, {"table": "t", "transforms": [pipeline.install_probe_plugin()]})
    pipeline.append_lines({"k": 1}).start()
    pipeline.wait_until(lambda: list((pipeline.directory / "cache").rglob("*.stats")))
    pipeline.wait_until_idle()
    initial_peak_megabytes = pipeline.get_peak_megabytes()
    pipeline.stop()
    (stats_file,) = (pipeline.directory / "cache").rglob("*.stats")
    high_usage_stats = "usages = 1000000\noptimized-compression = 3\n"
    stats_file.write_text(high_usage_stats)
    pipeline.start().wait_until(lambda: stats_file.read_text() != high_usage_stats)
    # Wasmtime recompresses frequently used cache entries on a background thread.
    time.sleep(1)
    assert pipeline.get_peak_megabytes() < initial_peak_megabytes + 20


@pytest.mark.parametrize(
    ("probe_action", "expected_error"),
    [
        ("fail", "this row is refused"),
        ("panic", "injected panic"),
        ("spin", "it ran for over 300ms"),
        ("exceed_memory_limit", "over 256 MiB of memory"),
        ("malform", "a decimal is not written like"),
        ("exceed_value_limit", "a value is over 64 MiB"),
        ("exceed_state_limit", "a value in the state is over 1 MiB"),
        ("exceed_row_limit", "over 100000 records"),
    ],
)
def test_failing_row_is_parked_and_other_rows_are_delivered(
    source_database, target_database, pipeline, probe_action, expected_error
):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, act TEXT); INSERT INTO t VALUES (1, 'a'), (2, 'a')")
    limits = {"plugin_time": "300ms" if probe_action == "spin" else "20s"}
    pipeline.write_config(
        mysql(source_database),
        mysql(target_database),
        {"table": "t", "transforms": [pipeline.install_probe_plugin()]},
        limits=limits,
    )
    pipeline.run_once()
    source_database("UPDATE t SET act = %s WHERE k = 1; UPDATE t SET act = 'b' WHERE k = 2", probe_action)
    error = pipeline.run_expecting_failure()
    assert "t (k=1): " in error
    assert "probe.wasm" in error
    assert expected_error in error
    assert probe_action == "fail" or "\n  in " in error, "the error for a trap must include a backtrace"
    assert select_rows(target_database, columns="k, act") == [(1, "a"), (2, "b")]

    source_database("UPDATE t SET act = 'c' WHERE k = 1")
    pipeline.run_once()
    assert select_rows(target_database, columns="k, act") == [(1, "c"), (2, "b")]


def test_reload_retries_parked_rows_and_resumes_paused_route(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, act TEXT); INSERT INTO t VALUES (0, 'a')")
    pipeline.write_config(
        mysql(source_database), mysql(target_database), {"table": "t", "transforms": [pipeline.install_probe_plugin()]}
    )
    pipeline.start().wait_until_copied(source_database, target_database)
    insert_rows(source_database, "t", 1500, "i, 'fail'")
    pipeline.wait_for_log("is paused")
    source_database("DELETE FROM t WHERE k = 0")
    pipeline.install_probe_plugin(1)
    pipeline.wait_until_copied(source_database, target_database)
    pipeline.stop()
    pipeline.run_once()


def test_stream_sink_preserves_per_key_order_after_parked_event(pipeline):
    pipeline.write_config(
        {**JSONL_SOURCE, "key": ["k"]}, JSONL_SINK, {"table": "t", "transforms": [pipeline.install_probe_plugin()]}
    )
    update = {"op": "u", "before": {"k": 1, "act": "b"}, "after": {"k": 1, "act": "c"}}
    pipeline.append_lines({"k": 1, "act": "fail"}, {"k": 2, "act": "a"}, update)
    assert "has 2 parked" in pipeline.run_expecting_failure()
    pipeline.install_probe_plugin(1)
    pipeline.run_once()
    assert [event["after"]["act"] for event in pipeline.read_events()] == ["a", "fail", "c"]


def test_emitted_records_are_retracted_when_source_row_changes(source_database, search, unique_name, pipeline):
    source_database(
        "CREATE TABLE t (k INT PRIMARY KEY, act TEXT, n INT); INSERT INTO t VALUES (1, 'split', 3), (2, '', 0)"
    )
    pipeline.write_config(
        mysql(source_database),
        elasticsearch(search),
        {"table": "t", "target": unique_name, "transforms": [pipeline.install_probe_plugin()]},
    )
    pipeline.run_once()
    assert set(search.read_documents(unique_name)) == {"1_0", "1_1", "1_2", "2"}
    source_database("UPDATE t SET n = 1 WHERE k = 1; UPDATE t SET act = 'delete' WHERE k = 2")
    pipeline.run_once()
    assert set(search.read_documents(unique_name)) == {"1_0"}


def test_pause_during_refresh_does_not_retract_existing_rows(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, act TEXT)")
    insert_rows(source_database, "t", 300, "i, IF(i <= 20, 'fail', 'a')")
    target_database("CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, k INT UNIQUE, act TEXT, version INT)")
    route = {"table": "t", "transforms": [pipeline.install_probe_plugin(1)]}
    pipeline.write_config(mysql(source_database), mysql(target_database), route, limits={"parked": 10}).run_once()
    ids = select_rows(target_database, columns="id, k")
    pipeline.install_probe_plugin(0)
    assert "is paused" in pipeline.run_expecting_failure()
    pipeline.write_config(mysql(source_database), mysql(target_database), route)
    assert "has 20 parked" in pipeline.run_expecting_failure()
    assert select_rows(target_database, columns="id, k") == ids


def test_plugin_log_is_rate_limited_and_escapes_newlines(pipeline):
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK, {"table": "t", "transforms": [pipeline.install_probe_plugin()]})
    log = pipeline.append_lines({"act": "exceed_log_limit"}).run_once().stderr
    assert 0 < log.count("repeated message ERROR forged") < 1000
    assert "the rest are dropped" in log


def test_slow_plugin_runs_in_parallel_and_preserves_order(pipeline):
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK, {"table": "t", "transforms": [pipeline.install_probe_plugin()]})
    pipeline.append_lines(*({"act": "consume_cpu", "n": n, "padding": "x" * 200} for n in range(20_000))).run_once()
    events = [event["after"] for event in pipeline.read_events()]
    assert [event["n"] for event in events] == list(range(20_000))
    instance_count = sum(event["calls"] == 1 for event in events)
    assert (instance_count > 1) == (len(os.sched_getaffinity(0)) > 1)
