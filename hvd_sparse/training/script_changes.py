"""Notices what a script does to gradients and weights, so that the residuals can follow it.

A residual is a part of a gradient that will arrive later. If the script clips that gradient, drops
it, or undoes its step, the same must happen to the part that is still to come.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hvd_sparse.devices import device_of
from hvd_sparse.training.parameters import local_part
from hvd_sparse.training.snapshots import PROBED_TENSORS, sample_of, version_of

UNUSUAL = 0.5  # of the usual factor, below which the residual follows
DRIFT = 1.25  # the most that the usual factor moves in a step, so that it tracks a median
HABIT_STEPS = 16  # a script that rewrites its weights this often clamps or averages them
Names = tuple[str, ...]
Lookup = Callable[[str], Tensor | None]


@dataclass
class _Watched:
    """Tensors on one device. Each vector has a value for each of them."""

    names: Names
    device: torch.device
    usual: Tensor | None  # the factors, once a step has shown them
    peaks: Tensor | None = None  # of the result, until the step has been compared with it


class GradientEdits:
    """Measures by what factor the script changes each of one optimizer's reduced gradients.

    A factor that is the same in every step, as in steady clipping or a division by the batch size,
    will meet the residual too when that arrives. So only a fall far below the usual one counts.
    """

    def __init__(self) -> None:
        self._watched: list[_Watched] = []
        self._names: Names = ()
        self._loaded: Mapping[str, float] = {}

    def note_result(self, templates: Mapping[str, Tensor], gradient_of: Lookup | None) -> None:
        """Call it when the gradients are reduced, with the parameters that have residuals.

        Leave `gradient_of` out if the script will have no chance to change them.
        """
        if templates and (names := tuple(templates)) != self._names:
            self.load_state_dict(self.state_dict())
            self._names, self._watched = names, list(self._group(templates))
        for watched in self._watched:
            watched.peaks = _peaks(watched, gradient_of) if templates and gradient_of else None
            if templates and gradient_of is None and watched.usual is None:
                watched.usual = torch.ones(
                    len(watched.names), dtype=torch.float32, device=watched.device
                )

    def factors(
        self, gradient_of: Lookup, unscaled_by: Tensor | None
    ) -> list[tuple[Tensor, Names]]:
        """Call it as the optimizer reads the gradients. Returns the residuals' factors."""
        found = []
        for watched in self._watched:
            before, watched.peaks = watched.peaks, None
            if before is None:
                continue
            after = _peaks(watched, gradient_of)
            if unscaled_by is not None:
                after *= unscaled_by if unscaled_by.is_cpu else unscaled_by.to(watched.device)
            edits = after / before
            if device_of(watched.device).is_host:  # where a sample may be all zeros
                edits = edits.where(before > 0, after.max() / before.max())
            if watched.usual is None:
                watched.usual = edits.where((edits > 0) & edits.isfinite(), 1.0)
            ratios = edits.div_(watched.usual).nan_to_num_(1.0)
            watched.usual *= ratios.clamp(1 / DRIFT, DRIFT).masked_fill_(ratios == 0, 1.0)
            found.append((ratios.masked_fill_(ratios >= UNUSUAL, 1.0), watched.names))
        return found

    def state_dict(self) -> dict[str, float]:
        """The usual factors, by name."""
        usual = dict(self._loaded)
        for watched in self._watched:
            if watched.usual is not None:
                usual.update(zip(watched.names, watched.usual.tolist(), strict=True))
        return usual

    def load_state_dict(self, usual: Mapping[str, float]) -> None:
        self._watched, self._names, self._loaded = [], (), usual

    def _group(self, templates: Mapping[str, Tensor]) -> Iterator[_Watched]:
        groups = defaultdict(list)
        for name, template in templates.items():
            groups[template.device, name in self._loaded].append(name)
        for (device, is_known), names in groups.items():
            usual = None
            if is_known:
                known = [self._loaded[name] for name in names]
                usual = device_of(device).upload(
                    torch.tensor(known, dtype=torch.float32, device="cpu")
                )
            yield _Watched(tuple(names), device, usual)


def _peaks(watched: _Watched, gradient_of: Lookup) -> Tensor:
    """Each gradient's largest magnitude. The host reads a sample, and a GPU all in a few calls."""
    is_host = device_of(watched.device).is_host
    tensors = []
    for gradient in map(gradient_of, watched.names):
        if gradient is None or gradient.is_sparse:
            nothing = torch.zeros(1, device=watched.device)
            gradient = nothing if gradient is None else torch.cat([sample_of(gradient), nothing])
        tensors.append(sample_of(gradient) if is_host else gradient)
    return torch.stack(torch._foreach_norm(tensors, math.inf)).float()


class WeightRewrites:
    """Tells whether the script has gone back to other weights since the last step.

    It has if it loaded the optimizer's state or wrote to most of the weights, and a sample shows
    that they have really changed. Loading the present state, or swapping in an average for an
    evaluation and swapping it out again, changes nothing.
    """

    def __init__(self) -> None:
        self._versions: list[tuple[Tensor, int]] = []
        self._sampled: list[Tensor] = []
        self._sample: Tensor
        self._sample_device: torch.device  # which the weights may leave
        self._has_loaded = False
        # What happens after the very first step may well happen after each.
        self._quiet_steps: float | None = None

    def note_step(self, weights: Iterable[Tensor]) -> None:
        """With no weights, nothing counts as going back until the next call."""
        self._versions = [(weight, version_of(weight)) for weight in weights]
        self._has_loaded = False
        if self._versions:
            every = self._versions[:: max(len(self._versions) // PROBED_TENSORS, 1)]
            self._sampled = [weight for weight, _ in every]
            self._sample_device = self._sampled[0].device
            self._sample = self._take_sample()

    def note_load(self) -> None:
        self._has_loaded = True

    def has_gone_back(self) -> bool:
        """It answers once for each step, and waits for a GPU only after a load or a rare write."""
        versions, self._versions = self._versions, []
        if not versions:
            return False
        is_written = 2 * sum(version_of(weight) != then for weight, then in versions) > len(
            versions
        )
        quiet = self._quiet_steps
        self._quiet_steps = 0 if is_written else math.inf if quiet is None else quiet + 1
        if self._has_loaded or (is_written and (quiet or 0) >= HABIT_STEPS):
            return not torch.equal(self._take_sample(), self._sample)
        return False

    def _take_sample(self) -> Tensor:
        device = self._sample_device
        return torch.cat([sample_of(local_part(weight)).to(device) for weight in self._sampled])
