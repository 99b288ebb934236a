"""Wraps every private name of torch that the library relies on, for torch 2.7 to 2.13.

Each has a test in tests/test_torch_private.py, which shows what a new release of torch has broken.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.autograd import profiler
from torch.utils import _pytree
from torch.utils.data._utils import signal_handling

# Tensors.

LIBRARY_PATH: str = torch._C.__file__  # the C++ code finds torch's OpenMP threads through this

# Each takes lists of tensors, and on a GPU launches one kernel for all.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


tree_leaves = _pytree.tree_leaves
tree_leaves_with_path = _pytree.tree_leaves_with_path
tree_map_only = _pytree.tree_map_only


def version_of(tensor: Tensor) -> int:
    """Returns the count of in-place changes, or 0 for an inference tensor, which keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def values_of(tensor: Tensor) -> Tensor:
    """Returns the stored values, with no copy, even of a sparse tensor that is not coalesced."""
    return tensor._values() if tensor.is_sparse else tensor.detach()


def local_part(tensor: Any) -> Tensor:
    """Returns this rank's shard of a `DTensor`, and any other tensor as it is.

    `to_local()` would return a new view whenever autograd is on.
    """
    return getattr(tensor, "_local_tensor", tensor)  # type: ignore[no-any-return]


def shard_offsets(tensor: Any) -> list[int]:
    """Returns where this rank's shard of a `DTensor` begins, along each dimension."""
    return list(tensor.__create_chunk_list__()[0].offsets)


# Autograd.

backward_pass_number = torch._C._current_graph_task_id  # the running pass's id, or -1


def is_in_backward() -> bool:
    return backward_pass_number() != -1


