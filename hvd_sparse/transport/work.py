"""Defines `Work`, the future that all collectives return, and `Waiter`, which waits for one.

A work may have several phases, and no thread of ours is there to launch the later ones. They are
launched when someone calls `done()`. The script does that while it waits. For work that was passed
to `drive`, every gradient hook and every wait does it too.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` is ten times slower
import atexit
import contextlib
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch

from hvd_sparse.devices import Device, Mark
from hvd_sparse.errors import DisagreementError, ExchangeError, StallError, TransportError
from hvd_sparse.transport.diagnose import list_names

if TYPE_CHECKING:
    from hvd_sparse.transport.base import Transport

T = TypeVar("T")
WARN_AFTER_S = 60.0
ASK_FOR_SILENCE_AFTER_S = 1.0  # What a peer sent before it ended may still be on its way.
LONGEST_SLEEP_S = 0.1  # Python handles signals between two sleeps
SHORTEST_POLL_S = 1e-4
LONGEST_POLL_S = 5e-3

_lock = threading.RLock()  # Hooks run on autograd's threads, and any of them may advance any work.


class Work(Generic[T]):
    """A result that may not be there yet. `Waiter.wait` waits for it.

    A subclass overrides `_advance`, or has someone else call `set_result`.
    """

    needs_polling = True  # false if it completes without calls to `done()`, and wakes `sleep`
    has_ended = False  # as of the latest `done()`
    _value: T
    _error: Exception | None = None

    def done(self) -> bool:
        """Launches the phases that are due, and tells whether it has succeeded or failed.

        It never waits. An error is kept for `result()`, since the caller may be any hook.
        """
        with _lock:
            try:
                if not self.has_ended:
                    self._advance()
            except TransportError as error:
                self.set_error(TransportError(str(error)))  # without the frames and their tensors
            return self.has_ended

    def result(self) -> T:
        """Returns the result, or raises the error. Call it once `done()` is true."""
        if isinstance(self._error, TransportError):
            raise TransportError(str(self._error))
        if self._error is not None:
            raise self._error
        return self._value

    @property
    def phase(self) -> str:
        """The phase that it is waiting for, or that failed, for messages."""
        return ""

    def sleep(self, seconds: float) -> None:
        """Sleeps for at most `seconds`. A subclass may return early when the work completes."""
        time.sleep(seconds)

    def set_result(self, value: T) -> None:
        self._value = value
        self.has_ended = True

    def set_error(self, error: Exception) -> None:
        self._error = error
        self.has_ended = True

    def _advance(self) -> None:
        """Makes progress without waiting, and sets the result or raises `TransportError`."""


def failed(reason: str) -> Work[Any]:
    """Returns a failed work, so that a launch's error is raised by the waiter and not in a hook."""
    work: Work[Any] = Work()
    work.set_error(TransportError(reason))
    return work


class _Condition(Work[None]):
    """The work that `when` returns."""

    def __init__(self, is_met: Callable[[], bool]) -> None:
        self._is_met = is_met

    def _advance(self) -> None:
        if self._is_met():
            self.set_result(None)


def when(is_met: Callable[[], bool]) -> Work[None]:
    """Returns a work that is done once the function has returned true."""
    return _Condition(is_met)


# A generator that yields each work it waits for, or (phase name, work), and is sent the result.
Phases = Generator[Work[Any] | tuple[str, Work[Any]], Any, T]
Context = Callable[[], contextlib.AbstractContextManager[Any]]


class _Spawned(Work[T]):
    """The work that `spawn` returns."""

    def __init__(self, phases: Phases[T], context: Context) -> None:
        self._phases = phases
        self._context = context
        self._phase = ""
        self._awaited: Work[Any] | None = None
        self._resume()

    @property
    def phase(self) -> str:
        return self._phase or (self._awaited.phase if self._awaited else "")

    def sleep(self, seconds: float) -> None:
        awaited = self._awaited
        (awaited.sleep if awaited else time.sleep)(seconds)

    def _advance(self) -> None:
        with shielded(), self._context():
            while self._awaited is not None and self._awaited.done():
                self._resume()

    def _resume(self) -> None:
        try:
            try:
                value = self._awaited.result() if self._awaited else None
            except Exception as error:
                yielded = self._phases.throw(error)
            else:
                yielded = self._phases.send(value)
        except StopIteration as end:
            self.set_result(end.value)
        except DisagreementError as error:
            self.set_error(error)
        except (TransportError, RuntimeError, MemoryError) as error:
            self.set_error(TransportError(str(error) or "out of memory"))
        except Exception as error:
            self.set_error(error)
        else:
            self._phase, self._awaited = yielded if isinstance(yielded, tuple) else ("", yielded)
            return
        self._phase, self._awaited = self.phase, None  # which frees the last phase's buffers


def spawn(phases: Phases[T], context: Context = contextlib.nullcontext) -> Work[T]:
    """Runs a generator of phases, and returns the work whose result is what the generator returns.

    This call runs it to its first `yield` and no further, however fast the peers are. The rest runs
    in `done()`, inside `context()`. The error of a work that it yields is raised at the `yield`.
    """
    return _Spawned(phases, context)


class _All(Work[T]):
    """The work that `all_of` returns."""

    def __init__(self, works: Sequence[Work[T]]) -> None:
        self.needs_polling = any(work.needs_polling for work in works)
        self._works = works
        self._succeeded = 0  # how many works at the start of the list have succeeded

    @property
    def phase(self) -> str:
        return self._earliest.phase

    def sleep(self, seconds: float) -> None:
        self._earliest.sleep(seconds)

    @property
    def _earliest(self) -> Work[T]:
        return self._works[min(self._succeeded, len(self._works) - 1)]

    def _advance(self) -> None:
        rest = self._works[self._succeeded :]
        for work, is_done in [(work, work.done()) for work in rest]:
            if not is_done:
                return
            try:
                work.result()
            except Exception as error:
                # The others may never end, but a peer may still be waiting for their later phases.
                for other in rest:
                    drive(other)
                self.set_error(error)
                return
            self._succeeded += 1
        self.set_result(self._works[0].result())


