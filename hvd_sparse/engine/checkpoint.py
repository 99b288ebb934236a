"""`save_feedback` and `load_feedback`: all ranks succeed, or all raise and nothing changes."""

import contextlib
import json
import os
import re
import shutil
import time
import warnings
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hvd_sparse.collective.feedback import SHARED_ROLES, Feedback, with_roles
from hvd_sparse.engine import feedback_files as files
from hvd_sparse.engine.engine import Engine
from hvd_sparse.engine.feedback_files import Index
from hvd_sparse.engine.planner import RATES, Counter, Position
from hvd_sparse.errors import FeedbackError
from hvd_sparse.transport.diagnose import list_ranks
from hvd_sparse.transport.handshake import gather_json
from hvd_sparse.transport.wait import Waiter

Shapes = dict[str, list[int]]
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|module)\.")  # torch.compile's and DDP's


class _Writer(NamedTuple):
    """Who made a save in this process, and when."""

    engine: weakref.ref[Engine]
    saved_at_ns: int


_writers: dict[str | None, _Writer] = {}  # by the save's name, on rank 0


class _Folder(NamedTuple):
    """What rank 0 finds where it is about to save."""

    path: str
    previous: str | None  # the save that loads now
    holds_ranks: list[int]  # of that save
    saves: list[str]  # which the new one makes obsolete


class Saved(NamedTuple):
    """A rank's part of a save, under today's names."""

    position: Position
    order: list[str]
    feedback: Feedback
    own: dict[str, Any] | None = None  # with local steps, if as many ranks saved


class Local(NamedTuple):
    """What local steps add to a save."""

    step: int
    settings: dict[str, Any]
    own: Callable[[], dict[str, Any]]  # dicts by name


@dataclass(frozen=True)
class _Together:
    """Runs work on each rank, and returns all results or raises on all."""

    waiter: Waiter
    method: str
    failure: str  # the message, with places for the ranks and the cause

    def __call__(self, phase: str, work: Callable[[], Any]) -> list[Any]:
        try:
            own = {"result": work()}
        except Exception as error:  # of any kind, or the peers would wait for this rank
            own = {"error": str(error) or type(error).__name__}
        label = f"{self.method}(), which every rank must call"
        reports = gather_json(self.waiter, f"hvd_sparse.{self.method}.{phase}", own, label)
        if failed := [index for index, report in enumerate(reports) if "error" in report]:
            where = list_ranks([self.waiter.world.ranks[index] for index in failed])
            raise FeedbackError(self.failure.format(where, reports[failed[0]]["error"]))
        return [report["result"] for report in reports]


def save(
    engine: Engine, shapes: Shapes, directory: str | os.PathLike[str], local: Local | None = None
) -> None:
    root, waiter = Path(directory), engine.waiter()
    rank = waiter.world.rank
    failure = "Cannot save the feedback ({}): {}. Any previous save is whole."
    together = _Together(waiter, "save_feedback", failure)

    def draft() -> tuple[Index, _Folder] | None:
        _come_to_rest(engine)
        if rank:
            return None
        planner = engine.planner
        # Here, a value that is no JSON fails on all ranks.
        settings = json.loads(json.dumps(planner.position.settings))
        name, step = files.new_save_name(), planner.counted_steps()
        if local is not None:
            step, settings[files.LOCAL_STEPS] = local.step, local.settings
        index = Index(name, waiter.world.size, step, planner.order, shapes, settings)
        return index, _make_room(engine, root)

    def write() -> None:
        _check_same_checkpoint(root, rank, folder)
        files.write_rank(root, index, rank, engine.saved_state()[1], local and local.own())

    def commit() -> bool:
        """Until this one rename, the previous save is the one that loads."""
        files.write_index(root, index)
        _writers.pop(folder.previous, None)
        _writers[index.save] = _Writer(weakref.ref(engine), time.monotonic_ns())
        with contextlib.suppress(OSError):  # too late to raise: the new save is in place
            files.sync(root)
            return True
        return False

    drafted = together("draft", draft)[0]
    index, folder = Index(*drafted[0]), _Folder(*drafted[1])
    try:
        together("write", write)
        is_durable = together("commit", lambda: None if rank else commit())[0]
    except FeedbackError:
        shutil.rmtree(root / index.save, ignore_errors=True)
        raise
    if is_durable:
        # On every rank, since nodes may have their own disks; and before any rank saves again.
        together("tidy", lambda: files.remove_saves(root, folder.saves))
    else:
        warnings.warn(
            f"The feedback is saved, but syncing {root} to its disk failed, so a crash of the"
            " machine may bring the previous save back. Check that disk.",
            stacklevel=4,
        )


