"""Keeps apart the saves of several groups of one job, such as pipeline stages, in one folder.

Groups cannot consult each other, since each may save at a time of its own. So a group that is not
the whole job saves into a subfolder that is named after its ranks.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from hvd_sparse.checkpoint import feedback_files as files
from hvd_sparse.checkpoint.feedback_files import Index
from hvd_sparse.errors import FeedbackError
from hvd_sparse.transport.handshake import digest32


class Group(NamedTuple):
    """The ranks that save together, by their sorted numbers in a job of `job_size`."""

    ranks: list[int]
    job_size: int

    @property
    def subfolder(self) -> str:
        if len(self.ranks) == self.job_size:
            return ""
        return f"feedback-group-{self.ranks[0]}-of-{self.job_size}-{digest32(self.ranks):08x}"


def find_save(root: Path, group: Group, fits: Callable[[Index], bool]) -> str:
    """Returns the subfolder to load: the group's own, or else the only one that can be meant."""
    if files.first_index_folder(root / group.subfolder):
        return group.subfolder
    saves = _read_indexes(root, _list_groups(root))
    candidates = [name for name, index in saves.items() if not (name and _is_sibling(index, group))]
    if len(candidates) > 1:
        candidates = [name for name in candidates if fits(saves[name])]
    if saves and len(candidates) != 1:
        raise FeedbackError(
            f"{root} holds the feedback of other groups of ranks, and none is clearly this one's."
            f" Pass the folder that it should continue from, such as {root / max(saves)}, or start"
            " without saved feedback"
        )
    return candidates[0] if saves else ""


def find_replaced(root: Path, group: Group, fits: Callable[[Index], bool]) -> str | None:
    """Returns the subfolder in which a job of another size saved this model, if there is one.

    Only a whole job replaces such a save. A group must not, since the job's other groups may not
    have saved yet, and would still resume from it.
    """
    if group.subfolder:
        return None
    others = [name for name in _list_groups(root) if f"-of-{group.job_size}-" not in name]
    found = [
        name
        for name, index in _read_indexes(root, others).items()
        if name and index.job_size != group.job_size and fits(index)
    ]
    return found[0] if len(found) == 1 else None


def _is_sibling(index: Index, group: Group) -> bool:
    return index.job_size == group.job_size and set(index.group).isdisjoint(group.ranks)


def _list_groups(root: Path) -> list[str]:
    return [path.name for path in root.glob("feedback-group-*-of-*")]


def _read_indexes(root: Path, subfolders: Sequence[str]) -> dict[str, Index]:
    """Returns the readable indexes of `root` itself (under "") and of these subfolders."""
    folders = {name: files.first_index_folder(root / name) for name in ["", *subfolders]}
    indexes = {name: folder and files.current_index(folder) for name, folder in folders.items()}
    return {name: index for name, index in indexes.items() if index}
