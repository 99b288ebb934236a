"""Carries out one sync of local steps. Read `Averaging.finish` for the order of events.

Two cases need a repair after the outer step. A weight that has jumped (see moves.py) is averaged
uncompressed, and one that holds inf or NaN is replaced by the global parameter.
"""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hvd_sparse.errors import DisagreementError
from hvd_sparse.reducer.config import is_compressible
from hvd_sparse.reducer.reducer import Reducer
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.sync.local.damping import damp
from hvd_sparse.sync.local.departures import Departures
from hvd_sparse.sync.local.identical import find_differences, fingerprint, make_identical
from hvd_sparse.sync.local.meeting import Meeting
from hvd_sparse.sync.local.node_weights import NodeWeights
from hvd_sparse.sync.local.outer_optimizer import METADATA, OuterOptimizer, OuterStep, with_metadata
from hvd_sparse.torch_private import local_part
from hvd_sparse.transport.diagnose import list_names, list_ranks
from hvd_sparse.transport.handshake import digest32, gather_json

MOST_REPAIRS_IN_A_ROW = 3
BY_INTERVAL, BY_FLUSH = "at the end of an interval", "in flush()"


@dataclass
class _Sync:
    """The state of one sync, from the start of its status allreduce."""

    reason: str
    step: int
    may_leave: bool  # this rank might skip the step, and so not come to the sync at once
    tensors: Tensors = field(default_factory=lambda: Tensors({}, {}))
    meeting: Meeting = field(default_factory=Meeting)
    is_compared: bool = False
    is_launched: bool = False
    spoiled: list[str] = field(default_factory=list)  # this rank's weights that are not finite
    written: set[str] = field(default_factory=set)  # `Averaging.written` when it was launched
    deferred: Collection[str] = ()  # the tensors whose means are still in flight


