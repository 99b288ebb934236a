"""Builds the command line of each launcher. None starts Horovod's rendezvous server."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvd_sparse.cluster import mpi, srun, ssh
from hvd_sparse.cluster.hosts import Hosts
from hvd_sparse.cluster.network import Settings
from hvd_sparse.cluster.preferences import MCA, PRTE_MCA

LAUNCHERS = ("srun", "mpirun", "horovodrun", "torchrun")
_MPIRUNS = {"mpirun": ("Open MPI", "MPICH"), "horovodrun": ("Open MPI",)}
SLURM_SSH = Path(__file__).parent / "slurm_ssh"
# horovodrun sets these for its ranks, whatever the user has set.
_FORCED = (f"{MCA}pml", f"{MCA}btl", f"{MCA}btl_tcp_if_include", "NCCL_SOCKET_IFNAME")
# With these, srun would give torchrun or Hydra one task's share of its node.
_PER_TASK = (
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_TRES_PER_TASK",
    "SLURM_TRES_BIND",
)
# Each of these two policies has one name in Open MPI 4, and another in 5.
_BINDING = (f"{MCA}hwloc_base_binding_policy", f"{PRTE_MCA}hwloc_default_binding_policy")
_MAPPING = (f"{MCA}rmaps_base_mapping_policy", f"{PRTE_MCA}rmaps_default_mapping_policy")
# Launchers take these words for their own options, even after the program's name.
_LAUNCHER_WORD = re.compile(r":|--?(g?mca|pmixmca|prtemca|am|tune)")


@dataclass(frozen=True)
class Launch:
    """A launcher, and the hosts on which it is to start ranks."""

    launcher: str
    hosts: Hosts
    is_allocated: bool  # whether this is inside a Slurm job
    environ: Mapping[str, str]
    launcher_settings: Settings
    store_endpoint: str = "127.0.0.1:0"  # where torchrun's agents meet; 0 takes any port
    max_restarts: int = 0  # how often torchrun may restart the ranks
    min_nodes: int = 0  # the fewest nodes on which a restart may go on

    @property
    def ranks(self) -> int:
        return sum(self.hosts.values())

    def command(self, words: Sequence[str], settings: Mapping[str, Settings]) -> list[str]:
        """Return the command that starts `words` on every rank, with its node's settings."""
        if self.launcher == "torchrun":
            agent = [sys.executable, "-m", "hvd_sparse.cluster.agent"]
            agent += [self._slots(), self.store_endpoint, f"{self.max_restarts}:{self.min_nodes}"]
            return self.once_a_host([*agent, *words], settings)
        if self.launcher == "srun":
            return self._in_job([*self._srun(), *_on_rank([], settings, words)])
        own = dict(self.launcher_settings)
        if self.launcher == "mpirun" and mpi.mpirun_family() in ("MPICH", "Intel MPI"):
            return self._in_job(self._hydra(words, settings))
        if self.launcher == "mpirun":
            mpirun = [*self._mpirun(), *_on_rank([], settings, words)]
            return self._in_job(_under_env(_assignments(own), mpirun))
        restored = list(_FORCED)
        if self.is_allocated:
            own["PATH"] = f"{SLURM_SSH}{os.pathsep}{self.environ.get('PATH', os.defpath)}"
            restored.append("PATH")
        on_rank = _on_rank([*_unsetting(restored), *self._restoring(restored)], settings, words)
        return self._in_job(_under_env(_assignments(own), [*self._horovodrun(), *on_rank]))

    def once_a_host(self, words: Sequence[str], settings: Mapping[str, Settings]) -> list[str]:
        """Return the command that starts `words` once on every host, without MPI."""
        if list(self.hosts) == ["localhost"]:
            return _on_rank([], settings, words)
        names = ",".join(self.hosts)
        if not self.is_allocated:
            return [sys.executable, "-m", ssh.MODULE, names, *_on_rank([], settings, words)]
        outlasts = ["--kill-on-bad-exit=0", "--no-kill", "--wait=0"]
        start = ["srun", *(outlasts if self.max_restarts else ["--kill-on-bad-exit=1"])]
        start += ["--export=ALL", "--mpi=none", "--cpu-bind=none"]
        start += [f"--nodes={len(self.hosts)}", f"--nodelist={names}"]
        start += [f"--ntasks={len(self.hosts)}", "--ntasks-per-node=1"]
        hidden = [name for name in _PER_TASK if name in self.environ]
        on_host = _on_rank(self._restoring(hidden), settings, words)
        changes = [*_unsetting(hidden), *srun.gpus_of_all_tasks(self.hosts, self.environ)]
        return self._in_job(_under_env(changes, [*start, *on_host]))

    def _in_job(self, words: list[str]) -> list[str]:
        return _under_env(srun.changes_within_step(self.environ), words)

    def _restoring(self, names: Sequence[str]) -> list[str]:
        return [f"{name}={self.environ[name]}" for name in names if name in self.environ]

    def _srun(self) -> list[str]:
        words = ["srun", "--kill-on-bad-exit=1", "--export=ALL"]
        words += srun.cpu_options(self.hosts, self.environ)
        words += srun.plugin_options(self.environ)
        nodes = [f"--nodes={len(self.hosts)}", f"--nodelist={','.join(self.hosts)}"]
        return [*words, *nodes, f"--ntasks={self.ranks}"]

    def _mpirun(self) -> list[str]:
        words = ["mpirun", *(["--allow-run-as-root"] if os.geteuid() == 0 else [])]
        words += self._binding()
        if not self.is_allocated and list(self.hosts) != ["localhost"]:  # ssh drops variables
            names = ssh.variables_to_pass_on(self.environ)
            words += [word for name in names for word in ("-x", name)]
        return [*words, *self._placement()]

    def _binding(self) -> list[str]:
        words = []
        if not any(name in self.environ for name in _BINDING):
            words += ["--bind-to", "none"]  # on one core, Horovod's thread would starve
        if not any(name in self.environ for name in _MAPPING):
            words += ["--map-by", "slot"]
        return words

    def _hydra(self, words: Sequence[str], settings: Mapping[str, Settings]) -> list[str]:
        """Return MPICH's mpirun command. Under Slurm, its ranks inherit their proxy's CPUs."""
        mpirun = ["mpirun", "-np", str(self.ranks), "-hosts", self._slots()]
        if not self.is_allocated:
            if list(self.hosts) != ["localhost"]:  # Without a list, host-specific variables go too.
                mpirun += ["-genvlist", ",".join(ssh.variables_to_pass_on(self.environ))]
            return [*mpirun, *_on_rank([], settings, words)]
        hidden = [name for name in _PER_TASK if name in self.environ]
        for_proxies = [*_unsetting(hidden), "SLURM_CPU_BIND=none", "SLURM_MPI_TYPE=none"]
        for_proxies += srun.gpus_of_all_tasks(self.hosts, self.environ)
        on_rank = _on_rank(self._restoring(hidden), settings, words)
        return _under_env(for_proxies, [*mpirun, *on_rank])

    def _horovodrun(self) -> list[str]:
        beside_python = shutil.which("horovodrun", path=Path(sys.executable).parent)
        program = "horovodrun" if shutil.which("horovodrun") else beside_python or "horovodrun"
        # Naming any interface skips horovodrun's search for one, which starts a server on every
        # node. The variables that it sets from the name are in `_FORCED`, which the ranks unset.
        options = ["--mpi", "--disable-cache", "--network-interfaces", "lo"]
        # horovodrun's default binding options have one dash, which Open MPI 5 refuses. It uses
        # them if ours are empty, so we pass at least a space.
        options.append(f"--binding-args={' '.join(self._binding()) or ' '}")
        return [program, *options, *self._placement()]

    def _placement(self) -> list[str]:
        return ["-np", str(self.ranks), "-H", self._slots()]

    def _slots(self) -> str:
        return ",".join(f"{name}:{count}" for name, count in self.hosts.items())


