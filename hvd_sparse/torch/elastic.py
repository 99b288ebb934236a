"""A drop-in for `horovod.torch.elastic`, whose `TorchState` also commits the residuals."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from horovod.torch import elastic as _horovod
from horovod.torch.elastic import state as _state

from hvd_sparse.sync.local.readers import unwatched
from hvd_sparse.sync.session import Session
from hvd_sparse.torch.broadcasts import (
    broadcast_optimizer_state,
    broadcast_parameters,
    hooks_within,
)
from hvd_sparse.transport.work import shielded

__all__ = ["ElasticSampler", "TorchState", "run"]

ElasticSampler = _horovod.ElasticSampler
run = _horovod.run


def _copy_of(state: dict[str, Any]) -> dict[str, Any]:
    with shielded():
        return copy.deepcopy(state)


class _ModelHandler(_state.ModelStateHandler):  # type: ignore[misc]
    """Saves, restores and syncs a model as Horovod's handler does, but with our broadcast."""

    def save(self) -> None:
        with unwatched():  # under local steps, each node commits its own weights, so do not warn
            super().save()

    def sync(self) -> None:
        with unwatched():
            broadcast_parameters(self.value.state_dict(), root_rank=0)


class _OptimizerHandler(_state.OptimizerStateHandler):  # type: ignore[misc]
    """Handles an optimizer as Horovod does, but with our broadcast and the error-feedback state."""

    _commits: list[tuple[Session, dict[str, Any]]]

    def save(self) -> None:
        with torch.inference_mode(False):  # after a restore, the optimizer updates these copies
            super().save()
        self.keep_feedback()

    def keep_feedback(self) -> None:
        self._commits = []
        for hooks in hooks_within(self.value):
            hooks.settle()
            self._commits.append((hooks.session, _copy_of(hooks.session.state_dict())))

    def restore(self) -> None:
        with torch.inference_mode(False):
            super().restore()
            # Copy the commit again: the optimizer now holds its tensors, and will change them.
            super().save()
        for session, state in self._commits:
            session.load_state_dict(_copy_of(state))

    def sync(self) -> None:
        broadcast_optimizer_state(self.value, root_rank=0)


class TorchState(_horovod.TorchState):  # type: ignore[misc]
    """The state that an elastic job commits, restores after a failure, and gives to new workers.

    It is used as Horovod's `TorchState` is: every rank makes one, passes it to a function decorated
    with `hvd.elastic.run`, and calls `commit()` at the same steps. Unlike Horovod's, it accepts
    bfloat16 and channels-last models, and a commit also holds each optimizer's error-feedback state
    and its place in the warm-up. A lost worker's residuals are lost with it.

    Args:
        model: the model, or None.
        optimizer: the optimizer, or None.
        **kwargs: more state, which becomes attributes: further models, optimizers, an
            `ElasticSampler`, or plain values such as `step=0`.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        _come_to_rest([optimizer, *kwargs.values()])
        with unwatched():
            super().__init__(model, optimizer, **kwargs)
        # Handlers that the script has registered with Horovod stay as they are.
        for handler in self._handlers.values():
            if type(handler) is _state.ModelStateHandler:
                handler.__class__ = _ModelHandler
            elif type(handler) is _state.OptimizerStateHandler:
                handler.__class__ = _OptimizerHandler
                handler.keep_feedback()

    def save(self) -> None:
        """Copies the state in memory, for `restore()`. Every rank calls it, through `commit()`."""
        _come_to_rest(handler.value for handler in self._handlers.values())
        super().save()


def _come_to_rest(values: Iterable[Any]) -> None:
    """Finishes any open sync of local steps, for each optimizer among `values`.

    A sync that ended later would change the weights after the model's handler has copied them.
    """
    for value in values:
        for hooks in hooks_within(value) if isinstance(value, torch.optim.Optimizer) else ():
            hooks.session.sync.come_to_rest()


def __getattr__(name: str) -> Any:
    if name not in __dir__():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_horovod, name)


def __dir__() -> list[str]:
    return [name for name in vars(_horovod) if not name.startswith("_")]
