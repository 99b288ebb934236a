"""`hvd-sparse bench balance`. Its times are for people to read, and only its shares are judged."""

import json

import launch
import pytest


def test_the_slow_rank_ends_with_fewer_samples(tmp_path):
    path = tmp_path / "balance.json"
    bench = "-m hvd_sparse bench balance --steps 22 --batch 4 --sample-ms 0.1 --slowdown 150"
    ranks = launch.launcher_command("torchrun", 2)
    done = launch.run([*ranks, *launch.python(), *bench.split(), "--json", path], timeout=150)
    assert done.returncode == 0, done.stdout
    assert "emulated" in done.stdout
    results = json.loads(path.read_text())
    assert results["ideal_s"] == pytest.approx(8 / (1 / 1e-4 + 1 / 0.015))
    equal, balancing = results["samplers"].values()
    assert [step["shares"] for step in equal] == [[4, 4]] * 10
    assert [sum(step["shares"]) for step in balancing] == [8] * 22
    assert balancing[-1]["shares"][1] < 4
