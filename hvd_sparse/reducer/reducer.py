"""The reducer, which takes named tensors and replaces them with their sum or mean over the ranks.

A step is:

    reducer.begin(tensors)
    reducer.mark_ready(name)   # for each tensor that is final early, so that it can be launched
    reducer.finish()           # every tensor now holds the result
    reducer.commit()           # or rollback(), if the result will not be used
    reducer.end_step()

Read `finish` for the order of a step. A method waits for the other ranks only if it says so.
"""

import contextlib
import dataclasses
import enum
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypedDict

from torch import Tensor

from hvd_sparse.allreduce.bucket import Bucket
from hvd_sparse.allreduce.feedback import Feedback
from hvd_sparse.codecs import Spec
from hvd_sparse.devices import HOST
from hvd_sparse.errors import StallError
from hvd_sparse.reducer.config import Config
from hvd_sparse.reducer.error_feedback import ErrorFeedback
from hvd_sparse.reducer.metrics import Meter, Stats, ring_bytes
from hvd_sparse.reducer.plan import Plan
from hvd_sparse.reducer.planner import BACKUPS, MASKS, Planner, Position
from hvd_sparse.reducer.rules import Rules
from hvd_sparse.reducer.step import Launched, Prepare, Report, Status, Step
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.work import Waiter, advance_all, advance_next, shielded

POLL_INTERVAL_S = 5e-4


class StepResult(NamedTuple):
    """Describes what `finish` or `flush` has written into the tensors."""

    is_compressed: bool = False  # the methods' recipes are in force
    is_lossy: bool = False  # compression has left part of it in the residuals
    is_late: bool = False  # it is the result of the step before, and this step's is deferred
    is_finite: bool = True  # no check has found inf or NaN
    is_checked: bool = True  # false for a sum in place, which is not checked for inf or NaN
    empty: Collection[str] = ()  # tensors that got zeros because they have no result yet

    @property
    def is_known_finite(self) -> bool:
        return self.is_finite and self.is_checked


class ReducerState(TypedDict):
    """What a reducer needs to go on exactly as it would have."""

    position: Position
    order: list[str]  # the tensors' order, which decides what each rank owns
    feedback: Feedback


class _Phase(enum.Enum):
    IDLE = enum.auto()
    PENDING = enum.auto()  # between `begin` and `finish`
    REDUCED = enum.auto()  # until `commit` or `rollback`


