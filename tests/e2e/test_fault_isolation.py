"""A fault pauses only the affected table, route or target, and is reported. The others keep replicating."""

import json

import pytest
from harness import JSONL_SINK, JSONL_SOURCE, elasticsearch, insert_rows, mysql, select_rows
from test_monitor import get, metric, page_of

TABLE = "CREATE TABLE t (k INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 0)"


def wait_for_problem(pipeline, text):
    """Waits until `/readyz` returns HTTP 503 with `text`, then asserts that `status` also reports `text`."""
    url = page_of(pipeline)
    pipeline.wait_until(lambda: get(f"{url}readyz")[0] == 503 and text in get(f"{url}readyz")[1])
    assert any(text in problem for problem in pipeline.get_status()["problems"])


@pytest.mark.parametrize("sink_type", ["mysql", "elasticsearch"])
def test_keyless_table_matched_by_pattern_does_not_block_other_tables(
    source_database, target_database, search, unique_name, pipeline, sink_type
):
    source_database(TABLE)
    is_mysql_sink = sink_type == "mysql"
    route = {"table": "*"} if is_mysql_sink else {"table": "*", "target": unique_name}
    sink = mysql(target_database) if is_mysql_sink else elasticsearch(search)

    def get_value():
        if is_mysql_sink:
            return target_database.select_value("SELECT n FROM t")
        return search.read_documents(unique_name)["1"]["n"]

    pipeline.write_config(mysql(source_database), sink, route).start().wait_until_idle()
    source_database("CREATE TABLE t_backup SELECT * FROM t; UPDATE t SET n = 1")
    pipeline.wait_until_equal(get_value, 1)
    wait_for_problem(pipeline, "key")
    pipeline.stop()

    source_database("UPDATE t SET n = 2")
    assert "t_backup" in pipeline.run_expecting_failure() and get_value() == 2
    source_database("DROP TABLE t_backup")
    pipeline.run_once()


@pytest.mark.servers("mariadb")
def test_unreadable_table_is_paused_until_it_is_readable(source_database, target_database, pipeline):
    source_database(TABLE)
    pipeline.write_config(mysql(source_database), mysql(target_database), "*").start().wait_until_idle()
    source_database(
        "CREATE TABLE u (k INT PRIMARY KEY, s TEXT COMPRESSED); INSERT INTO u VALUES (1, 'a'); UPDATE t SET n = 1"
    )
    pipeline.wait_until_copied(source_database, target_database)
    wait_for_problem(pipeline, "compressed")
    source_database("ALTER TABLE u MODIFY s TEXT")
    pipeline.wait_until_copied(source_database, target_database, "u")
    pipeline.wait_until_idle()


def test_write_blocked_index_does_not_block_other_targets(source_database, search, unique_name, pipeline):
    source_database(TABLE + "; CREATE TABLE u LIKE t; INSERT INTO u VALUES (1, 0)")
    routes = [{"table": table, "target": f"{unique_name}-{table}"} for table in "tu"]
    pipeline.write_config(mysql(source_database), elasticsearch(search), *routes).start().wait_until_idle()
    search("PUT", f"/{unique_name}-t/_settings", {"index.blocks.write": True})
    for value in (1, 2):
        source_database(f"UPDATE t SET n = {value}; UPDATE u SET n = {value}")
        pipeline.wait_until_equal(lambda: search.read_documents(f"{unique_name}-u")["1"]["n"], value)
    wait_for_problem(pipeline, f"the target {unique_name}-t rejects writes")
    pipeline.kill()
    search("PUT", f"/{unique_name}-t/_settings", {"index.blocks.write": None})
    pipeline.run_once()
    assert search.read_documents(f"{unique_name}-t")["1"]["n"] == 2


def test_paused_stream_route_spools_changes_without_losing_events(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, act TEXT); CREATE TABLE u (k INT PRIMARY KEY)")
    routes = [
        {"table": "t", "sink": "events", "transforms": [pipeline.install_probe_plugin(0)]},
        {"table": "u", "sink": "copy"},
    ]
    pipeline.write_config(
        mysql(source_database),
        None,
        *routes,
        sinks={"events": JSONL_SINK, "copy": mysql(target_database)},
        limits={"parked": 3},
    )
    pipeline.start().wait_until_idle()
    insert_rows(source_database, "t", 30, "i, 'fail'")
    source_database("UPDATE t SET act = 'done' WHERE k = 1; DELETE FROM t WHERE k = 30; INSERT INTO u VALUES (1)")
    pipeline.wait_until_copied(source_database, target_database, "u")
    wait_for_problem(pipeline, "changes spooled")
    assert metric(page_of(pipeline), "spooled_changes") > 20
    pipeline.kill()

    pipeline.install_probe_plugin(1)
    pipeline.run_once()
    changes = [(operation, (after or before)["k"]) for operation, before, after in pipeline.read_changes()]
    assert sorted(changes[:30]) == [("c", key) for key in range(1, 31)] and changes[30:] == [("u", 1), ("d", 30)]


