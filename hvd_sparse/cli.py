"""The `hvd-sparse` command.

Each verb is a module with `add_arguments(parser)` and `run(args) -> int`. Only the chosen one is
imported, so `--help` and `install-horovod` work where Horovod is missing.
"""

import argparse
import importlib
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvd_sparse.version import VERSION

PROGRAM = "hvd-sparse"


class Verb(NamedTuple):
    """A subcommand, and the module that carries it out."""

    module: str
    help: str


class Group(NamedTuple):
    """A subcommand that has subcommands of its own."""

    verbs: Mapping[str, Verb]
    help: str


VERBS: Mapping[str, Verb | Group] = {
    "install-horovod": Verb(
        "hvd_sparse.install.command", "build Horovod against the torch in use, and install it"
    ),
    "demo": Verb("hvd_sparse.demo.command", "train a small transformer, dense and compressed"),
    "run": Verb("hvd_sparse.cluster.command", "start a command's ranks, on the fastest fabric"),
    "store": Verb("hvd_sparse.cluster.store", "serve torchrun's rendezvous store on this host"),
    "slurm": Verb("hvd_sparse.cluster.batch_scripts", "write the sbatch scripts into a folder"),
    "doctor": Verb("hvd_sparse.doctor.command", "check a machine or cluster, under any launcher"),
    "report": Verb("hvd_sparse.report.command", "show where a traced job's time went"),
    "bench": Group(
        {
            "kernels": Verb("hvd_sparse.bench.kernels", "time the codecs on this machine"),
            "launches": Verb("hvd_sparse.bench.launches", "count a step's GPU work, without a GPU"),
            "step": Verb("hvd_sparse.bench.step", "time a training step, under any launcher"),
            "race": Verb("hvd_sparse.bench.race", "time the way to a loss, under any launcher"),
            "scaling": Verb("hvd_sparse.bench.scaling", "model where compression stops paying"),
            "quality": Verb("hvd_sparse.bench.quality.command", "compare the trained models"),
            "memory": Verb("hvd_sparse.bench.memory", "measure the extra memory of compression"),
            "balance": Verb("hvd_sparse.bench.balance", "time the batch sampler with a slow rank"),
        },
        "measure this machine or cluster",
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except (ImportError, ValueError) as error:
        print(f"{PROGRAM}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{PROGRAM}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


def _run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog=PROGRAM, description="Compressed allreduce for PyTorch, with DDP or Horovod."
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {VERSION}")
    _add_verbs(parser, VERBS, argv)
    args = parser.parse_args(argv)
    status: int = args.run_verb(args)
    return status


def _add_verbs(
    parser: argparse.ArgumentParser, verbs: Mapping[str, Verb | Group], words: Sequence[str]
) -> None:
    """Lists every verb, and gives its arguments to the one that `words` starts with."""
    subparsers = parser.add_subparsers(title="verbs", metavar="VERB", required=True)
    for name, verb in verbs.items():
        subparser = subparsers.add_parser(name, help=verb.help, description=verb.help)
        if not words or words[0] != name:
            continue
        if isinstance(verb, Group):
            _add_verbs(subparser, verb.verbs, words[1:])
        else:
            module = importlib.import_module(verb.module)
            module.add_arguments(subparser)
            subparser.set_defaults(run_verb=module.run)
