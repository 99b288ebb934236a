"""One rank of a job that trains on a GPU through the DDP front end. See prove.py.

    python training_cases.py DEVICE STORE RANK RANKS BACKEND

NCCL refuses two ranks on one GPU. So there a lone rank takes NCCL, and goes through every phase,
and two take Gloo. With a GPU each, two take NCCL as well.
"""

import contextlib
import sys
import traceback
import warnings
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from device_job import CPU, bits, draw, forbidding_waits, watching_launches
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hvd_sparse.ddp
from hvd_sparse.bench.simulated_gpu import SimulatedGpu
from hvd_sparse.codecs.parse import PRESETS
from hvd_sparse.transport import c10d
from hvd_sparse.transport.base import Transport

WARMUP_STEPS = 2
OVERFLOW_STEP = 3


def start(device, store, rank=0, ranks=1, backend="nccl"):
    torch.set_num_threads(1)
    np.seterr(all="ignore")  # for the interpreter
    warnings.filterwarnings("error", message=".*(hvd_sparse|step\\(\\)|residual)")
    Transport.rehearses = ranks == 1
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        backend = "gloo"
    dist.init_process_group(
        backend, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks
    )


@contextlib.contextmanager
def as_a_gpu(device):
    """In a rehearsal, the host takes the device's path, and a lone rank's Gloo that of NCCL."""
    if device.type == "cuda":
        yield
        return

    def connect(*arguments, real=c10d.connect):
        transport = real(*arguments)
        transport.has_nccl = transport.size == 1
        return transport

    with SimulatedGpu(device), mock.patch.object(c10d, "connect", connect):
        yield


def make_gpt2(device, **sizes):
    from transformers import GPT2Config, GPT2LMHeadModel  # late, since it takes seconds

    torch.manual_seed(0)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0, use_cache=False)
    return GPT2LMHeadModel(config).to(device)


def make_tiny_gpt2(device):
    """The interpreter takes a tenth of a second for each tensor and phase."""
    width, layers = (128, 2) if device.type == "cuda" else (64, 0)
    return make_gpt2(device, n_embd=width, n_layer=layers, n_head=2, n_positions=32, vocab_size=64)


def assert_alike(tensors, host_group):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, [bits(tensor.detach()) for tensor in tensors], host_group)
    assert all(theirs == everyones[0] for theirs in everyones)


def train_with_loss_scaling(device, preset, host_group):
    model = DistributedDataParallel(make_tiny_gpt2(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    exchange = hvd_sparse.ddp.compress(model, optimizer, preset, warmup_steps=WARMUP_STEPS)
    scaler = torch.amp.GradScaler(device.type, init_scale=256.0)
    tokens = (torch.arange(64, device=device).view(2, 32) + dist.get_rank()) % 64
    losses = []
    with watching_launches(device) as launched:
        for step in range(40 if device.type == "cuda" else 6):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = model(tokens, labels=tokens).loss
            overflows = step == OVERFLOW_STEP and dist.get_rank() == 0
            scaled = scaler.scale(loss * (float("inf") if overflows else 1))
            with mock.patch.object(scaler, "get_scale", side_effect=AssertionError("a wait")):
                scaled.backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
            assert scaler.get_scale() == (256.0 if step < OVERFLOW_STEP else 128.0)
    assert launched or preset == "none"
    assert losses[OVERFLOW_STEP + 1] == losses[OVERFLOW_STEP]
    assert losses[-1] < losses[OVERFLOW_STEP] * (0.5 if device.type == "cuda" else 1)
    assert_alike(model.parameters(), host_group)
    stats = exchange.stats()
    assert stats.bytes_sent < stats.dense_bytes or preset == "none" or dist.get_world_size() == 1


class Given(nn.Module):
    """Its gradients are its inputs, so they are the same on every device."""

    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, *gradients):
        pairs = zip(self.weights, gradients, strict=True)
        return sum((weight * gradient).sum() for weight, gradient in pairs)


def reduce_given(device, spec, shapes, group=None, **options):
    """Each step's reduced gradients, and the model, which keeps the exchange alive."""
    model = DistributedDataParallel(Given(shapes).to(device), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    hvd_sparse.ddp.compress(model, optimizer, spec, warmup_steps=1, **options)
    reduced = []
    for step in range(4):
        optimizer.zero_grad()
        seed = 100 * step + 10 * dist.get_rank()
        loss = model(*(draw(shape, seed + i).to(device) for i, shape in enumerate(shapes)))
        # At first DDP itself waits. Our one wait is for an event, which torch does not report.
        with forbidding_waits(device) if step > 1 else contextlib.nullcontext():
            loss.backward()
        reduced.append([bits(weight.grad) for weight in model.parameters()])
        optimizer.step()
    return reduced, model


def confine_bad_batches(device, preset):
    """A clipped spike, a dropped one and a mended inf must each leave the next step as usual."""
    model = DistributedDataParallel(Given([(65, 64), (70, 130)]).to(device))
    optimizer = torch.optim.SGD(weights := list(model.parameters()), lr=0.1)
    hvd_sparse.ddp.compress(model, optimizer, preset, warmup_steps=0)
    for step in range(8 if device.type == "cuda" else 6):
        inputs = [draw(w.shape, 10 * step + dist.get_rank()).to(device) for w in weights]
        inputs[0][3, 5] = float("inf") if step == 3 else 1
        optimizer.zero_grad()
        (model(*inputs) * (1e6 if step in (1, 6) else 1)).backward()
        assert sum(int((~weight.grad.isfinite()).sum()) for weight in weights) == (step == 3)
        nn.utils.clip_grad_value_(weights, 1e8)
        norm = nn.utils.clip_grad_norm_(weights, 5000.0)
        assert (norm > 1e5) == (step in (1, 3, 6)), (preset, step, norm)
        if step == 6:
            optimizer.zero_grad()
        with forbidding_waits(device) if step else contextlib.nullcontext():
            optimizer.step()


def main(device, store, rank, ranks, backend):
    start(device, store, rank, ranks, backend)
    host_group = dist.new_group(backend="gloo")
    # On a GPU, several buckets.
    shapes = [(1500, 1001)] * 3 * (device.type == "cuda") + [(65, 64), (7,)]
    failures = []

    @contextlib.contextmanager
    def going_on():
        """A GPU may be hard to come by, so one run should show every failure."""
        try:
            yield
        except Exception:
            failures.append(traceback.print_exc())

    for spec in ("safe", "balanced", "topk:0.01,bits=4"):
        expected, _ = reduce_given(CPU, spec, shapes, host_group)
        with going_on(), as_a_gpu(device):
            assert reduce_given(device, spec, shapes)[0] == expected, spec
    with as_a_gpu(device):
        for preset in ("none", *PRESETS):
            with going_on():
                train_with_loss_scaling(device, preset, host_group)
        for preset in PRESETS if device.type == "cuda" else ["safe"]:
            with going_on():
                confine_bad_batches(device, preset)
        sys.modules[__name__].left_in_flight = reduce_given(device, "safe", shapes, staleness=1)
    assert not failures
    print("passed training", flush=True)


if __name__ == "__main__":
    main(torch.device(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:5]), sys.argv[5])
