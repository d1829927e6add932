"""Hot reload of plugins and routes."""

import re
import threading
from pathlib import Path

import pytest
from harness import JSONL_SINK, JSONL_SOURCE, elasticsearch, insert_rows, mysql, run_in_background, select_rows


def get_resident_megabytes(pipeline):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pipeline.process.pid}/status").read_text())[1]) / 1024


def test_100_reloads_under_load_cause_no_loss_reordering_or_leak(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, n INT)")
    insert_rows(source_database, "t", 10, "i, 0")
    pipeline.env["XDG_CACHE_HOME"] = str(pipeline.directory / "cache")
    routes = [
        {"table": "t", "sink": sink, "transforms": [pipeline.install_probe_plugin(0)]} for sink in ("events", "copy")
    ]
    pipeline.write_config(
        mysql(source_database), None, *routes, sinks={"events": JSONL_SINK, "copy": mysql(target_database)}
    )
    pipeline.start().wait_for_log(" loaded ", 2)
    stop_event = threading.Event()

    def update_rows():
        session = source_database.open_new_session()
        while not stop_event.wait(0.02):
            session("UPDATE t SET n = n + 1")

    writer = run_in_background(update_rows)
    memory_samples = []
    mapping_counts = []
    for reload_number in range(1, 101):
        # Cycling through 4 versions uses the compilation cache. Each reload still creates new instances.
        pipeline.install_probe_plugin(reload_number % 4)
        pipeline.wait_until_equal(
            lambda: select_rows(target_database, columns="DISTINCT version"), [(reload_number % 4,)]
        )
        memory_samples.append(get_resident_megabytes(pipeline))
        mapping_counts.append(Path(f"/proc/{pipeline.process.pid}/maps").read_text().count("\n"))
    stop_event.set()
    writer.result()
    pipeline.wait_until_copied(source_database, target_database)
    pipeline.stop()

    final_value = source_database.select_value("SELECT MAX(n) FROM t")
    events = [event["after"] for event in pipeline.read_events()]
    for k in range(1, 11):
        assert [event["n"] for event in events if event["k"] == k] == list(range(final_value + 1))
    print(f"resident MB: {[round(size) for size in memory_samples[::10]]}; mappings: {mapping_counts[::10]}")
    # A leaked instance would increase both the resident size and the number of memory mappings.
    assert min(memory_samples[-10:]) < max(memory_samples[10:20]) + 20
    assert min(mapping_counts[-10:]) < max(mapping_counts[10:20]) + 30


@pytest.mark.parametrize(
    "fault", ["partially written", "another world", "rejected settings", "bad file", "another sink"]
)
def test_invalid_edit_leaves_previous_version_running(pipeline, fault):
    def write_config(sink=JSONL_SINK, **settings):
        return pipeline.write_config(JSONL_SOURCE, sink, {"table": "t", "transforms": [{"./probe.wasm": settings}]})

    wasm_path = pipeline.directory / pipeline.install_probe_plugin(1)
    write_config().append_lines({"k": 1}).start().wait_until(pipeline.read_events)
    edits_by_fault = {
        "partially written": (lambda: wasm_path.write_bytes(wasm_path.read_bytes()[:5000]), "partially written"),
        "another world": (lambda: wasm_path.write_bytes(b"\0asm\x0d\0\x01\0"), "does not fit the `transform` world"),
        "rejected settings": (lambda: write_config(ecko=True), "unknown field `ecko`"),
        "bad file": (lambda: pipeline.config_path.write_text("routes: ["), "pipeline.yaml, line 1"),
        "another sink": (lambda: write_config({**JSONL_SINK, "path": "other"}), "requires a restart"),
    }
    apply_edit, message = edits_by_fault[fault]
    apply_edit()
    pipeline.wait_until(lambda: message in (pipeline.get_status()["reload_error"] or ""))
    pipeline.append_lines({"k": 2})
    pipeline.wait_until_equal(lambda: [event["after"]["version"] for event in pipeline.read_events()], [1, 1])


def test_rewriting_identical_files_does_not_trigger_reload(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY); INSERT INTO t VALUES (1)")
    route = {"table": "t", "transforms": [pipeline.install_probe_plugin(1)]}
    pipeline.write_config(mysql(source_database), mysql(target_database), route)
    pipeline.start().wait_until_copied(source_database, target_database)
    pipeline.install_probe_plugin(1)
    pipeline.write_config(mysql(source_database), mysql(target_database), route)
    source_database("DO SLEEP(0.6)")
    pipeline.install_probe_plugin(2)
    pipeline.wait_until_equal(lambda: select_rows(target_database), [(1, 2)])
    assert pipeline.log.count("runs its new") == pipeline.log.count("refreshing") == 1


@pytest.mark.parametrize(("on_change", "expected_ids"), [("refresh", {"a", "b"}), ("new-changes", {"1", "b"})])
def test_on_change_controls_whether_existing_documents_are_refreshed(
    source_database, search, unique_name, pipeline, on_change, expected_ids
):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, code TEXT); INSERT INTO t VALUES (1, 'a'), (2, 'x')")
    route = {"table": "t", "target": unique_name, "on_change": on_change}
    pipeline.write_config(mysql(source_database), elasticsearch(search), route)
    pipeline.start().wait_until(lambda: search.count_documents(unique_name) == 2)
    pipeline.write_config(
        mysql(source_database), elasticsearch(search), {**route, "transforms": [{"derive-key": {"columns": ["code"]}}]}
    )
    pipeline.wait_for_log("runs its new transforms")
    source_database("UPDATE t SET code = 'b' WHERE k = 2")
    pipeline.wait_until_equal(lambda: set(search.read_documents(unique_name)), expected_ids)


def test_routes_can_be_added_and_removed_under_load(source_database, target_database, pipeline):
    for table in ("t", "u"):
        source_database(f"CREATE TABLE {table} (k INT AUTO_INCREMENT PRIMARY KEY); INSERT INTO {table} VALUES ()")

    def write_config(*tables):
        routes = [{"table": "t", "sink": "events"}, *({"table": table, "sink": "copy"} for table in tables)]
        return pipeline.write_config(
            mysql(source_database), None, *routes, sinks={"events": JSONL_SINK, "copy": mysql(target_database)}
        )

    def insert_rows_and_check_reload(edit_index):
        source_database("INSERT INTO t VALUES (); INSERT INTO u VALUES ()")
        return pipeline.log.count("reading mysql") > edit_index + 1

    write_config("t").start().wait_for_log(" loaded ", 2)
    for edit_index, tables in enumerate([("t", "u"), ("u", "misspelt"), ("u", "t")]):
        write_config(*tables)
        pipeline.wait_until(lambda edit_index=edit_index: insert_rows_and_check_reload(edit_index))
    for table in ("t", "u"):
        pipeline.wait_until_copied(source_database, target_database, table)
    pipeline.stop()
    assert [(event["after"]["k"],) for event in pipeline.read_events()] == source_database("SELECT k FROM t ORDER BY k")
