"""The one wait. It sleeps, has a deadline, lets Ctrl-C through, and keeps other work moving."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from hvd_sparse.devices import Device, Mark
from hvd_sparse.errors import ExchangeError, StallError, TransportError
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.diagnose import list_names
from hvd_sparse.transport.work import T, Work, advance_all, deliver_interrupt, shielded

WARN_AFTER_S = 60.0
LONGEST_SLEEP_S = 0.1  # Python handles signals between two sleeps
SHORTEST_POLL_S = 1e-4
LONGEST_POLL_S = 5e-3


def describe(transport: Transport, step: int, names: Sequence[str], phase: str) -> str:
    """The subject of an error's first sentence: which rank was doing what."""
    subject = f" of {list_names(names)}" if names else ""
    rank = transport.ranks[transport.rank]
    return f"On rank {rank}, at step {step}, the exchange{subject} (phase: {phase})"


class _DeviceWork(Work[None]):
    """Is done when a device has passed a mark."""

    def __init__(self, mark: Mark) -> None:
        self._mark = mark

    def sleep(self, seconds: float) -> None:
        # The device stands idle from the end of this wait until the script goes on.
        time.sleep(SHORTEST_POLL_S / 2)

    def _advance(self) -> None:
        if self._mark.has_passed():
            self.set_result(None)


@dataclass(frozen=True)
class Waiter:
    """Waits on behalf of one step, and puts that context into its errors."""

    transport: Transport
    timeout_s: float
    step: int

    def wait(self, work: Work[T], names: Sequence[str] = (), phase: str = "") -> T:
        """Returns the work's result. After Ctrl-C or a `StallError`, another call goes on waiting.

        Args:
            work: what to wait for.
            names: the tensors that an error should name.
            phase: what an error should call the work, if not the work's own phase.

        Raises:
            StallError: the timeout has passed.
            ExchangeError: a peer or the transport has failed.
            DisagreementError: the work has found that the ranks are not doing the same thing.
        """
        transport = self.transport
        with shielded():
            was_answered = False
            try:
                self._sleep_until_done(work, names, phase)
                was_answered = True
                transport.timeout_s = self.timeout_s
                return work.result()
            except TransportError as error:
                was_answered = False
                subject = self.describe(names, phase or work.phase)
                raise ExchangeError(f"{subject} failed: {transport.explain(str(error))}") from None
            finally:
                transport.is_troubled = not was_answered
                transport.waited_at = time.monotonic()

    def for_device(self, device: Device, names: Sequence[str]) -> None:
        """Waits for all that the current stream has queued, which NCCL's peers can hold up."""
        if device.is_async:
            mark = device.mark()
            self.wait(_DeviceWork(mark), names, "on the device")
            device.set_clock(mark)

    def describe(self, names: Sequence[str], phase: str) -> str:
        return describe(self.transport, self.step, names, phase)

    def _sleep_until_done(self, work: Work[T], names: Sequence[str], phase: str) -> None:
        begun = time.monotonic()
        has_warned = False
        while True:
            must_poll = advance_all() or work.needs_polling
            if work.done():
                return
            deliver_interrupt()
            waited = time.monotonic() - begun
            if not self.transport.is_running():
                raise TransportError
            if waited >= self.timeout_s:
                raise StallError(
                    f"{self._stalled(names, phase or work.phase, waited)} If that is normal for"
                    " this job, raise timeout= or HVD_SPARSE_TIMEOUT."
                )
            if waited >= WARN_AFTER_S and not has_warned:
                has_warned = True
                warnings.warn(self._stalled(names, phase or work.phase, waited), stacklevel=1)
            if must_poll:
                work.sleep(min(max(waited / 50, SHORTEST_POLL_S), LONGEST_POLL_S))
            else:
                work.sleep(min(LONGEST_SLEEP_S, self.timeout_s - waited))

    def _stalled(self, names: Sequence[str], phase: str, waited: float) -> str:
        blame = self.transport.blame("is frozen, cut off, or has not come this far")
        return f"{self.describe(names, phase)} has waited {waited:.0f} s: {blame}"
