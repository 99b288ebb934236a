"""The interface through which a session reaches the model, beyond its trained parameters."""

from torch import Tensor, nn

from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.checkpoint.saving import Shard
from hvd_sparse.sync.parameters import Parameters


class Model:
    """Callbacks that a front end overrides. Horovod's has no model, and keeps these defaults."""

    module: nn.Module | None = None
    is_sharded = False

    def weights(self, parameters: Parameters) -> dict[str, Tensor]:
        """Returns all parameters that the replica has now, frozen ones too."""
        return {**parameters.all(), **parameters.outside_optimizers()}

    def largest_in_node(self, value: float) -> float:
        """Returns the largest value among the shards of this replica. It may wait for them."""
        return value

    def buffers(self) -> dict[str, Tensor]:
        """Returns the buffers that can differ between nodes while the parameters do."""
        return {}

    def broadcast_buffers(self) -> dict[str, Tensor]:
        """Returns the buffers that a sync broadcasts from the first node to the others."""
        return {}

    def shard(self) -> Shard | None:
        """Returns this rank's place in a sharded model. Every rank must call it; it may wait."""
        return None

    def may_join(self) -> bool:
        """Tells whether a rank that runs out of data would join, as under DDP's `Join`."""
        return False

    def confine_to(self, nodes: Nodes | None) -> None:
        """Keeps the model's own collectives within each node. None lifts the restriction."""

    def share_buffers(self) -> None:
        """Broadcasts the `broadcast_buffers` at a sync. Every rank calls it, and it may wait."""

    def parameters_were_replaced(self) -> None:
        """Is called after a sync, or the load of a checkpoint, has overwritten the parameters."""
