"""Takes gradients from their hooks to the engine, for a script that calls `synchronize()`.

Each gradient is reduced exactly once. A hook shows that `backward()` has made a new one, but a
script may also assign to `.grad` or write into it. So a snapshot is kept of each result. If the
tensors have changed since, they are either new, or only clipped or unscaled. The ranks can tell
which: the same change to the same result leaves the same bits on all of them.
"""

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from hvd_sparse.devices import device_of
from hvd_sparse.errors import NotInitializedError
from hvd_sparse.reducer.config import Config
from hvd_sparse.sync import snapshots
from hvd_sparse.sync.parameters import Gradients, Parameters, version_of
from hvd_sparse.sync.session import Replica
from hvd_sparse.sync.snapshots import Snapshot
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.diagnose import list_names


class GradientSync(Replica):
    """`find_transport` gives the ranks as they are now, which an elastic job changes."""

    def __init__(
        self,
        parameters: Parameters,
        find_transport: Callable[[], Transport | None],
        config: Config,
        passes: int,
        *,
        is_elastic: bool,
    ) -> None:
        super().__init__(parameters, find_transport(), config)
        self.passes = passes
        self.overlaps = not config.staleness  # whether gradients leave during the backward pass
        self.changed_early: list[str] = []  # between their last backward pass and the reduction
        self.gradients = Gradients({})  # the latest step's
        self.lock = threading.RLock()  # autograd has a thread for each device
        self._find_transport = find_transport
        self._is_elastic = is_elastic
        self._passes_done: Counter[str] = Counter()
        self._complete: dict[str, Snapshot] = {}  # after their last backward pass
        self._comparisons: dict[str, Callable[[], bool]] = {}  # with those, as the step began
        self._has_probe = False
        self._result: dict[str, Snapshot] | None = None  # until a step or zero_grad() ends it
        self.watch()

    def watch(self) -> None:
        if self.engine.transport is not None and (not self.engine.is_alone or self._is_elastic):
            self.parameters.watch(self._on_gradient)

    def current_transport(self) -> Transport | None:
        """Notices a restart, and raises if the transport is not running."""
        engine = self.compressing
        is_current = engine.transport is not None and engine.transport.is_running()
        if not is_current and (transport := self._find_transport()) is not engine.transport:
            (self.local.restart if self.local else engine.set_transport)(transport)
            self.watch()
        return engine.transport

    def set_passes(self, passes: int) -> None:
        self.passes = passes
        self._passes_done.clear()

    @property
    def has_result(self) -> bool:
        """Whether gradients were reduced, and neither used nor dropped since."""
        return self._result is not None and self.has_gradients()  # model.zero_grad() tells nobody

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters.all().values())

    def synchronize(self, *, is_explicit: bool = True, probes: bool = True) -> bool:
        """Makes every `.grad` hold the reduced gradient, and tells whether it had to.

        A result needs no `probes` if a step will use it before the script can touch it.
        """
        with self.lock:
            self.current_transport()
            if self._holds_result(is_explicit=is_explicit):
                return False
            self._reduce(probes=probes)
            return True

    def synchronize_if_forgotten(self) -> bool:
        """For a script that says that it has synchronized. Tells whether it had not."""
        with self.lock:
            if not self.engine.is_pending:
                if self._result is not None or self.engine.is_alone or not self.has_gradients():
                    return False
                self.current_transport()
                if self._is_alike_on_all_ranks(if_only_rank=True):
                    return False
            self.current_transport()
            self._reduce()
            return True

    def finish_step(self) -> None:
        """Before this rank joins, waits for all that the peers count on it for."""
        if self.engine.round is not None:
            self.synchronize()
        self.engine.skips_overflows = True  # the peers may need this rank to join before they can
        self.settle()
        self.rewrites.note_step(())  # it will be given newer weights

    def settle(self) -> None:
        with self.lock:
            if self.has_delayed_gradient and self.current_transport() is not None:
                self.engine.meter.charge("forward")
                self.engine.settle()

    def flush_gradients(self) -> Gradients | None:
        with self.lock:
            self.settle()
            if not self.flush(gradients := self.parameters.gradients()):
                return None
            self.changed_early = []
            self._remember_result()
            self.note_results()
            return gradients

    def begin_update(self, optimizer_index: int = 0) -> None:
        self.engine.meter.charge("forward" if self._result is None else "script")
        if self.has_result:
            super().begin_update()
        self.before_local_update()

    def end_step(self) -> None:
        self.forget_result()
        self.after_local_update(0)
        self.engine.end_step()

    def forget_result(self) -> None:
        self._result = None

    def state_was_loaded(self) -> None:
        with self.lock:
            super().state_was_loaded()
            self.forget_result()

    def _on_gradient(self, name: str) -> None:
        with self.lock:
            engine = self.engine
            if engine.is_pending:
                engine.meter.charge("backward", name)
            else:
                engine.meter.charge("forward")
                if not self._has_peers() or name not in self.parameters.all():
                    return
                self._begin()
            gradients = self.gradients
            if name not in gradients.templates:
                gradients.templates.update(self.parameters.active())
            if name in gradients.templates and (gradient := gradients.get(name)) is not None:
                self._count_pass(name, gradient)
            engine.poll()
            engine.meter.charge("overhead")

    def _has_peers(self) -> bool:
        try:
            self.current_transport()
        except NotInitializedError:
            return False  # a backward pass needs no transport; step() will say that it does
        return not self.engine.is_alone

    def _begin(self) -> None:
        self._result = None
        self._passes_done.clear()
        self._complete = {}
        self._comparisons = {}
        self._has_probe = False
        if self.engine.round is None:  # or else it has asked about these very gradients
            self.gradients = self.parameters.gradients()
        self.begin(self.gradients)

    def _count_pass(self, name: str, gradient: Tensor) -> None:
        if name in self._complete:
            raise AssertionError(
                "Gradients were computed more than backward_passes_per_step times before call to"
                f" step(), for {name}. To accumulate them, increase backward_passes_per_step. To"
                " discard them, call synchronize() and then zero_grad(). It also happens when a"
                " block that is used twice is checkpointed with use_reentrant=True (pass False),"
                " and when an older optimizer still wraps the same parameters (delete it)."
            )
        self._passes_done[name] += 1
        self.gradients.order[name] = None
        if not self.overlaps and version_of(gradient) == 0:
            self.gradients.disposable[name] = weakref.ref(gradient)
        if self._passes_done[name] < self.passes:
            return
        if self.engine.round is None and self.engine.planner.plan is not None:
            self.gradients.templates.update(self.parameters.active())
        # Even without overlap, so that the script's unnamed ops get the same numbers on all ranks.
        current = self.engine.open()
        leaves_early = current is not None and self.overlaps
        # One probe is cheap, and on the host all are. An allreduce in place would spoil it.
        if current is not None and leaves_early:
            probes = not self._has_probe and current.only_reads(name)
        else:
            probes = not (self._has_probe and device_of(gradient.device).is_async)
        self._has_probe |= probes
        self._complete[name] = Snapshot.of(gradient, probes=probes)
        if leaves_early:
            self.engine.offer(name)

    def _reduce(self, *, probes: bool = True) -> None:
        engine = self.engine
        engine.meter.charge("backward" if engine.is_pending else "forward")
        if not engine.is_pending:
            self._begin()
        self.gradients.templates.update(self.parameters.active())
        self._compare_with_backward()
        has_sent = bool(engine.round and engine.round.started)
        was_summing = bool(has_sent and engine.round and engine.round.is_in_place)
        plan = engine.planner.plan
        self.reduce()
        if engine.planner.plan is not plan:
            self.watch()  # a script may add to param_groups by hand
        self._remember_result(probes=probes)
        self.note_results(is_exposed=probes)
        self._notice_early_changes(has_sent=has_sent, was_summing=was_summing)
        engine.meter.charge("overhead")

    def _compare_with_backward(self) -> None:
        current, complete = self.engine.round, self._complete
        self._complete = {}  # after an interrupted wait, some gradients hold their results
        replaced_by_us = current.found_sparse if current else {}
        # The views of one buffer share a version, which each later gradient has moved on.
        self._comparisons |= {
            name: then.compare(self.gradients.get(name), by_version=then.gradient._base is None)
            for name, then in complete.items()
            if name not in replaced_by_us
        }

    def _notice_early_changes(self, *, has_sent: bool, was_summing: bool) -> None:
        """After the reduction, whose wait for the device covers the probes'."""
        comparisons, self._comparisons = self._comparisons, {}
        self.changed_early = [name for name, differed in comparisons.items() if differed()]
        if not (self.changed_early and self.overlaps):
            return
        self.overlaps = False  # when a gradient leaves is each rank's own business
        names = list_names(self.changed_early)
        fault = f"The gradients of {names} were changed between backward() and synchronize()."
        remedy = (
            "call optimizer.synchronize() first, then change them, then call step() within"
            " optimizer.skip_synchronize()."
        )
        if was_summing:
            raise RuntimeError(
                f"{fault} NCCL was already summing them in place, so they differ between the ranks,"
                f" and no step may use them. To change gradients, {remedy}"
            )
        warnings.warn(
            f"{fault}{' This step has sent some of them unchanged.' * has_sent} From now on they"
            f" leave only after the backward pass, which is slower. To avoid that, {remedy}",
            stacklevel=1,
        )

    def _present_gradients(self) -> dict[str, Tensor]:
        return {n: p.grad for n, p in self.parameters.active().items() if p.grad is not None}

    @torch.no_grad()
    def _remember_result(self, *, probes: bool = True) -> None:
        self._result = snapshots.take_snapshots(self._present_gradients(), probes=probes)

    @torch.no_grad()
    def _holds_result(self, *, is_explicit: bool) -> bool:
        result = self._result
        if result is None or self.engine.is_pending:
            return False
        if not (now := self._present_gradients()):
            return False
        is_changed = any(n not in result or result[n].differs_from(now[n]) for n in now)
        if self.engine.is_finite and not is_changed:  # after an overflow, a probe is too little
            return True
        if snapshots.were_zeroed(result.values(), now.values()):
            return False
        if self.engine.is_alone or self._is_alike_on_all_ranks(if_only_rank=not is_explicit):
            self._remember_result()
            return True
        return False

    def _is_alike_on_all_ranks(self, *, if_only_rank: bool) -> bool:
        if self.engine.round is None:
            self.gradients = self.parameters.gradients()
        checksum = snapshots.checksum(self._present_gradients())
        return self.engine.is_held_by_all(self.gradients, checksum, if_only_rank=if_only_rank)
