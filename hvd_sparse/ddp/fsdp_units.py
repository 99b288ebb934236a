"""Finds FSDP2's units of parameters, and intercepts its methods, since it has no public hooks."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hvd_sparse import torch_private

Call = Callable[[], Any]  # the intercepted call, with its arguments
Around = Callable[[Call], Any]  # makes that call, and returns its result


class Interception:
    """Wraps one object's method in `around`. It replaces any earlier interception of it."""

    def __init__(self, owner: object, method: str, around: Around) -> None:
        found = getattr(owner, method)
        self.original: Any = found.original if isinstance(found, Interception) else found
        self._owner = owner
        self._method = method
        self._around = torch.compiler.disable(around)
        setattr(owner, method, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(functools.partial(self.original, *args, **kwargs))

    def remove(self) -> None:
        if getattr(self._owner, self._method) is self:
            setattr(self._owner, self._method, self.original)


class Unit:
    """The parameters that FSDP all-gathers and reduce-scatters together."""

    def __init__(self, group: Any, names: Mapping[int, str]) -> None:
        self._group = group
        shards = torch_private.fsdp_shards(group)
        self.names = [names[id(shard)] for shard in shards if id(shard) in names]

    @property
    def requires_all_reduce(self) -> bool:
        """False after `set_requires_all_reduce(False)` or `set_requires_gradient_sync(False)`."""
        return torch_private.fsdp_requires_all_reduce(self._group)

    @contextlib.contextmanager
    def sharing_its_divisor_with(self, nodes: int) -> Iterator[None]:
        """Divides any factor from `set_gradient_divide_factor` by `nodes`, within the block.

        The script means that factor for all ranks, and our own reduction divides by `nodes`.
        """
        names = torch_private.FSDP_DIVISORS
        fields = vars(self._group)
        given = {name: fields[name] for name in names if fields.get(name) is not None}
        fields.update({name: factor / nodes for name, factor in given.items()})
        try:
            yield
        finally:
            fields.update(given)

    def reshard(self) -> None:
        """Drops the all-gathered weights, so that the next forward pass reads the shards again."""
        torch_private.fsdp_reshard(self._group)

    def intercept(self, **arounds: Callable[["Unit", Call], Any]) -> list[Interception]:
        """Wraps `pre_forward`, `post_forward` or `post_backward`. The last reduce-scatters."""
        return [
            Interception(self._group, method, functools.partial(around, self))
            for method, around in arounds.items()
        ]


def sharded_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # importing it takes a second
    return [part for part in model.modules() if isinstance(part, getattr(fsdp, "FSDPModule", ()))]


def units_of(model: nn.Module, parameters: Mapping[str, Tensor]) -> list[Unit]:
    names = {id(weight): name for name, weight in parameters.items()}
    groups = (group for state in _states_of(model) for group in torch_private.fsdp_groups(state))
    return [Unit(group, names) for group in groups]


def intercept_passes(model: nn.Module, *, end: Around, reset: Around) -> list[Interception]:
    """Wraps FSDP's last work in a backward pass in `end`, and `reset_iter_state()` in `reset`."""
    states = _states_of(model)
    return [
        *(Interception(state, torch_private.FSDP_END_OF_BACKWARD, end) for state in states),
        *(
            Interception(state, torch_private.FSDP_RESET, reset)
            for state in states
            if hasattr(state, torch_private.FSDP_RESET)
        ),
    ]


def _states_of(model: nn.Module) -> list[Any]:
    return list(dict.fromkeys(map(torch_private.fsdp_state, sharded_modules(model))))
