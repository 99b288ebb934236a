"""Turns nested tensors and plain values into bytes and back, with no pickle.

The bytes are a safetensors file. Its tensor `structure` is JSON text, in which every value that
JSON lacks is an object of one key, such as `{"tuple": [1, 2]}` or `{"tensor": "0"}`.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hvd_sparse.transport.handshake import to_bytes, to_tensor

_STRUCTURE = "structure"
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "bytes": bytes}


def encode(value: object) -> bytes:
    """Returns the value as bytes.

    Raises `TypeError` for anything but tensors, arrays, numbers, text and their containers.
    """
    tensors: dict[str, Tensor] = {}

    def keep(tensor: Tensor) -> str:
        copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        tensors[key := str(len(tensors))] = copy
        return key

    structure = json.dumps(_describe(value, keep))
    return safetensors.torch.save({**tensors, _STRUCTURE: to_tensor(structure.encode())})


def decode(data: bytes) -> Any:
    """Returns what `encode` was given, with its tensors on the CPU."""
    tensors = safetensors.torch.load(data)

    def rebuild(described: dict[str, Any]) -> Any:
        ((kind, content),) = described.items()
        if kind in ("tensor", "array"):
            return tensors[content] if kind == "tensor" else tensors[content].numpy()
        if kind in ("dict", "counter"):
            return dict(content) if kind == "dict" else Counter(dict(content))
        return _SEQUENCES[kind](content)

    return json.loads(to_bytes(tensors[_STRUCTURE]), object_hook=rebuild)


def _describe(value: Any, keep: Callable[[Tensor], str]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, Tensor):
        return {"tensor": keep(value)}
    if isinstance(value, np.ndarray):
        return {"array": keep(torch.tensor(value))}
    if isinstance(value, Mapping):
        pairs = [[_describe(key, keep), _describe(held, keep)] for key, held in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {name: [_describe(held, keep) for held in value]}
    raise TypeError(f"a {type(value).__name__} is neither a tensor nor a plain value")
