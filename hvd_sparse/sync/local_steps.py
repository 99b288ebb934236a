"""`local_steps=H`: nodes step alone, and every H steps they exchange their weights' changes.

The script's gradients go through their usual engine, uncompressed, which after any warm-up reaches
only this node's ranks. A second engine, which has the script's method, reduces the changes.
"""

import dataclasses
import enum
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.codecs import Uncompressed
from hvd_sparse.errors import StallError
from hvd_sparse.reducer.config import Config
from hvd_sparse.reducer.metrics import ring_bytes
from hvd_sparse.reducer.reducer import Reducer
from hvd_sparse.reducer.rules import read_rules
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.sync import snapshots
from hvd_sparse.sync.momentum import Momentum, family_of
from hvd_sparse.sync.outer_optimizer import TALLY, OuterOptimizer
from hvd_sparse.sync.parameters import Parameters, version_of
from hvd_sparse.transport import handshake
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.diagnose import list_names
from hvd_sparse.transport.node import connect_node
from hvd_sparse.transport.work import shielded

MOST_REPAIRS_IN_A_ROW = 3
JOIN_REFUSAL = (
    "does not work with local_steps: a rank that has joined takes no steps, so it would miss the"
    " exchanges. Give every rank as many batches, as DistributedSampler does, and leave it out."
)
SKIPPING_ADVICE = (
    "With local_steps, all nodes must call step() equally often. To skip a batch on one node, call"
    " zero_grad() and then step()."
)


class Phase(enum.Enum):
    """Whom the gradients reach."""

    UNMET = enum.auto()  # these ranks have yet to find their nodes, and where training stands
    TOGETHER = enum.auto()  # all ranks: in the warm-up, or as the only rank
    APART = enum.auto()  # this node's ranks


@dataclass
class Period:
    """What has happened on this rank since the last exchange."""

    steps: int = 0  # skipped ones too, so that all nodes count alike
    stepped: set[int] = field(default_factory=set)  # the optimizers that have had this step's turn
    trained: set[str] = field(default_factory=set)
    # By the script, as when it loads a checkpoint. Such a jump must not be compressed.
    written: set[str] = field(default_factory=set)


def gradient_config(config: Config) -> Config:
    return dataclasses.replace(config, rules=read_rules("none", ()))


