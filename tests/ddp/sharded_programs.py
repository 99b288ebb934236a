"""Seeded training programs for FSDP2, and what must hold when they run under `compress`.

The oracle is the same program under FSDP's own hybrid sharding, on two nodes of two ranks.
"""

import copy
import functools
import random
from dataclasses import dataclass, field

import ranks
import torch
from front_ends import noise
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from hvd_sparse.ddp import compress

WIDTH = 256  # each matrix's shard then fills a small bucket, which can leave early
EXPERTS = 3
STEPS = 5
SWITCHES = ("set_requires_gradient_sync", "set_requires_all_reduce")


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within"))


def across():
    return mesh().get_group("across")


@dataclass
class Forward:
    """One call of the model."""

    data: int  # the seed of its inputs
    expert: int = 0
    is_reentrant: bool | None = None  # None is no activation checkpoint
    repeats: int = 1  # the calls of the middle block


@dataclass
class Backward:
    """One backward pass, through all of its forward passes."""

    forwards: list[Forward]
    switch_off: str | None = None  # one of SWITCHES


@dataclass
class Step:
    """The passes up to an optimizer's step, and what the script does around that."""

    passes: list[Backward]
    sets_to_none: bool = True
    evaluates: bool = False
    clips: bool = False
    resumes: bool = False  # afterwards, from a save, in a new job


@dataclass
class Program:
    """A script, with the options of its lossy run."""

    steps: list[Step]
    fsdp: dict = field(default_factory=dict)
    preset: str = "safe"
    staleness: int = 0


class HeldByFsdp:
    """The units whose gradients stock FSDP may still hold. No save has those."""

    def __init__(self):
        self.unscattered = set()
        self.repeated = set()  # FSDP leaves a second reentrant checkpoint's to the next pass
        self.deferred = set()  # until a pass reduces that unit again

    def follow(self, one):
        units = {"blocks", *(call.expert for call in one.forwards)}
        self.unscattered |= units
        if one.switch_off == "set_requires_gradient_sync":
            return
        if one.switch_off:
            self.deferred |= self.unscattered | self.repeated
        else:
            self.deferred -= self.unscattered
        is_repeated = sum(call.repeats for call in one.forwards) > 1
        is_reentrant = any(call.is_reentrant for call in one.forwards)
        self.unscattered, self.repeated = set(), units if is_repeated and is_reentrant else set()


def generate(seed):
    draw = random.Random(seed)

    def forward():
        is_reentrant = draw.choice([None, None, False, True])
        repeats = draw.choice([1, 1, 2])
        return Forward(draw.randrange(10**6), draw.randrange(EXPERTS), is_reentrant, repeats)

    def backward(switches):
        return Backward([forward() for _ in range(draw.choice([1, 1, 2]))], draw.choice(switches))

    steps, held = [], HeldByFsdp()
    for _ in range(STEPS - 1):
        passes = [backward([None, *SWITCHES]) for _ in range(draw.choice([0, 1, 1, 2]))]
        passes.append(backward([*[None] * 8, *SWITCHES]))  # at times a step cuts it short
        for one in passes:
            held.follow(one)
        sets_to_none, evaluates, clips, resumes = (draw.random() < p for p in (0.8, 0.2, 0.4, 0.6))
        # No save has the zeros that an unused parameter's `.grad` would keep.
        sets_to_none |= bool(steps) and steps[-1].resumes
        resumes &= not (held.unscattered or held.repeated or held.deferred)
        steps.append(Step(passes, sets_to_none, evaluates, clips, resumes))
    steps.append(Step([through_all_experts()]))
    fsdp = {"reshard_after_forward": draw.random() < 0.7}
    preset = draw.choice(["safe", "balanced", "extreme"])
    return Program(steps, fsdp, preset, staleness=int(draw.random() < 0.3))


def through_all_experts():
    return Backward([Forward(0, expert) for expert in range(EXPERTS)])


class Mixture(nn.Module):
    """Three blocks and one of several experts. One shard is empty, and two are uneven."""

    def __init__(self):
        super().__init__()

        def block(*widths):
            return nn.Sequential(*map(nn.Linear, widths, widths[1:]), nn.Tanh())

        self.gain = nn.Parameter(torch.ones(1, WIDTH))
        self.first = block(WIDTH, 131, WIDTH)
        self.experts = nn.ModuleList(block(WIDTH, WIDTH) for _ in range(EXPERTS))
        self.middle = block(WIDTH, WIDTH)
        self.last = block(WIDTH, WIDTH)

    def forward(self, values, expert, is_reentrant, repeats):
        values = values * self.gain
        for block in (self.first, self.experts[expert], *[self.middle] * repeats, self.last):
            if is_reentrant is None:
                values = block(values)
            else:
                values = checkpoint(block, values, use_reentrant=is_reentrant)
        return values + 0


