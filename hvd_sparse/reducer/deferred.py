"""A result that is deferred: one step launches its buckets, and the next step writes it."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from hvd_sparse.allreduce.bucket import Bucket, Check, Decoded, Result, all_finite
from hvd_sparse.allreduce.feedback import STALE, Feedback, Piece, with_roles
from hvd_sparse.reducer.background import finish_before_join
from hvd_sparse.reducer.metrics import Meter
from hvd_sparse.reducer.overflow import Overflow
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.transport.work import Waiter, drive


class DeferredResult:
    """Holds one step's result until the next. All ranks hold the same, whatever their timing."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._buckets: list[Bucket] = []  # kept until their results have been checked
        self._waiter: Waiter  # of the step that launched them
        self._scale = 1.0
        self._results: list[Result] = []
        self._overflow: Overflow | None = None
        # The length and device of each tensor at its launch, since it may change meanwhile.
        self._sizes: dict[str, tuple[int, torch.device]] = {}
        self.is_in_flight = False  # until this rank has waited for it
        self.exists = False

    def hold(
        self,
        buckets: Sequence[Bucket],
        templates: Mapping[str, Tensor],
        waiter: Waiter,
        scale: float,
    ) -> None:
        """Keeps buckets that have just been launched, for the next step to wait for."""
        self.exists = self.is_in_flight = True
        self._buckets, self._waiter = list(buckets), waiter
        finish_before_join(waiter, [bucket.work for bucket in buckets])
        self._scale = scale
        self._sizes = _sizes_of(templates)

    def drive(self) -> None:
        """Lets the buckets launch their later phases, in any hook or wait from now on."""
        for bucket in self._buckets:
            drive(bucket.work)

    def wait(self, *, skips_overflow: bool) -> bool:
        """Waits for the buckets, and tells whether all is finite. A second call resumes it."""
        self.drive()
        for bucket in self._buckets[len(self._results) :]:
            self._meter.wait_for(bucket, self._waiter)
            with self._meter.stage("decode", bucket):
                self._results.append(bucket.set_aside(self._scale))
        self._meter.wait_for_devices(self._buckets, self._waiter)
        pairs = zip(self._buckets, self._results, strict=False)
        if overflowed := [bucket for bucket, result in pairs if not result.check()]:
            self._overflow = Overflow(overflowed, will_be_skipped=skips_overflow)
        self._buckets = []
        if self._overflow is not None:
            sums = {result.names[0]: result.sums[0] for result in self._decoded()}
            self._overflow.complete(self._waiter, self._meter, sums.__getitem__, self._scale)
            self._overflow = None
        self.is_in_flight = False
        return all_finite(result.check for result in self._results)

    def take(self, templates: Mapping[str, Tensor]) -> list[Result]:
        """Removes all results, and returns those that still fit a tensor. Call it after `wait`."""
        sizes = _sizes_of(templates)
        results: Iterable[Result] = self._results
        if any(sizes.get(name) != size for name, size in self._sizes.items()):
            lengths = {name: length for name, (length, _) in sizes.items()}
            results = (r for r in self._decoded() if lengths.get(r.names[0]) == len(r.sums[0]))
        taken = list(results)
        self.load_state_dict({})
        return taken

    def state_dict(self) -> Feedback:
        """Returns views of the result, decoded. Call it after `wait`."""
        return {result.names[0]: [Piece(STALE, 0, result.sums[0])] for result in self._decoded()}

    def load_state_dict(self, feedback: Feedback) -> None:
        """Replaces the result. Buckets that are still in flight complete in the background."""
        self.drive()
        sums = {name: pieces[0].values for name, pieces in with_roles(feedback, STALE).items()}
        self.exists, self.is_in_flight = bool(sums), False
        self._buckets, self._overflow = [], None
        self._sizes = _sizes_of(sums)
        self._results = [
            Decoded([name], [values], _known(bool(values.isfinite().all())))
            for name, values in sums.items()
        ]

    def deliver(
        self, results: Sequence[Result], tensors: Tensors, replaced: Collection[str]
    ) -> tuple[bool, set[str]]:
        """Overwrites the `replaced` tensors with these results, and adds to any others.

        Returns whether all is finite, and the replaced tensors that got zeros for lack of a result.
        """
        replaced = set(replaced)
        empty = replaced.difference(*(result.names for result in results))
        for name in empty:
            own = tensors.get(name)
            (own if own is not None and own.is_sparse else tensors.dense(name)).zero_()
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
        return all_finite(checks), empty

    def _decoded(self) -> list[Decoded]:
        """Decodes the results into one for each tensor, and keeps and returns those."""
        decoded = []
        for result in self._results:
            if isinstance(result, Decoded):
                sums, check = result.sums, result.check
            else:
                sizes = (self._sizes[name] for name in result.names)
                sums = [torch.empty(n, dtype=torch.float32, device=device) for n, device in sizes]
                check = result.write(sums)
            finite = _known(check())  # the check may change the sums
            pairs = zip(result.names, sums, strict=True)
            decoded += [Decoded([name], [values], finite) for name, values in pairs]
        self._results = list(decoded)
        return decoded


def _known(is_finite: bool) -> Check:
    return lambda: is_finite


def _sizes_of(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, torch.device]]:
    return {name: (tensor.numel(), tensor.device) for name, tensor in tensors.items()}
