"""The harness for ranks in one process, over the local transport. launch.py starts real ones.

`hosts` has a letter for each rank, which names its host: "aab" is three ranks on two hosts.
`on_ranks` gives each rank a thread, and `Ranks` drives the bare op of all ranks from one thread.
"""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

import hvd_sparse.torch as hvd
from hvd_sparse import CompressedAllreduce, _native
from hvd_sparse.allreduce import cpp_schedule
from hvd_sparse.transport.local import make_local_transports

torch.set_num_threads(1)  # on a busy machine, threads that wait for each other take far longer

ISAS = [isa.name for isa in _native.Isa if _native.cpu_supports(isa)]
ENGINES = [*ISAS, "portable"]


def in_threads(work, each_rank):
    """Returns what `work` gives for each item. The calls run at once, each on a thread."""
    with ThreadPoolExecutor(len(each_rank)) as pool:
        return list(pool.map(work, each_rank))


def on_ranks(work, hosts="aa", native=True):
    """Returns what `work(transport)` gives on each rank. Pass the transport as `process_set=`."""
    return in_threads(work, make_local_transports(hosts, native=native))


class Ranks:
    """`hosts` is a count of ranks, or a letter for each rank's host. Engines go round the ranks."""

    def __init__(self, spec, hosts, engines=ISAS[-1:], op=hvd.Sum, name="x"):
        self.transports = make_local_transports("a" * hosts if isinstance(hosts, int) else hosts)
        self.engines = [engines[rank % len(engines)] for rank in range(len(self.transports))]
        if "portable" in self.engines:
            # In one process, the two paths have separate transports.
            assert set(self.engines) == {"portable"}
            for transport in self.transports:
                transport.is_native = False
        self.ops = [
            CompressedAllreduce(spec, name, op, transport, timeout=20)
            for transport in self.transports
        ]

    def _on(self, rank):
        def chosen_isa():
            return _native.Isa[self.engines[rank]]

        return mock.patch.object(cpp_schedule, "chosen_isa", chosen_isa)

    def __call__(self, inputs):
        handles, outputs = [], []
        for rank, tensor in enumerate(inputs):
            with self._on(rank):
                handles.append(self.ops[rank].start(tensor))
        for rank, handle in enumerate(handles):
            with self._on(rank):
                outputs.append(handle.wait())
        return outputs

    def unsent(self):
        return [op.unsent() for op in self.ops]
