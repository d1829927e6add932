"""Runs a query with other plans. MySQL has bugs that make some results depend on the plan."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import pymysql

from ..mysql import Session
from .cases import Batch, Query
from .results import Row, describe_differences, open_text_session, select_result

# These select plans with fewer rewrites.
OPTIMIZER_SWITCHES = [
    "default",
    "derived_condition_pushdown=off,semijoin=off,materialization=off",
    "derived_condition_pushdown=off,semijoin=off,materialization=off,derived_merge=off,block_nested_loop=off",
]


@contextlib.contextmanager
def _copy_without_constraints(source: Session, batch: Batch, query: Query) -> Iterator[Session]:
    """Yields a session on a copy of the rows, in tables that give the optimizer no index and no NOT NULL to use."""
    database = f"{source.database}_unconstrained"
    source(f"DROP DATABASE IF EXISTS {database}; CREATE DATABASE {database} CHARACTER SET utf8mb4")
    copy = open_text_session(source.port, database)
    try:
        # Without keys, ONLY_FULL_GROUP_BY would refuse columns that depend on the group's key.
        copy("SET sql_log_bin = 0, sql_mode = REPLACE(@@sql_mode, 'ONLY_FULL_GROUP_BY', '')")
        for table in batch.tables:
            copy(table.remove_constraints().format_definition())
            copy(f"INSERT IGNORE INTO {table.name} SELECT * FROM {source.database}.{table.name}")
        for definition in query.view_definitions:
            copy(definition)
        yield copy
    finally:
        source(f"DROP DATABASE {database}")


def _matches_with_any_switches(session: Session, query: Query, actual_rows: list[Row]) -> bool:
    for switches in OPTIMIZER_SWITCHES:
        session(f"SET optimizer_switch = '{switches}'")
        try:
            _, expected_rows = select_result(session, query.sql, query.kinds)
        except pymysql.MySQLError:
            continue
        finally:
            session("SET optimizer_switch = DEFAULT")
        if not describe_differences(expected_rows, actual_rows):
            return True
    return False


def matches_alternative_plan(source: Session, batch: Batch, query: Query, actual_rows: list[Row]) -> bool:
    """Whether the server returns `actual_rows` for the same query and rows with another plan."""
    if _matches_with_any_switches(source, query, actual_rows):
        return True
    with _copy_without_constraints(source, batch, query) as copy:
        return _matches_with_any_switches(copy, query, actual_rows)
