"""State directories of every released format load without data loss. `--record-state` records the current format."""

import tarfile

import pytest
from devkit.oracle import find_document_differences
from devkit.process import find_free_port
from devkit.tools import ROOT
from harness import JSONL_SOURCE, elasticsearch, load_outlets

FIXTURE_DIRECTORY = ROOT / "tests/fixtures"


@pytest.fixture
def restore_released_states(request, pipeline):
    """Returns a generator function that extracts each state archive named `fixture_name`, yielding after each.

    With `--record-state`, `generate_state` runs first, and the resulting state directory is archived.
    """

    def restore_states(fixture_name, generate_state):
        if request.config.getoption("record_state"):
            generate_state()
            version = int((pipeline.state_directory / "FORMAT").read_text())
            with tarfile.open(FIXTURE_DIRECTORY / f"state-{version}-{fixture_name}.tar.xz", "x:xz") as archive:
                for file in pipeline.directory.glob("*.jsonl"):
                    archive.add(file, file.name)
                archive.add(pipeline.state_directory, f"state-{version}")
        archive_paths = sorted(FIXTURE_DIRECTORY.glob(f"state-*-{fixture_name}.tar.xz"))
        assert archive_paths
        for file in archive_paths:
            with tarfile.open(file) as archive:
                archive.extractall(pipeline.directory, filter="data")
            pipeline.state_directory = pipeline.directory / file.name.removesuffix(f"-{fixture_name}.tar.xz")
            yield

    return restore_states


def build_insert_event(table, **row):
    return {"op": "c", "source": {"table": table}, "after": row}


def test_released_state_restores_position_indexes_plugin_state_parked_rows_and_outbox(
    search, pipeline, restore_released_states
):
    index = "released-lines"
    source = {**JSONL_SOURCE, "key": "k"}
    transforms = [
        {"filter": {"where": {"n": {"ge": 0}}}},
        {"join": {"table": "u", "on": {"k": "g"}, "select": ["label"]}},
    ]
    baseline_transforms = [{"baseline": {"by": ["g"], "values": ["n"]}}]
    routes = [
        {"table": "t", "target": index, "transforms": transforms},
        {"table": "readings", "target": f"{index}-counted", "transforms": baseline_transforms},
    ]

    def generate_state():
        pipeline.append_lines(
            build_insert_event("u", k=1, label="old"),
            build_insert_event("t", k=1, g=1, n=1),
            build_insert_event("t", k=2, g=1, n=2, **{"": 1}),
        )
        pipeline.write_config(source, elasticsearch(search), *routes)
        pipeline.append_lines(build_insert_event("readings", k=1, g=1, n=10)).run_expecting_failure()
        pipeline.write_config(source, elasticsearch(search, url=f"http://127.0.0.1:{find_free_port()}"), *routes)
        pipeline.append_lines(build_insert_event("t", k=3, g=1, n=3)).start().wait_for_log("trying again")
        pipeline.wait_until(lambda: pipeline.get_status()["sinks"][0]["waiting"])
        pipeline.kill()

    for _ in restore_released_states("lines", generate_state):
        search("DELETE", f"/{index}*")
        pipeline.write_config(source, elasticsearch(search), *routes)
        assert "t (k=2)" in pipeline.run_command("parked").stdout
        pipeline.append_lines(
            build_insert_event("u", k=1, label="new"),
            build_insert_event("t", k=2, g=1, n=2),
            build_insert_event("readings", k=2, g=1, n=17),
        )
        pipeline.run_once()
        assert search.read_documents(index) == {str(k): {"k": k, "g": 1, "n": k, "label": "new"} for k in (1, 2, 3)}
        assert search.read_documents(f"{index}-counted")["1"]["n_increase"] == 7
    search("DELETE", f"/{index}*")


@pytest.mark.parametrize("example", ["joined", "scripted"])
def test_released_mysql_state_resyncs_from_new_server(
    dedicated_server, search, pipeline, restore_released_states, example
):
    index = f"released-{example}"

    def create_source():
        source_database = dedicated_server().create_database("released")
        load_outlets(source_database, 30)
        pipeline.use_example(f"outlets-{example}", MYSQL_URL=source_database.url, SEARCH_URL=search.url, TARGET=index)
        return source_database

    def generate_state():
        create_source()
        pipeline.run_once()

    for _ in restore_released_states(example, generate_state):
        search("DELETE", f"/{index}*")
        source_database = create_source()
        source_database("CALL churn_outlets(30, 200, 1, TRUE)")
        pipeline.resync()
        pipeline.run_once()
        view = "expected_joined" if example == "joined" else "expected_merged"
        assert find_document_differences(source_database, view, search, index, scripted=example == "scripted") == []
    search("DELETE", f"/{index}*")


def test_stale_mapping_is_rebuilt_on_first_start_after_upgrade(search, pipeline, restore_released_states):
    index = "released-stale"
    documents = [{"k": 1, "price": 20, "tags": ["wifi"]}, {"k": 2, "price": 20.75, "tags": []}]
    pipeline.write_config({**JSONL_SOURCE, "key": "k"}, elasticsearch(search), {"table": "t", "target": index})

    def generate_state():
        for document in documents:
            pipeline.append_lines(document).run_once()

    def delete_indexes():
        search("DELETE", f"/{index}*")

    for _ in restore_released_states("stale", generate_state):
        # Re-create the index as written by the release that used state format 2.
        delete_indexes()
        properties = {"k": {"type": "long"}, "price": {"type": "long"}, "tags": {"type": "object", "enabled": False}}
        search("PUT", f"/{index}", {"mappings": {"_meta": {"mapped_by": "rowmill"}, "properties": properties}})
        for document in documents:
            search("PUT", f"/{index}/_doc/{document['k']}", document)
        pipeline.run_once()
        assert search.sum_field(index, "price") == 40.75
        assert search.find_ids(index, {"match": {"tags": "wifi"}}) == {"1"}
    delete_indexes()
