"""Compression for the Hugging Face `Trainer`: call `compress(trainer)` before `train()`."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from hvd_sparse.ddp.exchange import replica_of
from hvd_sparse.ddp.framework import FrameworkCompression, save_unless_mid_step, surround
from hvd_sparse.environment import Default
from hvd_sparse.training.launch_check import check_sees_all_ranks

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}. Install hvd_sparse with its extra: pip install '.[transformers]'",
        name=error.name,
    ) from error

FEEDBACK_FOLDER = "hvd_sparse_feedback"  # a subfolder of each checkpoint


class TrainerCompression(FrameworkCompression, TrainerCallback):
    """The callback that `compress` adds to a Trainer and returns. Do not construct it yourself.

    A script may call its `stats` and `set_compression`.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer
        self._resumed_from: str | None = None
        # Wrap two private methods, because a callback is not told which checkpoint is loaded, and
        # does not run before older checkpoints are deleted.
        trainer._load_optimizer_and_scheduler = functools.partial(
            self._load, trainer._load_optimizer_and_scheduler
        )
        trainer._save_optimizer_and_scheduler = functools.partial(
            self._save, trainer._save_optimizer_and_scheduler
        )

        def sync() -> None:
            self._sync_replicas(trainer.callback_handler.callbacks)

        for method in ("evaluate", "predict", "_save_checkpoint", "_load_best_model"):
            surround(trainer, method, before=lambda: sync() if trainer.is_in_train else None)
        # Sync after the callbacks too, since one may copy an average into the model.
        surround(trainer.callback_handler, "on_train_end", before=sync, after=sync)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        exchange = self._start(self._trainer.model_wrapped, [self._trainer.optimizer])
        checkpoint, self._resumed_from = self._resumed_from, None
        if checkpoint is not None:
            folder = Path(checkpoint, FEEDBACK_FOLDER)
            is_saved = [folder.is_dir()]
            if args.world_size > 1:  # rank 0 decides, or a node that lacks the folder goes on alone
                dist.broadcast_object_list(is_saved)
            if is_saved[0]:
                scaler = self._trainer.accelerator.scaler
                replica_of(exchange).front_end.load_feedback(folder, scaler)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._follow([self._trainer.optimizer])

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._note_rates(self._trainer.optimizer)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Applies the delayed gradient after the last planned step.

        A run that stops sooner may resume, so its checkpoint keeps the delayed gradient.
        """
        if state.global_step >= state.max_steps:
            self._flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not (args.load_best_model_at_end and state.best_model_checkpoint is not None):
            self._flush()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            counts = self._byte_counts()
            logs.update(counts)
            state.log_history[-1].update(counts)  # the Trainer has already copied `logs` there

    def _flush(self) -> None:
        trainer = self._trainer
        if not self._take_delayed_gradient():
            return
        if (most := trainer.args.max_grad_norm) is not None and most > 0:
            trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), most)
        with self._at_the_last_rates():
            trainer.optimizer.step()
        trainer.model.zero_grad()

    def _load(self, load_optimizer: Callable[[str | None], None], checkpoint: str | None) -> None:
        load_optimizer(checkpoint)
        self._resumed_from = checkpoint

    def _save(self, save_optimizer: Callable[[str], None], output_dir: str) -> None:
        save_optimizer(output_dir)
        if self.exchange is not None:
            save_unless_mid_step(self.exchange, Path(output_dir, FEEDBACK_FOLDER))


def compress(
    trainer: Trainer,
    compression: Any = None,
    *,
    exclude: str | Iterable[str] | None = None,
    warmup_steps: int | None = None,
    momentum: str = "auto",
    staleness: int = 0,
    local_steps: int = 1,
    timeout: float | Default | None = Default.DEFAULT,
) -> TrainerCompression:
    """Makes `trainer.train()` compress its gradients.

    Every rank must call it before `train()`. A second call replaces the settings. The Trainer then
    saves and loads the error-feedback state with each checkpoint, flushes when `staleness` or
    `local_steps` need that, and logs `hvd_sparse/bytes_sent` and `hvd_sparse/bytes_saved`.

    The keywords `exclude`, `warmup_steps`, `momentum`, `staleness`, `local_steps` and `timeout` are
    those of `hvd_sparse.ddp.compress`, and are checked when training starts.

    Args:
        trainer: a `transformers.Trainer` that uses DDP, or runs in one process.
        compression: the method, as in `hvd_sparse.ddp.compress`.

    Returns:
        The callback that was added to the Trainer, which has `stats` and `set_compression`.

    Raises:
        TypeError: if `trainer` is not a Trainer.
        RuntimeError: if it is already training.
        ValueError: if it uses DeepSpeed, its own FSDP or tensor parallelism, or if several ranks
            were launched but it sees one.
    """
    _check_trainer(trainer)
    callback: TrainerCompression | None = trainer.pop_callback(TrainerCompression)
    if callback is None:
        callback = TrainerCompression(trainer)
    callback.replace_options(
        compression=compression,
        exclude=exclude,
        warmup_steps=warmup_steps,
        momentum=momentum,
        staleness=staleness,
        local_steps=local_steps,
        timeout=timeout,
    )
    # Our callback goes first, to add to a log before it is reported, and to flush before a save.
    trainer.callback_handler.callbacks.insert(0, callback)
    return callback


def _check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"compress() takes a transformers.Trainer, not {type(trainer).__name__}. For a loop of"
            " your own, use hvd_sparse.ddp.compress(model, optimizer)."
        )
    if trainer.is_in_train:
        raise RuntimeError("This Trainer is already training. Call compress() before train().")
    for attribute, reducer, option in [
        ("is_deepspeed_enabled", "DeepSpeed", "deepspeed"),
        ("is_fsdp_enabled", "The Trainer's FSDP", "fsdp"),
        ("is_tp_enabled", "Tensor parallelism", "tp_plan"),
    ]:
        if getattr(trainer, attribute, False):
            raise ValueError(
                f"{reducer} reduces the gradients itself, with no compression. Leave {option}= out,"
                " so that the Trainer uses DDP. For a model that must be sharded, use fully_shard"
                " and hvd_sparse.ddp.compress(model, optimizer, group=...) in a loop of your own."
            )
    remedy = "Start the script with torchrun, and without a GPU, pass use_cpu=True."
    check_sees_all_ranks("the Trainer", trainer.args.world_size, remedy)
