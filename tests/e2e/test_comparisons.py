"""A seeded matrix of comparisons across types, character sets and collations, with the server as the oracle."""

import itertools
import json
import random

import pytest
from harness import JSONL_SINK, mysql

NUMBERS = [0, 1, 2, 7, -7, 7.5, 0.1, 26, 2026, 20260102, 9007199254740993, "7", "7a", " 7", "007", "7.0", "1e1"]
TEXTS = [
    "",
    " ",
    "a",
    "A",
    "a ",
    "á",
    "ae",
    "ä",
    "b",
    "paid",
    "Paid",
    "PAID ",
    "ss",
    "ß",
    "ch",
    "Ch",
    "cz",
    "d",
    "ll",
    "7",
]
DATETIMES = ["2026-01-02", "2026-01-02 03:04:05", "2026-01-02 03:04:05.678", "2026-1-2", "1999-12-31 23:59:59"]
TIMES = ["03:04:05", "3:4:5", "-01:00:00", "100:00:00.5", "00:00:07"]
ENUM_LABELS = "'paid', 'b', 'A', '7'"

# Maps a column name to (SQL definition, values to insert, constants to compare with).
NUMBER_COLUMNS = {
    name: (definition, NUMBERS, NUMBERS)
    for name, definition in {
        "tiny": "TINYINT",
        "big": "BIGINT UNSIGNED",
        "exact": "DECIMAL(20,2)",
        "single": "FLOAT",
        "approximate": "DOUBLE",
    }.items()
}
OTHER_COLUMNS = {
    "digits": ("VARCHAR(20)", NUMBERS, NUMBERS),
    "fixed": ("CHAR(8)", TEXTS, TEXTS),
    "raw": ("VARBINARY(8)", TEXTS, TEXTS),
    "label": (f"ENUM({ENUM_LABELS})", ["paid", "b", "A", "7"], [*TEXTS, 1, 2, 7]),
    "members": (f"SET({ENUM_LABELS})", ["", "paid", "paid,b", "A"], ["", "PAID", "paid,b", "b,paid", "a", 1, 3]),
    "yr": ("YEAR", [0, 1999, 2026], [0, 26, 99, 2026, "2026"]),
    "day": ("DATE", DATETIMES, [*DATETIMES, 20260102]),
    "moment": ("DATETIME(3)", DATETIMES, [*DATETIMES, 20260102030405]),
    "instant": ("TIMESTAMP NULL", DATETIMES, DATETIMES),
    "duration": ("TIME(1)", TIMES, TIMES),
}
COMMON_COLLATIONS = ["utf8mb4_general_ci", "utf8mb4_bin", "utf8mb4_czech_ci", "latin1_german2_ci"]
MYSQL_8_COLLATIONS = [
    "utf8mb4_0900_ai_ci",
    "utf8mb4_0900_as_cs",
    "utf8mb4_0900_bin",
    "utf8mb4_cs_0900_ai_ci",
    "utf8mb4_de_pb_0900_ai_ci",
    "utf8mb4_spanish2_ci",
    "utf8mb4_unicode_ci",
    "utf8mb3_general_ci",
    "utf16_unicode_ci",
    "latin1_swedish_ci",
    "latin1_bin",
    "ascii_general_ci",
    "gbk_chinese_ci",
]
OPERATORS = {"eq": "=", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "in": "IN", "not_in": "NOT IN"}
ILLEGAL_MIX_OF_COLLATIONS = 1267
ILLEGAL_MIX_OF_THREE_COLLATIONS = 1270


def get_text_columns(server_variant):
    collations = COMMON_COLLATIONS + (MYSQL_8_COLLATIONS if server_variant == "8.4" else [])
    return {name: (f"VARCHAR(8) COLLATE {name}", TEXTS, TEXTS) for name in collations}


def create_table(source_database, table, columns, rng, row_count=40):
    definitions = ", ".join(f"{name} {definition}" for name, (definition, _, _) in columns.items())
    source_database(f"SET sql_mode = ''; CREATE TABLE {table} (k INT PRIMARY KEY, everyone INT, {definitions})")
    for key in range(row_count):
        row = [values[key] if key < len(values) else rng.choice([None, *values]) for _, values, _ in columns.values()]
        source_database(f"INSERT INTO {table} VALUES (%s, 1{', %s' * len(row)})", key, *row)


