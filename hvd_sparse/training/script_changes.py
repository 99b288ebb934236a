"""Notices what a script does to gradients and weights, so that the residuals can follow it.

A residual is a part of a gradient that will arrive later. If the script clips that gradient, drops
it, undoes its step or changes the loss scale, the part that is still to come must change too.
"""

import functools
import itertools
import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from hvd_sparse.devices import Reading, device_of
from hvd_sparse.training.parameters import local_part, sample_of, version_of

UNUSUAL = 0.5  # of the usual factor, below which the residual follows
DRIFT = 1.25  # the most that the usual factor moves in a step, so that it tracks a median
HABIT_STEPS = 16  # a script that rewrites its weights this often clamps or averages them
SAMPLED_WEIGHTS = 4
Names = tuple[str, ...]
Lookup = Callable[[str], Tensor | None]

_clock = itertools.count()
_last_uses: weakref.WeakKeyDictionary[GradScaler, int] = weakref.WeakKeyDictionary()
_latest: Callable[[], GradScaler | None] = lambda: None  # noqa: E731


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
        self._changed_last_time: Reading | None = None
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
            every = self._versions[:: max(len(self._versions) // SAMPLED_WEIGHTS, 1)]
            self._sampled = [weight for weight, _ in every]
            self._sample_device = self._sampled[0].device
            self._sample = self._take_sample()

    def note_load(self) -> None:
        self._has_loaded = True

    def has_gone_back(self, *, before_flush: bool = False, may_flush: bool = False) -> bool:
        """It answers once for each step, and waits for a GPU only after a load or a rare write.

        A rank may miss a write, such as a broadcast, until the next agreement tells it. A flush has
        no agreement, so there the sample alone decides, unless it had changed a step earlier too.
        """
        versions, self._versions = self._versions, []
        if not versions:
            return False
        is_written = 2 * sum(version_of(weight) != then for weight, then in versions) > len(
            versions
        )
        quiet = self._quiet_steps
        self._quiet_steps = 0 if is_written else math.inf if quiet is None else quiet + 1
        is_suspect = self._has_loaded or (is_written and (quiet or 0) >= HABIT_STEPS)
        if before_flush and self._changed_last_time is not None:
            is_suspect |= not self._changed_last_time.value()
        if not (is_suspect or may_flush):
            return False
        changed = device_of(self._sample_device).read((self._take_sample() != self._sample).any())
        self._changed_last_time = changed
        return is_suspect and bool(changed.value())

    def _take_sample(self) -> Tensor:
        device = self._sample_device
        return torch.cat([sample_of(local_part(weight)).to(device) for weight in self._sampled])


@functools.cache
def _watch_scalers() -> None:
    """Wraps `GradScaler.scale`, only to note which scaler was used last.

    A scaler leaves no mark on the gradients, and a new one shows itself only at `step()`. That is
    too late, since the residuals join a gradient while it is still scaled.
    """
    plain = GradScaler.scale

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def note_use(scaler: GradScaler) -> None:
        global _latest
        if scaler.is_enabled():
            _last_uses[scaler], _latest = next(_clock), weakref.ref(scaler)

    @functools.wraps(plain)
    def scale(self: GradScaler, outputs: Any) -> Any:
        note_use(self)
        return plain(self, outputs)

    GradScaler.scale = scale  # type: ignore[method-assign]


class LossScale:
    """Knows the loss scale at which one set of residuals is held."""

    def __init__(self) -> None:
        _watch_scalers()
        self.scaler: GradScaler | None = None  # of the latest backward pass
        self.held: Tensor | None = None  # None until a step or a save has told
        self._was_unscaled = False  # so a scaler that turns up may be another model's
        self._stepped_at = next(_clock)

    def begin_pass(self) -> Tensor | None:
        """Returns the factor that brings the residuals to this pass's scale, if there is one."""
        # A subclass with a `scale` of its own is never seen, and counts as always in use.
        if self.scaler is None or _last_uses.get(self.scaler, math.inf) < self._stepped_at:
            latest = None if self._was_unscaled else _latest()
            is_in_use = latest is not None and _last_uses[latest] > self._stepped_at
            self.scaler = latest if is_in_use else None
        return None if self._was_unscaled else self._move_to(self.scaler)

    def catch_up(self) -> Tensor | None:
        """Does the same between two steps, for the scale that the next pass is likely to have."""
        return None if self.scaler is None else self._move_to(self.scaler)

    def note_step(self, optimizers: Iterable[object]) -> None:
        """Call it within a step of these, which shows what scaler the gradients really had."""
        unscaled = self.scaler._per_optimizer_states if self.scaler else {}
        scaler = self.scaler if any(id(o) in unscaled for o in optimizers) else calling_scaler()
        if scaler is not self.scaler or self.held is None:
            self.scaler, self.held = scaler, _scale_of(scaler)
        self._was_unscaled = scaler is None
        self._stepped_at = next(_clock)

    def state_dict(self) -> float | None:
        return None if self.held is None else float(self.held)

    def load_state_dict(self, held: float | None) -> None:
        self.held = None if held is None else torch.tensor(held, dtype=torch.float32, device="cpu")
        self._was_unscaled = False

    def _move_to(self, scaler: GradScaler | None) -> Tensor | None:
        if (before := self.held) is None:
            return None
        self.held = _scale_of(scaler)
        return self.held / before


def _scale_of(scaler: GradScaler | None) -> Tensor:
    """A GPU's scale stays there, since reading it would wait for the device."""
    if (
        scaler is not None
        and scaler._scale is not None
        and device_of(scaler._scale.device).is_async
    ):
        return scaler._scale.clone()
    return torch.tensor(scaler.get_scale() if scaler else 1, dtype=torch.float32, device="cpu")


def calling_scaler() -> GradScaler | None:
    """The enabled scaler from whose `step` we were called, if any."""
    return _scaler_call().get("self")


def is_scaler_skipping() -> bool:
    """Whether the calling scaler will skip this step. It unscales, as the scaler would do next."""
    if not (call := _scaler_call()):
        return False
    scaler, optimizer = call["self"], call["optimizer"]
    state = scaler._per_optimizer_states[id(optimizer)]
    if not state["found_inf_per_device"]:
        scaler.unscale_(optimizer)
    return any(found.item() for found in state["found_inf_per_device"].values())


def _scaler_call() -> dict[str, Any]:
    """The variables of an enabled scaler's `step`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not GradScaler.step.__code__:
        frame = frame.f_back
    return frame.f_locals if frame is not None and frame.f_locals["self"].is_enabled() else {}
