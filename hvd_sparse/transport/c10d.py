"""Implements `Transport` on a torch.distributed process group.

c10d matches collectives by the order of the calls, but a later phase of ours becomes due at a
different moment on each rank. So each collective has a ticket in a queue, reserved at a point that
all ranks pass in the same order, and is launched only after those before it. Gloo gets a queue and
a process group for each phase, so that one bucket's second phase does not hold up the next
bucket's first. NCCL gets one, since several communicators at once can deadlock.

A CUDA stream can be made to wait for NCCL's work before that has run. So on NCCL a collective
counts as done as soon as it is launched, and a hook queues all phases of a bucket at once.
"""

import contextlib
import functools
import hashlib
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from hvd_sparse import torch_private
from hvd_sparse.devices import Mark, device_of
from hvd_sparse.environment import DEFAULT_TIMEOUT_S
from hvd_sparse.errors import ExchangeError, NotInitializedError, StallError, TransportError
from hvd_sparse.transport import closing, sockets
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.diagnose import list_ranks
from hvd_sparse.transport.heartbeat import Heartbeat
from hvd_sparse.transport.nccl import Nccl
from hvd_sparse.transport.work import Work, failed

HOST_QUEUES = 4  # the phases of an allreduce across nodes of several ranks
_NEVER = timedelta(days=20)  # for Gloo, since `Waiter` has the deadline, and can be resumed
_CLOSED = (
    "its connections have been closed. Call this before destroy_process_group(), and use only what"
    " the model's latest compress() returned."
)

# A generator that makes one collective's c10d calls. It yields each work, and whether it is the
# last.
Calls = Generator[tuple[Any, bool], None, None]


class _Ticket(Work[Tensor]):
    """One collective, and its place in a queue."""

    def __init__(self, queue: "_Queue") -> None:
        self.queue = queue
        self.calls: Calls | None = None  # None while it is only reserved
        self.work: Any = None  # the c10d work of the latest call
        self.output: Tensor
        # Enters the stream that produced the input tensor.
        self.on_its_stream: Callable[[], Any] = contextlib.nullcontext
        self.is_launched = False  # also true after a failure or a cancel, so later tickets go on

    def try_to_launch(self) -> bool:
        if self.queue.backend is None:
            self._fail(_CLOSED)
        try:
            while self.calls is not None and not self.is_launched and self._is_complete():
                with self.on_its_stream():
                    self.work, self.is_launched = next(self.calls)
        except RuntimeError as error:
            self._fail(str(error))
        return self.is_launched

    def drop_work(self) -> None:
        """Drops the c10d work, which must be complete, and keeps any error that it had."""
        try:
            self._is_complete()
        except RuntimeError as error:
            self._fail(str(error))
        self.work = None

    def _advance(self) -> None:
        self.queue.advance()
        if self.has_ended or not self.is_launched:
            return
        try:
            if self.queue.is_on_streams:
                self._put_the_stream_behind_it()
            if self._is_complete():
                self.set_result(self.output)
        except RuntimeError as error:
            self._fail(str(error))

    def _fail(self, reason: str) -> None:
        self.set_error(TransportError(reason))
        self.is_launched = True

    def _put_the_stream_behind_it(self) -> None:
        if self.work is not None:
            self.work.wait()  # which holds up the current stream, and not the host
            self.queue.last_work = device_of(self.output.device).mark()
            self.work = self.calls = None  # they hold buffers that later work may now reuse

    def _is_complete(self) -> bool:
        if self.work is not None and not self.work.is_completed():
            return False
        if self.work is not None:
            self.work.wait()  # raises its error, and orders the current stream behind it
        return True


