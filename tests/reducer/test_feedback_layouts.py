"""Resumes over many layouts of ranks, in one process. Each letter is a rank, and names its host."""

from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inprocess import on_ranks
from trainee import SPECS, Ledger, Trainee, assert_same_sum, drain

LOSSY = st.sampled_from(["topk:0.02", "topk:0.3", "quant:2", "quant:8"])
HOSTS = st.text("abc", min_size=2, max_size=5)
ANY_HOSTS = st.text("abc", min_size=1, max_size=5)
NAMES = st.text(max_size=8) | st.sampled_from(["a/0/b", "owner/0/w", "__metadata__", "line\nbreak"])
SHAPES = st.builds(
    lambda names, shapes: dict(zip(names, shapes, strict=False)),
    st.lists(NAMES, min_size=3, max_size=3, unique=True),
    st.lists(
        st.tuples(st.integers(64, 150), st.integers(64, 150)) | st.sampled_from([(), (7,), (3, 5)]),
        min_size=1,
        max_size=3,
    ),
)


@pytest.mark.parametrize(
    ("spec", "hosts", "warmup_steps"),
    [
        *product(["topk:0.05"], ["a", "ab", "abcd", "ababccc", "aab"], [2, 6]),
        *product(SPECS, ["aabbcc"], [2]),
    ],
)
def test_a_resume_is_exact(tmp_path, spec, hosts, warmup_steps):
    def uninterrupted(transport):
        trainee = Trainee(transport=transport, compression=spec, warmup_steps=warmup_steps)
        trainee.train(range(4))
        trainee.optimizer.save_feedback(tmp_path)
        if transport.rank == 0:
            trainee.save_state(tmp_path / "state.pt")
        trainee.train(range(4, 9))
        return trainee.digest()

    def resumed(transport):
        trainee = Trainee(transport=transport, compression=spec, warmup_steps=warmup_steps, seed=1)
        trainee.load_state(tmp_path / "state.pt")
        trainee.optimizer.load_feedback(tmp_path)
        trainee.train(range(4, 9))
        return trainee.digest()

    [expected] = set(on_ranks(uninterrupted, hosts))
    # The native op saved, and for some layouts the slower portable path carries on.
    assert set(on_ranks(resumed, hosts, native=hosts not in ("ab", "aab"))) == {expected}


@settings(max_examples=15, deadline=None)
@given(shapes=SHAPES, spec=LOSSY, hosts=HOSTS, steps=st.integers(0, 3))
def test_any_parameters_resume_exactly(tmp_path_factory, shapes, spec, hosts, steps):
    folder = tmp_path_factory.mktemp("save")

    def run(transport):
        whole, second_half = Ledger(shapes, transport, spec), Ledger(shapes, transport, spec)
        whole.feed(transport.rank, transport.size, range(steps))
        whole.optimizer.save_feedback(folder)
        second_half.optimizer.load_feedback(folder)
        for name, weight in whole.weights.items():
            second_half.weights[name].data.copy_(weight)
        for ledger in (whole, second_half):
            ledger.feed(transport.rank, transport.size, range(steps, steps + 2))
        torch.testing.assert_close(second_half.weights, whole.weights, rtol=0, atol=0)

    on_ranks(run, hosts)


@settings(max_examples=15, deadline=None)
@given(
    shapes=SHAPES,
    jobs=st.lists(st.tuples(ANY_HOSTS, LOSSY, st.integers(0, 2)), min_size=1, max_size=3),
    last=HOSTS,
)
def test_the_undelivered_sum_outlives_any_series_of_jobs(tmp_path_factory, shapes, jobs, last):
    """A job of no steps saves again what it has loaded."""
    folder = tmp_path_factory.mktemp("save")
    owed = {name: torch.zeros(shape) for name, shape in shapes.items()}
    for index, (hosts, spec, steps) in enumerate(jobs):

        def run(transport, index=index, spec=spec, steps=steps):
            ledger = Ledger(shapes, transport, spec)
            if index:
                ledger.optimizer.load_feedback(folder)
            fed = ledger.feed(transport.rank, transport.size, range(3 * index, 3 * index + steps))
            ledger.optimizer.save_feedback(folder)
            return ledger.owed(fed)

        more = on_ranks(run, hosts)[0]
        owed = {name: owed[name] + more[name] for name in owed}
    for delivered in on_ranks(lambda transport: drain(shapes, transport, folder), last):
        assert_same_sum(delivered, owed)


def test_one_rank_alone_gets_the_undelivered_sum_once(tmp_path):
    shapes = {"w": (100, 100)}

    def save(transport):
        ledger = Ledger(shapes, transport)
        fed = ledger.feed(transport.rank, transport.size, range(3))
        ledger.optimizer.save_feedback(tmp_path)
        return ledger.owed(fed)

    def resume(transport):
        ledger = Ledger(shapes, transport)
        ledger.optimizer.load_feedback(tmp_path)
        for _ in range(2):
            ledger.step({"w": 0.0})
        return ledger.delivered()

    owed = on_ranks(save, "abc")[0]
    assert_same_sum(on_ranks(resume, "a")[0], owed)
