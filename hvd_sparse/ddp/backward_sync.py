"""Follows a script whose gradients are reduced within `backward()`, by its optimizers' hooks.

Such a script never says what becomes of a result. A step commits it. If the next backward pass
comes first, the result was either kept in `.grad` to be added to, or zeroed and so discarded.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from hvd_sparse.devices import device_of
from hvd_sparse.engine.config import Config
from hvd_sparse.engine.engine import StepState
from hvd_sparse.training.momentum import replace_closure
from hvd_sparse.training.parameters import Gradients, Parameters
from hvd_sparse.training.replica import Folder, Replica, calling_scaler
from hvd_sparse.training.snapshots import Snapshot, has_values
from hvd_sparse.transport.base import World

MOST_DISCARDS_IN_A_ROW = 10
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

    def __init__(self, parameters: Parameters, world: World, config: Config) -> None:
        super().__init__(parameters, world, config)
        self.lock = threading.RLock()  # autograd has a thread for each device
        self.scaler: GradScaler | None = None
        self._feedback_scale: float | Tensor | None = None  # the loss scale at which it is held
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

    def detach(self) -> None:
        super().detach()
        self.engine.delayed.replace({})
        while self.handles:
            self.handles.pop().remove()
        for optimizer in (*self.parameters.optimizers, *self.parameters.wrappers):
            watch = vars(optimizer).get(_SUPPORTS_SCALING)
            if isinstance(watch, _SkipWatch) and watch.sync is self:
                del vars(optimizer)[_SUPPORTS_SCALING]

    def reduce(self, **options: Any) -> None:
        super().reduce(**options)
        self._undecided = set(range(len(self.parameters.optimizers)))
        self._zero_results = {}
        self._is_uncounted = True

    def skip_update(self) -> None:
        """For a rank that only served the others' step, which is theirs to use or not."""
        self._undecided = set()
        self.engine.commit()
        self._count_step()

    def note_zero_results(self) -> None:
        """Once `.grad` holds the results."""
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
            self._follow_loss_scale()

    def flush(self, gradients: Gradients) -> bool:
        if self.has_delayed_gradient:
            self._follow_loss_scale()
        if not super().flush(gradients):
            return False
        self._undecided = set(range(len(self.parameters.optimizers)))
        self.note_zero_results()
        return True

    def save_feedback(self, directory: Folder) -> None:
        self._follow_loss_scale()
        super().save_feedback(directory)

    def load_feedback(self, directory: Folder) -> None:
        super().load_feedback(directory)
        self._undecided = set()
        self._feedback_scale = None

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

    def _follow_loss_scale(self) -> None:
        if self.scaler is not None:
            before, now = self._feedback_scale, self._loss_scale(self.scaler)
            self._feedback_scale = now
            if before is not None and (isinstance(now, Tensor) or before != now):
                self.engine.rescale(now / before)

    def _loss_scale(self, scaler: GradScaler) -> float | Tensor:
        """On a GPU it stays there, since a pass over the residuals costs less than a wait.

        With staleness, a pass in every step would mean waiting for the delayed gradient.
        """
        scale = scaler._scale
        if scale is None or self.engine.planner.config.staleness:
            return scaler.get_scale()
        return scale.clone() if device_of(scale.device).is_async else scaler.get_scale()

    def _before_step(self, index: int, _: object, args: Any, kwargs: Any) -> Any:
        def evaluate(closure: Callable[[], Any]) -> Any:
            self.end_update()
            loss = closure()
            self._use_result(index)
            self.lower_momentum()
            return loss

        replaced = replace_closure(args[1:], kwargs, lambda own: functools.partial(evaluate, own))
        if replaced is None:
            self._use_result(index)
            return None
        return (args[0], *replaced[0]), replaced[1]

    def _use_result(self, index: int) -> None:
        self.engine.meter.charge("script" if self.engine.state is StepState.REDUCED else "forward")
        self._undecided.discard(index)
        self.begin_update()
        self.before_local_update()
        self._updating.add(index)
        self._discards_in_a_row = 0
        self._is_reviewed = False
        self.scaler = self.scaler or calling_scaler()
        if self.scaler is not None and self._feedback_scale is None:
            self._feedback_scale = self._loss_scale(self.scaler)

    def _after_update(self, index: int, *_: object) -> None:
        self.end_update()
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

    def _use_result(self, index: int) -> None:
        if not self._undecided:
            # The feedback is at the loss scale, but only a fused optimizer's gradients still are.
            is_scaled = getattr(self.parameters.optimizers[index], "grad_scale", None) is not None
            if (scaler := calling_scaler()) and not is_scaled:
                self.engine.rescale(1 / scaler.get_scale())
            self.begin(self.parameters.gradients())
            self.reduce()
        super()._use_result(index)
