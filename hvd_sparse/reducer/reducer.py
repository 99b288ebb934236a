"""Reduces named tensors over the ranks, step after step.

    engine.begin(tensors)
    engine.offer(name)      # for each tensor that is final early, so that it can leave
    engine.reduce()         # all now hold the result
    engine.commit()         # or discard(), if the result will not be used
    engine.end_step()

Only `reduce`, `settle` and the methods that say so may wait for the peers.
"""

import contextlib
import dataclasses
import enum
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from torch import Tensor

from hvd_sparse.allreduce.bucket import Result
from hvd_sparse.allreduce.feedback import (
    BASIS,
    METHOD_ROLES,
    MOMENTUM,
    Feedback,
    merged,
    shared_checksum,
    with_roles,
)
from hvd_sparse.allreduce.residuals import Residuals
from hvd_sparse.devices import HOST, Reading, device_of
from hvd_sparse.errors import StallError
from hvd_sparse.reducer.config import Config
from hvd_sparse.reducer.deferred import DelayedGradient, DelayState
from hvd_sparse.reducer.guard import DiscardWatch
from hvd_sparse.reducer.metrics import Meter, ring_bytes
from hvd_sparse.reducer.plan import Plan
from hvd_sparse.reducer.planner import LEVEL, MASKS, Planner, PlanState, Position
from hvd_sparse.reducer.step import Round
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.wait import Waiter
from hvd_sparse.transport.work import advance_all, advance_next, shielded


class StepState(enum.Enum):
    """Where a step is. It passes through these in order, and ends in a commit or a discard."""

    IDLE = enum.auto()
    ACCUMULATING = enum.auto()  # the peers know nothing of it yet
    SENDING = enum.auto()  # the roll call has counted this rank in
    WAITING = enum.auto()  # all has left that this step will wait for
    REDUCED = enum.auto()  # the residuals hold a part of tensors that nobody has used yet