def load(engine: Engine, shapes: Shapes, directory: str | os.PathLike[str]) -> Saved:
    """It changes nothing yet."""
    root, waiter = Path(directory), engine.waiter()
    world = waiter.world
    together = _Together(waiter, "load_feedback", "Cannot load the feedback ({}): {}.")
    feedback: Feedback = {}
    own: dict[str, Any] = {}
    names: dict[str, str] = {}  # today's, by the saved one

    def read() -> bool:
        _come_to_rest(engine)
        names.update(_match_names(root, index.shapes, shapes))
        # Each saved rank goes to one rank of today, so sums over the ranks stay the same.
        for saved_rank in range(world.rank, index.ranks, world.size):
            found, state = files.read_rank(root, index, saved_rank)
            own.update(state if state and index.ranks == world.size else {})
            for name, pieces in found.items():
                is_own = saved_rank == world.rank
                wanted = (piece for piece in pieces if is_own or piece.role not in SHARED_ROLES)
                feedback.setdefault(name, []).extend(wanted)
        return bool(with_roles(feedback, *SHARED_ROLES))

    def borrow_shared() -> None:
        if world.rank >= index.ranks:
            saved, _ = files.read_rank(root, index, world.rank % index.ranks)
            feedback.update(with_roles(saved, *SHARED_ROLES))

    def renamed(by_name: dict[str, Any]) -> dict[str, Any]:
        return {names.get(name, name): value for name, value in by_name.items()}

    index = Index(*together("index", lambda: None if world.rank else files.read_index(root))[0])
    if any(together("read", read)) and world.size > index.ranks:
        together("shared", borrow_shared)
    _writers.pop(index.save, None)  # whoever carries a save on may replace it
    if isinstance(rates := index.settings.get(RATES), dict):
        index.settings[RATES] = renamed(rates)
    position = Position(index.step, Counter.SAVED_FEEDBACK, settings=index.settings)
    position.saved_ranks = index.ranks if index.order else 0
    order = list(renamed(dict.fromkeys(index.order)))
    own = {part: renamed(by_name) for part, by_name in own.items()}
    return Saved(position, order, renamed(feedback), own or None)


def _come_to_rest(engine: Engine) -> None:
    if engine.round is not None:
        raise FeedbackError(
            "a backward pass has begun a reduction. Call step(), or synchronize() to discard it,"
            " first"
        )
    engine.settle()


def _match_names(root: Path, saved: Shapes, shapes: Shapes) -> dict[str, str]:
    """A saved name also matches one that differs only by the prefixes of wrappers."""
    unclaimed: dict[str, list[str]] = {}
    for name in shapes.keys() - saved.keys():
        unclaimed.setdefault(_WRAPPERS.sub("", name), []).append(name)
    names = {}
    for name, shape in saved.items():
        found: Collection[str] = (
            [name] if name in shapes else unclaimed.pop(_WRAPPERS.sub("", name), [])
        )
        names[name] = next(iter(found)) if len(found) == 1 else name
        if shapes.get(names[name]) != shape:
            raise FeedbackError(
                f"{root} has a parameter {name} of shape {shape}, and this optimizer has"
                f" {shapes.get(names[name], 'none of that name')}. Wrap the same parameters under"
                " the same names, or start without saved feedback"
            )
    return names


def _make_room(engine: Engine, root: Path) -> _Folder:
    """Refuses another engine's folder, and removes what killed saves have left."""
    current = files.current_save(root)
    # An engine that was made after that save succeeds its writer, and is no rival.
    writer = _writers.get(current)
    if writer and writer.saved_at_ns > engine.made_at_ns and writer.engine() not in (None, engine):
        raise FeedbackError(
            f"{root} holds the feedback of another optimizer of this script. Give each its own"
            " folder"
        )
    saves = files.list_saves(root)
    if saves and (current is not None or not (root / files.INDEX_FILE).exists()):
        files.sync(root)  # or a crash could bring back an index whose files are gone
        files.remove_saves(root, saves)
    return _Folder(str(root.resolve()), current, files.ranks_held(root, current), saves)


def _check_same_checkpoint(root: Path, rank: int, first: _Folder) -> None:
    """A rank's folder may differ from rank 0's, on its node's own disk, but not its save."""
    own = files.current_save(root)
    if str(root.resolve()) == first.path or (own is not None and own == first.previous):
        return
    if own is not None or rank in first.holds_ranks:
        raise FeedbackError(
            f"this rank names {root} and rank 0 names {first.path}, which do not hold the same"
            " earlier save. Pass the same folder on every rank"
        )
