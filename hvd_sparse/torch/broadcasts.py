"""Broadcasts of parameters and optimizer state, which accept any dtype and memory format."""

import contextlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import horovod.torch as hvd
import torch
from torch import Tensor

from hvd_sparse.sync.parameters import optimizers_within, parameters_of
from hvd_sparse.torch.distributed import Distributed, hooks_of, keeping_weights
from hvd_sparse.torch.gradient_hooks import GradientHooks
from hvd_sparse.torch.joining import keep_common_deferred_gradients
from hvd_sparse.torch_private import tree_leaves, tree_map_only
from hvd_sparse.transport.horovod import enqueue_pinned, needs_staging

_SENT_AS_THEY_ARE = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
)
_STAND_INS_BY_BYTES = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Overwrites every rank's tensors with those of the root rank.

    Every rank must call it, and it waits for all. Unlike Horovod's function, it also accepts
    bfloat16, complex and channels-last tensors.

    Args:
        params: a model's `state_dict()`, `named_parameters()` or `parameters()`.
        root_rank: the rank whose values all ranks get.

    Raises:
        ValueError: if `params` is not such a collection, or holds something other than a tensor.
    """
    if isinstance(params, Mapping):
        pairs = sorted(params.items())
    elif isinstance(params, Iterable) and not isinstance(params, (Tensor, str)):
        pairs = [item if isinstance(item, tuple) else (i, item) for i, item in enumerate(params)]
    else:
        raise ValueError(f"invalid params of type: {type(params)}. Pass model.state_dict().")
    for name, tensor in pairs:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} is no tensor. Send it with hvd.broadcast_object.")

    pending = []
    for index, (name, tensor) in enumerate(pairs):
        target = tensor.detach()
        staged = (target.cpu() if needs_staging(target) else target).contiguous()
        wire = torch.view_as_real(staged) if staged.is_complex() else staged
        # Send any other dtype as one of the same size, so that Horovod still checks the shapes.
        if wire.dtype not in _SENT_AS_THEY_ARE:
            wire = wire.view(_STAND_INS_BY_BYTES[wire.element_size()])
        label = index if name is None else name
        handle, pins = enqueue_pinned(
            hvd.broadcast_async_, wire, root_rank, f"hvd_sparse.{label!a}"
        )
        pending.append((handle, target, staged, pins))
    for handle, target, staged, _ in pending:
        hvd.synchronize(handle)
        if staged is not target and hvd.rank() != root_rank:
            target.copy_(staged)


@dataclass(frozen=True)
class _Blank:
    """Describes one of the root's tensors, so that another rank can allocate room for it."""

    like: Tensor  # on the meta device
    on_host: bool

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty_like(self.like, device="cpu" if self.on_host else device)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Replaces every rank's optimizer state and hyperparameters with those of the root rank.

    Every rank must call it, and it waits for all. It also copies the root's place in the warm-up,
    and the state of any optimizer that this one wraps. Unlike Horovod's function, it changes no
    weight. Like Horovod's, it leaves zeros in `.grad` if the root has no state yet.

    Args:
        optimizer: a plain optimizer, or a `DistributedOptimizer`.
        root_rank: the rank whose state all ranks get.
        model: the optimizer's model. It only tells which parameters have sparse gradients.

    Raises:
        ValueError: on every rank, if `root_rank` is out of range, or if the ranks' optimizers
            differ in their groups or their parameters' shapes.
    """
    is_root = hvd.rank() == root_rank
    optimizers, all_hooks = optimizers_within(optimizer), hooks_within(optimizer)
    with torch.inference_mode(False):  # the optimizer will update these tensors in place
        has_state, saves_more = _compare(optimizer, optimizers, root_rank)
        if not has_state:
            _create_state(optimizer, model)
        own = [hooks.session.progress for hooks in all_hooks]
        roots = hvd.broadcast_object(own, root_rank, "hvd_sparse.position")
        if saves_more:
            first = parameters_of(optimizer)[0]
            (saved,) = _broadcast([optimizer.state_dict()], [first], root_rank)
            if not is_root:
                optimizer.load_state_dict(saved)
        for inner in optimizers:
            _copy_state(inner, root_rank)
    for hooks, progress in zip(all_hooks, roots, strict=False):
        hooks.session.optimizer_state_was_broadcast(progress)
    keep_common_deferred_gradients(all_hooks)


def hooks_within(optimizer: torch.optim.Optimizer) -> list[GradientHooks]:
    return list(filter(None, map(hooks_of, optimizers_within(optimizer))))


def _copy_state(optimizer: torch.optim.Optimizer, root_rank: int) -> None:
    """Gives one optimizer the root's `state` and the options of its `param_groups`.

    It avoids `load_state_dict()`, which would cast the state on every rank but the root.
    """
    parameters, groups = parameters_of(optimizer), optimizer.param_groups
    state = getattr(optimizer, "state", {})
    own = [dict(state.get(parameter, {})) for parameter in parameters]
    shared = {key: value for key, value in state.items() if not isinstance(key, Tensor)}
    options = [{key: group[key] for key in group if key != "params"} for group in groups]
    owners = [*parameters, parameters[0], parameters[0]]
    *own, shared, options = _broadcast([*own, shared, options], owners, root_rank)
    if hvd.rank() != root_rank:
        state.clear()
        state.update({p: held for p, held in zip(parameters, own, strict=True) if held} | shared)
        for group, roots in zip(groups, options, strict=True):
            group.update(roots)


def _broadcast(trees: list[Any], owners: Sequence[Tensor], root_rank: int) -> list[Any]:
    """Returns the root's `trees`. A tensor from a GPU goes to the device of its tree's owner."""
    outlines = tree_map_only(Tensor, _outline, trees)
    outlines = hvd.broadcast_object(outlines, root_rank, "hvd_sparse.optimizer")
    if hvd.rank() != root_rank:
        trees = [_allocate(*pair) for pair in zip(outlines, owners, strict=True)]
    tensors = (leaf for leaf in tree_leaves(trees) if _travels_raw(leaf))
    broadcast_parameters([(f"state.{i}", tensor) for i, tensor in enumerate(tensors)], root_rank)
    return trees


def _compare(
    optimizer: torch.optim.Optimizer, optimizers: Sequence[Any], root_rank: int
) -> tuple[bool, bool]:
    """Checks that all ranks' optimizers have the same parameters, or raises on every rank.

    Returns whether the root has any state, and whether any rank's `state_dict()` holds more than
    `state` and `param_groups` do, as a wrapper optimizer's may.
    """
    shapes = [[tuple(p.shape) for p in group["params"]] for group in optimizer.param_groups]
    saved = optimizer.state_dict()
    direct = {id(held) for inner in optimizers for held in getattr(inner, "state", {}).values()}
    saves_more = saved.keys() != {"state", "param_groups"} or not direct.issuperset(
        map(id, saved["state"].values())
    )
    has_state = bool(direct or saved.get("state"))
    layout = zlib.crc32(repr((shapes, len(optimizers))).encode())
    own = [len(shapes), sum(map(len, shapes)), layout, has_state, saves_more]
    gathered = hvd.allgather(torch.tensor([own], device="cpu"), name="hvd_sparse.optimizer.check")
    reports = gathered.tolist()
    if not 0 <= root_rank < len(reports):
        raise ValueError(f"root_rank must be from 0 to {len(reports) - 1}, not {root_rank}.")
    root = reports[root_rank]
    for rank, report in enumerate(reports):
        if report[:3] != root[:3]:
            raise ValueError(
                f"The optimizer has {root[1]} parameters in {root[0]} groups on rank {root_rank},"
                f" but {report[1]} in {report[0]}, or other shapes, on rank {rank}. Build it alike"
                " on every rank."
            )
    return bool(root[3]), any(report[4] for report in reports)


def _travels_raw(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided


def _outline(tensor: Tensor) -> _Blank | Tensor:
    if not _travels_raw(tensor):
        return tensor.cpu()
    return _Blank(torch.empty_like(tensor, device="meta"), tensor.device.type == "cpu")


def _allocate(outline: Any, parameter: Tensor) -> Any:
    outline = tree_map_only(Tensor, lambda tensor: tensor.to(parameter.device), outline)
    return tree_map_only(_Blank, lambda blank: blank.allocate(parameter.device), outline)


def _create_state(optimizer: torch.optim.Optimizer, model: torch.nn.Module | None) -> None:
    """Creates the optimizer's state with a step on zero gradients, which changes no weight.

    As under Horovod, the zeros stay in any `.grad` that was None, so that training matches.
    """
    modules = model.modules() if model is not None else ()
    sparse = {id(p) for layer in modules if getattr(layer, "sparse", 0) for p in layer.parameters()}
    parameters = parameters_of(optimizer)
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        is_sparse = id(parameter) in sparse or isinstance(optimizer, torch.optim.SparseAdam)
        if is_sparse and parameter.grad is not None:
            parameter.grad = parameter.grad.to_sparse(1)
    # An unwrapped optimizer needs no step, since Horovod's wrapper would drop that state again.
    is_wrapped = type(optimizer).__module__ == hvd.DistributedOptimizer.__module__
    is_ours = isinstance(optimizer, Distributed)  # our `step` restores the weights by itself
    try:
        if is_wrapped and not isinstance(optimizer, torch.optim.LBFGS):
            with (
                torch.no_grad(),
                contextlib.nullcontext() if is_ours else keeping_weights(optimizer),
            ):
                super(type(optimizer), optimizer).step()  # type: ignore[misc]
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                parameter.grad = gradient
