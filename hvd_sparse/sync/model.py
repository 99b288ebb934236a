"""What a front end knows of its model beyond the parameters."""

from torch import Tensor, nn

from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.checkpoint.saving import Shard
from hvd_sparse.sync.parameters import Parameters


class Model:
    """The callbacks through which a session reaches the model. Horovod's front end has no model."""

    module: nn.Module | None = None
    is_sharded = False

    def weights(self, parameters: Parameters) -> dict[str, Tensor]:
        """Returns all parameters that the replica has now, frozen ones too."""
        return {**parameters.all(), **parameters.outside_optimizers()}

    def largest_in_node(self, value: float) -> float:
        """Returns the largest value among the shards of this replica. It may wait for them."""
        return value

    def buffers(self) -> dict[str, Tensor]:
        """Returns the buffers that differ between nodes for as long as the parameters do."""
        return {}

    def broadcast_buffers(self) -> dict[str, Tensor]:
        """Returns the buffers in which all nodes take the first one's values at a sync."""
        return {}

    def shard(self) -> Shard | None:
        """Returns this rank's place in a sharded model. It needs every rank, and may wait."""
        return None

    def may_join(self) -> bool:
        """Whether a rank that runs out of data would go on serving the others."""
        return False

    def confine_to(self, nodes: Nodes | None) -> None:
        """Keeps the model's own collectives within these nodes, or with None, lets them out."""

    def share_buffers(self) -> None:
        """The nodes are syncing. Every rank calls it, and it may wait."""

    def parameters_were_replaced(self) -> None:
        """The session has overwritten them, at a sync or from a checkpoint."""
