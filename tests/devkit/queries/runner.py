"""Runs a batch of queries in one pipeline, and compares each target with the server's result."""

from __future__ import annotations

import collections
import json
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pymysql

from ..build import BINARY
from ..mysql import Session
from .alternative_plans import matches_alternative_plan
from .cases import TABLE_SINK, Batch, Query, generate_batch
from .results import EventReplay, ResultFormat, Row, describe_differences, open_text_session, select_result

COMMAND_TIMEOUT_SECONDS = 120
ER_NO_SUCH_TABLE = 1146
UNPROVEN_KEY_MESSAGE = "does not prove"


@dataclass
class Report:
    query_count: int = 0
    # The number of results that equal the server's, after the load or after a round of changes.
    match_count: int = 0
    # The number of those that equal the server's result only if the server uses another plan.
    plan_dependent_count: int = 0
    # The number of results that were not compared, because the server reported an error for the changed rows.
    server_error_count: int = 0
    refusal_counts: collections.Counter[str] = field(default_factory=collections.Counter)
    # The text of one refused query for each cause.
    refusal_examples: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def add(self, other: Report) -> None:
        self.query_count += other.query_count
        self.match_count += other.match_count
        self.plan_dependent_count += other.plan_dependent_count
        self.server_error_count += other.server_error_count
        self.refusal_counts += other.refusal_counts
        self.refusal_examples.update(other.refusal_examples)
        self.failures += other.failures

    @property
    def refused_share(self) -> float:
        return sum(self.refusal_counts.values()) / self.query_count

    def format_summary(self) -> str:
        lines = [
            f"{self.query_count} queries, {len(self.failures)} wrong or failed, {self.refused_share:.1%} refused",
            f"{self.match_count} results equal the server's, {self.plan_dependent_count} of them only for another plan",
            f"{self.server_error_count} results were not compared, because the server reported an error",
        ]
        for cause, count in self.refusal_counts.most_common():
            lines.append(f"refused {count} ({count / self.query_count:.2%}): {cause}")
            lines.append(f"  for example, {self.refusal_examples[cause]}")
        return "\n".join(lines)


class PipelineError(Exception):
    """rowmill failed, and its output does not name the query that is the cause."""


