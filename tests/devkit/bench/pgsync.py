"""Runs PGSync to build the joined documents of the `outlets` scenario."""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any

from .. import tools
from ..mysql import Session
from ..oracle import normalize_value
from ..search import SearchClient, parse_json
from .stage import BenchmarkContext, TimedRun, run_timed

SETTINGS = {
    "PG_DRIVER": "pymysql",
    "USE_UTF8MB4": "true",
    "OPENSEARCH": "true",
    "QUERY_CHUNK_SIZE": "1000",
    "ELASTICSEARCH_CHUNK_SIZE": "1000",
    "ELASTICSEARCH_THREAD_COUNT": "2",
    "ELASTICSEARCH_HTTP_COMPRESS": "false",
    "ELASTICSEARCH_TIMEOUT": "300",
    "GENERAL_LOGGING_LEVEL": "WARNING",
    "no_proxy": "127.0.0.1",
}
CHILD_TABLES = {
    "reps": ("outlet_rep", "name", "phone"),
    "projects": ("outlet_project", "project", "starts_on"),
    "wholesalers": ("outlet_wholesaler", "wholesaler", "share"),
    "labels": ("outlet_label", "label_code"),
}
NAME_COLUMNS = ["channel_codes", "channel_names", "chain_name", "grade_name", "label_names"]

# PGSync's schema cannot traverse a tree, concatenate values or join on a constant.
NAMES_VIEW = """
CREATE OR REPLACE VIEW pgsync_names AS
SELECT o.code AS outlet_code, p.codes AS channel_codes, p.names AS channel_names,
       chain_dict.name AS chain_name, grade_dict.name AS grade_name,
       (SELECT GROUP_CONCAT(l.name ORDER BY r.id SEPARATOR ',')
        FROM outlet_label r JOIN label l ON l.code = r.label_code
        WHERE r.outlet_code = o.code AND NOT r.deleted) AS label_names
FROM outlet o
LEFT JOIN outlet_extra x ON x.outlet_code = o.code
LEFT JOIN channel_path p ON p.code = o.channel_code
LEFT JOIN dict chain_dict ON chain_dict.kind = 4 AND chain_dict.code = x.chain_code
LEFT JOIN dict grade_dict ON grade_dict.kind = 6 AND grade_dict.code = x.grade_code
WHERE NOT o.deleted
"""

# PGSync's schema cannot filter rows, or put a child's columns at the top level of the document.
PLUGIN = f"""
from pgsync.plugin import Plugin


class Outlets(Plugin):
    name = "outlets"

    def transform(self, doc, **_):
        if doc.pop("deleted"):
            return None
        for path in {list(CHILD_TABLES)}:
            doc[path] = [row for row in doc[path] or () if not row.pop("deleted")]
        for part in ("extra", "names"):
            doc.update(doc.pop(part) or ())
        return doc
"""


def run_initial_load(context: BenchmarkContext, source_database: Session, index: str) -> TimedRun:
    """Populates and verifies the existing `index`, keeping its mapping. A single pass needs no bootstrap or Redis."""
    packages = tools.install_pip_packages("pgsync", "--no-warn-conflicts", "pgsync==7.3.0")
    directory = context.create_directory()
    source_database(NAMES_VIEW)
    schema = {
        "database": source_database.database,
        "index": index,
        "plugins": ["outlets"],
        "nodes": build_schema_nodes(source_database),
    }
    (directory / "schema.json").write_text(json.dumps([schema]))
    (directory / "plugins").mkdir()
    (directory / "plugins/__init__.py").touch()
    (directory / "plugins/outlets.py").write_text(PLUGIN)

    # Without a checkpoint, PGSync follows its load by replaying the binlog from the start.
    binlog_file, position, *_ = source_database("SHOW BINARY LOG STATUS")[0]
    checkpoint = re.sub(r"\W", "", f"{str(source_database.database).lower()}_{index}", flags=re.ASCII)
    (directory / f".{checkpoint}").write_text(f"{binlog_file},{position}\n")

    location_env = {
        "PYTHONPATH": os.pathsep.join([str(packages), str(directory)]),
        "CHECKPOINT_PATH": str(directory),
        "PG_URL": f"mysql+pymysql://root@127.0.0.1:{source_database.port}/?charset=utf8mb4",
        "ELASTICSEARCH_URL": context.search.url,
    }
    # PGSync's entry point script skips plugins when its path contains "test".
    program = [sys.executable, "-c", "from pgsync.sync import main; main()"]
    os.sync()
    load_run = run_timed([*program, "--config", directory / "schema.json"], {**SETTINGS, **location_env})
    verify_index(source_database, context.search, index)
    return load_run


def build_schema_nodes(source_database: Session) -> dict[str, Any]:
    def build_child_node(label: str, table: str, relationship_type: str, columns: list[str]) -> dict[str, Any]:
        keys = {"parent": ["code"], "child": ["outlet_code"]}
        relationship = {"variant": "object", "type": relationship_type, "foreign_key": keys}
        return {**build_node(table, columns), "label": label, "relationship": relationship}

    def build_node(table: str, columns: list[str]) -> dict[str, Any]:
        return {"schema": source_database.database, "table": table, "columns": columns}

    children = [
        build_child_node("extra", "outlet_extra", "one_to_one", ["seats", "chain_code", "grade_code"]),
        {**build_child_node("names", "pgsync_names", "one_to_one", NAME_COLUMNS), "primary_key": ["outlet_code"]},
        *(
            build_child_node(path, table, "one_to_many", ["id", *columns, "deleted"])
            for path, (table, *columns) in CHILD_TABLES.items()
        ),
    ]
    return {**build_node("outlet", ["code", "name", "channel_code", "credit_limit", "deleted"]), "children": children}


def verify_index(source_database: Session, search: SearchClient, index: str) -> None:
    """PGSync's `_id` is the primary key, and its `_meta` lists the keys of the rows in the document."""
    expected = {
        code: normalize_value(parse_json(document))
        for code, document in source_database("SELECT id, doc FROM expected_joined")
    }
    documents = search.read_documents(index).values()
    actual = {document["code"]: normalize_value({**document, "_meta": None}) for document in documents}
    for code in sorted(expected.keys() | actual.keys()):
        if expected.get(code) != actual.get(code):
            raise SystemExit(f"{index} differs from the view: expected {expected.get(code)}, found {actual.get(code)}")
    if len(documents) != len(expected):
        raise SystemExit(f"{index} has {len(documents)} documents for {len(expected)} outlets")
