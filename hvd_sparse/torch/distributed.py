"""The methods that `DistributedOptimizer` adds to an optimizer's class."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import horovod.torch as hvd
import torch

from hvd_sparse.checkpoint.saving import Folder
from hvd_sparse.reducer.metrics import Stats
from hvd_sparse.sync.every_step import Flushed
from hvd_sparse.sync.parameters import parameters_of, replace_closure
from hvd_sparse.sync.script_changes import calling_scaler
from hvd_sparse.sync.session import Session
from hvd_sparse.torch.arguments import check_passes, read_compression, warn_of_ddp
from hvd_sparse.torch.gradient_hooks import GradientHooks
from hvd_sparse.torch_private import SUPPORTS_SCALING, mark_as_wrapped
from hvd_sparse.transport.work import shielded

if TYPE_CHECKING:
    from torch.optim import Optimizer as _Optimizer
else:
    _Optimizer = object

# `distributed_class` hides these methods from torch.compile. A decorator would import the compiler
# in every job.
UNCOMPILED = ("synchronize", "_before_update", "_after_update", "_end_step", "_evaluate")
SCALER_ORDER = """Use this order:
    scaler.scale(loss).backward()
    optimizer.synchronize()
    scaler.unscale_(optimizer)  # then clip, if you do
    with optimizer.skip_synchronize():
        scaler.step(optimizer)
    scaler.update()"""


@contextlib.contextmanager
def keeping_weights(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Restores the weights on exit, for a step that should only create the optimizer's state."""
    parameters = parameters_of(optimizer)
    weights = [parameter.detach().clone() for parameter in parameters]
    try:
        yield
    finally:
        with torch.no_grad():
            for parameter, weight in zip(parameters, weights, strict=True):
                parameter.copy_(weight)


