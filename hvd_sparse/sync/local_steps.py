"""`local_steps=H`: each node steps by itself, and every H steps the nodes sync their parameters.

Gradients go through the usual reducer, uncompressed, which after any warm-up reaches only this
node's ranks. A second reducer has the script's method. It averages the pseudo-gradients, which are
how far each node's parameters have moved from the global ones.
"""

import dataclasses
import enum
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.checkpoint.feedback_files import LOCAL_STEPS
from hvd_sparse.checkpoint.saving import Extras, Saved
from hvd_sparse.codecs import Spec, Uncompressed
from hvd_sparse.errors import StallError
from hvd_sparse.reducer.metrics import ring_bytes
from hvd_sparse.reducer.planner import Position
from hvd_sparse.reducer.reducer import Reducer, StepResult
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.sync import node_state, snapshots
from hvd_sparse.sync.every_step import EveryStep, Flushed
from hvd_sparse.sync.model import Model
from hvd_sparse.sync.momentum import family_of
from hvd_sparse.sync.options import Options
from hvd_sparse.sync.outer_optimizer import METADATA, OuterOptimizer
from hvd_sparse.sync.parameters import Gradients, Parameters
from hvd_sparse.torch_private import local_part, version_of
from hvd_sparse.transport import handshake
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.diagnose import list_names
from hvd_sparse.transport.node import connect_node
from hvd_sparse.transport.work import shielded

MOST_REPAIRS_IN_A_ROW = 3
JOIN_REFUSAL = (
    "does not work with local_steps: a rank that has joined takes no steps, so it would miss the"
    " syncs. Give every rank as many batches, as DistributedSampler does, and leave it out."
)
SKIPPING_ADVICE = (
    "With local_steps, all nodes must call step() equally often. To skip a batch on one node, call"
    " zero_grad() and then step()."
)


class _Scope(enum.Enum):
    """Which ranks the gradients reach."""

    UNKNOWN = enum.auto()  # these ranks have yet to find their nodes, and where training stands
    ALL_RANKS = enum.auto()  # in the warm-up, or as the only rank
    NODE = enum.auto()


@dataclass
class _Interval:
    """What has happened on this rank since the last sync."""

    steps: int = 0  # skipped ones too, so that all nodes count alike
    stepped: set[int] = field(default_factory=set)  # the optimizers that have had this step's turn
    trained: set[str] = field(default_factory=set)
    # By the script, as when it loads a checkpoint. Such a jump must not be compressed.
    written: set[str] = field(default_factory=set)


