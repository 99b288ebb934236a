"""Chooses the `Bucket` subclass that the entries' methods need."""

from collections.abc import Sequence

import torch

from hvd_sparse.allreduce.bucket import Bucket
from hvd_sparse.allreduce.chunked import ChunkedBucket
from hvd_sparse.allreduce.lowrank import LowRankBucket
from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.allreduce.splits import Entry
from hvd_sparse.codecs.lowrank import LowRank
from hvd_sparse.transport.base import Transport


def make_bucket(
    transport: Transport,
    name: str,
    entries: Sequence[Entry],
    shapes: Sequence[Sequence[int]],
    nodes: Nodes,
    device: torch.device,
    skips_owners: bool = False,
) -> Bucket:
    """Builds a bucket. With `skips_owners`, each node sends to every other, which saves a phase."""
    if any(isinstance(entry.spec, LowRank) for entry in entries):
        return LowRankBucket(transport, name, entries, shapes, nodes, device, skips_owners)
    return ChunkedBucket(transport, name, entries, nodes, device, skips_owners=skips_owners)
