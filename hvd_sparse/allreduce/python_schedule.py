"""A bucket's schedule in Python, over any transport. It is the reference for csrc/op/bucket.cc.

It sends the same bytes under the same names, so native and portable ranks can share a job. It never
waits for the device, so after a bad header it goes on, and the verdict tells of it afterwards.
"""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvd_sparse._native import Introduction, State
from hvd_sparse.allreduce.cpp_schedule import NativeCoder, native_serves
from hvd_sparse.allreduce.layout import Layout
from hvd_sparse.allreduce.route import Route
from hvd_sparse.allreduce.schedule import Coder, Outcome
from hvd_sparse.allreduce.torch_coder import TorchCoder
from hvd_sparse.allreduce.triton_coder import TritonCoder, triton_serves
from hvd_sparse.allreduce.wire import Frame, Message, Messages, Status, Verdict
from hvd_sparse.codecs.custom import Codec
from hvd_sparse.devices import Device, Mark, StreamOrder, device_of
from hvd_sparse.errors import TransportError
from hvd_sparse.transport.base import Collective, Transport
from hvd_sparse.transport.handshake import StatusAllreduce, to_bytes, to_tensor
from hvd_sparse.transport.staging import Staged

# A schedule yields each phase with its collective, and is sent the result.
Phases = Generator[tuple[str, Collective], Tensor, State]


class Run:
    """Steps through a schedule as its collectives finish."""

    def __init__(self, device: Device, schedule: Phases) -> None:
        self.state = State.pending
        self.phase = self.detail = self.introductions = ""
        self._device = device
        self._settled = Mark()
        self._schedule = schedule
        self._awaited: Collective | None = None

    def advance(self) -> None:
        """The first call starts one collective and no more, however fast the peers are."""
        try:
            if self._awaited is None:
                self.phase, self._awaited = next(self._schedule)
            else:
                while (result := self._awaited.poll()) is not None:
                    self.phase, self._awaited = self._schedule.send(result)
            return
        except StopIteration as end:
            state = end.value
        except (TransportError, RuntimeError, MemoryError) as error:
            # It is kept for this exchange's waiter: the caller may be waiting for another.
            state = State.failed
            self.detail = str(error) or "out of memory"
        del self._schedule
        self._awaited = None
        self._settled = self._device.mark()
        self.state = state

    def advance_aside(self, streams: StreamOrder) -> bool:
        """Tells whether it is over."""
        if self.state is State.pending:
            with streams.aside():
                self.advance()
        return self.state is not State.pending

    @property
    def settled_at(self) -> float:
        return self._settled.passed_at

    def wait(self, seconds: float, /) -> None:
        time.sleep(seconds)


class _Frames(NamedTuple):
    """A bucket's frames in the order of the phases, empty for those that the route skips."""

    slices: Frame
    neighbours: Frame
    encoded: Frame
    shards: Frame
    owned: Frame
    lane: Frame
    shared: Frame


def _make_frames(layout: Layout, route: Route, rank: int, device: Device) -> _Frames:
    frame = functools.partial(Frame, layout, device=device)
    lanes = range(route.lanes if route.is_hierarchical else 0)
    local = route.neighbours if route.is_hierarchical and route.senders else []
    senders = route.senders if route.has_owners else []
    lane = route.lane_result(route.lane, route.senders)
    copies = 1 if route.has_owners else route.nodes
    slices = [Message(route.neighbours[index], route.slice_of(index)) for index in lanes]
    shared = [
        message
        for index in lanes
        for message in route.lane_result(index, [route.neighbours[index]] * route.nodes)
    ]
    return _Frames(
        frame(slices, dense=True),
        frame([Message(peer, route.slice) for peer in local], copies=len(local), dense=True),
        frame(lane if route.has_owners else lane[:1], sender=1 + route.neighbours[0]),
        frame([Message(peer, route.shard) for peer in senders], copies=len(senders)),
        frame([Message(rank, route.shard)] if senders else []),
        frame(lane, copies=copies),
        frame(shared, copies=copies),
    )


