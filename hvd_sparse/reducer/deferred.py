"""`staleness=1`: the gradient that has left, and that no step has applied yet."""

import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hvd_sparse.allreduce.bucket import Bucket, Check, Decoded, Result, all_finite
from hvd_sparse.allreduce.feedback import STALE, Feedback, Piece, with_roles
from hvd_sparse.reducer.background import finish_before_join
from hvd_sparse.reducer.metrics import Meter
from hvd_sparse.reducer.overflow import Overflow
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.transport.wait import Waiter
from hvd_sparse.transport.work import drive


class DelayState(enum.Enum):
    """Where the delayed gradient is. All ranks are in the same state, whatever their timing."""

    EMPTY = enum.auto()
    IN_FLIGHT = enum.auto()  # until this rank has waited for it
    ARRIVED = enum.auto()
    VOID = enum.auto()  # in flight too, but it follows a discarded step, and must not be applied


@dataclass
class _InFlight:
    """Buckets that have been launched, and the waiter of their step."""

    waiter: Waiter
    exchanges: list[Bucket]


class DelayedGradient:
    """Holds one step's result until the next step."""

    def __init__(self, meter: Meter) -> None:
        self.state = DelayState.EMPTY
        self._meter = meter
        self.in_flight: _InFlight | None = None
        self.given_back: list[dict[str, Tensor]] = []  # for the residuals, once none is in flight
        self._scale = 1.0
        self._results: list[Result] = []
        self._overflow: Overflow | None = None
        # The length and device of each tensor as it left, for it may change meanwhile.
        self._sizes: dict[str, tuple[int, torch.device]] = {}

    def hold(
        self,
        exchanges: Sequence[Bucket],
        templates: Mapping[str, Tensor],
        waiter: Waiter,
        scale: float,
        *,
        holds_back: bool,
    ) -> None:
        """Takes exchanges that have just started."""
        self.state = DelayState.IN_FLIGHT
        self.in_flight = _InFlight(waiter, list(exchanges))
        finish_before_join(waiter, [exchange.work for exchange in exchanges])
        self._scale = scale
        self._sizes = _sizes_of(templates)
        if not holds_back:
            self.drive()

    def drive(self) -> None:
        """Until now, the portable path has started nothing more.

        How far it got would differ by rank, and so would Horovod's names for the script's own ops.
        """
        for exchange in self.in_flight.exchanges if self.in_flight else ():
            drive(exchange.work)

    def wait(self, *, skips_overflows: bool) -> bool:
        """Tells whether all is finite. After Ctrl-C, another call goes on waiting."""
        self.drive()
        work = self.in_flight
        if work is not None:
            for exchange in work.exchanges[len(self._results) :]:
                self._meter.wait_for(exchange, work.waiter)
                with self._meter.stage("decode", exchange):
                    self._results.append(exchange.set_aside(self._scale))
            self._meter.wait_for_devices(work.exchanges, work.waiter)
            pairs = zip(work.exchanges, self._results, strict=False)
            if overflowed := [exchange for exchange, result in pairs if not result.check()]:
                self._overflow = Overflow(overflowed, will_be_skipped=skips_overflows)
            work.exchanges = []
            if self._overflow is not None:
                sums = {result.names[0]: result.sums[0] for result in self._decoded()}
                self._overflow.complete(work.waiter, self._meter, sums.__getitem__, self._scale)
                self._overflow = None
        self.in_flight = None
        if self.state is DelayState.IN_FLIGHT:
            self.state = DelayState.ARRIVED
        return all_finite(result.check for result in self._results)

    def take(self, templates: Mapping[str, Tensor]) -> list[Result]:
        """After `wait`, gives up the results that still fit a tensor."""
        sizes = _sizes_of(templates)
        results: Iterable[Result] = self._results
        if any(sizes.get(name) != size for name, size in self._sizes.items()):
            lengths = {name: length for name, (length, _) in sizes.items()}
            results = (r for r in self._decoded() if lengths.get(r.names[0]) == len(r.sums[0]))
        taken = list(results)
        self.replace({})
        return taken

    def feedback(self) -> Feedback:
        """After `wait`."""
        return {result.names[0]: [Piece(STALE, 0, result.sums[0])] for result in self._decoded()}

    def replace(self, feedback: Feedback) -> None:
        """Drops what it has. What is still in flight runs to its end in the background."""
        self.drive()
        sums = {name: pieces[0].values for name, pieces in with_roles(feedback, STALE).items()}
        self.state = DelayState.ARRIVED if sums else DelayState.EMPTY
        self.in_flight = self._overflow = None
        self.given_back = []
        self._sizes = _sizes_of(sums)
        self._results = [
            Decoded([name], [values], _known(bool(values.isfinite().all())))
            for name, values in sums.items()
        ]

    def deliver(
        self, results: Sequence[Result], tensors: Tensors, replaced: Collection[str]
    ) -> bool:
        """Overwrites the `replaced` tensors, and adds to others. Tells whether all is finite."""
        checks = []
        for result in results:
            with self._meter.stage("decode", result):
                if all(name in replaced for name in result.names):
                    checks.append(result.write([tensors.dense(name) for name in result.names]))
                    continue
                values = [torch.empty_like(tensors.templates[name]) for name in result.names]
                checks.append(_known(result.write(values)()))
                for name, late in zip(result.names, values, strict=True):
                    own = tensors.get(name)
                    if name in replaced or own is None:
                        tensors.dense(name).copy_(late)
                    elif own.is_sparse:
                        tensors.put(name, (late + own).to_sparse(own.sparse_dim()))
                    else:
                        tensors.dense(name).add_(late)
        return all_finite(checks)

    def _decoded(self) -> list[Decoded]:
        """A result for each tensor, which takes the place of the encoded ones."""
        decoded = []
        for result in self._results:
            if isinstance(result, Decoded):
                sums, check = result.sums, result.check
            else:
                sizes = (self._sizes[name] for name in result.names)
                sums = [torch.empty(n, dtype=torch.float32, device=device) for n, device in sizes]
                check = result.write(sums)
            finite = _known(check())  # which may change them
            pairs = zip(result.names, sums, strict=True)
            decoded += [Decoded([name], [values], finite) for name, values in pairs]
        self._results = list(decoded)
        return decoded


def _known(is_finite: bool) -> Check:
    return lambda: is_finite


def _sizes_of(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, torch.device]]:
    return {name: (tensor.numel(), tensor.device) for name, tensor in tensors.items()}
