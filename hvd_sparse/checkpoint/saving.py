"""Implements `save_feedback` and `load_feedback`: all ranks succeed, or all raise unchanged."""

import contextlib
import functools
import math
import os
import re
import shutil
import time
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from hvd_sparse.allreduce.feedback import SHARED_ROLES, Feedback, with_roles
from hvd_sparse.checkpoint import feedback_files as files
from hvd_sparse.checkpoint import resharding
from hvd_sparse.checkpoint.feedback_files import Index, RankState
from hvd_sparse.checkpoint.group_folders import Group, find_replaced, find_save
from hvd_sparse.checkpoint.own_state import OwnState
from hvd_sparse.checkpoint.team import Team
from hvd_sparse.errors import FeedbackError
from hvd_sparse.reducer.metrics import Meter
from hvd_sparse.reducer.planner import RATES, CountedBy, Position
from hvd_sparse.reducer.reducer import Reducer, ReducerState
from hvd_sparse.transport.work import Waiter

Folder = str | os.PathLike[str]
Shapes = dict[str, list[int]]
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|module)\.")  # torch.compile's and DDP's


class _Writer(NamedTuple):
    """Who made a save in this process, and when."""

    meter: weakref.ref[Meter]  # identifies a session, whose reducers all share one meter
    saved_at_ns: int


_writers: dict[str | None, _Writer] = {}  # by the save's name, on rank 0


class MidStepError(FeedbackError):
    """A save came between `backward()` and `step()`, when the residuals cannot be resumed from."""


class Shard(NamedTuple):
    """This rank's place among those that each hold a part of the model."""

    axes: Sequence[Waiter]  # one for each dimension of the device mesh that has several ranks
    mesh: list[int]  # the device mesh's shape
    number: int  # this rank's place in it, flattened
    lone_number: int  # its place in the first parameter's mesh, by which older saves number shards
    places: dict[str, list[list[int]]]  # by parameter: this shard's offsets, and the whole shape


class _Target(NamedTuple):
    """What the first rank finds where it is about to save."""

    path: str
    name: str  # of the new save
    previous: str | None  # the save that loads now
    holds: list[str]  # that save's files
    replaced: str | None  # the subfolder in which a job of another size saved this model
    saves: list[str]  # the saves that the new one makes obsolete


class Saved(NamedTuple):
    """A rank's part of a loaded save, keyed by the current parameter names."""

    state: ReducerState  # its position's settings include those of `Extras`
    optimizer_steps: dict[str, int]
    own: OwnState | None  # only if the save was made by as many ranks as load it


class Extras(NamedTuple):
    """What a save holds beside the reducer's own state."""

    settings: dict[str, Any]  # JSON values, alike on all ranks
    step: int | None = None  # in place of the reducer's
    own: Callable[[], dict[str, Any]] | None = None  # this rank's, as dicts by parameter name
    optimizer_steps: dict[str, int] | None = None
    gradients: Sequence[Tensor] = ()  # not saved, but they show whether a step is under way


