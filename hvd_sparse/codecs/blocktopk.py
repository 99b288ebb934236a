"""The `blocktopk:D` method, which sends a chunk's 16-value lines of largest summed magnitude."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hvd_sparse.codecs.blocks import as_blocks, summed_magnitudes
from hvd_sparse.codecs.chunked import Place
from hvd_sparse.codecs.packing import ceil_div
from hvd_sparse.codecs.sparse import Sparse, select_largest

LINE_VALUES = 16


def _indices_of(lines: Tensor) -> Tensor:
    within = torch.arange(LINE_VALUES, device=lines.device)
    return (lines.unsqueeze(2) * LINE_VALUES + within).flatten(1)


@dataclass(frozen=True)
class BlockTopK(Sparse):
    """Sends each chunk's largest lines, with a byte for each line's position."""

    method = native_name = "blocktopk"
    form = "blocktopk:D"

    def payload_bytes(self, count: int) -> int:
        keep = self.kept(ceil_div(count, LINE_VALUES))
        return self.value_codec.payload_bytes(keep * LINE_VALUES) + keep

    def encode(self, values: Tensor, place: Place) -> Tensor:
        padded = as_blocks(values, LINE_VALUES)
        lines = select_largest(summed_magnitudes(padded), self.kept(padded.shape[1]))
        payload = self.encode_at(_indices_of(lines), padded.flatten(1), place)
        values.copy_(padded.flatten(1)[:, : values.shape[1]])
        return torch.cat([payload, lines.to(torch.uint8)], dim=1)

    def decode_add(self, payload: Tensor, sums: Tensor, place: Place) -> None:
        padded = as_blocks(sums, LINE_VALUES)
        # Clamp the indices, because a damaged payload may point past the chunk.
        lines = payload[:, -self.kept(padded.shape[1]) :].long().clamp_(max=padded.shape[1] - 1)
        self.decode_add_at(_indices_of(lines), payload, padded.flatten(1), place)
        sums.copy_(padded.flatten(1)[:, : sums.shape[1]])
