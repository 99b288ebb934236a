"""Starts Horovod on several layouts of two hosts' ranks in turn, and records what each did.

scripts/on-hosts.sh --rate none --ranks-per-host 4 \\
  env PYTHONPATH=tests .venv/bin/python tests/allreduce/hierarchy_job.py FILE
"""

import json
import os
import socket
import sys
import time
from pathlib import Path
from unittest import mock

import ranks
import torch
from mpi4py import MPI  # It owns MPI, so Horovod can start again.

import hvd_sparse.torch as hvd
from hvd_sparse import CompressedAllreduce
from hvd_sparse.toolkit.counters import sent_bytes
from hvd_sparse.transport.horovod import transport_of

# By the ranks on each host. Ranks 0 to 3 are on the first.
LAYOUTS = {
    "1+1": [0, 4],
    "2+2": [0, 1, 4, 5],
    "4+4": [0, 1, 2, 3, 4, 5, 6, 7],
    "3+2 in turns": [0, 4, 1, 5, 2],
    "1+3": [0, 4, 5, 6],
}
FLAT = "4+4 as equals"
TRAFFIC_VALUES, TRAFFIC_STEPS = 2**23, 2


def draw(rank, step):
    return torch.randn(50_001, generator=torch.Generator().manual_seed(100 * step + rank))


def invariants(spec):
    op, outputs, exact = CompressedAllreduce(spec, spec, hvd.Sum), [], 0
    for step in range(3):
        outputs.append(op(draw(hvd.rank(), step)))
        exact += sum(draw(rank, step).double() for rank in range(hvd.size()))
    owed = exact - sum(outputs)
    lost = owed - hvd.allreduce(op.unsent(), name="unsent", op=hvd.Sum)
    last = hvd.rank() == hvd.size() - 1
    overflow = op(draw(hvd.rank(), 3) * (torch.inf if last else 1))
    return {
        "digest": ranks.digest(outputs),
        "lost": lost.abs().max().item(),
        "owed": (owed.norm() / exact.norm()).item(),
        "overflow_clears": bool(overflow.isnan().all() and not op.unsent().any()),
    }


def traffic(steps):
    """What this host sends for one exchange, with Horovod's own messages and TCP's headers."""
    op, tensor = CompressedAllreduce("quant:4", "traffic"), draw(hvd.rank(), 0)
    tensor = tensor.repeat(TRAFFIC_VALUES // len(tensor) + 1)[:TRAFFIC_VALUES]
    op(tensor)
    hvd.barrier()
    before = sent_bytes()
    hvd.barrier()  # or else a rank could begin before another has read the counter
    for _ in range(steps):
        op(tensor)
    hvd.barrier()
    return {"host": socket.gethostname(), "link_bytes": (sent_bytes() - before) / steps}


def measure():
    transport = transport_of(hvd.global_process_set)
    found = traffic(TRAFFIC_STEPS)
    assert transport.cpp_transport is not None
    for path in ("native", "portable"):
        with mock.patch.object(transport, "is_native", path == "native"):
            found[path] = {spec: invariants(spec) for spec in ("quant:4", "topk:0.1")}
    return found


def on_ranks(members, work):
    """Returns the members' results on rank 0. The other ranks sleep meanwhile."""
    everyone, found = MPI.COMM_WORLD, None
    comm = everyone.Create(everyone.group.Incl(members))
    if comm != MPI.COMM_NULL:
        hvd.init(comm)
        found = work()
        hvd.barrier()
        hvd.shutdown()
        found = comm.gather(found)
        if comm.rank == 0:
            for rank in set(range(everyone.size)) - set(members):
                everyone.send(None, rank)
    else:
        while not everyone.iprobe(0):
            time.sleep(0.05)
        everyone.recv(source=0)
    return found


def main():
    torch.set_num_threads(1)
    results = {name: on_ranks(members, measure) for name, members in LAYOUTS.items()}
    os.environ["HVD_SPARSE_HIERARCHY"] = "0"
    results[FLAT] = on_ranks(LAYOUTS["4+4"], lambda: traffic(1))
    if MPI.COMM_WORLD.rank == 0:
        Path(sys.argv[1]).write_text(json.dumps(results))
        for name, found in results.items():
            sent, least = found[0]["link_bytes"], results["1+1"][0]["link_bytes"]
            print(f"{name}: the first host sends {sent / 1e6:.3f} MB, {sent / least:.3f} times 1+1")


if __name__ == "__main__":
    main()
