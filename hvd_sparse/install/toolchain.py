"""Finds what Horovod will be built with and for. All of it goes into the cache's key."""

import dataclasses
import hashlib
import importlib.util
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from hvd_sparse.install.errors import InstallError
from hvd_sparse.install.steps import say

# Raise it when a change to the build gives another wheel, so that caches are not reused.
_RECIPE_REVISION = 1

_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "LDFLAGS")
_HOROVOD_BUILD_VARIABLES = ("HOROVOD_GPU", "HOROVOD_NCCL_", "HOROVOD_BUILD_")
_MPI_COMPILER_VARIABLES = ("OMPI_CXX", "MPICH_CXX", "I_MPI_CXX")
_HOST_TUNING = re.compile(r"(?<!\S)(-m(arch|tune|cpu)=native|-xHost)(?!\S)")
_WITHOUT_GPU = "so Horovod will carry CPU tensors only"


@dataclasses.dataclass(frozen=True)
class Tool:
    """A program or library, and the text that tells its versions apart."""

    path: str
    identity: str


@dataclasses.dataclass(frozen=True)
class Toolchain:
    """All that a build of Horovod depends on, and so the key of its cached wheel."""

    python: str
    system: str
    torch: str
    torch_build: str
    cxx_standard: int
    compiler: Tool
    mpi: Tool | None
    nvcc: Tool | None
    nccl: Tool | None  # the library that torch ships, where the build is to use it
    settings: dict[str, str]  # the user's environment variables that reach the build

    @property
    def has_nccl(self) -> bool:
        return _asks_for_nccl(self.settings)

    def describe(self) -> str:
        return json.dumps({**dataclasses.asdict(self), "recipe": _RECIPE_REVISION}, indent=2)

    def key(self) -> str:
        digest = hashlib.sha256(self.describe().encode()).hexdigest()[:16]
        return re.sub(r"[^\w.-]", "_", f"{self.python}-torch-{self.torch}-{digest}")


def detect(*, with_mpi: bool = True, with_cuda: bool = True, with_nccl: bool = True) -> Toolchain:
    """Find the toolchain. Say what the build will lack, and raise if it cannot succeed."""
    compiler = _find_compiler()
    _require_python_headers()
    try:
        import torch
    except (ImportError, OSError) as error:
        raise InstallError(
            f"torch does not import ({error}). Install it first: pip install torch==2.13.0"
        ) from error
    if torch.version.hip:
        say(f"ROCm is not supported, {_WITHOUT_GPU}.")
    nvcc = _find_nvcc(torch.version.cuda) if with_cuda and torch.version.cuda else None
    settings = _settings(has_cuda=nvcc is not None)
    nccl = _choose_nccl(settings) if nvcc and with_nccl else None
    return Toolchain(
        python=sysconfig.get_config_var("SOABI"),
        system=" ".join((sysconfig.get_platform(), *platform.libc_ver())),
        torch=str(torch.__version__),
        torch_build=f"{torch.version.git_version} cuda={torch.version.cuda} "
        f"cxx11_abi={torch.compiled_with_cxx11_abi()}",
        cxx_standard=_cxx_standard(Path(torch.__file__).parent),
        compiler=compiler,
        mpi=_find_mpi(compiler) if with_mpi else None,
        nvcc=nvcc,
        nccl=nccl,
        settings=settings,
    )


def _output(*command: str, stdin: str = "", env: dict[str, str] | None = None) -> str | None:
    """Return what the command prints, or None if it fails."""
    try:
        result = subprocess.run(
            command, input=stdin, env=env, capture_output=True, encoding="utf-8", errors="replace"
        )
    except OSError:
        return None
    return result.stdout.strip() if result.returncode == 0 else None


def _find_compiler() -> Tool:
    chosen = os.environ.get("CXX", "").strip()
    for command in [chosen] if chosen else ["c++", "g++", "clang++"]:
        program, *options = [command] if shutil.which(command) else shlex.split(command)
        path = shutil.which(program)
        if path and (version := _output(path, *options, "--version")):
            return Tool(path, " ".join([*options, version.splitlines()[0]]))
    if chosen:
        raise InstallError(f"CXX is {chosen!r}, which does not run. Name a C++ compiler in it.")
    raise InstallError("There is no C++ compiler on the PATH. Install g++, or name one in CXX.")


def _require_python_headers() -> None:
    directory = sysconfig.get_path("include")
    if not Path(directory, "Python.h").exists():
        raise InstallError(
            f"Python.h is missing from {directory}. Install Python's development package "
            "(python3-dev or python3-devel), or use a Python from conda, pyenv or a module."
        )


def _cxx_standard(torch_directory: Path) -> int:
    """Return the oldest standard that torch's headers accept, since Horovod's code is C++14."""
    header = torch_directory / "include" / "ATen" / "ATen.h"
    if not header.exists():
        raise InstallError(f"This torch has no C++ headers ({header}). Install it with pip.")
    years = re.findall(r"__cplusplus < 20(\d\d)", header.read_text(encoding="utf-8"))
    return max([17, *map(int, years)])


