"""The reducer's view of its caller's tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor


class Tensors:
    """One step's tensors by name, which are reduced in place.

    A tensor may be missing or sparse, so a template gives each one's shape, type and device.
    A subclass that keeps the tensors elsewhere overrides `get` and `put`.
    """

    def __init__(self, templates: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
        self.templates = dict(templates)
        self.order: dict[str, object] = {}  # its keys are the names, in the order they became ready
        self.values = dict(values)

    def get(self, name: str) -> Tensor | None:
        return self.values.get(name)

    def put(self, name: str, tensor: Tensor) -> None:
        self.values[name] = tensor

    def dense(self, name: str) -> Tensor:
        """Returns a tensor's dense memory. A missing one becomes zeros, since a peer may have it.

        The view has no autograd history and its own version counter, so that writing a result does
        not look like the caller's own change.
        """
        tensor = self.get(name)
        if tensor is None:
            self.put(name, tensor := torch.zeros_like(self.templates[name]))
        elif tensor.layout != torch.strided:
            self.put(name, tensor := tensor.to_dense())
        if not tensor.is_inference():
            return tensor.data
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(tensor.untyped_storage(), *place)
