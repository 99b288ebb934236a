"""Adapts the C++ code for host tensors: the C++ schedule, and a coder for the Python schedule."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from hvd_sparse import _native
from hvd_sparse.allreduce.layout import Layout
from hvd_sparse.allreduce.route import Route
from hvd_sparse.allreduce.schedule import Caller
from hvd_sparse.allreduce.wire import STEP_LIMIT, Frame, FramingCoder, Messages, Status, Verdict
from hvd_sparse.devices import device_of
from hvd_sparse.environment import chosen_isa
from hvd_sparse.errors import TransportError
from hvd_sparse.torch_private import LIBRARY_PATH
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.work import Work


@functools.cache
def torch_threads(limit: int) -> _native.Threads:
    return _native.Threads(LIBRARY_PATH, limit)


def threads() -> _native.Threads:
    return torch_threads(torch.get_num_threads())


def native_serves(transport: Transport, layout: Layout, device: torch.device) -> bool:
    has_codecs = all(segment.spec.native_codec is not None for segment in layout.segments)
    return transport.is_native and device_of(device).is_host and has_codecs


def _segments(layout: Layout) -> list[tuple[int, int, int, float, float]]:
    fields = []
    for segment in layout.segments:
        codec = segment.spec.native_codec
        assert codec is not None
        fields.append((segment.values, *codec, segment.decay, segment.spec.masked_momentum))
    return fields


def _capsules(tensors: Iterable[Tensor]) -> list[object]:
    return [to_dlpack(tensor) for tensor in tensors]


class _CppWork(Work[str]):
    """One allreduce on the C++ schedule. csrc/op/outcome.h explains its states."""

    needs_polling = False  # the transport's thread launches the phases

    def __init__(self, outcome: _native.Outcome, caller: Caller) -> None:
        self._outcome = outcome
        self._caller = caller

    @property
    def phase(self) -> str:
        return self._outcome.phase

    def sleep(self, seconds: float) -> None:
        self._outcome.wait(seconds)

    def _advance(self) -> None:
        outcome, caller = self._outcome, self._caller
        match outcome.state:
            case _native.State.complete:
                self.set_result(outcome.introductions)
            case _native.State.failed:
                raise TransportError(outcome.detail)
            case _native.State.rejected:
                self.set_error(caller.out_of_step(outcome.phase, outcome.detail))
            case _native.State.joined:
                self.set_error(caller.found_only(int(outcome.detail)))
            case _native.State.disagreed:
                self.set_error(caller.disagreement(outcome.introductions))
            case _native.State.pending if not caller.transport.is_running():
                raise TransportError  # so that `drive` can drop this work


class CppSchedule:
    """A `Schedule` whose phases run in the transport's own callbacks, without Python."""

    collective_names: Sequence[str] = ()
    holds_dense_buffers = False

    def __init__(
        self,
        transport: _native.Transport,
        name: str,
        layout: Layout,
        route: Route,
        momenta: Mapping[int, Tensor],
    ) -> None:
        self._momenta = [momenta[index] for index in sorted(momenta)]
        bounds = [0, *(part.stop for part in route.parts)]
        self._op = _native.Bucket(
            transport,
            name,
            _segments(layout),
            _native.Route(route.nodes, route.neighbours, route.senders, bounds),
            layout.fingerprint,
            chosen_isa(),
        )
        self._outcome: _native.Outcome

    @property
    def completed_at(self) -> float:
        return self._outcome.settled_at

    def start(self, inputs: Sequence[Tensor], caller: Caller) -> Work[str]:
        tensors, step = (_capsules(inputs), _capsules(self._momenta)), caller.step % STEP_LIMIT
        self._outcome = self._op.start(*tensors, step, caller.introduction, threads())
        return _CppWork(self._outcome, caller)

    def collect(self) -> None:
        self._op.collect(False)

    def set_aside(self) -> Verdict:
        is_finite = self._op.collect(True)
        return lambda: (is_finite, "")

    def write(self, outputs: Sequence[Tensor], scale: float) -> Verdict:
        is_finite = self._op.write(_capsules(outputs), scale, threads())
        return lambda: (is_finite, "")

    def residuals(self) -> tuple[Tensor, Tensor]:
        sender, owner = self._op.sender_residual(), self._op.owner_residual()
        return torch.from_numpy(sender), torch.from_numpy(owner)


class NativeCoder(FramingCoder):
    """A `Coder` that runs the C++ vector kernels, for the Python schedule on any transport."""

    def __init__(self, layout: Layout, momenta: Mapping[int, Tensor]) -> None:
        self._coder = _native.Coder(_segments(layout), chosen_isa())
        self._momenta = [momenta[index] for index in sorted(momenta)]
        self._frames: dict[Frame, _native.Frame] = {}

    def _encode(
        self, inputs: Sequence[Tensor], residual: Tensor, target: Messages, status: Status
    ) -> None:
        tensors = _capsules(inputs), _capsules(self._momenta), to_dlpack(residual)
        if not self._coder.encode(*tensors, *self._convert(target), threads()):
            status.overflow.fill_(1)

    def _recode(self, source: Messages, residual: Tensor, target: Messages, status: Status) -> None:
        held = to_dlpack(residual)
        if not self._coder.recode(*self._convert(source), held, *self._convert(target), threads()):
            status.overflow.fill_(1)

    def _decode(
        self, source: Messages, outputs: Sequence[Tensor], scale: float, status: Status
    ) -> None:
        if not self._coder.decode(*self._convert(source), _capsules(outputs), scale, threads()):
            status.overflow.fill_(1)

    def _convert(self, messages: Messages) -> tuple[_native.Frame, object]:
        frame, buffer = messages
        if frame not in self._frames:
            parts = [
                (part.chunks.start, part.chunks.stop, part.start, part.stride)
                for part in frame.parts
            ]
            self._frames[frame] = _native.Frame(parts, frame.copies, frame.dense)
        return self._frames[frame], to_dlpack(buffer)
