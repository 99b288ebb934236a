"""State that is no undelivered sum: momentum, a basis, and the optimizer's settings."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from trainee import Ledger, noise, on_ranks

from hvd_sparse import FeedbackError
from hvd_sparse.allreduce.feedback import BASIS, CARRIED_OVER, MOMENTUM, Piece, add_up, take_over
from hvd_sparse.reducer.planner import Counter, Position

SHAPES, VALUES, CPU = {"w": (96, 128)}, 96 * 128, torch.device("cpu")
BASES = [Piece(BASIS, 0, noise(3 * VALUES, seed=50)), Piece(BASIS, 1, noise(5, seed=51))]
SETTINGS = {"lr": [0.1, 1e-300], "auto": {"w": "quant:4"}}


def momentum_of(rank):
    return noise(VALUES, seed=rank)


def holding_state(transport):
    ledger = Ledger(SHAPES, transport)
    pieces = [
        Piece(MOMENTUM, 0, momentum_of(transport.rank)),
        Piece(CARRIED_OVER, 7, torch.ones(1)),
        *BASES,
    ]
    ledger.optimizer._sync.engine.restore(Position(3, Counter.SAVED_FEEDBACK), [], {"w": pieces})
    ledger.optimizer._sync.engine.planner.position.settings.update(SETTINGS)
    return ledger


def momentum_and_bases(ledger):
    pieces = ledger.optimizer._sync.engine.saved_state()[1]["w"]
    return add_up(pieces, VALUES, CPU, [MOMENTUM]), [p for p in pieces if p.role == BASIS]


def assert_are_the_bases(bases):
    assert [basis.start for basis in bases] == [0, 1]
    assert all(torch.equal(a.values, b.values) for a, b in zip(bases, BASES, strict=True))


@settings(max_examples=15, deadline=None)
@given(first=st.integers(1, 5), sizes=st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_state_outlives_any_series_of_sizes(tmp_path_factory, first, sizes):
    folder = tmp_path_factory.mktemp("save")

    def load_and_save(transport):
        ledger = Ledger(SHAPES, transport)
        ledger.optimizer.load_feedback(folder)
        ledger.optimizer.save_feedback(folder)
        assert ledger.optimizer._sync.engine.planner.position.settings == SETTINGS
        momentum, bases = momentum_and_bases(ledger)
        assert_are_the_bases(bases)
        return momentum

    on_ranks(
        "a" * first, lambda transport: holding_state(transport).optimizer.save_feedback(folder)
    )
    before = [momentum_of(rank) for rank in range(first)]
    for size in sizes:
        after = on_ranks("a" * size, load_and_save)
        torch.testing.assert_close(sum(after), sum(before))
        if size == len(before):
            assert all(map(torch.equal, after, before))
        before = after


@pytest.mark.parametrize("hosts", ["a", "ab", "aabb"])
def test_state_is_never_delivered(hosts):
    def run(transport):
        ledger = holding_state(transport)
        for _ in range(2):
            ledger.step({"w": 0.0})
        if transport.size == 1:
            momentum, bases = momentum_and_bases(ledger)
            assert torch.equal(momentum, momentum_of(0))
            assert_are_the_bases(bases)
        return ledger.delivered()["w"].view(-1)

    expected = torch.zeros(VALUES)
    expected[7] = len(hosts)
    assert torch.equal(on_ranks(hosts, run)[0], expected)


@given(length=st.integers(1, 30), start=st.integers(0, 29), data=st.data())
def test_a_momentum_is_added_where_it_overlaps_its_home(length, start, data):
    home = Piece(MOMENTUM, 0, torch.ones(length))
    piece = Piece(MOMENTUM, start, 1 + torch.arange(data.draw(st.integers(1, 30 - start))).float())
    assert not take_over([home], [piece])
    assert torch.equal(home.values, 1 + add_up([piece], 30, CPU, [MOMENTUM])[:length])


def test_a_basis_replaces_one_of_its_length():
    homes = [Piece(BASIS, 0, torch.ones(4)), Piece(BASIS, 1, torch.ones(5))]
    [stray] = take_over(homes, BASES)
    assert stray is BASES[0]
    assert torch.equal(homes[0].values, torch.ones(4))
    assert torch.equal(homes[1].values, BASES[1].values)


def test_settings_that_are_no_json_fail_on_every_rank(tmp_path):
    def run(transport):
        optimizer = Ledger(SHAPES, transport).optimizer
        optimizer._sync.engine.planner.position.settings["lr"] = torch.ones(1)
        with pytest.raises(FeedbackError, match="not JSON serializable"):
            optimizer.save_feedback(tmp_path)

    on_ranks("ab", run)
