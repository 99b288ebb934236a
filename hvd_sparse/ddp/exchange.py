"""`compress`, and the object that it returns."""

import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hvd_sparse.ddp import sharded
from hvd_sparse.ddp.backward_sync import BackwardSync, WrapperlessSync
from hvd_sparse.ddp.hook import DdpSync, check_wrapper
from hvd_sparse.ddp.local_sync import LocalDdpSync, check_whole_replicas
from hvd_sparse.environment import Default, chosen_timeout
from hvd_sparse.reducer.config import check_exclude
from hvd_sparse.reducer.metrics import Stats
from hvd_sparse.reducer.rules import matches, read_rules
from hvd_sparse.sync.parameters import Parameters, optimizers_within, parameters_of
from hvd_sparse.sync.session import Folder, make_config
from hvd_sparse.training import stopping
from hvd_sparse.training.launch_check import check_sees_all_ranks
from hvd_sparse.transport import c10d
from hvd_sparse.transport.local import make_local_transports

_syncs: weakref.WeakKeyDictionary[nn.Module, weakref.ref[BackwardSync]] = (
    weakref.WeakKeyDictionary()
)


class GradientExchange:
    """Controls the compression of one model. It goes on if the script drops this object."""

    def __init__(self, sync: BackwardSync, optimizers: Sequence[Optimizer]) -> None:
        self._sync = sync
        self._optimizers = optimizers

    def stats(self) -> Stats:
        """It reads all the residuals, so a script that is short of time calls it now and then."""
        return self._sync.stats()

    def flush(self, *, step: bool = True) -> bool:
        """Applies the gradient that `staleness=1` still holds, and tells whether there was one.

        Every rank must call it, between two steps. With `step=False` it only sets every `.grad`,
        as `backward()` does, so that the script can unscale or clip before its own `step()`.

        With `local_steps` it exchanges the weights' changes now, which makes the replicas
        identical. That leaves no gradient, so with `step=False` it returns False.
        """
        sync = self._sync
        if sync.local is not None:
            return sync.local.flush() and step
        if step and sync.loss_scale.scaler is not None and sync.has_delayed_gradient:
            raise RuntimeError(
                "The gradient that flush() would apply is still scaled. Call flush(step=False) in"
                " place of backward(), and if it returns True, scaler.step() and scaler.update()."
            )
        if not sync.flush(gradients := sync.parameters.gradients()):
            return False
        if step:
            for optimizer in self._optimizers:
                optimizer.step()
            sync.clear_gradients(gradients)
        return True

    def set_compression(self, compression: Any) -> None:
        """Takes what `compression=` takes. Every rank must call it alike, between two steps.

        What is still unsent carries over to the new method.
        """
        names = self._sync.parameters.names()
        self._sync.set_rules(read_rules(_with_plain_globs(compression, names), names))

    def save_feedback(self, directory: Folder) -> None:
        """Saves what `state_dict()` leaves out. Every rank must call it, between two steps."""
        self._sync.save_feedback(directory)

    def load_feedback(self, directory: Folder) -> None:
        """Loads what `save_feedback` saved. Every rank must call it, between two steps."""
        self._sync.load_feedback(directory)


