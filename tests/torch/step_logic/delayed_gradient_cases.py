"""With `staleness=1`, all ranks apply a delayed gradient once, or none does.

After a join or a broadcast, it is kept if all ranks hold the same one, and else dropped by all.
"""

import copy

import ranks
from small_loops import (
    adamw,
    assert_applied,
    assert_same_weights,
    momentum,
    shared_folder,
    start,
    train,
    wrap,
)

import hvd_sparse.torch as hvd

OPTIMIZERS = {"adamw": adamw, "momentum": momentum}
CHANGES = {
    "milder": ("topk:0.01", "safe"),
    "stronger": ("safe", "topk:0.01"),
    "to_none": ("balanced", "none"),
    "to_own_momentum": ("extreme", "topk:0.05,nesterov=0.9"),
}
ROUNDS = 10  # whether an exchange is still in flight is a matter of timing


def broadcast(model, optimizer, root_rank):
    hvd.broadcast_parameters(model.state_dict(), root_rank)
    hvd.broadcast_optimizer_state(optimizer, root_rank)


def flush_everywhere(optimizer, *, finds):
    flushed = hvd.allgather_object(optimizer.flush())
    assert flushed == [finds] * hvd.size(), f"the ranks' flush() gave {flushed}"


def commit(model, optimizer):
    """It waits for the gradient in flight, so a rank needs no peer for what it does next."""
    state = hvd.elastic.TorchState(model, optimizer)
    state.commit()
    return state


@ranks.variants(globals(), busy_rank=(0, 1), broadcasts_state=(True, False))
def flush_after_an_uneven_join(busy_rank, broadcasts_state):
    """The busy rank has applied the gradient that the other still held."""
    model, optimizer = start(staleness=1)
    train(model, optimizer, range(4 if hvd.rank() == busy_rank else 3))
    assert hvd.join() == busy_rank
    hvd.broadcast_parameters(model.state_dict(), busy_rank)
    if broadcasts_state:
        hvd.broadcast_optimizer_state(optimizer, busy_rank)
    flush_everywhere(optimizer, finds=False)
    assert_applied(model, range(3), [3], busy_rank)


@ranks.variants(globals(), compression=("safe", "balanced", "extreme"))
def flush_after_an_uneven_join_with_a_recipe(compression):
    model, optimizer = start(compression, adamw, staleness=1)
    train(model, optimizer, range(3 + hvd.rank()))
    broadcast(model, optimizer, hvd.join())
    before = ranks.digest(model.parameters())
    flush_everywhere(optimizer, finds=False)
    assert ranks.digest(model.parameters()) == before


@ranks.variants(globals(), busy_rank=(0, 1), resumes=(False, True))
def training_goes_on_after_an_uneven_join(busy_rank, resumes):
    model, optimizer = start(staleness=1)
    train(model, optimizer, range(5 if hvd.rank() == busy_rank else 3))
    broadcast(model, optimizer, hvd.join())
    if resumes:
        model, optimizer = resumed(model, optimizer, staleness=1)
        flush_everywhere(optimizer, finds=False)
    train(model, optimizer, range(5, 8))
    flush_everywhere(optimizer, finds=True)
    assert_applied(model, [0, 1, 2, 5, 6, 7], [3, 4], busy_rank)


MEETINGS = {
    "join": lambda model, optimizer: hvd.join(),
    "broadcast": lambda model, optimizer: hvd.broadcast_optimizer_state(optimizer, 0),
    "sync": lambda model, optimizer: hvd.elastic.TorchState(model, optimizer).sync(),
}


@ranks.variants(globals(), meeting=MEETINGS)
def a_gradient_that_all_ranks_hold_is_kept(meeting):
    model, optimizer = start(staleness=1)
    train(model, optimizer, range(3))
    MEETINGS[meeting](model, optimizer)
    flush_everywhere(optimizer, finds=True)
    flush_everywhere(optimizer, finds=False)
    assert_applied(model, range(3))


@ranks.variants(globals(), meeting=MEETINGS, flushing_rank=(0, 1))
def a_gradient_that_one_rank_has_flushed_is_dropped(meeting, flushing_rank):
    model, optimizer = start(staleness=1)
    train(model, optimizer, range(3))
    commit(model, optimizer)
    if hvd.rank() == flushing_rank:
        assert optimizer.flush()
    MEETINGS[meeting](model, optimizer)
    hvd.broadcast_parameters(model.state_dict(), 0)
    flush_everywhere(optimizer, finds=False)
    assert_applied(model, range(3 if flushing_rank == 0 else 2))


