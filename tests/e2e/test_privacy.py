"""Masked values and secrets never appear in sinks or logs. A configuration that would expose them is rejected."""

import json

import pytest
from harness import JSONL_SINK, JSONL_SOURCE, elasticsearch, mysql, select_rows

EMAIL = "ann@private.test"
USERS_TABLE_SQL = f"CREATE TABLE t (k INT PRIMARY KEY, email VARCHAR(40), password TEXT); INSERT INTO t VALUES (1, '{EMAIL}', 'private')"
HASH_EMAIL = {"mask": {"hash": ["email"], "secret": "s"}}
REDACT_EMAIL = {"mask": {"redact": ["email"]}}


@pytest.mark.parametrize(
    "copying_transforms",
    [
        [{"derive-key": {"columns": ["email"], "into": "id"}}],
        [{"derive-key": {"columns": ["k"], "routing": "{email}"}}],
        [{"derive-key": {"columns": ["k"], "target": "users-{email:3}"}}],
        [{"derive-key": {"columns": ["k", "email"]}}, {"nested": {"path": "users", "by": ["email"]}}],
        [{"join": {"table": "t", "on": {"email": "email"}, "select": ["email as again"]}}],
        [{"join": {"table": "t", "on": {"email": "email"}, "array": "same"}}],
        [
            {"fields": {"keep": ["k", "email"]}},
            {"join": {"table": "t", "on": {"email": "email"}, "select": ["email as again"]}},
        ],
    ],
    ids=["into", "routing", "target", "nested", "joined column", "joined rows", "joined after keep"],
)
def test_mask_after_field_is_copied_is_rejected(source_database, search, unique_name, pipeline, copying_transforms):
    source_database(USERS_TABLE_SQL)
    route = {"table": "t", "target": unique_name, "transforms": [*copying_transforms, HASH_EMAIL]}
    pipeline.write_config(mysql(source_database), elasticsearch(search), route)
    assert "masking `email` leaves its clear value" in pipeline.run_expecting_failure()
    assert search.count_documents(unique_name) == 0


def test_mask_before_derive_key_applies_to_derived_values(source_database, search, unique_name, pipeline):
    source_database(USERS_TABLE_SQL)
    derive_key = {
        "derive-key": {"columns": ["email"], "into": "id", "routing": "{email}", "target": unique_name + "-{email:3}"}
    }
    route = {"table": "t", "transforms": [HASH_EMAIL, {"fields": {"drop": ["password"]}}, derive_key]}
    pipeline.write_config(mysql(source_database), elasticsearch(search), route).run_once()
    [hit] = search.read_hits(f"{unique_name}-*")
    assert "ann" not in json.dumps(hit, default=str)
    assert hit["_id"] == hit["_source"]["email"]


@pytest.mark.parametrize("failure_stage", ["sink", "plugin", "stream"])
def test_parked_row_output_omits_masked_key(source_database, search, unique_name, pipeline, failure_stage):
    source_database(
        f"CREATE TABLE t (email VARCHAR(40) PRIMARY KEY, act TEXT); INSERT INTO t VALUES ('{EMAIL}', 'fail')"
    )
    search("PUT", f"/{unique_name}", {"mappings": {"properties": {"act": {"type": "date"}}}})
    transforms = [HASH_EMAIL] if failure_stage == "sink" else [pipeline.install_probe_plugin(), HASH_EMAIL]
    sink = JSONL_SINK if failure_stage == "stream" else elasticsearch(search)
    pipeline.write_config(mysql(source_database), sink, {"table": "t", "target": unique_name, "transforms": transforms})
    pipeline.run_expecting_failure()
    commands = [["parked"], ["parked", "--json"], ["status"], ["status", "--json"], ["verify"], ["run", "--dry-run"]]
    outputs = [pipeline.run_command(*command).stdout for command in commands]
    assert "email=" in outputs[0]
    assert [output for output in [*outputs, pipeline.log] if "private" in output] == []


def test_error_for_masked_field_omits_value(pipeline):
    transforms = [{"fields": {"convert": {"email": "%Y"}}}, REDACT_EMAIL]
    pipeline.write_config({**JSONL_SOURCE, "key": "k"}, JSONL_SINK, {"table": "t", "transforms": transforms})
    pipeline.append_lines({"k": 1, "email": EMAIL})
    error = pipeline.run_expecting_failure() + pipeline.run_command("parked", "--json").stdout
    assert "email" in error
    assert "private" not in error


