"""Times each rank's own work, and makes all ranks change their shares at the same batch.

A rank's *share* is its number of samples in a global batch. Batches are numbered in the order in
which the script trains on them. A loader prefetches, so it draws them earlier, by a *lead* that may
differ between the ranks. After a window of batches, each rank starts an allreduce of its timing and
its *horizon*, the first batch that it will not draw before it has read the result. New shares begin
at the furthest horizon. So no drawn batch changes, and the result has usually arrived before anyone
needs it.
"""

import contextlib
import itertools
import logging
import math
import statistics
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from hvd_sparse.errors import DisagreementError
from hvd_sparse.reducer.reducer import Reducer
from hvd_sparse.reducer.stages import BALANCING
from hvd_sparse.training.shares import Shares, Timing, apportion, rebalance
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.diagnose import list_ranks
from hvd_sparse.transport.handshake import Terms, agree, digest32
from hvd_sparse.transport.work import Work, drive, shielded

WINDOW_BATCHES = 16
TRAVEL_BATCHES = 2  # batches that may be drawn while the timings' allreduce is in flight
_PHASE = "the batch sampler, which every rank must use alike"

_logger = logging.getLogger("hvd_sparse")
_numbers: weakref.WeakKeyDictionary[Transport, Iterator[int]] = weakref.WeakKeyDictionary()


class _Timings(NamedTuple):
    """The allreduce of all ranks' timings while it is in flight, and this rank's horizon."""

    collective: Work[torch.Tensor]
    horizon: int


class LoadBalancer:
    """Decides the ranks' shares of each batch. Every rank must construct it, and that waits."""

    def __init__(
        self, reducer: Reducer, terms: Terms, samples: int, ceiling: int, speeds: Sequence[float]
    ) -> None:
        """Checks that all ranks have the same `terms`, and divides a batch of `samples`.

        `ceiling` is this rank's largest share, and `speeds` are a first guess for all ranks.
        """
        self._reducer = reducer
        waiter = reducer.waiter()
        self._transport = waiter.transport
        with self._waiting():
            self._ceilings = agree(waiter, "the batch sampler", terms, ceiling)
        if sum(self._ceilings) < samples:
            raise ValueError(
                f"The ranks' max_share values, {self._ceilings}, add up to less than"
                f" global_batch_size={samples}. Raise them, or accumulate smaller batches."
            )
        number = next(_numbers.setdefault(self._transport, itertools.count()))
        self._name = f"hvd_sparse.timings.{number}"
        self.shares = apportion(samples, speeds, self._ceilings)  # as of the latest trained batch
        self._next_shares = self.shares
        self._next_shares_from = 0
        self._trained = 0  # the number of batches trained on
        self._timings: _Timings | None = None
        self._window_s: list[float] = []
        self._worked_s: float | None = None  # time less waits at the last batch, if it was timed

    def draw(self, samples: int, *, lead: int) -> Shares:
        """Returns the shares of a batch. `lead` earlier ones are drawn but not yet trained on."""
        number = self._trained + lead
        if self._timings is not None and number >= self._timings.horizon:
            self._decide(self._timings)
        shares = self._next_shares if number >= self._next_shares_from else self.shares
        return shares if samples == sum(shares) else apportion(samples, shares, shares)

    def note_training(self, place: object, *, lead: int, is_regular: bool) -> None:
        """Times a batch, and sends the timings after a full window.

        Call it once for each batch, always at the same point of the step. `place` identifies the
        batch, and must be the same on all ranks. Only regular batches are timed: those that have
        the full size, and directly follow another.
        """
        number = self._trained
        self._trained += 1
        # No batch is timed from the start of the allreduce until the new shares begin. So a rank
        # that has read the result skips the same batches as one that has not.
        if (
            self._timings is not None
            or number < self._next_shares_from
            or self._transport.size == 1
        ):
            return
        self.shares = self._next_shares
        before_s = self._worked_s
        self._worked_s = time.monotonic() - self._reducer.meter.wait_seconds
        if before_s is not None and is_regular:
            self._window_s.append(self._worked_s - before_s)
        if len(self._window_s) == WINDOW_BATCHES:
            self._send(digest32(place), self._trained + lead + TRAVEL_BATCHES)

    def _send(self, digest: int, horizon: int) -> None:
        lower_quartile_s, median_s, _ = statistics.quantiles(self._window_s)
        self._window_s = []
        self._worked_s = None
        nanoseconds = [max(math.ceil(1e9 * s), 1) for s in (lower_quartile_s, median_s)]
        with shielded():
            # The timings are sent as integers, so that all ranks read the same bits.
            rows = torch.zeros(self._transport.size, 4, dtype=torch.int64, device="cpu")
            rows[self._transport.rank] = rows.new_tensor([digest, horizon, *nanoseconds])
            self._timings = _Timings(self._transport.allreduce(self._name, rows), horizon)
            drive(self._timings.collective)

    def _decide(self, timings: _Timings) -> None:
        """Waits for all ranks' timings, and sets the next shares and the batch where they begin."""
        with self._waiting():
            rows = self._reducer.waiter().wait(timings.collective, (), _PHASE).tolist()
        digests, horizons, *_ = zip(*rows, strict=True)
        ranks = self._transport.ranks
        if strays := [ranks[i] for i, digest in enumerate(digests) if digest != digests[0]]:
            raise DisagreementError(
                f"The batch sampler is at another epoch or batch on {list_ranks(strays)} than on"
                f" rank {ranks[0]}. Call set_epoch(), weigh() and load_state_dict() alike on all."
            )
        everyones = [Timing(quartile / 1e9, median / 1e9) for _, _, quartile, median in rows]
        self._next_shares = rebalance(self.shares, everyones, self._ceilings)
        self._next_shares_from = max(horizons)
        self._timings = None
        if self._next_shares != self.shares and self._transport.rank == 0:
            _logger.info("hvd_sparse: the ranks' shares of a batch become %s.", self._next_shares)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        meter = self._reducer.meter
        meter.charge("forward")  # which includes data loading
        with meter.charging("wait", BALANCING):
            yield
