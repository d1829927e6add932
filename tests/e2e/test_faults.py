"""Sinks and the state directory under faults, and the `parked` command for rows that a sink rejects."""

import json
import resource
import shutil
import threading
import time

import pytest
from harness import elasticsearch, insert_rows, mysql, select_rows
from proxies import MysqlProxy, SearchProxy

TABLE = "CREATE TABLE t (k INT PRIMARY KEY, s VARCHAR(20)); INSERT INTO t VALUES (1, 'a')"


def wait_until_indexed(pipeline, source_database, search, index_name):
    """Waits until the documents in `index_name` equal the rows of the source table `t`."""

    def select_expected_documents():
        return {str(key): {"k": key, "s": text} for key, text in select_rows(source_database)}

    pipeline.wait_until_equal(lambda: search.read_documents(index_name), select_expected_documents)


def test_sink_fails_over_when_node_is_down(source_database, search, unique_name, pipeline):
    source_database(TABLE)
    with SearchProxy(search) as first_node, SearchProxy(search) as second_node:
        first_node.is_down = True
        sink = elasticsearch(first_node, hosts=[second_node.url.removeprefix("http://")])
        pipeline.write_config(mysql(source_database), sink, {"table": "t", "target": unique_name}).start()
        wait_until_indexed(pipeline, source_database, search, unique_name)
        first_node.is_down = False
        second_node.is_down = True
        source_database("UPDATE t SET s = 'b'")
        wait_until_indexed(pipeline, source_database, search, unique_name)
        assert first_node.get_bulk_actions() == second_node.get_bulk_actions() == [("index", "1")]


def test_index_write_block_parks_no_rows(source_database, search, unique_name, pipeline):
    source_database(TABLE)
    pipeline.write_config(mysql(source_database), elasticsearch(search), {"table": "t", "target": unique_name}).start()
    wait_until_indexed(pipeline, source_database, search, unique_name)
    # Elasticsearch also blocks writes when its disk is full.
    search("PUT", f"/{unique_name}/_settings", {"index.blocks.write": True})
    source_database("UPDATE t SET s = 'b'")
    pipeline.wait_until(lambda: "cluster_block_exception" in (pipeline.get_status()["sinks"][0]["last_error"] or ""))
    search("PUT", f"/{unique_name}/_settings", {"index.blocks.write": None})
    wait_until_indexed(pipeline, source_database, search, unique_name)
    assert " parked " not in pipeline.log


def test_rotated_credentials_are_reloaded_from_file(source_database, search, unique_name, pipeline):
    source_database(TABLE)
    api_key_path = pipeline.directory / "key"
    api_key_path.write_text("first\n")
    with SearchProxy(search, authorization="ApiKey first") as proxy:
        pipeline.write_config(
            mysql(source_database), elasticsearch(proxy, api_key="${file:key}"), {"table": "t", "target": unique_name}
        )
        pipeline.start()
        wait_until_indexed(pipeline, source_database, search, unique_name)
        proxy.authorization = "ApiKey second"
        source_database("UPDATE t SET s = 'b'")
        pipeline.wait_for_log("rejects the credentials")
        api_key_path.write_text("second")
        wait_until_indexed(pipeline, source_database, search, unique_name)
    assert "first" not in pipeline.log


def test_index_deleted_during_writes_is_recreated_with_its_mapping(source_database, search, unique_name, pipeline):
    source_database(TABLE)
    indexes = {unique_name: {"mappings": {"properties": {"s": {"type": "keyword"}}}}}
    pending_deletions = []

    def delete_index_and_forward(body, forward):
        if pending_deletions:
            search("DELETE", f"/{pending_deletions.pop()}")
        return forward(body)

    with SearchProxy(search) as proxy:
        pipeline.write_config(
            mysql(source_database), elasticsearch(proxy, indexes=indexes), {"table": "t", "target": unique_name}
        ).start()
        for change in ("INSERT INTO t VALUES (2, 'b'), (3, 'c')", "DELETE FROM t WHERE k = 2"):
            wait_until_indexed(pipeline, source_database, search, unique_name)
            pending_deletions.append(unique_name)
            proxy.on_bulk = delete_index_and_forward
            source_database(change)
            wait_until_indexed(pipeline, source_database, search, unique_name)
            mappings = search("GET", f"/{unique_name}/_mapping")[unique_name]["mappings"]
            assert mappings["properties"]["s"] == {"type": "keyword"}


