"""One rank on a high-latency link: long_link_job.py FILE. Rank 0 writes what they found."""

import json
import sys
from pathlib import Path

import ranks
import saves
import torch
from torch import nn

import hvd_sparse.torch as hvd

hvd.init()
torch.manual_seed(hvd.rank())
model = nn.Linear(64, 64)
hvd.broadcast_parameters(model.state_dict(), 0)
plain = torch.optim.SGD(model.parameters(), lr=0.1)
optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), "safe")
for step in range(4):
    if step == 1:
        handle_before = hvd.allreduce_async(torch.ones(1), name="before")
        hvd.synchronize(handle_before)
    optimizer.zero_grad()
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
handle_after = hvd.allreduce_async(torch.ones(1), name="after")
hvd.synchronize(handle_after)
ranks.assert_identical(model.parameters())

found = {
    "collectives": optimizer.stats().collectives / 4,
    "through_horovod": handle_after - handle_before - 1,
}
optimizer.save_feedback(folder := Path(sys.argv[1]).with_name("feedback"))
if hvd.rank() == 0:
    found["link"] = saves.read_index(folder)["settings"].get("link")
    Path(sys.argv[1]).write_text(json.dumps(found))
