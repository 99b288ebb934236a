"""The ways to average gradients that the benchmarks compare."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as post_local
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as powersgd
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hvd_sparse import ddp
from hvd_sparse.bench import torch_group
from hvd_sparse.bench.options import (
    BASELINE,
    DDP_PEERS,
    LOCAL_SGD,
    LOCAL_SGD_PERIOD,
    needs_horovod,
    variant_of,
)
from hvd_sparse.bench.workload import count_parameters
from hvd_sparse.optim import SparseAdamW, SparseSGD

_POWERSGD_DENSE_STEPS = 2  # The fewest that the hook allows.
_POWERSGD_DENSE_SHARE = 0.1  # Of a run, as the hook's documentation advises.
STEPS_TO_SETTLE = _POWERSGD_DENSE_STEPS + 1


@dataclass(frozen=True)
class Trainer:
    """A model and its optimizer, set up for one method."""

    model: nn.Module
    optimizer: Optimizer
    exchange: Any = None  # for our own methods, what has flush() and stats()

    def step(self, batch: Tensor, clip_norm: float | None = None) -> float:
        self.optimizer.zero_grad()
        loss = self.model(batch)
        loss.backward()
        self._update(clip_norm)
        return float(loss.detach())

    def flush(self, clip_norm: float | None = None) -> None:
        if self.exchange is not None and self.exchange.flush(step=False):
            self._update(clip_norm, is_synchronized=self.exchange is self.optimizer)

    def _update(self, clip_norm: float | None, *, is_synchronized: bool = False) -> None:
        optimizer: Any = self.optimizer
        if clip_norm is not None and hasattr(optimizer, "synchronize"):
            optimizer.synchronize()
            is_synchronized = True
        if clip_norm is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), clip_norm)
        with optimizer.skip_synchronize() if is_synchronized else contextlib.nullcontext():
            optimizer.step()


def as_sparse(optimizer: Optimizer) -> Optimizer:
    """The sparse optimizer with the same settings."""
    (group,) = optimizer.param_groups
    kind = SparseSGD if isinstance(optimizer, torch.optim.SGD) else SparseAdamW
    names = ("params", "lr", "momentum", "betas", "weight_decay")
    return kind(**{name: group[name] for name in names if name in group})


def distribute(
    method: str, model: nn.Module, optimizer: Optimizer, run_steps: int | None = None
) -> Trainer:
    """Sets up the baseline, a peer or our own method. Only a run of known length has a warm-up."""
    if method == BASELINE:
        return Trainer(model, optimizer)
    if variant_of(method).is_sparse:
        optimizer = as_sparse(optimizer)
    if needs_horovod(method):
        return _with_horovod(method, model, optimizer, run_steps)
    return _with_ddp(method, model, optimizer, run_steps)


def _with_ddp(
    method: str, model: nn.Module, optimizer: Optimizer, run_steps: int | None
) -> Trainer:
    torch_group.start()
    if method == "ddp-powersgd":
        return Trainer(with_powersgd(model, run_steps or 0)[0], optimizer)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if method == "ddp-fp16":
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if method == LOCAL_SGD:
        return _with_post_local_sgd(wrapped, optimizer, run_steps or 0)
    if method in DDP_PEERS:
        return Trainer(wrapped, optimizer)
    variant = variant_of(method)
    exchange = ddp.compress(
        wrapped,
        optimizer,
        compression=variant.name,
        warmup_steps=None if run_steps else 0,
        staleness=variant.staleness,
        local_steps=variant.local_steps,
    )
    return Trainer(wrapped, optimizer, exchange)


def _with_post_local_sgd(
    wrapped: DistributedDataParallel, optimizer: Optimizer, run_steps: int
) -> Trainer:
    """Dense steps first, as for PowerSGD, and then local ones with averaged weights."""
    dense_steps = round(_POWERSGD_DENSE_SHARE * run_steps)
    state = post_local.PostLocalSGDState(
        None, None, dense_steps, post_local_gradient_allreduce=False
    )
    wrapped.register_comm_hook(state, post_local.post_localSGD_hook)
    # It averages after its steps 0, 4, 8 and so on. One step fewer lets a run end on an average.
    averager = PeriodicModelAverager(LOCAL_SGD_PERIOD, dense_steps + LOCAL_SGD_PERIOD - 1)
    optimizer.register_step_post_hook(lambda *_: averager.average_parameters(wrapped.parameters()))
    return Trainer(wrapped, optimizer)


def _with_horovod(
    method: str, model: nn.Module, optimizer: Optimizer, run_steps: int | None
) -> Trainer:
    # Late, since the other methods need no Horovod.
    import horovod.torch as stock

    import hvd_sparse.torch as hvd
    from hvd_sparse.bench import torch_topk

    # Horovod caches its plan for a tensor by name, so methods must not share names.
    named = list(model.named_parameters(prefix=f"{method}.{run_steps}" if run_steps else method))
    if method in ("horovod", "horovod-fp16"):
        compression = stock.Compression.none if method == "horovod" else stock.Compression.fp16
        return Trainer(model, stock.DistributedOptimizer(optimizer, named, compression))
    if method == "torch-topk":
        torch_topk.attach(optimizer, named, density=0.01)
        return Trainer(model, optimizer)
    variant = variant_of(method)
    optimizer = hvd.DistributedOptimizer(
        optimizer,
        named,
        variant.name,
        warmup_steps=None if run_steps else 0,
        staleness=variant.staleness,
        local_steps=variant.local_steps,
    )
    return Trainer(model, optimizer, exchange=optimizer)


def with_powersgd(model: nn.Module, run_steps: int) -> tuple[nn.Module, powersgd.PowerSGDState]:
    # One bucket: the hook starts collectives from callbacks, and with several buckets Gloo's
    # ranks can start them in different orders.
    whole_model_mib = 4 * count_parameters(model) // 2**20 + 1
    wrapped = DistributedDataParallel(
        model, gradient_as_bucket_view=True, bucket_cap_mb=whole_model_mib
    )
    state = powersgd.PowerSGDState(
        None,
        matrix_approximation_rank=4,
        start_powerSGD_iter=max(round(_POWERSGD_DENSE_SHARE * run_steps), _POWERSGD_DENSE_STEPS),
    )
    wrapped.register_comm_hook(state, powersgd.powerSGD_hook)
    return wrapped, state