class _Queue:
    """Launches collectives on one process group, in the order of their tickets."""

    def __init__(self, backend: Any, *, is_on_streams: bool = False) -> None:
        self.backend = backend
        self.is_on_streams = is_on_streams
        self.last_work = Mark()
        self.waiting: deque[_Ticket] = deque()
        # Keeps tensors alive while Gloo uses them. If one of its threads dropped the last
        # reference, it would need the GIL, and at exit that aborts the process.
        self._in_flight: deque[_Ticket] = deque()
        self._tickets: weakref.WeakSet[_Ticket] = weakref.WeakSet()
        self._lock = threading.RLock()

    def add_ticket(self) -> _Ticket:
        self.waiting.append(ticket := _Ticket(self))
        self._tickets.add(ticket)
        return ticket

    def advance(self) -> None:
        with self._lock:
            while self.waiting and self.waiting[0].try_to_launch():
                if (ticket := self.waiting.popleft()).work is not None and not self.is_on_streams:
                    self._in_flight.append(ticket)
            while self._in_flight and self._in_flight[0].work.is_completed():
                self._in_flight.popleft()

    def has_finished(self) -> bool:
        """Tells whether all that was launched is complete."""
        self.advance()
        # A collective of two calls is still among the waiting while its first call runs.
        work = self.waiting[0].work if self.waiting and not self.is_on_streams else None
        is_between_calls = work is not None and not work.is_completed()
        return not (self._in_flight or is_between_calls) and self.last_work.has_passed()

    def drop_backend(self) -> None:
        """Lets go of the process group. Tickets that are still waiting then fail."""
        with self._lock:
            self.backend = None
            for ticket in [] if self.is_on_streams else list(self._tickets):
                ticket.drop_work()  # Gloo's work keeps its group's sockets open.


class C10dTransport(Transport):
    """A transport over process groups of our own, which `connect` makes."""

    is_ordered = True

    def __init__(
        self, rank: int, ranks: Sequence[int], gloos: Sequence[Any], nccl: Nccl | None
    ) -> None:
        super().__init__(rank, ranks)
        self.nccl = nccl
        self.has_nccl = nccl is not None
        self.connections: closing.Connections | None = None  # stays None in a simulation
        if dist.is_initialized():
            self.job_size = dist.get_world_size()
        self._reserved: dict[str, _Ticket] = {}
        # The allgather outputs that `allgather_input` has allocated, by name. Each contains its
        # input.
        self._outputs: dict[str, Tensor] = {}
        self._host_queues = self._device_queues = [_Queue(backend) for backend in gloos]
        if nccl is not None:
            self._device_queues = [_Queue(nccl, is_on_streams=True)]
        self.queues = list(dict.fromkeys([*self._host_queues, *self._device_queues]))

    def reserve(self, names: Sequence[str], device: torch.device) -> None:
        queues = self._host_queues if device.type == "cpu" else self._device_queues
        for phase, name in enumerate(names):
            if name not in self._reserved and self.is_running():
                self._reserved[name] = queues[phase % len(queues)].add_ticket()

    def cancel(self, prefix: str) -> None:
        for name in [name for name in self._outputs if name.startswith(prefix)]:
            del self._outputs[name]
        for name in [name for name in self._reserved if name.startswith(prefix)]:
            ticket = self._reserved.pop(name)
            ticket.is_launched = True
            ticket.queue.advance()

    def alltoall(
        self, name: str, sent: Tensor, splits: Sequence[int], incoming: Sequence[int]
    ) -> Work[Tensor]:
        def calls(ticket: _Ticket) -> Calls:
            yield _alltoall(ticket, sent, splits, incoming), True

        return self._start(name, sent, calls)

    def allgather_input(self, name: str, incoming: Sequence[int]) -> Tensor:
        if self.size != 2:
            return super().allgather_input(name, incoming)
        output = self._outputs[name] = torch.empty(sum(incoming), dtype=torch.uint8, device="cpu")
        return output.narrow(0, sum(incoming[: self.rank]), incoming[self.rank])

    def allgather(
        self, name: str, sent: Tensor, incoming: Sequence[int] | None = None
    ) -> Work[Tensor]:
        """Gathers with an alltoall, which needs only one hop and allows unequal lengths."""
        splits = [len(sent)] * self.size
        output = self._outputs.pop(name, None)

        def calls(ticket: _Ticket) -> Calls:
            counts = incoming
            if counts is None:
                own, ones = torch.tensor(splits, device=sent.device), [1] * self.size
                yield _alltoall(ticket, own, ones, ones), False
                counts = ticket.output.tolist()
            if self.size == 2 and sent.is_cpu:
                yield _swap(ticket, sent, self.rank, counts, output), True
            else:
                yield _alltoall(ticket, torch.cat([sent] * self.size), splits, counts), True

        return self._start(name, sent, calls)

    def allreduce(
        self, name: str, tensor: Tensor, prescale: float = 1.0, postscale: float = 1.0
    ) -> Work[Tensor]:
        if prescale * postscale != 1:
            tensor.mul_(prescale * postscale)

        def calls(ticket: _Ticket) -> Calls:
            ticket.output = tensor
            yield ticket.queue.backend.allreduce([tensor]), True

        return self._start(name, tensor, calls)

    def allreduce_many(self, name: str, tensors: Sequence[Tensor], averages: bool) -> Work[Tensor]:
        options: Any = dist.AllreduceCoalescedOptions()
        options.reduceOp = dist.ReduceOp.AVG if averages else dist.ReduceOp.SUM

        def calls(ticket: _Ticket) -> Calls:
            ticket.output = tensors[0]
            yield ticket.queue.backend.allreduce_coalesced(list(tensors), options), True

        return self._start(name, tensors[0], calls)

    def close(self) -> None:
        if self.connections is not None:
            closing.close([self.connections])

    def close_with(self, connections: closing.Connections) -> None:
        if self.connections is not None:
            self.connections.dependents.add(connections)

    def hang_up(self) -> None:
        if self.connections is not None:
            self.connections.free(is_agreed=False)

    def cut(self) -> None:
        self.is_troubled = True
        if self.connections is not None:
            sockets.cut(self.connections.heartbeat.connections)
        # A broken group's destructor joins Gloo's threads, and a survivor must not depend on them.
        backends = [queue.backend for queue in self.queues]
        self.hang_up()
        threading.Thread(target=backends.clear, name="hvd_sparse.cut", daemon=True).start()

    def describe_silence(self) -> str:
        heartbeat = self.connections and self.connections.heartbeat
        return (
            heartbeat.describe(silent) if heartbeat and (silent := heartbeat.silent_ranks()) else ""
        )

    def blame(self, predicate: str) -> str:
        sentences = super().blame(predicate)
        if self.size == 2 or self.connections is None:
            return sentences
        if suspects := self.connections.heartbeat.find_suspects():
            return f"{sentences} The heartbeat of {list_ranks(suspects)} has stopped."
        return sentences

    def is_running(self) -> bool:
        own = self.connections
        return own is None or (own.is_open and own.process_id == os.getpid())

    def explain(self, reason: str) -> str:
        if self.connections is not None and self.connections.is_inherited:
            return "this process was forked from a rank. Reduce in the rank's own process."
        if not self.is_running():
            return _CLOSED
        if "NCCL" in reason:
            return f"{self.blame('may have died')} NCCL says: {reason}"
        return super().explain(reason)

    def _start(self, name: str, sent: Tensor, calls: Callable[[_Ticket], Calls]) -> Work[Tensor]:
        self.reserve([name], sent.device)
        if (ticket := self._reserved.pop(name, None)) is None:
            return failed(_CLOSED)
        device = device_of(sent.device)
        ticket.on_its_stream = functools.partial(device.on, device.stream())
        # The proxy avoids a reference cycle, which would keep tensors alive until a collection.
        ticket.calls = calls(weakref.proxy(ticket))
        ticket.queue.advance()
        return ticket


