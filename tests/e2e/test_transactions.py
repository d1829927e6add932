"""Only committed changes are emitted, and transactions of any size use bounded memory."""

import pytest
from devkit.oracle import compute_checksum
from harness import JSONL_SINK, insert_rows, mysql, select_rows


def read_event_keys(pipeline):
    return [event["after"]["k"] for event in pipeline.read_events()]


def prepare_xa_insert(source_database, xid, k):
    session = source_database.open_new_session()
    session(f"XA START '{xid}'; INSERT INTO t VALUES ({k}); XA END '{xid}'; XA PREPARE '{xid}'")
    return session


@pytest.mark.smoke
def test_prepared_xa_transactions_are_resolved_after_restart(dedicated_server, pipeline):
    source_database = dedicated_server().create_database("d")
    source_database("CREATE TABLE t (k INT PRIMARY KEY)")
    pipeline.write_config(mysql(source_database), JSONL_SINK).run_once()
    rollback_session = prepare_xa_insert(source_database, "u", 1)
    commit_session = prepare_xa_insert(source_database, "V", 2)
    source_database(
        "FLUSH BINARY LOGS; INSERT INTO t VALUES (3); XA START 'w'; INSERT INTO t VALUES (4); XA END 'w'; XA COMMIT 'w' ONE PHASE"
    )
    pipeline.run_once()
    assert read_event_keys(pipeline) == [3, 4]
    rollback_session("XA ROLLBACK 'u'")
    commit_session("XA COMMIT 'V'")
    for _ in range(2):
        pipeline.run_once()
        assert read_event_keys(pipeline) == [3, 4, 2]


@pytest.mark.smoke
def test_xa_transaction_prepared_before_snapshot_is_applied_on_commit(dedicated_server, pipeline):
    server = dedicated_server()
    source_database = server.create_database("d")
    target_database = server.create_database("copy")
    source_database("CREATE TABLE t (k INT PRIMARY KEY); INSERT INTO t VALUES (1)")
    prepared_session = prepare_xa_insert(source_database, "v", 2)
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    assert select_rows(target_database) == [(1,)]
    prepared_session("XA COMMIT 'v'")
    pipeline.run_once()
    assert select_rows(target_database) == [(1,), (2,)]


@pytest.mark.smoke
def test_rows_rolled_back_to_savepoint_are_not_emitted(dedicated_server, server_variant, pipeline):
    server = dedicated_server("--loose-gtid-mode=OFF", "--loose-enforce-gtid-consistency=OFF")
    source_database = server.create_database("d")
    source_database("CREATE TABLE t (k INT PRIMARY KEY); CREATE TABLE side (k INT) ENGINE = MyISAM")
    pipeline.write_config(mysql(source_database), JSONL_SINK).run_once()

    def build_insert(key):
        # UUID() forces row-based logging when binlog_format is MIXED.
        return f"INSERT INTO t VALUES ({key} + 0 * LENGTH(UUID()))"

    # After a non-transactional write, 5.7 and MariaDB log the rolled-back rows and the ROLLBACK TO. Later versions do not.
    source_database(f"""SET SESSION binlog_format = MIXED; BEGIN; {build_insert(1)}; SAVEPOINT m; {build_insert(2)}; SAVEPOINT n; {build_insert(4)};
           INSERT INTO side VALUES (0); CREATE TEMPORARY TABLE scratch (k INT);
           ROLLBACK TO n; {build_insert(5)}; ROLLBACK TO M; {build_insert(3)}; COMMIT""")
    is_logged = any(event[5].lower() == "rollback to `m`" for event in source_database("SHOW BINLOG EVENTS"))
    assert is_logged == server_variant.startswith(("5.7", "mariadb"))
    pipeline.run_once()
    assert read_event_keys(pipeline) == [1, 3]


