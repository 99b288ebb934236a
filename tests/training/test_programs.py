"""Generated training programs hold our promises on real ranks, under every front end.

The same programs run every time. For a longer search, multiply their number, and pick a seed:

    HVD_SPARSE_TEST_PROGRAMS=20 HVD_SPARSE_TEST_SEED=7 pytest tests/training/test_programs.py
"""

import contextlib
import math
import os
import zlib
from dataclasses import replace

import numpy as np
import pytest
from programs import rewrites, turns
from programs.bad_runs import bad_runs, drained
from programs.front_ends import FRONT_ENDS
from programs.generator import LOSSLESS, PRESETS, programs
from programs.job import Ranks
from programs.model import CLIPPED_NORM
from programs.operations import Evaluate, Flush, Program, Step
from programs.reference import LocalReference, Reference
from programs.search import find_failure

EFFORT = float(os.environ.get("HVD_SPARSE_TEST_PROGRAMS", "1"))
SEED = os.environ.get("HVD_SPARSE_TEST_SEED", "")

pytestmark = pytest.mark.timeout(600 * max(EFFORT, 1))
with_and_without_staleness = pytest.mark.parametrize("staleness", [0, 1])
with_staleness_and_extra_without = pytest.mark.parametrize(
    "staleness", [pytest.param(0, marks=pytest.mark.extra), 1]
)


@pytest.fixture(scope="module", params=FRONT_ENDS)
def ranks(request):
    ranks = Ranks(FRONT_ENDS[request.param])
    ranks.run(Program())  # if they cannot start, there is nothing to shrink
    yield ranks
    ranks.close()


@pytest.fixture(scope="module")
def stock_ddp():
    """Gives the snapshots of a program that runs without us."""
    with contextlib.closing(Ranks(FRONT_ENDS["ddp"])) as ranks:
        yield lambda program: run_on_replicas(ranks, replace(program, compression=None))


@pytest.fixture
def search(request):
    """Runs a check on some rounds of programs, which differ from test to test."""

    def search(strategy, check, rounds):
        for index in range(math.ceil(rounds * EFFORT)):
            seed = zlib.crc32(f"{request.node.name} {SEED} {index}".encode())
            if failure := find_failure(strategy, check, seed):
                pytest.fail(failure, pytrace=False)

    return search


def assert_same(snapshot, expected, complaint, tolerance=0.0):
    for name, values in snapshot.items():
        gap = np.abs(values - expected[name]).max()
        is_same = gap <= tolerance if tolerance else values.tobytes() == expected[name].tobytes()
        if not np.isfinite(values).all():
            raise AssertionError(f"{complaint}: {name} holds inf or NaN")
        if not is_same:
            raise AssertionError(f"{complaint}: {name} is off by {gap:.3g}")


def assert_same_throughout(program, snapshots, expected, complaint, tolerance=0.0):
    for index, operation in enumerate(program.operations):
        where = f"After operations[{index}], a {type(operation).__name__}, {complaint}"
        assert_same(snapshots[index], expected[index], where, tolerance)


def run_on_replicas(ranks, program):
    """Returns the snapshots, which must be the same on all ranks."""
    first, *others = ranks.run(program)
    for other in others:
        assert_same_throughout(program, other, first, "the replicas differ")
    return first


@with_and_without_staleness
def test_none_equals_a_single_process(ranks, search, staleness):
    def check(program):
        expected = Reference(program, front_end).run()
        snapshots = run_on_replicas(ranks, program)
        assert_same_throughout(program, snapshots, expected, "the reference differs", 2e-5)

    front_end = ranks.front_end.with_known_delays() if staleness else ranks.front_end
    search(programs(front_end, LOSSLESS, staleness), check, rounds=2)


@with_and_without_staleness
@pytest.mark.extra  # the other properties compare the replicas too
@pytest.mark.parametrize("preset", PRESETS)
def test_replicas_are_identical(ranks, search, staleness, preset):
    def check(program):
        run_on_replicas(ranks, program)

    search(programs(ranks.front_end, [preset], staleness), check, rounds=1)


@with_and_without_staleness
def test_nothing_is_lost(ranks, search, staleness):
    """With a linear loss and plain SGD, it does not matter when a gradient arrives."""

    def check(program):
        expected = Reference(replace(program, staleness=0), ranks.front_end).run()[-1]
        last = run_on_replicas(ranks, program)[-1]
        assert_same(last, expected, "The weights are not the sum of the gradients", 2e-5)

    plain = {"optimizer": "sgd", "linear_loss": True, "momentum": "keep"}
    strategy = programs(ranks.front_end, PRESETS, staleness, **plain)
    search(strategy.map(rewrites.conserving), check, rounds=1)


@with_staleness_and_extra_without
def test_a_resumed_run_equals_an_unbroken_one(ranks, search, staleness):
    def check(program):
        resumed = run_on_replicas(ranks, program)[-1]
        unbroken = run_on_replicas(ranks, rewrites.unbroken(program))[-1]
        assert_same(resumed, unbroken, "A run with no Resume and no RollBack ends elsewhere")

    search(programs(ranks.front_end, PRESETS, staleness, interrupted=True), check, rounds=1)


