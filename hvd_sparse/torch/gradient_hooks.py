"""Passes gradients from their autograd hooks to the session, under Horovod.

Each gradient must be reduced exactly once. A hook shows that `backward()` has made a new one, but a
script may also assign to `.grad` or write into it. So we keep a snapshot of each result (the
reduced gradients). If the tensors have changed since, they are either new gradients, or the result
after clipping or unscaling. A checksum tells which: the same change to the same result leaves the
same bits on all ranks.

A snapshot holds a tensor's version counter, and may hold a *probe*, a sample of its values.
"""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from hvd_sparse.devices import device_of
from hvd_sparse.errors import NotInitializedError
from hvd_sparse.sync import snapshots
from hvd_sparse.sync.every_step import Flushed
from hvd_sparse.sync.options import Options
from hvd_sparse.sync.parameters import Gradients, Parameters
from hvd_sparse.sync.session import Session
from hvd_sparse.sync.snapshots import Snapshot
from hvd_sparse.torch_private import is_view, version_of
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.diagnose import list_names


class GradientHooks:
    """Reports an optimizer's gradients to its session, and decides when to reduce them.

    `find_transport` returns the transport of the present ranks, which an elastic job changes.
    """

    def __init__(
        self,
        parameters: Parameters,
        find_transport: Callable[[], Transport | None],
        options: Options,
        passes: int,
        *,
        is_elastic: bool,
    ) -> None:
        self.session = Session(parameters, find_transport(), options)
        self._parameters = parameters
        self._reducer = self.session.reducer
        self.passes = passes
        self._overlaps = self.session.sync.overlaps  # off once the script changes a gradient early
        self.changed_early: list[str] = []  # changed after backward(), before the reduction
        self.gradients = Gradients({})  # the latest step's
        self._find_transport = find_transport
        self._is_elastic = is_elastic
        self._passes_done: Counter[str] = Counter()
        self._complete: dict[str, Snapshot] = {}  # each gradient after its last backward pass
        # Each tells whether a gradient differed from that snapshot when the reduction began.
        self._comparisons: dict[str, Callable[[], bool]] = {}
        self._has_probe = False
        self._is_in_backward = False  # so that a rank with no peers still traces its backward pass
        self._result: dict[str, Snapshot] | None = None  # until step() or zero_grad() drops it
        self.watch()

    def watch(self) -> None:
        """Hooks any new parameters, if this rank has peers or an elastic job may give it some."""
        if self._reducer.transport is not None and (not self._reducer.is_alone or self._is_elastic):
            self._parameters.watch(self._on_gradient)

    def current_transport(self) -> Transport | None:
        """Returns the transport, a new one after a restart, or None outside the process set.

        Raises `NotInitializedError` if Horovod is not running.
        """
        sync = self.session.sync
        transport = sync.compressing.transport
        is_current = transport is not None and transport.is_running()
        if not is_current and (found := self._find_transport()) is not transport:
            sync.set_transport(found)
            self.watch()
        return sync.compressing.transport

    def set_passes(self, passes: int) -> None:
        self.passes = passes
        self._passes_done.clear()

    @property
    def has_result(self) -> bool:
        """Whether gradients were reduced, and neither used nor dropped since."""
        return self._result is not None and self.has_gradients()  # no hook sees model.zero_grad()

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._parameters.all().values())

    def synchronize(self, *, is_explicit: bool = True, probes: bool = True) -> bool:
        """Makes every `.grad` hold the reduced gradient. Returns False if they already did.

        `is_explicit` says that the script itself asked. The result needs no `probes` if a step will
        use it before the script can touch it.
        """
        with self.session.lock:
            self.current_transport()
            if self._holds_result(is_explicit=is_explicit):
                return False
            self._reduce(probes=probes, is_in_step=not is_explicit)
            return True

    def synchronize_if_forgotten(self) -> bool:
        """Reduces if the script forgot to call `synchronize()`. Returns whether it forgot."""
        with self.session.lock:
            if not self._reducer.is_pending:
                if self._result is not None or self._reducer.is_alone or not self.has_gradients():
                    return False
                self.current_transport()
                if self._is_alike_on_all_ranks(if_only_rank=True):
                    return False
            self.current_transport()
            self._reduce(is_in_step=True)
            return True

    def before_join(self) -> None:
        """Finishes every reduction in which the peers count on this rank, so that it can join."""
        if self._reducer.is_announced:
            self.synchronize()
        self.settle(before_join=True)
        self.session.has_joined()

    def settle(self, *, before_join: bool = False) -> None:
        """Waits for a deferred gradient that is in flight."""
        with self.session.lock:
            if self._reducer.has_deferred and self.current_transport() is not None:
                self._reducer.meter.charge("forward")
                self._reducer.settle(before_join=before_join)

    def flush(self, gradients: Gradients, derived: object) -> Flushed:
        with self.session.lock:
            self.current_transport()
            self.settle()
            if (flushed := self.session.flush(gradients, derived)) is Flushed.GRADIENT:
                self.changed_early = []
                self._remember_result()
            return flushed

    def before_step(self) -> None:
        self._reducer.meter.charge("forward" if self._result is None else "script")
        self.session.before_step(uses_result=self.has_result)

    def after_step(self) -> None:
        self.forget_result()
        self.session.after_step()
        self._reducer.end_step()

    def forget_result(self) -> None:
        self._result = None

    def optimizer_state_was_loaded(self) -> None:
        with self.session.lock:
            self.session.optimizer_state_was_loaded()
            self.forget_result()

    def _on_gradient(self, name: str) -> None:
        with self.session.lock:
            reducer = self._reducer
            in_backward = reducer.is_pending or self._is_in_backward
            reducer.meter.charge(*(("backward", name) if in_backward else ("forward",)))
            if not reducer.is_pending:
                self._is_in_backward = True
                if self._is_lone_node and reducer.has_result:
                    self.forget_result()
                    self.session.discard()
                if not self._has_peers() or name not in self._parameters.all():
                    return
                self._begin(first=name)
            gradients = self.gradients
            if name not in gradients.templates:
                gradients.templates.update(self._parameters.active())
            if name in gradients.templates and (gradient := gradients.get(name)) is not None:
                self._count_pass(name, gradient)
            reducer.poll()
            reducer.meter.charge("overhead")

    @property
    def _is_lone_node(self) -> bool:
        """Whether this rank is a node by itself, under local steps.

        It reduces no gradient, but a backward pass that it drops still counts as a skipped step.
        """
        return self.session.sync.lets_replicas_differ and self._reducer.is_alone

    def _has_peers(self) -> bool:
        try:
            self.current_transport()
        except NotInitializedError:
            return False  # backward() needs no transport; step() will raise this error
        return not self._reducer.is_alone

    @torch.no_grad()
    def _is_result_gone(self, first: str | None) -> bool:
        """Returns whether the script has zeroed or replaced the last result.

        Autograd has just added to the gradient of `first`, so its values prove nothing.
        """
        if first is None:  # the script has written gradients of its own over it
            return True
        weights = self._parameters.all()
        held = {
            name: then.gradient
            for name, then in (self._result or {}).items()
            if name in weights and weights[name].grad is then.gradient
        }
        others = [gradient for name, gradient in held.items() if name != first]
        return not any(map(snapshots.has_values, others)) if others else not held

    def _begin(self, first: str | None = None) -> None:
        """Discards any unused result, and begins a reduction. `first` is the hook that fired."""
        if self._reducer.has_result:
            # A dropped pass counts as a skipped step. But if the script calls zero_grad() and then
            # step() with no new gradient, that step takes the pass's place.
            is_new = first is not None or any(
                map(snapshots.has_values, self._present_gradients().values())
            )
            self.session.discard(is_gone=self._is_result_gone(first), skips_step=is_new)
        self._result = None
        self._passes_done.clear()
        self._complete = {}
        self._comparisons = {}
        self._has_probe = False
        # If `_is_alike_on_all_ranks` has announced this step, it must keep the same gradients.
        if not self._reducer.is_announced:
            self.gradients = self._parameters.gradients()
        self.session.backward_begins(self.gradients)

    def _count_pass(self, name: str, gradient: Tensor) -> None:
        """Counts a backward pass for one gradient. The last pass may also mark it ready."""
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
        if not self._overlaps and version_of(gradient) == 0:
            self.gradients.disposable[name] = weakref.ref(gradient)
        if self._passes_done[name] < self.passes:
            return
        if not self._reducer.is_announced and self._reducer.plan is not None:
            self.gradients.templates.update(self._parameters.active())
        # Announce the step here even without overlap. Horovod names the script's unnamed ops by
        # counting calls, and the count must be the same on all ranks.
        self._reducer.announce()
        launches_early = self._reducer.is_announced and self._overlaps
        # One probe is cheap on any device, and on the host all are. A gradient that the allreduce
        # overwrites in place gets none, since it would look changed.
        if launches_early:
            probes = not self._has_probe and self._reducer.only_reads(name)
        else:
            probes = not (self._has_probe and device_of(gradient.device).is_async)
        self._has_probe |= probes
        self._complete[name] = Snapshot.of(gradient, probes=probes)
        if launches_early:
            self.session.grad_ready(name)

    def _reduce(self, *, is_in_step: bool, probes: bool = True) -> None:
        reducer = self._reducer
        reducer.meter.charge(
            "backward" if reducer.is_pending or self._is_in_backward else "forward"
        )
        self._is_in_backward = False
        if not reducer.is_pending:
            self._begin()
        self.gradients.templates.update(self._parameters.active())
        launched, plan = reducer.launched(), reducer.plan
        has_sent = bool(launched.names)
        self._compare_with_backward(launched.made_dense)
        self.session.backward_done()
        if reducer.plan is not plan:
            self.watch()  # a script may add to param_groups by hand
        self._remember_result(probes=probes)
        self.session.results_written(is_exposed=probes, is_in_step=is_in_step)
        self._notice_early_changes(
            has_sent=has_sent, was_summing=has_sent and launched.are_overwritten
        )
        reducer.meter.charge("overhead")

    def _compare_with_backward(self, replaced_by_us: Collection[str]) -> None:
        """Starts to compare each gradient with its snapshot from the backward pass."""
        complete = self._complete
        self._complete = {}  # compare once: after an interrupted wait, some hold their results
        # Views of one buffer share a version counter, which each later gradient has advanced.
        self._comparisons |= {
            name: then.compare(self.gradients.get(name), by_version=not is_view(then.gradient))
            for name, then in complete.items()
            if name not in replaced_by_us
        }

    def _notice_early_changes(self, *, has_sent: bool, was_summing: bool) -> None:
        """Warns or raises if the script changed gradients that may have been launched.

        Call it after the reduction, which has waited for the device, so the probes need no wait.
        """
        comparisons, self._comparisons = self._comparisons, {}
        self.changed_early = [name for name, differed in comparisons.items() if differed()]
        if not (self.changed_early and self._overlaps):
            return
        self._overlaps = False  # the ranks need not agree on when a gradient is launched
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
            f" are sent after the backward pass, which is slower. To avoid that, {remedy}",
            stacklevel=1,
        )

    def _present_gradients(self) -> dict[str, Tensor]:
        return {n: p.grad for n, p in self._parameters.active().items() if p.grad is not None}

    @torch.no_grad()
    def _remember_result(self, *, probes: bool = True) -> None:
        self._result = snapshots.take_snapshots(self._present_gradients(), probes=probes)

    @torch.no_grad()
    def _holds_result(self, *, is_explicit: bool) -> bool:
        """Returns whether `.grad` still holds the last result, even if clipped or unscaled."""
        result = self._result
        if result is None or self._reducer.is_pending:
            return False
        if not (now := self._present_gradients()):
            return False
        is_changed = any(n not in result or result[n].differs_from(now[n]) for n in now)
        # After an overflow, the probes are not enough to show that nothing has changed.
        if self._reducer.result.is_finite and not is_changed:
            return True
        if snapshots.were_zeroed(result.values(), now.values()):
            return False
        # With no peer to ask, only a new tensor or a second synchronize() shows a new pass.
        is_new = any(n not in result or result[n].gradient is not now[n] for n in now)
        if self._is_lone_node and (is_new or is_explicit):
            return False
        if self._reducer.is_alone or self._is_alike_on_all_ranks(if_only_rank=not is_explicit):
            self._remember_result()
            return True
        return False

    def _is_alike_on_all_ranks(self, *, if_only_rank: bool) -> bool:
        if not self._reducer.is_announced:
            self.gradients = self._parameters.gradients()
        checksum = snapshots.checksum(self._present_gradients())
        return self._reducer.is_held_by_all(self.gradients, checksum, if_only_rank=if_only_rank)
