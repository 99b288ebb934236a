"""Runs a command once on every host: `python -m hvd_sparse.cluster.ssh HOST,... COMMAND...`.

ssh passes on neither variables nor signals, and leaves a command running when its caller dies. So
a relay on each host reads its orders from standard input: the command with its directory and
variables, and then one signal a line. When that input ends, the relay hangs up on the command.
"""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence

from hvd_sparse.cluster.nodes import HOST_VARIABLE

MODULE = "hvd_sparse.cluster.ssh"
_RELAY = [sys.executable, "-m", MODULE]
_SHELL_VARIABLE = "HVD_SPARSE_SSH"
_POLL_S = 0.05
_SECONDS_TO_END = 45  # torchrun gives its ranks 30
# Variables that describe this host or shell, or that mpirun passes on by itself.
_STAYS_HERE = re.compile(
    r"(SSH|XDG|DBUS|OMPI|PMIX|PRTE|SLURM|SLURMD)_.*|.*_VISIBLE_DEVICES|HOSTNAME|DISPLAY|TMPDIR"
    r"|(OLD)?PWD|SHLVL|_|.*\W.*"
)

Connection = subprocess.Popen[bytes]


def variables_to_pass_on(environ: Mapping[str, str]) -> list[str]:
    return sorted(name for name in environ if not _STAYS_HERE.fullmatch(name))


def run_on_hosts(hosts: Sequence[str], command: Sequence[str]) -> int:
    """Run `command` on all hosts. The first failure ends it everywhere, and gives the status."""
    connections: dict[str, Connection] = {}

    def pass_on(number: int, _: object) -> None:
        for connection in connections.values():
            _send(connection, number)

    try:
        for host in hosts:
            connections[host] = _connect(host, command)
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            signal.signal(number, pass_on)
        return _wait_for_all_or_a_failure(connections)
    finally:
        _hang_up(list(connections.values()))


def _connect(host: str, command: Sequence[str]) -> Connection:
    words = _RELAY
    if host not in ("localhost", socket.gethostname()):
        shell = shlex.split(os.environ.get(_SHELL_VARIABLE) or "ssh -o BatchMode=yes")
        words = [*shell, host, shlex.join(_RELAY)]
    try:
        # In a group of its own, or Ctrl-C would end ssh before the ranks hear of it.
        connection = subprocess.Popen(
            words, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )
    except OSError as error:
        sys.exit(
            f"hvd-sparse run: cannot start {words[0]} ({error.strerror}). Install it, or name"
            f" another remote shell in {_SHELL_VARIABLE}."
        )
    variables = {name: os.environ[name] for name in variables_to_pass_on(os.environ)}
    variables[HOST_VARIABLE] = host
    _send(connection, {"command": command, "directory": os.getcwd(), "variables": variables})
    return connection


def _send(connection: Connection, order: object) -> None:
    assert connection.stdin is not None
    with contextlib.suppress(BrokenPipeError, ValueError):  # it has ended, as its status will show
        connection.stdin.write(json.dumps(order).encode() + b"\n")


def _wait_for_all_or_a_failure(connections: Mapping[str, Connection]) -> int:
    while True:
        statuses = {host: connection.poll() for host, connection in connections.items()}
        for host, status in statuses.items():
            if status:
                print(f"hvd-sparse run: {host} ended with status {status}.", file=sys.stderr)
                return _as_in_a_shell(status)
        if None not in statuses.values():
            return 0
        time.sleep(_POLL_S)


def _hang_up(connections: Sequence[Connection]) -> None:
    for connection in connections:
        assert connection.stdin is not None
        connection.stdin.close()
    deadline = time.monotonic() + _SECONDS_TO_END
    for connection in connections:
        try:
            connection.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            connection.kill()


def relay() -> int:
    # Unbuffered, since Python cannot exit while a thread holds the lock of a buffer.
    orders = open(0, "rb", buffering=0)  # noqa: SIM115
    first_order = json.loads(orders.readline())
    try:
        process = subprocess.Popen(
            first_order["command"],
            cwd=first_order["directory"],
            env=os.environ | first_order["variables"],
            stdin=subprocess.DEVNULL,
        )
    except OSError as error:
        sys.exit(f"hvd-sparse run: {socket.gethostname()} needs the same paths: {error}")

    def follow_orders() -> None:
        for line in orders:
            process.send_signal(int(line))
        process.send_signal(signal.SIGHUP)

    threading.Thread(target=follow_orders, daemon=True).start()
    return _as_in_a_shell(process.wait())


def _as_in_a_shell(status: int) -> int:
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(run_on_hosts(sys.argv[1].split(","), sys.argv[2:]) if sys.argv[1:] else relay())