def test_unavailable_sink_does_not_block_other_sinks_until_outbox_limit(
    source_database, target_database, search, unique_name, pipeline
):
    source_database(TABLE + "; CREATE TABLE u LIKE t")
    with MysqlProxy(target_database) as proxy:
        routes = [{"table": table, "sink": sink} for table in "tu" for sink in ("out", "search")]
        routes[1]["target"] = unique_name
        routes[3]["target"] = f"{unique_name}-u"
        sinks = {"out": mysql(proxy), "search": elasticsearch(search)}
        pipeline.write_config(mysql(source_database), None, *routes, sinks=sinks, limits={"outbox": "200kB"}).start()
        pipeline.wait_until_copied(source_database, target_database)
        proxy.on_write = lambda send: True
        source_database("UPDATE t SET s = 'b'; INSERT INTO u VALUES (1, 'new table')")
        wait_until_indexed(pipeline, source_database, search, unique_name)
        pipeline.wait_until(lambda: search.count_documents(f"{unique_name}-u"))
        insert_rows(source_database, "t", 8000, "i + 1, 'many'")
        pipeline.wait_for_log("reached `limits.outbox`")
        proxy.on_write = lambda send: send()
        pipeline.wait_until_copied(source_database, target_database)
        pipeline.wait_until_copied(source_database, target_database, "u")


@pytest.mark.parametrize("is_write_applied", [False, True])
def test_target_converges_after_disconnect_before_or_after_commit(
    source_database, target_database, pipeline, is_write_applied
):
    source_database(TABLE)
    with MysqlProxy(target_database) as proxy:
        pipeline.write_config(mysql(source_database), mysql(proxy)).start()
        pipeline.wait_until_copied(source_database, target_database)
        pending_disconnects = iter([True])

        def disconnect_on_first_write(send):
            should_disconnect = next(pending_disconnects, False)
            if is_write_applied or not should_disconnect:
                send()
            return should_disconnect

        proxy.on_write = disconnect_on_first_write
        source_database("UPDATE t SET s = 'b'; INSERT INTO t VALUES (2, 'b')")
        pipeline.wait_for_log("writing to the sink")
        source_database("UPDATE t SET s = 'c'")
        pipeline.wait_until_copied(source_database, target_database)


def test_timed_out_statement_does_not_overwrite_newer_write(source_database, target_database, pipeline):
    source_database(TABLE)
    pipeline.write_config(mysql(source_database), mysql(target_database, timeout="1s")).start()
    pipeline.wait_until_copied(source_database, target_database)
    locking_session = target_database.open_new_session()
    locking_session("BEGIN; SELECT * FROM t FOR UPDATE")
    source_database("UPDATE t SET s = 'old'")
    pipeline.wait_for_log("did not answer within")
    source_database("UPDATE t SET s = 'new'")
    locking_session("ROLLBACK")
    pipeline.wait_until_copied(source_database, target_database)


def test_sigterm_drains_outbox_or_exits_within_ten_seconds(source_database, search, unique_name, pipeline):
    source_database(TABLE)
    with SearchProxy(search) as proxy:
        pipeline.write_config(
            mysql(source_database), elasticsearch(proxy), {"table": "t", "target": unique_name}
        ).start()
        wait_until_indexed(pipeline, source_database, search, unique_name)
        for value, delay_seconds in [("drained", 1), ("kept", 12)]:
            request_received = threading.Event()

            def delay_request(body, forward, request_received=request_received, delay_seconds=delay_seconds):
                request_received.set()
                time.sleep(delay_seconds)
                return forward(body)

            proxy.on_bulk = delay_request
            source_database(f"UPDATE t SET s = '{value}'")
            pipeline.wait_until(request_received.is_set)
            pipeline.stop()
            assert search.read_documents(unique_name)["1"]["s"] == "drained"
            assert pipeline.get_status()["sinks"][0]["waiting"] == (value == "kept")
            proxy.on_bulk = lambda body, forward: forward(body)
            pipeline.start()
        wait_until_indexed(pipeline, source_database, search, unique_name)


def test_full_state_disk_stops_pipeline_with_descriptive_error(source_database, target_database, pipeline):
    source_database(TABLE)
    # Python ignores SIGXFSZ, so a write past the limit fails as on a full disk.
    pipeline.write_config(mysql(source_database), mysql(target_database)).start(restore_signals=False)
    pipeline.wait_until_copied(source_database, target_database)
    resource.prlimit(pipeline.process.pid, resource.RLIMIT_FSIZE, (200_000, 200_000))
    insert_rows(source_database, "t", 20_000, "i + 1, 'many'")
    assert pipeline.process.wait(60) == 1
    assert "if its disk is full, free some space" in pipeline.log
    pipeline.kill()
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


