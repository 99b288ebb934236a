"""Trains a small language model, and survives the loss of a node in either of two ways.

Either way, first `export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1`, or torchrun's restarts can hang.

With restarts, the job goes back to its last checkpoint. Run `hvd-sparse store 10.0.0.9:29400` on a
host that does not train, and then on each node:

    torchrun --nnodes 1:4 --nproc-per-node 8 --max-restarts 100 --rdzv-backend c10d \\
        --rdzv-endpoint 10.0.0.9:29400 examples/fault_tolerant.py book.txt --checkpoints runs/book

With torchft, the other nodes simply go on. Run `torchft_lighthouse --bind 10.0.0.9:29510
--min_replicas 1` on that host, and then on each node:

    torchrun --standalone --nproc-per-node 8 --max-restarts 100 examples/fault_tolerant.py \\
        book.txt --checkpoints runs/book --local-steps 4 --lighthouse 10.0.0.9:29510
"""

import argparse
import os
import socket
import zlib
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hvd_sparse.ddp

CONTEXT, BATCH_SIZE = 8, 64

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="any text file")
parser.add_argument("--checkpoints", type=Path, required=True, help="a folder that all nodes share")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--save-every", type=int, default=100)
parser.add_argument("--local-steps", type=int, default=1)
parser.add_argument("--lighthouse", metavar="HOST:PORT", help="go on without a restart")
parser.add_argument("--fsdp", action="store_true", help="shard the model within each node")
args = parser.parse_args()
if not args.text.is_file() or args.text.stat().st_size <= CONTEXT:
    parser.error(f"{args.text} must be a file of more than {CONTEXT} bytes")
passages = torch.tensor(list(args.text.read_bytes())).unfold(0, CONTEXT + 1, 1)

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
# A node that is lost while the ranks connect holds the others up for this long.
dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(minutes=5))

model = nn.Sequential(
    nn.Embedding(256, 32),
    nn.Flatten(),
    nn.Linear(32 * CONTEXT, 256),
    nn.GELU(),
    nn.Linear(256, 256),
).to(device)
group = None
if args.fsdp:
    node_size = int(os.environ["LOCAL_WORLD_SIZE"])
    shape = (dist.get_world_size() // node_size, node_size)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("across", "within"))
    fully_shard(model, mesh=mesh["within"])
    group = None if args.lighthouse else mesh.get_group("across")
else:
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

# This dict goes into every checkpoint, and to every node that joins.
state = {"step": 0, "scheduler": scheduler}
exchange = hvd_sparse.ddp.compress(
    model,
    optimizer,
    "balanced",
    local_steps=args.local_steps,
    group=group,
    state=state,
    lighthouse=args.lighthouse,
)
if exchange.load_checkpoint(args.checkpoints) and dist.get_rank() == 0:
    print(f"resuming after step {state['step']} on {dist.get_world_size()} ranks", flush=True)

while state["step"] < args.steps:
    # With a lighthouse, every node has a rank 0, so the host's name keeps their batches apart.
    seed = zlib.crc32(f"{socket.gethostname()} {dist.get_rank()} {state['step']}".encode())
    generator = torch.Generator().manual_seed(seed)
    batch = passages[torch.randint(len(passages), (BATCH_SIZE,), generator=generator)].to(device)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])
    loss.backward()
    optimizer.step()
    scheduler.step()
    state["step"] += 1

    if state["step"] % args.save_every == 0 or state["step"] == args.steps:
        exchange.save_checkpoint(args.checkpoints, state["step"], keep=2)
        if dist.get_rank() == 0:
            print(f"step {state['step']}: loss {loss.item():.4f}", flush=True)

dist.destroy_process_group()
