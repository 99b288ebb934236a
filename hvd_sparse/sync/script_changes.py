"""Notices what a script does to gradients and weights, so that the residuals can follow it.

A residual is a part of a gradient that will arrive later. If the script clips that gradient, drops
it, undoes its step or changes the loss scale, the part that is still to come must change too.
"""

import functools
import inspect
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import register_optimizer_step_post_hook

from hvd_sparse.devices import Reading, device_of
from hvd_sparse.sync.parameters import SAMPLED_VALUES, sample_of
from hvd_sparse.torch_private import (
    after_backward,
    backward_pass_number,
    foreach_norm,
    has_unscaled_any,
    local_part,
    overflow_flags,
    scale_tensor,
    tree_leaves,
    values_of,
    version_of,
)

UNUSUAL = 0.5  # the residual is scaled if an edit's factor is below this share of the usual one
DRIFT = 1.25  # the most that the usual factor moves in a step, so that it tracks a median
HABIT_STEPS = 16  # rewrites that come more often are taken for clamping or averaging, not a load
SAMPLED_WEIGHTS = 4
Names = tuple[str, ...]
Lookup = Callable[[str], Tensor | None]


@dataclass
class _Watched:
    """A group of watched gradients on one device. Each tensor has an entry for each of them."""

    names: Names
    device: torch.device
    usual: Tensor | None  # the usual factors, or None until a step has shown them
    sizes: Tensor | None = None  # magnitudes as reduced, kept until `factors` compares them
    may_differ_from_one: bool = False  # false while all of `usual` is known to be 1


class GradientEdits:
    """Measures by what factor the script changes each of one optimizer's reduced gradients.

    A factor that is the same in every step, as in steady clipping or a division by the batch size,
    will also be applied to the residual when a later step sends it. So the residual is scaled only
    when a factor falls far below the usual one.
    """

    def __init__(self) -> None:
        self._watched: list[_Watched] = []
        self._names: Names = ()
        self._loaded: Mapping[str, float] = {}

    def note_result(self, templates: Mapping[str, Tensor], gradient_of: Lookup | None) -> None:
        """Records the reduced gradients' magnitudes, for the parameters that have residuals.

        Pass None for `gradient_of` if the script will have no chance to change the gradients.
        """
        if templates and (names := tuple(templates)) != self._names:
            self.load_state_dict(self.state_dict())
            self._names, self._watched = names, list(self._group(templates))
        for watched in self._watched:
            watched.sizes = _sizes(watched, gradient_of) if templates and gradient_of else None
            is_known = watched.usual is not None and not watched.may_differ_from_one
            if templates and gradient_of is None and not is_known:  # the factors are all one
                ones = torch.ones(len(watched.names), dtype=torch.float32, device=watched.device)
                usual = ones if watched.usual is None else watched.usual
                watched.usual = ones.clamp(usual / DRIFT, usual * DRIFT)

    def factors(
        self, gradient_of: Lookup, unscaled_by: Tensor | None
    ) -> list[tuple[Tensor, Names]]:
        """Returns the factors by which to scale the residuals, each group with its names.

        Call it just before the optimizer reads the gradients. `unscaled_by` is the loss scale that
        a `GradScaler` has divided them by, which does not count as an edit.
        """
        found = []
        for watched in self._watched:
            before, watched.sizes = watched.sizes, None
            if before is None:
                continue
            after = _sizes(watched, gradient_of)
            if device_of(watched.device).is_host:
                edits = _compare_samples(before, after, map(gradient_of, watched.names))
            else:
                edits = after / before
            if unscaled_by is not None:
                edits *= unscaled_by if unscaled_by.is_cpu else unscaled_by.to(watched.device)
            if watched.usual is None:
                watched.usual = edits.where((edits > 0) & edits.isfinite(), 1.0)
            ratios = edits.div_(watched.usual).nan_to_num_(1.0)
            watched.usual *= ratios.clamp(1 / DRIFT, DRIFT).masked_fill_(ratios == 0, 1.0)
            watched.may_differ_from_one = True
            are_usual = ratios >= UNUSUAL
            if device_of(watched.device).is_async or not all(are_usual.tolist()):
                found.append((ratios.masked_fill_(are_usual, 1.0), watched.names))
        return found

    def state_dict(self) -> dict[str, float]:
        """Returns the usual factors, by the parameter's name."""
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
            differs = is_known and any(self._loaded[name] != 1 for name in names)
            yield _Watched(tuple(names), device, usual, may_differ_from_one=differs)


