"""Changes that row events do not fully describe: DDL, partial row images, statement events, route edits, table patterns."""

import pytest
from harness import JSONL_SINK, elasticsearch, insert_rows, mysql, select_rows

TABLE_SQL = """CREATE TABLE t (k INT PRIMARY KEY, d DECIMAL(6,3), e ENUM('a','b'), s VARCHAR(9), x INT);
           INSERT INTO t VALUES (1, 1.256, 'b', 'one', 10), (2, 2.5, 'a', 'two', 20)"""
SHADOW_TABLE_SQL = "CREATE TABLE spare LIKE t; ALTER TABLE spare ADD q INT NOT NULL DEFAULT 6 AFTER k"

CHANGES = {
    "added": "ALTER TABLE t ADD g INT NOT NULL DEFAULT 42 FIRST",
    "retyped": "ALTER TABLE t MODIFY d DECIMAL(6,1), MODIFY k BIGINT UNSIGNED, MODIFY x TEXT",
    "rounded and widened again": "ALTER TABLE t MODIFY d DECIMAL(6,1); UPDATE t SET x = 1; ALTER TABLE t MODIFY d DECIMAL(6,3)",
    "dropped and added again": "ALTER TABLE t DROP x, ADD x INT",
    "reordered": "ALTER TABLE t ADD y INT; UPDATE t SET y = 1; ALTER TABLE t MODIFY y INT AFTER s; UPDATE t SET y = 2",
    "names traded": "ALTER TABLE t ADD y INT; UPDATE t SET y = -k; ALTER TABLE t CHANGE x y INT, CHANGE y x INT",
    "enum members": "ALTER TABLE t MODIFY e ENUM('new','b','a'); UPDATE t SET e = 'new' WHERE k = 1",
    "charset": "ALTER TABLE t MODIFY s VARCHAR(9) CHARSET latin1; UPDATE t SET s = 'ñ'; ALTER TABLE t CONVERT TO CHARSET utf8",
    "truncated": "TRUNCATE t; INSERT INTO t (k) VALUES (2), (3)",
    "partition dropped": "ALTER TABLE t PARTITION BY RANGE (k) (PARTITION a VALUES LESS THAN (2), PARTITION b VALUES LESS THAN MAXVALUE); ALTER TABLE t DROP PARTITION a",
    "partition exchanged": "CREATE TABLE u LIKE t; INSERT INTO u (k) VALUES (4); ALTER TABLE t PARTITION BY HASH (k) PARTITIONS 2; ALTER TABLE t EXCHANGE PARTITION p0 WITH TABLE u",
    "partition reorganized": """ALTER TABLE t PARTITION BY LIST (k) (PARTITION a VALUES IN (1, 2, 100));
        ALTER TABLE t REORGANIZE PARTITION a INTO (PARTITION b VALUES IN (2, 100))""",
    "gh-ost": f"{SHADOW_TABLE_SQL}; INSERT INTO spare (k, x) SELECT k, x FROM t WHERE k > 1; RENAME /* note */ TABLE t TO retired, spare TO t; DROP TABLE retired",
    "pt-osc": f"""{SHADOW_TABLE_SQL}; CREATE TRIGGER pt AFTER UPDATE ON t FOR EACH ROW REPLACE INTO spare (k, x) VALUES (NEW.k, NEW.x);
        UPDATE t SET x = 7 WHERE k = 1; INSERT IGNORE INTO spare (k, x) SELECT k, x FROM t; RENAME TABLE t TO _t_old, spare TO t; DROP TABLE _t_old""",
    "dropped and made anew": "DROP TABLE t; CREATE TABLE t (k INT PRIMARY KEY, x INT); INSERT INTO t VALUES (2, 5)",
    "made from a select": "RENAME TABLE t TO old; CREATE TABLE t (PRIMARY KEY (k)) SELECT k, x FROM old WHERE k = 1",
    "minimal image": "SET SESSION binlog_row_image = MINIMAL; UPDATE t SET x = 1; UPDATE t SET k = 7 WHERE k = 1; INSERT INTO t (k) VALUES (8); DELETE FROM t WHERE k = 2",
    "noblob image": "ALTER TABLE t MODIFY s TEXT; SET SESSION binlog_row_image = NOBLOB; UPDATE t SET x = 1",
    "statements": "SET SESSION binlog_format = STATEMENT; UPDATE t SET x = x + 1; DELETE FROM t WHERE k = 1; SET SESSION binlog_format = ROW",
    "statement through a trigger": """CREATE TABLE u (k INT); CREATE TRIGGER x AFTER INSERT ON u FOR EACH ROW DELETE FROM t WHERE k = NEW.k;
        SET SESSION binlog_format = STATEMENT; INSERT INTO u VALUES (1); SET SESSION binlog_format = ROW""",
    "unlogged": "SET sql_log_bin = 0; ALTER TABLE t ADD g INT DEFAULT 3; SET sql_log_bin = 1",
}


