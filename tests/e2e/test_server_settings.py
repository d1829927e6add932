"""Global server settings do not affect replicated values, and a source restored from a backup is detected."""

import pytest
from harness import JSONL_SINK, insert_rows, mysql, select_rows
from test_position import TABLE, get_executed_gtids, purge_binlogs, reset_binlog


@pytest.mark.servers("8.4", "8.0", "9")
def test_hidden_generated_primary_key_does_not_shift_columns(dedicated_server, target_database, pipeline):
    source_database = dedicated_server(
        "--sql-generate-invisible-primary-key=ON", "--show-gipk-in-create-table-and-information-schema=OFF"
    ).create_database("d")
    source_database("CREATE TABLE t (account BIGINT NOT NULL UNIQUE, balance BIGINT); INSERT INTO t VALUES (2, 50)")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database("INSERT INTO t VALUES (800, 6)")
    pipeline.run_once()
    assert select_rows(target_database, columns="account, balance") == [(2, 50), (800, 6)]


@pytest.mark.smoke
def test_global_session_defaults_do_not_affect_results(dedicated_server, server_variant, pipeline):
    server = dedicated_server()
    source_database = server.create_database("d")
    target_database = server.create_database("copy")
    source_database(
        "CREATE TABLE t (k INT AUTO_INCREMENT PRIMARY KEY, c CHAR(5), s TEXT, z TIMESTAMP NULL, e ENUM('a', 'b'))"
    )
    insert_rows(
        source_database, "t", 50, "i, 'a', CONCAT('\\\\', CHAR(39 USING utf8mb4), 'é'), '2026-01-02 03:04:05', 'b'"
    )
    settings = [
        "sql_select_limit = 3",
        "max_join_size = 5",
        "sql_safe_updates = 1",
        "sql_auto_is_null = 1",
        "sql_quote_show_create = 0",
        "sql_mode = 'ANSI,PAD_CHAR_TO_FULL_LENGTH,NO_BACKSLASH_ESCAPES'",
        "time_zone = '+09:00'",
        "autocommit = 0",
        "completion_type = 'RELEASE'",
        "group_concat_max_len = 4",
        "character_set_results = latin1",
    ]
    if server_variant[0] in "89":
        settings += ["sql_require_primary_key = 1", "information_schema_stats_expiry = 31536000"]
    source_database("; ".join(f"SET GLOBAL {setting}" for setting in settings))
    source_database("SET GLOBAL TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
    source_database("BEGIN; INSERT INTO t (k) VALUES (99)")
    pipeline.write_config(mysql(source_database, snapshot={"chunk_rows": 10}), mysql(target_database)).run_once()
    source_database("ROLLBACK; UPDATE t SET c = 'b' WHERE k < 9; DELETE FROM t WHERE k > 40")
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)
    assert pipeline.verify()[0] == 0


def test_adding_column_to_unrouted_parent_does_not_refresh_child(source_database, target_database, pipeline):
    source_database("""CREATE TABLE p (k INT PRIMARY KEY); INSERT INTO p VALUES (1), (2);
          CREATE TABLE t (k INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES p (k) ON DELETE CASCADE); INSERT INTO t VALUES (1, 1), (2, 2)""")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database("ALTER TABLE p ADD note INT FIRST")
    assert "refresh" not in pipeline.run_once().stderr
    source_database("DELETE FROM p WHERE k = 1")
    pipeline.run_once()
    assert select_rows(target_database) == [(2, 2)]


@pytest.mark.servers("8.4-full", "5.7-full", "8.0-full", "9-full")
@pytest.mark.parametrize("binlog_state", ["shorter", "longer", "purged"])
def test_restored_source_that_reuses_gtids_is_detected(dedicated_server, target_database, pipeline, binlog_state):
    source_database = dedicated_server().create_database("d")
    source_database(TABLE)
    dumped_gtids = get_executed_gtids(source_database)
    for key in range(2, 6):
        source_database(f"INSERT INTO t VALUES ({key}, 0)")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()

    source_database("DO SLEEP(1.1); DELETE FROM t WHERE k > 1")
    reset_binlog(source_database)
    source_database(f"SET GLOBAL gtid_purged = '{dumped_gtids}'")
    for key in range(10, 40 if binlog_state == "longer" else 15):
        source_database(f"INSERT INTO t VALUES ({key}, 1)")
        if binlog_state == "purged" and key == 10:
            purge_binlogs(source_database, pipeline)
    assert "diverged from the checkpoint" in pipeline.run_expecting_failure()
    pipeline.resync()
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


