"""`hvd-sparse bench launches`: what a step asks of a GPU, counted without one."""

import argparse
import contextlib
import importlib.util
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from rich import box
from rich.table import Table
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hvd_sparse.bench import options
from hvd_sparse.bench.console import plain_console
from hvd_sparse.bench.simulated_gpu import META, SimulatedGpu, Watch
from hvd_sparse.bench.simulated_peers import Cluster, Group, HorovodLike, c10d_transport
from hvd_sparse.ddp.hook import DdpFrontEnd
from hvd_sparse.reducer.guard import INTERVAL_STEPS
from hvd_sparse.reducer.rules import read_rules
from hvd_sparse.sync.options import make_options
from hvd_sparse.sync.parameters import Parameters

STOCK = "stock"
WARM_UP = "warm-up"
METHODS = ("none", WARM_UP, "auto", "safe", "balanced", "topk:0.01", "topk:0.01,bits=4", "extreme")
CLUSTERS = (Cluster(1, 8), Cluster(2, 4), Cluster(4, 4))
FRONT_ENDS = ("ddp", "horovod")
_UNCOUNTED_STEPS = 2  # in which the ranks agree, and DDP rebuilds its buckets
_MOST_IN_A_CLUSTER = 99
Shapes = Sequence[tuple[int, ...]]


class Counts(NamedTuple):
    """Of the costliest step."""

    operations: int
    collectives: int
    waits: int
    polls: int  # of the device's collectives, by hooks
    peak_bytes: int


def gpt2_small() -> Shapes:
    """In the order of the forward pass. The head shares the first."""
    width = 768
    norm = [(width,), (width,)]
    sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    linear = [[size, size[1:]] for size in sizes]
    block = [*norm, *linear[0], *linear[1], *norm, *linear[2], *linear[3]]
    return [(50257, width), (1024, width), *block * 12, *norm]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--methods",
        nargs="+",
        type=_method,
        default=METHODS,
        metavar="SPEC",
        help=f"specs, or {WARM_UP} for a dense step before one (default: {' '.join(METHODS)})",
    )
    parser.add_argument(
        "--ranks",
        nargs="+",
        type=_cluster,
        default=CLUSTERS,
        metavar="NxM",
        help="N nodes of M GPUs (default: 1x8 2x4 4x4)",
    )
    parser.add_argument("--front-ends", nargs="+", choices=FRONT_ENDS, type=str.lower)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the counts there")


def run(args: argparse.Namespace) -> int:
    has_horovod = importlib.util.find_spec("horovod") is not None
    shapes = gpt2_small()
    values = sum(torch.Size(shape).numel() for shape in shapes)
    rows = []
    for front_end in args.front_ends or FRONT_ENDS[: 1 + has_horovod]:
        for cluster in args.ranks:
            stock = count(front_end, STOCK, cluster, shapes)
            for method in (STOCK, *args.methods):
                own = stock if method == STOCK else count(front_end, method, cluster, shapes)
                rows.append(
                    {
                        "front_end": front_end,
                        "ranks": str(cluster),
                        "method": method,
                        "device_operations": own.operations - stock.operations,
                        "collectives": own.collectives,
                        "waits": own.waits,
                        "polls": own.polls,
                        "bytes_a_parameter": round((own.peak_bytes - stock.peak_bytes) / values, 2),
                    }
                )
    _show(rows, values, lacks_horovod=not has_horovod)
    if args.json:
        args.json.write_text(json.dumps({"parameters": values, "rows": rows}, indent=2))
    return 0


def count(
    front_end: str,
    method: str,
    cluster: Cluster,
    shapes: Shapes,
    gpu: SimulatedGpu | None = None,
    dtype: torch.dtype = torch.float32,
) -> Counts:
    """Trains up to a step in which the guard takes its norms, which is the costliest kind."""
    with gpu or SimulatedGpu() as gpu, Watch(gpu.cuda) as watch, _quietly():
        model = _Model(shapes).to(dtype)
        optimizer: Optimizer = torch.optim.SGD(
            model.parameters(), lr=0.1, momentum=0.9, foreach=True
        )
        optimizer.param_groups[0]["step"] = INTERVAL_STEPS - 1 - _UNCOUNTED_STEPS
        wrap = _with_ddp if front_end == "ddp" else _with_horovod
        forward, optimizer = wrap(model, optimizer, method, cluster, gpu)
        steps = []
        for _ in range(_UNCOUNTED_STEPS + 2):
            gpu.cuda.counts.clear()
            watch.peak_bytes = watch.bytes
            optimizer.zero_grad(set_to_none=False)
            forward(torch.empty((), dtype=dtype, device=META)).backward()
            optimizer.step()
            if (front_end, method) == ("horovod", STOCK):  # it needs a real job
                gpu.cuda.counts["collectives"] = len(shapes)
            steps.append(
                [*(gpu.cuda.counts[kind] for kind in Counts._fields[:-1]), watch.peak_bytes]
            )
    return Counts(*map(max, zip(*steps[_UNCOUNTED_STEPS:], strict=True)))


