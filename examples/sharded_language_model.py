"""Trains a byte-level transformer between sites: FSDP2 within each node, local steps between them.

On each node:

    torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint FIRST_NODE \\
        examples/sharded_language_model.py book.txt --checkpoints runs/book

The same command resumes from the last checkpoint, also on other numbers of nodes and ranks.
"""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import hvd_sparse.ddp

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="any text file")
parser.add_argument("--checkpoints", type=Path, required=True, help="a folder that all ranks share")
parser.add_argument("--compression", default="balanced")
parser.add_argument("--local-steps", type=int, default=4)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--save-every", type=int, default=100)
parser.add_argument("--batch-size", type=int, default=8, help="on each rank")
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--lr", type=float, default=3e-3)
args = parser.parse_args()
if not args.text.is_file() or args.text.stat().st_size <= args.context:
    parser.error(f"{args.text} must be a file of more than {args.context} bytes")
text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8)


class Block(nn.Module):
    """Causal attention, and then a feed-forward layer."""

    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden):
        heads = self.attend(hidden).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed(hidden)


class LanguageModel(nn.Module):
    """It predicts the next byte, and recomputes its blocks' activations to save memory."""

    def __init__(self, width, context):
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return self.head(hidden).float()


def batch_of(step):
    """It depends on the step and the rank alone, so a resumed run sees the same one."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    starts = torch.randint(len(text) - args.context, (args.batch_size, 1), generator=generator)
    return text[starts + torch.arange(args.context + 1)].to(device, torch.long)


def lr_factor(step):
    return min((step + 1) / (0.05 * args.steps), (1 + math.cos(math.pi * step / args.steps)) / 2)


device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
node_size = int(os.environ["LOCAL_WORLD_SIZE"])
shape = (dist.get_world_size() // node_size, node_size)
mesh = init_device_mesh(device.type, shape, mesh_dim_names=("across", "within"))

with torch.device("meta"):  # so that no rank ever holds the whole model
    model = LanguageModel(args.width, args.context)
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh["within"], mp_policy=policy)
model.to_empty(device=device)
# The first forward pass gives every node the first one's weights.
torch.manual_seed(dist.get_rank())
for module in model.modules():
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()

optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, betas=(0.9, 0.99))
exchange = hvd_sparse.ddp.compress(
    model, optimizer, args.compression, local_steps=args.local_steps, group=mesh.get_group("across")
)

for step in range(exchange.load_checkpoint(args.checkpoints), args.steps):
    for group in optimizer.param_groups:
        group["lr"] = args.lr * lr_factor(step)
    optimizer.zero_grad()
    batch = batch_of(step)
    loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

    if (step + 1) % args.save_every == 0 or step + 1 == args.steps:
        exchange.save_checkpoint(args.checkpoints, step + 1)  # It first syncs the nodes.
        dist.all_reduce(total := loss.detach())
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {total / dist.get_world_size():.4f}", flush=True)

dist.destroy_process_group()
