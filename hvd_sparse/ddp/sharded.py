"""The front end for FSDP2: a model is sharded inside each node, and reduced between the nodes.

FSDP's own hybrid sharding would make a dense allreduce before any hook of ours could run. So FSDP
gets the node's device mesh alone, and each rank reduces its shards with the ranks that hold the
same ones. That happens where hybrid sharding would make its allreduce: after a unit's
reduce-scatter, unless the script has turned gradient sync off. The results are in `.grad` when FSDP
ends its backward pass.
"""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hvd_sparse.checkpoint.saving import Shard
from hvd_sparse.ddp import fsdp_units
from hvd_sparse.ddp.first_weights import broadcast_weights
from hvd_sparse.ddp.front_end import FrontEnd
from hvd_sparse.ddp.fsdp_units import Call, Unit
from hvd_sparse.devices import device_of
from hvd_sparse.errors import DisagreementError
from hvd_sparse.sync.every_step import Flushed
from hvd_sparse.sync.model import Model
from hvd_sparse.sync.options import Options
from hvd_sparse.sync.parameters import Gradients, Parameters
from hvd_sparse.sync.session import Session
from hvd_sparse.torch_private import (
    after_backward,
    is_in_backward,
    local_part,
    may_have_backward,
    shard_offsets,
    tree_leaves,
)
from hvd_sparse.transport import c10d
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.handshake import gather_json
from hvd_sparse.transport.work import Waiter, Work

_EXAMPLE = """
    mesh = init_device_mesh(device, (nodes, ranks_per_node), mesh_dim_names=("across", "within"))
    fully_shard(model, mesh=mesh["within"])
    hvd_sparse.ddp.compress(model, optimizer, group=mesh.get_group("across"))"""


def is_sharded(model: nn.Module) -> bool:
    return bool(fsdp_units.sharded_modules(model))


def check_shards(model: nn.Module, group: Any) -> Any:
    """Returns the process group to reduce over, or raises if the model is sharded wrongly."""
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


def _agree_on_shard(model: nn.Module, waiter: Waiter) -> int:
    """Returns this rank's index in its device mesh, or raises if the group's ranks have others.

    Different shards may have the same shape, so no later check would notice a wrong group.
    """
    mesh: Any = next(w.device_mesh for w in model.parameters() if hasattr(w, "device_mesh"))
    own: int = mesh.mesh.flatten().tolist().index(dist.get_rank())
    label = "compress(), which every rank must call"
    shards = gather_json(waiter, "hvd_sparse.shard", own, label)
    if set(shards) != {own}:
        raise ValueError(
            f"The ranks {list(waiter.transport.ranks)} of group= hold different shards,"
            f" {shards}. Pass the group of those that hold the same one:{_EXAMPLE}"
        )
    return own


class _ShardGradients(Gradients):
    """Gives the reducer this rank's shard of each `.grad`."""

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
    """The parameters of a sharded model, of which this rank holds a part."""

    def gradients(self) -> Gradients:
        return _ShardGradients(self.active())


