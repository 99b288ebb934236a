"""The TCP transport, for high-latency links. It wraps the job's own, the base transport."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.tcp_connections import TcpConnections
from hvd_sparse.transport.work import Phases, Work, spawn, when


class _Incoming(Work[Tensor]):
    """Collects one message from each of some ranks, and concatenates them in rank order."""

    def __init__(
        self, connections: TcpConnections, name: str, own: dict[int, Tensor], peers: list[int]
    ) -> None:
        self._connections = connections
        self._name = name
        (self._like,) = own.values()
        self._received = {rank: _as_bytes(rows) for rank, rows in own.items()}
        self.missing = peers

    def _advance(self) -> None:
        for peer in list(self.missing):
            if (data := self._connections.take(peer, self._name)) is not None:
                self._received[peer] = memoryview(data)
                self.missing.remove(peer)
        if not self.missing:
            whole = bytearray().join(data for _, data in sorted(self._received.items()))
            like, self._received = self._like, {}
            values = torch.frombuffer(whole, dtype=like.dtype) if whole else like.new_empty(0)
            self.set_result(values.view(-1, *like.shape[1:]) if like.dim() > 1 else values)


class TcpTransport(Transport):
    """Sends one plan's status allreduces and payloads over connections of our own.

    Tensors that NCCL can send stay with the base transport, since NCCL does not spend a round trip
    on asking the receiver first.
    """

    sends_eagerly = True

    def __init__(self, base: Transport, connections: TcpConnections, plan: int) -> None:
        super().__init__(base.rank, base.ranks, base.host)
        self.has_nccl = base.has_nccl
        self.is_native = base.is_native
        self._base = base
        self._connections = connections
        self._plan = plan
        self._peers = sorted(connections.sockets)
        self._allreduces = 0
        self._may_fall_back = 0  # the allreduces up to this number may use the base transport
        self._has_fallen_back = False
        connections.next_plan = max(connections.next_plan, plan + 1)

    def is_paused(self, rank: int) -> bool:
        """Tells whether that rank has joined, and so sends no more status allreduces over TCP."""
        return self._connections.is_paused(rank, self._plan)

    @property
    def has_been_absent(self) -> bool:  # type: ignore[override]
        return self.is_paused(self.rank)

    def carries(self, device: torch.device) -> bool:
        return device.type == "cpu" or not self.has_nccl

    def alltoall(
        self, name: str, sent: Tensor, splits: Sequence[int], incoming: Sequence[int]
    ) -> Work[Tensor]:
        if not self.carries(sent.device):
            return self._base.alltoall(name, sent, splits, incoming)
        shares = sent.split(list(splits))
        for peer in self._peers:
            if splits[peer]:
                self._connections.send(peer, name, _as_bytes(shares[peer]))
        senders = [peer for peer in self._peers if incoming[peer]]
        return _Incoming(self._connections, name, {self.rank: shares[self.rank]}, senders)

    def allgather(
        self, name: str, sent: Tensor, incoming: Sequence[int] | None = None
    ) -> Work[Tensor]:
        if not self.carries(sent.device):
            return self._base.allgather(name, sent, incoming)
        for peer in self._peers:
            self._connections.send(peer, name, _as_bytes(sent))
        return _Incoming(self._connections, name, {self.rank: sent}, list(self._peers))

    def allreduce(
        self, name: str, tensor: Tensor, prescale: float = 1.0, postscale: float = 1.0
    ) -> Work[Tensor]:
        """Sums a status allreduce, and is not for gradients. The result may be a new tensor."""
        self._allreduces += 1
        return spawn(self._sum(name, tensor, self._allreduces))

    def allow_fallback(self) -> None:
        self._may_fall_back = self._allreduces

    def allreduce_many(self, name: str, tensors: Sequence[Tensor], averages: bool) -> Work[Tensor]:
        return self._base.allreduce_many(name, tensors, averages)

    def sums(self, dtype: torch.dtype) -> bool:
        return self._base.sums(dtype)

    def reserve(self, names: Sequence[str], device: torch.device) -> None:
        if not self.carries(device):
            self._base.reserve(names, device)

    def await_on_device(self, result: Tensor) -> None:
        self._base.await_on_device(result)

    def describe_silence(self) -> str:
        return self._base.describe_silence()

    def is_running(self) -> bool:
        return self._base.is_running()

    def _sum(self, name: str, tensor: Tensor, number: int) -> Phases[Tensor]:
        """Sums what all ranks have sent, or falls back on the base transport if one has joined.

        A joined rank says once that it has paused, and then sends nothing. It does serve the base
        transport's allreduce, with zeros. The fallback waits for `allow_fallback`, since Horovod
        names a script's unnamed ops by counting calls, and the counts must match on all ranks.
        """
        data = bytes(_as_bytes(tensor))
        connections = self._connections
        if not self._has_fallen_back and connections.send_unless_paused(name, data, self._plan):
            words = _Incoming(connections, name, {self.rank: tensor}, list(self._peers))

            def is_decided() -> bool:
                # Look for pauses first, since a rank's last message arrives before its pause.
                paused = {peer for peer in words.missing if self.is_paused(peer)}
                return words.done() or not paused.isdisjoint(words.missing)

            yield when(is_decided)
            if words.has_ended:
                return words.result().view(self.size, -1).sum(0)
        yield when(lambda: number <= self._may_fall_back)
        self._has_fallen_back = True
        total: Tensor = yield self._base.allreduce(name, tensor)
        return total


def _as_bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data
