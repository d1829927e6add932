"""The standard plugin `join`, and the dependency tracking of its lookups."""

import itertools

import pytest
from harness import JSONL_SINK, JSONL_SOURCE, elasticsearch, insert_rows, mysql, select_rows

EMPTY_TABLES = (
    "CREATE TABLE t (k INT PRIMARY KEY, g INT); CREATE TABLE u (g INT PRIMARY KEY, name VARCHAR(20), other INT);"
)
TABLES = f"{EMPTY_TABLES} INSERT INTO t VALUES (1, 10), (2, 10), (3, 20), (4, NULL); INSERT INTO u VALUES (10, 'ten', 0), (30, 'thirty', 0)"
NAME_JOIN = {"table": "u", "on": {"g": "g"}, "select": ["name"]}
LEFT_JOIN_SQL = "t LEFT JOIN u USING (g)"


def build_route(*joins, **settings):
    return {"table": "t", "transforms": [{"join": join} for join in joins], **settings}


def wait_until_joined(pipeline, source_database, target_database, join_sql=LEFT_JOIN_SQL):
    """Waits until the target table `t` equals the result of the FROM clause `join_sql` in the source."""
    pipeline.wait_until_equal(
        lambda: select_rows(target_database, "t", "k, name"), lambda: select_rows(source_database, join_sql, "k, name")
    )


@pytest.mark.smoke
@pytest.mark.parametrize(("join_type", "join_sql"), [("left", LEFT_JOIN_SQL), ("inner", "t JOIN u USING (g)")])
def test_joined_table_reflects_inserts_updates_and_deletes(
    source_database, target_database, pipeline, join_type, join_sql
):
    source_database(TABLES)
    pipeline.write_config(
        mysql(source_database), mysql(target_database), build_route({**NAME_JOIN, "type": join_type})
    ).start()
    for change in [
        "DO 0",
        "UPDATE u SET name = 'TEN' WHERE g = 10",
        "INSERT INTO u VALUES (20, 'twenty', 0)",
        "UPDATE u SET g = 40 WHERE g = 10",
        "UPDATE t SET g = 40, k = 5 WHERE k = 4",
        "DELETE FROM u WHERE g = 20",
        "SET binlog_row_image = MINIMAL; UPDATE u SET name = 'minimal'; UPDATE t SET g = 30 WHERE k = 1; SET binlog_row_image = FULL",
        "TRUNCATE u",
        "INSERT INTO u VALUES (10, 'again', 0)",
    ]:
        source_database(change)
        wait_until_joined(pipeline, source_database, target_database, join_sql)
    assert target_database("SHOW COLUMNS FROM t LIKE 'name'")[0][1] == "varchar(20)"


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE u ADD first INT FIRST; UPDATE u SET name = 'after'",
        "SET sql_mode = ''; ALTER TABLE u MODIFY name VARCHAR(2)",
        "ALTER TABLE u MODIFY g VARCHAR(8); UPDATE u SET g = '020' WHERE g = '30'",
        "CREATE TABLE v LIKE u; INSERT INTO v VALUES (20, 'swapped', 0); RENAME TABLE u TO old, v TO u",
        "SET binlog_format = STATEMENT; UPDATE u SET g = 20 WHERE g = 30; SET binlog_format = ROW",
        "ALTER TABLE t ADD first INT FIRST; UPDATE u SET name = 'after'",
        "CREATE TABLE p (g INT PRIMARY KEY); INSERT INTO p VALUES (10), (30); ALTER TABLE u ADD FOREIGN KEY (g) REFERENCES p (g) ON DELETE CASCADE; DELETE FROM p WHERE g = 10",
    ],
)
def test_lookup_table_reflects_ddl_and_changes_without_row_events(source_database, target_database, pipeline, change):
    source_database(TABLES)
    pipeline.write_config(mysql(source_database), mysql(target_database), build_route(NAME_JOIN)).start()
    wait_until_joined(pipeline, source_database, target_database)
    source_database(change)
    wait_until_joined(pipeline, source_database, target_database)
    source_database("UPDATE u SET name = 'z'")
    wait_until_joined(pipeline, source_database, target_database)


def test_config_reload_adds_extends_and_removes_join(source_database, search, unique_name, pipeline):
    source_database(TABLES)
    steps = [
        ([], {}),
        ([NAME_JOIN], {"name": "n1"}),
        ([{**NAME_JOIN, "select": ["name", "other"]}], {"name": "n2", "other": 0}),
        ([], {}),
        ([NAME_JOIN], {"name": "n4"}),
    ]
    for index, (joins, fields) in enumerate(steps):
        pipeline.write_config(mysql(source_database), elasticsearch(search), build_route(*joins, target=unique_name))
        if pipeline.process is None:
            pipeline.start()
        source_database(f"UPDATE u SET name = 'n{index}'")
        pipeline.wait_until_equal(lambda: search.read_documents(unique_name).get("1"), {"k": 1, "g": 10, **fields})


