"""Benchmarks on the `outlets` scenario."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from ..mysql import Session
from ..oracle import find_document_differences, normalize_value
from ..search import parse_json
from ..tools import ROOT
from . import pgsync
from .figures import Measurement, RateComparison
from .stage import (
    BenchmarkContext,
    TimedRun,
    create_index_like,
    measure_prebuilt_bulk_rate,
    require_correct,
    send_bulk_requests,
)

CONNECTION_COUNT = 2
ITEMS_PER_BULK = 2000
CHILD_TABLES = {
    "reps": ("outlet_rep", "name", "phone"),
    "projects": ("outlet_project", "project", "starts_on"),
    "wholesalers": ("outlet_wholesaler", "wholesaler", "share"),
    "labels": ("outlet_label", "label_code"),
}
ADD_CHILD_SCRIPT = (
    "if (ctx._source[params.path] == null) { ctx._source[params.path] = [] }"
    "ctx._source[params.path].removeIf(e -> e.id == params.row.id); ctx._source[params.path].add(params.row)"
)


def create_outlets_database(context: BenchmarkContext, name: str, outlet_count: int) -> Session:
    source_database = context.source.create_database(name)
    source_database.run_scenario_files("outlets/schema.sql", "outlets/workload.sql", "outlets/expected.sql")
    source_database(f"CALL load_outlets({outlet_count})")
    return source_database


def count_changed_rows(session: Session) -> int:
    """Returns the number of rows that the server has inserted, updated or deleted since it started."""
    return sum(int(count) for _, count in session("SHOW GLOBAL STATUS WHERE Variable_name RLIKE '^Innodb_rows_[iud]'"))


def verify_index(context: BenchmarkContext, source_database: Session, view: str, index: str) -> None:
    differences = find_document_differences(
        source_database, view, context.search, index, scripted=view == "expected_merged"
    )
    require_correct(not differences, f"{index}: {differences[:1]}")


def run_example(
    context: BenchmarkContext, example: str, source_database: Session, index: str, state_directory: Path | None = None
) -> TimedRun:
    pipeline = ROOT / f"examples/outlets-{example}/pipeline.yaml"
    return context.run_once(
        pipeline, state_directory, MYSQL_URL=source_database.url, SEARCH_URL=context.search.url, TARGET=index
    )


def benchmark_scripted(context: BenchmarkContext) -> Iterator[RateComparison]:
    outlet_count = context.scale_row_count(100_000)
    search = context.search
    source_database = create_outlets_database(context, "scripted", outlet_count)

    # Warms up the JVM, and creates the mapping that rowmill and the reference both use.
    run_example(context, "scripted", source_database, "warm")
    create_index_like(search, "warm", "by-row")
    search("DELETE", "/warm")
    per_row_seconds = send_bulk_requests(search, "by-row", build_per_row_bulk_requests(source_database))
    verify_index(context, source_database, "expected_merged", "by-row")
    search("DELETE", "/by-row")

    rowmill_run = run_example(context, "scripted", source_database, "scripted")
    verify_index(context, source_database, "expected_merged", "scripted")
    workload = "`outlets-scripted`, first load"
    reference = "an empty upsert and a script for each child row, prebuilt"
    yield RateComparison(
        workload,
        "documents",
        outlet_count / rowmill_run.seconds,
        reference,
        outlet_count / per_row_seconds,
        5,
        rowmill_run.peak_megabytes,
    )


def benchmark_joined(context: BenchmarkContext) -> Iterator[RateComparison | Measurement]:
    outlet_count = context.scale_row_count(100_000)
    search = context.search
    state_directory = context.create_directory()
    source_database = create_outlets_database(context, "joined", outlet_count)
    documents = source_database("SELECT id, doc FROM expected_joined")

    run_example(context, "joined", source_database, "warm")
    prebuilt_rate = max(measure_prebuilt_bulk_rate(search, "warm", documents) for _ in range(2))
    rowmill_run = run_example(context, "joined", source_database, "joined", state_directory)
    verify_index(context, source_database, "expected_joined", "joined")
    create_index_like(search, "warm", "pgsync")
    reference_run = pgsync.run_initial_load(context, source_database, "pgsync")
    search("DELETE", "/warm,pgsync")
    rowmill_columns = "`outlets-joined`, first load", "documents", len(documents) / rowmill_run.seconds
    yield RateComparison(*rowmill_columns, "prebuilt bulks", prebuilt_rate, 0.6, rowmill_run.peak_megabytes)
    yield RateComparison(
        *rowmill_columns, "PGSync", len(documents) / reference_run.seconds, 3, rowmill_run.peak_megabytes
    )
    yield Measurement(f"state size, for {outlet_count:,} outlets", get_disk_usage_megabytes(state_directory), "MB")

    def measure_churn(workload: str, update_dimensions: bool, target: int | None) -> Measurement:
        before = count_changed_rows(source_database)
        source_database(
            f"CALL churn_outlets({outlet_count}, {outlet_count}, {int(update_dimensions)}, {update_dimensions})"
        )
        change_count = count_changed_rows(source_database) - before
        rowmill_run = run_example(context, "joined", source_database, "joined", state_directory)
        rate = change_count / rowmill_run.seconds
        return Measurement(
            f"`outlets-joined`, {workload}",
            rate,
            "changes/s",
            lower_bound=target,
            peak_megabytes=rowmill_run.peak_megabytes,
        )

    churn_results = [
        measure_churn("churn", False, 25_000),
        measure_churn("churn that also renames labels and channels", True, None),
    ]
    verify_index(context, source_database, "expected_joined", "joined")
    yield from churn_results
    yield Measurement("state size after both churn workloads", get_disk_usage_megabytes(state_directory), "MB")


def benchmark_million(context: BenchmarkContext) -> Iterator[RateComparison | Measurement]:
    """Verifies the index only by its document count and a sample of its documents."""
    outlet_count = context.scale_row_count(1_000_000)
    search = context.search
    state_directory = context.create_directory()
    small_database = create_outlets_database(context, "tenth", outlet_count // 10)
    source_database = create_outlets_database(context, "million", outlet_count)
    run_example(context, "joined", small_database, "warm")
    small_run = run_example(context, "joined", small_database, "tenth")
    search("DELETE", "/warm,tenth")
    large_run = run_example(context, "joined", source_database, "million", state_directory)
    require_correct(
        search.count_documents("million")
        == source_database.select_value("SELECT COUNT(*) FROM outlet WHERE NOT deleted"),
        "the document count",
    )
    sample = [f"O{number}" for number in range(1, outlet_count, 997)]
    for key, document in source_database("SELECT id, doc FROM expected_joined WHERE id IN %s", sample):
        require_correct(
            normalize_value(search("GET", f"/million/_source/{key}")) == normalize_value(parse_json(document)), key
        )
    yield RateComparison(
        workload=f"`outlets-joined`, first load of {outlet_count:,}",
        unit="outlets",
        rate=outlet_count / large_run.seconds,
        reference="a tenth of the outlets",
        reference_rate=outlet_count / 10 / small_run.seconds,
        target=round(10 / 12, 2),
        peak_megabytes=large_run.peak_megabytes,
    )
    yield Measurement(
        "ten times the outlets: memory", large_run.peak_megabytes / small_run.peak_megabytes, "times", upper_bound=1.5
    )
    yield Measurement(f"state size, for {outlet_count:,} outlets", get_disk_usage_megabytes(state_directory), "MB")


def get_disk_usage_megabytes(directory: Path) -> float:
    return sum(file.stat().st_blocks for file in directory.rglob("*")) * 512 / 1e6


def build_per_row_bulk_requests(source_database: Session) -> list[list[bytes]]:
    """Builds the requests of a typical custom sync job, as one queue for each connection.

    A parent row is a partial upsert. A child row is an empty upsert, which creates the document, and then a script.
    All operations on one document are in the same queue.
    """
    request_queues: list[list[str]] = [[] for _ in range(CONNECTION_COUNT)]

    def select_rows(table: str, key: str, columns: list[str], where: str) -> Iterator[tuple[list[str], str, str]]:
        json_members = ",".join(f"'{column}',{column}" for column in columns)
        for code, row in source_database(f"SELECT {key}, JSON_OBJECT({json_members}) FROM {table} WHERE {where}"):
            yield (
                request_queues[zlib.crc32(code.encode()) % CONNECTION_COUNT],
                json.dumps({"update": {"_id": code}}),
                row,
            )

    parent_rows = [
        *select_rows("outlet", "code", ["code", "name", "channel_code", "credit_limit"], "NOT deleted"),
        *select_rows("outlet_extra", "outlet_code", ["seats", "chain_code", "grade_code"], "TRUE"),
    ]
    for request_queue, action, row in parent_rows:
        request_queue.append(f'{action}\n{{"doc":{row},"doc_as_upsert":true}}\n')
    for path, (table, *columns) in CHILD_TABLES.items():
        for request_queue, action, row in select_rows(table, "outlet_code", ["id", *columns], "NOT deleted"):
            request_queue.append(f'{action}\n{{"doc":{{}},"doc_as_upsert":true}}\n')
            request_queue.append(
                f'{action}\n{{"script":{{"source":"{ADD_CHILD_SCRIPT}","params":{{"path":"{path}","row":{row}}}}}}}\n'
            )
    return [
        [
            "".join(request_queue[offset : offset + ITEMS_PER_BULK]).encode()
            for offset in range(0, len(request_queue), ITEMS_PER_BULK)
        ]
        for request_queue in request_queues
    ]
