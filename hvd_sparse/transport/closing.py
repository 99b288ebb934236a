"""Frees a transport's process groups, once no peer can need them.

Closing a Gloo connection discards what the peer has yet to read. So when a rank's own work is
complete, it enters two barriers. The first proves that every rank's work is complete. The second
keeps a rank's closing from breaking a slower peer's first. Nobody waits long for them: what cannot
be freed yet is tried again whenever a transport connects or closes.
"""

import atexit
import contextlib
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import timedelta
from typing import Any, Protocol

from hvd_sparse import torch_private
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.heartbeat import Heartbeat
from hvd_sparse.transport.nccl import Nccl
from hvd_sparse.transport.work import LONGEST_POLL_S, advance_all

GRACE_S = 3.0  # how long closing, or the exit, waits for work in flight and for the peers

_unfreed: list["Connections"] = []


class Queue(Protocol):
    """A process group, together with the collectives that wait for their turn on it."""

    backend: Any

    @property
    def waiting(self) -> Collection[object]: ...

    def has_finished(self) -> bool: ...

    def drop_backend(self) -> None: ...


class Connections:
    """Owns the process groups of one transport, and keeps them until they can safely be freed."""

    def __init__(
        self,
        transport: Transport,
        queues: Sequence[Queue],
        heartbeat: Heartbeat,
        timeout: timedelta,
    ) -> None:
        """Takes the transport's queues.

        The first must be Gloo's. A peer that never closes is given up after `timeout`.
        """
        self.is_open = True  # whether new collectives may start
        self.heartbeat = heartbeat
        self.dependents: weakref.WeakSet[Connections] = weakref.WeakSet()  # closed together with it
        self._transport = weakref.ref(transport)
        self._size = transport.size
        self._queues = queues
        self._timeout = timeout
        self.process_id = os.getpid()
        self._barriers: list[Any] = []
        self._lock = threading.Lock()
        _unfreed.append(self)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork, which has none of the groups' threads."""
        return os.getpid() != self.process_id

    @property
    def is_unused(self) -> bool:
        return not self.is_open or self._transport() is None

    @property
    def is_troubled(self) -> bool:
        return (transport := self._transport()) is not None and transport.is_troubled

    def is_idle(self) -> bool:
        """Whether all work is complete, and no more is due."""
        has_finished = [queue.has_finished() for queue in self._queues]
        is_due = self._transport() is not None and any(queue.waiting for queue in self._queues)
        return all(has_finished) and not is_due

    def advance(self, *, gives_up: bool = False) -> bool:
        """Takes the next step of closing, and tells whether there is nothing more to wait for.

        If one peer has exited without entering the barriers, another may still be reading. In that
        case the groups are freed only if `gives_up` is true.
        """
        # Two threads that both began the barriers would leave them unmatched.
        if not self._lock.acquire(blocking=False):
            return False
        try:
            return self._advance(gives_up=gives_up)
        finally:
            self._lock.release()

    def _advance(self, *, gives_up: bool) -> bool:
        if self not in _unfreed:
            return True
        if not self._barriers:
            if self.is_troubled or self._queues[0].backend is None:
                self.free(is_agreed=False)
                return True
            if not self.is_idle():
                return False
            self.is_open = False
            gloo = self._queues[0].backend
            torch_private.set_timeout(gloo, self._timeout)
            self._barriers = [gloo.barrier(), gloo.barrier()]
        if not all(barrier.is_completed() for barrier in self._barriers):
            return False
        is_agreed = _has_succeeded(self._barriers[0])
        if is_agreed or gives_up or self._size == 2:
            self._barriers = []
            self.free(is_agreed=is_agreed)
        return True

    def free(self, *, is_agreed: bool) -> None:
        """Frees the groups, except Gloo's with work in flight, whose destructors would block."""
        self.is_open = False
        self.heartbeat.stop()
        for queue in self._queues:
            if isinstance(queue.backend, Nccl):
                queue.backend.close(GRACE_S, is_agreed=is_agreed)
                queue.drop_backend()
            elif queue.has_finished():
                queue.drop_backend()
        if self in _unfreed and all(queue.backend is None for queue in self._queues):
            _unfreed.remove(self)


def _has_succeeded(work: Any) -> bool:
    try:
        work.wait()
    except RuntimeError:
        return False
    return True


def close(chosen: Iterable[Connections]) -> None:
    """Frees these connections. Every rank should call it, and it waits `GRACE_S` at most."""
    own = [each for first in chosen for each in (first, *first.dependents) if not each.is_inherited]
    try:
        # With a list, `all` cannot stop early, so each one advances.
        _wait_briefly(lambda: all([each.advance() for each in own]))  # noqa: C419
    finally:
        for each in own:
            each.is_open = False
    sweep()


def sweep(*, gives_up: bool = False) -> None:
    """Advances the closing of all connections that are no longer used. It waits for no peer."""
    for each in list(_unfreed):
        if each.is_unused and not each.is_inherited:
            each.advance(gives_up=gives_up)


class _GroupRecord(str):
    """Detects `destroy_process_group`, by replacing the string in which torch lists back ends.

    That call has no hook, and a DDP wrapper keeps the group itself alive. But the call drops the
    group's string, which runs this object's finalizer.
    """

    def __init__(self, _: str) -> None:
        self.dependents: weakref.WeakSet[Connections] = weakref.WeakSet()
        weakref.finalize(self, close, self.dependents).atexit = False


def close_with_group(group: Any, connections: Connections) -> None:
    """Closes the connections when the script destroys that process group."""
    records: Any = torch_private.backend_records()
    if not isinstance(records[group], _GroupRecord):
        records[group] = _GroupRecord(records[group])
    records[group].dependents.add(connections)


def _wait_briefly(is_over: Callable[[], bool]) -> None:
    deadline = time.monotonic() + GRACE_S
    while not is_over() and time.monotonic() < deadline:
        advance_all()
        time.sleep(LONGEST_POLL_S / 5)


@atexit.register
def _at_exit() -> None:
    """Lets work in flight end, and then leaks the groups, whose destructors would wait for it."""
    if not _unfreed:
        return
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_unfreed))
    awaited = [each for each in _unfreed if not (each.is_inherited or each.is_troubled)]
    with contextlib.suppress(KeyboardInterrupt):
        advance_all()
        _wait_briefly(lambda: all([each.is_idle() for each in awaited]))  # noqa: C419
        time.sleep(2 * LONGEST_POLL_S)  # lets Gloo's threads drop their last work
