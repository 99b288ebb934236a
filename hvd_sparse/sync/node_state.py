"""The parameters, optimizer state and buffers that local steps make each node's own.

A script saves only one rank's copy of them, so saved feedback holds every rank's. Each entry is by
the parameter's name, so that a load can follow a wrapper's prefix.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hvd_sparse.sync.parameters import Parameters, parameters_of
from hvd_sparse.torch_private import local_part


def state_dict(
    parameters: Parameters, trained: Iterable[str], buffers: Mapping[str, Tensor]
) -> dict[str, Any]:
    weights, states = parameters.all(), {}
    for optimizer in parameters.optimizers:
        saved = optimizer.state_dict()["state"]
        for name, place in _places(parameters, optimizer).items():
            if place in saved:
                states[name] = _map_state(saved[place], local_part)
    return {
        "weights": {name: local_part(weights[name]).detach() for name in trained},
        "optimizer": states,
        "buffers": dict(buffers),
    }


def load_state_dict(
    parameters: Parameters, buffers: Mapping[str, Tensor], state: Mapping[str, Any]
) -> None:
    """Optimizer state that belongs to no named parameter stays as the script has loaded it."""
    weights = parameters.all()
    for name, weight in state["weights"].items():
        local_part(weights[name]).copy_(weight)
    for name in state["buffers"].keys() & buffers.keys():
        if buffers[name].shape == state["buffers"][name].shape:
            buffers[name].copy_(state["buffers"][name])
    for optimizer in parameters.optimizers:
        loaded = optimizer.state_dict()
        for name, place in _places(parameters, optimizer).items():
            loaded["state"].pop(place, None)
            if name in state["optimizer"]:
                loaded["state"][place] = _sharded_like(weights[name], state["optimizer"][name])
        optimizer.load_state_dict(loaded)


def _places(parameters: Parameters, optimizer: Optimizer) -> dict[str, int]:
    """Returns the keys of the optimizer's `state_dict()`, by name."""
    places = {id(parameter): place for place, parameter in enumerate(parameters_of(optimizer))}
    return {name: places[id(p)] for name, p in parameters.all().items() if id(p) in places}


def _map_state(state: Any, convert: Any) -> Any:
    return {key: convert(held) for key, held in state.items()} if isinstance(state, dict) else state


def _sharded_like(weight: Any, state: Any) -> Any:
    """Makes each tensor that has the shape of this rank's shard a shard again."""
    if (own := local_part(weight)) is weight:
        return state

    def shard(held: Any) -> Any:
        if not isinstance(held, Tensor) or held.shape != own.shape:
            return held
        layout = {"shape": weight.shape, "stride": weight.stride()}
        held = held.to(own.device)
        return type(weight).from_local(held, weight.device_mesh, weight.placements, **layout)

    return _map_state(state, shard)
