"""Foreign-key cascades, which write no row events before MySQL 9.6."""

import random

import pytest
from harness import JSONL_SINK, insert_rows, mysql, select_rows

CASCADE_ACTIONS = "ON DELETE CASCADE ON UPDATE CASCADE"
PARENT_TABLE = "CREATE TABLE parent (k INT PRIMARY KEY); INSERT INTO parent VALUES (1), (2), (3)"
PARENT_CHANGES = "DELETE FROM parent WHERE k = 1; UPDATE parent SET k = 5 WHERE k = 2"


def build_schema_sql(referential_actions=CASCADE_ACTIONS, primary_key="k"):
    return f"""{PARENT_TABLE}; CREATE TABLE t (k INT, parent_id INT, PRIMARY KEY ({primary_key}), CONSTRAINT f FOREIGN KEY (parent_id) REFERENCES parent (k) {referential_actions});
               INSERT INTO t VALUES (10, 1), (20, 2), (30, 3)"""


# Maps a case name to (setup SQL, SQL that triggers the cascade).
CASES = {
    "cascade": (build_schema_sql(), PARENT_CHANGES),
    "set null": (build_schema_sql("ON DELETE SET NULL ON UPDATE SET NULL"), PARENT_CHANGES),
    "part of the key": (
        build_schema_sql(primary_key="parent_id, k"),
        f"{PARENT_CHANGES}; UPDATE parent SET k = 9 WHERE k = 5",
    ),
    "minimal image": (build_schema_sql(), f"SET SESSION binlog_row_image = MINIMAL; {PARENT_CHANGES}"),
    "two levels": (
        f"""{PARENT_TABLE}; CREATE TABLE middle (parent_id INT, n INT, PRIMARY KEY (parent_id, n), FOREIGN KEY (parent_id) REFERENCES parent (k) {CASCADE_ACTIONS});
            CREATE TABLE t (k INT PRIMARY KEY, parent_id INT, n INT, FOREIGN KEY (parent_id, n) REFERENCES middle (parent_id, n) {CASCADE_ACTIONS});
            INSERT INTO middle SELECT k, 7 FROM parent; INSERT INTO t SELECT parent_id * 10, parent_id, n FROM middle""",
        PARENT_CHANGES,
    ),
    "tree": (
        f"CREATE TABLE t (k INT PRIMARY KEY, parent_id INT, FOREIGN KEY (parent_id) REFERENCES t (k) {CASCADE_ACTIONS}); INSERT INTO t VALUES (9, NULL), (8, 9), (7, 8), (6, 7), (5, 9)",
        "DELETE FROM t WHERE k = 8",
    ),
    "collated": (
        f"""CREATE TABLE parent (k INT PRIMARY KEY, code VARCHAR(9) COLLATE utf8mb4_unicode_ci UNIQUE); INSERT INTO parent VALUES (1, 'elk'), (2, 'b');
            CREATE TABLE t (k INT PRIMARY KEY, code VARCHAR(9) COLLATE utf8mb4_unicode_ci, FOREIGN KEY (code) REFERENCES parent (code) {CASCADE_ACTIONS});
            INSERT INTO t VALUES (1, 'ÉLK '), (2, 'b')""",
        "DELETE FROM parent WHERE k = 1; UPDATE parent SET code = 'B' WHERE k = 2",
    ),
    "added later": (
        f"{PARENT_TABLE}; CREATE TABLE t (k INT PRIMARY KEY, parent_id INT); INSERT INTO t VALUES (10, 1), (20, 2), (30, 3)",
        f"ALTER TABLE t ADD FOREIGN KEY (parent_id) REFERENCES parent (k) {CASCADE_ACTIONS}; {PARENT_CHANGES}",
    ),
    "dropped later": (
        build_schema_sql(),
        "ALTER TABLE t ADD INDEX (k, parent_id); DELETE FROM parent WHERE k = 1; ALTER TABLE t DROP FOREIGN KEY f",
    ),
    "added and dropped": (
        f"{PARENT_TABLE}; CREATE TABLE t (k INT PRIMARY KEY, parent_id INT); INSERT INTO t VALUES (10, 1), (20, 2)",
        f"ALTER TABLE t ADD CONSTRAINT f FOREIGN KEY (parent_id) REFERENCES parent (k) {CASCADE_ACTIONS}; {PARENT_CHANGES}; ALTER TABLE t DROP FOREIGN KEY f",
    ),
    "intermediate row re-created": (
        f"""{PARENT_TABLE}; CREATE TABLE middle (k INT PRIMARY KEY, parent_id INT, FOREIGN KEY (parent_id) REFERENCES parent (k) {CASCADE_ACTIONS});
            CREATE TABLE t (k INT PRIMARY KEY, middle_id INT, FOREIGN KEY (middle_id) REFERENCES middle (k) {CASCADE_ACTIONS});
            INSERT INTO middle VALUES (10, 1); INSERT INTO t VALUES (100, 10)""",
        "BEGIN; DELETE FROM parent WHERE k = 1; INSERT INTO parent VALUES (1); INSERT INTO middle VALUES (10, 1); COMMIT",
    ),
    "parent renamed": (build_schema_sql(), "RENAME TABLE parent TO renamed; DELETE FROM renamed WHERE k = 1"),
    "statement binlog format": (
        build_schema_sql(),
        "SET SESSION binlog_format = STATEMENT; DELETE FROM parent WHERE k = 1",
    ),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.smoke) if case == "cascade" else case for case in CASES]
)
def test_cascade_is_applied_to_target_table(source_database, target_database, pipeline, case):
    setup_sql, change_sql = CASES[case]
    source_database(setup_sql)
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    initial_rows = select_rows(source_database)
    source_database(change_sql)
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database) != initial_rows


