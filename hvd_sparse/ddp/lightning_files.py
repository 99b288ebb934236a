"""Keeps each rank's error-feedback state beside a Lightning checkpoint, for as long as that exists.

The state for `runs/last.ckpt` is in `runs/hvd_sparse_feedback/last.ckpt/<32 hex digits>/`, and the
checkpoint records that folder. Each save writes a new folder before the checkpoint, so a kill at
any moment leaves a checkpoint that finds its own state. The folders are nested in
`hvd_sparse_feedback` because Lightning takes any name with `hpc_ckpt_` in the checkpoints' folder
for a checkpoint.
"""

import contextlib
import functools
import os
import posixpath
import tempfile
import uuid
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from torch import Tensor

from hvd_sparse.checkpoint.feedback_files import INDEX_FILE
from hvd_sparse.ddp.exchange import GradientExchange
from hvd_sparse.ddp.framework import save_unless_mid_step
from hvd_sparse.errors import FeedbackError

FEEDBACK_FOLDER = "hvd_sparse_feedback"
FOLDER_KEY = "hvd_sparse_feedback_folder"  # in a checkpoint: a path within FEEDBACK_FOLDER
RANKS_KEY = "hvd_sparse_feedback_ranks"
FEEDBACK_KEY = "hvd_sparse_feedback"  # in an older checkpoint: each rank's files, as bytes
Loader = Callable[[Callable[[str], None]], None]  # calls its argument with a local folder to load


class FeedbackFolders:
    """Wraps a strategy's methods that save and remove a checkpoint, to do the same for our state.

    A callback cannot do this: Lightning tells it neither a checkpoint's path nor its removal.
    """

    def __init__(self, strategy: Any) -> None:
        self.exchange: GradientExchange | None = None  # None if checkpoints get no state of ours
        self._strategy = strategy
        self._save_checkpoint = strategy.save_checkpoint
        self._remove_checkpoint = strategy.remove_checkpoint
        strategy.save_checkpoint, strategy.remove_checkpoint = self._save, self._remove

    @classmethod
    def of(cls, strategy: Any) -> "FeedbackFolders":
        if not hasattr(strategy, "hvd_sparse_folders"):
            strategy.hvd_sparse_folders = cls(strategy)
        return strategy.hvd_sparse_folders  # type: ignore[no-any-return]

    def _save(self, checkpoint: dict[str, Any], filepath: Any, *args: Any, **options: Any) -> None:
        strategy, path, name = self._strategy, str(filepath), uuid.uuid4().hex
        exchange = self.exchange if "optimizer_states" in checkpoint else None
        if exchange is not None:
            # Use rank 0's path. Another rank's may differ, if a metric is part of its name.
            path, name = strategy.broadcast((_absolute(path), name))
            if not _is_reachable(path):
                exchange = None
                warnings.warn(
                    f"The checkpoint {path} has no feedback, since fsspec cannot reach that place."
                    " Install its fsspec package, or pass checkpoint_feedback=False.",
                    stacklevel=1,
                )
        earlier = [save for save in _list_saves(path) if posixpath.basename(save) != name]
        if exchange is not None and _write(exchange, f"{_folder_of(path)}/{name}", strategy):
            checkpoint[FOLDER_KEY] = f"{posixpath.basename(path)}/{name}"
            checkpoint[RANKS_KEY] = strategy.world_size
        self._save_checkpoint(checkpoint, filepath, *args, **options)
        if exchange is not None:
            strategy.barrier()  # after this, the checkpoint no longer refers to the earlier saves
        plugin = strategy.checkpoint_io

        def remove_earlier() -> None:
            if getattr(plugin, "_error", None) is None:
                self._remove_saves(path, earlier)

        # AsyncCheckpointIO replaces the checkpoint later, on its one thread. So queue the removal
        # behind that write, and skip it if the write has failed.
        if (writer := getattr(plugin, "_executor", None)) is not None:
            writer.submit(remove_earlier)
        else:
            remove_earlier()

    def _remove(self, filepath: Any) -> None:
        self._remove_checkpoint(filepath)
        self._remove_saves(str(filepath), _list_saves(str(filepath)))

    def _remove_saves(self, path: str, saves: Sequence[str]) -> None:
        """Removes these saves. Only the first rank of each node acts.

        Rank 0 removes all that it sees. Another node removes only the saves that have no index,
        since those are on its own disk.
        """
        if self._strategy.local_rank or not saves:
            return
        system, folder = url_to_fs(_folder_of(path))
        for save in saves:
            if self._strategy.is_global_zero or not system.exists(f"{save}/{INDEX_FILE}"):
                with contextlib.suppress(OSError):  # a peer may be removing it too
                    system.rm(save, recursive=True)
        if _is_local(path):
            with contextlib.suppress(OSError):  # it stays unless it is empty
                os.rmdir(folder)


