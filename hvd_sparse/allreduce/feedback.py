"""The error-feedback state that a rank keeps between steps: residuals, and its methods' state."""

import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The roles of a `Piece`. Saved files use these strings. The first three are the residuals, whose
# sum over all ranks is the part of the gradients that has not been delivered.
SENDER = "carrier"  # what a rank left out when it encoded its input
OWNER = "owner"  # what it left out when it encoded the sum of its shard
CARRIED_OVER = "loose"  # taken over from another layout, and added to the next input
UNSENT_ROLES = (SENDER, OWNER, CARRIED_OVER)
# The next two are a method's own state, which is never delivered.
MOMENTUM = "momentum"  # each rank's own; a change of layout keeps its sum over the ranks
BASIS = "basis"  # `lowrank`'s, of any length; `start` is only a label that tells several apart
# With staleness=1, the reduced gradient that the next step will apply. It may hold inf or NaN.
STALE = "stale"
SHARED_ROLES = (BASIS, STALE)  # identical on all ranks
METHOD_ROLES = (*UNSENT_ROLES, MOMENTUM, BASIS)
ROLES = (*METHOD_ROLES, STALE)


class Piece(NamedTuple):
    """Consecutive values of one tensor's residual, or of its method's state."""

    role: str
    start: int  # in the flattened tensor
    values: Tensor  # float32, and one-dimensional

    @property
    def is_unsent(self) -> bool:
        return self.role in UNSENT_ROLES

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.values))


Feedback = dict[str, list[Piece]]  # by the tensor's name


def with_roles(feedback: Feedback, *roles: str) -> Feedback:
    """Returns the pieces that have these roles, without the tensors that have none."""
    return {
        name: chosen
        for name, pieces in feedback.items()
        if (chosen := [piece for piece in pieces if piece.role in roles])
    }


def merged(*feedbacks: Feedback) -> Feedback:
    whole: Feedback = {}
    for feedback in feedbacks:
        for name, pieces in feedback.items():
            whole.setdefault(name, []).extend(pieces)
    return whole


def without_basis(feedback: Feedback) -> Feedback:
    return with_roles(feedback, *UNSENT_ROLES, MOMENTUM)


def shared_checksum(feedback: Feedback) -> int:
    """Returns a checksum of the shared pieces, which the ranks may keep only if theirs match."""
    checksum = 0
    for _, pieces in sorted(with_roles(feedback, *SHARED_ROLES).items()):
        for piece in sorted(pieces, key=lambda piece: (piece.role, piece.start)):
            checksum = zlib.crc32(piece.values.numpy(force=True).tobytes(), checksum)
    return checksum


def add_up(
    pieces: Iterable[Piece], values: int, device: torch.device, roles: Sequence[str] = UNSENT_ROLES
) -> Tensor:
    total = torch.zeros(values, dtype=torch.float32, device=device)
    for piece in pieces:
        if piece.role in roles:
            total[piece.span] += piece.values.to(device)
    return total


def take_over(homes: Sequence[Piece], pieces: Iterable[Piece]) -> list[Piece]:
    """Adds one tensor's pieces into `homes`, which are views. Returns the pieces that fit none."""
    places = {(home.role, home.start, len(home.values)): home.values for home in homes}
    momentum = next((home.values for home in homes if home.role == MOMENTUM), None)
    strays = []
    for piece in pieces:
        place = places.get((piece.role, piece.start, len(piece.values)))
        if piece.role == MOMENTUM and momentum is not None:  # `momentum` spans the whole tensor
            overlap = momentum[piece.span]
            overlap += piece.values[: len(overlap)].to(overlap.device)
        elif place is None:
            strays.append(piece)
        elif piece.role == BASIS:
            place.copy_(piece.values)
        else:
            place += piece.values.to(place.device)
    return strays
