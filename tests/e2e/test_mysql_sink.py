"""The MySQL sink."""

import hashlib

import pytest
from harness import JSONL_SOURCE, insert_rows, mysql, run_in_background, select_rows

TABLE_SQL = "CREATE TABLE t (a INT, b VARCHAR(9), n INT, PRIMARY KEY (a, b)); INSERT INTO t VALUES (1, 'x', 0), (1, 'y', 0), (2, 'x', 0)"
CHANGES_SQL = "UPDATE t SET n = 5 WHERE b = 'y'; UPDATE t SET a = 3 WHERE a = 2; DELETE FROM t WHERE (a, b) = (1, 'x')"


# Each type has values with no, some and all of its fraction digits.
COMPOSITE_KEY_VALUES = {
    "TIME(3)": ["'23:59:59'", "'-01:30:00.5'", "'100:00:00.125'"],
    "TIME": ["'00:00:00'", "'-01:30:00'", "'100:00:10'"],
    "DATETIME(3)": ["'2026-01-02 00:00:00'", "'2026-01-02 03:04:05.5'", "'2026-01-02 03:04:05.125'"],
    "TIMESTAMP(3)": ["'2026-01-02 00:00:00'", "'2026-01-02 03:04:05.5'", "'2026-01-02 03:04:05.125'"],
    "DECIMAL(8,3)": ["100", "-0.5", "0.125"],
    "DOUBLE": ["100", "-0.5", "0.1"],
    "FLOAT": ["100", "-0.5", "0.1"],
    "YEAR": ["0", "1901", "2155"],
    "BIT(9)": ["0", "49", "511"],
    "ENUM('2','1','a')": ["'1'", "'2'", "'a'"],
    "BINARY(3)": ["''", "'a'", "'abc'"],
}


@pytest.mark.smoke
def test_deletes_find_composite_keys_of_each_type(source_database, target_database, pipeline):
    tables = [f"t{index}" for index in range(len(COMPOSITE_KEY_VALUES))]
    for table, (column_type, values) in zip(tables, COMPOSITE_KEY_VALUES.items()):
        source_database(f"CREATE TABLE {table} (v {column_type} NOT NULL, k INT, PRIMARY KEY (v, k))")
        rows = [f"({value}, {k})" for k, value in enumerate(values * 2)]
        source_database(f"INSERT INTO {table} VALUES {', '.join(rows)}")
    pipeline.write_config(mysql(source_database), mysql(target_database), "t*").run_once()
    # The server plans a delete of one key differently from a delete of several.
    for condition in ("k = 0", "k = 1", "k = 2", "k > 2"):
        source_database("; ".join(f"DELETE FROM {table} WHERE {condition}" for table in tables))
        pipeline.run_once()
        for table, column_type in zip(tables, COMPOSITE_KEY_VALUES):
            remaining_keys = select_rows(target_database, table, "k")
            assert remaining_keys == select_rows(source_database, table, "k"), column_type


@pytest.mark.smoke
@pytest.mark.parametrize(
    "target_columns",
    [
        None,
        "a INT, b VARCHAR(9), n INT, PRIMARY KEY (a, b)",
        "N BIGINT, B CHAR(9), A BIGINT, PRIMARY KEY (B, A)",
        "n INT, a INT, b VARCHAR(9), UNIQUE (b, a)",
        "id BIGINT AUTO_INCREMENT PRIMARY KEY, a INT, b VARCHAR(9), n INT, UNIQUE (a, b)",
    ],
    ids=["missing", "primary", "reordered", "unique", "auto-increment"],
)
def test_changes_are_applied_for_each_target_key_layout(source_database, target_database, pipeline, target_columns):
    source_database(TABLE_SQL)
    if target_columns:
        target_database(f"CREATE TABLE t ({target_columns})")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    assert select_rows(target_database, columns="a, b, n") == select_rows(source_database)
    ids = select_rows(target_database, "t WHERE b = 'y'", "id")
    source_database(CHANGES_SQL)
    pipeline.run_once()
    assert select_rows(target_database, columns="a, b, n") == select_rows(source_database)
    assert select_rows(target_database, "t WHERE b = 'y'", "id") == ids