def select_expected_documents(source_database):
    column_names = [column[0] for column in source_database("SHOW COLUMNS FROM t")]
    return {
        str(row[column_names.index("k")]): dict(zip(column_names, row)) for row in source_database("SELECT * FROM t")
    }


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
@pytest.mark.parametrize("change", CHANGES)
def test_sinks_match_source_after_ddl_or_incomplete_logging(
    source_database, target_database, search, unique_name, server_variant, pipeline, change, is_running
):
    if change == "made from a select" and server_variant == "5.7-full":
        change = "dropped and made anew"  # 5.7 forbids CREATE … SELECT under GTIDs
    source_database(TABLE_SQL)
    routes = [{"table": "t", "sink": "search", "target": unique_name}, {"table": "t", "sink": "copy"}]
    pipeline.write_config(
        mysql(source_database), None, *routes, sinks={"search": elasticsearch(search), "copy": mysql(target_database)}
    )
    pipeline.run_once()
    if is_running:
        pipeline.start().wait_for_log("reading mysql", 2)
    source_database(f"UPDATE t SET x = x + 1 WHERE k = 2; {CHANGES[change]}; INSERT INTO t (k, x) VALUES (100, 1)")
    if not is_running:
        pipeline.run_once()
    timeout_seconds = 30 if is_running else 0
    pipeline.wait_until_equal(
        lambda: search.read_documents(unique_name), select_expected_documents(source_database), timeout_seconds
    )
    pipeline.wait_until_copied(source_database, target_database, timeout_seconds=timeout_seconds)


@pytest.mark.smoke
def test_sink_matches_source_after_multiple_changes_while_stopped(source_database, search, unique_name, pipeline):
    source_database(TABLE_SQL)
    pipeline.write_config(mysql(source_database), elasticsearch(search), {"table": "t", "target": unique_name})
    pipeline.run_once()
    for change in ("enum members", "names traded", "charset", "pt-osc", "statements", "minimal image"):
        source_database(CHANGES[change])
    pipeline.run_once()
    assert search.read_documents(unique_name) == select_expected_documents(source_database)


@pytest.mark.servers("8.4", "8.0", "9")
def test_partial_json_update_is_replicated(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, n INT, j JSON, other JSON)")
    source_database(
        "INSERT INTO t VALUES (1, 0, JSON_OBJECT('pad', REPEAT('p', 800), 'c', 1), '[]'), (2, 0, NULL, NULL)"
    )
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database(
        "SET SESSION binlog_row_value_options = 'PARTIAL_JSON'; UPDATE t SET n = 1, j = JSON_REPLACE(j, '$.c', 2)"
    )
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)


def test_primary_key_change_updates_document_ids(source_database, search, unique_name, pipeline):
    source_database(TABLE_SQL)
    pipeline.write_config(mysql(source_database), elasticsearch(search), {"table": "t", "target": unique_name})
    pipeline.run_once()
    source_database("ALTER TABLE t DROP PRIMARY KEY, ADD PRIMARY KEY (s, x); UPDATE t SET d = 0")
    pipeline.run_once()
    assert set(search.read_documents(unique_name)) == {"one_10", "two_20"}


