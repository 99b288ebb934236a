"""Builds a wheel from Horovod's unmodified source.

The release predates today's torch, Python and CMake. Three small scripts bridge that from outside:
one wraps the compiler, one wraps CMake, and one wraps the Python that CMake queries.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from hvd_sparse.install.cache import cache_directory, publish
from hvd_sparse.install.errors import InstallError
from hvd_sparse.install.pip import can_make_wheels, pip
from hvd_sparse.install.steps import run_step
from hvd_sparse.install.toolchain import Toolchain, find_cuda_headers

_ARGUMENTS = '"$@"'
_OLDEST_CMAKE = (3, 18)
_BYTES_PER_JOB = 2 << 30
_MOST_JOBS = 8  # login nodes are shared, and a few long files set the pace anyway

# The build does not inherit these. A calling make would pass on its job server in MAKEFLAGS. The
# user's own build flags are added back from `Toolchain.settings`.
_DROPPED_VARIABLES = (
    "HOROVOD_",
    "MAKEFLAGS",
    "MFLAGS",
    "CCL_ROOT",
    "CFLAGS",
    "CXXFLAGS",
    "LDFLAGS",
)

# Horovod builds for a GPU whenever torch finds a directory for its toolkit, even an unusable one.
_HIDE_GPU_TOOLKITS = """
import sys
if "cpp_extension" in sys.argv[2]:
    import torch.utils.cpp_extension as extension
    extension.CUDA_HOME = extension.ROCM_HOME = None
exec(sys.argv[2])
"""


def default_jobs() -> int:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory_bytes // _BYTES_PER_JOB, _MOST_JOBS))


def build_wheel(sdist: Path, toolchain: Toolchain, jobs: int, directory: Path, log: Path) -> Path:
    """Builds Horovod's wheel in a temporary folder, and returns its final path in `directory`."""
    with tempfile.TemporaryDirectory(prefix="hvd-sparse-", dir=_plain_directory()) as name:
        work = Path(name)
        cmake = _provide_tools(work / "tools", log)
        env = _environment(toolchain, work)
        env["HOROVOD_CMAKE"] = os.fspath(_cmake_script(cmake, toolchain, jobs, work))
        options = "--verbose", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--use-pep517"
        command = pip("wheel", *options, "--wheel-dir", work, sdist)
        run_step("Compiling Horovod", command, log, env)
        (wheel,) = work.glob("horovod-*.whl")
        publish(wheel, directory / wheel.name)
    return directory / wheel.name


def _plain_directory() -> str:
    """Return a temporary folder with a plain path, which Horovod's CMake files use unquoted."""
    for candidate in (tempfile.gettempdir(), "/tmp", "/var/tmp", cache_directory()):
        path = os.path.realpath(candidate)
        usable = os.access(path, os.W_OK) and not os.statvfs(path).f_flag & os.ST_NOEXEC
        if usable and re.fullmatch(r"[\w/.-]+", path):
            return path
    raise InstallError(
        "Set TMPDIR to a directory where programs may run, with no space or symbol in its path."
    )


def _provide_tools(tools: Path, log: Path) -> list[str]:
    """Returns CMake's command. What the machine lacks goes into `tools`, for this build alone."""
    missing = [] if can_make_wheels() else ["setuptools>=70.1"]
    cmake = _system_cmake()
    if cmake is None:
        missing.append("cmake")
        cmake = os.fspath(tools / "cmake" / "data" / "bin" / "cmake")
    generator = ["-GUnix Makefiles"]
    if shutil.which("make") is None:
        ninja = shutil.which("ninja")
        if ninja is None:
            missing.append("ninja")
        generator = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja or tools / 'bin' / 'ninja'}"]
    if missing:
        command = pip("install", "--no-user", "--target", tools, *missing)
        run_step(f"Fetching build tools ({', '.join(missing)})", command, log)
    return [cmake, *generator]


def _system_cmake() -> str | None:
    path = shutil.which("cmake")
    if path is None:
        return None
    banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    version = re.search(r"version (\d+)\.(\d+)", banner)
    return path if version and (int(version[1]), int(version[2])) >= _OLDEST_CMAKE else None


