"""Runs jobs whose ranks no launcher watches, on the fork servers of launch.py.

Under MPI, mpirun starts placeholders whose environments the ranks take over. Under Gloo, each job
has its own rendezvous, and under DDP a file. So each rank's exit status is its own, and it ends
through all of torch's destructors.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import launch
import psutil
import pytest
from forked_python import request_fork
from horovod.runner.common.util.hosts import HostInfo, get_host_assignments
from horovod.runner.gloo_run import create_run_env_vars, create_slot_env_vars
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

HERE = Path(__file__).parent
HOSTS_SCRIPT = launch.TESTS.parent / "scripts" / "hosts.sh"
SUBNET = "10.77.0"
JOB_TIMEOUT_S = 120
PATHS = ["native", "portable"]
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": f"{launch.TESTS}{os.pathsep}{HERE}",
    "HOROVOD_CYCLE_TIME": "3",  # many jobs idle side by side
    "HOROVOD_STALL_CHECK_DISABLE": "1",  # on a busy machine it would log the lonely ops
}
PLACEHOLDER = (
    'echo $$ > "$0/$OMPI_COMM_WORLD_RANK.partial"'
    ' && mv "$0/$OMPI_COMM_WORLD_RANK".{partial,placeholder}'
    ' && exec sleep "$1"'
)
DROP_ALL = """
table inet cut {
    chain arriving { type filter hook input priority 0; iifname "eth0" drop; }
    chain leaving { type filter hook output priority 0; oifname "eth0" drop; }
}
"""


@dataclass(frozen=True)
class Scenario:
    """A function of a script in this folder, which every rank calls with `options`."""

    script: str
    function: str
    launcher: str
    path: str = "native"
    options: dict = field(default_factory=dict)
    ranks: int = 2
    on_hosts: bool = False  # one network namespace for each rank
    limit_s: int = JOB_TIMEOUT_S

    def __str__(self):
        words = [self.function, self.launcher, self.path, *map(str, self.options.values())]
        return "-".join(words + [f"{self.ranks}ranks"] * (self.ranks != 2))


def for_jobs(scenarios, extra=()):
    costly = [pytest.param(scenario, marks=pytest.mark.extra) for scenario in extra]
    return pytest.mark.parametrize("job", [*scenarios, *costly], ids=str, indirect=True)


def for_jobs_in_turns(groups):
    """`make test` runs one scenario of each group, and the groups take turns in which one."""
    groups = list(groups)
    usual = [group[turn % len(group)] for turn, group in enumerate(groups)]
    return for_jobs(usual, extra=[job for group in groups for job in group if job not in usual])


@dataclass
class Rank:
    """What one rank of a job has printed and noted, and how it ended."""

    stem: Path
    pid: int | None = None
    status: int | None = None  # None for one that the job left behind on purpose
    ended_at: float | None = None
    output: str = ""
    notes: dict = field(default_factory=dict)  # see rank_tools.note
    _ending: tuple = (None, None)

    def follow(self, connection):
        """Takes the pid from the fork server, and then the status as it arrives."""
        replies = connection.makefile()
        self.pid = int(replies.readline())

        def await_status():
            with connection, replies:
                self._ending = int(replies.readline()), time.monotonic()

        threading.Thread(target=await_status, daemon=True).start()

    def has_ended(self):
        return self._ending[0] is not None

    def refresh(self):
        self.status, self.ended_at = self._ending
        self.output = self._text("output")
        for line in self._text("notes").split("\n")[:-1]:
            self.notes.update(json.loads(line))

    def _text(self, suffix):
        path = Path(f"{self.stem}.{suffix}")
        return path.read_text(errors="replace") if path.exists() else ""


@dataclass
class Ended:
    """The outcome of a scenario."""

    scenario: Scenario
    ranks: list
    struck_at: float | None = None  # when the signal was sent, or the link cut
    leftovers: list = field(default_factory=list)  # processes and shared-memory files

    def __str__(self):
        reports = (f"rank {r.stem.name}: {r.status}, {r.notes}\n{r.output}" for r in self.ranks)
        return "\n".join([str(self.scenario), *reports])


def run(scenario):
    """Runs a job until every rank has ended, or has said that it never will."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(_hosts(scenario.ranks)) if scenario.on_hosts else None
        job = Ended(scenario, [Rank(folder / str(rank)) for rank in range(scenario.ranks)])
        launcher = {"mpi": _mpi_slots, "gloo": _gloo_slots, "ddp": _ddp_slots}[scenario.launcher]
        with launcher(job, folder, cluster) as slots:
            try:
                for rank, slot in zip(job.ranks, slots, strict=True):
                    _fork(scenario, rank, *slot)
                _watch(job, cluster)
                job.leftovers += _settled(lambda: _processes_left(job))
            finally:
                for rank in job.ranks:
                    _kill(rank)
        job.leftovers += _settled(lambda: _files_left(job))
    return job


def _fork(scenario, rank, environment, namespaces):
    native = {"HVD_SPARSE_NATIVE": str(int(scenario.path == "native"))}
    call = [scenario.function, json.dumps(scenario.options)]
    arguments = [str(HERE / f"{scenario.script}.py"), str(rank.stem.parent), *call]
    environment = {**environment, **ENVIRONMENT, **native, "RANK": rank.stem.name}
    address = launch.fork_server(int(rank.stem.name))
    with open(os.devnull) as nothing, open(f"{rank.stem}.output", "a") as output:
        streams = [nothing.fileno(), output.fileno(), output.fileno()]
        rank.follow(request_fork(address, arguments, environment, streams, namespaces))


def _wait_until(condition, job):
    limit_s = job.scenario.limit_s
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, f"still running after {limit_s} s: {job}"
        time.sleep(0.03)


