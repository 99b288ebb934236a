"""Makes Lightning answer Slurm's requeue signal between two batches, on all ranks at once.

Lightning's own handler saves a checkpoint wherever each rank happens to be, but the error-feedback
state cannot be saved in the middle of a step. So we note the signal, let the ranks vote in a status
allreduce, and then call that handler.
"""

import signal
from typing import Any

from hvd_sparse.transport import c10d
from hvd_sparse.transport.handshake import StatusAllreduce
from hvd_sparse.transport.work import Waiter, shielded


class DeferredRequeue:
    """Holds the requeue signal back during one `fit`. Every rank must call each method."""

    def __init__(self, number: int, timeout_s: float) -> None:
        self._number = number
        self._is_signalled = False
        self._handler: Any = signal.signal(number, self._note)
        self._waiter = Waiter(c10d.shared_transport(None, timeout_s), timeout_s, 0)
        self._votes: StatusAllreduce | None = None  # cast after the latest training batch

    @classmethod
    def if_needed(cls, strategy: Any, timeout_s: float) -> "DeferredRequeue | None":
        environment: Any = getattr(strategy, "cluster_environment", None)
        if strategy.world_size == 1 or not getattr(environment, "auto_requeue", False):
            return None
        # A handler of the script's own, which Lightning leaves in place, lacks this attribute.
        is_lightnings = hasattr(signal.getsignal(environment.requeue_signal), "signal_handlers")
        return cls(environment.requeue_signal, timeout_s) if is_lightnings else None

    def after_training_batch(self) -> None:
        """Counts the previous batch's votes and casts new ones, so no batch waits a round trip."""
        self._count_votes()
        self._vote()

    def after_validation(self) -> None:
        """Votes, and waits for the result.

        No vote is held during validation: a faster rank may be waiting in Lightning's collectives.
        """
        self._decide_now()

    def after_training(self) -> None:
        self._decide_now()
        signal.signal(self._number, self._handler)

    def _note(self, *_: object) -> None:
        self._is_signalled = True

    def _decide_now(self) -> None:
        self.after_training_batch()
        self._count_votes()

    def _vote(self) -> None:
        with shielded():
            vote = (self._is_signalled, 0)
            self._votes = StatusAllreduce(self._waiter.transport, "hvd_sparse.requeue", vote)

    def _count_votes(self) -> None:
        votes, self._votes = self._votes, None
        if votes is None:
            return
        ((signalled, _),) = self._waiter.wait(votes, (), "the vote on a requeue")
        if signalled:
            self._handler(self._number, None)
            self._is_signalled = False
