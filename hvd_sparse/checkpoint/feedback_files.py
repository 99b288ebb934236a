"""Reads and writes the files of saved error-feedback state. See docs/internals/formats.md."""

import contextlib
import errno
import json
import math
import os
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

from hvd_sparse.allreduce.feedback import BASIS, ROLES, STALE, Feedback, Piece
from hvd_sparse.checkpoint import own_state
from hvd_sparse.errors import FeedbackError

FORMAT = "hvd_sparse.feedback"
FORMAT_VERSION = 3  # the newest; only a save with local steps needs it
LOCAL_STEPS = "local_steps"  # the key of local steps' entry in `Index.settings`
_OWN = "own"  # the key of the checksum of a rank's own state, or in format 2 of its bytes
# These names are chosen not to clash with a script's own files in the same folder.
INDEX_FILE = "feedback-index.safetensors"
OWN_SUFFIX = ".own"
_SAVE_NAME = re.compile(r"feedback-ranks-[0-9a-f]{32}")
_PIECE_KEY = re.compile(rf"({'|'.join(ROLES)})/([0-9]{{1,18}})/(.*)", re.DOTALL)
_REMEDY = "Use another save, or resume without load_feedback()"


class Index(NamedTuple):
    """The description of a save, which is alike on all the ranks of one shard."""

    save: str  # the folder of the ranks' files
    ranks: int
    step: int
    order: list[str]
    shapes: dict[str, list[int]]
    settings: dict[str, Any]  # a missing key means its default
    job_size: int  # 0 if unknown
    group: list[int]  # the ranks' numbers in that job, unless they were all of it
    mesh: list[int]  # the shape of a sharded model's device mesh
    shard: int  # this shard's place in that mesh, flattened
    places: dict[str, list[list[int]]]  # by parameter: the shard's offsets, and the whole shape

    @property
    def version(self) -> int:
        return 3 if LOCAL_STEPS in self.settings else 1


class RankState(NamedTuple):
    """What one rank's file holds."""

    feedback: Feedback
    own: Any  # the rank's own state under local steps (own_state.py), or else None
    optimizer_steps: dict[str, int]  # the optimizer's own counts, by parameter name


def new_save_name() -> str:
    return f"feedback-ranks-{uuid.uuid4().hex}"


def shard_folder(root: Path, shard: int) -> Path:
    return root / f"shard-{shard}"


def write_rank(root: Path, index: Index, rank: int, state: RankState) -> None:
    """Writes a rank's file. For a sharded model, `root` is its shard's folder."""
    feedback, own, optimizer_steps = state
    tensors: dict[str, Tensor] = {}
    for name in feedback.keys() & index.shapes.keys():
        for role, start, values in feedback[name]:
            # State that was loaded from several ranks' files may have two pieces with one key.
            _add_piece(tensors, f"{role}/{start}/{name}", values.detach().cpu().contiguous())
    (root / index.save).mkdir(parents=True, exist_ok=True)
    contents = _identity(index, rank) | {"optimizer_steps": optimizer_steps}
    if own is not None:
        path = rank_path(root, index, rank).with_suffix(OWN_SUFFIX)
        contents[_OWN] = own_state.write(path, own)
        sync(path)
    _write(rank_path(root, index, rank), tensors, contents, index.version)
    if index.mesh and rank == 0:  # shards differ in shapes and settings, so each has an index
        _write(root / index.save / INDEX_FILE, {}, index._asdict(), index.version)
        sync(root)
    sync(root / index.save)


def write_index(root: Path, index: Index) -> None:
    """Makes `index` the save that loads, or else raises. `sync(root)` then makes that durable."""
    draft = (shard_folder(root, 0) if index.mesh else root) / index.save / "feedback-index.draft"
    _write(draft, {}, index._asdict(), index.version)
    sync(root)
    try:
        draft.replace(root / INDEX_FILE)
    except OSError:
        if current_save(root) != index.save:  # NFS can report a rename that it did as failed
            raise


def current_index(root: Path) -> Index | None:
    """Returns the folder's index, or None if it has none that this release can read."""
    try:
        return read_index(root)
    except (FeedbackError, OSError):
        return None


def current_save(root: Path) -> str | None:
    return index.save if (index := current_index(root)) else None


