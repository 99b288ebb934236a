"""The global parameters of local steps, and the outer step that moves them at each sync.

An optimizer like Adam divides by the noise of its own node's batch, so the mean of the nodes'
pseudo-gradients is shorter than a dense step. `learning_rate` is the factor that gives it back the
length of one node's: 1 where the nodes agree, and the root of their number where they hold only
noise. The step also has a Nesterov momentum, as in DiLoCo. recipe.py fits that to each optimizer:

- Muon gets that factor as its outer learning rate.
- So does Adam. Half of its own learning rate also moves into the outer one, so that the nodes drift
  apart less at the same pace, and damping.py reshapes its pseudo-gradients.
- SGD's mean has the right length, so its own learning rate is divided by all that the outer adds.

So long a step overshoots in the directions in which the nodes agree, and swings back at the next
sync. A strong method's residual lags, which damps that. A mild method's pseudo-gradients are
smoothed instead: their momentum is a moving average, with the same pace as Nesterov's.

Each tensor has its own rate, and its result depends on no other tensor. So two copies of a tied
matrix stay equal, even in different stages of a pipeline.
"""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hvd_sparse.torch_private import foreach_norm

# The metadata tensor travels uncompressed. It holds whether any weight needs a repair, each
# weight's decay, the summed squares of each one's samples, and those samples.
METADATA = "hvd_sparse.tally"  # saved feedback knows it by this name
VALUES_PER_SAMPLE = 2048
FEWEST_SAMPLES, MOST_SAMPLES = 8, 32
AGREEMENT_MEMORY = 0.75
SMOOTHING = 0.5


class OuterStep(NamedTuple):
    """How the mean pseudo-gradients are applied. All ranks must have the same."""

    rates: Mapping[str, float]  # a weight that has none gets its plain mean
    momentum: float
    lagging: Collection[str]  # the weights whose method leaves much for later
    nodes: int
    damped: Collection[str]  # the weights whose pseudo-gradients go through damping.py


@dataclass
class OuterOptimizer:
    """Turns a node's parameters into pseudo-gradients, and their mean into the next parameters."""

    # The global parameters, in float32 or wider.
    weights: dict[str, Tensor] = field(default_factory=dict)
    # What this node's decoupled weight decay has since multiplied each by. It is applied apart,
    # or the outer step would multiply it, and a codec would blur rows that have no gradient.
    decays: dict[str, float] = field(default_factory=dict)
    # The squared length of each mean pseudo-gradient, over that of a node's.
    agreements: dict[str, float] = field(default_factory=dict)
    momenta: dict[str, Tensor] = field(default_factory=dict)  # of the outer step

    def learning_rate(self, name: str) -> float:
        """Returns one node's pseudo-gradient's length over the mean's, in the latest syncs."""
        return 1 / math.sqrt(self.agreements.get(name, 1.0))

    def take(self, name: str, value: Tensor) -> None:
        """Makes a copy of this value the global parameter."""
        self.weights[name] = value.to(
            wide_type(value), copy=True, memory_format=torch.contiguous_format
        )
        self.momenta.pop(name, None)
        self.decays.pop(name, None)

    def pseudo_gradient(self, name: str, parameter: Tensor, lossy_steps: int) -> Tensor:
        """Returns how far a parameter has moved from the global one, but for its weight decay.

        `lossy_steps` are those since the last sync, or 0 if the result will travel uncompressed.
        """
        shared, decay = self.weights[name], self.decays.get(name, 1.0)
        change = torch.empty_like(shared)
        if parameter.dtype != shared.dtype:
            return change.copy_(parameter).sub_(shared.to(parameter.dtype))
        torch.sub(parameter, shared, alpha=decay, out=change)
        if decay != 1 and lossy_steps:
            # Each step has rounded the decay. A row that has changed by no more had no gradient.
            # Nor can rounding add much more than the decay itself, which may be tiny.
            rounding = min((lossy_steps + 2) * torch.finfo(shared.dtype).eps, 8 * (1 - decay))
            change.mul_(_row_lengths(change) > rounding * _row_lengths(shared))
        return change

    def fill_metadata(
        self, metadata: Tensor, changes: Mapping[str, Tensor], seed: int, *, needs_repair: bool
    ) -> None:
        names = sorted(self.weights)
        known = [needs_repair, *(1 - self.decays.get(name, 1.0) for name in names)]
        metadata[: len(known)] = torch.tensor(known, dtype=torch.float32, device="cpu")
        if samples := [_sample(changes[name], seed).to(metadata) for name in names]:
            metadata[len(known) :] = torch.cat([torch.stack(foreach_norm(samples)) ** 2, *samples])

    def step(self, means: Mapping[str, Tensor], how: OuterStep) -> bool:
        """Takes the outer step, which uses up `means`. Tells whether any rank needs a repair."""
        names = sorted(self.weights)
        needs_repair, *metadata = means[METADATA].tolist()
        rest = iter(metadata[2 * len(names) :])
        momenta, agreements = self.momenta, self.agreements
        self.momenta, self.agreements, self.decays = {}, {}, {}
        for name, decayed, squares in zip(names, metadata, metadata[len(names) :], strict=False):
            if decayed:
                self.weights[name].mul_(1 - decayed)
            self._move(name, means[name], momenta.pop(name, None), how)
            samples = list(itertools.islice(rest, _count_samples(self.weights[name])))
            agreement = agreements.get(name, 1.0)
            if 0 < squares < math.inf:
                found = math.fsum(sample * sample for sample in samples) / squares
                agreement = AGREEMENT_MEMORY * agreement + (1 - AGREEMENT_MEMORY) * found
            self.agreements[name] = min(max(agreement, 1 / how.nodes), 1.0)
        return bool(needs_repair)

    def _move(self, name: str, change: Tensor, earlier: Tensor | None, how: OuterStep) -> None:
        """Moves one global parameter. It avoids `alpha=`, which only some CPUs would fuse."""
        shared, momentum = self.weights[name], how.momentum
        if name in how.rates:
            change.mul_(how.rates[name])
        if not momentum or name not in how.rates:
            shared.add_(change)
        elif name in how.lagging:
            self.momenta[name] = _summed(earlier, change).mul_(momentum)
            shared.add_(change).add_(self.momenta[name])
        else:
            average = _summed(earlier, change.mul_((1 - SMOOTHING) / (1 - momentum)))
            shared.add_(average)
            self.momenta[name] = average.mul_(SMOOTHING)


def wide_type(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def with_metadata(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the templates of all that a sync sends."""
    length = 1 + sum(2 + _count_samples(weight) for weight in weights.values())
    device = next((weight.device for weight in weights.values()), "cpu")
    return {**weights, METADATA: torch.zeros(length, dtype=torch.float32, device=device)}


def _summed(momentum: Tensor | None, change: Tensor) -> Tensor:
    return change.clone() if momentum is None else momentum.to(change).add_(change)


def _row_lengths(tensor: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(tensor, dim=-1, keepdim=True)
    return lengths


def _count_samples(weight: Tensor) -> int:
    values = weight.numel()
    return min(max(values // VALUES_PER_SAMPLE, FEWEST_SAMPLES), MOST_SAMPLES, values)


def _sample(tensor: Tensor, seed: int) -> Tensor:
    """Returns evenly spaced values. The stride is odd, so that they lie in several columns."""
    count = _count_samples(tensor)
    stride = tensor.numel() // count - 1 | 1 if count else 1
    offset = seed * 2654435761 % (tensor.numel() - (count - 1) * stride)
    return tensor.view(-1)[offset::stride][:count].real
