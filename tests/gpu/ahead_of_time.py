"""Compiles the kernels for GPUs that are not here, and reads the instructions. See its test."""

import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from device_job import Job
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hvd_sparse.allreduce.triton_coder import Kind, constants_for
from hvd_sparse.bench.simulated_gpu import META, SimulatedGpu
from hvd_sparse.codecs.kernels import chunks, elimination, scaling
from hvd_sparse.devices import KERNEL_OPTIONS
from hvd_sparse.transport.work import advance_all

SUM_CHUNKS = {
    **dict.fromkeys(["table", "addresses", "headers", "finished"], "*i64"),
    **dict.fromkeys(["source", "target"], "*u8"),
    "residuals": "*fp32",
    **dict.fromkeys(["status", "seen"], "*i32"),
    **dict.fromkeys(["received", "sent", "copies", "step"], "i32"),
    **dict.fromkeys(["decay", "scale"], "fp32"),
}
METHODS = [
    ("fp16", 0), ("bf16", 0), ("sign", 0), *(("quant", bits) for bits in (2, 8)),
    *(("topk", bits) for bits in (1, 2, 4, 8, 16, 32)),
]  # fmt: skip
# A recoding reads and writes its method. `launch_a_step` adds the other phases of quant:4.
PHASES = [
    *((Kind("float32", *method), "payload", "payload") for method in METHODS),
    (Kind("float32", "sign"), "tensor", "payload", Kind("float32", "quant", 4)),
    (Kind("float32", "sign"), "payload", "payload", Kind("float32", "quant", 4)),
    *((Kind(dtype), "tensor", "payload") for dtype in ("float16", "bfloat16", "float64")),
    *((Kind(dtype), "payload", "tensor") for dtype in ("float16", "bfloat16", "float64")),
]
KERNELS = [
    *((chunks.sum_chunks, SUM_CHUNKS, constants_for(*phase)) for phase in PHASES),
    *((elimination.eliminate, {"systems": "*fp64", "size": "i32"}, {"most": n}) for n in (8, 64)),
    (scaling.scale, {"table": "*i64", "factors": "*fp32"}, {"parts": 16}),
]
# Fused, flushed, approximate, or in an order that varies, which a sum of integers does not have.
FORBIDDEN = re.compile(
    r"\b(fma\.|mad\.[a-z.]*f(32|64)|atom\.(?![a-z.]*add\.u64)|red\.|div\.(approx|full))|\.ftz\b"
)
# The longest has about 16,000. A tile whose layout idles most threads takes over 40,000.
MOST_LINES = 25_000
MOST_REGISTERS = 128  # with more, a multiprocessor cannot hold 16 warps
MOST_SPILLED_BYTES = 64


def launch_a_step(target):
    """Takes our own launches through Triton's front door, as far as that goes with no driver."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    kernels = {}

    def launch(name, programs, *arguments, **constants):
        options = {**constants, **KERNEL_OPTIONS}
        kernel = chunks.sum_chunks.run(*arguments, grid=(programs,), warmup=True, **options)
        # Or else the trial would have proved nothing of this launch.
        assert kernels.setdefault(tuple(constants.items()), kernel) is kernel

    with SimulatedGpu() as gpu:
        gpu.launch = launch
        gpu.read = lambda tensor: None
        tensors = [("quant:4", (9000,), torch.float32), ("none", (7,), torch.float32)]
        job = Job(META, tensors, "aabbcc")
        for job.steps in (0, 1, 16, 2**31):
            job.start(inputs := job.inputs())
            while advance_all():
                pass
            job.exchanges[0].write(inputs[0], 1.0)
    return kernels


def resources_of(kernel):
    """The registers of a thread, and the bytes that it spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        found = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return int(found[1]), int(found[2])


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    kernels = list(launch_a_step(target).items())
    for function, arguments, constants in KERNELS:
        signature = {**arguments, **dict.fromkeys(constants, "constexpr")}
        source = ASTSource(function, signature, constants)
        kernels.append((constants, triton.compile(source, target, KERNEL_OPTIONS)))
    for constants, kernel in kernels:
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        registers, spilled = resources_of(kernel)
        assert registers <= MOST_REGISTERS, (constants, registers)
        may_spill = "topk" in str(constants) or constants == {"most": 64}  # above any preset's rank
        assert spilled <= MOST_SPILLED_BYTES or may_spill, (constants, spilled)
        assert kernel.asm["ptx"].count("\n") < MOST_LINES, constants
        found = FORBIDDEN.search(kernel.asm["ptx"])
        assert not found, (constants, found)
        # Without an explicit rounding, the assembler may still fuse.
        assert not re.search(r"\b(add|sub|mul)\.f(32|64)", kernel.asm["ptx"]), constants
    print(f"Triton {triton.__version__} compiled {len(kernels)} for sm_{capability}")


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)  # as of a fallback
    main(int(sys.argv[1]))
