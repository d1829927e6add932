"""Syncs the outlets scenario into OpenSearch, changes some rows, and shows the updated documents."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import build
from .mysql import Mysql, Session
from .oracle import find_document_differences
from .process import create_temporary_directory, wait_until
from .search import OpenSearch, SearchClient
from .tools import ROOT, print_status

OUTLET_COUNT = 10_000
EXAMPLE_PATH = "examples/outlets-joined/pipeline.yaml"
CHANGES = [
    "UPDATE outlet SET name = 'The Corner Shop' WHERE code = 'O1'",
    "INSERT INTO outlet_rep VALUES (0, 'O1', 'Rep 0', '555-0100', 0)",
    "UPDATE outlet_rep SET outlet_code = 'O2' WHERE id = 0",
    "INSERT INTO outlet_label VALUES (0, 'O1', 'L7', 0)",
    "UPDATE label SET name = 'Organic' WHERE code = 'L7'",
]


def main() -> None:
    binary = build.build_host()
    with contextlib.ExitStack() as stack:
        print_status("starting MySQL and OpenSearch on loopback")
        source_database = stack.enter_context(Mysql()).create_database("shop")
        search = stack.enter_context(OpenSearch()).client
        source_database.run_scenario_files("outlets/schema.sql", "outlets/workload.sql", "outlets/expected.sql")
        source_database(f"CALL load_outlets({OUTLET_COUNT})")

        state_directory = create_temporary_directory("demo")
        stack.callback(shutil.rmtree, state_directory)
        print_status(f"\n$ rowmill run {EXAMPLE_PATH}")
        rowmill = start_pipeline(binary, state_directory, source_database, search)
        stack.callback(rowmill.wait)
        stack.callback(rowmill.terminate)
        show_progress(
            lambda: search.count_documents("outlets"),
            source_database.select_value("SELECT COUNT(*) FROM outlet WHERE NOT deleted"),
            rowmill,
        )
        verify_index(source_database, search)

        document = fetch_document(search)
        print(f"\nThe document O1:\n{format_fields(document)}")
        for change in CHANGES:
            document = apply_and_show_change(source_database, search, change, document)
        verify_index(source_database, search)
        renamed_count = search("GET", "/outlets/_count?q=label_names:Organic")["count"]
        print(f"Renaming one label updated {renamed_count} documents.")
    print_status("\nstopped the servers and removed their data")


def start_pipeline(
    binary: Path, state_directory: Path, source_database: Session, search: SearchClient
) -> subprocess.Popen[bytes]:
    env = {**os.environ, "MYSQL_URL": source_database.url, "SEARCH_URL": search.url, "TARGET": "outlets"}
    return subprocess.Popen(
        [binary, "run", EXAMPLE_PATH, "--state", state_directory, "--log", "warn"], cwd=ROOT, env=env
    )


def show_progress(count_documents: Callable[[], int], total: int, rowmill: subprocess.Popen[bytes]) -> None:
    start_time = time.monotonic()
    previous_count = -1

    def draw_progress_bar() -> bool:
        nonlocal previous_count
        if rowmill.poll() is not None:
            raise SystemExit(f"rowmill exited with code {rowmill.returncode}")
        indexed_count = min(count_documents(), total)
        if sys.stderr.isatty() or indexed_count != previous_count:
            bar = "█" * (40 * indexed_count // total)
            line = f"  {bar:░<40} {indexed_count:>6} of {total} documents, {time.monotonic() - start_time:.1f} s"
            line_ending = "\r" if sys.stderr.isatty() and indexed_count < total else "\n"
            print(line, end=line_ending, file=sys.stderr, flush=True)
        previous_count = indexed_count
        time.sleep(0.2)
        return indexed_count == total

    wait_until(draw_progress_bar, "the initial snapshot", 300)


def verify_index(source_database: Session, search: SearchClient) -> None:
    wait_until(
        lambda: not find_document_differences(source_database, "expected_joined", search, "outlets"),
        "the index to match",
    )
    print("\nEvery document equals what MySQL computes with SQL.")


def fetch_document(search: SearchClient) -> dict[str, Any]:
    return dict(search("GET", "/outlets/_doc/O1")["_source"])


def format_fields(fields: dict[str, Any], prefix: str = " ") -> str:
    lines = (
        f" {prefix} {name}: {json.dumps(fields[name], default=float, ensure_ascii=False)}" for name in sorted(fields)
    )
    return "\n".join(lines)


def apply_and_show_change(
    source_database: Session, search: SearchClient, change: str, before: dict[str, Any]
) -> dict[str, Any]:
    print(f"\nmysql> {change};")
    source_database(change)
    start_time = time.monotonic()
    wait_until(lambda: fetch_document(search) != before, "document O1 to be updated")
    print(f"O1 was updated within {(time.monotonic() - start_time) * 1000:.0f} ms:")
    after = fetch_document(search)
    for prefix, document, other_document in [("-", before, after), ("+", after, before)]:
        if changed_fields := {name: value for name, value in document.items() if other_document.get(name) != value}:
            print(format_fields(changed_fields, prefix))
    return after
