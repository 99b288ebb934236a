"""What both front ends do around the engine: recipes, the optimizer's step, and saved state."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hvd_sparse.codecs import Spec
from hvd_sparse.reducer import checkpoint
from hvd_sparse.reducer.config import Config
from hvd_sparse.reducer.deferred import DelayState
from hvd_sparse.reducer.feedback_files import LOCAL_STEPS
from hvd_sparse.reducer.metrics import Stats
from hvd_sparse.reducer.planner import Counter
from hvd_sparse.reducer.reducer import Reducer
from hvd_sparse.reducer.rules import Rules
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.sync import local_state, notices, resuming
from hvd_sparse.sync.local_steps import LocalSteps, Phase, gradient_config
from hvd_sparse.sync.momentum import Momentum, family_of, has_momentum
from hvd_sparse.sync.parameters import Gradients, LastStepHook, Parameters
from hvd_sparse.sync.script_changes import (
    GradientEdits,
    LossScale,
    WeightRewrites,
    is_scaler_skipping,
)
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.work import shielded

Folder = str | os.PathLike[str]
LOSS_SCALE, USUAL_EDITS = "loss_scale", "usual_edits"  # their keys in saved feedback


def make_config(parameters: Parameters, rules: Rules, **options: Any) -> Config:
    """Checks the options, and adds what recipes need to know of the optimizers."""
    optimizers = parameters.optimizers
    families = {family_of(optimizer) for optimizer in optimizers}
    config = Config(
        rules,
        family=families.pop() if len(families) == 1 else None,
        has_momentum=any(map(has_momentum, optimizers)),
        **options,
    )
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
        if config.staleness:
            raise ValueError(
                "LBFGS needs the gradient of the point that it tries. Use staleness=0."
            )
        if config.local_steps > 1:
            raise ValueError("An exchange would void LBFGS's history. Leave local_steps out.")
    return config


class Replica:
    """One rank's parameters and optimizers, and the engine that keeps them like the others'."""

    def __init__(self, parameters: Parameters, transport: Transport | None, config: Config) -> None:
        self.parameters = parameters
        self.momenta = [Momentum(optimizer, parameters.all) for optimizer in parameters.optimizers]
        self.loss_scale = LossScale()
        self.rewrites = WeightRewrites()
        self._edits = [GradientEdits() for _ in parameters.optimizers]
        self.step_hooks = [
            LastStepHook(optimizer, self.prepare_update, index)
            for index, optimizer in enumerate(parameters.optimizers)
        ]
        is_local = config.local_steps > 1
        own = gradient_config(config) if is_local else config
        self.engine = Reducer(transport, own, parameters.count_steps)  # for the gradients
        self.local = LocalSteps(parameters, self.momenta, self.engine, config) if is_local else None
        # The engine that has the script's method, and always reaches all ranks.
        self.compressing = self.local.engine if self.local else self.engine
        self._followed: Mapping[str, Spec] | None = None  # the methods that the momenta know
        self._announced_plan = ""
        self._announced_line = ""
        self._knows_of_nvlink = False
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._has_inherited = self._is_detached = False
        self._was_trained = any(map(_has_momentum_buffers, parameters.optimizers))

    def current_transport(self) -> Transport | None:
        return self.engine.transport

    def check_successor(self, parameters: Parameters, config: Config) -> None:
        """Local steps leave each node's optimizers with a state of their own."""
        is_apart = self.local is not None and self.local.phase is Phase.APART
        if is_apart and self._steps_any_of(parameters) and config.local_steps == 1:
            raise ValueError(
                "This optimizer has taken local steps, so its state differs by node, and without"
                " local_steps the replicas would drift apart. Call flush(), make a new optimizer,"
                " and load rank 0's state_dict() into it."
            )

    def take_over(self, earlier: "Replica") -> None:
        """Replaces the replica that these parameters had, and goes on with its feedback."""
        is_at_rest = not earlier._is_detached and earlier.engine.round is None
        if is_at_rest and self.local is None and earlier.local is None:
            self.engine.take_over(earlier.engine, keeps_step=earlier._steps_any_of(self.parameters))
            self.load_script_state(earlier.script_state())
            self.loss_scale, self.rewrites = earlier.loss_scale, earlier.rewrites
            self._has_inherited = bool(earlier.engine.meter.steps)
        earlier.detach()

    def detach(self) -> None:
        """Leaves the parameters and optimizers alone from now on."""
        self._is_detached = True
        self.parameters.unwatch()
        for hook in self.step_hooks:
            hook.remove()
        for momentum in self.momenta:
            momentum.detach()

    def begin(self, tensors: Tensors, *, is_present: bool = True) -> None:
        """Begins a reduction. A rank that is not present only serves the others'."""
        planner = self.engine.planner
        if planner.position.optimizer_steps:
            resuming.drop_feedback_of_another_step(self.engine, self.parameters)
        # The rates are read now, so that it does not matter when a bucket leaves.
        rescales = any(spec.rescale for spec in planner.config.specs)
        self.engine.begin(tensors, self.parameters.learning_rates() if rescales else None)
        if is_present:
            self._notice_going_back()
            self._rescale(self.loss_scale.begin_pass())
            self.engine.has_scaler = self.loss_scale.scaler is not None
        for optimizer in self.parameters.optimizers:
            if isinstance(optimizer, torch.optim.SparseAdam):
                planner.sparse = (
                    dict.fromkeys(self.parameters.names_in(optimizer), 1) | planner.sparse
                )

    def reduce(self, **options: Any) -> None:
        if self.local is not None:
            self.local.meet()
        has_loaded = self.engine.planner.position.counter is Counter.SAVED_FEEDBACK
        has_feedback = has_loaded or self._has_inherited
        self.engine.reduce(**options)
        self._order_hooks()
        if self.local is None:
            self._follow_plan(has_feedback=has_feedback, is_due=self.engine.is_compressed)

    def note_results(self, *, is_exposed: bool = True) -> None:
        """Call it once `.grad` holds the results, and tell whether the script gets to see them."""
        lossy = self._followed if self.engine.is_lossy and self._followed else {}
        gradients = self.parameters.gradients() if lossy else Gradients({})
        templates = gradients.templates
        optimizers = zip(self.parameters.wrappers, self._edits, self.step_hooks, strict=True)
        with torch.inference_mode(False), torch.no_grad():
            for optimizer, edits, hook in optimizers:
                names = self.parameters.names_in(optimizer) if lossy else []
                held = {n: templates[n] for n in names if n in lossy and n in templates}
                edits.note_result(held, gradients.get if is_exposed or not hook.is_alone else None)

    def before_local_update(self) -> None:
        if (local := self.local) is not None:
            local.before_update()
            has_feedback = local.engine.planner.position.step > 0
            self._follow_plan(has_feedback=has_feedback, is_due=local.phase is Phase.APART)

    def after_local_update(self, optimizer_index: int, *, was_applied: bool = True) -> None:
        if self.local is not None:
            self.local.after_update(optimizer_index, was_applied=was_applied)
            self._order_hooks()

    def count_if_skipped(self, optimizer_index: int) -> None:
        """Within a `GradScaler`'s step, which one node may skip while the others exchange."""
        if self.local is not None and is_scaler_skipping():
            self.before_local_update()
            self.after_local_update(optimizer_index, was_applied=False)

    def flush(self, gradients: Gradients) -> bool:
        """Puts the delayed gradient in `.grad`, and tells whether there was one."""
        if self.has_delayed_gradient and not self.engine.is_pending:
            self._notice_going_back(before_flush=True)
            self._rescale(self.loss_scale.catch_up())
        resuming.drop_feedback_of_another_step(self.engine, self.parameters)
        if not self.engine.flush(gradients):
            return False
        # Not by the last plan, which a job that has just resumed would lack.
        config = self.engine.planner.next_config(gradients.templates)
        self._follow(config, config.lossy_specs(gradients.templates))
        for momentum in self.momenta:
            momentum.set_due(True)
        self._order_hooks()
        return True

    def clear_gradients(self, *sources: Gradients) -> None:
        """As `zero_grad()` does, but a tensor that the script put there stays in place."""
        for name, parameter in self.parameters.active().items():
            gradient = parameter.grad
            made = (source.disposable[name]() for source in sources if name in source.disposable)
            if gradient is None or any(gradient is tensor for tensor in made):
                parameter.grad = None
            else:
                with torch.inference_mode(gradient.is_inference()):
                    gradient.detach().zero_()

    @property
    def has_delayed_gradient(self) -> bool:
        return self.engine.delayed.state is not DelayState.EMPTY

    def begin_update(self, optimizer_index: int = 0) -> None:
        """Commits the result, and hides gradients that stand for none until `end_update`.

        The optimizer would decay their weights, and count a step.
        """
        self.engine.commit()
        if self.engine.empty:
            parameters = self.parameters.all()
            for name in parameters.keys() & self.engine.empty:
                if (gradient := parameters[name].grad) is not None:
                    self._hidden.append((parameters[name], gradient))
                    parameters[name].grad = None
        if self.step_hooks[optimizer_index].handle is None:
            self.prepare_update(optimizer_index)

    def prepare_update(self, optimizer_index: int) -> None:
        """The gradients are now final. Call it after a closure; without one, a hook does."""
        parameters = self.parameters
        optimizer = parameters.optimizers[optimizer_index]
        self.loss_scale.note_step([optimizer, parameters.wrappers[optimizer_index]])
        # A fused optimizer gets scaled gradients, and the scale beside them.
        is_unscaled = self.loss_scale.scaler and getattr(optimizer, "grad_scale", None) is None
        if self.engine.is_lossy:
            with torch.inference_mode(False), torch.no_grad():
                gradient_of = parameters.gradients().get
                unscaled_by = self.loss_scale.held if is_unscaled else None
                for found in self._edits[optimizer_index].factors(gradient_of, unscaled_by):
                    self.engine.rescale(*found)
        self.momenta[optimizer_index].lower()

    def note_weights(self) -> None:
        """Call it after an update, so that going back from there can be noticed."""
        has_feedback = self.engine.is_lossy or self.has_delayed_gradient
        weights = self.parameters.active().values() if has_feedback else ()
        with torch.no_grad():
            self.rewrites.note_step(weights)

    def end_update(self) -> None:
        for momentum in self.momenta:
            momentum.restore()
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient

    def state_was_loaded(self) -> None:
        self._was_trained = True
        self.rewrites.note_load()
        self.engine.drop_step()
        self.engine.planner.recount()

    def set_rules(self, rules: Rules) -> None:
        if rules == self.compressing.planner.config.rules:
            return
        if self.engine.is_pending:
            raise RuntimeError(
                "set_compression() was called after backward(), when gradients may have left"
                " already. Call it between step() and the next backward()."
            )
        self.compressing.planner.set_rules(rules)

    def stats(self) -> Stats:
        return self.engine.meter.stats(self.compressing.residuals.pieces())

    def buffers(self) -> dict[str, Tensor]:
        """Those of the model that local steps keep from being alike on all ranks."""
        return {}

    def script_state(self) -> dict[str, Any]:
        """What has been learned of the script, as JSON values that are alike on all ranks."""
        usual = {name: edit for edits in self._edits for name, edit in edits.state_dict().items()}
        edits = [*map(usual.get, self.engine.planner.order)] if usual else None
        state = {LOSS_SCALE: self.loss_scale.state_dict(), USUAL_EDITS: edits}
        return {key: value for key, value in state.items() if value is not None}

    def load_script_state(self, state: Mapping[str, Any]) -> None:
        """Call it once the engine has the feedback that belongs to it, whatever the weights."""
        pairs = zip(self.engine.planner.order, state.get(USUAL_EDITS, ()), strict=False)
        usual = {name: edit for name, edit in pairs if edit is not None}
        for optimizer, edits in zip(self.parameters.wrappers, self._edits, strict=True):
            edits.load_state_dict(
                {n: usual[n] for n in usual.keys() & self.parameters.names_in(optimizer)}
            )
        self.loss_scale.load_state_dict(state.get(LOSS_SCALE))
        self.rewrites.note_step(())

    def shard(self) -> checkpoint.Shard | None:
        """This rank's place in a sharded model. Every rank must call it, and it may wait."""
        return None

    def save_feedback(self, directory: Folder) -> None:
        local, shapes = self.local, self.parameters.shapes()
        if local is None and self.engine.round is None:
            with torch.no_grad():
                if self.rewrites.has_loaded_others():
                    self.engine.go_back()
            self._rescale(self.loss_scale.catch_up())
            self.engine.planner.position.settings.update(self.script_state())
        with shielded():
            if local is not None and local.is_apart():
                state = local_state.to_save(local, self.buffers())
                checkpoint.save(local.engine, shapes, directory, local=state)
            else:
                resuming.drop_feedback_of_another_step(self.engine, self.parameters)
                checkpoint.save(
                    self.engine,
                    shapes,
                    directory,
                    optimizer_steps=resuming.count_steps_by_name(self.parameters),
                    gradients=resuming.held_gradients(self.parameters),
                    shard=self.shard(),
                )

    def load_feedback(self, directory: Folder) -> None:
        with shielded():
            shapes = self.parameters.shapes()
            saved = checkpoint.load(self.compressing, shapes, directory, self.shard())
        saved.position.dummy_steps = self.engine.planner.position.dummy_steps
        if LOCAL_STEPS in saved.position.settings:
            if self.local is not None:
                local_state.resume(self.local, saved, self.buffers())
                self._order_hooks()
                return
            saved = local_state.without_local_steps(saved, self.engine.waiter().transport.rank)
        self.engine.restore(saved.position, saved.order, saved.feedback)
        self.load_script_state(saved.position.settings)
        if self.local is not None:
            local_state.forget(self.local)

    def _steps_any_of(self, parameters: Parameters) -> bool:
        """Whether this replica has one of their optimizers."""
        own = {id(optimizer.state) for optimizer in self.parameters.optimizers}
        return any(id(optimizer.state) in own for optimizer in parameters.optimizers)

    def _order_hooks(self) -> None:
        for hook in self.step_hooks:
            hook.come_last()

    def _rescale(self, factor: Tensor | None) -> None:
        if factor is not None:
            self.engine.rescale(factor)

    def _notice_going_back(self, *, before_flush: bool = False) -> None:
        may_flush = bool(self.engine.planner.config.staleness)
        with torch.no_grad():
            if self.rewrites.has_gone_back(before_flush=before_flush, may_flush=may_flush):
                self.engine.go_back()

    def _follow_plan(self, *, has_feedback: bool, is_due: bool) -> None:
        planner = self.compressing.planner
        if planner.plan is not None and self._followed is not planner.lossy:
            self._follow(planner.config, planner.lossy)
            if self._announced_plan != planner.plan.channel:
                self._announced_plan = planner.plan.channel
                resumes = self._was_trained or planner.plan.step > 1  # one may be a dummy step
                self._announce(lacks_feedback=resumes and not has_feedback)
        for momentum in self.momenta:
            momentum.set_due(is_due)

    def _follow(self, config: Config, lossy: Mapping[str, Spec]) -> None:
        self._followed = lossy
        if self.local is not None:  # which has a recipe of its own
            return
        parameters = self.parameters.all()
        for momentum in self.momenta:
            momentum.follow(
                config, [(parameters[n], s) for n, s in lossy.items() if n in parameters]
            )

    def _announce(self, *, lacks_feedback: bool) -> None:
        transport, planner = self.compressing.transport, self.compressing.planner
        plan = planner.plan
        assert transport is not None
        assert plan is not None
        momentum = "; ".join(dict.fromkeys(map(str, self.momenta)))
        config = planner.config
        if self.local is not None:
            config = dataclasses.replace(config, given_warmup_steps=self.local.warmup_steps)
        line = notices.describe(transport.size, config, planner.lossy, momentum, plan.link)
        before, self._announced_line = self._announced_line, line
        if transport.rank == 0 and line != before:
            notices.announce(line, is_first=not before)
            if lacks_feedback and not before:
                notices.warn_of_missing_feedback(config, planner.lossy)
            if planner.lossy and plan.is_on_nvlink and not self._knows_of_nvlink:
                self._knows_of_nvlink = True
                notices.warn_of_nvlink(planner.config)


def _has_momentum_buffers(optimizer: torch.optim.Optimizer) -> bool:
    """SGD counts no steps, so only these show that it has taken some."""
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    buffers = (state.get("momentum_buffer") for state in states)
    return any(isinstance(held, Tensor) and not held.is_sparse and held.any() for held in buffers)
