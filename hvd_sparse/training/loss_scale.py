"""Finds the `GradScaler` that has scaled a backward pass, so that the residuals can follow it.

Residuals join the next gradient before the script unscales it, so they must be at its scale. A
scaler leaves no mark on the gradients, and a new one shows itself only at `step()`, which is too
late. So we wrap `GradScaler.scale`, only to note which scaler was used last.
"""

import functools
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from hvd_sparse.devices import device_of

_clock = itertools.count()
_last_uses: weakref.WeakKeyDictionary[GradScaler, int] = weakref.WeakKeyDictionary()
_latest: Callable[[], GradScaler | None] = lambda: None  # noqa: E731


@functools.cache
def _watch_scalers() -> None:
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
