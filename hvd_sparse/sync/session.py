"""The session, to which a front end reports the events of a training loop.

In the order of a step, they are:

    before_forward, backward_begins, grad_ready (for each), backward_done, results_written
    before_step, (the script's hooks and closure), gradients_are_final, after_update, after_step

A "result" is the reduced gradients of one backward pass. If the script drops one, `discard` takes
the place of the second line. The session passes each event on to its sync strategy. Under every
strategy, it also adjusts the residuals when the script changes gradients, weights or loss scale.
"""

import dataclasses
import threading
from collections.abc import Collection, Mapping, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvd_sparse.checkpoint import saving
from hvd_sparse.reducer.metrics import Stats
from hvd_sparse.reducer.planner import Position
from hvd_sparse.reducer.reducer import Reducer, StepResult
from hvd_sparse.reducer.rules import Rules, read_rules
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.sync import resuming
from hvd_sparse.sync.every_step import EveryStep, Flushed
from hvd_sparse.sync.local.identical import derived_tensors
from hvd_sparse.sync.local.resilient import ResilientLocalSteps
from hvd_sparse.sync.local.strategy import LocalSteps
from hvd_sparse.sync.model import Model
from hvd_sparse.sync.one_step_stale import OneStepStale
from hvd_sparse.sync.options import Options
from hvd_sparse.sync.parameters import Gradients, LastStepHook, Parameters
from hvd_sparse.sync.script_changes import (
    GradientEdits,
    LossScale,
    WeightRewrites,
    is_scaler_skipping,
)
from hvd_sparse.sync.snapshots import Snapshot, take_snapshots
from hvd_sparse.torch_private import local_part
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.work import shielded

# Keys in the saved error-feedback state.
LOSS_SCALE, USUAL_EDITS, SCALER = "loss_scale", "usual_edits", "scaler"


class Progress(NamedTuple):
    """How far training has come. It is broadcast together with the optimizer's state."""

    position: Position
    counts: resuming.StepCounts


