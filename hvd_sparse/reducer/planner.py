"""Keeps a reducer's plan current, builds the plan's buckets, and prepares their inputs."""

import dataclasses
import enum
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hvd_sparse.allreduce.bucket import Bucket
from hvd_sparse.allreduce.dense import DenseBucket
from hvd_sparse.allreduce.factory import make_bucket
from hvd_sparse.allreduce.feedback import without_basis
from hvd_sparse.allreduce.residuals import Residuals
from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.allreduce.splits import Entry
from hvd_sparse.codecs import Spec, Uncompressed
from hvd_sparse.reducer import buckets as fitting
from hvd_sparse.reducer.autotune import Autotuner
from hvd_sparse.reducer.config import Config, are_mostly_small, carried_momentum
from hvd_sparse.reducer.guard import INTERVAL_STEPS, Guard
from hvd_sparse.reducer.link import LINK, to_saved
from hvd_sparse.reducer.masks import Pattern, pattern_of
from hvd_sparse.reducer.metrics import Meter, Sample
from hvd_sparse.reducer.plan import Plan, Proposal, agree_on_plan
from hvd_sparse.reducer.rules import Rules
from hvd_sparse.reducer.step import Step
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.transport.work import Waiter

# Keys of `Position.settings`, which is saved with the error-feedback state.
LEVEL = "auto_rung"  # the index of the method that `auto` has chosen
BACKUPS = "backups"  # present if the reducer keeps backups for a rollback
MASKS = "masks"  # for each tensor in the plan's order, whether it has a mask, or null
# A learning rate that falls by more than this factor at once has reached zero but for rounding, as
# at the end of a cosine schedule.
LARGEST_RESCALE = 1e4
RATES = "rescale_rates"  # a key too: each tensor's learning rate at its last launch


class CountedBy(enum.Enum):
    """Which source has the most reliable count of the steps taken."""

    CALLER = enum.auto()  # at first, and after it has loaded a checkpoint
    SAVED_FEEDBACK = enum.auto()
    REDUCER = enum.auto()


@dataclass
class Position:
    """The step that training has reached, which ends the warm-up, and the choices made so far."""

    step: int = 0
    counted_by: CountedBy = CountedBy.CALLER
    # JSON values, equal on all ranks and saved with the residuals. A missing key means its default.
    settings: dict[str, Any] = field(default_factory=dict)
    saved_ranks: int = 0  # how many ranks saved the loaded state, or 0 if they had no plan yet


class Inputs:
    """Weights the inputs of a method with its own momentum, and applies `rescale=lr`."""

    def __init__(self) -> None:
        self.guard = Guard()
        self.learning_rates: Mapping[str, float] = {}  # this step's
        self._weights: dict[str, float] = {}
        self._rescaled: set[str] = set()
        self._last_rates: dict[str, float] = {}
        self._first_step = 0

    def follow(
        self, config: Config, lossy: Mapping[str, Spec], nodes: Nodes, saved: dict[str, Any]
    ) -> None:
        # A method's momentum M sums about 1 / (1 - M) gradients. Weighting the inputs by 1 - M
        # makes it their mean, which suits clipping, weight decay, and any later method.
        carried = {name: carried_momentum(spec) for name, spec in lossy.items()}
        weighted = carried if config.applies_recipes else {}
        self._weights = {name: 1 - factor for name, factor in weighted.items() if factor}
        self._rescaled = {name for name, spec in lossy.items() if spec.rescale}
        self._first_step = config.warmup_steps
        rates = saved.pop(RATES, None) or {}
        self._last_rates = {name: rate for name, rate in rates.items() if name in self._rescaled}
        if self._rescaled:
            saved[RATES] = self._last_rates
        self.guard.follow(config, lossy if config.guards_residuals else {}, nodes)

    def prepare(self, bucket: Bucket, tensors: list[Tensor], step: int) -> list[Tensor]:
        if step < self._first_step:
            return tensors
        if self._rescaled:
            self._rescale(bucket)
        if step % INTERVAL_STEPS == 0:
            self.guard.measure(bucket, tensors, step)
        return [
            tensor.float() * self._weights[name] if name in self._weights else tensor
            for name, tensor in zip(bucket.names, tensors, strict=True)
        ]

    def _rescale(self, bucket: Bucket) -> None:
        """Keeps learning rate times residual constant: that is the update still to be applied."""
        factors = {}
        for name in self._rescaled.intersection(bucket.names, self.learning_rates):
            rate = self.learning_rates[name]
            last = self._last_rates.get(name, rate)
            self._last_rates[name] = rate
            if last != rate and last < LARGEST_RESCALE * rate:
                factors[name] = last / rate
        feedback = bucket.state_dict() if factors else {}
        for name, factor in factors.items():
            self.guard.residual_was_scaled(name, factor)
            for piece in feedback.get(name, ()):
                if piece.is_unsent:
                    piece.values.mul_(factor)


