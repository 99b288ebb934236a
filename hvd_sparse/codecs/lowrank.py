"""The `lowrank:R` spec, which projects each matrix onto a basis of R vectors that all ranks share.

allreduce/lowrank.py has the algorithm.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from hvd_sparse.codecs.chunked import ChunkSpec
from hvd_sparse.codecs.none import Uncompressed
from hvd_sparse.codecs.quant import Quant
from hvd_sparse.codecs.spec import Spec

MAX_RANK = 256  # up to here, basis.py's sums are exact
_TYPICAL_SIDE = 1024


@dataclass(frozen=True)
class LowRank(Spec):
    """Sends each matrix as two thin factors."""

    method = "lowrank"
    form = "lowrank:R (rank R, such as 4)"
    value_label = "the rank"

    rank: int
    bits: int | None = field(default=None, kw_only=True)
    ratio: float | None = field(default=None, kw_only=True)  # the compression ratio to aim for

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.rank <= MAX_RANK:
            raise ValueError(f"the rank must lie between 1 and {MAX_RANK}, not {self.rank}")
        if self.bits not in (None, 2, 4, 8):
            raise ValueError(f"lowrank takes 2, 4 or 8 bits, not {self.bits}")
        if self.ratio is not None and not 1 <= self.ratio < math.inf:
            raise ValueError(
                f"ratio is how many times fewer bytes to send, such as 100, not {self.ratio:g}"
            )

    @property
    def factor_spec(self) -> ChunkSpec:
        return Uncompressed() if self.bits is None else Quant(self.bits)

    @property
    def byte_share(self) -> float:
        rank = self.rank_for((_TYPICAL_SIDE, _TYPICAL_SIDE))
        return 2 * rank / _TYPICAL_SIDE * self.factor_spec.byte_share

    def rank_for(self, shape: Sequence[int]) -> int:
        """Returns the rank for a tensor of this shape, lowered as far as `ratio` requires.

        It is 0 for a tensor too thin to gain, which is sent whole, encoded as `factor_spec`.
        """
        rows, columns = as_matrix(shape)
        rank = self.rank
        if self.ratio is not None:
            budget_bytes = 4 * rows * columns / self.ratio
            size = self.factor_spec.payload_bytes
            while rank > 1 and size(rank * rows) + size(rank * columns) > budget_bytes:
                rank -= 1
        return rank if rank * (rows + columns) < rows * columns else 0


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])
