"""All that a reducer carries from one step to the next: its residuals, and a deferred result."""

from collections.abc import Callable, Mapping

from torch import Tensor

from hvd_sparse.allreduce.feedback import (
    BASIS,
    METHOD_ROLES,
    MOMENTUM,
    Feedback,
    merged,
    shared_checksum,
    with_roles,
)
from hvd_sparse.allreduce.lowrank import Result
from hvd_sparse.allreduce.residuals import Residuals
from hvd_sparse.devices import Reading, device_of
from hvd_sparse.reducer.deferred import DeferredResult
from hvd_sparse.reducer.metrics import Meter
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.transport.wait import shielded

# It is given the owner, and does not hold it, so that a dropped reducer is freed at once.
_Change = Callable[["ErrorFeedback"], None]


class ErrorFeedback:
    """Changes the residuals and the deferred result together.

    A deferred step's buckets go on writing to both while the caller does other things. So a change
    that is asked for meanwhile is postponed until `settle`.
    """

    def __init__(self, meter: Meter) -> None:
        self.residuals = Residuals()
        self.deferred = DeferredResult(meter)
        self._postponed: list[_Change] = []

    def settle(self, *, skips_overflow: bool) -> None:
        """Waits for the deferred buckets, and then makes the postponed changes."""
        is_finite = self.deferred.wait(skips_overflow=skips_overflow)
        if skips_overflow and not is_finite:
            self.residuals.clear()
        while self._postponed:
            self._postponed.pop(0)(self)

    def take_deferred(self, templates: Mapping[str, Tensor]) -> list[Result]:
        return self.deferred.take(templates)

    def drop_deferred(self) -> None:
        self.deferred.load_state_dict({})
        self._postponed = []

    def clear(self) -> None:
        def change(own: ErrorFeedback) -> None:
            own.deferred.load_state_dict({})
            own.residuals.clear()

        self._when_at_rest(change)

    def add_residuals(self, values: Mapping[str, Tensor]) -> None:
        if self.deferred.is_in_flight:
            with shielded():
                values = {name: tensor.clone() for name, tensor in values.items()}
        self._when_at_rest(lambda own: own.residuals.add(values))

    def scale(self, factors: Tensor, names: tuple[str, ...] | None) -> None:
        """Takes a factor for each name, or one for everything. It does not wait for a GPU."""
        device = device_of(factors.device)
        with shielded():
            if device.is_async and not self.deferred.exists:
                self.residuals.scale_on_device(factors, names)
            else:
                reading = device.read(factors)
                self._when_at_rest(lambda own: own._scale_by(reading, names))

    def scale_each(self, factors: Mapping[str, float]) -> None:
        """Follows the caller's change of a result.

        A deferred result must stay alike on all ranks, and only a factor of zero is sure to be.
        Any other change will be made to that result too, when the caller sees it.
        """

        def change(own: ErrorFeedback) -> None:
            own.residuals.scale(factors)
            if 0 in factors.values():
                held = own.deferred.state_dict()
                own.deferred.load_state_dict({n: held[n] for n in held if factors.get(n) != 0})

        self._when_at_rest(change)

    def pay_out(self, tensors: Tensors) -> None:
        """Adds all that is unsent or deferred to the tensors, and keeps the methods' own state."""
        self.residuals.add_unsent_to(tensors.templates, tensors.dense)
        self.residuals.replace(with_roles(self.residuals.pieces(), MOMENTUM, BASIS))
        self.deferred.deliver(self.deferred.take(tensors.templates), tensors, ())

    def shared_checksum(self) -> int:
        """Returns a checksum of the state that must be alike on all ranks."""
        return shared_checksum(self.state_dict())

    def deferred_checksum(self) -> int | None:
        with shielded():
            held = self.deferred.state_dict()
        return shared_checksum(held) if held else None

    def state_dict(self) -> Feedback:
        """Returns views. Nothing may be in flight."""
        with shielded():
            return merged(self.residuals.pieces(), self.deferred.state_dict())

    def load_state_dict(self, feedback: Feedback) -> None:
        """Lets go of the buckets, so whatever is in flight runs to its end with no effect."""
        with shielded():
            self.residuals.replace(with_roles(feedback, *METHOD_ROLES))
            self.deferred.load_state_dict(feedback)
            self._postponed = []

    def _when_at_rest(self, change: _Change) -> None:
        if self.deferred.is_in_flight:
            self._postponed.append(change)
        else:
            with shielded():
                change(self)

    def _scale_by(self, reading: Reading, names: tuple[str, ...] | None) -> None:
        factors = reading.value().view(-1).tolist()
        if all(factor == 1 for factor in factors):
            return
        if names is not None:
            self.scale_each(dict(zip(names, factors, strict=True)))
            return
        self.residuals.scale(dict.fromkeys(self.residuals.pieces(), factors[0]))
        for (piece,) in self.deferred.state_dict().values():
            piece.values.mul_(factors[0])