def test_mask_and_drop_match_dotted_paths_case_insensitively(pipeline):
    transforms = [{"mask": {"redact": ["user.email", "phone"]}}, {"fields": {"drop": ["user.password", "TOKEN"]}}]
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK, {"table": "t", "transforms": transforms})
    pipeline.append_lines(
        {"user": {"email": EMAIL, "password": "private", "age": 30}, "Phone": "private", "token": "private"},
        {"User": [{"EMAIL": EMAIL, "Password": "private"}, None], "phone": "private", "PHONE": "private"},
        {"user.email": EMAIL, "user.password": "private"},
        {"user": "no object"},
    )
    pipeline.run_once()
    assert [event["after"] for event in pipeline.read_events()] == [
        {"user": {"email": "***", "age": 30}, "Phone": "***"},
        {"User": [{"EMAIL": "***"}, None], "phone": "***", "PHONE": "***"},
        {"user.email": "***"},
        {"user": "no object"},
    ]


def test_dotted_path_matches_inside_json_columns_and_joined_rows(source_database, pipeline):
    source_database(f"""{USERS_TABLE_SQL}; CREATE TABLE post (id INT PRIMARY KEY, author INT, meta JSON);
           INSERT INTO post VALUES (1, 1, '{{"ip": "private", "n": 1.50}}')""")
    join = {"join": {"table": "t", "on": {"k": "author"}, "array": "users"}}
    masking_transforms = [{"mask": {"redact": ["users.email", "meta.ip"]}}, {"fields": {"drop": ["users.password"]}}]
    pipeline.write_config(
        mysql(source_database), JSONL_SINK, {"table": "post", "transforms": [join, *masking_transforms]}
    )
    pipeline.run_once()
    [event] = pipeline.read_events()
    assert event["after"]["users"] == [{"k": 1, "email": "***"}]
    assert event["after"]["meta"] == {"ip": "***", "n": 1.5}


@pytest.mark.parametrize(
    ("old_transforms", "new_transforms"),
    [
        ([REDACT_EMAIL], []),
        ([{"fields": {"drop": ["email"]}}], []),
        ([{"fields": {"keep": ["k", "password"]}}], [{"fields": {"keep": ["k", "password", "email"]}}]),
        ([REDACT_EMAIL], [{"mask": {"redact": ["email"], "keep_last": 8}}]),
    ],
    ids=["mask", "drop", "keep", "keep_last"],
)
def test_reload_or_restart_that_exposes_field_requires_confirmation(
    source_database, target_database, pipeline, old_transforms, new_transforms
):
    def is_exposed():
        return "ate.test" in str(select_rows(target_database))

    source_database(USERS_TABLE_SQL)
    pipeline.write_config(mysql(source_database), mysql(target_database), {"table": "t", "transforms": old_transforms})
    pipeline.start().wait_until_idle()
    pipeline.write_config(mysql(source_database), mysql(target_database), {"table": "t", "transforms": new_transforms})
    pipeline.wait_until(lambda: "would expose `email`" in str(pipeline.get_status()["problems"]))
    source_database(f"INSERT INTO t VALUES (2, '{EMAIL}', '')")
    pipeline.wait_until(lambda: len(select_rows(target_database)) == 2)
    pipeline.stop()

    source_database(f"INSERT INTO t VALUES (3, '{EMAIL}', '')")
    assert "rowmill resync --confirm" in pipeline.run_expecting_failure()
    assert not is_exposed()
    pipeline.resync("--confirm")
    pipeline.run_once()
    assert target_database("SELECT COUNT(*) FROM t WHERE email LIKE '%ate.test'") == [(3,)]