class Planner:
    """Owns the plan. `count_steps` gives the caller's own count of its steps, if it has one."""

    def __init__(
        self,
        config: Config,
        residuals: Residuals,
        meter: Meter,
        count_steps: Callable[[], int | None],
    ) -> None:
        self.config = config
        self.plan: Plan | None = None  # until the ranks have one, nothing may be launched early
        self.is_current = False  # if false, the next status allreduce asks for an agreement
        self.position = Position()
        self.order: list[str] = []
        # The lossy specs after the warm-up. Each plan, and each choice of `auto`, makes a new dict.
        self.lossy_specs: dict[str, Spec] = {}
        self.inputs = Inputs()
        self._autotuner: Autotuner | None = None
        self.sparse: dict[str, int] = {}  # sparse_dim() of each tensor known to be sparse
        self.clears_feedback = False  # asks all ranks to clear theirs at the next agreement
        self.signature: dict[str, tuple[object, ...]] = {}  # of the tensors that the plan is for
        self._residuals = residuals
        self._meter = meter
        self._count_steps = count_steps
        self._built: list[Bucket] | None = None
        self._built_specs: list[Spec] = []

    def outdate(self) -> None:
        self.is_current = False

    def forget(self) -> None:
        self.is_current = False
        self.plan = None

    def set_rules(self, rules: Rules) -> None:
        self.config = dataclasses.replace(self.config, rules=rules)
        self.position.settings.pop(LEVEL, None)
        self.outdate()

    def recount(self) -> None:
        """Takes the step from the caller's count again, unless loaded error feedback has set it."""
        if self.position.counted_by is CountedBy.REDUCER:
            self.position.counted_by = CountedBy.CALLER
        self.outdate()

    def restore(self, position: Position, order: list[str]) -> None:
        self.go_to(position)
        self.order = order
        self.clears_feedback = False
        self.signature = {}

    def go_to(self, position: Position) -> None:
        self.position = position
        self.outdate()

    def counted_steps(self) -> int:
        position = self.position
        counted = self._count_steps() if position.counted_by is CountedBy.CALLER else None
        return position.step if counted is None else counted

    def next_config(self, templates: Mapping[str, Tensor]) -> Config:
        """Returns the settings that an agreement would put in force now."""
        masked = frozenset(name for name, has_mask in self._masks().items() if has_mask)
        return dataclasses.replace(
            self.config.resumed_at(self.position.step, self.position.settings.get(LEVEL)),
            masked=masked,
            compresses_small=are_mostly_small(templates.values()),
        )

    def check(self, templates: Mapping[str, Tensor]) -> None:
        has_joined = self.plan is not None and self.plan.transport.has_been_absent
        if has_joined or self.signature != _signature_of(templates):
            self.outdate()

    def uncompressed_groups(self, templates: Mapping[str, Tensor]) -> list[list[str]]:
        """Returns the groups that need not wait for the status, since any new plan has them too."""
        groups = self.plan.uncompressed if self.plan else []
        if self.is_current or not groups:
            return groups
        return [
            [n for n in group if n in templates and self.config.spec_for(n, templates[n]) is None]
            for group in groups
        ]

    def agree(self, waiter: Waiter, tensors: Tensors, checksum: int) -> Plan:
        """Agrees on a new plan and adopts it. It needs every rank, waits, and cannot be resumed."""
        templates, known_masks = tensors.templates, self._masks()
        for name in templates:
            if (tensor := tensors.get(name)) is not None and tensor.is_sparse:
                self.sparse[name] = tensor.sparse_dim()
        proposal = Proposal(
            # The old order stays, so that the residuals keep their owners.
            order=[*self.order, *tensors.order],
            step=self.counted_steps(),
            level=self.position.settings.get(LEVEL),
            # A save without this key was made on a low-latency link.
            link=self.position.settings.get(LINK, to_saved(None, self.position.saved_ranks)),
            sparse=self.sparse,
            shared_checksum=checksum,
            clears_feedback=self.clears_feedback,
            keeps_backups=BACKUPS in self.position.settings,
            masks=known_masks,
            patterns=self._patterns(tensors, known_masks) if waiter.transport.rank < 2 else {},
        )
        plan = self.plan = agree_on_plan(waiter, self.config, templates, proposal)
        self.is_current = True
        self.clears_feedback = False
        self.order = plan.order
        if plan.keeps_backups:
            self.position.settings[BACKUPS] = True
        if plan.masks:
            self.position.settings[MASKS] = [plan.masks.get(name) for name in plan.order]
        self.sparse = dict(plan.sparse)
        self.position.step = plan.step
        self.position.counted_by = CountedBy.REDUCER
        if plan.link is not None or LINK in self.position.settings:
            self.position.settings[LINK] = to_saved(plan.link, waiter.transport.size)

        # A tensor with a new shape, as after pruning, starts afresh.
        old, self.signature = self.signature, _signature_of(templates)
        feedback = {
            name: pieces
            for name, pieces in self._residuals.pieces().items()
            if name in templates and (name not in old or old[name][0] == templates[name].shape)
        }
        self._residuals.replace(without_basis(feedback) if plan.shared_state_differs else feedback)
        tunes = bool(self.config.autos) and not plan.is_on_nvlink
        level = plan.level
        if self.config.autos and not tunes:
            level = self.position.settings[LEVEL] = 0
        self._use(self.next_config(templates).resumed_at(plan.step, level), plan, templates)
        self._autotuner = Autotuner(self.config, plan, templates) if tunes else None
        return plan

    def buckets(self, templates: Mapping[str, Tensor]) -> list[Bucket]:
        """Returns this step's buckets, rebuilt if a spec has changed. None may be in flight."""
        plan, step = self.plan, self.position.step
        assert plan is not None
        if self._autotuner and self._autotuner.level != self.config.level:
            self._use(
                dataclasses.replace(self.config, level=self._autotuner.level), plan, templates
            )
        config = self.config
        has_settled = step >= config.warmup_steps and not config.has_ramp
        specs = config.specs if has_settled else config.specs_at(step)
        if self._built is self._residuals.buckets and self._built_specs == specs:
            return self._built

        buckets = [[self._entry(name, templates[name]) for name in names] for names in plan.buckets]
        if config.groups is None:
            buckets = fitting.join(buckets, templates, plan.link)
        transport, nodes = plan.transport, plan.nodes
        is_in_place = step < config.first_deferred_step and fitting.sum_in_place(
            buckets, templates, transport
        )
        with_owners = len(buckets) - fitting.count_without_owners(buckets, len(nodes), plan.link)

        def build(index: int, entries: list[Entry]) -> Bucket:
            shapes = [templates[entry.name].shape for entry in entries]
            label, device = f"{plan.channel}.{index}", templates[entries[0].name].device
            if is_in_place:
                dtypes = [templates[entry.name].dtype for entry in entries]
                averages = config.op == "Average"
                return DenseBucket(
                    transport, label, entries, nodes, device, dtypes, averages=averages
                )
            return make_bucket(
                transport, label, entries, shapes, nodes, device, index >= with_owners
            )

        self._built = None
        self._residuals.move_into(lambda: [build(*bucket) for bucket in enumerate(buckets)])
        self._built = self._residuals.buckets
        self._built_specs = specs
        if not transport.is_within_node:
            self._meter.describe(self._built, config, transport.size, plan.link)
        return self._built

    def share_measurements(self, step: Step) -> None:
        """Starts to gather the guard's norms and `auto`'s timings. Call it after the launches."""
        if self.inputs.guard.has_measured:
            self.inputs.guard.send_to_host()
        if self._autotuner is not None and step.all_present:
            self._autotuner.ask(step.waiter)

    def choose_next_method(self, waiter: Waiter) -> None:
        """Lets `auto` choose from the timings that were shared. It may wait for them."""
        if self._autotuner is not None:
            with self._meter.charging("wait", "choice of method"):
                self._autotuner.hear(waiter)

    def learn_from(self, step: Step, sample: Sample | None) -> None:
        """Records what a finished step has shown: its sparse tensors, timings and norms."""
        if step.found_sparse:
            self.sparse.update(step.found_sparse)
            self.outdate()
        if self._autotuner is not None:
            self.position.settings[LEVEL] = self._autotuner.level
            if sample is not None:
                self._autotuner.add(sample)
        if self.inputs.guard.has_measured:
            self.inputs.guard.judge()

    def _masks(self) -> dict[str, bool]:
        """Returns whether each matrix has a mask, for those that the ranks have examined."""
        pairs = zip(self.order, self.position.settings.get(MASKS, ()), strict=False)
        return {name: has_mask for name, has_mask in pairs if has_mask is not None}

    def _patterns(self, tensors: Tensors, known: Collection[str]) -> dict[str, Pattern | None]:
        """Samples each matrix only once, so that a resumed run keeps its methods."""
        return {
            name: pattern_of(weight, tensors.get(name))
            for name, weight in tensors.templates.items()
            if name not in known
            and name not in self.sparse
            and self.config.may_fill_zeros(name, weight)
        }

    def _entry(self, name: str, template: Tensor) -> Entry:
        spec = self.config.spec_for(name, template) or Uncompressed()
        return Entry(name, template.numel(), self.config.at_step(spec, self.position.step))

    def _use(self, config: Config, plan: Plan, templates: Mapping[str, Tensor]) -> None:
        self.config = config
        self.lossy_specs = config.lossy_specs(
            {n: templates[n] for names in plan.buckets for n in names}
        )
        self.inputs.follow(config, self.lossy_specs, plan.nodes, self.position.settings)


def _signature_of(templates: Mapping[str, Tensor]) -> dict[str, tuple[object, ...]]:
    return {name: (like.shape, like.dtype, like.device) for name, like in templates.items()}
