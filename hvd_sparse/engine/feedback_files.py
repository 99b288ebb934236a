"""The files of saved feedback. docs/checkpoints.md describes the format."""

import contextlib
import errno
import io
import json
import math
import os
import pickle
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import Tensor

from hvd_sparse.collective.feedback import BASIS, ROLES, STALE, Feedback, Piece
from hvd_sparse.errors import FeedbackError

FORMAT = "hvd_sparse.feedback"
FORMAT_VERSION = 2  # the newest; only a save with local steps needs it
LOCAL_STEPS = "local_steps"  # the key of their settings
_OWN = "own"  # and of the bytes of a rank's own state
# Names that a script's own files in the same folder will not have.
INDEX_FILE = "feedback-index.safetensors"
_SAVE_NAME = re.compile(r"feedback-ranks-[0-9a-f]{32}")
_PIECE_KEY = re.compile(rf"({'|'.join(ROLES)})/([0-9]{{1,18}})/(.*)", re.DOTALL)
_REMEDY = "Use another save, or start without saved feedback"


class Index(NamedTuple):
    """The description of a save, which is alike on all its ranks."""

    save: str  # the folder of the ranks' files
    ranks: int
    step: int
    order: list[str]
    shapes: dict[str, list[int]]
    settings: dict[str, Any]  # a missing key means its default

    @property
    def version(self) -> int:
        return 2 if LOCAL_STEPS in self.settings else 1


def new_save_name() -> str:
    return f"feedback-ranks-{uuid.uuid4().hex}"


def write_rank(root: Path, index: Index, rank: int, feedback: Feedback, own: object = None) -> None:
    tensors: dict[str, Tensor] = {}
    if own is not None:
        torch.save(own, buffer := io.BytesIO())
        tensors[_OWN] = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
    for name in feedback.keys() & index.shapes.keys():
        for role, start, values in feedback[name]:
            # Feedback that was loaded from several ranks may hold one place twice.
            _add_piece(tensors, f"{role}/{start}/{name}", values.detach().cpu().contiguous())
    (root / index.save).mkdir(parents=True, exist_ok=True)
    _write(_rank_path(root, index, rank), tensors, _identity(index, rank), index.version)
    sync(root / index.save)


def write_index(root: Path, index: Index) -> None:
    """Makes `index` the save that loads, or else raises. `sync(root)` then makes that durable."""
    draft = root / index.save / INDEX_FILE
    _write(draft, {}, index._asdict(), index.version)
    sync(root)
    try:
        draft.replace(root / INDEX_FILE)
    except OSError:
        if current_save(root) != index.save:  # NFS can report a rename that it did as failed
            raise


def current_save(root: Path) -> str | None:
    """None if there is no index that this release can read."""
    try:
        return read_index(root).save
    except (FeedbackError, OSError):
        return None


def list_saves(root: Path) -> list[str]:
    with contextlib.suppress(OSError):  # the next save tries again
        return [path.name for path in root.iterdir() if _SAVE_NAME.fullmatch(path.name)]
    return []


def ranks_held(root: Path, save: str | None) -> list[int]:
    paths = (root / save).glob("rank-*.safetensors") if save else ()
    return [int(number) for path in paths if (number := path.stem[len("rank-") :]).isdecimal()]


def remove_saves(root: Path, saves: Iterable[str]) -> None:
    """It never removes the one that this folder's index names."""
    for save in set(saves) - {current_save(root)}:
        shutil.rmtree(root / save, ignore_errors=True)


def read_index(root: Path) -> Index:
    path = root / INDEX_FILE
    contents: dict[str, Any] = {"settings": {}} | _read(path)[1]
    index = Index(*(contents.get(field) for field in Index._fields))  # type: ignore[arg-type]
    is_valid = (
        isinstance(index.save, str)
        and _SAVE_NAME.fullmatch(index.save)
        and _are_counts([index.ranks, index.step])
        and index.ranks > 0
        and isinstance(index.order, list)
        and all(isinstance(name, str) for name in index.order)
        and isinstance(index.shapes, dict)
        and all(map(_are_counts, index.shapes.values()))
        and isinstance(index.settings, dict)
    )
    if not is_valid:
        raise FeedbackError(f"{path} is not an index of saved feedback. {_REMEDY}")
    return index


