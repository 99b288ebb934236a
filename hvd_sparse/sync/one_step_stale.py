"""`staleness=1`: each step applies the gradient of the step before, which hides its allreduce.

A late gradient belongs to its own optimizer's next step. Where optimizers take turns, it arrives
in a backward pass that is meant for another, and so has to be kept for longer.
"""

import functools
from collections.abc import Collection, Mapping, Set

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from hvd_sparse.reducer.reducer import Reducer, StepResult
from hvd_sparse.sync.every_step import EveryStep
from hvd_sparse.sync.options import Options
from hvd_sparse.sync.parameters import Parameters


class _StepCounter:
    """Counts the steps of all optimizers in this process."""

    def __init__(self) -> None:
        self.steps = 0
        register_optimizer_step_post_hook(torch.compiler.disable(self._count))

    def _count(self, *_: object) -> None:
        self.steps += 1


_step_counter = functools.cache(_StepCounter)


class OneStepStale(EveryStep):
    """Has the reducer defer each result, and sees that it reaches the step that it belongs to."""

    overlaps = False  # the previous step's buckets are in flight during the backward pass

    def __init__(self, parameters: Parameters, options: Options, reducer: Reducer) -> None:
        super().__init__(parameters, options, reducer)
        self._unused_before: Set[str] = set()  # in the pass whose result is in `.grad`
        self._counter = _step_counter()
        self._steps_at_result = self._counter.steps

    def after_reduction(self, result: StepResult) -> None:
        self._unused_before = self._unused
        self._steps_at_result = self._counter.steps
        super().after_reduction(result)

    def withhold(self, unused: Set[str], results: Mapping[str, Tensor], idle: Set[str]) -> set[str]:
        """A late result belongs to the pass before, which may have used the parameter."""
        result, due = self.reducer.result, set[str]()
        if result.is_late:
            due = set(results).difference(self._unused_before, result.empty)
        super().withhold(unused, {n: results[n] for n in results if n not in due}, idle)
        waiting = due & idle if result.is_finite else set()
        if waiting:
            self.reducer.add_deferred({name: results[name] for name in waiting})
        self._unused = set(unused) - waiting
        return due - idle

    def discard(self, names: Collection[str] | None, *, restores: bool) -> None:
        """Restores the late gradient if the pass was another optimizer's turn.

        If no optimizer has stepped, the script may have refused that very gradient, as a spike.
        It would refuse it again at every step.
        """
        was_anothers_turn = self._counter.steps > self._steps_at_result
        super().discard(names, restores=restores and was_anothers_turn)
        self._unused = set() if names is None else self._unused.difference(names)
