"""Chunked snapshots that run concurrently with binlog streaming."""

import re
import time

import pytest
from harness import JSONL_SINK, elasticsearch, insert_rows, mysql, run_in_background, select_rows

KEY_CASES = {
    "collated": (
        "k VARCHAR(8) COLLATE utf8mb4_unicode_ci PRIMARY KEY",
        "('ant'), ('Bee'), ('cow'), ('Élk'), ('fox'), ('Yak'), ('y\\'k')",
    ),
    "gbk": ("k VARCHAR(8) CHARSET gbk PRIMARY KEY", "('山'), ('a'), ('啊'), ('B'), ('中')"),
    "binary": ("k VARBINARY(4) PRIMARY KEY", "(''), (x'00'), (x'0000'), (x'27'), (x'5C'), (x'FF')"),
    "composite": ("a INT, b INT, PRIMARY KEY (b, a)", "(1,-4), (2,-4), (3,-4), (1,0), (1,9), (2,9), (3,9)"),
    "unsigned": (
        "k BIGINT UNSIGNED PRIMARY KEY",
        "(1), (10000000000000000000), (10000000000000000001), (18000000000000000000), (18446744073709551615)",
    ),
    "enum": ("k ENUM('z','3','a','1','m') PRIMARY KEY", "(1), (2), (3), (4), (5)"),
    "mixed": (
        "a DECIMAL(30,10), b DATETIME(3), c FLOAT, d BIT(9), PRIMARY KEY (a, b, c, d)",
        "(1e15, '2026-01-02', 0.1, 1), (1e15, '2026-01-02', 0.1, 300), (1e15, '2026-01-02', 0.2, 0), (1e15, '2026-01-02 00:00:00.001', 0, 0), "
        "(1000000000000000.0000000001, '2000-01-01', 0, 0)",
    ),
    "unique": ("maybe INT UNIQUE, k INT NOT NULL UNIQUE", "(NULL, 5), (NULL, 4), (1, 3), (2, 2), (NULL, 1)"),
}


@pytest.mark.smoke
@pytest.mark.parametrize("key_case", KEY_CASES)
def test_chunked_snapshot_reads_each_row_once_for_every_key_type(source_database, target_database, pipeline, key_case):
    columns, values = KEY_CASES[key_case]
    source_database(
        f"CREATE TABLE t ({columns}); INSERT INTO t VALUES {values}; ALTER TABLE t ADD n INT NOT NULL DEFAULT 0"
    )
    for parallel in (1, 3):
        pipeline.state_directory = pipeline.directory / f"state{parallel}"
        routes = [{"table": "t", "sink": sink} for sink in ("events", "copy")]
        source = mysql(source_database, snapshot={"chunk_rows": 2, "parallel": parallel})
        pipeline.write_config(source, None, *routes, sinks={"events": JSONL_SINK, "copy": mysql(target_database)})
        pipeline.run_once()
        keys = [event["source"]["key"] for event in pipeline.read_events()]
        assert len(keys) == len(set(keys)) == len(select_rows(source_database))
        (pipeline.directory / "events.jsonl").unlink()

    # A partial row image triggers a re-read of the row by key.
    pipeline.write_config(source, None, routes[1], sinks={"copy": mysql(target_database)})
    source_database("SET SESSION binlog_row_image = MINIMAL; UPDATE t SET n = 1; DELETE FROM t LIMIT 1")
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


@pytest.mark.smoke
@pytest.mark.parametrize("parallel", [1, 2])
def test_binlog_changes_take_precedence_over_snapshot_chunks(source_database, target_database, pipeline, parallel):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, n INT)")
    insert_rows(source_database, "t", 2000, "i, 0")
    pipeline.write_config(
        mysql(source_database, snapshot={"chunk_rows": 20, "parallel": parallel}), mysql(target_database)
    )
    pipeline.start()
    step = 0
    while " loaded " not in pipeline.log and pipeline.process.poll() is None:
        step += 1
        source_database(f"""UPDATE t SET n = n + 1 WHERE k % 97 = {step % 97}; DELETE FROM t WHERE k % 499 = {step * 7 % 499};
               UPDATE IGNORE t SET k = 2001 - k + 2000 * {step % 2} WHERE k % 331 = {step % 331}""")
    pipeline.wait_until_copied(source_database, target_database)
    assert step > 3


def test_snapshot_resumes_mid_table_after_kill(source_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY)")
    insert_rows(source_database, "t", 3000)
    pipeline.write_config(mysql(source_database, snapshot={"rows_per_second": 1000}), JSONL_SINK)
    for event_count in (1200, 2400):
        pipeline.start().wait_until(lambda event_count=event_count: len(pipeline.read_events()) >= event_count)
        pipeline.kill()
    pipeline.run_once()
    keys = [event["after"]["k"] for event in pipeline.read_events()]
    assert set(keys) == set(range(1, 3001))
    assert keys.count(1) == 1


