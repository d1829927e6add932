"""A MySQL target stores the source values and keys exactly; otherwise the row is parked."""

import pytest
from harness import JSONL_SOURCE, insert_rows, mysql, select_rows


def get_primary_key(session, table="t"):
    return [row[4] for row in session(f"SHOW KEYS FROM {table} WHERE Key_name = 'PRIMARY'")]


@pytest.mark.parametrize(
    ("old_type", "new_type", "value"),
    [
        ("DOUBLE", "DECIMAL(24,8)", "1234567890123456.12345678"),
        ("FLOAT", "BIGINT", "9007199254740993"),
        ("DECIMAL(9,2)", "DOUBLE", "1.5e-40"),
        ("INT UNSIGNED", "INT", "-5"),
        ("VARCHAR(9)", "INT", "12"),
    ],
)
def test_created_column_is_altered_when_source_type_changes(
    source_database, target_database, pipeline, old_type, new_type, value
):
    source_database(f"CREATE TABLE t (k INT PRIMARY KEY, v {old_type}); INSERT INTO t VALUES (1, 2)")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database(f"ALTER TABLE t MODIFY v {new_type}; INSERT INTO t VALUES (2, {value})")
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


@pytest.mark.parametrize(
    ("source_type", "target_type", "exact_value", "inexact_value"),
    [
        ("DECIMAL(12,2)", "FLOAT", "0.5", "1234567.89"),
        ("DECIMAL(9,4)", "DOUBLE(9,2)", "1.25", "1.2345"),
        ("DOUBLE", "FLOAT", "0.5", "0.123456789012"),
        ("BIGINT", "DOUBLE", "7", "9007199254740993"),
        ("DOUBLE", "INT", "2", "2.5"),
        ("VARCHAR(9)", "DECIMAL(5,1)", "'1.5'", "'1.55'"),
        ("INT", "YEAR", "2026", "26"),
        ("JSON", "INT", "'2'", "'1.5'"),
        ("INT", "ENUM('1','3','2')", "1", "2"),
        ("VARCHAR(9)", "SET('a','b')", "'a'", "'3'"),
        ("DECIMAL(3,1)", "TIME", "2", "1.5"),
        ("DATETIME", "DATE", "'2026-01-02'", "'2026-01-02 03:00:00'"),
        ("VARCHAR(30)", "DATETIME", "'2026-01-02 03:04:05'", "'2026-01-02 03:04:05.6'"),
        ("VARCHAR(9)", "ENUM('a','b')", "'a'", "'2'"),
    ],
)
def test_value_coerced_by_user_column_is_parked(
    source_database, target_database, pipeline, source_type, target_type, exact_value, inexact_value
):
    source_database(
        f"CREATE TABLE t (k INT PRIMARY KEY, v {source_type}); INSERT INTO t VALUES (1, {exact_value}), (2, {inexact_value})"
    )
    target_database(f"CREATE TABLE t (k INT PRIMARY KEY, v {target_type})")
    assert "t (k=2)" in pipeline.write_config(mysql(source_database), mysql(target_database)).run_expecting_failure()
    assert select_rows(target_database, columns="k") == [(1,)]


@pytest.mark.parametrize(("first_key", "second_key"), [("a", "A"), ("e", "é"), ("ss", "ß"), ("a", "a ")])
@pytest.mark.servers("8.4")
def test_keys_equal_under_target_collation_do_not_overwrite_each_other(
    source_database, target_database, pipeline, first_key, second_key
):
    source_database("CREATE TABLE t (k VARCHAR(9) COLLATE utf8mb4_0900_bin PRIMARY KEY, n INT)")
    target_database("CREATE TABLE t (k VARCHAR(9) COLLATE utf8mb4_unicode_ci PRIMARY KEY, n INT)")
    source_database("INSERT INTO t VALUES (%s, 1)", first_key)
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database("INSERT INTO t VALUES (%s, 2)", second_key)
    assert "parked" in pipeline.run_expecting_failure()
    assert select_rows(target_database) == [(first_key, 1)]
    source_database("DELETE FROM t WHERE n = 2")
    pipeline.run_once()
    assert select_rows(target_database) == [(first_key, 1)]
    source_database("UPDATE t SET k = %s", second_key)
    pipeline.run_once()
    assert select_rows(target_database) == [(second_key, 1)]