@pytest.mark.parametrize("target_columns", [None, "id CHAR(64) PRIMARY KEY, a INT, b VARCHAR(9), n INT"])
def test_hashed_key_is_written_to_id_column(source_database, target_database, pipeline, target_columns):
    source_database(TABLE_SQL)
    if target_columns:
        target_database(f"CREATE TABLE t ({target_columns})")
    route = {"table": "t", "transforms": [{"derive-key": {"columns": ["a", "b"], "hash": "sha256", "into": "id"}}]}
    pipeline.write_config(mysql(source_database), mysql(target_database), route).run_once()
    source_database(CHANGES_SQL)
    pipeline.run_once()
    assert select_rows(target_database, columns="a, b, n, id") == [
        (a, b, n, hashlib.sha256(f"{a}_{b}".encode()).hexdigest()) for a, b, n in select_rows(source_database)
    ]


@pytest.mark.parametrize("key_definition", ["KEY (a, b)", "id INT AUTO_INCREMENT PRIMARY KEY"])
def test_target_without_usable_key_is_rejected_with_suggested_alter(
    source_database, target_database, pipeline, key_definition
):
    source_database(TABLE_SQL)
    target_database(f"CREATE TABLE t (a INT, b VARCHAR(9), n INT, {key_definition})")
    pipeline.write_config(mysql(source_database), mysql(target_database))
    fix_statement = pipeline.run_expecting_failure().split("fix: ")[1]
    assert select_rows(target_database) == []
    target_database(fix_statement)
    pipeline.run_once()
    assert select_rows(target_database, columns="a, b, n") == select_rows(source_database)


def test_writing_to_source_table_is_rejected(source_database, pipeline):
    source_database(TABLE_SQL)
    pipeline.write_config(mysql(source_database), mysql(source_database))
    assert "both a source table and a target" in pipeline.run_expecting_failure()


def test_identifiers_and_values_are_escaped(source_database, target_database, pipeline):
    table = "`a ``table'; --`"
    source_database(f"CREATE TABLE {table} (`k``?` VARCHAR(40) PRIMARY KEY, `it's :x` BLOB)")
    pipeline.write_config(mysql(source_database), mysql(target_database), "a `table'; --").run_once()
    for value in ["\\'); DROP TABLE t; --", "\\", "'", "?", "\0\n\x1a", "🌲"]:
        source_database(f"INSERT INTO {table} VALUES (%s, %s)", value, value.encode() + b"\xff")
    pipeline.run_once()
    assert select_rows(target_database, table) == select_rows(source_database, table)
    source_database(f"DELETE FROM {table}")
    pipeline.run_once()
    assert select_rows(target_database, table) == []


@pytest.mark.parametrize("batch_rows", [1, 2000])
def test_rows_can_swap_unique_values(source_database, target_database, pipeline, batch_rows):
    source_database(
        "CREATE TABLE t (k INT PRIMARY KEY, u INT UNIQUE, s CHAR(1)); INSERT INTO t VALUES (1, 100, 'a'), (2, 200, 'b')"
    )
    target_database("CREATE TABLE t (k INT PRIMARY KEY, u INT UNIQUE, s CHAR(1), theirs FLOAT, note TEXT)")
    pipeline.write_config(mysql(source_database), mysql(target_database, batch={"rows": batch_rows})).run_once()
    target_database("UPDATE t SET theirs = 3.1415927, note = IF(k = 1, 'it''s', NULL)")
    target_only_values = select_rows(target_database, columns="k, theirs + 0e0, note")
    source_database(
        "BEGIN; UPDATE t SET u = -1 WHERE k = 1; UPDATE t SET u = 100 WHERE k = 2; UPDATE t SET u = 200 WHERE k = 1; COMMIT"
    )
    pipeline.run_once()
    assert select_rows(target_database, columns="k, u, s") == [(1, 200, "a"), (2, 100, "b")]
    assert select_rows(target_database, columns="k, theirs + 0e0, note") == target_only_values
    source_database("BEGIN; UPDATE t SET u = 300 WHERE k = 2; INSERT INTO t VALUES (0, 100, 'c'); COMMIT")
    pipeline.run_once()
    assert select_rows(target_database, columns="k, u, s") == [(0, 100, "c"), (1, 200, "a"), (2, 300, "b")]


