"""The base of the DDP and FSDP2 front ends, under which `backward()` reduces the gradients.

The script never says what becomes of a result (the reduced gradients), so hooks on its optimizers
find that out. A step uses the result. If the next backward pass comes first, the script has either
kept the result in `.grad`, to add to it, or zeroed and so discarded it.
"""

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from typing import Any

import torch
from torch import Tensor

from hvd_sparse.checkpoint.saving import Folder
from hvd_sparse.sync.every_step import Flushed
from hvd_sparse.sync.parameters import Gradients, replace_closure
from hvd_sparse.sync.script_changes import calling_scaler
from hvd_sparse.sync.session import Session
from hvd_sparse.sync.snapshots import Snapshot, had_values, has_values, take_snapshots
from hvd_sparse.torch_private import SUPPORTS_SCALING

MOST_DISCARDS_IN_A_ROW = 10


class _ScalerProbe:
    """Replaces an optimizer's false `_step_supports_amp_scaling`, to see `GradScaler.step` run.

    No hook runs in a step that the scaler skips, but the scaler still reads this attribute.
    """

    def __init__(self, session: Session, optimizer_index: int) -> None:
        self.session = session
        self._optimizer_index = optimizer_index

    def __bool__(self) -> bool:
        self.session.scaler_steps(self._optimizer_index)
        return False


