"""Reads results from the server and from the sinks, in a form in which equal results compare as equal."""

from __future__ import annotations

import base64
import collections
import json
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from pymysql.constants import FIELD_TYPE

from ..mysql import Session
from ..search import parse_json

DATETIME_TYPES = (FIELD_TYPE.DATETIME, FIELD_TYPE.TIMESTAMP)
DOUBLE_DIGITS = 12

Row = tuple[Any, ...]


def open_text_session(port: int, database: str) -> Session:
    """Returns a session that yields each value as the server's text, which shows a decimal's scale."""
    session = Session(port, database)
    session.connection.decoders = {}
    session("SET group_concat_max_len = 1000000, max_sort_length = 8192, sort_buffer_size = 4194304")
    return session


def _fold_label(text: str) -> str:
    """Removes every difference that some collation ignores."""
    letters = unicodedata.normalize("NFKD", text)
    return "".join(letter for letter in letters if not unicodedata.combining(letter)).casefold().rstrip(" ")


def _format_json(value: Any) -> str:
    """Formats numbers without trailing zeros, because a JSON column does not keep them."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(name)}: {_format_json(value[name])}" for name in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_json, value))}]"
    if isinstance(value, Decimal):
        digits = f"{value:f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return json.dumps(value, ensure_ascii=False)


@dataclass
class ResultFormat:
    """For each column: the generator's kind, and the server's field type and scale."""

    kinds: list[str]
    field_types: list[int]
    scales: list[int]

    def pad_decimals(self, row: Row) -> Row:
        """Gives each decimal the scale of its column. MySQL sends the value of a CASE with the scale of its branch."""
        values = list(row)
        for index, text in enumerate(row):
            if self.field_types[index] == FIELD_TYPE.NEWDECIMAL and text is not None and self.scales[index] > 0:
                integer_digits, _, fraction_digits = text.partition(".")
                values[index] = f"{integer_digits}.{fraction_digits.ljust(self.scales[index], '0')}"
        return tuple(values)

    def normalize_text_row(self, row: Row) -> Row:
        values = []
        for index, text in enumerate(row):
            is_json = self.field_types[index] == FIELD_TYPE.JSON and text is not None
            values.append(self._normalize_value(index, parse_json(text) if is_json else text))
        return tuple(values)

    def normalize_document(self, document: dict[str, Any]) -> Row:
        return tuple(self._normalize_value(index, document[f"c{index}"]) for index in range(len(self.kinds)))

    def _normalize_value(self, index: int, value: Any) -> str | None:
        kind, field_type = self.kinds[index], self.field_types[index]
        if value is None:
            return None
        if field_type == FIELD_TYPE.JSON:
            is_list = kind == "list" and isinstance(value, list)
            return _format_json(sorted(value, key=_format_json) if is_list else value)
        if isinstance(value, bytes):
            return str(int.from_bytes(value, "big")) if kind == "bit" else base64.b64encode(value).decode()
        if kind == "set":
            labels = json.loads(value) if isinstance(value, str) and value.startswith("[") else value
            return ",".join(labels) if isinstance(labels, list) else labels
        if field_type in (FIELD_TYPE.DOUBLE, FIELD_TYPE.FLOAT):
            # Adding zero removes the sign of a negative zero.
            return f"{float(value) + 0.0:.{DOUBLE_DIGITS}g}"
        text = f"{value:f}" if isinstance(value, Decimal) else str(value)
        if field_type in DATETIME_TYPES:
            return text.replace("T", " ").removesuffix("Z")
        if field_type == FIELD_TYPE.NEWDECIMAL and not text.strip("-0."):
            return text.removeprefix("-")
        return _fold_label(text) if kind == "label" else text


def select_result(session: Session, sql: str, kinds: list[str]) -> tuple[ResultFormat, list[Row]]:
    """Runs `sql`, whose last columns have `kinds`. It may have a column `_id` before them."""
    with session.connection.cursor() as cursor:
        cursor.execute(sql)
        fields = cursor.description[-len(kinds) :]
        result_format = ResultFormat(kinds, [field[1] for field in fields], [field[5] for field in fields])
        rows = [result_format.pad_decimals(row[-len(kinds) :]) for row in cursor.fetchall()]
    return result_format, list(map(result_format.normalize_text_row, rows))


def describe_differences(expected_rows: list[Row], actual_rows: list[Row]) -> list[str]:
    expected, actual = collections.Counter(expected_rows), collections.Counter(actual_rows)
    missing = [f"only in MySQL:   {row}" for row in sorted((expected - actual).elements(), key=repr)]
    unexpected = [f"only in rowmill: {row}" for row in sorted((actual - expected).elements(), key=repr)]
    return missing[:5] + unexpected[:5]


class EventReplay:
    """Applies the events of a JSON Lines sink to a table."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.documents: dict[str, Any] = {}
        # Describes the events whose `before` is not the previous `after` of their key.
        self.inconsistencies: list[str] = []

    def apply_new_events(self) -> None:
        content = self.path.read_bytes() if self.path.exists() else b""
        for line in content[self.offset :].splitlines():
            event = parse_json(line)
            key = event["source"]["key"]
            previous = self.documents.pop(key, None)
            if event["before"] != previous:
                self.inconsistencies.append(f"the event {line.decode()} follows the row {previous}")
            if event["after"] is not None:
                self.documents[key] = event["after"]
        self.offset = len(content)
