"""The order of streams and the lives of buffers, through whole steps on a simulated GPU."""

import weakref
from collections import defaultdict
from typing import NamedTuple
from unittest import mock

import internals
import pytest
import torch

import hvd_sparse.torch as hvd
from hvd_sparse import devices
from hvd_sparse.allreduce.triton_coder import TritonCoder
from hvd_sparse.bench import launches
from hvd_sparse.bench.simulated_gpu import META, Cuda, SimulatedGpu, Watch
from hvd_sparse.bench.simulated_peers import Cluster, HorovodLike

SHAPES = [(1024, 2048), (2048,), (2048, 1024), (1024,), (1024, 2048), (64, 64)]


class Use(NamedTuple):
    bytes: range
    stream: int
    count: int
    writes: bool


class Checking(Cuda):
    """Finds uses of memory that no wait has put in order, and buffers that are freed too soon."""

    def __init__(self):
        super().__init__()
        self.main = self.current
        self.faults, self.queued = [], []
        self._uses = weakref.WeakKeyDictionary()
        self.announced = weakref.WeakKeyDictionary()  # as by record_stream

    def run(self, kind, reads=(), writes=()):
        super().run(kind)
        stream, clock = self.current, self.current.clock
        self.queued.append((kind, stream, clock.copy(), torch._C._current_graph_task_id() != -1))
        for tensors, is_write in ((reads, False), (writes, True)):
            for tensor in (tensor for tensor in tensors if tensor.is_meta and tensor.numel()):
                use = Use(extent(tensor), id(stream), clock[id(stream)], is_write)
                earlier = self.uses_of(tensor.untyped_storage())
                if any(clashes(use, old) and clock[old.stream] < old.count for old in earlier):
                    self.faults.append(f"a race for {tuple(tensor.shape)} in {kind}")
                earlier.append(use)

    def uses_of(self, storage):
        if storage not in self._uses:
            uses = self._uses[storage] = []
            announced = self.announced[storage] = {}
            weakref.finalize(storage, self._free, storage.nbytes(), self.current, uses, announced)
        return self._uses[storage]

    def _free(self, size, home, uses, announced):
        """The allocator hands it out again once its own stream and the announced ones are past."""
        passed = home.clock | self.seen_by_host
        for stream in announced.values():
            passed |= stream.clock
        if any(passed[use.stream] < use.count for use in uses):
            self.faults.append(f"{size} bytes were freed while in use")


def extent(tensor):
    first = tensor.storage_offset()
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(first * tensor.element_size(), (last + 1) * tensor.element_size())


def clashes(one, other):
    overlap = range(max(one.bytes.start, other.bytes.start), min(one.bytes.stop, other.bytes.stop))
    return bool(overlap) and (one.writes or other.writes)


class CheckedGpu(SimulatedGpu):
    def __init__(self):
        super().__init__(cuda=Checking())
        self.addressed = defaultdict(list)  # the tensors of the next launch, by "reads" or "writes"

    def follow(self, earlier, tensors=()):
        super().follow(earlier)
        for tensor in tensors:
            self.cuda.uses_of(storage := tensor.untyped_storage())
            self.cuda.announced[storage][id(self.stream())] = self.stream()

    def launch(self, kernel, programs, *arguments, **constants):
        reads, writes = [], arguments[:1]
        if kernel == "chunks.sum_chunks":
            table, addresses, headers, finished, source, *written = arguments[:9]
            reads = [table, addresses, headers, source, *self.addressed["reads"]]
            writes = [finished, *written, *self.addressed["writes"]]
        if programs:
            self.cuda.run("operations", reads, writes)


def follow_steps(front_end, method, cluster, staleness=0):
    gpu = CheckedGpu()

    def run(coder, source, target, status, tensors=(), *rest, real=TritonCoder._run, **options):
        gpu.addressed = defaultdict(list, {"writes" if source else "reads": tensors})
        return real(coder, source, target, status, tensors, *rest, **options)

    with (
        mock.patch.object(TritonCoder, "_run", run),
        internals.use_staleness(staleness),
    ):
        launches.count(front_end, method, cluster, SHAPES, gpu)
    return gpu.cuda


@pytest.mark.parametrize("front_end", launches.FRONT_ENDS)
@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize(
    ("method", "cluster"),
    [
        ("safe", (1, 3)),
        ("safe", (3, 2)),
        ("extreme", (3, 2)),
        ("none", (2, 2)),
        ("dgc:0.01", (1, 3)),
    ],
    ids=str,
)
def test_every_use_of_a_buffer_is_in_order_and_before_its_end(
    front_end, staleness, method, cluster
):
    assert not follow_steps(front_end, method, Cluster(*cluster), staleness).faults


def test_the_check_notices_a_missing_wait_and_a_missing_record():
    with mock.patch.object(devices.Gpu, "follow"):
        assert "a race" in str(follow_steps("ddp", "safe", Cluster(3, 2)).faults)
    with mock.patch.object(CheckedGpu, "follow", SimulatedGpu.follow):
        assert "freed while in use" in str(follow_steps("ddp", "safe", Cluster(3, 2)).faults)


def test_under_ddp_every_phase_overlaps_the_backward_pass():
    """DDP's copy of the last gradient ends the pass, so it is the last work before the decoding."""
    cuda = follow_steps("ddp", "safe", Cluster(3, 2))
    queued = [(kind, stream, clock) for kind, stream, clock, _ in cuda.queued]
    collectives = [clock for kind, _, clock in queued if kind == "collectives"][-3 * 4 :]
    nccl = next(id(stream) for kind, stream, _ in queued if kind == "collectives")
    main = id(cuda.main)
    before_the_step = collectives[0][nccl] - 1
    last_free = max(c[main] for _, s, c in queued if s is cuda.main and c[nccl] <= before_the_step)
    # No phase of the first bucket waits for later gradients, and no gradient waits for a phase.
    assert len({clock[main] for clock in collectives[:4]}) == 1
    assert collectives[3][main] < collectives[-1][main] <= last_free


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_while_a_rank_has_joined_horovod_gets_only_host_tensors(dtype):
    """Its zeros are on one device, and Horovod picks NCCL or MPI by each rank's own tensor."""
    with SimulatedGpu() as gpu, Watch(gpu.cuda):
        transport = HorovodLike(Cluster(2, 2), gpu)
        weight = torch.empty(64, dtype=dtype, device=META, requires_grad=True)
        plain = torch.optim.SGD([weight], lr=0.1)
        optimizer = hvd.DistributedOptimizer(plain, [("weight", weight)], process_set=transport)
        on_the_gpu = []
        for present in (4, 4, 3, 3):

            def allreduce(name, tensor, *_, present=present):
                with mock.patch.object(transport, "size", present):
                    return HorovodLike.allreduce(transport, name, tensor)

            transport.allreduce = allreduce
            before = transport.stream.clock[id(transport.stream)]
            weight.sum().backward()
            optimizer.step()
            on_the_gpu.append(transport.stream.clock[id(transport.stream)] - before)
    assert on_the_gpu == [1, 1, 0, 0]
