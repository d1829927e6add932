"""After each of a seeded series of ALTERs, an index, an auto-created table and a user-managed table match the source."""

import datetime
import random
import re
from decimal import Decimal

import pytest
from harness import elasticsearch, mysql, select_ids, select_rows

NUMBER_TYPES = [
    "TINYINT", "TINYINT UNSIGNED", "INT", "INT UNSIGNED", "BIGINT", "BIGINT UNSIGNED", "DECIMAL(9,2)", "DECIMAL(9,2) UNSIGNED",
    "DECIMAL(5,0)", "DECIMAL(14,6)", "DECIMAL(24,8)", "FLOAT", "DOUBLE", "DOUBLE(9,2)",
]  # fmt: skip
TEXT_TYPES = [
    "CHAR(3)", "CHAR(12)", "VARCHAR(3)", "VARCHAR(40)", "VARCHAR(40) CHARACTER SET latin1", "VARCHAR(40) CHARACTER SET utf8mb3",
    "VARCHAR(40) COLLATE utf8mb4_bin", "VARCHAR(300)", "TINYTEXT", "TEXT CHARACTER SET ascii", "ENUM('a', 'A b', '7')", "ENUM('7', 'a')",
]  # fmt: skip
TEMPORAL_TYPES = ["DATE", "DATETIME", "DATETIME(3)", "TIMESTAMP(3)"]
NUMBERS = ["0", "1", "-1", "0.75", "-0.004", "127", "255", "99999.5", "1234567.89", "4294967295", "9007199254740993"]
TEXTS = ["", "a", "a ", "A b", "7", "007", "é", "山", "😀", "twelve chars"]
DATETIMES = ["2026-01-02", "2026-01-02 03:04:05.678", "1970-01-02 00:00:01", "2037-12-31 23:59:59.999"]
TYPE_FAMILIES = [(NUMBER_TYPES, NUMBERS), (TEXT_TYPES, TEXTS), (TEMPORAL_TYPES, DATETIMES)]
PRIMARY_KEYS = ["k", "k, region", "region, k", "code"]
STEP_COUNT = 7
ALTERS_PER_STEP = 3


class AlteredTable:
    """The source table `t`, and a user-managed target table that gets the same schema changes."""

    def __init__(self, source_database, user_managed_database, rng, sql_mode):
        self.source_database = source_database
        self.user_managed_database = user_managed_database
        self.rng = rng
        self.sql_mode = sql_mode
        self.families = {f"c{index}": TYPE_FAMILIES[index % 3] for index in range(7)}
        self.statements = []
        self.row_count = 0
        columns = ", ".join(f"{name} {rng.choice(types)} NULL" for name, (types, _) in self.families.items())
        self.execute(
            f"CREATE TABLE t (k INT PRIMARY KEY, region CHAR(2) NOT NULL, code VARCHAR(9) NOT NULL, {columns})"
        )
        user_managed_database(f"CREATE TABLE t LIKE {source_database.database}.t")
        self.insert_rows(12)

    def execute(self, statement):
        """Runs `statement`, and records it if it succeeds. Errors are expected: strict mode rejects many statements."""
        try:
            self.source_database(f"SET sql_mode = '{self.sql_mode}'; {statement}")
        except self.source_database.connection.Error:
            return
        self.statements.append(statement)

    def insert_rows(self, row_count):
        for key in range(self.row_count, self.row_count + row_count):
            values = [self.rng.choice([None, *values, *values]) for _, values in self.families.values()]
            statement = f"INSERT IGNORE INTO t (k, region, code, {', '.join(self.families)}) VALUES ({key}, 'eu', 'x{key}'{', %s' * len(values)})"
            self.source_database(f"SET sql_mode = ''; {statement}", *values)
        self.row_count += row_count

    def alter(self):
        rng = self.rng
        name = rng.choice(list(self.families))
        alter_kind = rng.choices(["type", "family", "name", "key", "charset", "not null"], [8, 3, 1, 2, 1, 1])[0]
        if alter_kind == "family":
            self.families[name] = rng.choice(TYPE_FAMILIES)
        new_type = rng.choice(self.families[name][0])
        # ALGORITHM = INPLACE would leave values in the source that the new type cannot represent.
        algorithm = ", ALGORITHM = COPY" if new_type == "DOUBLE(9,2)" else ""
        if alter_kind == "key":
            self.execute(f"ALTER TABLE t DROP PRIMARY KEY, ADD PRIMARY KEY ({rng.choice(PRIMARY_KEYS)})")
        elif alter_kind == "charset":
            self.execute(f"ALTER TABLE t CONVERT TO CHARACTER SET {rng.choice(['latin1', 'utf8mb3', 'utf8mb4'])}")
        elif alter_kind == "name":
            self.execute(f"ALTER TABLE t CHANGE {name} {name}x {new_type} NULL{algorithm}")
            if self.source_database(f"SHOW COLUMNS FROM t LIKE '{name}x'"):
                self.families[f"{name}x"] = self.families.pop(name)
        else:
            self.execute(
                f"ALTER TABLE t MODIFY {name} {new_type} {'NOT NULL' if alter_kind == 'not null' else 'NULL'}{algorithm}"
            )

    def migrate_user_managed_table(self):
        """Re-creates the user-managed table with the source's definition, and copies the rows that can be converted."""
        old_names = {column[0] for column in self.user_managed_database("SHOW COLUMNS FROM t")}
        column_names = ", ".join(
            column[0] for column in self.source_database("SHOW COLUMNS FROM t") if column[0] in old_names
        )
        self.user_managed_database(f"""SET sql_mode = ''; CREATE TABLE new LIKE {self.source_database.database}.t; INSERT IGNORE INTO new ({column_names}) SELECT {column_names} FROM t;
                            RENAME TABLE t TO old, new TO t; DROP TABLE old""")


