"""All ranks of a training job, in one process."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hvd_sparse import parse_spec
from hvd_sparse.bench import methods
from hvd_sparse.bench.diloco import DiLoCo
from hvd_sparse.bench.options import DILOCO, FLAT_CONTROL, Variant
from hvd_sparse.codecs.recipes import Recipe, local_recipe, recipe_for
from hvd_sparse.reducer.config import is_compressible
from hvd_sparse.sync.local.damping import damp
from hvd_sparse.sync.local.outer_optimizer import OuterOptimizer, OuterStep, with_metadata
from hvd_sparse.sync.momentum import family_of
from hvd_sparse.toolkit.job import start_lone_group
from hvd_sparse.toolkit.trainer import Trainer, with_horovod
from hvd_sparse.toolkit.workloads import models
from hvd_sparse.toolkit.workloads.tasks import Task
from hvd_sparse.transport.local import make_local_transports

CONTROLS_PRESET = "balanced"
CONTROLS_INTERVAL = 4
TEXTBOOK_TOPK = "topk:0.01"


class Team(ABC):
    """All ranks of a job that trains with one method.

    Bytes are counted as a share of dense, since a ring's factor is alike for all methods.
    """

    model: nn.Module

    @abstractmethod
    def step(self, batch: Tensor, learning_rate: float) -> tuple[float, float]:
        """Returns the loss, and the step's bytes over those of a dense step."""

    def finish(self) -> float:
        """Makes the replicas alike, and returns the bytes that this took, in dense steps."""
        return 0.0


def ring_allreduce_bytes(parameters: int, ranks: int) -> float:
    """Return what each rank sends in a dense allreduce of float32 gradients."""
    return 4 * parameters * 2 * (ranks - 1) / ranks


def _backward_on_shares(trainers: Sequence[Trainer], batch: Tensor, learning_rate: float) -> float:
    """Give each rank the gradient of its share, and return the whole batch's loss."""
    total = 0.0
    shares = batch.tensor_split(len(trainers))
    for trainer, share in zip(trainers, shares, strict=True):
        trainer.set_learning_rate(learning_rate)
        trainer.optimizer.zero_grad()
        loss = trainer.model(share) * (len(share) * len(shares) / len(batch))
        loss.backward()
        total += loss.item() / len(shares)
    return total


class _Compressed(Team):
    """Each rank has its own replica and `DistributedOptimizer`."""

    def __init__(
        self,
        task: Task,
        seed: int,
        ranks: int,
        pool: ThreadPoolExecutor,
        variant: Variant,
        momentum: Literal["auto", "keep"],
    ) -> None:
        self._task = task
        self._pool = pool
        self._is_local = variant.local_steps > 1
        self._bytes_sent = 0
        self._trainers = []
        for transport in make_local_transports("a" * ranks):
            model = task.make_model(seed)
            optimizer = task.make_optimizer(model)
            trainer = with_horovod(
                model,
                methods.as_sparse(optimizer) if variant.is_sparse else optimizer,
                variant.name,
                process_set=transport,
                momentum=momentum,
                staleness=variant.staleness,
                local_steps=variant.local_steps,
                warmup_steps=None if momentum == "auto" else 0,
            )
            self._trainers.append(trainer)
        self.model = self._trainers[0].model

    def step(self, batch: Tensor, learning_rate: float) -> tuple[float, float]:
        loss = _backward_on_shares(self._trainers, batch, learning_rate)
        # Only in the update does a rank wait for the others, so only that needs threads.
        list(self._pool.map(self._update, self._trainers))
        return loss, self._new_bytes()

    def _update(self, trainer: Trainer) -> None:
        trainer.update(self._task.clip_norm)
        if self._is_local:  # A sync may be left to the forward passes, but those run in turn here.
            trainer.exchange._session.sync.come_to_rest()  # noqa: SLF001

    def finish(self) -> float:
        if self._is_local:
            list(self._pool.map(lambda trainer: trainer.exchange.flush(), self._trainers))
        return self._new_bytes()

    def _new_bytes(self) -> float:
        """Return the bytes that were sent since the last call, in dense steps."""
        before = self._bytes_sent
        self._bytes_sent = sum(trainer.exchange.stats().bytes_sent for trainer in self._trainers)
        ranks = len(self._trainers)
        dense = ranks * ring_allreduce_bytes(models.count_parameters(self.model), ranks)
        return (self._bytes_sent - before) / dense


class _Dense(Team):
    """One replica on the whole batch, which is what an exact allreduce amounts to."""

    def __init__(self, task: Task, seed: int, momentum_cap: float | None = None) -> None:
        self._task = task
        self.model = task.make_model(seed)
        self._trainer = Trainer(self.model, task.make_optimizer(self.model))
        self._learning_rate_factor = 1.0
        if momentum_cap is None:
            return
        (group,) = self._trainer.optimizer.param_groups
        if "betas" in group:
            group["betas"] = (momentum_cap, group["betas"][1])
        else:  # As the recipe does, keep SGD's effective learning rate, lr / (1 - momentum).
            self._learning_rate_factor = (1 - momentum_cap) / (1 - group["momentum"])
            group["momentum"] = momentum_cap

    def step(self, batch: Tensor, learning_rate: float) -> tuple[float, float]:
        self._trainer.set_learning_rate(learning_rate * self._learning_rate_factor)
        return self._trainer.step(batch, self._task.clip_norm), 1.0


