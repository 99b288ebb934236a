"""What these cases share: a model whose right weights are known."""

import contextlib
import itertools
import tempfile
import warnings
from pathlib import Path

import ranks
import torch
from torch import nn

import hvd_sparse.torch as hvd

SHAPES = {"first": (64, 80), "second": (130, 40), "bias": (40,)}


def slope(name, step, rank):
    """Small whole numbers, so that sums are exact, even from a bfloat16 model."""
    seed = 1000 * step + 10 * rank + list(SHAPES).index(name)
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-8, 9, SHAPES[name], generator=generator).float()


class Slopes(nn.Module):
    """Starts at zero. Calling it gives a loss whose gradients are this rank's slopes."""

    def __init__(self):
        super().__init__()
        for name, shape in SHAPES.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def forward(self, step):
        weights = self.named_parameters()
        return sum((weight * slope(name, step, hvd.rank())).sum() for name, weight in weights)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1)


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def wrap(optimizer, model, compression="none", **options):
    options = {"warmup_steps": 0, "timeout": 20, **options}
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression, **options)


def start(compression="none", make_optimizer=sgd, **options):
    model = Slopes()
    return model, wrap(make_optimizer(model.parameters()), model, compression, **options)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()


def assert_applied(model, steps, lone_steps=(), lone_rank=None):
    """Under `sgd`, the weights hold each of these steps' mean gradient once, and nothing else."""
    gradients = [*itertools.product(steps, range(hvd.size()))]
    gradients += [(step, lone_rank) for step in lone_steps]
    ranks.assert_identical(model.parameters())
    for name, weight in model.named_parameters():
        total = sum((slope(name, *gradient) for gradient in gradients), torch.zeros_like(weight))
        torch.testing.assert_close(weight.detach(), -total / hvd.size(), rtol=0, atol=0)


def assert_same_weights(model, expected):
    ranks.assert_identical(model.parameters())
    torch.testing.assert_close([*model.parameters()], [*expected.parameters()], rtol=0, atol=0)


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        yield Path(hvd.broadcast_object(own))
        hvd.barrier()


@contextlib.contextmanager
def recorded_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
