"""`Residuals`: owns a rank's error-feedback state, and moves it when the buckets are rebuilt."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from hvd_sparse.allreduce.bucket import Bucket
from hvd_sparse.allreduce.feedback import (
    CARRIED_OVER,
    UNSENT_ROLES,
    Feedback,
    Piece,
    add_up,
    merged,
    with_roles,
    without_basis,
)
from hvd_sparse.allreduce.triton_coder import scaler_on
from hvd_sparse.devices import device_of


class Residuals:
    """Holds what a rank has not yet sent, and its methods' state.

    That state is stored inside the buckets that use it, or here while there are no buckets. No
    other class clears it, carries it over to other buckets, or hands it out to be saved.
    """

    def __init__(self) -> None:
        self.buckets: list[Bucket] = []
        self._stored: Feedback = {}
        self._scalers: dict[object, dict[torch.device, Callable[[Tensor], None]]] = {}

    def pieces(self) -> Feedback:
        """Returns views of all the state. A bucket in flight may be writing to them."""
        return merged(self._stored, *(bucket.state_dict() for bucket in self.buckets))

    def replace(self, feedback: Feedback) -> None:
        """Drops the buckets, even if in flight, and stores `feedback` for the next ones."""
        self.buckets = []
        self._stored = feedback
        self._scalers = {}

    def move_into(self, build: Callable[[], list[Bucket]]) -> None:
        """Carries everything over to new buckets. If they cannot be built, nothing is lost.

        The state of a tensor that none of them holds is dropped, so it cannot be delivered later.
        """
        self.replace(self.pieces())
        buckets = build()
        for bucket in buckets:
            bucket.load_state_dict(self._stored)
        self.buckets = buckets
        self._stored = {}

    def add(self, values: Mapping[str, Tensor]) -> None:
        """Adds to the residuals values that were delivered, but that the caller could not use."""
        feedback = {
            name: [Piece(CARRIED_OVER, 0, tensor.to(torch.float32, copy=True).reshape(-1))]
            for name, tensor in values.items()
        }
        self.add_state(feedback)

    def add_state(self, feedback: Feedback) -> None:
        """Adds pieces of any layout, which the caller must not use again."""
        if feedback:
            self._scalers = {}
        if not self.buckets:
            self._stored = merged(self._stored, feedback)
        for bucket in self.buckets:
            if not feedback.keys().isdisjoint(bucket.names):
                bucket.add_state(feedback)

    def clear(self) -> None:
        self._stored = {}
        for bucket in self.buckets:
            bucket.clear()

    def scale(self, factors: Mapping[str, float]) -> None:
        """Scales each named tensor's residuals and momentum by its factor, but not its basis."""
        if changed := {name: factor for name, factor in factors.items() if factor != 1}:
            for name, pieces in without_basis(self.pieces()).items():
                for piece in pieces if name in changed else ():
                    piece.values.mul_(changed[name])

    def scale_on_device(self, factors: Tensor, names: tuple[str, ...] | None) -> None:
        """Scales without waiting for a GPU, by a factor for each name or by one for all."""
        if (scalers := self._scalers.get(names)) is None:
            held = without_basis(self.pieces())
            places = (
                dict.fromkeys(held, 0) if names is None else {n: i for i, n in enumerate(names)}
            )
            by_device = defaultdict(list)
            for name in held.keys() & places:
                for piece in held[name]:
                    by_device[piece.values.device].append((piece.values, places[name]))
            scalers = {where: scaler_on(device_of(where), own) for where, own in by_device.items()}
            if self.buckets and not with_roles(held, CARRIED_OVER):  # other pieces never move
                self._scalers[names] = scalers
        for where, scale in scalers.items():
            scale(factors.view(-1).to(where))

    def add_unsent_to(self, names: Iterable[str], target: Callable[[str], Tensor]) -> None:
        unsent = with_roles(self.pieces(), *UNSENT_ROLES)
        for name in unsent.keys() & names:
            tensor = target(name)
            tensor.add_(add_up(unsent[name], tensor.numel(), tensor.device).view(tensor.shape))