class Run:
    """A job that trains a `Mixture`. With `compression=None` it is stock hybrid sharding."""

    def __init__(self, compression, fsdp=None, seed=0, device="cpu", **options):
        torch.manual_seed(seed)
        with torch.device(device):
            model = self.model = Mixture()
        own_mesh = mesh() if compression is None else mesh()["within"]
        for part in (model.first, *model.experts, model.middle, model.last, model):
            fully_shard(part, mesh=own_mesh, **(fsdp or {}))
        self.weights = dict(model.named_parameters())
        self.optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.1)
        self.exchange = compression and compress(
            model,
            self.optimizer,
            compression,
            warmup_steps=0,
            timeout=60,
            group=across(),
            **options,
        )

    def loss(self, call):
        inputs = noise((4, WIDTH), call.data)
        outputs = self.model(inputs, call.expert, call.is_reentrant, call.repeats)
        return (outputs - inputs.roll(1, 1)).square().sum(1).mean()

    def backward(self, one):
        self.model.set_requires_gradient_sync(True)
        if one.switch_off:
            getattr(self.model, one.switch_off)(False)
        sum(map(self.loss, one.forwards)).backward()

    def step(self, step, *, may_clip=True):
        """Returns the gradients, before any clipping."""
        self.optimizer.zero_grad(step.sets_to_none)
        if step.evaluates:
            with torch.no_grad():
                self.loss(Forward(1))
        for one in step.passes:
            self.backward(one)
        gradients = self.gradients()
        if step.clips and may_clip:
            nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.optimizer.step()
        return gradients

    def gradients(self):
        found = {name: weight.grad for name, weight in self.weights.items()}
        return {name: grad.to_local().clone() for name, grad in found.items() if grad is not None}

    def shards(self):
        return {name: weight.detach().to_local().clone() for name, weight in self.weights.items()}

    def set_shards(self, shards):
        for name, weight in self.weights.items():
            weight.detach().to_local().copy_(shards[name])


def train(program, compression, folder=None, **options):
    """Returns the weights before each step and after the last, and each step's gradients.

    It saves and resumes only if it has a folder.
    """
    run = Run(compression, program.fsdp, **options)
    weights, gradients = [run.shards()], []
    for step in program.steps:
        gradients.append(run.step(step))
        weights.append(run.shards())
        if step.resumes and folder:
            run.exchange.save_feedback(folder)
            saved, run = run, Run(compression, program.fsdp, seed=1, **options)
            run.model.load_state_dict(saved.model.state_dict())
            run.optimizer.load_state_dict(copy.deepcopy(saved.optimizer.state_dict()))
            run.exchange.load_feedback(folder)
    return weights, gradients


def delivered(program, weights):
    """The gradients of a lossy run at the given weights, and then all that it had left unsent."""
    run = Run(program.preset, program.fsdp, staleness=program.staleness, momentum="keep")
    for step, shards in zip(program.steps, weights, strict=False):
        run.set_shards(shards)
        yield run.step(step, may_clip=False)
    run.exchange.set_compression("none")
    run.optimizer.zero_grad()
    (0 * sum(map(run.loss, through_all_experts().forwards))).backward()
    yield run.gradients()
    run.optimizer.step()
    if run.exchange.flush(step=False):
        yield run.gradients()


def total(gradients):
    sums = {}
    for step in gradients:
        sums |= {name: sums.get(name, 0) + gradient for name, gradient in step.items()}
    return sums


def check(program, folder):
    close = functools.partial(torch.testing.assert_close, msg=lambda text: f"{text}\n{program}")
    weights, gradients = stock = train(program, None)
    close(train(program, "none", folder), stock, rtol=1e-4, atol=1e-4)

    lossy = train(program, program.preset, staleness=program.staleness)
    ranks.assert_identical([shard for step in lossy[0] for shard in step.values()], across())
    resumed = train(program, program.preset, folder, staleness=program.staleness)
    close(resumed, lossy, rtol=0, atol=0)
    if not program.staleness:
        assert list(map(set, lossy[1])) == list(map(set, gradients)), program
    close(total(delivered(program, weights)), total(gradients), rtol=1e-4, atol=1e-3)
