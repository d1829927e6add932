"""Benchmarks syncing `orders` to MySQL and OpenSearch, against sending prebuilt requests to each."""

from __future__ import annotations

import random
import zlib
from collections.abc import Iterator

from ..mysql import Session
from ..oracle import compute_checksum
from ..tools import ROOT
from .figures import RateComparison
from .stage import BenchmarkContext, measure_prebuilt_bulk_rate, measure_send_seconds, require_correct, run_timed

ROWS_PER_STATEMENT = 2000


def benchmark_mysql_sink(context: BenchmarkContext) -> Iterator[RateComparison]:
    row_count = context.scale_row_count(1_000_000)
    state_directory = context.create_directory()
    source_database = context.create_orders_database("copied", row_count)
    rowmill_target = context.sink.create_database("copy0")
    # Keyed by the number of connections that send the prebuilt statements.
    reference_targets = {count: context.sink.create_database(f"copy{count}") for count in (2, 3)}
    target_databases = [rowmill_target, *reference_targets.values()]
    for target_database in target_databases:
        target_database.run_scenario_files("orders/schema.sql")

    def compare_rates(workload: str, statements: list[bytes], change_count: int, target_ratio: float) -> RateComparison:
        example = ROOT / "examples/orders-copy/pipeline.yaml"
        reference_seconds = {}
        for connection_count, database in reference_targets.items():
            request_queues = [statements[index::connection_count] for index in range(connection_count)]
            reference_seconds[connection_count] = measure_send_seconds(request_queues, database.open_new_session)
        best_connection_count = min(reference_seconds, key=reference_seconds.__getitem__)
        rowmill_run = context.run_once(
            example, state_directory, MYSQL_URL=source_database.url, COPY_URL=rowmill_target.url, TARGET="orders"
        )
        checksums = {compute_checksum(database, "orders") for database in target_databases}
        require_correct(checksums == {compute_checksum(source_database, "orders")}, "a target table's checksum")
        return RateComparison(
            workload=f"`orders` {workload} → MySQL",
            unit="rows",
            rate=change_count / rowmill_run.seconds,
            reference=f"prebuilt statements on {best_connection_count} connections",
            reference_rate=change_count / reference_seconds[best_connection_count],
            target=target_ratio,
            peak_megabytes=rowmill_run.peak_megabytes,
        )

    # Reports the median of three runs, because background flushing varies the ratio by 20%.
    comparisons = []
    statements = build_upsert_statements(source_database, list(range(1, row_count + 1)))
    for _ in range(3):
        state_directory = context.create_directory()
        for target_database in target_databases:
            target_database("TRUNCATE orders")
        comparisons.append(compare_rates("snapshot", statements, row_count, 0.75))
    yield sorted(comparisons, key=lambda comparison: comparison.ratio)[1]

    ids = random.Random(1).sample(range(1, row_count + 1), row_count // 3)
    for offset in range(0, len(ids), 100):
        source_database("UPDATE orders SET amount = amount + 1 WHERE id IN %s", ids[offset : offset + 100])
    yield compare_rates("random updates", build_upsert_statements(source_database, ids), len(ids), 0.5)


def build_upsert_statements(source_database: Session, ids: list[int]) -> list[bytes]:
    columns = [
        (name, "int" in column_type or column_type.startswith(("decimal", "double")))
        for name, column_type, *_ in source_database("DESCRIBE orders")
    ]
    literals = ",".join(f"IFNULL({name}, 'NULL')" if is_number else f"QUOTE({name})" for name, is_number in columns)
    updates = ",".join(f"{name}=VALUES({name})" for name, _ in columns[1:])
    statements = []
    for offset in range(0, len(ids), ROWS_PER_STATEMENT):
        tuples = source_database(
            f"SELECT CONCAT_WS(',', {literals}) FROM orders WHERE id IN %s", ids[offset : offset + ROWS_PER_STATEMENT]
        )
        values = "),(".join(row for (row,) in tuples)
        statements.append(f"INSERT INTO orders VALUES ({values}) ON DUPLICATE KEY UPDATE {updates}".encode())
    return statements


def benchmark_search_sink(context: BenchmarkContext) -> Iterator[RateComparison]:
    row_count = context.scale_row_count(1_000_000)
    search = context.search
    state_directory = context.create_directory()
    source_database = context.create_orders_database("indexed", row_count)
    sink = {"type": "elasticsearch", "url": search.url}

    # Warms up the JVM, and creates the mapping that rowmill and the reference both use.
    context.run_once(
        context.write_pipeline(context.create_orders_database("warm", row_count // 4), {**sink}, target="warm")
    )
    json_members = ",".join(
        f"'{name}',{name}" for name, *_ in source_database("DESCRIBE orders") if name != "created_at"
    )
    created_at_member = "'created_at', LEFT(DATE_FORMAT(created_at, '%Y-%m-%dT%H:%i:%s.%f'), 23)"
    prebuilt_rate = measure_prebuilt_bulk_rate(
        search, "warm", source_database(f"SELECT id, JSON_OBJECT({json_members}, {created_at_member}) FROM orders")
    )

    pipeline = context.write_pipeline(source_database, {**sink})
    rowmill_run = context.run_once(pipeline, state_directory)
    indexed_rows = (f"{row['id']},{row['amount']},{row['city']}" for row in search.read_documents("orders").values())
    expected = source_database.select_value("SELECT SUM(CRC32(CONCAT_WS(',', id, amount, city))) FROM orders")
    require_correct(sum(zlib.crc32(row.encode()) for row in indexed_rows) == expected, "the index's checksum")
    rate = row_count / rowmill_run.seconds
    yield RateComparison(
        "`orders` snapshot → OpenSearch",
        "documents",
        rate,
        "prebuilt bulks",
        prebuilt_rate,
        0.85,
        rowmill_run.peak_megabytes,
    )

    verify_run = run_timed([context.binary, "verify", pipeline, "--state", state_directory])
    require_correct(f"{row_count} expected, 0 missing, 0 stale, 0 foreign" in verify_run.output, "verify's summary")
    yield RateComparison(
        "`verify` of that index",
        "documents",
        row_count / verify_run.seconds,
        "its first load",
        rate,
        0.5,
        verify_run.peak_megabytes,
    )