def all_of(works: Sequence[Work[T]]) -> Work[T]:
    """Combines one or more works, which advance side by side. The result is the first one's.

    It fails with the first one that fails, and then does not wait for those after it.
    """
    return works[0] if len(works) == 1 else _All(works)


_driven: deque[Work[Any]] = deque()
atexit.register(_driven.clear)  # Their tensors must be freed before the interpreter shuts down.


def drive(work: Work[Any]) -> None:
    """Has every hook and wait advance the work from now on, until it is done.

    A collective whose result nobody needs must be driven too, or Horovod keeps its handle open.
    """
    if work.needs_polling:
        with shielded(), _lock:
            if work not in _driven and not work.done():
                _driven.append(work)


def advance_all() -> bool:
    """Advances all driven work, since a peer may be waiting for any. Tells if some remains."""
    if _driven:
        with shielded(), _lock:
            for work in [work for work in list(_driven) if work.done()]:
                _driven.remove(work)
    return bool(_driven)


def advance_next() -> None:
    """Advances a single driven work. Repeated calls take them in turn."""
    if _driven:
        with shielded(), _lock:
            if _driven and _driven[0].done():
                _driven.popleft()
            _driven.rotate(-1)


class _HeldInterrupt:
    """Stands in for the script's handler of Ctrl-C, and calls it at a safe moment."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler = handler
        self._frames: list[FrameType | None] = []
        signal.signal(signal.SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._frames.append(frame)

    def deliver(self) -> None:
        if self._frames:
            self._handler(signal.SIGINT, self._frames.pop())

    def release(self) -> None:
        if _interrupt_handler() is self:  # the script's handler may have installed another
            signal.signal(signal.SIGINT, self._handler)
        self.deliver()


def _interrupt_handler() -> object:
    """Returns the handler of Ctrl-C, or None off the main thread, where Python runs no handler."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None


def deliver_interrupt() -> None:
    """Lets through a Ctrl-C that has been put off."""
    if isinstance(handler := _interrupt_handler(), _HeldInterrupt):
        handler.deliver()


class shielded:
    """A context that puts off Ctrl-C and turns off autograd, for code that works on a collective.

    Ctrl-C is delivered when the block ends, or while it sleeps in a wait, which can be resumed.
    Inference mode is off too, since tensors made in it could not be updated outside it.

    A step enters it hundreds of times, mostly nested, so it skips whatever is already set.
    """

    _held: _HeldInterrupt | None = None
    _normal_mode: Any = None

    def __enter__(self) -> None:
        handler = _interrupt_handler()
        if callable(handler) and not isinstance(handler, _HeldInterrupt):
            self._held = _HeldInterrupt(handler)
        if torch.is_inference_mode_enabled():
            self._normal_mode = torch.inference_mode(False)
            self._normal_mode.__enter__()
        self._had_autograd = torch.is_grad_enabled()
        if self._had_autograd:
            torch.set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        if self._had_autograd:
            torch.set_grad_enabled(True)
        if self._normal_mode is not None:
            self._normal_mode.__exit__(None, None, None)
        if self._held is not None:
            self._held.release()


def describe(transport: "Transport", step: int, names: Sequence[str], phase: str) -> str:
    """Returns the subject of an error's first sentence, which says what this rank was doing."""
    subject = f" of {list_names(names)}" if names else ""
    rank = transport.ranks[transport.rank]
    return f"On rank {rank}, at step {step}, the exchange{subject} (phase: {phase})"


class _DeviceWork(Work[None]):
    """A work that is done when a device has passed a mark."""

    def __init__(self, mark: Mark) -> None:
        self._mark = mark

    def sleep(self, seconds: float) -> None:
        # Poll often, since the device is idle from the end of this wait until the script goes on.
        time.sleep(SHORTEST_POLL_S / 2)

    def _advance(self) -> None:
        if self._mark.has_passed():
            self.set_result(None)


@dataclass(frozen=True)
class Waiter:
    """Waits for work, and names the rank, the step and the phase in any error.

    It sleeps, has a deadline, lets Ctrl-C through, and keeps other work moving.
    """

    transport: "Transport"
    timeout_s: float
    step: int
    step_in_errors: int | None = None  # the step to report, if the user's count is not `step`
    warns: bool = True  # whether to warn after `WARN_AFTER_S`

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
        """Waits for all work on the current stream, which a peer can hold up through NCCL."""
        if device.is_async:
            mark = device.mark()
            self.wait(_DeviceWork(mark), names, "on the device")
            device.set_clock(mark)

    def describe(self, names: Sequence[str], phase: str) -> str:
        step = self.step if self.step_in_errors is None else self.step_in_errors
        return describe(self.transport, step, names, phase)

    def _sleep_until_done(self, work: Work[T], names: Sequence[str], phase: str) -> None:
        begun = time.monotonic()
        has_warned = not self.warns
        while True:
            must_poll = advance_all() or work.needs_polling
            if work.done():
                return
            deliver_interrupt()
            waited = time.monotonic() - begun
            if not self.transport.is_running():
                raise TransportError
            if waited >= ASK_FOR_SILENCE_AFTER_S and (silence := self.transport.describe_silence()):
                subject = self.describe(names, phase or work.phase)
                raise StallError(f"{subject} has stalled: {silence}")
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