class _Layer(torch.autograd.Function):
    """Gives its weight a gradient that takes no memory, so that all memory is the exchange's."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        context.shape = weight.shape
        return hidden.view(())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.expand(context.shape)


class _Model(nn.Module):
    """Weights whose gradients come in the reverse order."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.empty(shape, device=META) for shape in shapes)

    def forward(self, hidden: Tensor) -> Tensor:
        for weight in self.weights:
            hidden = _Layer.apply(hidden, weight)  # type: ignore[no-untyped-call]
        return hidden


Trainer = tuple[Callable[[Tensor], Tensor], Optimizer]


def _with_ddp(
    model: nn.Module, optimizer: Optimizer, method: str, cluster: Cluster, gpu: SimulatedGpu
) -> Trainer:
    wrapped = DistributedDataParallel(
        model, process_group=Group(cluster, gpu.cuda), init_sync=False
    )
    if method != STOCK:
        spec, warmup_steps = _settings(method)
        parameters = Parameters([optimizer], dict(model.named_parameters()))
        rules = read_rules(spec, parameters.names())
        options = make_options(parameters, rules, given_warmup_steps=warmup_steps)
        DdpFrontEnd(wrapped, parameters, c10d_transport(cluster, gpu), options)
    # Its own logger would warn that it cannot time this device.
    vars(wrapped)["logger"] = SimpleNamespace(set_runtime_stats_and_log=lambda: None)
    return wrapped, optimizer


def _with_horovod(
    model: nn.Module, optimizer: Optimizer, method: str, cluster: Cluster, gpu: SimulatedGpu
) -> Trainer:
    import hvd_sparse.torch as hvd  # Late, since the other front end needs no Horovod.

    if method != STOCK:
        spec, warmup_steps = _settings(method)
        transport = HorovodLike(cluster, gpu)
        optimizer = hvd.DistributedOptimizer(
            optimizer,
            model.named_parameters(),
            spec,
            process_set=transport,
            warmup_steps=warmup_steps,
        )
    return model, optimizer


def _settings(method: str) -> tuple[str, int]:
    return ("balanced", 2 * INTERVAL_STEPS) if method == WARM_UP else (method, 0)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logger = logging.getLogger("hvd_sparse")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _method(text: str) -> str:
    if (name := text.strip().lower()) in METHODS:
        return name
    return options.spec(text)


def _cluster(text: str) -> Cluster:
    found = re.fullmatch(r"(\d{1,2})\s*x\s*(\d{1,2})", text.strip().lower(), re.ASCII)
    if not found or (cluster := Cluster(int(found[1]), int(found[2]))).size < 3:
        raise argparse.ArgumentTypeError(
            f"expected nodes x GPUs, such as 2x4, with at most {_MOST_IN_A_CLUSTER} of each and at"
            f" least 3 ranks in all, not {text!r}"
        )
    return cluster


def _show(rows: list[dict[str, Any]], values: int, *, lacks_horovod: bool) -> None:
    table = Table("front\nend", "ranks", "method", box=box.SIMPLE_HEAD, padding=0)
    for heading in ("device\noperations", "collectives", "waits", "polls", "bytes a\nparameter"):
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*map(str, row.values()))
    console = plain_console()
    console.print(f"One step of GPT-2 small ({values / 1e6:.0f}M parameters), on a simulated GPU")
    console.print(table)
    console.print(
        f"Operations and bytes are those beyond {STOCK}, the front end without us. Waits are for"
        " the device, and polls are by hooks. Stock Horovod's collectives are its one allreduce for"
        " each tensor, before it fuses them."
        + " Horovod is not installed, so its front end is left out."
        * lacks_horovod
    )