class _ShardedModel(Model):
    """The session's view of a model that `fully_shard` has sharded."""

    is_sharded = True

    def __init__(self, model: nn.Module, parameters: Parameters, waiter: Waiter) -> None:
        self._shard_index = _agree_on_shard(model, waiter)
        self.module = model
        self._weights = parameters.all()
        self._waiter = waiter  # for the ranks that hold the same shard
        self._buffers = model.named_buffers
        self.has_first_weights = waiter.transport.size == 1
        self.units = fsdp_units.units_of(model, parameters.all())

    def buffers(self) -> dict[str, Tensor]:
        return {name: held for name, held in self._buffers() if not held.is_meta}

    def shard(self) -> Shard:
        mesh = self._whole_mesh()
        number = mesh.mesh.flatten().tolist().index(dist.get_rank())
        places = {
            name: [[0] * w.dim() if local_part(w) is w else shard_offsets(w), list(w.shape)]
            for name, w in self._weights.items()
        }
        return Shard(self._axes(), list(mesh.shape), number, self._shard_index, places)

    def largest_in_node(self, value: float) -> float:
        for axis in self._axes():
            value = max(gather_json(axis, "hvd_sparse.largest", value, "the gradient's norm"))
        return value

    def _whole_mesh(self) -> Any:
        """Returns the largest mesh. With tensor parallelism, only the split weights have it."""
        meshes: list[Any] = [
            w.device_mesh for w in self._weights.values() if hasattr(w, "device_mesh")
        ]
        return max(meshes, key=lambda mesh: mesh.size())

    def _axes(self) -> list[Waiter]:
        """Returns a waiter for each dimension of the device mesh that has several ranks."""
        groups = [group for group in self._whole_mesh().get_all_groups() if group.size() > 1]
        transports = [c10d.shared_transport(group, self._waiter.timeout_s) for group in groups]
        return [dataclasses.replace(self._waiter, transport=transport) for transport in transports]

    def parameters_were_replaced(self) -> None:
        self.has_first_weights = True
        self._reshard()

    def share_first_weights(self) -> None:
        """Broadcasts the first node's weights, once. Every rank must call it, and it waits."""
        if not self.has_first_weights:
            self._reshard()
            broadcast_weights(self._waiter, {**self._weights, **self.buffers()})
            self.has_first_weights = True

    def _reshard(self) -> None:
        """Drops the gathered copies that FSDP may have kept, since the shards are changing."""
        for unit in self.units:
            unit.reshard()


@dataclasses.dataclass
class _Pass:
    """Records what has happened since the last backward pass ended."""

    # Each unit's forward calls that the backward pass has not come through yet.
    calls: Counter[Unit] = dataclasses.field(default_factory=Counter)
    # The shards that FSDP has just added to, and the stream on which it did.
    added: dict[str, Any] = dataclasses.field(default_factory=dict)
    used: dict[str, Any] = dataclasses.field(default_factory=dict)  # the same, after `_take`
    ready: set[str] = dataclasses.field(default_factory=set)  # marked ready, so maybe launched
    reopened: set[str] = dataclasses.field(default_factory=set)  # added to after they were ready
    is_finish_queued: bool = False


