"""Tracks collectives that no step is waiting for, such as those of a delayed gradient.

A collective cannot be called off. If a rank joined while one was in flight, Horovod would crash or
hang, so each stays on a list here until it has ended, even if its reducer is gone.
"""

import atexit
from collections.abc import Iterable
from typing import Any

from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.work import Waiter, Work, drive, when

_in_flight: list[tuple[Waiter, Work[Any]]] = []
atexit.register(_in_flight.clear)  # frees their tensors before the interpreter shuts down


def finish_before_join(waiter: Waiter, works: Iterable[Work[Any]]) -> None:
    """Has `wait_for_background` wait for these works. It does not drive them."""
    if waiter.transport.can_join:
        _in_flight[:] = [pair for pair in _in_flight if not _is_over(*pair)]
        _in_flight.extend((waiter, work) for work in works)


def wait_for_background(transport: Transport) -> None:
    """Waits until all such work on a transport has succeeded or failed."""
    own = [(waiter, work) for waiter, work in _in_flight if waiter.transport is transport]
    for _, work in own:
        drive(work)
    for waiter, work in own:
        waiter.wait(when(work.done), (), "a reduction that no step has used")
        _in_flight.remove((waiter, work))


def _is_over(waiter: Waiter, work: Work[Any]) -> bool:
    """Tells whether work has ended. It launches no phase, which the owner may be holding back."""
    has_ended = work.has_ended if work.needs_polling else work.done()
    return has_ended or not waiter.transport.is_running()
