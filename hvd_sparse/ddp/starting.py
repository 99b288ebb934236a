"""Starts torch.distributed in a way that survives torchrun's restarts."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from hvd_sparse.transport.stores import unused_part

# torchrun starts all ranks at once, so one that is later than this has probably been lost.
_LATEST_START = timedelta(minutes=5)


def init_process_group(backend: str | None = None, **options: Any) -> None:
    """Does what `torch.distributed.init_process_group` does, and is safe after a restart.

    Every rank must call it, in place of torch's, and it waits for all. After a restart by
    torchrun, torch's own can read the addresses that the last attempt left in the store, and hang.

    Args:
        backend: `"nccl"` or `"gloo"`, as for torch.
        **options: torch's other keywords, such as `timeout` and `device_id`. The rank, the size
            and the store come from torchrun's variables.

    Raises:
        StallError: another rank has not started within five minutes, or within `timeout`.
    """
    timeout = options.get("timeout") or dist.default_pg_timeout
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(min(timeout, _LATEST_START))
    fresh = unused_part(store, rank, size, min(timeout, _LATEST_START))
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size, **options)
    store.set_timeout(timeout)
