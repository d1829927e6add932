"""Random tables, and random statements that change their rows."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

from .expressions import Expression
from .templates import LITERALS, NEGATIVE_FRACTIONS

COLLATIONS = [
    "utf8mb4_0900_ai_ci",
    "utf8mb4_general_ci",
    "utf8mb4_unicode_ci",
    "utf8mb4_0900_as_cs",
    "utf8mb4_bin",
    "latin1_swedish_ci",
]
COLUMN_TYPES = {
    "integer": ["TINYINT", "SMALLINT", "MEDIUMINT", "INT", "BIGINT"],
    "wide": ["TINYINT UNSIGNED", "INT UNSIGNED", "BIGINT UNSIGNED", "BIGINT"],
    "decimal": ["DECIMAL(6,2)", "DECIMAL(12,4)", "DECIMAL(5,0)", "DECIMAL(30,10)"],
    "double": ["DOUBLE"],
    "text": ["VARCHAR(20)", "VARCHAR(20)", "CHAR(10)", "TEXT"],
    "enum": ["ENUM('new','b','cafe','2')"],
    "date": ["DATE"],
    "datetime": ["DATETIME", "DATETIME(3)", "DATETIME(6)", "TIMESTAMP"],
    "time": ["TIME", "TIME(3)"],
    "json": ["JSON"],
    "float": ["FLOAT"],
    "year": ["YEAR"],
    "set": ["SET('a','b','cafe')"],
    "bit": ["BIT(1)", "BIT(8)"],
    "binary": ["VARBINARY(8)", "BINARY(4)"],
}
COMMON_KINDS = ["integer", "integer", "decimal", "text", "text", "datetime"]
KEY_SHAPES = [["integer"], ["integer"], ["integer"], ["integer", "integer"], ["text"], ["integer", "text"], ["wide"]]
TREE_TABLE = "tree"
MAX_ID = 12
INITIAL_ROW_COUNT = 10


@dataclass
class Column:
    name: str
    kind: str
    sql_type: str
    is_nullable: bool
    literals: list[str]
    collation: str | None = None

    def format_definition(self) -> str:
        collation = f" COLLATE {self.collation}" if self.collation else ""
        return f"{self.name} {self.sql_type}{collation} {'NULL' if self.is_nullable else 'NOT NULL'}"

    def make_literal(self, rng: random.Random) -> str:
        return "NULL" if self.is_nullable and rng.random() < 0.18 else rng.choice(self.literals)

    def make_reference(self, alias: str) -> Expression:
        return Expression(f"{alias}.{self.name}", self.kind, self.collation, self.is_nullable)


@dataclass
class Table:
    name: str
    key_columns: list[Column]
    other_columns: list[Column]
    unique_column: Column | None = None

    @property
    def columns(self) -> list[Column]:
        return self.key_columns + self.other_columns

    def format_definition(self) -> str:
        definitions = [column.format_definition() for column in self.columns]
        if self.key_columns:
            definitions.append(f"PRIMARY KEY ({', '.join(column.name for column in self.key_columns)})")
        if self.unique_column:
            definitions.append(f"UNIQUE ({self.unique_column.name})")
        return f"CREATE TABLE {self.name} ({', '.join(definitions)})"

    def remove_constraints(self) -> Table:
        """Returns the same table without indexes, and with only nullable columns."""
        return Table(self.name, [], [replace(column, is_nullable=True) for column in self.columns])


class SchemaGenerator:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        # Most columns share a collation, because MySQL refuses to compare most pairs of collations.
        self.main_collation = rng.choice([COLLATIONS[0], rng.choice(COLLATIONS)])

    def make_tables(self) -> list[Table]:
        tables = [self._make_table(f"t{index}", self.rng.choice(KEY_SHAPES)) for index in range(4)]
        tree = self._make_table(TREE_TABLE, ["integer"])
        tree.other_columns[0].is_nullable = True
        return [*tables, tree, self._make_table("keyless", [])]

    def _make_table(self, name: str, key_kinds: list[str]) -> Table:
        """Every table has an integer column `ref` and a text column `name`. In the tree, `ref` is the parent's `k0`."""
        key_columns = [self._make_key_column(f"k{index}", kind) for index, kind in enumerate(key_kinds)]
        other_columns = [self._make_id_column("ref"), self._make_column("name", "text")]
        for index, kind in enumerate(self.rng.choices([*COLUMN_TYPES, *COMMON_KINDS], k=6)):
            other_columns.append(self._make_column(f"{kind}_{index}", kind))
        if key_columns and self.rng.random() < 0.3:
            unique_column = self._make_id_column("code")
            return Table(name, key_columns, [*other_columns, unique_column], unique_column)
        return Table(name, key_columns, other_columns)

    def _make_id_column(self, name: str) -> Column:
        column = self._make_column(name, "integer")
        column.literals = [str(number) for number in range(1, MAX_ID + 1)]
        return column

    def _make_key_column(self, name: str, kind: str) -> Column:
        column = self._make_id_column(name) if kind == "integer" else self._make_column(name, kind)
        column.is_nullable = False
        if kind == "text":
            column.sql_type = "VARCHAR(20)"
        return column

    def _make_column(self, name: str, kind: str) -> Column:
        sql_type = self.rng.choice(COLUMN_TYPES[kind])
        column = Column(
            name, kind, sql_type, self.rng.random() < 0.75, LITERALS[kind] + NEGATIVE_FRACTIONS.get(kind, [])
        )
        if kind in ("text", "enum", "set"):
            column.collation = self.main_collation if self.rng.random() < 0.75 else self.rng.choice(COLLATIONS)
        return column


