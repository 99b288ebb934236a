"""`hvd-sparse bench kernels`: the codecs against the cheapest pass that error feedback allows."""

import argparse
import json
import os
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from hvd_sparse.allreduce.chunked import ChunkedBucket
from hvd_sparse.allreduce.route import as_equals
from hvd_sparse.allreduce.splits import Entry
from hvd_sparse.allreduce.triton_coder import triton_serves
from hvd_sparse.codecs import CHUNK_VALUES, ChunkSpec, Spec, parse_spec
from hvd_sparse.devices import device_of
from hvd_sparse.environment import chosen_isa
from hvd_sparse.toolkit.console import figures_table, plain_console
from hvd_sparse.torch_private import keep_gpu_busy
from hvd_sparse.transport.local import make_local_transports
from hvd_sparse.transport.work import Waiter

BASELINE = "residual.add_(gradient)"
NATIVE_SPECS = [
    "fp16", "bf16", "quant:2", "quant:4", "quant:8", "sign", "topk:0.01", "topk:0.1",
    "topk:0.01,bits=1", "topk:0.01,bits=4", "blocktopk:0.01", "blocktopk:0.1", "dgc:0.01",
]  # fmt: skip
TRITON_SPECS = [spec for spec in NATIVE_SPECS if not spec.startswith(("blocktopk", "dgc"))]
TORCH_TOPK = "torch.topk at 1%"
WARMUP_ROUNDS = 3
_HEAD_START_CYCLES = 10_000_000
Timings = Iterator[tuple[tuple[str, str], float]]  # seconds, by method and stage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compression",
        nargs="+",
        metavar="SPEC",
        help="the default is every method that has kernels for the device",
    )
    parser.add_argument("--values", type=int, default=25_600_000, help="float32 values to encode")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--portable", action="store_true", help="time the torch implementation")
    parser.add_argument("--device", default="cpu", help="such as cuda or cuda:1; needs no Horovod")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")


def run(args: argparse.Namespace) -> int:
    if min(args.values, args.rounds, args.threads) < 1:
        raise ValueError("--values, --rounds and --threads must be at least 1.")
    device = _find_device(args.device)
    usual = TRITON_SPECS if device.type == "cuda" else NATIVE_SPECS
    specs = list(dict.fromkeys(map(_chunk_spec, args.compression or usual)))
    if args.portable:
        os.environ["HVD_SPARSE_TRITON"] = "0"
    torch.set_num_threads(args.threads)
    seconds = _measure(specs, args.values, args.rounds, device, native=not args.portable)
    baseline = seconds[BASELINE, "encode"]
    rows = [
        {
            "method": method,
            "stage": stage,
            "ms": 1e3 * statistics.median(times),
            "over_add": statistics.median(t / b for t, b in zip(times, baseline, strict=True)),
        }
        for (method, stage), times in seconds.items()
    ]
    kernels = "portable" if args.portable else chosen_isa().name
    if device.type == "cuda":
        kernels = "Triton" if triton_serves(device_of(device)) else "portable"
        kernels = f"{torch.cuda.get_device_name(device)}, {kernels}"
    table = figures_table(("method", "stage", "median ms", "over add_"), labels=2)
    table.title = f"{args.values:,} values, {kernels} kernels, threads: {args.threads}"
    for row in rows:
        table.add_row(
            f"{row['method']}", f"{row['stage']}", f"{row['ms']:.2f}", f"{row['over_add']:.2f}"
        )
    plain_console().print(table)
    if args.json:
        args.json.write_text(json.dumps({"kernels": kernels, "rows": rows}, indent=2))
    return 0


def _find_device(name: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", name := name.strip().lower()):
        raise ValueError(f"--device takes cpu, cuda or cuda:N, not {name!r}.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"there is no {name}: torch {torch.__version__} finds {torch.cuda.device_count()} GPUs."
            " Use a CUDA build of torch on a machine with a GPU, or --device cpu."
        )
    return device


def _chunk_spec(text: str) -> Spec:
    if not isinstance(spec := parse_spec(text), ChunkSpec):
        raise ValueError(f"{spec} has no kernel of its own. Time it with `hvd-sparse bench step`.")
    return spec


def _measure(
    specs: list[Spec], values: int, rounds: int, device: torch.device, *, native: bool
) -> dict[tuple[str, str], list[float]]:
    """Time the methods in turns. A new gradient in each round keeps the residuals realistic."""
    gradient, output = torch.zeros(2, values, device=device)
    methods = [_baseline(gradient), *(_codec(spec, gradient, output, native) for spec in specs)]
    seconds = defaultdict(list)
    generator = torch.Generator(device).manual_seed(0)
    for turn in range(WARMUP_ROUNDS + rounds):
        gradient.normal_(generator=generator)
        for method in methods:
            for key, taken in method():
                if turn >= WARMUP_ROUNDS:
                    seconds[key].append(taken)
    return seconds


def _timed(work: Callable[[], object], like: Tensor) -> float:
    if not like.is_cuda:
        begun = time.perf_counter()
        work()
        return time.perf_counter() - begun
    with torch.cuda.device(like.device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The host queues the work while the device is busy, as it does in a backward pass.
        keep_gpu_busy(_HEAD_START_CYCLES)
        start.record()
        work()
        end.record()
        torch.cuda.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _baseline(gradient: Tensor) -> Callable[[], Timings]:
    residual = torch.zeros_like(gradient)
    width = min(len(gradient), CHUNK_VALUES)
    rows = residual[: len(gradient) // width * width].view(-1, width)

    def select() -> None:
        residual.add_(gradient)
        rows.scatter_(1, rows.abs().topk(-(-width // 100), sorted=False).indices, 0.0)

    def turn() -> Timings:
        yield (BASELINE, "encode"), _timed(lambda: residual.add_(gradient), gradient)
        if gradient.is_cuda:
            yield (TORCH_TOPK, "encode"), _timed(select, gradient)

    return turn


def _codec(spec: Spec, gradient: Tensor, output: Tensor, native: bool) -> Callable[[], Timings]:
    """Return a timer of the library's own bucket, on one rank, where nothing is sent."""
    (transport,) = make_local_transports(["here"], native=native)
    entries = [Entry("gradient", len(gradient), spec)]
    exchange = ChunkedBucket(transport, "bench", entries, as_equals(1), gradient.device)

    def turn() -> Timings:
        yield (str(spec), "encode"), _timed(lambda: exchange.start([gradient], 0), gradient)
        Waiter(transport, timeout_s=60, step=0).wait(exchange.work)
        yield (str(spec), "decode"), _timed(lambda: exchange.write([output], 1.0), gradient)

    return turn
