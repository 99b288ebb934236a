"""`hvd-sparse bench step` and `bench memory`, on small models."""

import json
from types import SimpleNamespace

import launch
import numpy as np
import pytest
import torch
from launch import ON_HOSTS, require_hosts

from hvd_sparse import cli
from hvd_sparse.bench import estimates, options, turns
from hvd_sparse.toolkit.job import SetupError
from hvd_sparse.toolkit.workloads import models

BENCH = ["-m", "hvd_sparse", "bench"]
SMALL = ["--layers", "1", "--width", "256", "--batch", "2", "--context", "16", "--steps", "3"]


def bench(launcher_command, arguments, tmp_path):
    path = tmp_path / "the results.json"
    done = launch.run([*launcher_command, *launch.python(), *BENCH, *arguments, "--json", path])
    assert done.returncode == 0, done.stdout
    return json.loads(path.read_text()), " ".join(done.stdout.split())


def test_every_method_exchanges_gradients_between_hosts(tmp_path):
    require_hosts()
    results, output = bench([ON_HOSTS, "--rate", "none"], ["step", *SMALL], tmp_path)
    rows = results["methods"]
    peers = [peer for peer in options.PEERS if peer not in options.LOCAL_PEERS]
    assert list(rows) == [options.BASELINE, *peers, "quant:4", "topk:0.01"]
    assert (results["ranks"], results["hosts"]) == (2, 2)
    for name, row in rows.items():
        assert row["replicas_agree"] == (name != options.BASELINE), name
        assert len(row["seconds_by_round"]) == 1  # Three steps make one run.
        assert f"{name} {1e3 * row['seconds']:.1f} {row['ratio']:.2f}" in output
    assert rows["ddp"]["last_loss"] == pytest.approx(rows["horovod"]["last_loss"], rel=1e-4)

    dense_bytes = 4 * results["parameters"]
    for name, least, most in [
        (options.BASELINE, 0, 0.05),
        ("horovod", 1, 1.1),
        ("ddp", 1, 1.1),
        ("horovod-fp16", 0.5, 0.6),
        ("ddp-fp16", 0.5, 0.6),
        ("quant:4", 0.125, 0.2),
        ("ddp-powersgd", 0.02, 0.1),
        ("torch-topk", 0.02, 0.07),
        ("topk:0.01", 0.005, 0.07),
    ]:
        assert least < rows[name]["wire_bytes"]["mean"] / dense_bytes < most, name


@pytest.mark.extra
def test_local_steps_are_timed_over_whole_periods(tmp_path):
    require_hosts()
    shares = {options.LOCAL_SGD: 1 / 4, "diloco+local4": 1 / 4, "ddp:safe+local4": 1 / 4 / 7.5}
    arguments = ["step", *SMALL, "--steps", "4", "--methods", *shares]
    results, _ = bench([ON_HOSTS, "--launcher", "torchrun", "--rate", "none"], arguments, tmp_path)
    for name, share in shares.items():
        row = results["methods"][name]
        assert row["replicas_agree"], name
        assert share < row["wire_bytes"]["mean"] / (4 * results["parameters"]) < 1.3 * share, name


@pytest.mark.extra
def test_round_trips_are_counted_on_a_long_link(tmp_path):
    require_hosts()
    arguments = ["step", "--round-trips", "--steps", "4", "--methods", "safe", "extreme"]
    results, output = bench([ON_HOSTS, "--rtt", "30ms"], arguments, tmp_path)
    assert 0.03 <= results["round_trip_s"] < 0.06
    for name, method in [("safe", "quant:4"), ("extreme", "lowrank")]:
        row = results["methods"][name]
        (ended_on,) = row["ended_on"]
        assert ended_on.startswith(method)
        assert row["round_trips"] == pytest.approx(row["seconds"] / results["round_trip_s"])
        assert row["round_trips"] > 0.4  # No sum is faster than one message.
        assert f"{1e3 * row['seconds']:.1f} {row['round_trips']:.2f}" in output


def test_a_run_counts_delayed_work_whole(monkeypatch):
    """A step computes for 1 s, and then waits for the 5 s exchange of the step before."""
    state = SimpleNamespace(now=0.0, arrival=0.0, sent=0)

    def step(batch):
        began = state.now
        state.now = max(began + 1, state.arrival)
        state.arrival = max(began + 0.5, state.arrival) + 5
        state.sent += 100
        return batch

    def flush():
        state.now = state.arrival

    monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=lambda: state.now))
    monkeypatch.setattr(turns.counters, "sent_bytes", lambda: state.sent)
    trainer = SimpleNamespace(step=step, flush=flush)
    job = SimpleNamespace(barrier=lambda: None)
    assert turns.time_run(job, "safe+stale", trainer, [1, 2], [3, 4, 5, 6]) == (5, 100, 6)


