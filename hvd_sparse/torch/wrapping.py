"""`DistributedOptimizer`, which converts an optimizer in place."""

import functools
import os
from collections.abc import Iterable
from typing import Any, cast

import horovod.torch as hvd
import torch
from torch import Tensor

from hvd_sparse.environment import Default, resolve_timeout
from hvd_sparse.reducer.config import Groups, check_exclude
from hvd_sparse.reducer.op import op_name
from hvd_sparse.sync.options import make_options
from hvd_sparse.sync.parameters import OptimizerParameters
from hvd_sparse.torch import adasum, arguments, joining
from hvd_sparse.torch.distributed import Distributed, distributed_class, hooks_of
from hvd_sparse.torch.gradient_hooks import GradientHooks
from hvd_sparse.torch_private import is_wrapped_by_scheduler
from hvd_sparse.transport.horovod import transport_of


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = None,
    backward_passes_per_step: int = 1,
    op: Any = hvd.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    sparse_as_dense: bool = False,
    process_set: Any = hvd.global_process_set,
    *,
    warmup_steps: int | None = None,
    exclude: str | Iterable[str] | None = None,
    momentum: str = "auto",
    staleness: int = 0,
    local_steps: int = 1,
    timeout: float | Default | None = Default.DEFAULT,
) -> Distributed:
    """Makes `optimizer` reduce its gradients over the ranks, compressed, and returns it.

    It takes the arguments of `horovod.torch.DistributedOptimizer`, and these:

    Args:
        compression: a spec such as `"topk:0.01"`, a dict of specs by parameter glob in which the
            first match wins, or one of Horovod's compressors. The default is
            `HVD_SPARSE_COMPRESSION`, or else `"quant:4"`.
        warmup_steps: how many steps stay uncompressed at first. By default, a strong method's
            first steps travel in 4 bits.
        exclude: globs of parameter names that stay uncompressed.
        momentum: `"auto"` applies the method's recipe, which may cap the optimizer's momentum
            during `step()` and decay the residual. `"keep"` does neither.
        staleness: with 1, a step after the warm-up applies the gradient of the step before, so that
            the exchange overlaps a whole step. Call `flush()` after the last one.
        local_steps: with H above 1, each node steps by itself, and every H steps the nodes exchange
            their weights' changes, compressed. Call `flush()` before you evaluate or save.
            With `staleness=1` too, that exchange overlaps the next step.
        timeout: seconds of waiting before `StallError`, or None. The default is
            `HVD_SPARSE_TIMEOUT`, or else 1800.
    """
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"DistributedOptimizer wraps an optimizer, not {type(optimizer).__name__}.")
    predivide = arguments.check_predivide(gradient_predivide_factor, op)
    checked_groups = arguments.check_groups(groups, num_groups)
    passes = arguments.check_passes(backward_passes_per_step)
    transport_of(process_set)
    if op == hvd.Adasum:
        if staleness != 0 or local_steps != 1:
            option = "staleness" if staleness else "local_steps"
            raise ValueError(f"{option} does not work with op=hvd.Adasum. Use op=hvd.Average.")
        wrapped = adasum.wrap(optimizer, named_parameters, compression, passes, process_set)
        return cast(Distributed, wrapped)

    parameters = OptimizerParameters(optimizer, named_parameters)
    options = make_options(
        parameters,
        arguments.read_compression(compression, parameters.names()),
        exclude=check_exclude(exclude, parameters.names()),
        given_warmup_steps=warmup_steps,
        momentum=momentum,
        staleness=staleness,
        local_steps=local_steps,
        timeout_s=resolve_timeout(timeout),
        op=op_name(op),
        predivide=predivide,
        groups=checked_groups,
        sparse_as_dense=sparse_as_dense,
    )
    if earlier := hooks_of(optimizer):
        earlier.session.sync.check_successor(parameters, options)
    find_transport = functools.partial(transport_of, process_set)
    is_elastic = os.environ.get("HOROVOD_ELASTIC") == "1"
    hooks = GradientHooks(parameters, find_transport, options, passes, is_elastic=is_elastic)

    # In place, so that its state, its hooks and a scheduler that was made for it all carry on.
    if earlier:
        earlier.settle()
        hooks.session.take_over(earlier.session)
        earlier.session.detach()
    else:
        if is_wrapped_by_scheduler(vars(optimizer).get("step")):
            del vars(optimizer)["step"]  # it would hide ours, and call the plain step
        optimizer.__class__ = distributed_class(type(optimizer))
    vars(optimizer).update(
        _session=hooks.session,
        _gradient_hooks=hooks,
        op=op,
        gradient_predivide_factor=predivide,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
    )
    joining.register(hooks)
    return cast(Distributed, optimizer)
