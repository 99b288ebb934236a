"""The guard fires on training that diverges, and on nothing else."""

import math
import warnings

import internals
import pytest
import saves
import torch
from inprocess import on_ranks
from small_training import Rank, bowl, recipe, sgd, slope

from hvd_sparse.allreduce.feedback import add_up
from hvd_sparse.codecs import parse_spec
from hvd_sparse.reducer import guard

STEPS = 100


def watched(
    loss=bowl, lr=1e-4, compression="topk:0.01", momentum="keep", steps=STEPS, save_in=None
):
    """Returns the first rank, and the warnings of both."""

    def work(transport):
        rank = Rank(
            transport, sgd, loss, compression=compression, momentum=momentum, warmup_steps=0
        )
        for step in range(steps):
            rank.group["lr"] = lr(step) if callable(lr) else lr
            rank.train(1)
        if save_in:
            rank.optimizer.save_feedback(save_in)
        return rank

    with warnings.catch_warnings(record=True) as caught, recipe(momentum_cap=0.5, decay=0.9):
        warnings.simplefilter("always")
        first, _ = on_ranks(work)
    return first, [str(warning.message) for warning in caught]


def distance(rank):
    """From the bottom of the bowl."""
    return float((rank.model["body"].detach() - 1).square().mean().sqrt())


def test_it_fires_once_where_compression_diverges():
    rules = {"body": "topk:0.01", "*": "quant:8"}
    rank, messages = watched(lr=0.1, compression=rules, steps=230)
    assert distance(rank) > 100
    assert len(messages) == 2  # one on each rank
    assert "residual of body is running away under topk:0.01" in messages[0]
    assert 'compression="topk:0.1", momentum="auto"' in messages[0]

    rank, messages = watched(lr=0.1, compression="quant:4", steps=50)
    assert distance(rank) < 2
    assert not messages


def test_it_fires_where_the_runaway_ends_in_nan_and_its_advice_helps():
    def steep(model, step, rank):
        return sum((weight - 1).cosh().sum() for weight in model.values())

    rank, messages = watched(steep, 0.01, steps=115)
    assert not math.isfinite(distance(rank))
    assert len(messages) == 2
    assert "now inf or NaN" in messages[0]

    rank, messages = watched(steep, 0.01, "topk:0.1", "auto")
    assert distance(rank) < 0.5
    assert not messages


def test_a_residual_of_many_gradients_is_healthy(tmp_path):
    rank, messages = watched(lambda model, *_: slope(model, 0, 0), save_in=tmp_path)
    pieces = saves.read_pieces(tmp_path, 0)["body"]
    residual = add_up(pieces, rank.model["body"].numel(), torch.device("cpu"))
    assert residual.square().mean().sqrt() > 30 * math.sqrt(2)  # the gradient's is that root
    assert not messages


SCALES = {
    "a spike": lambda step: 1e6 if step == 32 else 1,
    "a new loss": lambda step: 1e4 if step > 20 else 1,
    "overflows": lambda step: math.inf if step in (16, 48, 80) else 1,
    "a gradient that rises from zero in stages": lambda step: (1e-3, 1, 3, 10)[(step + 79) // 80],
    "a vanishing gradient": lambda step: 0.8**step,
}


@pytest.mark.parametrize("scale", SCALES)
def test_it_is_silent_on(scale):
    steps = 200 if "stages" in scale else STEPS
    _, messages = watched(lambda model, s, r: slope(model, s, r) * SCALES[scale](s), steps=steps)
    assert not messages


def test_it_is_silent_while_a_mild_methods_residual_grows_only_with_the_gradient():
    assert not watched(lambda model, s, r: slope(model, s, r) * 1.1**s, compression="quant:4")[1]


def test_it_is_silent_on_a_layer_that_starts_from_zero():
    def gated(model, step, rank):
        return model["bias"].sum() + 1e-6 * step**3 * slope(model, step, rank)

    assert not watched(gated)[1]


def test_it_is_silent_while_rescale_inflates_the_residual():
    assert not watched(slope, lambda step: 0.85**step, "topk:0.01,rescale=lr")[1]


def test_it_measures_only_now_and_then():
    with internals.count_guard_measurements() as norm:
        watched(steps=1)
        first = len(norm.call_args_list)
        watched(steps=guard.INTERVAL_STEPS)
    assert len(norm.call_args_list) == 2 * first > 0


@pytest.mark.parametrize(
    ("spec", "milder"),
    [
        ("topk:0.001,decay=0.5", "topk:0.01,decay=0.5"),
        ("topk:0.1", "quant:4"),
        ("quant:4", "quant:8"),
        ("quant:8", "none"),
    ],
)
def test_milder_specs(spec, milder):
    assert guard.milder_than(parse_spec(spec)) == milder
