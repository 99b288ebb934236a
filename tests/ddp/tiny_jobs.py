"""Jobs whose saves are small enough to keep in tests/checkpoints/, and what those saves owe.

The gradients are known and the rate is 1, so the weights show what has been delivered.
"""

import torch
import torch.distributed as dist
from torch import nn

STEPS = 2
OPTIONS = {"warmup_steps": 0, "momentum": "keep", "timeout": 60}


def slope(shape, step, replica):
    generator = torch.Generator().manual_seed(10 * step + replica)
    return torch.randint(-8, 9, shape, generator=generator).float()


def owed(shape):
    """The weights once all that two replicas computed in `STEPS` steps has arrived."""
    return -sum(slope(shape, step, replica) for step in range(STEPS) for replica in range(2)) / 2


class Slope(nn.Module):
    """Its gradient is zero from step `STEPS` on."""

    def __init__(self, shape):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self, step, replica):
        return (self.weight * slope(self.weight.shape, step, replica)).sum() * (step < STEPS)


def lightning_module(lightning):
    class Sloped(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.slope = Slope((64, 64))

        def training_step(self, batch, index):
            return self.slope(self.global_step, dist.get_rank())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    return Sloped()
