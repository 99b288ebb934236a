"""`hvd-sparse bench scaling`, and the names of methods."""

import json
from dataclasses import replace

import pytest

from hvd_sparse import cli
from hvd_sparse.bench import options
from hvd_sparse.bench.cost_model import CYCLE_S, EFFICIENCY, Job

# A dense step sends a gigabit, and a compressed one an eighth of that.
JOB = Job(1e9 / 32, 1.0, 0.1, 1 / 8, latency_s=0, buckets=1, ranks=2, gbit_per_s=0.1 / EFFICIENCY)


def test_variants_are_read_as_typed():
    assert options.method(" Balanced + STALE") == "balanced+stale"
    assert options.method("topk:1e+0+sparse+stale") == "topk:1.0+stale+sparse"


def test_the_model_adds_what_the_backward_pass_does_not_hide():
    assert JOB.dense_step_s() == pytest.approx(1 + 10 + CYCLE_S - 0.5)
    assert JOB.compressed_step_s() == pytest.approx(1 + 0.1 + 10 / 8 + CYCLE_S - 0.5)


@pytest.mark.parametrize(
    ("changes", "round_trips"),
    [
        ({}, 0.5 + 0.5),
        ({"sums": 2}, 0.5 + 2 * 0.5),
        # With 4 ranks, one phase costs a further 1.5 payloads, of which 250 kB take 20 ms.
        ({"ranks": 4, "parameters": 10 * 2 * 166_000}, 0.5 + 0.5),
        ({"ranks": 4, "parameters": 10 * 2 * 167_000}, 0.5 + 2 * 0.5),
        ({"round_trip_s": 0.0039}, 2.8 + 10 * 1.7),
        ({"round_trip_s": 0.0039, "ranks": 4}, 5.2 + 10 * (3.5 + 3.4)),
        ({"ranks": 128}, 17.2 + 10 * (8.5 + 11.9)),
    ],
)
def test_the_model_counts_serial_round_trips(changes, round_trips):
    job = replace(JOB, **{"buckets": 10, "round_trip_s": 0.04, **changes})
    assert job.compressed_round_trips() == pytest.approx(round_trips)


@pytest.mark.parametrize(
    ("compute_s", "round_trip_s", "waited_s"),
    [(1.0, 0.04, 0.02), (0.0, 0.04, 0.04), (0.0, 0.002, 10 * CYCLE_S + 19.8 * 0.002)],
)
def test_a_step_waits_for_the_round_trips_that_nothing_hides(compute_s, round_trip_s, waited_s):
    job = replace(JOB, parameters=0, buckets=10, compute_s=compute_s, round_trip_s=round_trip_s)
    assert job.compressed_step_s() == pytest.approx(compute_s + job.codec_s + waited_s)


def test_the_table_takes_a_round_trip(capsys):
    assert cli.main(["bench", "scaling", "--rtt-ms", "40", "--compression", "extreme"]) == 0
    assert "no speed 10.0 1.5" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("ranks", [2, 16, 1024])
def test_at_the_break_even_speed_both_take_as_long(ranks):
    job = replace(JOB, ranks=ranks, latency_s=1e-5)
    even = replace(job, gbit_per_s=job.break_even_gbit_per_s())
    assert even.dense_step_s() == pytest.approx(even.compressed_step_s())


def test_the_table_is_labelled_and_can_be_held_against_a_run(tmp_path, capsys):
    assert cli.main(["bench", "scaling"]) == 0
    assert "A model, not a measurement" in capsys.readouterr().out
    times = {options.BASELINE: {"seconds": 1}, "horovod": {"seconds": 21}}
    path = tmp_path / "run.json"
    path.write_text(json.dumps({"parameters": JOB.parameters, "ranks": 2, "methods": times}))
    words = ["bench", "scaling", "--gbit", str(JOB.gbit_per_s), "--check", str(path)]
    assert cli.main(words) == 0
    assert "-50%" in capsys.readouterr().out
    path.write_text("[]")
    assert cli.main(words) == 1
    assert "Give --check what `bench step --json` wrote" in capsys.readouterr().err
