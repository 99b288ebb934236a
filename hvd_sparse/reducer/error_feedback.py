"""`ErrorFeedback`: the residuals and the deferred result that a reducer keeps between steps."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from hvd_sparse.allreduce.bucket import Bucket
from hvd_sparse.allreduce.feedback import (
    BASIS,
    METHOD_ROLES,
    MOMENTUM,
    STALE,
    Feedback,
    Piece,
    merged,
    shared_checksum,
    with_roles,
    without_basis,
)
from hvd_sparse.allreduce.residuals import Residuals
from hvd_sparse.devices import Reading, device_of
from hvd_sparse.reducer.deferred import DeferredResult
from hvd_sparse.reducer.metrics import Meter
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.transport.work import shielded

# A change gets its `ErrorFeedback` as an argument. A closure over it would make a reference cycle,
# and a dropped reducer would not be freed at once.
_Change = Callable[["ErrorFeedback"], None]


class ErrorFeedback:
    """Changes the residuals and the deferred result together.

    A deferred step's buckets go on writing to both while the caller does other things. So a change
    that is asked for meanwhile is postponed until `settle`.

    It can also hold a backup of each tensor's state from before the steps that are not committed
    yet. `rollback` restores that, and clears the state of a tensor that has none.
    """

    def __init__(self, meter: Meter) -> None:
        self.residuals = Residuals()
        self.deferred = DeferredResult(meter)
        self._postponed: list[_Change] = []
        self._residual_backups: Feedback = {}
        self._deferred_backups: Feedback = {}

    @property
    def has_backups(self) -> bool:
        return bool(self._residual_backups)

    def back_up_residuals(self, bucket: Bucket) -> None:
        """Copies a bucket's state just before its launch. A tensor's earlier backup is kept."""
        state = without_basis(bucket.state_dict())
        for name in bucket.names:
            if name not in self._residual_backups:
                pieces = state.get(name, ())
                self._residual_backups[name] = [p._replace(values=p.values.clone()) for p in pieces]

    def back_up_deferred(self, names: Collection[str]) -> None:
        """Backs up the deferred result. It needs no copy, since `take` must follow at once."""
        state = self.deferred.state_dict()
        for name in names:
            self._deferred_backups.setdefault(name, state.get(name, []))

    def commit(self, except_for: Collection[str]) -> None:
        for backups in (self._residual_backups, self._deferred_backups):
            for name in backups.keys() - except_for:
                del backups[name]

    def rollback(self, names: Collection[str]) -> None:
        backups = (self._residual_backups, self._deferred_backups)
        residuals, late = ({n: held.pop(n, []) for n in names} for held in backups)

        def change(own: ErrorFeedback) -> None:
            own.residuals.scale(dict.fromkeys(residuals, 0.0))
            own.residuals.add_state({name: pieces for name, pieces in residuals.items() if pieces})
            own.deferred.load_state_dict(own.deferred.state_dict() | late)

        self._when_at_rest(change)

    def void_backups(self) -> None:
        """Makes a rollback of the steps so far clear the state, and restore nothing."""
        for backups in (self._residual_backups, self._deferred_backups):
            backups.update({name: [] for name in backups})

    def settle(self, *, skips_overflow: bool) -> None:
        """Waits for the deferred buckets, and then makes the postponed changes."""
        is_finite = self.deferred.wait(skips_overflow=skips_overflow)
        if skips_overflow and not is_finite:
            self.residuals.clear()
        while self._postponed:
            self._postponed.pop(0)(self)

    def drop_deferred(self) -> None:
        self.deferred.load_state_dict({})
        self._postponed, self._deferred_backups = [], {}

    def clear(self) -> None:
        self.commit(except_for=())

        def change(own: ErrorFeedback) -> None:
            own.deferred.load_state_dict({})
            own.residuals.clear()

        self._when_at_rest(change)

    def add_residuals(self, values: Mapping[str, Tensor]) -> None:
        copies = _flat_copies(values) if self.deferred.is_in_flight else values
        self._when_at_rest(lambda own: own.residuals.add(copies))

    def add_deferred(self, values: Mapping[str, Tensor]) -> None:
        copies = _flat_copies(values)

        def change(own: ErrorFeedback) -> None:
            state = own.deferred.state_dict()
            for name, copy in copies.items():
                for piece in state.get(name, ()):
                    copy.add_(piece.values)
                state[name] = [Piece(STALE, 0, copy)]
            own.deferred.load_state_dict(state)

        self._when_at_rest(change)

    def scale(self, factors: Tensor, names: tuple[str, ...] | None) -> None:
        """Scales the state by a factor for each name, or one for all, with no wait for a GPU."""
        device = device_of(factors.device)
        with shielded():
            backups = merged(self._residual_backups, self._deferred_backups)
            for pieces in backups.values() if names is None else ():
                for piece in pieces:
                    piece.values.mul_(factors.view(()).to(piece.values.device))
            if device.is_async and not self.deferred.exists:
                self.residuals.scale_on_device(factors, names)
            else:
                reading = device.read(factors)
                self._when_at_rest(lambda own: _scale_at_rest(own, reading, names))

    def pay_out(self, tensors: Tensors) -> None:
        """Adds all that is unsent or deferred to the tensors, and keeps the methods' own state."""
        self.residuals.add_unsent_to(tensors.templates, tensors.dense)
        self.residuals.replace(with_roles(self.residuals.pieces(), MOMENTUM, BASIS))
        self.deferred.deliver(self.deferred.take(tensors.templates), tensors, ())

    def shared_checksum(self) -> int:
        """Returns a checksum of the state that must be alike on all ranks."""
        return shared_checksum(merged(self.residuals.pieces(), self.deferred.state_dict()))

    def deferred_checksum(self) -> int | None:
        with shielded():
            held = self.deferred.state_dict()
        return shared_checksum(held) if held else None

    def state_dict(self, *, is_undecided: bool) -> Feedback:
        """Returns views of the state as a rollback would leave it. Nothing may be in flight.

        A tensor with no backup counts as committed, unless the whole result `is_undecided`.
        """
        if is_undecided and not self.has_backups:
            return {}
        with shielded():
            residuals, late = self.residuals.pieces(), self.deferred.state_dict()
        if self.has_backups:
            basis = with_roles(residuals, BASIS)
            residuals = merged(without_basis(residuals) | self._residual_backups, basis)
        state = merged(residuals, late | self._deferred_backups)
        return {name: pieces for name, pieces in state.items() if pieces}

    def load_state_dict(self, feedback: Feedback) -> None:
        """Replaces the state and drops the buckets. Any in flight complete with no effect."""
        with shielded():
            self.residuals.replace(with_roles(feedback, *METHOD_ROLES))
            self.deferred.load_state_dict(feedback)
            self._postponed = []
            self.commit(except_for=())

    def _when_at_rest(self, change: _Change) -> None:
        if self.deferred.is_in_flight:
            self._postponed.append(change)
        else:
            with shielded():
                change(self)


def _scale_at_rest(own: ErrorFeedback, reading: Reading, names: tuple[str, ...] | None) -> None:
    factors = reading.value().view(-1).tolist()
    if all(factor == 1 for factor in factors):
        return
    if names is not None:
        # A deferred result must stay identical on all ranks, and only a factor of zero is sure to
        # keep it so. The caller applies any other factor itself, when it gets that result.
        own.residuals.scale(by_name := dict(zip(names, factors, strict=True)))
        if 0 in factors:
            held = own.deferred.state_dict()
            own.deferred.load_state_dict({n: held[n] for n in held if by_name.get(n) != 0})
        return
    own.residuals.scale(dict.fromkeys(own.residuals.pieces(), factors[0]))
    for (piece,) in own.deferred.state_dict().values():
        piece.values.mul_(factors[0])


def _flat_copies(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    with shielded():
        return {n: held.to(torch.float32, copy=True).reshape(-1) for n, held in values.items()}
