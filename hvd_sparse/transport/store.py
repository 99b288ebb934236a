"""Serves a key-value store in which ranks find each other."""

import socket
from datetime import timedelta
from typing import Any

from torch.distributed import TCPStore  # type: ignore[attr-defined]


def serve_store(address: str, timeout: timedelta) -> Any:
    """Returns a new store on a free port of this address only. torch would listen on all."""
    listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    return TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,  # Before torch 2.8, the libuv server cannot take an existing socket.
    )