def test_conflict_on_target_only_unique_key_does_not_overwrite_row(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, u INT); INSERT INTO t VALUES (1, 100)")
    target_database("CREATE TABLE t (k INT PRIMARY KEY, u INT UNIQUE)")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database("INSERT INTO t VALUES (2, 100), (3, 300)")
    assert "t (k=2)" in pipeline.run_expecting_failure()
    assert select_rows(target_database) == [(1, 100), (3, 300)]


@pytest.mark.parametrize(("old_key", "new_key"), [("abc", "ABC"), ("ABC", "abc")])
def test_key_update_that_changes_only_case_preserves_row(source_database, target_database, pipeline, old_key, new_key):
    for session in (source_database, target_database):
        session("CREATE TABLE t (k VARCHAR(9) PRIMARY KEY)")
    source_database("INSERT INTO t VALUES (%s)", old_key)
    pipeline.write_config(mysql(source_database), mysql(target_database, batch={"rows": 1, "in_flight": 1})).run_once()
    source_database("UPDATE t SET k = %s", new_key)
    pipeline.run_once()
    assert select_rows(target_database) == [(new_key,)]


def test_upsert_preserves_zero_key_generated_columns_and_child_rows(source_database, target_database, pipeline):
    schema = """SET SESSION sql_mode = 'NO_AUTO_VALUE_ON_ZERO';
        CREATE TABLE t (k INT AUTO_INCREMENT PRIMARY KEY, a INT, v INT AS (a + 1) VIRTUAL, s INT AS (a * 3) STORED,
        w DATETIME DEFAULT CURRENT_TIMESTAMP)"""
    source_database(f"{schema}; INSERT INTO t (k, a, w) VALUES (0, 4, '2003-04-05 06:07:08')")
    target_database(f"{schema}; CREATE TABLE child (k INT, FOREIGN KEY (k) REFERENCES t (k) ON DELETE CASCADE)")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    target_database("INSERT INTO child VALUES (0)")
    source_database("UPDATE t SET a = 5")
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)
    assert select_rows(target_database, "child") == [(0,)]


def test_value_exceeding_target_column_parks_only_its_row(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, s TEXT, d DECIMAL(6,3), at DATETIME(3))")
    source_database(
        "INSERT INTO t VALUES (1, 'ok', 1.5, '2026-01-02'), (2, 'too long', 0, NULL), (3, '', 1.25, NULL), (4, '', 0, '2026-01-02 00:00:00.5')"
    )
    target_database("CREATE TABLE t (k INT PRIMARY KEY, s VARCHAR(2), d DECIMAL(6,1), at DATETIME)")
    pipeline.write_config(mysql(source_database), mysql(target_database))
    assert "has 3 parked" in pipeline.run_expecting_failure()
    assert select_rows(target_database) == select_rows(source_database, "t WHERE k = 1")
    target_database("ALTER TABLE t MODIFY s TEXT, MODIFY d DECIMAL(6,3), MODIFY at DATETIME(3)")
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


def test_missing_target_column_is_reported_with_suggested_alter(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 2)")
    target_database("CREATE TABLE t (k INT PRIMARY KEY)")
    pipeline.write_config(mysql(source_database), mysql(target_database))
    fix_statement = pipeline.run_expecting_failure().splitlines()[-1].split("or run: ")[1]
    target_database(fix_statement)
    pipeline.run_once()
    assert select_rows(target_database) == [(1, 2)]


def test_created_table_adds_and_widens_columns_for_new_records(target_database, pipeline):
    pipeline.write_config({**JSONL_SOURCE, "key": ["k"]}, mysql(target_database))
    pipeline.append_lines({"k": "a", "n": 1, "later": None}, {"k": "A"}).run_once()
    pipeline.append_lines({"k": "a", "later": "x"}, {"n": 2.5, "k": "b"}).run_once()
    assert select_rows(target_database, columns="k, n, later") == [
        ("A", None, None),
        ("a", None, "x"),
        ("b", 2.5, None),
    ]


