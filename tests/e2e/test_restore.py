"""A target that is ahead of a restored state directory is detected and repaired."""

import shutil
import signal

import pytest
from harness import elasticsearch, mysql, select_rows

SCHEMA_SQL = """
    CREATE TABLE label (id INT PRIMARY KEY, name VARCHAR(20) NOT NULL);
    CREATE TABLE t (k INT PRIMARY KEY, label_id INT);
    INSERT INTO label VALUES (1, 'A'), (2, 'X');
    INSERT INTO t VALUES (1, 1), (2, 2), (3, 2), (4, 2)
"""
JOINED_ROWS = "(SELECT k, label_id, name FROM t JOIN label ON label.id = label_id) joined"
JOIN = {"join": {"table": "label", "on": {"id": "label_id"}, "select": ["name"]}}
JOINED_KEY = {"derive-key": {"columns": ["k", "name"]}}
JOINED_KEY_TABLE_SQL = "CREATE TABLE t (k INT, label_id INT, name VARCHAR(20), PRIMARY KEY (k, name))"
FOREIGN_DOCUMENT = {"k": 99, "name": "foreign"}
FOREIGN_ROW = (99, 0, "foreign")


def select_documents(source_database, id_expression="k"):
    rows = source_database(f"SELECT {id_expression}, k, label_id, name FROM {JOINED_ROWS}")
    return {str(document_id): {"k": k, "label_id": label_id, "name": name} for document_id, k, label_id, name in rows}


def restore_after_reverted_change(pipeline, source_database, read_target_names):
    """Backs up the state at the label name A, delivers the name B, restores the backup, and reverts the name to A."""
    backup_directory = pipeline.directory / "backup"
    pipeline.run_once()
    shutil.copytree(pipeline.state_directory, backup_directory, ignore=shutil.ignore_patterns("control.sock"))
    source_database("UPDATE label SET name = 'B' WHERE id = 1")
    pipeline.run_once()
    assert "B" in read_target_names() and "A" not in read_target_names()
    shutil.rmtree(pipeline.state_directory)
    backup_directory.rename(pipeline.state_directory)
    source_database("UPDATE label SET name = 'A' WHERE id = 1")


def restore_with_index(pipeline, source_database, search, index, *transforms):
    source_database(SCHEMA_SQL)
    route = {"table": "t", "target": index, "transforms": transforms}
    pipeline.write_config(mysql(source_database), elasticsearch(search), route)
    restore_after_reverted_change(
        pipeline, source_database, lambda: [document["name"] for document in search.read_documents(index).values()]
    )


def restore_with_table(pipeline, source_database, target_database, *transforms):
    source_database(SCHEMA_SQL)
    pipeline.write_config(mysql(source_database), mysql(target_database), {"table": "t", "transforms": transforms})
    restore_after_reverted_change(
        pipeline, source_database, lambda: [name for (name,) in target_database("SELECT name FROM t")]
    )


@pytest.mark.parametrize("with_resync", [False, True])
def test_restore_rewrites_reverted_document(source_database, search, unique_name, pipeline, with_resync):
    restore_with_index(pipeline, source_database, search, unique_name, JOIN)
    if with_resync:
        pipeline.resync()
    pipeline.run_once()
    assert search.read_documents(unique_name) == select_documents(source_database)


def test_restore_rewrites_reverted_row(source_database, target_database, pipeline):
    restore_with_table(pipeline, source_database, target_database, JOIN)
    pipeline.run_once()
    assert select_rows(target_database) == select_rows(source_database, JOINED_ROWS)


def test_restore_deletes_document_of_lost_run_and_keeps_foreign_document(
    source_database, search, unique_name, pipeline
):
    restore_with_index(pipeline, source_database, search, unique_name, JOIN, JOINED_KEY)
    search("PUT", f"/{unique_name}/_doc/foreign", FOREIGN_DOCUMENT)
    pipeline.run_once()
    expected = {**select_documents(source_database, "CONCAT(k, '_', name)"), "foreign": FOREIGN_DOCUMENT}
    assert search.read_documents(unique_name) == expected


