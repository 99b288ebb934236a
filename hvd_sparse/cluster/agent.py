"""The torchrun of one host, which `hvd-sparse run` starts:

    python -m hvd_sparse.cluster.agent HOST:RANKS,... STORE MAX_RESTARTS:MIN_NODES COMMAND...

STORE is the `ADDRESS:PORT` of the first host's rendezvous store. This is torch's own agent, with
three changes. The command's words arrive unchanged, the store listens on that address alone, and
a request to stop leaves the ranks as long as they need to save.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from types import FrameType

import psutil
import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from hvd_sparse.cluster.interfaces import address_towards
from hvd_sparse.cluster.nodes import listed_name
from hvd_sparse.training.launch_check import FRESH_STORE

_TIME_TO_LEAVE = timedelta(seconds=10)
_LAST_CALL_S = 10  # Once MIN_NODES have joined, a restart waits this long for the others.


def main(placement: str, store_address: str, restarts: str, *command: str) -> int:
    hosts = dict(entry.split(":") for entry in placement.split(","))
    node_rank = list(hosts).index(listed_name()) if len(hosts) > 1 else 0
    address, _, port = store_address.rpartition(":")
    # torchrun finds this server by its port and shares it. `store` keeps the server alive.
    store = serve_store(address, int(port)) if node_rank == 0 else None
    port = str(store.port if store else port)
    max_restarts, min_nodes = map(int, restarts.split(":"))
    options = [f"--nproc-per-node={list(hosts.values())[node_rank]}"]
    if max_restarts:
        os.environ[FRESH_STORE] = "1"
        options += [
            f"--nnodes={min_nodes}:{len(hosts)}",
            f"--max-restarts={max_restarts}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={address}:{port}",
            f"--rdzv-conf=is_host=0,last_call_timeout={_LAST_CALL_S}",
            f"--local-addr={address_towards([address]) or address}",
        ]
    else:
        options += [f"--nnodes={len(hosts)}", f"--node-rank={node_rank}"]
        options += [f"--master-addr={address}", f"--master-port={port}"]
    _pass_on_requests_to_stop()
    status = _run_ranks(options, command)
    if status == 0:
        # The store must outlast torchrun's last barrier on all hosts, or they print a traceback.
        with contextlib.suppress(RuntimeError):
            if store is None:
                _say_goodbye(address, int(port), node_rank)
            else:
                store.wait([f"goodbye/{peer}" for peer in range(1, len(hosts))], _TIME_TO_LEAVE)
    return status


def _say_goodbye(address: str, port: int, node_rank: int) -> None:
    client = dist.TCPStore(address, port, timeout=_TIME_TO_LEAVE)  # type: ignore[attr-defined]
    client.set(f"goodbye/{node_rank}", "")


def serve_store(address: str, port: int) -> dist.TCPStore:  # type: ignore[name-defined]
    """Serve the store on one address. It has no password, and by default listens on all."""
    try:
        listener = socket.create_server((address, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        sys.exit(f"hvd-sparse: cannot listen on {address}:{port} ({error}). Try another port.")
    return dist.TCPStore(  # type: ignore[attr-defined]
        address,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def _pass_on_requests_to_stop() -> None:
    """Forward SIGTERM and SIGUSR1 to the ranks, and leave them as long as they need to save.

    torchrun itself dies of SIGUSR1. After SIGTERM it kills its ranks within 30 s, and then fails.
    """
    has_passed_one_on = False

    def pass_on(number: int, _: FrameType | None) -> None:
        nonlocal has_passed_one_on
        ranks = psutil.Process().children()
        if not ranks and not has_passed_one_on:
            sys.exit(128 + number)
        if not has_passed_one_on:
            threading.Thread(target=_forbid_restarts, args=[ranks], daemon=True).start()
        has_passed_one_on = True
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(number)

    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGUSR1, pass_on)


def _forbid_restarts(ranks: Sequence[psutil.Process]) -> None:
    """Ends torchrun if it starts new ranks, as it would for ones that a request to stop killed."""
    while set(psutil.Process().children()) <= set(ranks):
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGHUP)


def _run_ranks(options: list[str], command: Sequence[str]) -> int:
    # torchrun's parser would take some of the command's words for abbreviations of its options.
    args = torchrun.parse_args([*options, "--no-python", "placeholder"])
    args.training_script = command[0]
    # torchrun treats each argument as a template, so a dollar sign must be doubled.
    args.training_script_args = [word.replace("$", "$$") for word in command[1:]]
    args.signals_to_handle = "SIGINT,SIGHUP,SIGQUIT"  # a torch without this option keeps SIGTERM
    try:
        torchrun.run(args)
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        status: int = failure.exitcode
        ending = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
        print(f"hvd-sparse run: rank {rank} on {os.uname().nodename} {ending}.", file=sys.stderr)
        return 128 - status if status < 0 else status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
