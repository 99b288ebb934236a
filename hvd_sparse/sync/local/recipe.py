"""Fits the optimizers' own steps to the outer step. outer_optimizer.py has the reasons."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from hvd_sparse.codecs import Uncompressed
from hvd_sparse.sync.local.outer_optimizer import OuterOptimizer
from hvd_sparse.sync.momentum import Momentum, family_of
from hvd_sparse.sync.options import Options
from hvd_sparse.sync.parameters import Parameters


class LocalRecipe:
    """Limits each optimizer's momentum, and lowers SGD's learning rate."""

    def __init__(
        self, parameters: Parameters, momenta: Sequence[Momentum], options: Options
    ) -> None:
        self._parameters = parameters
        self._momenta = momenta
        self._followed: list[int] = []  # the ids of the parameters that the momenta know
        self.outer_momentum = options.recipe_for(Uncompressed()).outer_momentum

    def apply(self, options: Options, outer: OuterOptimizer) -> None:
        """Call it before each step."""
        weights = self._parameters.all()
        if (ids := list(map(id, weights.values()))) != self._followed:
            self._followed = ids
            for momentum in self._momenta:
                options.apply_to(
                    momentum, [(weight, Uncompressed()) for weight in weights.values()]
                )
        if any(family_of(optimizer) == "sgd" for optimizer in self._parameters.optimizers):
            rates = self.outer_rates(outer).items()
            gains = {id(weights[name]): rate / (1 - self.outer_momentum) for name, rate in rates}
            for momentum in self._momenta:
                momentum.outer_gains = gains

    def outer_rates(self, outer: OuterOptimizer) -> dict[str, float]:
        """An outer learning rate would ruin an optimizer whose momentum was not lowered."""
        rates = {}
        for optimizer, momentum in zip(self._parameters.optimizers, self._momenta, strict=True):
            is_sgd = family_of(optimizer) == "sgd"
            for name in self._parameters.names_in(optimizer) if momentum.follows_recipe else ():
                rate = outer.learning_rate(name)
                # SGD steps a group of its own for each rate, so there must be few.
                rates[name] = round(2 * rate) / 2 if is_sgd else rate
        return rates

    def flattened(self) -> set[str]:
        """Returns Adam's parameters. Muon's steps are flat already, and SGD keeps its own pace."""
        return {
            name
            for optimizer, momentum in zip(self._parameters.optimizers, self._momenta, strict=True)
            if momentum.follows_recipe and family_of(optimizer) == "adam"
            for name in self._parameters.names_in(optimizer)
        }


def note_decay(optimizer: Optimizer, weights: Mapping[str, Tensor], outer: OuterOptimizer) -> None:
    """After a step, records the decoupled weight decay, which the outer step applies apart."""
    if getattr(optimizer, "found_inf", False):  # a fused optimizer skips within its step()
        return
    factors = {}
    for group in optimizer.param_groups:
        is_decoupled = group.get("decoupled_weight_decay", family_of(optimizer) == "muon")
        if is_decoupled and group.get("weight_decay"):
            factor = 1 - float(group["lr"]) * float(group["weight_decay"])
            factors.update({id(p): factor for p in group["params"] if p.grad is not None})
    for name in weights.keys() & outer.weights.keys() if factors else ():
        if id(weight := weights[name]) in factors and weight.dtype == outer.weights[name].dtype:
            outer.decays[name] = outer.decays.get(name, 1.0) * factors[id(weight)]
