"""Plain DiLoCo (Douillard et al., 2023), uncompressed, as the peer of `local_steps`."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector

# The outer learning rate and momentum for each interval, tuned on the study's transformer.
OUTER_SETTINGS = {4: (0.5, 0.6), 15: (0.5, 0.7)}


class DiLoCo:
    """Every few steps, takes a step of Nesterov's SGD along the replicas' mean change.

    The replicas are those given, on every rank of torch.distributed if that has been started.
    """

    def __init__(self, replicas: Sequence[nn.Module], interval: int) -> None:
        self._replicas = replicas
        self._interval = interval
        self.syncs = 0
        self._steps = 0  # since the last sync
        self._weights = parameters_to_vector(replicas[0].parameters()).detach()
        learning_rate, momentum = OUTER_SETTINGS[interval]
        self._outer = torch.optim.SGD([self._weights], learning_rate, momentum, nesterov=True)

    def step(self, *_: object) -> None:
        """Call it after the replicas' own step, or make it the optimizer's hook."""
        self._steps += 1
        if self._steps == self._interval:
            self.flush()

    @torch.no_grad()
    def flush(self) -> None:
        """Syncs the replicas, if they have stepped since the last sync."""
        if not self._steps:
            return
        self._steps = 0
        self.syncs += 1
        mean = torch.stack([parameters_to_vector(m.parameters()) for m in self._replicas]).mean(0)
        if dist.is_initialized():
            dist.all_reduce(mean.div_(dist.get_world_size()))
        self._weights.grad = self._weights - mean
        self._outer.step()
        for replica in self._replicas:
            weights = list(replica.parameters())
            values = self._weights.split([weight.numel() for weight in weights])
            for weight, value in zip(weights, values, strict=True):
                weight.copy_(value.view_as(weight))
