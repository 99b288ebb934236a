"""The key-value stores in which the ranks of torch.distributed find each other."""

import socket
import time
from datetime import timedelta
from typing import Any

from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from hvd_sparse.errors import StallError

_POLL_S = 0.05


def serve_store(address: str, timeout: timedelta) -> Any:
    """Returns a new store, on a free port of this address alone. torch's listens everywhere."""
    listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    return TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,  # Before torch 2.8, that server takes no socket.
    )


def unused_part(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Returns the store under a prefix that no earlier attempt of this job has used.

    torchrun keeps its store across restarts. A rank that is quicker than its peer then reads the
    peer's old address, and hangs. The count of restarts is no prefix, since it differs by node.
    So each rank draws a ticket, and rank 0 answers every ticket with its own.

    Every rank must call it, and it waits for all.
    """
    tickets = PrefixStore("hvd_sparse/tickets", store)
    own = tickets.add("drawn", 1)
    late = StallError(
        f"Rank {rank} has waited {timeout.total_seconds():.0f} s for the other ranks to start."
        " Every rank must call init_process_group(). Read the other nodes' output."
    )
    if rank != 0:
        try:
            tickets.wait([f"answer/{own}"], timeout)
        except RuntimeError:
            raise late from None
        attempt = int(tickets.get(f"answer/{own}"))
        tickets.add(f"answered/{attempt}", 1)
        return PrefixStore(f"hvd_sparse/attempt/{attempt}", store)
    deadline, answered = time.monotonic() + timeout.total_seconds(), 0
    while tickets.add(f"answered/{own}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise late
        drawn = tickets.add("drawn", 0)
        for ticket in range(answered + 1, drawn + 1):
            tickets.set(f"answer/{ticket}", str(own))
        answered = drawn
        time.sleep(_POLL_S)
    return PrefixStore(f"hvd_sparse/attempt/{own}", store)
