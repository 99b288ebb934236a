"""Under torchrun, a job goes on from its last checkpoint, on the nodes that are left."""

import re
import threading
from datetime import timedelta

import launch
import pytest
import sites
import torch.distributed as dist

from hvd_sparse import StallError
from hvd_sparse.transport.stores import unused_part

EXAMPLE = launch.TESTS.parent / "examples/fault_tolerant.py"


def test_a_frozen_node_is_named_and_a_killed_save_is_passed_over(tmp_path):
    with sites.started(tmp_path, 3, "restart", min_nodes=2, save_every=20) as site:
        site.tell("pause", 0.02)
        site.start(0, 1, 2)
        site.await_sync(3)
        site.wait_until(lambda: any(tmp_path.glob("checkpoints/step-*")))
        struck_at = site.strike_in("save", 0, "freeze")
        saved = max(int(path.name[5:]) for path in tmp_path.glob("checkpoints/step-*"))
        site.await_sync(2, struck_at)
        starts = site.events("start", since=struck_at)
        assert {(event["step"], event["ranks"]) for event in starts} == {(saved, 2)}
        for node in (1, 2):
            named = r"rank 0 is dead, frozen or cut off. No heartbeat has come from 10.77.0.1 "
            assert re.search(named, site.jobs[node][-1].output()), site.output()
        site.strike(0, "kill")
        site.mend(0, "kill")
        site.await_sync(3)
        assert len({event["weights"] for event in site.finish(30)}) == 1
        assert not any(tmp_path.glob("checkpoints/partial-*"))


@pytest.mark.extra
@pytest.mark.parametrize(
    ("way", "options"), [("restart", "--fsdp"), ("lighthouse", "--local-steps=4")]
)
def test_the_example_survives_a_lost_node(way, options, tmp_path):
    root = tmp_path / "checkpoints"
    command = [EXAMPLE, EXAMPLE, "--checkpoints", root, "--steps=300", "--save-every=20", options]
    with sites.started(tmp_path, 2, way) as site:
        for node in (0, 1):
            if way == "restart":
                site.torchrun(node, command)
            else:
                torchrun = launch.launcher_command("torchrun", 1)[2:]
                site.run(
                    node, [*torchrun, *launch.python(), *command, "--lighthouse", site.endpoint]
                )
        both = "on 2 ranks" if way == "restart" else "Nodes in the job: 2"
        site.wait_until(lambda: both in site.output() and any(root.glob("step-*")))
        site.strike(0, "kill")
        site.await_end([1])
        output = site.jobs[1][-1].output()
        assert ("resuming after step" if way == "restart" else " left. Nodes") in output
        assert float(re.search("step 300: loss (.*)", output)[1]) < 2.5  # Chance is 5.5.
        assert sorted(path.name for path in root.iterdir()) == ["step-000000280", "step-000000300"]


def test_an_attempt_sees_no_key_of_an_earlier_one():
    store, patience = dist.HashStore(), timedelta(seconds=30)

    def attempt(size):
        parts = {}

        def join(rank):
            parts[rank] = unused_part(store, rank, size, patience)

        threads = [threading.Thread(target=join, args=[rank]) for rank in reversed(range(size))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [parts[rank].add("arrivals", 1) for rank in range(size)]

    assert attempt(3) == [1, 2, 3]
    for lonely_rank in (0, 1):
        with pytest.raises(StallError, match="for the other ranks to start"):
            unused_part(store, lonely_rank, 2, timedelta(seconds=0.1))
    assert attempt(2) == [1, 2]
