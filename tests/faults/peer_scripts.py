"""Ranks whose last peer fails. test_peers.py has what each fault must lead to."""

import contextlib
import ctypes
import os
import resource
import signal
import sys
import threading
import time
from unittest import mock

import psutil
import pytest
import rank_tools
import ranks
import torch
from horovod.torch import mpi_ops
from rank_tools import USERS, await_note, note, rank

import hvd_sparse
import hvd_sparse.torch as hvd
from hvd_sparse.transport.horovod import transport_of
from hvd_sparse.transport.work import Waiter

TIMEOUT_S = 1.0
STRIKES = {"killed": "SIGKILL", "frozen": "SIGSTOP", "cut_off": "cut"}


@contextlib.contextmanager
def noting_error(**facts):
    try:
        yield
    except BaseException as error:
        kinds = [kind.__name__ for kind in type(error).__mro__]
        note(error=str(error), kinds=kinds, raised_at=time.monotonic())
        note(**{name: read() for name, read in facts.items()})
        raise


def is_victim():
    return rank() == hvd.size() - 1


def warm_up(user, timeout=TIMEOUT_S):
    """Ends when all ranks are through two steps."""
    hvd.init()
    user = USERS[user](timeout=timeout)
    hvd.barrier()
    user.step(2)
    hvd.barrier()
    return user


def loses_peer(fault, user, owns_mpi=False):
    """A strike finds the ranks anywhere in a step. The error is left uncaught."""
    if owns_mpi:
        from mpi4py import MPI  # noqa: F401
    user = warm_up(user)
    if is_victim():
        if fault == "exited":
            note(left_at=time.monotonic())
            sys.exit()
        note(lost=True)
        rank_tools.order_strike(STRIKES[fault], [rank()], delay_s=0.05)
    with noting_error(step=lambda: user.steps):
        user.step(10**9)


def never_comes(user):
    """The peer misses the very first exchange."""
    hvd.init()
    if is_victim():
        rank_tools.get_lost()
    user = USERS[user](timeout=TIMEOUT_S)
    user.begin()
    with noting_error():
        user.end()


def ends_while_peer_is_frozen(ending):
    """Only the shutdown waits. It may be interrupted, too."""
    warm_up("op", TIMEOUT_S if ending == "exit3" else None)
    if is_victim():
        note(lost=True)  # Say it first, since the signal may stop this rank at once.
        rank_tools.order_strike("SIGSTOP", [rank()])
        rank_tools.get_lost()
    while not rank_tools.has_struck():
        time.sleep(0.02)
    if ending == "exit3":
        sys.exit(3)
    with interrupted():
        hvd.shutdown()


@contextlib.contextmanager
def interrupted():
    """The block must still be waiting when Ctrl-C comes, and end within a second of it."""
    sent = []

    def press():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Timer(0.3, press).start()
    with pytest.raises(KeyboardInterrupt):
        yield
    assert time.monotonic() - sent[0] < 1


def is_late(user):
    """Ctrl-C, the warning and the timeout all leave a wait that can go on, and lose nothing."""
    hvd.init()
    late, patient = USERS[user](timeout=None), USERS[user](timeout=TIMEOUT_S)
    for turn in range(2):  # the first exchange, and a later one
        if is_victim():
            await_note(0, f"interrupted {turn}")
        late.begin()
        if rank() == 0:
            with interrupted():
                late.end()
            note(**{f"interrupted {turn}": True})
        late.end()

    hvd.barrier()
    patient.step()
    if is_victim():
        await_note(0, "stalled")
    patient.begin()
    if rank() == 0:
        with (
            mock.patch("hvd_sparse.transport.work.WARN_AFTER_S", 0),
            pytest.warns(UserWarning, match="at step 1, .* has waited 0 s: rank 1") as warned,
            pytest.raises(hvd_sparse.StallError, match="HVD_SPARSE_TIMEOUT"),
        ):
            patient.end()
        assert len(warned) == 1
        note(stalled=True)
    patient.end_patiently()
    assert ranks.digest(late.state()) == ranks.digest(patient.state())
    ranks.assert_identical(late.state())


def holds_the_gil_as_peer_leaves():
    """Horovod's thread drops the pending collectives meanwhile, under a lock."""
    warm_up("op")
    transport = transport_of(hvd.global_process_set)
    if is_victim():
        await_note(0, "holding")
        time.sleep(0.1)
        return
    pending = [
        transport.allreduce("lonely", torch.ones(2)),
        transport.allgather("lonely", torch.ones(2)),
        transport.alltoall("lonely", torch.ones(2), [1, 1], [1, 1]),
    ]
    library = ctypes.PyDLL(mpi_ops.mpi_lib.__file__)  # its calls keep the GIL, as an enqueue does
    sys.setswitchinterval(1000)
    note(holding=True)
    for _ in range(100):
        library.usleep(10_000)
        library.horovod_number_of_process_sets()  # takes that lock
    sys.setswitchinterval(0.005)
    for collective in pending:
        with pytest.raises(hvd_sparse.ExchangeError, match="rank 1 has exited"):
            Waiter(transport, 60, 0).wait(collective, [], "any")


def joins():
    hvd.init()
    if is_victim():
        rank_tools.get_lost()
    with interrupted():
        hvd.join()


def runs_out_of_memory(starved):
    """Horovod's thread cannot allocate the result, on the `starved` ranks."""
    user = warm_up("op")
    large = hvd_sparse.CompressedAllreduce("none", "large", timeout=5 * TIMEOUT_S)
    tensor = torch.ones(2**23 + 1)  # its result is too large for any of malloc's heaps
    if is_victim():
        await_note(0, "started")  # until both have, nothing is allocated for the result
    if rank() in starved:
        limit_memory(extra_bytes=tensor.nbytes * 3 // 2)  # room for what it sends
    handle = large.start(tensor)
    note(started=True)
    with pytest.raises(hvd_sparse.ExchangeError), noting_error():
        handle.wait()
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    if len(starved) == hvd.size():
        hvd.barrier()
        user.step(2)
        assert torch.equal(large(tensor), tensor)


def limit_memory(extra_bytes):
    limit = psutil.Process().memory_info().vms + extra_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


if __name__ == "__main__":
    rank_tools.main(globals())
