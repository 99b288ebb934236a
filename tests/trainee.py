"""A small training run for the checkpoint tests, on real ranks or on ranks in one process."""

import torch
from ranks import digest
from torch import nn

import hvd_sparse.torch as hvd
from hvd_sparse.codecs.parse import METHODS

TIMEOUT_S = 60
# What the restart tests run, by method. One that is not listed runs under its bare name.
_SPECS_OF = {
    "none": ["none"],
    "fp16": ["fp16"],
    "bf16": ["bf16"],
    "quant": ["quant:2"],
    "sign": ["sign", "sign,nesterov=0.5"],
    "dither": ["dither:4"],
    "topk": ["topk:0.05"],
    "blocktopk": ["blocktopk:0.05"],
    "randomk": ["randomk:0.1"],
    "dgc": ["dgc:0.01,bits=4,ramp=12"],
    "auto": [],  # its choices depend on timing, and test_auto.py has its checkpoints
    "lowrank": ["lowrank:2", "lowrank:3,bits=4"],
}
SPECS = [spec for method in METHODS for spec in _SPECS_OF.get(method, [method])]
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.05),
    "momentum": lambda weights: torch.optim.SGD(weights, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adamw": lambda weights: torch.optim.AdamW(weights, lr=0.01, weight_decay=0.1),
}


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Model(nn.Module):
    """Its branches swap places from step to step, and so does the order of their gradients."""

    def __init__(self, seed=0):
        super().__init__()
        self.left, self.right, self.head = (
            nn.Linear(96, 130),
            nn.Linear(96, 130),
            nn.Linear(130, 40),
        )
        with torch.no_grad():  # in-process ranks would race for the global generator
            for index, parameter in enumerate(self.parameters()):
                parameter.copy_(noise(*parameter.shape, seed=100 * seed + index) / 10)

    def forward(self, inputs, step):
        first, second = (self.left, self.right) if step % 3 else (self.right, self.left)
        return self.head(first(inputs).tanh() + second(inputs).tanh())


class Trainee:
    """A model and its distributed optimizer on one rank."""

    def __init__(self, kind="adamw", *, transport=None, seed=0, dtype=torch.float32, **options):
        """`transport` is an in-process rank. The options are those of `DistributedOptimizer`."""
        self.transport, self.model = transport, Model(seed).to(dtype)
        self.optimizer = hvd.DistributedOptimizer(
            OPTIMIZERS[kind](self.model.parameters()),
            self.model.named_parameters(),
            **{"compression": "topk:0.05", "warmup_steps": 0, "timeout": TIMEOUT_S}
            | ({"process_set": transport} if transport else {})
            | options,
        )

    def backward(self, step):
        seed = 1000 * step + (self.transport.rank if self.transport else hvd.rank())
        inputs = noise(8, 96, seed=seed).to(self.model.head.weight.dtype)
        self.optimizer.zero_grad()
        (self.model(inputs, step) - inputs[:, :40]).square().mean().backward()

    def train(self, steps):
        """Tells for each step whether it was compressed."""
        compressed = []
        for step in steps:
            before = self.optimizer.stats()
            self.backward(step)
            self.optimizer.step()
            after = self.optimizer.stats()
            sent, dense = (
                after.bytes_sent - before.bytes_sent,
                after.dense_bytes - before.dense_bytes,
            )
            compressed.append(sent < dense / 2)
        return compressed

    def tensors(self):
        states = [self.optimizer.state.get(parameter, {}) for parameter in self.model.parameters()]
        kept = [state[key] for state in states for key in sorted(state)]
        return [*self.model.parameters(), *filter(torch.is_tensor, kept)]

    def digest(self):
        return digest(self.tensors())

    def save_state(self, path):
        torch.save(
            {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}, path
        )

    def load_state(self, path):
        saved = torch.load(path, weights_only=True)
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])

    def broadcast(self, using=hvd, root=0):
        using.broadcast_parameters(self.model.state_dict(), root)
        using.broadcast_optimizer_state(self.optimizer, root)


class Ledger:
    """Reduces known gradients, and so knows what is undelivered without looking inside."""

    def __init__(self, shapes, process_set, compression="topk:0.05", **options):
        self.weights = {name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}
        self.optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(self.weights.values(), lr=1),
            self.weights.items(),
            compression,
            op=hvd.Sum,
            process_set=process_set,
            momentum="keep",
            timeout=TIMEOUT_S,
            **options,
        )

    def step(self, gradients):
        self.optimizer.zero_grad()
        sum((weight * gradients[name]).sum() for name, weight in self.weights.items()).backward()
        self.optimizer.step()

    def feed(self, rank, ranks, steps):
        """Returns the sum of all ranks' gradients."""
        total = dict.fromkeys(self.weights, 0)
        for step in steps:
            everyones = [
                {
                    name: noise(*weight.shape, seed=(step * 100 + sender) * 100 + index)
                    for index, (name, weight) in enumerate(self.weights.items())
                }
                for sender in range(ranks)
            ]
            self.step(everyones[rank])
            total = {name: total[name] + sum(sent[name] for sent in everyones) for name in total}
        return total

    def delivered(self):
        return {name: -weight.detach() for name, weight in self.weights.items()}

    def owed(self, fed):
        return {name: fed[name] - arrived for name, arrived in self.delivered().items()}


def drain(shapes, process_set, folder):
    """What a save has yet to deliver: all of it arrives in one uncompressed step."""
    ledger = Ledger(shapes, process_set, "none")
    ledger.optimizer.load_feedback(folder)
    ledger.step(dict.fromkeys(shapes, 0.0))
    return ledger.delivered()


def assert_same_sum(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-5)
