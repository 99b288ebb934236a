"""Reads what the user and the site have already told Open MPI, UCX and NCCL."""

import functools
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from hvd_sparse.cluster.fabric import read_attribute

MCA = "OMPI_MCA_"
PRTE_MCA = "PRTE_MCA_"  # PRRTE starts the daemons of Open MPI 5


def chosen_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the user's variables, and the configuration files' settings that ours could hide."""
    home = Path(environ.get("HOME", "/"))
    files = [
        ("", Path("/etc/ucx/ucx.conf")),
        ("", home / "ucx.conf"),
        ("", Path("/etc/nccl.conf")),
        ("", Path(environ.get("NCCL_CONF_FILE") or home / ".nccl.conf")),
        (MCA, home / ".openmpi/mca-params.conf"),
    ]
    settings = {
        prefix + name: value.strip()
        for prefix, path in files
        for name, value in re.findall(r"^\s*(\w+)[ \t]*=([^#\n]*)", read_attribute(path), re.M)
    }
    return {name: value for name, value in {**settings, **environ}.items() if value}


@functools.cache
def open_mpi_parameters() -> dict[str, str] | None:
    """Return where each MCA parameter was set, such as `default`, or None without Open MPI."""
    # Debian's own settings exclude UCX, which would hide UCX's parameters from ompi_info.
    environ = {**os.environ, f"{MCA}pml": "ucx,ob1"}
    output = output_of(["ompi_info", "--parsable", "--all"], environ)
    return dict(re.findall(r":param:(\w+):source:(.*)", output)) or None


def prte_parameters() -> dict[str, str]:
    """Return where each PRRTE parameter was set. prte_info has no machine-readable output."""
    text = " ".join(output_of(["prte_info", "--all"]).split())
    return dict(re.findall(r'"(\w+)" \(current value: "[^"]*", data source: (\w+)', text))


def output_of(command: list[str], environ: Mapping[str, str] | None = None) -> str:
    """Return a command's stdout and stderr, or "" if the program is missing or hangs."""
    try:
        done = subprocess.run(
            command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=120
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return (done.stdout + done.stderr).decode(errors="replace")