class LocalSteps(EveryStep):
    """Counts steps, and syncs the parameters when an interval is over. Any event may wait."""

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
            applies_recipes=False,  # those are for gradients
            guards_residuals=False,  # pseudo-gradients grow with the learning rate
        )
        self.compressing = Reducer(reducer.transport, config, meter=reducer.meter)
        self._model = model
        self._outer_momentum = options.recipe_for(Uncompressed()).outer_momentum
        self._scope = _Scope.UNKNOWN
        self._nodes: Nodes = []
        self._outer = OuterOptimizer()
        self._interval = _Interval()
        self._warmup_left = 0
        self._versions: dict[str, int] = {}  # of the parameters, as the last step left them
        self._pseudo_gradients = Tensors({}, {})  # of the sync that has begun
        self._is_syncing = False  # still so after Ctrl-C or a timeout
        self._repairs_in_a_row = 0

    def before_reduction(self) -> None:
        self._meet()

    def after_reduction(self, result: StepResult) -> None:
        """The recipe does not depend on the gradients' reduction."""

    def before_step(self) -> None:
        if self._model.may_join():
            raise RuntimeError(f"Join {JOIN_REFUSAL}")
        if is_apart := self._is_apart():
            if self._is_syncing:
                self._sync()
            self._notice_writes()
            with shielded():
                self._outer.take(active := self._own_parts(self.parameters.active()))
            # A frozen parameter that keeps a gradient of zeros goes on moving by its momentum.
            coasting = (name for name, p in self._followed().items() if p.grad is not None)
            self._interval.trained.update(active, coasting)
            self._follow_recipe()
            is_last = self._interval.steps + 1 >= self.options.local_steps
            if is_last and len(self.parameters.optimizers) == 1 and not self.compressing.is_pending:
                self._begin_sync()  # the status allreduce travels during the update
        self.announcer.has_feedback = self.compressing.position.step > 0
        self._follow_plan(is_due=is_apart)
        self._confine_model()

    def after_step(self, optimizer_index: int, *, was_applied: bool) -> None:
        if self._scope is _Scope.NODE:
            if was_applied:
                self._note_decay(self.parameters.optimizers[optimizer_index])
            self._note_versions()
            self._interval.steps += self._ends_step(optimizer_index)
            if self._interval.steps >= self.options.local_steps:
                self._sync()
        elif was_applied and not self.compressing.is_alone:
            self._warmup_left -= self._ends_step(optimizer_index)
            if self._warmup_left <= 0:
                self._outer, self._interval = OuterOptimizer(), _Interval()
                self._part()
        self._confine_model()

    def flush(self, gradients: Gradients) -> Flushed:
        """Ends the interval early, if it has had any step."""
        if not (self._is_apart() and (self._interval.steps or self._interval.stepped)):
            return Flushed.NOTHING
        self._interval.steps += bool(self._interval.stepped)
        self._notice_writes()
        self._sync()
        return Flushed.PARAMETERS

    def set_transport(self, transport: Transport | None) -> None:
        """The ranks meet again, and keep the interval if all have the same one."""
        self.compressing.set_transport(transport)
        self.reducer.set_transport(transport)
        self._scope = _Scope.UNKNOWN
        self._is_syncing = False

    def check_successor(self, parameters: Parameters, options: Options) -> None:
        keeps_optimizer = self.parameters.shares_an_optimizer_with(parameters)
        if self._scope is _Scope.NODE and keeps_optimizer and options.local_steps == 1:
            raise ValueError(
                "This optimizer has taken local steps, so its state differs by node, and without"
                " local_steps the replicas would drift apart. Call flush(), make a new optimizer,"
                " and load rank 0's state_dict() into it."
            )

    def state_dict(self) -> dict[str, Any]:
        self._notice_writes()
        return super().state_dict() | {
            "pseudo_gradients": self.compressing.state_dict(),
            "outer": self._outer,
            "interval": self._interval,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The parameters must already be those that belong to this state."""
        super().load_state_dict(state)
        self.compressing.load_state_dict(state["pseudo_gradients"])
        if self._scope is _Scope.NODE and self.reducer.transport is not None:
            self.reducer.transport.hang_up()  # a rank of this node may have missed a failure
        self.set_transport(self.compressing.transport)
        self._go_to(state["outer"], state["interval"])

    def to_save(self) -> tuple[Reducer, Extras]:
        if not self._is_apart():
            return super().to_save()
        outer, interval = self._outer, self._interval
        settings = {
            "nodes": self._nodes,
            "exchanges": self.compressing.position.step,
            "agreement": outer.agreement,
            "steps": interval.steps,
            "stepped": sorted(interval.stepped),
        }

        def own() -> dict[str, Any]:
            self._notice_writes()
            return {
                "shared": outer.weights,
                "decays": outer.decays,
                "momenta": outer.momenta,
                "trained": dict.fromkeys(interval.trained, True),
                "written": dict.fromkeys(interval.written, True),
                **node_state.state_dict(self.parameters, outer.weights, self._model.buffers()),
            }

        step = max(self.reducer.counted_steps(), self.reducer.config.warmup_steps)
        return self.compressing, Extras({LOCAL_STEPS: settings}, step, own)

    def resume(self, saved: Saved) -> None:
        """On other nodes than those that saved, training goes on from what the script loaded."""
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
        self._go_to(OuterOptimizer(), _Interval())
        if settings is not None:
            is_apart = self._is_apart()
            syncs = dataclasses.replace(position, step=settings["exchanges"])
            self.compressing.load_state_dict({**saved.state, "position": syncs})
            if own is not None and is_apart and self._nodes == settings["nodes"]:
                self._resume_node(settings, own)
        self._confine_model()

    def detach(self) -> None:
        super().detach()
        self._model.confine_to(None)

    # Finding the nodes.

    def _is_apart(self) -> bool:
        self._meet()
        return self._scope is _Scope.NODE

    def _meet(self) -> None:
        """Finds the nodes. Ranks that are not at the same place of one run start a new interval."""
        if self._scope is not _Scope.UNKNOWN:
            return
        if self.compressing.is_alone:
            self._scope = _Scope.ALL_RANKS
            self._outer, self._interval = OuterOptimizer(), _Interval()
            return
        self._notice_writes()
        warmup_steps = self.reducer.config.warmup_steps
        with shielded():
            active = self._own_parts(self.parameters.active())
            progress = [self._interval.steps, snapshots.checksum(self._outer.weights)]
            own = [self.reducer.counted_steps(), progress, snapshots.checksum(active)]
            fresh = OuterOptimizer()
            fresh.take(active)
            self._nodes = self.compressing.agree(Tensors(fresh.templates(), {})).nodes
            waiter = self.compressing.waiter()
            terms = {"warmup_steps": str(warmup_steps)}
            everyones = handshake.agree(waiter, "the optimizer", terms, own)
        steps, progresses, checksums = zip(*everyones, strict=True)
        if not self._outer.weights or any(theirs != progress for theirs in progresses):
            self._outer, self._interval = fresh, _Interval()
        if not self._interval.steps and len(set(checksums)) > 1:  # the next step averages them
            last = self.options.local_steps - 1
            self._interval = _Interval(last, trained=set(active), written=set(active))
        self._warmup_left = warmup_steps - steps[0]
        self._scope = _Scope.ALL_RANKS
        self._follow_recipe()
        if self._warmup_left <= 0:
            self._part()

    def _part(self) -> None:
        """From now on, gradients stay within the node."""
        plan, waiter = self.compressing.plan, self.compressing.waiter()
        assert plan is not None
        has_nccl = waiter.transport.has_nccl and plan.device.is_async
        self.reducer.set_transport(connect_node(waiter, self._nodes, has_nccl=has_nccl))
        self._scope = _Scope.NODE
        self._note_versions()

    def _confine_model(self) -> None:
        self._model.confine_to(self._nodes if self._scope is _Scope.NODE else None)

    def _go_to(self, outer: OuterOptimizer, interval: _Interval) -> None:
        self._outer, self._interval = outer, interval
        self._note_versions()

    def _resume_node(self, settings: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        parameters = self.parameters.all()
        with shielded():
            weights = {n: held.to(parameters[n].device) for n, held in own["shared"].items()}
            node_state.load_state_dict(self.parameters, self._model.buffers(), own)
        stepped, trained, written = map(set, (settings["stepped"], own["trained"], own["written"]))
        self._go_to(
            OuterOptimizer(weights, own["decays"], settings["agreement"], own["momenta"]),
            _Interval(settings["steps"], stepped, trained, written),
        )
        self._model.parameters_were_replaced(are_alike=False)

    # Following the local steps.

    def _followed(self) -> dict[str, Tensor]:
        return {n: p for n, p in self.parameters.all().items() if n in self._outer.weights}

    @staticmethod
    def _own_parts(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: local_part(weight) for name, weight in parameters.items()}

    def _note_versions(self) -> None:
        self._versions = {name: version_of(p) for name, p in self._followed().items()}

    def _notice_writes(self) -> None:
        parameters = self.parameters.all()
        for name in self._versions.keys() & parameters.keys():
            if version_of(parameters[name]) != self._versions[name]:
                self._interval.written.add(name)

    def _ends_step(self, optimizer_index: int) -> bool:
        """A step is over when each optimizer has had its turn, or when one has its next."""
        stepped = self._interval.stepped
        if is_next_turn := optimizer_index in stepped:
            stepped.clear()
        stepped.add(optimizer_index)
        if have_all := len(stepped) == len(self.parameters.optimizers):
            stepped.clear()
        return have_all or is_next_turn

    def _note_decay(self, optimizer: Optimizer) -> None:
        if getattr(optimizer, "found_inf", False):  # a fused optimizer skips within its step()
            return
        factors = {}
        for group in optimizer.param_groups:
            is_decoupled = group.get("decoupled_weight_decay", family_of(optimizer) == "muon")
            if is_decoupled and group.get("weight_decay"):
                factor = 1 - float(group["lr"]) * float(group["weight_decay"])
                factors.update({id(p): factor for p in group["params"] if p.grad is not None})
        decays = self._outer.decays
        for name, parameter in self._followed().items() if factors else ():
            if id(parameter) in factors and parameter.dtype == self._outer.weights[name].dtype:
                decays[name] = decays.get(name, 1.0) * factors[id(parameter)]

    def _follow(self, lossy_specs: Mapping[str, Spec]) -> None:
        """Changes no momentum, since the recipe of local steps is the same for every method."""
        self.lossy_specs = lossy_specs

    def _follow_recipe(self) -> None:
        everything = [(weight, Uncompressed()) for weight in self.parameters.all().values()]
        for momentum in self.momenta:
            self.options.apply_to(momentum, everything)
            momentum.outer_gain = self._outer.learning_rate / (1 - self._outer_momentum)

    def _lengthened(self) -> set[str]:
        """The outer learning rate would ruin an optimizer whose momentum was not lowered."""
        pairs = zip(self.parameters.optimizers, self.momenta, strict=True)
        suited = (optimizer for optimizer, momentum in pairs if momentum.follows_recipe)
        return {name for optimizer in suited for name in self.parameters.names_in(optimizer)}

    # A sync.

    def _sync(self) -> None:
        """Averages the pseudo-gradients, takes the outer step, and overwrites the parameters."""
        reducer, outer, parameters = self.compressing, self._outer, self._followed()
        reducer.meter.charge("update")
        with shielded():
            if not self._is_syncing:
                self._launch_pseudo_gradients()
                self._is_syncing = True
            try:
                reducer.finish(stands_for=self._interval.steps)
            except StallError as error:
                raise StallError(f"{error} {SKIPPING_ADVICE}") from None
            finally:
                self._is_syncing = reducer.is_pending
            reducer.commit()
            reducer.position.step += 1
            means, self._pseudo_gradients = self._pseudo_gradients.values, Tensors({}, {})
            metadata = means[METADATA].tolist()
            lagging = set(filter(reducer.config.lags, outer.weights))
            nodes = len(self._nodes)
            outer.step(means, metadata, self._lengthened(), lagging, nodes, self._outer_momentum)
            any_has_written = bool(metadata[0])
            self._repairs_in_a_row = (self._repairs_in_a_row + 1) * any_has_written
            if any_has_written:
                self._average_written()
            for name, weight in outer.weights.items():
                local_part(parameters[name]).copy_(weight)
            self._go_to(outer, _Interval())
        reducer.meter.charge("decode")
        self._confine_model()
        with reducer.meter.charging("wait", "buffers"):
            self._model.parameters_were_replaced(are_alike=True)

    def _begin_sync(self) -> None:
        outer, kept = self._outer, self._interval.trained & self.parameters.all().keys()
        outer.weights = {name: weight for name, weight in outer.weights.items() if name in kept}
        with shielded():
            self._pseudo_gradients = tensors = Tensors(outer.templates(), {})
        tensors.order = dict.fromkeys(tensors.templates)
        self.compressing.begin(tensors)
        self.compressing.announce()

    def _launch_pseudo_gradients(self) -> None:
        reducer, interval, parameters = self.compressing, self._interval, self.parameters.all()
        if not reducer.is_pending:
            self._begin_sync()
        tensors = self._pseudo_gradients
        for name, weight in self._outer.weights.items():
            spec = reducer.config.spec_for(name, weight)
            lossy_steps = interval.steps if spec and not spec.lossless else 0
            change = self._outer.pseudo_gradient(name, local_part(parameters[name]), lossy_steps)
            tensors.put(name, change.zero_() if name in interval.written else change)
            reducer.meter.charge("encode")
            if reducer.only_reads(name):  # the metadata will sample it yet
                reducer.mark_ready(name)
            reducer.poll()
        lengthened = {n: tensors.values[n] for n in self._lengthened() & tensors.values.keys()}
        tensors.put(METADATA, metadata := tensors.templates[METADATA])
        seed, has_written = reducer.position.step, bool(interval.written)
        self._outer.fill_metadata(metadata, lengthened, seed, has_written=has_written)

    def _average_written(self) -> None:
        """Averages whole, and with no outer step, the parameters that any rank's script wrote."""
        waiter, parameters = self.compressing.waiter(), self._own_parts(self._followed())
        transport, weights = waiter.transport, self._outer.weights
        own = sorted(self._interval.written & weights.keys())
        everyones = handshake.gather_json(waiter, "hvd_sparse.written", own, "written weights")
        names = sorted(set().union(*everyones))
        sums = [
            transport.allreduce(f"hvd_sparse.written.{index}", weights[n].copy_(parameters[n]))
            for index, n in enumerate(names)
        ]
        for name, work in zip(names, sums, strict=True):
            weights[name].copy_(waiter.wait(work, [name], "allreduce")).div_(transport.size)
            self._outer.momenta.pop(name, None)
        self.compressing.rollback(names, restores=False)
        size = sum(weights[name].nbytes for name in names)
        self.compressing.meter.add_traffic(ring_bytes(size, transport.size), len(names) + 1)
        is_costly = 100 * size > sum(weight.nbytes for weight in weights.values())
        if self._repairs_in_a_row == MOST_REPAIRS_IN_A_ROW and is_costly:
            warnings.warn(
                f"The script keeps writing to {list_names(names)} between steps, so local_steps"
                " averages them uncompressed. Write small changes, such as a clamp, through .data.",
                stacklevel=1,
            )
