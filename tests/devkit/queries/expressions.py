"""Random scalar expressions, comparisons and aggregates."""

from __future__ import annotations

import functools
import random
import re
from dataclasses import dataclass

from .templates import LITERALS, ORDERED_KINDS, TEMPLATES

SLOT_PATTERN = re.compile(r"<([a-z_]+)>")
SORTABLE_KINDS = [*ORDERED_KINDS, "boolean", "enum", "label", "float", "year", "binary"]
JOINABLE_KINDS = [*ORDERED_KINDS, "float", "year", "bit", "binary"]
MIXED_KIND_PAIRS = [
    {"integer", "wide"},
    {"integer", "decimal"},
    {"integer", "double"},
    {"integer", "text"},
    {"wide", "decimal"},
    {"decimal", "double"},
    {"text", "enum"},
    {"date", "datetime"},
]


@dataclass(frozen=True)
class Expression:
    sql: str
    kind: str
    # Known only for a column of a table, and for a label of such a column.
    collation: str | None = None
    is_nullable: bool = True

    def to_label(self) -> Expression:
        """Describes the value that represents a group of equal values of this expression."""
        return Expression(self.sql, "label", self.collation, self.is_nullable) if self.kind == "text" else self


# The columns or aggregates that an expression can use.
Scope = list[Expression]


def join_sql(expressions: list[Expression]) -> str:
    return ", ".join(expression.sql for expression in expressions)


def are_comparable(left: Expression, right: Expression) -> bool:
    kinds = {left.kind, right.kind}
    if "label" in kinds:
        return kinds <= {"label", "text"} and left.collation is not None and left.collation == right.collation
    return kinds in MIXED_KIND_PAIRS or (left.kind == right.kind and left.kind in JOINABLE_KINDS)


@functools.cache
def _find_templates(slot_kind: str, result_kinds: tuple[str, ...]) -> list[tuple[str, str]]:
    """Returns the templates that have a slot of `slot_kind`, each with its result's kind."""
    candidates = [(template, kind) for kind in result_kinds for template in TEMPLATES.get(kind, [])]
    return [(template, kind) for template, kind in candidates if f"<{slot_kind}>" in template]


