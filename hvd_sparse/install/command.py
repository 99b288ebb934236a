"""`hvd-sparse install-horovod`: builds Horovod for this environment, once, and installs it."""

import argparse
import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

from hvd_sparse.install.build import build_wheel, default_jobs
from hvd_sparse.install.cache import cache_directory, locked
from hvd_sparse.install.errors import InstallError
from hvd_sparse.install.pip import pip
from hvd_sparse.install.source import SDIST_NAME, horovod_sdist
from hvd_sparse.install.steps import run_step, say
from hvd_sparse.install.toolchain import Toolchain, detect
from hvd_sparse.toolkit import arguments, processes
from hvd_sparse.transport.horovod_check import HOROVOD_VERSION

# Loads Horovod in a new process, since a bad library can crash the process that loads it. The
# command ignores a `horovod` in the current directory.
_LOAD_HOROVOD = [
    sys.executable,
    "-c",
    "import sys; sys.path = [*filter(None, sys.path)]; import horovod.torch as h; h.gloo_built()",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--source", type=Path, metavar="FILE", help=f"a copy of {SDIST_NAME}, to save fetching it")
    add(
        "--jobs",
        type=arguments.positive,
        default=default_jobs(),
        metavar="N",
        help="compilers to run at once (default here: %(default)s)",
    )
    add("--without-mpi", action="store_true", help="build with Gloo alone, even if there is MPI")
    add("--without-cuda", action="store_true", help="build for CPU tensors, even if there is nvcc")
    add("--without-nccl", action="store_true", help="pass GPU tensors through host memory")
    add("--rebuild", action="store_true", help="compile again, even if the cache has a wheel")


def run(args: argparse.Namespace) -> int:
    processes.interrupt_on_termination()  # so that the compilers end, and their folder is removed
    try:
        _install(args)
    except OSError as error:
        raise InstallError(error) from None
    return 0


def _install(args: argparse.Namespace) -> None:
    sdist = horovod_sdist(args.source.expanduser()) if args.source else None
    toolchain = detect(
        with_mpi=not args.without_mpi,
        with_cuda=not args.without_cuda,
        with_nccl=not args.without_nccl,
    )
    directory = cache_directory("wheels", toolchain.key())
    with locked(directory):
        if toolchain.mpi and importlib.util.find_spec("mpi4py") is None:
            _install_mpi4py(_new_log(directory / "mpi4py.log"))
        if not args.rebuild and _is_installed(toolchain):
            say(f"{_summary(toolchain)} is already installed.")
            return
        wheel = None if args.rebuild else next(directory.glob("horovod-*.whl"), None)
        if wheel is None:
            log = _new_log(directory / "build.log")
            say(f"Building {_summary(toolchain)}. That takes a few minutes, once.")
            (directory / "toolchain.json").write_text(toolchain.describe())
            wheel = build_wheel(sdist or horovod_sdist(), toolchain, args.jobs, directory, log)
        else:
            say(f"Using the wheel in {directory}")
        _install_wheel(wheel, _new_log(directory / "install.log"))
    say(f"{_summary(toolchain)} is installed.")


def _install_mpi4py(log: Path) -> None:
    """Try to install mpi4py. Horovod runs without it, so a failure does not stop the build."""
    try:
        run_step("Installing mpi4py", pip("install", "mpi4py"), log)
    except InstallError:
        say(f"pip cannot install mpi4py, so `hvd-sparse doctor` will not check MPI. See {log}")


def _install_wheel(wheel: Path, log: Path) -> None:
    run_step("Installing Horovod's requirements", pip("install", wheel), log)
    # pip keeps another build of the same version unless forced. Only Horovod is forced, so that
    # its requirements are not reinstalled.
    run_step("Installing Horovod", pip("install", "--force-reinstall", "--no-deps", wheel), log)
    run_step("Loading Horovod", _LOAD_HOROVOD, log)


def _is_installed(toolchain: Toolchain) -> bool:
    """Tell whether this toolchain's wheel is installed and loads. pip records its path."""
    try:
        origin = importlib.metadata.distribution("horovod").read_text("direct_url.json") or ""
    except importlib.metadata.PackageNotFoundError:
        return False
    if toolchain.key() not in origin:
        return False
    return subprocess.run(_LOAD_HOROVOD, capture_output=True).returncode == 0


def _new_log(path: Path) -> Path:
    path.write_text("")
    return path


def _summary(toolchain: Toolchain) -> str:
    parts = ["MPI"] * bool(toolchain.mpi) + ["Gloo"] + ["CUDA"] * bool(toolchain.nvcc)
    parts += ["NCCL"] * toolchain.has_nccl
    return f"Horovod {HOROVOD_VERSION} ({', '.join(parts)}) for torch {toolchain.torch}"
