"""The allreduce of tensors that are encoded chunk by chunk, which is every method but low rank."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvd_sparse._native import Introduction, State
from hvd_sparse.allreduce.cpp_schedule import CppSchedule, native_serves
from hvd_sparse.allreduce.feedback import (
    CARRIED_OVER,
    MOMENTUM,
    OWNER,
    SENDER,
    Feedback,
    Piece,
    add_up,
    take_over,
)
from hvd_sparse.allreduce.in_place import InPlace, InPlaceSchedule
from hvd_sparse.allreduce.layout import Layout
from hvd_sparse.allreduce.python_schedule import PythonSchedule
from hvd_sparse.allreduce.route import Nodes, Route, as_equals
from hvd_sparse.allreduce.schedule import Outcome, Schedule
from hvd_sparse.allreduce.splits import Entry, Window, check_limits, segment_of, windows_of
from hvd_sparse.allreduce.wire import Verdict
from hvd_sparse.codecs import ChunkSpec, Spec
from hvd_sparse.devices import Mark, device_of, keep_at_exit
from hvd_sparse.errors import DisagreementError
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.handshake import disagreement, read_introductions
from hvd_sparse.transport.wait import Waiter, drive

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
OUT_OF_STEP_ADVICE = "Every rank must reduce the same tensors, and take or skip the same steps."
Transit = tuple[float, float]  # from leaving until arriving, on the clock of time.monotonic()
# Waits for the device, and tells whether all was finite. If not, the result lacks what the
# residuals hold, inf and NaN included. It raises if a header was bad.
Check = Callable[[], bool]


def all_finite(checks: Iterable[Check]) -> bool:
    """The latest comes first, since the wait for it covers the others."""
    are_finite = [check() for check in reversed(list(checks))]
    return all(are_finite)


def has_masked_momentum(spec: Spec) -> bool:
    """Tells whether the coder updates the momentum, since it alone knows what is sent."""
    return isinstance(spec, ChunkSpec) and spec.masked_momentum > 0


class _Split(NamedTuple):
    """As much of an exchange as one collective can hold, which is nearly always all of it."""

    windows: list[Window]
    layout: Layout
    route: Route
    schedule: Schedule

    def cut(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            tensors[entry]
            if stop - start == tensors[entry].numel()
            else tensors[entry].view(-1)[start:stop]
            for entry, start, stop in self.windows
        ]


class Payloads(NamedTuple):
    """A sum that has arrived, still encoded in the buckets that received it."""

    exchange: "ChunkedBucket"
    scale: float
    check: Check  # though decoding can still overflow

    @property
    def names(self) -> list[str]:
        return self.exchange.names

    def write(self, outputs: Sequence[Tensor]) -> Check:
        return self.exchange._decode(outputs, self.scale)


class Bucket:
    """What every exchange has: its entries, and the momenta that their methods keep."""

    is_in_place = False  # it overwrites its inputs, and checks nothing

    def __init__(
        self,
        transport: Transport,
        name: str,
        entries: Sequence[Entry],
        device: torch.device,
        kind: type[Spec],
    ) -> None:
        """It keeps the momenta of the entries whose spec is of this `kind`."""
        for entry in entries:
            check_limits(entry.name, entry.values, transport.size)
        self.label = name  # starts the names of its collectives
        self.names = [entry.name for entry in entries]
        self.entries = entries
        self.device = device
        self._momenta = {
            index: torch.zeros(values, dtype=torch.float32, device=device)
            for index, (_, values, spec) in enumerate(entries)
            if isinstance(spec, kind) and (spec.nesterov or has_masked_momentum(spec))
        }
        keep_at_exit(self, device)

    def clear(self) -> None:
        for momentum in self._momenta.values():
            momentum.zero_()

    def _look_ahead(self, inputs: list[Tensor]) -> list[Tensor]:
        """Updates the Nesterov momenta, and puts what to send in place of their gradients."""
        for index, momentum in self._momenta.items():
            if factor := self.entries[index].spec.nesterov:
                gradient = inputs[index].reshape(-1).to(torch.float32)
                # `alpha=` would fuse the multiplication on some CPUs only.
                inputs[index] = (momentum.mul_(factor).add_(gradient) * factor).add_(gradient)
        return inputs

    def _with_momenta(self, pieces: Feedback) -> Feedback:
        for index, momentum in self._momenta.items():
            pieces.setdefault(self.names[index], []).append(Piece(MOMENTUM, 0, momentum))
        return pieces


class ChunkedBucket(Bucket):
    """Reduces a fixed list of tensors together, step after step.

    A step is `start`, `wait` and `write`. After an error it is of no further use. The residuals
    lie here, beside the kernels, but only their owner in residuals.py moves or clears them.
    """

    def __init__(
        self,
        transport: Transport,
        name: str,
        entries: Sequence[Entry],
        nodes: Nodes,
        device: torch.device,
        *,
        in_place: InPlace | None = None,
        skips_owners: bool = False,
    ) -> None:
        super().__init__(transport, name, entries, device, ChunkSpec)
        self.is_in_place = in_place is not None
        self._skips_owners = skips_owners
        self._in_place = in_place
        if any(has_masked_momentum(entry.spec) for entry in entries):
            nodes = as_equals(transport.size)  # each rank must know which of its values were sent
            self._skips_owners = False  # which was decided for fewer nodes
        self._splits = [
            self._make_split(transport, f"{name}.{index}", windows, nodes)
            for index, windows in enumerate(windows_of(entries, nodes))
        ]
        self.network_bytes = sum(split.route.network_bytes() for split in self._splits)
        self.collectives = sum(
            len(split.schedule.collective_names) if in_place else split.route.collectives()
            for split in self._splits
        )
        self.collective_names = [
            phase for split in self._splits for phase in split.schedule.collective_names
        ]
        self._is_native = all(isinstance(split.schedule, CppSchedule) for split in self._splits)
        self._carried_over: dict[str, Tensor] = {}
        self._outcomes: list[Outcome] = []
        self._left = Mark()
        self._waiter: Waiter  # the latest, which explains what a check finds

    def start(
        self, tensors: Sequence[Tensor], step: int, introduction: Introduction | None = None
    ) -> None:
        """Reads the tensors, and does not wait. With an introduction, a handshake goes first.

        On the portable path, only the first phase runs until `drive` or `wait` is called.
        """
        inputs = self._look_ahead([tensor.resolve_neg().contiguous() for tensor in tensors])
        for index, name in enumerate(self.names if self._carried_over else ()):
            if (unsent := self._carried_over.pop(name, None)) is not None:
                inputs[index] = unsent + inputs[index].view(-1).to(torch.float32)
        self._outcomes = [
            split.schedule.start(split.cut(inputs), step % 2**32, introduction)
            for split in self._splits
        ]
        self._left = device_of(self.device).mark()

    def drive(self) -> None:
        if not self._is_native:
            drive(self)

    def advance(self) -> bool:
        are_over = [split.schedule.advance() for split in self._splits]
        return all(are_over)

    @property
    def state(self) -> State:
        states = {outcome.state for outcome in self._outcomes} - {State.complete}
        # After a fault in one split, the peers may never start the others.
        return next(iter(states - {State.pending} or states), State.complete)

    @property
    def is_over(self) -> bool:
        return self.state is not State.pending

    @property
    def holds_dense_buffers(self) -> bool:
        return any(
            outcome.state is State.pending and outcome.phase == "collect"
            for outcome in self._outcomes
        )

    def wait(self, waiter: Waiter) -> None:
        """Sleeps until the result is there, or raises what went wrong."""
        self._waiter = waiter
        self.drive()
        for outcome in self._outcomes:
            self._wait_for(outcome, waiter)

    def write(self, outputs: Sequence[Tensor], scale: float) -> Check:
        """Once it is complete, writes the sum times `scale`."""
        for split in self._splits:
            split.schedule.collect()
        return self._decode(outputs, scale)

    def set_aside(self, scale: float) -> Payloads:
        """In place of `write`, keeps the sum times `scale` beyond the next `start`."""
        verdicts = [split.schedule.set_aside() for split in self._splits]
        return Payloads(self, scale, lambda: self._judge(verdicts))

    def transits(self) -> list[Transit]:
        """After a check, when the payloads left and arrived."""
        left_at = self._left.passed_at
        return [(left_at, max(left_at, *(outcome.settled_at for outcome in self._outcomes)))]

    def introduced_facts(self) -> list[str]:
        """Each rank's facts, if the ranks introduced themselves in the last exchange."""
        return read_introductions(self._outcomes[0].introductions)[1]

    def feedback(self) -> Feedback:
        """Views of the residuals. Like `adopt` and `clear`, not for an exchange in flight."""
        pieces = self._with_momenta(
            {name: [Piece(CARRIED_OVER, 0, held)] for name, held in self._carried_over.items()}
        )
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

    def adopt(self, feedback: Feedback) -> None:
        """Adds its own tensors' pieces to what it holds, in place where they fit.

        Other unsent pieces join the next input. State that the method has no place for is dropped.
        """
        own = self.feedback()
        for name, values, spec in self.entries:
            strays = take_over(own.get(name, ()), feedback.get(name, ()))
            if not any(piece.is_unsent for piece in strays):
                continue
            unsent = add_up(strays, values, self.device)
            if has_masked_momentum(spec):  # as part of an input, it would enter the momentum
                for home in own[name]:
                    if home.role == SENDER:
                        home.values.add_(unsent[home.span])
            elif name in self._carried_over:
                self._carried_over[name] += unsent
            else:
                self._carried_over[name] = unsent

    def clear(self) -> None:
        super().clear()
        self._carried_over.clear()
        for split in self._splits:
            for residual in split.schedule.residuals():
                residual.zero_()

    def _decode(self, outputs: Sequence[Tensor], scale: float) -> Check:
        targets = [out if out.is_contiguous() else out.new_empty(out.shape) for out in outputs]
        verdicts = [split.schedule.write(split.cut(targets), scale) for split in self._splits]
        for output, target in zip(outputs, targets, strict=True):
            if output is not target:
                output.copy_(target)
        return lambda: self._judge(verdicts)

    def _judge(self, verdicts: Sequence[Verdict]) -> bool:
        found = [verdict() for verdict in reversed(verdicts)]
        if fault := next((fault for _, fault in found if fault), ""):
            raise self._out_of_step("check of the headers", fault)
        return all(is_finite for is_finite, _ in found)

    def _make_split(
        self, transport: Transport, name: str, windows: list[Window], nodes: Nodes
    ) -> _Split:
        layout = Layout([segment_of(self.entries[window.entry], window) for window in windows])
        route = Route(
            layout,
            nodes,
            transport.rank,
            rehearses=transport.rehearses,
            skips_owners=self._skips_owners,
        )
        masked = {
            segment: self._momenta[entry][start:stop]
            for segment, (entry, start, stop) in enumerate(windows)
            if has_masked_momentum(self.entries[entry].spec)
        }
        schedule: Schedule
        if (terms := self._in_place) is not None:
            dtypes = [terms.dtypes[window.entry] for window in windows]
            schedule = InPlaceSchedule(transport, name, self.device, terms._replace(dtypes=dtypes))
        elif (
            native_serves(transport, layout, self.device)
            and transport.link is not None
            and route.is_usual
        ):
            schedule = CppSchedule(transport.link, name, layout, route, masked)
        else:
            schedule = PythonSchedule(transport, name, layout, route, self.device, masked)
        return _Split(windows, layout, route, schedule)

    def _wait_for(self, outcome: Outcome, waiter: Waiter) -> None:
        waiter.until(
            lambda: outcome.state is not State.pending,
            self.names,
            lambda: outcome.phase,
            outcome.wait,
        )
        state = outcome.state
        if state is State.complete:
            return
        if state is State.failed:
            raise waiter.failure(self.names, outcome.phase, outcome.detail)
        if state is State.disagreed:
            terms, _ = read_introductions(outcome.introductions)
            raise disagreement(self.names[0], terms, waiter.transport.ranks)
        if state is State.joined:
            raise DisagreementError(
                f"{waiter.describe(self.names, outcome.phase)} found only {outcome.detail} of"
                f" {waiter.transport.size} ranks: the others have called hvd.join(). Use"
                " hvd.allreduce while ranks may have joined."
            )
        raise self._out_of_step(outcome.phase, outcome.detail)

    def _out_of_step(self, phase: str, fault: str) -> DisagreementError:
        context = self._waiter.describe(self.names, phase)
        return DisagreementError(f"{context} is out of step: {fault}. {OUT_OF_STEP_ADVICE}")
