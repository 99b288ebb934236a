"""Counter-based random numbers. They hash a `Place`, so they need no state and fit any device."""

from typing import TypeVar

import torch
from torch import Tensor

from hvd_sparse.codecs.chunked import Place

Words = TypeVar("Words", int, Tensor)  # 32 bits each; a tensor holds them in int64
_WORD = 2**32 - 1


def scramble(words: Words) -> Words:
    """Hashes the lowest 32 bits bijectively, with multipliers from the hash-prospector project."""
    words = words & _WORD
    words = (words ^ words >> 16) * 0x21F0AAAD & _WORD
    words = (words ^ words >> 15) * 0x735A2D97 & _WORD
    return words ^ words >> 15


def draw_words(place: Place, rows: int, columns: int, device: torch.device) -> Tensor:
    """Returns random 32-bit words as int64, with a row for each chunk from `place.chunk` on."""
    seed = scramble(scramble(place.step) + place.sender) + place.chunk
    starts = scramble(torch.arange(seed, seed + rows, device=device))
    return scramble(starts.unsqueeze(1) + torch.arange(columns, device=device))
