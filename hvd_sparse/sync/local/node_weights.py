"""Reads and overwrites this node's own weights for a sync."""

import inspect
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from hvd_sparse.sync.local.moves import Moves
from hvd_sparse.sync.local.optimizer_copies import OptimizerCopies
from hvd_sparse.sync.model import Model
from hvd_sparse.sync.momentum import family_of
from hvd_sparse.sync.parameters import Parameters
from hvd_sparse.torch_private import local_part, version_of

MOST_UNDONE_SYNCS = 3


class NodeWeights:
    """Holds all parameters of the replica, frozen ones too, and the optimizer's copies of them."""

    def __init__(self, parameters: Parameters, model: Model) -> None:
        self._parameters = parameters
        self._model = model
        self.all: dict[str, Tensor] = {}
        self.moves = Moves()
        self.copies = OptimizerCopies([o for o in parameters.wrappers if not _keeps_no_copy(o)])
        self._versions: dict[str, int] = {}  # each weight's version counter at the last sync
        # To detect an optimizer that undoes syncs: samples of the weights as the interval began,
        # and of the part of the last sync's change that came from the other nodes.
        self._first_samples: Tensor | None = None
        self._news: Tensor | None = None
        self._undone_syncs = 0
        self.refresh()

    def refresh(self) -> None:
        """Reads the parameters again, since a script may replace or add one at any time."""
        self.all = self._model.weights(self._parameters)

    def among(self, names: Collection[str]) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.all.items() if name in names}

    def values(self, names: Collection[str]) -> dict[str, Tensor]:
        """Returns this rank's parts, or where the optimizer has them, its master weights."""
        weights = self.among(names)
        return {n: local_part(w).data for n, w in weights.items()} | self.copies.masters(weights)

    def trained(self, followed: Collection[str]) -> list[str]:
        """Returns the names of the weights that the optimizers may move.

        That includes a frozen one that keeps a gradient of zeros, since momentum still moves it.
        """
        self.refresh()
        active = self._parameters.active()
        return [
            name
            for name, weight in self.all.items()
            if name in active
            or weight.requires_grad
            or (name in followed and weight.grad is not None)
        ]

    def derived_buffers(self) -> dict[str, Tensor]:
        """Returns the buffers that may be computed from the weights, to judge by their shapes."""
        shapes = {weight.shape for weight in self.all.values()}
        return {
            name: held
            for name, held in self._model.buffers().items()
            if held.is_floating_point() and held.shape in shapes and ".running_" not in f".{name}"
        }

    def were_written(self, names: Collection[str]) -> bool:
        return any(self._versions.get(name) != version_of(self.all[name]) for name in names)

    def overwrite(self, values: Mapping[str, Tensor]) -> None:
        """Gives the weights these values, and moves the optimizer's copies by the same amount."""
        weights, local_samples = self.among(values), self.moves.samples.clone()
        masters, copies = self.copies.masters(weights), self.copies.by_name(weights)
        for name, weight in weights.items():
            own, master = local_part(weight).data, masters.get(name)
            if own.shape != values[name].shape:
                continue  # it has been resized since, which the next sync will see
            for copy in copies.get(name, ()):
                if master is None or not copy.is_set_to(master):
                    copy.add_((values[name] - (own if master is None else master)).to(copy.device))
            for target in (own,) if master is None else (own, master):
                target.copy_(values[name])
        self.start_anew(values)
        self._note_news(local_samples)
        self._model.parameters_were_replaced()

    def start_anew(self, followed: Collection[str]) -> None:
        self.moves.start_anew(self.among(followed))
        self._versions = {name: version_of(weight) for name, weight in self.all.items()}

    def note_update(self, followed: Collection[str]) -> None:
        """Records an optimizer's step. It raises if the optimizer keeps undoing the syncs."""
        news, self._news = self._news, None
        before = None if news is None else self.moves.samples.clone()
        self.moves.look(self.among(followed), by_script=False)
        if (
            news is None
            or before is None
            or not news.shape == before.shape == self.moves.samples.shape
        ):
            return
        undone = ((before - self.moves.samples) * news).sum() / news.square().sum()
        self._undone_syncs = (self._undone_syncs + 1) * bool(abs(undone - 1) < 0.2)
        if self._undone_syncs >= MOST_UNDONE_SYNCS:
            name = self._parameters.wrappers[0].__class__.__name__
            raise ValueError(
                f"{name}.step() undoes every sync of local_steps, so it must compute the weights"
                " from something else that it keeps. Have it keep its copy of each weight as a"
                " tensor of the same shape in its state, or leave local_steps out."
            )

    def _note_news(self, local_samples: Tensor) -> None:
        """Keeps the part of a sync's correction that this node's own moves do not explain."""
        if all(map(_keeps_no_copy, self._parameters.wrappers)):
            return
        first, self._first_samples = self._first_samples, self.moves.samples.clone()
        if first is not None and first.shape == local_samples.shape == self._first_samples.shape:
            own, correction = local_samples - first, self._first_samples - local_samples
            news = correction - own * (correction * own).sum() / own.square().sum()
            self._news = news if news.norm() > 0.3 * correction.norm() else None


def _keeps_no_copy(optimizer: torch.optim.Optimizer) -> bool:
    """Recognizes torch's own SGD, Adams and Muon, which need no search for copies of weights."""
    module = str(inspect.unwrap(optimizer.__class__.step).__module__)
    return module.startswith("torch.optim.") and family_of(optimizer) is not None