def _make_row(rng: random.Random, table: Table) -> list[str]:
    return [column.make_literal(rng) for column in table.columns]


def _format_insert(table: Table, rows: list[list[str]]) -> str:
    """IGNORE skips duplicate keys, and clamps a literal to the column's range."""
    return f"INSERT IGNORE INTO {table.name} VALUES " + ", ".join(f"({', '.join(row)})" for row in rows)


def make_initial_insert(rng: random.Random, table: Table) -> str:
    rows = [_make_row(rng, table) for _ in range(INITIAL_ROW_COUNT)]
    if table.name == TREE_TABLE:
        # The tree starts without cycles. Later updates can create some.
        for node_id, row in enumerate(rows, 1):
            row[:2] = str(node_id), str(rng.randrange(1, node_id)) if node_id > 2 else "NULL"
    if not table.key_columns:
        rows += rows[:2]
    return _format_insert(table, rows)


def _make_change(rng: random.Random, table: Table) -> str:
    filter_column = rng.choice(table.columns[:2])
    condition = f"{filter_column.name} {rng.choice(['=', '=', '>=', '<='])} {rng.choice(filter_column.literals)}"
    [action] = rng.choices(["insert", "update", "update key", "delete", "delete all"], [30, 45, 10, 14, 1])
    if action == "insert":
        return _format_insert(table, [_make_row(rng, table) for _ in range(rng.randint(1, 3))])
    if action == "delete":
        return f"DELETE FROM {table.name} WHERE {condition} LIMIT 2"
    if action == "delete all":
        return f"DELETE FROM {table.name}"
    columns = rng.sample(table.other_columns, rng.randint(1, 3)) if action == "update" else table.columns[:1]
    assignments = ", ".join(f"{column.name} = {column.make_literal(rng)}" for column in columns)
    return f"UPDATE IGNORE {table.name} SET {assignments} WHERE {condition} LIMIT 3"


def make_transaction(rng: random.Random, tables: list[Table]) -> str:
    statements = [_make_change(rng, rng.choice(tables)) for _ in range(rng.choice([1, 1, 2, 5]))]
    return "; ".join(["BEGIN", *statements, "ROLLBACK" if rng.random() < 0.05 else "COMMIT"])