@pytest.mark.smoke
@pytest.mark.servers("8.4", "8.0", "9", "mariadb")
def test_compressed_transactions_are_replicated_without_refresh(dedicated_server, server_variant, pipeline):
    options = (
        ["--log-bin-compress", "--log-bin-compress-min-len=10"]
        if "mariadb" in server_variant
        else ["--binlog-transaction-compression"]
    )
    server = dedicated_server(*options)
    source_database = server.create_database("d")
    target_database = server.create_database("copy")
    source_database("CREATE TABLE t (k INT PRIMARY KEY, s TEXT)")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    for statement in ("SELECT 1", "ALTER TABLE t ADD INDEX (s(5))"):
        source_database(f"{statement}; DELETE FROM t")
        insert_rows(source_database, "t", 3000, "i, REPEAT('a', 100)")
        source_database("UPDATE t SET s = CONCAT(s, k); DELETE FROM t WHERE k % 3 = 0")
        assert "refresh" not in pipeline.run_once().stderr
        assert select_rows(target_database) == select_rows(source_database)
    binlog_file = source_database("SHOW BINARY LOGS")[-1][0]
    event_types = {event[2].lower() for event in source_database(f"SHOW BINLOG EVENTS IN '{binlog_file}'")}
    assert event_types & {"transaction_payload", "write_rows_compressed_v1"}


def test_large_transaction_resumes_from_last_batch_after_kill(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, s TEXT)")
    routes = [{"table": "t", "sink": sink} for sink in ("events", "copy")]
    pipeline.write_config(
        mysql(source_database), None, *routes, sinks={"events": JSONL_SINK, "copy": mysql(target_database)}
    )
    pipeline.run_once()
    insert_rows(source_database, "t", 300_000, "i, REPEAT('x', 100)")
    pipeline.start().wait_until(lambda: select_rows(target_database, "(SELECT k FROM t LIMIT 1) s"))
    pipeline.kill()
    event_count_before_kill = len(pipeline.read_events())
    pipeline.run_once()
    assert compute_checksum(target_database, "t") == compute_checksum(source_database, "t")
    assert event_count_before_kill < 300_000
    assert set(read_event_keys(pipeline)) == set(range(1, 300_001))
    assert read_event_keys(pipeline).count(read_event_keys(pipeline)[0]) == 1


@pytest.mark.huge
@pytest.mark.timeout(1500)
def test_ten_million_row_transaction_uses_bounded_memory(dedicated_server, pipeline):
    source_database, target_database = (
        dedicated_server("--innodb-buffer-pool-size=2G", "--innodb-redo-log-capacity=2G").create_database("d")
        for _ in range(2)
    )
    source_database("CREATE TABLE t (k INT PRIMARY KEY, s VARCHAR(20))")
    pipeline.write_config(mysql(source_database), mysql(target_database)).start().wait_for_log(" loaded ")
    insert_rows(source_database, "t", 10_000_000, "i, CONCAT('row ', i)")
    source_database("INSERT INTO t VALUES (0, 'end')")
    pipeline.wait_until(lambda: select_rows(target_database, "t WHERE k = 0"), 900)
    pipeline.wait_until_equal(
        lambda: compute_checksum(target_database, "t"), compute_checksum(source_database, "t"), 200
    )
    print(f"peak memory: {pipeline.get_peak_megabytes():.0f} MB")
    assert pipeline.get_peak_megabytes() < 300


@pytest.mark.huge
@pytest.mark.timeout(1500)
def test_transaction_over_four_gibibytes_resumes_with_bounded_memory(dedicated_server, pipeline):
    server = dedicated_server("--innodb-buffer-pool-size=1G", "--innodb-redo-log-capacity=2G")
    source_database = server.create_database("d")
    target_database = server.create_database("copy")
    source_database("CREATE TABLE t (k INT PRIMARY KEY, b LONGBLOB)")
    pipeline.write_config(
        mysql(source_database), mysql(target_database), {"table": "t", "transforms": [{"fields": {"drop": ["b"]}}]}
    )
    pipeline.run_once()
    insert_rows(source_database, "t", 4300, "i, REPEAT('x', 1048576)")
    source_database("INSERT INTO t VALUES (0, 'end')")
    assert max(size for _, size, *_ in source_database("SHOW BINARY LOGS")) > 1 << 32
    pipeline.start().wait_until(lambda: len(select_rows(target_database) or []) > 4100, 900)
    print(f"peak memory: {pipeline.get_peak_megabytes():.0f} MB")
    assert pipeline.get_peak_megabytes() < 300
    pipeline.kill()
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database, columns="k")
