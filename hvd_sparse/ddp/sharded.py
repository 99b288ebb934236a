"""FSDP2: a model is sharded inside each node, and its shards are reduced between the nodes.

FSDP's own hybrid sharding would make a dense allreduce before any hook of ours could run. So FSDP
gets the node's mesh alone, and each rank reduces its shards with the ranks that hold the same ones.
"""

import dataclasses
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hvd_sparse.ddp.backward_sync import BackwardSync, after_backward
from hvd_sparse.engine.checkpoint import Shard
from hvd_sparse.engine.config import Config
from hvd_sparse.training.parameters import Gradients, Parameters, local_part
from hvd_sparse.transport import c10d, wait
from hvd_sparse.transport.base import World
from hvd_sparse.transport.handshake import gather_json

_EXAMPLE = """
    mesh = init_device_mesh(device, (nodes, ranks_per_node), mesh_dim_names=("across", "within"))
    fully_shard(model, mesh=mesh["within"])
    hvd_sparse.ddp.compress(model, optimizer, group=mesh.get_group("across"))"""


def is_sharded(model: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # importing it takes a second
    return any(isinstance(part, getattr(fsdp, "FSDPModule", ())) for part in model.modules())


def check_shards(model: nn.Module, group: Any) -> Any:
    """Returns the group to reduce over."""
    if group is None:
        raise ValueError(f"A sharded model needs group=, the ranks with the same shard:{_EXAMPLE}")
    peers = set(dist.get_process_group_ranks(c10d.check_group(group))) - {dist.get_rank()}
    for name, weight in model.named_parameters():
        mesh = getattr(weight, "device_mesh", None)
        if mesh is None and weight.requires_grad:
            raise ValueError(
                f"{name} is not sharded. Apply fully_shard to the whole model last, and call"
                " compress() before the first forward pass."
            )
        if mesh is not None and not peers.isdisjoint(mesh.mesh.flatten().tolist()):
            raise ValueError(
                f"FSDP already reduces {name} among ranks of group=, with no compression. Shard"
                f" within each node only:{_EXAMPLE}"
            )
    return group


def _agree_on_shard(model: nn.Module, world: World, timeout_s: float) -> int:
    """Different shards may have one shape, so no later check would notice a wrong group."""
    mesh: Any = next(w.device_mesh for w in model.parameters() if hasattr(w, "device_mesh"))
    own: int = mesh.mesh.flatten().tolist().index(dist.get_rank())
    label = "compress(), which every rank must call"
    shards = gather_json(wait.Waiter(world, timeout_s, 0), "hvd_sparse.shard", own, label)
    if set(shards) != {own}:
        raise ValueError(
            f"The ranks {list(world.ranks)} of group= hold different shards, {shards}. Pass the"
            f" group of those that hold the same one:{_EXAMPLE}"
        )
    return own


class _ShardGradients(Gradients):
    """This rank's shard of each `.grad`."""

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        super().__init__({name: local_part(weight) for name, weight in parameters.items()})
        self._parameters = parameters

    def get(self, name: str) -> Tensor | None:
        gradient = self._parameters[name].grad
        return None if gradient is None else local_part(gradient)

    def put(self, name: str, tensor: Tensor) -> None:
        raise NotImplementedError("a shard's gradient is never sparse")

    def dense(self, name: str) -> Tensor:
        if (weight := self._parameters[name]).grad is None:
            weight.grad = torch.zeros_like(weight)
        return super().dense(name)


class _Shards(Parameters):
    """Parameters of which this rank holds a part."""

    def gradients(self) -> Gradients:
        return _ShardGradients(self.active())

    def shapes(self) -> dict[str, list[int]]:
        return {name: list(local_part(weight).shape) for name, weight in self.all().items()}


class ShardedSync(BackwardSync):
    """Reduces the gradients of a model that `fully_shard` has sharded."""

    def __init__(
        self, model: nn.Module, parameters: Parameters, world: World, config: Config
    ) -> None:
        self._shard_index = _agree_on_shard(model, world, config.timeout_s)
        super().__init__(
            _Shards(parameters.optimizers, parameters.all(), parameters.wrappers), world, config
        )
        self._is_finish_queued = False
        self._overlaps = not config.staleness
        self.parameters.watch(self._on_gradient)
        on_output = torch.compiler.disable(lambda _, __, output: self._watch_output(output))
        self.handles.append(model.register_forward_hook(on_output))

    def shard(self) -> Shard:
        # With tensor parallelism, only the weights that it splits know the whole mesh.
        weights = self.parameters.all().values()
        meshes: list[Any] = [w.device_mesh for w in weights if hasattr(w, "device_mesh")]
        mesh, own = max(meshes, key=lambda mesh: mesh.size()), self.engine.waiter()
        groups = [group for group in mesh.get_all_groups() if group.size() > 1]
        worlds = [c10d.shared_world(group, own.timeout_s) for group in groups]
        axes = [dataclasses.replace(own, world=world) for world in worlds]
        number = mesh.mesh.flatten().tolist().index(dist.get_rank())
        return Shard(axes, list(mesh.shape), number, self._shard_index)

    def _watch_output(self, output: Any) -> None:
        """A shard has no hook that comes before FSDP adds to its gradient."""
        if torch._C._current_graph_task_id() == -1:  # and so no recomputation
            self.engine.drop_step()  # of a backward pass that raised
            self._is_finish_queued = False
        for leaf in tree_leaves(vars(output) if dataclasses.is_dataclass(output) else output):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf.register_hook(lambda _: self._begin_backward())

    def _begin_backward(self) -> None:
        """Best called from the output, since a reentrant checkpoint has a pass of its own."""
        with self.lock:
            if not self._is_finish_queued:
                self._is_finish_queued = True
                self.review_last_result()
                after_backward(self._finish_backward)  # and so after FSDP's own last work

    def _on_gradient(self, name: str) -> None:
        """FSDP calls a shard's hooks after its reduce-scatter."""
        with self.lock:
            engine = self.engine
            engine.meter.charge(*(("backward", name) if engine.is_pending else ("forward",)))
            if not engine.is_pending:
                self._begin_backward()
                self.begin(self.parameters.gradients())
            if name in engine.tensors.order and engine.round and name in engine.round.started:
                raise RuntimeError(
                    f"FSDP reduced {name} twice in one backward pass, and its first part has left."
                    " Checkpoint with use_reentrant=False, and call each sharded block only once."
                )
            engine.tensors.order[name] = None
            if self._overlaps and not engine.is_alone and name in engine.tensors.templates:
                engine.offer(name)
            engine.poll()
            engine.meter.charge("overhead")

    def _finish_backward(self) -> None:
        with self.lock:
            self._is_finish_queued = False
            if self.engine.is_pending:  # which it is not after set_requires_gradient_sync(False)
                self.engine.meter.charge("backward")
                self.reduce()
                self.note_results()
