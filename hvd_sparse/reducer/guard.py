"""Warns when a residual runs away, which means that training is diverging.

A residual's ratio to the present gradient says little. A healthy 1% top-k residual may hold 50
gradients, and a diverging one only 3, since the gradient then grows with it. So the guard compares
with the size at which the gradient had settled, and waits to see the growth go on, which it does
not after one spike or one change of the loss. A healthy gradient may grow too, as an adapter's does
from zero. But that growth levels off, or leaves the residual a small part of the gradient.
"""

import dataclasses
import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from hvd_sparse.allreduce.bucket import Bucket
from hvd_sparse.allreduce.feedback import OWNER
from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.codecs import ChunkSpec, Spec, parse_spec
from hvd_sparse.devices import Device, Reading, device_of
from hvd_sparse.reducer.config import Config, carried_momentum
from hvd_sparse.torch_private import foreach_norm

INTERVAL_STEPS = 16
SETTLING = 1.03  # the most that the settled size rises from one measurement to the next
SURGE = 10  # gradient and residuals are suspect if both exceed this many times the settled size
GROWTH = 2.5  # a suspect size that grows by this factor is a strike
STRIKES = 3  # the guard warns after this many strikes
PATIENCE = 4  # measurements without a strike, after which the gradient has settled at a new size
LEAST_SHARE = 0.5  # a residual below this share of the gradient is not what drives its growth
ASSUMED_DELAY_STEPS = 100.0  # of a method whose payloads we cannot size
Label = tuple[str, int] | None  # a residual's name and the ranks that it sums, or None for an input


def _delay_steps(spec: Spec) -> float:
    """Estimates how many steps a value waits to be sent."""
    if isinstance(spec, ChunkSpec):
        return 1 / spec.byte_share
    return ASSUMED_DELAY_STEPS


def healthy_ratio(spec: Spec) -> float:
    """Returns the largest healthy size of a residual, as a multiple of the gradient's."""
    if spec.decay is not None and spec.decay < 1:
        return 2 * min(_delay_steps(spec), 1 / (1 - spec.decay))
    return 2 * _delay_steps(spec)


def milder_than(spec: Spec) -> str:
    if 0 < (density := vars(spec).get("density", 0)) <= 0.01:
        denser: dict[str, Any] = {"density": float(f"{10 * density:.6g}")}
        return str(dataclasses.replace(spec, **denser))
    if spec.needs_feedback:
        return "quant:4"
    return "quant:8" if _delay_steps(spec) > _delay_steps(parse_spec("quant:8")) else "none"


