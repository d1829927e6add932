"""The example pipelines that use joins, with SQL views as the oracle."""

import pytest
from devkit import languages
from devkit.oracle import find_document_differences
from devkit.tools import ROOT
from harness import kill_during_churn, load_outlets
from proxies import SearchProxy

EXPECTED_VIEWS = {
    "outlets-joined": "expected_joined",
    "outlets-sql": "expected_joined",
    "outlets-per-rep": "expected_per_rep",
}
pytestmark = pytest.mark.servers("8.4", "8.0", "9")
for_each_example = pytest.mark.parametrize("example", EXPECTED_VIEWS)


@for_each_example
def test_initial_snapshot_writes_each_document_once_and_churn_does_not_query_source(
    source_database, search, unique_name, pipeline, example
):
    load_outlets(source_database, 1500)
    with SearchProxy(search) as proxy:
        pipeline.use_example(
            example, MYSQL_URL=source_database.url, SEARCH_URL=proxy.url, TARGET=unique_name
        ).run_once()
        assert find_document_differences(source_database, EXPECTED_VIEWS[example], search, unique_name) == []
        assert sorted(proxy.get_bulk_actions()) == sorted(("index", key) for key in search.read_documents(unique_name))

    pipeline.env["SEARCH_URL"] = search.url
    pipeline.start().wait_for_log("reading mysql", 2)

    def get_statement_count():
        return int(source_database("SHOW GLOBAL STATUS LIKE 'Com_stmt_execute'")[0][1])

    # The first count includes the reads of table definitions that follow a start.
    statement_counts = []
    for seed in (1, 2, 3):
        source_database(f"CALL churn_outlets(1500, 4000, {seed}, TRUE)")
        pipeline.wait_until_equal(
            lambda: find_document_differences(source_database, EXPECTED_VIEWS[example], search, unique_name), []
        )
        statement_counts.append(get_statement_count())
    # When an outlet takes over another's code within one batch, its row may be read again by its key.
    assert statement_counts[-1] - statement_counts[0] <= 5


@for_each_example
def test_index_converges_with_churn_during_snapshot(source_database, search, unique_name, pipeline, example):
    load_outlets(source_database, 400)
    throttled_snapshot = "snapshot: { chunk_rows: 50, rows_per_second: 1500 }"
    pipeline.use_example(
        example, throttled_snapshot, MYSQL_URL=source_database.url, SEARCH_URL=search.url, TARGET=unique_name
    ).start()
    seeds = iter(range(1000, 10_000))

    def churn_and_check_loaded():
        result_rows = source_database(f"CALL churn_outlets(400, 200, {next(seeds)}, TRUE)")
        return result_rows or "outlet for the route" in pipeline.log

    pipeline.wait_until(churn_and_check_loaded)
    assert next(seeds) > 1002
    pipeline.wait_until_equal(
        lambda: find_document_differences(source_database, EXPECTED_VIEWS[example], search, unique_name), []
    )


@for_each_example
def test_index_converges_after_repeated_kills(source_database, search, unique_name, pipeline, example):
    load_outlets(source_database, 400)
    throttled_snapshot = "snapshot: { chunk_rows: 100, rows_per_second: 4000 }"
    pipeline.use_example(
        example, throttled_snapshot, MYSQL_URL=source_database.url, SEARCH_URL=search.url, TARGET=unique_name
    )
    kill_during_churn(
        pipeline, source_database, 400, kill_count=10, seed=11, max_uptime_seconds=0.6, update_dimensions=True
    )
    pipeline.run_once()
    assert find_document_differences(source_database, EXPECTED_VIEWS[example], search, unique_name) == []


@pytest.mark.timeout(900)
def test_python_plugin_produces_same_documents_as_join(source_database, search, unique_name, pipeline):
    plugin_directory = pipeline.directory / "plugin"
    plugin_directory.mkdir()
    (plugin_directory / "plugin.py").write_bytes((ROOT / "examples/outlets-python/plugin/plugin.py").read_bytes())
    languages.build_plugin(plugin_directory, "python")
    load_outlets(source_database, 400)
    pipeline.use_example(
        "outlets-python", "start: snapshot", MYSQL_URL=source_database.url, SEARCH_URL=search.url, TARGET=unique_name
    )
    for change in ("DO 0", "CALL churn_outlets(400, 5000, 4, TRUE)"):
        source_database(change)
        pipeline.run_once()
        assert find_document_differences(source_database, "expected_joined", search, unique_name) == []