def test_backup_of_running_pipeline_is_detected_after_clean_stop(source_database, search, unique_name, pipeline):
    def has_current_documents():
        return search.read_documents(unique_name) == select_documents(source_database, "CONCAT(k, '_', name)")

    source_database(SCHEMA_SQL)
    route = {"table": "t", "target": unique_name, "transforms": [JOIN, JOINED_KEY]}
    pipeline.write_config(mysql(source_database), elasticsearch(search), route).start().wait_until_idle()
    backup_directory = pipeline.directory / "backup"
    pipeline.process.send_signal(signal.SIGSTOP)
    shutil.copytree(pipeline.state_directory, backup_directory, ignore=shutil.ignore_patterns("control.sock"))
    pipeline.process.send_signal(signal.SIGCONT)
    source_database("UPDATE label SET name = 'B' WHERE id = 1")
    pipeline.wait_until(has_current_documents)
    pipeline.stop()

    shutil.rmtree(pipeline.state_directory)
    backup_directory.rename(pipeline.state_directory)
    source_database("UPDATE label SET name = 'C' WHERE id = 1")
    pipeline.run_once()
    assert "restored" in pipeline.log and has_current_documents()


def test_clean_stop_stores_the_last_run_token_in_many_targets(source_database, target_database, pipeline):
    for index in range(70):
        source_database(f"CREATE TABLE t{index} (k INT PRIMARY KEY); INSERT INTO t{index} VALUES (1)")
    pipeline.write_config(mysql(source_database), mysql(target_database), "t*").run_once()
    assert target_database("SELECT COUNT(*), COUNT(DISTINCT run_token) FROM _rowmill_runs") == [(70, 1)]


def test_unprovable_row_is_reported_until_verify_deletes_it(source_database, target_database, pipeline):
    target_database(JOINED_KEY_TABLE_SQL)
    restore_with_table(pipeline, source_database, target_database, JOIN, JOINED_KEY)
    expected = select_rows(source_database, JOINED_ROWS)
    for _ in range(2):
        assert "cannot prove" in pipeline.run_expecting_failure()
        assert set(select_rows(target_database)) == {*expected, (1, 1, "B")}

    pipeline.verify("--repair", "--delete-foreign")
    assert select_rows(target_database) == expected
    pipeline.run_once()
    assert pipeline.verify()[0] == 0


def test_unprovable_rows_are_reported_until_resync_confirms_them(source_database, target_database, pipeline):
    target_database(JOINED_KEY_TABLE_SQL)
    target_database("INSERT INTO t VALUES (%s, %s, %s)", *FOREIGN_ROW)
    restore_with_table(pipeline, source_database, target_database, JOIN, JOINED_KEY)
    assert "cannot prove" in pipeline.run_expecting_failure()

    pipeline.resync("--confirm")
    pipeline.run_once()
    assert set(select_rows(target_database)) == {*select_rows(source_database, JOINED_ROWS), (1, 1, "B"), FOREIGN_ROW}


def test_restart_and_kill_are_not_detected_as_restore(source_database, target_database, search, unique_name, pipeline):
    source_database(SCHEMA_SQL)
    routes = [
        {"table": "t", "sink": "search", "target": unique_name, "transforms": [JOIN]},
        {"table": "t", "sink": "copy", "transforms": [JOIN]},
    ]
    sinks = {"search": elasticsearch(search), "copy": mysql(target_database)}
    pipeline.write_config(mysql(source_database), None, *routes, sinks=sinks).run_once()
    # A false detection would report this row as unprovable, and would increase the versions of unchanged documents.
    target_database("INSERT INTO t VALUES (%s, %s, %s)", *FOREIGN_ROW)

    def read_unchanged_document_versions():
        return {hit["_id"]: hit["_version"] for hit in search.read_hits(unique_name) if hit["_id"] != "1"}

    def are_targets_current():
        expected_rows = {*select_rows(source_database, JOINED_ROWS), FOREIGN_ROW}
        is_index_current = search.read_documents(unique_name) == select_documents(source_database)
        return is_index_current and set(select_rows(target_database)) == expected_rows

    initial_versions = read_unchanged_document_versions()
    for name, end_process in [("B", pipeline.stop), ("C", pipeline.kill), ("D", pipeline.kill)]:
        source_database("UPDATE label SET name = %s WHERE id = 1", name)
        pipeline.start().wait_until(are_targets_current)
        end_process()
    pipeline.run_once()
    assert are_targets_current()
    assert read_unchanged_document_versions() == initial_versions
    assert "restored" not in pipeline.log
