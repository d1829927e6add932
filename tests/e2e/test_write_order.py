"""A refill preserves the result of earlier changes, which the source's current rows do not determine."""

import pytest
from harness import mysql, select_rows

BASELINE_QUERY = """
    SELECT earliest.uid, earliest.likes, latest.likes - earliest.likes
    FROM (SELECT MIN(k) AS earliest_key, MAX(k) AS latest_key FROM t GROUP BY uid) bounds
    JOIN t earliest ON earliest.k = earliest_key
    JOIN t latest ON latest.k = latest_key
    ORDER BY earliest.uid
"""


@pytest.mark.parametrize("purged_keys", [(1, 2), (1,), (2,)], ids=["all", "earliest", "latest"])
def test_refill_restores_baseline_row_of_purged_readings(source_database, target_database, pipeline, purged_keys):
    source_database("CREATE TABLE t (k INT PRIMARY KEY, uid INT, likes INT)")
    source_database("INSERT INTO t VALUES (1, 1, 10), (2, 1, 15), (3, 2, 20), (4, 2, 27)")
    route = {"table": "t", "transforms": [{"baseline": {"by": ["uid"], "values": ["likes"]}}]}
    pipeline.write_config(mysql(source_database), mysql(target_database), route).run_once()
    expected = source_database(BASELINE_QUERY)

    source_database("DELETE FROM t WHERE k IN %s", purged_keys)
    pipeline.run_once()
    assert select_rows(target_database, columns="uid, likes, likes_increase") == expected
    target_database("DROP TABLE t")
    pipeline.run_once()
    assert select_rows(target_database, columns="uid, likes, likes_increase") == expected