def save(
    reducer: Reducer, shapes: Shapes, directory: Folder, extras: Extras, shard: Shard | None = None
) -> None:
    """Saves the reducer's error-feedback state. Every rank of every shard must call it.

    1. All ranks check that they are between two steps.
    2. The first rank names the save, and removes what killed saves have left.
    3. Each rank writes its own file.
    4. The first rank renames the index into place. Until then, the previous save loads.
    5. All ranks remove the previous save.
    """
    failure = "Cannot save the feedback ({}): {}. Any previous save is whole."
    team, group = _meet(reducer, shard, "save_feedback", failure)
    _check_between_steps(team, reducer, extras.gradients)
    transport = team.axes[0].transport
    given = Path(directory)
    root = given / group.subfolder
    own_root = files.shard_folder(root, shard.number) if shard else root
    folder = _Target(*team.ask_first("draft", lambda: _make_room(reducer, given, group, shapes)))
    index = Index(
        save=folder.name,
        ranks=transport.size,
        step=reducer.counted_steps() if extras.step is None else extras.step,
        order=reducer.order,
        shapes=shapes,
        settings=dict(extras.settings),
        job_size=group.job_size,
        group=group.ranks if group.subfolder else [],
        mesh=shard.mesh if shard else [],
        shard=shard.number if shard else 0,
        places=shard.places if shard else {},
    )

    def write() -> None:
        earlier = files.rank_path(
            own_root, index._replace(save=folder.previous or ""), transport.rank
        )
        _check_same_checkpoint(root, str(earlier.relative_to(root)), folder)
        own = extras.own() if extras.own else None
        held = reducer.state_dict()
        index.settings.update(held["position"].settings | extras.settings)
        state = RankState(held["feedback"], own, extras.optimizer_steps or {})
        files.write_rank(own_root, index, transport.rank, state)

    def commit() -> bool:
        files.write_index(root, index)
        _writers.pop(folder.previous, None)
        _writers[index.save] = _Writer(weakref.ref(reducer.meter), time.monotonic_ns())
        try:
            for holder in {root, given}:
                files.sync(holder)
        except OSError:  # too late to raise: the new save is in place
            return False
        if shard:
            files.remove_shard_indexes(root)
        if folder.replaced is not None:
            files.remove_shard_indexes(given / folder.replaced)
            with contextlib.suppress(OSError):
                (given / folder.replaced / files.INDEX_FILE).unlink()
        return True

    def tidy() -> None:
        files.remove_saves(root, folder.saves)
        if folder.replaced is not None:
            files.remove_saves(given / folder.replaced, folder.saves)

    try:
        team.run("write", write)
        is_durable = any(team.run("commit", lambda: team.is_first and commit()))
    except FeedbackError:
        shutil.rmtree(own_root / index.save, ignore_errors=True)
        raise
    if is_durable:
        # The first rank tidies first, so that on a shared disk the others have nothing to do.
        team.run("first tidy", lambda: tidy() if team.is_first else None)
        # Then all do, since nodes may have their own disks. No rank saves again before this ends.
        team.run("tidy", tidy)
    else:
        warnings.warn(
            f"The feedback is saved, but syncing {root} to its disk failed, so a crash of the"
            " machine may bring the previous save back. Check that disk.",
            stacklevel=4,
        )


