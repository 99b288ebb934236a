"""Names and hooks the parameters, and presents their gradients to the reducer."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.torch_private import local_part, step_pre_hooks, values_of

SAMPLED_VALUES = 256


class Gradients(Tensors):
    """Presents the `.grad` of each parameter as the reducer's `Tensors`."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(parameters, {})
        # The gradients that autograd or the reducer allocated, which are safe to free. Any other
        # may be a view of a buffer of the script's.
        self.disposable: dict[str, weakref.ref[Tensor]] = {}

    def get(self, name: str) -> Tensor | None:
        return self.templates[name].grad

    def put(self, name: str, tensor: Tensor) -> None:
        self.templates[name].grad = tensor
        self.disposable[name] = weakref.ref(tensor)


class Parameters:
    """Holds a fixed set of named parameters, and the optimizers that update them.

    `wrappers` has an entry for each optimizer, by default the optimizer itself. If the work is
    sharded over ranks, the wrapper holds all parameters, and the optimizer only this rank's share.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        named: Mapping[str, Tensor],
        wrappers: Sequence[Optimizer] = (),
    ) -> None:
        self.optimizers = optimizers
        self.wrappers = wrappers or optimizers
        self._named = named
        self._hooks: dict[int, RemovableHandle] = {}
        self.unwatch = weakref.finalize(self, _remove_hooks, self._hooks)

    def all(self) -> Mapping[str, Tensor]:
        return self._named

    def names(self) -> list[str]:
        """Returns every name that a pattern in `compression` or `exclude` may refer to."""
        return list(self._named)

    def active(self) -> dict[str, Tensor]:
        """Returns the parameters whose gradients are reduced."""
        return {name: weight for name, weight in self.all().items() if weight.requires_grad}

    def outside_optimizers(self) -> dict[str, Tensor]:
        """Returns the frozen parameters that the script has named, which `all` may leave out."""
        return {}

    def gradients(self) -> Gradients:
        return Gradients(self.active())

    def names_in(self, optimizer: Optimizer) -> list[str]:
        held = set(map(id, parameters_of(optimizer)))
        return [name for name, weight in self.all().items() if id(weight) in held]

    def shapes(self) -> dict[str, list[int]]:
        """Returns the shape of this rank's part of each parameter."""
        return {name: list(local_part(weight).shape) for name, weight in self.all().items()}

    def shares_an_optimizer_with(self, others: "Parameters") -> bool:
        own = {id(optimizer.state) for optimizer in self.optimizers}
        return any(id(optimizer.state) in own for optimizer in others.optimizers)

    def clear_gradients(self, *sources: Gradients) -> None:
        """Acts like `zero_grad()`, but zeroes in place any `.grad` that the script assigned."""
        for name, parameter in self.active().items():
            gradient = parameter.grad
            made = (source.disposable[name]() for source in sources if name in source.disposable)
            if gradient is None or any(gradient is tensor for tensor in made):
                parameter.grad = None
            else:
                with torch.inference_mode(gradient.is_inference()):
                    gradient.detach().zero_()

    def learning_rates(self) -> dict[str, float]:
        rates = {}
        for group in self._groups():
            if group.get("lr") is not None:
                rates.update(dict.fromkeys(map(id, group["params"]), float(group["lr"])))
        return {name: rates[id(p)] for name, p in self.all().items() if id(p) in rates}

    def count_steps(self) -> int | None:
        """Returns the optimizers' own count of their steps, or None if they keep none."""
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        counts = (held.get("step") for held in (*states, *self._groups()) if isinstance(held, dict))
        numbers = (n.item() if isinstance(n, Tensor) and n.numel() == 1 else n for n in counts)
        return max((int(float(n)) for n in numbers if isinstance(n, Real)), default=None)

    def watch(self, on_gradient: Callable[[str], None]) -> None:
        """Hooks every parameter that has no hook yet. It holds the bound method weakly."""
        for name, parameter in self.all().items():
            can_train = parameter.is_floating_point() or parameter.is_complex()
            if id(parameter) in self._hooks or not can_train or parameter.is_inference():
                continue
            was_trainable = parameter.requires_grad
            parameter.requires_grad_(True)  # a frozen one is hooked too, as it may be unfrozen
            hook = _make_hook(weakref.WeakMethod(on_gradient), name)
            self._hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(hook)
            parameter.requires_grad_(was_trainable)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for wrapper in self.wrappers for group in wrapper.param_groups]


