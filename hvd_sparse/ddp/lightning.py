"""Compression for Lightning: `Trainer(strategy="ddp", callbacks=[CompressionCallback()])`."""

import importlib
import importlib.util
import tempfile
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hvd_sparse.ddp.exchange import GradientExchange
from hvd_sparse.ddp.framework import FrameworkCompression
from hvd_sparse.ddp.hook import DdpSync
from hvd_sparse.environment import Default
from hvd_sparse.errors import FeedbackError
from hvd_sparse.training.launch_check import check_sees_all_ranks

FEEDBACK_KEY = "hvd_sparse_feedback"  # in a checkpoint
Files = dict[str, Tensor]  # the bytes that one rank's save_feedback() wrote, by relative path


def _installed_callbacks() -> tuple[type, ...]:
    """Lightning is published under two names, and each takes only its own kind of callback."""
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
    """Makes `trainer.fit()` compress its gradients.

    The keywords are those of `hvd_sparse.ddp.compress`. With `checkpoint_feedback=False`,
    checkpoints leave out the feedback, which is about one float32 model for each rank.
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
        self._loaded: list[Files] | None = None
        self._has_failed = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        _check_trainer(trainer, self._options["staleness"])
        self._has_failed = False
        exchange = self._start(trainer.strategy.model, trainer.optimizers)
        if isinstance(sync := exchange._sync, DdpSync):  # toggle_optimizer() keeps this record
            sync.awaits_its_turn = lambda weight: pl_module._param_requires_grad_state.get(weight)
        loaded, self._loaded = self._loaded, None
        if loaded:
            _load_feedback(exchange, loaded, trainer.global_rank, trainer.world_size)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._note_rates(optimizer)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """A run that stops sooner may resume, so its checkpoint keeps the delayed gradient."""
        ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if 0 <= trainer.max_steps <= trainer.global_step or (ends_epoch and is_last_epoch):
            self._flush(trainer)
        if not trainer.barebones:
            counts = {name: float(count) for name, count in self._byte_counts().items()}
            pl_module.log_dict(counts, on_step=True, on_epoch=False, batch_size=1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._flush(trainer)
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._has_failed = True

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        may_be_mid_step = self._has_failed or _is_requeueing()
        if self.exchange is not None and self._checkpoints_feedback and not may_be_mid_step:
            rank, ranks = trainer.global_rank, trainer.world_size
            checkpoint[FEEDBACK_KEY] = _gather_feedback(self.exchange, rank, ranks)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(FEEDBACK_KEY) if trainer.state.fn == "fit" else None

    def _flush(self, trainer: Any) -> None:
        if self._take_delayed_gradient():
            (optimizer,) = trainer.optimizers
            with self._at_the_last_rates():
                # The strategy unscales and clips, unless the closure returns no loss.
                trainer.strategy.optimizer_step(optimizer, lambda: torch.zeros(()))
            optimizer.zero_grad()


def _check_trainer(trainer: Any, staleness: int) -> None:
    remedy = 'Start the script with torchrun, and pass strategy="ddp", devices= and num_nodes=.'
    check_sees_all_ranks("Lightning", trainer.world_size, remedy)
    if trainer.world_size > 1 and not isinstance(trainer.strategy.model, DistributedDataParallel):
        raise ValueError(
            f"{type(trainer.strategy).__name__} reduces the gradients itself, with no compression."
            ' Pass strategy="ddp". For a model that must be sharded, use fully_shard and'
            " hvd_sparse.ddp.compress(model, optimizer, group=...) in a loop of your own."
        )
    if staleness and len(trainer.optimizers) > 1:
        raise ValueError(
            "With staleness=1, a gradient would arrive in the turn of another optimizer, and be"
            " lost. Use staleness=0, or one optimizer with several parameter groups."
        )


def _is_requeueing() -> bool:
    """Under Slurm, Lightning saves from a signal handler, wherever each rank then happens to be."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "_slurm_sigusr_handler_fn" for frame, _ in frames)


def _gather_feedback(exchange: GradientExchange, rank: int, ranks: int) -> list[Files]:
    """Every rank's files, on rank 0, which alone writes a checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        exchange.save_feedback(folder)
        own = {
            path.relative_to(folder).as_posix(): torch.from_numpy(np.fromfile(path, np.uint8))
            for path in Path(folder).rglob("*.safetensors")
        }
    if rank:
        dist.send_object_list([own], dst=0)
        return []
    everyones = [own]
    for peer in range(1, ranks):  # in turn, since under NCCL they pass through the GPU's memory
        received: list[Any] = [None]
        dist.recv_object_list(received, src=peer)
        everyones += received
    return everyones


def _load_feedback(exchange: GradientExchange, saved: list[Files], rank: int, ranks: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        for files in saved[rank::ranks] or [saved[rank % len(saved)]]:
            for relative, contents in files.items():
                if not (path := (folder / relative).resolve()).is_relative_to(folder):
                    raise FeedbackError(
                        f"The checkpoint's {FEEDBACK_KEY!r} is damaged: it names the file"
                        f" {relative!r}. Delete that key to resume without feedback."
                    )
                path.parent.mkdir(exist_ok=True)
                contents.cpu().numpy().tofile(path)
        exchange.load_feedback(folder)