def load(
    reducer: Reducer,
    shapes: Shapes,
    directory: Folder,
    shard: Shard | None = None,
    check_own: Callable[[OwnState], None] = lambda _: None,
) -> Saved:
    """Reads this rank's part of a save, and changes nothing yet. Every rank must call it."""
    team, group = _meet(reducer, shard, "load_feedback", "Cannot load the feedback ({}): {}.")
    transport = team.axes[0].transport
    fits = functools.partial(_fits, shapes)
    found = team.ask_first("find", lambda: find_save(Path(directory), group, fits))
    root, index = _read_index(team, Path(directory, found), shard)
    places = (
        shard.places if shard and index.mesh not in ([], shard.mesh) else None
    )  # set only if the save has another device mesh
    feedback: Feedback = {}
    own: list[OwnState] = []
    optimizer_steps: dict[str, int] = {}
    names: dict[str, str] = {}  # current parameter names, by saved name

    def read_rank(saved_rank: int) -> RankState:
        if places is None:
            return files.read_rank(root, index, saved_rank, with_own=index.ranks == transport.size)
        boxes = {old: resharding.Box(places[new][0], shapes[new]) for old, new in names.items()}
        return resharding.read_rank(root, index, saved_rank, boxes)

    def read() -> bool:
        if places is None:
            names.update(_match_names(root, index.shapes, shapes))
        else:
            names.update(_match_names(root, _whole_shapes(index.places), _whole_shapes(places)))
        # Each saved rank's file goes to exactly one rank, so nothing is lost or counted twice.
        for saved_rank in range(transport.rank, index.ranks, transport.size):
            state = read_rank(saved_rank)
            if state.own is not None:
                state.own.names = names
                check_own(state.own)
                own.append(state.own)
            optimizer_steps.update(state.optimizer_steps)
            for name, pieces in state.feedback.items():
                is_own = saved_rank == transport.rank
                wanted = (piece for piece in pieces if is_own or piece.role not in SHARED_ROLES)
                feedback.setdefault(name, []).extend(wanted)
        if index.ranks != transport.size:
            _keep_the_average(reducer, feedback, index.ranks, transport.size)
        return bool(with_roles(feedback, *SHARED_ROLES))

    def borrow_shared() -> None:
        if transport.rank >= index.ranks:
            state = read_rank(transport.rank % index.ranks)
            feedback.update(with_roles(state.feedback, *SHARED_ROLES))
            optimizer_steps.update(state.optimizer_steps)

    def renamed(by_name: dict[str, Any]) -> dict[str, Any]:
        return {names.get(name, name): value for name, value in by_name.items()}

    if any(team.run("read", read)) and transport.size > index.ranks:
        team.run("shared", borrow_shared)
    _writers.pop(index.save, None)  # any optimizer may replace a save that has been loaded
    if isinstance(rates := index.settings.get(RATES), dict):
        index.settings[RATES] = renamed(rates)
    position = Position(index.step, CountedBy.SAVED_FEEDBACK, settings=index.settings)
    position.saved_ranks = index.ranks if index.order else 0
    order = list(renamed(dict.fromkeys(index.order)))
    state = ReducerState(position=position, order=order, feedback=renamed(feedback))
    return Saved(state, renamed(optimizer_steps), own[0] if own else None)


def _whole_shapes(places: dict[str, list[list[int]]]) -> Shapes:
    return {name: shape for name, (_, shape) in places.items()}


def _meet(reducer: Reducer, shard: Shard | None, method: str, failure: str) -> tuple[Team, Group]:
    """Waits until no rank has a reduction in flight, and returns the ranks that take part."""
    team = Team([reducer.waiter(), *(shard.axes if shard else ())], method, failure)

    def arrive() -> int:
        _come_to_rest(reducer)
        return team.job_rank

    return team, Group(sorted(team.run("meet", arrive)), team.axes[0].transport.job_size)


def _check_between_steps(team: Team, reducer: Reducer, gradients: Sequence[Tensor]) -> None:
    """Raises `MidStepError` if a step may yet apply the latest result.

    The residuals then hold a part of gradients that a resumed job would compute again. What they
    held before is gone, unless there is a backup.

    A result that was zeroed or has overflowed does not prevent a save. The running job will roll it
    back, and the save holds the state after that rollback.
    """

    def look() -> str:
        if not reducer.has_result or reducer.has_backups:
            return "at rest"
        if not all(gradient.isfinite().all() for gradient in gradients):
            return "overflowed"  # if one shard or model overflows, a GradScaler skips them all
        is_held = reducer.has_feedback
        return "unused" if is_held and any(gradient.any() for gradient in gradients) else "at rest"

    found = team.run("look", look)
    if "unused" in found and "overflowed" not in found:
        raise MidStepError(
            "Cannot save the feedback between backward() and step(), when it holds a part of"
            " gradients that no step has applied. Save after step(), or after zero_grad() if you"
            " discard them. Any previous save is whole."
        )


