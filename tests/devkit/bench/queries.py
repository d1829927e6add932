"""Benchmarks queries: against the `join` plugin, on groups of different sizes, and on a large binlog."""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from pathlib import Path

from ..mysql import Session
from ..oracle import compute_checksum
from .figures import Measurement, RateComparison
from .outlets import count_changed_rows, create_outlets_database, run_example, verify_index
from .stage import BenchmarkContext, TimedRun, require_correct

SMALL_GROUP_ROW_COUNT = 10
ROWS_PER_TRANSACTION = 100
GROUP_QUERY = """SELECT group_id, COUNT(*) AS row_count, SUM(amount) AS total, MIN(amount) AS lowest,
    MAX(amount) AS highest FROM reading GROUP BY group_id"""
SALES_QUERY = """SELECT city, status, COUNT(*) AS order_count, SUM(amount) AS revenue, AVG(quantity) AS mean_quantity
    FROM orders WHERE deleted = 0 GROUP BY city, status"""


class MaintainedQuery:
    """A pipeline that keeps a MySQL table equal to the result of `query`."""

    def __init__(self, context: BenchmarkContext, source_database: Session, query: str) -> None:
        self.context = context
        self.source_database = source_database
        self.target_database = context.source.create_database(f"{source_database.database}_result")
        source_database(f"CREATE VIEW expected AS {query}")
        self.pipeline = context.create_directory() / "pipeline.yaml"
        config = {
            "source": {"type": "mysql", "url": source_database.url},
            "sinks": {"out": {"type": "mysql", "url": self.target_database.url}},
            "routes": [{"query": query, "sink": "out", "target": "result"}],
        }
        self.pipeline.write_text(json.dumps(config))

    def run_and_verify(self) -> TimedRun:
        rowmill_run = self.context.run_once(self.pipeline, self.pipeline.parent / "state")
        expected = compute_checksum(self.source_database, "expected")
        require_correct(compute_checksum(self.target_database, "result") == expected, "the result's checksum")
        return rowmill_run


def benchmark_queries(context: BenchmarkContext) -> Iterator[RateComparison | Measurement]:
    yield from _compare_group_sizes(context)
    yield from _measure_grouped_orders(context)
    yield from _compare_with_join(context)


def _compare_with_join(context: BenchmarkContext) -> Iterator[RateComparison]:
    outlet_count = context.scale_row_count(100_000)
    source_database = create_outlets_database(context, "outlets", outlet_count)
    document_count = source_database.select_value("SELECT COUNT(*) FROM outlet WHERE NOT deleted")
    state_directories: dict[str, Path] = {example: context.create_directory() for example in ("joined", "sql")}

    def compare_rates(workload: str, unit: str, count: int) -> RateComparison:
        runs = {}
        for example, state_directory in state_directories.items():
            runs[example] = run_example(context, example, source_database, example, state_directory)
            verify_index(context, source_database, "expected_joined", example)
        return RateComparison(
            workload=f"`outlets-sql`, {workload}",
            unit=unit,
            rate=count / runs["sql"].seconds,
            reference=f"`outlets-joined` ({runs['joined'].peak_megabytes:.0f} MB)",
            reference_rate=count / runs["joined"].seconds,
            target=1,
            peak_megabytes=runs["sql"].peak_megabytes,
        )

    # Warms up the JVM.
    run_example(context, "joined", source_database, "warm")
    context.search("DELETE", "/warm")
    yield compare_rates("first load", "documents", document_count)
    for seed, workload in enumerate(["churn", "churn that also renames labels and channels"]):
        previous_count = count_changed_rows(source_database)
        source_database(f"CALL churn_outlets({outlet_count}, {outlet_count}, {seed}, {seed > 0})")
        yield compare_rates(workload, "changes", count_changed_rows(source_database) - previous_count)


def _compare_group_sizes(context: BenchmarkContext) -> Iterator[RateComparison]:
    """Both groups are in one table. Each change replaces the group's lowest amount by a new highest one."""
    large_row_count = context.scale_row_count(1_000_000)
    change_count = context.scale_row_count(100_000)
    row_count = SMALL_GROUP_ROW_COUNT + large_row_count
    source_database = context.source.create_database("readings")
    source_database(f"""
        CREATE TABLE reading (id INT PRIMARY KEY, group_id INT NOT NULL, amount DECIMAL(14,2) NOT NULL);
        SET SESSION cte_max_recursion_depth = {row_count};
        INSERT INTO reading
        WITH RECURSIVE seq(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM seq WHERE n + 1 < {row_count})
        SELECT n, n >= {SMALL_GROUP_ROW_COUNT}, n FROM seq""")
    query = MaintainedQuery(context, source_database, GROUP_QUERY)
    query.run_and_verify()

    def measure_changes(first_id: int, group_row_count: int) -> TimedRun:
        # A transaction has as many changes in either group, and changes no row twice.
        for offset in range(0, change_count, SMALL_GROUP_ROW_COUNT):
            lowest_id = first_id + offset % group_row_count
            id_range = f"{lowest_id} AND {lowest_id + SMALL_GROUP_ROW_COUNT - 1}"
            source_database(f"UPDATE reading SET amount = amount + {group_row_count} WHERE id BETWEEN {id_range}")
        return query.run_and_verify()

    small_run = measure_changes(0, SMALL_GROUP_ROW_COUNT)
    large_run = measure_changes(SMALL_GROUP_ROW_COUNT, large_row_count)
    yield RateComparison(
        workload=f"COUNT, SUM, MIN and MAX of a group of {large_row_count:,} rows",
        unit="changes",
        rate=change_count / large_run.seconds,
        reference=f"a group of {SMALL_GROUP_ROW_COUNT} rows",
        reference_rate=change_count / small_run.seconds,
        target=0.5,
        peak_megabytes=large_run.peak_megabytes,
    )


def _measure_grouped_orders(context: BenchmarkContext) -> Iterator[Measurement]:
    row_count = context.scale_row_count(2_000_000)
    source_database = context.create_orders_database("grouped", 1)
    query = MaintainedQuery(context, source_database, SALES_QUERY)
    query.run_and_verify()

    source_database(f"CALL load_orders(2, {row_count}, 1000)")
    insert_run = query.run_and_verify()
    ids = random.Random(1).sample(range(1, row_count + 1), row_count // 4)
    for offset in range(0, len(ids), ROWS_PER_TRANSACTION):
        transaction_ids = ids[offset : offset + ROWS_PER_TRANSACTION]
        source_database("UPDATE orders SET amount = amount + 1, status = 'paid' WHERE id IN %s", transaction_ids)
    update_run = query.run_and_verify()

    for workload, change_count, run in (("inserts", row_count, insert_run), ("random updates", len(ids), update_run)):
        yield Measurement(
            f"GROUP BY over `orders`, binlog of {workload}",
            change_count / run.seconds,
            "changes/s",
            lower_bound=100_000,
            peak_megabytes=run.peak_megabytes,
        )
    peak_megabytes = max(insert_run.peak_megabytes, update_run.peak_megabytes)
    yield Measurement("GROUP BY over `orders`: memory", peak_megabytes, "MB", upper_bound=300)