class BatchRun:
    """One pipeline with `queries`, on databases that have the initial rows of `batch`."""

    def __init__(self, batch: Batch, queries: list[Query], source: Session, target: Session, directory: Path) -> None:
        self.batch = batch
        self.queries = list(queries)
        self.source = source
        self.target = target
        self.directory = directory
        self.replays = {
            query.name: EventReplay(directory / f"{query.name}.jsonl") for query in queries if query.sink != TABLE_SINK
        }
        self.round_index = 0
        self.report = Report(query_count=len(queries))

    def run(self) -> Report:
        failed_names = set()
        for transactions in [[], *self.batch.change_rounds]:
            for transaction in transactions:
                self.source(transaction)
            parking_reasons = self._run_pipeline()
            for replay in self.replays.values():
                replay.apply_new_events()
            for query in [query for query in self.queries if query.name not in failed_names]:
                if differences := self._compare_result(query, parking_reasons.get(query.name, [])):
                    self.report.failures.append(describe_failure(self.batch, query, self.round_index, differences))
                    failed_names.add(query.name)
            self.round_index += 1
        return self.report

    def _run_command(self, subcommand: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [str(BINARY), subcommand, "pipeline.yaml", "--state=state", "--log=warn", *arguments]
        try:
            return subprocess.run(
                command, cwd=self.directory, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired as error:
            raise PipelineError(str(error)) from None

    def _write_pipeline(self) -> None:
        sinks = {name: {"type": "jsonl", "path": replay.path.name} for name, replay in self.replays.items()}
        sinks[TABLE_SINK] = {"type": "mysql", "url": self.target.url}
        routes = [query.build_route() for query in self.queries]
        config = {"source": {"type": "mysql", "url": self.source.url}, "sinks": sinks, "routes": routes}
        (self.directory / "pipeline.yaml").write_text(json.dumps(config, indent=1, ensure_ascii=False), "utf-8")

    def _run_pipeline(self) -> dict[str, list[str]]:
        """Processes all changes without the refused queries. Returns the reasons for each route's parked rows."""
        while self.queries:
            self._write_pipeline()
            result = self._run_command("run", "--once")
            if result.returncode == 0:
                break
            if result.returncode == 1 and "parked" in result.stderr.rpartition("error: ")[2]:
                routes = json.loads(self._run_command("status", "--json").stdout)["routes"]
                return {route["name"]: [f"parked: {item['reason']}" for item in route["reasons"]] for route in routes}
            self._remove_refused_queries(result.stderr)
        return {}

    def _remove_refused_queries(self, errors: str) -> None:
        causes = dict(re.findall(r"^error: .*?route `(q\d+)`[:,]? *(.*)", errors, re.MULTILINE))
        # Only the checks before the first write can refuse a query.
        if not causes or self.round_index > 0:
            raise PipelineError(errors)
        for query in [query for query in self.queries if query.name in causes]:
            if query.infers_key and UNPROVEN_KEY_MESSAGE in causes[query.name]:
                query.infers_key = False
            else:
                self.queries.remove(query)
                cause = re.sub(r"`[^`]*`|\b\d+\b", "…", causes[query.name].rpartition(" of the query: ")[2])
                self.report.refusal_counts[cause] += 1
                self.report.refusal_examples[cause] = f"seed {self.batch.seed}, query {query.name}: {query.sql}"

    def _compare_result(self, query: Query, parking_reasons: list[str]) -> list[str]:
        """Returns the differences between the target of `query` and the server's result."""
        try:
            result_format, expected_rows = select_result(self.source, query.sql, query.kinds)
        except pymysql.MySQLError:
            if not self.source.connection.open:
                raise
            self.report.server_error_count += 1
            return []
        actual_rows = self._read_target(query, result_format)
        differences = describe_differences(expected_rows, actual_rows)
        if differences and matches_alternative_plan(self.source, self.batch, query, actual_rows):
            self.report.plan_dependent_count += 1
            differences = []
        differences += parking_reasons
        if query.name in self.replays:
            differences += self.replays[query.name].inconsistencies[:3]
        if not differences:
            self.report.match_count += 1
        return differences

    def _read_target(self, query: Query, result_format: ResultFormat) -> list[Row]:
        if query.name in self.replays:
            return list(map(result_format.normalize_document, self.replays[query.name].documents.values()))
        columns = ", ".join(f"c{index}" for index in range(len(query.kinds)))
        try:
            return list(map(result_format.normalize_text_row, self.target(f"SELECT {columns} FROM {query.name}")))
        except pymysql.ProgrammingError as error:
            # The sink creates a table for its first row.
            if error.args[0] == ER_NO_SUCH_TABLE:
                return []
            raise


def describe_failure(batch: Batch, query: Query, round_index: int | None, details: list[str]) -> str:
    """Returns `details` as comments, and a script that reproduces the server's result after `round_index` rounds."""
    sql = " ".join([query.sql, *query.view_definitions])
    table_names = set(re.findall(r"\b(?:t\d|tree|keyless)\b", sql))
    changes = [change for changes in batch.change_rounds[:round_index] for change in changes]
    statements = list(batch.setup_statements)
    statements += [part for change in changes if change.endswith("COMMIT") for part in change.split("; ")]
    statements = [statement for statement in statements if table_names & set(statement.split()[:4])]
    stage = "" if round_index is None else f", after {round_index} rounds of changes"
    route = {name: value for name, value in query.build_route().items() if name != "query"}
    comments = [f"seed {batch.seed}, query {query.name}{stage}", f"route: {route}", *details]
    script = [*query.view_definitions, query.sql]
    return "\n".join([*(f"-- {line}" for line in comments), *(f"{line};" for line in statements + script)])


def _create_databases(port: int, name: str) -> tuple[Session, Session]:
    names = name, f"{name}_target"
    server = Session(port)
    for database in names:
        server(f"DROP DATABASE IF EXISTS {database}; CREATE DATABASE {database} CHARACTER SET utf8mb4")
    return open_text_session(port, names[0]), open_text_session(port, names[1])


def _run_queries(batch: Batch, queries: list[Query], source: Session, target: Session) -> Report:
    """Runs `queries`. If the whole pipeline fails, bisects them to find the cause."""
    try:
        with tempfile.TemporaryDirectory() as directory:
            return BatchRun(batch, queries, source, target, Path(directory)).run()
    except PipelineError as error:
        details = str(error).splitlines()[-12:]
    if len(queries) == 1:
        return Report(query_count=1, failures=[describe_failure(batch, queries[0], None, details)])
    report = Report()
    for half in (queries[: len(queries) // 2], queries[len(queries) // 2 :]):
        source, target = _create_databases(source.port, str(source.database))
        source("; ".join([*batch.setup_statements, *(view for query in half for view in query.view_definitions)]))
        report.add(_run_queries(batch, half, source, target))
    if not report.failures:
        names = ", ".join(query.name for query in queries)
        report.failures.append("\n-- ".join([f"-- seed {batch.seed}: {names} fail only together", *details]))
    return report


def run_batch(port: int, seed: int, query_count: int) -> Report:
    """Generates and runs `query_count` queries on the server at `port`."""
    source, target = _create_databases(port, f"generated_{seed}")
    try:
        batch = generate_batch(source, seed, query_count)
        return _run_queries(batch, batch.queries, source, target)
    finally:
        Session(port)(f"DROP DATABASE {source.database}; DROP DATABASE {target.database}")
