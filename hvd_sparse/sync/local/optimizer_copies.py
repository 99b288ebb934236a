"""Finds an optimizer's copies of the weights. It goes by their values, not the optimizer's class.

A sync must move these too. An optimizer that computes the weights from a copy would otherwise undo
every sync.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hvd_sparse.sync.parameters import optimizers_within, sample_of
from hvd_sparse.torch_private import local_part, tree_leaves

NEAR = 0.25  # a copy's distance from the weights is below this share of their norm
COMPARED_TENSORS = 8


class OptimizerCopies:
    """Tracks the copies: states that lie near the weights, and attributes that equal a weight."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._optimizers = optimizers
        self.keys: set[str] = set()  # the states found to be copies, even if they drift away later
        self._equal_keys: set[str] = set()  # those that equal the weights, up to rounding
        self.attributes: dict[str, list[Tensor]] = {}

    def look(self, parameters: Mapping[str, Tensor]) -> None:
        """Searches for copies. Call it just before an update, when all of them are up to date."""
        pairs_by_key = defaultdict(list)
        for _, key, weight, held in self._states(parameters):
            pairs_by_key[key].append((weight, held))
        self._equal_keys = set()
        for key, pairs in pairs_by_key.items():
            largest = sorted(pairs, key=lambda pair: -pair[0].numel())[:COMPARED_TENSORS]
            weights, states = (_samples_of(side) for side in zip(*largest, strict=True))
            if len(weights) > 1 and (states - weights).norm() < NEAR * weights.norm():
                self.keys.add(key)
                if all(_rounds_to(held, weight) for weight, held in largest):
                    self._equal_keys.add(key)
        self.attributes = self._find_attributes(parameters)

    def load_attributes(self, saved: Mapping[str, Sequence[Tensor]]) -> None:
        for name in saved.keys() & self.attributes.keys():
            for own, values in zip(self.attributes[name], saved[name], strict=False):
                own.copy_(values)

    def by_name(self, parameters: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
        found = defaultdict(list, {name: list(held) for name, held in self.attributes.items()})
        for name, key, _, held in self._states(parameters) if self.keys else ():
            if key in self.keys:
                found[name].append(held)
        return found

    def masters(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the master weights: copies that equal the weights, in higher precision."""
        return {
            name: held
            for name, copies in self.by_name(parameters).items()
            for held in copies
            if name in parameters
            and held.element_size() > parameters[name].element_size()
            and _rounds_to(held, local_part(parameters[name]))
        }

    def other_iterates(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the copies that lie near the weights but differ, such as a running average."""
        keys = self.keys - self._equal_keys
        states = self._states(parameters) if keys else ()
        return {f"{key} of {name}": held for name, key, _, held in states if key in keys}

    def _all_optimizers(self) -> list[Any]:
        return [inner for outer in self._optimizers for inner in optimizers_within(outer)]

    def _states(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, str, Tensor, Tensor]]:
        """Yields (name, key, weight, state) for each state tensor that has its weight's shape."""
        states = {id(o.state): o.state for o in self._all_optimizers() if hasattr(o, "state")}
        for state in states.values():
            for name, weight in weights.items():
                own = state.get(weight)
                for key, held in own.items() if isinstance(own, dict) else ():
                    if _is_like(held, weight):
                        yield name, str(key), local_part(weight), local_part(held).data

    def _find_attributes(self, weights: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
        if not self._optimizers:
            return {}
        known, found = set(map(id, weights.values())), defaultdict(list)
        by_shape = defaultdict(list)
        for name, weight in weights.items():
            by_shape[weight.shape].append(name)
        for optimizer in self._all_optimizers():
            for held in tree_leaves([v for key, v in vars(optimizer).items() if key != "state"]):
                if not isinstance(held, Tensor) or id(held) in known:
                    continue
                known.add(id(held))
                alike = (name for name in by_shape[held.shape] if _is_like(held, weights[name]))
                own = local_part(held).data
                equal = [name for name in alike if _rounds_to(own, local_part(weights[name]))]
                if len(equal) == 1 and own.any():  # zeros could be anything
                    found[equal[0]].append(own)
        return found


def _is_like(held: object, weight: Tensor) -> bool:
    if not (isinstance(held, Tensor) and held.is_floating_point() and held.shape == weight.shape):
        return False
    own, held = local_part(weight), local_part(held)
    is_plain = type(held) in (Tensor, torch.nn.Parameter) and held.layout == torch.strided
    return is_plain and held.numel() > 0 and held.data_ptr() != own.data_ptr()


def _samples_of(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_sample(tensor).to(tensors[0].device) for tensor in tensors]).cpu()


def _sample(tensor: Tensor) -> Tensor:
    """Returns a sample, taken at the same positions whatever the memory format."""
    return sample_of(tensor[len(tensor) // 2].contiguous() if tensor.dim() > 2 else tensor).float()


def _rounds_to(copy: Tensor, weight: Tensor) -> bool:
    if copy.shape != weight.shape:
        return False
    limits = torch.finfo(weight.dtype)
    return torch.allclose(_sample(copy).cpu(), _sample(weight).cpu(), 2 * limits.eps, limits.tiny)
