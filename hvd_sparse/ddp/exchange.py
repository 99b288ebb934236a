"""The entry point for DDP and FSDP2: `compress`, and the object that it returns."""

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
    """Controls the compression of one model. `compress` returns it.

    Compression goes on even if the script does not keep this object.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    @property
    def _front_end(self) -> FrontEnd:
        return self._replica.front_end

    @property
    def _session(self) -> Session:
        return self._front_end.session

    def stats(self) -> Stats:
        """Returns this rank's bytes, seconds and present methods, as a `Stats`.

        Any rank may call it alone. It reads all the residuals, so do not call it in every step.
        """
        return self._session.stats()

    def flush(self, *, step: bool = True, derived: Any = ()) -> bool:
        """Finishes what `local_steps` or `staleness=1` has put off.

        Every rank must call it, between two steps, before an evaluation and at the end of training.
        With `local_steps`, it syncs now, so that all nodes have the same weights. With only
        `staleness=1`, it takes one optimizer step with the gradient that is still on its way.
        Without either option it does nothing.

        Args:
            step: pass False to clip or unscale that late gradient yourself. The call then only sets
                every `.grad`, as `backward()` does. If it returns True, take the step.
            derived: with `local_steps`, modules or tensors that you compute from the weights, such
                as a moving average. They are averaged too, also from within containers or objects.

        Returns:
            Whether anything was left to apply. With `step=False`, whether `.grad` holds a gradient.

        Raises:
            RuntimeError: it was called between `backward()` and `step()`, or a `GradScaler` has
                scaled the late gradient and `step` is True.
            DisagreementError: only some ranks called it.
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
        """Changes the method from the next step on. The new one takes the residuals over.

        Every rank must make the same call, between two steps. It does not wait for the others.
        Checkpoints do not record the choice, so derive it from the step or the epoch. The warm-up
        still counts from the start of training.

        Args:
            compression: what `compress` takes under this name.

        Raises:
            ValueError: the spec is not valid.
            RuntimeError: it was called between `backward()` and `step()`.
        """
        names = self._session.parameters.names()
        self._session.set_compression(read_rules(_with_plain_globs(compression, names), names))

    def save_feedback(self, directory: Folder) -> None:
        """Saves only our own state, for a script that saves the model and the optimizer itself.

        Every rank must call it, between two steps. That state is each rank's residuals, the
        method's state and the place in the warm-up. With `local_steps`, it also has each node's
        weights, buffers and optimizer state. If the job is killed meanwhile, the folder holds
        either the previous save or the new one, whole. Your own files in it are left alone.

        Args:
            directory: the folder, which is made if it is missing. Each optimizer needs its own.

        Raises:
            FeedbackError: on all ranks, if any could not save. Training can go on.
        """
        self._refuse_lighthouse()
        self._session.save_feedback(directory)

    def load_feedback(self, directory: Folder) -> None:
        """Loads what `save_feedback` saved, on any number of ranks. It runs no code from the files.

        Every rank must call it, after the model and the optimizer have been loaded.

        Args:
            directory: the folder that `save_feedback` was given.

        Raises:
            FeedbackError: on all ranks, if a file is missing, damaged or of another model. Nothing
                has then changed.
        """
        self._refuse_lighthouse()
        self._front_end.load_feedback(directory)

    def save_checkpoint(self, directory: Folder, step: int, *, keep: int | None = None) -> None:
        """Saves the model, the optimizers, the error feedback and `state`, all or nothing.

        Every rank must call it, between two steps. With `local_steps`, it first calls `flush()`.
        With a `lighthouse`, only the first node writes, and no error feedback is saved.

        Args:
            directory: a folder that all nodes share. The checkpoint is a subfolder of it, such as
                `step-000000100`.
            step: how many steps are done. `load_checkpoint` returns it.
            keep: how many of the newest checkpoints to keep. By default none is removed.

        Raises:
            FeedbackError: on all ranks, if any could not write, or if the folder has a later step.
                The earlier checkpoints are whole.
            ValueError: the model is a pipeline stage, or uses a subgroup or ZeRO.
        """
        self._replica.checkpoints().save(Path(directory), step, keep)

    def load_checkpoint(self, directory: Folder) -> int:
        """Resumes from the newest checkpoint of `save_checkpoint`, on any number of nodes.

        Every rank must call it. It overwrites the model, the optimizers, the error feedback and
        `state`. Load only folders that you trust, since torch unpickles a checkpoint's index.

        Args:
            directory: the folder that `save_checkpoint` was given. It need not exist.

        Returns:
            The checkpoint's `step`, or 0 if there is no checkpoint.

        Raises:
            FeedbackError: on all ranks, if the checkpoint is damaged or of another model.
        """
        warn_if_restarts_may_hang()
        return self._replica.checkpoints().load(Path(directory))

    def _refuse_lighthouse(self) -> None:
        if self._session.sync.options.membership is not None:
            raise ValueError(
                "With lighthouse=, any node may be lost during a save, so the nodes cannot save"
                " their error feedback together. Use save_checkpoint() and load_checkpoint()."
            )