class FrontEnd:
    """Reports the optimizers' steps to the session. A subclass reports the backward pass."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.owner: object = None  # kept alive for as long as the model's hooks hold this object
        self._discards_in_a_row = 0
        # The optimizers, by index, that have neither used the latest result nor dropped it yet.
        self._undecided: set[int] = set()
        # The optimizers that kept the previous result in `.grad`, so the latest pass added to it.
        self._accumulating: set[int] = set()
        self._snapshots: dict[str, Snapshot] = {}
        self._is_reviewed = True  # `_review_last_result` has run since the last step
        self._is_uncounted = False  # there has been a reduction, and no `Reducer.end_step` since
        self._updating: set[int] = set()  # the optimizers that are inside their step()
        self._handles = []
        parameters = session.parameters
        for index, optimizer in enumerate(parameters.optimizers):
            before = torch.compiler.disable(functools.partial(self._before_step, index))
            after = torch.compiler.disable(functools.partial(self._after_step, index))
            self._handles += [
                optimizer.register_step_pre_hook(before),
                optimizer.register_step_post_hook(after),
                optimizer.register_load_state_dict_post_hook(
                    lambda _: session.optimizer_state_was_loaded()
                ),
            ]
            for stepped in (optimizer, parameters.wrappers[index]):
                is_told = getattr(stepped, SUPPORTS_SCALING, False)
                if session.sync.lets_replicas_differ and not is_told:
                    vars(stepped)[SUPPORTS_SCALING] = _ScalerProbe(session, index)
        session.order_hooks()

    def detach(self) -> None:
        """Removes our hooks from the model and its optimizers, and drops any deferred gradient."""
        session = self.session
        session.detach()
        session.reducer.drop_deferred()
        while self._handles:
            self._handles.pop().remove()
        for optimizer in (*session.parameters.optimizers, *session.parameters.wrappers):
            probe = vars(optimizer).get(SUPPORTS_SCALING)
            if isinstance(probe, _ScalerProbe) and probe.session is session:
                del vars(optimizer)[SUPPORTS_SCALING]

    @property
    def awaits_step(self) -> bool:
        """Whether a backward pass has ended, and none of the optimizers has stepped since."""
        return len(self._undecided) == len(self.session.parameters.optimizers)

    def flush(self, gradients: Gradients, derived: object = ()) -> Flushed:
        if self.session.reducer.has_deferred and not self.session.reducer.is_pending:
            self._review_last_result(drops_kept=True)  # the flush overwrites what was kept
        if (flushed := self.session.flush(gradients, derived)) is Flushed.GRADIENT:
            self._await_decisions()
            self._take_snapshots()
        return flushed

    def load_feedback(self, directory: Folder, scaler: object = None) -> None:
        self.session.load_feedback(directory, scaler)
        self._undecided = set()

    # What the subclasses call, in the order of a backward pass.

    def _review_last_result(self, *, drops_kept: bool = False) -> None:
        """Commits or discards the last result, for each optimizer that has not stepped on it.

        Call it before autograd adds a new gradient, which would hide whether `.grad` was zeroed.
        With `drops_kept`, even a result that is still in `.grad` is discarded.
        """
        if not self._undecided and self._is_reviewed:
            return
        session, parameters = self.session, self.session.parameters
        with session.lock, torch.no_grad():
            undecided = {i: parameters.names_in(parameters.wrappers[i]) for i in self._undecided}
            kept = {i for i, names in undecided.items() if not drops_kept and self._are_kept(names)}
            self._undecided, self._accumulating, self._is_reviewed = set(), kept, True
            if len(undecided) == len(parameters.optimizers) and not kept:
                self._discard()
                return
            session.reducer.commit(except_for=self._names_of(undecided))
            if dropped := self._names_of(undecided.keys() - kept):
                session.discard(dropped)

    def _reduce(self, **options: bool) -> None:
        self.session.backward_done(**options)
        self._await_decisions()
        self._is_uncounted = True

    def _withhold(self, unused: Set[str], results: Mapping[str, Tensor]) -> set[str]:
        """Reports the parameters that no rank used. Returns those that get their result anyway.

        An optimizer whose parameters were all unused has no turn, and so no new result to use.
        """
        parameters = self.session.parameters
        used, idle = parameters.active().keys() - unused, set[str]()
        for index, wrapper in enumerate(parameters.wrappers):
            if used.isdisjoint(names := parameters.names_in(wrapper)):
                idle.update(names)
                if index not in self._accumulating:
                    self._undecided.discard(index)
        return self.session.parameters_were_unused(unused, results, idle)

    def _results_written(self) -> None:
        self.session.results_written()
        self._take_snapshots()

    def _skip_step(self) -> None:
        """Ends the step on a rank that has joined. Only the other ranks can use its result."""
        self._undecided = set()
        self.session.reducer.commit()
        self.session.has_joined()
        self._count_step()

    # What becomes of a result.

    def _names_of(self, optimizer_indices: Iterable[int]) -> set[str]:
        parameters = self.session.parameters
        return {n for i in optimizer_indices for n in parameters.names_in(parameters.wrappers[i])}

    def _await_decisions(self) -> None:
        self._undecided = set(range(len(self.session.parameters.optimizers)))
        self._snapshots = {}

    def _take_snapshots(self) -> None:
        """Snapshots the result, so that `_are_kept` can tell a zero result from a zeroed one.

        The difference matters only if results are deferred, or if local steps are being counted.
        """
        parameters, result = self.session.parameters, self.session.reducer.result
        weights = parameters.all()
        matters = result.is_late or result.empty or self.session.sync.lets_replicas_differ
        for wrapper in parameters.wrappers if matters else ():
            gradients = {name: weights[name].grad for name in parameters.names_in(wrapper)}
            held = {name: gradient for name, gradient in gradients.items() if gradient is not None}
            self._snapshots |= take_snapshots(held, probes=True)

    def _are_kept(self, names: Collection[str]) -> bool:
        """Returns whether the script has left these parameters' result in `.grad`."""
        gradients, weights = self.session.parameters.gradients(), self.session.parameters.all()
        held = ((name, gradients.get(name)) for name in gradients.templates.keys() & names)
        present = {name: gradient for name, gradient in held if gradient is not None}
        if any(map(has_values, present.values())):
            return True
        taken = {name: self._snapshots[name] for name in present if name in self._snapshots}
        is_untouched = any(not then.was_written_to(weights[n].grad) for n, then in taken.items())
        return is_untouched and not had_values(taken.values())

    def _discard(self) -> None:
        have_moved = self.session.discard()
        is_finite = self.session.reducer.result.is_known_finite
        self._discards_in_a_row += is_finite
        if self._discards_in_a_row == MOST_DISCARDS_IN_A_ROW and is_finite and have_moved:
            warnings.warn(
                f"No step() of the optimizer that compress() got has used the last"
                f" {MOST_DISCARDS_IN_A_ROW} gradients, so their error feedback, and any delayed"
                " gradient, was dropped. If the model has a new optimizer, call compress() again.",
                stacklevel=1,
            )

    # The optimizers' hooks.

    def _before_step(self, index: int, _: object, args: Any, kwargs: Any) -> Any:
        def evaluate(closure: Callable[[], Any]) -> Any:
            self.session.restore_optimizers()
            loss = closure()
            self._use_result(index)
            self.session.gradients_are_final(index)
            return loss

        replaced = replace_closure(args[1:], kwargs, lambda own: functools.partial(evaluate, own))
        if replaced is None:
            self._use_result(index)
            return None
        return (args[0], *replaced[0]), replaced[1]

    def _use_result(self, index: int) -> None:
        reducer = self.session.reducer
        reducer.meter.charge("script" if reducer.has_result else "forward")
        self._undecided.discard(index)
        self.session.before_step(index, undecided=self._names_of(self._undecided))
        self._updating.add(index)
        self._discards_in_a_row = 0
        self._is_reviewed = False

    def _after_step(self, index: int, *_: object) -> None:
        self.session.after_update()
        if index in self._updating:  # a subclass's step() may run the hooks twice
            self._updating.remove(index)
            self.session.after_step(index)
        self._count_step()

    def _count_step(self) -> None:
        if self._is_uncounted:
            self._is_uncounted = False
            self.session.reducer.end_step()


class OneProcessFrontEnd(FrontEnd):
    """The front end of an unwrapped model in one process. It applies a larger job's residuals."""

    def _use_result(self, index: int) -> None:
        session = self.session
        if not self._undecided:
            session.backward_begins(session.parameters.gradients())
            # The residuals carry the loss scale. By now the scaler has unscaled the gradients,
            # unless the optimizer is fused, so unscale the residuals to match.
            optimizer = session.parameters.optimizers[index]
            if (scaler := calling_scaler()) and getattr(optimizer, "grad_scale", None) is None:
                session.reducer.scale_residuals(torch.tensor(1 / scaler.get_scale(), device="cpu"))
            self._reduce()
        super()._use_result(index)
