"""How a bucket's tensors are cut into chunks."""

import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from hvd_sparse.codecs import CHUNK_VALUES, ChunkSpec
from hvd_sparse.codecs.packing import ceil_div


class Segment(NamedTuple):
    """The values of one tensor. No chunk spans two segments."""

    values: int
    spec: ChunkSpec
    first_chunk: int = 0  # its first chunk's number for random draws: see `Place`

    @property
    def decay(self) -> float:
        return 1.0 if self.spec.decay is None else self.spec.decay

    def payload_bytes(self, values: int) -> int:
        """Returns the encoded size of its first `values` values."""
        whole, rest = divmod(values, CHUNK_VALUES)
        last = self.spec.payload_bytes(rest) if rest else 0
        return whole * self.spec.payload_bytes(CHUNK_VALUES) + last


class Stretch(NamedTuple):
    """Consecutive values of one segment."""

    segment: int
    start: int
    stop: int
    residual: slice | None  # its place in the residual of the chunks asked for; None if lossless


class Layout:
    """Numbers the chunks of a bucket's segments, and gives the sizes of ranges of them."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        wire_fields = [(segment.values, segment.spec.wire_name) for segment in segments]
        self.fingerprint = zlib.crc32(repr(wire_fields).encode())
        counts = (ceil_div(segment.values, CHUNK_VALUES) for segment in segments)
        self._first_chunks = list(accumulate(counts, initial=0))
        sizes = (segment.payload_bytes(segment.values) for segment in segments)
        self._first_bytes = list(accumulate(sizes, initial=0))
        self.chunks = range(self._first_chunks[-1])

    def payload_bytes(self, chunks: range) -> int:
        return self._bytes_before(chunks.stop) - self._bytes_before(chunks.start)

    def values(self, chunks: range) -> int:
        return sum(stop - start for _, start, stop, _ in self.stretches(chunks))

    def residual_values(self, chunks: range) -> int:
        return sum(stop - start for _, start, stop, residual in self.stretches(chunks) if residual)

    def stretches(self, chunks: range) -> Iterator[Stretch]:
        held = 0
        for index in range(self._segment_of(chunks.start), len(self.segments)):
            first = self._first_chunks[index]
            segment = self.segments[index]
            if first >= chunks.stop:
                return
            start = max(chunks.start - first, 0) * CHUNK_VALUES
            stop = min((chunks.stop - first) * CHUNK_VALUES, segment.values)
            if start >= stop:
                continue
            if segment.spec.lossless:
                yield Stretch(index, start, stop, None)
            else:
                yield Stretch(index, start, stop, slice(held, held + stop - start))
                held += stop - start

    def cut(self, parts: int) -> list[range]:
        """Cuts the chunks into ranges whose payloads are about equally large."""
        total = self._first_bytes[-1]
        bounds = [
            bisect_left(self.chunks, total * part // parts, key=self._bytes_before)
            for part in range(parts)
        ]
        return [range(*pair) for pair in pairwise([*bounds, len(self.chunks)])]

    def _segment_of(self, chunk: int) -> int:
        return bisect_right(self._first_chunks, chunk) - 1

    def _bytes_before(self, chunk: int) -> int:
        index = self._segment_of(chunk)
        if index == len(self.segments):
            return self._first_bytes[-1]
        values = (chunk - self._first_chunks[index]) * CHUNK_VALUES
        return self._first_bytes[index] + self.segments[index].payload_bytes(values)
