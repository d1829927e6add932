"""The scenarios' views and a Flink job as queries, with the server's own result as the oracle."""

import itertools

import pytest
import yaml
from devkit.mysql import SCENARIO_DIRECTORY
from devkit.oracle import find_document_differences, normalize_value
from devkit.tools import ROOT
from harness import JSONL_SINK, elasticsearch, insert_rows, kill_during_churn, load_outlets, mysql, select_rows
from query_harness import select_documents

OUTLET_COUNT = 150
FLINK_QUERY = (SCENARIO_DIRECTORY / "outlets/flink-job.sql").read_text().split("INSERT INTO outlet_index\n")[1]
VIEW_KEYS = {"expected_merged": "id", "expected_joined": "id", "expected_per_rep": "id", "channel_path": "code"}
OUTLET_TABLE_KEYS = {"*": ["id"], "label": ["code"], "channel": ["code"], "dict": ["kind", "code"]}

pytestmark = pytest.mark.servers("8.4", "8.0", "9")


def normalize_documents(documents):
    """Also sorts the lists of the Flink job, whose LISTAGG has no order."""
    for document in documents.values():
        for field in {"labelCodes", "labelNames"} & document.keys():
            document[field] = document[field] and document[field].split(",")
    return {key: normalize_value(document) for key, document in documents.items()}


class Scenarios:
    """One pipeline with a route for each view of the outlets, for the Flink job, and for the authors' totals."""

    def __init__(self, pipeline, source_database, target_database, search, index_prefix):
        self.pipeline = pipeline
        self.source_database = source_database
        self.target_database = target_database
        self.search = search
        self.index_prefix = index_prefix
        self.seeds = itertools.count(1)
        load_outlets(source_database, OUTLET_COUNT)
        source_database.run_scenario_files("authors/schema.sql")
        self.insert_readings(300)

    def write_config(self, **source_settings):
        routes = [
            {"table": view, "key": [key], "target": f"{self.index_prefix}-{view}"} for view, key in VIEW_KEYS.items()
        ]
        routes.append({"query": FLINK_QUERY, "key": ["id"], "target": f"{self.index_prefix}-flink"})
        routes.append({"table": "expected_total", "key": ["uid"], "sink": "copy"})
        sinks = {"out": elasticsearch(self.search), "copy": mysql(self.target_database)}
        return self.pipeline.write_config(mysql(self.source_database, **source_settings), None, *routes, sinks=sinks)

    def insert_readings(self, row_count):
        seed = next(self.seeds)
        counters = ", ".join(f"NULLIF(CRC32(CONCAT(i, '/', {4 * seed + index})) % 9, 0)" for index in range(4))
        values = f"NULL, CONCAT('u', CRC32(i + {seed}) % 40), {counters}"
        insert_rows(self.source_database, "author_reading", row_count, values)

    def churn_readings(self):
        self.insert_readings(10)
        remainder = next(self.seeds) % 23
        self.source_database(f"""UPDATE author_reading SET likes = id, uid = CONCAT('u', id % 45) WHERE id % 29 = {remainder};
                                 DELETE FROM author_reading WHERE id % 23 = {remainder}""")

    def churn(self, step_count):
        self.source_database(f"CALL churn_outlets({OUTLET_COUNT}, {step_count}, {next(self.seeds)}, TRUE)")
        self.churn_readings()

    def assert_targets_equal_results(self):
        queries = {view: (f"SELECT * FROM {view}", key) for view, key in VIEW_KEYS.items()}
        queries["flink"] = FLINK_QUERY.replace("LISTAGG", "GROUP_CONCAT"), "id"
        for name, (query, key) in queries.items():
            expected = normalize_documents(select_documents(self.source_database, query, key))
            assert normalize_documents(self.search.read_documents(f"{self.index_prefix}-{name}")) == expected, name
        totals = select_rows(self.source_database, "expected_total")
        assert select_rows(self.target_database, "expected_total") == totals


@pytest.fixture
def scenarios(pipeline, source_database, target_database, search, unique_name):
    return Scenarios(pipeline, source_database, target_database, search, unique_name)


def test_targets_equal_results_after_load_and_after_churn(scenarios):
    pipeline = scenarios.write_config()
    pipeline.run_once()
    scenarios.assert_targets_equal_results()
    scenarios.churn(2000)
    scenarios.source_database("""UPDATE channel SET parent_code = 'C2', name = 'Moved' WHERE code = 'C4';
        DELETE FROM channel WHERE code = 'C5'; UPDATE label SET name = 'Renamed' WHERE code LIKE 'L1%';
        DELETE FROM dict WHERE kind = 4 AND code LIKE 'D2%'""")
    pipeline.run_once()
    scenarios.assert_targets_equal_results()


def test_targets_equal_results_after_churn_during_snapshot(scenarios):
    pipeline = scenarios.write_config(snapshot={"chunk_rows": 50, "rows_per_second": 4000}).start()
    pipeline.wait_for_log("reading mysql")
    churn_count = 0

    def churn_and_check_loaded():
        nonlocal churn_count
        scenarios.churn(30)
        churn_count += 1
        return all(route["state"] == "flowing" for route in pipeline.get_status()["routes"])

    pipeline.wait_until(churn_and_check_loaded)
    assert churn_count > 2
    pipeline.stop()
    pipeline.run_once()
    scenarios.assert_targets_equal_results()


def test_targets_equal_results_after_repeated_kills(scenarios):
    pipeline = scenarios.write_config(snapshot={"chunk_rows": 100})
    source_database = scenarios.source_database
    source_database("""CREATE TRIGGER record_visit AFTER UPDATE ON outlet FOR EACH ROW
        REPLACE INTO author_reading VALUES (ABS(NEW.id), CONCAT('u', NEW.visits), NEW.id, NULL, NEW.visits, 0)""")
    kill_during_churn(
        pipeline, source_database, OUTLET_COUNT, kill_count=5, seed=3, max_uptime_seconds=1, update_dimensions=True
    )
    pipeline.run_once()
    scenarios.assert_targets_equal_results()


def test_example_query_runs_on_json_lines_of_the_same_events(source_database, search, unique_name, create_pipeline):
    load_outlets(source_database, OUTLET_COUNT)
    [route] = yaml.safe_load((ROOT / "examples/outlets-sql/pipeline.yaml").read_text())["routes"]
    publisher = create_pipeline("publisher").write_config(mysql(source_database), JSONL_SINK, "*")
    source = {"type": "jsonl", "path": "../publisher/events.jsonl", "key": OUTLET_TABLE_KEYS}
    consumer = create_pipeline("consumer").write_config(
        source, elasticsearch(search), {"query": route["query"], "target": unique_name}
    )
    for change in ("DO 0", f"CALL churn_outlets({OUTLET_COUNT}, 2000, 1, TRUE)"):
        source_database(change)
        publisher.run_once()
        consumer.run_once()
        assert find_document_differences(source_database, "expected_joined", search, unique_name) == []
