"""Has a fork server do the work of `python`: forked_python.py FOLDER ARGUMENT...

It lends the program its streams, environment and namespaces, passes signals on, and ends as the
program does. Where the environment would change how Python or torch start, it becomes Python.
"""

import contextlib
import json
import os
import signal
import socket
import sys

READ_AT_START = ("PYTHON", "LD_PRELOAD", "OMP_", "MKL_", "MALLOC_", "TORCH", "ATEN_", "CUDA_")
# These are for launchers. torch sets the last in any process that makes an optimizer.
HARMLESS = (
    "PYTHONUNBUFFERED",
    "TORCHELASTIC_",
    "TORCH_NCCL_",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE",
    "TORCHINDUCTOR_CACHE_DIR",
)
RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "HOROVOD_RANK", "RANK")
FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGWINCH")
# Each has its own seed for hashes, so that ranks iterate over a set in different orders.
SERVERS = 2


def start_settings(environment):
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(READ_AT_START) and not name.startswith(HARMLESS)
    }


def server_of(folder, rank):
    return f"{folder}/{rank % SERVERS}"


def request_fork(address, arguments, environment, streams, namespaces, **options):
    """Returns a connection that gives a line with the pid, and one with the exit status.

    Closing it kills the program.
    """
    request = {
        "arguments": arguments,
        "environment": environment,
        "folder": os.getcwd(),
        "cores": sorted(os.sched_getaffinity(0)),
        "namespaces": namespaces,
        **options,
    }
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"\0"], streams)
    connection.sendall(f"{json.dumps(request)}\n".encode())
    return connection


def main(folder, *arguments):
    with open(f"{folder}/settings.json") as file:
        if json.load(file) != start_settings(os.environ):
            os.execv(sys.executable, [sys.executable, *arguments])
    rank = next((int(os.environ[name]) for name in RANK_VARIABLES if name in os.environ), 0)
    namespaces = [f"/proc/{os.getpid()}/ns/{kind}" for kind in ("user", "net", "uts", "mnt")]
    address = server_of(folder, rank)
    # They take half a second. The tests of exits in tests/faults keep them.
    options = {"skips_torchs_destructors": True}
    connection = request_fork(
        address, arguments, dict(os.environ), [0, 1, 2], namespaces, **options
    )
    replies = connection.makefile()
    pid = int(replies.readline())

    def forward(number, frame):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for name in FORWARDED:
        signal.signal(signal.Signals[name], forward)
    status = int(replies.readline())
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
