"""`compress`, and the object that it returns."""

import dataclasses
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hvd_sparse.checkpoint.saving import Folder
from hvd_sparse.ddp.front_end import FrontEnd
from hvd_sparse.ddp.lighthouse import join_job
from hvd_sparse.ddp.replica import Replica, bare, find_parameters
from hvd_sparse.environment import Default, chosen_timeout
from hvd_sparse.reducer.config import check_exclude
from hvd_sparse.reducer.metrics import Stats
from hvd_sparse.reducer.rules import matches, read_rules
from hvd_sparse.sync.every_step import Flushed
from hvd_sparse.sync.options import make_options
from hvd_sparse.sync.parameters import optimizers_within
from hvd_sparse.sync.script_state import ScriptState
from hvd_sparse.sync.session import Session
from hvd_sparse.torch_private import uncompiled
from hvd_sparse.training import stopping
from hvd_sparse.training.launch_check import warn_if_restarts_may_hang
from hvd_sparse.transport import c10d
from hvd_sparse.transport.local import make_local_transports


class GradientExchange:
    """Controls the compression of one model. It goes on if the script drops this object."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    @property
    def _front_end(self) -> FrontEnd:
        return self._replica.front_end

    @property
    def _session(self) -> Session:
        return self._front_end.session

    def stats(self) -> Stats:
        """It reads all the residuals, so a script that is short of time calls it now and then."""
        return self._session.stats()

    def flush(self, *, step: bool = True, derived: Any = ()) -> bool:
        """Applies the gradient that `staleness=1` still holds, and tells whether there was one.

        Every rank must call it, between two steps. With `step=False` it only sets every `.grad`,
        as `backward()` does, so that the script can unscale or clip before its own `step()`.

        With `local_steps` it syncs now, which makes the replicas identical. That leaves no
        gradient, so with `step=False` it returns False. It also averages `derived`: any modules or
        tensors that the script computes from the weights, such as a moving average.
        """
        session = self._session
        if step and session.has_scaler and session.reducer.has_deferred:
            raise RuntimeError(
                "The gradient that flush() would apply is still scaled. Call flush(step=False) in"
                " place of backward(), and if it returns True, scaler.step() and scaler.update()."
            )
        flushed = self._front_end.flush(gradients := session.parameters.gradients(), derived)
        if step and flushed is Flushed.GRADIENT:
            for optimizer in self._replica.optimizers:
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
        self._refuse_lighthouse()
        self._session.save_feedback(directory)

    def load_feedback(self, directory: Folder) -> None:
        """Loads what `save_feedback` saved. Every rank must call it, between two steps."""
        self._refuse_lighthouse()
        self._front_end.load_feedback(directory)

    def save_checkpoint(self, directory: Folder, step: int, *, keep: int | None = None) -> None:
        """Saves."""
        self._replica.checkpoints().save(Path(directory), step, keep)

    def load_checkpoint(self, directory: Folder) -> int:
        """Loads."""
        warn_if_restarts_may_hang()
        return self._replica.checkpoints().load(Path(directory))

    def _refuse_lighthouse(self) -> None:
        if self._session.sync.options.membership is not None:
            raise ValueError(
                "With lighthouse=, any node may be lost during a save, so the nodes cannot save"
                " their error feedback together. Use save_checkpoint() and load_checkpoint()."
            )


def replica_of(exchange: GradientExchange) -> Replica:
    """For the frameworks' callbacks, which need more than a script does."""
    return exchange._replica  # noqa: SLF001  # it is private to this file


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
    state: MutableMapping[str, Any] | None = None,
    lighthouse: str | None = None,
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
            With `staleness=1` too, that exchange overlaps the next step.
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
    parameters = find_parameters(bare(model), optimizers)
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
    options = dataclasses.replace(options, script_state=ScriptState(state))
    if lighthouse is not None:
        options = dataclasses.replace(
            options, membership=join_job(lighthouse, model, options, group)
        )
    return GradientExchange(Replica(model, optimizers, parameters, options, group))


def should_stop() -> bool:
    """Whether any rank has had SIGTERM or SIGUSR1. Every rank must call it, at the same steps.

    From the first call on, these signals no longer end the process. Once true, it stays true.
    """
    timeout_s = chosen_timeout(Default.DEFAULT) or c10d.timeout_of(None)
    if dist.is_available() and dist.is_initialized():
        return stopping.should_stop(lambda: c10d.shared_transport(None, timeout_s), timeout_s)
    return stopping.should_stop(lambda: make_local_transports(["here"])[0], timeout_s)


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
