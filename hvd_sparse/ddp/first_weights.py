"""Broadcasts the first replica's initial weights, which DDP does by itself and FSDP does not."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hvd_sparse.devices import device_of
from hvd_sparse.sync.snapshots import checksum, plain_tensors
from hvd_sparse.transport import handshake
from hvd_sparse.transport.work import Waiter, shielded

_PHASE = "broadcast of the first weights"


def broadcast_weights(waiter: Waiter, weights: Mapping[str, Tensor]) -> None:
    """Overwrites the weights with rank 0's. Every rank must call it, and it waits.

    The link may be slow, so only the tensors whose checksums differ are sent.
    """
    with shielded():
        plain = plain_tensors(weights)
        shapes = {name: f"{list(tensor.shape)} of {tensor.dtype}" for name, tensor in plain.items()}
        own = [checksum({name: tensor}) for name, tensor in plain.items()]
        everyones = handshake.agree(waiter, "the model's shards", shapes, own)
        sums = {}
        for (name, tensor), *checksums in zip(plain.items(), *everyones, strict=True):
            if len(set(checksums)) > 1:
                # A sum of rank 0's bytes and the others' zeros is exact, whatever the type.
                sent = tensor.reshape(-1).view(torch.uint8)
                if waiter.transport.rank != 0:
                    sent.zero_()
                sums[name] = waiter.transport.allreduce(f"hvd_sparse.weights.{name!a}", sent)
        for name, collective in sums.items():
            tensor, received = plain[name], waiter.wait(collective, [name], _PHASE)
            tensor.copy_(received.view(tensor.dtype).view(tensor.shape))
        for device in {plain[name].device for name in sums}:
            waiter.for_device(device_of(device), list(sums))  # FSDP reads on streams of its own