def test_status_reports_parking_reason_when_all_rows_are_parked(source_database, search, unique_name, pipeline):
    source_database(TABLE)
    route = {"table": "t", "target": unique_name, "transforms": [{"fields": {"rename": {"n": "m"}}}]}
    pipeline.write_config(mysql(source_database), elasticsearch(search), route).start().wait_until_idle()
    source_database("ALTER TABLE t DROP n")
    wait_for_problem(pipeline, "parked")
    status_output = pipeline.run_command("status").stdout
    assert "flowing" not in status_output and "`n`" in status_output and "`n`" in json.dumps(pipeline.get_status())
    assert metric(page_of(pipeline), "parked_rows") == 1


def test_plugin_panic_message_has_no_mangled_symbols(pipeline):
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK, {"table": "t", "transforms": [pipeline.install_probe_plugin()]})
    pipeline.append_lines({"act": "panic"})
    error = pipeline.run_expecting_failure() + pipeline.run_command("parked").stdout
    assert "injected panic" in error and "_ZN" not in error and "_RN" not in error


def test_run_once_delivers_to_other_tables_when_one_target_is_invalid(source_database, target_database, pipeline):
    source_database(TABLE + "; CREATE TABLE u LIKE t; INSERT INTO u VALUES (1, 0)")
    pipeline.write_config(mysql(source_database), mysql(target_database), "t", "u").run_once()
    target_database("DROP TABLE t; CREATE TABLE t (k INT, n INT)")
    source_database("UPDATE t SET n = 1; UPDATE u SET n = 1")
    assert "key" in pipeline.run_expecting_failure() and select_rows(target_database, "u") == [(1, 1)]
    target_database("ALTER TABLE t ADD PRIMARY KEY (k)")
    pipeline.run_once()
    assert select_rows(target_database) == [(1, 1)]


def test_spooled_truncate_does_not_cancel_later_refresh(source_database, target_database, pipeline):
    source_database(TABLE)
    pipeline.write_config(
        mysql(source_database), mysql(target_database), {"table": "t", "transforms": [{"fields": {"drop": ["n"]}}]}
    ).run_once()
    source_database("TRUNCATE t; INSERT INTO t VALUES (2, 7)")
    pipeline.write_config(mysql(source_database), mysql(target_database))
    assert "would expose" in pipeline.run_expecting_failure()
    source_database("ALTER TABLE t ADD c INT DEFAULT 5")
    pipeline.run_expecting_failure()
    pipeline.resync("--confirm")
    pipeline.run_once()
    assert select_rows(target_database, columns="k, n, c") == [(2, 7, 5)]


def test_locked_target_table_blocks_other_tables_only_until_timeout(source_database, target_database, pipeline):
    source_database(TABLE + "; CREATE TABLE u LIKE t; INSERT INTO u VALUES (1, 0)")
    pipeline.write_config(
        mysql(source_database), mysql(target_database, timeout="1s"), "t", "u"
    ).start().wait_until_idle()
    locking_session = target_database.open_new_session()
    locking_session("LOCK TABLES t WRITE")
    for value in (1, 2):
        source_database(f"UPDATE t SET n = {value}; UPDATE u SET n = {value}")
        pipeline.wait_until_copied(source_database, target_database, "u")
    locking_session("UNLOCK TABLES")
    pipeline.wait_until_copied(source_database, target_database)


def test_dropped_lookup_table_does_not_block_other_routes_after_config_change(
    source_database, target_database, pipeline
):
    source_database(TABLE + "; CREATE TABLE u LIKE t; CREATE TABLE label LIKE t; INSERT INTO u VALUES (1, 0)")
    routes = [
        {"table": "t", "transforms": [{"join": {"table": "label", "on": {"k": "k"}, "select": ["n as label"]}}]},
        "u",
    ]
    pipeline.write_config(mysql(source_database), mysql(target_database), *routes).run_once()
    source_database("DROP TABLE label; UPDATE u SET n = 1")
    pipeline.write_config(mysql(source_database), mysql(target_database, batch={"rows": 7}), *routes)
    assert "label" in pipeline.run_expecting_failure()
    assert select_rows(target_database, "u") == [(1, 1)]
