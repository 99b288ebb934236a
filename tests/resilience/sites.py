"""Emulated hosts on which a job trains while its nodes are killed, frozen and cut off.

The last host does not train. It has the lighthouse, or torchrun's store. torchft's servers have no
authentication, so they start nowhere but inside these namespaces.
"""

import contextlib
import json
import os
import signal
import subprocess
import time
import uuid
from collections import defaultdict
from pathlib import Path

import launch

from hvd_sparse.training.launch_check import FRESH_STORE

RANK = Path(__file__).parent / "site_rank.py"
PORT = 29400
FAULTS = ("kill", "freeze", "cut")
DROP_ALL = """table inet cut {
    chain in { type filter hook input priority 0; iifname eth0 drop; }
    chain out { type filter hook postrouting priority 0; oifname eth0 drop; }
}"""
SHARED = ("weights", "global_parameters", "outer_momentum", "outer_rates", "buffers")


def _hosts(*words):
    script = f'source "{launch.SCRIPTS}/hosts.sh" && "$@"'
    command = ["bash", "-c", script, "bash", *map(str, words)]
    return subprocess.check_output(command, text=True, timeout=60).strip()


@contextlib.contextmanager
def started(folder, nodes, way, **settings):
    """`way` is "lighthouse", "restart" or "diloco". The settings are those of site_rank.py."""
    launch.require_hosts()
    launch.require("nft")
    folder.mkdir(exist_ok=True)
    cluster = _hosts("hosts_new_name")
    with contextlib.ExitStack() as stack:
        stack.callback(_hosts, "hosts_remove", cluster)
        _hosts("hosts_create", cluster, nodes + 1, "none")
        site = Site(stack, cluster, folder, nodes, {"way": way, "ranks": 1, **settings})
        site.start_coordinator()
        yield site