def may_have_backward() -> bool:
    """Tells whether a backward pass can come through the forward pass that is running.

    A reentrant checkpoint turns gradients off. Unlike `no_grad`, it turns forward mode off too.
    """
    is_in_checkpoint = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return torch.is_grad_enabled() or is_in_checkpoint


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` at the end of the running backward pass, after those queued so far."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def count_gradient_hooks(parameter: Tensor) -> int:
    """Counts the hooks that run once the parameter's gradient has been accumulated."""
    return len(parameter._post_accumulate_grad_hooks or ())


def is_profiling() -> bool:
    """Tells whether torch's profiler is on. `record_function` costs time even when it is off."""
    return profiler._is_profiler_enabled


# Optimizers, schedulers and `GradScaler`.

# `GradScaler.step` reads this attribute of an optimizer, even in a step that it then skips.
SUPPORTS_SCALING = "_step_supports_amp_scaling"


def step_pre_hooks(optimizer: object) -> OrderedDict[int, Any] | None:
    """Returns the live hooks by their handle's id, or None for a wrapper that has no hooks."""
    return getattr(optimizer, "_optimizer_step_pre_hooks", None)


def step_post_hooks(optimizer: object) -> Any:
    """Returns the live `OrderedDict` of the hooks, by their handle's id."""
    return getattr(optimizer, "_optimizer_step_post_hooks", {})


def mark_as_wrapped(step: Callable[..., Any]) -> None:
    """Keeps torch's step hooks and its schedulers from wrapping a `step` method again."""
    vars(step).update(hooked=True, _wrapped_by_lr_sched=True)


def is_wrapped_by_scheduler(step: object) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def scale_tensor(scaler: GradScaler) -> Tensor | None:
    """Returns the loss scale on its device, if it has one. `get_scale()` would wait for a GPU."""
    return scaler._scale


def has_unscaled_any(scaler: GradScaler, optimizer_ids: set[int]) -> bool:
    """Tells whether the scaler has unscaled or stepped one of these since its last `update()`."""
    return not optimizer_ids.isdisjoint(scaler._per_optimizer_states)


def overflow_flags(scaler: GradScaler, optimizer: object) -> list[Tensor]:
    """Returns each device's flag for inf or NaN, or an empty list before `unscale_` has run."""
    return list(scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values())


# `DataLoader`.


def is_unordered_loader(frame: FrameType) -> bool:
    """Tells whether this is the frame in which a loader with `in_order=False` draws a batch."""
    caller = frame.f_locals.get("self") if frame.f_code.co_name == "_try_put_index" else None
    return not getattr(caller, "_in_order", True)


def after_worker_signal_handlers(callback: Callable[[], None]) -> None:
    """Makes each worker forked from now on run `callback` after torch sets its signal handlers."""
    module: Any = signal_handling
    set_torchs_handlers = module._set_worker_signal_handlers

    def set_handlers() -> None:
        set_torchs_handlers()
        callback()

    module._set_worker_signal_handlers = set_handlers


# Models, and `DistributedDataParallel`.


def uncompiled(model: nn.Module) -> nn.Module:
    """Returns the module inside the wrapper of `torch.compile`, and any other as it is."""
    return getattr(model, "_orig_mod", model)


def is_replicated(module: nn.Module) -> bool:
    """Tells whether the composable `replicate()` has been applied to it."""
    composable = sys.modules.get("torch.distributed._composable.replicate")
    return isinstance(module, getattr(composable, "DDP", ()))


def is_in_join(ddp: Any) -> bool:
    """Tells whether the wrapper has been given to torch's `Join`, for uneven inputs."""
    return bool(ddp._join_config.enable)


def divides_by_present_ranks(ddp: Any) -> bool:
    """Tells whether `Join` was given `divide_by_initial_world_size=False`."""
    return not getattr(ddp, "_divide_by_initial_world_size", True)


def option_past_the_hook(ddp: Any) -> str | None:
    """Returns a DDP option in use that lets gradients skip the communication hook, or None."""
    options = {
        "skip_all_reduce_unused_params": "skip_all_reduce_unused_params=True",
        "_delay_all_reduce_params": "delay_all_reduce_named_params",
        "_use_python_reducer": 'optimize_ddp="python_reducer"',
    }
    return next((option for field, option in options.items() if getattr(ddp, field, None)), None)


# FSDP2. It has no public hook before a reduce-scatter, or at the end of a backward pass that
# torch.distributed.pipelining drives. So we intercept the methods that the pipeline itself calls.

FSDP_END_OF_BACKWARD = "_root_post_backward_final_callback"  # a method of FSDP's state
FSDP_RESET = "_reset_iter_state"  # also a method of the state; older releases lack it
# A parameter group's field for `set_gradient_divide_factor`: the new name, and the old.
FSDP_DIVISORS = ("gradient_divide_factor", "reduce_scatter_divide_factor")


def fsdp_state(module: Any) -> Any:
    """Returns a sharded module's state. Modules that were sharded as a list share one."""
    return module._get_fsdp_state()


def fsdp_groups(state: Any) -> list[Any]:
    """Returns a state's groups of parameters, each of which FSDP gathers and scatters at once.

    ddp/fsdp_units.py intercepts a group's `pre_forward`, `post_forward` and `post_backward`.
    """
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def fsdp_shards(group: Any) -> list[Tensor]:
    return [parameter.sharded_param for parameter in group.fsdp_params]


def fsdp_requires_all_reduce(group: Any) -> bool:
    return bool(group.all_reduce_grads)


def fsdp_reshard(group: Any) -> None:
    """Drops the all-gathered weights, so that the next forward pass reads the shards again."""
    group.wait_for_unshard()
    group.reshard()


# Process groups, and their back ends.


def group_store(group: Any) -> Any:
    """Returns the store in which a group's ranks met. torch 2.7 has no `get_group_store`."""
    return dist.distributed_c10d._get_process_group_store(group)


def group_timeout(group: Any) -> timedelta | None:
    """Returns a process group's timeout, or None if its back end has none, as with MPI."""
    for device in getattr(group, "_device_types", ()):
        backend = group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        try:
            timeout: timedelta = backend.options._timeout
        except (AttributeError, RuntimeError):
            continue
        return timeout
    return None


def backend_records() -> dict[Any, str]:
    """Returns torch's live record of each group's back ends. Destroying a group drops its entry."""
    return dist.distributed_c10d._world.pg_backend_config


def gloo_options(timeout: timedelta, address: str) -> Any:
    """Returns the options for a Gloo back end that listens on this address alone."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    return with_timeout(options, timeout)


def with_timeout(options: Any, timeout: timedelta) -> Any:
    """Sets the timeout in a back end's options, and returns them."""
    options._timeout = timeout
    return options


def set_timeout(gloo: Any, timeout: timedelta) -> None:
    """Changes the timeout of the collectives that a Gloo back end launches from now on."""
    gloo._set_default_timeout(timeout)


def coalesce(nccl: Any, make_calls: Callable[[], None]) -> Any:
    """Launches the sends and receives of `make_calls` as one kernel, and returns its work."""
    nccl._start_coalescing()
    try:
        make_calls()
    finally:  # An open group would swallow this thread's later calls, the script's too.
        work = nccl._end_coalescing()
    return work
