"""What the presets send in the warm-up and for small tensors, and what they must never move."""

import functools
import warnings

import pytest
import torch
from inprocess import on_ranks
from small_training import Rank, adam, assert_close, noise, recipe, replicas, train
from torch import nn

import hvd_sparse.torch as hvd


def first_steps_ratio(compression, **options):
    stats = train(2, compression=compression, **options).optimizer.stats()
    return stats.dense_bytes / stats.bytes_sent


@pytest.mark.parametrize("preset", ["balanced", "extreme"])
def test_only_a_default_warm_up_travels_in_four_bits(preset):
    assert 7.4 < first_steps_ratio(preset) < 7.53
    assert 7.4 < first_steps_ratio(preset, staleness=1) < 7.53
    assert 0.99 < first_steps_ratio(preset, warmup_steps=50) < 1


@pytest.mark.parametrize(
    ("preset", "options", "is_exact"),
    [
        ("safe", {}, True),
        ("balanced", {}, False),
        ("extreme", {}, False),
        ("balanced", {"exclude": "bias"}, True),
        ("balanced", {"exclude": "bias", "warmup_steps": None}, True),
    ],
)
def test_strong_presets_quantize_small_tensors_unless_they_are_excluded(preset, options, is_exact):
    def work(transport):
        rank = Rank(transport, compression=preset, **{"warmup_steps": 0} | options)
        rank.backward()
        rank.optimizer.synchronize()
        return rank.model["bias"].grad

    (dense := Rank(None)).backward()
    error = (on_ranks(work)[0] - dense.model["bias"].grad).norm() / dense.model["bias"].grad.norm()
    assert error < 1e-6 if is_exact else 0.01 < error < 0.15


@pytest.mark.parametrize("hosts", ["aa", "aabc"])
@pytest.mark.parametrize("preset", ["safe", "balanced", "extreme"])
def test_what_never_has_a_gradient_never_moves(preset, hosts):
    shapes = {"tall": (200, 64), "wide": (200, 300), "thin": (3000, 3), "small": (20, 24)}
    shapes |= {"square": (100, 100), "filters": (40, 15, 3, 3), "pruned": (128, 64)}
    used = {name: noise(shape[:1], 0) > 0 for name, shape in shapes.items()}
    used["pruned"] = noise(shapes["pruned"], 0) > 0

    def work(transport):
        weights = {name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}
        optimizer = hvd.DistributedOptimizer(
            adam(weights.values()), weights.items(), preset, process_set=transport, warmup_steps=0
        )
        for step in range(6):
            optimizer.zero_grad()
            parts = (weight[used[name]] for name, weight in weights.items())
            sum(
                (part * noise(part.shape, 10 * step + transport.rank)).sum() for part in parts
            ).backward()
            optimizer.step()
        return weights

    for name, weight in on_ranks(work, hosts)[0].items():
        assert weight[used[name]].abs().mean() > 0.005
        assert not weight[~used[name]].any(), name


class MuonWithAdam(torch.optim.Optimizer):
    """Like the Muons from before torch's, it has groups of two kinds. It only records them."""

    def __init__(self, weights):
        groups = [{"params": weights[:1], "momentum": 0.99}, {"params": weights[1:]}]
        groups[1]["betas"] = (0.9, 0.95)
        super().__init__(groups, {"lr": 0.01})

    def step(self):
        self.seen = self.param_groups[0]["momentum"], self.param_groups[1]["betas"]


@pytest.mark.parametrize(
    ("options", "momentum"),
    [
        ({"compression": "balanced"}, 0.95),
        ({"compression": "extreme"}, 0.95),
        ({"compression": "balanced", "local_steps": 4}, 0.8),
        ({"compression": "topk:0.1"}, 0.5),
    ],
)
def test_any_muon_has_its_own_cap_during_the_step_and_its_adam_groups_theirs(options, momentum):
    optimizer = train(1, MuonWithAdam, **options).optimizer
    assert optimizer.seen == (momentum, (0.5, 0.95))
    assert optimizer.param_groups[0]["momentum"] == 0.99


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_torchs_muon_trains_as_with_the_cap():
    def muon(weights, **options):
        return torch.optim.Muon(weights[:2], lr=0.01, **options)

    with recipe(momentum_cap=0.5), warnings.catch_warnings():
        warnings.simplefilter("error")
        capped = replicas(lambda transport: Rank(transport, muon, compression="topk:1").train(3))
    expected = Rank(None, functools.partial(muon, momentum=0.5)).train(3)
    assert_close(capped, expected, 5e-4)  # it works in bfloat16
    with pytest.raises(AssertionError):
        assert_close(capped, Rank(None, muon).train(3), 5e-4)


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.RMSprop, torch.optim.Adafactor])
def test_an_optimizer_with_no_momentum_gets_no_warning(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(1, kind, compression="balanced")


def test_the_warning_names_the_preset_as_it_was_typed():
    with pytest.warns(UserWarning, match="^extreme trains best with little momentum.* RMSprop"):
        train(1, functools.partial(torch.optim.RMSprop, momentum=0.9), compression="extreme")