@ranks.variants(globals(), meeting=MEETINGS)
def gradients_that_differ_are_dropped(meeting):
    model, optimizer = start(staleness=1)
    train(model, optimizer, range(2))
    earlier = commit(model, optimizer)
    train(model, optimizer, range(2, 4))
    commit(model, optimizer)
    if hvd.rank() == 0:
        earlier.restore()
    MEETINGS[meeting](model, optimizer)
    hvd.broadcast_parameters(model.state_dict(), 0)
    flush_everywhere(optimizer, finds=False)
    assert_applied(model, [0])


@ranks.variants(globals(), compression=("none", "topk:0.05"), staleness=(0, 1))
def a_closure_after_a_skipped_step_applies_nothing_of_it(compression, staleness):
    """Neither the gradient that was sent meanwhile, nor what stayed in the residual."""

    def closure():
        optimizer.zero_grad()
        model(1).backward()

    model, optimizer = start(compression, staleness=staleness)
    model(0).backward()
    optimizer.synchronize()
    optimizer.step(closure)
    optimizer.set_compression("none")
    train(model, optimizer, [2])
    optimizer.flush()
    assert_applied(model, [1, 2])


def case_flush_needs_no_peer():
    model, optimizer = start(staleness=1)
    train(model, optimizer, range(3))
    commit(model, optimizer)
    for rank in range(hvd.size()):
        if rank == hvd.rank():
            assert optimizer.flush()
        hvd.barrier()
    assert_applied(model, range(3))


@ranks.variants(globals(), meeting=MEETINGS, way=("restore", "load_feedback"))
def going_back_with_a_gradient_in_flight(meeting, way):
    model, optimizer = start(staleness=1)
    train(model, optimizer, range(2))
    state = commit(model, optimizer)
    weights = copy.deepcopy(model.state_dict())
    with shared_folder() as folder:
        optimizer.save_feedback(folder)
        for _ in range(ROUNDS):
            train(model, optimizer, range(2, 4))
            if way == "restore":
                state.restore()
            else:
                model.load_state_dict(weights)
                optimizer.load_feedback(folder)
            MEETINGS[meeting](model, optimizer)
    flush_everywhere(optimizer, finds=True)
    assert_applied(model, range(2))


@ranks.variants(globals(), compression=("safe", "extreme", "dither:2"))
def a_join_after_a_restore_changes_nothing(compression):
    expected, unbroken = start(compression, adamw, staleness=1)
    train(expected, unbroken, range(ROUNDS))
    unbroken.flush()
    model, optimizer = start(compression, adamw, staleness=1)
    for step in range(ROUNDS):
        train(model, optimizer, [step])
        state = commit(model, optimizer)
        train(model, optimizer, [100])
        state.restore()
        hvd.join()
    optimizer.flush()
    assert_same_weights(model, expected)


@ranks.variants(globals(), fate=("wrapped_again", "deleted"))
def a_join_after_the_sender_of_a_gradient_is_gone(fate):
    for _ in range(ROUNDS):
        model, optimizer = start("safe", staleness=1)
        train(model, optimizer, range(2))
        if fate == "deleted":
            del optimizer
        else:
            optimizer = wrap(optimizer, model, "safe", staleness=1)
        hvd.join()
        ranks.assert_identical(model.parameters())


def resumed(model, optimizer, *settings, **options):
    new_model, new_optimizer = start(*settings, **options)
    new_model.load_state_dict(model.state_dict())
    new_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with shared_folder() as folder:
        optimizer.save_feedback(folder)
        new_optimizer.load_feedback(folder)
    return new_model, new_optimizer


@ranks.variants(globals(), change=CHANGES, optimizer=OPTIMIZERS)
def a_resume_after_a_change_of_method_is_exact(change, optimizer):
    first, second = CHANGES[change]
    make_optimizer = OPTIMIZERS[optimizer]

    def run(interruption):
        model, optimizer = start(first, make_optimizer, staleness=1)
        train(model, optimizer, range(4))
        optimizer.set_compression(second)
        if interruption == "resume":
            model, optimizer = resumed(model, optimizer, second, make_optimizer, staleness=1)
        elif interruption == "restore":
            state = commit(model, optimizer)
            train(model, optimizer, [100, 101])
            state.restore()
        flush_everywhere(optimizer, finds=True)
        train(model, optimizer, range(4, 6))
        flush_everywhere(optimizer, finds=True)
        return model

    unbroken = run(None)
    assert_same_weights(run("resume"), unbroken)
    assert_same_weights(run("restore"), unbroken)