class Session:
    """Keeps one rank's parameters in sync with the other ranks'. A front end drives it."""

    def __init__(
        self,
        parameters: Parameters,
        transport: Transport | None,
        options: Options,
        model: Model | None = None,
    ) -> None:
        self.parameters = parameters
        self.lock = threading.RLock()  # autograd has a thread for each device
        self._model = model or Model()
        self._counts = counts = resuming.StepCounts()
        config = options.config
        if options.local_steps > 1:  # gradients stay within a node, where nothing is compressed
            config = dataclasses.replace(config, rules=read_rules("none", ()), defers_results=False)
        self.reducer = Reducer(transport, config, lambda: counts.real_steps(parameters))
        self.sync: EveryStep
        if options.local_steps > 1:
            local = LocalSteps if options.membership is None else ResilientLocalSteps
            self.sync = local(parameters, options, self.reducer, self._model)
        else:
            strategy = OneStepStale if options.staleness else EveryStep
            self.sync = strategy(parameters, options, self.reducer)
        self.loss_scale = LossScale()
        self.rewrites = WeightRewrites()
        self._edits = [GradientEdits() for _ in parameters.optimizers]
        self._step_hooks = [
            LastStepHook(optimizer, self.gradients_are_final, index)
            for index, optimizer in enumerate(parameters.optimizers)
        ]
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        # Snapshots of the weights whose result was discarded, kept until their next step.
        self._weights_at_discard: dict[str, Snapshot] = {}
        self._is_detached = False

    # The backward pass.

    def before_forward(self) -> None:
        """Settles which ranks the gradients will reach, for a front end that must know early."""
        self.sync.before_reduction()

    def backward_begins(self, tensors: Tensors, *, is_present: bool = True) -> None:
        """Begins a reduction of these tensors.

        `is_present` is false on a rank that has joined: it has run out of data, and only takes part
        in the others' reduction.
        """
        reducer, parameters = self.reducer, self.parameters
        self._check_loaded_feedback()
        if reducer.has_result:
            self.discard(is_gone=False)
        if is_present:
            self._notice_going_back()
            self._rescale(self.loss_scale.begin_pass())
        for optimizer in parameters.optimizers:
            if isinstance(optimizer, torch.optim.SparseAdam):
                reducer.expect_sparse(parameters.names_in(optimizer))
        # The learning rates are read now, so that it does not matter when a bucket is launched.
        rescales = any(spec.rescale for spec in reducer.config.specs)
        rates = parameters.learning_rates() if rescales else None
        self.sync.backward_begins()
        reducer.begin(tensors, learning_rates=rates, skips_overflow=self.has_scaler)

    def grad_ready(self, name: str) -> None:
        """Marks a gradient as ready. It must not change before `backward_done`."""
        if self.sync.overlaps:
            self.reducer.mark_ready(name)

    def backward_done(
        self, *, is_present: bool = True, divides_by_present: bool = False
    ) -> StepResult:
        """Waits until the tensors hold the reduced gradients."""
        self.sync.before_reduction()
        result = self.reducer.finish(is_present=is_present, divides_by_present=divides_by_present)
        self.sync.after_reduction(result)
        return result

    def parameters_were_unused(
        self, unused: Set[str], results: Mapping[str, Tensor], idle: Set[str]
    ) -> set[str]:
        """Takes back the results of parameters that no rank used. See `EveryStep.withhold`."""
        return self.sync.withhold(unused, results, idle)

    def results_written(self, *, is_exposed: bool = True, is_in_step: bool = False) -> None:
        """Notes that every `.grad` holds its result, and measures it to detect later edits.

        `is_exposed` is false if the script gets no chance to change the gradients before the step.
        `is_in_step` is true within `step()`, which the script can then no longer skip.
        """
        self.sync.gradients_are_reduced(may_skip_step=not is_in_step)
        self.order_hooks()
        lossy = self.sync.lossy_specs if self.reducer.result.is_lossy else {}
        gradients = self.parameters.gradients() if lossy else Gradients({})
        templates = gradients.templates
        optimizers = zip(self.parameters.wrappers, self._edits, self._step_hooks, strict=True)
        with torch.inference_mode(False), torch.no_grad():
            for optimizer, edits, hook in optimizers:
                names = self.parameters.names_in(optimizer) if lossy else []
                held = {n: templates[n] for n in names if n in lossy and n in templates}
                edits.note_result(held, gradients.get if is_exposed or not hook.is_alone else None)

    def discard(
        self, names: Collection[str] | None = None, *, is_gone: bool = True, skips_step: bool = True
    ) -> bool:
        """Rolls back the latest result, of these parameters or of all, since no step used it.

        The residuals from before it are restored, unless that could count them twice: if the result
        may still be in `.grad` (`is_gone` is false), or if the weights keep changing with no step
        that we see. Returns whether the weights have changed in that way.
        """
        weights, before = self.parameters.all(), self._weights_at_discard
        now = {name: local_part(weights[name]) for name in (weights if names is None else names)}
        with torch.no_grad():
            have_moved = any(before[n].differs_from(now[n]) for n in before.keys() & now.keys())
            before.update(take_snapshots(now, probes=True))
        self.sync.discard(names, restores=is_gone and not have_moved, skips_step=skips_step)
        return have_moved

    # The optimizer's step.

    def before_step(
        self, optimizer_index: int = 0, *, uses_result: bool = True, undecided: Collection[str] = ()
    ) -> None:
        """Commits the result that this optimizer is about to apply.

        `undecided` names other optimizers' parameters, whose results may yet be discarded.
        """
        if uses_result:
            self.reducer.commit(except_for=undecided)
            weights = self._weights_at_discard
            self._weights_at_discard = {n: weights[n] for n in weights.keys() & undecided}
            # A retried step() only resumes its wait, and must not apply its gradients again.
            self._hide_gradients(
                self.parameters.all() if self.sync.is_retry else self.reducer.result.empty
            )
            if self._step_hooks[optimizer_index].handle is None:
                self.gradients_are_final(optimizer_index)
        self.sync.before_step(optimizer_index)

    def gradients_are_final(self, optimizer_index: int) -> None:
        """Scales the residuals as the script scaled the gradients, and applies the recipe.

        Our step hook calls it, after the script's own hooks. In a step with a closure, the front
        end must call it once the closure has returned.
        """
        parameters, loss_scale = self.parameters, self.loss_scale
        optimizer = parameters.optimizers[optimizer_index]
        loss_scale.note_step([optimizer, parameters.wrappers[optimizer_index]])
        # A fused optimizer gets scaled gradients, and the scale beside them.
        is_unscaled = loss_scale.scaler and getattr(optimizer, "grad_scale", None) is None
        if self.reducer.result.is_lossy:
            with torch.inference_mode(False), torch.no_grad():
                gradient_of = parameters.gradients().get
                unscaled_by = loss_scale.held if is_unscaled else None
                for found in self._edits[optimizer_index].factors(gradient_of, unscaled_by):
                    self.reducer.scale_residuals(*found)
        if self.sync.is_recipe_due and (momentum := self.sync.momenta[optimizer_index]).has_work:
            momentum.lower()

    def restore_optimizers(self) -> None:
        """Restores the lowered momenta and hidden gradients, after an update or for a closure."""
        for momentum in self.sync.momenta:
            if momentum.is_lowered:
                momentum.restore()
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient

    def after_update(self) -> None:
        """Cleans up after the optimizer's update, whether that returned or raised."""
        self.restore_optimizers()
        has_feedback = self.reducer.result.is_lossy or self.reducer.has_deferred
        with torch.no_grad():
            self.rewrites.note_step(self.parameters.active().values() if has_feedback else ())

    def after_step(self, optimizer_index: int = 0) -> None:
        self.sync.after_step(optimizer_index, was_applied=True)
        self.order_hooks()

    def scaler_steps(self, optimizer_index: int = 0) -> None:
        """Counts a step that `GradScaler.step` is about to skip. Call it from within that.

        With local steps, one node may skip a step that others take, but all must count it.
        """
        if self.sync.lets_replicas_differ and is_scaler_skipping():
            self.sync.before_step(optimizer_index)
            self.sync.after_step(optimizer_index, was_applied=False)

    def order_hooks(self) -> None:
        """Puts our hook after the script's. Call it while no optimizer is running its hooks."""
        for hook in self._step_hooks:
            hook.come_last()

    # Between steps.

    @property
    def has_scaler(self) -> bool:
        return self.loss_scale.scaler is not None

    def flush(self, gradients: Gradients, derived: Any = ()) -> Flushed:
        """Finishes a delayed gradient or an open sync interval. Every rank must call it."""
        if self.reducer.has_deferred and not self.reducer.is_pending:
            self._notice_going_back(before_flush=True)
            self._rescale(self.loss_scale.catch_up())
        self._check_loaded_feedback()
        if (flushed := self.sync.flush(gradients, derived_tensors(derived))) is Flushed.GRADIENT:
            self.results_written()
        return flushed

    def has_joined(self) -> None:
        """Notes that this rank has joined. Getting newer weights is then not going back."""
        self.rewrites.note_step(())

    def optimizer_state_was_created(self) -> None:
        """Notes that the optimizer has counted a dummy step, which only created its state."""
        self._counts.dummy = 1

    def optimizer_state_was_loaded(self) -> None:
        self.sync.optimizer_state_was_loaded()
        self.rewrites.note_load()
        self.reducer.abort()
        self.reducer.recount()

    @property
    def progress(self) -> Progress:
        return Progress(self.reducer.position, self._counts)

    def optimizer_state_was_broadcast(self, roots: Progress) -> None:
        """Adopts the root rank's progress, once the optimizer has received that rank's state."""
        if roots.position.step > self.reducer.position.step:  # catching up is not going back
            self.rewrites.note_step(())
        self.rewrites.note_load()
        self.reducer.go_to(roots.position)
        self._counts.load_state_dict(roots.counts.state_dict())

    def set_compression(self, rules: Rules) -> None:
        if rules == self.sync.options.config.rules:
            return
        if self.reducer.is_pending:
            raise RuntimeError(
                "set_compression() was called after backward(), when gradients may have been sent"
                " already. Call it between step() and the next backward()."
            )
        self.sync.set_compression(rules)

    def stats(self) -> Stats:
        return self.sync.stats()

    def take_over(self, earlier: "Session") -> None:
        """Inherits the error-feedback state of these parameters' previous session, if it can."""
        is_at_rest = not (earlier.is_detached or earlier.reducer.is_announced)
        if is_at_rest and self.sync.lets_replicas_differ and earlier.sync.lets_replicas_differ:
            earlier.sync.come_to_rest()
            self.sync.compressing.take_over(earlier.sync.compressing, keeps_step=True)
        if is_at_rest and not (self.sync.lets_replicas_differ or earlier.sync.lets_replicas_differ):
            keeps_step = earlier.parameters.shares_an_optimizer_with(self.parameters)
            self.reducer.take_over(earlier.reducer, keeps_step=keeps_step)
            state = earlier.state_dict()
            if keeps_step:
                self._counts.load_state_dict(state["counts"])
            self._load_script_state(state["script"])
            self.loss_scale, self.rewrites = earlier.loss_scale, earlier.rewrites
            self.sync.announcer.has_feedback = bool(earlier.reducer.meter.steps)

    @property
    def is_detached(self) -> bool:
        return self._is_detached

    def detach(self) -> None:
        """Removes the session's hooks from the parameters and the optimizers."""
        self._is_detached = True
        self.parameters.unwatch()
        for hook in self._step_hooks:
            hook.remove()
        self.sync.detach()

    # Saved state.

    def state_dict(self) -> dict[str, Any]:
        """Returns views of the state that the optimizer's `state_dict()` lacks. It may wait."""
        own = {"script": self._script_state(), "counts": self._counts.state_dict()}
        return self.sync.state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sync.load_state_dict(state)
        self._load_script_state(state["script"])
        self._counts.load_state_dict(state["counts"])

    def save_feedback(self, directory: saving.Folder) -> None:
        """Writes the error-feedback state to files. Every rank must call it."""
        if not self.reducer.is_announced:
            with torch.no_grad():
                if self.rewrites.has_loaded_others():
                    self.reducer.clear_on_all_ranks()
            self._rescale(self.loss_scale.catch_up())
        with shielded():
            self._check_loaded_feedback()
            reducer, extras = self.sync.to_save()
            if reducer is self.reducer:  # its residuals are of gradients, not pseudo-gradients
                extras = extras._replace(
                    settings=extras.settings | self._script_state(),
                    optimizer_steps=resuming.count_steps_by_name(self.parameters),
                    gradients=resuming.held_gradients(self.parameters),
                )
            elif (scaler := self.loss_scale.scaler) is not None and (own := extras.own) is not None:
                extras = extras._replace(own=lambda: own() | {SCALER: scaler.state_dict()})
            saving.save(reducer, self.parameters.shapes(), directory, extras, self._model.shard())
        self.sync.was_saved()

    def load_feedback(self, directory: saving.Folder, scaler: Any = None) -> None:
        """Loads what `save_feedback` wrote. Every rank must call it.

        With local steps, `scaler` gets the loss scale that this node saved.
        """
        with shielded():
            shapes, shard = self.parameters.shapes(), self._model.shard()
            saved = saving.load(
                self.sync.compressing, shapes, directory, shard, self.sync.check_saved
            )
        settings = saved.state["position"].settings
        script = {key: settings.pop(key) for key in (LOSS_SCALE, USUAL_EDITS) if key in settings}
        self.sync.announcer.has_feedback = True
        self.sync.resume(saved)
        if scaler is not None and saved.own is not None and SCALER in saved.own:
            scaler.load_state_dict(saved.own[SCALER])
        self._load_script_state(script)
        self._counts.saved = saved.optimizer_steps
        self.order_hooks()

    def _script_state(self) -> dict[str, Any]:
        """Returns the loss scale and the usual gradient edits, as JSON alike on all ranks."""
        usual = {name: edit for edits in self._edits for name, edit in edits.state_dict().items()}
        edits = [*map(usual.get, self.reducer.order)] if usual else None
        state = {LOSS_SCALE: self.loss_scale.state_dict(), USUAL_EDITS: edits}
        return {key: value for key, value in state.items() if value is not None}

    def _load_script_state(self, state: Mapping[str, Any]) -> None:
        """Loads what `_script_state` returned. Load the reducer's matching state first.

        The weights may be loaded before or after: that does not count as going back.
        """
        pairs = zip(self.reducer.order, state.get(USUAL_EDITS, ()), strict=False)
        usual = {name: edit for name, edit in pairs if edit is not None}
        for optimizer, edits in zip(self.parameters.wrappers, self._edits, strict=True):
            names = usual.keys() & self.parameters.names_in(optimizer)
            edits.load_state_dict({name: usual[name] for name in names})
        self.loss_scale.load_state_dict(state.get(LOSS_SCALE))
        self.rewrites.note_step(())

    def _check_loaded_feedback(self) -> None:
        """Drops loaded error-feedback state that was saved at another step of the optimizer."""
        if self._counts.saved and not self._counts.fit_the_saved(self.parameters):
            self.reducer.start_afresh()
            self.sync.announcer.has_feedback = False

    def _hide_gradients(self, names: Collection[str]) -> None:
        """Sets these gradients to None for the update. Even zeros would let the weights decay."""
        parameters = self.parameters.all() if names else {}
        for name in parameters.keys() & names:
            if (gradient := parameters[name].grad) is not None:
                self._hidden.append((parameters[name], gradient))
                parameters[name].grad = None

    def _rescale(self, factor: Tensor | None) -> None:
        if factor is not None:
            self.reducer.scale_residuals(factor)

    def _notice_going_back(self, *, before_flush: bool = False) -> None:
        """Clears the residuals on all ranks if the script has gone back to other weights."""
        may_flush = self.reducer.config.defers_results
        with torch.no_grad():
            if self.rewrites.has_gone_back(before_flush=before_flush, may_flush=may_flush):
                self.reducer.clear_on_all_ranks()