def test_nested_join_is_independent_of_insert_order(source_database, search, unique_name, pipeline):
    source_database(
        "CREATE TABLE t (k INT PRIMARY KEY); CREATE TABLE box (k INT PRIMARY KEY, shelf_k INT); CREATE TABLE item (k INT PRIMARY KEY, box_k INT)"
    )
    items_join = {"table": "item", "on": {"box_k": "k"}, "select": ["k as item"], "array": "items"}
    boxes_join = {"table": "box", "on": {"shelf_k": "k"}, "select": ["k"], "join": items_join, "array": "boxes"}
    pipeline.write_config(
        mysql(source_database), elasticsearch(search), build_route(boxes_join, target=unique_name)
    ).start().wait_for_log("t for the route")
    inserts = ["INSERT INTO t VALUES ({})", "INSERT INTO box VALUES ({0}, {0})", "INSERT INTO item VALUES ({0}, {0})"]
    for step in range(3):
        for key, order in enumerate(itertools.permutations(inserts)):
            source_database(order[step].format(key))
        pipeline.wait_until(lambda expected_count=2 * step + 2: search.count_documents(unique_name) == expected_count)

    def build_box(key):
        return {"k": key, "items": [{"item": key}]}

    pipeline.wait_until_equal(
        lambda: search.read_documents(unique_name),
        {str(key): {"k": key, "boxes": [build_box(key)]} for key in range(6)},
    )
    source_database("UPDATE box SET shelf_k = 2 WHERE k = 1; UPDATE box SET shelf_k = NULL WHERE k = 0")
    pipeline.wait_until_equal(
        lambda: [search.read_documents(unique_name)[key]["boxes"] for key in "012"],
        [[], [], [build_box(1), build_box(2)]],
    )


def test_join_supports_ancestors_root_where_object_and_first(source_database, pipeline):
    source_database("""CREATE TABLE t (k INT PRIMARY KEY); INSERT INTO t VALUES (1), (3), (5), (7);
          CREATE TABLE u (k INT PRIMARY KEY, parent INT, mood VARCHAR(8));
          INSERT INTO u VALUES (1, 2, 'Glad'), (2, NULL, 'sad'), (3, 4, NULL), (4, 3, 'glad'), (5, 99, 'x'), (6, 2, 'GLAD')""")
    ancestor_join = {"table": "u", "on": {"k": "k"}, "ancestors": {"k": "parent"}, "concat": "/"}
    joins = [
        {**ancestor_join, "select": ["k as path"]},
        {**ancestor_join, "select": ["k as rooted"], "root": {"parent": None}},
        {"table": "u", "on": {"k": "k"}, "where": {"mood": "glad"}, "object": "glad"},
        {"table": "u", "on": {"parent": "k"}, "where": {"k": {"gt": 3}}, "select": ["mood as child"], "first": True},
    ]
    pipeline.write_config(mysql(source_database), JSONL_SINK, build_route(*joins)).run_once()
    assert [list(event["after"].values()) for event in pipeline.read_events()] == [
        [1, "2/1", "2/1", {"k": 1, "parent": 2, "mood": "Glad"}, None],
        [3, "4/3", None, None, "glad"],
        [5, "5", None, None, None],
        [7, None, None, None, None],
    ]


def test_multiple_matches_park_row_until_one_match_remains(source_database, target_database, pipeline):
    source_database(TABLES)
    pipeline.write_config(
        mysql(source_database),
        mysql(target_database),
        {**build_route({"table": "t", "on": {"g": "g"}, "select": ["k as found"]}), "table": "u"},
    )
    assert "several rows of `t` match" in pipeline.run_expecting_failure()
    pipeline.start().wait_for_log(" parked ", 2)
    source_database("DELETE FROM t WHERE k = 1")
    pipeline.wait_until_equal(lambda: select_rows(target_database, "u", "g, found"), [(10, 2), (30, None)])


@pytest.mark.huge
def test_million_dependent_rows_are_reevaluated_in_bounded_memory(source_database, target_database, pipeline):
    source_database(f"{EMPTY_TABLES} INSERT INTO u VALUES (1, 'old', 0)")
    insert_rows(source_database, "t", 1_000_000, "i, 1")
    pipeline.write_config(mysql(source_database), mysql(target_database), build_route(NAME_JOIN)).run_once()
    pipeline.start()
    source_database("UPDATE u SET name = 'new'")

    def are_all_rows_updated():
        # The sleep limits the query to one table scan per second.
        source_database("SELECT SLEEP(1)")
        return not target_database("SELECT 1 FROM t WHERE name = 'old' LIMIT 1")

    pipeline.wait_until(are_all_rows_updated, timeout_seconds=240)
    print(pipeline.get_peak_megabytes(), "MB")
    assert pipeline.get_peak_megabytes() < 250


def test_jsonl_events_are_joined_in_any_order(search, unique_name, pipeline):
    def build_event(table, operation="c", **fields):
        image_name = "before" if operation == "d" else "after"
        return {"op": operation, image_name: fields, "source": {"table": table}}

    join = {"table": "u", "on": {"k": "g"}, "select": ["name"]}
    pipeline.write_config({**JSONL_SOURCE, "key": ["k"]}, elasticsearch(search), build_route(join, target=unique_name))
    pipeline.append_lines(
        build_event("t", k=1, g=10),
        build_event("u", k=10, name="ten"),
        build_event("u", k=20, name="x"),
        build_event("t", k=2, g="20"),
    ).run_once()
    assert [search.read_documents(unique_name)[key]["name"] for key in "12"] == ["ten", "x"]
    pipeline.append_lines(build_event("u", "d", k=20)).run_once()
    assert search.read_documents(unique_name)["2"]["name"] is None
