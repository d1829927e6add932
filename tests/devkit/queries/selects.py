"""Random SELECT statements whose result SQL determines."""

from __future__ import annotations

import random
from dataclasses import dataclass, field, replace

from .expressions import SORTABLE_KINDS, Expression, ExpressionGenerator, Scope, are_comparable, join_sql
from .schema import TREE_TABLE, Table
from .templates import ORDERED_KINDS

# The kinds that a later branch of a UNION can supply for a column of the first branch.
UNION_KINDS = {
    "decimal": ["decimal", "integer"],
    "double": ["double", "integer"],
    "text": ["text", "enum", "integer"],
    "datetime": ["datetime", "date"],
}
# Each has its definition, the kinds of its columns, and the number of leading columns that are its key.
RECURSIVE_CTES = [
    (
        "SELECT n.k0, 0, CAST(n.name AS CHAR(400)) FROM tree n WHERE n.ref IS NULL UNION ALL "
        "SELECT n.k0, r.c1 + 1, CONCAT(r.c2, '/', CAST(n.name AS CHAR)) "
        "FROM tree n JOIN {name} r ON n.ref = r.c0 WHERE {condition}",
        ["integer", "integer", "text"],
        1,
    ),
    (
        "SELECT n.k0, 0, n.ref, n.name FROM tree n UNION ALL "
        "SELECT r.c0, r.c1 + 1, n.ref, n.name FROM {name} r JOIN tree n ON n.k0 = r.c2 WHERE r.c1 < 3 AND {condition}",
        ["integer", "integer", "integer", "text"],
        2,
    ),
    (
        "SELECT n.k0, n.k0 FROM tree n WHERE {condition} UNION "
        "SELECT r.c0, n.k0 FROM {name} r, tree n WHERE n.ref = r.c1",
        ["integer", "integer"],
        2,
    ),
    ("SELECT 1 UNION ALL SELECT r.c0 + 1 FROM {name} r WHERE r.c0 < 5", ["integer"], 1),
]


@dataclass
class Rows:
    """A FROM clause, or the clauses of a SELECT from FROM to HAVING."""

    sql: str
    scope: Scope
    # Expressions that identify a row, or `None` if rows can be duplicates.
    key: list[Expression] | None
    # The members of `scope` that a subquery can refer to.
    outer_scope: Scope = field(default_factory=list)

    def to_nullable(self) -> Rows:
        key = None if self.key is None else [replace(part, is_nullable=True) for part in self.key]
        return Rows(self.sql, [replace(column, is_nullable=True) for column in self.scope], key)


@dataclass
class Select:
    """A statement with the columns c0, c1 and so on."""

    sql: str
    items: list[Expression]
    # The number of leading items that identify a row, or `None` if rows can be duplicates.
    key_length: int | None

    def to_rows(self, table_sql: str, alias: str) -> Rows:
        columns = [replace(item, sql=f"{alias}.c{index}") for index, item in enumerate(self.items)]
        key = None if self.key_length is None else columns[: self.key_length]
        return Rows(f"{table_sql} {alias}", columns, key)


def _format_items(items: list[Expression]) -> str:
    return ", ".join(f"{item.sql} AS c{index}" for index, item in enumerate(items))


def _select_with_key(rows: Rows, values: list[Expression]) -> Select:
    items = [*(rows.key or []), *values]
    return Select(f"SELECT {_format_items(items)} {rows.sql}", items, None if rows.key is None else len(rows.key))


def _can_join_naturally(left: Rows, right: Rows) -> bool:
    """Whether both have the column `ref`, and their columns of one name have the same kind."""
    left_kinds = {column.sql.partition(".")[2]: column.kind for column in left.scope}
    right_kinds = {column.sql.partition(".")[2]: column.kind for column in right.scope}
    common_names = left_kinds.keys() & right_kinds.keys()
    return "ref" in common_names and all(left_kinds[name] == right_kinds[name] for name in common_names)


def _describe_subquery(sql: str, value: Expression) -> Expression:
    """A subquery turns an ENUM into text, and a predicate into an integer."""
    return Expression(sql, {"enum": "text", "boolean": "integer"}.get(value.kind, value.kind), value.collation)


