"""Benchmarks writing `orders` to a file as JSON events, with Debezium as the reference."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from pathlib import Path

from ..mysql import Session
from ..search import parse_json
from . import debezium
from .figures import Measurement, RateComparison
from .stage import BenchmarkContext, Settings, TimedRun, require_correct

FILE_SINK: Settings = {"type": "jsonl", "path": "events.jsonl"}
DERIVE_KEY_TRANSFORMS = [{"derive-key": {"columns": ["customer_id", "sku"]}}]


def benchmark_events(context: BenchmarkContext) -> Iterator[RateComparison | Measurement]:
    row_count = context.scale_row_count(2_000_000)
    source_database = context.create_orders_database("events")

    def compare_rates(
        workload: str, event_count: int, rowmill_run: TimedRun, debezium_run: TimedRun, target_ratio: float
    ) -> RateComparison:
        return RateComparison(
            workload=f"`orders` {workload} → file",
            unit="rows",
            rate=event_count / rowmill_run.seconds,
            reference=f"Debezium ({debezium_run.peak_megabytes:,.0f} MB)",
            reference_rate=float(debezium_run.output.split()[-1]),
            target=target_ratio,
            peak_megabytes=rowmill_run.peak_megabytes,
        )

    def measure_binlog(
        workload: str, event_count: int, statements: str, where: str, target_ratio: float
    ) -> RateComparison:
        source: Settings = {"type": "mysql", "url": source_database.url, "start": "latest"}
        pipeline = context.write_pipeline(source, FILE_SINK, transforms=DERIVE_KEY_TRANSFORMS)
        debezium_state_directory = context.create_directory()
        context.run_once(pipeline, pipeline.parent / "state")
        debezium.run_engine("mark", debezium_state_directory, source_database, "orders", 0)
        source_database(statements)
        debezium_run = debezium.run_engine("stream", debezium_state_directory, source_database, "orders", event_count)
        rowmill_run = context.run_once(pipeline, pipeline.parent / "state")
        verify_events(pipeline, source_database, where)
        return compare_rates(workload, event_count, rowmill_run, debezium_run, target_ratio)

    def measure_snapshot(source: Session) -> TimedRun:
        pipeline = context.write_pipeline(source, FILE_SINK, transforms=DERIVE_KEY_TRANSFORMS)
        rowmill_run = context.run_once(pipeline)
        verify_events(pipeline, source, "TRUE")
        return rowmill_run

    yield measure_binlog("binlog", row_count, f"CALL load_orders(1, {row_count}, 1000)", "TRUE", 10)
    large_run = measure_snapshot(source_database)
    debezium_run = debezium.run_engine("snapshot", context.create_directory(), source_database, "orders", row_count)
    yield compare_rates("snapshot", row_count, large_run, debezium_run, 10)
    small_run = measure_snapshot(context.create_orders_database("tenth", row_count // 10))
    time_ratio = large_run.seconds / small_run.seconds
    memory_ratio = large_run.peak_megabytes / small_run.peak_megabytes
    yield Measurement("ten times the rows of a snapshot: time", time_ratio, "times", upper_bound=12)
    yield Measurement("ten times the rows of a snapshot: memory", memory_ratio, "times", upper_bound=1.5)

    update_count = row_count // 2000 * 1000
    updates = (
        f"UPDATE orders SET amount = amount + 1 WHERE id > {offset} ORDER BY id LIMIT 1000"
        for offset in range(0, update_count, 1000)
    )
    yield measure_binlog("updates", update_count, ";".join(updates), f"id <= {update_count}", 8)
    transaction_count = row_count // 8
    inserts = f"CALL load_orders({row_count + 1}, {transaction_count}, 1)"
    yield measure_binlog("one-row transactions", transaction_count, inserts, f"id > {row_count}", 5)


def verify_events(pipeline: Path, source_database: Session, where: str) -> None:
    """Compares the events file with the `orders` rows that match `where`, and deletes the file."""
    event_count = 0
    checksum = 0
    events_path = pipeline.parent / "events.jsonl"
    with open(events_path, "rb") as lines:
        for event in map(parse_json, lines):
            row = event["after"]
            event_count += 1
            checksum += zlib.crc32(f"{row['id']},{event['source']['key']},{row['amount']},{row['city']}".encode())
    events_path.unlink()
    row_text = "CONCAT(id, ',', customer_id, '_', sku, ',', amount, ',', city)"
    expected = source_database(f"SELECT COUNT(*), SUM(CRC32({row_text})) FROM orders WHERE {where}")
    require_correct([(event_count, checksum)] == expected, "the event count or checksum")
