"""Compares rowmill with a real server on seeded random schemas, queries and changes."""

from __future__ import annotations

from concurrent.futures import ProcessPoolExecutor

from ..mysql import Mysql
from ..tools import print_status
from .runner import Report, run_batch

# Each batch has its own seed, schema and pipeline.
QUERIES_PER_BATCH = 50


def run_batches(port: int, first_seed: int, query_count: int, job_count: int) -> Report:
    """Runs batches with consecutive seeds on the server at `port`, and prints each failure."""
    sizes = [min(QUERIES_PER_BATCH, query_count - offset) for offset in range(0, query_count, QUERIES_PER_BATCH)]
    report = Report()
    with ProcessPoolExecutor(job_count) as pool:
        for batch_report in pool.map(run_batch, [port] * len(sizes), range(first_seed, first_seed + len(sizes)), sizes):
            report.add(batch_report)
            for failure in batch_report.failures:
                print(failure, end="\n\n", flush=True)
            print_status(f"{report.query_count} of {query_count} queries, {len(report.failures)} wrong or failed")
    return report


def main(first_seed: int, query_count: int, job_count: int) -> int:
    """Returns the exit code, which is 1 if a query has a wrong result or has failed."""
    with Mysql(options=["--performance-schema=OFF"]) as server:
        report = run_batches(server.port, first_seed, query_count, job_count)
    print(report.format_summary())
    return 1 if report.failures else 0
