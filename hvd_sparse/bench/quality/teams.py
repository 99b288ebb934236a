"""All ranks of a training job, in one process."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

import hvd_sparse.torch as hvd
from hvd_sparse import parse_spec
from hvd_sparse.bench import methods, workload
from hvd_sparse.bench.options import Variant
from hvd_sparse.bench.quality.tasks import Task
from hvd_sparse.bench.ranks import start_lone_group
from hvd_sparse.codecs.recipes import Recipe, local_recipe, recipe_for
from hvd_sparse.reducer.metrics import ring_bytes
from hvd_sparse.sync.momentum import family_of
from hvd_sparse.torch.distributed import Distributed
from hvd_sparse.transport.local import make_local_transports

CONTROLS_PRESET = "balanced"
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


def _clip(task: Task, model: nn.Module) -> None:
    if task.clip_norm is not None:
        nn.utils.clip_grad_norm_(model.parameters(), task.clip_norm)


def _set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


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
        self._models = [task.make_model(seed) for _ in range(ranks)]
        self.model = self._models[0]
        convert = methods.as_sparse if variant.is_sparse else lambda optimizer: optimizer
        self._optimizers = [
            hvd.DistributedOptimizer(
                convert(task.make_optimizer(model)),
                model.named_parameters(),
                variant.name,
                process_set=world,
                momentum=momentum,
                staleness=variant.staleness,
                local_steps=variant.local_steps,
                warmup_steps=None if momentum == "auto" else 0,
            )
            for model, world in zip(self._models, make_local_transports("a" * ranks), strict=True)
        ]

    def step(self, batch: Tensor, learning_rate: float) -> tuple[float, float]:
        total = 0.0
        shares = batch.tensor_split(len(self._models))
        for model, optimizer, share in zip(self._models, self._optimizers, shares, strict=True):
            optimizer.zero_grad()
            loss = model(share) * (len(share) * len(shares) / len(batch))
            loss.backward()
            total += loss.item() / len(shares)

        def update(model: nn.Module, optimizer: Distributed) -> None:
            optimizer.synchronize()
            _clip(self._task, model)
            _set_rate(optimizer, learning_rate)
            with optimizer.skip_synchronize():
                optimizer.step()

        # Only here does a rank wait for the others, so only this needs threads.
        list(self._pool.map(update, self._models, self._optimizers))
        return total, self._new_bytes()

    def finish(self) -> float:
        if self._is_local:
            list(self._pool.map(lambda optimizer: optimizer.flush(), self._optimizers))
        return self._new_bytes()

    def _new_bytes(self) -> float:
        before = self._bytes_sent
        meters = (optimizer._session.reducer.meter for optimizer in self._optimizers)
        self._bytes_sent = sum(meter.stats({}).bytes_sent for meter in meters)
        ranks = len(self._models)
        dense = ranks * ring_bytes(4 * workload.count_parameters(self.model), ranks)
        return (self._bytes_sent - before) / dense


class _Dense(Team):
    """One replica on the whole batch, which is what an exact allreduce amounts to."""

    def __init__(self, task: Task, seed: int, momentum_cap: float | None = None) -> None:
        self._task = task
        self.model = self._trained = task.make_model(seed)
        self._optimizer = task.make_optimizer(self.model)
        self._rate_factor = 1.0
        for group in self._optimizer.param_groups if momentum_cap is not None else ():
            self._cap_momentum(group, momentum_cap)

    def step(self, batch: Tensor, learning_rate: float) -> tuple[float, float]:
        _set_rate(self._optimizer, learning_rate * self._rate_factor)
        self._optimizer.zero_grad()
        loss = self._trained(batch)
        loss.backward()
        _clip(self._task, self.model)
        self._optimizer.step()
        return loss.item(), 1.0

    def _cap_momentum(self, group: dict[str, Any], cap: Any) -> None:
        if "betas" in group:
            group["betas"] = (cap, group["betas"][1])
        else:
            self._rate_factor = (1 - cap) / (1 - group["momentum"])
            group["momentum"] = cap


class _PowerSgd(_Dense):
    """PyTorch's own hook. It is linear, so one replica on the whole batch stands for any number."""

    def __init__(self, task: Task, seed: int, steps: int) -> None:
        super().__init__(task, seed)
        self._trained, self._state = methods.with_powersgd(self.model, steps)

    def step(self, batch: Tensor, learning_rate: float) -> tuple[float, float]:
        before = self._state.total_numel_after_compression
        loss, _ = super().step(batch, learning_rate)
        values = self._state.total_numel_after_compression - before
        return loss, values / workload.count_parameters(self.model) or 1.0


def recipe_of(method: str, task: Task) -> Recipe:
    """The one that `method` trains with."""
    if method in ("dense", "textbook-topk", "powersgd"):
        return Recipe()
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
