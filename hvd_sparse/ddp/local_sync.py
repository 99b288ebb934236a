"""Keeps DDP's own collectives off the network while the nodes take local steps."""

import weakref

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hvd_sparse.ddp.hook import DdpSync
from hvd_sparse.engine.config import Config
from hvd_sparse.training.local_steps import JOIN_REFUSAL, Phase
from hvd_sparse.training.parameters import Parameters
from hvd_sparse.training.replica import Folder
from hvd_sparse.transport.base import World


class LocalDdpSync(DdpSync):
    """Broadcasts the buffers at each exchange, and not in each forward pass.

    Where every node is one rank, it also spares DDP the copies into its buckets.
    """

    def __init__(
        self, model: DistributedDataParallel, parameters: Parameters, world: World, config: Config
    ) -> None:
        super().__init__(model, parameters, world, config)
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
        are_ranks_alone = all(len(node) == 1 for node in self._local.nodes)
        for name in ["broadcast_buffers"] + ["require_backward_grad_sync"] * are_ranks_alone:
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