def format_sql_literal(constant):
    if isinstance(constant, list):
        return f"({', '.join(map(format_sql_literal, constant))})"
    return f"'{constant}'" if isinstance(constant, str) else json.dumps(constant)


def generate_conditions(source_database, columns, rng, conditions_per_column):
    """Returns (`where` setting, comma-separated keys of the rows of `u` that the server selects for it) pairs."""
    conditions = []
    for name, (_, _, constants) in columns.items():
        for _ in range(conditions_per_column):
            operator = rng.choice(list(OPERATORS))
            constant = rng.choice(constants)
            if operator in ("in", "not_in"):
                same_type_constants = [other for other in constants if type(other) is type(constant)]
                constant = [constant, rng.choice(same_type_constants)]
            # Unlike MySQL, which rowmill follows, MariaDB expands a two-digit year in a list.
            if (
                name == "yr"
                and isinstance(constant, list)
                and "MariaDB" in source_database.select_value("SELECT VERSION()")
            ):
                continue
            if name.startswith("ascii") and not str(constant).isascii():
                continue
            try:
                keys = source_database.select_value(
                    f"SELECT GROUP_CONCAT(k ORDER BY k) FROM u WHERE {name} {OPERATORS[operator]} {format_sql_literal(constant)}"
                )
            except source_database.connection.Error as error:
                # The column's character set lacks a character of the constant.
                assert error.args[0] in (ILLEGAL_MIX_OF_COLLATIONS, ILLEGAL_MIX_OF_THREE_COLLATIONS)
                continue
            condition = constant if operator in ("eq", "in") else {operator: constant}
            conditions.append(({name: condition}, keys))
    return conditions


def run_joins(source_database, pipeline, joins):
    """Returns one dict per join, which maps each key of `t` to the comma-separated keys of its matches in `u`."""
    transforms = [
        {"join": {"table": "u", "select": [f"k as found{index}"], "concat": ",", **join}}
        for index, join in enumerate(joins)
    ]
    pipeline.write_config(mysql(source_database), JSONL_SINK, {"table": "t", "transforms": transforms}).run_once()
    latest_rows = {event["after"]["k"]: event["after"] for event in pipeline.read_events()}
    return [{key: row[f"found{index}"] for key, row in latest_rows.items()} for index in range(len(joins))]


@pytest.mark.smoke
def test_join_where_selects_same_rows_as_sql(request, source_database, server_variant, pipeline):
    rng = random.Random(request.config.getoption("seed"))
    columns = {**NUMBER_COLUMNS, **OTHER_COLUMNS, **get_text_columns(server_variant)}
    create_table(source_database, "u", columns, rng)
    source_database("CREATE TABLE t (k INT PRIMARY KEY); INSERT INTO t VALUES (1)")
    conditions = generate_conditions(source_database, columns, rng, 10 if server_variant == "8.4" else 4)
    matches = run_joins(
        source_database, pipeline, [{"on": {"everyone": "k"}, "where": where} for where, _ in conditions]
    )
    mismatches = [
        (where, keys[1], expected) for (where, expected), keys in zip(conditions, matches) if keys[1] != expected
    ]
    assert mismatches == []


