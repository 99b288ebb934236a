"""A forked process that calls functions for its parent, and that the parent can stop whole."""

import ctypes
import multiprocessing
import os
import pickle
import signal
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1


class Child:
    """Make it before torch has started a thread, since a fork takes none along.

    It is forked so that it keeps the descriptors through which some MPIs reach their launcher.
    """

    def __init__(self) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end,))
        self._process.start()
        far_end.close()
        assert self._process.pid is not None
        self._pid = self._process.pid

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Wakes the child if it is stopped, and sleeps until the function has returned there."""
        os.kill(self._pid, signal.SIGCONT)
        try:
            # Not `send`, with which torch would move tensors into shared memory.
            self._pipe.send_bytes(pickle.dumps((function, arguments)))
            reply: tuple[T, str | None] = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.join()
            raise RuntimeError(
                f"The process that runs Horovod has ended with status {self._process.exitcode}."
                " Its error is above. If there is none, it probably ran out of memory."
            ) from None
        result, mistake = reply
        if mistake is not None:
            raise ValueError(mistake)
        return result

    def stop(self) -> None:
        """Returns once none of the child's threads runs."""
        os.kill(self._pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Any) -> None:
    # A stopped process would never notice that its parent has gone.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    while True:
        function, arguments = pickle.loads(pipe.recv_bytes())
        try:
            reply: tuple[Any, str | None] = function(*arguments), None
        except (ImportError, ValueError) as error:  # The command shows these without a traceback.
            reply = None, str(error)
        pipe.send_bytes(pickle.dumps(reply))
