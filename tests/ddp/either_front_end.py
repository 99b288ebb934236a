"""A small training run under either front end, for ranks that have started both."""

import contextlib
import copy
import functools
import itertools

import ranks
import torch
import torch.distributed as dist
from front_ends import noise, wrap
from torch import nn
from torch.nn.parallel import DistributedDataParallel

PRESETS = ("safe", "balanced", "extreme")
FRONT_ENDS = ("ddp", "horovod")
EVERY_WAY = list(itertools.product(FRONT_ENDS, PRESETS))
adam = functools.partial(torch.optim.AdamW, lr=3e-3)
sgd = functools.partial(torch.optim.SGD, lr=0.3)


def two_layers():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))


class Run:
    """With no compression it is stock DDP."""

    def __init__(self, front_end, compression, make_optimizer=adam, make=two_layers, **options):
        torch.default_generator.manual_seed(0)
        self.front_end, self.steps = front_end, 0
        self.model = self.module = make()
        self.optimizer = make_optimizer([p for p in self.module.parameters() if p.requires_grad])
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)
        if front_end == "ddp":
            self.model = DistributedDataParallel(self.module)
        if compression is not None:
            self.compress(compression, **options)

    def compress(self, compression, **options):
        self.exchange = wrap(self, compression, **options)

    def train(self, steps, edit=lambda run: None, spike=1):
        is_horovods = self.front_end == "horovod"
        for _ in range(steps):
            self.steps += 1
            self.optimizer.zero_grad()
            self.scaler.scale(self.loss(self.model) * (spike if dist.get_rank() else 1)).backward()
            if is_horovods:
                self.optimizer.synchronize()
            self.scaler.unscale_(self.optimizer)
            edit(self)
            with self.optimizer.skip_synchronize() if is_horovods else contextlib.nullcontext():
                self.scaler.step(self.optimizer)
            self.scaler.update()
        return self

    def loss(self, model, rows=32):
        inputs = noise((rows, 64), self.steps)
        return nn.functional.mse_loss(model(inputs), inputs.abs())

    def digest(self):
        return ranks.digest(self.module.parameters())

    def residual(self):
        return self.exchange.stats().residual_norm

    def copy_state(self):
        return copy.deepcopy((self.module.state_dict(), self.optimizer.state_dict()))
