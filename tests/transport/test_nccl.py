"""What we ask of torch's NCCL back end, with a recording one in its place and meta as the GPU."""

import threading
import time
from types import SimpleNamespace

import pytest
import torch

import hvd_sparse
from hvd_sparse.transport.c10d import C10dTransport
from hvd_sparse.transport.nccl import Nccl
from hvd_sparse.transport.work import Waiter

GPU = torch.device("meta")
DONE = SimpleNamespace(is_completed=lambda: True, wait=lambda: None)


class Recorder:
    def __init__(self):
        self.calls = []

    def allreduce(self, tensors):
        self.calls.append("allreduce")
        return DONE

    def _start_coalescing(self):
        self.calls.append("start")

    def send(self, tensors, peer, tag):
        self.calls.append(("send", peer, tensors[0].storage_offset(), tensors[0].numel()))

    def recv(self, tensors, peer, tag):
        self.calls.append(("recv", peer, tensors[0].storage_offset(), tensors[0].numel()))

    def _end_coalescing(self):
        self.calls.append("end")
        return DONE

    def shutdown(self):
        self.calls.append("shutdown")

    def abort(self):
        self.calls.append("abort")


def alltoall(backend, splits, incoming, timeout_s=60):
    transport = C10dTransport(0, range(len(splits)), [], Nccl(backend, timeout_s))
    collective = transport.alltoall("a", torch.empty(sum(splits), device=GPU), splits, incoming)
    return Waiter(transport, 60, 0).wait(collective, (), "test")


def test_only_the_peers_with_data_take_part_in_one_coalesced_group():
    backend = Recorder()
    assert len(alltoall(backend, [3, 5, 0, 0], [3, 0, 0, 7])) == 10
    sends = [("send", 0, 0, 3), ("send", 1, 3, 5)]
    receives = [("recv", 0, 0, 3), ("recv", 3, 3, 7)]
    assert backend.calls == ["allreduce", "start", *sends, *receives, "end"]


def test_a_rank_without_data_still_helps_to_make_the_communicator():
    backend = Recorder()
    assert len(alltoall(backend, [0, 0], [0, 0])) == 0
    assert backend.calls == ["allreduce"]


def test_a_lone_rank_makes_the_calls_of_any_other():
    backend = Recorder()
    alltoall(backend, [4], [4])
    assert backend.calls == ["allreduce", "start", ("send", 0, 0, 4), ("recv", 0, 0, 4), "end"]


def test_a_failed_send_leaves_no_group_open():
    class Failing(Recorder):
        def send(self, *_):
            raise RuntimeError("NCCL error: invalid usage")

    backend = Failing()
    with pytest.raises(hvd_sparse.ExchangeError, match="invalid usage"):
        alltoall(backend, [1, 1], [1, 1])
    assert backend.calls[-2:] == ["start", "end"]


@pytest.mark.parametrize("blocks", ["the host", "the device"])
def test_a_first_call_that_hangs_ends_with_its_cause(blocks):
    released = threading.Event()

    class Hanging(Recorder):
        def allreduce(self, tensors):
            if blocks == "the host":
                released.wait()
            return SimpleNamespace(is_completed=released.is_set, wait=lambda: None)

    begun = time.monotonic()
    try:
        with pytest.raises(hvd_sparse.StallError, match=r"did not connect.*NCCL_SOCKET_IFNAME"):
            Nccl(Hanging(), 0.1).connect(GPU)
        with pytest.raises(hvd_sparse.ExchangeError, match="did not connect"):
            alltoall(Hanging(), [1, 1], [1, 1], timeout_s=0.1)
    finally:
        released.set()
    assert time.monotonic() - begun < 30


def test_so_does_a_first_message_to_a_peer():
    released = threading.Event()

    class Hanging(Recorder):
        def _end_coalescing(self):
            released.wait()

    try:
        with pytest.raises(hvd_sparse.ExchangeError, match=r"did not connect to ranks \[1\]"):
            alltoall(Hanging(), [0, 1], [0, 1], timeout_s=1)
    finally:
        released.set()


def test_a_first_call_that_fails_gives_the_reason_and_a_remedy():
    class Failing(Recorder):
        def allreduce(self, tensors):
            raise RuntimeError("Duplicate GPU detected")

    with pytest.raises(hvd_sparse.ExchangeError, match=r"a GPU of its own.*Duplicate GPU"):
        Nccl(Failing(), 60).connect(GPU)