def read_rank(root: Path, index: Index, rank: int) -> tuple[Feedback, Any]:
    """Returns the feedback, and the rank's own state or None."""
    path = _rank_path(root, index, rank)
    tensors, contents = _read(path)
    if any(contents.get(field) != value for field, value in _identity(index, rank).items()):
        raise FeedbackError(f"{path} belongs to another save or rank. {_REMEDY}")
    own = _unpack_own(path, tensors.pop(_OWN)) if index.version > 1 and _OWN in tensors else None
    feedback: Feedback = {}
    for key, values in sorted(tensors.items()):
        parts = _PIECE_KEY.fullmatch(key)
        if (
            parts is None
            or parts[3] not in index.shapes
            or values.dim() != 1
            or not _fits(parts[1], int(parts[2]), len(values), math.prod(index.shapes[parts[3]]))
        ):
            raise FeedbackError(f"{path} holds {key!r}, which fits no parameter. {_REMEDY}")
        if parts[1] != STALE and not values.isfinite().all():
            raise FeedbackError(f"{path} holds inf or NaN in {key!r}. {_REMEDY}")
        feedback.setdefault(parts[3], []).append(Piece(parts[1], int(parts[2]), values))
    return feedback, own


def _unpack_own(path: Path, packed: Tensor) -> Any:
    try:
        return torch.load(io.BytesIO(packed.numpy().data), "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise FeedbackError(
            f"{path} holds optimizer state that is more than tensors and numbers. If you trust it,"
            f" allow its classes with torch.serialization.add_safe_globals. torch says: {error}"
        ) from None


def _fits(role: str, start: int, length: int, tensor_length: int) -> bool:
    if role == STALE:
        return (start, length) == (0, tensor_length)
    return role == BASIS or start + length <= tensor_length


def _add_piece(tensors: dict[str, Tensor], key: str, values: Tensor) -> None:
    if key in tensors:
        values, shorter = sorted((tensors[key], values), key=len, reverse=True)
        values = values.clone()
        values[: len(shorter)] += shorter
    tensors[key] = values


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(n) is int and 0 <= n < 2**63 for n in values)


def _identity(index: Index, rank: int) -> dict[str, object]:
    return {"save": index.save, "rank": rank, "ranks": index.ranks}


def _rank_path(root: Path, index: Index, rank: int) -> Path:
    return root / index.save / f"rank-{rank:05}.safetensors"


def _checksum(tensors: Mapping[str, Tensor], contents: str) -> str:
    checksum = zlib.crc32(contents.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].numpy().data, zlib.crc32(key.encode(), checksum))
    return f"{checksum:08x}"


def _write(
    path: Path, tensors: dict[str, Tensor], contents: Mapping[str, Any], version: int = 1
) -> None:
    text = json.dumps(contents)
    metadata = {
        "format": FORMAT,
        "version": str(version),
        "contents": text,
        "crc32": _checksum(tensors, text),
    }
    # safetensors would leave a file that only its owner can read, whatever the umask.
    path.touch()
    mode = path.stat().st_mode
    try:
        # As arrays, since safetensors refuses tensors that are views of one residual.
        save_file({key: values.numpy() for key, values in tensors.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(f"writing {path} failed: {error}") from None
    with contextlib.suppress(OSError):  # some file systems have no permissions
        path.chmod(mode)
    sync(path)


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.is_file():
        raise FeedbackError(
            f"{path} is missing. Give the folder that save_feedback() wrote, on a file system that"
            " every rank can read"
        )
    path.open("rb").close()  # safetensors would report a forbidden file as missing
    try:
        with safe_open(path, "pt", device="cpu") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            # Copies, so that nothing stays mapped to a file that the next save removes.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        text = metadata.get("contents", "")
        if any(
            values.dtype != (torch.uint8 if key == _OWN else torch.float32)
            for key, values in tensors.items()
        ):
            raise ValueError("a tensor is not float32")
        if metadata.get("crc32") != _checksum(tensors, text):
            raise ValueError("its checksum is wrong")
        if not isinstance(contents := json.loads(text), dict):
            raise ValueError("its contents are no JSON object")
        return tensors, contents
    except FeedbackError:
        raise
    except (SafetensorError, ValueError, TypeError, RuntimeError) as error:
        raise FeedbackError(
            f"{path} is truncated, damaged or no safetensors file ({error}). {_REMEDY}"
        ) from None


def _check_format(path: Path, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise FeedbackError(f"{path} is foreign: save_feedback() did not write it. {_REMEDY}")
    version = metadata.get("version", "")
    if not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise ValueError(f"its version is {version[:20]!r}")
    if int(version) > FORMAT_VERSION:
        raise FeedbackError(
            f"{path} has format version {version}, from a newer release; this one reads up to"
            f" {FORMAT_VERSION}. Upgrade hvd_sparse"
        )


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot
            raise
    finally:
        os.close(descriptor)
