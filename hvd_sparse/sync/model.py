"""What a front end knows of its model beyond the parameters."""

from torch import Tensor

from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.checkpoint.saving import Shard


class Model:
    """The callbacks through which a session reaches the model. Horovod's front end has no model."""

    def buffers(self) -> dict[str, Tensor]:
        """Returns the buffers that differ between nodes for as long as the parameters do."""
        return {}

    def shard(self) -> Shard | None:
        """Returns this rank's place in a sharded model. It needs every rank, and may wait."""
        return None

    def may_join(self) -> bool:
        """Whether a rank that runs out of data would go on serving the others."""
        return False

    def confine_to(self, nodes: Nodes | None) -> None:
        """Keeps the model's own collectives within these nodes, or with None, lets them out."""

    def parameters_were_replaced(self, *, are_alike: bool) -> None:
        """The session has overwritten them: alike on all nodes at a sync, or from a checkpoint."""
