"""Saves and loads a rank's own state under local steps, which is several times the model's size.

It has a file of its own, which torch writes tensor by tensor and maps into memory part by part. So
neither a save nor a load holds a second copy of it.
"""

import functools
import io
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvd_sparse.errors import FeedbackError

_BLOCK_BYTES = 2**20


class OwnState(Mapping[str, Any]):
    """A rank's saved state, read lazily by part. Copy what you keep: the file may be removed."""

    def __init__(self, path: Path, load: Callable[[], Any]) -> None:
        self.names: Mapping[str, str] = {}  # current parameter names, by saved name
        self._load = load
        try:
            self._parts = list(load())
        except (pickle.UnpicklingError, RuntimeError) as error:
            raise FeedbackError(
                f"{path} holds optimizer state that is more than tensors and numbers. If you trust"
                " it, allow its classes with torch.serialization.add_safe_globals. torch says:"
                f" {error}"
            ) from None

    def __getitem__(self, part: str) -> Any:
        return {self.names.get(name, name): held for name, held in self._load()[part].items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def write(path: Path, state: Mapping[str, Any]) -> str:
    """Writes the state to `path`, and returns the file's checksum."""
    with path.open("wb") as file:
        torch.save(state, file)
    return _checksum(path)


def read(path: Path, checksum: object) -> OwnState:
    if not path.is_file() or _checksum(path) != checksum:
        raise FeedbackError(
            f"{path} is missing, truncated or damaged. Use another save, or start without saved"
            " feedback"
        )
    return OwnState(path, lambda: torch.load(path, "cpu", weights_only=True, mmap=True))


def unpack(path: Path, packed: Tensor) -> OwnState:
    """Reads the state from a save in format 2, which holds it as a tensor in the rank's file."""

    @functools.cache
    def load() -> Any:
        return torch.load(io.BytesIO(packed.numpy().data), "cpu", weights_only=True)

    return OwnState(path, load)


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"
