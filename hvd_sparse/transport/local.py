"""Runs many ranks in one process, for tests and convergence studies. Each may have a thread."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hvd_sparse import _native
from hvd_sparse.errors import TransportError
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.work import Work


class _Call(Work[Tensor]):
    """One rank's part in a collective."""

    def __init__(self, shares: Sequence[Tensor], combine: Callable[[list[Tensor]], Tensor]) -> None:
        self.shares = shares  # what each rank gets from this one
        self.combine = combine


class _Hub:
    """Completes a collective once all ranks have called it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[str, dict[int, _Call]] = {}

    def enter(self, name: str, rank: int, call: _Call) -> _Call:
        with self._lock:
            calls = self._waiting.setdefault(name, {})
            if calls.setdefault(rank, call) is not call:
                raise TransportError(f"{name} is already in flight")
            if len(calls) == len(call.shares):
                del self._waiting[name]
                sent = [calls[sender].shares for sender in range(len(calls))]
                for receiver, waiting in calls.items():
                    waiting.set_result(waiting.combine([shares[receiver] for shares in sent]))
        return call


class LocalTransport(Transport):
    """The transport of one in-process rank. `make_local_transports` makes them."""

    def __init__(self, rank: int, size: int, host: str, hub: _Hub) -> None:
        super().__init__(rank, range(size), host)
        self._hub = hub

    def alltoall(
        self, name: str, sent: Tensor, splits: Sequence[int], incoming: Sequence[int]
    ) -> Work[Tensor]:
        return self._hub.enter(name, self.rank, _Call(sent.split(list(splits)), torch.cat))

    def allgather(
        self, name: str, sent: Tensor, incoming: Sequence[int] | None = None
    ) -> Work[Tensor]:
        return self._hub.enter(name, self.rank, _Call([sent] * self.size, torch.cat))

    def allreduce(
        self, name: str, tensor: Tensor, prescale: float = 1.0, postscale: float = 1.0
    ) -> Work[Tensor]:
        def add_up(shares: list[Tensor]) -> Tensor:
            total = sum(shares[1:], shares[0])
            return tensor.copy_(total if postscale == 1 else total * postscale)

        share = tensor.clone() if prescale == 1 else tensor * prescale  # integers stay exact
        return self._hub.enter(name, self.rank, _Call([share] * self.size, add_up))

    def allreduce_many(self, name: str, tensors: Sequence[Tensor], averages: bool) -> Work[Tensor]:
        scale = 1 / self.size if averages else 1.0
        # Ranks enter in one order, so the last tensor's sum is the last to be complete.
        return [self.allreduce(f"{name}.{i}", t, 1.0, scale) for i, t in enumerate(tensors)][-1]


def make_local_transports(hosts: Sequence[str], *, native: bool = True) -> list[LocalTransport]:
    """Returns one connected transport for each rank, given each rank's host."""
    hub = _Hub()
    transports = [LocalTransport(rank, len(hosts), host, hub) for rank, host in enumerate(hosts)]
    for transport, cpp in zip(transports, _native.make_local_transports(len(hosts)), strict=True):
        transport.is_native = native
        transport.cpp_transport = cpp
    return transports
