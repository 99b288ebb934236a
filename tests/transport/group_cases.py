"""Our connections beside torch's process groups: their keys, their timeout and their end."""

import gc
import os
import socket
import tempfile
import time
from datetime import timedelta
from unittest import mock

import internals
import psutil
import pytest
import ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.nn.parallel import DistributedDataParallel

import hvd_sparse.ddp
from hvd_sparse.transport import closing, diagnose


def wrap(group=None):
    model = DistributedDataParallel(nn.Linear(4096, 1, bias=False), process_group=group)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def step(model, optimizer):
    """Returns the reduced gradient, to which each rank brings a power of two."""
    optimizer.zero_grad()
    model(torch.full((1, 4096), 2.0 ** dist.get_rank())).sum().backward()
    gradient = model.module.weight.grad.mean().item()
    optimizer.step()
    return gradient


def own_pair(**options):
    return [dist.new_group(members, **options) for members in ([0, 2], [1, 3])][dist.get_rank() % 2]


def case_sibling_groups_that_share_a_store_stay_apart():
    """So split_group makes them before torch 2.10. Rank 0 and rank 3 come first."""
    group, c10d = own_pair(), dist.distributed_c10d
    shared = dist.PrefixStore("siblings", c10d._get_default_store())
    c10d._world.pg_map[group] = (c10d._world.pg_map[group][0], shared)
    model, optimizer = wrap(group)
    dist.barrier()
    time.sleep(0.5 * (dist.get_rank() in (1, 2)))
    hvd_sparse.ddp.compress(model, optimizer, "none", timeout=30)
    assert step(model, optimizer) == [2.5, 5.0][dist.get_rank() % 2]


def case_gloos_connections_are_kept_alive_and_the_scripts_own_too():
    def are_kept_alive():
        found = []
        for connection in psutil.Process().net_connections("tcp4"):
            if connection.status == psutil.CONN_ESTABLISHED:
                with socket.socket(fileno=os.dup(connection.fd)) as copy:
                    found.append(copy.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
        return found

    model, optimizer = wrap(dist.new_group())
    assert not all(before := are_kept_alive())
    hvd_sparse.ddp.compress(model, optimizer)
    assert all(after := are_kept_alive())
    assert len(after) > len(before)


def case_the_default_timeout_is_the_groups_own():
    """Rank 0 reduces alone, and the others join in once it has given up."""
    group = dist.new_group()
    hvd_sparse.CompressedAllreduce("none", "connects", process_set=group)(torch.ones(9))
    group._get_backend(torch.device("cpu")).options._timeout = timedelta(seconds=0.5)
    op = hvd_sparse.CompressedAllreduce("none", process_set=group)
    if dist.get_rank() == 0:
        handle, begun = op.start(torch.ones(9)), time.monotonic()
        with pytest.raises(hvd_sparse.StallError):
            handle.wait()
        assert time.monotonic() - begun < 10
    dist.barrier()
    if dist.get_rank() > 0:
        hvd_sparse.CompressedAllreduce("none", process_set=group, timeout=60)(torch.ones(9))
    else:
        while not handle.done():
            time.sleep(0.01)

    def timeout_s(**options):
        exchange = hvd_sparse.ddp.compress(model, optimizer, **options)
        return internals.timeout_s(exchange)

    model, optimizer = wrap(dist.new_group(timeout=timedelta(seconds=77)))
    assert timeout_s() == 77
    assert timeout_s(timeout=88) == 88
    with mock.patch.dict(os.environ, HVD_SPARSE_TIMEOUT="99"):
        assert timeout_s() == 99


def case_replicate_is_refused_with_its_remedy():
    for model in (replicate(nn.Linear(2, 2)), nn.Sequential(replicate(nn.Linear(2, 2)))):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with pytest.raises(TypeError, match=r"replicate\(\) .* DistributedDataParallel\(model\)"):
            hvd_sparse.ddp.compress(model, optimizer)


def held():
    """This process's descriptors and threads."""
    return psutil.Process().num_fds(), psutil.Process().num_threads()


def assert_holds_at_most(most):
    deadline = time.monotonic() + 10  # The TCP transport's threads end by themselves.
    while any(now > limit for now, limit in zip(held(), most, strict=True)):
        assert time.monotonic() < deadline, f"it holds {held()}, and not {most}"
        time.sleep(0.01)


def each_kind_of_connection():
    """Yields the options of a plain job, of one with work in flight, and of each further link."""
    yield {}
    yield {"compression": "extreme", "staleness": 1, "warmup_steps": 0}
    with mock.patch.dict(os.environ, HVD_SPARSE_LINK="40ms,100mbit"):
        yield {}
    with mock.patch.object(diagnose, "own_host", return_value="aabb"[dist.get_rank()]):
        yield {"local_steps": 2, "warmup_steps": 0}


def case_a_later_call_frees_the_earlier_ones_connections():
    for options in each_kind_of_connection():
        model, optimizer = wrap()
        kept, most = [], None
        for _ in range(3):
            kept.append(hvd_sparse.ddp.compress(model, optimizer, **options))
            for _ in range(3):
                step(model, optimizer)
            most = most or held()
        assert_holds_at_most(most)
        assert kept[0].stats().bytes_sent > 0


def case_destroying_a_group_frees_its_connections_and_no_others():
    other = wrap()
    hvd_sparse.ddp.compress(*other, "none")
    for options in each_kind_of_connection():
        group = dist.new_group()
        model, optimizer = wrap(group)
        before = held()
        exchange = hvd_sparse.ddp.compress(model, optimizer, **options)
        for _ in range(3):
            step(model, optimizer)
        handle = hvd_sparse.CompressedAllreduce("none", process_set=group).start(torch.ones(9))
        dist.destroy_process_group(group)
        assert_holds_at_most(before)
        assert handle.wait().tolist() == [1.0] * 9
        assert exchange.stats().bytes_sent > 0
    assert step(*other) == 3.75


def case_a_closed_exchange_says_why():
    model, optimizer = wrap()
    earlier = hvd_sparse.ddp.compress(model, optimizer)
    step(model, optimizer)
    hvd_sparse.ddp.compress(model, optimizer)
    with (
        tempfile.TemporaryDirectory() as folder,
        pytest.raises(hvd_sparse.ExchangeError, match=r"have been closed.*latest compress"),
    ):
        earlier.save_feedback(folder)


def case_a_rank_keeps_its_connections_until_a_slow_peer_is_done_but_does_not_wait():
    group = dist.new_group()
    before = held()
    hvd_sparse.CompressedAllreduce("none", process_set=group)(torch.ones(9))
    connected = held()
    with mock.patch.object(closing, "GRACE_S", 0.1):
        if dist.get_rank() > 0:
            dist.destroy_process_group(group)
            assert held() == connected
    dist.barrier()  # which rank 0 could not pass if the others waited for it
    if dist.get_rank() == 0:
        dist.destroy_process_group(group)
    dist.barrier()
    closing.sweep()  # as the next connection or closing does
    assert_holds_at_most(before)


if __name__ == "__main__":
    gc.disable()  # so that it frees nothing for us
    ranks.main(globals())