def _norms(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    wide = functools.reduce(torch.promote_types, (t.dtype for t in tensors), torch.float32)
    return foreach_norm([tensor.detach() for tensor in tensors], 2, dtype=wide)


class Guard:
    """Watches for a residual that runs away. It looks at this rank alone."""

    def __init__(self) -> None:
        self.has_measured = False
        self._specs: Mapping[str, Spec] = {}
        self._limits: dict[str, float] = {}
        self._keeps_momentum = False
        self._has_warned = False
        self._ranks = self._neighbours = 1
        self._inflation: dict[str, float] = {}  # growth due to rescale=lr, which is intended
        # Norms with their labels: on each device and stream, and then on their way to the host.
        self._unread: dict[tuple[Device, Any], list[tuple[Label, Tensor]]] = defaultdict(list)
        self._measured: list[tuple[Sequence[Label], Reading]] = []
        self._settled = 0.0  # the gradient's usual size
        self._record = 0.0  # the size at the last strike
        self._strikes = 0
        self._calm_looks = 0  # since the last strike
        self._overflows = 0  # in a row
        self._step = self._judged_step = -1
        self._suspect = ""  # the tensor with the worst residual, if they outweigh the gradient

    def follow(self, config: Config, lossy: Mapping[str, Spec], nodes: Nodes) -> None:
        self._keeps_momentum = not config.applies_recipes
        self._specs = lossy
        self._limits = {}
        for name, spec in lossy.items():
            gain = 1 / (1 - carried_momentum(spec)) if self._keeps_momentum else 1
            self._limits[name] = gain * healthy_ratio(config.with_decay(spec))
        self._ranks = sum(map(len, nodes))
        self._neighbours = max(map(len, nodes))
        self._unread.clear()
        self._measured = []

    def residual_was_scaled(self, name: str, factor: float) -> None:
        self._inflation[name] = max(self._inflation.get(name, 1) * factor, 1)

    def measure(self, bucket: Bucket, gradients: list[Tensor], step: int) -> None:
        """Takes the norms of gradients and residuals before a launch. It never waits for a GPU."""
        if self._has_warned or not self._specs:
            return
        if step == self._judged_step:  # the step repeats, since a GradScaler skipped it
            return
        self._step = step
        self.has_measured = True
        held = [
            (name, piece)
            for name, pieces in bucket.state_dict().items()
            for piece in pieces
            if piece.is_unsent and name in self._specs
        ]
        labels = [(name, self._ranks if p.role == OWNER else self._neighbours) for name, p in held]
        norms = _norms([*(piece.values for _, piece in held), *gradients])
        device = device_of(bucket.device)
        self._unread[device, device.stream()] += zip_longest(labels, norms)

    def send_to_host(self) -> None:
        """Starts to copy the norms to the host together. Call it once all buckets are launched."""
        while self._unread:
            (device, stream), pairs = self._unread.popitem()
            labels, norms = zip(*pairs, strict=True)
            device.follow(stream, norms)
            self._measured.append((labels, device.read(torch.stack(norms))))

    def judge(self) -> None:
        """Reads the norms after the reduction, and warns if a residual is running away."""
        self.has_measured = False
        measured, self._measured = self._measured, []
        if not measured:
            return
        gradient = 0.0  # the norm over all parameters, since one alone may be or start at zero
        sizes = []
        for labels, reading in measured:
            for label, norm in zip(labels, reading.value().tolist(), strict=True):
                if label is None:
                    gradient = math.hypot(gradient, norm)
                else:
                    name, ranks = label
                    sizes.append((name, norm / ranks / self._inflation.get(name, 1)))
        self._judged_step = self._step
        if math.isfinite(gradient):
            self._overflows = 0
            self._weigh(gradient, sizes)
        else:
            self._overflows += 1  # a single overflow may be due to the loss scale
        if self._suspect in self._specs and self._strikes >= STRIKES:
            self._warn("it has outgrown this model's usual gradients, and keeps growing")
        elif self._suspect in self._specs and self._overflows > 1:
            self._warn("it had outgrown the gradient, which is now inf or NaN step after step")

    def _weigh(self, gradient: float, sizes: list[tuple[str, float]]) -> None:
        excesses = ((size / self._limits[name], name) for name, size in sizes)
        excess, name = max(excesses, default=(0.0, ""))
        residual = math.hypot(*(size for _, size in sizes))
        self._calm_looks += 1
        if residual < LEAST_SHARE * gradient or (self._strikes and self._calm_looks > PATIENCE):
            self._settled = max(self._settled, gradient)
        if not self._settled or max(excess, min(gradient, residual) / SURGE) <= self._settled:
            self._strikes = 0
            self._record = 0.0
        elif max(gradient, excess) > GROWTH * self._record:
            self._strikes += 1
            self._calm_looks = 0
            self._record = max(gradient, excess)
        self._settled = max(self._settled, min(gradient, SETTLING * self._settled)) or gradient
        self._suspect = name if residual > self._settled else ""

    def _warn(self, symptom: str) -> None:
        self._has_warned = True
        spec = self._specs[self._suspect]
        recipe = ', momentum="auto"' if self._keeps_momentum and spec.needs_feedback else ""
        warnings.warn(
            f"The residual of {self._suspect} is running away under {spec}: {symptom}. Training is"
            f' probably diverging. Try compression="{milder_than(spec)}"{recipe}, or a lower'
            " learning rate.",
            stacklevel=1,
        )
