"""Gives a model the front end that fits it, and a new one when its optimizers change."""

import inspect
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hvd_sparse.ddp import sharded
from hvd_sparse.ddp.front_end import FrontEnd, OneProcessFrontEnd
from hvd_sparse.ddp.hook import DdpFrontEnd, check_wrapper
from hvd_sparse.ddp.wrapper import named_weights
from hvd_sparse.sync.options import Options
from hvd_sparse.sync.parameters import Parameters, optimizers_within, parameters_of
from hvd_sparse.sync.session import Session
from hvd_sparse.torch_private import is_replicated
from hvd_sparse.training.launch_check import check_sees_all_ranks
from hvd_sparse.transport import c10d
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.diagnose import list_names
from hvd_sparse.transport.local import make_local_transports
from hvd_sparse.transport.work import Waiter

if TYPE_CHECKING:
    from hvd_sparse.ddp.checkpoints import Checkpoints

_front_ends: weakref.WeakKeyDictionary[nn.Module, weakref.ref[FrontEnd]] = (
    weakref.WeakKeyDictionary()
)


class Replica:
    """One rank's model and optimizers. Every rank must make it, and that waits for all."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        parameters: Parameters,
        options: Options,
        group: Any,
    ) -> None:
        self._model = weakref.ref(model)  # DDP holds this object in C++, unseen by the collector.
        self._module = bare(model)
        self._group = group
        self.optimizers = optimizers
        self.front_end = self._connect(model, parameters, options)
        if options.local_steps > 1:
            # With no step of its optimizers, nothing would keep the nodes together.
            notice = weakref.WeakMethod(self._notice_optimizer)
            hook = torch.compiler.disable(
                lambda stepped, *_: (method := notice()) and method(stepped)
            )
            weakref.finalize(self, register_optimizer_step_pre_hook(hook).remove)

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Goes on with these optimizers, and the same settings. Every rank must call it."""
        if (
            list(map(id, optimizers)) != list(map(id, self.optimizers))
            and (model := self._model()) is not None
        ):
            parameters = find_parameters(bare(model), optimizers)
            options = self.front_end.session.sync.options.for_optimizers(parameters)
            self.front_end = self._connect(model, parameters, options)
            self.optimizers = list(optimizers)

    def checkpoints(self) -> "Checkpoints":
        """Returns what saves this replica whole, or raises if it is only a part of the job."""
        from hvd_sparse.ddp.checkpoints import Checkpoints  # Its imports from torch take a while.

        model, session = self._module, self.front_end.session
        inner = [inner for outer in self.optimizers for inner in optimizers_within(outer)]
        timeout_s = session.reducer.config.timeout_s
        job: Transport = make_local_transports(["here"])[0]
        if dist.is_available() and dist.is_initialized():
            job = c10d.shared_transport(None, timeout_s)
        shards = max(
            w.device_mesh.size() if hasattr(w, "device_mesh") else 1 for w in model.parameters()
        )
        if self._replicas * shards != job.size or any(map(_shares_its_work, inner)):
            raise ValueError(
                "save_checkpoint() and load_checkpoint() need one model and optimizer that span the"
                " whole job, and not a subgroup, a pipeline stage or ZeRO. Save those yourself,"
                " and call save_feedback() beside that."
            )
        return Checkpoints(self.front_end, model, Waiter(job, timeout_s, 0))

    def _notice_optimizer(self, stepped: Optimizer) -> None:
        """Switches to a new optimizer that is about to step this model in place of ours."""
        session = self.front_end.session
        if session.is_detached or not self.front_end.awaits_step:
            return
        known = {id(inner) for outer in self.optimizers for inner in optimizers_within(outer)}
        if known.isdisjoint(map(id, optimizers_within(stepped))):
            held = set(map(id, parameters_of(stepped)))
            if not held.isdisjoint(map(id, session.parameters.all().values())):
                kept = [o for o in self.optimizers if held.isdisjoint(map(id, parameters_of(o)))]
                self.follow([*kept, stepped])

    def _connect(self, model: nn.Module, parameters: Parameters, options: Options) -> FrontEnd:
        """Makes a front end, which takes over from any that the model had."""
        if options.local_steps > 1:
            _check_local_steps(model, parameters.wrappers)
        earlier = _front_ends[bare(model)]() if bare(model) in _front_ends else None
        if earlier is not None and earlier.session.sync.lets_replicas_differ:
            earlier.session.sync.check_successor(parameters, options)
            earlier.flush(earlier.session.parameters.gradients())
        front_end = _make_front_end(model, parameters, options, self._group)
        self._replicas = front_end.session.reducer.waiter().transport.size
        if earlier is not None:
            front_end.session.take_over(earlier.session)
            earlier.detach()
            replaced = earlier.session.sync.compressing.transport
            if replaced is not None and options.membership is None:  # That keeps its connections.
                replaced.close()
        _front_ends[bare(model)] = weakref.ref(front_end)
        front_end.owner = self  # compression goes on if the script drops what compress() returned
        return front_end


