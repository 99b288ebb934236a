"""`hvd-sparse run`: starts a command's ranks, on the fastest network that all nodes have."""

import argparse
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hvd_sparse.cluster import hosts, launchers, network, nodes, srun, torch_network
from hvd_sparse.cluster.launchers import Launch
from hvd_sparse.cluster.preferences import MCA, chosen_settings
from hvd_sparse.cluster.tasks import has_horovod
from hvd_sparse.launcher import launched_tasks

_DRY_RUN_PORT = 29500  # torch's default


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] -- COMMAND [ARGUMENT...]"
    parser.add_argument(
        "--launcher",
        choices=launchers.LAUNCHERS,
        help="torchrun starts a torch.distributed job, and the others a Horovod job. Default:"
        " torchrun without Horovod, srun in a Slurm job if it can start this MPI, or else mpirun",
    )
    parser.add_argument(
        "--fabric",
        choices=network.FABRICS,
        default="auto",
        help="ib means InfiniBand or RoCE, and fails without; auto (the default) prefers it",
    )
    parser.add_argument(
        "--hostfile", type=Path, metavar="FILE", help="lines of `HOST slots=N` or `HOST:N`"
    )
    parser.add_argument(
        "-np",
        "--num-proc",
        type=int,
        metavar="N",
        help="ranks; default: all of the allocation or hostfile, otherwise 1 on this machine",
    )
    parser.add_argument(
        "--max-restarts",
        type=int,
        default=0,
        metavar="N",
        help="with torchrun, start all ranks again after a failure, up to N times",
    )
    parser.add_argument(
        "--min-nodes",
        type=int,
        metavar="N",
        help="with --max-restarts in a Slurm job, go on while N nodes are left; default: all",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the command and start nothing, taking all nodes to be like this one",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: python train.py")


def run(args: argparse.Namespace) -> int:
    words = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not words:
        raise ValueError("Give the command to run, as in: hvd-sparse run -- python train.py")
    here = nodes.this_node()
    chosen = chosen_settings(os.environ)
    launch = _plan(args, here, chosen)
    job_nodes = [replace(here, route_interface="lo" if len(launch.hosts) == 1 else "")]
    if not args.dry_run:
        _check(launch, None if args.hostfile else words[0])
        if list(launch.hosts) not in (["localhost"], [here.name]):
            job_nodes = _survey(launch)
    if launch.launcher == "torchrun":
        chosen_network = torch_network.choose(args.fabric, job_nodes, chosen)
        launch = _with_store(launch, job_nodes)
    else:
        chosen_network = network.choose(args.fabric, job_nodes, chosen)
    command = launch.command(words, chosen_network.settings)
    _say(
        f"{_count(launch.ranks, 'rank')} on {_count(len(launch.hosts), 'host')} with"
        f" {launch.launcher}, over {chosen_network.description}"
    )
    if args.dry_run:
        print(shlex.join(command))
        return 0
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)  # so signals and the exit status need no forwarding
    except OSError as error:
        raise ValueError(f"Cannot start {command[0]}: {error.strerror}.") from None


def _plan(args: argparse.Namespace, here: nodes.Node, chosen: Mapping[str, str]) -> Launch:
    if args.num_proc is not None and args.num_proc < 1:
        raise ValueError(f"-np must be at least 1, not {args.num_proc}.")
    allocated = hosts.allocation(os.environ) if args.hostfile is None else None
    if args.launcher == "srun" and not allocated:
        raise ValueError(
            "--launcher srun takes its hosts from a Slurm job. Run it under sbatch or salloc, with"
            " no --hostfile, or use --launcher mpirun."
        )
    launcher = args.launcher or _default_launcher(is_allocated=bool(allocated))
    uses_mpirun = launcher in ("mpirun", "horovodrun")
    settings = {}
    if args.hostfile or allocated:
        slots = allocated or hosts.read_hostfile(args.hostfile)
        if uses_mpirun:
            settings = network.daemon_interface_filter(here, chosen)
    else:
        slots = {"localhost": args.num_proc or 1}
        # Open MPI takes the slots for cores, and would spin while a peer needs the core.
        if uses_mpirun and slots["localhost"] >= len(os.sched_getaffinity(0)):
            name = f"{MCA}mpi_yield_when_idle"
            settings[name] = chosen.get(name, "1")
    placed = hosts.first_ranks(slots, args.num_proc) if args.num_proc else slots
    is_allocated = bool(allocated) or "SLURM_JOB_ID" in os.environ
    launch = Launch(launcher, placed, is_allocated, os.environ, settings)
    return _with_restarts(launch, args.max_restarts, args.min_nodes)


