"""Runs exchanges on a device, with all ranks in this process, and watches what they do there."""

import contextlib
import os
import sys
from unittest import mock

import numpy as np
import torch

if "TRITON_FOLDER" in os.environ:
    sys.path.insert(0, os.environ["TRITON_FOLDER"])

from hvd_sparse import parse_spec
from hvd_sparse.allreduce.factory import make_bucket
from hvd_sparse.allreduce.feedback import add_up
from hvd_sparse.allreduce.route import as_equals, group_into_nodes
from hvd_sparse.allreduce.splits import Entry
from hvd_sparse.devices import device_of
from hvd_sparse.transport.local import make_local_transports
from hvd_sparse.transport.work import Waiter, drive

CPU = torch.device("cpu")
KINDS = [
    lambda x: x,
    lambda x: x * (2 * x.roll(1)).exp(),
    lambda x: (2 * x).round(),  # ties
    lambda x: x * (x.abs() > 2.9),  # mostly zeros, of both signs
    lambda x: x * 1e-40,
    lambda x: x * 2.0**-92,
    lambda x: x * 1e-6,  # subnormal as halves
    lambda x: x * 1e5,  # beyond them
]


def draw(shape, seed, kind=0):
    return KINDS[kind](torch.randn(shape, generator=torch.Generator().manual_seed(seed)))


def bits(tensor):
    """Any NaN stands for all."""
    return tensor.cpu().double().nan_to_num(7.0, np.inf, -np.inf).numpy().tobytes()


class Job:
    """Ranks in this process, each with one exchange, and a record of all that they send."""

    def __init__(self, device, tensors, hosts, transports=None, *, triton=True, rehearses=True):
        """`tensors` holds a spec, a shape and a dtype for each."""
        self.device, self.tensors, self.sent, self.steps = device, tensors, {}, 0
        self.transports = transports or make_local_transports(hosts, native=not triton)
        for transport in self.transports:
            transport.cpp_transport = None  # so that what the compiled kernels send passes by here
            transport.rehearses = rehearses and len(hosts) == 1
        shapes = [torch.Size(shape) for _, shape, _ in tensors]
        entries = [
            Entry(f"t{index}", shapes[index].numel(), parse_spec(spec))
            for index, (spec, _, _) in enumerate(tensors)
        ]
        nodes = group_into_nodes(hosts) if len(hosts) > 1 else as_equals(1)
        with mock.patch.dict(os.environ, HVD_SPARSE_TRITON=str(int(triton))):
            self.exchanges = [
                make_bucket(transport, "x", entries, shapes, nodes, device)
                for transport in self.transports
            ]
        for transport in self.transports:
            transport.alltoall, transport.allgather = (
                self._recording(transport, collective)
                for collective in (transport.alltoall, transport.allgather)
            )

    def _recording(self, transport, collective):
        def record(name, sent, *splits, **options):
            self.sent[name, transport.rank] = sent.clone()
            return collective(name, sent, *splits, **options)

        return record

    def inputs(self, kind=0):
        return [
            [
                draw(shape, 1000 * self.steps + 50 * transport.rank + index, kind).to(
                    self.device, dtype
                )
                for index, (_, shape, dtype) in enumerate(self.tensors)
            ]
            for transport in self.transports
        ]

    def start(self, inputs):
        for exchange, own in zip(self.exchanges, inputs, strict=True):
            exchange.start(own, self.steps)
            drive(exchange.work)

    def finish(self):
        """Each rank's verdict and outputs, then what it has not sent."""
        found = []
        for transport, exchange in zip(self.transports, self.exchanges, strict=True):
            Waiter(transport, 120, self.steps).wait(exchange.work, exchange.names)
            outputs = [torch.empty(s, dtype=t, device=self.device) for _, s, t in self.tensors]
            if not transport.rehearses and transport.size == 1:  # its payloads meet no collective
                self.sent["own", 0] = exchange._splits[0].schedule._result.clone()
            is_finite = exchange.write(outputs, 1 / 3)()
            unsent = [
                add_up(exchange.state_dict().get(f"t{index}", ()), output.numel(), CPU)
                for index, output in enumerate(outputs)
            ]
            found.append((is_finite, outputs, unsent))
            if not is_finite:  # as the engine does, once it has delivered them
                exchange.clear()
        self.steps += 1
        return found

    def step(self, inputs):
        self.start(inputs)
        return self.finish()


def assert_same(found, expected, tensors):
    for (is_finite, *ours), (should_be, *theirs) in zip(found, expected, strict=True):
        assert is_finite == should_be
        for one, other in zip(ours, theirs, strict=True):
            for tensor, got, wanted in zip(tensors, one, other, strict=True):
                assert bits(got) == bits(wanted), tensor


@contextlib.contextmanager
def watching_launches(device):
    """Gives each launch's count of programs. A mock would keep its buffers from being freed."""
    device, launches = device_of(device), []

    def launch(kernel, programs, *arguments, real=device.launch, **constants):
        launches.extend([programs] * bool(programs))
        real(kernel, programs, *arguments, **constants)

    with mock.patch.object(device, "launch", launch):
        yield launches


@contextlib.contextmanager
def forbidding_waits(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
