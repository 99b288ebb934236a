"""All the private names of FSDP2 that we rely on. They are those of torch 2.7 to 2.13.

FSDP has no public hook before a reduce-scatter, or at the end of a backward pass that
torch.distributed.pipelining drives. So we intercept the methods that the pipeline itself calls.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Call = Callable[[], Any]  # the intercepted call, with its arguments
Around = Callable[[Call], Any]  # makes that call, and returns its result


class Interception:
    """Takes the place of one object's method, and of an earlier interception of it."""

    def __init__(self, owner: object, method: str, around: Around) -> None:
        found = getattr(owner, method)
        self._original: Any = found._original if isinstance(found, Interception) else found
        self._owner = owner
        self._method = method
        self._around = torch.compiler.disable(around)
        setattr(owner, method, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(functools.partial(self._original, *args, **kwargs))

    def remove(self) -> None:
        if getattr(self._owner, self._method) is self:
            setattr(self._owner, self._method, self._original)


class Unit:
    """The parameters that FSDP all-gathers and reduce-scatters together."""

    def __init__(self, group: Any, names: Mapping[int, str]) -> None:
        self._group = group
        shards = (parameter.sharded_param for parameter in group.fsdp_params)
        self.names = [names[id(shard)] for shard in shards if id(shard) in names]

    @property
    def requires_all_reduce(self) -> bool:
        """False after `set_requires_all_reduce(False)` or `set_requires_gradient_sync(False)`."""
        return bool(self._group.all_reduce_grads)

    @contextlib.contextmanager
    def sharing_its_divisor_with(self, nodes: int) -> Iterator[None]:
        """A factor from `set_gradient_divide_factor` is for all ranks, and we divide by `nodes`."""
        names = ("gradient_divide_factor", "reduce_scatter_divide_factor")  # the new and the old
        fields = vars(self._group)
        given = {name: fields[name] for name in names if fields.get(name) is not None}
        fields.update({name: factor / nodes for name, factor in given.items()})
        try:
            yield
        finally:
            fields.update(given)

    def reshard(self) -> None:
        """Drops the all-gathered weights, so that the next forward pass reads the shards again."""
        self._group.wait_for_unshard()
        self._group.reshard()

    def intercept(self, **arounds: Callable[["Unit", Call], Any]) -> list[Interception]:
        """Takes `pre_forward`, `post_forward` and `post_backward`, which reduce-scatters."""
        return [
            Interception(self._group, method, functools.partial(around, self))
            for method, around in arounds.items()
        ]


def sharded_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # importing it takes a second
    return [part for part in model.modules() if isinstance(part, getattr(fsdp, "FSDPModule", ()))]


def units_of(model: nn.Module, parameters: Mapping[str, Tensor]) -> list[Unit]:
    names = {id(weight): name for name, weight in parameters.items()}
    return [Unit(group, names) for state in _states_of(model) for group in _groups_of(state)]


def intercept_passes(model: nn.Module, *, end: Around, reset: Around) -> list[Interception]:
    """`end` surrounds FSDP's last work in a backward pass, and `reset` its `reset_iter_state()`."""
    states = _states_of(model)
    return [
        *(Interception(state, "_root_post_backward_final_callback", end) for state in states),
        *(
            Interception(state, "_reset_iter_state", reset)
            for state in states
            if hasattr(state, "_reset_iter_state")  # older releases have no such recovery
        ),
    ]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def may_have_backward() -> bool:
    """Whether a backward pass can come through the forward pass that is running.

    A reentrant checkpoint turns gradients off. Unlike `no_grad`, it turns forward mode off too.
    """
    is_in_checkpoint = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return torch.is_grad_enabled() or is_in_checkpoint


def _states_of(model: nn.Module) -> list[Any]:
    """Modules that were sharded as a list share one state."""
    return list(dict.fromkeys(module._get_fsdp_state() for module in sharded_modules(model)))


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []
