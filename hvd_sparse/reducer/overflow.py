"""Completes the result of a bucket that met inf or NaN, which no lossy codec can carry.

Such a bucket has left the affected values in its residuals. Summing those uncompressed gives the
gradient that a dense allreduce would have given, in which a script can clamp or replace the bad
values. If a `GradScaler` will skip the step anyway, the result is only filled with NaN.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from hvd_sparse.allreduce.bucket import Bucket
from hvd_sparse.allreduce.feedback import add_up
from hvd_sparse.reducer.metrics import Meter, ring_bytes
from hvd_sparse.transport.work import Waiter, Work


class Overflow:
    """The buckets of one step that met inf or NaN, and whose results are still to be completed."""

    def __init__(self, buckets: Iterable[Bucket], *, will_be_skipped: bool) -> None:
        self._buckets = deque(buckets)
        self._will_be_skipped = will_be_skipped
        self._sum: Work[Tensor] | None = None

    def complete(
        self, waiter: Waiter, meter: Meter, result_of: Callable[[str], Tensor], scale: float
    ) -> None:
        """Completes the results. It needs every rank, and waits. A second call resumes the wait."""
        while self._buckets:
            bucket = self._buckets[0]
            lossy = {name: size for name, size, spec in bucket.entries if not spec.lossless}
            if self._will_be_skipped:
                for name in lossy:
                    result_of(name).fill_(math.nan)
            elif lossy:
                with meter.charging("wait", "allreduce"):
                    unsent = self._sum_unsent(waiter, bucket, lossy, scale)
                meter.add_traffic(ring_bytes(unsent.nbytes, waiter.transport.size), 1)
                for name, values in zip(lossy, unsent.split(list(lossy.values())), strict=True):
                    result = result_of(name)
                    result.add_(values.view(result.shape))
            self._buckets.popleft().clear()
            self._sum = None

    def _sum_unsent(
        self, waiter: Waiter, bucket: Bucket, sizes: dict[str, int], scale: float
    ) -> Tensor:
        """Sums one bucket's residuals uncompressed. One bucket at a time bounds the memory."""
        if self._sum is None:
            held = bucket.state_dict()
            own = [add_up(held.get(name, ()), n, bucket.device) for name, n in sizes.items()]
            label = f"{bucket.label}.unsent"
            self._sum = waiter.transport.allreduce(label, torch.cat(own), 1.0, scale)
        return waiter.wait(self._sum, list(sizes), "allreduce")