class ExpressionGenerator:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng

    def make_operand(self, kind: str, scope: Scope) -> str:
        """Returns a column or a literal of `kind`, or a comparison for the kind `boolean`."""
        if kind == "boolean":
            operand = self.rng.choice(scope)
            if operand.kind not in ORDERED_KINDS:
                return f"({operand.sql} IS NULL)"
            return self._fill_template(f"(<{operand.kind}> <comparison> <{operand.kind}>)", operand, [])
        columns = [column for column in scope if column.kind == kind]
        if columns and self.rng.random() < 0.6:
            return self.rng.choice(columns).sql
        return self.rng.choice(LITERALS[kind])

    def _fill_template(self, template: str, operand: Expression, scope: Scope) -> str:
        """Puts `operand` in the first slot of its kind, and random operands in the others."""
        others = [column for column in scope if column != operand]

        def fill_slot(match: re.Match[str]) -> str:
            if match.start() == template.index(f"<{operand.kind}>"):
                return operand.sql
            return self.make_operand(match[1], others or ([operand] if match[1] == "boolean" else []))

        return SLOT_PATTERN.sub(fill_slot, template)

    def apply_function(self, operand: Expression, scope: Scope, result_kinds: list[str]) -> Expression:
        """Returns a function of `operand` with one of `result_kinds`, or `operand` if there is none."""
        templates = _find_templates(operand.kind, tuple(result_kinds))
        if not templates:
            return operand
        template, kind = self.rng.choice(templates)
        return Expression(self._fill_template(template, operand, scope), kind)

    def make_value(self, scope: Scope, function_probability: float = 0.35) -> Expression:
        """Returns an expression that uses at least one member of `scope`."""
        value = self.rng.choice(scope)
        while self.rng.random() < function_probability:
            value = self.apply_function(value, scope, [kind for kind in TEMPLATES if kind != "final"])
        return value

    def make_value_of_kind(self, scope: Scope, kinds: list[str], function_probability: float = 0.2) -> Expression:
        """Like `make_value`, but the result has one of `kinds`."""
        for _ in range(20):
            value = self.make_value(scope, function_probability)
            if value.kind in kinds:
                return value
        return Expression(f"IF({self.make_condition(scope)}, {self.make_operand(kinds[0], [])}, NULL)", kinds[0])

    def make_condition(self, scope: Scope) -> str:
        operand = self.make_value(scope, 0.2)
        condition = self.apply_function(operand, scope, ["boolean"])
        if condition.kind != "boolean":
            return f"({operand.sql} IS NOT NULL)"
        while self.rng.random() < 0.2:
            condition = self.apply_function(condition, scope, ["boolean"])
        return condition.sql

    def choose_comparable_pair(self, left_scope: Scope, right_scope: Scope) -> tuple[Expression, Expression] | None:
        pairs = [(left, right) for left in left_scope for right in right_scope if are_comparable(left, right)]
        weights = [4 if left.kind == right.kind or "label" in (left.kind, right.kind) else 1 for left, right in pairs]
        return self.rng.choices(pairs, weights)[0] if pairs else None

    def make_join_condition(self, left_scope: Scope, right_scope: Scope) -> str:
        pair = self.choose_comparable_pair(left_scope, right_scope)
        if pair is None:
            return f"{self.make_condition(left_scope)} = {self.make_condition(right_scope)}"
        left, right = pair
        if self.rng.random() < 0.12:
            left = self.apply_function(left, left_scope, [left.kind]) if right.kind != "label" else left
        if self.rng.random() < 0.12:
            right = self.apply_function(right, right_scope, [right.kind]) if left.kind != "label" else right
        if not are_comparable(left, right):
            left, right = pair
        [operator] = self.rng.choices(["=", "<=>", "<", ">=", "<>"], [82, 6, 5, 5, 2])
        operands = self.rng.sample([left.sql, right.sql], 2)
        condition = f" {operator} ".join(operands)
        [extension] = self.rng.choices(["none", "filter", "AND", "OR"], [72, 18, 5, 5])
        if extension == "filter":
            return f"{condition} AND {self.make_condition(left_scope + right_scope)}"
        if extension != "none":
            return f"({condition} {extension} {self.make_join_condition(left_scope, right_scope)})"
        return condition

    def make_order(self, scope: Scope, tie_breakers: list[Expression]) -> str:
        """Returns the items of an ORDER BY. The order is total if `tie_breakers` is a key."""
        items = [self.make_value_of_kind(scope, SORTABLE_KINDS), *tie_breakers]
        return ", ".join(map(self._add_direction, items))

    def _add_direction(self, item: Expression) -> str:
        return item.sql + self.rng.choice(["", "", " DESC"])

    def make_aggregate(self, scope: Scope, key: list[Expression] | None) -> Expression:
        """Returns an aggregate over rows that have the columns `scope`, and the unique `key` if it is not `None`."""
        [function] = self.rng.choices(["COUNT", "SUM", "AVG", "MIN", "MAX", "CONCAT", "JSON"], [4, 4, 2, 2, 2, 3, 3])
        distinct = "DISTINCT " if self.rng.random() < 0.2 else ""
        if function == "COUNT":
            if not distinct and self.rng.random() < 0.6:
                return Expression("COUNT(*)", "integer")
            values = [self.make_value_of_kind(scope, SORTABLE_KINDS) for _ in range(self.rng.randint(1, 2))]
            return Expression(f"COUNT({distinct}{join_sql(values if distinct else values[:1])})", "integer")
        if function == "SUM":
            value = self.make_value_of_kind(scope, ["integer", "boolean", "wide", "decimal", "double"])
            kind = {"double": "double", "wide": "final"}.get(value.kind, "decimal")
            return Expression(f"SUM({distinct}{value.sql})", kind)
        if function == "AVG":
            value = self.make_value_of_kind(scope, ["integer", "decimal", "double"])
            if value.kind == "double" or self.rng.random() < 0.5:
                return Expression(f"AVG({distinct}{value.sql})", "final")
            return Expression(f"ROUND(AVG({distinct}{value.sql}), 2)", "decimal")
        if function == "CONCAT":
            return self._make_concatenation(scope, None if distinct else key, distinct)
        if function == "JSON":
            return self._make_json_aggregate(scope, key)
        value = self.make_value_of_kind(scope, SORTABLE_KINDS).to_label()
        kind = "label" if value.kind == "enum" else value.kind
        return Expression(f"{function}({value.sql})", kind, value.collation)

    def _make_concatenation(self, scope: Scope, key: list[Expression] | None, distinct: str) -> Expression:
        if key is None:
            value = self.make_value_of_kind(scope, ["integer", "wide", "date"])
            order = self._add_direction(value)
        else:
            value = self.make_value_of_kind(scope, [*ORDERED_KINDS, "enum"])
            items = [self.make_value_of_kind(scope, SORTABLE_KINDS), *key]
            # GROUP_CONCAT sorts a NULL as a zero, and misorders its rows if it folds an IS NULL to a constant.
            null_tests = [f"{item.sql} <=> NULL, " if item.is_nullable else "" for item in items]
            order = ", ".join(null_tests[index] + self._add_direction(item) for index, item in enumerate(items))
            # CREATE VIEW stores a wrong ORDER BY if one of its items is also the argument.
            if value.sql in order:
                value = Expression(f"CONCAT({value.sql})", "text")
        separator = self.rng.choice(["", " SEPARATOR '; '", " SEPARATOR ''"])
        # The prefix keeps a long list of digits from being compared as a number that is out of range.
        return Expression(f"CONCAT(':', GROUP_CONCAT({distinct}{value.sql} ORDER BY {order}{separator}))", "text")

    def _make_json_aggregate(self, scope: Scope, key: list[Expression] | None) -> Expression:
        values = [self.make_value_of_kind(scope, [*ORDERED_KINDS, "enum", "json"]).sql for _ in range(2)]
        element = self.rng.choice([values[0], f"JSON_OBJECT('x', {values[0]}, 'y', {values[1]})"])
        if key and all(part.kind in ("integer", "wide") for part in key) and self.rng.random() < 0.4:
            member_name = ", ".join(f"IFNULL({part.sql}, 'null')" for part in key)
            return Expression(f"JSON_OBJECTAGG(CONCAT_WS('_', {member_name}), {element})", "json")
        return Expression(f"JSON_ARRAYAGG({element})", "list")
