"""`local_steps=H`: each node steps by itself, and every H steps the nodes sync their parameters.

Gradients go through the usual reducer, uncompressed, which after any warm-up reaches only this
node's ranks. A second reducer has the script's method. It averages the pseudo-gradients, which are
how far each node's parameters have moved from the global ones.

A sync usually ends within the sync interval's last `step()`. But a node whose gradient is bad may
skip that call, and go on to one of the script's collectives, which would deadlock with the sync. So
from its backward pass, such a node sets `may_leave` in the sync's status allreduce. The others then
do not block in `step()`, and all finish the sync before they next use the weights.

With `staleness=1`, that `step()` only launches the sync. The next backward pass ends by waiting for
it, as one of DDP's does for its gradients, and the next update begins by merging it.
"""

import contextlib
import dataclasses
import enum
import math
import warnings
import weakref
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.checkpoint.feedback_files import LOCAL_STEPS
from hvd_sparse.checkpoint.saving import Extras, Saved
from hvd_sparse.codecs import Spec
from hvd_sparse.errors import FeedbackError, StallError
from hvd_sparse.reducer.planner import Position
from hvd_sparse.reducer.reducer import Reducer, StepResult
from hvd_sparse.sync import snapshots
from hvd_sparse.sync.every_step import EveryStep, Flushed
from hvd_sparse.sync.local import first_meeting, node_state, readers
from hvd_sparse.sync.local.averaging import BY_FLUSH, BY_INTERVAL, Averaging, not_finite
from hvd_sparse.sync.local.dropped_passes import LatestPass
from hvd_sparse.sync.local.interval import Interval
from hvd_sparse.sync.local.node_weights import NodeWeights
from hvd_sparse.sync.local.outer_optimizer import METADATA, OuterOptimizer, OuterStep
from hvd_sparse.sync.local.recipe import LocalRecipe, note_decay
from hvd_sparse.sync.model import Model
from hvd_sparse.sync.options import Options
from hvd_sparse.sync.parameters import Gradients, Parameters, parameters_of
from hvd_sparse.torch_private import is_in_backward
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.diagnose import list_names
from hvd_sparse.transport.node import connect_node
from hvd_sparse.transport.work import shielded

# How long to wait for a rank that may have skipped the step: in step(), and before reading weights.
STEP_PATIENCE_S, READING_PATIENCE_S = 1.0, 10.0
JOIN_REFUSAL = (
    "does not work with local_steps: a rank that has joined takes no steps, so it would miss the"
    " syncs. Give every rank as many batches, as DistributedSampler does, and leave it out."
)
SKIPPING_ADVICE = (
    "With local_steps, all nodes must take as many batches, and call flush() together. To skip a"
    " batch on one node for a reason of its own, call zero_grad() and then step()."
)


class Scope(enum.Enum):
    """Which ranks the gradients reach."""

    UNKNOWN = enum.auto()  # the ranks have yet to find their nodes and compare their steps
    ALL_RANKS = enum.auto()  # in the warm-up, or as the only rank
    NODE = enum.auto()


