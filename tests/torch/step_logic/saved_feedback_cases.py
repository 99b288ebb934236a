"""Saves whose folder differs by rank, and feedback whose names have a wrapper's prefix."""

import contextlib
import shutil

import pytest
import ranks
import torch
from small_loops import Slopes, sgd, shared_folder, start, train, wrap

import hvd_sparse
import hvd_sparse.torch as hvd

SPEC = "topk:0.05"  # most of each gradient waits in the residual
WRAPPERS = {
    "eager": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "parallel": lambda model: torch.nn.ModuleDict({"module": model}),
    "compiled_parallel": lambda model: WRAPPERS["compiled"](WRAPPERS["parallel"](model)),
    "parallel_compiled": lambda model: WRAPPERS["parallel"](WRAPPERS["compiled"](model)),
}


def next_move(model, optimizer):
    """A digest of what two more steps do, which depends on all the feedback."""
    for weight in model.parameters():
        weight.data.zero_()  # an ordinary write would count as going back, and drop the feedback
    train(model, optimizer, [100, 101])
    optimizer.flush()
    return ranks.digest(model.parameters())


def saved(folder, steps):
    """Saves after some steps, and returns the move that a resume must make."""
    model, optimizer = start(SPEC)
    train(model, optimizer, range(steps))
    optimizer.save_feedback(folder)
    return next_move(model, optimizer)


def loaded(folder):
    model, optimizer = start(SPEC)
    optimizer.load_feedback(folder)
    return next_move(model, optimizer)


def save_or_refuse(folder, steps):
    """Either is right, if all ranks do the same. Returns the move of a save, in a list."""
    moves = []
    with contextlib.suppress(hvd_sparse.FeedbackError):
        moves.append(saved(folder, steps))
    assert len(set(hvd.allgather_object(len(moves)))) == 1, "only some ranks raised"
    return moves


@ranks.variants(globals(), filled=("both", "first", "second"))
def a_save_into_two_shared_folders_loses_no_earlier_one(filled):
    names = ["first", "second"]
    with shared_folder() as root:
        earlier = {
            name: saved(root / name, steps)
            for steps, name in enumerate(names, 1)
            if filled in (name, "both")
        }
        latest = save_or_refuse(root / names[hvd.rank()], 3)
        for name, move in earlier.items():
            assert loaded(root / name) in [move, *latest]


def case_a_wrong_folder_on_one_node_loses_no_save_in_it():
    with shared_folder() as root:
        disk = root / f"node{hvd.rank()}"
        saved(disk / "first", 1)
        second = saved(disk / "second", 2)
        save_or_refuse(disk / ["first", "second"][hvd.rank()], 3)
        assert loaded(disk / "second") == second


def case_folders_on_each_nodes_disk_work_and_keep_one_save():
    with shared_folder() as root:
        disk = root / f"node{hvd.rank()}"
        for steps in (1, 2, 3):
            move = saved(disk, steps)
            assert loaded(disk) == move
            assert len(list(disk.glob("feedback-ranks-*"))) == 1


@ranks.variants(globals(), replaced_rank=(0, 1))
def a_node_with_a_new_disk_can_save(replaced_rank):
    with shared_folder() as root:
        disk = root / f"node{hvd.rank()}"
        saved(disk, 1)
        if hvd.rank() == replaced_rank:
            shutil.rmtree(disk)
        move = saved(disk, 2)
        assert loaded(disk) == move


def case_one_folder_may_have_a_path_for_each_rank():
    with shared_folder() as root:
        saved(root / "real", 1)
        link = root / f"mount{hvd.rank()}"
        link.symlink_to(root / "real")
        move = saved(link, 2)
        assert loaded(root / "real") == move


@ranks.variants(globals(), wrapper=list(WRAPPERS)[1:], wrapped=("loader", "saver"))
def feedback_loads_under_another_prefix(wrapper, wrapped):
    def start_as(role, compression, staleness):
        model = Slopes()
        named = WRAPPERS[wrapper](model) if role == wrapped else model
        return model, wrap(sgd(model.parameters()), named, compression, staleness=staleness)

    for settings in [(SPEC, 0), ("lowrank:2", 1)]:
        model, optimizer = start_as("saver", *settings)
        train(model, optimizer, range(3))
        new_model, new_optimizer = start_as("loader", *settings)
        with shared_folder() as folder:
            optimizer.save_feedback(folder)
            new_optimizer.load_feedback(folder)
        assert next_move(new_model, new_optimizer) == next_move(model, optimizer)


def case_two_process_sets_share_a_folder():
    own = [hvd.add_process_set([rank]) for rank in range(2)][hvd.rank()]

    def start_own():
        model = torch.nn.ModuleDict({f"stage{hvd.rank()}": Slopes()})
        return wrap(sgd(model.parameters()), model, SPEC, process_set=own)

    with shared_folder() as folder:
        for rank in range(2):
            if rank == hvd.rank():
                start_own().save_feedback(folder)
            hvd.barrier()
        start_own().load_feedback(folder)  # another stage's names would be refused
        assert len(list(folder.glob("*/feedback-index.safetensors"))) == 2


def case_feedback_is_refused_under_a_prefix_that_is_no_wrappers():
    model = Slopes()
    optimizer = wrap(sgd(model.parameters()), torch.nn.ModuleDict({"teacher": model}), SPEC)
    with shared_folder() as folder:
        saved(folder, 1)
        with pytest.raises(hvd_sparse.FeedbackError, match=r"first|second|bias"):
            optimizer.load_feedback(folder)
