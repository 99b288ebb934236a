"""Wraps torch's NCCL back end, to put a deadline on each call that can block the host."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from hvd_sparse.devices import device_of
from hvd_sparse.errors import ExchangeError, StallError
from hvd_sparse.torch_private import coalesce
from hvd_sparse.transport.work import LONGEST_POLL_S

_ADVICE = (
    "Give each rank a GPU of its own, and set NCCL_SOCKET_IFNAME to an interface that reaches the"
    " other hosts. NCCL_DEBUG=INFO shows where it stops."
)


class Nccl:
    """Wraps a `ProcessGroupNCCL`. Every rank must make the same calls, in the same order."""

    def __init__(self, backend: Any, timeout_s: float) -> None:
        self._backend = backend
        self._timeout_s = timeout_s
        self._connections: dict[torch.device, Future[None]] = {}
        # (device, send or recv, peer) in use
        self._links: set[tuple[torch.device, Any, int]] = set()

    def connect(self, device: torch.device) -> None:
        """Makes the device's communicator with a small allreduce, unless it has one. It waits.

        NCCL's first call needs every rank, and blocks before torch's watchdog has any work to
        time. It must not be one of our alltoalls, since a rank may have no part in that.
        """
        if device not in self._connections:
            first_call = _in_a_thread(lambda: self._first_allreduce(device), self._timeout_s)
            self._connections[device] = first_call
        if not self._connections[device].done():
            raise StallError(
                f"NCCL did not connect {device} to the other ranks in {self._timeout_s:g} s, though"
                f" Gloo did. {_ADVICE} If it is only slow, raise timeout=."
            )
        if (error := self._connections[device].exception()) is not None:
            raise ExchangeError(f"NCCL could not connect {device}. {_ADVICE} It says: {error}")

    def allreduce(self, tensors: list[Tensor]) -> Any:
        self.connect(tensors[0].device)
        return self._backend.allreduce(tensors)

    def allreduce_coalesced(self, tensors: list[Tensor], options: Any) -> Any:
        self.connect(tensors[0].device)
        return self._backend.allreduce_coalesced(tensors, options)

    def alltoall_base(
        self, received: Tensor, sent: Tensor, counts: Sequence[int], splits: Sequence[int]
    ) -> Any:
        """Sends and receives the splits that have data. Returns the work, or None if none has any.

        torch's own alltoall connects to every peer and waits for it, even for an empty split.
        Outside a coalesced group, each pair of ranks would get a communicator of its own. Inside,
        all is one kernel, in which the part that a rank sends to itself is a plain copy.
        """
        self.connect(sent.device)
        backend = self._backend
        calls = [
            (call, part, peer)
            for call, whole, rows in (
                (backend.send, sent, splits),
                (backend.recv, received, counts),
            )
            for peer, part in enumerate(whole.split(list(rows)))
            if part.numel()
        ]
        if not calls:
            return None
        device = device_of(sent.device)
        stream = device.stream()

        def make_calls() -> None:
            for call, part, peer in calls:
                call([part], peer, 0)

        def launch() -> Any:
            with device.on(stream):
                return coalesce(backend, make_calls)

        links = {(sent.device, call, peer) for call, _, peer in calls}
        if links <= self._links:
            return launch()
        # NCCL connects two ranks at their first message, and blocks the host until it has.
        first_use = _in_a_thread(launch, self._timeout_s)
        if not first_use.done():
            peers = sorted({peer for _, _, peer in links - self._links})
            raise StallError(
                f"NCCL did not connect to ranks {peers} of the group in {self._timeout_s:g} s."
                f" {_ADVICE} If it is only slow, raise timeout=."
            )
        self._links |= links
        return first_use.result()

    def close(self, patience_s: float, *, is_agreed: bool) -> None:
        """Frees the communicators. Unless all peers are closing too, it has to abort them."""
        _in_a_thread(self._backend.shutdown if is_agreed else self._backend.abort, patience_s)

    def _first_allreduce(self, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # A new thread starts on GPU 0.
        work = self._backend.allreduce([torch.zeros(1, dtype=torch.int32, device=device)])
        while not work.is_completed():
            time.sleep(LONGEST_POLL_S)
        work.wait()


def _in_a_thread(call: Callable[[], Any], patience_s: float) -> Future[Any]:
    """Runs an uninterruptible call in a thread, and waits up to `patience_s` for it to end."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="hvd_sparse.nccl", daemon=True)
    thread.start()
    thread.join(min(patience_s, threading.TIMEOUT_MAX / 2))
    return outcome