@pytest.mark.smoke
def test_cascade_emits_change_events_to_stream_sink(source_database, pipeline):
    source_database(build_schema_sql())
    pipeline.write_config(mysql(source_database), JSONL_SINK).run_once()
    source_database(PARENT_CHANGES)
    pipeline.run_once()
    assert sorted(pipeline.read_changes()[3:]) == [
        ("d", {"k": 10, "parent_id": 1}, None),
        ("u", {"k": 20, "parent_id": 2}, {"k": 20, "parent_id": 5}),
    ]


def test_cascade_reads_only_affected_child_rows(dedicated_server, pipeline):
    server = dedicated_server()
    source_database = server.create_database("d")
    target_database = server.create_database("copy")
    source_database(build_schema_sql())
    insert_rows(source_database, "t", 50000, "i + 100, IF(i <= 3000, 1, 3)")
    pipeline.write_config(mysql(source_database), mysql(target_database)).run_once()
    source_database(PARENT_CHANGES)

    def get_index_read_count():
        return int(source_database("SHOW GLOBAL STATUS LIKE 'Handler_read_next'")[0][1])

    initial_read_count = get_index_read_count()
    assert "refresh" not in pipeline.run_once().stderr
    assert get_index_read_count() - initial_read_count < 10000
    assert select_rows(target_database) == select_rows(source_database)


@pytest.mark.parametrize("seed", [1, 2])
def test_target_converges_with_cascades_during_initial_snapshot(source_database, target_database, pipeline, seed):
    source_database(f"""CREATE TABLE parent (k INT PRIMARY KEY);
           CREATE TABLE middle (k INT PRIMARY KEY, parent_id INT, FOREIGN KEY (parent_id) REFERENCES parent (k) {CASCADE_ACTIONS});
           CREATE TABLE t (k INT PRIMARY KEY, middle_id INT, parent_id INT, FOREIGN KEY (middle_id) REFERENCES middle (k) {CASCADE_ACTIONS},
             FOREIGN KEY (parent_id) REFERENCES parent (k) ON DELETE SET NULL ON UPDATE CASCADE)""")
    insert_rows(source_database, "parent", 900)
    insert_rows(source_database, "middle", 900, "i, 1 + CRC32(i) % 900")
    insert_rows(source_database, "t", 1500, "i, 1 + CRC32(-i) % 900, 1 + i % 900")
    pipeline.write_config(mysql(source_database, snapshot={"chunk_rows": 10}), mysql(target_database)).start()
    rng = random.Random(seed)
    for _ in range(400):
        parent_key = rng.randint(1, 900)
        statements = [
            f"DELETE FROM parent WHERE k = {parent_key}",
            f"UPDATE parent SET k = -k WHERE k IN ({parent_key}, {-parent_key})",
            f"UPDATE middle SET k = -k WHERE k = {parent_key}",
        ]
        source_database(rng.choice(statements))
        source_database("DO SLEEP(0.002)")
    pipeline.wait_until_copied(source_database, target_database)
