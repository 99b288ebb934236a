"""How to train with each method: what `momentum="auto"` and `warmup_steps=None` stand for.

The residual of a strong method delays most of the gradient. An optimizer's momentum delays it
again, and the two together are unstable.
"""

from dataclasses import dataclass
from typing import Literal

from hvd_sparse.codecs.lowrank import LowRank
from hvd_sparse.codecs.quant import Quant
from hvd_sparse.codecs.randomk import RandomK
from hvd_sparse.codecs.sign import Sign
from hvd_sparse.codecs.sparse import Sparse
from hvd_sparse.codecs.spec import Spec

Family = Literal["sgd", "adam", "muon"]


@dataclass(frozen=True)
class Recipe:
    """The training settings that suit a method."""

    momentum_cap: float | None = None  # on a momentum, or Adam's beta1
    decay: float | None = None  # of the residual, where the spec gives none
    warmup_steps: int = 0
    # For the warm-up and for small tensors, whose float32 would outweigh all that the method sends.
    mild_spec: Spec | None = None
    outer_momentum: float = 0.0  # on the mean changes of local steps
    # In place of `momentum_cap`. Muon lifts faint directions, so its momentum must hide the noise.
    muon_cap: float | None = None


# For staleness=1. A late gradient undoes a momentum's damping, unless the step uses the momentum as
# it would be some steps ahead, as Nesterov's does. And the first steps bear no delay at all.
STALE_STEPS_AHEAD = 2
STALE_WARMUP_STEPS = 50


def local_recipe(local_steps: int) -> Recipe:
    """Whatever the method. The outer step needs a momentum that fades within an interval."""
    return Recipe(momentum_cap=0.5 if local_steps < 8 else 0.7, outer_momentum=0.3, muon_cap=0.8)


def recipe_for(spec: Spec, family: Family | None = None) -> Recipe:
    """`family` is the wrapped optimizer's, or None where it is of no known one."""
    if not spec.needs_feedback:
        return Recipe()
    mild = None if spec.nesterov else Quant(4)
    if isinstance(spec, LowRank):  # a decay would cost it the faint directions, which wait long
        mild = mild if spec.bits else None
        return Recipe(momentum_cap=0.5, warmup_steps=50, mild_spec=mild, muon_cap=0.95)
    if isinstance(spec, Sign):
        return Recipe(momentum_cap=0.5, decay=0.9, warmup_steps=50, mild_spec=mild, muon_cap=0.95)
    if not isinstance(spec, Sparse) or family not in ("sgd", "adam"):
        return Recipe(momentum_cap=0.5, decay=0.9)
    if family == "sgd":  # with no momentum at all, its rate would rise until it diverged
        return Recipe(momentum_cap=0.5, decay=0.9 if isinstance(spec, RandomK) else None)
    if isinstance(spec, RandomK):  # its large values wait as long as the small ones
        return Recipe(momentum_cap=0.0, decay=round(max(1 - 3 * spec.density, 0.5), 6))
    return Recipe(momentum_cap=0.0, decay=0.97)
