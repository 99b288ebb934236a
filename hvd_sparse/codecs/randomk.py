"""The `randomk:D` method. Every rank can compute its positions, so only the values are sent.

A chunk is cut into as many runs as it sends values. Each run sends one value per step, in turn, and
starts every round through its values at a random one. So all values are equally likely to be sent,
and none waits for two whole rounds.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hvd_sparse.codecs.chunked import Place
from hvd_sparse.codecs.draws import draw_words, scramble
from hvd_sparse.codecs.sparse import Sparse


@dataclass(frozen=True)
class RandomK(Sparse):
    """Sends the values at positions that all ranks draw alike."""

    method = "randomk"
    form = "randomk:D"

    def payload_bytes(self, count: int) -> int:
        return self.value_codec.payload_bytes(self.kept(count))

    def encode(self, values: Tensor, place: Place) -> Tensor:
        return self.encode_at(self._indices(values, place), values, place)

    def decode_add(self, payload: Tensor, sums: Tensor, place: Place) -> None:
        self.decode_add_at(self._indices(sums, place), payload, sums, place)

    def _indices(self, chunks: Tensor, place: Place) -> Tensor:
        rows, count = chunks.shape
        keep = self.kept(count)
        bounds = torch.arange(keep + 1, device=chunks.device) * count // keep
        lengths = bounds.diff()
        seeds = draw_words(Place(chunk=place.chunk), rows, keep, chunks.device)
        first = scramble(seeds + torch.full_like(lengths, place.step) // lengths)
        return bounds[:-1] + (first + place.step) % lengths
