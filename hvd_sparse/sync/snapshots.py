"""Tells whether a script has changed its gradients, and whether all ranks hold the same ones."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvd_sparse.devices import Reading, device_of
from hvd_sparse.sync.parameters import sample_of
from hvd_sparse.torch_private import local_part, values_of, version_of
from hvd_sparse.transport.handshake import digest32

PROBED_TENSORS = 4
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Snapshot(NamedTuple):
    """Records a tensor's identity and version, to tell later whether it has changed.

    `GradScaler` and writes through `.data` leave the version as it is. To catch those, a snapshot
    can also hold a probe, which is a sample of the values.
    """

    gradient: Tensor
    version: int
    probe: Reading | None = None

    @classmethod
    def of(cls, gradient: Tensor, *, probes: bool) -> "Snapshot":
        return cls(gradient, version_of(gradient), _probe(gradient) if probes else None)

    def differs_from(self, gradient: Tensor | None) -> bool:
        """Tells whether the tensor has changed. With a probe, it waits for the device."""
        return self.compare(gradient)()

    def compare(self, gradient: Tensor | None, *, by_version: bool = True) -> Callable[[], bool]:
        """Compares now, and returns a function that tells whether the tensor had changed.

        Only that function waits for the device.
        """
        if gradient is not self.gradient or (by_version and version_of(gradient) != self.version):
            return lambda: True
        if (before := self.probe) is None:
            return lambda: False
        after = _probe(gradient)
        return lambda: not torch.equal(after.value(), before.value())

    def was_written_to(self, gradient: Tensor | None) -> bool:
        return gradient is self.gradient and version_of(gradient) != self.version


def take_snapshots(gradients: Mapping[str, Tensor], *, probes: bool) -> dict[str, Snapshot]:
    stride = max(len(gradients) // PROBED_TENSORS, 1)
    return {
        name: Snapshot.of(gradient, probes=probes and index % stride == 0)
        for index, (name, gradient) in enumerate(gradients.items())
    }


def has_values(gradient: Tensor) -> bool:
    return bool(values_of(gradient).any())


def had_values(snapshots: Iterable[Snapshot]) -> bool:
    return any(probe is not None and probe.value().any() for _, _, probe in snapshots)


def were_zeroed(snapshots: Iterable[Snapshot], gradients: Iterable[Tensor]) -> bool:
    return had_values(snapshots) and not any(map(has_values, gradients))


def checksum(gradients: Mapping[str, Tensor]) -> int:
    """Returns a checksum of the tensors' bits. It sums integers, so all devices agree on it."""
    sums = []
    for name, gradient in gradients.items():
        values = values_of(gradient).resolve_conj().resolve_neg()
        values = torch.view_as_real(values) if values.is_complex() else values
        bits = values.reshape(-1).contiguous().view(_INTEGERS[values.element_size()])
        sums.append((name, int(bits.sum()), int(bits[::3].sum())))
    return digest32(sums)


def plain_tensors(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the ordinary tensors inside each `DTensor`, quantized weight or other subclass."""
    found: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if hasattr(tensor, "__tensor_flatten__"):
            parts = {part: getattr(tensor, part) for part in tensor.__tensor_flatten__()[0]}
            inner = {f"{name}.{p}": held for p, held in parts.items() if isinstance(held, Tensor)}
            found |= plain_tensors({name: inner.popitem()[1]} if len(inner) == 1 else inner)
        elif tensor.numel() and not tensor.is_meta:
            found[name] = tensor.data
    return found


def _probe(gradient: Tensor) -> Reading:
    return device_of(gradient.device).read(sample_of(local_part(gradient)).nan_to_num())
