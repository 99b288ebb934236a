"""Reduces tensors that no bucket holds, with the transport's own collectives and no residuals."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hvd_sparse.reducer.config import Config
from hvd_sparse.reducer.metrics import ring_bytes
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.transport.work import Waiter, Work


class Transfer(NamedTuple):
    """One tensor's collectives in flight."""

    collectives: list[Work[Tensor]]
    finish: Callable[[], int]  # waits, sets the tensor, and returns the bytes that it sent


def start_allreduce(
    waiter: Waiter,
    channel: str,
    tensors: Tensors,
    name: str,
    scale: float,
    config: Config,
    sparse_dims: int | None,
    on_host: bool,
) -> Transfer:
    """Launches a tensor's dense allreduce. With `sparse_dims`, the result is made sparse again."""
    tensor, compressor = tensors.dense(name), config.rules.compressor
    compressed, context = compressor.compress(tensor) if compressor else (tensor, None)
    sent = _sendable(compressed.cpu() if on_host else compressed)
    factors = 1 / config.predivide, config.predivide * scale
    collective = waiter.transport.allreduce(f"{channel}.plain.{name!a}", sent, *factors)

    def finish() -> int:
        summed = _restored(waiter.wait(collective, [name], "allreduce"), compressed.dtype)
        summed = summed.to(tensor.device)
        result = compressor.decompress(summed, context) if compressor else summed
        if result is not tensor:
            tensor.copy_(result)
        if sparse_dims is not None:
            tensors.put(name, tensor.to_sparse(sparse_dims))
        return ring_bytes(sent.nbytes, waiter.transport.size)

    return Transfer([collective], finish)


def start_sparse_allgather(
    waiter: Waiter, channel: str, tensors: Tensors, name: str, scale: float, sparse_dims: int
) -> Transfer:
    tensor, template = tensors.get(name), tensors.templates[name]
    if tensor is None:
        indices = template.new_empty((sparse_dims, 0), dtype=torch.int64)
        values = template.new_empty((0, *template.shape[sparse_dims:]))
    else:
        tensor = tensor.detach()
        tensor = (tensor if tensor.is_sparse else tensor.to_sparse(sparse_dims)).coalesce()
        indices, values = tensor.indices(), tensor.values()
    sent = {"indices": _sendable(indices.t()), "values": _sendable(values)}
    collectives = [
        waiter.transport.allgather(f"{channel}.{k}.{name!a}", v) for k, v in sent.items()
    ]

    def finish() -> int:
        all_indices, all_values = (waiter.wait(part, [name], "allgather") for part in collectives)
        summed = torch.sparse_coo_tensor(
            all_indices.t().contiguous(),
            _restored(all_values * scale, values.dtype),
            template.shape,
            check_invariants=True,
        )
        tensors.put(name, summed.coalesce())
        return (waiter.transport.size - 1) * sum(part.nbytes for part in sent.values())

    return Transfer(collectives, finish)


def _sendable(tensor: Tensor) -> Tensor:
    """Converts a bfloat16, complex or non-contiguous tensor, all of which Horovod refuses."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj().contiguous())
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).contiguous()


def _restored(received: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.view_as_complex(received) if dtype.is_complex else received.to(dtype)
