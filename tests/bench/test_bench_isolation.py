"""Horovod's thread does not run while a benchmark times a method that has no use for it."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import launch
import psutil
import pytest

WATCHED = Path(__file__).with_name("watched_bench.py")
STEP = "bench step --layers 1 --width 32 --batch 1 --context 8 --run-steps 1".split()  # noqa: SIM905


def watch(launcher, arguments, folder):
    """The output, and for each method the steps in which Horovod's threads ran and did not."""
    command = [*launch.python(), WATCHED, folder, *arguments]
    done = launch.run_ranks(launcher, 2, command)
    assert done.returncode == 0, done.stdout
    did_run = defaultdict(set)
    for notes in folder.glob("*.steps"):
        for method, threads, busy_ns in map(str.split, notes.read_text().splitlines()):
            assert int(threads) > 0
            did_run[method].add(int(busy_ns) > 0)
    return " ".join(done.stdout.split()), did_run


@pytest.mark.parametrize("launcher", ["mpi", pytest.param("gloo", marks=pytest.mark.extra)])
def test_a_step_is_timed_with_horovod_only_if_it_uses_horovod(launcher, tmp_path):
    path = tmp_path / "step.json"
    methods = ["safe", "DDP: Safe", "ddp:safe"]  # The last two are one.
    arguments = [*STEP, "--minutes", "1e-6", "--methods", *methods, "--json", path]
    output, did_run = watch(launcher, arguments, tmp_path)
    assert did_run == {"no-exchange": {False}, "ddp:safe": {False}, "safe": {True}}

    results = json.loads(path.read_text())
    assert (results["controller"], results["steps"]) == (launcher, 6)
    baseline, *rows = results["methods"].values()
    assert len(rows) == 2
    assert "Ranks share a host" in output
    for row in rows:
        assert row["replicas_agree"]
        assert row["wire_bytes"] is None
        pairs = zip(row["seconds_by_round"], baseline["seconds_by_round"], strict=True)
        low, *_, high = sorted(seconds / alone for seconds, alone in pairs)
        assert row["ratio_interval"] == pytest.approx([low, high])
        assert f"{row['ratio']:.2f} {low:.2f}-{high:.2f}" in output


@pytest.mark.extra
def test_a_race_reports_who_arrives_and_runs_horovod_only_for_its_methods(tmp_path):
    path, plot = tmp_path / "race.json", tmp_path / "race.png"
    arguments = ["bench", "race", "--steps", "2", "--stretches", "1", "--plot", plot]
    arguments += ["--methods", "none", "ddp:none", "topk:1e-9+sparse", "--json", path]
    output, did_run = watch("mpi", arguments, tmp_path)
    with_horovod = {name: {True} for name in ("horovod", "none", "topk:1e-09+sparse")}
    assert did_run == {**with_horovod, "ddp:none": {False}}

    results = json.loads(path.read_text())
    dense, same, under_ddp, starved = results["methods"].values()
    assert results["target"] == pytest.approx(1.02 * dense["curve"][-1][2])
    assert same["arrival"][::2] == pytest.approx(dense["arrival"][::2])
    assert under_ddp["arrival"][::2] == pytest.approx(dense["arrival"][::2])
    assert starved["arrival"] is None
    assert "topk:1e-09+sparse not in" in output
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_killed_rank_leaves_no_stopped_process_behind():
    command = [sys.executable, "-m", "hvd_sparse", *STEP, "--methods", "ddp", "--steps", "99999"]
    with launch.Job(command) as job:
        job.wait_until(lambda: "Round 1" in job.output(), timeout=120)
        (child,) = psutil.Process(job.process.pid).children()
        assert child.status() == "stopped"
        job.process.kill()
        job.wait_until(lambda: not child.is_running() or child.status() == "zombie", timeout=20)


def test_a_mistake_that_horovods_process_finds_is_shown_plainly():
    arguments = [*STEP, "--run-steps", "2", "--methods", "dgc:0.01+local2"]
    done = launch.run([*launch.python(), "-m", "hvd_sparse", *arguments])
    assert done.returncode == 1
    assert "hvd-sparse: error: " in done.stdout
    assert "Traceback" not in done.stdout
