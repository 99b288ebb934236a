"""`horovod.torch.elastic`, with a `TorchState` that knows of compression."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from horovod.torch import elastic as _horovod
from horovod.torch.elastic import state as _state

from hvd_sparse.allreduce.feedback import Feedback
from hvd_sparse.reducer.planner import Position
from hvd_sparse.reducer.reducer import Reducer
from hvd_sparse.sync import local_state
from hvd_sparse.torch.broadcasts import (
    broadcast_optimizer_state,
    broadcast_parameters,
    syncs_within,
)
from hvd_sparse.torch.gradient_hooks import GradientSync
from hvd_sparse.transport.work import shielded

__all__ = ["ElasticSampler", "TorchState", "run"]

ElasticSampler = _horovod.ElasticSampler
run = _horovod.run


class _Commit(NamedTuple):
    """What `state_dict()` leaves out."""

    position: Position
    order: list[str]
    feedback: Feedback

    def restore(self, engine: Reducer) -> None:
        engine.restore(copy.deepcopy(self.position), self.order, self.feedback)


def _commit(sync: GradientSync) -> Callable[[], None]:
    """Returns what goes back to it."""
    sync.settle()
    gradients = _commit_engine(sync.engine)
    if (local := sync.local) is None:
        script_state = sync.script_state()

        def restore_gradients() -> None:
            gradients.restore(sync.engine)
            sync.load_script_state(script_state)

        return restore_gradients
    changes, period = _commit_engine(local.engine), local_state.copy_of(local)

    def restore() -> None:
        gradients.restore(sync.engine)
        changes.restore(local.engine)
        local_state.roll_back(local, period)

    return restore


def _commit_engine(engine: Reducer) -> _Commit:
    # Residuals in flight are being written, and their reduction will be discarded.
    order, feedback = (engine.planner.order, {}) if engine.round else engine.saved_state()
    with shielded():
        copies = {
            name: [piece._replace(values=piece.values.clone()) for piece in pieces]
            for name, pieces in feedback.items()
        }
    return _Commit(copy.deepcopy(engine.planner.position), order, copies)


class _ModelHandler(_state.ModelStateHandler):  # type: ignore[misc]
    """Horovod's handler of a model, with our broadcast."""

    def sync(self) -> None:
        broadcast_parameters(self.value.state_dict(), root_rank=0)


class _OptimizerHandler(_state.OptimizerStateHandler):  # type: ignore[misc]
    """Horovod's handler of an optimizer, with our broadcast and the feedback."""

    _commits: list[Callable[[], None]]

    def save(self) -> None:
        with torch.inference_mode(False):  # after a restore, the optimizer updates these copies
            super().save()
        self.keep_feedback()

    def keep_feedback(self) -> None:
        self._commits = [_commit(sync) for sync in syncs_within(self.value)]

    def restore(self) -> None:
        with torch.inference_mode(False):
            super().restore()
            super().save()  # the optimizer now uses the commit's own tensors, and will change them
        for restore in self._commits:
            restore()

    def sync(self) -> None:
        broadcast_optimizer_state(self.value, root_rank=0)


class TorchState(_horovod.TorchState):  # type: ignore[misc]
    """Horovod's `TorchState`, for bfloat16 and channels-last models too.

    A commit also holds each optimizer's feedback and its place in the warm-up.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)
        # Handlers that the script has registered with Horovod stay as they are.
        for handler in self._handlers.values():
            if type(handler) is _state.ModelStateHandler:
                handler.__class__ = _ModelHandler
            elif type(handler) is _state.OptimizerStateHandler:
                handler.__class__ = _OptimizerHandler
                handler.keep_feedback()


def __getattr__(name: str) -> Any:
    if name not in __dir__():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_horovod, name)


def __dir__() -> list[str]:
    return [name for name in vars(_horovod) if not name.startswith("_")]