@pytest.mark.servers("8.4", "8.0", "9", "mariadb")
def test_created_table_distinguishes_keys_by_trailing_spaces(target_database, pipeline):
    pipeline.write_config({**JSONL_SOURCE, "key": ["k"]}, mysql(target_database))
    pipeline.append_lines({"k": "a"}, {"k": "a "}).run_once()
    assert select_rows(target_database) == [("a ",), ("a",)]


@pytest.mark.parametrize("destructive_statement", ["DROP TABLE t", "TRUNCATE t"])
def test_dropped_or_truncated_target_is_repopulated(source_database, target_database, pipeline, destructive_statement):
    source_database(TABLE_SQL)
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    target_database(destructive_statement)
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


def test_statements_respect_max_allowed_packet(source_database, dedicated_server, pipeline):
    target_database = dedicated_server("--max-allowed-packet=1M").create_database("copy")
    source_database("CREATE TABLE t (k INT PRIMARY KEY, b LONGBLOB)")
    insert_rows(source_database, "t", 40000, "i + 10, NULL")
    source_database(
        "INSERT INTO t VALUES (1, REPEAT(x'27', 400000)), (2, REPEAT(x'00', 400000)), (3, REPEAT(x'5C', 400000)), (4, REPEAT('z', 3000000))"
    )
    error = pipeline.write_config(mysql(source_database), mysql(target_database)).run_expecting_failure()
    assert "t (k=4)" in error
    assert "max_allowed_packet is 1048576" in error
    assert select_rows(target_database) == select_rows(source_database, "t WHERE k <> 4")


def test_deadlock_is_retried(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 0), (2, 0)")
    pipeline.write_config(mysql(source_database), mysql(target_database))
    pipeline.start().wait_until_copied(source_database, target_database)
    conflicting_session = target_database.open_new_session()
    conflicting_session("CREATE TABLE scratch (k INT); BEGIN")
    insert_rows(conflicting_session, "scratch", 500)
    conflicting_session("SELECT * FROM t WHERE k = 2 FOR UPDATE")
    source_database("UPDATE t SET n = 1")
    blocked_insert_query = (
        "SELECT 1 FROM information_schema.PROCESSLIST WHERE DB = DATABASE() AND INFO LIKE 'INSERT%' AND TIME > 0"
    )
    pipeline.wait_until(lambda: target_database(blocked_insert_query))
    run_in_background(lambda: conflicting_session("SELECT * FROM t WHERE k = 1 FOR UPDATE; ROLLBACK")).result()
    pipeline.wait_until_copied(source_database, target_database)
    assert "Deadlock" in pipeline.log


@pytest.mark.parametrize(
    "fix_statement", ["DROP TABLE t", "ALTER TABLE t DROP PRIMARY KEY, ADD PRIMARY KEY (k, tenant)"]
)
def test_target_key_that_is_no_longer_unique_is_reported(source_database, target_database, pipeline, fix_statement):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, tenant INT NOT NULL); INSERT INTO t VALUES (1, 1), (2, 1)")
    target_database(f"CREATE TABLE t LIKE {source_database.database}.t")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database("ALTER TABLE t DROP PRIMARY KEY, ADD PRIMARY KEY (k, tenant); INSERT INTO t VALUES (1, 2)")
    assert "the same values in the table's unique key" in pipeline.run_expecting_failure()
    target_database(fix_statement)
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


def test_keys_equal_only_under_target_collation_do_not_overwrite(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, name VARCHAR(9)); INSERT INTO t VALUES (1, 'Bob')")
    target_database("CREATE TABLE t (k INT, name VARCHAR(9) COLLATE utf8mb4_unicode_ci PRIMARY KEY)")
    pipeline.write_config(
        mysql(source_database),
        mysql(target_database),
        {"table": "t", "transforms": [{"derive-key": {"columns": ["name"]}}]},
    )
    pipeline.run_once()
    source_database("INSERT INTO t VALUES (2, 'bób')")
    assert "t (k=2)" in pipeline.run_expecting_failure()
    assert select_rows(target_database) == [(1, "Bob")]
    source_database("DELETE FROM t WHERE k = 1")
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)