def test_ddl_in_gbk_character_set_is_applied(source_database, target_database, pipeline):
    source_database("CREATE TABLE `山` (k INT PRIMARY KEY); INSERT INTO `山` VALUES (1)")
    pipeline.write_config(mysql(source_database), mysql(target_database), "山").run_once()
    gbk_session = source_database.open_new_session()
    gbk_session("SET NAMES gbk")
    gbk_session("ALTER TABLE `山` ADD n INT DEFAULT 5".encode("gbk"))
    pipeline.run_once()
    assert select_rows(target_database, "`山`") == [(1, 5)]


@pytest.mark.smoke
@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_ddl_that_preserves_values_does_not_trigger_refresh(source_database, target_database, pipeline, is_running):
    source_database(TABLE_SQL)
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    if is_running:
        pipeline.start()
    source_database("""ALTER TABLE t ADD INDEX i (x), COMMENT 'c'; UPDATE t SET x = 1; CREATE INDEX j ON t (s); DROP INDEX i ON t; OPTIMIZE TABLE t;
          ALTER TABLE t ALTER x SET DEFAULT 3; ALTER TABLE t ENGINE = InnoDB; ANALYZE TABLE t;
          ALTER TABLE t MODIFY s VARCHAR(300), MODIFY e ENUM('a','b','c'), MODIFY x BIGINT;
          UPDATE t SET e = 'c', s = REPEAT('s', 300), x = 1 << 40; CREATE TABLE other (k INT); DROP TABLE other""")
    if not is_running:
        pipeline.run_once()
    pipeline.wait_until_copied(source_database, target_database)
    assert "refresh" not in pipeline.log


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_resync_replicates_unlogged_writes(source_database, target_database, pipeline, is_running):
    source_database(TABLE_SQL)
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    if is_running:
        pipeline.start()
    source_database("SET sql_log_bin = 0; UPDATE t SET x = 0; DELETE FROM t WHERE k = 1; INSERT INTO t (k) VALUES (3)")
    assert "did you mean `t`" in pipeline.run_command("resync", "tt").stderr
    pipeline.resync("t")
    if not is_running:
        pipeline.run_once()
    pipeline.wait_until_copied(source_database, target_database)


def test_routes_can_be_added_changed_and_removed(source_database, search, unique_name, pipeline):
    source_database(TABLE_SQL)
    first_route = {"table": "t", "target": unique_name}
    second_route = {"table": "t", "target": f"{unique_name}-2"}
    pipeline.write_config(mysql(source_database), elasticsearch(search), first_route).run_once()
    keyed_route = {**first_route, "transforms": [{"derive-key": {"columns": ["s"]}}, {"filter": {"where": {"k": 1}}}]}
    pipeline.write_config(mysql(source_database), elasticsearch(search), keyed_route, second_route).run_once()
    assert set(search.read_documents(unique_name)) == {"one"}
    assert set(search.read_documents(f"{unique_name}-2")) == {"1", "2"}

    source_database("DELETE FROM t WHERE k = 1")
    pipeline.write_config(mysql(source_database), elasticsearch(search), keyed_route)
    assert "its documents are kept" in pipeline.run_once().stderr
    assert set(search.read_documents(unique_name)) == set()
    assert set(search.read_documents(f"{unique_name}-2")) == {"1", "2"}
    pipeline.write_config(mysql(source_database), elasticsearch(search), keyed_route, second_route).run_once()
    assert set(search.read_documents(f"{unique_name}-2")) == {"2"}


def test_dropping_source_table_preserves_target_rows(source_database, target_database, pipeline):
    source_database(TABLE_SQL)
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database("DROP TABLE t")
    assert "no longer exists in the source" in pipeline.run_once().stderr
    pipeline.run_once()
    assert len(select_rows(target_database)) == 2


