"""Distinguishes a jump of the weights, such as a load, from the small moves of training.

A jump must be neither compressed nor lengthened by the outer step. A clamp in every step, or a
perturbation that is undone, is no jump. Samples show this even for writes through `.data`.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hvd_sparse.torch_private import local_part, version_of

SAMPLES = 64
JUMP = 2  # a move by the script is a jump if it is this many times all other moves of the interval
HIDDEN_JUMP = 16  # the same ratio, for a change in values that the samples have missed
_LARGEST, _TOTAL = SAMPLES, SAMPLES + 1  # the columns after the samples


class Moves:
    """Samples each weight's moves since the last sync. Only the queries wait for the device."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._places: list[tuple[int, int]] = []  # each weight's address and size, for `_views`
        self._views: list[Tensor] = []
        self._spans_devices = False
        # For each weight: its samples, the script's largest move, and the sum of all moves.
        self._rows = torch.zeros(0, SAMPLES + 2, dtype=torch.float32, device="cpu")
        self._marked = self.samples
        self._versions: dict[str, int] = {}
        self._writes: Counter[str] = Counter()  # in how many gaps between steps each was written

    @property
    def samples(self) -> Tensor:
        return self._rows[:, :SAMPLES]

    def look(self, weights: Mapping[str, Tensor], *, by_script: bool) -> None:
        """Records the moves since the last call, as the script's or else as the optimizer's."""
        versions = {name: version_of(weight) for name, weight in weights.items()}
        if by_script:
            self._writes.update(
                n for n in versions if self._versions.get(n, versions[n]) != versions[n]
            )
        self._versions = versions
        parts = [local_part(weight) for weight in weights.values()]
        places = [(part.data_ptr(), part.numel()) for part in parts]
        if places != self._places:
            self._places, self._views = places, list(map(_view_of, parts))
            self._spans_devices = len({part.device for part in parts}) > 1
        if not parts:
            return
        now = self._take_samples()
        if list(weights) != self._names or now.device != self._rows.device:
            earlier = dict(zip(self._names, self._rows.to(now.device), strict=True))
            fresh = zip(weights, torch.nn.functional.pad(now, (0, 2)), strict=True)
            self._rows = torch.stack([earlier.get(name, row) for name, row in fresh])
            self._names = list(weights)
        moves = (now - self.samples).abs_().amax(1)
        self.samples.copy_(now)
        self._rows[:, _TOTAL] += moves
        if by_script:
            self._rows[:, _LARGEST].clamp_(min=moves)

    def start_anew(self, weights: Mapping[str, Tensor]) -> None:
        self._names, self._rows = [], self._rows[:0]
        self._writes.clear()
        self.look(weights, by_script=False)

    def mark(self) -> None:
        """Notes where the weights are, for `are_displaced`."""
        self._marked = self._take_samples()

    def are_displaced(self, trained: Mapping[str, Tensor]) -> bool:
        """Tells whether most of these weights differ from both the last `mark` and `look`."""
        now, displaced = self._take_samples(), []
        marked = self._marked if self._marked.shape == now.shape else self.samples
        for name, own, *earlier in zip(self._names, now, marked, self.samples, strict=False):
            if name in trained:
                rounding = 8 * torch.finfo(trained[name].dtype).eps
                displaced.append(not any(own.allclose(then.to(own), rounding) for then in earlier))
        return 2 * sum(displaced) > len(displaced)

    def are_finite(self) -> bool:
        return bool(self._take_samples().isfinite().all())

    def have_moved(self) -> set[str]:
        totals = zip(self._names, self._rows[:, _TOTAL].tolist(), strict=True)
        return {name for name, total in totals if total != 0} | self._writes.keys()

    def forget_writes(self) -> None:
        """Lets only later writes count as jumps. They are still compared with all moves so far."""
        self._rows[:, _LARGEST] = 0
        self._writes.clear()

    def have_jumped(
        self, weights: Mapping[str, Tensor], change_of: Callable[[str], Tensor]
    ) -> set[str]:
        """Returns the names of the weights that have jumped.

        `change_of` reads a whole weight, so it is called only for one that was written just once.
        """
        found = set()
        sizes = self.samples.abs().amax(1).tolist()
        moves = self._rows[:, _LARGEST:].tolist()
        for name, size, (largest, total) in zip(self._names, sizes, moves, strict=True):
            if name not in weights:
                continue
            rounding = 2 * torch.finfo(weights[name].dtype).eps * size
            is_lone = self._writes[name] == 1 and local_part(weights[name]).numel()
            if largest > JUMP * (total - largest) + rounding or (
                is_lone and change_of(name).abs().max() > HIDDEN_JUMP * total + rounding
            ):
                found.add(name)
        return found

    def _take_samples(self) -> Tensor:
        if not self._views:
            return self.samples[:0]
        views = self._views
        if self._spans_devices:
            views = [view.to(views[0].device) for view in views]
        return torch.stack(views).float()

    def state_dict(self) -> dict[str, Any]:
        rows = zip(self._names, self._rows.tolist(), strict=True)
        return {name: [row, self._writes[name]] for name, row in rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._names, self._versions = list(state), {}
        rows = [row for row, _ in state.values()]
        self._rows = torch.tensor(rows, dtype=torch.float32, device="cpu").view(-1, SAMPLES + 2)
        self._writes = +Counter({name: writes for name, (_, writes) in state.items()})


def _view_of(weight: Tensor) -> Tensor:
    """Returns a view of `SAMPLES` values. A weight that has fewer repeats its first value.

    The stride is odd, so that the samples are not all in one column.
    """
    values = torch.view_as_real(weight.data) if weight.is_complex() else weight.data
    if not values.numel():
        return values.new_zeros(SAMPLES)
    stride = values.numel() // SAMPLES
    return values.as_strided([SAMPLES], [stride - 1 | 1 if stride else 0])
