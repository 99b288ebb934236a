"""`should_stop`, which turns a signal to any rank into the same answer on all ranks."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from hvd_sparse.training.workers import STOP_SIGNALS, protect_loaders, survive_with
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.handshake import StatusAllreduce
from hvd_sparse.transport.work import Waiter, shielded

# A batch script asks for a stop by creating this file, and reads there whether one took place.
# Signals cannot do that: launchers forward them differently, and they kill a rank that is starting.
_FILE_VARIABLE = "HVD_SPARSE_STOP_FILE"


@dataclass
class _Status:
    """This process's state: whether it was asked to stop, and the handlers that we replaced."""

    is_asked: bool = False
    calls: int = 0
    earlier_handlers: dict[int, Any] = field(default_factory=dict)


_status = _Status()


def should_stop(find_transport: Callable[[], Transport], timeout_s: float) -> bool:
    """Returns whether any rank has been asked to stop. Every rank must call it, and it waits."""
    _listen()  # catch signals first, since finding the transport may wait
    transport = find_transport()
    path = os.environ.get(_FILE_VARIABLE, "")
    is_asked = _status.is_asked or os.path.exists(path)
    if transport.size > 1:
        with shielded():
            votes = StatusAllreduce(transport, "hvd_sparse.should_stop", (is_asked, 0))
            waiter = Waiter(transport, timeout_s, _status.calls)
            ((asked, _),) = waiter.wait(votes, (), "should_stop(), which every rank must call")
        is_asked = asked > 0
    _status.calls += 1
    if not is_asked:
        return False
    _status.is_asked = True
    _acknowledge(path)
    return True


def _listen() -> None:
    if _status.earlier_handlers:
        return
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError(
            "The first call of should_stop() must be on the main thread, since only that can"
            " catch signals. Call it there once, before training."
        )
    for number in STOP_SIGNALS:
        _status.earlier_handlers[number] = signal.signal(number, _note)


def _note(number: int, frame: FrameType | None) -> None:
    _status.is_asked = True
    if callable(earlier := _status.earlier_handlers.get(number)):
        earlier(number, frame)


def _acknowledge(path: str) -> None:
    with contextlib.suppress(OSError):  # its folder may exist on the batch script's node alone
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with open(file, "w") as stream:
            stream.write("stopped\n")


def _after_fork() -> None:
    """Gives a forked child the earlier signal handlers back.

    multiprocessing ends a child with SIGTERM and then waits, so with our handler it would hang.
    """
    for number, earlier in _status.earlier_handlers.items():
        if signal.getsignal(number) is _note:
            signal.signal(number, earlier or signal.SIG_DFL)
    if _status.earlier_handlers:
        survive_with(os.getppid())


os.register_at_fork(after_in_child=_after_fork)
protect_loaders()  # at import, because a loop's workers start before its first should_stop()