class Reducer:
    """Reduces one set of tensors, step after step. As the only rank, it sends nothing.

    `count_steps` gives the caller's own count of its steps, which tells a resumed job whether its
    warm-up is over.
    """

    def __init__(
        self,
        transport: Transport | None,
        config: Config,
        count_steps: Callable[[], int | None] = lambda: None,
        meter: Meter | None = None,
    ) -> None:
        self._transport = transport
        self._made_at_ns = time.monotonic_ns()
        self._meter = meter or Meter(transport)
        self._feedback = ErrorFeedback(self._meter)
        self._planner = Planner(config, self._feedback.residuals, self._meter, count_steps)
        self._phase = _Phase.IDLE
        self._tensors = Tensors({}, {})
        self._step: Step | None = None  # set once the status allreduce has been launched
        self._result = StepResult()
        self._report = Report(True, False, 0, False, False)  # `_open` fills in the rest
        self._next_poll_at = 0.0
        self._step_in_errors: int | None = None
        self._all_skip_overflow = False  # from the latest status allreduce

    # A step.

    def begin(
        self,
        tensors: Tensors,
        *,
        learning_rates: Mapping[str, float] | None = None,
        skips_overflow: bool = False,
        checksum: int = 0,
        may_leave: bool = False,
        step_in_errors: int | None = None,
    ) -> None:
        """Begins a step. Only a method with `rescale=lr` needs the `learning_rates`.

        `skips_overflow` promises that a result with inf or NaN will not be used, which saves an
        uncompressed allreduce. `checksum` and `may_leave` travel in the status allreduce, and the
        callers on all ranks read the outcome from `wait_for_status`.
        """
        self._phase = _Phase.PENDING
        self._tensors = tensors
        self._report = Report(True, False, checksum, skips_overflow, may_leave)
        self._step_in_errors = step_in_errors
        self._planner.inputs.learning_rates = learning_rates or {}

    def announce(self) -> None:
        """Launches the status allreduce early. Without a plan, that is left to `finish`."""
        if self._step is None and self._planner.plan is not None:
            with shielded():
                step = self._open(self._tensors)
                if self._planner.is_current and not self.config.defers_results:
                    step.assign(self._planner.buckets(self._tensors.templates))

    def mark_ready(self, name: str) -> None:
        """Marks a tensor as final, and launches its bucket if all its tensors now are.

        It waits only on torch.distributed's NCCL, once a step, for the status allreduce.
        """
        self.announce()
        if (step := self._step) is not None:
            step.mark_ready(name)
            if step.must_wait_for_status:
                with self._resumably():
                    step.wait_for_status()
                step.launch_complete_buckets()

    def wait_for_status(self) -> Status:
        """Waits for this step's status allreduce, and returns it. It launches no bucket."""
        with self._resumably():
            return (self._step or self._open(self._tensors)).wait_for_status()

    def withdraw(self) -> None:
        """Ends a step in which no tensor was marked ready. Every rank must call it; it waits."""
        self.wait_for_status()
        self._step, self._phase, self._tensors = None, _Phase.IDLE, Tensors({}, {})

    def poll(self) -> None:
        """Advances the launched buckets; on a GPU only one, since hooks come very often there."""
        plan = self._planner.plan
        if plan is not None and plan.device.is_async:
            advance_next()
        elif (now := time.monotonic()) > self._next_poll_at:  # small tensors also bring many hooks
            advance_all()
            self._next_poll_at = now + POLL_INTERVAL_S

    def finish(
        self, *, is_present: bool = True, divides_by_present: bool = False, stands_for: int = 1
    ) -> StepResult:
        """Waits until every tensor holds the result. After Ctrl-C or a stall, call it again.

        `is_present=False` is for a rank in Horovod's join, which only adds zeros to the others'
        step. The statistics count the tensors as `stands_for` uncompressed allreduces.
        """
        with self._resumably():
            if self.is_alone:
                return self._conclude(self._reduce_alone())
            step = self._step or self._open(self._tensors, is_present=is_present)
            if not step.is_fully_launched:  # a second call goes straight on to the wait
                # 1. Are all ranks here, at one step, and content with the plan?
                status = self._wait_for_status(step)
                # 2. A step that was deferred must complete before its buckets are used again.
                self.settle()
                self._all_skip_overflow = status.all_skip_overflow
                # 3. Choose this step's buckets.
                if not status.all_present:
                    self._planner.outdate()
                    step.go_without_buckets(divides_by_present=divides_by_present)
                else:
                    if status.wants_agreement:
                        self._agree(step)
                    elif not status.is_in_step:
                        raise step.out_of_step()
                    if not step.has_launched_buckets:
                        step.assign(self._planner.buckets(step.tensors.templates))
                # 4. Launch what `mark_ready` has not.
                step.launch_the_rest()
                self._planner.share_measurements(step)
            # 5. Wait for the buckets, and decode them into the tensors.
            step.wait_and_write(skips_overflow=self._all_skip_overflow)
            self._planner.choose_next_method(step.waiter)
            # 6. If results are deferred, launch only now, and write the previous step's result.
            result = self._defer_and_deliver(step)
            self._account_for(step, result, stands_for)
            return self._conclude(result)

    def commit(self, except_for: Collection[str] = ()) -> None:
        """Declares that the result was used, so that the residuals which it left are kept.

        The tensors in `except_for` await a later `commit` or `rollback`, even over more steps.
        """
        if self._phase is _Phase.REDUCED:
            self._phase = _Phase.IDLE
        if self._keeps_backups:
            self._feedback.commit(except_for)

    def rollback(self, names: Collection[str] | None = None, *, restores: bool = True) -> None:
        """Declares that the results of these tensors, or all, since their last commit are dropped.

        No part of those results may arrive later, so the residuals are restored from a backup.
        Backups cost a copy in every step, so they begin only after the first rollback, which clears
        the residuals instead. A rollback with `restores=False` clears them too.
        """
        if self._phase is _Phase.REDUCED:
            self._phase = _Phase.IDLE
        restores &= self._result.is_finite
        if self._keeps_backups and not restores and self.config.defers_results:
            self.clear_on_all_ranks()  # another rank may have restored a deferred result
        elif names is None and not (restores and self._feedback.has_backups):
            self._feedback.clear()
        else:
            if not restores:
                self._feedback.void_backups()
            self._feedback.rollback(self._planner.order if names is None else names)
        if restores:
            self._begin_backups()

    def abort(self) -> None:
        """Ends a step that was begun, with no result. The other ranks must abort theirs too."""
        if (step := self._step) is not None:
            if step.buckets:
                self._feedback.residuals.replace({})
            step.run_out()
            self._step = None
            self._planner.forget()
        if self.is_pending:
            self._phase = _Phase.IDLE

    def end_step(self) -> None:
        """Counts a step of the caller's, which may have taken several reductions."""
        position = self._planner.position
        self._meter.stepped(position.step)
        position.step += 1

    # What a caller may know.

    @property
    def transport(self) -> Transport | None:
        return self._transport

    @property
    def config(self) -> Config:
        return self._planner.config

    @property
    def plan(self) -> Plan | None:
        return self._planner.plan

    @property
    def position(self) -> Position:
        return self._planner.position

    @property
    def order(self) -> list[str]:
        return self._planner.order

    @property
    def signature(self) -> dict[str, tuple[object, ...]]:
        """The shape, type and device of each tensor that the residuals belong to."""
        return self._planner.signature

    @property
    def lossy_specs(self) -> Mapping[str, Spec]:
        """The spec of each tensor with a lossy method. It is a new mapping whenever they change."""
        return self._planner.lossy_specs

    @property
    def meter(self) -> Meter:
        return self._meter

    @property
    def made_at_ns(self) -> int:
        return self._made_at_ns

    @property
    def result(self) -> StepResult:
        return self._result

    @property
    def is_alone(self) -> bool:
        transport = self._transport
        return transport is None or (transport.size == 1 and not transport.rehearses)

    @property
    def is_pending(self) -> bool:
        """Whether a step has begun and not finished."""
        return self._phase is _Phase.PENDING

    @property
    def is_announced(self) -> bool:
        """Whether the other ranks count on this one to finish a step."""
        return self._step is not None

    @property
    def has_result(self) -> bool:
        """Whether a result awaits `commit` or `rollback`."""
        return self._phase is _Phase.REDUCED

    @property
    def has_backups(self) -> bool:
        """Whether `rollback` would restore the residuals, and not clear them."""
        return self._feedback.has_backups

    @property
    def has_deferred(self) -> bool:
        return self._feedback.deferred.exists

    @property
    def has_feedback(self) -> bool:
        return self.has_deferred or bool(self._feedback.residuals.pieces())

    def launched(self) -> Launched:
        return self._step.launched() if self._step else Launched()

    def only_reads(self, name: str) -> bool:
        """Whether this tensor would stay as it is between `mark_ready` and `finish`."""
        return self._step is not None and self._step.only_reads(name)

    def counted_steps(self) -> int:
        return self._planner.counted_steps()

    def next_config(self, templates: Mapping[str, Tensor]) -> Config:
        return self._planner.next_config(templates)

    def waiter(self) -> Waiter:
        """Returns a `Waiter` with this reducer's timeout, for the caller's own collectives."""
        assert self._transport is not None
        return Waiter(
            self._transport, self.config.timeout_s, self.position.step, self._step_in_errors
        )

    def stats(self) -> Stats:
        return self._meter.stats(self._feedback.residuals.pieces())

    # Between steps.

    def agree(self, tensors: Tensors) -> Plan:
        """Agrees on a plan now, and not in the first step. It needs every rank, and waits."""
        self._abandon()
        with self._resumably():
            (step := self._open(tensors)).wait_for_status()
            plan = self._agree(step)
        self._step = None
        return plan

    def is_held_by_all(self, tensors: Tensors, checksum: int, *, if_only_rank: bool) -> bool:
        """Waits, and tells whether all ranks that are present have tensors with this checksum.

        It uses the next step's status allreduce, which another rank may have launched already. So
        if the answer is no, the caller must take that step next, with the same `tensors`.
        """
        with self._resumably():
            status = (self._step or self._open(tensors, checksum=checksum)).wait_for_status()
        is_held = status.has_same_checksum if status.present > 1 else if_only_rank
        if is_held:
            self._step = None
        return is_held

    def settle(self, *, before_join: bool = False) -> None:
        """Waits for a deferred result that is in flight.

        With `before_join`, a result with inf or NaN is not summed again uncompressed, since the
        other ranks may be unable to take part until this one has joined.
        """
        self._all_skip_overflow |= before_join
        if self._feedback.deferred.is_in_flight:
            with self._resumably():
                self._feedback.settle(skips_overflow=self._all_skip_overflow)

    def flush(self, tensors: Tensors) -> StepResult | None:
        """Waits for the deferred result, if any, and writes it. Call it in place of a step."""
        assert not self.is_pending
        self.settle()
        with shielded():
            if not (late := self._feedback.deferred.take(tensors.templates)):
                return None
            self._feedback.commit(except_for=())
            present = [name for name in tensors.templates if tensors.get(name) is not None]
            is_finite, empty = self._feedback.deferred.deliver(late, tensors, present)
            return self._conclude(StepResult(True, True, False, is_finite, True, empty))

    def deferred_checksum(self) -> int | None:
        """Returns a checksum of the deferred result, or None if there is none. It may wait."""
        self.settle()
        return self._feedback.deferred_checksum()

    def drop_deferred(self) -> None:
        self._feedback.drop_deferred()

    def add_residuals(self, values: Mapping[str, Tensor]) -> None:
        """Adds results that the caller could not use to the residuals. All ranks pass the same."""
        self._feedback.add_residuals(values)

    def scale_residuals(self, factors: Tensor, names: tuple[str, ...] | None = None) -> None:
        """Multiplies the residuals by a factor for each name, as the caller did the result.

        Without `names`, one factor scales all state, as when the loss scale of the inputs changes.
        """
        self._feedback.scale(factors, names)

    def add_deferred(self, values: Mapping[str, Tensor]) -> None:
        """Adds values to the result that the next step writes. Every rank must pass the same."""
        self._feedback.add_deferred(values)

    def clear_on_all_ranks(self) -> None:
        """Drops the residuals and any deferred result. The other ranks do so at their next step."""
        self._feedback.clear()
        self._planner.clears_feedback = True
        self._planner.outdate()

    def start_afresh(self) -> None:
        """Drops the state that was loaded, before any step has used it."""
        self._feedback.load_state_dict({})
        self.go_to(Position())

    def expect_sparse(self, names: Collection[str]) -> None:
        """Names tensors whose results must be sparse, even where this rank has no tensor."""
        self._planner.sparse = dict.fromkeys(names, 1) | self._planner.sparse

    def recount(self) -> None:
        """Says that `count_steps` may have jumped, as after the load of a checkpoint."""
        self._planner.recount()

    def go_to(self, position: Position) -> None:
        self._planner.go_to(position)

    def set_compression(self, rules: Rules) -> None:
        self._planner.set_rules(rules)

    def set_transport(self, transport: Transport | None) -> None:
        self._abandon()
        self._transport = transport

    def state_dict(self) -> ReducerState:
        """Returns views of the reducer's state. It waits for a deferred result.

        If a result awaits `commit` or `rollback`, this is the state after a rollback, because
        whoever loads it will never commit that result.
        """
        feedback: Feedback = {}
        if self._step is None:  # buckets in flight are writing to the residuals
            self.settle()
            if self._result.is_finite or not self.has_result:  # an overflow restores nothing
                feedback = self._feedback.state_dict(is_undecided=self.has_result)
            if self.has_result and not self.config.defers_results:
                self._begin_backups()  # a real rollback would begin them too
        return {"position": self.position, "order": self._planner.order, "feedback": feedback}

    def load_state_dict(self, state: ReducerState) -> None:
        if self._step is not None:
            self.abort()
        self.commit()
        self._feedback.load_state_dict(state["feedback"])
        self._planner.restore(state["position"], state["order"])

    def take_over(self, earlier: "Reducer", *, keeps_step: bool) -> None:
        """Inherits the error-feedback state of a reducer that this one replaces. It may wait."""
        state = earlier.state_dict()
        before = state["position"]
        settings = {key: before.settings[key] for key in before.settings.keys() & {MASKS, BACKUPS}}
        position = dataclasses.replace(before if keeps_step else Position(), settings=settings)
        self.load_state_dict({**state, "position": position})
        self._planner.signature = earlier.signature

    # The parts of `finish`.

    def _open(self, tensors: Tensors, **report: Any) -> Step:
        """Makes a step, which starts its status allreduce."""
        planner = self._planner
        if self._feedback.deferred.is_in_flight:
            self._feedback.deferred.drive()
        planner.check(tensors.templates)
        self._step = Step(
            self.waiter(),
            tensors,
            planner.plan,
            planner.config,
            self._meter,
            self._report._replace(wants_agreement=not planner.is_current, **report),
            early_groups=planner.uncompressed_groups(tensors.templates),
            prepare=self._prepare_launch(),
        )
        return self._step

    def _prepare_launch(self) -> Prepare:
        """Returns the function that a step calls before each launch. It must not hold `self`."""
        inputs, feedback = self._planner.inputs, self._feedback

        def prepare_and_back_up(bucket: Bucket, tensors: list[Tensor], step: int) -> list[Tensor]:
            prepared = inputs.prepare(bucket, tensors, step)  # which may rescale the residuals
            feedback.back_up_residuals(bucket)
            return prepared

        return prepare_and_back_up if self._keeps_backups else inputs.prepare

    @property
    def _keeps_backups(self) -> bool:
        return BACKUPS in self._planner.position.settings

    def _begin_backups(self) -> None:
        if self._result.is_known_finite and not (self._keeps_backups or self.is_alone):
            self.position.settings[BACKUPS] = True
            if self.config.defers_results:  # all ranks must restore the same deferred result
                self._planner.outdate()

    def _wait_for_status(self, step: Step) -> Status:
        self._meter.begins_to_wait(self.plan.device if self.plan else HOST)
        step.launch_early_groups()
        return step.wait_for_status()

    def _agree(self, step: Step) -> Plan:
        """Agrees on a new plan. Nothing can resume an agreement, so any error abandons the step."""
        feedback, tensors = self._feedback, step.tensors
        try:
            plan = self._planner.agree(step.waiter, tensors, feedback.shared_checksum())
        except BaseException:
            self._abandon()
            raise
        step.follow(plan, self.config, self._prepare_launch())
        feedback.void_backups()  # the tensors, or the ranks, may have changed
        if plan.clears_feedback:
            feedback.clear()
        if plan.shared_state_differs:
            feedback.drop_deferred()
        # A tensor that now takes the transport's own allreduce can keep no residual, so add what a
        # bucket left of it to this step's tensor.
        uncompressed = {name for group in plan.uncompressed for name in group}
        feedback.residuals.add_unsent_to(uncompressed - step.launched().names, tensors.dense)
        return plan

    def _defer_and_deliver(self, step: Step) -> StepResult:
        """Defers this step's buckets if it should, and writes any earlier step's result."""
        deferred, templates = self._feedback.deferred, step.tensors.templates
        is_finite, empty = step.is_finite, set[str]()
        if step.defers or deferred.exists:
            if self._keeps_backups:
                self._feedback.back_up_deferred(templates)
            late = deferred.take(templates)
            # The new buckets are launched first, so that decoding the old ones overlaps with them.
            buckets = step.launch_deferred()
            self._planner.inputs.guard.send_to_host()
            if buckets:
                deferred.hold(buckets, templates, step.waiter, step.scale)
                if step.may_run_on:
                    deferred.drive()
            replaced = [name for bucket in buckets for name in bucket.names]
            is_late_finite, empty = deferred.deliver(late, step.tensors, replaced)
            is_finite &= is_late_finite
        return StepResult(
            is_compressed=step.is_compressed,
            is_lossy=step.is_lossy,
            is_late=step.defers,
            is_finite=is_finite,
            is_checked=not step.is_in_place,
            empty=empty,
        )

    def _account_for(self, step: Step, result: StepResult, stands_for: int) -> None:
        transport, sample = step.waiter.transport, None
        if transport.is_within_node:
            self._meter.summed_within_node()
        else:
            size = sum(like.nbytes for like in step.tensors.templates.values())
            dense_bytes = stands_for * ring_bytes(size, transport.size)
            sample = self._meter.reduced(step.bytes_sent, dense_bytes, step.collectives)
        self._planner.learn_from(step, sample if result.is_compressed else None)

    def _reduce_alone(self) -> StepResult:
        """Adds to the tensors what a larger job left unsent. A lone rank compresses nothing."""
        self._feedback.pay_out(self._tensors)
        return StepResult()

    def _conclude(self, result: StepResult) -> StepResult:
        if self._all_skip_overflow and not result.is_finite and not self.is_alone:
            self._feedback.clear()  # the residuals are at a loss scale that has proved too large
        self._step = None
        self._tensors = Tensors({}, {})
        self._phase, self._result = _Phase.REDUCED, result
        return result

    @contextlib.contextmanager
    def _resumably(self) -> Iterator[None]:
        """Abandons the step on any error but Ctrl-C or a stall, which come only from a wait."""
        with shielded():
            try:
                yield
            except (KeyboardInterrupt, StallError):
                raise
            except BaseException:
                self._abandon()
                raise

    def _abandon(self) -> None:
        """Drops work that cannot finish. The next step starts with a new agreement."""
        if self._feedback.deferred.is_in_flight:
            self._feedback.load_state_dict({})
        if (step := self._step) is not None:
            if step.has_launched_buckets:
                self._feedback.residuals.replace({})
            step.abandon()
            self._step = None
            if self.is_pending:
                self._phase = _Phase.IDLE
        self._planner.forget()
