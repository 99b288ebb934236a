"""Runs Triton's kernels on a bucket. A phase takes one launch, which also handles its headers.

Small tensors, in float32 or in four bits, share that launch as its "riders". Only a bucket that
mixes further methods or dtypes needs a launch for each. A table on the device tells each program
where its chunk lies. The tables depend only on the frames, so each is built once, and only the
tensors' addresses are uploaded in every step.
"""

import functools
import importlib.util
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hvd_sparse.allreduce.layout import Layout
from hvd_sparse.allreduce.schedule import Coder
from hvd_sparse.allreduce.wire import HEADER_BYTES, Frame, Messages, Status
from hvd_sparse.codecs import CHUNK_VALUES, ChunkSpec
from hvd_sparse.codecs.basis import eliminate
from hvd_sparse.codecs.topk import TopK
from hvd_sparse.devices import Device
from hvd_sparse.environment import is_enabled

_METHODS = ("none", "fp16", "bf16", "quant", "sign", "topk")
_MOST_ELIMINATED_ROWS = 64  # more would not fit in a program's registers
_SCALING_PARTS = 16
Rows = NDArray[np.int64]  # of a table: see hvd_sparse/codecs/kernels/chunks.py
_compiled: dict[tuple[object, ...], bool] = {}


class Kind(NamedTuple):
    """What the chunks of one launch have in common, apart from its riders."""

    dtype: str  # of their tensors
    method: str = "none"
    bits: int = 0
    decay: float = 1.0


class _Launch(NamedTuple):
    """One call of the kernel."""

    constants: dict[str, Any]
    decay: float
    table: Tensor
    headers: Tensor
    finished: Tensor  # counts the programs that have finished


def triton_serves(device: Device) -> bool:
    if not is_enabled("HVD_SPARSE_TRITON"):
        return False
    if device.where.type == "meta":
        return device.is_async  # a simulation, which runs no kernel
    # Triton's interpreter can follow only addresses on the host.
    served = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    return device.where.type == served and _has_triton()


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _compiles(device: Device, kernel: str, arguments: Sequence[Any], **constants: Any) -> bool:
    """Tells whether a kernel compiles. Triton needs a C compiler, and a GPU that it knows."""
    key = (device, kernel, *constants.values())
    if key not in _compiled:
        try:
            device.launch(kernel, 0, *arguments, **constants)
        except Exception as error:  # Triton raises many kinds
            is_first = all(_compiled.values())
            _compiled[key] = False
            if is_first:
                warnings.warn(
                    f"hvd_sparse is using its slower torch code on {device.where} wherever Triton"
                    f" fails, as it has for {kernel} with {constants}: {error}. Set"
                    " HVD_SPARSE_TRITON=0 to skip the attempt.",
                    stacklevel=1,
                )
    return _compiled.setdefault(key, True)


def eliminate_on(device: Device, systems: Tensor) -> None:
    size = systems.shape[1]
    most = max(1 << (size - 1).bit_length(), 8)
    kernel, arguments = "elimination.eliminate", (systems, size)
    fits = 1 < size <= _MOST_ELIMINATED_ROWS and triton_serves(device)
    if fits and _compiles(device, kernel, arguments, most=most):
        device.launch(kernel, len(systems), *arguments, most=most)
    else:
        eliminate(systems)


def scaler_on(device: Device, residuals: Sequence[tuple[Tensor, int]]) -> Callable[[Tensor], None]:
    """Returns a function that multiplies each residual by `factors[place]`, without waiting."""
    rows = [(values.data_ptr(), len(values), place) for values, place in residuals]
    table = device.upload(torch.tensor(rows, dtype=torch.int64, device="cpu"))
    kernel, parts = "scaling.scale", _SCALING_PARTS

    def scale(factors: Tensor) -> None:
        if triton_serves(device) and _compiles(device, kernel, (table, factors), parts=parts):
            device.launch(kernel, parts * len(residuals), table, factors, parts=parts)
        else:
            for values, place in residuals:
                values.mul_(factors[place])

    return scale