def test_rows_per_second_throttles_snapshot(source_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY)")
    insert_rows(source_database, "t", 200)
    start_time = time.monotonic()
    pipeline.write_config(mysql(source_database, snapshot={"rows_per_second": 100}), JSONL_SINK).run_once()
    assert len(pipeline.read_events()) == 200
    assert time.monotonic() - start_time >= 1.7


@pytest.mark.huge
def test_chunk_memory_is_bounded_for_large_rows(source_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, b LONGBLOB); SET sql_log_bin = 0")
    insert_rows(source_database, "t", 700, "i, IF(i > 300, REPEAT('x', 1000000), '')")
    pipeline.write_config(
        mysql(source_database), JSONL_SINK, {"table": "t", "transforms": [{"fields": {"drop": ["b"]}}]}
    )
    pipeline.start().wait_for_log(" loaded ")
    pipeline.wait_until_equal(lambda: [event["after"]["k"] for event in pipeline.read_events()], list(range(1, 701)))
    # The table contains 400 MB.
    assert pipeline.get_peak_megabytes() < 250
    source_database("DROP TABLE t")


@pytest.mark.servers("8.4")
def test_chunk_size_is_bounded_by_output_size_for_unchanged_rows(dedicated_server, target_database, pipeline):
    source_database = dedicated_server().create_database("d")
    source_database("CREATE TABLE t (k INT PRIMARY KEY)")
    insert_rows(source_database, "t", 8000)
    padded_route = {"table": "t", "transforms": [{"fields": {"constants": {"padding": "x" * 2000}}}]}
    pipeline.write_config(mysql(source_database), mysql(target_database), padded_route).run_once()
    source_database("SET GLOBAL log_output = 'TABLE', GLOBAL general_log = ON")
    pipeline.resync()
    pipeline.run_once()
    query_log = str(source_database("SELECT argument FROM mysql.general_log WHERE command_type = 'Prepare'"))
    limits = [int(limit) for limit in re.findall(r"ORDER BY \S+ LIMIT (\d+)", query_log)]
    assert len(limits) > 3
    assert max(limits) * 2000 < 5e6


@pytest.mark.smoke
def test_keyless_table_is_loaded_under_concurrent_writes(source_database, search, unique_name, pipeline):
    source_database("CREATE TABLE t (code INT, n INT)")
    insert_rows(source_database, "t", 500, "i, 0")
    route = {"table": "t", "target": unique_name, "transforms": [{"derive-key": {"columns": ["code"]}}]}
    pipeline.write_config(mysql(source_database, snapshot={"rows_per_second": 400}), elasticsearch(search), route)
    pipeline.start().wait_until(lambda: search.count_documents(unique_name))
    source_database(
        "UPDATE t SET n = 1 WHERE code % 2; DELETE FROM t WHERE code % 5 = 0; UPDATE t SET code = -code WHERE code % 7 = 0"
    )
    pipeline.wait_for_log(" loaded ")
    pipeline.wait_until_equal(
        lambda: search.read_documents(unique_name),
        {str(code): {"code": code, "n": n} for code, n in select_rows(source_database)},
    )


@pytest.mark.smoke
def test_logged_but_not_yet_visible_row_is_not_lost(dedicated_server, server_variant, pipeline):
    server = dedicated_server()
    source_database = server.create_database("d")
    target_database = server.create_database("copy")
    source_database("CREATE TABLE t (k INT PRIMARY KEY); INSERT INTO t VALUES (1)")
    target_database("CREATE TABLE t (k INT PRIMARY KEY)")
    role = "source" if re.match("8|9", server_variant) else "master"
    if "mariadb" in server_variant:
        source_database("SET GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC")
    else:
        source_database(f"INSTALL PLUGIN rpl_semi_sync_{role} SONAME 'semisync_{role}.so'")
    source_database(f"SET GLOBAL rpl_semi_sync_{role}_timeout = 60000, GLOBAL rpl_semi_sync_{role}_enabled = ON")
    insert_future = run_in_background(lambda: source_database.open_new_session()("INSERT INTO t VALUES (2)"))
    pipeline.wait_until(
        lambda: any("semi-sync" in str(process).lower() for process in source_database("SHOW PROCESSLIST"))
    )
    pipeline.write_config(mysql(source_database), JSONL_SINK).start().wait_for_log("reading mysql")
    assert select_rows(source_database) == [(1,)]
    source_database(f"DO SLEEP(0.5); SET GLOBAL rpl_semi_sync_{role}_enabled = OFF")
    insert_future.result()
    pipeline.wait_for_log(" loaded ")
    pipeline.stop()
    assert [event["after"] for event in pipeline.read_events()] == [{"k": 1}, {"k": 2}]
