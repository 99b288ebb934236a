"""Commands for the user's own pip, so that their index, certificates and constraints apply."""

import importlib.util
import shlex
import sys
from pathlib import Path

from hvd_sparse.install.errors import InstallError


def pip(verb: str, *arguments: str | Path) -> list[str | Path]:
    if importlib.util.find_spec("pip") is None:
        python = shlex.quote(sys.executable)
        raise InstallError(f"This Python has no pip. Add it with `{python} -m ensurepip`.")
    return [sys.executable, "-m", "pip", verb, "--no-input", *arguments]


def can_make_wheels() -> bool:
    """Whether the installed setuptools is enough for pip to build a project, with no download."""
    setuptools = importlib.util.find_spec("setuptools")
    if setuptools is None or setuptools.origin is None:
        return False
    return (Path(setuptools.origin).parent / "command" / "bdist_wheel.py").exists()
