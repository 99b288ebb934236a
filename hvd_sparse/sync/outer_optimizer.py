"""The global parameters of local steps, and the outer step that moves them at each sync.

An optimizer like Adam divides by the noise of its own node's batch, so the mean of the nodes'
pseudo-gradients is shorter than a dense step. The outer learning rate gives it back the length of
one node's. That rate is 1 where the nodes agree, and the root of their number where they hold only
noise. The step also has a Nesterov momentum, as in DiLoCo. SGD's mean has the right length, so its
own learning rate is divided by what the two add. The nodes then drift apart less, at the same pace.

So long a step overshoots in the directions in which the nodes agree, and swings back at the next
sync. A strong method's residual lags, which damps that. A mild method's pseudo-gradients are
smoothed instead: their momentum is a moving average, with the same pace as Nesterov's.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

# The metadata tensor travels uncompressed. It holds a count of the ranks whose script wrote
# weights, the samples' summed squares, each weight's decay, and samples of the pseudo-gradients.
METADATA = "hvd_sparse.tally"  # saved feedback knows it by this name
VALUES_PER_SAMPLE = 4096
FEWEST_SAMPLES, MOST_SAMPLES = 64, 1024
AGREEMENT_MEMORY = 0.75
SMOOTHING = 0.5


@dataclass
class OuterOptimizer:
    """Turns a node's parameters into pseudo-gradients, and their mean into the next parameters."""

    weights: dict[str, Tensor] = field(
        default_factory=dict
    )  # the global parameters, in float32 or wider
    # What this node's decoupled weight decay has since multiplied each by. It is applied apart,
    # or the outer step would multiply it, and a codec would blur rows that have no gradient.
    decays: dict[str, float] = field(default_factory=dict)
    agreement: float = 1.0  # the mean change's squared length, over a node's
    momenta: dict[str, Tensor] = field(default_factory=dict)  # of the outer step

    @property
    def learning_rate(self) -> float:
        """For the present interval."""
        return 1 / math.sqrt(self.agreement)

    def take(self, parameters: Mapping[str, Tensor]) -> None:
        """Starts to follow those that are new, which must still be alike on all ranks."""
        for name, parameter in parameters.items():
            held = self.weights.get(name)
            wide = torch.promote_types(parameter.dtype, torch.float32)
            if held is None or held.shape != parameter.shape:
                held = parameter.detach().clone(memory_format=torch.contiguous_format)
                self.momenta.pop(name, None)
            self.weights[name] = held.to(parameter.device, wide)

    def templates(self) -> dict[str, Tensor]:
        total = sum(weight.numel() for weight in self.weights.values())
        samples = min(max(total // VALUES_PER_SAMPLE, FEWEST_SAMPLES), MOST_SAMPLES)
        device = next((weight.device for weight in self.weights.values()), "cpu")
        metadata = torch.zeros(2 + len(self.weights) + samples, dtype=torch.float32, device=device)
        return {**self.weights, METADATA: metadata}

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
            rounding = (lossy_steps + 2) * torch.finfo(shared.dtype).eps
            change.mul_(_row_lengths(change) > rounding * _row_lengths(shared))
        return change

    def fill_metadata(
        self, metadata: Tensor, changes: Mapping[str, Tensor], seed: int, *, has_written: bool
    ) -> None:
        """`changes` are those that the outer step will lengthen."""
        known = [has_written, 0, *(1 - self.decays.get(name, 1.0) for name in sorted(self.weights))]
        metadata[: len(known)] = torch.tensor(known, dtype=torch.float32, device="cpu")
        samples = metadata[len(known) :]
        if drawn := [part.to(metadata.device) for part in _sample(changes, len(samples), seed)]:
            found = torch.cat(drawn)[: len(samples)]
            samples[: len(found)] = found
        metadata[1] = samples.square().sum()

    def step(
        self,
        means: Mapping[str, Tensor],
        metadata: list[float],
        lengthened: Collection[str],
        lagging: Collection[str],
        nodes: int,
        momentum: float,
    ) -> None:
        """It overwrites the means. No `alpha=` here, which only some CPUs would fuse."""
        count = len(self.weights)
        earlier, self.momenta = self.momenta, {}
        for name, decayed in zip(sorted(self.weights), metadata[2 : 2 + count], strict=True):
            shared = self.weights[name].mul_(1 - decayed) if decayed else self.weights[name]
            change = means[name].mul_(self.learning_rate) if name in lengthened else means[name]
            if not momentum or name not in lengthened:
                shared.add_(change)
            elif name in lagging:
                self.momenta[name] = _summed(earlier.get(name), change).mul_(momentum)
                shared.add_(change).add_(self.momenta[name])
            else:
                average = _summed(earlier.get(name), change.mul_((1 - SMOOTHING) / (1 - momentum)))
                shared.add_(average)
                self.momenta[name] = average.mul_(SMOOTHING)
        self.decays = {}
        if 0 < metadata[1] < math.inf:
            found = math.fsum(sample * sample for sample in metadata[2 + count :]) / metadata[1]
            smoothed = AGREEMENT_MEMORY * self.agreement + (1 - AGREEMENT_MEMORY) * found
            self.agreement = min(max(smoothed, 1 / nodes), 1.0)


def _summed(momentum: Tensor | None, change: Tensor) -> Tensor:
    return change.clone() if momentum is None else momentum.to(change).add_(change)


def _row_lengths(tensor: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(tensor, dim=-1, keepdim=True)
    return lengths


def _sample(tensors: Mapping[str, Tensor], count: int, seed: int) -> Iterator[Tensor]:
    """Evenly spaced values. The stride is odd, so that it does not stay in one column."""
    stride = sum(tensor.numel() for tensor in tensors.values()) // count | 1
    offset = seed * 2654435761 % stride
    for _, tensor in sorted(tensors.items()):
        yield tensor.view(-1)[offset::stride].real
        offset = (offset - tensor.numel()) % stride
