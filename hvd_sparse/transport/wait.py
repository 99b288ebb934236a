"""Waits that sleep, have a deadline, let Ctrl-C through, and keep other exchanges moving."""

import _signal as signal  # type: ignore[import-not-found]  # `signal` is ten times slower
import atexit
import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Protocol

import torch
from torch import Tensor

from hvd_sparse.devices import Device
from hvd_sparse.errors import ExchangeError, StallError, TransportError
from hvd_sparse.transport.base import Collective, Transport
from hvd_sparse.transport.diagnose import list_names

WARN_AFTER_S = 60.0
LONGEST_SLEEP_S = 0.1  # Python handles signals between two sleeps
SHORTEST_POLL_S = 1e-4
LONGEST_POLL_S = 5e-3


def _doze(_: float) -> None:
    """The device stands idle from the end of this wait until the script goes on."""
    time.sleep(SHORTEST_POLL_S / 2)


class _HeldInterrupt:
    """Stands in for the script's handler of Ctrl-C, and calls it at a safe moment."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler = handler
        self._frames: list[FrameType | None] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._frames.append(frame)

    def deliver(self) -> None:
        if self._frames:
            self._handler(signal.SIGINT, self._frames.pop())


def _interrupt_handler() -> object:
    """Python runs handlers on the main thread only."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None


@contextlib.contextmanager
def interrupts_held() -> Iterator[None]:
    """Puts Ctrl-C off until the block ends or sleeps in a wait, which can then be resumed."""
    handler = _interrupt_handler()
    if not callable(handler) or isinstance(handler, _HeldInterrupt):
        yield
        return
    held = _HeldInterrupt(handler)
    signal.signal(signal.SIGINT, held)
    try:
        yield
    finally:
        if _interrupt_handler() is held:  # the script's handler may have installed another
            signal.signal(signal.SIGINT, handler)
        held.deliver()


def deliver_interrupt() -> None:
    if isinstance(handler := _interrupt_handler(), _HeldInterrupt):
        handler.deliver()


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Surrounds all work on an exchange, and keeps Ctrl-C and the caller's autograd mode out.

    A tensor that was made in inference mode could not be updated outside it.
    """
    with interrupts_held(), torch.inference_mode(False), torch.no_grad():
        yield


class Advancing(Protocol):
    """Work whose next phase starts only when Python looks at it."""

    def advance(self) -> bool:
        """Does what can be done without waiting, and tells whether it needs no further call."""


_lock = threading.RLock()
_driven: list[Advancing] = []
atexit.register(_driven.clear)  # their tensors must go while the interpreter is whole


def drive(work: Advancing) -> None:
    """From now on, every hook and wait advances it."""
    with shielded(), _lock:
        if work not in _driven and not work.advance():
            _driven.append(work)


def advance_all() -> bool:
    """Advances all driven work, since a peer may be waiting for any. Tells if some remains."""
    if not _driven:
        return False
    with shielded(), _lock:
        _driven[:] = [work for work in _driven if not work.advance()]
        return bool(_driven)


def advance_next() -> None:
    """Advances only one piece of driven work, and each in its turn."""
    if _driven:
        with shielded(), _lock:
            if _driven and _driven[0].advance():
                del _driven[0]
            _driven[:] = _driven[1:] + _driven[:1]


@dataclass(frozen=True)
class Waiter:
    """Waits on behalf of one step, and puts that context into its errors."""

    transport: Transport
    timeout_s: float
    step: int

    def describe(self, names: Sequence[str], phase: str) -> str:
        subject = f" of {list_names(names)}" if names else ""
        rank = self.transport.ranks[self.transport.rank]
        return f"On rank {rank}, at step {self.step}, the exchange{subject} (phase: {phase})"

    def failure(self, names: Sequence[str], phase: str, reason: str) -> ExchangeError:
        self._note_end(was_answered=False)
        return ExchangeError(
            f"{self.describe(names, phase)} failed: {self.transport.explain(reason)}"
        )

    def until(
        self,
        is_over: Callable[[], bool],
        names: Sequence[str],
        phase: Callable[[], str],
        sleep: Callable[[float], object] | None = None,
    ) -> None:
        """`sleep(seconds)` is for work that can wake its waiter. Any other is polled."""
        begun = time.monotonic()
        has_warned = was_answered = False
        try:
            while True:
                must_poll = advance_all() or sleep is None
                if was_answered := is_over():
                    return
                deliver_interrupt()
                waited = time.monotonic() - begun
                if not self.transport.is_running():
                    raise self.failure(names, phase(), "")
                if waited >= self.timeout_s:
                    raise StallError(
                        f"{self._stalled(names, phase(), waited)} If that is normal for this job,"
                        " raise timeout= or HVD_SPARSE_TIMEOUT."
                    )
                if waited >= WARN_AFTER_S and not has_warned:
                    has_warned = True
                    warnings.warn(self._stalled(names, phase(), waited), stacklevel=1)
                seconds = min(LONGEST_SLEEP_S, self.timeout_s - waited)
                if must_poll:
                    seconds = min(max(waited / 50, SHORTEST_POLL_S), LONGEST_POLL_S)
                (sleep or time.sleep)(seconds)
        finally:
            self._note_end(was_answered=was_answered)

    def result(self, collective: Collective, names: Sequence[str], phase: str) -> Tensor:
        try:
            with shielded():
                self.until(lambda: collective.poll() is not None, names, lambda: phase)
                result = collective.poll()
        except TransportError as error:
            raise self.failure(names, phase, str(error)) from None
        assert result is not None
        return result

    def for_device(self, device: Device, names: Sequence[str]) -> None:
        """For all that the current stream has queued, which NCCL's peers can hold up for ever."""
        if device.is_async:
            mark = device.mark()
            self.until(mark.has_passed, names, lambda: "on the device", _doze)
            device.set_clock(mark)

    def _note_end(self, *, was_answered: bool) -> None:
        self.transport.waited_at = time.monotonic()
        self.transport.is_troubled = not was_answered
        if was_answered:
            self.transport.timeout_s = self.timeout_s

    def _stalled(self, names: Sequence[str], phase: str, waited: float) -> str:
        blame = self.transport.blame("is frozen, cut off, or has not come this far")
        return f"{self.describe(names, phase)} has waited {waited:.0f} s: {blame}"