def test_none_equals_stock_ddp_in_a_run_that_goes_badly(ranks, search, stock_ddp):
    def check(program):
        found = run_on_replicas(ranks, program)
        assert_same_throughout(program, found, stock_ddp(program), "stock DDP differs", 2e-5)

    search(bad_runs(["none"]), check, rounds=1)


@pytest.mark.parametrize("clips", [False, True])
def test_what_a_script_removes_never_reaches_the_weights(ranks, search, stock_ddp, clips):
    """Clipping goes by the norm of what has arrived, so it leaves one clipped step of doubt."""

    def check(program):
        clipped = sum(getattr(part, "ending", "") == "clip" for part in program.operations)
        tolerance = 5e-5 + clipped * 0.1 * CLIPPED_NORM  # a spike would move a weight by 400
        last = run_on_replicas(ranks, program)[-1]
        assert_same(last, stock_ddp(program)[-1], "Stock DDP ends elsewhere", tolerance)

    strategy = bad_runs(PRESETS, clips=clips, optimizer="sgd", linear_loss=True)
    search(strategy.map(drained), check, rounds=1)


@with_staleness_and_extra_without
def test_a_run_that_goes_badly_resumes_exactly(ranks, search, staleness):
    def check(program):
        resumed = run_on_replicas(ranks, program)[-1]
        unbroken = run_on_replicas(ranks, rewrites.unbroken(program))[-1]
        assert_same(resumed, unbroken, "A run with no Resume ends elsewhere")

    # With staleness, the inf would arrive in a step that does not mend it.
    fixed = {"staleness": 1, "scales_loss": True} if staleness else {}
    search(bad_runs(PRESETS, interrupted=True, momentum="auto", **fixed), check, rounds=1)


@with_and_without_staleness
def test_optimizers_that_take_turns_get_their_own_gradients_and_no_others(ranks, search, staleness):
    def check(program):
        (first,), (second,) = ranks.run(program)
        assert_same(first, second, "The replicas differ")
        assert_same(first, turns.expected(program), "The players' own turns give otherwise", 2e-5)

    search(turns.turns(ranks.front_end, PRESETS, staleness), check, rounds=2)


def may_skip(operation):
    return isinstance(operation, Step) and (
        operation.ending == "skip" or {operation.guard_trips_on, operation.overflow_on} != {None}
    )


def settled(program):
    """Yields the indices of the operations after which no sync can be waiting for a node."""
    is_settled = True
    for index, operation in enumerate(program.operations):
        if isinstance(operation, Step):  # a large gradient might be skipped, if the script sees it
            is_settled = not may_skip(operation) and operation.ending == "step"
        is_settled |= isinstance(operation, Flush | Evaluate)
        if is_settled:
            yield index


def assert_equals_local_sgd(ranks, program, compared):
    expected = LocalReference(program, ranks.front_end).run()
    for own, reference in zip(ranks.run(program), expected, strict=True):
        for index in compared:
            assert_same(own[index], reference[index], f"After operations[{index}]", 2e-5)


def test_local_steps_with_none_equal_local_sgd(ranks, search):
    def check(program):
        # A sync that follows a skipped step may come only once the next gradient is computed.
        if any(map(may_skip, program.operations)):
            program = replace(program, linear_loss=True)
        assert_equals_local_sgd(ranks, program, settled(program))

    search(programs(ranks.front_end, LOSSLESS, 0, local_steps=3, momentum="keep"), check, rounds=1)


@with_and_without_staleness
def test_local_steps_lose_nothing(ranks, search, staleness):
    plain = {"optimizer": "sgd", "linear_loss": True, "momentum": "keep", "local_steps": 2}
    strategy = programs(ranks.front_end, PRESETS, staleness, **plain).map(rewrites.conserving)
    search(strategy, lambda program: assert_equals_local_sgd(ranks, program, [-1]), rounds=1)


@with_and_without_staleness
def test_local_steps_resume_exactly_and_a_flush_makes_the_replicas_identical(
    ranks, search, staleness
):
    def check(program):
        first, second = resumed = ranks.run(program)
        for operation, one, other in zip(program.operations, first, second, strict=True):
            if isinstance(operation, Flush | Evaluate):
                assert_same(one, other | {"loss scale": one["loss scale"]}, "The replicas differ")
        for own, unbroken in zip(resumed, ranks.run(rewrites.unbroken(program)), strict=True):
            assert_same(own[-1], unbroken[-1], "With no Resume and no RollBack it ends elsewhere")

    search(
        programs(ranks.front_end, PRESETS, staleness, interrupted=True, local_steps=3),
        check,
        rounds=1,
    )


@with_and_without_staleness
@pytest.mark.extra
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_over_a_long_link(search, staleness, front_end, monkeypatch):
    monkeypatch.setenv("HVD_SPARSE_LINK", "40ms,100mbit")
    with contextlib.closing(Ranks(FRONT_ENDS[front_end])) as ranks:
        test_a_resumed_run_equals_an_unbroken_one(ranks, search, staleness)