def test_filter_selects_same_rows_as_sql(request, source_database, server_variant, pipeline):
    rng = random.Random(request.config.getoption("seed") + 1)
    columns = {**NUMBER_COLUMNS, **OTHER_COLUMNS, **get_text_columns(server_variant)}
    create_table(source_database, "u", columns, rng)
    conditions = generate_conditions(source_database, columns, rng, 4)
    for where, sql in [
        (None, "fixed IS NULL"),
        ({"ne": None}, "fixed IS NOT NULL"),
        (["paid", None], "fixed = 'paid' OR fixed IS NULL"),
        ({"ne": "paid"}, "fixed != 'paid'"),
    ]:
        expected_keys = source_database.select_value(f"SELECT GROUP_CONCAT(k ORDER BY k) FROM u WHERE {sql}")
        conditions.append(({"fixed": where}, expected_keys))
    routes = [
        {
            "table": "u",
            "name": str(index),
            "transforms": [{"filter": {"where": where}}, {"fields": {"keep": ["k"], "constants": {"route": index}}}],
        }
        for index, (where, _) in enumerate(conditions)
    ]
    pipeline.write_config(mysql(source_database), JSONL_SINK, *routes).run_once()
    published_rows = [event["after"] for event in pipeline.read_events()]
    matches = [
        ",".join(str(row["k"]) for row in published_rows if row["route"] == index) or None
        for index in range(len(routes))
    ]
    mismatches = [(where, keys, expected) for (where, expected), keys in zip(conditions, matches) if keys != expected]
    assert mismatches == []


@pytest.mark.smoke
@pytest.mark.parametrize("family", ["numbers", "texts", "datetimes"])
def test_joins_match_across_types_and_collations(request, source_database, server_variant, pipeline, family):
    rng = random.Random(request.config.getoption("seed"))

    def get_other_columns(*names):
        return {name: OTHER_COLUMNS[name] for name in names}

    columns = {
        "numbers": {**NUMBER_COLUMNS, **get_other_columns("digits", "label", "yr")},
        "texts": {**get_text_columns(server_variant), **get_other_columns("fixed", "raw", "label")},
        "datetimes": {**get_other_columns("day", "moment", "instant"), "spelled": ("VARCHAR(30)", DATETIMES, [])},
    }[family]
    for table in "tu":
        create_table(source_database, table, columns, rng, 25)
    expected = {}
    for pair in itertools.product(columns, repeat=2):
        query = "SELECT t.k, (SELECT GROUP_CONCAT(u.k ORDER BY u.k) FROM u WHERE u.{} = t.{}) FROM t".format(*pair)
        try:
            expected[pair] = dict(source_database(query))
        except source_database.connection.Error as error:
            assert error.args[0] == ILLEGAL_MIX_OF_COLLATIONS
    matches = run_joins(
        source_database, pipeline, [{"on": {lookup_column: record_field}} for lookup_column, record_field in expected]
    )
    differences = {}
    for (pair, expected_keys), keys in zip(expected.items(), matches):
        if keys != expected_keys:
            mismatches = [(key, keys[key], expected_keys[key]) for key in keys if keys[key] != expected_keys[key]]
            differences[pair] = mismatches[:2]
    assert not differences, "\n".join(map(str, differences.items()))


def test_join_matches_are_in_server_primary_key_order(source_database, server_variant, pipeline):
    columns = {**NUMBER_COLUMNS, **OTHER_COLUMNS, **get_text_columns(server_variant)}
    create_table(source_database, "u", columns, random.Random(1))
    source_database("CREATE TABLE t (k INT PRIMARY KEY); INSERT INTO t VALUES (1)")
    for name, (definition, _, _) in columns.items():
        source_database(f"""CREATE TABLE by_{name} (v {definition.removesuffix(" NULL")}, k INT, everyone INT, PRIMARY KEY (v, k));
               INSERT INTO by_{name} SELECT {name}, k, everyone FROM u WHERE {name} IS NOT NULL""")
    matches = run_joins(
        source_database, pipeline, [{"table": f"by_{name}", "on": {"everyone": "k"}} for name in columns]
    )
    expected = {
        name: ",".join(str(key) for (key,) in source_database(f"SELECT k FROM by_{name} ORDER BY v, k"))
        for name in columns
    }
    assert {name: keys[1] for name, keys in zip(columns, matches)} == expected


