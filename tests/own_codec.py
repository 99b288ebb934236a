"""The example of docs/reference/methods.md."""

from dataclasses import dataclass

import torch

import hvd_sparse


@dataclass(frozen=True)
class Grid(hvd_sparse.Codec):
    method = "grid"
    steps: int  # per unit

    def payload_bytes(self, count):
        return count

    def compress(self, values):
        return (values * self.steps).round().clamp(-127, 127).to(torch.int8).view(torch.uint8)

    def decompress(self, payload, count):
        return payload.view(torch.int8).float() * (1 / self.steps)