def _with_restarts(launch: Launch, max_restarts: int, min_nodes: int | None) -> Launch:
    if not max_restarts and min_nodes is None:
        return launch
    count = len(launch.hosts)
    if max_restarts < 1 or launch.launcher != "torchrun":
        raise ValueError("Restarts need --launcher torchrun, and --max-restarts of 1 or more.")
    if min_nodes is not None and not 1 <= min_nodes <= count:
        raise ValueError(f"--min-nodes must be from 1 to the job's {count}, not {min_nodes}.")
    if count > 1 and not launch.is_allocated:
        raise ValueError(
            "Outside Slurm, the loss of one ssh connection ends this command. For restarts, start"
            " torchrun on each node yourself, as docs/guides/failures.md shows."
        )
    return replace(launch, max_restarts=max_restarts, min_nodes=min_nodes or count)


def _default_launcher(*, is_allocated: bool) -> str:
    if not has_horovod():
        return "torchrun"
    if not is_allocated:
        return "mpirun"
    try:
        srun.plugin_options(os.environ)
    except srun.NoPluginError:
        return "mpirun"
    return "srun"


def _check(launch: Launch, program: str | None) -> None:
    if (tasks := launched_tasks()) and tasks.size > 1:
        raise ValueError(
            f"{tasks.launcher} has started {tasks.size} copies of `hvd-sparse run`, and each would"
            f" start a whole job. Leave {tasks.launcher} out."
        )
    if program is not None and not shutil.which(program):
        remedy = f"Write: python {program}" if program.endswith(".py") else "Check PATH."
        raise ValueError(f"{program!r} is not a program that can be run. {remedy}")
    launchers.require_programs(launch)


def _survey(launch: Launch) -> list[nodes.Node]:
    launch = replace(launch, max_restarts=0)
    if launch.launcher == "horovodrun":  # which takes seconds to start, and then runs mpirun
        launch = replace(launch, launcher="mpirun")
    start = launch.once_a_host if launch.launcher == "torchrun" else launch.command
    try:
        return nodes.survey(start([sys.executable, "-m", nodes.__name__, *launch.hosts], {}))
    except OSError as error:
        raise ValueError(
            f"{launch.launcher} could not run {sys.executable} on {', '.join(launch.hosts)}. Each"
            f" node must be reachable, and have this Python environment at the same path.\n{error}"
        ) from None


def _with_store(launch: Launch, job_nodes: Sequence[nodes.Node]) -> Launch:
    """Places the store at which torchrun's agents meet on the first host."""
    if len(launch.hosts) == 1:
        return launch
    first_host = next(iter(launch.hosts))
    endpoints = {node.listed_name: node.free_endpoint for node in job_nodes}
    endpoint = endpoints.get(first_host, f"{first_host}:{_DRY_RUN_PORT}")
    if endpoint.startswith("127.") and len({node.name for node in job_nodes}) > 1:
        raise ValueError(
            f"{first_host} finds no IPv4 route to the other hosts, whose ranks must reach it. List"
            " the hosts by addresses, or by names that it can resolve."
        )
    return replace(launch, store_endpoint=endpoint)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _say(text: str) -> None:
    print(f"hvd-sparse run: {text}", file=sys.stderr, flush=True)
