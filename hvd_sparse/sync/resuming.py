"""Checks that loaded error-feedback state was saved at the same step as the optimizer's state."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from numbers import Real
from typing import Any

from torch import Tensor

from hvd_sparse.sync.parameters import Parameters, parameters_of
from hvd_sparse.torch_private import local_part, values_of


def count_steps_by_name(parameters: Parameters) -> dict[str, int]:
    """Returns each parameter's number of steps, where its optimizer keeps one."""
    counts = {}
    for optimizer in parameters.optimizers:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                state = optimizer.state.get(weight)
                count = state.get("step", group.get("step")) if isinstance(state, dict) else None
                if isinstance(count, Tensor) and count.numel() == 1:
                    count = local_part(count).item()
                if isinstance(count, Real):
                    counts[id(weight)] = int(float(count))
    return {name: counts[id(p)] for name, p in parameters.all().items() if id(p) in counts}


def held_gradients(parameters: Parameters) -> list[Tensor]:
    """Returns this rank's part of every `.grad` that a step of the optimizers would apply."""
    weights = (weight for wrapper in parameters.wrappers for weight in parameters_of(wrapper))
    gradients = (local_part(weight.grad) for weight in weights if weight.grad is not None)
    return [values_of(held) if held.is_sparse else held for held in gradients]


@dataclass
class StepCounts:
    """Relates the optimizers' own counts of their steps to ours."""

    dummy: int = 0  # steps that only created an optimizer's state
    # The optimizers' counts when the loaded state was saved, kept until `fit_the_saved` checks
    # them.
    saved: dict[str, int] = field(default_factory=dict)

    def real_steps(self, parameters: Parameters) -> int | None:
        counted = parameters.count_steps()
        return None if counted is None else max(counted - self.dummy, 0)

    def fit_the_saved(self, parameters: Parameters) -> bool:
        """Tells whether the loaded state was saved at the optimizer's step, and warns if not.

        Call it just before that state is first used, and not as it loads: a script may load, or
        broadcast, the optimizer's state afterwards.
        """
        saved, self.saved = self.saved, {}
        for name, count in count_steps_by_name(parameters).items():
            # A fresh optimizer may count one step, which Horovod or torch took to create its state.
            if count > 1 and saved.get(name, count) != count:
                warnings.warn(
                    f"load_feedback() loaded feedback that was saved at the optimizer's step"
                    f" {saved[name]}, but the optimizer is at step {count}, so training goes on"
                    " without it. A job may have been killed between the two saves: use a new"
                    " folder for each checkpoint.",
                    stacklevel=1,
                )
                return False
        return True

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dummy, self.saved = state["dummy"], state["saved"]
