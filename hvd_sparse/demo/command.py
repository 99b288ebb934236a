"""The demo's options, and the launch of its ranks. Rank 0 prints the progress and the results."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator

from rich.console import Console

from hvd_sparse.cluster import mpi
from hvd_sparse.cluster.launchers import Launch
from hvd_sparse.cluster.tasks import has_horovod
from hvd_sparse.toolkit import arguments, processes

RANKS = 2
_LOG_LINES_SHOWN = 40
# These variables of a surrounding job are dropped. They would place the ranks on other hosts, or
# change Horovod's controller.
_FOREIGN_PREFIXES = (
    *("SLURM_", "PBS_", "LSB_"),
    *("PMI_", "PMIX_", "OMPI_COMM_WORLD_"),
    *("HOROVOD_", "TORCHELASTIC_", "PET_"),
)
# These keep the ranks off the network, and let them share a core.
_SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMPI_MCA_plm": "isolated",  # needs no ssh
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",  # shared memory alone
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compression",
        type=arguments.spec,
        default="quant:4",
        metavar="SPEC",
        help="such as quant:2 or topk:0.01 (default %(default)s)",
    )
    parser.add_argument(
        "--steps",
        type=arguments.positive,
        default=400,
        metavar="N",
        help="training steps of each method (default %(default)s)",
    )
    parser.add_argument(
        "--launcher",
        choices=("mpi", "gloo", "torchrun"),
        help="mpi and gloo train with Horovod, and torchrun with DDP (default: the first of these"
        " that is installed)",
    )


def run(args: argparse.Namespace) -> int:
    processes.interrupt_on_termination()
    launcher = _choose_launcher(args.launcher)
    print("Training a small transformer on the source of Python's standard library.")
    print(f"{RANKS} ranks over {launcher}; both methods get the same weights and batches.")
    sys.stdout.flush()

    console = Console()
    # Under mpirun, a rank cannot tell whether its output ends up on a terminal.
    terminal_width = console.width if console.is_interactive else 0
    rank = [sys.executable, "-m", "hvd_sparse.demo.training"]
    rank += [str(args.steps), args.compression, str(terminal_width)]
    environ = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN_PREFIXES)}
    program = "mpirun" if launcher == "mpi" else "torchrun"
    command = Launch(program, {"localhost": RANKS}, False, environ, {}).command(rank, {})
    with contextlib.ExitStack() as stack:
        stack.callback(console.show_cursor)  # A progress bar hides it, and its rank may be killed.
        if launcher == "gloo":
            environ |= stack.enter_context(_horovod_rendezvous())
        _run_launcher(command, environ | _SETTINGS)
    return 0


def _choose_launcher(wanted: str | None) -> str:
    if wanted == "torchrun" or (wanted is None and not has_horovod()):
        return "torchrun"
    import hvd_sparse.torch as hvd  # The import explains a missing or broken Horovod.

    has_mpi = hvd.mpi_built() and mpi.mpirun_family()
    if wanted == "mpi" and not has_mpi:
        raise ValueError("--launcher mpi needs mpirun and a Horovod with MPI; try --launcher gloo")
    return wanted or ("mpi" if has_mpi else "gloo")


def _run_launcher(command: list[str], environ: dict[str, str]) -> None:
    """Run mpirun or torchrun, which watches the ranks. Show its stderr only if it fails."""
    with subprocess.Popen(
        command,
        env=environ,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
        # Ctrl-C followed by our own signal would make mpirun abandon its ranks.
        start_new_session=True,
        preexec_fn=lambda: processes.end_with_parent(signal.SIGTERM),
    ) as launcher:
        try:
            log = launcher.communicate()[1]
        except KeyboardInterrupt:
            launcher.terminate()
            launcher.communicate()
            raise
    if launcher.returncode:
        lines = log.splitlines()[-_LOG_LINES_SHOWN:]
        print("The ranks' last output:", *lines, sep="\n  | ", file=sys.stderr)
        raise ValueError(
            f"a rank or its launcher failed with status {launcher.returncode}. If the output above"
            " names no remedy, try another --launcher."
        )


@contextlib.contextmanager
def _horovod_rendezvous() -> Iterator[dict[str, str]]:
    """Serve the store at which Horovod's Gloo ranks meet, and yield the variables that name it.

    `horovodrun --gloo` would open this unauthenticated server to the whole network. So the demo
    serves it on loopback, and has torchrun start the ranks.
    """
    from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    with RendezvousHTTPServer(("127.0.0.1", 0), RendezvousHandler, verbose=0) as server:
        server.daemon_threads = True
        server.init(get_host_assignments(parse_hosts(f"localhost:{RANKS}"), RANKS))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield {
                "HOROVOD_CONTROLLER": "gloo",
                "HOROVOD_CPU_OPERATIONS": "gloo",
                "HOROVOD_GLOO_IFACE": "lo",
                "HOROVOD_GLOO_RENDEZVOUS_ADDR": "127.0.0.1",
                "HOROVOD_GLOO_RENDEZVOUS_PORT": str(server.server_port),
            }
        finally:
            server.shutdown()
