"""A torch.distributed process group as a `World`.

c10d matches collectives by the order of the calls, but a later phase of ours becomes due at a
different moment on each rank. So each collective has a ticket in a queue, reserved at a point that
all ranks pass in the same order, and starts only when those before it have. Gloo gets a queue and
a process group for each phase, so that one bucket's second phase does not hold up the next
bucket's first. NCCL gets one, since several communicators at once can deadlock.

A stream can be put behind NCCL's work before that has run. So there a result counts as arrived as
soon as its collective has left, and a hook queues all phases of a bucket at once.
"""

import atexit
import contextlib
import ctypes
import functools
import hashlib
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
from torch._C._distributed_c10d import AllreduceCoalescedOptions, PrefixStore

from hvd_sparse.devices import Mark, device_of
from hvd_sparse.errors import ExchangeError, NotInitializedError, StallError, TransportError
from hvd_sparse.transport import wait
from hvd_sparse.transport.base import Collective, World
from hvd_sparse.transport.nccl import Nccl

HOST_QUEUES = 4  # the phases of an exchange across nodes of several ranks
EXIT_GRACE_S = 3.0
_NEVER = timedelta(days=20)  # our own waits have the deadline, and can be resumed

# Yields each c10d work that it starts, and whether that was its last.
Calls = Generator[tuple[Any, bool], None, None]


class _Ticket:
    """One collective's place in a queue."""

    def __init__(self, queue: "_Queue") -> None:
        self.queue = queue
        self.calls: Calls | None = None  # None while it is only reserved
        self.work: Any = None
        self.result: Tensor | None = None
        self.on_its_stream: Callable[[], Any] = contextlib.nullcontext  # which made the tensor
        self.error = ""
        self.has_left = False  # it holds nothing up any more

    def try_to_leave(self) -> bool:
        try:
            while self.calls is not None and not self.has_left and self._is_complete():
                with self.on_its_stream():
                    self.work, self.has_left = next(self.calls)
        except RuntimeError as error:
            self.error = str(error)
            self.has_left = True
        return self.has_left

    def poll(self) -> Tensor | None:
        self.queue.advance()
        try:
            if not self.error:
                return self.result if self.has_left and self._has_arrived() else None
        except RuntimeError as error:
            self.error = str(error)
        raise TransportError(self.error)

    def _has_arrived(self) -> bool:
        if not self.queue.is_on_streams:
            return self._is_complete()
        if self.work is not None and self.result is not None:
            self.work.wait()  # which holds up the current stream, and not the host
            self.queue.last_work = device_of(self.result.device).mark()
            self.work = self.calls = None  # they hold buffers that later work may now reuse
        return True

    def _is_complete(self) -> bool:
        if self.work is not None and not self.work.is_completed():
            return False
        if self.work is not None:
            self.work.wait()  # raises its error, and orders the current stream behind it
        return True


class _Queue:
    """Starts collectives on one process group, in the order of their tickets."""

    def __init__(self, backend: Any, *, is_on_streams: bool = False) -> None:
        self.backend = backend
        self.is_on_streams = is_on_streams
        self.last_work = Mark()
        self.waiting: deque[_Ticket] = deque()
        # Gloo's threads would need the GIL to free a tensor, and at exit that aborts the process.
        self._started: deque[_Ticket] = deque()
        self._lock = threading.RLock()

    def add_ticket(self) -> _Ticket:
        self.waiting.append(ticket := _Ticket(self))
        return ticket

    def advance(self) -> None:
        with self._lock:
            while self.waiting and self.waiting[0].try_to_leave():
                if (ticket := self.waiting.popleft()).work is not None and not self.is_on_streams:
                    self._started.append(ticket)
            while self._started and self._started[0].work.is_completed():
                self._started.popleft()

    def has_finished(self) -> bool:
        """Tells whether all that was started is complete."""
        self.advance()
        return not self._started and self.last_work.has_passed()