def test_table_swap_requires_confirmation(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY)")
    insert_rows(source_database, "t", 3000)
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database("CREATE TABLE few LIKE t; INSERT INTO few VALUES (1); RENAME TABLE t TO old, few TO t")
    assert "would retract 2999 of 3000" in pipeline.run_expecting_failure()
    assert len(select_rows(target_database)) == 3000
    pipeline.resync("--confirm")
    pipeline.run_once()
    assert select_rows(target_database) == [(1,)]


def test_rows_between_start_position_and_alter_are_not_lost(source_database, target_database, pipeline):
    source_database("CREATE TABLE t (k INT PRIMARY KEY)")
    binlog_file, binlog_offset = source_database("SHOW BINARY LOGS")[-1][:2]
    source_database("INSERT INTO t VALUES (1); ALTER TABLE t ADD n INT")
    pipeline.write_config(mysql(source_database, start=f"{binlog_file}:{binlog_offset}"), mysql(target_database))
    pipeline.run_once()
    assert select_rows(target_database) == [(1, None)]


class TestStreamSink:
    @pytest.fixture(autouse=True)
    def load_initial_rows(self, source_database, pipeline):
        source_database("CREATE TABLE t (k INT PRIMARY KEY); INSERT INTO t VALUES (1)")
        pipeline.write_config(mysql(source_database), JSONL_SINK).run_once()

    def test_events_around_single_alter_use_matching_schema(self, source_database, pipeline):
        source_database("INSERT INTO t VALUES (2); ALTER TABLE t ADD n INT; INSERT INTO t VALUES (3, 4)")
        pipeline.run_once()
        assert [event["after"] for event in pipeline.read_events()] == [{"k": 1}, {"k": 2}, {"k": 3, "n": 4}]

    @pytest.mark.parametrize(
        "gap_statements",
        [
            "SET SESSION binlog_format = STATEMENT; INSERT INTO t VALUES (2)",
            "ALTER TABLE t ADD n INT; INSERT INTO t VALUES (2, 0); ALTER TABLE t DROP n",
        ],
    )
    def test_log_gap_stops_pipeline_until_resync(self, source_database, pipeline, gap_statements):
        source_database(gap_statements)
        for _ in range(2):
            assert "cannot all be written as events" in pipeline.run_expecting_failure()
        pipeline.resync("t")
        pipeline.run_once()
        assert pipeline.read_changes()[1:] == [("r", None, {"k": 1}), ("r", None, {"k": 2})]


@pytest.mark.smoke
def test_existing_and_new_shards_are_merged_into_one_target(source_database, target_database, pipeline):
    def create_shard(database, table, k):
        shard = f"{source_database.database}_s{database}"
        source_database(
            f"CREATE DATABASE IF NOT EXISTS {shard}; CREATE TABLE {shard}.{table} (k INT PRIMARY KEY, origin TEXT)"
        )
        source_database(f"INSERT INTO {shard}.{table} VALUES ({k}, '{database}.{table}')")

    route = {"table": f"{source_database.database}_s*.order_*", "target": "t"}
    pipeline.write_config(mysql(source_database), mysql(target_database), route)
    for k, (database, table) in enumerate([(0, "order_0"), (0, "order_1"), (1, "order_0"), (1, "other")]):
        create_shard(database, table, k)
    pipeline.start().wait_until_equal(lambda: select_rows(target_database, columns="k"), [(0,), (1,), (2,)])
    create_shard(2, "order_0", 4)
    source_database(f"RENAME TABLE {source_database.database}_s1.other TO {source_database.database}_s1.order_1")
    pipeline.wait_until_equal(lambda: select_rows(target_database, columns="k"), [(k,) for k in range(5)])
    pipeline.stop()
    create_shard(3, "order_9", 5)
    pipeline.run_once()
    assert len(select_rows(target_database)) == 6
