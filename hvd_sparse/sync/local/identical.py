"""Finds the tensors that differ between the ranks, and makes them identical."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hvd_sparse.errors import DisagreementError
from hvd_sparse.reducer.metrics import ring_bytes
from hvd_sparse.reducer.reducer import Reducer
from hvd_sparse.sync.parameters import sample_of
from hvd_sparse.sync.snapshots import checksum, plain_tensors
from hvd_sparse.torch_private import tree_leaves_with_path
from hvd_sparse.transport.diagnose import list_names
from hvd_sparse.transport.handshake import gather_json

_PHASE = "comparison of the weights"
_GROUP_BYTES = 2**24  # small tensors share an allreduce, since each one costs round trips


def fingerprint(tensors: Mapping[str, Tensor]) -> int:
    """Returns a checksum of a few hundred values of each tensor. It waits for the device."""
    samples = [
        sample_of(tensor).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        for _, tensor in sorted(plain_tensors(tensors).items())
    ]
    if not samples:
        return 0
    return checksum({"": torch.cat([sample.to(samples[0].device) for sample in samples])})


def tensors_in(holder: Any) -> dict[str, Tensor]:
    """Returns the floating-point tensors of a module or a tensor, or of containers of those."""
    found = {}
    for path, leaf in tree_leaves_with_path(holder):
        place = "".join(map(str, path))
        if isinstance(leaf, nn.Module):
            named = (*leaf.named_parameters(), *leaf.named_buffers())
            found.update({f"{place}.{name}": tensor for name, tensor in named})
        elif isinstance(leaf, Tensor):
            found[place] = leaf
    return {name: held for name, held in found.items() if held.is_floating_point()}


def derived_tensors(derived: Any) -> dict[str, Tensor]:
    """Returns the tensors in `flush`'s `derived` argument, including an object's attributes."""
    found = {}
    for path, leaf in tree_leaves_with_path(derived):
        is_plain = isinstance(leaf, (Tensor, nn.Module))
        holder = (
            leaf
            if is_plain
            else list(leaf)
            if isinstance(leaf, Iterator)
            else getattr(leaf, "__dict__", {})
        )
        place, held = "".join(map(str, path)), tensors_in(holder)
        if not (held or is_plain):
            raise TypeError(
                f"flush() found no tensor in derived{place}, which is a {type(leaf).__name__}. Pass"
                " the modules or tensors that hold your averages."
            )
        found.update({f"derived{place}{name}": tensor for name, tensor in held.items()})
    return found


def find_differences(reducer: Reducer, tensors: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of the tensors that all ranks have, but with different bits.

    Every rank must call it, and it waits.

    Raises:
        DisagreementError: on all ranks, if shapes or types differ, or an integer tensor does.
    """
    own = {n: [f"{list(t.shape)} of {t.dtype}", checksum({n: t})] for n, t in tensors.items()}
    everyones = gather_json(reducer.waiter(), "hvd_sparse.checksums", own, _PHASE)
    common = (name for name in sorted(own) if all(name in theirs for theirs in everyones))
    names = [name for name in common if any(theirs[name] != own[name] for theirs in everyones)]
    for name in names:
        if len(kinds := sorted({theirs[name][0] for theirs in everyones})) > 1:
            raise DisagreementError(
                f"{name} is {' on some ranks, and '.join(kinds)} on others. Resize or replace it"
                " alike on every rank."
            )
        if not (tensors[name].is_floating_point() or tensors[name].is_complex()):
            raise DisagreementError(
                f"{name} differs between the nodes, and {tensors[name].dtype} cannot be averaged."
                " Call flush() before you compute it from the weights, as when you merge adapters."
            )
    return names


def make_identical(reducer: Reducer, tensors: Mapping[str, Tensor]) -> list[str]:
    """Averages the tensors that differ, uncompressed, and returns their names.

    Every rank must call it, and it waits.
    """
    plain = plain_tensors(tensors)
    names = find_differences(reducer, plain)
    groups: list[list[str]] = []
    size, kind = 0, None
    for name in names:
        tensor = plain[name]
        if size + tensor.nbytes > _GROUP_BYTES or kind != (tensor.device, tensor.dtype):
            groups.append([])
            size, kind = 0, (tensor.device, tensor.dtype)
        groups[-1].append(name)
        size += tensor.nbytes
    for group in groups:
        _average(reducer, {name: plain[name] for name in group})
    return names


def _average(reducer: Reducer, tensors: Mapping[str, Tensor]) -> None:
    waiter, names = reducer.waiter(), list(tensors)
    dtype = tensors[names[0]].dtype
    wide = dtype if dtype.itemsize >= 4 else torch.float32
    values = torch.cat([tensor.reshape(-1).to(wide) for tensor in tensors.values()])
    total = waiter.wait(waiter.transport.allreduce("hvd_sparse.average", values), names, "average")
    reducer.meter.add_traffic(ring_bytes(values.nbytes, waiter.transport.size), 1)
    means = total.div_(waiter.transport.size).split([tensors[name].numel() for name in names])
    if spoiled := [
        name for name, mean in zip(names, means, strict=True) if not mean.isfinite().all()
    ]:
        raise DisagreementError(
            f"{list_names(spoiled)} differs between the nodes, and holds inf or NaN on some. No"
            " other node has received that. Load an earlier checkpoint."
        )
    for tensor, mean in zip(tensors.values(), means, strict=True):
        tensor.copy_(mean.view(tensor.shape))