class C10dWorld(World):
    """The ranks of a group, on the connections that `connect` makes."""

    is_ordered = True

    def __init__(
        self, rank: int, ranks: Sequence[int], gloos: Sequence[Any], nccl: Nccl | None
    ) -> None:
        super().__init__(rank, ranks)
        self.nccl = nccl
        self.has_nccl = nccl is not None
        self._process_id = os.getpid()
        self._reserved: dict[str, _Ticket] = {}
        self._host_queues = self._device_queues = [_Queue(backend) for backend in gloos]
        if nccl is not None:
            self._device_queues = [_Queue(nccl, is_on_streams=True)]
        _remember(self, {*self._host_queues, *self._device_queues})

    def reserve(self, names: Sequence[str], device: torch.device) -> None:
        queues = self._host_queues if device.type == "cpu" else self._device_queues
        for phase, name in enumerate(names):
            if name not in self._reserved:
                self._reserved[name] = queues[phase % len(queues)].add_ticket()

    def cancel(self, prefix: str) -> None:
        for name in [name for name in self._reserved if name.startswith(prefix)]:
            ticket = self._reserved.pop(name)
            ticket.has_left = True
            ticket.queue.advance()

    def alltoall(
        self, name: str, sent: Tensor, splits: Sequence[int], incoming: Sequence[int]
    ) -> Collective:
        def calls(ticket: _Ticket) -> Calls:
            yield _alltoall(ticket, sent, splits, incoming), True

        return self._start(name, sent, calls)

    def allgather(
        self, name: str, sent: Tensor, incoming: Sequence[int] | None = None
    ) -> Collective:
        """As an alltoall, which takes one hop and unequal lengths."""
        splits = [len(sent)] * self.size

        def calls(ticket: _Ticket) -> Calls:
            counts = incoming
            if counts is None:
                own, ones = torch.tensor(splits, device=sent.device), [1] * self.size
                yield _alltoall(ticket, own, ones, ones), False
                assert ticket.result is not None
                counts = ticket.result.tolist()
            if self.size == 2 and sent.is_cpu:
                yield _swap(ticket, sent, self.rank, counts), True
            else:
                yield _alltoall(ticket, torch.cat([sent] * self.size), splits, counts), True

        return self._start(name, sent, calls)

    def allreduce(
        self, name: str, tensor: Tensor, prescale: float = 1.0, postscale: float = 1.0
    ) -> Collective:
        if prescale * postscale != 1:
            tensor.mul_(prescale * postscale)

        def calls(ticket: _Ticket) -> Calls:
            ticket.result = tensor
            yield ticket.queue.backend.allreduce([tensor]), True

        return self._start(name, tensor, calls)

    def allreduce_many(self, name: str, tensors: Sequence[Tensor], averages: bool) -> Collective:
        options: Any = AllreduceCoalescedOptions()
        options.reduceOp = dist.ReduceOp.AVG if averages else dist.ReduceOp.SUM

        def calls(ticket: _Ticket) -> Calls:
            ticket.result = tensors[0]
            yield ticket.queue.backend.allreduce_coalesced(list(tensors), options), True

        return self._start(name, tensors[0], calls)

    def is_running(self) -> bool:
        return os.getpid() == self._process_id

    def explain(self, reason: str) -> str:
        if not self.is_running():
            return "this process was forked from a rank. Reduce in the rank's own process."
        if "NCCL" in reason:
            return f"{self.blame('may have died')} NCCL says: {reason}"
        return super().explain(reason)

    def _start(self, name: str, sent: Tensor, calls: Callable[[_Ticket], Calls]) -> _Ticket:
        self.reserve([name], sent.device)
        ticket = self._reserved.pop(name)
        device = device_of(sent.device)
        ticket.on_its_stream = functools.partial(device.on, device.stream())
        # A proxy, or each ticket's tensors would wait for the collector of cycles.
        ticket.calls = calls(weakref.proxy(ticket))
        ticket.queue.advance()
        return ticket


def connect(group: Any, timeout_s: float, tensors: Iterable[Tensor] = ()) -> C10dWorld:
    """Gives a group's ranks connections of our own. Every rank must call it, and it waits.

    NCCL connects the GPUs that hold `tensors` now, and any other at its first collective.
    """
    rank, ranks = group.rank(), dist.get_process_group_ranks(group)
    has_nccl = "nccl" in dist.get_backend_config(group)
    store = dist.distributed_c10d._get_process_group_store(group)
    # Before torch 2.10, the groups of one split_group share a store, so the keys name the ranks.
    store = PrefixStore(f"hvd_sparse/{hashlib.sha256(repr(ranks).encode()).hexdigest()}", store)
    store = PrefixStore(str(store.add(f"calls/{rank}", 1)), store)
    world = connect_through(store, rank, ranks, timeout_s, has_nccl=has_nccl)
    if world.nccl is not None:
        for device in dict.fromkeys(tensor.device for tensor in tensors if tensor.is_cuda):
            world.nccl.connect(device)
    return world


