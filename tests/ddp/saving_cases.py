"""Saves of sharded models, of groups that share a folder, and in the middle of a step."""

import copy
import functools
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from front_ends import Job, adam, assert_same, loss_of, mlp
from ranks import folder, variants
from safetensors.torch import load_file
from tiny_jobs import OPTIONS, STEPS, Slope, owed, slope
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from hvd_sparse import FeedbackError
from hvd_sparse.checkpoint import feedback_files
from hvd_sparse.ddp import compress

SAMPLE = Path(__file__).parents[1] / "checkpoints/fsdp-shards"
SHAPE = (128, 64)


def on_first_rank(work):
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within"))


@functools.cache
def stock_scale():
    """Returns 1, or 2 where stock FSDP2 sums the shards' gradients, as torch 2.7's does on Gloo."""
    model = fully_shard(Slope(SHAPE), mesh=mesh()["within"])
    model(0, 0).backward()
    return float(model.weight.grad.full_tensor().max() / slope(SHAPE, 0, 0).max())


class Sharded:
    """Two replicas of two shards, whose weights show what was delivered."""

    def __init__(self, spec):
        self.model = fully_shard(Slope(SHAPE), mesh=mesh()["within"])
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        group = mesh().get_group("across")
        self.exchange = compress(self.model, self.optimizer, spec, group=group, **OPTIONS)

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.model(step, dist.get_rank() // 2).backward()
            self.optimizer.step()
        return self


def assert_nothing_is_lost(weight, root, scale=1):
    job = Sharded("none")
    job.model.load_state_dict({"weight": distribute_tensor(weight, mesh()["within"], [Shard(0)])})
    job.exchange.load_feedback(root)
    found = job.train([STEPS]).model.weight.full_tensor().detach()
    torch.testing.assert_close(found, scale * owed(SHAPE), rtol=0, atol=1e-4)


def case_a_save_that_fails_in_one_shard_or_at_its_commit_leaves_the_earlier_one():
    job, root = Sharded("topk:0.05").train(range(STEPS)), folder("failing")
    job.exchange.save_feedback(root)
    weight = job.model.weight.full_tensor().detach().clone()
    job.train([0])
    # Without the tidying, the files are those that a kill at that moment leaves.
    for culprit, function in [(3, "write_rank"), (0, "write_index")]:
        fault = OSError("broken") if dist.get_rank() == culprit else None
        with (
            mock.patch.object(
                feedback_files, function, wraps=getattr(feedback_files, function), side_effect=fault
            ),
            mock.patch.object(shutil, "rmtree"),
            pytest.raises(FeedbackError, match=rf"\(rank {culprit}\): broken"),
        ):
            job.exchange.save_feedback(root)
        assert_nothing_is_lost(weight, root, stock_scale())
    job.exchange.save_feedback(root)
    assert len(list(root.glob("shard-*/*"))) == 2
    on_first_rank(lambda: shutil.rmtree(root / "shard-1"))
    with pytest.raises(FeedbackError, match="is missing"):
        job.exchange.load_feedback(root)


def case_released_shards_load_and_give_way_to_the_next_save():
    weight, root = load_file(SAMPLE / "model.safetensors")["weight"], folder("released")
    assert_nothing_is_lost(weight, SAMPLE)
    on_first_rank(lambda: shutil.copytree(SAMPLE, root))
    job = Sharded("topk:0.05")
    job.exchange.load_feedback(root)
    job.exchange.save_feedback(root)
    assert len(list(root.glob("shard-*/*"))) == 2
    assert_nothing_is_lost(weight, root)

    twice = folder("one shard twice")
    on_first_rank(lambda: [shutil.copytree(SAMPLE / "shard-0", twice / f"shard-{n}") for n in "01"])
    with pytest.raises(FeedbackError, match="not those of one whole save"):
        job.exchange.load_feedback(twice)


@variants(globals(), local_steps=(1, 3), shape=((4, 1), (1, 4), (2, 2)))
def shards_of_another_size_lose_no_residual(local_steps, shape):
    def start(spec, grid):
        model = fully_shard(Slope((130, 64)), mesh=grid["within"])  # which is uneven in four
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        options = {"group": grid.get_group("across"), "local_steps": local_steps, **OPTIONS}
        return model, optimizer, compress(model, optimizer, spec, **options)

    root = folder(f"resharded {local_steps} {shape}")
    model, optimizer, exchange = start("topk:0.05", mesh())
    for step in range(STEPS):
        optimizer.zero_grad()
        model(step, dist.get_rank() // 2).backward()
        optimizer.step()
    exchange.save_feedback(root)
    weight = model.weight.full_tensor().detach()
    expected = stock_scale() * owed((130, 64))
    assert not torch.allclose(weight, expected, atol=1)

    grid = init_device_mesh("cpu", shape, mesh_dim_names=("across", "within"))
    model, optimizer, exchange = start("none", grid)
    model.load_state_dict({"weight": distribute_tensor(weight, grid["within"], [Shard(0)])})
    exchange.load_feedback(root)
    model(STEPS, 0).backward()
    optimizer.step()
    exchange.flush()
    torch.testing.assert_close(model.weight.full_tensor(), expected, rtol=0, atol=1e-4)


def case_tensor_parallel_ranks_each_keep_their_own():
    grid = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("across", "within", "tensor"))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128), nn.Linear(128, 128))
    parallelize_module(model, grid["tensor"], {"1": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=grid["within"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    exchange = compress(model, optimizer, "topk:0.05", group=grid.get_group("across"), **OPTIONS)
    loss_of(model, 0).backward()
    optimizer.step()
    saved = exchange.stats().residual_norm
    exchange.save_feedback(folder("tensor"))
    exchange.load_feedback(folder("tensor"))
    assert exchange.stats().residual_norm == pytest.approx(saved, rel=1e-6)
    with pytest.raises(FeedbackError, match=r"sharded over \[1, 2\], and this one is whole"):
        Job("safe").exchange.load_feedback(folder("tensor"))


def case_two_groups_share_a_folder():
    own = [dist.new_group(members) for members in ([0, 1], [2, 3])][dist.get_rank() // 2]
    start = functools.partial(Job, "sign", lambda: mlp(1), ddp={"process_group": own})
    first, resumed, root = start().train(range(2)), start(), folder("groups")
    on_first_rank(root.mkdir)
    if dist.get_rank() < 2:
        first.exchange.save_feedback(root)
    dist.barrier()
    if dist.get_rank() >= 2:
        with pytest.raises(FeedbackError, match="feedback of other groups"):
            resumed.exchange.load_feedback(root)
        first.exchange.save_feedback(root)
    dist.barrier()
    resumed.module.load_state_dict(first.module.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    resumed.exchange.load_feedback(root)
    assert_same(resumed.train([2]), first.train([2]))


def case_a_group_continues_the_save_of_a_smaller_job_and_leaves_it_for_its_siblings():
    root, pair = folder("grown"), dist.new_group([2, 3])
    sample = SAMPLE.with_name("format-1")
    on_first_rank(lambda: shutil.copytree(sample, root))
    if dist.get_rank() >= 2:

        def model():
            module = nn.ModuleDict({"fc": nn.Linear(64, 64, bias=False)})
            module.register_parameter("größe/0", nn.Parameter(torch.zeros(3)))
            return module

        job = Job("sign", model, ddp={"process_group": pair})
        job.exchange.load_feedback(root)
        assert job.exchange.stats().residual_norm > 0
        job.exchange.save_feedback(root)
        assert len(list(root.glob("feedback-group-2-of-4-*/feedback-index.safetensors"))) == 1
        for path in sample.rglob("*.safetensors"):
            assert (root / path.relative_to(sample)).read_bytes() == path.read_bytes()


def case_a_save_before_the_step_is_refused_unless_no_step_will_come():
    job, root = Job("sign", lambda: mlp(1), adam).train(range(2)), folder("mid-step")
    job.exchange.save_feedback(root)
    saved = job.exchange.stats().residual_norm
    job.optimizer.zero_grad()
    loss_of(job.model, 2).backward()
    with pytest.raises(FeedbackError, match=r"between backward\(\) and step\(\)"):
        job.exchange.save_feedback(root)
    job.optimizer.step()
    assert_same(job, Job("sign", lambda: mlp(1), adam).train(range(3)))
    job.exchange.load_feedback(root)
    assert job.exchange.stats().residual_norm == pytest.approx(saved, rel=1e-6)

    # Only one shard overflows, for which a GradScaler skips the step of both.
    sharded = Sharded("topk:0.05").train([0])
    sharded.optimizer.zero_grad()
    sharded.model(1, 0).backward()
    if dist.get_rank() % 2:
        sharded.model.weight.grad.to_local()[0, 0] = torch.inf
    sharded.exchange.save_feedback(folder("overflowed"))
