"""Follows a script whose gradients are reduced within `backward()`, by its optimizers' hooks.

Such a script never says what becomes of a result. A step commits it. If the next backward pass
comes first, the result was either kept in `.grad` to be added to, or zeroed and so discarded.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Collection, Set
from typing import Any

import torch

from hvd_sparse.reducer.config import Config
from hvd_sparse.reducer.reducer import StepState
from hvd_sparse.sync.parameters import Gradients, Parameters, replace_closure
from hvd_sparse.sync.script_changes import calling_scaler
from hvd_sparse.sync.session import Folder, Replica
from hvd_sparse.sync.snapshots import Snapshot, has_values
from hvd_sparse.transport.base import Transport

MOST_DISCARDS_IN_A_ROW = 10
_UNUSED = "unused"  # its key in saved feedback
_SUPPORTS_SCALING = "_step_supports_amp_scaling"


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass, runs it after the callbacks that are queued so far."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class _SkipWatch:
    """Stands for an optimizer's false `_step_supports_amp_scaling`, which a `GradScaler` reads.

    No hook runs in a step that the scaler skips, so only this can tell of one.
    """

    def __init__(self, sync: "BackwardSync", optimizer_index: int) -> None:
        self.sync = sync
        self._optimizer_index = optimizer_index

    def __bool__(self) -> bool:
        self.sync.count_if_skipped(self._optimizer_index)
        return False


class BackwardSync(Replica):
    """Commits, discards and counts steps. A subclass brings the gradients."""

    def __init__(self, parameters: Parameters, transport: Transport, config: Config) -> None:
        super().__init__(parameters, transport, config)
        self.lock = threading.RLock()  # autograd has a thread for each device
        self._discards_in_a_row = 0
        self._undecided: set[int] = set()  # the optimizers that have not used the latest result
        self._zero_results: dict[str, Snapshot] = {}  # whose values cannot show a zero_grad()
        self._is_reviewed = True
        self._is_uncounted = False
        self._updating: set[int] = set()
        self.handles = []
        for index, optimizer in enumerate(parameters.optimizers):
            before = torch.compiler.disable(functools.partial(self._before_step, index))
            after = torch.compiler.disable(functools.partial(self._after_update, index))
            self.handles += [
                optimizer.register_step_pre_hook(before),
                optimizer.register_step_post_hook(after),
                optimizer.register_load_state_dict_post_hook(lambda _: self.state_was_loaded()),
            ]
            for stepped in (optimizer, parameters.wrappers[index]) if self.local else ():
                if not getattr(stepped, _SUPPORTS_SCALING, False):
                    vars(stepped)[_SUPPORTS_SCALING] = _SkipWatch(self, index)
        for hook in self.step_hooks:
            hook.come_last()

    def detach(self) -> None:
        super().detach()
        self.engine.delayed.replace({})
        while self.handles:
            self.handles.pop().remove()
        for optimizer in (*self.parameters.optimizers, *self.parameters.wrappers):
            watch = vars(optimizer).get(_SUPPORTS_SCALING)
            if isinstance(watch, _SkipWatch) and watch.sync is self:
                del vars(optimizer)[_SUPPORTS_SCALING]

    @property
    def unused(self) -> set[str]:
        """The parameters that no rank used in the step whose result is delayed. It is saved."""
        return set(self.engine.planner.position.settings.get(_UNUSED, ()))

    @unused.setter
    def unused(self, names: set[str]) -> None:
        planner = self.engine.planner
        planner.position.settings.pop(_UNUSED, None)
        if names and planner.config.staleness:
            planner.position.settings[_UNUSED] = sorted(names)

    def spare_idle_optimizers(self, used: Set[str]) -> None:
        """An optimizer whose turn it was not has no result to drop, and keeps its feedback."""
        held = [self.parameters.names_in(wrapper) for wrapper in self.parameters.wrappers]
        self._undecided = {index for index in self._undecided if not used.isdisjoint(held[index])}

    def reduce(self, **options: Any) -> None:
        super().reduce(**options)
        self._undecided = set(range(len(self.parameters.optimizers)))
        self._zero_results = {}
        self._is_uncounted = True

    def skip_update(self) -> None:
        """For a rank that only served the others' step, which is theirs to use or not."""
        self._undecided = set()
        self.engine.commit()
        self.rewrites.note_step(())
        self._count_step()

    def note_results(self, *, is_exposed: bool = True) -> None:
        super().note_results(is_exposed=is_exposed)
        parameters = self.parameters.all()
        self._zero_results = {
            name: Snapshot.of(gradient, probes=False)
            for name in self.engine.empty
            if (gradient := parameters[name].grad) is not None
        }

    def review_last_result(self) -> None:
        """Decides what no step has decided. It must come before any new gradient is added."""
        if not self._undecided and self._is_reviewed:
            return
        with self.lock, torch.no_grad():
            parameters = self.parameters
            undecided = [parameters.names_in(parameters.wrappers[i]) for i in self._undecided]
            self._undecided = set()
            self._is_reviewed = True
            dropped = [names for names in undecided if not self._are_kept(names)]
            if len(dropped) == len(self.parameters.optimizers):
                self._discard()
            else:
                self.engine.commit()
                if dropped:
                    self.engine.discard_some({name for names in dropped for name in names})

    def flush(self, gradients: Gradients) -> bool:
        if not super().flush(gradients):
            return False
        self._undecided = set(range(len(self.parameters.optimizers)))
        self.note_results()
        return True

    def load_feedback(self, directory: Folder) -> None:
        super().load_feedback(directory)
        self._undecided = set()

    def _discard(self) -> None:
        self.engine.discard()
        self._discards_in_a_row += self.engine.is_known_finite
        if self._discards_in_a_row == MOST_DISCARDS_IN_A_ROW and self.engine.is_known_finite:
            warnings.warn(
                f"No step() of the optimizer that compress() got has used the last"
                f" {MOST_DISCARDS_IN_A_ROW} gradients, so their error feedback, and any delayed"
                " gradient, was dropped. If the model has a new optimizer, call compress() again.",
                stacklevel=1,
            )

    def _are_kept(self, names: Collection[str]) -> bool:
        gradients = self.parameters.gradients()
        for name in gradients.templates.keys() & names:
            if (gradient := gradients.get(name)) is None:
                continue
            if (zeros := self._zero_results.get(name)) is None:
                if has_values(gradient):
                    return True
            elif not zeros.was_written_to(self.parameters.all()[name].grad):
                return True
        return False

    def _before_step(self, index: int, _: object, args: Any, kwargs: Any) -> Any:
        def evaluate(closure: Callable[[], Any]) -> Any:
            self.end_update()
            loss = closure()
            self._use_result(index)
            self.prepare_update(index)
            return loss

        replaced = replace_closure(args[1:], kwargs, lambda own: functools.partial(evaluate, own))
        if replaced is None:
            self._use_result(index)
            return None
        return (args[0], *replaced[0]), replaced[1]

    def _use_result(self, index: int) -> None:
        self.engine.meter.charge("script" if self.engine.state is StepState.REDUCED else "forward")
        self._undecided.discard(index)
        self.begin_update(index)
        self.before_local_update()
        self._updating.add(index)
        self._discards_in_a_row = 0
        self._is_reviewed = False

    def _after_update(self, index: int, *_: object) -> None:
        self.end_update()
        self.note_weights()
        if index in self._updating:  # a subclass's step() may run the hooks twice
            self._updating.remove(index)
            self.after_local_update(index)
        self._count_step()

    def _count_step(self) -> None:
        if self._is_uncounted:
            self._is_uncounted = False
            self.engine.end_step()


class WrapperlessSync(BackwardSync):
    """For a job of one process, which only applies what a larger job left unsent."""

    def _order_hooks(self) -> None:
        """It reduces while the optimizer runs its hooks, which must not move then."""

    def _use_result(self, index: int) -> None:
        if not self._undecided:
            self.begin(self.parameters.gradients())
            # The feedback is at the loss scale, but only a fused optimizer's gradients still are.
            is_scaled = getattr(self.parameters.optimizers[index], "grad_scale", None) is not None
            if (scaler := calling_scaler()) and not is_scaled:
                self.engine.rescale(torch.tensor(1 / scaler.get_scale(), device="cpu"))
            self.reduce()
        super()._use_result(index)
