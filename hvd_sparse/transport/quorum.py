"""Asks torchft which nodes are alive. This is the only file that imports it.

torchft's lighthouse forms a quorum of the nodes that ask for one. Its number changes whenever its
members do, or one of them has reported a failure. All else that a `Manager` offers stays unused:
it would listen on every interface, and unpickle what a peer sends.
"""

import os
import socket
from datetime import timedelta
from typing import Any
from unittest import mock

from hvd_sparse.transport.store import serve_store

# torchft reads this as it is imported. By default it prints several lines at every sync.
os.environ.setdefault("RUST_LOG", "warn")
try:
    from torchft import manager as torchft
except ImportError as error:
    raise ImportError(
        f'lighthouse= needs torchft: pip install "hvd_sparse[torchft]". Python says: {error}'
    ) from error

_CONNECT = timedelta(seconds=10)
_QUORUM = timedelta(seconds=90)  # By default, a lighthouse waits 60 s for a node that is late.


class _QuorumRecorder:
    """Stands in for the `Manager`'s process group, and notes where a new quorum should meet."""

    meeting_place: tuple[str, int, int]

    def configure(self, store: str, _: str, rank: int, size: int, *__: object) -> None:
        self.meeting_place = store, rank, size

    def errored(self) -> None:
        return None


class _NoCheckpoints:
    """Stands in for the `Manager`'s checkpoint transport, which would open an HTTP server."""

    def metadata(self) -> str:
        return ""

    def disallow_checkpoint(self) -> None: ...

    def shutdown(self, wait: bool = True) -> None: ...


class Quorum:
    """One node's `Manager`, whose servers listen on `address` alone. The node's first rank has it.

    After any error, close it and make another.
    """

    def __init__(self, lighthouse: str, address: str) -> None:
        self._store = serve_store(address, _CONNECT)
        self._recorder = _QuorumRecorder()
        start_server = torchft.ManagerServer

        def start_bound_server(**settings: Any) -> Any:
            return start_server(**{**settings, "bind": f"{address}:0"})

        with mock.patch.object(torchft, "ManagerServer", start_bound_server):
            self._manager = torchft.Manager(
                pg=self._recorder,
                load_state_dict=None,
                state_dict=None,
                min_replica_size=0,  # The lighthouse has the job's own minimum.
                use_async_quorum=False,
                timeout=_CONNECT,
                quorum_timeout=_QUORUM,
                connect_timeout=_CONNECT,
                rank=0,
                world_size=1,
                store_addr=address,
                store_port=self._store.port,
                lighthouse_addr=f"http://{lighthouse}",
                replica_id=socket.gethostname(),
                hostname=address,
                checkpoint_transport=_NoCheckpoints(),
                init_sync=False,
            )

    def ask(self) -> tuple[str, int, int]:
        """Waits for a quorum. Returns its store as HOST:PORT/PREFIX, this node's rank, the size."""
        self._manager.start_quorum(allow_heal=False)
        return self._recorder.meeting_place

    def report(self, failure: str) -> None:
        """Call it once after each `ask`. After a failure, the next quorum has a new store."""
        if failure:
            self._manager.report_error(RuntimeError(failure))
        self._manager.should_commit()

    def close(self) -> None:
        self._manager.shutdown(wait=False)