def connect(group: Any, timeout_s: float, tensors: Iterable[Tensor] = ()) -> C10dTransport:
    """Makes new connections among a group's ranks. Every rank must call it, and it waits.

    NCCL connects at once for the GPUs that hold `tensors`, and for others at their first use.
    """
    rank, ranks = group.rank(), dist.get_process_group_ranks(group)
    has_nccl = "nccl" in dist.get_backend_config(group)
    store = torch_private.group_store(group)
    # Before torch 2.10, the groups of one split_group share a store, so their keys name the ranks.
    if len(ranks) < dist.get_world_size():
        store = PrefixStore(hashlib.sha256(repr(ranks).encode()).hexdigest(), store)
    # These keys never change, so that different releases can connect and report their mismatch.
    store = PrefixStore(f"hvd_sparse/{store.add(f'hvd_sparse/transports/{rank}', 1)}", store)
    transport = connect_through(store, rank, ranks, timeout_s, has_nccl=has_nccl)
    assert transport.connections is not None
    closing.close_with_group(group, transport.connections)
    if transport.nccl is not None:
        for device in dict.fromkeys(tensor.device for tensor in tensors if tensor.is_cuda):
            transport.nccl.connect(device)
    return transport


def connect_through(
    store: Any,
    rank: int,
    ranks: Sequence[int],
    timeout_s: float,
    *,
    has_nccl: bool,
    address: str | None = None,
) -> C10dTransport:
    """Connects ranks that meet in `store`. They listen on `address`, or else where Gloo chooses."""
    closing.sweep()  # Starts closing unused connections, which can finish while the ranks connect.
    earlier = sockets.connections()
    gloos = [
        _connect_gloo(PrefixStore(str(index), store), rank, ranks, timeout_s, address)
        for index in range(1 if has_nccl else HOST_QUEUES)
    ]
    opened = sockets.connections() - earlier
    sockets.keep_alive({ends.peer_address for ends in opened})
    nccl = None
    if has_nccl:
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        # No `Waiter` waits for an uncompressed step on NCCL, so torch's watchdog must end a hang.
        torch_private.with_timeout(options, _as_duration(2 * timeout_s))
        backend = dist.ProcessGroupNCCL(PrefixStore("nccl", store), rank, len(ranks), options)
        nccl = Nccl(backend, timeout_s)
    closing.sweep(gives_up=True)  # By connecting, the peers showed that their old work is over.
    transport = C10dTransport(rank, ranks, gloos, nccl)
    transport.connections = closing.Connections(
        transport, transport.queues, Heartbeat(store, rank, ranks, opened), _as_duration(timeout_s)
    )
    return transport


