"""With `lighthouse=`, the survivors go on, and a node that returns is healed."""

import time

import pytest
import sites


@pytest.fixture
def site(request, tmp_path):
    with sites.started(tmp_path, 3, "lighthouse", **request.param) as site:
        site.tell("pause", 0.02)
        site.start(0, 1, 2)
        site.await_sync(3)
        yield site


def assert_ends_well(site):
    ends = site.finish(30)
    assert len(ends) == 3 * site.settings["ranks"]
    for shard in {event["shard"] for event in ends}:
        assert len({event["weights"] for event in ends if event["shard"] == shard}) == 1
    assert site.assert_identical_replicas() > 5


def assert_healed(site, node, since):
    """Its first sync with the others must give it all that the first of them has."""
    events = [event for event in site.events(since=since) if len(event["nodes"]) == 3]
    own = next(event for event in events if event["node"] == node and not event["is_provisional"])
    peers = [
        event
        for event in events
        if event["node"] != node and all(event[key] == own[key] for key in ("history", "shard"))
    ]
    assert own["residual"] == 0 < min(peer["residual"] for peer in peers)
    for key in ("step", "learning_rate", *sites.SHARED[:-1]):
        assert {str(peer[key]) for peer in peers} == {str(own[key])}, key
    assert own["optimizer"] in [peer["optimizer"] for peer in peers]


@pytest.mark.parametrize("site", [{"save_every": 20, "loads": False}], indirect=True)
def test_a_kill_a_freeze_and_a_cut_under_ddp(site):
    for node in range(3):
        assert all(end.startswith(f"10.77.0.{node + 1}:") for end in site.listeners(node))
    for node, fault, phase in [
        (0, "kill", "save"),
        (1, "freeze", "payload"),
        (0, "cut", "outer step"),
    ]:
        struck_at = site.strike_in(phase, node, fault)
        first = site.await_sync(2, struck_at)
        assert first["left"][-1].startswith(f"{site.host(node)}:")
        before = [e["step"] for e in site.events(node=first["node"]) if e["time"] < first["time"]]
        assert 0 <= first["step"] - before[-1] <= 4, "no step is taken twice, or left out"
        mended_at = time.time()
        site.mend(node, fault)
        site.await_sync(3, mended_at)
        time.sleep(1)
        assert_healed(site, node, mended_at)
    assert f"{site.host(0)}:" in site.events(node=2)[-1]["joined"][-1]
    assert " left. Nodes in the job: 2." in site.jobs[2][-1].output()
    assert_ends_well(site)


@pytest.mark.extra
@pytest.mark.parametrize("site", [{"ranks": 2, "fsdp": True}, {"ranks": 2}], indirect=True)
def test_nodes_of_two_ranks(site):
    site.await_sync(2, site.strike_in("encode", 0, "kill"))
    mended_at = time.time()
    site.mend(0, "kill")
    site.await_sync(3, mended_at)
    time.sleep(1)
    assert_healed(site, 0, mended_at)
    assert_ends_well(site)


@pytest.mark.extra
@pytest.mark.parametrize(
    "site", [{"variables": {"TORCHFT_QUORUM_TIMEOUT_SEC": "8"}}], indirect=True
)
def test_the_job_outlasts_its_lighthouse_and_a_wrong_node(site):
    site.strike(2, "kill")
    site.start(2, compression="safe")
    assert site.jobs[2][-1].wait(90) == 1
    assert "This node differs from the job" in site.jobs[2][-1].output()
    site.start(2)
    site.await_sync(3)
    site.strike(3, "kill")
    site.start_coordinator()
    site.await_sync(3)
    assert_ends_well(site)


def test_a_failed_sync_is_undone_whole(tmp_path):
    """Residuals or an outer state that a failed try had touched would change the final bits."""
    failures = {"encode": 13, "payload": 21, "outer step": 29}
    ends = []
    for name, settings in {"calm": {}, "failing": {"fails_after": failures}}.items():
        with sites.started(tmp_path / name, 2, "lighthouse", min_nodes=2) as site:
            site.tell("last-step", 50)
            site.start(0, 1, **settings)
            ends += site.await_end()
            assert site.jobs[0][-1].output().count("A failure after") == 3 * len(settings)
    assert len({event["weights"] for event in ends}) == 1


# Every sync is a save's, the script counts its steps in fours, and its method has changed.
UNUSUAL = {"local_steps": 1000, "save_every": 10, "unit": 4, "changes_method_at": 15}


@pytest.mark.extra
@pytest.mark.parametrize("site", [UNUSUAL], indirect=True)
def test_another_node_finishes_a_save_and_the_lost_one_rejoins_an_unusual_script(site):
    site.wait_until(lambda: site.events()[-1]["step"] > 30)
    struck_at = site.strike_in("rename", 0, "kill")
    saved = site.await_sync(2, struck_at)
    assert (site.folder / f"checkpoints/step-{4 * saved['step']:09}").is_dir()
    mended_at = time.time()
    site.mend(0, "kill")
    site.wait_until(lambda: any(e["residual"] for e in site.events(node=0, since=mended_at)))
    assert all(event["residual"] for event in site.events(node=1, since=struck_at))
    assert_ends_well(site)


@pytest.mark.extra
@pytest.mark.parametrize("site", [{}], indirect=True)
def test_a_new_node_that_reaches_only_the_lighthouse_does_not_stop_the_job(site):
    site.strike(0, "kill")
    site.await_sync(2)
    site.cut_from_peers(0)
    site.start(0)
    site.wait_until(
        lambda: site.jobs[1][-1].output().count("a meeting of the nodes failed") >= 2, 60
    )
    latest = site.events(node=1)[-1]["step"]
    site.wait_until(lambda: site.events(node=1)[-1]["step"] > latest + 20, 60)
