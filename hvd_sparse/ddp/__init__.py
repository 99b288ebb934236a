"""The front end for torch.distributed: `hvd_sparse.ddp.compress(model, optimizer)`."""

from hvd_sparse.ddp.exchange import GradientExchange, compress, should_stop
from hvd_sparse.ddp.starting import init_process_group

__all__ = ["GradientExchange", "compress", "init_process_group", "should_stop"]
