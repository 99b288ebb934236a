"""A training run for in-process ranks, on a loss whose gradient is known."""

import functools

import internals
import ranks
import torch
from inprocess import on_ranks
from torch import nn

import hvd_sparse.torch as hvd
from hvd_sparse.codecs.recipes import Recipe

RANKS = 2
SHAPES = {"body": (64, 80), "head": (64, 64), "bias": (64,)}
WHOLE = "topk:1"  # counts as compressed and loses nothing, so plain torch is the reference

sgd = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)
adam = functools.partial(torch.optim.Adam, lr=0.01)
adamw = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5)


def recipe(**figures):
    """Holds the tests apart from the tuning of the real recipes."""
    return internals.use_recipes(
        lambda spec: Recipe(**figures) if spec.needs_feedback else Recipe()
    )


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_model(dtype=torch.float32):
    return nn.ParameterDict([(name, noise(shape, 0).to(dtype)) for name, shape in SHAPES.items()])


@functools.cache
def target(name, step, rank):
    return 1 + noise(SHAPES[name], 1 + 100 * step + rank)


def bowl(model, step, rank):
    return sum(
        (weight - target(name, step, rank)).square().sum() / 2 for name, weight in model.items()
    )


def slope(model, step, rank):
    """Its gradient is the target, whatever the weights."""
    return sum((weight * target(name, step, rank)).sum() for name, weight in model.items())


class Rank:
    """With no transport, it is plain torch on the mean of all ranks' losses."""

    def __init__(self, transport, make_optimizer=sgd, loss=bowl, dtype=torch.float32, **options):
        self.model, self._loss, self._transport, self.steps = make_model(dtype), loss, transport, 0
        self.optimizer = make_optimizer(list(self.model.values()))
        if transport is not None:
            named = self.model.named_parameters()
            hvd.DistributedOptimizer(
                self.optimizer, named, process_set=transport, timeout=60, **options
            )

    @property
    def group(self):
        return self.optimizer.param_groups[0]

    def backward(self):
        self.optimizer.zero_grad()
        among = range(RANKS) if self._transport is None else [self._transport.rank]
        (sum(self._loss(self.model, self.steps, rank) for rank in among) / len(among)).backward()
        self.steps += 1

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()
        return self


def local(transport, make_optimizer=adam, compression="balanced", local_steps=4, **options):
    return Rank(
        transport, make_optimizer, compression=compression, local_steps=local_steps, **options
    )


def digest(rank):
    return ranks.digest(rank.model.values())


def replicas(work, **where):
    """`work` returns a `Rank`. All must hold the same bits, and the first is returned."""
    trained = on_ranks(work, **where)
    assert len({digest(replica) for replica in trained}) == 1
    return trained[0]


def train(steps, *arguments, **options):
    return replicas(lambda transport: Rank(transport, *arguments, **options).train(steps))


def assert_close(one, other, tolerance=1e-5):
    weights = (replica.model.state_dict() for replica in (one, other))
    torch.testing.assert_close(*weights, rtol=tolerance, atol=tolerance)


def assert_same(one, other):
    assert_close(one, other, tolerance=0)
