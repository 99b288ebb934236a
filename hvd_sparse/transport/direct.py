"""A transport whose roll calls and payloads take a mesh, past the transport that it came from."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hvd_sparse.transport.base import Collective, Transport
from hvd_sparse.transport.mesh import Mesh


class _Incoming:
    """Collects one message from each of some ranks, and joins them in the order of the ranks."""

    def __init__(self, mesh: Mesh, name: str, own: dict[int, Tensor], peers: list[int]) -> None:
        self._mesh = mesh
        self._name = name
        (self._like,) = own.values()
        self._arrived = {rank: _as_bytes(rows) for rank, rows in own.items()}
        self.missing = peers
        self._result: Tensor | None = None

    def poll(self) -> Tensor | None:
        for peer in list(self.missing):
            if (data := self._mesh.take(peer, self._name)) is not None:
                self._arrived[peer] = memoryview(data)
                self.missing.remove(peer)
        if self._result is None and not self.missing:
            whole = bytearray().join(data for _, data in sorted(self._arrived.items()))
            like, self._arrived = self._like, {}
            values = torch.frombuffer(whole, dtype=like.dtype) if whole else like.new_empty(0)
            self._result = values.view(-1, *like.shape[1:]) if like.dim() > 1 else values
        return self._result


class TcpStatusAllreduce:
    """Sums what all ranks have sent. A rank that has joined sends nothing, and says so once.

    Then all turn to the transport's own allreduce, which that rank serves with zeros. Horovod names
    a script's unnamed ops by counting calls, so each waits with that until it `may_turn`.
    """

    def __init__(
        self, transport: "TcpTransport", words: _Incoming | None, turn: Callable[[], Collective]
    ) -> None:
        self.may_turn = False
        self._transport = transport
        self._words = words
        self._turn = turn
        self._other: Collective | None = None

    def poll(self) -> Tensor | None:
        if (words := self._words) is not None:
            # In this order, since a rank's last answer comes before its pause.
            paused = [peer for peer in words.missing if self._transport.is_paused(peer)]
            if (everyones := words.poll()) is not None:
                return everyones.view(self._transport.size, -1).sum(0)
            if set(paused).isdisjoint(words.missing):
                return None
            self._words = None
        if self._other is None and self.may_turn:
            self._other = self._turn()
        return None if self._other is None else self._other.poll()


class TcpTransport(Transport):
    """Serves one plan. What NCCL can carry stays with it, whose sends ask nobody first."""

    def __init__(self, base: Transport, mesh: Mesh, plan: int) -> None:
        super().__init__(base.rank, base.ranks, base.host)
        self.has_nccl = base.has_nccl
        self.is_native = base.is_native
        self._base = base
        self._mesh = mesh
        self._plan = plan
        self._peers = sorted(mesh.connections)
        self._has_turned = False

    def is_paused(self, rank: int) -> bool:
        return self._mesh.is_paused(rank, self._plan)

    def carries(self, device: torch.device) -> bool:
        return device.type == "cpu" or not self.has_nccl

    def alltoall(
        self, name: str, sent: Tensor, splits: Sequence[int], incoming: Sequence[int]
    ) -> Collective:
        if not self.carries(sent.device):
            return self._base.alltoall(name, sent, splits, incoming)
        shares = sent.split(list(splits))
        for peer in self._peers:
            if splits[peer]:
                self._mesh.send(peer, name, _as_bytes(shares[peer]))
        senders = [peer for peer in self._peers if incoming[peer]]
        return _Incoming(self._mesh, name, {self.rank: shares[self.rank]}, senders)

    def allgather(
        self, name: str, sent: Tensor, incoming: Sequence[int] | None = None
    ) -> Collective:
        if not self.carries(sent.device):
            return self._base.allgather(name, sent, incoming)
        for peer in self._peers:
            self._mesh.send(peer, name, _as_bytes(sent))
        return _Incoming(self._mesh, name, {self.rank: sent}, list(self._peers))

    def allreduce(
        self, name: str, tensor: Tensor, prescale: float = 1.0, postscale: float = 1.0
    ) -> Collective:
        """Only for a roll call, whose result is a new tensor."""

        def turn() -> Collective:
            self._has_turned = True
            return self._base.allreduce(name, tensor)

        data = bytes(_as_bytes(tensor))
        if self._has_turned or not self._mesh.send_unless_paused(name, data, self._plan):
            return TcpStatusAllreduce(self, None, turn)
        words = _Incoming(self._mesh, name, {self.rank: tensor}, list(self._peers))
        return TcpStatusAllreduce(self, words, turn)

    def allreduce_many(self, name: str, tensors: Sequence[Tensor], averages: bool) -> Collective:
        return self._base.allreduce_many(name, tensors, averages)

    def sums(self, dtype: torch.dtype) -> bool:
        return self._base.sums(dtype)

    def reserve(self, names: Sequence[str], device: torch.device) -> None:
        if not self.carries(device):
            self._base.reserve(names, device)

    def await_on_device(self, result: Tensor) -> None:
        self._base.await_on_device(result)

    def is_running(self) -> bool:
        return self._base.is_running()


def _as_bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data