def _sizes(watched: _Watched, gradient_of: Lookup) -> Tensor:
    """Returns each gradient's magnitudes: a row of samples on the host, and on a GPU the largest.

    A GPU reads all its gradients in a few calls, where a sample would take a call for each.
    """
    tensors = []
    for gradient in map(gradient_of, watched.names):
        if gradient is None:
            gradient = torch.zeros(1, device=watched.device)
        tensors.append(gradient.to_dense() if gradient.is_sparse else gradient)
    if not device_of(watched.device).is_host:
        return torch.stack(foreach_norm(tensors, math.inf)).float()
    return torch.stack([tensor.take(_places(tensor.numel())) for tensor in tensors]).float().abs_()


@functools.lru_cache(maxsize=1024)
def _places(count: int) -> Tensor:
    """Returns the indices to sample. The stride is odd, so that they are not all in one column."""
    return torch.arange(SAMPLED_VALUES, device="cpu") * (count // SAMPLED_VALUES | 1) % count


def _compare_samples(before: Tensor, after: Tensor, gradients: Iterable[Tensor | None]) -> Tensor:
    """Returns the factor by which each row's largest sample has changed, ignoring masked ones."""
    edits = after.amax(1) / before.where(after > 0, 0.0).amax(1)
    have_vanished = (edits.isnan() & (before.amax(1) > 0)).tolist()
    for index, (has_vanished, gradient) in enumerate(zip(have_vanished, gradients, strict=True)):
        if has_vanished and (gradient is None or not values_of(gradient).any()):
            edits[index] = 0
    # Samples can miss every nonzero value, as in an embedding. Then use the other tensors' median.
    return edits.where(~edits.isnan(), edits.nanmedian())


class WeightRewrites:
    """Detects that the script has gone back to other weights, such as a checkpoint's.

    It has if, since the last step, it loaded the optimizer's state or wrote to most of the weights,
    and a sample shows that they have really changed. Loading the present state, or swapping in an
    average for an evaluation and swapping it out again, does not count.
    """

    def __init__(self) -> None:
        self._changed_last_time: Reading | None = None
        self._versions: list[tuple[Tensor, int]] = []
        self._sampled: list[Tensor] = []
        self._sample: Tensor
        self._sample_device: torch.device  # remembered, since the script may move the weights
        self._has_loaded = False
        # Steps since the script last rewrote the weights. It starts as None, not infinity: a
        # rewrite after the very first step may well be one that follows every step.
        self._quiet_steps: float | None = None

    def note_step(self, weights: Iterable[Tensor]) -> None:
        """Records the weights after a step. With none, detection is off until the next call."""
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
        """Tells whether the script has gone back. Only the first call after a step can say so.

        It waits for a GPU only after a load or a rare write. A rank may miss a write, such as a
        broadcast, until the next agreement tells it. A flush has no agreement, so there the sample
        alone decides, unless the sample had also changed one step earlier.
        """
        versions, self._versions = self._versions, []
        if not versions:
            return False
        written = sum(version_of(weight) != then for weight, then in versions)
        is_written = 2 * written > len(versions)
        quiet = self._quiet_steps
        self._quiet_steps = 0 if is_written else math.inf if quiet is None else quiet + 1
        is_suspect = self._has_loaded or (is_written and (quiet or 0) >= HABIT_STEPS)
        if before_flush and self._changed_last_time is not None:
            is_suspect |= not self._changed_last_time.value()
        if not (is_suspect or may_flush):
            return False
        self._changed_last_time = changed = self._compare()
        return is_suspect and bool(changed.value())

    def has_loaded_others(self) -> bool:
        """Tells whether the script has loaded the optimizer's state, and the weights changed.

        A save asks only this, since the script may have swapped in averaged weights to save them.
        """
        return bool(self._versions and self._has_loaded and self._compare().value())

    def _compare(self) -> Reading:
        now, device = self._take_sample(), device_of(self._sample_device)
        if now.shape != self._sample.shape:  # resizing a weight is not going back
            return device.read(now.new_zeros((), dtype=torch.bool))
        return device.read((now != self._sample).any())

    def _take_sample(self) -> Tensor:
        device = self._sample_device
        return torch.cat([sample_of(local_part(weight)).to(device) for weight in self._sampled])


class _StepCounter:
    """Counts the steps of all optimizers in this process."""

    def __init__(self) -> None:
        self.steps = 0
        register_optimizer_step_post_hook(torch.compiler.disable(self._count))

    def _count(self, *_: object) -> None:
        self.steps += 1


step_counter = functools.cache(_StepCounter)


class _ScalerWatch:
    """Wraps `GradScaler.scale`, to note which backward passes start from a scaled loss.

    A scaler leaves no mark on the gradients, and a new one shows itself only at `step()`. That is
    too late, since the residuals are added to a gradient while it is still scaled.
    """

    def __init__(self) -> None:
        self.clock = itertools.count()
        self.last_uses: weakref.WeakKeyDictionary[GradScaler, int] = weakref.WeakKeyDictionary()
        self._passes: dict[int, list[GradScaler]] = {}  # the running passes' scalers, by pass
        plain = GradScaler.scale

        @functools.wraps(plain)
        def scale(scaler: GradScaler, outputs: Any) -> Any:
            scaled = plain(scaler, outputs)
            if scaler.is_enabled() and not torch.compiler.is_compiling():
                self.last_uses[scaler] = next(self.clock)
                for leaf in tree_leaves(scaled):
                    if isinstance(leaf, Tensor) and leaf.requires_grad:
                        leaf.register_hook(lambda _: self._note_pass(scaler))
            return scaled

        GradScaler.scale = scale  # type: ignore[assignment, method-assign]

    def in_this_pass(self) -> list[GradScaler]:
        """Returns the scalers of the running backward pass, or of a pass that encloses it.

        Reentrant activation checkpointing runs a pass of its own within the one that was scaled.
        """
        own, passes = backward_pass_number(), dict(self._passes)
        return passes.get(max((number for number in passes if number <= own), default=-1), [])

    def forget_passes(self, scaler: GradScaler) -> None:
        """Forgets this scaler's passes at its step, since one that raised is still listed."""
        for number, scalers in dict(self._passes).items():
            if scaler in scalers:
                self._passes.pop(number, None)

    def _note_pass(self, scaler: GradScaler) -> None:
        number = backward_pass_number()
        self._passes.setdefault(number, []).append(scaler)

        def forget() -> None:
            self._passes.pop(number, None)

        after_backward(forget)


_scaler_watch = functools.cache(_ScalerWatch)


class LossScale:
    """Tracks the loss scale of one set of residuals, so that they can follow a `GradScaler`."""

    def __init__(self) -> None:
        self._watch = _scaler_watch()
        self.scaler: GradScaler | None = None  # of the latest backward pass
        self.held: Tensor | None = None  # the residuals' scale, once a step or a load has shown it
        # Whether this step's backward pass showed a scaler, or None before that pass.
        self._was_seen: bool | None = None
        # Whether the last step had a scaler that no backward pass showed. The loss may be scaled in
        # a pass that we do not see, such as autograd.grad()'s or a pipeline's last stage's.
        self._is_scaled_unseen = False
        self._stepped_at = next(self._watch.clock)

    def begin_pass(self) -> Tensor | None:
        """Returns the factor that brings the residuals to this pass's scale, if there is one."""
        seen = self._watch.in_this_pass()
        self._was_seen = bool(seen)
        if seen:
            self.scaler = self.scaler if self.scaler in seen else seen[-1]
        else:
            self.scaler = calling_scaler() or (self._guess() if self._is_scaled_unseen else None)
        return self._move_to(self.scaler)

    def catch_up(self) -> Tensor | None:
        """Does as `begin_pass` between steps, assuming that the scaler stays the same."""
        return None if self.scaler is None else self._move_to(self.scaler)

    def note_step(self, optimizers: Iterable[object]) -> None:
        """Records which scaler the gradients really had. Call it within the optimizers' step."""
        was_seen, self._was_seen = self._was_seen, None
        scaler = calling_scaler() or (self.scaler if was_seen else self._unscaler_of(optimizers))
        if scaler is None and was_seen is None:
            return  # a step that only creates the optimizer's state
        if scaler is not self.scaler or self.held is None:
            self.scaler, self.held = scaler, _scale_of(scaler)
        if scaler is not None:
            self._watch.forget_passes(scaler)
        self._is_scaled_unseen = scaler is not None and not was_seen
        self._stepped_at = next(self._watch.clock)

    def state_dict(self) -> dict[str, Any] | None:
        if self.held is None:
            return None
        return {"scale": float(self.held), "is_unseen": self._is_scaled_unseen}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        self.held = None
        if state is not None:
            self.held = torch.tensor(state["scale"], dtype=torch.float32, device="cpu")
            self._is_scaled_unseen = state["is_unseen"]

    def _guess(self) -> GradScaler | None:
        """Returns the last step's scaler if it is still in use, or else any used since."""
        uses = self._watch.last_uses
        # A subclass with a `scale` of its own is never seen, and counts as always in use.
        if self.scaler is not None and uses.get(self.scaler, math.inf) > self._stepped_at:
            return self.scaler
        recent = {scaler: use for scaler, use in uses.copy().items() if use > self._stepped_at}
        return max(recent, key=recent.__getitem__, default=None)

    def _unscaler_of(self, optimizers: Iterable[object]) -> GradScaler | None:
        """Finds the scaler of a script that calls `unscale_` and then the optimizer's `step()`."""
        own = set(map(id, optimizers))
        scalers = self._watch.last_uses.copy()
        return next((s for s in scalers if has_unscaled_any(s, own)), None)

    def _move_to(self, scaler: GradScaler | None) -> Tensor | None:
        if (before := self.held) is None:
            return None
        self.held = _scale_of(scaler)
        factor = self.held / before
        return (
            None if device_of(factor.device).is_host and factor.view(1).tolist() == [1] else factor
        )


def _scale_of(scaler: GradScaler | None) -> Tensor:
    """Returns the loss scale, or 1. A GPU's scale stays there, since reading it would wait."""
    scale = None if scaler is None else scale_tensor(scaler)
    if scale is not None and device_of(scale.device).is_async:
        return scale.clone()
    return torch.tensor(scaler.get_scale() if scaler else 1, dtype=torch.float32, device="cpu")


def calling_scaler() -> GradScaler | None:
    """Returns the enabled scaler whose `step` is on the call stack, if any."""
    return _scaler_call().get("self")


def is_scaler_skipping() -> bool:
    """Tells whether the calling scaler will skip this step. It unscales first, as that would."""
    if not (call := _scaler_call()):
        return False
    scaler, optimizer = call["self"], call["optimizer"]
    if not overflow_flags(scaler, optimizer):
        scaler.unscale_(optimizer)
    return any(found.item() for found in overflow_flags(scaler, optimizer))


def _scaler_call() -> dict[str, Any]:
    """Returns the local variables of an enabled scaler's `step` on the call stack, or nothing."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame.f_code is not GradScaler.step.__code__:
        frame = frame.f_back
    return frame.f_locals if frame is not None and frame.f_locals["self"].is_enabled() else {}
