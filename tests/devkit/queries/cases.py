"""Generates a batch: tables, queries that the server accepts, and rounds of changes."""

from __future__ import annotations

import random
from dataclasses import dataclass

import pymysql

from ..mysql import Session
from .results import select_result
from .schema import SchemaGenerator, Table, make_initial_insert, make_transaction
from .selects import Select, SelectGenerator

ROUND_COUNT = 3
TRANSACTIONS_PER_ROUND = 12
MAX_RESULT_ROWS = 150
MAX_QUERY_LENGTH = 2500
TABLE_SINK = "table"


@dataclass
class Query:
    name: str
    sql: str
    kinds: list[str]
    view_definitions: list[str]
    # `TABLE_SINK`, or the query's name for a JSON Lines sink of its own.
    sink: str
    # The route's `key`. It is empty if the query has a column `_id`, or at most one row.
    key: list[str]
    # Whether the route omits `key`, as long as rowmill can infer one.
    infers_key: bool
    # If set, the route names this view instead of having the query's text.
    view_name: str | None

    def build_route(self) -> dict[str, object]:
        route: dict[str, object] = {"name": self.name, "sink": self.sink, "target": self.name}
        route.update({"table": self.view_name} if self.view_name else {"query": self.sql})
        if self.key and not self.infers_key:
            route["key"] = self.key
        return route


@dataclass
class Batch:
    seed: int
    tables: list[Table]
    setup_statements: list[str]
    queries: list[Query]
    change_rounds: list[list[str]]


def _format_id_column(select: Select) -> str:
    """Returns an expression that is unique and never NULL, over the select list of `select` or a query of it."""
    key = select.items[: select.key_length]
    if all(part.kind in ("integer", "wide") for part in key):
        return "CONCAT_WS('_', 'row'" + "".join(f", IFNULL({part.sql}, '')" for part in key) + ")"
    strings = [part.sql if part.kind == "binary" else f"CAST({part.sql} AS CHAR)" for part in key]
    return "MD5(CONCAT_WS('_'" + "".join(f", IFNULL(HEX({string}), 'null')" for string in strings) + "))"


def _make_query(rng: random.Random, tables: list[Table], name: str) -> Query:
    generator = SelectGenerator(rng, tables, name)
    select = generator.make_statement(rng.choice([0, 1, 1, 1, 2, 2]), is_outermost=True)
    key_items = select.items[: select.key_length]
    key = [f"c{index}" for index in range(len(key_items))]
    sink = TABLE_SINK if rng.random() < 0.4 else name
    # A longer key may exceed the size limit of a primary key.
    needs_id = sink == TABLE_SINK and len(key) > 4
    if needs_id or rng.random() < 0.1:
        rows = select.to_rows(f"({select.sql})", "result")
        id_column = _format_id_column(Select("", rows.scope, select.key_length))
        select.sql = f"SELECT {id_column} AS _id, result.* FROM {rows.sql}"
        key = []
    elif len(key) == 1 and not key_items[0].is_nullable and key_items[0].kind == "integer" and rng.random() < 0.3:
        select.sql = f"SELECT result.c0 AS _id, result.* FROM ({select.sql}) result"
        key = []
    view_name = generator.create_view(select) if rng.random() < 0.1 else None
    sql = f"SELECT * FROM {view_name}" if view_name else select.sql
    kinds = [item.kind for item in select.items]
    infers_key = rng.random() < 0.5
    return Query(name, sql, kinds, generator.view_definitions, sink, key, infers_key, view_name)


def _is_usable(session: Session, query: Query, rng: random.Random) -> bool:
    """Whether the server accepts `query`, with a result of a useful size. Most errors are mixes of collations."""
    if len(query.sql) + sum(map(len, query.view_definitions)) > MAX_QUERY_LENGTH:
        return False
    accepts_empty_result = rng.random() < 0.15
    try:
        for definition in query.view_definitions:
            session(definition)
        _, rows = select_result(session, query.sql, query.kinds)
    except pymysql.MySQLError:
        if not session.connection.open:
            raise
        return False
    return len(rows) <= MAX_RESULT_ROWS and (bool(rows) or accepts_empty_result)


def generate_batch(session: Session, seed: int, query_count: int) -> Batch:
    """Creates the batch's tables and views in the empty database of `session`."""
    rng = random.Random(seed)
    tables = SchemaGenerator(rng).make_tables()
    setup_statements = [table.format_definition() for table in tables]
    setup_statements += [make_initial_insert(rng, table) for table in tables]
    change_rounds = [[make_transaction(rng, tables) for _ in range(TRANSACTIONS_PER_ROUND)] for _ in range(ROUND_COUNT)]
    session("; ".join(setup_statements))
    queries: list[Query] = []
    attempt_count = 0
    while len(queries) < query_count:
        attempt_count += 1
        query = _make_query(rng, tables, f"q{attempt_count}")
        if _is_usable(session, query, rng):
            queries.append(query)
    return Batch(seed, tables, setup_statements, queries, change_rounds)
