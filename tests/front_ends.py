"""Small jobs on real ranks under either front end, and the references to hold them against."""

import functools
from unittest import mock

import ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hvd_sparse
from hvd_sparse.ddp import compress
from hvd_sparse.transport import diagnose

WIDTH = 128
STEPS = 4
sgd = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)
adam = functools.partial(torch.optim.AdamW, lr=0.01)


def on_hosts(hosts):
    return mock.patch.object(diagnose, "own_host", return_value=hosts[dist.get_rank()])


def mlp(layers=5):
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers))
    return nn.Sequential(*blocks)


def noise(shape, step, rank=None):
    seed = 100 * step + (ranks.rank() if rank is None else rank)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def loss_of(model, step):
    inputs = noise((8, WIDTH), step).to(next(model.parameters()).dtype)
    return (model(inputs) - inputs.roll(1, 1)).abs().float().square().sum(1).mean()


def wrap(job, compression, **options):
    """Turns compression on for a job. Returns the object that has `stats()` and `flush()`."""
    options = {"timeout": 60, "warmup_steps": 0, **options}
    if job.front_end == "ddp":
        return compress(job.model, job.optimizer, compression, **options)
    import hvd_sparse.torch as hvd  # Late, since the DDP tests must run without Horovod.

    named = job.module.named_parameters()
    return hvd.DistributedOptimizer(job.optimizer, named, compression, **options)


class Job:
    """Trains under DDP, or under Horovod where the launch has no process group.

    With `compression=None` it is stock DDP.
    """

    def __init__(
        self, compression, make_model=mlp, make_optimizer=sgd, ddp=None, front_end=None, **options
    ):
        torch.default_generator.manual_seed(0)
        self.front_end = front_end or ("ddp" if dist.is_initialized() else "horovod")
        self.model = self.module = make_model()
        if self.front_end == "ddp":
            # Several of DDP's buckets, which are not ours.
            settings = {"bucket_cap_mb": 0.1, **(ddp or {})}
            self.model = DistributedDataParallel(self.module, **settings)
        self.optimizer = make_optimizer(self.model.parameters())
        if compression is not None:
            self.exchange = wrap(self, compression, **options)

    def train(self, steps=range(STEPS), loss=loss_of):
        for step in steps:
            self.optimizer.zero_grad()
            loss(self.model, step).backward()
            self.optimizer.step()
        return self


def assert_close(one, other, tolerance=2e-5):
    weights = (job.module.state_dict() for job in (one, other))
    torch.testing.assert_close(*weights, rtol=tolerance, atol=tolerance)


def assert_same(one, other):
    assert_close(one, other, tolerance=0)


def check(train=Job.train, *, tolerance=2e-5, specs=("safe",), **options):
    """`none` must equal stock DDP, and a lossy method must leave the replicas identical."""
    stock, lossless = (Job(spec, **options) for spec in (None, "none"))
    train(stock)
    train(lossless)
    assert_close(lossless, stock, tolerance)
    for spec in specs:
        train(job := Job(spec, **options))
        ranks.assert_identical(job.module.parameters(), job.model.process_group)
        stats = job.exchange.stats()
        assert stats.bytes_sent < stats.dense_bytes


class Slopes(nn.Module):
    """Its gradients do not depend on its weights, so what was delivered shows in those."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.zeros(64, 80)) for _ in range(2))

    def forward(self, step, uses_second=True):
        loss = (self.first * noise((64, 80), step)).sum()
        return loss + (self.second * noise((64, 80), step + 50)).sum() if uses_second else loss


def slopes(compression, **options):
    unit_sgd = functools.partial(torch.optim.SGD, lr=1.0)
    return Job(compression, Slopes, options.pop("make", unit_sgd), momentum="keep", **options)


def mean_noise(steps):
    everyone = range(dist.get_world_size())
    return sum(noise((64, 80), step, rank) for step in steps for rank in everyone) / len(everyone)


def drain(job):
    """Delivers all that is unsent."""
    job.exchange.set_compression("none")
    job.train([0], lambda model, step: 0 * model(step))
    job.exchange.flush()
    assert job.exchange.stats().residual_norm == 0


def assert_delivered(weight, steps):
    torch.testing.assert_close(-weight.detach(), mean_noise(steps), rtol=0, atol=2e-4)


def by_hand(spec, steps=STEPS):
    """Plain torch, with a bare op for each matrix."""
    job = Job(None)
    matrices = {name: p for name, p in job.module.named_parameters() if p.dim() > 1}
    ops = {name: hvd_sparse.CompressedAllreduce(spec, name, timeout=60) for name in matrices}
    for step in range(steps):
        job.optimizer.zero_grad()
        loss_of(job.module, step).backward()
        handles = {name: ops[name].start(weight.grad) for name, weight in matrices.items()}
        for name, parameter in job.module.named_parameters():
            if name in handles:
                parameter.grad = handles[name].wait()
            else:
                dist.all_reduce(parameter.grad)
                parameter.grad /= dist.get_world_size()
        job.optimizer.step()
    return job
