"""`momentum="auto"`: lowers an optimizer's momentum, for the length of a `step()`.

Nothing of it outlasts the step. So a limit, which the code calls a cap, may begin or end at any
step, and a `state_dict()` means the same to a plain optimizer.
"""

import contextlib
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, optim
from torch.utils.hooks import RemovableHandle

from hvd_sparse.codecs import Spec
from hvd_sparse.codecs.recipes import Family, Recipe
from hvd_sparse.reducer.config import carried_momentum
from hvd_sparse.sync.parameters import parameters_of
from hvd_sparse.torch_private import (
    foreach_copy_,
    foreach_lerp_,
    foreach_mul_,
    local_part,
    step_post_hooks,
)

Group = dict[str, Any]
_MOMENTA = "_hvd_sparse_momenta"  # the attribute by which an optimizer's models find each other
_ADAMS = (optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam)


def family_of(optimizer: optim.Optimizer) -> Family | None:
    if isinstance(optimizer, optim.SGD):
        return "sgd"
    # By name, since most scripts use one of the Muons that are older than torch's.
    is_muon = any("muon" in kind.__name__.lower() for kind in optimizer.__class__.__mro__)
    if is_muon and all({"momentum", "betas"} & group.keys() for group in optimizer.param_groups):
        return "muon"
    return "adam" if isinstance(optimizer, _ADAMS) else None


def _has_betas(group: Group) -> bool:
    """A Muon may step some groups by Adam's rule, and give every group both rules' settings."""
    return "betas" in group and not group.get("use_muon")


def _momentum_of(group: Group) -> float:
    """Returns the group's momentum, under whichever of the common names it has."""
    return float(
        group["betas"][0] if _has_betas(group) else group.get("momentum") or group.get("beta1") or 0
    )


def has_decoupled_decay(optimizer: optim.Optimizer, group: Group) -> bool:
    """Tells whether each step multiplies the group's weights by `1 - lr * weight_decay`."""
    is_decoupled = group.get("decoupled_weight_decay", family_of(optimizer) == "muon")
    return bool(is_decoupled and group.get("weight_decay"))


def has_momentum(optimizer: optim.Optimizer) -> bool:
    """Tells whether the optimizer has a momentum that a recipe could change."""
    return family_of(optimizer) is not None and any(map(_momentum_of, optimizer.param_groups))


class _OwnRateError(Exception):
    """The optimizer's `step()` has set the learning rate that a recipe had changed."""


