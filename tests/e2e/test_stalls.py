"""A looping plugin or an unresponsive server delays only the routes that use it."""

import json
import os
import shutil
import threading

import pytest
from devkit.build import EMBEDDED_PLUGIN_DIRECTORY
from harness import JSONL_SINK, insert_rows, mysql, select_rows
from proxies import MysqlProxy
from test_state import build_counting_route, has_exact_counts

SCHEMA_SQL = """
    CREATE TABLE t (k INT PRIMARY KEY, g INT, act TEXT);
    CREATE TABLE u (k INT PRIMARY KEY);
    INSERT INTO t VALUES (0, 0, '');
    INSERT INTO u VALUES (0)
"""
# Each stall in this module lasts for minutes, or until the test ends it.
TIMEOUT_SECONDS = 15


class UnresponsiveMysqlProxy(MysqlProxy):
    """Accepts connections, and sends nothing on them until `is_responsive` is set."""

    def __init__(self, session):
        super().__init__(session)
        self.has_connection = threading.Event()
        self.is_responsive = threading.Event()

    def finish_request(self, client, address):
        self.has_connection.set()
        self.is_responsive.wait(300)
        super().finish_request(client, address)


def assert_other_route_delivers(pipeline, source_database, target_database):
    """Inserts two rows into `u`. The second is written after the first is delivered, so it is in a later batch."""
    for _ in range(2):
        source_database("INSERT INTO u SELECT MAX(k) + 1 FROM u")
        pipeline.wait_until_copied(source_database, target_database, "u", TIMEOUT_SECONDS)


@pytest.fixture
def looping_pipeline(source_database, target_database, pipeline):
    """A running pipeline whose route for `t` has 100 rows that each loop until the default `plugin_time` of 2 s."""
    source_database(SCHEMA_SQL)
    route = {"table": "t", "transforms": [pipeline.install_probe_plugin()]}
    pipeline.write_config(mysql(source_database), mysql(target_database), route, "u").start().wait_until_idle()
    insert_rows(source_database, "t", 100, "i, 0, 'spin'")
    return pipeline


def wait_for_plugin_timeout(pipeline):
    pipeline.wait_until(lambda: pipeline.get_status()["routes"][0]["parked"], TIMEOUT_SECONDS)


def install_fixed_plugin(pipeline):
    """Replaces the probe plugin's file with the `fields` plugin, which changes nothing without settings."""
    shutil.copy(EMBEDDED_PLUGIN_DIRECTORY / "fields.wasm", pipeline.directory / "probe.wasm")


def test_looping_plugin_is_reported_as_lag_and_does_not_block_other_route(
    source_database, target_database, looping_pipeline
):
    assert_other_route_delivers(looping_pipeline, source_database, target_database)
    # The other route is up to date, so the lag is that of the rows that wait for the plugin.
    looping_pipeline.wait_until(lambda: looping_pipeline.get_status()["lag_seconds"] > 1, TIMEOUT_SECONDS)
    assert looping_pipeline.get_status()["routes"][0]["parked"] < 100


def test_looping_plugin_does_not_block_its_reload(source_database, target_database, looping_pipeline):
    wait_for_plugin_timeout(looping_pipeline)
    install_fixed_plugin(looping_pipeline)
    # The timeout includes the compilation of the new plugin.
    looping_pipeline.wait_until_copied(source_database, target_database, "t", 2 * TIMEOUT_SECONDS)


def test_looping_plugin_does_not_block_sigterm(source_database, target_database, looping_pipeline):
    wait_for_plugin_timeout(looping_pipeline)
    looping_pipeline.process.terminate()
    assert looping_pipeline.process.wait(TIMEOUT_SECONDS) == 0
    install_fixed_plugin(looping_pipeline)
    looping_pipeline.run_once()
    assert select_rows(target_database, columns="k, g, act") == select_rows(source_database)


def test_unresponsive_mysql_sink_does_not_block_other_sink(source_database, target_database, pipeline):
    source_database(SCHEMA_SQL)
    with UnresponsiveMysqlProxy(target_database) as proxy:
        sinks = {"out": mysql(target_database), "unresponsive": mysql(proxy, timeout="5m")}
        pipeline.write_config(mysql(source_database), None, "u", {"table": "t*", "sink": "unresponsive"}, sinks=sinks)
        # The first run checks the sinks, so it requires a response.
        proxy.is_responsive.set()
        pipeline.run_once()
        proxy.is_responsive.clear()
        proxy.has_connection.clear()

        # The key of a new target table depends on a response from the sink.
        source_database("CREATE TABLE t_new LIKE t; INSERT INTO t_new VALUES (1, 0, ''); UPDATE t SET g = 1")
        pipeline.start().wait_until(proxy.has_connection.is_set)
        assert_other_route_delivers(pipeline, source_database, target_database)
        assert select_rows(target_database, "t_new") is None

        proxy.is_responsive.set()
        for table in ("t", "t_new"):
            pipeline.wait_until_copied(source_database, target_database, table)


def test_unread_fifo_blocks_neither_other_sink_nor_sigterm(source_database, target_database, pipeline):
    source_database(SCHEMA_SQL)
    insert_rows(source_database, "t", 2000, "i + 1, 0, ''")
    fifo_path = pipeline.directory / JSONL_SINK["path"]
    os.mkfifo(fifo_path)
    sinks = {"out": mysql(target_database), "events": JSONL_SINK}
    pipeline.write_config(mysql(source_database), None, "u", {"table": "t", "sink": "events"}, sinks=sinks).start()
    # The FIFO has no reader at first, and then a reader that stops after one line.
    assert_other_route_delivers(pipeline, source_database, target_database)
    with open(fifo_path) as fifo:
        lines = [fifo.readline()]
        pipeline.wait_until(lambda: not pipeline.get_status()["refreshes"])
        source_database("DELETE FROM u")
        pipeline.wait_until_copied(source_database, target_database, "u", TIMEOUT_SECONDS)
        pipeline.stop()
        lines += fifo.readlines()

    # The queued events are also delivered if the path has become a regular file.
    fifo_path.unlink()
    pipeline.run_once()
    events = [*map(json.loads, lines), *pipeline.read_events()]
    assert len(lines) < 2000
    assert {event["after"]["k"] for event in events} == {k for (k,) in source_database("SELECT k FROM t")}


def test_redis_outage_does_not_block_stateless_route(source_database, target_database, redis, pipeline):
    source_database(SCHEMA_SQL)
    routes = [build_counting_route(pipeline), "u"]
    pipeline.write_config(
        mysql(source_database), mysql(target_database), *routes, state={"type": "redis", "url": redis.url}
    )
    pipeline.start().wait_until_idle()
    redis.client.save()
    redis.kill()
    insert_rows(source_database, "t", 10, "i, i % 3, ''")
    assert_other_route_delivers(pipeline, source_database, target_database)

    redis.start()
    pipeline.wait_until(lambda: has_exact_counts(source_database, target_database))
