"""The `auto[:CEILING]` spec, with which a job picks a method that suits its link's bandwidth."""

import functools
from dataclasses import dataclass

from hvd_sparse.codecs.halves import Bf16
from hvd_sparse.codecs.none import Uncompressed
from hvd_sparse.codecs.quant import Quant
from hvd_sparse.codecs.sign import Sign
from hvd_sparse.codecs.spec import Spec

# The candidate methods, mildest first. A "level" is an index into the candidates. The ceiling
# replaces those that send no more bytes than it does.
_LEVELS = (Uncompressed(), Bf16(), Quant(8), Quant(4), Sign())
# The level to use before anything is measured. Starting too mildly on a slow link costs far more
# than starting too strongly on a fast one.
FIRST_LEVEL = _LEVELS.index(Quant(4))


@dataclass(frozen=True)
class Auto(Spec):
    """Stands for whichever candidate method the reducer's autotuner has chosen."""

    method = "auto"
    form = "auto[:CEILING] (follows the link, up to a spec or preset)"

    ceiling: Spec = _LEVELS[FIRST_LEVEL]

    def __post_init__(self) -> None:
        if isinstance(self.ceiling, Auto):
            raise ValueError(
                "the ceiling of auto must be a method or a preset, as in auto:balanced"
            )

    def __str__(self) -> str:
        return f"auto:{self.ceiling}"

    @property
    def needs_feedback(self) -> bool:
        return False  # each candidate method has its own recipe

    @functools.cached_property
    def levels(self) -> tuple[Spec, ...]:
        """The candidate methods, from the mildest to the ceiling."""
        least = self.ceiling.byte_share
        return (*(spec for spec in _LEVELS if spec.byte_share > least), self.ceiling)

    def at_level(self, level: int) -> Spec:
        return self.levels[min(level, len(self.levels) - 1)]
