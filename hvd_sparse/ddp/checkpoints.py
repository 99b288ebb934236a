"""Whole checkpoints: the model, the optimizers, the error feedback and the script's own state.

A checkpoint is written into a folder named `partial-*`, and then renamed to `step-N`. So whatever
kills the job, a folder with such a name is whole. docs/internals/formats.md lists its files.
"""

import contextlib
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as whole

from hvd_sparse.checkpoint import feedback_files, plain_data
from hvd_sparse.checkpoint.team import Team
from hvd_sparse.ddp.front_end import FrontEnd
from hvd_sparse.errors import FeedbackError
from hvd_sparse.sync.local.readers import unwatched
from hvd_sparse.transport.work import Waiter

_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")  # A step that is saved again gets a serial number.
_STATE_FOLDER = "state"


class Checkpoints:
    """Saves and loads one model's checkpoints. `waiter` reaches all ranks of the default group."""

    def __init__(self, front_end: FrontEnd, module: nn.Module, waiter: Waiter) -> None:
        self._front_end = front_end
        self._session = front_end.session
        self._module = module
        self._waiter = waiter
        self._script = self._session.sync.options.script_state
        self._membership = self._session.sync.options.membership

    def save(self, folder: Path, step: int, keep: int | None) -> None:
        _check_count("step", step, least=0)
        if keep is not None:
            _check_count("keep", keep, least=1)
        membership = self._membership
        self._flush()
        if membership is None:
            self._write(folder, step, keep)
            return
        was_current = membership.place is not None  # A node that has just healed had another step.
        self._write_if_first(folder, step, keep)
        # The nodes meet once more, so that another one writes if the first has been lost.
        self._flush()
        if was_current:
            self._write_if_first(folder, step, keep)

    def _flush(self) -> None:
        if self._session.sync.lets_replicas_differ:
            averages = list(self._script.modules().values())
            self._front_end.flush(self._session.parameters.gradients(), averages)

    def _write_if_first(self, folder: Path, step: int, keep: int | None) -> None:
        """Writes on the first node. It keeps another node's checkpoint of the same step."""
        team = Team([self._waiter], "save_checkpoint", "Cannot list the checkpoints ({}): {}.")

        def saved_steps() -> list[int]:
            return [
                found for found, *_ in team.ask_first("list", lambda: _list_checkpoints(folder))
            ]

        if (
            self._membership
            and self._membership.place == 0
            and step not in (known := saved_steps())
        ):
            try:
                self._write(folder, step, keep)
            except FeedbackError:
                if saved_steps() == known:  # Or else this node stalled, and another took over.
                    raise

    def _write(self, folder: Path, step: int, keep: int | None) -> None:
        failure = "Cannot save the checkpoint ({}): {}. The earlier ones are whole."
        team = Team([self._waiter], "save_checkpoint", failure)
        partial = folder / team.ask_first(
            "draft", lambda: _make_draft(folder, step, self._membership is None)
        )
        with unwatched():
            if self._membership is None:
                self._session.save_feedback(partial)
            team.run("state", lambda: self._write_script_state(partial))
            # Under local steps each node has its own optimizer state, and those must not be mixed.
            planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
            with _explaining(failure):
                dcp.save(self._tensors(), checkpoint_id=partial, planner=planner)
        team.ask_first("commit", lambda: _commit(partial, step, keep))

    def load(self, folder: Path) -> int:
        failure = "Cannot load the checkpoint ({}): {}."
        team = Team([self._waiter], "load_checkpoint", failure)
        newest = team.ask_first("find", lambda: _list_checkpoints(folder)[-1:])
        if not newest:
            return 0
        ((step, _, name),) = newest
        path, values = folder / name, {}
        team.run("state", lambda: values.update(self._read_script_state(path)))
        reader, saved = dcp.FileSystemReader(path), set[str]()
        team.run("index", lambda: saved.update(reader.read_metadata().state_dict_metadata))
        with unwatched(), _explaining(failure):
            self._load_tensors(path, saved)
        if self._membership is not None:
            self._membership.start_at(values["optimizer_steps"])
        elif feedback_files.first_index_folder(path):  # A job with a lighthouse saves none.
            self._front_end.load_feedback(path)
        self._script.load_values(values["state"])
        return int(step)

    def _tensors(self) -> dict[str, Any]:
        model, optimizer = whole.get_state_dict(self._module, self._session.parameters.optimizers)
        others = {key: whole.get_model_state_dict(m) for key, m in self._script.modules().items()}
        return {"model": model, "optimizer": optimizer, "modules": others}

    def _load_tensors(self, path: Path, saved: set[str]) -> None:
        tensors = self._tensors()
        # torch has just made up a state for every parameter, but an unused one had none to save.
        with_state = {key.rpartition(".")[0] for key in saved}
        for name, state in tensors["optimizer"]["state"].items():
            if f"optimizer.state.{name}" not in with_state:
                state.clear()
        dcp.load(tensors, checkpoint_id=path)
        whole.set_state_dict(
            self._module,
            self._session.parameters.optimizers,
            model_state_dict=tensors["model"],
            optim_state_dict=tensors["optimizer"],
        )
        for key, module in self._script.modules().items():
            whole.set_model_state_dict(module, tensors["modules"][key])

    def _state_file(self, path: Path, rank: int) -> Path:
        return path / _STATE_FOLDER / f"rank-{rank:05}.safetensors"

    def _write_script_state(self, partial: Path) -> None:
        if not (partial / _STATE_FOLDER).is_dir():
            raise OSError(f"this rank cannot see {partial}. Give a folder that all nodes share")
        # The script's own `step` may count something else, such as batches.
        steps = self._session.reducer.counted_steps()
        own = {"state": self._script.values(), "optimizer_steps": steps}
        if self._membership is not None:
            own["optimizer_steps"] = self._membership.history.step
        with self._state_file(partial, self._waiter.transport.rank).open("wb") as file:
            file.write(plain_data.encode(own))
            file.flush()
            os.fsync(file.fileno())

    def _read_script_state(self, path: Path) -> Any:
        """Each rank gets its own back if as many ranks saved, and otherwise rank 0's."""
        transport = self._waiter.transport
        is_same_size = len(list((path / _STATE_FOLDER).iterdir())) == transport.size
        own = self._state_file(path, transport.rank if is_same_size else 0)
        return plain_data.decode(own.read_bytes())