def constants_for(kind: Kind, reads: str, writes: str, rider: Kind | None = None) -> dict[str, Any]:
    """Returns the kernel's constants. `reads` and `writes` are "tensor", "dense" or "payload"."""
    rider = rider or Kind(kind.dtype)
    return {
        "dtype": kind.dtype,
        "reads": reads.replace("payload", kind.method),
        "writes": writes.replace("payload", kind.method),
        "bits": kind.bits,
        "rider_reads": reads.replace("payload", rider.method),
        "rider_writes": writes.replace("payload", rider.method),
        "rider_bits": rider.bits,
    }


def _seat_riders(rows: dict[Kind, list[Rows]]) -> dict[Kind, Kind]:
    """Moves small tensors' rows into other kinds' tables. Returns each such kind's rider."""
    riders: dict[Kind, Kind] = {}
    for dtype in {kind.dtype for kind in rows}:
        for rider in (Kind(dtype, "quant", 4), Kind(dtype)):
            free = (kind for kind in rows if kind.dtype == dtype and kind not in riders)
            kind = next((kind for kind in free if kind not in (rider, Kind(dtype))), None)
            if kind is not None and rider in rows:
                table = np.concatenate(rows.pop(rider))
                table[:, -1] = 1
                rows[kind].append(table)
                riders[kind] = rider
    return riders


def _side(frame: Frame | None) -> str:
    return "tensor" if frame is None else "dense" if frame.dense else "payload"


