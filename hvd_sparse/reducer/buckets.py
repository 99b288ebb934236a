"""Fits a plan's buckets to the methods in force, the device and the link."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from hvd_sparse.allreduce.splits import Entry
from hvd_sparse.codecs.lowrank import LowRank
from hvd_sparse.devices import device_of
from hvd_sparse.reducer.link import Link
from hvd_sparse.transport.base import Transport

LOWRANK_BUCKET_VALUES = 2**23
LOWRANK_DEVICE_BUCKET_VALUES = 2**28
SERIAL_BUCKET_VALUES = 2**26  # bounds the memory of a node's dense sum
Entries = list[Entry]


def join(
    buckets: list[Entries], templates: Mapping[str, Tensor], link: Link | None
) -> list[Entries]:
    """Merges adjacent buckets where a separate one would cost more than its overlap gains."""

    def device(bucket: Entries) -> torch.device:
        return templates[bucket[0].name].device

    def saves_calls(first: Entries, second: Entries) -> bool:
        """Whether to merge `lowrank` buckets: a shape costs dozens of calls, but few bytes."""
        is_low_rank = all(any(isinstance(e.spec, LowRank) for e in b) for b in (first, second))
        is_async = device_of(device(first)).is_async
        most = LOWRANK_DEVICE_BUCKET_VALUES if is_async else LOWRANK_BUCKET_VALUES
        return is_low_rank and _values(first + second) <= most

    def saves_round_trips(first: Entries, second: Entries) -> bool:
        if link is None or not link.is_serial or _values(first + second) > SERIAL_BUCKET_VALUES:
            return False
        return min(map(_bytes, (first, second))) / link.bytes_per_s < link.phase_s

    reasons: Sequence[Callable[[Entries, Entries], bool]] = (saves_calls, saves_round_trips)
    joined = buckets[:1]
    for bucket in buckets[1:]:
        if device(bucket) == device(joined[-1]) and any(why(joined[-1], bucket) for why in reasons):
            joined[-1] = joined[-1] + bucket
        else:
            joined.append(bucket)
    return joined


def count_without_owners(buckets: Sequence[Entries], nodes: int, link: Link | None) -> int:
    """Returns how many of the last buckets go from every node to every other, to save a phase.

    Each node then sends its payload nodes - 1 times, and not twice. Only the last buckets gain,
    since the backward pass hides the others' phases.
    """
    if link is None:
        return 0
    extra_s = 0.0
    for count, bucket in enumerate(reversed(buckets)):
        extra_s += _bytes(bucket) * (nodes - 1) * (nodes - 2) / nodes / link.bytes_per_s
        if extra_s > link.phase_s:
            return count
    return len(buckets)


def sum_in_place(
    buckets: Sequence[Entries], templates: Mapping[str, Tensor], transport: Transport
) -> bool:
    """Whether NCCL can sum all these buckets in place: see allreduce/dense.py."""
    return all(
        spec.lossless
        and values > 0
        and transport.sums(templates[name].dtype)
        and device_of(templates[name].device).is_async
        for bucket in buckets
        for name, values, spec in bucket
    )


def _values(bucket: Entries) -> int:
    return sum(entry.values for entry in bucket)


def _bytes(bucket: Entries) -> float:
    return sum(4 * entry.values * entry.spec.byte_share for entry in bucket)
