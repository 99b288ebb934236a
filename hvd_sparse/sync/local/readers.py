"""Notices when a script runs, evaluates or saves a model whose nodes are between two syncs.

Hooks on the model would not do: Horovod's front end is given no model, and a hook would be copied
and pickled with it. So once local steps are in use, this wraps `nn.Module.state_dict` and `train`.
"""

import atexit
import contextlib
import functools
import logging
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

ADVICE = (
    "so each node has different weights. First call flush() on every rank, as in exchange.flush()."
)

_lock = threading.Lock()
_watches: weakref.WeakSet["ReaderWatch"] = weakref.WeakSet()
_unflushed: set[object] = set()  # a token for each unflushed model, kept even if that is freed
_muted = threading.local()


class Listener(Protocol):
    """Receives the events of the modules for which `cares_about` is true."""

    def cares_about(self, module: nn.Module) -> bool: ...

    def before_forward(self) -> None: ...

    def before_state_dict(self) -> None: ...


class ReaderWatch:
    """Reports every `state_dict()`, and the forward passes that follow `eval()` or `listen()`."""

    def __init__(self, listener: Listener) -> None:
        self._listener = weakref.ref(listener)
        self._handles: list[RemovableHandle] = []
        self._token = object()
        weakref.finalize(self, _remove, self._handles)
        _wrap_modules()
        with _lock:
            _watches.add(self)

    def listen(self) -> None:
        """Reports the next forward pass. It hooks every module in the process, so use it rarely."""
        if not self._handles:
            report = weakref.WeakMethod(self._before_forward)
            hook = torch.compiler.disable(lambda module, _: (method := report()) and method(module))
            self._handles.append(register_module_forward_pre_hook(hook))

    def stop_listening(self) -> None:
        _remove(self._handles)

    def note_for_exit(self, *, is_unflushed: bool) -> None:
        (_unflushed.add if is_unflushed else _unflushed.discard)(self._token)

    def close(self) -> None:
        self.stop_listening()
        self.note_for_exit(is_unflushed=False)
        with _lock:
            _watches.discard(self)

    def listener_of(self, module: nn.Module) -> Listener | None:
        listener = self._listener()
        return listener if listener is not None and listener.cares_about(module) else None

    def _before_forward(self, module: nn.Module) -> None:
        if listener := self.listener_of(module):
            self.stop_listening()
            listener.before_forward()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Mutes this thread's reports, for a `state_dict()` that is no save or is already reported."""
    before, _muted.is_on = not is_watched(), True
    try:
        yield
    finally:
        _muted.is_on = before


def is_watched() -> bool:
    return not getattr(_muted, "is_on", False)


def _all_watches() -> list[ReaderWatch]:
    with _lock:
        return list(_watches) if is_watched() else []


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


@functools.cache
def _wrap_modules() -> None:
    plain_state_dict, plain_train = nn.Module.state_dict, nn.Module.train

    @functools.wraps(plain_state_dict)
    def state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for watch in _all_watches():
            if listener := watch.listener_of(module):
                listener.before_state_dict()
        with unwatched():
            return plain_state_dict(module, *args, **kwargs)

    @functools.wraps(plain_train)
    def train(module: nn.Module, mode: bool = True) -> nn.Module:
        if torch.compiler.is_compiling():
            return plain_train(module, mode)
        for watch in () if mode else _all_watches():
            if watch.listener_of(module):
                watch.listen()
        with unwatched():
            return plain_train(module, mode)

    nn.Module.state_dict, nn.Module.train = state_dict, train  # type: ignore[assignment, method-assign]
    atexit.register(_warn_at_exit)


def _warn_at_exit() -> None:
    if _unflushed and not hasattr(sys, "last_value"):  # stay silent after an uncaught error
        message = "hvd_sparse: the job ended between two syncs of local_steps, %s"
        logging.getLogger("hvd_sparse").warning(message, ADVICE)