def replica_of(exchange: GradientExchange) -> Replica:
    """Returns the inner object, of which the frameworks' callbacks need more than a script does."""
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
    """Makes `model` send its gradients compressed. The training loop stays as it is.

    Every rank must call it, after wrapping the model, and it waits for all. All keywords but
    `timeout`, `group` and `state` must be the same on every rank. Calling it again for the same
    model, as with a new optimizer, replaces the settings and keeps the residuals.

    Args:
        model: a `DistributedDataParallel`, or a model that `fully_shard` has sharded. In a job of
            one process it may be any model, and nothing is compressed.
        optimizer: the model's optimizer, or a list of all its optimizers.
        compression: `"safe"`, `"balanced"`, `"extreme"`, `"auto"`, `"none"`, or a spec such as
            `"topk:0.01"`. The default is `HVD_SPARSE_COMPRESSION`, or else `"safe"`. A dict such
            as `{"head.*": "quant:8", "*": "sign"}` chooses by the parameter's name. The first glob
            that matches the whole name wins, and `*` also matches dots.
        local_steps: how many steps each node takes alone between two syncs, in which the nodes
            average how far their weights have moved. That divides the bytes and the round trips by
            this number. Above 1, call `flush()` before you evaluate or save.
        staleness: with 1, communication overlaps the next step, at some cost in quality. Each step
            then applies the previous step's gradient. With `local_steps`, each sync takes effect
            one step late. Call `flush()` after the last step.
        exclude: globs of the names of parameters that stay uncompressed, whatever `compression` is.
        warmup_steps: how many steps are sent uncompressed at first. A number replaces the default
            warm-up, in which a strong method sends 50 steps in 4 bits. Local steps have none.
        momentum: `"auto"` applies the training settings that suit the method, called its recipe. It
            may lower the optimizer's momentum during `step()`, and let the residual decay.
            `"keep"` turns the recipe off.
        timeout: the seconds that a rank waits for a living peer before it raises `StallError`, or
            None for no limit. The default is `HVD_SPARSE_TIMEOUT`, or else the process group's
            timeout, or under Horovod 1800.
        group: for a sharded model, the process group of the ranks that hold the same shard as this
            one. Leave it out with DDP, or with a `lighthouse`.
        state: a dict of what else your loop needs to go on, such as `{"step": 0, "scheduler":
            scheduler}`. Its values are plain data, tensors, or objects with a `state_dict()`.
            `save_checkpoint` saves it. `load_checkpoint` overwrites it in place, and so does
            joining a job that has a `lighthouse`.
        lighthouse: the `"HOST:PORT"` of a torchft lighthouse. Each node is then a job of its own,
            and syncs with whichever other nodes are alive. It needs `local_steps`.

    Returns:
        The object through which you flush, save and read statistics.

    Raises:
        TypeError: nothing would reduce this model's gradients, or an argument has the wrong type.
        ValueError: a keyword is not valid, or does not work with this model or optimizer.
        ExchangeError: the ranks could not connect.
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
    """Tells whether the job has been asked to stop, by SIGTERM or SIGUSR1 to any rank.

    Every rank must call it at the same steps, the first time on the main thread. From then on,
    these signals no longer end the process, and any handler of yours still runs. With a
    `lighthouse`, the answer is this node's own.

    Returns:
        The same answer on every rank. Once it is True, it stays so.

    Raises:
        ExchangeError: a peer has failed.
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
    """Drops from each glob the prefixes that DDP and `torch.compile` give a parameter's name."""

    def plain(glob: Any) -> Any:
        if not isinstance(glob, str) or any(matches(name, glob) for name in names):
            return glob
        return glob.replace("_orig_mod.", "").removeprefix("module.")

    if isinstance(option, Mapping):
        return {plain(glob): spec for glob, spec in option.items()}
    return list(map(plain, option)) if isinstance(option, list) else option
