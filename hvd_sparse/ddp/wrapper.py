"""Gives a session access to a `DistributedDataParallel` wrapper, for local steps."""

import weakref
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.sync.model import Model
from hvd_sparse.sync.parameters import Parameters
from hvd_sparse.torch_private import is_in_join


def named_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name.replace("_orig_mod.", ""): weight for name, weight in module.named_parameters()}


class WrappedModel(Model):
    """The session's view of a DDP wrapper. It turns DDP's collectives off during local steps.

    The buffers are then broadcast at each sync, and not in each forward pass. If every node has one
    rank, DDP's gradient sync is turned off too, which saves the copies into its buckets.
    """

    module: nn.Module

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = weakref.ref(wrapper)  # a script may drop it, and go on with the module
        self.module = wrapper.module
        self._ignored = set(wrapper.parameters_to_ignore)
        self._turned_off: list[str] = []  # the wrapper's flags that we have set to False
        self.skips_hook = False

    def weights(self, parameters: Parameters) -> dict[str, Tensor]:
        return {n: p for n, p in named_weights(self.module).items() if n not in self._ignored}

    def buffers(self) -> dict[str, Tensor]:
        return {n: held for n, held in self.module.named_buffers() if n not in self._ignored}

    def broadcast_buffers(self) -> dict[str, Tensor]:
        return self.buffers() if "broadcast_buffers" in self._turned_off else {}

    def may_join(self) -> bool:
        return (wrapper := self._wrapper()) is not None and is_in_join(wrapper)

    def confine_to(self, nodes: Nodes | None) -> None:
        if (wrapper := self._wrapper()) is None or nodes is None:
            if wrapper is not None and self._turned_off:
                self._turn(wrapper, on=True)
                vars(wrapper).pop("__getstate__", None)
            self._turned_off, self.skips_hook = [], False
            return
        # A static graph's first backward pass must reduce.
        skips_hook = all(len(node) == 1 for node in nodes) and not wrapper.static_graph
        for name in ["broadcast_buffers"] + ["require_backward_grad_sync"] * skips_hook:
            if name not in self._turned_off and getattr(wrapper, name):
                self._turned_off.append(name)
                vars(wrapper)["__getstate__"] = self._plain_state
        self._turn(wrapper, on=False)
        self.skips_hook = "require_backward_grad_sync" in self._turned_off

    def has_run_forward(self) -> bool:
        """Returns whether the wrapper has run a forward pass since the last call.

        With gradient sync off, DDP clears `require_forward_param_sync` in each forward pass.
        """
        wrapper = self._wrapper()
        if wrapper is None or wrapper.require_forward_param_sync:
            return False
        wrapper.require_forward_param_sync = True
        return True

    def share_buffers(self) -> None:
        """Broadcasts rank 0's buffers, through `.data`.

        DDP's own broadcast would change their version counters, which a backward pass may check.
        """
        if (wrapper := self._wrapper()) is None:
            return
        kinds = defaultdict(list)
        for buffer in self.broadcast_buffers().values():
            kinds[buffer.device, buffer.dtype].append(buffer.data)
        for buffers in kinds.values():
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
            dist.broadcast(flat.view(torch.uint8), group=wrapper.process_group, group_src=0)
            for buffer, values in zip(
                buffers, flat.split([b.numel() for b in buffers]), strict=True
            ):
                buffer.copy_(values.view(buffer.shape))

    def _turn(self, wrapper: DistributedDataParallel, *, on: bool) -> None:
        for name in self._turned_off:
            setattr(wrapper, name, on)

    def _plain_state(self) -> Any:
        """Returns the wrapper's state with its flags on: a copy has no hook, so it must reduce."""
        wrapper = self._wrapper()
        assert wrapper is not None
        self._turn(wrapper, on=True)
        try:
            state = type(wrapper).__getstate__(wrapper)
        finally:
            self._turn(wrapper, on=False)
        return {key: value for key, value in state.items() if key != "__getstate__"}