class _FlatControl(_Dense):
    """Dense training that borrows the recipe of local steps, to show what that gains by itself."""

    def __init__(self, task: Task, seed: int) -> None:
        self._recipe = local_recipe(CONTROLS_INTERVAL)
        super().__init__(task, seed, self._recipe.momentum_cap)
        self._outer = OuterOptimizer()
        for name, weight in self.model.named_parameters():
            self._outer.take(name, weight.detach())
        self._steps = 0

    def step(self, batch: Tensor, learning_rate: float) -> tuple[float, float]:
        result = super().step(batch, learning_rate)
        self._steps += 1
        if self._steps % CONTROLS_INTERVAL == 0:
            self._take_outer_step()
        return result

    @torch.no_grad()
    def _take_outer_step(self) -> None:
        outer, weights = self._outer, dict(self.model.named_parameters())
        changes = {name: outer.pseudo_gradient(name, weights[name], 0) for name in weights}
        for name, change in changes.items():
            changes[name] = damp(
                change,
                weights[name],
                1.0,
                steps=CONTROLS_INTERVAL,
                flattens=is_compressible(change),
            )
        rates = dict.fromkeys(weights, 1.0)
        outer.step(
            with_metadata(changes), OuterStep(rates, self._recipe.outer_momentum, rates, 1, ())
        )
        for name, weight in weights.items():
            weight.copy_(outer.weights[name])


class _DiLoCo(Team):
    """Each rank has its own replica and optimizer, as the task sets them up."""

    def __init__(self, task: Task, seed: int, ranks: int, interval: int) -> None:
        self._task = task
        replicas = [task.make_model(seed) for _ in range(ranks)]
        self.model = replicas[0]
        self._trainers = [Trainer(model, task.make_optimizer(model)) for model in replicas]
        self._diloco = DiLoCo(replicas, interval)

    def step(self, batch: Tensor, learning_rate: float) -> tuple[float, float]:
        syncs = self._diloco.syncs
        loss = _backward_on_shares(self._trainers, batch, learning_rate)
        for trainer in self._trainers:
            trainer.update(self._task.clip_norm)
        self._diloco.step()
        return loss, self._diloco.syncs - syncs

    def finish(self) -> float:
        syncs = self._diloco.syncs
        self._diloco.flush()
        return self._diloco.syncs - syncs


class _PowerSgd(_Dense):
    """PyTorch's own hook. It is linear, so one replica on the whole batch stands for any number."""

    def __init__(self, task: Task, seed: int, steps: int) -> None:
        super().__init__(task, seed)
        wrapped, self._state = methods.with_powersgd(self.model, steps)
        self._trainer = Trainer(wrapped, self._trainer.optimizer)

    def step(self, batch: Tensor, learning_rate: float) -> tuple[float, float]:
        before = self._state.total_numel_after_compression
        loss, _ = super().step(batch, learning_rate)
        values = self._state.total_numel_after_compression - before
        return loss, values / models.count_parameters(self.model) or 1.0


def recipe_of(method: str, task: Task) -> Recipe:
    """Return the recipe that `method` trains with."""
    if method in ("dense", "textbook-topk", "powersgd", *DILOCO):
        return Recipe()
    if method == FLAT_CONTROL:
        return local_recipe(CONTROLS_INTERVAL)
    family = family_of(task.make_optimizer(task.make_model(0)))
    variant = Variant.of(CONTROLS_PRESET if method == "control" else method)
    recipe = recipe_for(parse_spec(variant.name), family)
    if method == "control":
        return Recipe(recipe.momentum_cap)
    if variant.local_steps > 1:
        return replace(local_recipe(variant.local_steps), mild_spec=recipe.mild_spec)
    return recipe


@contextlib.contextmanager
def assemble(method: str, task: Task, seed: int, ranks: int, steps: int) -> Iterator[Team]:
    if method in ("dense", "control"):
        yield _Dense(task, seed, recipe_of(method, task).momentum_cap)
    elif method == FLAT_CONTROL:
        yield _FlatControl(task, seed)
    elif method in DILOCO:
        yield _DiLoCo(task, seed, ranks, Variant.of(method).local_steps)
    elif method == "powersgd":
        start_lone_group()
        try:
            yield _PowerSgd(task, seed, steps)
        finally:
            dist.destroy_process_group()
    else:
        threads = (torch.get_num_threads(),)
        with ThreadPoolExecutor(ranks, initializer=torch.set_num_threads, initargs=threads) as pool:
            if method == "textbook-topk":
                yield _Compressed(task, seed, ranks, pool, Variant.of(TEXTBOOK_TOPK), "keep")
            else:
                yield _Compressed(task, seed, ranks, pool, Variant.of(method), "auto")