def test_truncated_config_is_rejected_until_confirmed_while_running(source_database, pipeline):
    source_database(USERS_TABLE_SQL)
    config_prefix = f"source: {json.dumps(mysql(source_database))}\nsinks:\n  out: {json.dumps(JSONL_SINK)}\nroutes:\n  - table: t\n    sink: out\n"
    pipeline.config_path.write_text(f"{config_prefix}    transforms:\n      - {json.dumps(REDACT_EMAIL)}\n")
    pipeline.start().wait_until_idle()
    pipeline.config_path.write_text(config_prefix)
    pipeline.wait_until(lambda: "would expose" in (pipeline.get_status()["reload_error"] or ""))
    source_database("UPDATE t SET password = 'second'")
    pipeline.wait_until(lambda: len(pipeline.read_events()) == 2)
    pipeline.resync("--confirm")
    pipeline.wait_for_log("runs its new")
    source_database("UPDATE t SET password = 'third'")
    pipeline.wait_until_equal(
        lambda: [event["after"]["email"] for event in pipeline.read_events()], ["***", "***", EMAIL]
    )


def test_renamed_route_still_requires_confirmation(source_database, target_database, pipeline):
    source_database(USERS_TABLE_SQL)
    pipeline.write_config(mysql(source_database), mysql(target_database), {"table": "t", "transforms": [REDACT_EMAIL]})
    pipeline.run_once()
    pipeline.write_config(mysql(source_database), mysql(target_database), {"table": "t", "name": "other"})
    assert "would expose" in pipeline.run_expecting_failure()
    assert EMAIL not in str(select_rows(target_database))


@pytest.mark.parametrize(
    "source",
    [
        "{ type: mysql, url: 'mysql://u@127.0.0.1:1/d', password:S3cr3t }",
        "\n  type: mysql\n  url: mysql://u@127.0.0.1:1/d\n  password:S3cr3t",
        "\n  type: mysql\n  password:S3cr3t\n  url: mysql://u@127.0.0.1:1/d",
        "\n  type: mysql\n  url: mysql://u@127.0.0.1:1/d\n  password=S3cr3t: x",
        "{ type: mysql, url:mysql://u:S3cr3t@127.0.0.1:1/d }",
        "mysql://u:S3cr3t@127.0.0.1:1/d",
        "{ type: 'mysql://u:S3cr3t@127.0.0.1:1/d' }",
        "{ type: mysql, url: 'mysql://u@127.0.0.1:1/d', password: [S3cr3t] }",
        "{ type: mysql, url: 'mysql://u@127.0.0.1:1/d', password: *S3cr3t }",
    ],
)
def test_secret_in_malformed_config_is_not_printed(pipeline, source):
    pipeline.config_path.write_text(
        f"source: {source}\nsinks:\n  out: {json.dumps(JSONL_SINK)}\nroutes: [{{ table: t, sink: out }}]\n"
    )
    error = pipeline.run_expecting_failure()
    assert "line" in error
    assert "S3cr3t" not in error


@pytest.mark.servers("8.4")
@pytest.mark.parametrize(("settings", "is_encrypted"), [({}, True), ({"tls": False}, False)])
def test_mysql_connections_are_encrypted_unless_tls_is_false(
    source_database, target_database, unique_name, pipeline, settings, is_encrypted
):
    source_database(
        f"{USERS_TABLE_SQL}; CREATE USER {unique_name} IDENTIFIED BY 'p' REQUIRE SSL; GRANT ALL ON *.* TO {unique_name}"
    )
    source, sink = (
        {**mysql(session, **settings), "url": session.url.replace("root", f"{unique_name}:p")}
        for session in (source_database, target_database)
    )
    result = pipeline.write_config(source, sink).run_command("run", "--once")
    has_succeeded = result.returncode == 0
    is_copied = select_rows(target_database) == select_rows(source_database)
    assert (has_succeeded, is_copied) == (is_encrypted, is_encrypted), result.stderr


KEEP_AND_JOIN = [{"fields": {"keep": ["email"]}}, {"join": {"table": "t", "on": {"email": "email"}, "object": "user"}}]
DROP_PASSWORD = {"fields": {"drop": ["password"]}}


