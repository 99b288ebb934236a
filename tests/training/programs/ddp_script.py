"""Runs a program through `hvd_sparse.ddp`, in the loop of any DDP script."""

import contextlib
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel

from hvd_sparse import ddp
from programs.model import SOMETIMES_UNUSED
from programs.operations import AddParameter, Freeze, Step
from programs.script import CommonScript


def init():
    dist.init_process_group("gloo")
    return dist.get_rank()


def shutdown():
    dist.destroy_process_group()


def leaves_out_parameters(operation):
    if isinstance(operation, Step):
        return bool(operation.unused_on)
    inner = getattr(operation, "operations", ())
    return isinstance(operation, (AddParameter, Freeze)) or any(map(leaves_out_parameters, inner))


class Script(CommonScript):
    """A DDP script, whose gradients may be views of DDP's buckets."""

    def wrap(self, **options):
        self.parallel_model = DistributedDataParallel(
            self.model,
            find_unused_parameters=leaves_out_parameters(self.program),
            gradient_as_bucket_view=self.program.flat_gradients,
            bucket_cap_mb=0.01 if self.program.several_buckets else None,
        )
        if self.program.compression is None:
            return SimpleNamespace(flush=lambda **_: False, set_compression=lambda _: None)
        return ddp.compress(self.parallel_model, self.optimizer, **options)

    def zero_gradients(self, step):
        super().zero_gradients(step)
        # Whether the optimizer steps an unused parameter must not depend on the last resume.
        weight = self.model.get_parameter(SOMETIMES_UNUSED)
        if step.unused_on and not step.set_to_none and weight.requires_grad and weight.grad is None:
            weight.grad = torch.zeros_like(weight)

    def compute_gradients(self, step):
        for index in range(step.passes):
            reduces = step.reduces_every_pass or index == step.passes - 1
            with contextlib.nullcontext() if reduces else self.parallel_model.no_sync():
                self.scaled_loss(self.parallel_model, step, index).backward()

    def broadcast(self, root_rank):
        parts = (self.model, self.optimizer, self.scaler)
        states = [part.state_dict() for part in parts]
        dist.broadcast_object_list(states, root_rank)
        if self.rank != root_rank:
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)

    def join(self, steps, busy_rank):
        with Join([self.parallel_model]):
            for step in steps:
                self.step(step)
        self.broadcast(busy_rank)
