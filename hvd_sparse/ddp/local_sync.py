"""Local steps under DDP, whose own collectives must then stay off the network."""

import inspect
import weakref
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hvd_sparse.ddp import sharded
from hvd_sparse.ddp.hook import DdpSync
from hvd_sparse.reducer.config import Config
from hvd_sparse.sync.local_steps import JOIN_REFUSAL, Phase
from hvd_sparse.sync.parameters import Parameters, optimizers_within
from hvd_sparse.sync.session import Folder
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.diagnose import list_names


def check_whole_replicas(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    inner = [inner for outer in optimizers for inner in optimizers_within(outer)]
    if sharded.is_sharded(model) or any(map(_shares_its_work, inner)):
        raise ValueError(
            "local_steps needs the whole model and optimizer on every rank, and FSDP, ZeRO and some"
            " Muons shard them. Leave local_steps out, or use DistributedDataParallel with a plain"
            " optimizer, such as torch.optim.Muon."
        )
    if isinstance(model, DistributedDataParallel):
        trained = {name for name, weight in model.module.named_parameters() if weight.requires_grad}
        if ignored := sorted(trained.intersection(model.parameters_to_ignore)):
            raise ValueError(
                f"local_steps would average {list_names(ignored)}, which DDP was told to ignore."
                " Move them out of the wrapped module, or leave local_steps out."
            )


def _shares_its_work(optimizer: Optimizer) -> bool:
    """The first Muons update each matrix on one rank, and gather the results in `step()`."""
    kind = type(optimizer)
    code = getattr(inspect.unwrap(kind.step), "__code__", None)
    gathers = code is not None and any(name.startswith("all_gather") for name in code.co_names)
    return gathers or kind.__name__ == "ZeroRedundancyOptimizer"


class LocalDdpSync(DdpSync):
    """Broadcasts the buffers at each exchange, and not in each forward pass.

    Where every node is one rank, it also spares DDP the copies into its buckets.
    """

    def __init__(
        self,
        model: DistributedDataParallel,
        parameters: Parameters,
        transport: Transport,
        config: Config,
    ) -> None:
        super().__init__(model, parameters, transport, config)
        assert self.local is not None
        self._local = self.local
        self._wrapper = weakref.ref(model)  # a script may drop it, and go on with the module
        self._module = model.module
        self._local.after_exchange = self._broadcast_buffers
        self._turned_off: list[str] = []  # of the wrapper's attributes

    def detach(self) -> None:
        super().detach()
        self._turn_on()

    def buffers(self) -> dict[str, Tensor]:
        return dict(self._module.named_buffers())

    def before_local_update(self) -> None:
        if (wrapper := self._wrapper()) is not None and wrapper._join_config.enable:
            raise RuntimeError(f"Join {JOIN_REFUSAL}")
        super().before_local_update()
        self._follow_phase()
        self._is_uncounted |= "require_backward_grad_sync" in self._turned_off

    def after_local_update(self, optimizer_index: int, *, was_applied: bool = True) -> None:
        super().after_local_update(optimizer_index, was_applied=was_applied)
        self._follow_phase()

    def load_feedback(self, directory: Folder) -> None:
        super().load_feedback(directory)
        self._follow_phase()

    def _follow_phase(self) -> None:
        if (wrapper := self._wrapper()) is None or self._local.phase is not Phase.APART:
            self._turn_on()
            return
        # A static graph's first backward pass must reduce.
        skips_hook = all(len(node) == 1 for node in self._local.nodes) and not wrapper.static_graph
        for name in ["broadcast_buffers"] + ["require_backward_grad_sync"] * skips_hook:
            if name not in self._turned_off and getattr(wrapper, name):
                setattr(wrapper, name, False)
                self._turned_off.append(name)

    def _turn_on(self) -> None:
        names, self._turned_off = self._turned_off, []
        if (wrapper := self._wrapper()) is not None:
            for name in names:
                setattr(wrapper, name, True)

    def _broadcast_buffers(self) -> None:
        self._follow_phase()
        if "broadcast_buffers" in self._turned_off and self._model.modules_buffers:
            with self.engine.meter.charging("wait", "buffers"):
                self._model._sync_buffers()