def find_feedback(trainer: Any, checkpoint: dict[str, Any]) -> Loader | None:
    """Returns a loader of the checkpoint's error-feedback state, or None. All ranks must run it."""
    if saved := checkpoint.get(FEEDBACK_KEY):
        own = [saved[rank] for rank in _ranks_to_read(trainer, len(saved))]
        return functools.partial(_load_bytes, own)
    if FOLDER_KEY not in checkpoint:
        return None
    path = str(trainer.ckpt_path)
    if _is_local(path):
        path = os.path.realpath(_absolute(path))  # last.ckpt may be a link
    folder = posixpath.join(posixpath.dirname(path), FEEDBACK_FOLDER, checkpoint[FOLDER_KEY])
    ranks = _ranks_to_read(trainer, checkpoint[RANKS_KEY])
    return functools.partial(_load_folder, trainer.strategy, folder, ranks)


def _write(exchange: GradientExchange, folder: str, strategy: Any) -> bool:
    if _is_local(folder):
        return save_unless_mid_step(exchange, folder)
    system, remote = url_to_fs(folder)
    with tempfile.TemporaryDirectory() as staged:
        is_saved = save_unless_mid_step(exchange, staged)
        for path in filter(Path.is_file, Path(staged).rglob("*")):
            target = f"{remote}/{path.relative_to(staged)}"
            system.makedirs(posixpath.dirname(target), exist_ok=True)
            system.put_file(str(path), target)
    strategy.barrier()  # a checkpoint must not refer to files that are still being uploaded
    return is_saved


def _load_folder(
    strategy: Any, folder: str, ranks: Sequence[int], load: Callable[[str], None]
) -> None:
    system, path = url_to_fs(folder)
    if not strategy.broadcast(strategy.is_global_zero and system.exists(path)):
        warnings.warn(
            f"This checkpoint's feedback, {folder}, is not there, so what was unsent is lost. For"
            " an exact resume, copy that folder along with the checkpoint.",
            stacklevel=1,
        )
    elif _is_local(folder):
        load(path)
    else:
        wanted = (INDEX_FILE, *(f"rank-{rank:05}." for rank in ranks))
        with tempfile.TemporaryDirectory() as staged:
            for remote in system.find(path):
                if posixpath.basename(remote).startswith(wanted):
                    relative = posixpath.relpath(remote, path)
                    system.get_file(remote, str(_make_place(staged, relative)))
            load(staged)


def _load_bytes(saved: Sequence[dict[str, Tensor]], load: Callable[[str], None]) -> None:
    with tempfile.TemporaryDirectory() as staged:
        for files in saved:
            for relative, contents in files.items():
                contents.cpu().numpy().tofile(_make_place(staged, relative))
        load(staged)


def _make_place(folder: str, relative: str) -> Path:
    if not (path := Path(folder, relative).resolve()).is_relative_to(Path(folder).resolve()):
        raise FeedbackError(
            f"The checkpoint's {FEEDBACK_KEY!r} is damaged: it names the file {relative!r}. Delete"
            " that key to resume without feedback."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _ranks_to_read(trainer: Any, saved_ranks: int) -> Sequence[int]:
    """Returns the saved ranks whose files `load_feedback` opens on this rank."""
    rank = trainer.global_rank
    return range(rank, saved_ranks, trainer.world_size) or [rank % saved_ranks]


def _list_saves(path: str) -> list[str]:
    if _is_reachable(path):
        system, folder = url_to_fs(_folder_of(path))
        with contextlib.suppress(OSError):
            return list(system.ls(folder, detail=False))
    return []


def _is_reachable(path: str) -> bool:
    """Returns whether fsspec understands the path. A CheckpointIO plugin may have its own kind."""
    with contextlib.suppress(ValueError, ImportError):
        return bool(url_to_fs(path))
    return False


def _folder_of(path: str) -> str:
    parent, name = posixpath.split(path)
    return posixpath.join(parent, FEEDBACK_FOLDER, name)


def _absolute(path: str) -> str:
    return url_to_fs(path)[1] if _is_local(path) else path


def _is_local(path: str) -> bool:
    return "://" not in path or path.startswith("file://")
