"""Checks the options that both front ends take, and derives the reducer's settings from them."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from torch import Tensor
from torch.optim import LBFGS

from hvd_sparse.codecs import Spec, recipes
from hvd_sparse.reducer.config import Config, carried_momentum
from hvd_sparse.reducer.rules import Rules
from hvd_sparse.sync.momentum import Momentum, family_of, has_momentum
from hvd_sparse.sync.parameters import Parameters
from hvd_sparse.sync.script_state import ScriptState
from hvd_sparse.transport.membership import Membership


@dataclass(frozen=True)
class Options:
    """The options that a script has passed. `config` holds those that concern the reducer."""

    config: Config
    momentum: str = "auto"
    staleness: int = 0
    local_steps: int = 1
    script_state: ScriptState = dataclasses.field(default_factory=ScriptState)
    membership: Membership | None = None  # set only if the script passed `lighthouse=`

    def __post_init__(self) -> None:
        rules = self.config.rules
        if self.staleness and rules.compressor is not None:
            raise ValueError(
                f"staleness=1 needs a spec, and {rules} is one of Horovod's compressors. Pass"
                ' compression="none" or "fp16" instead.'
            )
        if self.local_steps > 1 and (obstacle := self._obstacle_to_local_steps()):
            raise ValueError(f"local_steps does not work with {obstacle}.")

    def with_rules(self, rules: Rules) -> "Options":
        return dataclasses.replace(self, config=dataclasses.replace(self.config, rules=rules))

    def for_optimizers(self, parameters: Parameters) -> "Options":
        """Returns the options with these optimizers' recipes, or raises if they cannot work."""
        optimizers = parameters.optimizers
        if any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
            if self.staleness:
                raise ValueError(
                    "LBFGS needs the gradient of the point that it tries. Use staleness=0."
                )
            if self.local_steps > 1:
                raise ValueError("A sync would invalidate LBFGS's history. Leave local_steps out.")
        families = {family_of(optimizer) for optimizer in optimizers}
        family = families.pop() if len(families) == 1 else None
        looks_ahead = self._looks_ahead and any(map(has_momentum, optimizers))
        config = dataclasses.replace(
            self.config,
            recipe_for=functools.partial(recipes.recipe_for, family=family),
            least_warmup_steps=recipes.STALE_WARMUP_STEPS if looks_ahead else 0,
        )
        return dataclasses.replace(self, config=config)

    def recipe_for(self, spec: Spec) -> recipes.Recipe:
        """Returns how the optimizer should treat a parameter that has this method."""
        if self.momentum == "keep":
            return recipes.Recipe()
        if self.local_steps > 1:
            return recipes.local_recipe(self.local_steps)
        return self.config.recipe_for(spec)

    def apply_to(self, momentum: Momentum, compressed: Iterable[tuple[Tensor, Spec]]) -> None:
        """Gives an optimizer's momentum the recipes of its parameters' methods."""
        cause = "staleness=1" if self.staleness else self.config.rules.label
        if self.local_steps > 1:
            cause = f"local_steps={self.local_steps}"
        is_auto = self.momentum == "auto"
        steps_ahead = recipes.STALE_STEPS_AHEAD if self._looks_ahead else 0
        momentum.follow(compressed if is_auto else (), self.recipe_for, steps_ahead, cause)

    @property
    def _looks_ahead(self) -> bool:
        """Whether to use the look-ahead recipe for late gradients. Local steps have none."""
        return bool(self.staleness) and self.momentum == "auto" and self.local_steps == 1

    def _obstacle_to_local_steps(self) -> str:
        config = self.config
        if config.op != "Average":
            return f"op={config.op}, since no step sees all gradients. Use Average, and scale lr"
        if config.rules.compressor is not None:
            return f'{config.rules}, one of Horovod\'s compressors. Pass a spec such as "balanced"'
        for spec in (*config.specs, *(auto.ceiling for auto in config.autos)):
            if carried_momentum(spec) or spec.rescale:
                return f"{spec}, whose momentum or rescaling is for gradients. Use a preset"
        return ""


def make_options(
    parameters: Parameters,
    rules: Rules,
    *,
    momentum: str = "auto",
    staleness: int = 0,
    local_steps: int = 1,
    **settings: Any,
) -> Options:
    """Checks a script's keywords against its optimizers. `settings` are fields of `Config`."""
    _check_values(momentum, staleness, local_steps)
    staleness, local_steps = int(staleness), int(local_steps)
    config = Config(
        rules,
        applies_recipes=momentum == "auto",
        defers_results=bool(staleness),
        labels={"momentum": momentum, "staleness": staleness, "local_steps": local_steps},
        **settings,
    )
    return Options(config, momentum, staleness, local_steps).for_optimizers(parameters)


def _check_values(momentum: object, staleness: Any, local_steps: Any) -> None:
    if momentum not in ("auto", "keep"):
        raise ValueError(
            f'momentum must be "auto" or "keep", not {momentum!r}. A number belongs to the'
            " optimizer's own constructor."
        )
    if not isinstance(staleness, Integral) or int(staleness) not in (0, 1):
        raise ValueError(f"staleness must be 0 or 1, not {staleness!r}.")
    if not isinstance(local_steps, Integral) or int(local_steps) < 1:
        raise ValueError(
            "local_steps is the number of steps between two syncs, so it must be a whole"
            f" number, 1 or more, not {local_steps!r}."
        )
