"""Imports Horovod, or explains why that cannot work and how to fix it."""

import importlib
import importlib.machinery
import importlib.util
import json
from pathlib import Path
from types import ModuleType

HOROVOD_VERSION = "0.28.1"


def import_horovod() -> ModuleType:
    """Returns `horovod.torch`, or raises an ImportError that names the cause and the remedy."""
    # The files are examined first: Horovod only prints or warns about some of these faults, and
    # a library that was built for another torch can crash as it loads.
    fault = _fault_in_files()
    if fault:
        raise _error(fault)
    try:
        return importlib.import_module("horovod.torch")
    except Exception as error:
        raise _error(f"Horovod fails to load ({type(error).__name__}: {error})") from error


def _error(fault: str) -> ImportError:
    remedy = "Run `hvd-sparse install-horovod` to build it for this environment."
    return ImportError(f"{fault}. {remedy}", name="horovod")


def _fault_in_files() -> str | None:
    spec = importlib.util.find_spec("horovod")
    if spec is None or spec.origin is None:  # any directory named horovod has a spec
        return "Horovod is not installed"
    package = Path(spec.origin).parent
    suffixes = importlib.machinery.EXTENSION_SUFFIXES
    if not any((package / "torch" / f"mpi_lib_v2{suffix}").exists() for suffix in suffixes):
        return f"The Horovod in {package} was built without torch support for this Python"

    import torch

    built_for = _torch_built_for(package)
    if built_for is not None and built_for != str(torch.__version__):
        return f"Horovod was built against torch {built_for}, but torch {torch.__version__} is here"
    return None


def _torch_built_for(package: Path) -> str | None:
    try:
        return str(json.loads((package / "metadata.json").read_text())["pytorch"])
    except (OSError, ValueError, KeyError):
        return None