@pytest.mark.smoke
def test_created_table_is_altered_when_primary_key_changes(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, region CHAR(2) NOT NULL, code INT NOT NULL)")
    insert_rows(source_database, "t", 50, "i, 'eu', 1000 - i")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    target_database("ALTER TABLE t ADD INDEX users_index (code)")
    for statements, expected_key in [
        ("DROP PRIMARY KEY, ADD PRIMARY KEY (k, region); INSERT INTO t VALUES (1, 'us', 1)", ["k", "region"]),
        ("DROP PRIMARY KEY, ADD PRIMARY KEY (code); UPDATE t SET k = 7 WHERE code < 960", ["code"]),
        ("CHANGE code id BIGINT NOT NULL; DELETE FROM t WHERE id = 999", ["id"]),
    ]:
        source_database(f"ALTER TABLE t {statements}")
        pipeline.run_once()
        pipeline.wait_until_copied(source_database, target_database, timeout_seconds=0)
        assert get_primary_key(target_database) == expected_key
    assert target_database("SHOW KEYS FROM t WHERE Key_name = 'users_index'")
    assert pipeline.verify()[0] == 0
    assert [column[0] for column in target_database("SHOW COLUMNS FROM t")] == ["k", "region", "code", "id"]


@pytest.mark.parametrize(
    "columns",
    [
        ", ".join(f"c{index} VARCHAR(12) CHARACTER SET utf8mb3 DEFAULT 'twelve chars'" for index in range(210)),
        ", ".join(f"c{index} VARCHAR(250) CHARACTER SET latin1 DEFAULT 'é'" for index in range(30)),
        ", ".join(f"c{index} VARCHAR(20000) CHARACTER SET latin1 DEFAULT 'é'" for index in range(3)),
        ", ".join(f"c{index} ENUM('a', 'a long label of some length') DEFAULT 'a'" for index in range(900)),
    ],
    ids=["utf8mb3", "latin1", "long latin1", "enums"],
)
def test_table_near_row_size_limit_is_copied(source_database, target_database, pipeline, columns):
    source_database(f"CREATE TABLE t (k INT PRIMARY KEY, {columns}); INSERT INTO t (k) VALUES (1)")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    assert select_rows(target_database) == select_rows(source_database)


@pytest.mark.smoke
@pytest.mark.parametrize("is_created_by_user", [False, True])
def test_prefix_keys_and_enum_error_value_are_copied(source_database, target_database, pipeline, is_created_by_user):
    source_database("""SET sql_mode = ''; CREATE TABLE t (url TEXT NOT NULL, e ENUM('a', 'b') NOT NULL, PRIMARY KEY (url(50)));
          INSERT INTO t VALUES (REPEAT('x', 900), 'no member'), ('short', 'a')""")
    if is_created_by_user:
        target_database(f"CREATE TABLE t LIKE {source_database.database}.t")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    assert select_rows(target_database) == select_rows(source_database)
    source_database(
        "UPDATE t SET url = CONCAT(REPEAT('x', 899), 'y') WHERE url != 'short'; UPDATE t SET e = 'none' WHERE url = 'short'"
    )
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


def test_inferred_column_type_is_widened(target_database, pipeline):
    pipeline.write_config({**JSONL_SOURCE, "key": "k"}, mysql(target_database)).append_lines(
        {"k": 1, "v": 20}
    ).run_once()
    pipeline.append_lines('{"k": 2, "v": 1234567890123456.125}').run_once()
    rows = target_database("SELECT v FROM t ORDER BY k")
    assert [str(row[0].normalize()) for row in rows] == ["2E+1", "1234567890123456.125"]
    pipeline.append_lines({"k": 3, "v": "text"}).run_once()
    assert target_database.select_value("SELECT v FROM t WHERE k = 3") == "text"
    assert target_database("SELECT k FROM t WHERE v = 20") == [(1,)]


@pytest.mark.parametrize("has_rows", [True, False])
def test_created_table_replaces_long_text_key(source_database, target_database, pipeline, has_rows):
    source_database(
        "CREATE TABLE t (url TEXT NOT NULL, id INT NOT NULL, PRIMARY KEY (url(50))); INSERT INTO t VALUES ('a', 1)"
    )
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database("DO 0" if has_rows else "DELETE FROM t")
    source_database("ALTER TABLE t DROP PRIMARY KEY, ADD PRIMARY KEY (id)")
    pipeline.run_once()
    source_database("INSERT INTO t VALUES ('a', 2), (REPEAT('b', 2000), 3)")
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)
    assert get_primary_key(target_database) == ["id"]
    assert [column[0] for column in target_database("SHOW COLUMNS FROM t")] == ["url", "id"]


