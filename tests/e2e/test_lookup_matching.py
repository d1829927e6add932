"""Lookups match and order rows in the same way as a MySQL join."""

import itertools
import random

import pytest
from harness import JSONL_SINK, JSONL_SOURCE, mysql
from test_comparisons import run_joins

CHARACTERS = "aAáÄbßsSeÉe\u0301æ山ｱアあ7７0.  \u00a0\u200b😀😁?"
# Maps a collation to the major server versions that support it. An empty string means all versions.
COLLATIONS = {
    "utf8mb4_general_ci": "",
    "utf8mb4_unicode_ci": "",
    "utf8mb4_unicode_520_ci": "",
    "utf8mb4_bin": "",
    "latin1_swedish_ci": "",
    "latin1_german2_ci": "",
    "gbk_chinese_ci": "",
    "utf8mb4_0900_ai_ci": "8 9",
    "utf8mb4_0900_as_cs": "8 9",
    "utf8mb4_0900_as_ci": "8 9",
    "utf8mb4_0900_bin": "8 9",
}


def join_column_pairs(pipeline, source_database, *pairs):
    """Returns the result of `run_joins` with one join per (column of `u`, column of `t`) pair."""
    return run_joins(
        source_database, pipeline, [{"on": {lookup_column: record_field}} for lookup_column, record_field in pairs]
    )


def select_expected_matches(source_database, lookup_column, record_field):
    return dict(
        source_database(
            f"SELECT t.k, (SELECT GROUP_CONCAT(u.k ORDER BY u.k) FROM u WHERE u.{lookup_column} = t.{record_field}) FROM t"
        )
    )


@pytest.mark.smoke
def test_text_matches_by_column_collation(source_database, server_variant, pipeline):
    collations = [name for name, versions in COLLATIONS.items() if not versions or server_variant[0] in versions]
    if server_variant != "8.4":
        collations = [collations[0], collations[-1]]
    rng = random.Random(5)
    columns = ", ".join(f"{name} VARCHAR(8) COLLATE {name}" for name in collations)
    source_database(f"SET sql_mode = ''; CREATE TABLE t (k INT PRIMARY KEY, {columns}); CREATE TABLE u LIKE t")
    for table in "tu":
        texts = [
            None,
            "",
            "ss",
            "ae",
            *("".join(rng.choices(CHARACTERS, k=rng.choice([1, 1, 2, 2, 3]))) for _ in range(250)),
        ]
        values = []
        for key, text in enumerate(texts):
            values.append(key - 100)
            values.extend([text] * len(collations))
        row_placeholders = f"(%s{',%s' * len(collations)})"
        source_database(f"INSERT INTO {table} VALUES " + ",".join([row_placeholders] * len(texts)), *values)
    for name, matches in zip(collations, join_column_pairs(pipeline, source_database, *zip(collations, collations))):
        assert matches == select_expected_matches(source_database, name, name), name


def test_numbers_and_dates_match_across_types(source_database, pipeline):
    numeric_columns = {
        "i": "INT",
        "b": "BIGINT UNSIGNED",
        "d": "DECIMAL(8,2)",
        "f": "FLOAT",
        "g": "DOUBLE",
        "s": "VARCHAR(9)",
    }
    temporal_columns = {"day": "DATE", "at": "DATETIME(3)", "z": "TIMESTAMP NULL"}
    columns = ", ".join(
        f"{name} {column_type}" for name, column_type in {**numeric_columns, **temporal_columns}.items()
    )
    source_database(f"SET sql_mode = ''; CREATE TABLE t (k INT PRIMARY KEY, {columns}); CREATE TABLE u LIKE t")
    for key, number in enumerate([None, "0", "7", "007", "7.0", "7.5", "-7", "0.1", "7e0", " 7"]):
        timestamp = number and f"2026-01-0{1 + key % 2} 00:00:0{key % 3 // 2}"
        for table in "tu":
            source_database(f"INSERT INTO {table} VALUES (%s{',%s' * 9})", key, *[number] * 6, *[timestamp] * 3)
    pairs = [*itertools.product(numeric_columns, repeat=2), *itertools.product(temporal_columns, repeat=2)]
    for pair, matches in zip(pairs, join_column_pairs(pipeline, source_database, *pairs)):
        assert matches == select_expected_matches(source_database, *pair), pair


def test_matches_are_ordered_by_collated_primary_key(source_database, pipeline):
    source_database("""CREATE TABLE t (k INT PRIMARY KEY); INSERT INTO t VALUES (1);
          CREATE TABLE u (k VARCHAR(8), n DECIMAL(6,1), g INT DEFAULT 1, PRIMARY KEY (k, n));
          INSERT INTO u (k, n) VALUES ('Yak', 0), ('ant', 9), ('Ant', 10), ('ANT', -10), ('anT', -9.5), ('Élk', 0), ('fox', 0), ('antler', -99)""")
    assert join_column_pairs(pipeline, source_database, ("g", "k")) == [
        {1: source_database.select_value("SELECT GROUP_CONCAT(k ORDER BY k, n) FROM u")}
    ]


