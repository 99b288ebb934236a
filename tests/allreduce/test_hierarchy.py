"""Several ranks on a node: real ranks on two namespace hosts, all in one launch."""

import json
from collections import Counter

import hierarchy_job
import launch
import pytest
from hierarchy_job import FLAT, LAYOUTS, TRAFFIC_VALUES
from launch import ON_HOSTS, require_hosts


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    require_hosts()
    path = tmp_path_factory.mktemp("hierarchy") / "results.json"
    hosts = [ON_HOSTS, "--rate", "none", "--ranks-per-host", "4"]
    job = launch.run([*hosts, *launch.python(), hierarchy_job.__file__, path], timeout=400)
    assert job.returncode == 0, job.stdout
    return json.loads(path.read_text())


def on_the_link(ranks):
    """Each host's bytes, as its first rank counted them."""
    return sum({rank["host"]: rank["link_bytes"] for rank in reversed(ranks)}.values())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_invariants_hold_on_both_paths(results, layout):
    ranks = results[layout]
    sizes = Counter(rank["host"] for rank in ranks).values()
    assert layout.startswith("+".join(map(str, sizes)))
    for spec, most_owed in (("quant:4", 0.1), ("topk:0.1", 0.7)):
        runs = [rank[path][spec] for rank in ranks for path in ("native", "portable")]
        assert len({run["digest"] for run in runs}) == 1
        for run in runs:
            assert run["lost"] < 2e-5
            assert 0 < run["owed"] < most_owed
            assert run["overflow_clears"]


def test_one_rank_a_host_sends_its_payload(results):
    bits = 8 * on_the_link(results["1+1"]) / 2 / TRAFFIC_VALUES
    assert 4 < bits < 5


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "1+1"])
def test_more_ranks_on_a_host_put_no_more_bytes_on_the_link(results, layout):
    assert on_the_link(results[layout]) <= 1.1 * on_the_link(results["1+1"])


def test_without_the_hierarchy_they_do(results):
    assert on_the_link(results[FLAT]) > 2 * on_the_link(results["1+1"])