def get_rows_by_key(session, column_names):
    """Strips a zero time from dates that the client returns as text, since a target column may be wider than its source."""
    return {
        row[0]: [
            re.sub(r"^(\d{4}-\d\d-\d\d) 00:00:00(\.0+)?$", r"\1", value) if isinstance(value, str) else value
            for value in row
        ]
        for row in select_rows(session, columns=column_names)
    }


def assert_searches_match_sql(source_database, search, index):
    def find_keys(query):
        response = search("POST", f"/{index}/_search", {"query": query, "size": 1000, "_source": ["k"]})
        return {str(hit["_source"]["k"]) for hit in response["hits"]["hits"]}

    assert search.count_documents(index) == source_database.select_value("SELECT COUNT(*) FROM t")
    for name, definition, *_ in source_database("SHOW COLUMNS FROM t LIKE 'c_%'"):
        values = dict(source_database(f"SELECT k, {name} FROM t WHERE {name} IS NOT NULL"))
        for value in set(values.values()):
            if isinstance(value, str) and definition.startswith(("date", "timestamp")):
                continue  # A date with a zero part, which is null in JSON.
            if isinstance(value, str):
                query = {"term": {name if definition.startswith("enum") else f"{name}.keyword": value}}
                expected = {str(key) for key, other in values.items() if other == value}
            elif isinstance(value, datetime.date):
                time_suffix = "" if isinstance(value, datetime.datetime) else "T00:00:00"
                query = {"range": {name: {"gte": value.isoformat() + time_suffix}}}
                expected = select_ids(source_database, f"{name} >= '{value}' AND MONTH({name}) > 0 AND DAY({name}) > 0")
            elif definition == "float":
                # The client rounds a FLOAT to six digits, so the bound is offset by more than the rounding error.
                bound = value - abs(value) / 1000 - 1e-6
                query = {"range": {name: {"gt": bound}}}
                expected = select_ids(source_database, f"{name} > {bound}")
            else:
                query = {"range": {name: {"gte": str(value)}}}
                expected = select_ids(source_database, f"{name} >= {value}")
                if definition == "decimal(24,8)":
                    # Elasticsearch maps this column as a double.
                    expected = select_ids(source_database, f"{name} + 0e0 >= {value} + 0e0")
            assert find_keys(query) == expected, (name, definition, query)
        if values and isinstance(next(iter(values.values())), (int, float, Decimal)):
            total, magnitude = source_database(f"SELECT SUM({name}), SUM(ABS({name} + 0e0)) FROM t")[0]
            tolerance = 1e-6 if definition == "float" else 1e-12
            assert abs(float(search.sum_field(index, name)) - float(total)) <= magnitude * tolerance, (name, definition)


@pytest.mark.parametrize("sql_mode", ["STRICT_ALL_TABLES", ""], ids=["strict", "empty"])
@pytest.mark.parametrize("series", range(2))
def test_targets_match_source_after_generated_alters(
    request, source_database, target_database, search, unique_name, pipeline, sql_mode, series
):
    source_database(f"CREATE DATABASE {unique_name}_users CHARACTER SET utf8mb4")
    user_managed_database = type(source_database)(source_database.port, f"{unique_name}_users")
    rng = random.Random(f"{request.config.getoption('seed')} {series} {sql_mode}")
    table = AlteredTable(source_database, user_managed_database, rng, sql_mode)
    sinks = {"index": elasticsearch(search), "created": mysql(target_database), "users": mysql(user_managed_database)}
    routes = [{"table": "t", "sink": sink, "target": unique_name if sink == "index" else "t"} for sink in sinks]
    pipeline.write_config(mysql(source_database), None, *routes, sinks=sinks).run_once()
    for _ in range(STEP_COUNT):
        for _ in range(ALTERS_PER_STEP):
            table.alter()
        table.insert_rows(3)
        table.migrate_user_managed_table()
        print(*table.statements, sep=";\n")
        table.statements.clear()
        pipeline.run_once()
        column_names = ", ".join(column[0] for column in source_database("SHOW COLUMNS FROM t"))
        assert select_rows(user_managed_database, columns=column_names) == select_rows(
            source_database, columns=column_names
        )
        assert get_rows_by_key(target_database, column_names) == get_rows_by_key(source_database, column_names)
        assert_searches_match_sql(source_database, search, unique_name)
    assert pipeline.verify()[0] == 0
