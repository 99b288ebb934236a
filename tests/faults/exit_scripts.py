"""Ways for a rank to end. test_exit.py has what each must lead to."""

import atexit
import itertools
import os
import signal
import sys
import threading
import time

import pytest
import rank_tools
import ranks
import torch
from rank_tools import OptimizerUser, OpUser, gradient, note, rank

import hvd_sparse
import hvd_sparse.torch as hvd

KEPT = []


def warm_up():
    users = [OpUser(), OptimizerUser()]
    for user in users:
        user.step(2)
    KEPT.extend(users)
    rank_tools.note_shared_files()
    return users


def leave_work_in_flight(users):
    """Some of it has no partner, so it is certain to be in Horovod's hands at the end."""
    hvd.barrier()  # no rank may leave before all have got this far
    for name in ("shared", f"lonely {rank()}"):
        kept, dropped = (hvd_sparse.CompressedAllreduce(name=f"{name} {n}") for n in range(2))
        KEPT.append(kept.start(gradient()))
        dropped.start(gradient())
    users[0].begin()
    if rank() == 0:
        users[1].begin()


def order_signal(ending, size, delay_s):
    if ending.startswith("SIG") and rank() == 0:
        for peer in range(size):
            rank_tools.await_note(peer, "ready")
        rank_tools.order_strike(ending, range(size), delay_s)


def end_by(ending):
    if ending == "exit3":
        sys.exit(3)
    if ending == "exception":
        raise ZeroDivisionError("the script's own")
    if ending.startswith("SIG"):
        time.sleep(600)


def ends(ending, shuts_down, work, delay_s=0.05):
    """`work` is idle, in_flight, or looping: then the signal finds the ranks anywhere in a step."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a launcher may have it ignored
    hvd.init()
    try:
        users = warm_up()
        if work == "in_flight":
            leave_work_in_flight(users)
        note(ready=os.getpid())
        order_signal(ending, hvd.size(), delay_s)
        if work == "looping":
            loop(users)
        end_by(ending)
    finally:
        if shuts_down:
            hvd.shutdown()


def loop(users):
    try:
        for user in itertools.cycle(users):
            user.step()
    except hvd.HorovodInternalError:
        time.sleep(600)  # the peer's signal came first


def restarts(library):
    """Work in flight at the shutdown fails, and the same objects work after the new init."""
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        from mpi4py import MPI  # noqa: F401
    control = hvd if library == "ours" else sys.modules["horovod.torch"]
    control.init()
    users = warm_up()
    lonely = hvd_sparse.CompressedAllreduce(name=f"lonely {rank()}").start(gradient())
    unsent = users[0].op.unsent()
    users[1].begin()
    hvd.barrier()
    control.shutdown()
    assert lonely.done()
    rank_tools.meet("down", 2)  # Gloo's rendezvous must have forgotten the old addresses
    control.init()
    with pytest.raises(hvd_sparse.ExchangeError, match="shut down on this rank"):
        lonely.wait()
    assert unsent.any()
    assert torch.equal(users[0].op.unsent(), unsent)
    users[1].end()
    for user in users:
        user.step(2)
        ranks.assert_identical(user.state())
    leave_work_in_flight(users)
    sys.exit(3)


def restarts_ended_mpi():
    hvd.init()
    warm_up()
    hvd.shutdown()
    with pytest.raises(RuntimeError, match="from mpi4py import MPI"):
        hvd.init()


def inits_twice():
    """On one rank only, and with work in flight."""
    hvd.init()
    users = warm_up()
    for user in users:
        user.begin()
        if rank() == 0:
            hvd.init()
        user.end()
        user.step()
        ranks.assert_identical(user.state())


def with_mpi4py(ending):
    from mpi4py import MPI  # noqa: F401

    ends(ending, shuts_down=False, work="in_flight")


def counts_threads():
    before = rank_tools.threads()
    hvd.init()
    with_horovod = rank_tools.threads()
    leave_work_in_flight(warm_up())
    assert rank_tools.threads() <= with_horovod
    hvd.shutdown()
    hvd.shutdown()
    time.sleep(0.5)  # the kernel lists a joined thread a moment longer
    assert rank_tools.threads() < with_horovod
    # Horovod keeps Gloo's own threads until the process ends.
    assert rank_tools.threads() == before or "OMPI_COMM_WORLD_RANK" not in os.environ


def reduces_in_exit_handler():
    hvd.init()
    atexit.register(lambda: (KEPT[0].step(), note(steps=KEPT[0].steps)))
    warm_up()


def waits_in_daemon_thread():
    def wait():
        with pytest.raises(hvd_sparse.ExchangeError):
            lonely.wait()

    hvd.init()
    warm_up()
    lonely = hvd_sparse.CompressedAllreduce(name=f"lonely {rank()}").start(gradient())
    threading.Thread(target=wait, daemon=True).start()
    hvd.barrier()
    sys.exit(3)


def loads_data(start_method):
    """One epoch's workers end while an exchange is in flight. The next one's outlive the script."""
    hvd.init()
    users = warm_up()
    data = torch.utils.data.TensorDataset(torch.ones(8, 64))
    methods = [start_method] * (1 + (start_method == "fork"))  # a spawned one imports torch
    for method in methods if rank() == 0 or start_method == "fork" else ():
        loader = torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context=method)
        KEPT.append(batches := iter(loader))
        note(children=[worker.pid for worker in batches._workers])
        assert next(batches)[0].sum() == 64
        if len(KEPT) == 3 and start_method == "fork":
            users[0].begin()
            assert len(list(batches)) == 7
            users[0].end()
    users[1].step()
    ranks.assert_identical(users[1].state())
    rank_tools.note_shared_files()
    leave_work_in_flight(users)


def forks():
    """The child ends through the interpreter's exit, which must not touch the parent's job."""
    hvd.init()
    users = warm_up()
    users[0].begin()
    if (child := os.fork()) == 0:
        with pytest.raises(ValueError, match="forked from a Horovod rank"):
            OpUser().step()
        sys.exit(5)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
    users[0].end()
    for user in users:
        user.step(2)
        ranks.assert_identical(user.state())


def spawned_rank(index, ending):
    ends(ending, shuts_down=False, work="in_flight")


def spawns(ending):
    """The launched process only waits for the rank that it has spawned."""
    try:
        torch.multiprocessing.spawn(spawned_rank, (ending,))
    except torch.multiprocessing.ProcessExitedException as error:
        sys.exit(error.exit_code)


if __name__ == "__main__":
    rank_tools.main(globals())