@pytest.mark.parametrize(
    ("old_transforms", "new_transforms", "exposed_field"),
    [
        ([*KEEP_AND_JOIN, {"mask": {"redact": ["user.password"]}}], KEEP_AND_JOIN, "user.password"),
        ([HASH_EMAIL], [{"fields": {"drop": ["email"]}}], "email"),
        ([DROP_PASSWORD], [{"derive-key": {"routing": "{password}"}}, DROP_PASSWORD], "password"),
        ([DROP_PASSWORD], [{"derive-key": {"columns": ["password"]}}, DROP_PASSWORD], "password"),
        ([{"mask": {"redact": ["password"]}}], [DROP_PASSWORD], None),
        (
            KEEP_AND_JOIN[:1],
            [KEEP_AND_JOIN[0], {"join": {"table": "t", "on": {"email": "email"}, "select": ["email as joined"]}}],
            None,
        ),
        (
            KEEP_AND_JOIN[:1],
            [KEEP_AND_JOIN[0], {"join": {"table": "t", "on": {"email": "email"}, "select": ["k"]}}],
            "k",
        ),
    ],
    ids=[
        "joined field",
        "source key",
        "routing",
        "derived key",
        "mask to drop",
        "join of a kept column",
        "join of a removed column",
    ],
)
def test_change_requires_confirmation_only_if_hidden_value_reaches_sink(
    source_database, search, unique_name, pipeline, old_transforms, new_transforms, exposed_field
):
    source_database(
        USERS_TABLE_SQL.replace("k INT PRIMARY KEY, email VARCHAR(40)", "k INT, email VARCHAR(40) PRIMARY KEY")
    )
    pipeline.write_config(
        mysql(source_database),
        elasticsearch(search),
        {"table": "t", "target": unique_name, "transforms": old_transforms},
    )
    pipeline.run_once()
    pipeline.write_config(
        mysql(source_database),
        elasticsearch(search),
        {"table": "t", "target": unique_name, "transforms": new_transforms},
    )
    if exposed_field:
        assert f"would expose `{exposed_field}`" in pipeline.run_expecting_failure()
    else:
        pipeline.run_once()


def test_pattern_widened_to_masked_table_requires_confirmation(source_database, target_database, pipeline):
    source_database(USERS_TABLE_SQL + "; CREATE TABLE u (k INT PRIMARY KEY)")
    pipeline.write_config(
        mysql(source_database),
        mysql(target_database),
        {"table": "u", "name": "main"},
        {"table": "t", "transforms": [REDACT_EMAIL]},
    )
    pipeline.run_once()
    pipeline.write_config(mysql(source_database), mysql(target_database), {"table": "*", "name": "main"})
    assert "would expose `email`" in pipeline.run_expecting_failure()


def test_masking_snake_case_name_after_camel_case_conversion_is_rejected(pipeline):
    transforms = [{"fields": {"case": "camel"}}, {"mask": {"redact": ["user_email"]}}]
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK, {"table": "t", "transforms": transforms})
    assert "use the new name" in pipeline.append_lines({"user_email": EMAIL}).run_expecting_failure()
    assert pipeline.read_events() == []


def test_joined_field_can_reuse_renamed_name_and_unknown_drop_path_is_rejected(source_database, create_pipeline):
    source_database(USERS_TABLE_SQL)
    transforms = [
        {"fields": {"keep": ["k", "email"], "rename": {"email": "own_email"}}},
        {"join": {"table": "t", "on": {"k": "k"}, "select": ["email"]}},
        REDACT_EMAIL,
    ]
    renaming_pipeline = create_pipeline("renaming").write_config(
        mysql(source_database), JSONL_SINK, {"table": "t", "transforms": transforms}
    )
    renaming_pipeline.run_once()
    assert renaming_pipeline.read_changes() == [("r", None, {"k": 1, "own_email": EMAIL, "email": "***"})]

    transforms = [*KEEP_AND_JOIN, {"fields": {"drop": ["user.pasword"]}}]
    misspelled_pipeline = create_pipeline("misspelled").write_config(
        mysql(source_database), JSONL_SINK, {"table": "t", "transforms": transforms}
    )
    assert "user.pasword" in misspelled_pipeline.run_expecting_failure()
    assert misspelled_pipeline.read_events() == []


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([{"fields": {"rename": {"password": "secret"}}}, DROP_PASSWORD], "renames to `secret`"),
        (
            [
                {"join": {"table": "t", "on": {"k": "k"}, "select": ["email as one", "email as two"]}},
                {"mask": {"redact": ["one"]}},
            ],
            "clear value in `two`",
        ),
    ],
)
def test_drop_after_rename_and_mask_of_twice_selected_column_are_rejected(
    source_database, pipeline, transforms, message
):
    source_database(USERS_TABLE_SQL)
    pipeline.write_config(mysql(source_database), JSONL_SINK, {"table": "t", "transforms": transforms})
    assert message in pipeline.run_expecting_failure()


