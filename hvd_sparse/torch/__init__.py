"""The front end for Horovod, a drop-in for `horovod.torch`: `import hvd_sparse.torch as hvd`.

The names imported here replace Horovod's or add to them. Every other public name is Horovod's own.
"""

# ruff: noqa: E402
from typing import Any

from hvd_sparse.transport.horovod_check import import_horovod

_horovod = import_horovod()  # first, so that a missing Horovod is explained

from hvd_sparse.torch import elastic as elastic
from hvd_sparse.torch.broadcasts import broadcast_optimizer_state as broadcast_optimizer_state
from hvd_sparse.torch.broadcasts import broadcast_parameters as broadcast_parameters
from hvd_sparse.torch.joining import join as join
from hvd_sparse.torch.starting import init as init
from hvd_sparse.torch.starting import should_stop as should_stop
from hvd_sparse.torch.wrapping import DistributedOptimizer as DistributedOptimizer
from hvd_sparse.transport.horovod_shutdown import shutdown as shutdown

__all__ = [name for name in vars(_horovod) if not name.startswith("_")]
__all__ += ["should_stop"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_horovod, name)


def __dir__() -> list[str]:
    return __all__
