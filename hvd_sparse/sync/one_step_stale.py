"""`staleness=1`: each step applies the gradient of the step before, which hides its allreduce."""

from collections.abc import Mapping, Set

from torch import Tensor

from hvd_sparse.reducer.reducer import Result
from hvd_sparse.sync.every_step import EveryStep


class OneStepStale(EveryStep):
    """Has the reducer defer each result, and sees that it reaches the step that it belongs to."""

    # The previous step's buckets are in flight during the backward pass.
    overlaps = False
    _unused_before: Set[str] = frozenset()  # in the pass whose result is in `.grad`

    def after_reduction(self, result: Result) -> None:
        self._unused_before = self._unused
        super().after_reduction(result)

    def withhold(self, unused: Set[str], results: Mapping[str, Tensor], idle: Set[str]) -> set[str]:
        """A late result belongs to the pass before, which may have used the parameter."""
        result = self.reducer.result
        self._unused = set(unused)
        due = (
            set(results).difference(self._unused_before, result.empty) if result.is_late else set()
        )
        super().withhold(unused, {n: results[n] for n in results if n not in due}, idle)
        return due
