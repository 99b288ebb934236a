"""The harness for real ranks. It starts them with a deadline, and leaves none behind.

ranks.py runs many cases in one launch, and faults/scenarios.py runs ranks without a launcher.
"""

import atexit
import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import forked_python
import psutil
import pytest

TESTS = Path(__file__).parent
SCRIPTS = TESTS.parent / "scripts"
ON_HOSTS = SCRIPTS / "on-hosts.sh"
BIN = Path(sys.executable).parent
LAUNCHERS = ["mpi", "gloo"]  # Horovod's
JOB_VARIABLE = "HVD_SPARSE_TEST_JOB"
FOLDER_VARIABLE = "HVD_SPARSE_TEST_FOLDER"


def unavailable(reason):
    """Skips the test, except in CI, which must have everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(program):
    path = shutil.which(program, path=f"{BIN}{os.pathsep}{os.environ['PATH']}")
    return path or unavailable(f"{program} is not installed")


def require_hosts():
    for program in ("mpirun", "ip", "tc", "unshare"):
        require(program)
    if os.geteuid() != 0 or run(["unshare", "--net", "--mount", "true"]).returncode:
        unavailable("making network namespaces needs root")


def launcher_command(launcher, ranks):
    """The words that start a command on "mpi", "gloo" or "torchrun", or alone for None."""
    if launcher is None:
        return []
    if launcher == "torchrun":
        options = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
        torchrun = [*python(), "-m", "torch.distributed.run", *options.split(), "--no-python"]
        return ["env", "GLOO_SOCKET_IFNAME=lo", *torchrun, "--nproc-per-node", str(ranks)]
    if launcher == "gloo":
        return [
            *python(),
            require("horovodrun"),
            "--gloo",
            "-np",
            str(ranks),
            "-H",
            f"localhost:{ranks}",
        ]
    options = "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
    return [require("mpirun"), *options.split(), "-np", str(ranks)]


@functools.cache
def _shared_folder():
    """A folder for the whole run. The workers of pytest-xdist inherit it."""
    if FOLDER_VARIABLE not in os.environ:
        # TMPDIR could be too long for a socket's path.
        os.environ[FOLDER_VARIABLE] = tempfile.mkdtemp(dir="/tmp")
        atexit.register(shutil.rmtree, os.environ[FOLDER_VARIABLE], ignore_errors=True)
    return Path(os.environ[FOLDER_VARIABLE])


@functools.cache
def sleepy_yield():
    """The library that sleepy_yield.c describes. A job opts out with an empty LD_PRELOAD."""
    library = _shared_folder() / "sleepy_yield.so"
    if not library.exists():
        source = TESTS / "sleepy_yield.c"
        subprocess.run([require("cc"), "-shared", "-fPIC", source, "-o", library], check=True)
    return str(library)


def environment():
    # A benchmark that ran in this process has chosen an interface, which is not for other jobs.
    inherited = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    return {
        **inherited,
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(TESTS),
        "OMP_NUM_THREADS": "1",
        "LD_PRELOAD": sleepy_yield(),
    }


def _start_fork_server(address):
    """Starts fork_server.py, which ends with this process at the latest."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen()
        return subprocess.Popen(
            [sys.executable, "-u", TESTS / "fork_server.py", str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env=environment(),
        )


@functools.cache
def python():
    """The words that start a Python with torch already imported, which saves seconds a process.

    It takes a script, `-c` or `-m`. Tests of the process tree or of imports need `sys.executable`.
    """
    folder = _shared_folder()
    settings = folder / "settings.json"
    if not settings.exists():
        settings.write_text(json.dumps(forked_python.start_settings(environment())))
        for number in range(forked_python.SERVERS):
            atexit.register(_start_fork_server(folder / str(number)).stdin.close)
    return (sys.executable, "-S", forked_python.__file__, str(folder))


def fork_server(rank):
    """The address of the server that forks this rank."""
    return forked_python.server_of(python()[-1], rank)


class Job:
    """A command and all that it starts, which a mark in the environment identifies."""

    def __init__(self, command, env=None, cwd=None):
        self._mark = uuid.uuid4().hex
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env={**environment(), JOB_VARIABLE: self._mark, **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.kill()
        self.process.wait()
        self._log.close()

    def processes(self):
        """The job's living processes, those that outlived their launcher included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(JOB_VARIABLE) == self._mark:
                    found.append(process)
        return found

    def output(self):
        self._log.seek(0)
        return self._log.read()

    def wait(self, timeout):
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            pytest.fail(f"still running after {timeout} s:\n{self.output()}", pytrace=False)

    def wait_until(self, condition, timeout):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"waited {timeout} s in vain:\n{self.output()}"
            time.sleep(0.05)


def run(command, *, timeout=180, env=None, cwd=None):
    """Runs a command to its end. Its stdout and stderr come back together, as `stdout`."""
    with Job(command, env, cwd) as job:
        return subprocess.CompletedProcess(command, job.wait(timeout), job.output())


def run_ranks(launcher, ranks, command, **options):
    return run([*launcher_command(launcher, ranks), *command], **options)