class Averaging:
    """Keeps the global parameters, and brings the nodes' weights back to them."""

    def __init__(self, reducer: Reducer, weights: NodeWeights) -> None:
        self._reducer = reducer
        self._weights = weights
        self.outer = OuterOptimizer()
        self.trained: set[str] = set()  # the weights that were trained in this sync interval
        self.written: set[str] = set()  # weights that have jumped, to be averaged uncompressed
        self.derived: set[str] = set()  # frozen weights that differed at the last sync
        self.is_outdated = False  # the weights have yet to receive the new global parameters
        self._sync: _Sync | None = None
        self._in_flight: tuple[_Sync, OuterStep] | None = None  # with staleness=1
        self._departures = Departures(weights)
        self._repairs_in_a_row = 0
        self._spoiled_in_a_row = 0

    # Between two syncs.

    def follow(self, trained: Collection[str] = ()) -> None:
        """Notes what the script has done to the weights, and gives new ones global parameters.

        `trained` names the weights that an optimizer is about to update.
        """
        self.catch_up()
        self.land()
        weights, outer = self._weights, self.outer
        if trained:  # the caller has already refreshed the weights, to find these names
            self.merge()
        else:
            weights.refresh()
        for name, weight in weights.among({*outer.weights, *trained}).items():
            own, held = local_part(weight), outer.weights.get(name)
            if held is not None and held.shape == own.shape:
                outer.weights[name] = held.to(own.device)
            elif self._sync is None:  # an announced sync's tensors are fixed
                outer.take(name, own)
                if held is not None:
                    self.written.add(name)
        self.trained.update(trained)
        weights.moves.look(weights.among(outer.weights), by_script=True)

    def catch_up(self) -> None:
        """Copies the global parameters into the weights, if a sync has left that for later."""
        if self.is_outdated:
            self.is_outdated = False
            self._weights.overwrite(self.outer.weights)

    def start_anew(self, outer: OuterOptimizer) -> None:
        self.outer, self.trained, self.written = outer, set(), set()
        self.is_outdated, self._sync, self._in_flight = False, None, None
        self._departures.values = {}
        self._weights.refresh()
        self._weights.start_anew(outer.weights)

    def pay_out(self) -> None:
        """Adds to the weights the residuals of a larger job, when only one rank has resumed it."""
        values = self._weights.values(self._weights.all)
        self._reducer.begin(Tensors(values, values))
        self._reducer.finish()
        self._reducer.rollback(restores=False)  # which frees the residuals

    def forget_sync(self) -> None:
        """Drops any open sync. The weights still hold its changes, so the next sync sends them."""
        if self._in_flight is not None:
            self.written |= self._in_flight[0].written
            self._departures.values = {}
        self._sync = self._in_flight = None

    def withdraw(self) -> None:
        """Calls off a sync that all ranks have announced, and that none has launched."""
        if self._sync is not None:
            self._reducer.withdraw()
            self._sync = None

    # A sync.

    @property
    def is_announced(self) -> bool:
        return self._sync is not None

    @property
    def is_uncertain(self) -> bool:
        """Whether a sync is announced, and some rank has said that it may skip the step."""
        return self._sync is not None and self._sync.may_leave

    def announce(self, reason: str, step: int, *, may_leave: bool = False) -> None:
        """Starts the status allreduce, which compares the reason, the step and a fingerprint."""
        if self._sync is not None:
            return
        self.merge()
        weights, outer = self._weights, self.outer
        weights.copies.look(weights.among(outer.weights))
        kept = {*self.trained, *self.written, *weights.moves.have_moved()} & weights.all.keys()
        if self.trained:  # stop syncing the weights that have not moved in this interval
            outer.weights = {name: held for name, held in outer.weights.items() if name in kept}
        frozen = weights.all.keys() - outer.weights.keys()
        shapes = sorted((name, held.shape) for name, held in outer.weights.items())
        facts = [
            reason,
            step,
            shapes,
            sorted(self.trained),
            fingerprint(weights.all | outer.weights),
        ]
        # The fingerprint's samples can miss a write to a frozen weight. After one, add this rank's
        # number, so that the checksums differ and force a full comparison.
        facts.append(weights.were_written(frozen) and self._reducer.waiter().transport.rank)
        self._sync = _Sync(reason, step, may_leave)
        self._begin(self._sync, digest32(facts))

    def meet(self, patience_s: float) -> bool:
        """Waits, and tells whether all ranks will finish the sync now. If not, call it later."""
        assert self._sync is not None
        sync = self._sync
        if not sync.may_leave and not sync.is_compared:
            sync.may_leave = self._reducer.wait_for_status().any_may_leave
        return not sync.may_leave or sync.meeting.attend(self._reducer.waiter(), patience_s)

    def finish(self, reason: str, step: int, steps: int, how: Callable[[], OuterStep]) -> None:
        """Gives all ranks the next global parameters. After Ctrl-C or a stall, call it again.

        With staleness=1 it waits for no payload, and leaves the rest to `land` and `merge`.
        """
        assert self._sync is not None
        sync, reducer = self._sync, self._reducer
        # 1. Are all ranks here for one reason, at one step, and from the same start?
        if not sync.is_compared:
            is_alike = reducer.wait_for_status().has_same_checksum
            sync.reason, sync.step, earlier, self.derived = reason, step, self.derived, set()
            if not is_alike:
                self._reconcile(sync, earlier)
            sync.is_compared = True
        if not steps:
            self.withdraw()
            return
        # 2. Average the pseudo-gradients, compressed.
        outer_step = how()
        if not sync.is_launched:
            self._launch(sync, steps, outer_step.damped)
            sync.is_launched = True
        try:
            result = reducer.finish(stands_for=steps)
        finally:
            self._sync = sync if reducer.is_pending else None
        reducer.commit()
        reducer.position.step += 1
        sync.written, self.trained, self.written = self.written, set(), set()
        # 3. Take the outer step now, or with staleness=1, once the means have completed.
        if result.is_late:
            sync.deferred = result.empty
            self._depart(sync, outer_step)
        else:
            self.is_outdated = True
            self._take_outer_step(sync, outer_step)

    @property
    def is_late(self) -> bool:
        """Whether a sync has been launched whose result is not yet merged into the weights."""
        return bool(self._departures.values)

    def land(self) -> None:
        """Waits for a sync in flight, and updates the global parameters, but not the weights."""
        if self._in_flight is None:
            return
        sync, how = self._in_flight
        means = Tensors(sync.tensors.templates, {})
        means.values = {name: torch.empty_like(means.templates[name]) for name in sync.deferred}
        if self._reducer.flush(means) is None:  # an error has dropped it
            self.forget_sync()
            return
        self._reducer.commit()
        self._in_flight = None
        sync.tensors.values |= means.values
        self._take_outer_step(sync, how)

    def merge(self) -> None:
        """With staleness=1, waits for the last sync and merges its result into the weights."""
        self.land()
        if self.is_late:
            self.written |= self._departures.merge(self.outer.weights)

    def compare_everything(self, others: Mapping[str, Tensor]) -> bool:
        """After a flush's sync, averages whatever still differs. Tells whether anything did."""
        weights, outer = self._weights, self.outer
        followed = weights.among(outer.weights)
        values = weights.values(outer.weights)
        tensors = {**weights.all, **values, **weights.copies.other_iterates(followed), **others}
        differed = make_identical(self._reducer, tensors)
        changed = [n for n, own in values.items() if not torch.equal(own, outer.weights[n].to(own))]
        for name in changed:
            outer.take(name, values[name])
        self._reducer.rollback(changed, restores=False)
        weights.overwrite({name: outer.weights[name] for name in changed})
        self.start_anew(outer)
        return bool(differed)

    def _begin(self, sync: _Sync, checksum: int) -> None:
        sync.tensors = tensors_of_sync(self.outer.weights)
        self._reducer.begin(
            sync.tensors, checksum=checksum, may_leave=sync.may_leave, step_in_errors=sync.step
        )
        self._reducer.announce()

    def _reconcile(self, sync: _Sync, derived: Collection[str]) -> None:
        """Finds out why the ranks' checksums differ, and mends that or raises on all ranks."""
        reducer, weights, outer = self._reducer, self._weights, self.outer
        self.withdraw()
        own = [sync.reason, sync.step, list(outer.weights), list(self.trained), list(weights.all)]
        reasons, steps, followed, trained, present = zip(*self._gather("sync", own), strict=True)
        self._check_in_step(list(zip(reasons, steps, strict=True)))
        if missing := sorted(set().union(*present) - set(present[0]).intersection(*present)):
            raise DisagreementError(
                f"Only some ranks have {list_names(missing)} at step {sync.step}. Add or remove a"
                " parameter on every rank, at the same step."
            )
        # Nodes may have trained different parameters.
        self.trained = set().union(*trained) & weights.all.keys()
        wanted = set().union(*followed) & weights.all.keys()
        frozen = make_identical(reducer, weights.among(weights.all.keys() - wanted))
        # A frozen weight that differs again, as a moving average does, is compressed from now on.
        wanted.update(name for name in frozen if name in derived and name in weights.all)
        self.derived = set(frozen)
        for name, value in weights.values(wanted - outer.weights.keys()).items():
            outer.take(name, value)
        outer.weights = {name: outer.weights[name] for name in weights.among(wanted)}
        self.written.update(find_differences(reducer, outer.weights))
        self._sync = sync
        self._begin(sync, 0)

    def _check_in_step(self, everyones: list[tuple[str, int]]) -> None:
        if len(set(everyones)) == 1:
            return
        ranks_by_side = defaultdict(list)
        for rank, (reason, step) in zip(
            self._reducer.waiter().transport.ranks, everyones, strict=True
        ):
            ranks_by_side[f"at step {step}, {reason}"].append(rank)
        sides = (f"{list_ranks(ranks)} {side}" for side, ranks in ranks_by_side.items())
        raise DisagreementError(
            f"The nodes came to a sync of local_steps out of step: {'; '.join(sides)}. Call flush()"
            " on every rank, at the same step, and give every rank as many batches."
        )

    def _launch(self, sync: _Sync, steps: int, damped: Collection[str]) -> None:
        """Hands the pseudo-gradients to the reducer, with zeros for weights that need a repair."""
        reducer, outer, tensors = self._reducer, self.outer, sync.tensors
        self._weights.copies.look(followed := self._weights.among(outer.weights))
        values = self._weights.values(followed)
        fitting = {n: v for n, v in values.items() if v.shape == outer.weights[n].shape}
        sync.spoiled = not_finite(fitting)
        self.written |= self._weights.moves.have_jumped(
            self._weights.among(fitting), lambda name: outer.pseudo_gradient(name, fitting[name], 0)
        )
        self.written |= values.keys() - fitting.keys()
        for name, weight in outer.weights.items():
            if name in self.written or name in sync.spoiled or name not in fitting:
                tensors.put(name, torch.zeros_like(weight))
            else:
                spec = reducer.config.spec_for(name, weight)
                lossy_steps = steps if spec and not spec.lossless else 0
                change = outer.pseudo_gradient(name, fitting[name], lossy_steps)
                if name in damped:
                    flattens = bool(lossy_steps) and is_compressible(change)
                    rate = outer.learning_rate(name)
                    change = damp(change, weight, rate, steps=steps, flattens=flattens)
                tensors.put(name, change)
            reducer.meter.charge("encode")
            if reducer.only_reads(name):  # `fill_metadata` has yet to sample it
                reducer.mark_ready(name)
            reducer.poll()
        needs_repair = bool(self.written or sync.spoiled)
        metadata, seed = tensors.templates[METADATA], reducer.position.step
        outer.fill_metadata(metadata, tensors.values, seed, needs_repair=needs_repair)
        tensors.put(METADATA, metadata)

    def _depart(self, sync: _Sync, how: OuterStep) -> None:
        """Prepares this node to compute its next gradient while the sync is in flight."""
        weights = self.outer.weights
        for name in sync.deferred:
            del sync.tensors.values[name]
        self._in_flight = sync, how
        if sync.spoiled:
            self._weights.overwrite({name: weights[name] for name in sync.spoiled})
        self._weights.moves.forget_writes()
        self._departures.note(weights, weights)

    def _take_outer_step(self, sync: _Sync, how: OuterStep) -> None:
        """Takes the outer step, and then repairs the weights that jumped or are not finite."""
        if self.outer.step(sync.tensors.values, how):
            self._repair(sync)
        else:
            self._repairs_in_a_row = self._spoiled_in_a_row = 0

    def _repair(self, sync: _Sync) -> None:
        """Averages, uncompressed, the weights that jumped on any rank, and reports inf or NaN."""
        outer, own = self.outer, [list(sync.written), sync.spoiled]
        jumped, spoiled = zip(*self._gather("repair", own), strict=True)
        values = self._weights.values(set().union(*jumped) & outer.weights.keys())
        for name, value in values.items():
            outer.take(name, outer.weights[name] if name in sync.spoiled else value)
        if self.is_late:
            self._departures.note(outer.weights, values)
        averaged = make_identical(self._reducer, {name: outer.weights[name] for name in values})
        self._reducer.rollback(list(values), restores=False)
        self._warn_of_repairs(averaged)
        self._announce_nan(sync.step, spoiled)

    def _warn_of_repairs(self, names: list[str]) -> None:
        sizes = {name: weight.nbytes for name, weight in self.outer.weights.items()}
        is_costly = 100 * sum(sizes.get(name, 0) for name in names) > sum(sizes.values())
        self._repairs_in_a_row = (self._repairs_in_a_row + 1) * is_costly
        if self._repairs_in_a_row == MOST_REPAIRS_IN_A_ROW:
            warnings.warn(
                f"In every interval, the script changes {list_names(names)} by more than the"
                " optimizer does, so local_steps averages them uncompressed, which is slow. Make"
                " such changes less often.",
                stacklevel=1,
            )

    def _announce_nan(self, step: int, spoiled: Collection[list[str]]) -> None:
        everyone = zip(self._reducer.waiter().transport.ranks, spoiled, strict=True)
        ranks = [rank for rank, names in everyone if names]
        self._spoiled_in_a_row = (self._spoiled_in_a_row + 1) * bool(ranks)
        if not ranks:
            return
        fault = (
            f"At step {step}, {list_names(sorted(set().union(*spoiled)))} held inf or NaN on"
            f" {list_ranks(ranks)}. The sync left that out, so all weights are finite again."
        )
        remedy = "Skip step() when the gradient is not finite, or load an earlier checkpoint."
        if self._spoiled_in_a_row >= MOST_REPAIRS_IN_A_ROW:
            self.catch_up()
            self.merge()
            raise FloatingPointError(f"{fault} It keeps happening, so training stops. {remedy}")
        warnings.warn(f"{fault} The optimizer's state may hold them too. {remedy}", stacklevel=1)

    def _gather(self, subject: str, own: object) -> list[Any]:
        return gather_json(self._reducer.waiter(), f"hvd_sparse.{subject}", own, subject)

    # Saved state.

    def state_dict(self) -> dict[str, Any]:
        """Returns views of the state. Each entry is a dict by the parameter's name."""
        outer = self.outer
        return {
            "shared": outer.weights,
            "decays": outer.decays,
            "momenta": outer.momenta,
            "agreements": outer.agreements,
            "departures": self._departures.values,
            "trained": dict.fromkeys(self.trained, True),
            "written": dict.fromkeys(self.written, True),
            "derived": dict.fromkeys(self.derived, True),
            "moves": self._weights.moves.state_dict(),
            "copies": dict.fromkeys(self._weights.copies.keys, True),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads copies of what `state_dict` returned. Restore the matching weights first."""
        self._weights.refresh()
        weights = self._weights.all

        def copies_of(part: str) -> dict[str, Tensor]:
            held = state.get(part, {}).items()
            return {n: v.to(weights[n].device, copy=True) for n, v in held if n in weights}

        self.outer = OuterOptimizer()  # frees the old tensors before the copies are made
        outer = OuterOptimizer(
            copies_of("shared"), dict(state["decays"]), dict(state["agreements"])
        )
        self.start_anew(dataclasses.replace(outer, momenta=copies_of("momenta")))
        self._departures.values = copies_of("departures")
        self.trained, self.written = set(state["trained"]), set(state["written"])
        self.derived = set(state.get("derived", ()))
        self._weights.moves.load_state_dict(state.get("moves", {}))
        self._weights.copies.keys = set(state.get("copies", ()))


def tensors_of_sync(weights: Mapping[str, Tensor]) -> Tensors:
    """Returns what a sync sends, in the order of its computing, so that buckets can leave early."""
    tensors = Tensors(with_metadata(weights), {})
    tensors.order = dict.fromkeys(tensors.templates)
    return tensors


def not_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of the tensors that hold inf or NaN. It waits for the device once."""
    sums = [
        held.sum(dtype=torch.promote_types(held.dtype, torch.float32)) for held in tensors.values()
    ]
    if not sums:
        return []
    are_finite = torch.stack([total.to(sums[0].device) for total in sums]).isfinite().tolist()
    return [name for name, is_finite in zip(tensors, are_finite, strict=True) if not is_finite]
