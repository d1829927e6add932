"""A column that a route masks after its query appears in no other column, key or report."""

import re

import pytest
from harness import JSONL_SINK, mysql
from query_harness import build_route

TABLES = """
    CREATE TABLE account (email VARCHAR(40) PRIMARY KEY, name VARCHAR(40), profile JSON);
    CREATE TABLE login (id INT PRIMARY KEY, email VARCHAR(40));
    INSERT INTO account VALUES ('ann@private.test', 'Ann', '{"phone": "1", "city": "Oslo"}');
    INSERT INTO login VALUES (1, 'ann@private.test')"""

pytestmark = pytest.mark.servers("8.4")


def build_masked_route(query, path="contact", **settings):
    return build_route(query, transforms=[{"mask": {"hash": [path], "secret": "s"}}], **settings)


def test_check_refuses_clear_copy_of_masked_column(source_database, pipeline):
    source_database(TABLES)
    join = "FROM login l JOIN account a ON a.email = l.email"
    logins = "(SELECT JSON_ARRAYAGG(JSON_OBJECT('id', id, 'email', email)) FROM login) AS logins"
    # Each has a query, the masked path, and where its value would be visible.
    cases = [
        ("SELECT id, email AS contact, UPPER(email) AS other FROM login", "contact", "`other`"),
        (f"SELECT l.id, l.email AS contact, a.email {join}", "contact", "`email`"),
        ("SELECT LOWER(email) AS contact FROM account", "contact", "the key"),
        ("SELECT CONCAT('u', id) AS _id, id FROM login", "id", "the key"),
        (f"SELECT id, email AS contact, {logins} FROM login", "contact", "`logins.email`"),
        ("SELECT email, profile, profile->>'$.phone' AS phone FROM account", "profile.phone", "`phone`"),
        ("SELECT id, email AS contact, email IS NULL AS is_missing FROM login", "contact", None),
        (f"SELECT a.email AS contact, a.name, COUNT(l.email) AS n {join} GROUP BY a.email", "contact", None),
        (f"SELECT id, {logins} FROM login", "logins.email", None),
        ("SELECT email, profile->>'$.phone' AS phone, profile->>'$.city' AS city FROM account", "phone", None),
    ]
    routes = [build_masked_route(query, path, name=str(index)) for index, (query, path, _) in enumerate(cases)]
    result = pipeline.write_config(mysql(source_database), JSONL_SINK, *routes).run_command("check")
    leaks = re.findall(r"masking `(.*?)` leaves its clear value in (.*?),", result.stderr)
    assert leaks == [(path, destination) for _, path, destination in cases if destination]
    assert result.stderr.count("error: ") == len(leaks)


def test_parked_row_of_feeder_omits_masked_key_and_value(source_database, pipeline):
    source_database(TABLES)
    query = "SELECT name, MAX(UUID_TO_BIN(email)) AS contact FROM account GROUP BY name"
    pipeline.write_config(mysql(source_database), JSONL_SINK, build_masked_route(query)).run_expecting_failure()
    results = [pipeline.run_command(*command) for command in (["parked"], ["status", "--json"], ["run", "--dry-run"])]
    outputs = [result.stdout + result.stderr for result in results]
    assert "email=" in outputs[0] and "is not a UUID" in outputs[0] and "is not a UUID" in outputs[2]
    assert [output for output in [*outputs, pipeline.log] if "private" in output] == []


def test_hidden_column_under_another_name_or_route_requires_confirmation(source_database, pipeline):
    def configure(route):
        return pipeline.write_config(mysql(source_database), JSONL_SINK, route)

    source_database(TABLES)
    query = "SELECT id, email AS contact FROM login"
    configure(build_masked_route(query)).run_once()
    for route in (
        build_masked_route("SELECT id, 'none' AS contact, email AS address FROM login"),
        build_route("SELECT MAX(email) AS latest FROM login", "other"),
        "login",
    ):
        assert "would expose `email` of" in configure(route).run_expecting_failure()
    configure(build_masked_route("SELECT id, email AS address FROM login", "address")).run_once()
    assert "private" not in str(pipeline.read_events())

    assert "would expose" in configure(build_route(query)).run_expecting_failure()
    pipeline.resync("--confirm")
    pipeline.run_once()
    assert "private" in str(pipeline.read_events())