@pytest.mark.servers("8.4")
def test_unsupported_collation_is_rejected_at_startup(source_database, pipeline):
    source_database(
        "CREATE TABLE t (k INT PRIMARY KEY, s TEXT); CREATE TABLE u (k INT PRIMARY KEY, s TEXT COLLATE latin2_czech_cs)"
    )
    join = {"join": {"table": "u", "on": {"s": "s"}, "array": "found"}}
    pipeline.write_config(mysql(source_database), JSONL_SINK, {"table": "t", "transforms": [join]})
    error = pipeline.run_expecting_failure()
    assert "cannot reproduce its collation latin2_czech_cs" in error


def test_unqualified_lookup_table_resolves_to_row_database_under_database_pattern(
    source_database, unique_name, pipeline
):
    def create_tenant(number):
        source_database(f"""CREATE DATABASE {unique_name}_shop{number}; USE {unique_name}_shop{number};
               CREATE TABLE users (id INT PRIMARY KEY, name TEXT); INSERT INTO users VALUES (1, 'user of {number}');
               CREATE TABLE orders (id INT PRIMARY KEY, user_id INT); INSERT INTO orders VALUES ({number}, 1)""")

    def get_orders():
        return {
            event["after"]["id"]: (event["after"]["name"], event["after"]["shared"]) for event in pipeline.read_events()
        }

    source_database("CREATE TABLE users (id INT PRIMARY KEY, name TEXT); INSERT INTO users VALUES (1, 'of the URL')")
    create_tenant(1)
    create_tenant(2)
    joins = [
        {"join": {"table": "users", "on": {"id": "user_id"}, "select": ["name"]}},
        {"join": {"table": f"{unique_name}.users", "on": {"id": "user_id"}, "select": ["name as shared"]}},
    ]
    pipeline.write_config(
        mysql(source_database), JSONL_SINK, {"table": f"{unique_name}_shop*.orders", "transforms": joins}
    ).start()
    pipeline.wait_until_equal(get_orders, {number: (f"user of {number}", "of the URL") for number in (1, 2)})
    create_tenant(3)
    source_database(f"UPDATE {unique_name}_shop2.users SET name = 'renamed'")
    expected = {1: "user of 1", 2: "renamed", 3: "user of 3"}
    pipeline.wait_until_equal(get_orders, {number: (user, "of the URL") for number, user in expected.items()})


def test_unqualified_lookup_table_in_both_route_and_url_databases_is_rejected(source_database, unique_name, pipeline):
    source_database(f"""CREATE TABLE users (id INT PRIMARY KEY, name TEXT); CREATE DATABASE {unique_name}_2;
           CREATE TABLE {unique_name}_2.orders (id INT PRIMARY KEY, user_id INT); CREATE TABLE {unique_name}_2.users LIKE users""")
    join = {"join": {"table": "users", "on": {"id": "user_id"}, "select": ["name"]}}
    pipeline.write_config(
        mysql(source_database), JSONL_SINK, {"table": f"{unique_name}_2.orders", "transforms": [join]}
    )
    assert "`users` is ambiguous" in pipeline.run_expecting_failure()
    source_database(f"DROP TABLE {unique_name}_2.users")
    pipeline.run_once()


def test_unqualified_lookup_table_is_ambiguous_for_messages_from_second_database(pipeline):
    def build_insert_event(database, table, **row):
        return {"op": "c", "after": row, "source": {"db": database, "table": table}}

    join = {"join": {"table": "users", "on": {"id": "user_id"}, "select": ["name"]}}
    pipeline.write_config(
        {**JSONL_SOURCE, "key": "id"}, JSONL_SINK, {"table": "orders", "transforms": [join]}
    ).append_lines(
        build_insert_event("shop_1", "users", id=1, name="of shop 1"),
        build_insert_event("shop_1", "orders", id=1, user_id=1),
        build_insert_event("shop_2", "orders", id=2, user_id=1),
    )
    assert "`users` is ambiguous" in pipeline.run_expecting_failure()
    assert [event["after"]["id"] for event in pipeline.read_events()] == [1]


@pytest.mark.smoke
def test_concatenated_text_and_joined_years_compare_as_in_sql(source_database, pipeline):
    source_database("""CREATE TABLE t (k INT PRIMARY KEY, y YEAR); INSERT INTO t VALUES (1, 2024), (2, 1999);
          CREATE TABLE u (k INT PRIMARY KEY, s VARCHAR(9), y YEAR); INSERT INTO u VALUES (1, 'Paid', 2024), (2, 'due', 1999)""")
    join = {"table": "u", "on": {"k": "k"}}
    cases = {
        "concat": (
            {**join, "select": ["s"], "concat": ","},
            {"s": "PAID"},
            "(SELECT GROUP_CONCAT(s) FROM u WHERE u.k = t.k) = 'PAID'",
        ),
        "object": ({**join, "object": "o"}, {"o.y": 24}, "y = 24"),
        "list": ({**join, "object": "o"}, {"y": [24, 98]}, "y IN (24, 98)"),
    }
    routes = [
        {
            "name": case,
            "table": "t",
            "transforms": [{"fields": {"constants": {"test": case}}}, {"join": settings}, {"filter": {"where": where}}],
        }
        for case, (settings, where, _) in cases.items()
    ]
    pipeline.write_config(mysql(source_database), JSONL_SINK, *routes).run_once()
    for case, (_, _, condition) in cases.items():
        matches = [(event["after"]["k"],) for event in pipeline.read_events() if event["after"]["test"] == case]
        assert matches == source_database(f"SELECT k FROM t WHERE {condition}"), case
