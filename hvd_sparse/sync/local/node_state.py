"""Saves and loads what differs by node with local steps: weights, optimizer state and buffers.

A script saves only one rank's copy of them, so `save_feedback` saves every rank's. Each entry is
keyed by the parameter's name, so that a load can adapt to a wrapper's prefix.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hvd_sparse.errors import FeedbackError
from hvd_sparse.sync.local.readers import unwatched
from hvd_sparse.sync.momentum import family_of
from hvd_sparse.sync.parameters import Parameters, parameters_of
from hvd_sparse.torch_private import local_part


@unwatched()
def state_dict(
    parameters: Parameters, weights: Mapping[str, Tensor], buffers: Mapping[str, Tensor]
) -> dict[str, Any]:
    states, kinds = {}, {}
    for optimizer in parameters.optimizers:
        saved = optimizer.state_dict()["state"]
        for name, place in _places(parameters, optimizer).items():
            if place in saved:
                states[name] = _map_state(saved[place], lambda _, held: local_part(held))
                kinds[name] = _kind_of(optimizer)
    return {
        "weights": {name: local_part(weight).detach() for name, weight in weights.items()},
        "optimizer": states,
        "optimizer_kinds": kinds,
        "buffers": {name: local_part(buffer) for name, buffer in buffers.items()},
    }


def moments(parameters: Parameters) -> dict[str, Tensor]:
    """Returns the optimizers' floating-point state tensors, except scalars such as step counts."""
    return {
        f"{key} of {name}": held
        for optimizer in parameters.optimizers
        for name, weight in parameters.all().items()
        for key, held in optimizer.state.get(weight, {}).items()
        if isinstance(held, Tensor) and held.is_floating_point() and held.dim()
    }


@unwatched()
def check(parameters: Parameters, state: Mapping[str, Any]) -> None:
    """Raises unless the optimizers could go on from this state."""
    states, kinds = state["optimizer"], state.get("optimizer_kinds", {})
    for optimizer in parameters.optimizers:
        own, kind = optimizer.state_dict()["state"], _kind_of(optimizer)
        for name, place in _places(parameters, optimizer).items():
            if not (isinstance(saved := states.get(name), dict) and saved):
                continue
            if own.get(place):
                fits = own[place].keys() == saved.keys()
            elif name in kinds:
                fits = kinds[name] == kind
            else:  # format 2 does not name the optimizer
                fits = kind not in ("adam", "sgd") or ("exp_avg" in saved) == (kind == "adam")
            if not fits:
                raise FeedbackError(
                    f"the save holds {', '.join(map(str, saved))} for {name}, which is not the"
                    f" state of {optimizer.__class__.__name__}. Resume with the optimizer that"
                    " saved, or resume without load_feedback()"
                )


@unwatched()
def load_state_dict(
    parameters: Parameters,
    weights: Mapping[str, Tensor],
    buffers: Mapping[str, Tensor],
    state: Mapping[str, Any],
) -> None:
    """Loads a node's state, in place where it can. State of unnamed parameters stays as it is."""
    _copy_into(weights, state["weights"])
    _copy_into(buffers, state["buffers"])
    states = state["optimizer"]
    for optimizer in parameters.optimizers:
        loaded, places = optimizer.state_dict(), _places(parameters, optimizer)
        for name, place in places.items():
            present = loaded["state"].pop(place, None)
            if name in states:
                loaded["state"][place] = _copy_of(states[name], present, parameters.all()[name])
        optimizer.load_state_dict(loaded)
        for name, place in places.items():
            _undo_casts(optimizer.state.get(parameters.all()[name]), loaded["state"].get(place))


def _kind_of(optimizer: Optimizer) -> str:
    return family_of(optimizer) or optimizer.__class__.__name__


def _copy_into(targets: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    for name in saved.keys() & targets.keys():
        if (own := local_part(targets[name])).shape == saved[name].shape:
            own.data.copy_(saved[name])


def _places(parameters: Parameters, optimizer: Optimizer) -> dict[str, int]:
    """Returns each named parameter's index in the optimizer's `state_dict()`."""
    places = {id(parameter): place for place, parameter in enumerate(parameters_of(optimizer))}
    return {name: places[id(p)] for name, p in parameters.all().items() if id(p) in places}


def _map_state(state: Any, convert: Any) -> Any:
    if not isinstance(state, dict):
        return state
    return {key: convert(key, held) for key, held in state.items()}


def _copy_of(saved: Any, present: Any, weight: Any) -> Any:
    """Returns a parameter's saved state, in the tensors that the optimizer has if they fit."""
    own = local_part(weight)

    def copy(key: str, held: Any) -> Any:
        if not isinstance(held, Tensor):
            return held
        target = present.get(key) if isinstance(present, dict) else None
        if isinstance(target, Tensor) and (local_part(target).shape, target.dtype) == (
            held.shape,
            held.dtype,
        ):
            local_part(target).copy_(held)
            return target
        if held.shape != own.shape or key == "step":
            return held.clone()
        held = held.to(own.device, copy=True)
        if own is weight:
            return held
        layout = {"shape": weight.shape, "stride": weight.stride()}
        return type(weight).from_local(held, weight.device_mesh, weight.placements, **layout)

    return _map_state(saved, copy)


def _undo_casts(state: Any, saved: Any) -> None:
    """Undoes `load_state_dict`'s cast of all state, even master weights, to the weight's type."""
    for key, held in saved.items() if isinstance(state, dict) and isinstance(saved, dict) else ():
        if isinstance(held, Tensor) and isinstance(cast := state.get(key), Tensor):
            state[key] = cast if cast.dtype == held.dtype else held.to(cast.device)