def _mpi_macros(mpicxx: str, compiler: Tool) -> str | None:
    command = mpicxx, "-E", "-dM", "-x", "c++", "-"
    source = "#include <mpi.h>\n"
    # conda's mpicxx calls a compiler that does not come with it. The build takes only its flags.
    with_ours = os.environ | dict.fromkeys(_MPI_COMPILER_VARIABLES, compiler.path)
    return _output(*command, stdin=source) or _output(*command, stdin=source, env=with_ours)


def _find_mpi(compiler: Tool) -> Tool | None:
    path = shutil.which("mpicxx")
    macros = path and _mpi_macros(path, compiler)
    if path and macros:
        # Every implementation states its release in macros, and its libraries under -show.
        releases = re.findall(r"#define ([A-Z_]*MPI(?:CH)?_(?:[A-Z]+_|SUB)?VERSION \S+)", macros)
        return Tool(path, "; ".join([*sorted(releases), _output(path, "-show") or ""]))
    fault = f"{path} cannot find mpi.h" if path else "There is no mpicxx on the PATH"
    say(
        f"{fault}, so Horovod gets Gloo alone: start jobs with `horovodrun --gloo`.\n"
        "For mpirun and srun, install or load MPI and run `hvd-sparse install-horovod` again."
    )
    return None


def _find_nvcc(torch_cuda: str) -> Tool | None:
    homes = [os.environ.get(name) for name in ("HOROVOD_CUDA_HOME", "CUDA_HOME", "CUDA_PATH")]
    if on_path := shutil.which("nvcc"):
        homes.append(os.fspath(Path(on_path).resolve().parent.parent))
    major = torch_cuda.split(".")[0]
    for home in filter(None, [*homes, "/usr/local/cuda"]):
        nvcc = os.path.abspath(Path(home, "bin", "nvcc"))
        release = re.search(rf"release {major}\..*", _output(nvcc, "--version") or "")
        if release and find_cuda_headers(nvcc):
            return Tool(nvcc, release[0])
    say(
        f"This torch uses CUDA {major}, but there is no nvcc of that release with its headers,"
        f" {_WITHOUT_GPU}.\n"
        "For GPU tensors, set CUDA_HOME and run `hvd-sparse install-horovod` again."
    )
    return None


def find_cuda_headers(nvcc: str) -> Path | None:
    """Return the folder of CUDA's headers. conda has them only under `targets`."""
    home = Path(nvcc).parent.parent
    places = home / "include", *sorted(home.glob("targets/*/include"))
    return next((place for place in places if (place / "cuda_runtime.h").exists()), None)


def _asks_for_nccl(settings: dict[str, str]) -> bool:
    return any(name.startswith("HOROVOD_GPU_") and settings[name] == "NCCL" for name in settings)


def _choose_nccl(settings: dict[str, str]) -> Tool | None:
    """Make `settings` ask for NCCL if there is one, unless the user has chosen otherwise.

    Return torch's own NCCL if the build is to use it.
    """
    has_own = any(f"HOROVOD_NCCL_{part}" in settings for part in ("HOME", "LIB", "INCLUDE"))
    shipped = None if has_own else _find_shipped_nccl()
    if not any(name.startswith("HOROVOD_GPU_") for name in settings):
        if has_own or shipped:
            settings["HOROVOD_GPU_OPERATIONS"] = "NCCL"
        else:
            say(
                "This torch comes with no NCCL headers, so GPU tensors will travel through host"
                " memory.\nFor NCCL, set HOROVOD_NCCL_HOME and run `hvd-sparse install-horovod`"
                " again."
            )
    return shipped if _asks_for_nccl(settings) else None


def _find_shipped_nccl() -> Tool | None:
    """Return the NCCL that came with torch. With it, a process loads only one NCCL."""
    nvidia = importlib.util.find_spec("nvidia")
    for place in (nvidia and nvidia.submodule_search_locations) or ():
        library = Path(place, "nccl", "lib", "libnccl.so.2")
        header = Path(place, "nccl", "include", "nccl.h")
        if library.exists() and header.exists():
            text = header.read_text(encoding="utf-8")
            release = re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) (\d+)", text)
            return Tool(os.fspath(library), ".".join(release))
    return None


def _settings(*, has_cuda: bool) -> dict[str, str]:
    settings = {}
    for name, value in sorted(os.environ.items()):
        if name in _FLAG_VARIABLES:
            # Compute nodes may be older than the node that builds.
            value = _HOST_TUNING.sub("", value)
        elif not name.startswith(_HOROVOD_BUILD_VARIABLES):
            continue
        if value.strip():
            settings[name] = value.strip()
    wants_gpu = [name for name in settings if name.startswith("HOROVOD_GPU")]
    if wants_gpu and not has_cuda:
        raise InstallError(
            f"{wants_gpu[0]} asks for a GPU build, which needs a CUDA torch and its nvcc. "
            "Provide those, or unset it."
        )
    return settings
