"""FSDP2 on two nodes of two ranks, held against its own hybrid sharding."""

import copy
import functools
import os
import warnings
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from ddp_training import STEPS, WIDTH, adam, loss_of, mlp, sgd
from tcp_counters import bytes_sent_by
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from hvd_sparse import LoadBalancingBatchSampler
from hvd_sparse.ddp import compress


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within"))


def across():
    return mesh().get_group("across")


class Network(nn.Module):
    """One of its shards is empty, and two are uneven."""

    def __init__(self, is_reentrant=None):
        super().__init__()
        self.blocks = mlp(2)
        self.blocks.append(nn.Sequential(nn.Linear(WIDTH, 131), nn.Linear(131, WIDTH)))
        self.gain = nn.Parameter(torch.ones(1, WIDTH))
        self.is_reentrant = is_reentrant

    def forward(self, values):
        values = values * self.gain
        for block in self.blocks:
            if self.is_reentrant is None:
                values = block(values)
            else:
                values = checkpoint(block, values, use_reentrant=self.is_reentrant)
        return values + 0


class Job:
    """With `compression=None` it is stock FSDP, which reduces between the nodes itself."""

    def __init__(self, compression, make_optimizer=sgd, is_reentrant=None, fsdp=None, **options):
        torch.manual_seed(0)
        self.model = Network(is_reentrant)
        for part in (*self.model.blocks, self.model):
            own_mesh = mesh() if compression is None else mesh()["within"]
            fully_shard(part, mesh=own_mesh, **(fsdp or {}))
        self.optimizer = make_optimizer(self.model.parameters())
        if compression is not None:
            options = {"timeout": 60, "warmup_steps": 0, "group": across(), **options}
            self.exchange = compress(self.model, self.optimizer, compression, **options)

    def train(self, steps=range(STEPS)):
        for step in steps:
            self.optimizer.zero_grad()
            loss_of(self.model, step).backward()
            self.optimizer.step()
        return self

    def shards(self):
        return [weight.detach().to_local().clone() for weight in self.model.parameters()]


def assert_close(one, other, tolerance=2e-5):
    torch.testing.assert_close(one.shards(), other.shards(), rtol=tolerance, atol=tolerance)


def check(train=Job.train, specs=("safe",), tolerance=2e-5, **options):
    """`none` must equal stock FSDP, and a lossy method must leave the replicas identical."""
    stock, lossless = (Job(spec, **options) for spec in (None, "none"))
    train(stock)
    train(lossless)
    assert_close(lossless, stock, tolerance)
    for spec in specs:
        train(job := Job(spec, **options))
        ranks.assert_identical(job.shards(), across())
        stats = job.exchange.stats()
        assert stats.bytes_sent < stats.dense_bytes
        assert stats.residual_norm > 0
        assert stats.steps == lossless.exchange.stats().steps


def case_plain_training():
    check(specs=["safe", "balanced", "extreme"])


def case_the_wire_carries_what_stats_says():
    stock, job = (Job(spec).train([0]) for spec in (None, "safe"))
    before = job.exchange.stats()
    saved = bytes_sent_by(stock.train) - bytes_sent_by(job.train)
    after = job.exchange.stats()
    dense, sent = after.dense_bytes - before.dense_bytes, after.bytes_sent - before.bytes_sent
    assert sent < dense / 5
    assert saved == pytest.approx(dense - sent, rel=0.1)


def case_accumulation_and_clipping():
    def train(job, skips_sync):
        for step in range(2):
            job.optimizer.zero_grad()
            for index in range(2):
                job.model.set_requires_gradient_sync(index == 1 or not skips_sync)
                loss_of(job.model, 2 * step + index).backward()
            assert nn.utils.clip_grad_norm_(job.model.parameters(), 0.5).full_tensor() > 0.5
            job.optimizer.step()
        if hasattr(job, "exchange"):
            assert job.exchange.stats().steps == (2 if skips_sync else 4)

    check(functools.partial(train, skips_sync=True))
    check(functools.partial(train, skips_sync=False))


def case_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
    check(lambda job: job.train([0]), fsdp={"mp_policy": policy})


def case_activation_checkpoints_change_nothing():
    plain = Job("sign").train()
    for is_reentrant in (False, True):
        job = Job("sign", is_reentrant=is_reentrant).train()
        assert job.exchange.stats().steps == STEPS
        assert_close(job, plain, 0)


def case_flush_applies_the_delayed_gradient():
    job = Job("none", staleness=1, momentum="keep")
    start = job.shards()
    torch.testing.assert_close(job.train([0]).shards(), start, rtol=0, atol=0)
    job.optimizer.zero_grad()
    assert job.exchange.flush()
    assert not job.exchange.flush()
    assert_close(job, Job(None).train([0]))

    job = Job("safe", adam, staleness=1).train()
    assert job.exchange.flush()
    ranks.assert_identical(job.shards(), across())


def case_a_resume_with_feedback_is_exact():
    def resumed(source, feedback):
        job = Job("sign", staleness=1)
        job.model.load_state_dict(source.model.state_dict())
        job.optimizer.load_state_dict(copy.deepcopy(source.optimizer.state_dict()))
        if feedback:
            job.exchange.load_feedback(feedback)
        return job.train([2, 3])

    folder = Path(os.environ["TEST_FOLDER"], "sharded")
    first = Job("sign", staleness=1).train([0, 1])
    first.exchange.save_feedback(folder)
    exact, forgetful = resumed(first, folder), resumed(first, None)
    assert_close(exact, first.train([2, 3]), 0)
    assert ranks.digest(forgetful.shards()) != ranks.digest(first.shards())


def case_a_dropped_result_never_reaches_the_weights():
    job = Job("sign", momentum="keep")
    loss_of(job.model, 9).backward()
    assert_close(job.train(), Job("sign", momentum="keep").train(), 0)


def case_refusals():
    with pytest.raises(ValueError, match="A sharded model needs group="):
        Job("safe", group=None)
    with pytest.raises(ValueError, match="Shard within each node only"):
        Job("safe", group=mesh().get_group("within"))
    with pytest.raises(ValueError, match="wait for each other inside FSDP"):
        LoadBalancingBatchSampler(range(8), 4, Job("safe").exchange)
    hybrid = Job(None)
    with pytest.raises(ValueError, match="Shard within each node only"):
        compress(hybrid.model, hybrid.optimizer, group=across())
    diagonals = [dist.new_group(members) for members in ([0, 3], [1, 2])]
    with pytest.raises(ValueError, match="hold different shards"):
        Job("safe", group=diagonals[dist.get_rank() in (1, 2)])

    model = Network()
    too_early = sgd(model.parameters())
    fully_shard(model.blocks[0], mesh=mesh()["within"])
    with pytest.raises(ValueError, match="gain is not sharded"):
        compress(model, sgd(model.parameters()), group=across())
    fully_shard(model, mesh=mesh()["within"])
    with pytest.raises(ValueError, match=r"made before fully_shard\(\)"):
        compress(model, too_early, group=across())


if __name__ == "__main__":
    warnings.filterwarnings("error", module="hvd_sparse")
    ranks.main(globals())
