"""What the native op keeps between steps."""

import gc
import math

import psutil
import torch

from hvd_sparse import parse_spec
from hvd_sparse.allreduce.chunked import ChunkedBucket
from hvd_sparse.allreduce.route import as_equals
from hvd_sparse.allreduce.splits import Entry
from hvd_sparse.transport.local import make_local_transports
from hvd_sparse.transport.work import Waiter

RANKS, VALUES = 4, 2**21


def test_a_bucket_holds_its_residuals_and_one_payload_on_pages_of_their_own():
    transports, gradient = make_local_transports("a" * RANKS), torch.randn(VALUES)
    entries = [Entry("x", VALUES, parse_spec("quant:4"))]
    exchanges = [
        ChunkedBucket(transport, "x", entries, as_equals(RANKS), gradient.device)
        for transport in transports
    ]
    for step in range(2):
        for rank in range(RANKS):
            exchanges[rank].start([gradient], step)
        for rank, transport in enumerate(transports):
            Waiter(transport, math.inf, step).wait(exchanges[rank].work, exchanges[rank].names)
    gc.collect()
    held = psutil.Process().memory_info().rss
    exchanges.clear()
    returned = (held - psutil.Process().memory_info().rss) / (RANKS * VALUES)
    # 4 bytes of residual and 0.53 of payload, and a quarter of each for the rank's own shard.
    assert 5.5 < returned < 5.9
