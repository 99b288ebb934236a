"""Explains a failed installation in a few lines, from its log."""

import re
from pathlib import Path

_EXCERPT_LINES = 4
_EXCERPT_COLUMNS = 200
_ERROR_LINE = re.compile(r"\berror\b:|CMake Error|Could NOT find|\w+Error:", re.IGNORECASE)
_PIP_WRAPPER_LINE = re.compile(r"subprocess-exited-with-error|CalledProcessError")

# What a log may hold, and what to do about it. The first match wins.
_REMEDIES = {
    r"No space left on device|Disk quota exceeded": (
        "A disk is full. Free some space, or point TMPDIR and XDG_CACHE_HOME at another disk."
    ),
    r"Killed signal terminated program|virtual memory exhausted|out of memory allocating": (
        "The compiler ran out of memory. Try again with --jobs 1."
    ),
    r"DO NOT MATCH THE HASHES": (
        "pip was served a file that is not Horovod's release. Check pip's index settings."
    ),
    r"externally-managed-environment|Could not install packages due to an OSError: .*Permission": (
        "This Python's packages cannot be changed. Use a virtual environment."
    ),
    r"No matching distribution found": (
        "pip cannot get that package. Check its index and certificate settings. Without a "
        "network, pass --source FILE and set PIP_FIND_LINKS to a directory of wheels."
    ),
    r"Could NOT find MPI|mpi\.h: No such file": (
        "This MPI is incomplete. Load an MPI module with its headers, or pass --without-mpi."
    ),
    r"Could NOT find NCCL": "Set HOROVOD_NCCL_HOME, or unset HOROVOD_GPU_OPERATIONS.",
    r"nvcc fatal|unsupported GNU version|Could NOT find CUDAToolkit|\.cu\(\d+\): error"
    r"|CMAKE_CUDA_COMPILER|\bcu\w+\.h: No such file": (
        "The CUDA toolkit cannot build Horovod. Point CUDA_HOME at another, or pass --without-cuda."
    ),
    r"No CMAKE_C_COMPILER|unrecognized command.line option .{0,3}-std=|too old version of GCC": (
        "Horovod needs recent C and C++ compilers. Load some, or name them in CC and CXX."
    ),
    r"/torch/include/\S+ (fatal )?error:": (
        "This torch's headers do not compile here. Try a newer compiler in CXX, or torch 2.13.0."
    ),
}


class InstallError(ValueError):
    """A failed installation, with the cause and, where one is known, the remedy."""


def explain(what_failed: str, output: str, log: Path) -> InstallError:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [x for x in lines if _ERROR_LINE.search(x) and not _PIP_WRAPPER_LINE.search(x)]
    excerpt = list(dict.fromkeys(errors))[:_EXCERPT_LINES] or lines[-_EXCERPT_LINES:]
    remedies = [remedy for sign, remedy in _REMEDIES.items() if re.search(sign, output)]
    return InstallError(
        "\n".join(
            [
                f"{what_failed} failed:",
                *(f"    {line[:_EXCERPT_COLUMNS]}" for line in excerpt),
                *remedies[:1],
                f"The whole log is in {log}",
            ]
        )
    )
