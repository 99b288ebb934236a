"""Saves and restores what local steps make each node's own."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvd_sparse.reducer.checkpoint import Local, Saved
from hvd_sparse.reducer.feedback_files import LOCAL_STEPS
from hvd_sparse.reducer.planner import Position
from hvd_sparse.sync.local_steps import LocalSteps, Period, Phase
from hvd_sparse.sync.outer_optimizer import OuterOptimizer
from hvd_sparse.sync.parameters import Parameters, parameters_of
from hvd_sparse.transport.work import shielded


def to_save(local: LocalSteps, buffers: Mapping[str, Tensor]) -> Local:
    settings = {
        "nodes": local.nodes,
        "exchanges": local.engine.planner.position.step,
        "agreement": local.shared.agreement,
        "steps": local.period.steps,
        "stepped": sorted(local.period.stepped),
    }
    step = max(local.gradients.planner.counted_steps(), local.warmup_steps)
    return Local(step, settings, lambda: _own_state(local, buffers))


def _own_state(local: LocalSteps, buffers: Mapping[str, Tensor]) -> dict[str, Any]:
    """Each entry is by name, so that a load can follow a wrapper's prefix."""
    local.notice_writes()
    parameters = local.parameters.all()
    states: dict[str, Any] = {}
    for optimizer in local.parameters.optimizers:
        saved = optimizer.state_dict()["state"]
        places = _places(local.parameters, optimizer)
        states.update({name: saved[place] for name, place in places.items() if place in saved})
    return {
        "shared": local.shared.weights,
        "decays": local.shared.decays,
        "momenta": local.shared.momenta,
        "trained": dict.fromkeys(local.period.trained, True),
        "written": dict.fromkeys(local.period.written, True),
        "weights": {name: parameters[name].detach() for name in local.shared.weights},
        "optimizer": states,
        "buffers": dict(buffers),
    }


def resume(local: LocalSteps, saved: Saved, buffers: Mapping[str, Tensor]) -> None:
    """Needs every rank, and waits. On other nodes, training goes on from what the script loaded."""
    position, own = saved.position, saved.own
    settings = position.settings.pop(LOCAL_STEPS)
    local.gradients.restore(dataclasses.replace(position, settings={}), [], {})
    forget(local)
    local.meet()
    exchanges = dataclasses.replace(position, step=settings["exchanges"])
    local.engine.restore(exchanges, saved.order, saved.feedback)
    if own is None or local.phase is not Phase.APART or local.nodes != settings["nodes"]:
        return
    parameters = local.parameters.all()
    with shielded():
        shared = {name: held.to(parameters[name].device) for name, held in own["shared"].items()}
        for name, weight in own["weights"].items():
            parameters[name].copy_(weight)
        for name in own["buffers"].keys() & buffers.keys():
            if buffers[name].shape == own["buffers"][name].shape:
                buffers[name].copy_(own["buffers"][name])
        for optimizer in local.parameters.optimizers:
            _load_states(optimizer, _places(local.parameters, optimizer), own["optimizer"])
    local.go_to(
        OuterOptimizer(shared, own["decays"], settings["agreement"], own["momenta"]),
        Period(
            settings["steps"], set(settings["stepped"]), set(own["trained"]), set(own["written"])
        ),
    )


def forget(local: LocalSteps) -> None:
    """Training goes on from the weights as they will be at the next step."""
    local.restart(local.engine.transport)
    local.engine.restore(Position(), [], {})
    local.go_to(OuterOptimizer(), Period())


def without_local_steps(saved: Saved, rank: int) -> Saved:
    """For a job that reduces gradients, in which the weights' unsent changes have no place."""
    if rank == 0:
        warnings.warn(
            "This feedback was saved with local_steps, and this job has none, so only its count of"
            " steps is used. For an exact resume, pass the same local_steps.",
            stacklevel=5,
        )
    return Saved(dataclasses.replace(saved.position, settings={}, saved_ranks=0), [], {})


def copy_of(local: LocalSteps) -> tuple[OuterOptimizer, Period]:
    """For an elastic commit, which holds the weights and the optimizer's state by itself."""
    local.notice_writes()
    with torch.inference_mode(False):
        return copy.deepcopy((local.shared, local.period))


def roll_back(local: LocalSteps, commit: tuple[OuterOptimizer, Period]) -> None:
    if local.phase is Phase.APART and local.gradients.transport is not None:
        local.gradients.transport.hang_up()  # a rank of this node may have missed the failure
    local.restart(local.engine.transport)
    with torch.inference_mode(False):
        local.go_to(*copy.deepcopy(commit))


def _load_states(optimizer: Optimizer, places: dict[str, int], states: dict[str, Any]) -> None:
    """What belongs to no named parameter stays as the script has loaded it."""
    loaded = optimizer.state_dict()
    for name, place in places.items():
        loaded["state"].pop(place, None)
        if name in states:
            loaded["state"][place] = states[name]
    optimizer.load_state_dict(loaded)


def _places(parameters: Parameters, optimizer: Optimizer) -> dict[str, int]:
    """The keys of the optimizer's `state_dict()`, by name."""
    places = {id(parameter): place for place, parameter in enumerate(parameters_of(optimizer))}
    return {name: places[id(p)] for name, p in parameters.all().items() if id(p) in places}
