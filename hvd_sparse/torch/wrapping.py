"""`DistributedOptimizer`, which converts an optimizer in place so that it reduces gradients."""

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
    """Makes `optimizer` reduce its gradients over the ranks with compression, and returns it.

    Every rank must call it with the same settings, or the first step raises `DisagreementError`.
    The optimizer is converted in place, so its state, hooks and schedulers carry on. A second call
    replaces the settings, and keeps the error-feedback state.

    The keywords `exclude`, `warmup_steps`, `momentum`, `staleness`, `local_steps` and `timeout` are
    those of `hvd_sparse.ddp.compress`. Here, `timeout` defaults to `HVD_SPARSE_TIMEOUT`, or else to
    1800 seconds.

    Args:
        optimizer: the optimizer to convert.
        named_parameters: `model.named_parameters()`, whose names globs and saved state refer to.
            Without it, parameters are named after their place in `param_groups`.
        compression: as in `hvd_sparse.ddp.compress`, or one of Horovod's compressors, which get no
            error feedback. `HVD_SPARSE_COMPRESSION` overrides `hvd.Compression.none` and
            `hvd.Compression.fp16`, except under Adasum.
        backward_passes_per_step: how many backward passes accumulate before each reduction.
        op: `hvd.Average`, `hvd.Sum` or `hvd.Adasum`. Adasum keeps Horovod's behaviour, and
            refuses a lossy spec, `staleness` and `local_steps`.
        gradient_predivide_factor: with `hvd.Average`, gradients are divided by it before the sum,
            and multiplied by it afterwards. It affects only Horovod's compressors.
        num_groups: a deprecated form of `groups`.
        groups: how many groups to split the parameters into, or a list of lists of parameters. With
            a spec, each group is one bucket. With a Horovod compressor, a group's allreduces start
            together.
        sparse_as_dense: whether to make sparse gradients dense before they are reduced.
        process_set: the ranks to reduce over. It must already be registered.

    Returns:
        The same optimizer, which now also has `synchronize`, `skip_synchronize`, `flush`, `stats`,
        `set_compression`, `set_backward_passes_per_step`, `save_feedback` and `load_feedback`.

    Raises:
        TypeError: if `optimizer` is not an optimizer, or `process_set` is not a process set.
        ValueError: if an argument is invalid, if two do not work together, or if Horovod is not
            running.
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

    # Convert the optimizer in place, so that its state, its hooks and its scheduler carry on.
    if earlier:
        earlier.settle()
        hooks.session.take_over(earlier.session)
        earlier.session.detach()
    else:
        if is_wrapped_by_scheduler(vars(optimizer).get("step")):
            del vars(optimizer)["step"]  # a scheduler's wrapper, which would bypass our step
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