class OptimizerParameters(Parameters):
    """Follows one optimizer's groups, so parameters may be added, frozen and thawed at any time."""

    def __init__(self, optimizer: Optimizer, named_parameters: Iterable[Any] | None) -> None:
        # The proxy avoids a reference cycle. So a dropped optimizer's hooks are removed at once,
        # and therefore at the same point on all ranks.
        super().__init__([weakref.proxy(optimizer)], {})
        self._names: dict[int, tuple[str, Tensor]] = {}  # holding the tensor reserves its id
        self._places: set[str] = set()
        self._once_trainable: set[str] = set()
        if named_parameters is not None:
            self._take_names(list(named_parameters))
        self._frozen = {name: p for name, p in self._names.values() if not p.requires_grad}

    def all(self) -> dict[str, Tensor]:
        found = {}
        for group_index, group in enumerate(self._groups()):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) not in self._names:
                    self._name_by_place(parameter, f"param_groups.{group_index}.{index}")
                found[self._names[id(parameter)][0]] = parameter
        return found

    def names(self) -> list[str]:
        return [*self.all(), *(name for name, _ in self._names.values())]

    def active(self) -> dict[str, Tensor]:
        """Returns the trainable parameters, and master weights whose `.grad` the script sets.

        A parameter that was once trainable and is now frozen is left out, even if it has a `.grad`.
        """
        found = {}
        for name, parameter in self.all().items():
            if parameter.requires_grad:
                self._once_trainable.add(name)
            elif parameter.grad is None or name in self._once_trainable:
                continue
            found[name] = parameter
        return found

    def outside_optimizers(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self._frozen.items() if not weight.requires_grad}

    def _name_by_place(self, parameter: Tensor, name: str) -> None:
        while name in self._places:  # another parameter once had this position
            name += "+"
        self._places.add(name)
        self._names[id(parameter)] = name, parameter

    def _take_names(self, pairs: list[Any]) -> None:
        # These errors begin with Horovod's wording, since scripts may match on it.
        if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
            raise ValueError(
                "named_parameters should be a sequence of tuples (name, parameter)."
                " Pass model.named_parameters()."
            )
        counts = Counter(str(name) for name, _ in pairs)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ValueError(
                "Parameter names in named_parameters must be unique."
                f" Found duplicates: {', '.join(repeated)}. Give each model a prefix."
            )
        for name, parameter in pairs:
            self._names.setdefault(id(parameter), (str(name), parameter))
        if unnamed := [p for p in parameters_of(self.optimizers[0]) if id(p) not in self._names]:
            raise ValueError(
                "named_parameters was specified, but one or more model parameters were not named."
                f" Their shapes: {', '.join(str(tuple(p.shape)) for p in unnamed[:6])}."
                " Name every parameter that the optimizer has."
            )


class LastStepHook:
    """Calls a method just before an optimizer's update, after all of the script's own hooks.

    It holds the method weakly. In a step with a closure it does nothing: the front end wraps the
    closure, and calls the method itself.
    """

    def __init__(self, optimizer: Optimizer, method: Callable[[int], None], index: int) -> None:
        reference = weakref.WeakMethod(method)

        def hook(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if (found := reference()) and replace_closure(args[1:], kwargs, id) is None:
                found(index)

        # An optimizer that wraps another may never have set up its own hooks.
        self._hooks: Any = step_pre_hooks(optimizer)
        self.handle = None
        if self._hooks is not None:
            self.handle = optimizer.register_step_pre_hook(torch.compiler.disable(hook))

    @property
    def is_alone(self) -> bool:
        return len(self._hooks or ()) <= 1

    def come_last(self) -> None:
        """Moves the hook behind any that the script has added. Do not call it while hooks run."""
        if self.handle is not None and next(reversed(self._hooks), None) != self.handle.id:
            self._hooks.move_to_end(self.handle.id)

    def remove(self) -> None:
        if self.handle is not None:
            self.handle.remove()
            self.handle = None


def replace_closure(
    args: tuple[Any, ...], kwargs: dict[str, Any], wrap: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Returns the arguments of a `step()` with the closure wrapped, or None if there is none."""
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": wrap(kwargs["closure"])}
    return ((wrap(args[0]), *args[1:]), kwargs) if args and callable(args[0]) else None


def sample_of(tensor: Tensor) -> Tensor:
    """Returns a few hundred evenly spaced values, as a view where that is possible."""
    values = values_of(tensor)
    while not values.is_contiguous() and values.dim() > 1:  # so that nothing large is copied
        values = values[len(values) // 2]
    return values.reshape(-1)[:: values.numel() // SAMPLED_VALUES | 1]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizers_within(optimizer: Any) -> list[Any]:
    """Returns an optimizer, followed by those that it wraps, as Lookahead and Accelerate do."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            for inner in value if isinstance(value, list | tuple) else [value]:
                if isinstance(inner, Optimizer) and not any(inner is seen for seen in found):
                    found.append(inner)
    return found


def _remove_hooks(hooks: dict[int, RemovableHandle]) -> None:
    for hook in hooks.values():
        hook.remove()


def _make_hook(
    on_gradient: Callable[[], Callable[[str], None] | None], name: str
) -> Callable[[Tensor], None]:
    def hook(_: Tensor) -> None:
        if (method := on_gradient()) is not None:
            method(name)

    return torch.compiler.disable(hook)  # type: ignore[no-any-return]