def compress(
    model: nn.Module,
    optimizer: Optimizer | Iterable[Optimizer],
    compression: Any = None,
    *,
    exclude: str | Iterable[str] | None = None,
    warmup_steps: int | None = None,
    momentum: str = "auto",
    staleness: int = 0,
    local_steps: int = 1,
    timeout: float | Default | None = Default.DEFAULT,
    group: Any = None,
) -> GradientExchange:
    """Makes `model` reduce its gradients compressed. Every rank must call it, and it waits for all.

    A second call for the same model, as for a new optimizer or wrapper, replaces the settings
    and keeps the feedback.

    Args:
        model: a `DistributedDataParallel`, or a model that `fully_shard` has sharded. In a job of
            one process it may be any model, and nothing is compressed.
        optimizer: the model's optimizer, or a list of all of them.
        compression: a spec such as `"topk:0.01"`, or a dict of specs by parameter glob in which the
            first match wins. The default is `HVD_SPARSE_COMPRESSION`, or else `"safe"`.
        exclude: globs of parameter names that stay uncompressed.
        warmup_steps: how many steps stay uncompressed at first. By default, a strong method's
            first steps travel in 4 bits.
        momentum: `"auto"` applies the method's recipe, which may cap the optimizer's momentum
            during `step()` and decay the residual. `"keep"` does neither.
        staleness: with 1, a step after the warm-up applies the gradient of the step before, so that
            the exchange overlaps a whole step. Call `flush()` after the last one.
        local_steps: with H above 1, each node steps by itself, and every H steps the nodes exchange
            their weights' changes, compressed. Call `flush()` before you evaluate or save.
        timeout: seconds of waiting before `StallError`, or None. The default is
            `HVD_SPARSE_TIMEOUT`, or else the process group's own.
        group: for a sharded model, the ranks that hold the same shard as this one. For DDP, it is
            the wrapper's own group.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compress() takes the model first, not {type(model).__name__}.")
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    is_ddp = isinstance(model, DistributedDataParallel)
    optimizers = _check_optimizers(optimizer)
    module = model.get_submodule("module") if is_ddp else model
    parameters = _find_parameters(module, optimizers)
    names = parameters.names()
    config = make_config(
        parameters,
        read_rules(_with_plain_globs(compression, names), names),
        exclude=check_exclude(_with_plain_globs(_as_list(exclude), names), names),
        given_warmup_steps=warmup_steps,
        momentum=momentum,
        staleness=staleness,
        local_steps=local_steps,
        timeout_s=chosen_timeout(timeout)
        or c10d.timeout_of(model.process_group if is_ddp else group),
    )
    if config.local_steps > 1:
        check_whole_replicas(model, optimizers)

    earlier = _syncs[module]() if module in _syncs else None
    if earlier is not None and earlier.local is not None:
        earlier.check_successor(parameters, config)
        earlier.local.flush()

    sync: BackwardSync
    weights = parameters.all().values()
    if isinstance(model, DistributedDataParallel):
        transport = c10d.connect(check_wrapper(model, group), config.timeout_s, weights)
        kind = LocalDdpSync if config.local_steps > 1 else DdpSync
        sync = kind(model, parameters, transport, config)
    elif sharded.is_sharded(model):
        transport = c10d.connect(sharded.check_shards(model, group), config.timeout_s, weights)
        sync = sharded.ShardedSync(model, parameters, transport, config)
    elif dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        _refuse_replicate(model)
        raise TypeError(
            f"compress() got a {type(model).__name__}, whose gradients nothing reduces. Wrap it in"
            " DistributedDataParallel first, or pass what accelerator.prepare() returned."
        )
    else:
        remedy = (
            "Start the script with torchrun, and pass a DistributedDataParallel or what"
            " accelerator.prepare() returned. Without a GPU, use Accelerator(cpu=True)."
        )
        check_sees_all_ranks("compress()", 1, remedy)
        sync = WrapperlessSync(parameters, make_local_transports(["here"])[0], config)
    if earlier is not None:
        sync.take_over(earlier)
        if earlier.compressing.transport is not None:
            earlier.compressing.transport.close()
    _syncs[module] = weakref.ref(sync)
    return GradientExchange(sync, optimizers)


def should_stop() -> bool:
    """Whether any rank has had SIGTERM or SIGUSR1. Every rank must call it, at the same steps.

    From the first call on, these signals no longer end the process. Once true, it stays true.
    """
    timeout_s = chosen_timeout(Default.DEFAULT) or c10d.timeout_of(None)
    if dist.is_available() and dist.is_initialized():
        return stopping.should_stop(lambda: c10d.shared_transport(None, timeout_s), timeout_s)
    return stopping.should_stop(lambda: make_local_transports(["here"])[0], timeout_s)


def _refuse_replicate(model: nn.Module) -> None:
    composable = sys.modules.get("torch.distributed._composable.replicate")
    if any(isinstance(part, getattr(composable, "DDP", ())) for part in model.modules()):
        raise TypeError(
            "replicate() makes its DDP only in the first forward pass, so compress() has nothing to"
            " hook into. Use model = DistributedDataParallel(model) in its place."
        )


def _check_optimizers(optimizer: Any) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    if not optimizers or not all(hasattr(given, "param_groups") for given in optimizers):
        raise TypeError(
            "compress() takes the model's optimizer second, or a list of them, not"
            f" {optimizer!r:.60}. Name a method as compression=."
        )
    if any("_sync" in vars(inner) for given in optimizers for inner in optimizers_within(given)):
        raise ValueError(
            "This optimizer is already an hvd.DistributedOptimizer, so its gradients would be"
            " reduced twice. Pass the plain optimizer, and leave Horovod's wrapper out."
        )
    return optimizers


def _find_parameters(module: nn.Module, optimizers: Sequence[Optimizer]) -> Parameters:
    named = {name.replace("_orig_mod.", ""): weight for name, weight in module.named_parameters()}
    # The innermost take the steps. A wrapper may skip one, as Accelerate's does.
    wrappers = {}
    for outer in optimizers:
        innermost = [o for o in optimizers_within(outer) if len(optimizers_within(o)) == 1]
        wrappers.update({inner: outer if len(innermost) == 1 else inner for inner in innermost})
    updated = {id(parameter) for outer in optimizers for parameter in parameters_of(outer)}
    if updated.isdisjoint(map(id, named.values())) and sharded.is_sharded(module):
        raise ValueError("The optimizer was made before fully_shard(). Make it afterwards.")
    if updated.isdisjoint(map(id, named.values())):
        raise ValueError(
            "The optimizer has none of this model's parameters. Pass the optimizer that updates"
            " them. Under DDP, it cannot be one that holds only master copies."
        )
    return Parameters(list(wrappers), named, list(wrappers.values()))


def _as_list(globs: str | Iterable[str] | None) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs or ())


def _with_plain_globs(option: Any, names: Sequence[str]) -> Any:
    """Names are the bare model's, but a script may have copied them from its wrapper."""

    def plain(glob: Any) -> Any:
        if not isinstance(glob, str) or any(matches(name, glob) for name in names):
            return glob
        return glob.replace("_orig_mod.", "").removeprefix("module.")

    if isinstance(option, Mapping):
        return {plain(glob): spec for glob, spec in option.items()}
    return list(map(plain, option)) if isinstance(option, list) else option
