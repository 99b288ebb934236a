"""The Python schedule: a bucket's phases over any transport, and the reference for bucket.cc.

It sends the same bytes under the same names as csrc/op/bucket.cc, so the two can share a job. It
never waits for the device, so it goes on after a bad header, which the verdict reports later.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvd_sparse._native import Introduction
from hvd_sparse.allreduce.cpp_schedule import NativeCoder, native_serves
from hvd_sparse.allreduce.layout import Layout
from hvd_sparse.allreduce.route import Route
from hvd_sparse.allreduce.schedule import Caller, Coder
from hvd_sparse.allreduce.torch_coder import TorchCoder
from hvd_sparse.allreduce.triton_coder import TritonCoder, triton_serves
from hvd_sparse.allreduce.wire import Frame, Message, Messages, Status, Verdict
from hvd_sparse.codecs.custom import Codec
from hvd_sparse.devices import Device, Mark, StreamOrder, device_of
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.handshake import StatusAllreduce, to_bytes, to_tensor
from hvd_sparse.transport.staging import Staged
from hvd_sparse.transport.work import Phases, Work, spawn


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
    """A `Schedule` whose phases are launched in Python, whenever a hook or a wait finds one due."""

    def __init__(
        self,
        transport: Transport,
        name: str,
        layout: Layout,
        route: Route,
        device: torch.device,
        momenta: Mapping[int, Tensor],
    ) -> None:
        """`momenta` holds masked momenta by segment. They need each rank to be its own node."""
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
        self._gathers_first = self._device.is_host and self.collective_names == [f"{name}.gather"]
        self._state = [*self.residuals(), *momenta.values()]
        self._result_frame = self._frames.shared if route.is_hierarchical else self._frames.lane
        self.holds_dense_buffers = False
        self._completed = Mark()
        self._status: Status
        self._result: Tensor | None = None
        self._collected: tuple[Tensor, Status]

    def residuals(self) -> tuple[Tensor, Tensor]:
        return self._sender_residual, self._owner_residual

    @property
    def completed_at(self) -> float:
        return self._completed.passed_at

    def start(self, inputs: Sequence[Tensor], caller: Caller) -> Work[str]:
        self._streams.take(self._state)
        status = self._status = Status(caller.step, self._device)
        frame = self._frames.slices if self._route.is_hierarchical else self._frames.encoded
        if self._gathers_first:
            sizes = self._by_rank(self._frames.lane.splits)
            sent = self._transport.allgather_input(f"{self._name}.gather", sizes)
        else:
            sent = frame.blank()
        with self._rejecting_on_error((frame, sent)):
            self._coder.encode(inputs, self._sender_residual, (frame, sent), status)
        # Reserve places in the transport's order only now. If an allocation above had failed after
        # that, later collectives would wait for phases that are never launched.
        if caller.introduction is not None and self._transport.size > 1:
            handshake = [f"{self._name}.count", f"{self._name}.introduce"]
            self._transport.reserve(handshake, torch.device("cpu"))
        self._transport.reserve(self.collective_names, self._device.where)
        with self._streams.aside([*self._state, sent, status.flags]):
            return spawn(self._phases(sent, caller), self._streams.aside)

    def collect(self) -> None:
        result, self._result = self._result, None
        assert result is not None
        self._streams.take([result, self._status.flags])
        self._collected = result, self._status

    def set_aside(self) -> Verdict:
        # Each allreduce has new buffers, so the result is safe from the next `start`.
        self.collect()
        result, status = self._collected
        self._coder.relay((self._result_frame, result), status)
        return status.verdict()

    def write(self, outputs: Sequence[Tensor], scale: float) -> Verdict:
        # `collect` has already waited for this result's streams. Another `_streams.take` would wait
        # for the next allreduce too.
        result, status = self._collected
        del self._collected
        self._coder.decode((self._result_frame, result), outputs, scale, status)
        return status.verdict()

    def _phases(self, buffer: Tensor, caller: Caller) -> Phases[str]:
        """Runs the collectives that follow the encoding.

        collect   within a node, each sender gets its slice of all ranks' dense tensors
        scatter   each owner gets its shard from all nodes, sums it, and encodes it again
        gather    each sender gets all owners' messages, or with no owners, all nodes'
        share     within a node, the senders hand the messages to all ranks

        One variable holds each phase's bytes in turn, so that the earlier ones are freed.
        """
        route = self._route
        frames = self._frames
        status = self._status

        def recode(source: Frame, received: Tensor, target: Frame, residual: Tensor) -> Tensor:
            messages = source, self._accept(source, received, status)
            recoded = target.blank()
            if route.senders:
                with self._rejecting_on_error((target, recoded)):
                    self._coder.recode(messages, residual, (target, recoded), status)
            return recoded

        with self._cancelling_on_error():
            introductions = ""
            if caller.introduction is not None and self._transport.size > 1:
                introductions = yield from self._handshake(caller, caller.introduction)

            if route.is_hierarchical:
                self.holds_dense_buffers = True
                splits = frames.slices.splits
                buffer = yield self._send("collect", buffer, splits, frames.neighbours)
                buffer = recode(frames.neighbours, buffer, frames.encoded, self._sender_residual)
                self.holds_dense_buffers = False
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

        if self._device.is_host and not status.error:  # on the host, checking needs no wait
            self._result_frame.check(self._result, status)
            if fault := status.verdict()()[1]:
                raise caller.out_of_step("share" if route.is_hierarchical else "gather", fault)
        self._completed = self._device.mark()
        return introductions

    @contextlib.contextmanager
    def _cancelling_on_error(self) -> Iterator[None]:
        """Keeps later collectives from waiting for phases that will never be launched."""
        try:
            yield
        except Exception:
            self.holds_dense_buffers = False
            self._transport.cancel(f"{self._name}.")
            raise

    @contextlib.contextmanager
    def _rejecting_on_error(self, target: Messages) -> Iterator[None]:
        """Catches an error of a user's codec, and sends messages flagged as rejected instead.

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

    def _handshake(self, caller: Caller, introduction: Introduction) -> Phases[str]:
        """Counts the ranks, and compares their settings if any is new. See csrc/op/preflight.cc."""
        transport, name = self._transport, self._name
        count = StatusAllreduce(transport, f"{name}.count", (True, introduction.is_new))
        ((present, newcomers),) = yield "status allreduce", count
        if present != transport.size:
            raise caller.found_only(present)
        if not newcomers:
            transport.cancel(f"{name}.introduce")
            return ""
        line = to_tensor(introduction.line.encode())
        lines = yield "agreement", transport.allgather(f"{name}.introduce", line)
        introductions = to_bytes(lines).decode()
        if len({row.split("\t")[0] for row in introductions.splitlines()}) > 1:
            raise caller.disagreement(introductions)
        return introductions

    def _accept(self, frame: Frame, received: Tensor, status: Status) -> Tensor:
        if not self._device.is_host:
            self._transport.await_on_device(received)
            self._streams.take([received])
        return frame.fit(received, status)

    def _send_copies(
        self, phase: str, sent: Tensor, receivers: Sequence[int], incoming: Frame
    ) -> tuple[str, Work[Tensor]]:
        sizes = Counter(dict.fromkeys(receivers, len(sent)))
        return self._send(phase, sent.repeat(len(receivers)), sizes, incoming)

    def _send(
        self, phase: str, sent: Tensor, sizes: Counter[int], incoming: Frame
    ) -> tuple[str, Work[Tensor]]:
        def alltoall(tensor: Tensor) -> Work[Tensor]:
            splits = self._by_rank(sizes), self._by_rank(incoming.splits)
            return self._transport.alltoall(f"{self._name}.{phase}", tensor, *splits)

        return phase, self._carry(sent, alltoall)

    def _by_rank(self, sizes: Counter[int]) -> list[int]:
        return [sizes[rank] for rank in range(self._transport.size)]

    def _carry(self, sent: Tensor, enqueue: Callable[[Tensor], Work[Tensor]]) -> Work[Tensor]:
        return (
            Staged(sent, enqueue)
            if sent.is_cuda and not self._transport.has_nccl
            else enqueue(sent)
        )
