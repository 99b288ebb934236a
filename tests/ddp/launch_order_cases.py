"""NCCL needs one order of launches on all ranks. Gloo stands in for it, and the order is noted."""

import time
from unittest import mock

import torch
import torch.distributed as dist
from front_ends import Job, loss_of, mlp

from hvd_sparse.transport import c10d


class _Collective(torch.autograd.Function):
    """Stands for a layer that launches a collective in its backward pass, as SyncBatchNorm does."""

    @staticmethod
    def forward(context, hidden, launched):
        context.launched = launched
        return hidden.view_as(hidden)

    @staticmethod
    def backward(context, gradient):
        context.launched.append("the model's")
        return gradient, None


def noted_job(name, launched, **options):
    def connect(*arguments, real=c10d.connect, **keywords):
        transport = real(*arguments, **keywords)
        transport.has_nccl = True

        def allgather(label, *rest, real=transport.allgather, **keywords):
            launched.extend([f"{name} {label}"] * label.endswith(".gather"))
            return real(label, *rest, **keywords)

        transport.allgather = allgather
        return transport

    with mock.patch.object(c10d, "connect", connect):
        job = Job("safe", lambda: mlp(8), **options).train([0, 1])
    for block in job.module:
        block.register_forward_hook(lambda _, __, output: _Collective.apply(output, launched))
    return job


def assert_one_order(jobs, launched):
    """Returns the order. The ranks take turns to be late, so the other's status is too."""
    for step in range(2):
        launched.clear()
        loss = sum(loss_of(job.model, step) for job in jobs)
        time.sleep(0.3 * (dist.get_rank() == step))
        loss.backward()
        for job in jobs:
            job.optimizer.step()
            job.optimizer.zero_grad()
        dist.all_gather_object(everyones := [None] * dist.get_world_size(), launched)
        assert everyones[0] == everyones[1]
    for job in jobs:
        job.exchange.flush()
    return everyones[0]


def case_buckets_and_the_models_collectives_launch_in_one_order():
    launched = []
    order = assert_one_order([noted_job("ours", launched)], launched)
    last_of_the_model = len(order) - order[::-1].index("the model's") - 1
    assert any(launch.startswith("ours") for launch in order[:last_of_the_model])  # they overlap


def case_so_do_two_models_in_one_pass_and_delayed_buckets():
    for staleness in (0, 1):
        launched = []
        jobs = [noted_job(name, launched, staleness=staleness) for name in ("first", "second")]
        order = assert_one_order(jobs, launched)
        assert {launch.split()[0] for launch in order} == {"first", "second", "the"}
