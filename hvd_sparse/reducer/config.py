"""A reducer's settings, and the method that follows from them for each tensor and step."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

import torch
from torch import Tensor

from hvd_sparse.allreduce.bucket import DTYPES
from hvd_sparse.codecs import ChunkSpec, Spec, Uncompressed
from hvd_sparse.codecs.auto import FIRST_LEVEL, Auto
from hvd_sparse.codecs.lowrank import LowRank
from hvd_sparse.codecs.quant import Quant
from hvd_sparse.codecs.recipes import Recipe, recipe_for
from hvd_sparse.codecs.sign import Sign
from hvd_sparse.reducer.link import read_pin
from hvd_sparse.reducer.rules import Rules, matches, warn_of_idle_glob

SMALLEST_COMPRESSED = 4096
SMALLEST_ADAPTER = 256  # replaces SMALLEST_COMPRESSED where small tensors are most of the model
SMALLEST_QUANTIZED = 16  # quantizing a shorter tensor would save next to nothing
Groups = int | list[list[Tensor]] | None


@dataclass(frozen=True)
class Config:
    """A reducer's settings. All but the timeout must be alike on all ranks."""

    rules: Rules
    exclude: tuple[str, ...] = ()
    given_warmup_steps: int | None = None
    timeout_s: float = math.inf
    # The caller's sync strategy sets these.
    recipe_for: Callable[[Spec], Recipe] = recipe_for
    applies_recipes: bool = True  # if false, residuals do not decay, and inputs are not weighted
    least_warmup_steps: int = 0  # unless `given_warmup_steps` says otherwise
    defers_results: bool = False  # after the warm-up, each step gives the result of the one before
    guards_residuals: bool = True  # whether to warn if the residuals outgrow the inputs
    # The caller's own options, which the reducer only compares between ranks and puts in traces.
    labels: Mapping[str, int | str] = field(default_factory=dict)
    # These are Horovod's arguments.
    op: str = "Average"
    predivide: float = 1.0
    groups: Groups = None
    sparse_as_dense: bool = False
    # The ranks settle these when they agree on a plan.
    level: int = 0  # the index of the candidate method that every `auto` uses
    masked: frozenset[str] = frozenset()  # tensors whose single zeros must stay zero
    compresses_small: bool = False  # true if small tensors are most of the model

    def __post_init__(self) -> None:
        steps = self.given_warmup_steps
        if steps is not None and (not isinstance(steps, Integral) or steps < 0):
            raise ValueError(f"warmup_steps must be a whole number, 0 or more, not {steps!r}.")
        read_pin()  # so that a mistake shows before the first step

    @functools.cached_property
    def warmup_steps(self) -> int:
        if self.given_warmup_steps is not None:
            return int(self.given_warmup_steps)
        recipes = (self.recipe_for(spec) for _, spec in self.rules.specs_by_glob)
        return max([self.least_warmup_steps, *(recipe.warmup_steps for recipe in recipes)])

    @functools.cached_property
    def specs(self) -> list[Spec]:
        """The rules' specs, with each `auto` replaced by its present choice."""
        return [self._at_level(spec) for _, spec in self.rules.specs_by_glob]

    @functools.cached_property
    def autos(self) -> list[Auto]:
        return [spec for _, spec in self.rules.specs_by_glob if isinstance(spec, Auto)]

    @functools.cached_property
    def has_ramp(self) -> bool:
        return any(type(spec).at_step is not Spec.at_step for spec in self.specs)

    def scale_for(self, ranks: int) -> float:
        """Returns the factor that turns a sum over `ranks` ranks into the result."""
        return 1 / ranks if self.op == "Average" else 1.0

    @functools.cached_property
    def first_compressed_step(self) -> int:
        """The first step at which the recipes apply.

        That is 0 if the warm-up is mildly compressed and results are not deferred.
        """
        is_mildly = self._warmup_spec is not None and not self.defers_results
        return 0 if is_mildly else self.warmup_steps

    @functools.cached_property
    def first_deferred_step(self) -> float:
        return self.warmup_steps if self.defers_results else math.inf

    def top_level(self, step: int) -> int:
        """Returns the strongest level that `auto` may use: its recipe's warm-up must be over."""
        levels = max((len(auto.levels) for auto in self.autos), default=1)
        for level in range(1, levels if self.given_warmup_steps is None else 0):
            recipes = (self.recipe_for(auto.at_level(level)) for auto in self.autos)
            if any(recipe.warmup_steps > step for recipe in recipes):
                return level - 1
        return levels - 1

    def resumed_at(self, step: int, saved_level: object) -> "Config":
        level = saved_level if type(saved_level) is int and saved_level >= 0 else FIRST_LEVEL
        return dataclasses.replace(self, level=min(level, self.top_level(step)))

    def specs_at(self, step: int) -> list[Spec]:
        """Returns the specs in force at a step. Buckets are rebuilt whenever these change."""
        steps = step - self.warmup_steps
        return [spec.at_step(steps) for spec in self.specs] if steps >= 0 else []

    def at_step(self, spec: Spec, step: int) -> Spec:
        """Returns the spec to use at a step, given the warm-up, the recipe and any ramp."""
        if step >= self.warmup_steps:
            return self.with_decay(spec).at_step(step - self.warmup_steps)
        if (mild := self._warmup_spec) is None:
            return Uncompressed()
        is_milder = not spec.needs_feedback and not carried_momentum(spec)
        return spec if is_milder else mild

    def lags(self, name: str) -> bool:
        """Whether a tensor's method is so strong that much of a value arrives in later steps."""
        spec = self.rules.spec_for(name)
        return spec is not None and self._at_level(spec).needs_feedback

    def with_decay(self, spec: Spec) -> Spec:
        decay = self.recipe_for(spec).decay if spec.decay is None and self.applies_recipes else None
        return spec if decay is None else dataclasses.replace(spec, decay=decay)

    def spec_for(self, name: str, template: Tensor) -> Spec | None:
        """Returns a tensor's spec, or None if it must take the transport's own allreduce."""
        spec = self.rules.spec_for(name)
        if spec is None or template.dtype not in DTYPES:
            return None
        is_excluded = any(matches(name, glob) for glob in self.exclude)
        is_wide = template.dtype == torch.float64
        if not (spec.lossless or is_excluded):
            spec = self._at_level(spec)
            smallest = SMALLEST_ADAPTER if self.compresses_small else SMALLEST_COMPRESSED
            if is_compressible(template, smallest):
                return Sign() if name in self.masked and isinstance(spec, LowRank) else spec
            mild = self.recipe_for(spec).mild_spec
            if self.compresses_small:
                mild = Quant(4) if spec.needs_feedback or carried_momentum(spec) else spec
            if mild and not is_wide and template.numel() >= SMALLEST_QUANTIZED:
                return mild
        # Buckets sum in float32, so an uncompressed float64 tensor stays out of them.
        return None if is_wide else Uncompressed()

    def may_fill_zeros(self, name: str, template: Tensor) -> bool:
        """Whether this tensor's method, at any level, is `lowrank`."""
        spec = self.rules.spec_for(name)
        strongest = spec.ceiling if isinstance(spec, Auto) else spec
        is_matrix = template.dtype in DTYPES and is_compressible(template, SMALLEST_ADAPTER)
        return isinstance(strongest, LowRank) and is_matrix

    def lossy_specs(self, templates: Mapping[str, Tensor]) -> dict[str, Spec]:
        specs = {name: self.spec_for(name, template) for name, template in templates.items()}
        return {name: spec for name, spec in specs.items() if spec and not spec.lossless}

    @functools.cached_property
    def _warmup_spec(self) -> Spec | None:
        """The warm-up's mild spec, if any. A warm-up that the script asked for is uncompressed."""
        recipes = (self.recipe_for(spec) for _, spec in self.rules.specs_by_glob)
        mild = next((recipe.mild_spec for recipe in recipes if recipe.mild_spec), None)
        return mild if self.given_warmup_steps is None else None

    def _at_level(self, spec: Spec) -> Spec:
        return spec.at_level(self.level) if isinstance(spec, Auto) else spec


def is_compressible(tensor: Tensor, smallest: int = SMALLEST_COMPRESSED) -> bool:
    return tensor.dim() >= 2 and tensor.numel() >= smallest


def are_mostly_small(templates: Collection[Tensor]) -> bool:
    """Whether most values lie in tensors that are usually left whole, as with thin adapters."""
    small = sum(tensor.numel() for tensor in templates if not is_compressible(tensor))
    return small >= SMALLEST_COMPRESSED and 2 * small > sum(t.numel() for t in templates)


def carried_momentum(spec: Spec) -> float:
    """Returns the momentum that the method applies itself, before it compresses."""
    return spec.nesterov or (spec.masked_momentum if isinstance(spec, ChunkSpec) else 0.0)


def check_exclude(exclude: str | Iterable[str] | None, names: Sequence[str]) -> tuple[str, ...]:
    globs = (exclude,) if isinstance(exclude, str) else tuple(exclude or ())
    if not all(isinstance(glob, str) for glob in globs):
        raise ValueError('exclude takes globs of parameter names, such as ["head.*"].')
    for glob in globs:
        if not any(matches(name, glob) for name in names):
            warn_of_idle_glob(f"exclude={glob!r}", names, stacklevel=3)
    return globs
