"""Benchmarks syncing tables and workloads that the scenarios lack to MySQL, from the binlog and from a snapshot."""

from __future__ import annotations

from collections.abc import Iterator

from ..oracle import compute_checksum
from .figures import Measurement
from .stage import BenchmarkContext, require_correct

WIDE_COLUMN_INDEXES = range(100)
NARROW_TABLE = "k INT PRIMARY KEY, n INT, s VARCHAR(40)", "i, 0, SHA(i)"
# Each value is (column definitions, SQL expressions for row i, row count).
TABLES = {
    "200 columns": (
        "k INT PRIMARY KEY," + ",".join(f"n{index} INT, s{index} VARCHAR(20)" for index in WIDE_COLUMN_INDEXES),
        "i," + ",".join(f"i + {index}, CONCAT('text ', i * {index})" for index in WIDE_COLUMN_INDEXES),
        30_000,
    ),
    "1 MB values": ("k INT PRIMARY KEY, s LONGTEXT", "i, REPEAT(SHA(i), 25000)", 200),
    "gbk text": ("k INT PRIMARY KEY, s VARCHAR(200) CHARSET gbk", "i, CONCAT(REPEAT('上海的商店', 20), i)", 200_000),
    "JSON columns": (
        "k INT PRIMARY KEY, j JSON",
        "i, JSON_OBJECT('id', i, 'tags', JSON_ARRAY(SHA(i), 'b', 1.5e0), 'at', JSON_OBJECT('x', i / 7e0, 'y', NULL))",
        200_000,
    ),
    "UUID keys": ("k CHAR(36) PRIMARY KEY, n INT", "BIN_TO_UUID(LEFT(UNHEX(SHA(i)), 16)), i", 200_000),
}


def benchmark_table_shapes(context: BenchmarkContext) -> Iterator[Measurement]:
    def build_inserts(table: str, values: str, row_count: int, rows_per_statement: int = 1000) -> str:
        sequence_template = "WITH RECURSIVE s(i) AS (SELECT {} UNION ALL SELECT i + 1 FROM s WHERE i < {})"
        first_ids = range(1, row_count + 1, rows_per_statement)
        sequences = (
            sequence_template.format(first_id, min(row_count, first_id + rows_per_statement - 1))
            for first_id in first_ids
        )
        return ";".join(f"INSERT INTO {table} {sequence} SELECT {values} FROM s" for sequence in sequences)

    def measure_workload(
        workload: str, setup: str, changes: str, count: int, with_snapshot: bool = False
    ) -> Iterator[Measurement]:
        source_database = context.source.create_database("shape")
        source_database(setup)
        for read_mode in ["binlog", "snapshot"] if with_snapshot else ["binlog"]:
            target_database = context.sink.create_database("shape")
            state_directory = context.create_directory()
            pipeline = context.write_pipeline(
                source_database, {"type": "mysql", "url": target_database.url}, table="t*"
            )
            if read_mode == "binlog":
                context.run_once(pipeline, state_directory)
                source_database(changes)
            rowmill_run = context.run_once(pipeline, state_directory)
            for (table,) in source_database("SHOW TABLES LIKE 't%'"):
                require_correct(
                    compute_checksum(target_database, table) == compute_checksum(source_database, table),
                    f"{workload}: {table}",
                )
            yield Measurement(
                f"{workload}, {read_mode} → MySQL",
                count / rowmill_run.seconds,
                "rows/s",
                peak_megabytes=rowmill_run.peak_megabytes,
            )

    for workload, (columns, values, count) in TABLES.items():
        row_count = max(10, round(count * context.scale))
        changes = build_inserts("t", values, row_count, min(1000, count // 20))
        yield from measure_workload(workload, f"CREATE TABLE t ({columns})", changes, row_count, with_snapshot=True)

    row_count = context.scale_row_count(200_000)
    columns, values = NARROW_TABLE
    populated_table_sql = f"CREATE TABLE t ({columns}); {build_inserts('t', values, row_count)}"
    yield from measure_workload(
        "updates and deletes",
        populated_table_sql,
        "UPDATE t SET n = 1 WHERE k % 2; DELETE FROM t WHERE NOT k % 2",
        row_count,
    )
    yield from measure_workload(
        "one hot key",
        populated_table_sql,
        ";".join(["UPDATE t SET n = n + 1 WHERE k = 1"] * (row_count // 4)),
        row_count // 4,
    )
    mixed_inserts = (
        f"{build_inserts('t', values, row_count // 20)}; {build_inserts('other', values, row_count // 20 * 99)}"
    )
    yield from measure_workload(
        "99% other tables (all rows counted)",
        f"CREATE TABLE t ({columns}); CREATE TABLE other LIKE t",
        mixed_inserts,
        row_count * 5,
    )
    tables = [f"t{number}" for number in range(max(10, round(1000 * context.scale)))]
    setup = ";".join(f"CREATE TABLE {table} ({columns})" for table in tables)
    changes = ";".join(build_inserts(table, values, 100) for table in tables)
    yield from measure_workload(
        f"{len(tables):,} tables of 100 rows", setup, changes, len(tables) * 100, with_snapshot=True
    )
