"""Starts the collectives of one process group in an order that was fixed beforehand."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from torch import Tensor

from hvd_sparse.devices import Mark, device_of
from hvd_sparse.errors import TransportError

CLOSED = (
    "its connections have been closed. Call it before destroy_process_group(), and use only what"
    " the model's latest compress() returned."
)

# Yields each c10d work that it starts, and whether that was its last.
Calls = Generator[tuple[Any, bool], None, None]


class Ticket:
    """One collective's place in a queue."""

    def __init__(self, queue: "Queue") -> None:
        self.queue = queue
        self.calls: Calls | None = None  # None while it is only reserved
        self.work: Any = None
        self.result: Tensor | None = None
        self.on_its_stream: Callable[[], Any] = contextlib.nullcontext  # which made the tensor
        self.error = ""
        self.has_left = False  # it holds nothing up any more

    def fail(self, error: str) -> None:
        self.error = error
        self.has_left = True

    def try_to_leave(self) -> bool:
        if self.queue.backend is None:
            self.fail(CLOSED)
        try:
            while self.calls is not None and not self.has_left and self._is_complete():
                with self.on_its_stream():
                    self.work, self.has_left = next(self.calls)
        except RuntimeError as error:
            self.fail(str(error))
        return self.has_left

    def poll(self) -> Tensor | None:
        self.queue.advance()
        try:
            if not self.error:
                return self.result if self.has_left and self._has_arrived() else None
        except RuntimeError as error:
            self.error = str(error)
        raise TransportError(self.error)

    def drop_work(self) -> None:
        """Keeps only the outcome of work that is complete."""
        try:
            self._is_complete()
        except RuntimeError as error:
            self.error = str(error)
        self.work = None

    def _has_arrived(self) -> bool:
        if not self.queue.is_on_streams:
            return self._is_complete()
        if self.work is not None and self.result is not None:
            self.work.wait()  # which holds up the current stream, and not the host
            self.queue.last_work = device_of(self.result.device).mark()
            self.work = self.calls = None  # they hold buffers that later work may now reuse
        return True

    def _is_complete(self) -> bool:
        if self.work is not None and not self.work.is_completed():
            return False
        if self.work is not None:
            self.work.wait()  # raises its error, and orders the current stream behind it
        return True


class Queue:
    """Starts collectives on one process group, in the order of their tickets."""

    def __init__(self, backend: Any, *, is_on_streams: bool = False) -> None:
        self.backend = backend
        self.is_on_streams = is_on_streams
        self.last_work = Mark()
        self.waiting: deque[Ticket] = deque()
        # Gloo's threads would need the GIL to free a tensor, and at exit that aborts the process.
        self._started: deque[Ticket] = deque()
        self._tickets: weakref.WeakSet[Ticket] = weakref.WeakSet()
        self._lock = threading.RLock()

    def add_ticket(self) -> Ticket:
        self.waiting.append(ticket := Ticket(self))
        self._tickets.add(ticket)
        return ticket

    def advance(self) -> None:
        with self._lock:
            while self.waiting and self.waiting[0].try_to_leave():
                if (ticket := self.waiting.popleft()).work is not None and not self.is_on_streams:
                    self._started.append(ticket)
            while self._started and self._started[0].work.is_completed():
                self._started.popleft()

    def has_finished(self) -> bool:
        """Tells whether all that was started is complete."""
        self.advance()
        return not self._started and self.last_work.has_passed()

    def drop_backend(self) -> None:
        """Lets go of the process group. Tickets that are still waiting then fail."""
        with self._lock:
            self.backend = None
            for ticket in [] if self.is_on_streams else list(self._tickets):
                ticket.drop_work()  # Gloo's work keeps its group's sockets open.