def test_delete_matches_numeric_key_in_text_column(target_database, pipeline):
    pipeline.write_config({**JSONL_SOURCE, "key": "k", "operation": "op"}, mysql(target_database))
    keys = ["1", "2.5", '"a"', "3.50"]
    for key in keys:
        pipeline.append_lines(f'{{"op": "c", "k": {key}}}').run_once()
    assert len(select_rows(target_database)) == 4
    pipeline.append_lines(*(f'{{"op": "d", "k": {key}}}' for key in keys)).run_once()
    assert select_rows(target_database) == []


def test_key_that_delete_cannot_match_in_user_text_column_is_parked(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k DECIMAL(4,2) PRIMARY KEY); INSERT INTO t VALUES (1.25), (1.50)")
    target_database("CREATE TABLE t (k VARCHAR(9) PRIMARY KEY)")
    pipeline.write_config(mysql(source_database), mysql(target_database))
    assert "convert the field to `text`" in pipeline.run_expecting_failure()
    assert select_rows(target_database) == [("1.25",)]


def test_key_change_of_large_table_does_not_require_confirmation(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, price INT NOT NULL)")
    insert_rows(source_database, "t", 2000, "i, i")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database("ALTER TABLE t DROP PRIMARY KEY, ADD PRIMARY KEY (k, price); DELETE FROM t WHERE k = 1")
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


def test_column_is_widened_when_type_and_name_case_change(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, price INT); INSERT INTO t VALUES (1, 1)")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database("ALTER TABLE t CHANGE price Price DECIMAL(9,2); INSERT INTO t VALUES (2, 0.75)")
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


@pytest.mark.servers("mariadb")
def test_row_with_enum_error_value_is_still_validated_strictly(source_database, target_database, pipeline):
    source_database("""SET sql_mode = ''; CREATE TABLE t (k INT PRIMARY KEY, e ENUM('a') NOT NULL, s TEXT);
          INSERT INTO t VALUES (1, 'no member', 'fits'), (2, 'no member', 'too long'), (3, 'a', 'too long')""")
    target_database("CREATE TABLE t (k INT PRIMARY KEY, e ENUM('a') NOT NULL, s VARCHAR(4))")
    pipeline.write_config(mysql(source_database), mysql(target_database))
    assert "has 2 parked" in pipeline.run_expecting_failure()
    assert select_rows(target_database) == [(1, "", "fits")]


@pytest.mark.parametrize(
    ("source_type", "target_type", "exact_value", "altered_value"),
    [
        ("VARCHAR(9)", "CHAR(9)", "'a'", "'a '"),
        ("VARBINARY(2)", "BINARY(2)", "'ab'", "'a'"),
        ("TEXT", "TINYTEXT", "'a '", "CONCAT(REPEAT('é', 127), '   ')"),
        ("INT", "INT AUTO_INCREMENT UNIQUE", "5", "NULL"),
        ("TEXT", "DATETIME(6)", "'2026-01-02 03:04:05.1234560'", "'2026-01-02 03:04:05.1234567'"),
    ],
)
def test_value_trimmed_padded_or_defaulted_by_user_column_is_parked(
    source_database, target_database, pipeline, source_type, target_type, exact_value, altered_value
):
    source_database(
        f"CREATE TABLE t (k INT PRIMARY KEY, v {source_type}); INSERT INTO t VALUES (1, {exact_value}), (2, {altered_value})"
    )
    target_database(f"CREATE TABLE t (k INT PRIMARY KEY, v {target_type})")
    assert "t (k=2)" in pipeline.write_config(mysql(source_database), mysql(target_database)).run_expecting_failure()
    assert select_rows(target_database, columns="k") == [(1,)]


def test_decimal_with_reduced_scale_and_more_integer_digits_is_copied(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, v DECIMAL(65,30)); INSERT INTO t VALUES (1, 1.5), (2, 2.25)")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database(f"ALTER TABLE t MODIFY v DECIMAL(65,0); UPDATE t SET v = {'9' * 65} WHERE k = 1")
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)