def _watch(job, cluster):
    def is_over():
        for rank in job.ranks:
            rank.refresh()
        orders = [rank.notes["strike"] for rank in job.ranks if "strike" in rank.notes]
        if orders and job.struck_at is None and time.monotonic() >= orders[0]["at"]:
            job.struck_at = time.monotonic()
            for target in orders[0]["ranks"]:
                _strike(orders[0]["how"], job.ranks[target], cluster)
            job.ranks[0].stem.with_name("struck").touch()
        return all(rank.status is not None or "lost" in rank.notes for rank in job.ranks)

    _wait_until(is_over, job)


def _strike(how, rank, cluster):
    if how == "cut":
        host = f"{cluster}-{int(rank.stem.name) + 1}"
        command = ["ip", "netns", "exec", host, "nft", "-f", "-"]
        subprocess.run(command, input=DROP_ALL, text=True, check=True, timeout=JOB_TIMEOUT_S)
    else:
        os.kill(rank.pid, signal.Signals[how])


def _kill(rank):
    if rank.pid is not None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank.pid, signal.SIGKILL)
        _settled(lambda: not rank.has_ended())


def _settled(find):
    """Helpers such as multiprocessing's resource tracker follow their parent with a delay."""
    deadline = time.monotonic() + 10
    while (found := find()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def _processes_left(job):
    sessions, found = {rank.pid for rank in job.ranks if rank.status is not None}, []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) in sessions and psutil.Process(pid).status() != "zombie":
                found.append(psutil.Process(pid).cmdline())
    return found


def _files_left(job):
    found = []
    for rank in job.ranks:
        found += filter(os.path.exists, rank.notes.get("shared_files", ()))
        for pid in [rank.pid, *rank.notes.get("children", ())]:
            found += Path("/dev/shm").glob(f"torch_{pid}_*")
    return found


def _hosts_command(*words):
    return ["bash", "-c", f'source "{HOSTS_SCRIPT}" && "$@"', "bash", *map(str, words)]


@contextlib.contextmanager
def _hosts(count):
    cluster = f"hvd{uuid.uuid4().hex[:8]}"
    try:
        command = _hosts_command("hosts_create", cluster, count, "none")
        subprocess.run(command, check=True, timeout=JOB_TIMEOUT_S)
        yield cluster
    finally:
        subprocess.run(_hosts_command("hosts_remove", cluster), check=True, timeout=JOB_TIMEOUT_S)


@contextlib.contextmanager
def _mpi_slots(job, folder, cluster):
    placeholder = ["bash", "-c", PLACEHOLDER, folder, 2 * job.scenario.limit_s]
    if cluster is None:
        command = [*launch.launcher_command("mpi", len(job.ranks)), *placeholder]
    else:
        command = _hosts_command("hosts_mpirun", cluster, 1, *placeholder)
    # Two mpiruns that start at once would race for one session directory.
    settings = {"TMPDIR": str(folder), "OMPI_MCA_odls_base_sigkill_timeout": "0"}
    with launch.Job(command, settings) as mpirun:
        files = [Path(f"{rank.stem}.placeholder") for rank in job.ranks]
        mpirun.wait_until(lambda: all(file.exists() for file in files), job.scenario.limit_s)
        placeholders = [psutil.Process(int(file.read_text())) for file in files]
        _wait_until(lambda: all(p.name() == "sleep" and p.environ() for p in placeholders), job)
        kinds = ["net", "uts", "mnt"] if cluster else []
        yield [(p.environ(), [f"/proc/{p.pid}/ns/{kind}" for kind in kinds]) for p in placeholders]
        if cluster is None:
            mpirun.process.terminate()  # it removes the files of ranks that never ended MPI
            mpirun.wait(JOB_TIMEOUT_S)


@contextlib.contextmanager
def _ddp_slots(job, folder, cluster):
    settings = {"WORLD_SIZE": str(len(job.ranks)), "GLOO_SOCKET_IFNAME": "lo"}
    yield [({**os.environ, **settings}, []) for _ in job.ranks]


@contextlib.contextmanager
def _gloo_slots(job, folder, cluster):
    size = len(job.ranks)
    if cluster is None:
        address, interface, hosts = "127.0.0.1", "lo", [HostInfo("localhost", size)]
    else:
        address, interface = f"{SUBNET}.254", "eth0"
        hosts = [HostInfo(f"{cluster}-{rank + 1}", 1) for rank in range(size)]
    with ThreadPoolExecutor(1) as thread:  # it alone enters the switch's namespace
        server = thread.submit(_listen, address, cluster).result()
        slots = get_host_assignments(hosts, size)
        server.init(slots)
        thread.submit(server.serve_forever, 0.05)
        shared = create_run_env_vars(address, [interface], str(server.server_address[1]))
        try:
            yield [_gloo_slot(slot, shared, cluster) for slot in slots]
        finally:
            server.shutdown()
            server.server_close()


def _gloo_slot(slot, shared, cluster):
    environment = {**os.environ, **shared, **create_slot_env_vars(slot)}
    if cluster is None:
        return environment, []
    # Despite HOROVOD_GLOO_IFACE, some of Gloo's connections use the address of the host's name.
    environment["OWN_HOST_NAME"] = f"{SUBNET}.{slot.rank + 1}"
    return environment, [f"/run/netns/{slot.hostname}"]


class _Rendezvous(RendezvousHTTPServer):
    """Gloo's rendezvous server, for an address that has no name."""

    def server_bind(self):
        self.socket.bind(self.server_address)  # with no look-up of the address's name
        self.server_address = self.socket.getsockname()


def _listen(address, cluster):
    if cluster is not None:
        with open(f"/run/netns/{cluster}-switch") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    return _Rendezvous((address, 0), RendezvousHandler, False)
