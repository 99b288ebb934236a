"""Merges a sync's result into weights that have gone on being used, with `staleness=1`.

A node goes on from its own weights while the sync is in flight. Before its next update, it moves
each weight by what the sync has changed: the new global parameter, minus the weight as it was at
the launch. That keeps what the script has written meanwhile. Streaming DiLoCo (Douillard et al.,
2025) overlaps its syncs in a similar way.
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from hvd_sparse.sync.local.node_weights import NodeWeights


class Departures:
    """Holds a copy of this node's weights, from the launch of a sync until its result is merged."""

    def __init__(self, weights: NodeWeights) -> None:
        self._weights = weights
        self.values: dict[str, Tensor] = {}

    def note(self, global_parameters: Mapping[str, Tensor], names: Collection[str]) -> None:
        """Copies these weights, in the types of their global parameters."""
        for name, value in self._weights.values(names).items():
            self.values[name] = value.to(global_parameters[name].dtype, copy=True)

    def merge(self, global_parameters: Mapping[str, Tensor]) -> set[str]:
        """Moves the weights by the sync's change. Returns those left alone because they jumped."""
        weights, departed, self.values = self._weights, self.values, {}
        weights.moves.look(followed := weights.among(global_parameters), by_script=True)
        changes = {
            name: torch.sub(value.to(departed[name]), departed[name], out=departed[name])
            for name, value in weights.values(departed.keys() & followed.keys()).items()
            if value.shape == departed[name].shape == global_parameters[name].shape
        }
        jumped = weights.moves.have_jumped(weights.among(changes), changes.__getitem__)
        merged = {
            name: change.to(global_parameters[name]).add_(global_parameters[name])
            for name, change in changes.items()
            if name not in jumped
        }
        weights.overwrite(merged)
        weights.start_anew(global_parameters)
        return jumped