def connect_through(
    store: Any,
    rank: int,
    ranks: Sequence[int],
    timeout_s: float,
    *,
    has_nccl: bool,
    on_loopback: bool = False,
) -> C10dWorld:
    gloos = [
        _connect_gloo(PrefixStore(str(index), store), rank, ranks, timeout_s, on_loopback)
        for index in range(1 if has_nccl else HOST_QUEUES)
    ]
    nccl = None
    if has_nccl:
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        # Nothing of ours waits for a dense step, so there torch's watchdog must end a hang.
        options._timeout = _as_duration(2 * timeout_s)
        backend = dist.ProcessGroupNCCL(PrefixStore("nccl", store), rank, len(ranks), options)
        nccl = Nccl(backend, timeout_s)
    return C10dWorld(rank, ranks, gloos, nccl)


def _as_duration(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, _NEVER.total_seconds()))


def _connect_gloo(
    store: Any, rank: int, ranks: Sequence[int], timeout_s: float, on_loopback: bool
) -> Any:
    begun = time.monotonic()
    gloo: Any = dist.ProcessGroupGloo
    options: Any = _as_duration(timeout_s)
    if on_loopback:
        options = gloo._Options()
        options._timeout = _as_duration(timeout_s)
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
    try:
        backend = gloo(store, rank, len(ranks), options)
    except RuntimeError as error:
        kind = StallError if time.monotonic() - begun >= timeout_s else ExchangeError
        raise kind(
            f"Rank {ranks[rank]} could not connect to its peers. Every rank must make this call. If"
            " they did, set GLOO_SOCKET_IFNAME to an interface that reaches the other hosts:"
            f" hvd_sparse needs Gloo even beside NCCL. Gloo says: {error}"
        ) from None
    backend._set_default_timeout(_NEVER)
    return backend


def _alltoall(ticket: _Ticket, sent: Tensor, splits: Sequence[int], counts: Sequence[int]) -> Any:
    ticket.result = sent.new_empty((sum(counts), *sent.shape[1:]))
    return ticket.queue.backend.alltoall_base(ticket.result, sent, list(counts), list(splits))


def _swap(ticket: _Ticket, sent: Tensor, rank: int, counts: Sequence[int]) -> Any:
    """Two ranks' allgather, which copies a third as much."""
    ticket.result = sent.new_empty((sum(counts), *sent.shape[1:]))
    halves = ticket.result.split(list(counts))
    halves[rank].copy_(sent)
    rows = [[0, len(half)] if rank == 0 else [len(half), 0] for half in (halves[1 - rank], sent)]
    return ticket.queue.backend.alltoall_base(halves[1 - rank], sent, *rows)


_connections: list[tuple[weakref.ref[C10dWorld], set[_Queue]]] = []
_shared_worlds: weakref.WeakKeyDictionary[Any, C10dWorld] = weakref.WeakKeyDictionary()


def check_group(group: Any) -> Any:
    """Returns the group, or for None the default one."""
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


def shared_world(group: Any, timeout_s: float) -> C10dWorld:
    """For calls that the script itself makes, and so in the same order on all ranks."""
    group = check_group(group)
    if group not in _shared_worlds:
        _shared_worlds[group] = connect(group, timeout_s)
    return _shared_worlds[group]


def hang_up(world: World | None) -> None:
    """After a failure, closes a world's idle connections, so that its peers stop waiting."""
    if isinstance(world, C10dWorld) and all(queue.has_finished() for queue in world._host_queues):
        for queue in world._host_queues:
            queue.backend = None


def _remember(world: C10dWorld, queues: set[_Queue]) -> None:
    """Closing a Gloo connection discards what a peer has yet to read, so none closes with its
    world. It closes here, where the peers have just shown that they are past it."""
    for user, older in list(_connections):
        if user() is None and all(queue.has_finished() for queue in older):
            _connections.remove((user, older))
            for queue in older:
                if isinstance(queue.backend, Nccl):
                    queue.backend.close(EXIT_GRACE_S, is_agreed=True)
    _connections.append((weakref.ref(world), queues))


@atexit.register
def _leave() -> None:
    """Lets work in flight end, and then leaks the groups, whose destructors would wait for it."""
    if not _connections:
        return
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_connections))
    queues = [
        queue
        for user, own_queues in _connections
        if (world := user()) is None or (world.is_running() and not world.is_troubled)
        for queue in own_queues
    ]
    deadline = time.monotonic() + EXIT_GRACE_S
    with contextlib.suppress(KeyboardInterrupt):
        is_idle = False
        while not is_idle and time.monotonic() < deadline:
            wait.advance_all()
            is_idle = not [queue for queue in queues if not queue.has_finished() or queue.waiting]
            time.sleep(2 * wait.LONGEST_POLL_S)  # also lets Gloo's threads drop their last work
