"""The `dgc:D` method: Deep Gradient Compression (Lin et al., 2018), with the payloads of `topk`.

Each rank adds its momentum to the residual in place of its gradient (momentum correction), and
clears the momentum where it has sent a value (masking). The density falls to D in stages.
"""

from dataclasses import dataclass, field, replace

from hvd_sparse.codecs.spec import Spec, check_momentum
from hvd_sparse.codecs.topk import TopK

RAMP_DENSITIES = (1 / 4, 1 / 16, 1 / 64, 1 / 256)


@dataclass(frozen=True)
class Dgc(TopK):
    """Top-k with a masked momentum, and a density that falls in stages."""

    method = "dgc"
    form = "dgc:D"

    momentum: float = field(default=0.9, kw_only=True)
    ramp: int = field(default=200, kw_only=True)  # steps until the density is reached

    def __post_init__(self) -> None:
        super().__post_init__()
        check_momentum(self.momentum, "momentum")
        if self.ramp < 0:
            raise ValueError(f"ramp is a number of steps, so it cannot be {self.ramp}")
        if self.nesterov:
            raise ValueError("dgc has a momentum of its own, so write momentum= for nesterov=")

    @property
    def masked_momentum(self) -> float:
        return self.momentum

    def at_step(self, step: int) -> Spec:
        stages = [density for density in RAMP_DENSITIES if density > self.density]
        if not stages or max(step, 0) >= self.ramp:
            return self
        return replace(self, density=stages[max(step, 0) * len(stages) // self.ramp], ramp=0)
