"""Under torchrun, a job goes on from its last checkpoint, on the nodes that are left."""

import re

import launch
import pytest
import sites
import torch

import hvd_sparse.ddp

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


@pytest.mark.parametrize(("shares_store", "warns"), [("True", True), ("False", False)])
def test_a_launch_whose_restarts_may_hang_is_told(
    shares_store, warns, monkeypatch, caplog, tmp_path
):
    variables = {"TORCHELASTIC_MAX_RESTARTS": "3", "TORCHELASTIC_USE_AGENT_STORE": shares_store}
    for name, value in {**variables, "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    model = torch.nn.Linear(2, 2)
    exchange = hvd_sparse.ddp.compress(model, torch.optim.Adam(model.parameters()))
    exchange.save_checkpoint(tmp_path, 7)
    assert exchange.load_checkpoint(tmp_path) == 7
    assert ("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in caplog.text) == warns