class Site:
    def __init__(self, stack, cluster, folder, nodes, settings):
        self.folder, self.nodes, self.settings = folder, nodes, settings
        self.endpoint = f"10.77.0.{nodes + 1}:{PORT}"
        self.jobs = defaultdict(list)  # All that ever ran on each host.
        self._stack, self._cluster = stack, cluster
        self._events, self._bytes_read = [], defaultdict(int)
        if settings["way"] != "restart":
            settings["lighthouse"] = self.endpoint

    def host(self, node):
        return f"{self._cluster}-{node + 1}"

    def run(self, node, command, env=None):
        on_host = [launch.SCRIPTS / "host-exec.sh", self.host(node), *command]
        job = launch.Job(on_host, {"GLOO_SOCKET_IFNAME": "eth0", **(env or {})})
        self.jobs[node].append(self._stack.enter_context(job))
        return job

    def start_coordinator(self):
        command = [*launch.python(), "-m", "hvd_sparse", "store", self.endpoint]
        if self.settings["way"] != "restart":
            fewest = self.settings.get("min_nodes", 1)
            command = [launch.require("torchft_lighthouse")]
            command += ["--bind", self.endpoint, "--min_replicas", fewest]
        job = self.run(self.nodes, command)
        self.wait_until(lambda: self.endpoint in self.listeners(self.nodes) or job.process.poll())
        assert job.process.poll() is None, job.output()

    def torchrun(self, node, command):
        options = f"""--nnodes {self.settings.get("min_nodes", 1)}:{self.nodes} --max-restarts 100
            --nproc-per-node {self.settings["ranks"]} --rdzv-backend c10d --rdzv-endpoint
            {self.endpoint} --rdzv-conf last_call_timeout=3 --no-python"""
        agent = [*launch.python(), "-m", "torch.distributed.run", *options.split()]
        return self.run(node, [*agent, *launch.python(), *command], {FRESH_STORE: "1"})

    def start(self, *nodes, **changes):
        for node in nodes:
            command = [RANK, self.folder, node, json.dumps(self.settings | changes)]
            if self.settings["way"] == "restart":
                self.torchrun(node, command)
                continue
            store = f"file://{self.folder}/store-{uuid.uuid4().hex}"
            for rank in map(str, range(self.settings["ranks"])):
                variables = {"RANK": rank, "LOCAL_RANK": rank, "NODE_STORE": store}
                variables["WORLD_SIZE"] = str(self.settings["ranks"])
                self.run(node, [*launch.python(), *command], variables)

    def tell(self, name, value):
        (partial := self.folder / "partial").write_text(str(value))
        partial.replace(self.folder / name)

    # Faults.

    def lay_trap(self, node, phase):
        self.tell(f"trap-{node}", phase)

    def strike(self, node, fault, phase=None):
        """With a phase, it first waits for the node to reach the trap that lies there."""
        sprung = self.folder / f"trap-{node}.sprung"
        if phase is not None:
            self.wait_until(sprung.exists)
        if fault == "cut":
            self._on_host(node, "nft", "-f", "-", input=DROP_ALL)
        else:
            self._signal(node, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        sprung.unlink(missing_ok=True)
        return time.time()

    def cut_from_peers(self, node):
        """Leaves the node only its link to the coordinator."""
        rules = DROP_ALL.replace("eth0 drop", f"eth0 ip daddr != 10.77.0.{self.nodes + 1} drop")
        rules = rules.replace("iifname eth0 ip daddr", "iifname eth0 ip saddr")
        self._on_host(node, "nft", "-f", "-", input=rules)

    def strike_in(self, phase, node, fault):
        self.lay_trap(node, phase)
        return self.strike(node, fault, phase)

    def mend(self, node, fault):
        if fault == "kill":
            self.start(node)
        elif fault == "freeze":
            self._signal(node, signal.SIGCONT)
        else:
            self._on_host(node, "nft", "delete", "table", "inet", "cut")

    def is_running(self, node):
        return all(job.process.poll() is None for job in self._latest_jobs(node))

    def _latest_jobs(self, node):
        return self.jobs[node][
            -(1 if self.settings["way"] == "restart" else self.settings["ranks"]) :
        ]

    def _signal(self, node, number):
        """Only what this object has started lives in the host's namespace."""
        for pid in subprocess.check_output(["ip", "netns", "pids", self.host(node)]).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), number)

    def _on_host(self, node, *command, **options):
        words = ["ip", "netns", "exec", self.host(node), *command]
        return subprocess.check_output(words, text=True, timeout=20, **options)

    # Looking on.

    def listeners(self, node):
        lines = self._on_host(node, "ss", "-Hltun").splitlines()
        return [line.split()[4] for line in lines]

    def events(self, kind="sync", node=None, since=0):
        for path in self.folder.glob("events-*"):
            with path.open("rb") as file:
                file.seek(self._bytes_read[path])
                whole, newline, _ = file.read().rpartition(b"\n")
            self._bytes_read[path] += len(whole + newline)
            self._events += map(json.loads, whole.splitlines())
        found = (e for e in self._events if e["kind"] == kind and e["time"] > since)
        return sorted((e for e in found if node in (None, e["node"])), key=lambda e: e["time"])

    def await_sync(self, size, since=None, timeout=120):
        """Waits until so many nodes have each made a sync of that size. Returns the first event."""
        since = since or time.time()

        def of_that_size():
            return [event for event in self.events(since=since) if count_nodes(event) == size]

        def have_synced():
            is_lost = [not self.is_running(node) for node in range(self.nodes)]
            assert sum(is_lost) <= self.nodes - size, self.output()
            return len({event["node"] for event in of_that_size()}) >= size

        self.wait_until(have_synced, timeout)
        return of_that_size()[0]

    def finish(self, steps, nodes=None):
        """Lets the job take so many more steps. Returns each rank's last event."""
        self.tell("last-step", max(event["step"] for event in self.events()) + steps)
        return self.await_end(nodes)

    def await_end(self, nodes=None, timeout=120):
        for node in nodes or range(self.nodes):
            for job in self._latest_jobs(node):
                assert job.wait(timeout) == 0, self.output()
        return self.events("end")

    def output(self, lines=40):
        return "\n".join(
            f"--- host {node + 1}\n" + "\n".join(job.output().splitlines()[-lines:])
            for node, jobs in self.jobs.items()
            for job in jobs[-2 * self.settings["ranks"] :]
        )

    def wait_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                for node in range(self.nodes):
                    self._signal(node, signal.SIGWINCH)
                time.sleep(1)
                raise AssertionError(f"waited {timeout} s in vain:\n{self.output(80)}")
            time.sleep(0.1)

    def assert_identical_replicas(self):
        """Nodes that count each other as present at a step must hold the same bits."""
        groups = defaultdict(list)
        for event in self.events():
            if not event["is_provisional"]:
                groups[event["step"], tuple(event["nodes"]), event["shard"]].append(event)
        for events in groups.values():
            for key in (*SHARED, "learning_rate"):
                if key != "buffers" or not self.settings.get("fsdp"):  # FSDP shares none.
                    held = {str(event[key]) for event in events if event[key] is not None}
                    assert len(held) <= 1, (key, events)
        return len(groups)


def count_nodes(event):
    first, *_ = event["nodes"]
    return first if isinstance(first, int) else len(event["nodes"])
