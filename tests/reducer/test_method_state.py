"""State that is no undelivered sum: momentum, a basis, and the optimizer's settings."""

import internals
import pytest
import saves
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inprocess import on_ranks
from trainee import Ledger, noise

from hvd_sparse import FeedbackError
from hvd_sparse.allreduce.feedback import BASIS, CARRIED_OVER, MOMENTUM, Piece, add_up, take_over

SHAPES, VALUES, CPU = {"w": (96, 128)}, 96 * 128, torch.device("cpu")
BASES = [Piece(BASIS, 0, noise(3 * VALUES, seed=50)), Piece(BASIS, 1, noise(5, seed=51))]
SETTINGS = {"lr": [0.1, 1e-300], "auto": {"w": "quant:4"}}


def momentum_of(rank):
    return noise(VALUES, seed=rank)


def save_state(folder, hosts):
    """Makes a save in which each rank has its momentum, the bases and one unsent value."""
    on_ranks(lambda transport: Ledger(SHAPES, transport).optimizer.save_feedback(folder), hosts)
    saves.rewrite(folder / saves.INDEX, contents={"step": 3, "settings": SETTINGS})
    for rank in range(len(hosts)):
        own = [Piece(MOMENTUM, 0, momentum_of(rank)), Piece(CARRIED_OVER, 7, torch.ones(1))]
        tensors = {f"{role}/{start}/w": values for role, start, values in own + BASES}
        saves.rewrite(saves.rank_file(folder, rank), tensors=tensors)


def momentum_and_bases(folder, rank):
    pieces = saves.read_pieces(folder, rank)["w"]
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
        assert saves.read_index(folder)["settings"] == SETTINGS
        momentum, bases = momentum_and_bases(folder, transport.rank)
        assert_are_the_bases(bases)
        return momentum

    save_state(folder, "a" * first)
    before = [momentum_of(rank) for rank in range(first)]
    for size in sizes:
        after = on_ranks(load_and_save, "a" * size)
        torch.testing.assert_close(sum(after), sum(before))
        if size == len(before):
            assert all(map(torch.equal, after, before))
        before = after


@pytest.mark.parametrize("hosts", ["a", "ab", "aabb"])
def test_state_is_never_delivered(hosts, tmp_path):
    save_state(tmp_path, hosts)

    def run(transport):
        ledger = Ledger(SHAPES, transport)
        ledger.optimizer.load_feedback(tmp_path)
        for _ in range(2):
            ledger.step({"w": 0.0})
        if transport.size == 1:
            ledger.optimizer.save_feedback(tmp_path)
            momentum, bases = momentum_and_bases(tmp_path, 0)
            assert torch.equal(momentum, momentum_of(0))
            assert_are_the_bases(bases)
        return ledger.delivered()["w"].view(-1)

    expected = torch.zeros(VALUES)
    expected[7] = len(hosts)
    assert torch.equal(on_ranks(run, hosts)[0], expected)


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
        internals.settings_of(optimizer)["lr"] = torch.ones(1)
        with pytest.raises(FeedbackError, match="not JSON serializable"):
            optimizer.save_feedback(tmp_path)

    on_ranks(run, "ab")
