"""The ways to average gradients that the benchmarks compare."""

from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as post_local
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as powersgd
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hvd_sparse.bench import options
from hvd_sparse.bench.diloco import DiLoCo
from hvd_sparse.optim import SparseAdamW, SparseSGD
from hvd_sparse.toolkit.trainer import Trainer, with_ddp, with_horovod
from hvd_sparse.toolkit.workloads.models import count_parameters

_POWERSGD_DENSE_STEPS = 2  # The fewest that the hook allows.
_POWERSGD_DENSE_SHARE = 0.1  # Of a run, as the hook's documentation advises.
STEPS_TO_SETTLE = _POWERSGD_DENSE_STEPS + 1


def as_sparse(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer of `hvd_sparse.optim` that has the same settings."""
    (group,) = optimizer.param_groups
    kind = SparseSGD if isinstance(optimizer, torch.optim.SGD) else SparseAdamW
    names = ("params", "lr", "momentum", "betas", "weight_decay")
    return kind(**{name: group[name] for name in names if name in group})


def distribute(method: str, model: nn.Module, optimizer: Optimizer, run_steps: int = 0) -> Trainer:
    """Set a model up for the baseline, a peer or one of our own methods.

    `run_steps` is the length of a whole training run. Without it, no method has a warm-up. A method
    that uses DDP needs `Job.start_torch_distributed()` first.
    """
    if method == options.BASELINE:
        return Trainer(model, optimizer)
    if method in options.DDP_PEERS:
        return _with_ddp_peer(method, model, optimizer, run_steps)
    prefix = f"{method}.{run_steps}"
    if method in options.PEERS:
        return _with_horovod_peer(method, model, optimizer, prefix)
    variant = options.variant_of(method)
    if variant.is_sparse:
        optimizer = as_sparse(optimizer)
    settings: dict[str, Any] = {
        "warmup_steps": None if run_steps else 0,
        "staleness": variant.staleness,
        "local_steps": variant.local_steps,
    }
    if options.needs_horovod(method):
        return with_horovod(model, optimizer, variant.name, prefix, **settings)
    return with_ddp(model, optimizer, variant.name, **settings)


def _with_ddp_peer(method: str, model: nn.Module, optimizer: Optimizer, run_steps: int) -> Trainer:
    if method == "ddp-powersgd":
        return Trainer(with_powersgd(model, run_steps)[0], optimizer)
    if method in options.DILOCO:
        diloco = DiLoCo([model], options.variant_of(method).local_steps)
        optimizer.register_step_post_hook(diloco.step)
        return Trainer(model, optimizer)
    trainer = with_ddp(model, optimizer, None)
    assert isinstance(trainer.model, DistributedDataParallel)
    if method == "ddp-fp16":
        trainer.model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if method == options.LOCAL_SGD:
        _add_post_local_sgd(trainer.model, optimizer, run_steps)
    return trainer


def _add_post_local_sgd(model: DistributedDataParallel, optimizer: Optimizer, steps: int) -> None:
    """Take as many dense steps as PowerSGD does, and then local ones with averaged weights."""
    dense_steps = round(_POWERSGD_DENSE_SHARE * steps)
    state = post_local.PostLocalSGDState(
        None, None, dense_steps, post_local_gradient_allreduce=False
    )
    model.register_comm_hook(state, post_local.post_localSGD_hook)
    # It averages after its steps 0, 4, 8 and so on. One step fewer lets a run end on an average.
    interval = options.LOCAL_SGD_INTERVAL
    averager = PeriodicModelAverager(interval, dense_steps + interval - 1)
    optimizer.register_step_post_hook(lambda *_: averager.average_parameters(model.parameters()))


def _with_horovod_peer(method: str, model: nn.Module, optimizer: Optimizer, prefix: str) -> Trainer:
    # Late, since the other methods need no Horovod.
    import hvd_sparse.torch as hvd
    from hvd_sparse.bench import torch_topk

    if method == "torch-topk":
        torch_topk.attach(optimizer, model.named_parameters(prefix), density=0.01)
        return Trainer(model, optimizer)
    compression = hvd.Compression.none if method == "horovod" else hvd.Compression.fp16
    return with_horovod(model, optimizer, None, prefix, compression=compression)


def with_powersgd(model: nn.Module, run_steps: int) -> tuple[nn.Module, powersgd.PowerSGDState]:
    """Wrap a model in DDP with PyTorch's PowerSGD hook. Return it, and the hook's state."""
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
