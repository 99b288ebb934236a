"""The front end for torch.distributed: `hvd_sparse.ddp.compress(model, optimizer)`."""

from hvd_sparse.ddp.exchange import GradientExchange, compress, should_stop

__all__ = ["GradientExchange", "compress", "should_stop"]