class LocalSteps:
    """Counts steps, and exchanges the changes when they are due. Any method may wait."""

    def __init__(
        self,
        parameters: Parameters,
        momenta: Sequence[Momentum],
        gradients: Reducer,
        config: Config,
    ) -> None:
        self.parameters = parameters
        self._momenta = momenta
        self.gradients = gradients
        self.warmup_steps = config.warmup_steps
        self._length = config.local_steps
        self._outer_momentum = config.recipe_for(Uncompressed()).outer_momentum
        own = dataclasses.replace(
            config, given_warmup_steps=0, exclude=(*config.exclude, TALLY), groups=None
        )
        self.engine = Reducer(gradients.transport, own, meter=gradients.meter)
        self.phase = Phase.UNMET
        self.nodes: Nodes = []
        self.shared = OuterOptimizer()
        self.period = Period()
        self._warmup_left = 0
        self._versions: dict[str, int] = {}  # of the weights, as the last step left them
        self.after_exchange: Callable[[], None] = lambda: None
        self._is_exchanging = False  # still so after Ctrl-C or a timeout
        self._repairs_in_a_row = 0

    def meet(self) -> None:
        """Finds the nodes. Ranks that are not at the same place of one run start a new period."""
        if self.phase is not Phase.UNMET:
            return
        if self.engine.is_alone:
            self.phase = Phase.TOGETHER
            self.shared, self.period = OuterOptimizer(), Period()
            return
        self.notice_writes()
        with shielded():
            active = self.parameters.active()
            progress = [self.period.steps, snapshots.checksum(self.shared.weights)]
            own = [self.gradients.planner.counted_steps(), progress, snapshots.checksum(active)]
            fresh = OuterOptimizer()
            fresh.take(active)
            self.nodes = self.engine.meet(Tensors(fresh.templates(), {})).nodes
            waiter = self.engine.waiter()
            terms = {"warmup_steps": str(self.warmup_steps)}
            everyones = handshake.agree(waiter, "the optimizer", terms, own)
        steps, progresses, checksums = zip(*everyones, strict=True)
        if not self.shared.weights or any(theirs != progress for theirs in progresses):
            self.shared, self.period = fresh, Period()
        if not self.period.steps and len(set(checksums)) > 1:  # the next step averages them
            self.period = Period(self._length - 1, trained=set(active), written=set(active))
        self._warmup_left = self.warmup_steps - steps[0]
        self.phase = Phase.TOGETHER
        self._follow_recipe()
        if self._warmup_left <= 0:
            self._part()

    def is_apart(self) -> bool:
        """At first and after a restart, it needs every rank."""
        self.meet()
        return self.phase is Phase.APART

    def restart(self, transport: Transport | None) -> None:
        """Every rank must call it. The next meeting keeps the period if all have the same one."""
        self.engine.set_transport(transport)
        self.gradients.set_transport(transport)
        self.phase = Phase.UNMET
        self._is_exchanging = False

    def go_to(self, shared: OuterOptimizer, period: Period) -> None:
        """For weights that belong to this period as they are now."""
        self.shared, self.period = shared, period
        self._note_versions()

    def before_update(self) -> None:
        self.meet()
        if self.phase is not Phase.APART:
            return
        if self._is_exchanging:
            self._exchange()
        self.notice_writes()
        with shielded():
            self.shared.take(active := self.parameters.active())
        # A frozen parameter that keeps a gradient of zeros goes on moving by its momentum.
        coasting = (name for name, weight in self._followed().items() if weight.grad is not None)
        self.period.trained.update(active, coasting)
        self._follow_recipe()
        is_last = self.period.steps + 1 >= self._length and len(self.parameters.optimizers) == 1
        if is_last and not self.engine.is_pending:
            self._open()  # the roll call travels during the update

    def after_update(self, optimizer_index: int, *, was_applied: bool = True) -> None:
        if self.phase is Phase.APART:
            if was_applied:
                self._note_decay(self.parameters.optimizers[optimizer_index])
            self._note_versions()
            self.period.steps += self._ends_step(optimizer_index)
            if self.period.steps >= self._length:
                self._exchange()
        elif was_applied and not self.engine.is_alone:
            self._warmup_left -= self._ends_step(optimizer_index)
            if self._warmup_left <= 0:
                self.shared, self.period = OuterOptimizer(), Period()
                self._part()

    def flush(self) -> bool:
        """Ends the period early, and tells whether it had any step."""
        if not (self.is_apart() and (self.period.steps or self.period.stepped)):
            return False
        self.period.steps += bool(self.period.stepped)
        self.notice_writes()
        self._exchange()
        return True

    def notice_writes(self) -> None:
        parameters = self.parameters.all()
        for name in self._versions.keys() & parameters.keys():
            if version_of(parameters[name]) != self._versions[name]:
                self.period.written.add(name)

    def _note_versions(self) -> None:
        self._versions = {name: version_of(p) for name, p in self._followed().items()}

    def _followed(self) -> dict[str, Tensor]:
        return {n: p for n, p in self.parameters.all().items() if n in self.shared.weights}

    def _part(self) -> None:
        plan, waiter = self.engine.planner.plan, self.engine.waiter()
        assert plan is not None
        has_nccl = waiter.transport.has_nccl and plan.device.is_async
        node = connect_node(waiter, self.nodes, has_nccl=has_nccl)
        self.gradients.set_transport(node)
        self.phase = Phase.APART
        self._note_versions()

    def _ends_step(self, optimizer_index: int) -> bool:
        """A step is over when each optimizer has had its turn, or when one has its next."""
        stepped = self.period.stepped
        if is_next_turn := optimizer_index in stepped:
            stepped.clear()
        stepped.add(optimizer_index)
        if have_all := len(stepped) == len(self.parameters.optimizers):
            stepped.clear()
        return have_all or is_next_turn

    def _note_decay(self, optimizer: torch.optim.Optimizer) -> None:
        if getattr(optimizer, "found_inf", False):  # a fused optimizer skips within its step()
            return
        factors = {}
        for group in optimizer.param_groups:
            is_decoupled = group.get("decoupled_weight_decay", family_of(optimizer) == "muon")
            if is_decoupled and group.get("weight_decay"):
                factor = 1 - float(group["lr"]) * float(group["weight_decay"])
                factors.update({id(p): factor for p in group["params"] if p.grad is not None})
        decays = self.shared.decays
        for name, parameter in self._followed().items() if factors else ():
            if id(parameter) in factors and parameter.dtype == self.shared.weights[name].dtype:
                decays[name] = decays.get(name, 1.0) * factors[id(parameter)]

    def _follow_recipe(self) -> None:
        """It is for every parameter, whatever its method."""
        everything = [(weight, Uncompressed()) for weight in self.parameters.all().values()]
        for momentum in self._momenta:
            momentum.follow(self.engine.planner.config, everything)
            momentum.outer_rate = self.shared.rate / (1 - self._outer_momentum)

    def _lengthened(self) -> set[str]:
        """The outer rate would ruin an optimizer whose momentum the recipe has not lowered."""
        pairs = zip(self.parameters.optimizers, self._momenta, strict=True)
        suited = (optimizer for optimizer, momentum in pairs if momentum.follows_recipe)
        return {name for optimizer in suited for name in self.parameters.names_in(optimizer)}

    def _open(self) -> None:
        shared, kept = self.shared, self.period.trained & self.parameters.all().keys()
        shared.weights = {name: weight for name, weight in shared.weights.items() if name in kept}
        with shielded():
            tensors = Tensors(shared.templates(), {})
        tensors.order = dict.fromkeys(tensors.templates)
        self.engine.begin(tensors)
        self.engine.open()

    def _exchange(self) -> None:
        engine, parameters = self.engine, self._followed()
        engine.meter.charge("update")
        with shielded():
            if not self._is_exchanging:
                self._send()
                self._is_exchanging = True
            try:
                engine.reduce(steps=self.period.steps)
            except StallError as error:
                raise StallError(f"{error} {SKIPPING_ADVICE}") from None
            finally:
                self._is_exchanging = engine.is_pending
            engine.commit()
            engine.planner.position.step += 1
            means = engine.tensors.values
            tally = means[TALLY].tolist()
            lagging = set(filter(engine.planner.config.lags, self.shared.weights))
            self.shared.step(
                means, tally, self._lengthened(), lagging, len(self.nodes), self._outer_momentum
            )
            self._repairs_in_a_row = (self._repairs_in_a_row + 1) * bool(tally[0])
            if tally[0]:
                self._average_written()
            for name, weight in self.shared.weights.items():
                parameters[name].copy_(weight)
            engine.tensors = Tensors({}, {})
            self.period = Period()
            self._note_versions()
        engine.meter.charge("decode")
        self.after_exchange()

    def _send(self) -> None:
        engine, parameters = self.engine, self.parameters.all()
        if not engine.is_pending:
            self._open()
        tensors, config = engine.tensors, engine.planner.config
        for name, weight in self.shared.weights.items():
            spec = config.spec_for(name, weight)
            lossy_steps = self.period.steps if spec and not spec.lossless else 0
            change = self.shared.change_of(name, parameters[name], lossy_steps)
            tensors.put(name, change.zero_() if name in self.period.written else change)
            engine.meter.charge("encode")
            if engine.round is not None and engine.round.only_reads(name):  # the tally needs it yet
                engine.offer(name)
            engine.poll()
        lengthened = {
            name: tensors.values[name] for name in self._lengthened() & tensors.values.keys()
        }
        tensors.put(TALLY, tally := tensors.templates[TALLY])
        seed, has_written = engine.planner.position.step, bool(self.period.written)
        self.shared.fill_tally(tally, lengthened, seed, has_written=has_written)

    def _average_written(self) -> None:
        """Weights that any rank's script has written are averaged whole, with no outer rate."""
        waiter, parameters = self.engine.waiter(), self.parameters.all()
        transport, shared = waiter.transport, self.shared.weights
        own = sorted(self.period.written & shared.keys())
        everyones = handshake.gather_json(waiter, "hvd_sparse.written", own, "written weights")
        names = sorted(set().union(*everyones))
        sums = [
            transport.allreduce(f"hvd_sparse.written.{index}", shared[name].copy_(parameters[name]))
            for index, name in enumerate(names)
        ]
        for name, collective in zip(names, sums, strict=True):
            shared[name].copy_(waiter.wait(collective, [name], "allreduce")).div_(transport.size)
            self.shared.momenta.pop(name, None)
        self.engine.discard_some(names)
        size = sum(shared[name].nbytes for name in names)
        self.engine.meter.add_traffic(ring_bytes(size, transport.size), len(names) + 1)
        is_costly = 100 * size > sum(weight.nbytes for weight in shared.values())
        if self._repairs_in_a_row == MOST_REPAIRS_IN_A_ROW and is_costly:
            warnings.warn(
                f"The script keeps writing to {list_names(names)} between steps, so local_steps"
                " averages them uncompressed. Write small changes, such as a clamp, through .data.",
                stacklevel=1,
            )