class Reducer:
    """One stream of reductions. With no transport, or as the only rank, it sends nothing."""

    def __init__(
        self,
        transport: Transport | None,
        config: Config,
        count_steps: Callable[[], int | None] = lambda: None,
        meter: Meter | None = None,
    ) -> None:
        self.transport = transport
        self.made_at_ns = time.monotonic_ns()
        self.state = StepState.IDLE
        self.meter = meter or Meter(transport)
        self.residuals = Residuals()
        self.delayed = DelayedGradient(self.meter)
        self.planner = Planner(config, self.residuals, self.meter, count_steps)
        self.tensors = Tensors({}, {})
        self.round: Round | None = None
        self.has_scaler = False  # on this rank, which will skip a step that overflows
        self.skips_overflows = False  # all ranks said so, in the latest step
        self._rescalings: list[tuple[Reading, tuple[str, ...] | None]] = []  # wait for `settle`
        # Of the latest result.
        self.is_lossy = False  # whether it left residuals
        self.is_compressed = False
        self.is_finite = True  # as far as anything has looked
        self._is_checked = True
        self.empty: list[str] = []  # tensors whose zeros stand for no result at all
        self._discards = DiscardWatch()

    @property
    def is_alone(self) -> bool:
        return self.transport is None or (self.transport.size == 1 and not self.transport.rehearses)

    @property
    def is_pending(self) -> bool:
        return self.state not in (StepState.IDLE, StepState.REDUCED)

    @property
    def is_known_finite(self) -> bool:
        return self.is_finite and self._is_checked

    @property
    def expects_commit(self) -> bool:
        """Whether a result is undecided, in a script that does not keep discarding them."""
        return self.state is StepState.REDUCED and not self._discards.is_habit(self.meter.steps)

    def waiter(self) -> Waiter:
        assert self.transport is not None
        return Waiter(self.transport, self.planner.config.timeout_s, self.planner.position.step)

    def begin(self, tensors: Tensors, rates: Mapping[str, float] | None = None) -> None:
        """Discards a result that was not committed. `rescale=lr` needs the learning `rates`."""
        self.discard()
        self.state = StepState.ACCUMULATING
        self.tensors = self.round.tensors if self.round else tensors
        self.planner.inputs.rates = rates or {}

    def open(self) -> Round | None:
        """Starts the roll call, unless there is no plan yet, when nothing can leave early."""
        if self.round is None and self.planner.state is not PlanState.NONE:
            with shielded():
                current = self._open(self.tensors)
                self.state = StepState.SENDING
                if self.planner.state is PlanState.CURRENT and not self.planner.config.staleness:
                    current.assign(self.planner.exchanges(current.waiter, self.tensors.templates))
        return self.round

    def offer(self, name: str) -> None:
        """On torch.distributed's NCCL, it waits once a step for the peers to begin theirs."""
        if (current := self.open()) is not None:
            current.offer(name)
            if current.must_wait_for_status:
                with self._resumably():
                    current.wait_for_status()
                current.start_complete_buckets()

    def poll(self) -> None:
        """For every hook. On a GPU hooks are microseconds apart, so each looks at one bucket."""
        plan = self.planner.plan
        if plan is not None and plan.device.is_async:
            advance_next()
        else:
            advance_all()

    def meet(self, tensors: Tensors) -> Plan:
        """Needs every rank, and waits. Agrees on a plan now, and not in the first step."""
        self._abandon()
        self.tensors = tensors
        with self._resumably():
            (current := self._open(tensors)).wait_for_status()
            self._agree(current)
        self.round = None
        assert self.planner.plan is not None
        return self.planner.plan

    def reduce(
        self, *, is_present: bool = True, divides_by_present: bool = False, steps: int = 1
    ) -> None:
        """After Ctrl-C or a `StallError`, another call goes on waiting.

        A rank that is not present only serves the others' step, with zeros. The tensors stand for
        the gradients of so many `steps`.
        """
        with self._resumably():
            if self.is_alone:
                self._reduce_alone()
                return
            current = self.round or self._open(self.tensors, is_present=is_present)
            if self.state is not StepState.WAITING:
                self.state = StepState.SENDING
                self._send(current, divides_by_present=divides_by_present)
                self.state = StepState.WAITING
            current.finish(skips_overflows=self.skips_overflows)
            if (tuner := self.planner.autotuner) is not None:
                with self.meter.charging("wait", "choice of method"):
                    tuner.hear(current.waiter)
            self._conclude(current, steps)

    def is_held_by_all(self, tensors: Tensors, checksum: int, *, if_only_rank: bool) -> bool:
        """Waits, and tells whether all ranks that are present have tensors with this checksum.

        It asks through the next step's roll call, which a peer may have begun. So after a no, that
        step must follow.
        """
        with self._resumably():
            found = (self.round or self._open(tensors, checksum=checksum)).wait_for_status()
        is_held = found.has_same_checksum if found.present > 1 else if_only_rank
        if is_held:
            self.round = None
        return is_held

    def commit(self) -> None:
        if self.state is StepState.REDUCED:
            self.state = StepState.IDLE

    def discard(self) -> None:
        """Keeps the latest result from ever reaching the weights through the feedback."""
        if self.state is StepState.REDUCED:
            self.state = StepState.IDLE
            with shielded():
                self._void()
            if self.is_known_finite and not self.is_alone:
                staleness = self.planner.config.staleness
                self._discards.add(self.meter.steps, self.planner.lossy.values(), staleness)

    def discard_some(self, names: Collection[str]) -> None:
        """After a commit, takes it back for these tensors. It waits."""
        self.settle()
        with shielded():
            self._follow(dict.fromkeys(names, 0.0))

    def go_back(self) -> None:
        """Drops all that is left of steps that the script has undone, and has the peers do so."""
        with shielded():
            self._void()
        self.planner.went_back = True
        self.planner.outdate()

    def give_back(self, means: Mapping[str, Tensor]) -> None:
        """Returns averages that nobody could use to the feedback. Every rank must pass the same."""
        with shielded():
            if self.delayed.in_flight is None:
                self.residuals.add(means)
            else:  # lowrank's second phase has yet to read the residuals
                self.delayed.given_back.append({name: mean.clone() for name, mean in means.items()})

    def rescale(self, factors: Tensor, names: tuple[str, ...] | None = None) -> None:
        """Multiplies the residuals, as the script did the result, by a factor for each name.

        With no names, one factor tells how much larger all inputs will be from now on.
        """
        device = device_of(factors.device)
        with shielded():
            if device.is_async and self.delayed.state is DelayState.EMPTY:
                self.residuals.scale_on_device(factors, names)
                return
            self._rescalings.append((device.read(factors), names))
            if self.delayed.in_flight is None:
                self._apply_rescalings()

    def end_step(self) -> None:
        self.meter.stepped(self.planner.position.step)
        self.planner.position.step += 1

    def settle(self) -> None:
        """Waits for a delayed gradient that is in flight."""
        if self.delayed.in_flight is not None:
            with self._resumably():
                is_finite = self.delayed.wait(skips_overflows=self.skips_overflows)
                while self.delayed.given_back:
                    self.residuals.add(self.delayed.given_back.pop(0))
                if self.skips_overflows and not is_finite:
                    self.residuals.clear()
                self._apply_rescalings()
                if self.delayed.state is DelayState.VOID:
                    self._void()

    def flush(self, tensors: Tensors) -> bool:
        """Waits. Writes the delayed gradient over the tensors, and tells whether there was one."""
        if self.delayed.state is DelayState.EMPTY:
            return False
        if self.is_pending:
            raise RuntimeError(
                "flush() was called after backward(). Call it after step(), and before the next"
                " backward()."
            )
        self.discard()
        self.settle()
        with shielded():
            if not (results := self.delayed.take(tensors.templates)):
                return False
            self.tensors = tensors
            present = [name for name in tensors.templates if tensors.get(name) is not None]
            self.is_finite = self._deliver(results, present)
            if self.skips_overflows and not self.is_finite:
                self._void()
        self.is_compressed = self.is_lossy = True
        self.state = StepState.REDUCED
        return True

    def delayed_checksum(self) -> int | None:
        """After `settle`."""
        with shielded():
            held = self.delayed.feedback()
        return shared_checksum(held) if held else None

    def saved_state(self) -> tuple[list[str], Feedback]:
        """Waits. Returns the order of the tensors, which fixes who owns what, and the feedback."""
        self.settle()
        if self.state is StepState.REDUCED:  # whoever resumes will never commit it
            return self.planner.order, {}
        with shielded():
            return self.planner.order, merged(self.residuals.pieces(), self.delayed.feedback())

    def restore(self, position: Position, order: list[str], feedback: Feedback) -> None:
        if self.round is not None:
            self.drop_step()
        self.commit()
        with shielded():
            self.residuals.replace(with_roles(feedback, *METHOD_ROLES))
            self.delayed.replace(feedback)
            self._rescalings = []
        self.planner.restore(position, order)

    def take_over(self, earlier: "Reducer", *, keeps_step: bool) -> None:
        """Waits. Inherits the feedback of an engine that this one replaces."""
        order, feedback = earlier.saved_state()
        before = earlier.planner.position
        settings = {MASKS: before.settings[MASKS]} if MASKS in before.settings else {}
        position = dataclasses.replace(before if keeps_step else Position(), settings=settings)
        self.restore(position, order, feedback)
        self.planner.signature = earlier.planner.signature

    def drop_step(self) -> None:
        """Ends a step that was begun, with no result. The peers must drop theirs too."""
        if (current := self.round) is not None:
            if current.exchanges:
                work = current.run_out()
                self.residuals.replace({})
                if current.waiter.transport.is_ordered or current.is_in_place:
                    current.waiter.wait(work, (), "a reduction that no step has used")
                for device in {device_of(exchange.device) for exchange in current.exchanges}:
                    device.follow(device.side)  # the script may now write to its tensors
            current.abandon()
            self.round = None
            self.planner.forget()
        if self.is_pending:
            self.state = StepState.IDLE

    def set_transport(self, transport: Transport | None) -> None:
        self._abandon()
        self.transport = transport

    def _open(self, tensors: Tensors, *, is_present: bool = True, checksum: int = 0) -> Round:
        if self.planner.config.staleness:
            self.delayed.drive()
        self.round = Round(
            self.waiter(),
            tensors,
            self.planner,
            self.meter,
            is_present=is_present,
            checksum=checksum,
            has_scaler=self.has_scaler,
        )
        return self.round

    def _send(self, current: Round, *, divides_by_present: bool) -> None:
        planner = self.planner
        self.meter.begins_to_wait(planner.plan.device if planner.plan else HOST)
        current.start_groups()
        found = current.wait_for_status()
        self.settle()
        self.skips_overflows = found.have_scalers
        are_all_present = found.present == current.waiter.transport.size
        if not are_all_present:
            planner.outdate()
            if divides_by_present:
                current.scale = 1 / found.present
        elif found.wants_agreement:
            self._agree(current)
        elif not found.is_in_step:
            raise current.out_of_step()
        if are_all_present and not current.in_flight:
            current.assign(planner.exchanges(current.waiter, self.tensors.templates))
        delays = planner.config.delays(current.waiter.step)
        current.start_the_rest(are_all_present=are_all_present, delays=delays)
        if are_all_present and planner.autotuner is not None:
            planner.autotuner.ask(current.waiter)
        self.is_compressed = are_all_present and planner.config.compresses(current.waiter.step)
        entries = (entry for exchange in current.exchanges for entry in exchange.entries)
        self.is_lossy = not all(entry.spec.lossless for entry in entries)

    def _agree(self, current: Round) -> None:
        planner, tensors = self.planner, self.tensors
        for name in tensors.templates:
            if (tensor := tensors.get(name)) is not None and tensor.is_sparse:
                planner.sparse[name] = tensor.sparse_dim()
        checksum = shared_checksum(merged(self.residuals.pieces(), self.delayed.feedback()))
        try:
            plan = planner.agree(current.waiter, tensors, checksum)
        except BaseException:
            self._abandon()
            raise
        current.waiter = dataclasses.replace(current.waiter, step=plan.step)
        if plan.went_back:
            self._void()
        if plan.shared_state_differs:
            self.delayed.replace({})
        # The transport's own allreduce keeps no feedback, so it takes at once what a bucket left.
        uncompressed = {name for group in plan.uncompressed for name in group}
        self.residuals.add_unsent_to(uncompressed - current.started, tensors.dense)

    def _conclude(self, current: Round, steps: int) -> None:
        """Nothing here waits, so no interrupt can split it."""
        planner, templates = self.planner, self.tensors.templates
        self.is_finite = current.is_finite
        self._is_checked = not current.is_in_place
        self.empty = []
        delays = planner.config.delays(current.waiter.step)
        if delays or self.delayed.state is not DelayState.EMPTY:
            # The new tensors leave first, so that decoding the old ones overlaps with them.
            results = self.delayed.take(templates)
            sent = current.start_delayed() if delays else []
            if sent:
                assert planner.plan is not None
                # Horovod alone counts the calls that later phases would make.
                waiter = current.waiter
                holds_back = not (waiter.transport.is_ordered or planner.plan.is_direct)
                self.delayed.hold(sent, templates, waiter, current.scale, holds_back=holds_back)
            self.is_finite &= self._deliver(results, [n for bucket in sent for n in bucket.names])
        if self.skips_overflows and not self.is_finite:
            self._void()
        if current.found_sparse:
            planner.sparse.update(current.found_sparse)
            planner.outdate()
        self._account_for(current, steps)
        self.round = None
        self.state = StepState.REDUCED
        if planner.inputs.guard.has_measured:
            planner.inputs.guard.judge()

    def _account_for(self, current: Round, steps: int) -> None:
        transport, planner = current.waiter.transport, self.planner
        if transport.is_within_node:
            self.meter.summed_within_node()
            return
        dense = ring_bytes(
            sum(like.nbytes for like in self.tensors.templates.values()), transport.size
        )
        sample = self.meter.reduced(current.bytes_sent, steps * dense, current.collectives)
        if (tuner := planner.autotuner) is not None:
            planner.position.settings[LEVEL] = tuner.level
            if self.is_compressed:
                tuner.add(sample)

    def _deliver(self, results: Sequence[Result], replaced: Sequence[str]) -> bool:
        served = {name for result in results for name in result.names}
        self.empty = [name for name in replaced if name not in served]
        for name in self.empty:
            tensor = self.tensors.get(name)
            (
                tensor if tensor is not None and tensor.is_sparse else self.tensors.dense(name)
            ).zero_()
        return self.delayed.deliver(results, self.tensors, set(replaced))

    def _reduce_alone(self) -> None:
        """One rank has no exchange, so it applies at once what a larger job left unsent."""
        self.residuals.add_unsent_to(self.tensors.templates, self.tensors.dense)
        self.residuals.replace(with_roles(self.residuals.pieces(), MOMENTUM, BASIS))
        self._deliver(self.delayed.take(self.tensors.templates), ())
        self.is_compressed = self.is_lossy = False
        self.state = StepState.REDUCED

    def _apply_rescalings(self) -> None:
        rescalings, self._rescalings = self._rescalings, []
        for reading, names in rescalings:
            factors = reading.value().view(-1).tolist()
            if all(factor == 1 for factor in factors):
                continue
            if names is not None:
                self._follow(dict(zip(names, factors, strict=True)))
                continue
            self.residuals.scale(dict.fromkeys(self.residuals.pieces(), factors[0]))
            for (piece,) in self.delayed.feedback().values():
                piece.values.mul_(factors[0])

    def _follow(self, factors: Mapping[str, float]) -> None:
        """Follows the script's change of a result.

        A delayed gradient must stay alike on all ranks, and only a factor of zero is sure to be. It
        meets any other change itself, when the script sees it.
        """
        self.residuals.scale(factors)
        if 0 in factors.values():
            held = self.delayed.feedback()
            self.delayed.replace({name: held[name] for name in held if factors.get(name) != 0})

    def _void(self) -> None:
        """Clears the residuals and the delayed gradient, as soon as nothing is writing to them."""
        if self.delayed.in_flight is not None:
            self.delayed.state = DelayState.VOID
        else:
            self.delayed.replace({})
            self.residuals.clear()

    @contextlib.contextmanager
    def _resumably(self) -> Iterator[None]:
        """Ctrl-C and a timeout come only out of a wait, and leave all as it is."""
        with shielded():
            try:
                yield
            except (KeyboardInterrupt, StallError):
                raise
            except BaseException:
                self._abandon()
                raise

    def _abandon(self) -> None:
        """Drops work that cannot finish. The next step starts from a new agreement."""
        is_delayed = self.delayed.in_flight is not None
        if is_delayed:
            self.delayed.replace({})
            self._rescalings = []
        if is_delayed or (self.round is not None and self.round.in_flight):
            self.residuals.replace({})
        if self.round is not None:
            self.round.abandon()
            self.round = None
            if self.is_pending:
                self.state = StepState.IDLE
        self.planner.forget()
