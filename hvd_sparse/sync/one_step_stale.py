"""`staleness=1`: each step applies the gradient of the step before, which hides its allreduce.

A late gradient belongs to its own optimizer's next step. Where optimizers take turns, it arrives
in a backward pass that is meant for another, and so has to be kept for longer.
"""

from collections.abc import Collection, Mapping, Set
from typing import Any, NamedTuple

from torch import Tensor

from hvd_sparse.reducer.reducer import Reducer, StepResult
from hvd_sparse.sync.every_step import EveryStep
from hvd_sparse.sync.options import Options
from hvd_sparse.sync.parameters import Parameters
from hvd_sparse.sync.script_changes import step_counter

# Other optimizers may take this many turns in a row before a late gradient is given up, or more if
# the script has taken more before.
MOST_TURNS_OF_OTHERS = 16
_DISCARDS = "discards"  # a key in the saved error-feedback state


class _Discards(NamedTuple):
    """How many of one optimizer's results the script has dropped between its steps."""

    since_last_step: int = 0
    before_last_step: int = 0
    before_that: int = 0

    def is_refusal(self, *, was_anothers_turn: bool) -> bool:
        """Tells whether the latest drop goes beyond the script's habit, and so is deliberate."""
        count, *earlier = self
        if was_anothers_turn:
            return count == max(MOST_TURNS_OF_OTHERS, 2 * max(earlier)) + 1
        return count > min(earlier)


class OneStepStale(EveryStep):
    """Has the reducer defer each result, and delivers it to the right optimizer's next step."""

    overlaps = False  # the previous step's buckets are in flight during the backward pass

    def __init__(self, parameters: Parameters, options: Options, reducer: Reducer) -> None:
        super().__init__(parameters, options, reducer)
        self._unused_before: Set[str] = set()  # unused in the pass whose result is in `.grad`
        self._counter = step_counter()
        self._steps_at_backward = self._counter.steps
        self._discards = [_Discards() for _ in parameters.optimizers]

    def backward_begins(self) -> None:
        self._steps_at_backward = self._counter.steps

    def after_step(self, optimizer_index: int, *, was_applied: bool) -> None:
        self._discards[optimizer_index] = _Discards(0, *self._discards[optimizer_index][:2])

    def after_reduction(self, result: StepResult) -> None:
        self._unused_before = self._unused
        super().after_reduction(result)

    def withhold(self, unused: Set[str], results: Mapping[str, Tensor], idle: Set[str]) -> set[str]:
        """Also lets a late result through if its own pass, the previous one, used the parameter.

        If that parameter's optimizer is idle, the result is deferred again until its turn.
        """
        result, due = self.reducer.result, set[str]()
        if result.is_late:
            due = set(results).difference(self._unused_before, result.empty)
        super().withhold(unused, {n: results[n] for n in results if n not in due}, idle)
        waiting = due & idle if result.is_finite else set()
        if waiting:
            self.reducer.add_deferred({name: results[name] for name in waiting})
        self._unused = set(unused) - waiting
        return due - idle

    def discard(self, names: Collection[str] | None, *, restores: bool, skips_step: bool) -> None:
        """Keeps the late gradient for its optimizer's turn, unless the script has refused it.

        A refused gradient must go: a script that drops it as a spike would drop it in every step.
        But a script that drops a pass in another optimizer's turn, or before each of its own steps,
        has not looked at the gradient.
        """
        was_anothers_turn = self._counter.steps > self._steps_at_backward
        for index, wrapper in enumerate(self.parameters.wrappers):
            if names is None or not set(names).isdisjoint(self.parameters.names_in(wrapper)):
                count, *earlier = self._discards[index]
                self._discards[index] = discards = _Discards(count + 1, *earlier)
                restores &= not discards.is_refusal(was_anothers_turn=was_anothers_turn)
        super().discard(names, restores=restores, skips_step=skips_step)
        self._unused = set() if names is None else self._unused.difference(names)

    def _settings(self) -> dict[str, Any]:
        has_discards = any(map(any, self._discards))
        return super()._settings() | ({_DISCARDS: list(self._discards)} if has_discards else {})

    def _take_settings(self, settings: dict[str, Any]) -> None:
        super()._take_settings(settings)
        saved = settings.pop(_DISCARDS, ())
        if len(saved) != len(self._discards):
            saved = [()] * len(self._discards)
        self._discards = [_Discards(*counts) for counts in saved]