def first_index_folder(root: Path) -> Path | None:
    """Returns the folder with the save's index: `root`, or shard 0's in an older sharded save."""
    folders = (root, shard_folder(root, 0))
    return next((folder for folder in folders if (folder / INDEX_FILE).exists()), None)


def list_saves(root: Path) -> list[str]:
    names = {path.name for folder in [root, *_shard_folders(root)] for path in _list(folder)}
    return [name for name in names if _SAVE_NAME.fullmatch(name)]


def ranks_held(root: Path, save: str | None) -> list[str]:
    """Returns the paths of a save's rank files that lie on this disk, relative to `root`."""
    folders = [folder / save for folder in [root, *_shard_folders(root)]] if save else []
    return [str(path.relative_to(root)) for folder in folders for path in _list(folder)]


def remove_shard_indexes(root: Path) -> None:
    """Invalidates an older sharded save, which has an index for each shard and none at the top."""
    for folder in _shard_folders(root):
        with contextlib.suppress(OSError):
            (folder / INDEX_FILE).unlink()


def remove_saves(root: Path, saves: Iterable[str]) -> None:
    """Removes saves from `root` and its shards' folders, but never one that an index names."""
    obsolete = set(saves) - {current_save(root)}
    for save in obsolete:
        shutil.rmtree(root / save, ignore_errors=True)
    for folder in _shard_folders(root) if obsolete else ():
        for save in obsolete:
            if (folder / save).exists() and save != current_save(folder):
                shutil.rmtree(folder / save, ignore_errors=True)


def read_index(root: Path) -> Index:
    path = root / INDEX_FILE
    contents: dict[str, Any] = {"settings": {}, "job_size": 0, "group": [], "mesh": [], "shard": 0}
    contents |= {"places": {}} | _read(path)[1]
    index = Index(*(contents.get(field) for field in Index._fields))  # type: ignore[arg-type]
    is_valid = (
        isinstance(index.save, str)
        and _SAVE_NAME.fullmatch(index.save)
        and _are_counts([index.ranks, index.step, index.job_size, index.shard])
        and _are_counts(index.group)
        and _are_counts(index.mesh)
        and index.ranks > 0
        and isinstance(index.order, list)
        and all(isinstance(name, str) for name in index.order)
        and isinstance(index.shapes, dict)
        and all(map(_are_counts, index.shapes.values()))
        and isinstance(index.settings, dict)
        and isinstance(index.places, dict)
        and all(
            isinstance(p, list) and [*map(_are_counts, p)] == [True] * 2
            for p in index.places.values()
        )
    )
    if not is_valid:
        raise FeedbackError(f"{path} is not an index of saved feedback. {_REMEDY}")
    return index


def read_rank(root: Path, index: Index, rank: int, *, with_own: bool) -> RankState:
    path = rank_path(root, index, rank)
    tensors, contents = _read(path)
    if any(contents.get(field) != value for field, value in _identity(index, rank).items()):
        raise FeedbackError(f"{path} belongs to another save or rank. {_REMEDY}")
    steps = contents.get("optimizer_steps", {})
    if not (isinstance(steps, dict) and all(type(count) is int for count in steps.values())):
        raise FeedbackError(f"{path} holds optimizer steps that are no counts. {_REMEDY}")
    own, packed = None, tensors.pop(_OWN, None) if LOCAL_STEPS in index.settings else None
    if with_own and packed is not None:
        own = own_state.unpack(path, packed)
    elif with_own and _OWN in contents:
        own = own_state.read(path.with_suffix(OWN_SUFFIX), contents[_OWN])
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
    return RankState(feedback, own, steps)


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
    shard = {"shard": index.shard} if index.mesh else {}
    return {"save": index.save, "rank": rank, "ranks": index.ranks, **shard}


def _shard_folders(root: Path) -> list[Path]:
    return [path for path in _list(root) if re.fullmatch("shard-[0-9]+", path.name)]


def _list(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):  # the next save tries again
        return list(folder.iterdir())
    return []


def rank_path(root: Path, index: Index, rank: int) -> Path:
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
        # Pass NumPy arrays, since safetensors refuses tensors that are views of one residual.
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
            # Copy the tensors, so that nothing stays mapped to a file that the next save removes.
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
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have no fsync
            raise
    finally:
        os.close(descriptor)
