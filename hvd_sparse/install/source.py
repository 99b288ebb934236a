"""Fetches Horovod's source release, and checks its hash."""

import hashlib
import os
import tempfile
from pathlib import Path

from hvd_sparse.install.cache import cache_directory, locked, publish
from hvd_sparse.install.errors import InstallError
from hvd_sparse.install.pip import can_make_wheels, pip
from hvd_sparse.install.steps import run_step
from hvd_sparse.transport.horovod_check import HOROVOD_VERSION

SDIST_NAME = f"horovod-{HOROVOD_VERSION}.tar.gz"
SDIST_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"


def horovod_sdist(local_file: Path | None = None) -> Path:
    """Returns the verified archive in the cache, which `local_file` or else pip supplies."""
    directory = cache_directory("source")
    cached = directory / SDIST_NAME
    with locked(directory):
        if local_file is not None:
            _verify(local_file)
            publish(local_file, cached)
        elif not cached.is_file() or _sha256(cached) != SDIST_SHA256:
            _download(cached)
    return cached


def _download(destination: Path) -> None:
    log = destination.with_name("download.log")
    log.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="hvd-sparse-") as name:
        # Given a hash, pip checks the archive before it runs the setup.py inside.
        requirement = Path(name, "requirements.txt")
        requirement.write_text(f"horovod=={HOROVOD_VERSION} --hash=sha256:{SDIST_SHA256}\n")
        options = ["--no-deps", "--no-binary=horovod", "--use-pep517"]
        if can_make_wheels():
            options.append("--no-build-isolation")
        command = pip("download", *options, "--requirement", requirement, "--dest", name)
        env = {key: value for key, value in os.environ.items() if not key.startswith("HOROVOD_")}
        run_step(f"Fetching Horovod {HOROVOD_VERSION}", command, log, env)
        _verify(Path(name, SDIST_NAME))
        publish(Path(name, SDIST_NAME), destination)


def _verify(file: Path) -> None:
    try:
        found = _sha256(file)
    except OSError as error:
        raise InstallError(
            f"Cannot read {file} ({error.strerror}). Give the path of {SDIST_NAME}."
        ) from error
    if found != SDIST_SHA256:
        raise InstallError(
            f"{file} is not Horovod's release: its SHA-256 is {found}, not {SDIST_SHA256}. "
            f"Use the unmodified {SDIST_NAME} from the Python package index."
        )


def _sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