def test_json_in_text_field_is_masked_or_row_is_parked(pipeline):
    pipeline.write_config(
        {**JSONL_SOURCE, "key": "k"}, JSONL_SINK, {"table": "t", "transforms": [{"mask": {"redact": ["a.b.email"]}}]}
    )
    text = json.dumps({"email": EMAIL})
    pipeline.append_lines({"k": 1, "a": {"b": text}}, {"k": 2, "a": '{"b": ' + text})
    assert "not valid JSON" in pipeline.run_expecting_failure()
    assert [event["after"] for event in pipeline.read_events()] == [{"k": 1, "a": {"b": '{"email":"***"}'}}]


@pytest.mark.parametrize(
    ("old_transforms", "new_transforms"),
    [
        ([{"fields": {"case": "camel"}}, {"mask": {"redact": ["userEmail"]}}], [{"mask": {"redact": ["userEmail"]}}]),
        ([{"mask": {"redact": ["user_email"]}}], [{"mask": {"redact": ["useremail"]}}]),
    ],
)
def test_mask_that_no_longer_matches_field_requires_confirmation(pipeline, old_transforms, new_transforms):
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK, {"table": "t", "transforms": old_transforms})
    pipeline.append_lines({"user_email": EMAIL}).run_once()
    pipeline.write_config(JSONL_SOURCE, JSONL_SINK, {"table": "t", "transforms": new_transforms})
    pipeline.append_lines({"user_email": EMAIL})
    assert "would expose" in pipeline.run_expecting_failure()
    assert EMAIL not in str(pipeline.read_events())


@pytest.mark.parametrize(
    "added_join",
    [
        {"table": "u", "on": {"k": "k"}, "object": "other"},
        {"table": "t", "on": {"k": "k"}, "select": ["email as again"]},
        {"table": "t", "on": {"k": "k"}, "object": "other"},
    ],
)
def test_join_that_exposes_hidden_columns_requires_confirmation(source_database, pipeline, added_join):
    source_database("""CREATE TABLE t (k INT PRIMARY KEY, email TEXT); INSERT INTO t VALUES (1, 'a@example.com');
          CREATE TABLE u (k INT PRIMARY KEY, name TEXT, email TEXT); INSERT INTO u VALUES (1, 'b', 'b@example.com')""")
    drop = {"fields": {"drop": ["email"]}}
    join = {"join": {"table": "u", "on": {"k": "k"}, "select": ["name"]}}
    pipeline.write_config(mysql(source_database), JSONL_SINK, {"table": "t", "transforms": [drop, join]}).run_once()
    pipeline.write_config(
        mysql(source_database), JSONL_SINK, {"table": "t", "transforms": [drop, {"join": added_join}]}
    )
    source_database("INSERT INTO t VALUES (2, 'c@example.com'); INSERT INTO u VALUES (2, 'd', 'd@example.com')")
    assert "would expose" in pipeline.run_expecting_failure()
    assert "example.com" not in str(pipeline.read_events())
    pipeline.resync("--confirm")
    pipeline.run_once()
    assert "example.com" in str(pipeline.read_events())


@pytest.mark.parametrize("key", ["k", "email"])
def test_verify_omits_values_written_before_mask_was_added(source_database, search, unique_name, pipeline, key):
    source_database(
        f"CREATE TABLE t (k INT, email VARCHAR(40), PRIMARY KEY ({key})); INSERT INTO t VALUES (1, 'a@example.com')"
    )
    route = {"table": "t", "target": unique_name}
    pipeline.write_config(mysql(source_database), elasticsearch(search), route).run_once()
    mask = {"mask": {"hash": ["email"], "secret": "a long enough secret"}}
    pipeline.write_config(mysql(source_database), elasticsearch(search), {**route, "transforms": [mask]})
    exit_code, lines = pipeline.verify()
    assert exit_code == 1
    assert any(line.startswith(("stale", "foreign")) for line in lines)
    assert "example.com" not in str(lines)
