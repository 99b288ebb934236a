"""Reads the saved error-feedback state of a sharded model into shards of another size."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hvd_sparse.allreduce.feedback import (
    CARRIED_OVER,
    MOMENTUM,
    STALE,
    UNSENT_ROLES,
    Feedback,
    Piece,
    add_up,
)
from hvd_sparse.checkpoint import feedback_files as files
from hvd_sparse.checkpoint.feedback_files import Index, RankState
from hvd_sparse.devices import HOST

# For each role in a new shard, the saved roles that are summed into it. A low-rank basis is
# dropped, since it fits only the shard that saved it.
_SOURCES = {CARRIED_OVER: UNSENT_ROLES, MOMENTUM: (MOMENTUM,), STALE: (STALE,)}


class Box(NamedTuple):
    """The part of a tensor that a shard holds."""

    offsets: Sequence[int]
    shape: Sequence[int]

    def slices_shared_with(self, other: "Box") -> tuple[slice, ...] | None:
        """Returns the overlap in this box's own indices, or None if there is none."""
        slices = []
        for start, length, other_start, other_length in zip(*self, *other, strict=True):
            first, stop = max(start, other_start), min(start + length, other_start + other_length)
            if first >= stop:
                return None
            slices.append(slice(first - start, stop - start))
        return tuple(slices)


def read_rank(root: Path, first: Index, rank: int, boxes: Mapping[str, Box]) -> RankState:
    """Returns the state that the saved replica `rank` held in `boxes`, keyed by saved names."""
    sums: dict[tuple[str, str], Tensor] = {}
    taken: set[tuple[str, str]] = set()
    optimizer_steps = {}
    for number in range(math.prod(first.mesh)):
        folder = files.shard_folder(root, number)
        index = files.read_index(folder / first.save)
        saved = {name: Box(index.places[name][0], index.shapes[name]) for name in boxes}
        # Tensor parallelism repeats some weights in several shards.
        wanted = {
            name: box
            for name, box in saved.items()
            if box.slices_shared_with(boxes[name]) is not None and (name, repr(box)) not in taken
        }
        taken.update((name, repr(box)) for name, box in wanted.items())
        if wanted:
            state = files.read_rank(folder, index, rank, with_own=False)
            optimizer_steps.update(state.optimizer_steps)
            for name in wanted.keys() & state.feedback.keys():
                _add_overlap(sums, name, state.feedback[name], wanted[name], boxes[name])
    feedback: Feedback = {}
    for (name, role), values in sums.items():
        feedback.setdefault(name, []).append(Piece(role, 0, values.view(-1)))
    return RankState(feedback, None, optimizer_steps)


def _add_overlap(
    sums: dict[tuple[str, str], Tensor], name: str, pieces: Collection[Piece], old: Box, new: Box
) -> None:
    for role, sources in _SOURCES.items():
        if any(piece.role in sources for piece in pieces):
            values = add_up(pieces, math.prod(old.shape), HOST.where, sources).view(list(old.shape))
            if (name, role) not in sums:
                sums[name, role] = torch.zeros(list(new.shape), dtype=torch.float32, device="cpu")
            sums[name, role][new.slices_shared_with(old)] += values[old.slices_shared_with(new)]
