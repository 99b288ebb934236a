"""Shuts Horovod down with a deadline. Its own shutdown waits for ever for a frozen MPI peer."""

import atexit
import contextlib
import ctypes
import multiprocessing
import os
import sys
import threading
import time
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import horovod.torch as hvd
from horovod.torch import mpi_ops

from hvd_sparse import _native
from hvd_sparse.environment import Default, resolve_timeout
from hvd_sparse.errors import NotInitializedError, StallError
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.horovod_idling import nap_when_idle
from hvd_sparse.transport.work import deliver_interrupt, shielded

GRACE_S = 3.0
POLL_S = 0.002

_libc = ctypes.CDLL(None)
_library = mpi_ops._basics.MPI_LIB_CTYPES


class _Closing:
    """Runs Horovod's shutdown on a raw pthread, since Python cannot start threads during exit."""

    def __init__(self) -> None:
        self.begun = time.monotonic()
        self.is_given_up = False
        self._thread = ctypes.c_ulong()
        if _libc.pthread_create(ctypes.byref(self._thread), None, _library.horovod_shutdown, None):
            raise RuntimeError("No thread could be started to shut Horovod down.")

    def join(self) -> bool:
        """Tells whether the shutdown has ended, without waiting."""
        return bool(_libc.pthread_tryjoin_np(self._thread, None) == 0)


@dataclass
class _Status:
    """Tracks how far this process has come in shutting Horovod down."""

    transports: list[Transport] = field(default_factory=list)  # made since the last shutdown
    closing: _Closing | None = None
    forked: bool = False  # this process is a fork, and Horovod's thread stayed in the parent
    has_left: bool = False  # a shutdown is under way, or this process is such a fork
    owns_exit: bool = False  # our exit handler has replaced Horovod's


status = _Status()


def is_usable() -> bool:
    return not status.has_left and bool(hvd.is_initialized())


def require_horovod() -> None:
    if status.forked:
        raise NotInitializedError(
            "This process was forked from a Horovod rank, and cannot take part in its collectives."
            " Reduce in the rank's own process."
        )
    if not is_usable():
        raise NotInitializedError(
            "Horovod has not been initialized, or has been shut down. Call hvd.init() first."
        )


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Calls Horovod's `init`, but raises where that would abort. A plain second call is ignored."""
    if not _await_closing(time.monotonic() + GRACE_S):
        raise RuntimeError(
            "Horovod cannot start again: its last shutdown is still waiting for a peer that is"
            " frozen or cut off. End this process, and restart the job from a checkpoint."
        )
    if _mpi_has_ended():
        raise RuntimeError(
            "Horovod cannot start again, because its shutdown has ended MPI. To keep MPI running,"
            " put `from mpi4py import MPI` before the first hvd.init()."
        )
    if not (hvd.is_initialized() and comm is None and process_sets is None):
        hvd.init(comm, process_sets)
    if hvd.is_initialized():  # false on a rank outside `comm`
        nap_when_idle()


def shutdown() -> None:
    """Shuts Horovod down, and gives up on peers that have stopped answering.

    Every rank should call it, once it has waited for its results. It also runs at exit.

    It waits for the peers for the timeout plus 3 s, and then warns and returns. After a failed wait
    or Ctrl-C, it waits only 3 s, and does not warn. Ctrl-C interrupts it. It does nothing in a
    forked process, or if Horovod is not initialized.

    Raises:
        RuntimeError: no thread could be started to shut Horovod down.
    """
    _shut_down(is_hurried=isinstance(sys.exc_info()[1], KeyboardInterrupt))


def _shut_down(*, is_hurried: bool) -> None:
    if status.forked or (status.closing is not None and status.closing.is_given_up):
        return
    latest = max(status.transports, key=lambda transport: transport.waited_at, default=None)
    is_hurried |= latest is not None and latest.is_troubled
    patience_s = GRACE_S if is_hurried else GRACE_S + _timeout_s(latest)
    with shielded():
        if status.closing is None and hvd.is_initialized():
            _native.set_script_is_waiting(True)
            status.closing = _Closing()
            status.has_left = True
        closing = status.closing
        try:
            is_over = closing is None or _await_closing(closing.begun + patience_s)
        finally:
            if closing is not None:
                closing.is_given_up = True
    if not is_over and not is_hurried:
        warnings.warn(
            f"Horovod's shutdown has waited {patience_s:.0f} s for a peer that is frozen or cut"
            " off. This rank goes on without it.",
            stacklevel=1,
        )


def _timeout_s(transport: Transport | None) -> float:
    with contextlib.suppress(ValueError):  # a bad HVD_SPARSE_TIMEOUT must not prevent a shutdown
        return (transport and transport.timeout_s) or resolve_timeout(Default.DEFAULT)
    return 0.0


def _await_closing(deadline: float) -> bool:
    """Waits until no shutdown is under way. Returns false if the deadline comes first."""
    with shielded():
        while status.closing is not None:
            if status.closing.join():
                status.closing = None
                status.transports = []
                status.has_left = False
                hvd.shutdown()  # Horovod has stopped, so this only updates its Python state
            elif time.monotonic() >= deadline:
                return False
            else:
                time.sleep(POLL_S)
                deliver_interrupt()
    return True


def _mpi_has_ended() -> bool:
    uses_gloo = os.environ.get("HOROVOD_CONTROLLER", "").lower() == "gloo"
    if uses_gloo or not hasattr(_library, "MPI_Finalized"):
        return False
    has_ended = ctypes.c_int()
    _library.MPI_Finalized(ctypes.byref(has_ended))
    return bool(has_ended)


def _after_fork() -> None:
    status.forked = status.has_left = bool(hvd.is_initialized())
    status.closing = None


def _before_exit_handlers() -> None:
    atexit.unregister(mpi_ops._basics.shutdown)
    status.owns_exit = True
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        atexit.register(_at_exit)  # such a child has dropped the handlers that it inherited


def _at_exit() -> None:
    if not status.owns_exit:
        return
    if status.forked:
        _native.skip_exit_handlers()  # Gloo's destructors would unhook the parent's sockets
        return
    uncaught = getattr(sys, "last_value", None)
    with contextlib.suppress(KeyboardInterrupt):
        _shut_down(is_hurried=uncaught is not None)
    is_stuck = not _await_closing(0)
    if is_stuck:
        _native.skip_exit_handlers()  # a static destructor of Horovod's waits for its thread
    if (is_stuck or isinstance(uncaught, StallError)) and "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(1)  # or else it would wait for the missing peer in MPI_Finalize


os.register_at_fork(after_in_child=_after_fork)
# Each hvd.init() registers Horovod's exit handler again. So only this hook, which runs before all
# exit handlers, can remove it for good. Python refuses the hook once the main thread has ended.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_before_exit_handlers)  # type: ignore[attr-defined]
# All finalizers run in one exit handler, which was registered when torch was imported. So ours runs
# after the script's own handlers, which may still use Horovod, however late this module is
# imported.
weakref.finalize(status, _at_exit)
