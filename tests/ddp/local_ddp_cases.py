"""`local_steps` under DDP, on four ranks. Generated programs test its loops."""

import collections
import contextlib
import copy
import io
import json
import os
import time
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from front_ends import WIDTH, Job, adam, assert_same, loss_of, mlp, on_hosts, sgd
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

from hvd_sparse.ddp import compress


class Wrapper(torch.optim.Optimizer):
    """A scaler sees only this, and the hooks are on what it wraps."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state
        self.zero_grad, self.step = inner.zero_grad, inner.step


class GatheringMuon(torch.optim.SGD):
    def step(self):
        dist.all_gather([], torch.zeros(1))


def with_batch_norm():
    return nn.Sequential(mlp(1), nn.BatchNorm1d(WIDTH), mlp(1))


def local(make_model=mlp, make_optimizer=adam, **options):
    return Job("balanced", make_model, make_optimizer, local_steps=3, **options)


def alike(tensors):
    """For each rank, the first that holds the same bits."""
    digests = [None] * dist.get_world_size()
    dist.all_gather_object(digests, ranks.digest(tensors))
    return [digests.index(digest) for digest in digests]


def case_local_steps_keep_a_node_together_and_share_buffers_at_each_exchange():
    for hosts, nodes in (("aaaa", [0, 1, 2, 3]), ("aabb", [0, 0, 2, 2]), ("abca", [0, 1, 2, 0])):
        with on_hosts(hosts):
            job = local(with_batch_norm, ddp={"find_unused_parameters": True})
        for step in range(7):
            job.train([step])
            if step % 3 == 2:
                assert alike(job.module.state_dict().values()) == [0] * 4
            else:
                assert alike(job.module.parameters()) == nodes
                assert alike(job.module.buffers()) == [0, 1, 2, 3]
        assert job.exchange.flush()
        assert alike(job.module.state_dict().values()) == [0] * 4


def case_a_step_that_one_node_skips_counts_there_too():
    def fused(weights):
        return adam(weights, fused=True)

    for make_optimizer in (adam, fused, lambda weights: Wrapper(adam(weights))):
        with on_hosts("aabc"):
            job = local(make_optimizer=make_optimizer)
        scaler = torch.amp.GradScaler("cpu", 1024.0)
        for step in range(6):
            job.optimizer.zero_grad()
            overflows = (step, dist.get_rank()) in ((0, 1), (2, 2), (5, 0))
            scaler.scale(loss_of(job.model, step) * (torch.inf if overflows else 1)).backward()
            scaler.step(job.optimizer)
            scaler.update()
            assert alike(job.module.parameters()) == ([0] * 4 if step % 3 == 2 else [0, 0, 2, 3])
        assert scaler.get_scale() == [256, 256, 512, 1024][dist.get_rank()]
        assert all(weight.isfinite().all() for weight in job.module.parameters())


def case_local_steps_with_accumulation_a_scheduler_and_two_optimizers():
    with on_hosts("aabb"):
        job = Job(None)
        weights = list(job.module.parameters())
        optimizers = [adam(weights[::2]), sgd(weights[1::2])]
        exchange = compress(job.model, optimizers, "extreme", local_steps=2, timeout=60)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in optimizers]
    for step in range(4):
        job.model.zero_grad()
        for part in range(3):
            with job.model.no_sync() if part == 0 else contextlib.nullcontext():
                loss_of(job.model, 3 * step + part).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        for stepped in (*optimizers, *schedulers):
            stepped.step()
        assert alike(weights) == ([0] * 4 if step % 2 else [0, 0, 2, 2])
    assert [optimizer.param_groups[0]["lr"] for optimizer in optimizers] == [0.01 / 16] * 2
    assert exchange.stats().steps == 2
    optimizers[0].step()
    assert exchange.flush()
    assert alike(weights) == [0] * 4


def case_local_steps_resume_with_each_ranks_own_buffers():
    folder = ranks.folder("buffers")
    with on_hosts("abca"):
        unbroken, broken = local(with_batch_norm).train(range(4)), local(with_batch_norm)
    unbroken.exchange.save_feedback(folder)
    saved = [copy.deepcopy(part.state_dict()) for part in (unbroken.module, unbroken.optimizer)]
    dist.broadcast_object_list(saved)
    broken.module.load_state_dict(saved[0])
    broken.optimizer.load_state_dict(saved[1])
    broken.exchange.load_feedback(folder)
    for step in range(4, 7):
        assert_same(unbroken.train([step]), broken.train([step]))


def case_local_steps_resume_with_a_static_graph():
    folder = ranks.folder("static")
    unbroken, broken = (local(ddp={"static_graph": True}) for _ in range(2))
    unbroken.train(range(4)).exchange.save_feedback(folder)
    broken.exchange.load_feedback(folder)
    assert_same(unbroken.train(range(4, 7)), broken.train(range(4, 7)))


def case_neither_an_empty_micro_batch_nor_a_diagnosis_counts_as_a_step():
    job = local()
    for step in range(6):
        if (step, dist.get_rank()) == (4, 0):
            loss_of(job.module, step).backward()
        job.optimizer.zero_grad()
        with job.model.no_sync():
            (loss_of(job.model, step) * ((step, dist.get_rank()) != (1, 1))).backward()
        loss_of(job.model, step).backward()
        job.optimizer.step()
    assert not job.exchange.flush()


def case_a_copy_of_the_wrapper_is_plain_ddp():
    def reloaded(model):
        torch.save(model, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    job = local(with_batch_norm).train(range(3))
    for clone in (copy.deepcopy, reloaded):
        model = clone(job.model)
        loss_of(model, 9).backward()
        assert alike(weight.grad for weight in model.parameters()) == [0] * 4
        assert model.broadcast_buffers
    assert alike(job.train([3]).module.parameters()) == [0, 1, 2, 3]


def case_the_trace_of_a_lone_rank_tells_forward_from_backward():
    def slow_forward(model, step):
        time.sleep(0.2)
        return loss_of(model, step)

    folder = ranks.folder("local trace")
    with mock.patch.dict(os.environ, HVD_SPARSE_TRACE=str(folder)):
        local().train(range(3)).train(range(3), slow_forward)
    events = json.loads(next(folder.glob(f"rank-{dist.get_rank():05}.*")).read_text())
    total = collections.Counter()
    for event in events["traceEvents"]:
        total[event.get("cat")] += event.get("dur", 0)
    assert total["forward"] >= 0.6e6


def case_a_second_compress_brings_the_nodes_together_and_gives_ddp_its_settings_back():
    job = local(with_batch_norm).train(range(2))
    with pytest.raises(ValueError, match="its state differs by node"):
        compress(job.model, job.optimizer, "safe")
    older, job.optimizer = job.optimizer, adam(job.module.parameters())
    compress(job.model, job.optimizer, "safe", timeout=60)
    assert alike(job.train(range(2)).module.parameters()) == [0] * 4
    assert job.model.broadcast_buffers
    assert not hasattr(older, "_step_supports_amp_scaling")


def case_local_steps_refuse_join_and_what_is_not_alike_on_all_ranks():
    job = local()
    with (
        pytest.raises(RuntimeError, match="Join does not work with local_steps"),
        Join([job.model]),
    ):
        job.train()
    zero = ZeroRedundancyOptimizer(job.module.parameters(), torch.optim.Adam)
    for sharding in (zero, GatheringMuon(job.module.parameters())):
        with pytest.raises(ValueError, match="steps with no collective between the nodes"):
            compress(job.model, sharding, local_steps=4)
    name, _ = next(job.module.named_parameters())
    job.model.parameters_to_ignore.add(name)
    with pytest.raises(ValueError, match=f"average {name}, which DDP was told to ignore"):
        compress(job.model, job.optimizer, local_steps=4)