class Momentum:
    """Applies a recipe to one optimizer, from `lower` until the first hook after its step.

    Call `lower` after the script's own hooks and closure, so that those see the script's values.
    Models that share an optimizer have one of these each, and `owned` gives its parameters.
    """

    def __init__(
        self, optimizer: optim.Optimizer, owned: Callable[[], Mapping[str, Tensor]]
    ) -> None:
        self._optimizer = optimizer
        self.owned = owned
        self._family = family_of(optimizer)
        # With local steps, what the learning rate is divided by, by the parameter's id.
        self.slowdowns: Mapping[int, float] = {}
        self.is_lowered = False
        self.sets_own_rate = False
        self._recipes: dict[int, Recipe] = {}  # that have a cap, by the parameter's id
        self._carried: set[int] = set()  # whose method has a momentum of its own
        self._steps_ahead = 0
        self._memories: dict[int, Tensor] = {}  # scratch for `_remembering`, by the parameter's id
        self._has_warned = False
        # All that share the optimizer undo their changes together, and so in the reverse order.
        self.undo: contextlib.ExitStack = next(
            (other.undo for other in self._sharers()), contextlib.ExitStack()
        )
        self._hook: RemovableHandle | None = None
        self.has_work = False
        vars(optimizer).setdefault(_MOMENTA, weakref.WeakSet()).add(self)

    @property
    def follows_recipe(self) -> bool:
        return bool(self._recipes) and not self.sets_own_rate

    def detach(self) -> None:
        vars(self._optimizer)[_MOMENTA].discard(self)
        if self._hook is not None:
            self._hook.remove()

    def follow(
        self,
        compressed: Iterable[tuple[Tensor, Spec]],
        recipe_for: Callable[[Spec], Recipe],
        steps_ahead: int,
        cause: str,
    ) -> None:
        """Sets each parameter's recipe by its method, even if the optimizer lacks it as yet.

        `steps_ahead` makes up for a late gradient. `cause` names the option in a warning.
        """
        self._recipes = {}
        self._carried = set()
        self._memories = {}
        self._steps_ahead = steps_ahead
        for parameter, spec in compressed:
            if (recipe := recipe_for(spec)).momentum_cap is not None:
                self._recipes[id(parameter)] = recipe
            if carried_momentum(spec):
                self._carried.add(id(parameter))
        if self._family is None:
            held = set(map(id, parameters_of(self._optimizer)))
            has_work = self._steps_ahead or not held.isdisjoint({*self._recipes, *self._carried})
            self._recipes, self._carried, self._steps_ahead = {}, set(), 0
            if has_work and any(map(_momentum_of, self._optimizer.param_groups)):
                self._warn_of_unknown(cause)
        self.has_work = bool(self._recipes or self._carried or self._steps_ahead)
        if self.has_work and self._hook is None:
            restore = weakref.WeakMethod(self.restore)
            hook = torch.compiler.disable(lambda *_: (method := restore()) and method())
            self._hook = self._optimizer.register_step_post_hook(hook)
            step_post_hooks(self._optimizer).move_to_end(self._hook.id, last=False)

    def lower(self) -> None:
        if self.is_lowered or self.sets_own_rate:
            return
        self.is_lowered = True
        optimizer, enter = self._optimizer, self.undo.enter_context
        capped = _capped_sgd if self._family == "sgd" else _capped_mean
        for group in self._own_groups():
            cap = self._cap_of(group)
            if any(id(parameter) in self._carried for parameter in group["params"]):
                # The group's other parameters get no momentum from the method, and need theirs.
                enter(capped(optimizer, enter(_split_off(optimizer, group, self._carried)), 0.0))
            if self._steps_ahead and 0 < (kept := _momentum_of(group)) < 1:
                # A cap then only makes it look further ahead.
                cap = min(kept ** (1 + self._steps_ahead), 1.0 if cap is None else cap)
                enter(self._remembering(group, (1 - kept) / (1 - cap)))
            if cap is not None:
                enter(capped(optimizer, group, cap))
            if self.slowdowns:
                self._divide_rate(group)

    def _divide_rate(self, group: Group) -> None:
        ids_by_divisor = defaultdict(set)
        for parameter in group["params"]:
            ids_by_divisor[self.slowdowns.get(id(parameter), 1.0)].add(id(parameter))
        enter, rate = self.undo.enter_context, group["lr"]
        while ids_by_divisor:
            divisor, ids = ids_by_divisor.popitem()
            part = enter(_split_off(self._optimizer, group, ids)) if ids_by_divisor else group
            enter(_at_rate(part, rate / divisor))
            if has_decoupled_decay(self._optimizer, part):  # The outer step does not multiply it.
                enter(_overridden(part, weight_decay=part["weight_decay"] * divisor))

    def restore(self) -> None:
        if not self.is_lowered:
            return
        self.is_lowered = False
        try:
            self.undo.close()
        except _OwnRateError:
            for momentum in (self, *self._sharers()):
                momentum.sets_own_rate = True
            warnings.warn(
                f"{self._optimizer.__class__.__name__}.step() sets its own learning rate, but"
                " hvd_sparse's recipe must change that rate. So this step's change of"
                " the rate is undone, and from now on the momentum is left alone. Set the rate in"
                ' a scheduler or a step pre-hook, or pass a lower momentum and momentum="keep".',
                stacklevel=1,
            )

    def __str__(self) -> str:
        caps = {cap for cap in map(self._cap_of, self._optimizer.param_groups) if cap is not None}
        held = set(map(id, parameters_of(self._optimizer)))
        limits = [f"at most {cap:g}" for cap in sorted(caps)]
        limits += ["0 where the method has its own"] * bool(self._carried & held)
        effects = []
        if limits and self._family == "adam":
            effects.append(f"beta1 is {', or '.join(limits)} during step()")
        elif limits and self._family == "muon":
            effects.append(f"momentum is {', or '.join(limits)} during step()")
        elif limits:
            pace = "at the same lr / (1 - momentum)"
            effects.append(f"momentum is {', or '.join(limits)} during step(), {pace}")
        if self._steps_ahead:
            effects.append(f"any momentum looks at least {self._steps_ahead} steps ahead")
        return ", and ".join(effects) or "the optimizer is left alone"

    def _sharers(self) -> list["Momentum"]:
        """Returns the `Momentum` of each other model that shares this optimizer."""
        return [other for other in vars(self._optimizer).get(_MOMENTA, ()) if other is not self]

    def _own_groups(self) -> Iterator[Group]:
        """Yields this model's groups, split off from any that hold another's parameters too."""
        sharers = self._sharers()
        own = set(map(id, self.owned().values())) if sharers else set()
        others = {id(p) for other in sharers for p in other.owned().values()} - own
        for group in list(self._optimizer.param_groups):
            if not others or others.isdisjoint(map(id, group["params"])):
                yield group
            elif not own.isdisjoint(map(id, group["params"])):
                yield self.undo.enter_context(_split_off(self._optimizer, group, own))

    @contextlib.contextmanager
    def _remembering(self, group: Group, share: float) -> Iterator[None]:
        """Keeps only `share` of the change that a step makes to the momenta."""
        key = "exp_avg" if _has_betas(group) else "momentum_buffer"
        states = {id(p): self._optimizer.state[p] for p in group["params"] if p.grad is not None}
        before = {}
        for index, state in states.items():
            if (momentum := state.get(key)) is not None and not momentum.is_sparse:
                if index not in self._memories:
                    with torch.inference_mode(False):
                        self._memories[index] = torch.empty_like(momentum)
                before[index] = self._memories[index]
        # On FSDP's shards, since its own tensors have no such copy.
        memories = [local_part(memory) for memory in before.values()]
        if before:
            foreach_copy_(memories, [local_part(states[index][key]) for index in before])
        yield
        if before:
            momenta = [local_part(states[index][key]) for index in before]
            foreach_lerp_(momenta, memories, 1 - share)
        for index, state in states.items():
            if index not in before and state.get(key) is not None and not state[key].is_sparse:
                state[key].mul_(share)

    def _cap_of(self, group: Group) -> float | None:
        is_muons = self._family == "muon" and not _has_betas(group)
        recipes = {self._recipes[id(p)] for p in group["params"] if id(p) in self._recipes}
        caps = ((is_muons and recipe.muon_cap) or recipe.momentum_cap for recipe in recipes)
        return min((cap for cap in caps if cap is not None), default=None)

    def _warn_of_unknown(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            name = self._optimizer.__class__.__name__
            warnings.warn(
                f"{cause} trains best with little momentum, but hvd_sparse can lower"
                f" it only in SGD, Muon and the Adam family, so {name}"
                ' is left alone. Lower its momentum yourself, and pass momentum="keep".',
                stacklevel=1,
            )


@contextlib.contextmanager
def _overridden(group: Group, **values: Any) -> Iterator[None]:
    own = {key: group[key] for key in values}
    group.update(values)
    try:
        yield
    finally:
        group.update(own)


@contextlib.contextmanager
def _at_rate(group: Group, rate: Any) -> Iterator[None]:
    value = float(rate)
    with _overridden(group, lr=rate):
        yield
        if float(group["lr"]) != value:
            raise _OwnRateError


@contextlib.contextmanager
def _split_off(optimizer: optim.Optimizer, group: Group, ids: set[int]) -> Iterator[Group]:
    """Moves some of a group's parameters to a group of their own."""
    moved = {**group, "params": [p for p in group["params"] if id(p) in ids]}
    optimizer.param_groups.append(moved)
    try:
        with _overridden(group, params=[p for p in group["params"] if id(p) not in ids]):
            yield moved
    finally:
        optimizer.param_groups.pop()


@contextlib.contextmanager
def _capped_mean(_: optim.Optimizer, group: Group, cap: float) -> Iterator[None]:
    """Limits the momentum of Adam or Muon, whose steps have a length that does not depend on it."""

    def capped(momentum: Tensor | float) -> Tensor | float:
        return (
            momentum.clamp(max=cap) if isinstance(momentum, Tensor) else min(momentum, float(cap))
        )

    values: dict[str, Any] = {}
    if "betas" in group:
        values["betas"] = (capped(group["betas"][0]), *group["betas"][1:])
    if "momentum" in group:
        values["momentum"] = capped(group["momentum"])
    with _overridden(group, **values):
        yield


@contextlib.contextmanager
def _capped_sgd(optimizer: optim.Optimizer, group: Group, cap: float) -> Iterator[None]:
    """Limits SGD's momentum, and raises its learning rate so that the steps keep their length."""
    momentum = float(group["momentum"])
    if not cap < momentum < 1:
        yield
        return
    # The buffer is a sum of about 1 / (1 - momentum) gradients.
    # With no momentum at all, torch ignores the dampening, and the buffer too.
    factor = (1 - (cap or group["dampening"])) / (1 - momentum)
    _scale_buffers(optimizer, group, 1 / factor if cap else 0.0)
    try:
        with _overridden(group, momentum=cap), _at_rate(group, group["lr"] * factor):
            yield
    finally:
        if cap:
            _scale_buffers(optimizer, group, factor)
        else:
            _create_buffers(optimizer, group)


def _scale_buffers(optimizer: optim.Optimizer, group: Group, factor: float) -> None:
    states = (optimizer.state.get(p, {}) for p in group["params"] if p.grad is not None)
    buffers = [held for state in states if (held := state.get("momentum_buffer")) is not None]
    if buffers:
        foreach_mul_(buffers, factor)


def _create_buffers(optimizer: optim.Optimizer, group: Group) -> None:
    """Horovod's `broadcast_optimizer_state` expects the state that the user's momentum implies."""
    for parameter in group["params"]:
        if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter.grad)
