"""`hvd_sparse.optim`, against torch's own optimizers with all else put back."""

import copy
import functools
import inspect
from unittest import mock

import pytest
import torch
from small_training import Rank, assert_close, assert_same, noise, recipe, replicas

from hvd_sparse.allreduce import splits
from hvd_sparse.optim import SparseAdamW, SparseSGD

PAIRS = [
    (SparseSGD, torch.optim.SGD, {"lr": 0.1}),
    (SparseSGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    (SparseSGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    (SparseAdamW, torch.optim.AdamW, {"lr": 0.01, "betas": (0.8, 0.99), "weight_decay": 0.5}),
]


def masked(plain_class):
    class Masked(plain_class):
        @torch.no_grad()
        def step(self):
            weights = [parameter for group in self.param_groups for parameter in group["params"]]
            before = [
                (parameter.clone(), copy.deepcopy(self.state[parameter])) for parameter in weights
            ]
            inspect.unwrap(plain_class.step)(self)  # without the hooks, which come after this
            for weight, (old, state) in zip(weights, before, strict=True):
                idle = weight.grad.to_dense() == 0
                weight[idle] = old[idle]
                for key, moment in self.state[weight].items():
                    if key != "step" and moment is not None:
                        moment[idle] = state[key][idle] if key in state else 0

    return Masked


def take_steps(rank, steps, synchronizes):
    if not synchronizes:
        return rank.train(steps)
    for _ in range(steps):
        rank.backward()
        rank.optimizer.synchronize()
        with rank.optimizer.skip_synchronize():
            rank.optimizer.step()
    return rank


@pytest.mark.parametrize(("sparse", "plain", "options"), PAIRS)
@pytest.mark.parametrize("kind", ["avx2", "scalar", "float64", "transposed"])
def test_only_received_positions_change(sparse, plain, options, kind, monkeypatch):
    monkeypatch.setenv("HVD_SPARSE_ISA", "scalar" * (kind == "scalar"))
    convert = {"float64": torch.Tensor.double, "transposed": torch.t}.get(kind, torch.clone)
    ours, theirs = (convert(noise((70, 131), 0)).requires_grad_() for _ in range(2))
    optimizers = sparse([ours], **options), masked(plain)([theirs], **options)
    for step, threshold in enumerate((2.0, 0.0, 1.0, 9.0, 2.5)):
        gradient = convert(noise((70, 131), step + 1))
        gradient *= gradient.abs() > threshold
        before, version = ours.detach().clone(), ours._version
        ours.grad, theirs.grad = gradient.to_sparse() if step == 2 else gradient, gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
        assert torch.equal(ours[gradient == 0], before[gradient == 0])
        assert ours._version > version
    torch.testing.assert_close(ours, theirs)
    for key, value in optimizers[0].state[ours].items():
        torch.testing.assert_close(value, optimizers[1].state[theirs][key])
    optimizers[1].load_state_dict(optimizers[0].state_dict())


@pytest.mark.parametrize(("sparse", "plain", "options"), PAIRS[1::2])
@pytest.mark.parametrize("spec", ["topk:0.05", "blocktopk:0.1,bits=4"])
@pytest.mark.parametrize(("hosts", "staleness"), [("aa", 0), ("aabbc", 0), ("aaa", 1)])
@mock.patch.object(splits, "MAX_BUCKET_VALUES", 2 * 4096)
def test_a_distributed_step_changes_only_received_positions(
    sparse, plain, options, spec, hosts, staleness
):
    def train(kind, transport, synchronizes=False):
        make = functools.partial(kind, **options)
        rank = Rank(transport, make, compression=spec, warmup_steps=1, staleness=staleness)
        return take_steps(rank, 4, synchronizes)

    with recipe(momentum_cap=0.5):
        direct = replicas(functools.partial(train, sparse), hosts=hosts)
        dense = functools.partial(train, sparse, synchronizes=True)
        assert_same(direct, replicas(dense, hosts=hosts))
        if not staleness:
            assert_close(direct, replicas(functools.partial(train, masked(plain)), hosts=hosts))


@pytest.mark.parametrize("how", ["hook", "portable", "bfloat16", "lowrank"])
def test_a_step_is_the_same_after_the_scripts_own_synchronize(how):
    def train(transport, synchronizes):
        dtype = torch.bfloat16 if how == "bfloat16" else torch.float32
        spec = "lowrank:2" if how == "lowrank" else "topk:0.05"
        rank = Rank(transport, SparseAdamW, dtype=dtype, compression=spec, warmup_steps=0)

        def mask_half(*_):
            rank.model["body"].grad[:32] = 0

        if how == "hook":
            rank.optimizer.register_step_pre_hook(mask_half)
        return take_steps(rank, 3, synchronizes)

    implicit, explicit = (
        replicas(functools.partial(train, synchronizes=explicit), native=how != "portable")
        for explicit in (False, True)
    )
    assert_same(implicit, explicit)


def test_an_option_that_it_lacks_is_refused():
    weight = torch.ones(3, requires_grad=True)
    weight.grad = torch.ones(3)
    with pytest.raises(ValueError, match="SparseAdamW has no amsgrad"):
        SparseAdamW([{"params": [weight], "amsgrad": True}]).step()
    assert weight.tolist() == [1, 1, 1]