def _as_duration(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, _NEVER.total_seconds()))


def _connect_gloo(
    store: Any, rank: int, ranks: Sequence[int], timeout_s: float, address: str | None
) -> Any:
    begun = time.monotonic()
    gloo: Any = dist.ProcessGroupGloo
    options: Any = _as_duration(timeout_s)
    if address is not None:
        options = torch_private.gloo_options(options, address)
    try:
        backend = gloo(store, rank, len(ranks), options)
    except RuntimeError as error:
        kind = StallError if time.monotonic() - begun >= timeout_s else ExchangeError
        raise kind(
            f"Rank {ranks[rank]} could not connect to its peers. Every rank must make this call. If"
            " they did, set GLOO_SOCKET_IFNAME to an interface that reaches the other hosts:"
            f" hvd_sparse needs Gloo even beside NCCL. Gloo says: {error}"
        ) from None
    torch_private.set_timeout(backend, _NEVER)
    return backend


def _alltoall(ticket: _Ticket, sent: Tensor, splits: Sequence[int], counts: Sequence[int]) -> Any:
    ticket.output = sent.new_empty((sum(counts), *sent.shape[1:]))
    return ticket.queue.backend.alltoall_base(ticket.output, sent, list(counts), list(splits))


def _swap(
    ticket: _Ticket, sent: Tensor, rank: int, counts: Sequence[int], output: Tensor | None
) -> Any:
    """Launches an allgather of two ranks, in which each sends its rows only to the other."""
    ticket.output = sent.new_empty((sum(counts), *sent.shape[1:])) if output is None else output
    halves = ticket.output.split(list(counts))
    if halves[rank].data_ptr() != sent.data_ptr():
        halves[rank].copy_(sent)
    rows = [[0, len(half)] if rank == 0 else [len(half), 0] for half in (halves[1 - rank], sent)]
    return ticket.queue.backend.alltoall_base(halves[1 - rank], sent, *rows)


_shared_transports: weakref.WeakKeyDictionary[Any, C10dTransport] = weakref.WeakKeyDictionary()


def check_group(group: Any) -> Any:
    """Returns the group, or the default one for None. It raises if that cannot be used."""
    if not (dist.is_available() and dist.is_initialized()):
        raise NotInitializedError(
            "torch.distributed has not been initialized, or has been shut down. Call"
            " torch.distributed.init_process_group() first, and launch with torchrun."
        )
    if group is None:
        return dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group that this rank is in, not {group!r}. Pass the result of"
            " torch.distributed.new_group() or of a device mesh's get_group()."
        )
    return group


def timeout_of(group: Any) -> float:
    """Returns a process group's own timeout in seconds, or the default group's for None.

    It is `DEFAULT_TIMEOUT_S` where there is no such group, or its back end has none, as with MPI.
    """
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    timeout = torch_private.group_timeout(group)
    return DEFAULT_TIMEOUT_S if timeout is None else timeout.total_seconds() or math.inf


def shared_transport(group: Any, timeout_s: float) -> C10dTransport:
    """Returns the group's cached transport, for calls that every rank makes in the same order."""
    group = check_group(group)
    if group not in _shared_transports:
        _shared_transports[group] = connect(group, timeout_s)
    return _shared_transports[group]
