"""A `DistributedDataParallel` wrapper, as a session sees it."""

import weakref

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.sync.model import Model
from hvd_sparse.torch_private import broadcast_buffers, is_in_join


class WrappedModel(Model):
    """Keeps DDP's own collectives off the network while the nodes step by themselves.

    The buffers are then broadcast at each sync, and not in each forward pass. Where every node is
    one rank, DDP is also spared the copies into its buckets.
    """

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = weakref.ref(wrapper)  # a script may drop it, and go on with the module
        self._module = wrapper.module
        self._turned_off: list[str] = []  # of the wrapper's attributes
        self.skips_hook = False

    def buffers(self) -> dict[str, Tensor]:
        return dict(self._module.named_buffers())

    def may_join(self) -> bool:
        return (wrapper := self._wrapper()) is not None and is_in_join(wrapper)

    def confine_to(self, nodes: Nodes | None) -> None:
        if (wrapper := self._wrapper()) is None or nodes is None:
            names, self._turned_off = self._turned_off, []
            for name in () if wrapper is None else names:
                setattr(wrapper, name, True)
            self.skips_hook = False
            return
        # A static graph's first backward pass must reduce.
        skips_hook = all(len(node) == 1 for node in nodes) and not wrapper.static_graph
        for name in ["broadcast_buffers"] + ["require_backward_grad_sync"] * skips_hook:
            if name not in self._turned_off and getattr(wrapper, name):
                setattr(wrapper, name, False)
                self._turned_off.append(name)
        self.skips_hook = "require_backward_grad_sync" in self._turned_off

    def parameters_were_replaced(self, *, are_alike: bool) -> None:
        wrapper = self._wrapper()
        is_due = are_alike and "broadcast_buffers" in self._turned_off
        if is_due and wrapper is not None and wrapper.modules_buffers:
            broadcast_buffers(wrapper)
