"""Collectives that no step waits for.

A collective cannot be called off. If a rank joined while one was in flight, Horovod would crash or
hang, so each stays on its transport's list until it has ended, even if its engine is gone.
"""

import contextlib
from collections.abc import Callable, Sequence

from hvd_sparse.allreduce.lowrank import AnyBucket
from hvd_sparse.errors import TransportError
from hvd_sparse.transport import wait
from hvd_sparse.transport.base import Collective, Transport


class Background:
    """Exchanges that have started. `start_rest` may add more, and tells whether it is done."""

    def __init__(
        self,
        waiter: wait.Waiter,
        exchanges: list[AnyBucket],
        start_rest: Callable[[], bool] = lambda: True,
    ) -> None:
        self.waiter = waiter
        self.exchanges = exchanges
        self._start_rest = start_rest
        transport = waiter.transport
        transport.background = [
            *(work for work in transport.background if not work.is_over()),
            self,
        ]

    def advance(self) -> bool:
        has_started = self._start_rest()
        are_over = [exchange.advance() for exchange in self.exchanges]
        return has_started and all(are_over)

    def is_over(self) -> bool:
        return self._start_rest() and all(exchange.is_over for exchange in self.exchanges)

    def wait(self) -> None:
        wait.drive(self)
        self.waiter.until(self.is_over, (), lambda: "a reduction that no step has used")


def wait_for_background(transport: Transport) -> None:
    with wait.shielded():
        for work in list(transport.background):
            work.wait()
    transport.background = []


class Unwanted:
    """Allreduces whose results nobody needs. Horovod keeps a handle open until it is polled."""

    def __init__(self, collectives: Sequence[Collective]) -> None:
        self._collectives = list(collectives)
        wait.drive(self)

    def advance(self) -> bool:
        while self._collectives:
            with contextlib.suppress(TransportError):
                if self._collectives[-1].poll() is None:
                    return False
            self._collectives.pop()
        return True
