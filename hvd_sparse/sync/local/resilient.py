"""`lighthouse=`: local steps among whichever nodes are alive. Read `_try_meeting`.

Nothing but a sync crosses the network, and a sync changes no weight until all of this node's ranks
have its result. So a failed one is undone from a copy of our own state, and tried again among the
nodes that are left. A node that is new, or has missed a sync that others completed, contributes
nothing. It heals: it takes all state from a node that is up to date, and has no residual.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hvd_sparse.codecs import parse_spec
from hvd_sparse.errors import DisagreementError, ExchangeError, StallError
from hvd_sparse.reducer.metrics import Stats
from hvd_sparse.reducer.planner import Position
from hvd_sparse.reducer.reducer import Reducer
from hvd_sparse.reducer.rules import Rules
from hvd_sparse.sync.local import healing
from hvd_sparse.sync.local.averaging import BY_FLUSH, BY_INTERVAL
from hvd_sparse.sync.local.healing import Standing
from hvd_sparse.sync.local.interval import Interval
from hvd_sparse.sync.local.strategy import LocalSteps, Scope
from hvd_sparse.sync.model import Model
from hvd_sparse.sync.options import Options
from hvd_sparse.sync.parameters import Parameters
from hvd_sparse.torch_private import is_in_backward, tree_map_only
from hvd_sparse.transport import handshake
from hvd_sparse.transport.membership import SILENCE_S, History, Member
from hvd_sparse.transport.work import Waiter, deliver_interrupt, shielded

LONGEST_PAUSE_S = 120.0


class ResilientLocalSteps(LocalSteps):
    """Local steps in which each node is a job of its own, and every sync begins with a quorum."""

    def __init__(
        self, parameters: Parameters, options: Options, reducer: Reducer, model: Model
    ) -> None:
        super().__init__(parameters, options, reducer, model)
        assert options.membership is not None
        self._membership = options.membership
        self._node = reducer.waiter().transport
        self._node.is_within_node = True
        self._current: Sequence[Member] = ()  # the nodes that take part in this sync
        self._were_all_current = False  # after the last meeting
        self._point = healing.ELSEWHERE
        self._flushes = 0  # since the last step
        self._healed_at = healing.ELSEWHERE  # the source's point, if that was since the last step
        self._first_rules = str(options.config.rules)  # A new node is given any later ones.

    def after_step(self, optimizer_index: int, *, was_applied: bool) -> None:
        self._point, self._flushes, self._healed_at = healing.IN_STEP, 0, healing.ELSEWHERE
        try:
            super().after_step(optimizer_index, was_applied=was_applied)
        finally:
            self._point = healing.ELSEWHERE

    def before_state_dict(self) -> None:
        """A node saves alone, so even a sharded model needs no flush."""
        self._before_reading("state_dict() is called")

    def stats(self) -> Stats:
        membership = self._membership
        return dataclasses.replace(
            super().stats(),
            nodes=tuple(membership.present),
            nodes_joined=tuple(membership.joined),
            nodes_left=tuple(membership.left),
        )

    # Where this differs from plain local steps.

    def _meet(self) -> None:
        if self._scope is Scope.UNKNOWN:
            membership = self._membership
            if not (membership.history.step or membership.history.syncs):
                membership.start_at(self.reducer.counted_steps())
            self._scope, self._nodes = Scope.NODE, [list(range(self._node.size))]
            self._interval = Interval(membership.history.step)
            self._recipe.apply(self.options, self._averaging.outer)

    def _share_optimizer_state(self) -> None:
        """No checkpoint mixes the states of several nodes."""

    def _announce_early(self, *, may_leave: bool) -> None:
        """Only the quorum tells who takes part in a sync."""

    def _count_nodes(self) -> int:
        return len(self._current)

    def _sync_if_due(self, patience_s: float = math.inf) -> None:
        """A new node comes after its first step, which has created the optimizer's state."""
        due = self.options.local_steps if self._membership.history.syncs else 1
        if self._scope is Scope.NODE and self._interval.steps >= due and not is_in_backward():
            self._attend(BY_INTERVAL, {})
            self._healed_at = healing.ELSEWHERE

    def _sync_and_compare(self, derived: Mapping[str, Tensor]) -> bool:
        """Flushes. A node that was healed in another flush first falls in with its source."""
        before = self._membership.history.step
        self._flushes += 1
        self._point = self._flushes
        try:
            while self._healed_at < self._point:
                self._healed_at = healing.ELSEWHERE
                self._attend(BY_FLUSH, {**self._weights.derived_buffers(), **derived})
                if self._healed_at <= healing.IN_STEP:
                    break
        finally:
            self._point = healing.ELSEWHERE
        return self._membership.history.step != before

    # A meeting.

    def _attend(self, reason: str, others: Mapping[str, Tensor]) -> None:
        membership, timeout_s = self._membership, self.reducer.config.timeout_s
        deadline = math.inf
        self.compressing.meter.charge("update")
        with shielded():
            for failures in itertools.count(1):
                try:
                    is_done = self._try_meeting(reason, others)
                except BaseException as error:
                    membership.hang_up()
                    membership.failure = repr(error)
                    raise
                finally:
                    membership.end()
                if is_done:
                    break
                deadline = min(deadline, time.monotonic() + timeout_s)
                if time.monotonic() > deadline:
                    raise StallError(
                        f"No sync has succeeded for {timeout_s:.0f} s. Check that the lighthouse at"
                        f" {membership.lighthouse} runs, that its --min_replicas nodes are alive,"
                        f" and that they reach each other. {membership.failure}"
                    )
                self._stand_back_if_new(failures)
            self._confine_model()
            self._model.share_buffers()
        self._note_for_exit()

    def _stand_back_if_new(self, failures: int) -> None:
        """A new node that reaches the lighthouse, but not its peers, would fail every meeting."""
        if failures > 1 and not self._membership.history.syncs:
            self._membership.leave()
            until = time.monotonic() + min(2**failures * SILENCE_S, LONGEST_PAUSE_S)
            while time.monotonic() < until:
                deliver_interrupt()
                time.sleep(0.1)

    def _try_meeting(self, reason: str, others: Mapping[str, Tensor]) -> bool:
        """Tells whether this node now holds the latest global parameters."""
        membership = self._membership
        # 1. Which nodes are alive?
        with self.compressing.meter.charging("wait", "quorum"):
            is_new = membership.begin()
        if membership.failure:
            return False
        # 2. Which of them are up to date? In an unchanged quorum, nobody has had a failure.
        members, standings = membership.members, list[Standing]()
        self._current = members
        if is_new or not self._were_all_current:
            self._were_all_current = False
            if not membership.attempt(lambda: standings.extend(self._gather_standings(reason))):
                return False
            current = healing.find_current(standings)
            self._current = [members[node] for node in current]
            self._check_settings(standings[current[0]].settings)
        # 3. Those sync, and then share what a sync leaves out.
        names = [member.name for member in self._current]
        if is_current := membership.name in names:
            if not self._sync_or_undo(reason, are_in_step=bool(standings)):
                return False
            membership.place = names.index(membership.name)
            if not membership.attempt(lambda: self._share_the_rest(reason, others)):
                return reason == BY_INTERVAL
        # 4. The first of them heals the others.
        is_whole = len(self._current) == len(members) or self._heal(standings, is_current)
        if is_whole or is_current:
            present = members if is_whole else self._current
            membership.note_present([member.name for member in present], self._interval.step)
        self._were_all_current = len(self._current) == len(members)
        return is_whole or is_current

    def _gather_standings(self, reason: str) -> list[Standing]:
        membership, members = self._membership, self._membership.members
        history, sync = dataclasses.astuple(membership.history), [reason, self._interval.step]
        own = [history, sync, self._point, self._settings_to_compare()]
        waiter = membership.connect(members)
        everyones = handshake.gather_json(waiter, "hvd_sparse.standing", own, "meeting")
        nodes = (everyones[membership.first_rank_of(member, members)] for member in members)
        return [Standing(History(*held), tuple(sync), *rest) for held, sync, *rest in nodes]

    def _settings_to_compare(self) -> Mapping[str, str]:
        shapes = [(name, weight.shape, weight.dtype) for name, weight in self._weights.all.items()]
        options, membership = self.options, self._membership
        return handshake.with_release(
            {
                "compression": self._first_rules,
                "exclude": str(sorted(options.config.exclude)),
                **{label: str(value) for label, value in options.config.labels.items()},
                "optimizers": str([type(each).__name__ for each in self.parameters.optimizers]),
                "checksum of the parameters' shapes": str(handshake.digest32(shapes)),
                "shards": str(membership.node.transport.size if membership.is_sharded else 1),
            }
        )

    def _check_settings(self, wanted: Mapping[str, str]) -> None:
        """Refuses this node alone, so that a wrongly started one cannot end the job."""
        own = self._settings_to_compare()
        if differing := [
            f"{k}: {own.get(k)}, not {v}" for k, v in wanted.items() if own.get(k) != v
        ]:
            raise DisagreementError(
                f"This node differs from the job at {self._membership.lighthouse}, in"
                f" {'; '.join(differing)}. Run the same code with the same settings on every node,"
                " and give each job a lighthouse of its own."
            )

    def _sync_or_undo(self, reason: str, *, are_in_step: bool) -> bool:
        averaging, interval, membership = self._averaging, self._interval, self._membership
        averaging.follow(self._trained() if interval.steps and not averaging.trained else ())
        undo, is_done = self._prepare_undo(), False

        def sync() -> None:
            self._use_transport(membership.connect(self._current))
            try:
                averaging.announce(reason, interval.step)
                averaging.finish(reason, interval.step, interval.steps, self._outer_step)
            except DisagreementError as error:
                if are_in_step:
                    raise
                raise ExchangeError(str(error)) from None  # The next try finds who is out of step.

        try:
            is_done = membership.attempt(sync)
        finally:
            if not is_done:
                undo()
        if is_done:
            membership.note_sync(interval.steps)
            interval.end()
            averaging.catch_up()
            self.compressing.meter.charge("decode")
        return is_done

    def _prepare_undo(self) -> Callable[[], None]:
        """Copies our state to the host, and returns the function that goes back to it."""
        reducer, averaging, transport = (
            self.compressing,
            self._averaging,
            self.compressing.transport,
        )
        state = reducer.state_dict()
        position = dataclasses.replace(state["position"], settings=dict(state["position"].settings))
        feedback, outer = tree_map_only(
            Tensor,
            lambda held: held.to("cpu", copy=True),
            (state["feedback"], averaging.state_dict()),
        )
        order, ranks = state["order"], self._membership.residual_ranks

        def undo() -> None:
            reducer.set_transport(transport)
            self._membership.residual_ranks = ranks
            reducer.load_state_dict({"position": position, "order": order, "feedback": feedback})
            averaging.load_state_dict(outer)

        return undo

    def _use_transport(self, waiter: Waiter) -> None:
        reducer = self.compressing
        if waiter.transport is not reducer.transport:
            reducer.set_transport(waiter.transport)
            # The mean will divide by another number, and what is unsent must keep its weight.
            factor = waiter.transport.size / self._membership.residual_ranks
            self._membership.residual_ranks = waiter.transport.size
            reducer.scale_residuals(torch.tensor(factor, device="cpu"))

    def _share_the_rest(self, reason: str, others: Mapping[str, Tensor]) -> None:
        """Shares the buffers that DDP would broadcast, and in a flush all else that differs."""
        waiter = self.compressing.waiter()
        if (buffers := self._model.broadcast_buffers()) and waiter.transport.size > 1:
            receivers = range(1, waiter.transport.size)
            for name, value in (
                healing.send_state(waiter, lambda: buffers, 0, receivers) or {}
            ).items():
                buffers[name].data.copy_(value)
        if reason == BY_FLUSH:
            self._averaging.compare_everything(others)

    # Healing.

    def _heal(self, standings: Sequence[Standing], is_current: bool) -> bool:
        membership, members, received = self._membership, self._membership.members, []
        source = membership.first_rank_of(self._current[0], members)
        behind = [membership.first_rank_of(m, members) for m in members if m not in self._current]

        def transfer() -> None:
            waiter = membership.connect(members)
            trained = self._averaging.outer.weights
            frozen = self._weights.values(self._weights.all.keys() - trained.keys())
            lacking = healing.find_lacking(waiter, frozen, source)
            received.append(
                healing.send_state(waiter, lambda: self._state(lacking), source, behind)
            )

        with self.compressing.meter.charging("wait", "healing"):
            if not membership.attempt(transfer):
                return False
        if not is_current:
            (state,) = received
            if not membership.is_sharded and self._node.size > 1:
                others = range(1, self._node.size)
                state = healing.send_state(membership.node, lambda: state, 0, others) or state
            self._healed_at = theirs = standings[members.index(self._current[0])].point
            # Within step(), the script has yet to count that step in its `state`.
            is_alike = theirs == self._point or healing.IN_STEP < self._point < theirs
            self._take_state(state, is_provisional=not is_alike)
        return True

    def _state(self, lacking: set[str]) -> dict[str, Any]:
        """Returns all that a node needs to go on like this one, but for the residuals."""
        script, position = self.options.script_state, self.compressing.position
        groups = [optimizer.param_groups for optimizer in self.parameters.optimizers]
        return {
            "own": self._own_state(self._weights.among(lacking)),
            "groups": [[{**group, "params": None} for group in each] for each in groups],
            "step": self._interval.step,
            "reducer": [position.step, position.settings, self.compressing.order],
            "rules": [(glob, str(spec)) for glob, spec in self.options.config.rules.specs_by_glob],
            "history": dataclasses.astuple(self._membership.history),
            "script": [script.values(), script.module_tensors()],
        }

    def _take_state(self, state: Mapping[str, Any], *, is_provisional: bool) -> None:
        own, script = state["own"], self.options.script_state
        own["weights"] |= own["shared"]  # Right after a sync, the two are equal.
        self._resume_node(state["step"], {"steps": 0, "stepped": ()}, own)
        for optimizer, groups in zip(self.parameters.optimizers, state["groups"], strict=True):
            for group, theirs in zip(optimizer.param_groups, groups, strict=True):
                _update_group(group, theirs)
        rules = Rules(tuple((glob, parse_spec(spec)) for glob, spec in state["rules"]))
        if rules != self.options.config.rules:
            self.set_compression(rules)
        syncs, settings, order = state["reducer"]
        position = Position(syncs, settings=settings)
        self.compressing.load_state_dict({"position": position, "order": order, "feedback": {}})
        values, tensors = state["script"]
        script.load_values(values)
        for name, held in script.module_tensors().items():
            held.copy_(tensors[name])
        history = dataclasses.replace(History(*state["history"]), is_provisional=is_provisional)
        self._membership.history, self._membership.place = history, None


def _update_group(group: dict[str, Any], theirs: Mapping[str, Any]) -> None:
    for key in theirs.keys() - {"params"}:
        if isinstance(group.get(key), Tensor):
            group[key].copy_(theirs[key])
        else:
            group[key] = theirs[key]
