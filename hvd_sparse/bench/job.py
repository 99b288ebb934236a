"""What a benchmark needs from the job that a launcher started it in."""

import argparse
import json
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hvd_sparse.bench import ranks

T = TypeVar("T")
Results = dict[str, Any]
_SETTINGS = ("steps", "layers", "width", "batch", "context", "threads")


class SetupError(Exception):
    """A fault that the user can mend. Every rank raises it together."""


_current: ranks.Ranks | None = None


def use(chosen: ranks.Ranks) -> None:
    global _current
    _current = chosen


def current() -> ranks.Ranks:
    """The ranks that `use` was given, or else those of the launcher's job."""
    global _current
    _current = _current or ranks.join()
    return _current


def rank() -> int:
    return current().rank


def size() -> int:
    return current().size


def gather(value: T) -> list[T]:
    return current().gather(value)


def barrier() -> None:
    current().barrier()


def leave() -> None:
    """Waits for all ranks, since a launcher ends the job at the first failure, output and all."""
    barrier()
    if dist.is_initialized():
        dist.destroy_process_group()


def together(action: Callable[[], T]) -> T:
    """Runs `action` on each rank. If it fails on one, it does on all, so that none waits."""
    fault = None
    try:
        result = action()
    except OSError as error:
        fault = f"on {socket.gethostname()}: {error}"
    for found in gather(fault):
        if found:
            raise SetupError(found)
    return result


def gather_hosts() -> list[tuple[str, int]]:
    """Identifies each rank's network stack. Hostnames would not do: containers may share them."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return gather((boot, os.stat("/proc/self/ns/net").st_ino))


def say(text: str) -> None:
    if rank() == 0:
        print(text, file=sys.stderr, flush=True)


def run(
    args: argparse.Namespace,
    measure: Callable[[argparse.Namespace], Results],
    show: Callable[[Results], None],
) -> int:
    """Measures on every rank, then shows and saves the results on the first."""
    torch.set_num_threads(args.threads)
    if size() == 1:
        say("This job has one rank, so nothing travels. For more, use `hvd-sparse run`.")
    try:
        together(lambda: check_writable(args.json, "--json"))
        results = {
            "ranks": size(),
            "hosts": len(set(gather_hosts())),
            "controller": current().controller,
            "torch": torch.__version__,
            **{name: value for name, value in vars(args).items() if name in _SETTINGS},
            **measure(args),
        }
    except SetupError as error:
        say(f"error: {error}")
        leave()
        return 1
    if rank() == 0:
        show(results)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2) + "\n")
    leave()
    return 0


def check_writable(path: Path | None, flag: str) -> None:
    if path is None or rank() != 0:
        return
    target = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
        raise OSError(f"cannot write {path}; give {flag} a file in a directory that you can write")