@pytest.mark.parametrize(("steps", "lengths"), [(3, [3]), (8, [4, 4]), (14, [5, 5, 4])])
def test_the_runs_hold_all_the_steps(steps, lengths):
    assert turns.run_lengths(steps, 4) == lengths


def test_round_trips_need_a_link():
    alone = SimpleNamespace(
        start_torch_distributed=lambda: None, gather=lambda value: [value], gather_hosts=list
    )
    with pytest.raises(SetupError, match="Launch on several hosts"):
        turns.measure(alone, SimpleNamespace(round_trips=True))


@pytest.mark.extra
def test_a_run_without_a_launcher_says_so(tmp_path):
    results, output = bench([], ["step", *SMALL], tmp_path)
    assert results["ranks"] == 1
    assert "one rank" in output


def test_a_fault_on_one_rank_stops_all_before_the_work(tmp_path):
    done = launch.run_ranks(
        "mpi", 2, [*launch.python(), *BENCH, "step", "--json", tmp_path / "missing" / "x.json"]
    )
    assert done.returncode == 1
    assert done.stdout.count("cannot write") == 1
    assert "Warming up" not in done.stdout
    assert "Traceback" not in done.stdout


@pytest.mark.extra
@pytest.mark.parametrize(
    ("method", "ranks", "least", "most"), [(options.BASELINE, 1, -0.1, 0.1), ("quant:4", 2, 4, 7.5)]
)
def test_memory_shows_the_residual_and_little_else(
    method, ranks, least, most, tmp_path, monkeypatch
):
    # With this, glibc returns freed blocks at once, and the figure no longer varies between runs.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    arguments = ["memory", "--method", method, "--steps", "3", "--layers", "2"]
    results, output = bench(launch.launcher_command("mpi", ranks), arguments, tmp_path)
    extra = results["extra_bytes_per_parameter"]["largest"]
    assert least < extra < most
    assert f"takes {extra:.2f} extra bytes" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "powersgd"], "ddp-powersgd"),
        (["--width", "100"], "a multiple of 32"),
        (["--round-trips", "--small-tensors"], "not allowed with"),
        (["--steps", "0"], "a positive whole number"),
        (["--steps", "8", "--minutes", "1"], "not allowed with"),
    ],
)
def test_bad_options_are_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", "step", *arguments])
    assert message in capsys.readouterr().err


def test_the_slowest_rank_is_compared_round_by_round():
    baseline = np.array([[1.0, 1.0, 4.0], [0.5, 2.0, 1.0]])
    seconds = np.array([[1.0, 8.0, 1.0], [3.0, 1.0, 4.0]])
    summary = estimates.summarize_times(seconds, baseline)
    assert (summary["seconds"], summary["ratio"]) == (4, 3)
    assert summary["ratio_interval"] is None


@pytest.mark.parametrize(("count", "ends"), [(5, None), (6, (1, 6)), (10, (2, 9)), (100, (40, 61))])
def test_the_interval_is_that_of_the_sign_tests_tables(count, ends):
    assert estimates.median_interval(range(count, 0, -1)) == ends


def run_until_enough(ratios, is_late=False):
    """The summary at which the benchmark would stop, on a machine whose speed drifts widely."""
    baseline = np.linspace(1, 3, len(ratios))[np.newaxis]
    for runs in range(1, len(ratios) + 1):
        base = baseline[:, :runs]
        rows = {
            options.BASELINE: estimates.summarize_times(base, base),
            "safe": estimates.summarize_times(base * ratios[:runs], base),
        }
        if estimates.is_enough(rows, is_late=is_late):
            return rows["safe"]
    pytest.fail("it never stopped")


def test_runs_go_on_until_the_interval_is_narrow_and_it_holds_the_true_ratio():
    noise = np.random.default_rng(0).normal(0, 0.08, (200, 200))
    found = [run_until_enough(1.3 * np.exp(runs))["ratio_interval"] for runs in noise]
    assert all(high - low <= 0.1 for low, high in found)
    assert np.mean([low <= 1.3 <= high for low, high in found]) > 0.9


def test_a_late_benchmark_stops_as_soon_as_it_has_an_interval():
    summary = run_until_enough(np.arange(1.0, 20), is_late=True)
    assert summary["ratio_interval"] == pytest.approx((1, 6))


def test_the_model_cannot_see_the_byte_that_it_predicts():
    block = models.Transformer(layers=1, width=64, context=8).blocks
    hidden = torch.randn(1, 8, 64, requires_grad=True)
    block(hidden)[0, 3].square().sum().backward()
    assert hidden.grad[0].any(dim=1).tolist() == [True] * 4 + [False] * 4
