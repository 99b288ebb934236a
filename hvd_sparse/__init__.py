"""Compressed allreduce with error feedback for PyTorch, under DDP, FSDP2 or Horovod.

Start with `hvd_sparse.ddp.compress`, or under Horovod with `hvd_sparse.torch.DistributedOptimizer`.
`CompressedAllreduce` reduces a single tensor, outside any optimizer.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from hvd_sparse.version import VERSION

if TYPE_CHECKING:
    from hvd_sparse.codecs import Codec, Spec, parse_spec
    from hvd_sparse.errors import (
        DisagreementError,
        ExchangeError,
        FeedbackError,
        StallError,
    )
    from hvd_sparse.reducer.op import CompressedAllreduce
    from hvd_sparse.training.sampler import LoadBalancingBatchSampler

__version__ = VERSION
__all__ = [
    "Codec",
    "CompressedAllreduce",
    "DisagreementError",
    "ExchangeError",
    "FeedbackError",
    "LoadBalancingBatchSampler",
    "Spec",
    "StallError",
    "parse_spec",
]

# Each name's module is imported on first use, so that the command line starts without torch.
_HOMES = {
    "CompressedAllreduce": "reducer.op",
    "DisagreementError": "errors",
    "ExchangeError": "errors",
    "FeedbackError": "errors",
    "StallError": "errors",
    "LoadBalancingBatchSampler": "training.sampler",
    "Codec": "codecs",
    "Spec": "codecs",
    "parse_spec": "codecs",
}


def __getattr__(name: str) -> Any:
    if name in ("ddp", "optim"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] != "codecs" and sys.modules.get("horovod.torch") is not None:
        import_module(f"{__name__}.transport.horovod")  # lets elastic training retry our errors
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