def test_filter_is_reevaluated_after_column_collation_change(source_database, target_database, pipeline):
    source_database(
        "CREATE TABLE t (k INT PRIMARY KEY, status VARCHAR(9)); INSERT INTO t VALUES (1, 'private'), (2, 'Private'), (3, NULL), (4, 'open')"
    )
    pipeline.write_config(
        mysql(source_database),
        mysql(target_database),
        {"table": "t", "transforms": [{"filter": {"where": {"status": {"ne": "private"}}}}]},
    )
    for collation in ("utf8mb4_general_ci", "utf8mb4_bin", "utf8mb4_unicode_ci"):
        source_database(f"ALTER TABLE t MODIFY status VARCHAR(9) COLLATE {collation}")
        pipeline.run_once()
        assert target_database("SELECT k FROM t ORDER BY k") == source_database(
            "SELECT k FROM t WHERE status != 'private' ORDER BY k"
        )


def test_filter_on_joined_field_path_uses_lookup_column_collation(source_database, pipeline):
    source_database("""CREATE TABLE t (k INT PRIMARY KEY); INSERT INTO t VALUES (1), (2), (3);
          CREATE TABLE u (k INT PRIMARY KEY, status VARCHAR(9), note TEXT); INSERT INTO u VALUES (1, 'Private', ''), (2, 'open', '')""")
    transforms = [
        {"join": {"table": "u", "on": {"k": "k"}, "object": "user"}},
        {"fields": {"drop": ["user.note"]}},
        {"filter": {"where": {"user.status": {"ne": "private"}}}},
    ]
    pipeline.write_config(mysql(source_database), JSONL_SINK, {"table": "t", "transforms": transforms}).run_once()
    assert [(event["after"]["k"],) for event in pipeline.read_events()] == source_database(
        "SELECT k FROM t JOIN u USING (k) WHERE status != 'private'"
    )


@pytest.mark.parametrize("constant", ["lots", ["lots"]])
def test_non_numeric_constant_for_numeric_column_is_rejected_as_scalar_or_list(source_database, pipeline, constant):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 0)")
    join = {"join": {"table": "t", "on": {"k": "k"}, "where": {"n": constant}, "array": "found"}}
    pipeline.write_config(mysql(source_database), JSONL_SINK, {"table": "t", "transforms": [join]})
    assert "`n` is a number, and `lots` is not" in pipeline.run_expecting_failure()


def test_join_where_is_reevaluated_after_lookup_column_collation_change(source_database, target_database, pipeline):
    source_database("""CREATE TABLE t (k INT PRIMARY KEY); INSERT INTO t VALUES (1), (2);
          CREATE TABLE u (k INT PRIMARY KEY, s VARCHAR(9) COLLATE utf8mb4_bin); INSERT INTO u VALUES (1, 'Private'), (2, 'open')""")
    join = {"join": {"table": "u", "on": {"k": "k"}, "where": {"s": {"ne": "private"}}, "type": "inner"}}
    pipeline.write_config(
        mysql(source_database), mysql(target_database), {"table": "t", "transforms": [join]}
    ).run_once()
    source_database("ALTER TABLE u MODIFY s VARCHAR(9) COLLATE utf8mb4_general_ci")
    pipeline.run_once()
    assert target_database("SELECT k FROM t") == [(2,)]


@pytest.mark.parametrize(
    ("where", "sql"),
    [
        ({"price": 19.99}, "price = 19.99"),
        ({"price": {"le": 0.1}}, "price <= 0.1"),
        ({"j.a": 1}, "j->'$.a' = 1"),
        ({"j.a": {"ne": "abc"}}, "j->'$.a' != 'abc'"),
    ],
)
def test_scaled_float_and_json_path_compare_as_in_sql(source_database, pipeline, where, sql):
    source_database("""CREATE TABLE t (k INT PRIMARY KEY, price FLOAT(7,2), j JSON);
          INSERT INTO t VALUES (1, 19.99, '{"a": 1}'), (2, 0.1, '{"a": "1"}'), (3, 5, '{"a": "abc"}'), (4, NULL, '{}')""")
    pipeline.write_config(
        mysql(source_database), JSONL_SINK, {"table": "t", "transforms": [{"filter": {"where": where}}]}
    ).run_once()
    actual_keys = [(event["after"]["k"],) for event in pipeline.read_events()]
    assert actual_keys == source_database(f"SELECT k FROM t WHERE {sql}") != []