class LocalSteps(EveryStep):
    """Counts steps, and syncs the parameters after each sync interval. Any method may wait."""

    lets_replicas_differ = True

    def __init__(
        self, parameters: Parameters, options: Options, reducer: Reducer, model: Model
    ) -> None:
        super().__init__(parameters, options, reducer)
        config = dataclasses.replace(
            options.config,
            given_warmup_steps=0,
            exclude=(*options.config.exclude, METADATA),
            groups=None,
            applies_recipes=False,  # the methods' recipes are meant for gradients
            guards_residuals=False,  # pseudo-gradients grow with the learning rate
        )
        self.compressing = Reducer(reducer.transport, config, meter=reducer.meter)
        self._model = model
        self._weights = NodeWeights(parameters, model)
        self._averaging = Averaging(self.compressing, self._weights)
        self._recipe = LocalRecipe(parameters, self.momenta, options)
        self._scope = Scope.UNKNOWN
        self._nodes: Nodes = []
        self._interval = Interval()
        self._warmup_left = 0
        self._pass = LatestPass(parameters, self._weights, model)
        self._is_dummy_step = False
        self._readers = readers.ReaderWatch(self)
        self._has_warned_reader = False
        self._saved_at = -1
        self._states_shared_at = -1
        share = weakref.WeakMethod(self._share_optimizer_state)
        self._handles = [
            optimizer.register_state_dict_pre_hook(lambda _: (method := share()) and method())
            for optimizer in (parameters.optimizers if model.is_sharded else ())
        ]

    # The backward pass.

    def before_reduction(self) -> None:
        self._meet()

    def backward_begins(self) -> None:
        self.is_retry = False
        self._pass.note_beginning()
        self._sync_if_due()

    def after_reduction(self, result: StepResult) -> None:
        """Does nothing, since with local steps the recipe does not depend on the gradients."""

    def gradients_are_reduced(self, *, may_skip_step: bool) -> None:
        if self._scope is not Scope.NODE:
            return
        self._confine_model()  # now, since this node may skip the step
        with shielded():
            self._averaging.catch_up()
            self._averaging.land()
            # Take the first global parameters now, since the script may perturb the weights before
            # its first step.
            if not self._averaging.outer.weights:
                self._averaging.follow(self._trained())
            self._pass.note_end(may_be_skipped=may_skip_step)
            is_last = self._interval.steps + 1 >= self.options.local_steps
            if not (may_skip_step and is_last):
                return
            is_suspect = self._pass.is_suspect()
            # Announce the sync now if this node may skip the step. Under Horovod all ranks must,
            # since it names a script's unnamed ops by counting calls, and the counts must match.
            if (is_suspect or not self._is_ordered) and not self._averaging.is_announced:
                self._averaging.follow(self._trained())
                self._announce_early(may_leave=is_suspect)

    def withhold(self, unused: Set[str], results: Mapping[str, Tensor], idle: Set[str]) -> set[str]:
        """Keeps nothing: gradients are not compressed, so unused parameters' results are zeros."""
        return set()

    def optimizer_state_was_loaded(self) -> None:
        """Counts an unused pass as a skipped step. Reloaded weights are not a perturbation."""
        super().optimizer_state_was_loaded()
        if self._pass.is_unused:
            self._pass.is_unused = False
            self._interval.note_skipped_step()

    def discard(self, names: Collection[str] | None, *, restores: bool, skips_step: bool) -> None:
        super().discard(names, restores=restores, skips_step=skips_step)
        if names is None:
            self._pass.is_unused &= skips_step
            self._count_unused_pass()
            self._sync_if_due()

    # The optimizer's step.

    def before_step(self, optimizer_index: int) -> None:
        if self._model.may_join():
            raise RuntimeError(f"Join {JOIN_REFUSAL}")
        self._is_dummy_step = _only_creates_state(self.parameters.optimizers[optimizer_index])
        if self._is_dummy_step or self.is_retry:
            self.is_recipe_due = False
            return
        if is_apart := self._is_apart():
            self._pass.is_unused = False
            self._sync_if_due()
            with shielded():
                self._averaging.follow(self._trained())
                is_last = self._interval.steps + 1 >= self.options.local_steps
                if is_last and len(self.parameters.optimizers) == 1:
                    # Announcing now overlaps the status allreduce with the update.
                    self._announce_early(may_leave=False)
            self._recipe.apply(self.options, self._averaging.outer)
        elif self.compressing.is_alone and self.compressing.has_feedback:
            self._averaging.pay_out()
        self.announcer.has_feedback = self.compressing.position.step > 0
        self._follow_plan(is_due=is_apart)
        self._confine_model()

    def after_step(self, optimizer_index: int, *, was_applied: bool) -> None:
        optimizers, interval = self.parameters.optimizers, self._interval
        if self._is_dummy_step and not self.is_retry:
            return
        if self._scope is Scope.NODE:
            if not self.is_retry:
                if was_applied:
                    note_decay(
                        optimizers[optimizer_index], self._weights.all, self._averaging.outer
                    )
                with shielded():
                    self._weights.note_update(self._averaging.outer.weights)
                interval.note_turn(optimizer_index, len(optimizers))
                self._note_for_exit()
            try:
                self._sync_if_due(STEP_PATIENCE_S if self._is_ordered else 0.0)
            except (StallError, KeyboardInterrupt):
                self.is_retry = True
                raise
            self.is_retry = False
        elif was_applied and not self.compressing.is_alone:
            interval.note_turn(optimizer_index, len(optimizers))
            if interval.steps:
                self._warmup_left -= 1
                interval.end()
            if self._warmup_left <= 0:
                self._averaging.start_anew(OuterOptimizer())
                self._part()
        self._confine_model()

    # The `readers.Listener` protocol, through which `ReaderWatch` reports uses of the model.

    def cares_about(self, module: nn.Module) -> bool:
        may_warn = self._is_between_syncs and (
            self._model.is_sharded or not self._has_warned_reader
        )
        averaging = self._averaging
        if not (may_warn or averaging.is_uncertain or averaging.is_outdated):
            return False
        own = set(map(id, self._weights.among(averaging.outer.weights).values()))
        return module is self._model.module or any(id(p) in own for p in module.parameters())

    def before_forward(self) -> None:
        if is_in_backward():  # activation checkpointing is repeating a forward pass
            return
        if not torch.is_grad_enabled():
            self._before_reading("The model is evaluated")
            return
        if self._pass.is_unused and self._pass.is_zeroed:
            self._count_unused_pass()
        self._sync_if_due()
        if self._averaging.is_uncertain:
            self._readers.listen()

    def before_state_dict(self) -> None:
        if self._model.is_sharded:  # a distributed checkpoint would mix the nodes' shards
            self.flush(self.parameters.gradients(), {})
        else:
            self._before_reading("state_dict() is called")

    def _share_optimizer_state(self) -> None:
        """Flushes, and averages the optimizer's state, before a sharded model is saved.

        Otherwise a distributed checkpoint could pair one node's first moment with another's second.
        """
        interval = self._interval
        is_due = self._is_between_syncs or self._states_shared_at != interval.step
        if self._scope is Scope.NODE and is_due and readers.is_watched():
            self.flush(self.parameters.gradients(), node_state.moments(self.parameters))
            self._states_shared_at = interval.step

    def _before_reading(self, event: str) -> None:
        """Tries to finish an open sync before the weights are read, and warns between syncs.

        Its wait is limited, since one rank alone may be reading while the others wait elsewhere.
        """
        with shielded():
            self._averaging.catch_up()
        if self._averaging.is_uncertain:
            if self._pass.is_zeroed or not self._pass.is_finite:
                self._count_unused_pass()
            self._sync_if_due(READING_PATIENCE_S if self._is_ordered else 0.0)
        if self._is_between_syncs and not self._has_warned_reader and not self._is_saved:
            self._has_warned_reader = True
            warnings.warn(
                f"{event} between two syncs of local_steps, {readers.ADVICE}", stacklevel=4
            )

    # Between steps.

    def flush(self, gradients: Gradients, derived: Mapping[str, Tensor]) -> Flushed:
        """Ends the sync interval early, and averages all else that differs between the nodes."""
        if not self._is_apart():
            return Flushed.NOTHING
        self._count_unused_pass()
        interval = self._interval
        interval.steps += bool(interval.stepped)
        interval.stepped.clear()
        had_steps = interval.steps > 0 or self._averaging.is_late
        self._sync_if_due()
        differed = self._sync_and_compare(derived)
        return Flushed.PARAMETERS if had_steps or differed else Flushed.NOTHING

    def come_to_rest(self) -> None:
        if self._scope is Scope.NODE:
            self._count_unused_pass()
            self._sync_if_due()
            with shielded():
                self._averaging.land()
                self._averaging.withdraw()

    def set_transport(self, transport: Transport | None) -> None:
        """Switches transports. The ranks meet again, and keep the interval if all share it."""
        self.compressing.set_transport(transport)
        self.reducer.set_transport(transport)
        self._averaging.forget_sync()
        self._scope = Scope.UNKNOWN
        self._pass.is_unused = self.is_retry = False

    def check_successor(self, parameters: Parameters, options: Options) -> None:
        keeps_optimizer = self.parameters.shares_an_optimizer_with(parameters)
        if self._scope is Scope.NODE and keeps_optimizer and options.local_steps == 1:
            raise ValueError(
                "This optimizer has taken local steps, so its state differs by node, and without"
                " local_steps the replicas would drift apart. Call flush(), make a new optimizer,"
                " and load rank 0's state_dict() into it."
            )

    def detach(self) -> None:
        super().detach()
        self._readers.close()
        while self._handles:
            self._handles.pop().remove()
        self._model.confine_to(None)

    # Saved state.

    def state_dict(self) -> dict[str, Any]:
        if self._scope is Scope.NODE:
            with shielded():
                self._averaging.follow()
        return super().state_dict() | {
            "pseudo_gradients": self.compressing.state_dict(),
            "averaging": self._averaging.state_dict(),
            "interval": self._interval,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads what `state_dict` returned. Restore the matching parameters first."""
        super().load_state_dict(state)
        if self._scope is Scope.NODE and self.reducer.transport is not None:
            self.reducer.transport.hang_up()  # a rank of this node may have missed a failure
        self.set_transport(self.compressing.transport)
        self.compressing.load_state_dict(state["pseudo_gradients"])
        with shielded():
            self._averaging.load_state_dict(state["averaging"])
        self._interval = state["interval"]

    def to_save(self) -> tuple[Reducer, Extras]:
        if not self._is_apart():
            return super().to_save()
        self.come_to_rest()
        if self._model.is_sharded:  # the script's own checkpoint will do the same
            self._share_optimizer_state()
        interval = self._interval
        settings = {
            "nodes": self._nodes,
            "exchanges": self.compressing.position.step,
            "steps": interval.steps,
            "stepped": sorted(interval.stepped),
        }

        def own() -> dict[str, Any]:
            self._averaging.follow()
            self._weights.copies.look(self._weights.among(self._averaging.outer.weights))
            weights = self._weights.among(
                {*self._averaging.outer.weights, *self._averaging.derived}
            )
            if spoiled := not_finite(self._weights.values(weights)):
                raise FeedbackError(
                    f"{list_names(spoiled)} holds inf or NaN. Call flush(), which gives this node"
                    " the others' weights, or go back to an earlier checkpoint"
                )
            return self._own_state(weights)

        step = max(interval.step, self.reducer.config.warmup_steps)
        return self.compressing, Extras({LOCAL_STEPS: settings}, step, own)

    def _own_state(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """Returns this rank's state in the form that `_resume_node` takes, with these weights."""
        return {
            **self._averaging.state_dict(),
            "attributes": dict(self._weights.copies.attributes),
            **node_state.state_dict(self.parameters, weights, self._model.buffers()),
        }

    def was_saved(self) -> None:
        self._saved_at = self._interval.step
        self._note_for_exit()

    def check_saved(self, own: Mapping[str, Any]) -> None:
        node_state.check(self.parameters, own)

    def resume(self, saved: Saved) -> None:
        """Resumes from a checkpoint. Every rank must call it.

        If the ranks form other nodes than those that saved, the per-node state is not used.
        Training then continues from the model and optimizer that the script loaded.
        """
        position, own = saved.state["position"], saved.own
        if (settings := position.settings.pop(LOCAL_STEPS, None)) is None:
            super().resume(saved)
        else:
            without_settings = dataclasses.replace(position, settings={})
            self.reducer.load_state_dict(
                {"position": without_settings, "order": [], "feedback": {}}
            )
        self.set_transport(self.compressing.transport)
        self.compressing.load_state_dict({"position": Position(), "order": [], "feedback": {}})
        with shielded():
            self._averaging.start_anew(OuterOptimizer())
        self._interval = Interval()
        if settings is not None:
            is_apart = self._is_apart()
            syncs = dataclasses.replace(position, step=settings["exchanges"])
            self.compressing.load_state_dict({**saved.state, "position": syncs})
            if own is not None and is_apart and self._nodes == settings["nodes"]:
                self._resume_node(position.step, settings, own)
        self._confine_model()

    def _resume_node(self, step: int, settings: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        if "agreement" in settings:  # format 2 saved one value for the whole model
            agreements = dict.fromkeys(own["shared"], settings["agreement"])
            own = ChainMap({"agreements": agreements}, own)  # type: ignore[arg-type]
        with shielded():
            self._averaging.start_anew(OuterOptimizer())
            self._weights.copies.look(self._weights.all)  # find copies before the weights change
            self._weights.copies.load_attributes(own.get("attributes", {}))
            node_state.load_state_dict(
                self.parameters, self._weights.all, self._model.buffers(), own
            )
            self._averaging.load_state_dict(own)
        steps, stepped = settings["steps"], set(settings["stepped"])
        self._interval = Interval(step - steps, steps, stepped)
        self._model.parameters_were_replaced()
        self._states_shared_at = step
        self.was_saved()

    # Finding the nodes.

    @property
    def _is_ordered(self) -> bool:
        """Whether some ranks may launch a collective earlier than others.

        Under Horovod they may not, since it names the script's unnamed ops by counting all calls.
        """
        return self.compressing.waiter().transport.is_ordered

    def _is_apart(self) -> bool:
        """Tells whether the nodes are stepping separately. The first call waits for all ranks."""
        self._meet()
        return self._scope is Scope.NODE

    def _meet(self) -> None:
        """Finds the nodes if they are unknown, and begins local steps unless a warm-up is due."""
        if self._scope is not Scope.UNKNOWN:
            return
        averaging, warmup_steps = self._averaging, self.reducer.config.warmup_steps
        if self.compressing.is_alone:
            self._scope, self._interval = Scope.ALL_RANKS, Interval()
            averaging.outer = OuterOptimizer()
            return
        with shielded():
            self._nodes, self._interval, steps = first_meeting.meet(
                self.compressing,
                averaging,
                self._weights,
                self._interval,
                counted_steps=self.reducer.counted_steps(),
                warmup_steps=warmup_steps,
                local_steps=self.options.local_steps,
            )
        self._warmup_left = warmup_steps - steps
        self._scope = Scope.ALL_RANKS
        self._recipe.apply(self.options, self._averaging.outer)
        if self._warmup_left <= 0:
            self._part()
        else:
            self._interval = Interval(steps)

    def _part(self) -> None:
        """Connects each node's ranks, and from now on reduces gradients only within the node."""
        plan, waiter = self.compressing.plan, self.compressing.waiter()
        assert plan is not None
        has_nccl = waiter.transport.has_nccl and plan.device.is_async
        self.reducer.set_transport(connect_node(waiter, self._nodes, has_nccl=has_nccl))
        self._scope = Scope.NODE
        self._states_shared_at = self._interval.step

    def _confine_model(self) -> None:
        self._model.confine_to(self._nodes if self._scope is Scope.NODE else None)

    # Following the local steps.

    @property
    def _is_between_syncs(self) -> bool:
        has_begun = self._interval.steps or self._interval.stepped or self._pass.is_unused
        return self._scope is Scope.NODE and bool(has_begun or self._averaging.is_late)

    @property
    def _is_saved(self) -> bool:
        """Whether `save_feedback` holds every node's present weights, so stopping loses nothing."""
        return self._saved_at == self._interval.step

    def _note_for_exit(self) -> None:
        is_first = self.compressing.waiter().transport.rank == 0
        is_unflushed = is_first and self._is_between_syncs and not self._is_saved
        self._readers.note_for_exit(is_unflushed=is_unflushed)

    def _trained(self) -> list[str]:
        return self._weights.trained(self._averaging.outer.weights)

    def _count_unused_pass(self) -> None:
        with shielded():
            if self._pass.drop():
                self._interval.note_skipped_step()

    def _follow(self, lossy_specs: Mapping[str, Spec]) -> None:
        """Changes no momentum, since the recipe of local steps is the same for every method."""
        self.lossy_specs = lossy_specs

    # A sync.

    def _announce_early(self, *, may_leave: bool) -> None:
        """Starts the status allreduce of the sync that will end this step."""
        self._averaging.announce(BY_INTERVAL, self._interval.step + 1, may_leave=may_leave)
        if may_leave:
            self._readers.listen()

    def _sync_and_compare(self, derived: Mapping[str, Tensor]) -> bool:
        """Syncs now, and averages all else that differs. Tells whether anything else did."""
        self._sync(BY_FLUSH)
        with shielded():
            self._averaging.catch_up()
            self._averaging.merge()
            return self._averaging.compare_everything(
                {**self._weights.derived_buffers(), **derived}
            )

    def _count_nodes(self) -> int:
        return len(self._nodes)

    def _outer_step(self) -> OuterStep:
        outer, trained = self._averaging.outer, self._averaging.trained
        rates = {n: rate for n, rate in self._recipe.outer_rates(outer).items() if n in trained}
        lagging = set(filter(self.compressing.config.lags, outer.weights))
        damped = self._recipe.damped() & rates.keys()
        return OuterStep(rates, self._recipe.outer_momentum, lagging, self._count_nodes(), damped)

    def _sync_if_due(self, patience_s: float = math.inf) -> None:
        if self._scope is Scope.NODE and self._interval.steps >= self.options.local_steps:
            self._sync(BY_INTERVAL, patience_s)

    def _sync(self, reason: str, patience_s: float = math.inf) -> None:
        averaging, interval, meter = self._averaging, self._interval, self.compressing.meter
        meter.charge("update")
        with shielded(), _advising_on_stalls(self.compressing.waiter().transport):
            # A node that has skipped every step must still send the tensors that the others
            # trained.
            averaging.follow(self._trained() if interval.steps and not averaging.trained else ())
            averaging.announce(reason, interval.step)
            if not averaging.meet(patience_s):
                self._readers.listen()
                return
            self._readers.stop_listening()
            try:
                averaging.finish(reason, interval.step, interval.steps, self._outer_step)
            finally:
                if averaging.is_outdated or not averaging.is_announced:
                    interval.end()
            if not is_in_backward():  # a backward pass still needs its forward pass's weights
                averaging.catch_up()
            meter.charge("decode")
            self._confine_model()
            with meter.charging("wait", "buffers"):
                self._model.share_buffers()
        self._note_for_exit()


def _only_creates_state(optimizer: Optimizer) -> bool:
    """Recognizes the dummy step with which torch's `get_state_dict` creates optimizer state."""
    if optimizer.state or any(group.get("lr", 1) != 0 for group in optimizer.param_groups):
        return False
    gradients = [weight.grad for weight in parameters_of(optimizer) if weight.requires_grad]
    return all(g is not None and not snapshots.has_values(g) for g in gradients)


@contextlib.contextmanager
def _advising_on_stalls(transport: Transport) -> Iterator[None]:
    try:
        yield
    except StallError as error:
        if transport.describe_silence():
            raise
        raise StallError(f"{error} {SKIPPING_ADVICE}") from None
