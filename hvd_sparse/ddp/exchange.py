"""`compress`, and the object that it returns."""

import inspect
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hvd_sparse.checkpoint.saving import Folder
from hvd_sparse.ddp import sharded
from hvd_sparse.ddp.front_end import FrontEnd, OneProcessFrontEnd
from hvd_sparse.ddp.hook import DdpFrontEnd, check_wrapper
from hvd_sparse.environment import Default, chosen_timeout
from hvd_sparse.reducer.config import check_exclude
from hvd_sparse.reducer.metrics import Stats
from hvd_sparse.reducer.rules import matches, read_rules
from hvd_sparse.sync.every_step import Flushed
from hvd_sparse.sync.options import make_options
from hvd_sparse.sync.parameters import Parameters, optimizers_within, parameters_of
from hvd_sparse.sync.session import Session
from hvd_sparse.torch_private import is_replicated, uncompiled
from hvd_sparse.training import stopping
from hvd_sparse.training.launch_check import check_sees_all_ranks
from hvd_sparse.transport import c10d
from hvd_sparse.transport.diagnose import list_names
from hvd_sparse.transport.local import make_local_transports

_front_ends: weakref.WeakKeyDictionary[nn.Module, weakref.ref[FrontEnd]] = (
    weakref.WeakKeyDictionary()
)


class GradientExchange:
    """Controls the compression of one model. It goes on if the script drops this object."""

    def __init__(self, front_end: FrontEnd, optimizers: Sequence[Optimizer]) -> None:
        self._front_end = front_end
        self._session = front_end.session
        self._optimizers = optimizers

    def stats(self) -> Stats:
        """It reads all the residuals, so a script that is short of time calls it now and then."""
        return self._session.stats()

    def flush(self, *, step: bool = True) -> bool:
        """Applies the gradient that `staleness=1` still holds, and tells whether there was one.

        Every rank must call it, between two steps. With `step=False` it only sets every `.grad`,
        as `backward()` does, so that the script can unscale or clip before its own `step()`.

        With `local_steps` it exchanges the weights' changes now, which makes the replicas
        identical. That leaves no gradient, so with `step=False` it returns False.
        """
        session = self._session
        if step and session.has_scaler and session.reducer.has_deferred:
            raise RuntimeError(
                "The gradient that flush() would apply is still scaled. Call flush(step=False) in"
                " place of backward(), and if it returns True, scaler.step() and scaler.update()."
            )
        flushed = self._front_end.flush(gradients := session.parameters.gradients())
        if step and flushed is Flushed.GRADIENT:
            for optimizer in self._optimizers:
                optimizer.step()
            session.parameters.clear_gradients(gradients)
        return flushed is Flushed.GRADIENT or (step and flushed is Flushed.PARAMETERS)

    def set_compression(self, compression: Any) -> None:
        """Takes what `compression=` takes. Every rank must call it alike, between two steps.

        What is still unsent carries over to the new method.
        """
        names = self._session.parameters.names()
        self._session.set_compression(read_rules(_with_plain_globs(compression, names), names))

    def save_feedback(self, directory: Folder) -> None:
        """Saves what `state_dict()` leaves out. Every rank must call it, between two steps."""
        self._session.save_feedback(directory)

    def load_feedback(self, directory: Folder) -> None:
        """Loads what `save_feedback` saved. Every rank must call it, between two steps."""
        self._front_end.load_feedback(directory)


def front_end_of(exchange: GradientExchange) -> FrontEnd:
    """For the frameworks' callbacks, which need more than a script does."""
    return exchange._front_end  # noqa: SLF001  # it is private to this file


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
    model = uncompiled(model)
    is_ddp = isinstance(model, DistributedDataParallel)
    optimizers = _check_optimizers(optimizer)
    module = model.get_submodule("module") if is_ddp else model
    parameters = _find_parameters(module, optimizers)
    names = parameters.names()
    options = make_options(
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
    if options.local_steps > 1:
        _check_local_steps(model, optimizers)

    earlier = _front_ends[module]() if module in _front_ends else None
    if earlier is not None and earlier.session.sync.lets_replicas_differ:
        earlier.session.sync.check_successor(parameters, options)
        earlier.flush(earlier.session.parameters.gradients())

    front_end: FrontEnd
    weights, timeout_s = parameters.all().values(), options.config.timeout_s
    if isinstance(model, DistributedDataParallel):
        transport = c10d.connect(check_wrapper(model, group), timeout_s, weights)
        front_end = DdpFrontEnd(model, parameters, transport, options)
    elif sharded.is_sharded(model):
        transport = c10d.connect(sharded.check_shards(model, group), timeout_s, weights)
        front_end = sharded.ShardedFrontEnd(model, parameters, transport, options)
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
        (alone,) = make_local_transports(["here"])
        front_end = OneProcessFrontEnd(Session(parameters, alone, options))
    if earlier is not None:
        front_end.session.take_over(earlier.session)
        earlier.detach()
        if (replaced := earlier.session.sync.compressing.transport) is not None:
            replaced.close()
    _front_ends[module] = weakref.ref(front_end)
    return GradientExchange(front_end, optimizers)


def should_stop() -> bool:
    """Whether any rank has had SIGTERM or SIGUSR1. Every rank must call it, at the same steps.

    From the first call on, these signals no longer end the process. Once true, it stays true.
    """
    timeout_s = chosen_timeout(Default.DEFAULT) or c10d.timeout_of(None)
    if dist.is_available() and dist.is_initialized():
        return stopping.should_stop(lambda: c10d.shared_transport(None, timeout_s), timeout_s)
    return stopping.should_stop(lambda: make_local_transports(["here"])[0], timeout_s)


def _check_local_steps(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    inner = [inner for outer in optimizers for inner in optimizers_within(outer)]
    if any(map(_shares_its_work, inner)):
        raise ValueError(
            "local_steps needs an optimizer that steps with no collective between the nodes, and"
            " ZeRO and some Muons share their work among all ranks. Leave local_steps out, or use a"
            " plain optimizer, such as torch.optim.Muon."
        )
    if isinstance(model, DistributedDataParallel):
        trained = {name for name, weight in model.module.named_parameters() if weight.requires_grad}
        if ignored := sorted(trained.intersection(model.parameters_to_ignore)):
            raise ValueError(
                f"local_steps would average {list_names(ignored)}, which DDP was told to ignore."
                " Move them out of the wrapped module, or leave local_steps out."
            )


def _shares_its_work(optimizer: Optimizer) -> bool:
    """The first Muons update each matrix on one rank, and gather the results in `step()`."""
    kind = type(optimizer)
    code = getattr(inspect.unwrap(kind.step), "__code__", None)
    gathers = code is not None and any(name.startswith("all_gather") for name in code.co_names)
    return gathers or kind.__name__ == "ZeroRedundancyOptimizer"


def _refuse_replicate(model: nn.Module) -> None:
    if any(map(is_replicated, model.modules())):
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
    if any(
        "_gradient_hooks" in vars(inner)
        for given in optimizers
        for inner in optimizers_within(given)
    ):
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
