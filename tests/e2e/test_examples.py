"""The example pipelines, with SQL queries as the oracle."""

import itertools
import shutil
from decimal import Decimal

import pytest
from devkit.build import get_guest_path
from devkit.oracle import compute_checksum, find_document_differences
from devkit.search import parse_json
from harness import insert_rows, kill_during_churn, load_outlets, select_rows

pytestmark = pytest.mark.servers("8.4", "8.0", "9")


def test_hello_runs_without_servers(pipeline):
    events = [parse_json(line) for line in pipeline.use_example("hello").run_once().stdout.splitlines()]
    assert [(event["op"], event["source"]["key"]) for event in events] == [
        ("c", "eu_1"),
        ("c", "us_2"),
        ("u", "eu_1"),
        ("d", "us_2"),
    ]
    assert events[2]["after"] == {
        "id": 1,
        "region": "eu",
        "shopName": "Corner Café",
        "creditLimit": Decimal("1200.50"),
        "key": "eu_1",
    }


def test_outlets_scripted_initial_snapshot_writes_each_document_once(source_database, search, unique_name, pipeline):
    load_outlets(source_database, 2000)
    pipeline.use_example(
        "outlets-scripted", MYSQL_URL=source_database.url, SEARCH_URL=search.url, TARGET=unique_name
    ).run_once()
    assert find_document_differences(source_database, "expected_merged", search, unique_name, scripted=True) == []
    assert {hit["_version"] for hit in search.read_hits(unique_name)} == {1}
    mapping = search("GET", f"/{unique_name}/_mapping")[unique_name]["mappings"]["properties"]
    assert mapping["reps"]["type"] == "nested"
    assert mapping["projects"]["properties"]["starts_on"] == {"type": "date"}
    assert mapping["credit_limit"] == {"type": "scaled_float", "scaling_factor": 100}


@pytest.mark.parametrize("seed", [1, 2])
def test_outlets_scripted_converges_with_churn_during_snapshot(source_database, search, unique_name, pipeline, seed):
    load_outlets(source_database, 500)
    throttled_snapshot = "snapshot: { chunk_rows: 50, rows_per_second: 2000 }"
    pipeline.use_example(
        "outlets-scripted", throttled_snapshot, MYSQL_URL=source_database.url, SEARCH_URL=search.url, TARGET=unique_name
    ).start()
    round_count = 0
    while pipeline.log.count(" loaded ") < 6:
        source_database(f"CALL churn_outlets(500, 300, {seed * 1000 + round_count}, FALSE)")
        round_count += 1
        assert pipeline.process.poll() is None
    assert round_count > 2
    pipeline.wait_until_equal(
        lambda: find_document_differences(source_database, "expected_merged", search, unique_name, scripted=True), []
    )


@pytest.mark.smoke
@pytest.mark.servers("8.4")
def test_outlets_scripted_converges_after_repeated_kills(source_database, search, unique_name, pipeline):
    load_outlets(source_database, 500)
    throttled_snapshot = "snapshot: { chunk_rows: 100, rows_per_second: 4000 }"
    pipeline.use_example(
        "outlets-scripted", throttled_snapshot, MYSQL_URL=source_database.url, SEARCH_URL=search.url, TARGET=unique_name
    )
    kill_during_churn(
        pipeline, source_database, 500, kill_count=12, seed=7, max_uptime_seconds=0.5, update_dimensions=False
    )
    pipeline.run_once()
    assert find_document_differences(source_database, "expected_merged", search, unique_name, scripted=True) == []


