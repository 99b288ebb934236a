"""One rank's training loop, under DDP or Horovod, with or without compression."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import hvd_sparse.ddp
from hvd_sparse.toolkit.job import Job
from hvd_sparse.toolkit.workloads.tasks import Task, TransformerTask


@dataclass(frozen=True)
class Trainer:
    """A model that maps a batch to its loss, and the model's optimizer."""

    model: nn.Module
    optimizer: Optimizer
    exchange: Any = None  # with hvd_sparse, the object that has flush() and stats()

    def step(self, batch: Tensor, clip_norm: float | None = None) -> float:
        """Train on one batch, and return its loss."""
        self.optimizer.zero_grad()
        loss = self.model(batch)
        loss.backward()
        self.update(clip_norm)
        return float(loss.detach())

    def update(self, clip_norm: float | None, *, is_synchronized: bool = False) -> None:
        """Clip the reduced gradients, and step the optimizer."""
        optimizer: Any = self.optimizer
        if clip_norm is not None:
            if hasattr(optimizer, "synchronize"):  # Horovod would reduce only in step().
                optimizer.synchronize()
                is_synchronized = True
            nn.utils.clip_grad_norm_(self.model.parameters(), clip_norm)
        with optimizer.skip_synchronize() if is_synchronized else contextlib.nullcontext():
            optimizer.step()

    def flush(self, clip_norm: float | None = None) -> None:
        """Apply what staleness or local steps have held back, so that the replicas are equal."""
        if self.exchange is not None and self.exchange.flush(step=False):
            self.update(clip_norm, is_synchronized=self.exchange is self.optimizer)

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate

    def train(self, job: Job, task: Task, steps: int, seed: int) -> Iterator[float]:
        """Train on this rank's share of each of the task's batches, and yield each step's loss."""
        for step, batch in enumerate(islice(task.batches(seed), steps)):
            self.set_learning_rate(task.learning_rate(step, steps))
            yield self.step(batch.chunk(job.size)[job.rank], task.clip_norm)


def with_ddp(model: nn.Module, optimizer: Optimizer, spec: str | None, **options: Any) -> Trainer:
    """Set up stock DDP if `spec` is None, and otherwise `hvd_sparse.ddp.compress(**options)`."""
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    exchange = spec and hvd_sparse.ddp.compress(wrapped, optimizer, spec, **options)
    return Trainer(wrapped, optimizer, exchange)


def with_horovod(
    model: nn.Module, optimizer: Optimizer, spec: str | None, prefix: str = "", **options: Any
) -> Trainer:
    """Set up stock Horovod if `spec` is None, and otherwise our `DistributedOptimizer(**options)`.

    Horovod caches a tensor's size by its name, so each model of a job needs its own `prefix`.
    """
    # Late, since DDP needs no Horovod.
    import horovod.torch as stock

    import hvd_sparse.torch as hvd

    named = list(model.named_parameters(prefix))
    if spec is None:
        return Trainer(model, stock.DistributedOptimizer(optimizer, named, **options))
    optimizer = hvd.DistributedOptimizer(optimizer, named, spec, **options)
    return Trainer(model, optimizer, exchange=optimizer)


@torch.no_grad()
def held_out_loss(job: Job, task: TransformerTask, model: nn.Module) -> float:
    """Return the mean loss on the task's held-out batches, which the ranks share out."""
    batches = task.held_out()
    own_sum = sum(float(model(batch)) for batch in batches[job.rank :: job.size])
    return sum(job.gather(own_sum)) / len(batches)
