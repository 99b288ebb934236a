"""The allreduce of tensors that are encoded chunk by chunk, which is every method but low rank."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvd_sparse._native import Introduction
from hvd_sparse.allreduce.bucket import Bucket, Check, Result, Transit, cut, has_masked_momentum
from hvd_sparse.allreduce.cpp_schedule import CppSchedule, native_serves
from hvd_sparse.allreduce.feedback import OWNER, SENDER, Feedback, Piece
from hvd_sparse.allreduce.layout import Layout
from hvd_sparse.allreduce.python_schedule import PythonSchedule
from hvd_sparse.allreduce.route import Nodes, Route, as_equals
from hvd_sparse.allreduce.schedule import Caller, Schedule
from hvd_sparse.allreduce.splits import Entry, Window, layout_of, windows_of
from hvd_sparse.allreduce.wire import Verdict
from hvd_sparse.codecs import ChunkSpec
from hvd_sparse.devices import Mark, device_of
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.work import Work, all_of


class _Split(NamedTuple):
    """The part of a bucket that fits in one collective, which is nearly always all of it."""

    windows: list[Window]
    layout: Layout
    route: Route
    schedule: Schedule


class ChunkedBucket(Bucket):
    """A bucket whose tensors pass through a codec, on the C++ or the Python schedule."""

    def __init__(
        self,
        transport: Transport,
        name: str,
        entries: Sequence[Entry],
        nodes: Nodes,
        device: torch.device,
        *,
        skips_owners: bool = False,
    ) -> None:
        super().__init__(transport, name, entries, device, ChunkSpec)
        if any(has_masked_momentum(entry.spec) for entry in entries):
            nodes = as_equals(transport.size)  # each rank must know which of its values were sent
            skips_owners = False  # that choice assumed fewer nodes
        self._splits = [
            self._make_split(f"{name}.{index}", windows, nodes, skips_owners)
            for index, windows in enumerate(windows_of(entries, nodes))
        ]
        self.network_bytes = sum(split.route.network_bytes() for split in self._splits)
        self.collectives = sum(split.route.collectives() for split in self._splits)
        self.collective_names = [
            phase for split in self._splits for phase in split.schedule.collective_names
        ]
        self._launched = Mark()
        self._caller: Caller  # of the latest `start`

    def write(self, outputs: Sequence[Tensor], scale: float) -> Check:
        for split in self._splits:
            split.schedule.collect()
        return self._decode(self._caller, outputs, scale=scale)

    def set_aside(self, scale: float) -> Result:
        """Keeps the sum encoded, in the buffers that received it."""
        verdicts = [split.schedule.set_aside() for split in self._splits]
        check = functools.partial(_judge, self._caller, verdicts)
        return Result(self.names, check, functools.partial(self._decode, self._caller, scale=scale))

    def transits(self) -> list[Transit]:
        begun = self._launched.passed_at
        return [(begun, max(begun, *(split.schedule.completed_at for split in self._splits)))]

    @property
    def holds_dense_buffers(self) -> bool:
        return any(split.schedule.holds_dense_buffers for split in self._splits)

    def state_dict(self) -> Feedback:
        pieces = super().state_dict()
        for windows, layout, route, schedule in self._splits:
            held = zip(
                (SENDER, OWNER), (route.slice, route.shard), schedule.residuals(), strict=True
            )
            for role, chunks, residual in held:
                for segment, start, _, place in layout.stretches(chunks):
                    if place is not None:
                        piece = Piece(role, windows[segment].start + start, residual[place])
                        pieces.setdefault(self.names[windows[segment].entry], []).append(piece)
        return pieces

    def clear(self) -> None:
        super().clear()
        for split in self._splits:
            for residual in split.schedule.residuals():
                residual.zero_()

    def _launch(
        self, inputs: Sequence[Tensor], step: int, introduction: Introduction | None
    ) -> Work[str]:
        self._caller = Caller(self._transport, step, self.names, introduction)
        works = [
            split.schedule.start(cut(inputs, split.windows), self._caller) for split in self._splits
        ]
        self._launched = device_of(self.device).mark()
        return all_of(works)

    def _decode(self, caller: Caller, outputs: Sequence[Tensor], *, scale: float) -> Check:
        targets = [out if out.is_contiguous() else out.new_empty(out.shape) for out in outputs]
        verdicts = [
            split.schedule.write(cut(targets, split.windows), scale) for split in self._splits
        ]
        for output, target in zip(outputs, targets, strict=True):
            if output is not target:
                output.copy_(target)
        return functools.partial(_judge, caller, verdicts)

    def _make_split(
        self, name: str, windows: list[Window], nodes: Nodes, skips_owners: bool
    ) -> _Split:
        transport, layout = self._transport, layout_of(self.entries, windows)
        route = Route(
            layout, nodes, transport.rank, rehearses=transport.rehearses, skips_owners=skips_owners
        )
        masked = {
            segment: self._momenta[entry][start:stop]
            for segment, (entry, start, stop) in enumerate(windows)
            if has_masked_momentum(self.entries[entry].spec)
        }
        schedule: Schedule
        if (
            native_serves(transport, layout, self.device)
            and transport.cpp_transport is not None
            and route.is_usual
        ):
            schedule = CppSchedule(transport.cpp_transport, name, layout, route, masked)
        else:
            schedule = PythonSchedule(transport, name, layout, route, self.device, masked)
        return _Split(windows, layout, route, schedule)


def _judge(caller: Caller, verdicts: Sequence[Verdict]) -> bool:
    found = [verdict() for verdict in reversed(verdicts)]
    if fault := next((fault for _, fault in found if fault), ""):
        raise caller.out_of_step("check of the headers", fault)
    return all(is_finite for is_finite, _ in found)