@pytest.mark.parametrize("corruption", ["journal", "missing", "version"])
def test_corrupt_state_is_reported_and_recovered_from_backup(source_database, target_database, pipeline, corruption):
    source_database(TABLE + "; INSERT INTO t VALUES (2, 'a')")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    shutil.copytree(pipeline.state_directory, pipeline.directory / "backup", ignore=shutil.ignore_patterns("*.sock"))
    source_database("INSERT INTO t VALUES (3, 'b'), (4, 'b'); DELETE FROM t WHERE k = 1; UPDATE t SET s = 'b'")
    pipeline.run_once()

    [journal] = pipeline.state_directory.glob("store/*.jnl")
    if corruption == "journal":
        data = journal.read_bytes()
        journal.write_bytes(data.replace(b"checkpoint", b"\xff" * 10, 1))
    elif corruption == "missing":
        journal.unlink()
    else:
        (pipeline.state_directory / "store/version").write_bytes(b"\0\0\0\0")
    assert "the state directory is damaged; restore it from a backup" in pipeline.run_expecting_failure()

    shutil.rmtree(pipeline.state_directory)
    (pipeline.directory / "backup").rename(pipeline.state_directory)
    source_database("DELETE FROM t WHERE k = 3; UPDATE t SET s = 'a' WHERE k = 2")
    pipeline.resync()
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


def test_store_error_inside_lookup_stops_pipeline_and_parks_no_row(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY); CREATE TABLE label (k INT PRIMARY KEY, s TEXT)")
    # The lookup table exceeds its memtable of 8 MiB, so its first rows are flushed to a file.
    insert_rows(source_database, "label", 1500, "i, REPEAT('label text', 1000)")
    join = {"table": "label", "on": {"k": "k"}, "select": ["s"]}
    route = {"table": "t", "transforms": [{"join": join}]}
    pipeline.write_config(mysql(source_database), mysql(target_database), route).start().wait_until_idle()

    def find_table_files():
        return [
            path for path in pipeline.state_directory.glob("store/keyspaces/*/tables/*") if path.stat().st_size > 8e6
        ]

    # The load also flushes its backlog of rows, which is no longer read.
    pipeline.wait_until(lambda: len(find_table_files()) >= 2)
    for path in find_table_files():
        with open(path, "r+b") as file:
            corrupted = file.read().replace(b"label text", b"label TEXT")
            file.seek(0)
            file.write(corrupted)
    insert_rows(source_database, "t", 1500)
    assert pipeline.process.wait(60) == 1
    assert "the state directory is damaged" in pipeline.log
    assert "parked" not in pipeline.log
    assert [route["parked"] for route in pipeline.get_status()["routes"]] == [0]


def test_nonempty_target_is_reported_and_keeps_unrelated_rows(source_database, target_database, pipeline):
    source_database(TABLE)
    target_database("CREATE TABLE t (k INT PRIMARY KEY, s VARCHAR(20)); INSERT INTO t VALUES (1, 'old'), (9, 'theirs')")
    pipeline.write_config(mysql(source_database), mysql(target_database))
    assert "t already contains data" in pipeline.run_once().stderr
    pipeline.resync()
    pipeline.run_once()
    assert select_rows(target_database) == [(1, "a"), (9, "theirs")]


def test_parked_rows_are_listed_and_retried(source_database, target_database, pipeline):
    source_database(TABLE + "; INSERT INTO t VALUES (2, 'too long')")
    target_database("CREATE TABLE t (k INT PRIMARY KEY, s CHAR(1))")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_expecting_failure()
    expected_prefix = f"route `t -> out`, {source_database.database}.t (k=2): the sink rejected it: "
    assert pipeline.run_command("parked").stdout.startswith(expected_prefix)

    pipeline.start().wait_until_idle()
    parked_row = json.loads(pipeline.run_command("parked", "--retry", "--json").stdout)
    assert "Data too long for column 's'" in parked_row["reason"]
    target_database("ALTER TABLE t MODIFY s VARCHAR(20)")
    assert pipeline.run_command("parked", "--retry").stdout == ""
    assert select_rows(target_database) == select_rows(source_database)
