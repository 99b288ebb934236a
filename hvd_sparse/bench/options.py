"""The names of the methods that the benchmarks compare, and the options that they share."""

import argparse
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from hvd_sparse.cluster.tasks import is_torch_distributed_job
from hvd_sparse.codecs.parse import PRESETS
from hvd_sparse.toolkit.arguments import positive
from hvd_sparse.toolkit.arguments import spec as spec
from hvd_sparse.toolkit.workloads.models import HEAD_WIDTH

BASELINE = "no-exchange"
LOCAL_SGD = "ddp-localsgd"
LOCAL_SGD_INTERVAL = 4  # As in the example of PyTorch's documentation.
DILOCO = ("diloco+local4", "diloco+local15")
LOCAL_PEERS = (LOCAL_SGD, *DILOCO)
DDP_PEERS = ("ddp", "ddp-fp16", "ddp-powersgd", *LOCAL_PEERS)
PEERS = ("horovod", "horovod-fp16", *DDP_PEERS, "torch-topk")  # others' methods
DDP_PREFIX = "ddp:"  # before a spec, for the DDP front end in place of Horovod's
FLAT_CONTROL = "flat-control"  # dense, with the recipe of local steps
QUALITY_BASELINES = ("dense", "control", FLAT_CONTROL, "textbook-topk", "powersgd", *DILOCO)


class Variant(NamedTuple):
    """A method, with any of `+stale` (staleness=1), `+localH` and `+sparse` (such an optimizer)."""

    name: str
    staleness: int
    is_sparse: bool
    local_steps: int = 1

    @classmethod
    def of(cls, text: str) -> "Variant":
        name, *suffixes = re.split(r"\s*\+\s*(?=stale|sparse|local)", text.strip().lower())
        local_steps = 1
        for suffix in suffixes:
            if found := re.fullmatch(r"local\s*[:=]?\s*([1-9][0-9]*)", suffix):
                local_steps = int(found[1])
            elif suffix not in ("stale", "sparse"):
                raise argparse.ArgumentTypeError(
                    f"expected +stale, +sparse or such as +local4, not +{suffix}"
                )
        return cls(name, int("stale" in suffixes), "sparse" in suffixes, local_steps)

    def __str__(self) -> str:
        local = f"+local{self.local_steps}" * (self.local_steps > 1)
        return self.name + "+stale" * self.staleness + local + "+sparse" * self.is_sparse


def variant(text: str) -> str:
    """Return the canonical text of a spec with suffixes. A preset keeps its name."""
    found = Variant.of(text)
    return str(found if found.name in PRESETS else found._replace(name=spec(found.name)))


def method(text: str) -> str:
    """Return the canonical name of the baseline, a peer, or a spec with any prefix and suffixes."""
    if (name := text.strip().lower()) in (BASELINE, *PEERS):
        return name
    prefix = re.match(r"ddp\s*:", name)
    try:
        return DDP_PREFIX + variant(name[prefix.end() :]) if prefix else variant(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(
            f"{error}\nBesides a spec, a method can be {DDP_PREFIX}SPEC, or one of: "
            + ", ".join(PEERS)
        ) from None


def variant_of(method: str) -> Variant:
    found = Variant.of(method.removeprefix(DDP_PREFIX))
    return found._replace(local_steps=LOCAL_SGD_INTERVAL) if method == LOCAL_SGD else found


def needs_horovod(method: str) -> bool:
    return method not in (BASELINE, *DDP_PEERS) and not method.startswith(DDP_PREFIX)


def for_this_job(methods: Iterable[str]) -> list[str]:
    """Return the methods, with each bare spec under DDP if this is a torch.distributed job."""
    if not is_torch_distributed_job():
        return list(methods)
    names = []
    for name in methods:
        if name in PEERS and needs_horovod(name):
            raise ValueError(
                f"{name} needs a Horovod job, and this one is torch.distributed's. Leave it out, or"
                " install Horovod and launch with mpirun or srun."
            )
        names.append(DDP_PREFIX + name if needs_horovod(name) else name)
    return names


def _width(text: str) -> int:
    if positive(text) % HEAD_WIDTH:
        raise argparse.ArgumentTypeError(f"expected a multiple of {HEAD_WIDTH}, not {text!r}")
    return int(text)


def add_numbers(
    parser: argparse.ArgumentParser, *options: tuple[str, Callable[[str], float], float, str]
) -> None:
    """Add numeric options, each given as its flag, type, default and meaning."""
    for flag, kind, default, meaning in options:
        parser.add_argument(
            flag, type=kind, default=default, metavar="N", help=f"{meaning} (default {default})"
        )


def add_workload(parser: argparse.ArgumentParser, *, width: int, batch: int, context: int) -> None:
    """Add the options that size the transformer, with these defaults."""
    add_numbers(
        parser,
        ("--layers", positive, 4, "the transformer's layers"),
        ("--width", _width, width, "the transformer's width"),
        ("--batch", positive, batch, "sequences a rank and step"),
        ("--context", positive, context, "bytes a sequence"),
        ("--threads", positive, 1, "torch's threads on each rank"),
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
