"""The parameters, the loss and the optimizers, which the ranks and the reference share."""

import functools
import math

import torch
from torch import nn
from unusual_optimizers import Masters

# Matrices are large enough to be compressed, and end in a short chunk.
SHAPES = {"wide": (64, 80), "tall": (130, 40), "bias": (40,), "spare": (70, 64)}
FREEZABLE = ("tall", "bias")
SOMETIMES_UNUSED = "tall"
FIRST_LOSS_SCALE = 1024.0
CLIPPED_NORM = 10.0  # well below that of any gradient
SPIKE = 2.0**13
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
    "momentum": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    # With a smaller eps, Adam would magnify the rounding of a gradient that is near zero.
    "adamw": functools.partial(torch.optim.AdamW, lr=0.05, eps=1e-2),
    "masters": functools.partial(Masters, lr=0.1),
}


class Model(nn.Module):
    """A bowl whose slope differs by batch and by rank. Calling it gives the loss."""

    def __init__(self, *, linear_loss, has_spare):
        super().__init__()
        self.curvature = 0.0 if linear_loss else 0.5
        generator = torch.Generator().manual_seed(0)
        for name, shape in SHAPES.items():
            if has_spare or name != "spare":
                self.register_parameter(name, nn.Parameter(torch.randn(shape, generator=generator)))
        self.in_use = [name for name in SHAPES if name != "spare"]

    def forward(self, step, batch, rank, pass_index):
        generator = torch.Generator().manual_seed(1000 * batch + 10 * pass_index + rank)
        loss = 0
        for name in self.in_use:
            weight = self.get_parameter(name)
            slope = torch.randn(weight.shape, generator=generator)
            if name == "wide" and rank == step.overflow_on and pass_index == step.passes - 1:
                slope[3, 7] = math.inf
            if name != SOMETIMES_UNUSED or rank not in step.unused_on:
                loss = loss + (slope * weight + self.curvature * weight.square()).sum()
        return loss * SPIKE if rank == step.spike_on else loss

    def trainable(self):
        weights = {name: self.get_parameter(name) for name in self.in_use}
        return {name: weight for name, weight in weights.items() if weight.requires_grad}

    def add_spare(self, optimizer):
        self.in_use.append("spare")
        optimizer.add_param_group({"params": [self.spare]})

    def freeze(self, names):
        for name in FREEZABLE:
            self.get_parameter(name).requires_grad_(name not in names)
            if name in names:
                self.get_parameter(name).grad = None  # or the optimizer would go on stepping it

    def snapshot(self, loss_scale):
        """As arrays, which pickle by value."""
        weights = {name: weight.detach().numpy().copy() for name, weight in self.named_parameters()}
        return {**weights, "loss scale": torch.tensor(loss_scale).numpy()}