def bare(model: nn.Module) -> nn.Module:
    return model.get_submodule("module") if isinstance(model, DistributedDataParallel) else model


def find_parameters(module: nn.Module, optimizers: Sequence[Optimizer]) -> Parameters:
    named = named_weights(module)
    # Our hooks go on the innermost optimizers, since Accelerate's wrapper may skip a step.
    wrappers = {}
    for outer in optimizers:
        innermost = [o for o in optimizers_within(outer) if len(optimizers_within(o)) == 1]
        wrappers.update({inner: outer if len(innermost) == 1 else inner for inner in innermost})
    updated = {id(parameter) for outer in optimizers for parameter in parameters_of(outer)}
    if updated.isdisjoint(map(id, named.values())) and sharded.is_sharded(module):
        raise ValueError("The optimizer was made before fully_shard(). Make it afterwards.")
    if updated.isdisjoint(map(id, named.values())):
        raise ValueError(
            "The optimizer has none of this model's parameters. Pass the optimizer that updates"
            " them. Under DDP, it cannot be one that holds only master copies."
        )
    return Parameters(list(wrappers), named, list(wrappers.values()))


def _make_front_end(
    model: nn.Module, parameters: Parameters, options: Options, group: Any
) -> FrontEnd:
    weights, timeout_s = parameters.all().values(), options.config.timeout_s
    if isinstance(model, DistributedDataParallel):
        transport = c10d.connect(check_wrapper(model, group), timeout_s, weights)
        return DdpFrontEnd(model, parameters, transport, options)
    if sharded.is_sharded(model):
        across: Transport = make_local_transports(["here"])[0]
        if options.membership is None:  # or else other nodes are in no process group
            across = c10d.connect(sharded.check_shards(model, group), timeout_s, weights)
        return sharded.ShardedFrontEnd(model, parameters, across, options)
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        _refuse_replicate(model)
        raise TypeError(
            f"compress() got a {type(model).__name__}, whose gradients nothing reduces. Wrap it in"
            " DistributedDataParallel first, or pass what accelerator.prepare() returned."
        )
    remedy = (
        "Start the script with torchrun, and pass a DistributedDataParallel or what"
        " accelerator.prepare() returned. Without a GPU, use Accelerator(cpu=True)."
    )
    check_sees_all_ranks("compress()", 1, remedy)
    (alone,) = make_local_transports(["here"])
    return OneProcessFrontEnd(Session(parameters, alone, options))


def _check_local_steps(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    inner = [inner for outer in optimizers for inner in optimizers_within(outer)]
    if any(map(_shares_its_work, inner)):
        raise ValueError(
            "local_steps needs an optimizer that steps with no collective between the nodes, and"
            " ZeRO and some Muons share their work among all ranks. Leave local_steps out, or use a"
            " plain optimizer, such as torch.optim.Muon."
        )
    if isinstance(model, DistributedDataParallel):
        trained = {name for name, weight in model.module.named_parameters() if weight.requires_grad}
        if ignored := sorted(trained.intersection(model.parameters_to_ignore)):
            raise ValueError(
                f"local_steps would average {list_names(ignored)}, which DDP was told to ignore."
                " Move them out of the wrapped module, or leave local_steps out."
            )


def _shares_its_work(optimizer: Optimizer) -> bool:
    """Tells whether `step()` needs all ranks, as in ZeRO and in some implementations of Muon."""
    kind = type(optimizer)
    code = getattr(inspect.unwrap(kind.step), "__code__", None)
    gathers = code is not None and any(name.startswith("all_gather") for name in code.co_names)
    return gathers or kind.__name__ == "ZeroRedundancyOptimizer"


def _refuse_replicate(model: nn.Module) -> None:
    if any(map(is_replicated, model.modules())):
        raise TypeError(
            "replicate() makes its DDP only in the first forward pass, so compress() has nothing to"
            " hook into. Use model = DistributedDataParallel(model) in its place."
        )