class TritonCoder:
    """A `Coder` that runs Triton's kernels, and uses `fallback` where none exists or compiles."""

    def __init__(self, layout: Layout, device: Device, fallback: Coder) -> None:
        self._layout = layout
        self._device = device
        self._fallback = fallback
        self._has_kernels = all(segment.spec.method in _METHODS for segment in layout.segments)
        self._launches: dict[tuple[object, ...], list[_Launch]] = {}

    def encode(
        self, inputs: Sequence[Tensor], residual: Tensor, target: Messages, status: Status
    ) -> None:
        if not self._run(None, target, status, inputs, residual):
            self._fallback.encode(inputs, residual, target, status)

    def recode(self, source: Messages, residual: Tensor, target: Messages, status: Status) -> None:
        if not self._run(source, target, status, (), residual):
            self._fallback.recode(source, residual, target, status)

    def relay(self, messages: Messages, status: Status) -> None:
        if not self._run(messages, messages, status):
            self._fallback.relay(messages, status)

    def decode(
        self, source: Messages, outputs: Sequence[Tensor], scale: float, status: Status
    ) -> None:
        if not self._run(source, None, status, outputs, scale=scale):
            self._fallback.decode(source, outputs, scale, status)

    def _run(
        self,
        source: Messages | None,
        target: Messages | None,
        status: Status,
        tensors: Sequence[Tensor] = (),
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> bool:
        """Launches a phase's kernels. If it cannot, it returns False and has changed nothing."""
        if not self._has_kernels:
            return False
        device, new = self._device, status.flags.new_empty
        reads, source_bytes = source or (None, new(0, dtype=torch.uint8))
        writes, target_bytes = target or (None, new(0, dtype=torch.uint8))
        key = (reads, writes, *(tensor.dtype for tensor in tensors))
        if key not in self._launches:
            self._launches[key] = self._plan(reads, writes, tensors)
        launches = self._launches[key]

        addresses = launches[0].table  # a placeholder, which is not read if there is no tensor
        if tensors:
            addresses = self._upload([tensor.data_ptr() for tensor in tensors])
        received, sent = (len(frame.messages) if frame else 0 for frame in (reads, writes))
        seen = new(received * HEADER_BYTES // 4)
        held = new(0, dtype=torch.float32) if residual is None else residual
        buffers = source_bytes, target_bytes, held, status.flags, seen
        counts = received, sent, reads.copies if reads else 1, status.signed_step
        calls = [
            ((table, addresses, headers, finished, *buffers, *counts, decay, float(scale)), fixed)
            for fixed, decay, table, headers, finished in launches
        ]
        if not all(_compiles(device, "chunks.sum_chunks", call, **fixed) for call, fixed in calls):
            return False
        for launch, (call, fixed) in zip(launches, calls, strict=True):
            device.follow(device.stream(), (launch.table, launch.headers, launch.finished))
            device.launch("chunks.sum_chunks", len(launch.table), *call, **fixed)
        if reads is not None:
            status.evidence.append((reads, seen.view(torch.uint8), reads.size))
        return True

    def _plan(
        self, reads: Frame | None, writes: Frame | None, tensors: Sequence[Tensor]
    ) -> list[_Launch]:
        rows = {} if reads is writes else self._rows(reads, writes, tensors)
        riders = _seat_riders(rows)
        sides = _side(reads), _side(writes)
        if not rows:  # one empty chunk, so that the kernel still handles the headers
            rows = {Kind("float32"): [np.zeros((1, 9), np.int64)]}
            sides = "dense", "dense"
        headers = [
            (start, *np.frombuffer(header.pack(), "<u4").tolist())
            for frame in (reads, writes)
            if frame is not None
            for start, header in zip(frame.starts, frame.headers, strict=True)
        ]
        return [
            _Launch(
                constants_for(kind, *sides, riders.get(kind)),
                float(kind.decay),
                *map(self._upload, (np.concatenate(table), headers or [(0,)], [0])),
            )
            for kind, table in rows.items()
        ]

    def _rows(
        self, reads: Frame | None, writes: Frame | None, tensors: Sequence[Tensor]
    ) -> dict[Kind, list[Rows]]:
        span = writes or reads
        assert span is not None
        sources, targets = self._places(reads), self._places(writes)
        rows: dict[Kind, list[Rows]] = defaultdict(list)
        done = held = 0
        for index, starts, counts in self._stretches(span):
            segment = self._layout.segments[index]
            spec = segment.spec
            own = slice(done, done := done + len(starts))
            keeps = spec.kept(counts) if isinstance(spec, TopK) else 0  # type: ignore[arg-type]
            source, stride = sources[:, own] if reads else (0, 0)
            target = targets[0, own] if writes else 0
            places = held + starts - starts[0], source, stride, target
            columns = np.broadcast_arrays(index, starts, counts, keeps, *places, 0)
            dtype = str(tensors[index].dtype).removeprefix("torch.") if tensors else "float32"
            kind = Kind(dtype)
            if not spec.lossless and "payload" in (_side(reads), _side(writes)):
                kind = Kind(dtype, spec.method, vars(spec).get("bits", 0), segment.decay)
                held += int(counts.sum()) * (writes is not None)
            rows[kind].append(np.stack(columns, axis=1).astype(np.int64))
        return rows

    def _places(self, frame: Frame | None) -> Rows:
        """Returns the offset of each chunk's first payload, and the stride to its next copy."""
        places = [np.zeros((2, 0), np.int64)]
        for part in frame.parts if frame else ():
            offset = part.start
            for index, start, stop, _ in self._layout.stretches(part.chunks):
                spec: ChunkSpec = self._layout.segments[index].spec
                size = (lambda count: 4 * count) if frame and frame.dense else spec.payload_bytes
                last, rest = divmod(stop - start - 1, CHUNK_VALUES)
                offsets = offset + size(CHUNK_VALUES) * np.arange(last + 1)
                places.append(np.stack(np.broadcast_arrays(offsets, part.stride)))
                offset = int(offsets[-1]) + size(rest + 1)
        return np.concatenate(places, axis=1)

    def _stretches(self, frame: Frame) -> Iterator[tuple[int, Rows, Rows]]:
        """Yields each stretch's segment, and the starts and lengths of its chunks."""
        for part in frame.parts:
            for index, start, stop, _ in self._layout.stretches(part.chunks):
                starts = np.arange(start, stop, CHUNK_VALUES)
                yield index, starts, np.minimum(stop - starts, CHUNK_VALUES)

    def _upload(self, numbers: Any) -> Tensor:
        return self._device.upload(torch.from_numpy(np.asarray(numbers, np.int64)))
