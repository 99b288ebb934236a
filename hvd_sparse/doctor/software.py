"""The probes of installed software.

Each probe does its own imports, so that a library that crashes as it loads fails that probe.
"""

import contextlib
import importlib.machinery
import importlib.metadata
import importlib.util
import mmap
import platform
import re
import sys
from pathlib import Path

from hvd_sparse.doctor.report import Facts
from hvd_sparse.transport.horovod_check import import_horovod
from hvd_sparse.version import VERSION

_CXX11_STRING = rb"NSt7__cxx1112basic_string"
_NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")


def python() -> Facts:
    return {"version": platform.python_version(), "executable": sys.executable}


def torch() -> Facts:
    import torch

    return {
        "version": str(torch.__version__),
        "cxx11_abi": torch.compiled_with_cxx11_abi(),
        "vectors": torch.backends.cpu.get_cpu_capability().lower(),
        "threads": torch.get_num_threads(),
    }


def op() -> Facts:
    from hvd_sparse import _native

    return {
        "version": VERSION,
        "wire_format": _native.WIRE_VERSION,
        "cxx11_abi": uses_cxx11_abi(Path(_native.__file__)),
    }


def settings() -> Facts:
    from hvd_sparse import environment, parse_spec

    environment.resolve_timeout(environment.Default.DEFAULT)  # raises if it is invalid
    compression = environment.read_variable("HVD_SPARSE_COMPRESSION")
    return {
        "vectors": environment.chosen_isa().name,
        "vectors_forced": bool(environment.read_variable("HVD_SPARSE_ISA")),
        "native": environment.is_enabled("HVD_SPARSE_NATIVE"),
        "hierarchy": environment.is_enabled("HVD_SPARSE_HIERARCHY"),
        "compression": str(parse_spec(compression)) if compression else None,
    }


def horovod_files() -> Facts:
    """Describe Horovod's files without loading them, since loading may crash."""
    facts: Facts = {"version": None, "cxx11_abi": None}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        facts["version"] = importlib.metadata.version("horovod")
    spec = importlib.util.find_spec("horovod")
    if spec is not None and spec.origin is not None:
        for suffix in importlib.machinery.EXTENSION_SUFFIXES:
            library = Path(spec.origin).parent / "torch" / f"mpi_lib_v2{suffix}"
            if library.exists() and library.stat().st_size:
                facts["cxx11_abi"] = uses_cxx11_abi(library, b"EnqueueTensorAllreduce")
    return facts


def horovod() -> Facts:
    hvd = import_horovod()
    return {
        "version": sys.modules["horovod"].__version__,
        "mpi": bool(hvd.mpi_built()),
        "gloo": bool(hvd.gloo_built()),
        "gpu": bool(hvd.cuda_built() or hvd.rocm_built()),
        "nccl": spell_nccl(hvd.nccl_built()),
    }


def distributed() -> Facts:
    import torch.distributed as dist

    if not dist.is_available() or not dist.is_gloo_available():
        raise ImportError("This torch was built without torch.distributed, or without its Gloo.")
    return {"nccl": dist.is_nccl_available()}


def mpi() -> Facts:
    """Describe the MPI library without starting it."""
    import mpi4py

    mpi4py.rc(initialize=False, finalize=False)
    from mpi4py import MPI

    maps = Path("/proc/self/maps").read_text(errors="replace")
    return {
        "library": " ".join(re.split("[,\n\0]", MPI.Get_library_version())[0].split()),
        "mpi4py": mpi4py.__version__,
        "files": sorted(set(re.findall(r"/.*/lib(?:mpi|mpich)\.so[.\d]*$", maps, re.MULTILINE))),
    }


def gpus() -> Facts:
    import torch

    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    return {
        "names": [card.name for card in cards],
        "installed": len(list(_NVIDIA_GPUS.glob("*"))),
        "torch_nccl": ".".join(map(str, torch.cuda.nccl.version()[:3])) if has_nccl else None,
    }


def uses_cxx11_abi(library: Path, function: bytes = b"") -> bool:
    """Tell whether a symbol names the C++11 ABI's `std::string`. `function` narrows the search."""
    pattern = function + rb"\w*" + _CXX11_STRING if function else _CXX11_STRING
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return re.search(pattern, data) is not None


def spell_nccl(code: int) -> str | None:
    """Return the version in NCCL_VERSION_CODE, whose minor part gained a digit in 2.9."""
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}" if code else None