def _environment(toolchain: Toolchain, work: Path) -> dict[str, str]:
    env = {
        key: value for key, value in os.environ.items() if not key.startswith(_DROPPED_VARIABLES)
    }
    env |= {
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if toolchain.mpi else "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_WITHOUT_NVTX": "1",
        "HOROVOD_BUILD_ARCH_FLAGS": " ",  # unset or empty, it means this host's AVX and FMA
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the bundled Gloo otherwise
        "PYTHONPATH": _prepend(work / "tools", env.get("PYTHONPATH")),
        "TMPDIR": os.fspath(work),
        **toolchain.settings,
    }
    if not env.get("CXX", "").strip():
        env["CXX"] = toolchain.compiler.path
    if toolchain.nvcc:
        programs = Path(toolchain.nvcc.path).parent
        env["CUDA_HOME"] = env["HOROVOD_CUDA_HOME"] = os.fspath(programs.parent)
        env["PATH"] = _prepend(programs, env.get("PATH"))
        # Horovod asks nvcc for C++11, in which it cannot read the library of conda's GCC 14.
        env["NVCC_APPEND_FLAGS"] = f"{env.get('NVCC_APPEND_FLAGS', '')} -std=c++17"
    return env


def _prepend(directory: Path, search_path: str | None) -> str:
    return f"{directory}{os.pathsep}{search_path}" if search_path else os.fspath(directory)


def _cmake_script(cmake: list[str], toolchain: Toolchain, jobs: int, work: Path) -> Path:
    program, *generator = cmake
    options = [
        *generator,
        f"-DCMAKE_CXX_COMPILER_LAUNCHER={_compiler_script(toolchain, work)}",
        "-DCCACHE_PROGRAM=OFF",  # or Horovod makes ccache the launcher in place of ours
        "-Wno-dev",
    ]
    if toolchain.mpi:
        options.append(f"-DMPI_CXX_COMPILER={toolchain.mpi.path}")
    if toolchain.nccl:  # by its path, since a wheel has no libnccl.so for CMake to find
        library = Path(toolchain.nccl.path)
        headers = library.parent.parent / "include"
        options += [f"-DNCCL_LIBRARY={library}", f"-DNCCL_INCLUDE_DIR={headers}"]
    if toolchain.nvcc:  # Horovod's own search does not look under `targets`
        options.append(f"-DCUDAToolkit_INCLUDE_DIR={find_cuda_headers(toolchain.nvcc.path)}")
    else:
        python = shlex.join([sys.executable, "-c", _HIDE_GPU_TOOLKITS])
        options += [
            f"-DPYTHON_EXECUTABLE={_script(work / 'python', f'exec {python} {_ARGUMENTS}')}",
            "-DCMAKE_CUDA_COMPILER=NOTFOUND",
            "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON",
        ]
    program = shlex.quote(program)
    return _script(
        work / "cmake",
        f'[ "$1" = --build ] && exec {program} --build . --verbose --parallel {jobs}\n'
        f"exec {program} {_ARGUMENTS} {shlex.join(options)}",
    )


def _compiler_script(toolchain: Toolchain, work: Path) -> Path:
    """Wrap the compiler. Our flags come last, so they override Horovod's and Gloo's C++14."""
    flags = [
        f"-std=c++{toolchain.cxx_standard}",
        *("-g0", "-w"),
        *("-include", "cstdint", "-include", "stdexcept"),  # GCC 13 no longer implies them
        *("-isystem", sysconfig.get_path("include")),  # Horovod asks distutils, gone in 3.12
    ]
    gcc = re.search(r"\) (\d+)\.\d", toolchain.compiler.identity)
    if gcc and int(gcc[1]) >= 14:  # it refuses the bundled FlatBuffers' own span
        flags += ["-std=c++20", "-DFLATBUFFERS_USE_STD_SPAN"]
    return _script(work / "compile", f"exec {_ARGUMENTS} {shlex.join(flags)}")


def _script(path: Path, body: str) -> Path:
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return path