def _on_rank(
    prefix: list[str], settings: Mapping[str, Settings], words: Sequence[str]
) -> list[str]:
    by_node = {name: _assignments(own) for name, own in settings.items()}
    first = next(iter(by_node.values()), [])
    shared = [word for word in first if all(word in own for own in by_node.values())]
    branches = [
        f"{shlex.quote(name)}) export {shlex.join(rest)};;"
        for name, own in by_node.items()
        if (rest := [word for word in own if word not in shared])
    ]
    if branches or "=" in words[0] or any(map(_LAUNCHER_WORD.fullmatch, words)):
        choice = f"case $(uname -n) in {' '.join(branches)} esac; " if branches else ""
        words = ["sh", "-c", f"{choice}exec {shlex.join(words)}"]
    return _under_env([*prefix, *shared], words)


def _assignments(settings: Settings) -> list[str]:
    return [f"{name}={value}" for name, value in settings.items()]


def _unsetting(names: Sequence[str]) -> list[str]:
    return [word for name in names for word in ("-u", name)]


def _under_env(arguments: list[str], words: Sequence[str]) -> list[str]:
    return ["env", *arguments, *words] if arguments else list(words)


def require_programs(launch: Launch) -> None:
    launcher = launch.launcher
    needs_srun = launcher == "srun" or (launcher == "torchrun" and launch.is_allocated)
    if needs_srun and not shutil.which("srun"):
        raise ValueError("srun is not on PATH. Add Slurm's programs to it.")
    if launcher in _MPIRUNS and mpi.mpirun_family() not in _MPIRUNS[launcher]:
        families = " or ".join(f"{family}'s mpirun" for family in _MPIRUNS[launcher])
        raise ValueError(
            f"{launcher} needs {families} on PATH. Install it or load its module. With"
            " another MPI use srun or its own launcher, and with none `horovodrun --gloo`, whose"
            " risk docs/reference/security.md describes. A torch.distributed job takes --launcher"
            " torchrun."
        )
