"""The Python schedule's arithmetic, in torch: the counterpart of csrc/op/coder.cc."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from hvd_sparse.allreduce.layout import Layout, Stretch
from hvd_sparse.allreduce.wire import Frame, FramingCoder, Messages, Part, Status
from hvd_sparse.codecs import CHUNK_VALUES, ChunkSpec, Place


def _as_chunks(values: Tensor) -> list[Tensor]:
    """Returns up to two views with a chunk in each row: the whole chunks, then a short one."""
    whole = len(values) - len(values) % CHUNK_VALUES
    views = [values[:whole].view(-1, CHUNK_VALUES), values[whole:].unsqueeze(0)]
    return [view for view in views if view.numel()]


class _Sums:
    """The float32 sums of a range of chunks. Lossy chunks are summed in the residual, if any."""

    def __init__(
        self, layout: Layout, chunks: range, status: Status, residual: Tensor | None = None
    ) -> None:
        self._layout = layout
        self._status = status
        device = status.flags.device
        self._momenta: dict[int, Tensor] = {}  # the parts that `add_tensors` added, by segment
        self._stretches = list(layout.stretches(chunks))
        self._sums = []
        for index, start, stop, held in self._stretches:
            if residual is None or held is None:
                self._sums.append(torch.zeros(stop - start, dtype=torch.float32, device=device))
            else:
                self._sums.append(residual[held].mul_(layout.segments[index].decay))

    def add_tensors(self, inputs: Sequence[Tensor], momenta: Mapping[int, Tensor]) -> None:
        """Adds the inputs to the sums, through the masked momentum of a segment that has one."""
        views = self._views(inputs)
        for (index, start, stop, _), sums in zip(self._stretches, self._sums, strict=True):
            values = next(views).to(torch.float32)
            if index in momenta:
                factor = self._layout.segments[index].spec.masked_momentum
                values = self._momenta[index] = momenta[index][start:stop].mul_(factor).add_(values)
            sums += values

    def add_dense(self, payload: Tensor) -> None:
        for sums in self._sums:
            sums += payload[: sums.nbytes].clone().view(torch.float32)  # the copy aligns it
            payload = payload[sums.nbytes :]

    def add_encoded(self, payload: Tensor) -> None:
        for stretch, sums in zip(self._stretches, self._sums, strict=True):
            for spec, rows, place in self._rows(stretch, sums, sender=0):
                size = len(rows) * spec.payload_bytes(rows.shape[1])
                spec.decode_add(payload[:size].view(len(rows), -1), rows, place)
                payload = payload[size:]

    def write_dense(self, payload: Tensor) -> None:
        for sums in self._sums:
            self._note_overflow(sums)
            payload[: sums.nbytes].copy_(sums.view(torch.uint8))
            payload = payload[sums.nbytes :]

    def write_encoded(self, payload: Tensor, sender: int) -> None:
        for stretch, sums in zip(self._stretches, self._sums, strict=True):
            momenta = _as_chunks(self._momenta.get(stretch.segment, sums[:0]))
            for spec, rows, place in self._rows(stretch, sums, sender):
                overflows = self._note_overflow(rows)
                if spec.lossless:
                    encoded = spec.encode(rows, place)
                else:
                    left = rows.masked_fill(overflows, 0.0)
                    encoded = spec.encode(left, place)
                    torch.where(overflows, rows, left, out=rows)
                if momenta:
                    spec.clear_sent(encoded, momenta.pop(0))
                payload[: encoded.numel()].copy_(encoded.reshape(-1))
                payload = payload[encoded.numel() :]

    def write_tensors(self, outputs: Sequence[Tensor], scale: float) -> None:
        for sums, output in zip(self._sums, self._views(outputs), strict=True):
            self._note_overflow(output.copy_(sums.mul_(scale)))

    def _note_overflow(self, values: Tensor) -> Tensor:
        """Returns which rows hold inf or NaN, and flags the status if any does."""
        overflows = ~values.abs().amax(-1, keepdim=True).isfinite()
        self._status.overflow.bitwise_or_(overflows.any())
        return overflows

    def _rows(
        self, stretch: Stretch, sums: Tensor, sender: int
    ) -> Iterator[tuple[ChunkSpec, Tensor, Place]]:
        segment = self._layout.segments[stretch.segment]
        chunk = segment.first_chunk + stretch.start // CHUNK_VALUES
        for rows in _as_chunks(sums):
            yield segment.spec, rows, Place(self._status.step, chunk, sender)
            chunk += len(rows)

    def _views(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        return (tensors[index].view(-1)[start:stop] for index, start, stop, _ in self._stretches)


class TorchCoder(FramingCoder):
    """A `Coder` in plain torch, for any device and method, and the reference for the others."""

    def __init__(self, layout: Layout, momenta: Mapping[int, Tensor]) -> None:
        self._layout = layout
        self._momenta = momenta

    def _encode(
        self, inputs: Sequence[Tensor], residual: Tensor, target: Messages, status: Status
    ) -> None:
        frame, buffer = target
        for part, sums in self._begin(frame, residual, status):
            sums.add_tensors(inputs, self._momenta)
            if frame.dense:
                sums.write_dense(part.payload(buffer))
            else:
                sums.write_encoded(part.payload(buffer), frame.sender)

    def _recode(self, source: Messages, residual: Tensor, target: Messages, status: Status) -> None:
        frame, received = source
        next_frame, buffer = target
        (whole,) = frame.parts
        for part, sums in self._begin(next_frame, residual, status):
            before = range(whole.chunks.start, part.chunks.start)
            for copy in range(frame.copies):
                payload = whole.payload(received, copy)
                if frame.dense:
                    sums.add_dense(payload[4 * self._layout.values(before) :])
                else:
                    sums.add_encoded(payload[self._layout.payload_bytes(before) :])
            sums.write_encoded(part.payload(buffer), next_frame.sender)

    def _decode(
        self, source: Messages, outputs: Sequence[Tensor], scale: float, status: Status
    ) -> None:
        frame, received = source
        for part in frame.parts:
            sums = _Sums(self._layout, part.chunks, status)
            for copy in range(frame.copies):
                sums.add_encoded(part.payload(received, copy))
            sums.write_tensors(outputs, scale)

    def _begin(
        self, target: Frame, residual: Tensor, status: Status
    ) -> Iterator[tuple[Part, _Sums]]:
        for part in target.parts:
            yield part, _Sums(self._layout, part.chunks, status, None if target.dense else residual)
            residual = residual[self._layout.residual_values(part.chunks) :]
