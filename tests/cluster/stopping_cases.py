"""Cases for `hvd.should_stop`, which build on one another in one launch."""

import multiprocessing
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import ranks
from mpi4py import MPI
from torch.utils.data import DataLoader

import hvd_sparse.torch as hvd
from hvd_sparse.training import stopping

signals_seen = []


def answers(ask):
    """The last rank alone is asked to stop, in its third step."""
    seen = []
    for step in range(5):
        if step == 2 and hvd.rank() == hvd.size() - 1:
            ask()
        seen.append(hvd.should_stop())
    stopping._status.is_asked = False
    return seen


def case_init_leaves_signals_alone():
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="main thread"):
        pool.submit(hvd.should_stop).result()
    signal.signal(signal.SIGUSR1, lambda number, frame: signals_seen.append(number))


def case_workers_die_with_a_rank_that_does_not_listen():
    def collate(batch):
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(
            DataLoader(range(1), num_workers=1, collate_fn=collate, multiprocessing_context="fork")
        )


def case_one_ranks_signal_stops_all_at_the_same_step():
    for number in (signal.SIGTERM, signal.SIGUSR1):
        seen = answers(lambda number=number: signal.raise_signal(number))
        assert seen == [False, False, True, True, True]


def case_the_scripts_own_handler_still_runs():
    assert signals_seen == [signal.SIGUSR1] * (hvd.rank() == hvd.size() - 1)


def case_a_file_asks_for_a_stop_and_gets_the_answer():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stop")
        with mock.patch.dict(os.environ, HVD_SPARSE_STOP_FILE=str(path)):
            assert answers(path.touch) == [False, False, True, True, True]
        assert path.read_text() == "stopped\n"


def case_a_forked_worker_can_still_be_terminated():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    worker = context.Process(target=lambda: (started.set(), time.sleep(60)))
    worker.start()
    assert started.wait(60)
    worker.terminate()
    worker.join()
    assert worker.exitcode == -signal.SIGTERM


def case_loader_workers_may_ignore_the_signal_themselves():
    def ignore(worker):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def collate(batch):
        os.kill(os.getpid(), signal.SIGTERM)
        return batch[0]

    options = {"worker_init_fn": ignore, "collate_fn": collate, "multiprocessing_context": "fork"}
    assert list(DataLoader(range(3), num_workers=1, **options)) == [0, 1, 2]


def case_an_explicit_communicator_may_be_alone():
    hvd.shutdown()
    MPI.COMM_WORLD.barrier()
    hvd.init(MPI.COMM_SELF)
    hvd.init()
    assert (hvd.size(), hvd.should_stop()) == (1, False)


if __name__ == "__main__":
    ranks.main(globals())
