"""A real Slurm of two nodes, in network namespaces that lead nowhere else."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import launch

ROOT = launch.TESTS.parent
HOST_EXEC = ROOT / "scripts/host-exec.sh"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={name}-switch
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
MessageTimeout=60
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n/pid
TmpFS={folder}/%n
NodeName={name}-[1-2] CPUs={cpus} {gres}
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=300
PartitionName=urgent Nodes=ALL PriorityTier=2
{settings}
"""


def _hosts(function, *arguments):
    script = 'source "$0" && "$@"'
    done = launch.run(["bash", "-c", script, ROOT / "scripts/hosts.sh", function, *arguments])
    assert done.returncode == 0, done.stdout
    return done.stdout.strip()


@contextlib.contextmanager
def started(settings="", cpus=4, has_gpus=True):
    """`settings` are further lines of slurm.conf."""
    for program in ("slurmctld", "slurmd", "sbatch", "mpirun", "ip", "unshare"):
        launch.require(program)
    if os.geteuid() != 0 or launch.run(["unshare", "--net", "--mount", "true"]).returncode:
        launch.unavailable("making network namespaces needs root")
    with contextlib.ExitStack() as stack:
        # Not pytest's folder, whose path is too long for a socket's.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        cluster = Cluster(_hosts("hosts_new_name"), folder)
        stack.callback(_hosts, "hosts_remove", cluster.name)
        _hosts("hosts_create", cluster.name, 2, "none")
        cluster.start(stack, settings, cpus, has_gpus)
        yield cluster


class Cluster:
    """Slurm's daemons, and a way to run commands among them."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.nodes = [f"{name}-1", f"{name}-2"]
        self.environ = {
            "PATH": f"{launch.BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(launch.TESTS),
            "OMP_NUM_THREADS": "1",
            "SLURM_CONF": str(folder / "slurm.conf"),
            "OMPI_MCA_mpi_yield_when_idle": "1",
            "OMPI_MCA_rtc_hwloc_vmhole": "none",
        }

    def start(self, stack, settings, cpus, has_gpus):
        gres = "Gres=gpu:2" * has_gpus
        configuration = CONFIGURATION.format(**vars(self), settings=settings, cpus=cpus, gres=gres)
        (self.folder / "slurm.conf").write_text(configuration)
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        # Slurm only needs a device for each GPU that it counts.
        devices = "Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n"
        (self.folder / "gres.conf").write_text(devices * has_gpus)
        for subfolder in ("state", *self.nodes):
            (self.folder / subfolder).mkdir()
        # As on real nodes: a docker0 with one address everywhere, and nodes that differ.
        for node, bridge, address in [
            (self.nodes[0], "docker0", "172.17.0.1/16"),
            (self.nodes[1], "docker0", "172.17.0.1/16"),
            (self.nodes[1], "virbr0", "192.168.122.1/24"),
        ]:
            script = 'ip link add "$0" up type bridge && ip address add "$1" dev "$0"'
            self.run("sh", "-c", script, bridge, address, host=node)
        daemons = [(f"{self.name}-switch", "slurmctld"), *((node, "slurmd") for node in self.nodes)]
        self._controller, *_ = [
            stack.enter_context(launch.Job([HOST_EXEC, host, program, "-D"], self.environ))
            for host, program in daemons
        ]
        self.wait_until(self.is_idle)

    def run(self, *command, host=None, env=None, cwd=None):
        """Whatever it leaves running ends with the hosts."""
        done = subprocess.run(
            [HOST_EXEC, host or f"{self.name}-switch", *command],
            env={**os.environ, **self.environ, **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run_interactively(self, srun, *command, **options):
        """As if typed, with `</dev/null`, in the shell of `srun --pty`. Only task 0 is that."""
        shell = ["sh", "-c", '[ "$SLURM_PROCID" != 0 ] || "$@" </dev/null', "sh"]
        typed = shlex.join([*srun.split(), "--pty", *shell, *map(str, command)])
        return self.run("script", "--quiet", "--return", "--command", typed, os.devnull, **options)

    def log(self):
        return self._controller.output()[-2000:]

    def is_idle(self):
        return self.run("sinfo", "--noheader", "--format=%T").split() == ["idle"]

    def wait_until(self, condition):
        deadline = time.monotonic() + 240
        while not condition():
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.2)  # each look starts a client

    def submit(self, folder, *words, program="sbatch", env=None):
        output = self.run(program, "--parsable", *words, env=env, cwd=folder)
        return BatchJob(self, output.split()[-1], folder)


class BatchJob:
    """A submitted job, with its state and its output."""

    def __init__(self, cluster, number, folder):
        self.cluster, self.number, self.folder = cluster, number, folder

    def facts(self):
        text = self.cluster.run("scontrol", "show", "job", self.number)
        return dict(re.findall(r"(\w+)=(\S*)", text))

    def output(self):
        path = self.folder / f"slurm-{self.number}.out"
        return path.read_text() if path.exists() else ""

    def has_ended(self):
        return self.facts()["JobState"] in ("COMPLETED", "FAILED", "CANCELLED")

    def wait_for(self, name):
        """Waits for a file, which the job must write before it ends."""
        self.cluster.wait_until(lambda: (self.folder / name).exists() or self.has_ended())
        assert (self.folder / name).exists(), self.output()

    def expect(self, state):
        self.cluster.wait_until(self.has_ended)
        facts = self.facts()
        assert facts["JobState"] == state, f"{self.output()}\n{facts}\n{self.cluster.log()}"

    def reports(self):
        self.expect("COMPLETED")
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("?.json"))]
