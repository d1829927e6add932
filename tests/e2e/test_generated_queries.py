"""Random queries on random schemas, with the server's own result as the oracle. `./dev queries` runs more of them."""

import pytest
from devkit.queries import QUERIES_PER_BATCH, run_batch

QUERY_COUNT = 300
MAX_REFUSED_SHARE = 0.1

pytestmark = pytest.mark.servers("8.4")


@pytest.mark.parametrize("batch_index", range(QUERY_COUNT // QUERIES_PER_BATCH))
def test_targets_equal_server_results_after_load_and_changes(request, shared_servers, server_variant, batch_index):
    seed = request.config.getoption("seed") + batch_index
    report = run_batch(shared_servers(server_variant).port, seed, QUERIES_PER_BATCH)
    print(report.format_summary())
    if report.failures:
        pytest.fail("\n\n".join(report.failures), pytrace=False)
    assert report.refused_share <= MAX_REFUSED_SHARE
    assert report.match_count > 3 * QUERIES_PER_BATCH