class SelectGenerator:
    """Generates one query. `depth` is the number of further levels of subqueries that a part may have."""

    def __init__(self, rng: random.Random, tables: list[Table], query_name: str) -> None:
        self.rng = rng
        self.tables = tables
        self.query_name = query_name
        self.expressions = ExpressionGenerator(rng)
        self.alias_count = 0
        self.view_definitions: list[str] = []
        self.cte_definitions: list[str] = []
        self.reusable_selects: list[tuple[str, Select]] = []

    def _make_alias(self, prefix: str) -> str:
        self.alias_count += 1
        return f"{prefix}{self.alias_count}"

    def make_statement(self, depth: int, *, is_outermost: bool) -> Select:
        """Returns an uncorrelated SELECT with its own WITH clause."""
        enclosing_state = self.cte_definitions, self.reusable_selects
        self.cte_definitions, self.reusable_selects = [], []
        select = self._make_select([], depth, is_outermost=is_outermost)
        if self.cte_definitions:
            is_recursive = any(definition.startswith("walk") for definition in self.cte_definitions)
            select.sql = f"WITH {'RECURSIVE ' if is_recursive else ''}{', '.join(self.cte_definitions)} {select.sql}"
        self.cte_definitions, self.reusable_selects = enclosing_state
        return select

    def create_view(self, select: Select) -> str:
        name = self._make_alias(f"{self.query_name}_view")
        self.view_definitions.append(f"CREATE OR REPLACE VIEW {name} AS {select.sql}")
        return name

    def _make_select(self, outer_scope: Scope, depth: int, *, is_outermost: bool = False) -> Select:
        shapes = {"rows": 36, "groups": 26, "total": 6, "distinct": 7, "union": 11, "window": 9}
        shapes["limit"] = 0 if is_outermost else 30 if outer_scope else 6
        [shape] = self.rng.choices(list(shapes), list(shapes.values()))
        if shape == "union":
            return self._make_union(outer_scope, depth)
        rows = self._make_filtered_rows(outer_scope, depth)
        if shape == "distinct":
            items = [self.expressions.make_value_of_kind(rows.scope, SORTABLE_KINDS).to_label() for _ in range(2)]
            items = items[: self.rng.randint(1, 2)]
            return Select(f"SELECT DISTINCT {_format_items(items)} {rows.sql}", items, len(items))
        if shape in ("groups", "total") or (is_outermost and rows.key is None):
            rows = self._group_rows(rows, 0 if shape == "total" else self.rng.choice([1, 1, 2]), is_outermost)
        elif shape in ("window", "limit") and self.rng.random() < 0.2:
            rows = self._group_rows(rows, 1, is_outermost)
        values = [self._make_item(rows, depth, is_outermost) for _ in range(self.rng.randint(1, 3))]
        if shape == "total":
            values.append(self.rng.choice(rows.scope))
        if shape == "window":
            return self._make_numbered_select(rows, values)
        select = _select_with_key(rows, values)
        if shape == "limit" and rows.key is not None:
            select.sql += self._make_limit(rows, self.rng.randint(1, 3))
        elif shape == "groups" and rows.key and " HAVING " not in rows.sql and self.rng.random() < 0.2:
            aliases = [replace(item, sql=f"c{index}") for index, item in enumerate(select.items)]
            # A table in FROM may have columns with the names of the aliases. In LATERAL, MySQL misreads an alias.
            if " AS c0" not in rows.sql and not self.reusable_selects and not outer_scope:
                select.sql += f" HAVING {self.expressions.make_condition(aliases)}"
        elif is_outermost and self.rng.random() < 0.1:
            select.sql += " ORDER BY 1"
        return select

    def _make_limit(self, rows: Rows, row_count: int) -> str:
        offset = self.rng.choice(["", "", "", " OFFSET 1"])
        return f" ORDER BY {self.expressions.make_order(rows.scope, rows.key or [])} LIMIT {row_count}{offset}"

    def _make_item(self, rows: Rows, depth: int, is_outermost: bool) -> Expression:
        if depth > 0 and rows.outer_scope and self.rng.random() < 0.25:
            if self.rng.random() < 0.25:
                return Expression(self._make_subquery_condition(rows.outer_scope, depth - 1), "boolean")
            return self._make_scalar_subquery(rows.outer_scope, depth - 1)
        value = self.expressions.make_value(rows.scope, 0.45 if is_outermost else 0.25)
        if is_outermost and self.rng.random() < 0.08:
            return self.expressions.apply_function(value, rows.scope, ["final"])
        return value

    def _make_numbered_select(self, rows: Rows, values: list[Expression]) -> Select:
        function = self.rng.choice(["RANK", "DENSE_RANK", *(["ROW_NUMBER"] * 3 if rows.key is not None else [])])
        partition = f"PARTITION BY {self.expressions.make_value_of_kind(rows.scope, SORTABLE_KINDS).sql} "
        order = self.expressions.make_order(rows.scope, rows.key or [] if function == "ROW_NUMBER" else [])
        window = f"{partition if self.rng.random() < 0.85 else ''}ORDER BY {order}"
        select = _select_with_key(rows, [*values, Expression(f"{function}() OVER ({window})", "wide")])
        if self.rng.random() < 0.3:
            return select
        numbered = select.to_rows(f"({select.sql})", self._make_alias("d"))
        bound = self.rng.choice(["= 1", "= 1", "<= 2", "< 4", "= 2"])
        sql = f"SELECT {_format_items(numbered.scope)} FROM {numbered.sql} WHERE {numbered.scope[-1].sql} {bound}"
        return Select(sql, select.items, select.key_length)

    def _make_union(self, outer_scope: Scope, depth: int) -> Select:
        branches = [self._make_filtered_rows(outer_scope, depth - 1) for _ in range(self.rng.choice([2, 2, 3]))]
        if self.rng.random() < 0.25:
            branches[-1] = self._group_rows(branches[-1], 1, False)
        first_values = [self.expressions.make_value_of_kind(branches[0].scope, ORDERED_KINDS) for _ in range(2)]
        kinds = [value.kind for value in first_values]
        item_lists = [first_values]
        for branch in branches[1:]:
            kind_lists = [UNION_KINDS.get(kind, [kind]) for kind in kinds]
            item_lists.append([self.expressions.make_value_of_kind(branch.scope, allowed) for allowed in kind_lists])
        columns = [Expression("", kind) for kind in kinds]
        is_distinct = self.rng.random() < 0.4 or any(branch.key is None for branch in branches)
        key_length = len(columns)
        if is_distinct:
            columns = [column.to_label() for column in columns]
        else:
            # The key is the branch's number and the keys of all branches, of which the others are NULL.
            keys = [(index, part) for index, branch in enumerate(branches) for part in branch.key or []]
            for index, items in enumerate(item_lists):
                key = [part if owner == index else Expression("NULL", part.kind) for owner, part in keys]
                items[:0] = [Expression(str(index), "integer"), *key]
            columns[:0] = [Expression("", "integer"), *(replace(part, is_nullable=True) for _, part in keys)]
            key_length = 1 + len(keys)
        selects = [f"SELECT {_format_items(item_lists[index])} {branch.sql}" for index, branch in enumerate(branches)]
        return Select((" UNION " if is_distinct else " UNION ALL ").join(selects), columns, key_length)

    def _group_rows(self, rows: Rows, key_length: int, is_outermost: bool) -> Rows:
        values = [self.expressions.make_value_of_kind(rows.scope, SORTABLE_KINDS) for _ in range(key_length)]
        values = list(dict.fromkeys(values))
        aggregates = [self.expressions.make_aggregate(rows.scope, rows.key) for _ in range(3)]
        if not is_outermost:
            aggregates = [aggregate for aggregate in aggregates if aggregate.kind != "final"]
        aggregates = aggregates or [Expression("COUNT(*)", "integer")]
        # With ONLY_FULL_GROUP_BY, a grouped expression cannot be a part of another expression.
        group_columns = [value.to_label() for value in values if value in rows.scope]
        scope = aggregates + group_columns
        sql = f"{rows.sql} GROUP BY {join_sql(values)}" if values else rows.sql
        if self.rng.random() < 0.25:
            sql += f" HAVING {self.expressions.make_condition(scope)}"
        return Rows(sql, scope, [value.to_label() for value in values], group_columns)

    def _make_scalar_subquery(self, outer_scope: Scope, depth: int) -> Expression:
        references = [column for column in outer_scope if column.kind == "integer"]
        if references and self.rng.random() < 0.15:
            return self._make_key_lookup(self.rng.choice(references), outer_scope)
        rows = self._make_filtered_rows(outer_scope if self.rng.random() < 0.85 else [], depth)
        if rows.key is not None and self.rng.random() < 0.3:
            value = self.expressions.make_value(rows.scope)
            sql = f"(SELECT {value.sql} {rows.sql}{self._make_limit(rows, 1)})"
        else:
            value = self.expressions.make_aggregate(rows.scope, rows.key)
            sql = f"(SELECT {value.sql} {rows.sql})"
        return _describe_subquery(sql, value)

    def _make_key_lookup(self, reference: Expression, outer_scope: Scope) -> Expression:
        """Returns a subquery without an aggregate or a LIMIT, whose value may also use outer columns."""
        alias = self._make_alias("a")
        value = self.expressions.make_value(self._get_tree_columns(alias) + outer_scope)
        return _describe_subquery(f"(SELECT {value.sql} FROM tree {alias} WHERE {alias}.k0 = {reference.sql})", value)

    def _get_tree_columns(self, alias: str) -> Scope:
        [tree] = [table for table in self.tables if table.name == TREE_TABLE]
        return [column.make_reference(alias) for column in tree.columns]

    def _make_subquery_condition(self, outer_scope: Scope, depth: int) -> str:
        [form] = self.rng.choices(["exists", "quantified", "scalar"], [4, 5, 2])
        if form == "scalar":
            subquery = self._make_scalar_subquery(outer_scope, depth)
            operands = [column for column in outer_scope if are_comparable(column, subquery)]
            if not operands:
                return f"({subquery.sql} IS NOT NULL)"
            return f"({self.rng.choice(operands).sql} {self.rng.choice(['=', '<', '>='])} {subquery.sql})"
        is_correlated = self.rng.random() < (0.9 if form == "exists" else 0.35)
        rows = self._make_filtered_rows(outer_scope if is_correlated else [], depth)
        if self.rng.random() < 0.15:
            rows = self._group_rows(rows, 1, False)
        pair = self.expressions.choose_comparable_pair(outer_scope, rows.scope)
        if form == "exists" or pair is None:
            return f"({self.rng.choice(['', 'NOT '])}EXISTS (SELECT 1 {rows.sql}))"
        second_pair = self.expressions.choose_comparable_pair(outer_scope, rows.scope)
        if second_pair and self.rng.random() < 0.15:
            left, right = (join_sql([pair[side], second_pair[side]]) for side in (0, 1))
            return f"(({left}) {self.rng.choice(['IN', 'NOT IN'])} (SELECT {right} {rows.sql}))"
        operators = ["IN", "IN", "NOT IN", "NOT IN", "= ANY", "<> ALL"]
        # MySQL evaluates these with MIN or MAX, which orders the subquery's values by their own type and collation.
        if pair[0].kind == pair[1].kind and pair[0].collation == pair[1].collation:
            operators += ["> ANY", "<= ANY", ">= ALL", "< ALL", "= ALL", "<> ANY"]
        return f"({pair[0].sql} {self.rng.choice(operators)} (SELECT {pair[1].sql} {rows.sql}))"

    def _make_filtered_rows(self, outer_scope: Scope, depth: int) -> Rows:
        """Returns FROM and WHERE clauses, which are correlated with `outer_scope` unless it is empty."""
        [join_count] = self.rng.choices([0, 1, 2], [40, 42, 18] if depth > 0 else [78, 20, 2])
        rows, conditions = self._make_joins(join_count, depth)
        if outer_scope:
            conditions.append(self.expressions.make_join_condition(outer_scope, rows.scope))
        if self.rng.random() < 0.3:
            conditions.append(self.expressions.make_condition(rows.scope))
        if depth > 0 and self.rng.random() < 0.22:
            # A nested subquery can skip a level.
            condition = self._make_subquery_condition(rows.scope + outer_scope, depth - 1)
            if self.rng.random() < 0.2:
                condition = f"({condition} OR {self.expressions.make_condition(rows.scope)})"
            conditions.append(condition)
        where = f" WHERE {' AND '.join(conditions)}" if conditions else ""
        return Rows(f"FROM {rows.sql}{where}", rows.scope, rows.key, rows.scope)

    def _make_joins(self, join_count: int, depth: int) -> tuple[Rows, list[str]]:
        """Returns joined tables, and the conditions that belong in the WHERE clause."""
        rows = self._make_table_reference(depth)
        conditions: list[str] = []
        for index in range(join_count):
            forms = {"JOIN": 30, "LEFT JOIN": 32, "RIGHT JOIN": 8, "anti": 6, "CROSS JOIN": 1}
            # A comma has a lower precedence than JOIN.
            forms[","] = 8 if index == join_count - 1 else 0
            forms["lateral"] = 12 if depth > 0 else 0
            [form] = self.rng.choices(list(forms), list(forms.values()))
            rows = self._add_join(rows, form, conditions, depth)
        return rows, conditions

    def _add_join(self, left: Rows, form: str, conditions: list[str], depth: int) -> Rows:
        """Joins a table to `left`, and appends to `conditions` what belongs in the WHERE clause."""
        operator = "LEFT JOIN" if form == "anti" else form
        if form == "lateral":
            select = self._make_select(left.scope, depth - 1)
            right = select.to_rows(f"LATERAL ({select.sql})", self._make_alias("d"))
            operator, constraint = self.rng.choice(["JOIN", "LEFT JOIN"]), " ON TRUE"
        else:
            right = self._make_table_reference(depth)
            if self.rng.random() < 0.06:
                right = self._add_join(right, self.rng.choice(["JOIN", "LEFT JOIN"]), [], 0)
                right.sql = f"({right.sql})"
            condition = self.expressions.make_join_condition(left.scope, right.scope)
            constraint = "" if form in (",", "CROSS JOIN") else f" ON {condition}"
            if form == ",":
                conditions.append(condition)
            reference_counts = [sum(column.sql.endswith(".ref") for column in side.scope) for side in (left, right)]
            if constraint and reference_counts == [1, 1] and self.rng.random() < 0.08:
                constraint = " USING (ref)"
            elif operator.endswith(" JOIN") and _can_join_naturally(left, right) and self.rng.random() < 0.02:
                operator, constraint = f"NATURAL {operator.removeprefix('CROSS ')}", ""
        if form == "anti":
            conditions.append(f"{right.scope[0].sql} IS NULL")
        if operator.endswith("LEFT JOIN"):
            right = right.to_nullable()
        if operator.endswith("RIGHT JOIN"):
            left = left.to_nullable()
        key = None if left.key is None or right.key is None else left.key + right.key
        return Rows(f"{left.sql} {operator} {right.sql}{constraint}", left.scope + right.scope, key)

    def _make_table_reference(self, depth: int) -> Rows:
        alias = self._make_alias("a")
        forms = {"table": 60, "derived": 16, "view": 6, "cte": 7, "recursive": 5}
        forms["reuse"] = 15 if self.reusable_selects else 0
        [form] = self.rng.choices(list(forms), list(forms.values())) if depth > 0 else ["table"]
        if form == "table":
            [table] = self.rng.choices(self.tables, [5 if table.key_columns else 1 for table in self.tables])
            columns = [column.make_reference(alias) for column in table.columns]
            return Rows(f"{table.name} {alias}", columns, columns[: len(table.key_columns)] or None)
        if form == "derived":
            select = self._make_select([], depth - 1)
            return select.to_rows(f"({select.sql})", alias)
        if form == "view":
            select = self.make_statement(depth - 1, is_outermost=False)
            self.reusable_selects.append((self.create_view(select), select))
        elif form == "cte":
            select = self._make_select([], depth - 1)
            name = self._make_alias("cte")
            self.cte_definitions.append(f"{name} AS ({select.sql})")
            self.reusable_selects.append((name, select))
        elif form == "recursive":
            self._add_recursive_cte()
        name, select = self.rng.choice(self.reusable_selects) if form == "reuse" else self.reusable_selects[-1]
        return select.to_rows(name, alias)

    def _add_recursive_cte(self) -> None:
        name = self._make_alias("walk")
        [(template, kinds, key_length)] = self.rng.choices(RECURSIVE_CTES, [5, 3, 2, 1])
        condition = self.expressions.make_condition(self._get_tree_columns("n"))
        definition = template.format(name=name, condition=self.rng.choice([condition, "TRUE"]))
        columns = [Expression(f"c{index}", kind) for index, kind in enumerate(kinds)]
        self.cte_definitions.append(f"{name} ({join_sql(columns)}) AS ({definition})")
        self.reusable_selects.append((name, Select(definition, columns, key_length)))
