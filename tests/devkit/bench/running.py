"""Benchmarks a long-running pipeline: startup time, latency and idle resource usage."""

from __future__ import annotations

import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..oracle import compute_checksum
from .figures import Measurement
from .stage import BenchmarkContext, read_memory_megabytes, require_correct

CHANGES_PER_SECOND = 1000
DURATION_SECONDS = 10


def benchmark_running_pipeline(context: BenchmarkContext) -> Iterator[Measurement]:
    source_database = context.create_orders_database("running", 1)
    target_database = context.sink.create_database("running")
    commit_times: list[float] = []
    pipeline = context.write_pipeline(
        source_database,
        {"type": "mysql", "url": target_database.url},
        transforms=[{"logical-delete": {"column": "deleted"}}],
    )
    state_directory = context.create_directory()
    context.run_once(pipeline, state_directory)

    def get_max_target_id() -> int:
        time.sleep(0.001)
        require_correct(process.poll() is None, "rowmill exited unexpectedly")
        return int(target_database.select_value("SELECT MAX(id) FROM orders"))

    def insert_rows() -> None:
        start_time = time.monotonic()
        for index in range(CHANGES_PER_SECOND * DURATION_SECONDS):
            time.sleep(max(0, start_time + index / CHANGES_PER_SECOND - time.monotonic()))
            source_database(f"CALL load_orders({index + 3}, 1, 1)")
            commit_times.append(time.monotonic())

    def sample_usage() -> tuple[float, object]:
        """Returns rowmill's CPU seconds and the target server's binlog position."""
        ticks = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), target_database("SHOW BINARY LOG STATUS")

    source_database("CALL load_orders(2, 1, 1)")
    launch_time = time.monotonic()
    process = context.stack.enter_context(
        subprocess.Popen([context.binary, "run", pipeline, "--log=warn", "--state", state_directory])
    )
    context.stack.callback(process.kill)
    while get_max_target_id() < 2:
        pass
    yield Measurement("start to first write, caches warm", (time.monotonic() - launch_time) * 1000, "ms", 300)

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(insert_rows)
        visible_times: list[float] = []
        while len(visible_times) < CHANGES_PER_SECOND * DURATION_SECONDS and not (writer.done() and writer.exception()):
            count = get_max_target_id() - 2
            visible_times += [time.monotonic()] * (count - len(visible_times))
    require_correct(
        compute_checksum(target_database, "orders") == compute_checksum(source_database, "orders"),
        "the target table's checksum",
    )
    latency_percentiles = statistics.quantiles(
        [(end - start) * 1000 for start, end in zip(commit_times, visible_times, strict=True)], n=100
    )
    yield Measurement(
        f"commit to readable in MySQL at {CHANGES_PER_SECOND:,} changes/s: median", latency_percentiles[49], "ms", 20
    )
    yield Measurement("commit to readable in MySQL: p99", latency_percentiles[98], "ms", 100)

    time.sleep(2)
    cpu_seconds_before, position_before = sample_usage()
    time.sleep(DURATION_SECONDS)
    cpu_seconds_after, position_after = sample_usage()
    require_correct(position_before == position_after, "the idle pipeline wrote to the sink")
    yield Measurement("idle: CPU", (cpu_seconds_after - cpu_seconds_before) * 100 / DURATION_SECONDS, "% of a core", 1)
    yield Measurement("idle: memory", read_memory_megabytes(process.pid, "VmRSS"), "MB", 50)
