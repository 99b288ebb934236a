"""The other ranks of a job on a simulated GPU. Each says what rank 0 says, from its own place."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

from hvd_sparse.bench.simulated_gpu import Clock, Cuda, SimulatedGpu, Stream
from hvd_sparse.torch_private import is_in_backward
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.c10d import C10dTransport
from hvd_sparse.transport.handshake import to_bytes, to_tensor
from hvd_sparse.transport.nccl import Nccl
from hvd_sparse.transport.work import Work

_NODE, _GPU = "node-00", "gpu-me"


@dataclass(frozen=True)
class Cluster:
    """Nodes with equally many GPUs, which NVLink joins within each."""

    nodes: int
    gpus: int

    def __str__(self) -> str:
        return f"{self.nodes} x {self.gpus}"

    @property
    def size(self) -> int:
        return self.nodes * self.gpus

    def place(self, transport: Transport, gpu: SimulatedGpu) -> Transport:
        transport.host = _NODE
        gpu.peers = [f"{_NODE}/{_GPU}", *(f"{_NODE}/gpu-{i:02}" for i in range(self.gpus))]
        return transport

    def gathered(self, sent: Tensor) -> Tensor:
        """On the host, where bytes are the lines of an agreement."""
        if sent.dtype != torch.uint8:
            return torch.cat([sent] * self.size)
        places = (divmod(rank, self.gpus) for rank in range(self.size))
        line = to_bytes(sent).decode()
        lines = (
            line.replace(_NODE, f"node-{n:02}").replace(_GPU, f"gpu-{g:02}") for n, g in places
        )
        return to_tensor("".join(lines).encode())


def _on_its_stream(
    cuda: Cuda, stream: Stream, reads: Sequence[Tensor], writes: Sequence[Tensor]
) -> Clock:
    """Queues a collective behind the caller's stream."""
    stream.wait_stream(cuda.current)
    with cuda.stream(stream):
        cuda.run("collectives", reads, writes)
    return stream.clock.copy()


class _Work:
    """Stands in for c10d's. NCCL's holds up the current stream, and Gloo's is complete at once."""

    def __init__(self, cuda: Cuda, clock: Clock | None = None, held: object = None) -> None:
        self._cuda = cuda
        self._clock = clock
        self._held = held  # torch keeps a collective's tensors until it has been waited for

    def is_completed(self) -> bool:
        if self._clock is not None:
            self._cuda.counts["polls"] += 1
        return True

    def wait(self) -> None:
        if self._clock is not None:
            self._cuda.current.clock |= self._clock


class _Backend:
    """Stands in for Gloo on the host, and for NCCL on the device."""

    def __init__(self, cluster: Cluster, cuda: Cuda) -> None:
        self._cluster = cluster
        self._cuda = cuda
        self._stream = Stream()
        self._sent: list[Tensor] = []  # in the open coalesced group
        self._received: list[Tensor] = []

    def alltoall_base(self, received: Tensor, sent: Tensor, *_: object) -> _Work:
        """Only the host calls it, and only for an allgather."""
        received.copy_(self._cluster.gathered(sent[: len(sent) // self._cluster.size]))
        return self._work([sent], [received])

    def _start_coalescing(self) -> None:
        pass

    def send(self, tensors: list[Tensor], *_: object) -> None:
        self._sent += tensors

    def recv(self, tensors: list[Tensor], *_: object) -> None:
        self._received += tensors

    def _end_coalescing(self) -> _Work:
        sent, received, self._sent, self._received = self._sent, self._received, [], []
        return self._work(sent, received)

    def allreduce(self, tensors: list[Tensor], *_: object) -> _Work:
        if tensors[0].is_cpu:
            tensors[0].mul_(self._cluster.size)
        return self._work(tensors, tensors)

    allreduce_coalesced = allreduce

    def _work(self, reads: list[Tensor], writes: list[Tensor]) -> _Work:
        if (reads or writes)[0].is_cpu:
            self._cuda.counts["collectives"] += 1
            return _Work(self._cuda)
        clock = _on_its_stream(self._cuda, self._stream, reads, writes)
        return _Work(self._cuda, clock, (reads, writes))


class _Nccl(Nccl):
    """It has nothing to connect."""

    def connect(self, device: torch.device) -> None:
        pass


def c10d_transport(cluster: Cluster, gpu: SimulatedGpu) -> Transport:
    backend = _Backend(cluster, gpu.cuda)
    transport = C10dTransport(0, range(cluster.size), [backend], _Nccl(backend, math.inf))
    return cluster.place(transport, gpu)


class Group(dist.ProcessGroup):
    """The process group of DDP itself."""

    def __init__(self, cluster: Cluster, cuda: Cuda) -> None:
        super().__init__(0, cluster.size)  # type: ignore[call-arg]
        self._cuda = cuda

    def allreduce(self, tensors: Any, *_: Any) -> Any:
        self._cuda.counts["collectives"] += 1
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(tensors)
        return _create_work_from_future(future)

    broadcast = allreduce  # type: ignore[assignment]

    def getBackendName(self) -> str:
        return "simulated"


class _Pending(Work[Tensor]):
    """A collective of `HorovodLike`."""

    def __init__(self, transport: "HorovodLike", sent: Sequence[Tensor], result: Tensor) -> None:
        self._transport = transport
        self._sent = sent
        self._result = result
        if result.is_cpu:
            transport.cuda.counts["collectives"] += 1
        else:
            writes = sent if result is sent[0] else [result]
            self._clock = _on_its_stream(transport.cuda, transport.stream, sent, writes)
            transport.pending.append(self)

    def _advance(self) -> None:
        transport = self._transport
        if self not in transport.pending:
            self.set_result(self._result)
        elif is_in_backward():
            transport.cuda.counts["polls"] += 1
        elif transport.pending[0] is self:
            transport.pending.popleft()
            transport.cuda.seen_by_host |= self._clock
            self._sent = ()


class HorovodLike(Transport):
    """Horovod with NCCL at its worst: no payload arrives until the backward pass is queued."""

    has_nccl = True

    def __init__(self, cluster: Cluster, gpu: SimulatedGpu) -> None:
        super().__init__(0, range(cluster.size))
        cluster.place(self, gpu)
        self._cluster = cluster
        self.cuda = gpu.cuda
        self.stream = Stream()
        self.pending: deque[_Pending] = deque()

    def alltoall(
        self, name: str, sent: Tensor, splits: Sequence[int], incoming: Sequence[int]
    ) -> Work[Tensor]:
        return _Pending(self, [sent], sent.new_empty(sum(incoming)))

    def allgather(
        self, name: str, sent: Tensor, incoming: Sequence[int] | None = None
    ) -> Work[Tensor]:
        if sent.is_cpu:
            return _Pending(self, [sent], self._cluster.gathered(sent))
        return self.alltoall(name, sent, (), incoming or ())

    def allreduce(
        self, name: str, tensor: Tensor, prescale: float = 1.0, postscale: float = 1.0
    ) -> Work[Tensor]:
        return _Pending(self, [tensor], tensor.mul_(self.size) if tensor.is_cpu else tensor)

    def allreduce_many(self, name: str, tensors: Sequence[Tensor], averages: bool) -> Work[Tensor]:
        return _Pending(self, tensors, tensors[0])
