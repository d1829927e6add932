"""The MySQL source reads a table without a unique key consistently with its concurrent changes."""

import contextlib
import random
import re
import threading

from harness import insert_rows, mysql, run_in_background, select_rows

TABLE_SQL = "CREATE TABLE t (g INT NOT NULL, n INT NOT NULL)"
DERIVED_KEY_ROUTE = {"table": "t", "transforms": [{"derive-key": {"columns": ["g", "n"]}}]}
GROUP_COUNT = 20


def count_completed_scans(pipeline):
    return len(re.findall(r"INFO (?:loaded|refreshed) ", pipeline.log))


@contextlib.contextmanager
def write_concurrently(source_database):
    """Inserts, updates and deletes single rows on another session. No statement changes the column `g` of a row."""
    stop_event = threading.Event()

    def write_random_changes():
        session = source_database.open_new_session()
        rng = random.Random(1)
        while not stop_event.wait(0.001):
            group = rng.randrange(GROUP_COUNT)
            value = rng.randrange(50)
            statements = [
                f"INSERT INTO t VALUES ({group}, {value})",
                f"DELETE FROM t WHERE g = {group} AND n = {value} LIMIT 1",
                f"UPDATE t SET n = {rng.randrange(50)} WHERE g = {group} AND n = {value} LIMIT 1",
            ]
            session(rng.choice(statements))

    writer = run_in_background(write_random_changes)
    try:
        yield
    finally:
        stop_event.set()
        writer.result()


def load_and_refresh_during_writes(pipeline, source_database, target_database):
    """Runs a rate-limited load and then a refresh, each during writes, and compares the target after each."""

    def assert_target_converges(phase):
        pipeline.stop()
        pipeline.run_once()
        assert select_rows(target_database) == select_rows(source_database, columns="DISTINCT g, n"), phase

    source_database(TABLE_SQL)
    insert_rows(source_database, "t", 2000, f"i % {GROUP_COUNT}, i DIV {GROUP_COUNT} % 50")
    source = mysql(source_database, snapshot={"rows_per_second": 2000, "chunk_rows": 100})
    pipeline.write_config(source, mysql(target_database), DERIVED_KEY_ROUTE)
    with write_concurrently(source_database):
        pipeline.start().wait_until(lambda: count_completed_scans(pipeline) >= 1)
    assert_target_converges("load")
    pipeline.start().wait_until_idle()
    with write_concurrently(source_database):
        pipeline.resync()
        pipeline.wait_until(lambda: count_completed_scans(pipeline) >= 2)
    assert_target_converges("refresh")


def test_duplicate_counts_are_exact_after_load_and_refresh_during_writes(source_database, target_database, pipeline):
    load_and_refresh_during_writes(pipeline, source_database, target_database)

    # A count that is too low deletes a row in the first step; one that is too high keeps a row in the second.
    duplicates = source_database("SELECT g, n, COUNT(*) - 1 FROM t GROUP BY g, n HAVING COUNT(*) > 1")
    source_database(";".join(f"DELETE FROM t WHERE g = {g} AND n = {n} LIMIT {limit}" for g, n, limit in duplicates))
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database)
    source_database("DELETE FROM t")
    pipeline.run_once()
    assert select_rows(target_database) == []