@pytest.mark.parametrize("table_exists", [False, True])
def test_orders_copy_replicates_updates_key_changes_and_logical_deletes(
    source_database, target_database, pipeline, table_exists
):
    source_database.run_scenario_files("orders/schema.sql")
    source_database("CALL load_orders(1, 30000, 1000)")
    if table_exists:
        target_database.run_scenario_files("orders/schema.sql")
    pipeline.use_example("orders-copy", MYSQL_URL=source_database.url, COPY_URL=target_database.url).run_once()
    assert select_rows(target_database, "orders") == select_rows(source_database, "orders")

    pipeline.start()
    source_database("""
        UPDATE orders SET amount = amount + 0.01, note = NULL WHERE id % 7 = 0;
        UPDATE orders SET id = id + 18446744073709000000 WHERE id % 11 = 0;
        UPDATE orders SET deleted = 1 WHERE id % 13 = 0;
        UPDATE orders SET deleted = 0 WHERE id % 26 = 0;
        DELETE FROM orders WHERE id % 17 = 0;
        CALL load_orders(40000, 1000, 1)
    """)
    pipeline.wait_until_equal(
        lambda: compute_checksum(target_database, "orders"), compute_checksum(source_database, "orders", "NOT deleted")
    )
    assert select_rows(target_database, "orders") == select_rows(source_database, "orders WHERE NOT deleted")


def insert_readings(source_database, row_count, seed):
    counter_template = "IF(CRC32(CONCAT(i, {0})) % 9, CRC32(CONCAT({0}, i)) % 1000, NULL)"
    counters = ",".join(counter_template.format(4 * seed + index) for index in range(4))
    insert_rows(source_database, "author_reading", row_count, f"NULL, CONCAT('u', CRC32(i + {seed}) % 50), {counters}")


def test_author_increase_counts_only_inserts_and_keeps_totals_after_purge(source_database, target_database, pipeline):
    for session in (source_database, target_database):
        session.run_scenario_files("authors/schema.sql")
    insert_readings(source_database, 2000, 0)
    throttled_snapshot = "snapshot: { chunk_rows: 50, rows_per_second: 4000 }"
    pipeline.use_example(
        "author-increase", throttled_snapshot, MYSQL_URL=source_database.url, COPY_URL=target_database.url
    ).start()
    seeds = itertools.count(1)

    def insert_readings_and_check_loaded():
        insert_readings(source_database, 10, next(seeds))
        return " loaded " in pipeline.log

    pipeline.wait_until(insert_readings_and_check_loaded)
    expected = select_rows(source_database, "expected_total")
    pipeline.wait_until_equal(lambda: select_rows(target_database, "author_total"), expected)
    pipeline.stop()

    source_database("UPDATE author_reading SET likes = 0 WHERE id < 100; DELETE FROM author_reading WHERE id < 1500")
    pipeline.run_once()
    pipeline.resync()
    pipeline.run_once()
    assert select_rows(target_database, "author_total") == expected
    source_database("DELETE FROM author_reading; INSERT INTO author_reading (uid, likes) VALUES ('u0', 5000)")
    pipeline.run_once()
    assert select_rows(target_database, "author_total")[1:] == expected[1:]
    assert select_rows(target_database, "author_total WHERE uid = 'u0'", "likes, likes_increase") == [
        (expected[0][5], 5000 - expected[0][5])
    ]


def test_customer_totals_with_custom_script_matches_sql_sums(source_database, search, unique_name, pipeline):
    source_database.run_scenario_files("orders/schema.sql")
    source_database("CALL load_orders(1, 500, 100); UPDATE orders SET customer_id = id % 40")
    pipeline.use_example(
        "customer-totals", "start: snapshot", MYSQL_URL=source_database.url, SEARCH_URL=search.url, TARGET=unique_name
    )
    (pipeline.directory / "plugin").mkdir()
    shutil.copy(get_guest_path("customer-totals"), pipeline.directory / "plugin/plugin.wasm")
    changes = """UPDATE orders SET amount = amount + 0.01, customer_id = id % 30 WHERE id % 3 = 0;
                 UPDATE orders SET deleted = 1 WHERE id % 7 = 0; DELETE FROM orders WHERE customer_id = 5"""
    for change in ("DO 0", changes):
        source_database(change)
        pipeline.run_once()
        expected = source_database(
            "SELECT CAST(customer_id AS CHAR), SUM(amount) FROM orders WHERE NOT deleted GROUP BY customer_id"
        )
        totals = {key: document["total"] for key, document in search.read_documents(unique_name).items()}
        assert totals == dict(expected)
