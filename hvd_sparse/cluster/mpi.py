"""Finds out which MPI a job uses, without loading it."""

import importlib.util
import re
from pathlib import Path
from typing import Literal

from hvd_sparse.cluster import preferences

Family = Literal["Open MPI", "MPICH", "Intel MPI", "Cray MPICH"]

_BANNERS: dict[Family, str] = {
    "Open MPI": r"Open MPI|OpenRTE",
    "Intel MPI": r"Intel\(R\) MPI",
    "MPICH": r"HYDRA",
}
# Those that derive from MPICH have its library's name, so they come before it.
_LIBRARIES: dict[Family, str] = {
    "Open MPI": r"libopen-pal",
    "Cray MPICH": r"libmpi(ch)?_(cray|gnu|intel|nvidia|amd|aocc)|/opt/cray/pe/(mpich|lib64)/",
    "MPICH": r"libmpi(ch)?\.so\.12",
}


def mpirun_family() -> Family | None:
    return _first_match(_BANNERS, preferences.output_of(["mpirun", "--version"]))


def horovod_libraries() -> str:
    """Return ldd's listing of Horovod. It names the MPI even on a Cray, which has no mpirun."""
    spec = importlib.util.find_spec("horovod")
    if spec is None or spec.origin is None:
        return ""
    extensions = [str(path) for path in Path(spec.origin).parent.glob("torch/mpi_lib*.so")]
    return preferences.output_of(["ldd", *extensions]) if extensions else ""


def family(libraries: str) -> Family | None:
    """Return the MPI that `libraries` belong to, or else the one that mpirun belongs to."""
    return _first_match(_LIBRARIES, libraries) or mpirun_family()


def _first_match(patterns: dict[Family, str], text: str) -> Family | None:
    return next((name for name, pattern in patterns.items() if re.search(pattern, text)), None)
