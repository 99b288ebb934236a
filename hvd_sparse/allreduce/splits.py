"""Cuts a bucket's tensors into splits, each of which is small enough for one collective."""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hvd_sparse._native import MAX_RANKS
from hvd_sparse.allreduce.layout import Layout, Segment
from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.codecs import CHUNK_VALUES, ChunkSpec, Spec
from hvd_sparse.codecs.packing import ceil_div

MAX_TENSOR_VALUES = 2**35
# Horovod counts a collective's bytes in an int32, so longer lists and tensors are split.
MAX_BUCKET_VALUES = 2**25


class Entry(NamedTuple):
    """One tensor of a bucket."""

    name: str
    values: int
    spec: Spec


class Window(NamedTuple):
    """The part of an entry that one split holds."""

    entry: int
    start: int
    stop: int


def check_limits(name: str, values: int, ranks: int) -> None:
    if values > MAX_TENSOR_VALUES:
        raise ValueError(
            f"{name} has {values:,} values, and the limit is {MAX_TENSOR_VALUES:,}. Split it."
        )
    if ranks > MAX_RANKS:
        raise ValueError(f"{ranks:,} ranks are over the limit of {MAX_RANKS:,}. Use process sets.")


def windows_of(entries: Sequence[Entry], nodes: Nodes) -> Iterator[list[Window]]:
    """Yields the windows of each split."""
    # A sender receives a slice from each rank of its node, so unequal nodes need smaller splits.
    served = ceil_div(max(map(len, nodes)), min(map(len, nodes)))
    most = max(MAX_BUCKET_VALUES // served // CHUNK_VALUES, 1) * CHUNK_VALUES
    windows: list[Window] = []
    held = 0
    for index, entry in enumerate(entries):
        for start in range(0, max(entry.values, 1), most):
            stop = min(start + most, entry.values)
            if held + stop - start > most:
                yield windows
                windows = []
                held = 0
            windows.append(Window(index, start, stop))
            held += stop - start
    yield windows


def layout_of(entries: Sequence[Entry], windows: Sequence[Window]) -> Layout:
    return Layout([_segment_of(entries[window.entry], window) for window in windows])


def _segment_of(entry: Entry, window: Window) -> Segment:
    if not isinstance(entry.spec, ChunkSpec):
        raise TypeError(f"{entry.spec} has no kernels for chunks, so {entry.name} cannot use it.")
    first_chunk = zlib.crc32(ascii(entry.name).encode()) + window.start // CHUNK_VALUES
    return Segment(window.stop - window.start, entry.spec, first_chunk)