class PythonSchedule:
    """A `Bucket` whose phases start in Python, whenever a hook or a wait finds one due."""

    def __init__(
        self,
        transport: Transport,
        name: str,
        layout: Layout,
        route: Route,
        device: torch.device,
        momenta: Mapping[int, Tensor],
    ) -> None:
        """`momenta` holds the masked momenta by segment, which only ranks as equals can have."""
        self._transport = transport
        self._name = name
        self._layout = layout
        self._route = route
        self._device = device_of(device)
        self._streams = StreamOrder(self._device)
        self._coder: Coder = TorchCoder(layout, momenta)
        if native_serves(transport, layout, device):
            self._coder = NativeCoder(layout, momenta)
        elif triton_serves(self._device):
            self._coder = TritonCoder(layout, self._device, self._coder)
        self._frames = _make_frames(layout, route, transport.rank, self._device)
        self._sender_residual, self._owner_residual = (
            torch.zeros(layout.residual_values(chunks), dtype=torch.float32, device=device)
            for chunks in (route.slice, route.shard)
        )
        phases = {
            "collect": route.is_hierarchical,
            "scatter": route.has_owners,
            "gather": transport.size > 1 or route.has_owners,
            "share": route.is_hierarchical,
        }
        self.collective_names: Sequence[str] = [
            f"{name}.{phase}" for phase, runs in phases.items() if runs
        ]
        self._state = [*self.residuals(), *momenta.values()]
        self._result_frame = self._frames.shared if route.is_hierarchical else self._frames.lane
        self._run: Run
        self._status: Status
        self._result: Tensor | None = None
        self._collected: tuple[Tensor, Status]

    def residuals(self) -> tuple[Tensor, Tensor]:
        return self._sender_residual, self._owner_residual

    def start(
        self, inputs: Sequence[Tensor], step: int, introduction: Introduction | None
    ) -> Outcome:
        self._streams.take(self._state)
        status = self._status = Status(step, self._device)
        frame = self._frames.slices if self._route.is_hierarchical else self._frames.encoded
        sent = frame.blank()
        with self._rejecting_on_error((frame, sent)):
            self._coder.encode(inputs, self._sender_residual, (frame, sent), status)
        # Only now, so that a lack of memory above leaves no turn for which later ops would wait.
        if introduction is not None and self._transport.size > 1:
            handshake = [f"{self._name}.count", f"{self._name}.introduce"]
            self._transport.reserve(handshake, torch.device("cpu"))
        self._transport.reserve(self.collective_names, self._device.where)
        run = self._run = Run(self._device, self._schedule(sent, introduction))
        with self._streams.aside([*self._state, sent, status.flags]):
            run.advance()
        return run

    def advance(self) -> bool:
        is_over = self._run.advance_aside(self._streams)
        if self._run.state is State.failed:  # later ops must not wait for its remaining phases
            self._transport.cancel(f"{self._name}.")
        return is_over

    def collect(self) -> None:
        result, self._result = self._result, None
        assert result is not None
        self._streams.take([result, self._status.flags])
        self._collected = result, self._status

    def set_aside(self) -> Verdict:
        """Each exchange has new buffers, so there is always room."""
        self.collect()
        result, status = self._collected
        self._coder.relay((self._result_frame, result), status)
        return status.verdict()

    def write(self, outputs: Sequence[Tensor], scale: float) -> Verdict:
        # Not behind the next exchange's streams: `collect` has followed these.
        result, status = self._collected
        del self._collected
        self._coder.decode((self._result_frame, result), outputs, scale, status)
        return status.verdict()

    def _schedule(self, buffer: Tensor, introduction: Introduction | None) -> Phases:
        """One variable holds each phase's bytes in turn, so that the earlier ones are freed."""
        route = self._route
        frames = self._frames
        status = self._status
        run = self._run
        if introduction is not None and self._transport.size > 1:
            state = yield from self._handshake(run, introduction)
            if state is not State.pending:
                return state

        def recode(source: Frame, received: Tensor, target: Frame, residual: Tensor) -> Tensor:
            messages = source, self._accept(source, received, status)
            recoded = target.blank()
            if route.senders:
                with self._rejecting_on_error((target, recoded)):
                    self._coder.recode(messages, residual, (target, recoded), status)
            return recoded

        if route.is_hierarchical:
            buffer = yield self._send("collect", buffer, frames.slices.splits, frames.neighbours)
            buffer = recode(frames.neighbours, buffer, frames.encoded, self._sender_residual)
        if route.has_owners:
            buffer = yield self._send("scatter", buffer, frames.encoded.splits, frames.shards)
            buffer = recode(frames.shards, buffer, frames.owned, self._owner_residual)

        if route.is_hierarchical:
            buffer = yield self._send_copies("gather", buffer, route.senders, frames.lane)
            buffer = self._accept(frames.lane, buffer, status)
            self._coder.relay((frames.lane, buffer), status)
            receivers = route.neighbours if route.senders else []
            buffer = yield self._send_copies("share", buffer, receivers, frames.shared)
        elif self._transport.size > 1:
            sizes = self._by_rank(frames.lane.splits)
            gather = functools.partial(
                self._transport.allgather, f"{self._name}.gather", incoming=sizes
            )
            buffer = yield "gather", self._carry(buffer, gather)
        self._result = self._accept(self._result_frame, buffer, status)

        if self._device.is_host and not status.error:  # there a bad header can be known at once
            self._result_frame.check(self._result, status)
            _, run.detail = status.verdict()()
        return State.rejected if run.detail else State.complete

    @contextlib.contextmanager
    def _rejecting_on_error(self, target: Messages) -> Iterator[None]:
        """If a user's codec raises, the phases go on with messages that tell the peers so.

        All ranks then stay in step for later collectives. The verdict raises the codec's error.
        """
        try:
            yield
        except Exception as error:
            if not any(isinstance(segment.spec, Codec) for segment in self._layout.segments):
                raise
            self._status.error = self._status.error or error
            self._status.rejected.fill_(1)
            frame, buffer = target
            frame.stamp(buffer.zero_(), self._status)

    def _handshake(self, run: Run, introduction: Introduction) -> Phases:
        """Counts the ranks, and has new ones compare their terms, as in csrc/op/preflight.cc."""
        roll_call = StatusAllreduce(
            self._transport, f"{self._name}.count", (True, introduction.is_new)
        )
        ((present, newcomers),) = StatusAllreduce.read((yield "roll call", roll_call.collective))
        if present != self._transport.size:
            run.detail = str(present)
            return State.joined
        if not newcomers:
            self._transport.cancel(f"{self._name}.introduce")
        else:
            line = to_tensor(introduction.line.encode())
            lines = yield "agreement", self._transport.allgather(f"{self._name}.introduce", line)
            run.introductions = to_bytes(lines).decode()
            if len({row.split("\t")[0] for row in run.introductions.splitlines()}) > 1:
                return State.disagreed
        return State.pending

    def _accept(self, frame: Frame, received: Tensor, status: Status) -> Tensor:
        if not self._device.is_host:
            self._transport.await_on_device(received)
            self._streams.take([received])
        return frame.fit(received, status)

    def _send_copies(
        self, phase: str, sent: Tensor, receivers: Sequence[int], incoming: Frame
    ) -> tuple[str, Collective]:
        sizes = Counter(dict.fromkeys(receivers, len(sent)))
        return self._send(phase, sent.repeat(len(receivers)), sizes, incoming)

    def _send(
        self, phase: str, sent: Tensor, sizes: Counter[int], incoming: Frame
    ) -> tuple[str, Collective]:
        def alltoall(tensor: Tensor) -> Collective:
            splits = self._by_rank(sizes), self._by_rank(incoming.splits)
            return self._transport.alltoall(f"{self._name}.{phase}", tensor, *splits)

        return phase, self._carry(sent, alltoall)

    def _by_rank(self, sizes: Counter[int]) -> list[int]:
        return [sizes[rank] for rank in range(self._transport.size)]

    def _carry(self, sent: Tensor, enqueue: Callable[[Tensor], Collective]) -> Collective:
        return (
            Staged(sent, enqueue)
            if sent.is_cuda and not self._transport.has_nccl
            else enqueue(sent)
        )