class ShardedFrontEnd(FrontEnd):
    """Reports to the session the backward passes of a model that `fully_shard` has sharded."""

    def __init__(
        self, model: nn.Module, parameters: Parameters, transport: Transport, options: Options
    ) -> None:
        waiter = Waiter(transport, options.config.timeout_s, 0)
        self._model = _ShardedModel(model, parameters, waiter)
        shards = _Shards(parameters.optimizers, parameters.all(), parameters.wrappers)
        super().__init__(Session(shards, transport, options, self._model))
        self._weights = parameters.all()
        self._nodes = transport.size
        self._gradients = Gradients({})  # of the reduction that has begun
        # Gradients that are summed within the node, but may not be sent to other nodes yet. They
        # are kept out of `.grad`, so the script cannot see them.
        self._held_back: dict[str, Tensor] = {}
        self._pass = _Pass()
        shards.watch(self._on_gradient)
        on_output = torch.compiler.disable(lambda _, __, output: self._watch_output(output))
        self._handles.append(model.register_forward_hook(on_output))
        self._interceptions = fsdp_units.intercept_passes(
            model, end=self._around_end, reset=self._around_reset
        )
        for unit in self._model.units:
            self._interceptions += unit.intercept(
                pre_forward=self._around_pre_forward,
                post_forward=self._around_post_forward,
                post_backward=self._around_post_backward,
            )

    @property
    def _overlaps(self) -> bool:
        return self.session.sync.overlaps and not self.session.reducer.is_alone

    def detach(self) -> None:
        super().detach()
        while self._interceptions:
            self._interceptions.pop().remove()

    def flush(self, gradients: Gradients, derived: object = ()) -> Flushed:
        if self.session.sync.lets_replicas_differ and not self._model.has_first_weights:
            return Flushed.NOTHING  # a sync would average weights that are yet to be broadcast
        return super().flush(gradients, derived)

    def _around_pre_forward(self, _: Unit, pre_forward: Call) -> Any:
        if not is_in_backward() and (
            self._pass.is_finish_queued or self.session.reducer.is_pending
        ):
            self._drop_pass()  # the last backward pass raised, and never finished
        # Only at a forward pass are the weights sure to be loaded. One without gradients must not
        # wait for the other nodes, since an evaluation may run on one node alone.
        if torch.is_grad_enabled():
            self._model.share_first_weights()
            self.session.before_forward()
        return pre_forward()

    def _around_post_forward(self, unit: Unit, post_forward: Call) -> Any:
        if may_have_backward() and not is_in_backward():
            self._pass.calls[unit] += 1
        return post_forward()

    def _watch_output(self, output: Any) -> None:
        """Hooks the model's output, so that `_finish_pass` follows the outermost backward pass.

        A reentrant checkpoint runs a nested backward pass, which ends too early.
        """
        for leaf in tree_leaves(vars(output) if dataclasses.is_dataclass(output) else output):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf.register_hook(lambda _: self._queue_finish())

    def _queue_finish(self) -> None:
        with self.session.lock:
            if is_in_backward() and not self._pass.is_finish_queued:
                self._pass.is_finish_queued = True
                # FSDP may queue its own last work later. The nested callback runs after that.
                after_backward(lambda: after_backward(self._finish_pass))

    def _on_gradient(self, name: str) -> None:
        """Notes a shard's stream. FSDP calls this after the reduce-scatter, on that stream."""
        self._pass.added[name] = device_of(self._weights[name].device).stream()

    def _around_post_backward(self, unit: Unit, post_backward: Call) -> None:
        """Lets FSDP reduce-scatter a unit, and marks its shards ready if no more is to come."""
        with self.session.lock:
            current, holds_back = self._pass, not unit.requires_all_reduce
            self._queue_finish()
            current.calls[unit] -= 1
            if not holds_back and not self.session.reducer.is_pending:
                self._review_last_result()
            aside = [
                n for n in unit.names if holds_back or n in current.ready or n in self._held_back
            ]
            self._swap_with_held_back(aside)
            try:
                with unit.sharing_its_divisor_with(self._nodes):
                    post_backward()
            finally:
                self._swap_with_held_back(aside)
            added = {name: current.added.pop(name) for name in unit.names if name in current.added}
            if holds_back:
                return
            for name, stream in added.items():
                self._take(name, stream)
            if self._overlaps and current.calls[unit] <= 0:
                for name in unit.names:
                    if name in current.used and name not in current.ready:
                        self._mark_ready(name)
            self.session.reducer.poll()
            self.session.reducer.meter.charge("overhead")

    def _swap_with_held_back(self, names: Collection[str]) -> None:
        """Swaps each `.grad` with its held-back sum, since FSDP adds to whatever is in `.grad`."""
        for name in names:
            weight = self._weights[name]
            gradient, weight.grad = weight.grad, self._held_back.pop(name, None)
            if gradient is not None:
                self._held_back[name] = gradient

    def _take(self, name: str, stream: Any) -> None:
        """Adds a shard's new gradient, and its held-back sum, to the present reduction."""
        reducer, weight = self.session.reducer, self._weights[name]
        reducer.meter.charge(*(("backward", name) if reducer.is_pending else ("forward",)))
        if not reducer.is_pending:
            self._gradients = self.session.parameters.gradients()
            self.session.backward_begins(self._gradients)
        self._gradients.order[name] = None
        self._pass.used[name] = stream
        if name in self._pass.ready:
            self._pass.reopened.add(name)
        elif (earlier := self._held_back.pop(name, None)) is not None:
            if weight.grad is None:
                weight.grad = earlier
            else:
                with device_of(weight.device).on(stream), torch.no_grad():
                    local_part(weight.grad).add_(local_part(earlier))

    def _mark_ready(self, name: str) -> None:
        weight: Any = self._weights[name]
        # FSDP may still be copying an offloaded gradient to the host.
        is_offloaded = weight.device.type != weight.device_mesh.device_type
        if name in self._gradients.templates and not is_offloaded:
            self._pass.ready.add(name)
            with device_of(weight.device).on(self._pass.used[name]):
                self.session.grad_ready(name)
            self.session.reducer.poll()

    def _around_end(self, end: Call) -> None:
        end()
        if not is_in_backward():  # a pipeline reduces after its last backward pass
            self._finish_pass()

    def _around_reset(self, reset: Call) -> None:
        reset()
        self._drop_pass()

    def _drop_pass(self) -> None:
        self.session.reducer.abort()
        self._held_back = {}
        self._pass = _Pass()

    @torch.no_grad()
    def _finish_pass(self) -> None:
        with self.session.lock:
            for name, stream in self._pass.added.items():  # shards that are in none of our units
                self._take(name, stream)
            finished, self._pass = self._pass, _Pass()
            if not finished.used:
                return
            self.session.reducer.meter.charge("backward")
            self._reduce_pass(finished)
            if finished.reopened:
                # A graph from before the last backward pass has run some units once more, after
                # they were marked ready. Reduce those gradients as a further accumulation pass.
                self._review_last_result()
                for name in sorted(finished.reopened):
                    self._take(name, finished.used[name])
                self._finish_pass()

    def _reduce_pass(self, finished: _Pass) -> None:
        reducer, weights = self.session.reducer, self._weights
        # Wait for FSDP's streams. After set_is_last_backward(False), FSDP has not done so itself.
        for where, stream in {(weights[name].device, on) for name, on in finished.used.items()}:
            device_of(where).follow(stream)
        idle = {}  # a copy of each `.grad` that this rank has not added to
        for name in self._gradients.templates.keys() - finished.used.keys():
            gradient = self._gradients.get(name)
            idle[name] = None if gradient is None else gradient.clone()

        # Collectives match by order, so this one must start where all ranks have launched the same
        # ones: before the reduction, or with overlap, after it.
        usage = None if self._overlaps else self._share_usage(finished)
        self._reduce()
        usage = usage or self._share_usage(finished)
        unused = {}
        if idle or finished.reopened:  # otherwise the counts cannot matter, so do not wait
            *users, reopened = (
                reducer.waiter().wait(usage, list(idle), "unused parameters").tolist()
            )
            users_of = dict(zip(weights, users, strict=True))
            unused = {name: before for name, before in idle.items() if not users_of[name]}
            if finished.reopened and reopened < reducer.waiter().transport.size:
                raise DisagreementError(
                    f"FSDP reduced {min(finished.reopened)} once more than on another node. If a"
                    " backward pass reuses an earlier one's graph, it must do so on all nodes."
                )
        if unused:
            self._return_unused(unused)
        self._results_written()

    def _return_unused(self, earlier: Mapping[str, Tensor | None]) -> None:
        """Puts back the `earlier` gradients of the shards that no rank used."""
        results = {}
        for name, before in earlier.items():
            if (result := self._gradients.get(name)) is not None:
                results[name] = result if before is None else result.float() - before.float()
        for name in results.keys() - self._withhold(earlier.keys(), results):
            if (before := earlier[name]) is None:
                self._weights[name].grad = None
            else:
                self._gradients.dense(name).copy_(before)

    def _share_usage(self, finished: _Pass) -> Work[Tensor]:
        """Starts an allreduce that counts the ranks that used each shard, or reopened any."""
        flags = [*(name in finished.used for name in self._weights), bool(finished.reopened)]
        counts = torch.tensor(flags, dtype=torch.int32, device="cpu")
        return self.session.reducer.waiter().transport.allreduce("hvd_sparse.usage", counts)
