"""Compares a sink's content with the expected content, which is computed with SQL."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

from .mysql import Session
from .search import SearchClient, parse_json


def normalize_value(value: Any) -> Any:
    """Sorts arrays, drops fields that are null or empty arrays, and converts numbers to normalized decimals."""
    if isinstance(value, dict):
        return {name: normalize_value(value[name]) for name in sorted(value) if value[name] not in (None, [])}
    if isinstance(value, list):
        return sorted(map(normalize_value, value), key=repr)
    if isinstance(value, (int, Decimal)) and not isinstance(value, bool):
        return Decimal(value).normalize()
    return value


def find_document_differences(
    source: Session, view: str, search: SearchClient, index: str, scripted: bool = False
) -> list[str]:
    """Describes each document that differs between `view` and `index`.

    With `scripted`, documents without `code` are ignored: they hold the child rows of an outlet that does not exist.
    """
    expected = {key: normalize_value(parse_json(document)) for key, document in source(f"SELECT id, doc FROM {view}")}
    documents = search.read_documents(index).items()
    actual = {key: normalize_value(document) for key, document in documents if "code" in document or not scripted}
    mismatched_ids = sorted(key for key in expected.keys() | actual.keys() if expected.get(key) != actual.get(key))
    return [f"{key}: expected {expected.get(key)}, found {actual.get(key)}" for key in mismatched_ids]


def find_search_differences(source: Session, search: SearchClient, index: str) -> list[str]:
    """Compares range, term, nested and sum searches on an index of the outlets scenario with SQL."""
    outlets = "outlet o WHERE NOT o.deleted"
    wholesalers = "outlet_wholesaler w JOIN outlet o ON o.code = w.outlet_code WHERE NOT o.deleted AND NOT w.deleted"
    # Each bound is a stored value, so that rounding in the index changes the result.
    limit = source.select_value(f"SELECT MAX(credit_limit) FROM {outlets} AND id % 5 = 0")
    channel = source.select_value(f"SELECT MIN(channel_code) FROM {outlets}")
    wholesaler, share = source(f"SELECT wholesaler, share FROM {wholesalers} ORDER BY w.id LIMIT 1")[0]
    nested_filters = [
        {"term": {"wholesalers.wholesaler.keyword": wholesaler}},
        {"range": {"wholesalers.share": {"gte": str(share)}}},
    ]
    queries = {
        f"{outlets} AND credit_limit < {limit}": {"range": {"credit_limit": {"lt": str(limit)}}},
        f"{outlets} AND channel_code = '{channel}'": {"term": {"channel_code.keyword": channel}},
        f"{wholesalers} AND wholesaler = BINARY '{wholesaler}' AND share >= {share}": {
            "nested": {"path": "wholesalers", "query": {"bool": {"filter": nested_filters}}}
        },
    }
    differences = []
    for from_clause, query in queries.items():
        expected = {code for (code,) in source(f"SELECT o.code FROM {from_clause}")}
        actual = search.find_ids(index, {"bool": {"filter": [query, {"exists": {"field": "code"}}]}})
        if actual != expected:
            differences.append(f"{query}: differs in {sorted(actual ^ expected)}")
    total = source.select_value(f"SELECT SUM(credit_limit) FROM {outlets}")
    if abs((indexed_total := search.sum_field(index, "credit_limit")) - total) > Decimal("0.00001"):
        differences.append(f"the sum of credit_limit: expected {total}, found {indexed_total}")
    return differences


def compute_checksum(session: Session, table: str, where: str = "TRUE") -> tuple[Any, ...]:
    """Returns the row count and an order-independent hash of the rows of `table` that match `where`."""
    columns = session(f"SHOW FULL COLUMNS FROM {table}")
    quoted_columns = ",".join(
        f"QUOTE(CONVERT(`{name}` USING {'utf8mb4' if is_text else 'binary'}))" for name, _, is_text, *_ in columns
    )
    return session(f"SELECT COUNT(*), SUM(CRC32(CONCAT_WS(',', {quoted_columns}))) FROM {table} WHERE {where}")[0]