class Distributed(_Optimizer):
    """The optimizer that `DistributedOptimizer` returns: the original one, with these methods too.

    Its `step()` reduces the gradients over the ranks, and then updates the weights as usual.
    """

    # `distributed_class` puts this class between an outer class and the optimizer's own.
    _plain_class: type[torch.optim.Optimizer]
    _session: Session
    _gradient_hooks: GradientHooks
    _skips_synchronize = False
    _scaler_synchronized = False
    _has_scaler = False
    _has_stepped = False

    def synchronize(self) -> None:
        """Waits until every `.grad` holds the reduced gradient. A second call changes nothing.

        `step()` does this by itself. To unscale or clip the gradients, call it first on every rank,
        and then call `step()` within `skip_synchronize()`.

        Raises:
            StallError: after `timeout`. Another call goes on waiting, and nothing is lost.
            ExchangeError: if a peer or the transport has failed.
            DisagreementError: if the ranks differ in their settings or their step.
            RuntimeError: if the script changed gradients that NCCL was already summing in place.
        """
        self._scaler_synchronized = False
        self._gradient_hooks.synchronize()

    def flush(self, *, step: bool = True, derived: Any = ()) -> bool:
        """Applies the gradient that `staleness=1` still holds, or with `local_steps`, syncs now.

        Every rank must call it, between two steps. With `step=False` it only sets every `.grad`, in
        place of `backward()` and `synchronize()`. See `hvd_sparse.ddp.GradientExchange.flush` for
        the arguments, the result and the errors.
        """
        hooks, parameters = self._gradient_hooks, self._session.parameters
        if step and self._has_scaler and self._session.reducer.has_deferred:
            raise RuntimeError(
                "The gradient that flush() would apply is still scaled. Call flush(step=False) in"
                f" place of backward() and synchronize(). {SCALER_ORDER}"
            )
        flushed = hooks.flush(gradients := parameters.gradients(), derived)
        if step and flushed is Flushed.GRADIENT:
            hooks.before_step()
            self._update()
            parameters.clear_gradients(hooks.gradients, gradients)
            hooks.forget_result()
        return flushed is Flushed.GRADIENT or (step and flushed is Flushed.PARAMETERS)

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Returns a context in which `step()` does not reduce the gradients.

        Use it on every rank, for a `step()` that follows your own `synchronize()`. If that call is
        missing, `step()` warns and reduces anyway.
        """
        before, self._skips_synchronize = self._skips_synchronize, True
        try:
            yield
        finally:
            self._skips_synchronize = before

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Sets how many backward passes accumulate before the gradients are reduced.

        Call it on every rank, between two steps.

        Args:
            passes: the new `backward_passes_per_step`.

        Raises:
            ValueError: if `passes` is not positive.
        """
        self._gradient_hooks.set_passes(check_passes(passes))

    def set_compression(self, compression: Any) -> None:
        """Changes the compression method. The residuals carry over to the new one.

        Every rank must call it with the same value, between two steps. It accepts whatever
        `compression=` does. See `hvd_sparse.ddp.GradientExchange.set_compression` for details.
        """
        session = self._session
        with session.lock:
            session.set_compression(read_compression(compression, session.parameters.names()))

    def stats(self) -> Stats:
        """Returns this rank's statistics, such as the bytes that it has sent.

        Any rank may call it alone. It reads all the residuals, so avoid calling it in every step.
        See `hvd_sparse.ddp.GradientExchange.stats` for details.
        """
        with self._session.lock:
            return self._session.stats()

    def save_feedback(self, directory: Folder) -> None:
        """Saves the error-feedback state, which `state_dict()` leaves out, in `directory`.

        Every rank must call it, between two steps. On a rank outside the process set it does
        nothing. See `hvd_sparse.ddp.GradientExchange.save_feedback` for details.
        """
        if self._gradient_hooks.current_transport() is not None:
            self._session.save_feedback(directory)

    def load_feedback(self, directory: Folder) -> None:
        """Loads the error-feedback state that `save_feedback` wrote to `directory`.

        Every rank must call it, between two steps. On a rank outside the process set it does
        nothing. See `hvd_sparse.ddp.GradientExchange.load_feedback` for details.
        """
        if self._gradient_hooks.current_transport() is not None:
            self._session.load_feedback(directory)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clears the gradients as the plain optimizer does, with the same arguments.

        Raises:
            AssertionError: after `backward()`, until `step()` or `synchronize()` has run.
        """
        if self._session.reducer.is_pending:
            raise AssertionError(
                "optimizer.zero_grad() was called after loss.backward() but before"
                " optimizer.step() or optimizer.synchronize(). To discard gradients, call"
                " synchronize() first."
            )
        self._gradient_hooks.forget_result()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, *args: Any, **kwargs: Any) -> None:
        super().add_param_group(*args, **kwargs)
        self._gradient_hooks.watch()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super().load_state_dict(*args, **kwargs)
        self._gradient_hooks.optimizer_state_was_loaded()

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Creates the optimizer's state, without reducing gradients or changing weights.

        Scripts never get here: the outer class's `step` calls `_reduce_and_step`. Horovod's
        `broadcast_optimizer_state` does, through `super`, on ranks that have no state.
        """
        with keeping_weights(self):
            super().step(*args, **kwargs)
        self._session.optimizer_state_was_created()

    def _reduce_and_step(self, *args: Any, **kwargs: Any) -> Any:
        self._opt_called = True  # for LR schedulers
        if self._session.sync.is_retry:  # step() updated the weights, and then its sync stalled
            return self._end_step()
        replaced = replace_closure(args, kwargs, lambda closure: lambda: self._evaluate(closure))
        args, kwargs = replaced or (args, kwargs)
        self._before_update(has_closure=replaced is not None)
        result = self._update(*args, **kwargs)
        self._end_step()
        return result

    def _before_update(self, *, has_closure: bool) -> None:
        """Reduces the gradients unless that is done, and warns of a misused `skip_synchronize`."""
        hooks = self._gradient_hooks
        if not self._has_stepped:
            self._has_stepped = True
            warn_of_ddp(self._session.parameters)
        is_vouched_for = self._scaler_synchronized and self._session.reducer.result.is_finite
        if has_closure:
            if self._session.reducer.is_pending:
                hooks.synchronize()
        elif self._skips_synchronize:
            if hooks.synchronize_if_forgotten():
                warnings.warn(
                    "optimizer.step() called within optimizer.skip_synchronize(), but with no"
                    " optimizer.synchronize() since backward(). The gradients are reduced anyway,"
                    " or the replicas would differ.",
                    stacklevel=5,
                )
        elif self._session.reducer.is_pending or not is_vouched_for:
            was_reduced = not hooks.synchronize(is_explicit=False, probes=False)
            if was_reduced and not self._scaler_synchronized:
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() context after"
                    " optimizer.synchronize(). The gradients are not reduced again, but under"
                    " Horovod they would be.",
                    stacklevel=5,
                )
        self._scaler_synchronized = False
        if not has_closure:
            hooks.before_step()

    def _update(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().step(*args, **kwargs)
        finally:
            self._after_update()

    def _after_update(self) -> None:
        self._session.after_update()

    def _end_step(self) -> None:
        self._gradient_hooks.after_step()

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """Runs the closure and reduces its gradients. One step may do this several times."""
        hooks = self._gradient_hooks
        self._session.restore_optimizers()
        loss = closure()
        if self._skips_synchronize:
            hooks.synchronize_if_forgotten()
        else:
            hooks.synchronize()
        hooks.before_step()
        self._session.gradients_are_final(0)  # only after the reduction do ranks agree on the step
        if isinstance(self, torch.optim.LBFGS) and not self._session.reducer.is_alone:
            return self._reduced_loss(loss)  # its line search must decide alike on every rank
        return loss

    def _reduced_loss(self, loss: Any) -> Any:
        waiter = self._session.reducer.waiter()
        scale = self._session.reducer.config.scale_for(waiter.transport.size)
        with shielded():
            own = torch.as_tensor(loss).detach()
            total = own.to("cpu", torch.float64, copy=True).view(1)
            collective = waiter.transport.allreduce("hvd_sparse.loss", total, 1.0, scale)
            return waiter.wait(collective, ["the loss"], "allreduce").to(own).view_as(own)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Returns the plain optimizer's flag of this name, and first reduces the gradients.

        `GradScaler.step` reads the flag just before it looks for inf. Reducing at that moment makes
        all ranks find the same values, and so skip the same steps.
        """
        hooks = self._gradient_hooks
        self._has_scaler = True
        # A debugger may read this property too, so gradients that the script assigned to `.grad`
        # are reduced only if the reader is a scaler.
        if self._session.reducer.is_pending or (not self._skips_synchronize and calling_scaler()):
            self._scaler_synchronized |= hooks.synchronize(is_explicit=False)
        if hooks.changed_early and hooks.has_result:
            raise RuntimeError(
                "The gradients were unscaled or changed before they were reduced, so the ranks"
                f" would disagree on which steps to skip. {SCALER_ORDER}"
            )
        name = SUPPORTS_SCALING
        if not (supports := bool(vars(self).get(name, getattr(self._plain_class, name, False)))):
            self._session.scaler_steps()
        return supports

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        vars(self)[SUPPORTS_SCALING] = value

    @property
    def backward_passes_per_step(self) -> int:
        """How many backward passes accumulate before the gradients are reduced."""
        return self._gradient_hooks.passes

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self._gradient_hooks.passes = check_passes(passes)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Makes a copy or a pickle the plain optimizer, since hooks and peers cannot be copied."""
        return object.__new__, (self._plain_class,), self.__getstate__()


def hooks_of(optimizer: object) -> GradientHooks | None:
    """Returns the gradient hooks of a `DistributedOptimizer`, or None for any other optimizer."""
    return vars(optimizer).get("_gradient_hooks")


def distributed_class(plain_class: type[Any]) -> type[Any]:
    """Returns the class to which an optimizer of `plain_class` is converted."""

    @functools.wraps(plain_class.step)  # GradScaler reads the signature
    def step(self: Distributed, *args: Any, **kwargs: Any) -> Any:
        return self._reduce_and_step(*args, **kwargs)

    # Otherwise torch would wrap `step` again, and step hooks would run twice.
    mark_as_wrapped(step)
    members = {
        "step": step,
        "_plain_class": plain_class,
        **{name: torch.compiler.disable(getattr(Distributed, name)) for name in UNCOMPILED},
        # Horovod's broadcast_optimizer_state takes this module name to mean that step() would wait
        # for the peers, and so calls the base class's step().
        "__module__": hvd.DistributedOptimizer.__module__,
    }
    return type(plain_class.__name__, (Distributed, plain_class), members)