def _read_index(team: Team, root: Path, shard: Shard | None) -> tuple[Path, Index]:
    """Returns the folder to read, which is this rank's shard's or else `root`, and its index."""

    def read_first() -> Index | None:
        if shard and files.first_index_folder(root) not in (root, None):
            return None  # an older save, in which each shard saved alone
        index = files.read_index(root)
        mesh = shard.mesh if shard else []
        if index.mesh != mesh and not (mesh and index.places):
            then, now = (f"sharded over {held}" if held else "whole" for held in (index.mesh, mesh))
            raise FeedbackError(
                f"{root} is of a model that was {then}, and this one is {now}. Shard it over a mesh"
                " of the same shape, or resume without load_feedback()"
            )
        return index

    first = team.ask_first("index", read_first)
    if shard is None or (first and Index(*first).mesh != shard.mesh):
        return root, Index(*first)
    own_root = files.shard_folder(root, shard.number if first else shard.lone_number)
    holder = own_root / Index(*first).save if first else own_root
    index = Index(*team.ask_first("shard", lambda: files.read_index(holder), per_shard=True))
    saves = team.run("compare", lambda: (index.save, index.shard, index.step, index.ranks))
    # Shards that saved alone may be of two checkpoints, or may have overwritten each other.
    distinct = {(name, number) for name, number, *_ in saves}
    are_alike = all(theirs[2:] == saves[0][2:] for theirs in saves)
    if len(distinct) != math.prod(shard.mesh) or not are_alike:
        raise FeedbackError(
            f"Cannot load the feedback: the shards in {root} are not those of one whole save. Use"
            " another save, or resume without load_feedback()."
        )
    return own_root, index._replace(shard=shard.number)


def _keep_the_average(reducer: Reducer, feedback: Feedback, saved_ranks: int, ranks: int) -> None:
    """Rescales each rank's own state, so that its average over the new ranks is unchanged."""
    config = reducer.config
    factor = config.scale_for(saved_ranks) / config.scale_for(ranks)
    for pieces in feedback.values():
        for piece in pieces:
            if piece.role not in SHARED_ROLES:
                piece.values.mul_(factor)


def _come_to_rest(reducer: Reducer) -> None:
    if reducer.is_announced:
        raise FeedbackError(
            "a backward pass has begun a reduction. Call step() first, or let the reduction finish"
            " and call zero_grad()"
        )
    reducer.settle()


def _match_names(root: Path, saved: Shapes, shapes: Shapes) -> dict[str, str]:
    """Maps saved names to current ones, which may differ by the prefixes that wrappers add."""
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
                " the same names, or resume without load_feedback()"
            )
    return names


def _fits(shapes: Shapes, index: Index) -> bool:
    """Tells whether a save is of these parameters."""
    with contextlib.suppress(FeedbackError):
        return bool(_match_names(Path(), index.shapes, shapes))
    return False


def _make_room(reducer: Reducer, given: Path, group: Group, shapes: Shapes) -> _Target:
    """Refuses another reducer's folder, and removes what killed saves have left."""
    root = given / group.subfolder
    current = files.current_save(root)
    # A reducer that was made after that save is the writer's successor, and may replace the save.
    writer = _writers.get(current)
    if (
        writer
        and writer.saved_at_ns > reducer.made_at_ns
        and writer.meter() not in (None, reducer.meter)
    ):
        raise FeedbackError(
            f"{given} holds the feedback of another optimizer of this script. Give each its own"
            " folder"
        )
    saves = files.list_saves(root)
    if saves and (current is not None or not (root / files.INDEX_FILE).exists()):
        files.sync(root)  # or a crash could bring back an index whose files are gone
        files.remove_saves(root, saves)
    replaced = find_replaced(given, group, functools.partial(_fits, shapes))
    if replaced is not None:
        saves += files.list_saves(given / replaced)
    held = files.ranks_held(root, current)
    return _Target(str(root.resolve()), files.new_save_name(), current, held, replaced, saves)


def _check_same_checkpoint(root: Path, earlier_file: str, first: _Target) -> None:
    """Raises if this rank's folder, perhaps on its own disk, holds another save than rank 0's."""
    own = files.current_save(root)
    if str(root.resolve()) == first.path or (own is not None and own == first.previous):
        return
    if own is not None or earlier_file in first.holds:
        raise FeedbackError(
            f"this rank names {root} and rank 0 names {first.path}, which do not hold the same"
            " earlier save. Pass the same folder on every rank"
        )
