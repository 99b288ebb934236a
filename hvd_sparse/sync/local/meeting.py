"""Lets ranks find out whether all have come to a sync, where some may be held up elsewhere."""

import math
import time

from hvd_sparse.transport.handshake import StatusAllreduce
from hvd_sparse.transport.work import Waiter, drive, when

_PHASE = "meeting for a sync"


class Meeting:
    """A barrier that a rank may give up on, and try again later.

    Each try takes two allreduces: "I am here", and then "I have left" or "I have stayed". With the
    first alone, a late rank would go on to wait for one that had just given up.
    """

    def __init__(self) -> None:
        self.has_happened = False
        self._tries = 0
        self._arrivals: StatusAllreduce | None = None
        self._departures: StatusAllreduce | None = None

    def attend(self, waiter: Waiter, patience_s: float = math.inf) -> bool:
        """Waits, and tells whether all ranks are here. If not, each must call it again later."""
        deadline = time.monotonic() + patience_s
        while not self.has_happened and time.monotonic() < deadline:
            self._try(waiter, deadline)
        return self.has_happened

    def _try(self, waiter: Waiter, deadline: float) -> None:
        """Makes one try. After Ctrl-C or a stall, another call resumes the same try."""
        transport, name = waiter.transport, f"hvd_sparse.meeting.{self._tries}"
        arrivals = self._arrivals = self._arrivals or StatusAllreduce(transport, name, (True, 0))
        if self._departures is None:
            waiter.wait(when(lambda: arrivals.done() or time.monotonic() > deadline), (), _PHASE)
            leaves = not arrivals.has_ended
            self._departures = StatusAllreduce(transport, f"{name}.left", (leaves, 0))
        if arrivals.has_ended:
            ((departed, _),) = waiter.wait(self._departures, (), _PHASE)
            self.has_happened = not departed
        else:
            drive(arrivals)
            drive(self._departures)
        self._arrivals = self._departures = None
        self._tries += 1
