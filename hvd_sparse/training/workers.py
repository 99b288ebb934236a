"""Keeps a rank's DataLoader workers alive through a request to stop.

Slurm signals every process of a job, and a rank whose workers die never gets to save. So a worker
ignores a signal that its rank catches. The rank's own SIGTERM still ends it, and so does any
signal once the rank is gone.
"""

import multiprocessing
import signal
from multiprocessing import forkserver
from typing import Any

from hvd_sparse import _native

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def survive_with(rank_pid: int) -> None:
    """Makes this process ignore the stop signals that the process `rank_pid` catches."""
    for number in STOP_SIGNALS:
        _native.survive_with(rank_pid, number)


def protect_loaders() -> None:
    """Makes the workers that start from now on call `survive_with`."""
    # The import is local, so that the fork server can load this module without torch.
    from hvd_sparse.torch_private import after_worker_signal_handlers

    def set_handlers() -> None:
        if (rank := multiprocessing.parent_process()) and rank.pid:
            survive_with(rank.pid)

    after_worker_signal_handlers(set_handlers)  # torch's handlers replace the inherited ones
    # A fork server's workers end with it, so it must survive too. The public setter of the modules
    # that it preloads would drop the earlier ones.
    server: Any = forkserver._forkserver
    server._preload_modules = [*server._preload_modules, f"{__package__}.fork_server"]
