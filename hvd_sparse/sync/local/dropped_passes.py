"""Tells whether the script might skip the step after a backward pass, and whether it has."""

import math

import torch

from hvd_sparse.devices import Reading, device_of
from hvd_sparse.sync.local.node_weights import NodeWeights
from hvd_sparse.sync.model import Model
from hvd_sparse.sync.parameters import Parameters, sample_of
from hvd_sparse.sync.resuming import held_gradients
from hvd_sparse.sync.script_changes import step_counter
from hvd_sparse.sync.snapshots import has_values
from hvd_sparse.torch_private import foreach_norm

SPIKE = 4.0  # a script might skip a step whose gradient's norm is this many times the usual
SAMPLED_GRADIENTS = 4


class LatestPass:
    """Follows one backward pass, from its end until a step uses it or the script drops it."""

    def __init__(self, parameters: Parameters, weights: NodeWeights, model: Model) -> None:
        self._parameters = parameters
        self._weights = weights
        self._model = model
        self.is_unused = False
        self._steps_before = 0  # steps of all optimizers in the process, when the pass began
        self._sample: Reading | None = None  # a sample of the pass's gradients
        self._usual_norm = 0.0  # 0 until a gradient has been measured

    def note_beginning(self) -> None:
        self._steps_before = step_counter().steps

    def note_end(self, *, may_be_skipped: bool) -> None:
        self.is_unused, self._sample = may_be_skipped, None
        if may_be_skipped and (held := self._gradients()):
            samples = [
                sample_of(g).to(held[0].device) for g in held[:: len(held) // SAMPLED_GRADIENTS | 1]
            ]
            self._sample = device_of(held[0].device).read(torch.cat(samples))
            self._weights.moves.mark()
        if may_be_skipped and not self._usual_norm:
            self.is_suspect()

    def is_suspect(self) -> bool:
        """Tells whether the gradient is not finite or unusually large. It waits for the device."""
        held = self._gradients()
        norms = [norm.to(held[0].device, torch.float32) for norm in (held and foreach_norm(held))]
        own = float(torch.stack(norms).norm()) if norms else 0.0
        norm = self._model.largest_in_node(math.inf if math.isnan(own) else own)
        if norm == math.inf:
            return True
        usual = self._usual_norm or norm
        self._usual_norm = min(norm, 2 * usual)
        return norm > SPIKE * usual

    @property
    def is_zeroed(self) -> bool:
        return not any(map(has_values, self._gradients()))

    @property
    def is_finite(self) -> bool:
        return self._sample is None or bool(self._sample.value().isfinite().all())

    def drop(self) -> bool:
        """Forgets a pass that no step will use. Tells whether that counts as a skipped step.

        It does not if another optimizer had its turn, or if the script has perturbed the weights
        for a second pass, as SAM does.
        """
        is_unused, self.is_unused = self.is_unused, False
        if not is_unused:
            return False
        moves, active = self._weights.moves, self._parameters.active()
        if not self.is_finite:
            return moves.are_finite()  # if not, the gradient was used to perturb the weights
        return step_counter().steps == self._steps_before and not moves.are_displaced(active)

    def _gradients(self) -> list[torch.Tensor]:
        return [gradient for gradient in held_gradients(self._parameters) if gradient.numel()]
