"""Compression for Lightning: `Trainer(strategy="ddp", callbacks=[CompressionCallback()])`."""

import importlib
import importlib.util
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from hvd_sparse.ddp.exchange import replica_of
from hvd_sparse.ddp.framework import FrameworkCompression, surround
from hvd_sparse.ddp.hook import DdpFrontEnd
from hvd_sparse.ddp.lightning_files import FeedbackFolders, Loader, find_feedback
from hvd_sparse.ddp.lightning_requeue import DeferredRequeue
from hvd_sparse.environment import Default
from hvd_sparse.sync.parameters import parameters_of
from hvd_sparse.training.launch_check import check_sees_all_ranks


def _installed_callbacks() -> tuple[type, ...]:
    """Returns the `Callback` class of each installed Lightning package.

    Lightning is published under two names, and each accepts only subclasses of its own class.
    """
    names = ("lightning.pytorch", "pytorch_lightning")
    installed = [name for name in names if importlib.util.find_spec(name.partition(".")[0])]
    if not installed:
        raise ModuleNotFoundError(
            "Lightning is missing. Install hvd_sparse with its extra: pip install '.[lightning]'",
            name="lightning",
        )
    return tuple(importlib.import_module(name).Callback for name in installed)


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", _installed_callbacks(), {})


class CompressionCallback(FrameworkCompression, Callback):
    """A Lightning callback that makes `trainer.fit()` compress its gradients.

    Pass it to a Trainer with `strategy="ddp"`, on every rank. It saves and loads the error-feedback
    state with each checkpoint, flushes when `staleness` or `local_steps` need that, and logs
    `hvd_sparse/bytes_sent` and `hvd_sparse/bytes_saved`.

    The keywords `exclude`, `warmup_steps`, `momentum`, `staleness`, `local_steps` and `timeout` are
    those of `hvd_sparse.ddp.compress`, and are checked when training starts.

    Args:
        compression: the method, as in `hvd_sparse.ddp.compress`.
        checkpoint_feedback: whether checkpoints get the error-feedback state, which is a file of
            about one float32 model for each rank. For `runs/last.ckpt`, the files are in
            `runs/hvd_sparse_feedback/last.ckpt/`.

    Raises:
        ValueError: from `fit()`, if an option is invalid, if the strategy reduces gradients itself
            as FSDP and DeepSpeed do, or if several ranks were launched but Lightning sees one.
    """

    def __init__(
        self,
        compression: Any = None,
        *,
        exclude: str | Iterable[str] | None = None,
        warmup_steps: int | None = None,
        momentum: str = "auto",
        staleness: int = 0,
        local_steps: int = 1,
        timeout: float | Default | None = Default.DEFAULT,
        checkpoint_feedback: bool = True,
    ) -> None:
        super().__init__(
            compression=compression,
            exclude=exclude,
            warmup_steps=warmup_steps,
            momentum=momentum,
            staleness=staleness,
            local_steps=local_steps,
            timeout=timeout,
        )
        self._checkpoints_feedback = checkpoint_feedback
        self._trainers: list[weakref.ref[Any]] = []  # those whose methods `setup` has wrapped
        self._is_training = False
        self._load: Loader | None = None
        self._requeue: DeferredRequeue | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        FeedbackFolders.of(trainer.strategy)
        if not any(trainer is known() for known in self._trainers):
            self._trainers.append(weakref.ref(trainer))

            def sync() -> None:
                if self._is_training:
                    self._sync_replicas(trainer.callbacks)

            surround(trainer, "save_checkpoint", before=sync)
            surround(trainer.fit_loop.epoch_loop.val_loop, "run", before=sync)
            surround(trainer.fit_loop, "on_run_end", before=sync, after=lambda: self._end(trainer))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        _check_trainer(trainer)
        exchange = self._start(trainer.strategy.model, trainer.optimizers)
        self._is_training = True
        self._tell_turns(pl_module)
        front_end = replica_of(exchange).front_end
        load, self._load = self._load, None
        if load is not None:
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            load(lambda folder: front_end.load_feedback(folder, scaler))
        if self._checkpoints_feedback:
            FeedbackFolders.of(trainer.strategy).exchange = exchange
        if self._checkpoints_feedback or front_end.session.sync.lets_replicas_differ:
            timeout_s = front_end.session.reducer.config.timeout_s
            self._requeue = DeferredRequeue.if_needed(trainer.strategy, timeout_s)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._follow(trainer.optimizers)
        self._tell_turns(pl_module)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._note_rates(optimizer)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Logs the byte counts, and after the last planned step applies the delayed gradient.

        A run that stops sooner may resume, so its checkpoint keeps the delayed gradient.
        """
        ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if 0 <= trainer.max_steps <= trainer.global_step or (ends_epoch and is_last_epoch):
            self._flush(trainer)
        if not trainer.barebones:
            counts = {name: float(count) for name, count in self._byte_counts().items()}
            pl_module.log_dict(counts, on_step=True, on_epoch=False, batch_size=1)
        if self._requeue is not None:
            self._requeue.after_training_batch()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._requeue is not None:
            self._requeue.after_validation()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._flush(trainer)
        requeue, self._requeue = self._requeue, None
        if requeue is not None:
            requeue.after_training()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Makes later checkpoints skip the error-feedback state, since the peers may be gone."""
        FeedbackFolders.of(trainer.strategy).exchange = self._requeue = None
        self._is_training = False

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._load = find_feedback(trainer, checkpoint) if trainer.state.fn == "fit" else None

    def _end(self, trainer: Any) -> None:
        """Syncs and detaches after all callbacks, as one may copy an average into the model."""
        if self._is_training:
            self._is_training = False
            self._sync_replicas(trainer.callbacks)
            self._stop()

    def _tell_turns(self, module: Any) -> None:
        """Tells the front end which parameters `toggle_optimizer()` has frozen for one turn."""
        front_end = self.exchange and replica_of(self.exchange).front_end
        if isinstance(front_end, DdpFrontEnd):
            front_end.awaits_its_turn = lambda p: module._param_requires_grad_state.get(p)

    def _flush(self, trainer: Any) -> None:
        if not self._take_delayed_gradient():
            return
        for optimizer in trainer.optimizers:
            if any(weight.grad is not None for weight in parameters_of(optimizer)):
                with self._at_the_last_rates():
                    # The strategy unscales and clips only if the closure returns a loss.
                    trainer.strategy.optimizer_step(optimizer, lambda: torch.zeros(()))
                optimizer.zero_grad()


def _check_trainer(trainer: Any) -> None:
    remedy = 'Start the script with torchrun, and pass strategy="ddp", devices= and num_nodes=.'
    check_sees_all_ranks("Lightning", trainer.world_size, remedy)
    if trainer.world_size > 1 and not isinstance(trainer.strategy.model, DistributedDataParallel):
        raise ValueError(
            f"{type(trainer.strategy).__name__} reduces the gradients itself, with no compression."
            ' Pass strategy="ddp". For a model that must be sharded, use fully_shard and'
            " hvd_sparse.ddp.compress(model, optimizer, group=...) in a loop of your own."
        )