@pytest.mark.servers("8.4", "5.7", "8.0", "9")
def test_toggling_gtid_mode_with_unread_transactions_loses_no_events(dedicated_server, pipeline):
    source_database = dedicated_server().create_database("d")
    source_database(TABLE + "; SET GLOBAL enforce_gtid_consistency = ON")
    pipeline.write_config(mysql(source_database), JSONL_SINK).run_once()
    for modes in (["OFF_PERMISSIVE", "ON_PERMISSIVE", "ON"], ["ON_PERMISSIVE", "OFF_PERMISSIVE", "OFF"]):
        for mode in modes:
            source_database(f"UPDATE t SET n = n + 1; UPDATE t SET n = n + 1; SET GLOBAL gtid_mode = {mode}")
        source_database("UPDATE t SET n = n + 1")
        pipeline.run_once()
    assert [event["after"]["n"] for event in pipeline.read_events()] == list(range(15))


@pytest.mark.servers("8.4-full")
def test_purge_on_server_seeded_from_dump_is_not_treated_as_divergence(dedicated_server, target_database, pipeline):
    source_database = dedicated_server().create_database("d")
    source_database("SET GLOBAL gtid_purged = '+00000000-0000-0000-0000-000000000001:1-50'")
    source_database(TABLE)
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    purge_binlogs(source_database, pipeline)
    source_database("UPDATE t SET n = 1")
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


@pytest.mark.parametrize(
    "statement",
    [
        "SET time_zone = '+05:00'; CREATE INDEX by_hour ON t (h) ALGORITHM = COPY",
        "SET sql_mode = 'PAD_CHAR_TO_FULL_LENGTH'; ALTER TABLE t MODIFY c VARCHAR(9)",
        "SET sql_mode = 'NO_ZERO_IN_DATE'; ALTER TABLE t FORCE, ALGORITHM = COPY",
    ],
)
def test_alter_that_changes_values_via_session_settings_triggers_refresh(
    source_database, target_database, pipeline, statement
):
    generated_column = ", h INT AS (HOUR(z)) STORED" if "by_hour" in statement else ""
    day = "2026-01-00" if "NO_ZERO_IN_DATE" in statement else "2026-01-01"
    source_database(f"""SET sql_mode = ''; CREATE TABLE t (k INT PRIMARY KEY, c CHAR(4), d DATE, z TIMESTAMP NULL{generated_column});
           INSERT INTO t (k, c, d, z) VALUES (1, 'a', '{day}', '2026-01-02 03:00:00')""")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    rows_before = select_rows(source_database)
    source_database.open_new_session()(statement)
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database) != rows_before


@pytest.mark.servers("8.4-full")
def test_restore_with_all_reused_gtids_purged_triggers_refresh(dedicated_server, target_database, pipeline):
    source_database = dedicated_server().create_database("d")
    source_database(TABLE)
    dumped_gtids = get_executed_gtids(source_database)
    source_database("INSERT INTO t VALUES (2, 0)")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database("DELETE FROM t WHERE k = 2")
    reset_binlog(source_database)
    source_database(f"SET GLOBAL gtid_purged = '{dumped_gtids}'; INSERT INTO t VALUES (3, 0)")
    purge_binlogs(source_database, pipeline)
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


@pytest.mark.parametrize("statement", ["CREATE INDEX i ON t (n)", "OPTIMIZE TABLE t"])
def test_ddl_with_old_alter_table_refreshes_generated_columns(source_database, target_database, pipeline, statement):
    source_database("""CREATE TABLE t (k INT PRIMARY KEY, n INT, at TIMESTAMP NULL, local_time DATETIME AS (at) STORED);
          INSERT INTO t (k, at) VALUES (1, '2026-01-02 03:04:05')""")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    rows_before = select_rows(source_database, columns="k, local_time")
    source_database.open_new_session()(f"SET old_alter_table = 1, time_zone = '+05:00'; {statement}")
    pipeline.run_once()
    rows_after = select_rows(source_database, columns="k, local_time")
    assert select_rows(target_database, columns="k, local_time") == rows_after != rows_before