def _check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def _list_checkpoints(folder: Path) -> list[tuple[int, int, str]]:
    """Returns each one's step, serial number and name, oldest first."""
    names = os.listdir(folder) if folder.exists() else []
    found = (_NAME.fullmatch(name) for name in names if (folder / name / _STATE_FOLDER).is_dir())
    return sorted((int(match[1]), int(match[2] or 0), match[0]) for match in found if match)


def _refuse_going_back(folder: Path, step: int) -> list[tuple[int, int, str]]:
    earlier = _list_checkpoints(folder)
    if earlier and earlier[-1][0] > step:
        raise ValueError(
            f"{folder} holds step {earlier[-1][0]}, so a resume would never find step {step}. Call"
            " load_checkpoint() before training, or save a new run into a new folder"
        )
    return earlier


def _remove_partials(folder: Path) -> None:
    for leftover in folder.glob("partial-" + "[0-9a-f]" * 32):
        shutil.rmtree(leftover, ignore_errors=True)


def _make_draft(folder: Path, step: int, is_only_writer: bool) -> str:
    _refuse_going_back(folder, step)
    if is_only_writer:
        _remove_partials(folder)
    partial = _new_partial(folder)
    (partial / _STATE_FOLDER).mkdir(parents=True)
    return partial.name


def _new_partial(folder: Path) -> Path:
    return folder / f"partial-{uuid.uuid4().hex}"


def _commit(partial: Path, step: int, keep: int | None) -> None:
    folder = partial.parent
    earlier = _refuse_going_back(folder, step)
    replaced = [checkpoint for checkpoint in earlier if checkpoint[0] == step]
    serial = f".{replaced[-1][1] + 1}" if replaced else ""
    for written in (partial / _STATE_FOLDER, partial):
        feedback_files.sync(written)
    partial.rename(folder / f"step-{step:09}{serial}")
    feedback_files.sync(folder)
    older = earlier[: len(earlier) - len(replaced)]
    surplus = older[: max(len(older) + 1 - keep, 0)] if keep else []
    for _, _, name in (*replaced, *surplus):
        # It is renamed first, so that a kill leaves no half of it under a checkpoint's name.
        (folder / name).rename(_new_partial(folder))
    _remove_partials(folder)


@contextlib.contextmanager
def _explaining(failure: str) -> Iterator[None]:
    """torch.distributed.checkpoint raises a `BaseException` that holds every rank's error."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise FeedbackError(failure.format(f"rank {rank}", str(cause).rstrip("."))) from cause
