"""The default sync strategy, which reduces each gradient before the optimizer applies it.

The other strategies derive from it, since each begins with a warm-up in which it does the same.
A strategy knows no front end. The session tells it of the events of a training loop.
"""

import enum
from collections.abc import Collection, Mapping, Set
from typing import Any

from torch import Tensor

from hvd_sparse.checkpoint.feedback_files import LOCAL_STEPS
from hvd_sparse.checkpoint.saving import Extras, Saved
from hvd_sparse.codecs import Spec
from hvd_sparse.reducer.metrics import Stats
from hvd_sparse.reducer.reducer import Reducer, StepResult
from hvd_sparse.reducer.rules import Rules
from hvd_sparse.sync import notices
from hvd_sparse.sync.momentum import Momentum
from hvd_sparse.sync.options import Options
from hvd_sparse.sync.parameters import Gradients, Parameters
from hvd_sparse.transport.base import Transport

_UNUSED = "unused"  # a key in the saved error-feedback state


class Flushed(enum.Enum):
    """What a flush has done."""

    NOTHING = enum.auto()
    GRADIENT = enum.auto()  # `.grad` holds a gradient that is yet to be applied
    PARAMETERS = enum.auto()  # the replicas' parameters were made identical


class EveryStep:
    """Syncs the gradients in every step."""

    overlaps = True  # gradients are launched during the backward pass
    lets_replicas_differ = False  # between two syncs
    is_retry = False  # the last step() updated the weights and then stalled, so the next only waits

    def __init__(self, parameters: Parameters, options: Options, reducer: Reducer) -> None:
        self.parameters = parameters
        self.options = options
        self.reducer = reducer  # reduces the gradients
        # The reducer that has the script's compression method, and reaches all ranks. It is
        # `reducer` itself, except with local steps.
        self.compressing = reducer
        self.momenta = [Momentum(optimizer, parameters.all) for optimizer in parameters.optimizers]
        self.is_recipe_due = False  # true if the current gradients were compressed
        self.announcer = notices.Announcer(parameters.optimizers)
        self.lossy_specs: Mapping[str, Spec] = {}  # the methods whose recipes the momenta follow
        # The parameters whose deferred result stands for no gradient, since no rank used them.
        # Even this strategy can have such a result, from a checkpoint.
        self._unused: set[str] = set()

    def backward_begins(self) -> None:
        """Is called when a backward pass has computed its first gradient."""

    def before_reduction(self) -> None:
        """Settles which ranks the gradients reach. It may be called several times."""

    def after_reduction(self, result: StepResult) -> None:
        self._unused = set()
        self._follow_plan(is_due=result.is_compressed)

    def gradients_are_reduced(self, *, may_skip_step: bool) -> None:
        """Is called once `.grad` holds the result. Within `step()`, `may_skip_step` is false."""

    def before_step(self, optimizer_index: int) -> None:
        """Is called just before an optimizer updates its parameters."""

    def after_step(self, optimizer_index: int, *, was_applied: bool) -> None:
        """Is called after an optimizer's step, even one that a `GradScaler` skipped."""

    def optimizer_state_was_loaded(self) -> None:
        self.announcer.is_resuming = True

    def withhold(self, unused: Set[str], results: Mapping[str, Tensor], idle: Set[str]) -> set[str]:
        """Returns to the residuals the `results` of parameters that no rank used.

        Such parameters get no gradient. `idle` names those whose optimizer has no used parameter at
        all. Returns the names that should get their result anyway.
        """
        if self.reducer.result.is_finite:
            self.reducer.add_residuals(results)
        return set()

    def discard(self, names: Collection[str] | None, *, restores: bool, skips_step: bool) -> None:
        """Rolls back the latest result, of these parameters or of all, which the script dropped."""
        self.reducer.rollback(names, restores=restores)

    def flush(self, gradients: Gradients, derived: Mapping[str, Tensor]) -> Flushed:
        """Puts a deferred result into `.grad`. Only local steps use the `derived` tensors."""
        reducer = self.reducer
        if not reducer.has_deferred:
            return Flushed.NOTHING
        if reducer.is_pending:
            raise RuntimeError(
                "flush() was called after backward(). Call it after step(), and before the next"
                " backward()."
            )
        if reducer.has_result:
            self.discard(None, restores=True, skips_step=False)
        if reducer.flush(gradients) is None:
            return Flushed.NOTHING
        # The methods are not read from the plan, which a job that has just resumed lacks.
        config = reducer.next_config(gradients.templates)
        self._follow(config.lossy_specs(gradients.templates))
        self.is_recipe_due = True
        held = {name: gradients.get(name) for name in self._unused & gradients.templates.keys()}
        results = {name: result for name, result in held.items() if result is not None}
        EveryStep.withhold(self, results.keys(), results, set())
        for name in results:
            self.parameters.all()[name].grad = None
        return Flushed.GRADIENT

    def stats(self) -> Stats:
        return self.compressing.stats()

    def come_to_rest(self) -> None:
        """Finishes a sync that is in flight or was left open. Every rank must call it."""

    def set_compression(self, rules: Rules) -> None:
        self.come_to_rest()
        self.options = self.options.with_rules(rules)
        self.compressing.set_compression(rules)

    def set_transport(self, transport: Transport | None) -> None:
        """Switches transports, as when an elastic job has restarted. Every rank must call it."""
        self.reducer.set_transport(transport)

    def check_successor(self, parameters: Parameters, options: Options) -> None:
        """Raises if a session with these parameters and options may not replace this one."""

    def state_dict(self) -> dict[str, Any]:
        """Returns views of all that is needed to go back to this point within the process."""
        return {"gradients": self.reducer.state_dict(), "settings": self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reducer.load_state_dict(state["gradients"])
        self._take_settings(dict(state["settings"]))

    def to_save(self) -> tuple[Reducer, Extras]:
        """Returns the reducer to save in a checkpoint, and what to save beside it. It may wait."""
        return self.reducer, Extras(self._settings())

    def was_saved(self) -> None:
        """Is called once all ranks have written what `to_save` returned."""

    def check_saved(self, own: Mapping[str, Any]) -> None:
        """Raises if `resume` could not use this rank's own part of a checkpoint."""

    def resume(self, saved: Saved) -> None:
        """Resumes from a checkpoint. Every rank must call it."""
        settings = saved.state["position"].settings
        self._take_settings(settings)
        if LOCAL_STEPS in settings:
            # Those residuals are of pseudo-gradients, and must not be added to gradients.
            notices.warn_of_lost_local_state(self.reducer.waiter().transport.rank)
            saved.state["position"].settings, saved.state["position"].saved_ranks = {}, 0
            saved.state["order"], saved.state["feedback"] = [], {}
        self.reducer.load_state_dict(saved.state)

    def detach(self) -> None:
        for momentum in self.momenta:
            momentum.detach()

    def _settings(self) -> dict[str, Any]:
        """Returns the strategy's own state, as JSON values that are alike on all ranks."""
        return {_UNUSED: sorted(self._unused)} if self._unused else {}

    def _take_settings(self, settings: dict[str, Any]) -> None:
        self._unused = set(settings.pop(_UNUSED, ()))

    def _follow_plan(self, *, is_due: bool) -> None:
        """Gives the optimizers the recipes of the current methods, and logs any new methods."""
        reducer = self.compressing
        if reducer.plan is not None and self.lossy_specs is not reducer.lossy_specs:
            self._follow(reducer.lossy_specs)
            warmup_steps = self.reducer.config.warmup_steps
            self.announcer.announce(reducer, self.options, warmup_steps, self.momenta)
        self.is_recipe_due = is_due

    def _follow(self, lossy_specs: Mapping[str, Spec]) -> None:
        self.lossy_specs = lossy_specs
        parameters = self.parameters.all()
        compressed = [(parameters[n], spec) for n, spec in lossy_specs.items() if n in parameters]
        for momentum in self.momenta:
            self.options.apply_to(momentum, compressed)
