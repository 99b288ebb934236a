"""Fits the optimizers' own steps to the outer step. outer_optimizer.py has the reasons."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from hvd_sparse.codecs import Uncompressed
from hvd_sparse.sync.local.outer_optimizer import OuterOptimizer
from hvd_sparse.sync.momentum import Momentum, family_of, has_decoupled_decay
from hvd_sparse.sync.options import Options
from hvd_sparse.sync.parameters import Parameters

ADAM_SLOWDOWN = 2.0  # Adam's own learning rate is divided by this, and the outer one multiplied.


class LocalRecipe:
    """Limits each optimizer's momentum, and lowers the learning rates of SGD and Adam."""

    def __init__(
        self, parameters: Parameters, momenta: Sequence[Momentum], options: Options
    ) -> None:
        self._parameters = parameters
        self._momenta = momenta
        self._followed: list[int] = []  # the ids of the parameters that the momenta know
        self.outer_momentum = options.recipe_for(Uncompressed()).outer_momentum

    def apply(self, options: Options, outer: OuterOptimizer) -> None:
        """Tells each `Momentum` how to change its optimizer. Call it before each step."""
        weights = self._parameters.all()
        if (ids := list(map(id, weights.values()))) != self._followed:
            self._followed = ids
            for momentum in self._momenta:
                options.apply_to(
                    momentum, [(weight, Uncompressed()) for weight in weights.values()]
                )
        for optimizer, momentum in self._following_recipe():
            names = self._parameters.names_in(optimizer)
            if family_of(optimizer) == "adam":
                momentum.slowdowns = {id(weights[name]): _slowdown(weights[name]) for name in names}
            elif family_of(optimizer) == "sgd":
                rates = {
                    id(weights[name]): self._outer_rate(optimizer, outer, name) for name in names
                }
                momentum.slowdowns = {i: r / (1 - self.outer_momentum) for i, r in rates.items()}

    def outer_rates(self, outer: OuterOptimizer) -> dict[str, float]:
        """Returns the outer learning rates, by name. Other weights get their plain mean."""
        return {
            name: self._outer_rate(optimizer, outer, name)
            for optimizer, _ in self._following_recipe()
            for name in self._parameters.names_in(optimizer)
        }

    def damped(self) -> set[str]:
        """Returns Adam's parameters. Muon's steps are flat already, and SGD keeps its own pace."""
        return {
            name
            for optimizer, _ in self._following_recipe()
            if family_of(optimizer) == "adam"
            for name in self._parameters.names_in(optimizer)
        }

    def _following_recipe(self) -> list[tuple[Optimizer, Momentum]]:
        """An outer learning rate would ruin an optimizer whose momentum was not lowered."""
        pairs = zip(self._parameters.optimizers, self._momenta, strict=True)
        return [(optimizer, momentum) for optimizer, momentum in pairs if momentum.follows_recipe]

    def _outer_rate(self, optimizer: Optimizer, outer: OuterOptimizer, name: str) -> float:
        rate, family = outer.learning_rate(name), family_of(optimizer)
        if family == "sgd":  # It steps a group of its own for each rate, so there must be few.
            return round(2 * rate) / 2
        return rate * _slowdown(self._parameters.all()[name]) if family == "adam" else rate


def _slowdown(weight: Tensor) -> float:
    """Returns what divides Adam's learning rate. A 16-bit weight would round short steps away."""
    return ADAM_SLOWDOWN if weight.dtype.itemsize >= 4 else 1.0


def note_decay(optimizer: Optimizer, weights: Mapping[str, Tensor], outer: OuterOptimizer) -> None:
    """After a step, records the decoupled weight decay, which the outer step applies apart."""
    if getattr(optimizer, "found_inf", False):  # a fused optimizer skips within its step()
        return
    factors = {}
    for group in optimizer.param_groups:
        if has_decoupled_decay(optimizer, group):
            factor = 1 - float(group["lr"]) * float(group["weight_decay"])
            factors.update({id(p): factor for p in group["params"] if p.grad is not None})
    for name in weights.keys() & outer.weights.keys() if factors else ():
        if id(weight := weights[name]) in factors and weight.dtype == outer.weights[name].dtype:
            outer.decays[name] = outer.decays.get(name, 1.0) * factors[id(weight)]
