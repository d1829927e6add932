"""Exports the weights of the collation that queries use where messages declare no types."""

import zlib

from .mysql import Mysql, Session
from .tools import ROOT

WEIGHTS_FILE = ROOT / "host" / "src" / "query" / "utf8mb4_0900_ai_ci.zlib"
# `WEIGHTED_RANGES` of the core.
CODE_POINT_RANGES = (range(0x30000), range(0xE0000, 0xE1000))


def fetch_weights(session: Session) -> bytes:
    """Returns a length byte and the weight of each code point. A surrogate has an empty weight."""
    session("SET cte_max_recursion_depth = 1000000")
    output = bytearray()
    for code_points in CODE_POINT_RANGES:
        rows = session(
            f"WITH RECURSIVE codes (n) AS (SELECT {code_points.start} UNION ALL "
            f"SELECT n + 1 FROM codes WHERE n + 1 < {code_points.stop}) "
            "SELECT n, WEIGHT_STRING(CONVERT(CHAR(n USING utf32) USING utf8mb4) COLLATE utf8mb4_0900_ai_ci) "
            "FROM codes WHERE n NOT BETWEEN 0xD800 AND 0xDFFF"
        )
        weights: dict[int, bytes] = {code_point: weight for code_point, weight in rows}
        for code_point in code_points:
            weight = weights.get(code_point, b"")
            output += bytes([len(weight)]) + weight
    return bytes(output)


def write_weights_file() -> None:
    with Mysql() as server:
        WEIGHTS_FILE.write_bytes(zlib.compress(fetch_weights(server.open_session()), 9))
