"""What a program should give with no compression, worked out in one process by plain torch."""

from dataclasses import replace

import torch

from programs.model import CLIPPED_NORM, FIRST_LOSS_SCALE, OPTIMIZERS, Model
from programs.operations import (
    RANKS,
    AddParameter,
    Drain,
    Evaluate,
    Flush,
    Freeze,
    Join,
    Step,
    on_rank,
)


class Reference:
    """One model that gets the mean of all ranks' gradients, at once or a step late."""

    def __init__(self, program, front_end):
        self.program = program
        self.divisor = RANKS
        self.front_end = front_end
        self.model = Model(linear_loss=program.linear_loss, has_spare=program.has(AddParameter))
        self.optimizer = OPTIMIZERS[program.optimizer](self.model.trainable().values())
        self.loss_scale = FIRST_LOSS_SCALE if program.scales_loss else 1.0
        self.batch = 0
        self.steps_taken = 0
        self.delayed = {}

    def run(self):
        """Returns a snapshot after each operation."""
        snapshots = []
        for operation in self.program.operations:
            self.perform(operation)
            snapshots.append(self.model.snapshot(self.loss_scale))
        return snapshots

    def perform(self, operation):
        """A resume, a roll-back and a change between lossless methods must change nothing."""
        match operation:
            case Step():
                self.step(operation, range(RANKS))
            case Flush() if self.delayed:
                self.apply(self.take_delayed())
            case Drain():
                for part in (Flush(), Step(), Flush()):
                    self.perform(part)
            case AddParameter():
                self.model.add_spare(self.optimizer)
            case Freeze(names):
                self.model.freeze(names)
            case Join(busy_rank, steps):
                for step in steps:
                    self.step(step, [busy_rank])
                if self.front_end.broadcast_creates_state and not self.optimizer.state:
                    self.create_state()

    def step(self, step, ranks):
        fresh = self.mean_gradients(step, ranks)
        gradients = self.take_delayed()
        is_warm = self.steps_taken >= self.program.warmup_steps
        if self.program.staleness and is_warm and len(ranks) == RANKS:
            self.delayed = fresh
        else:
            gradients |= {name: value + gradients.get(name, 0) for name, value in fresh.items()}
        if step.ending == "skip":
            self.delayed = {}
        else:
            self.apply(gradients, clips=step.ending == "clip")

    def mean_gradients(self, step, ranks):
        """A rank that has joined counts as zeros."""
        self.batch += 1
        self.model.zero_grad()
        for rank in ranks:
            for pass_index in range(step.passes):
                (self.model(step, self.batch, rank, pass_index) / self.divisor).backward()
        gets_zeros = self.front_end.unused_get_zeros or not step.set_to_none
        return {
            name: torch.zeros_like(weight) if weight.grad is None else weight.grad
            for name, weight in self.model.trainable().items()
            if weight.grad is not None or gets_zeros
        }

    def take_delayed(self):
        trainable = self.model.trainable()
        taken = {name: gradient for name, gradient in self.delayed.items() if name in trainable}
        self.delayed = {}
        return taken

    def apply(self, gradients, *, clips=False):
        if not all(gradient.isfinite().all() for gradient in gradients.values()):
            self.loss_scale /= 2
            self.delayed = {}  # it left at the scale that was too large
            return
        for name, weight in self.model.named_parameters():
            weight.grad = gradients.get(name)
        if clips:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIPPED_NORM)
        self.optimizer.step()
        self.steps_taken += 1

    def create_state(self):
        """Steps on zeros, and keeps the weights."""
        weights = {name: weight.clone() for name, weight in self.model.state_dict().items()}
        self.model.zero_grad()
        for weight in self.model.trainable().values():
            weight.grad = torch.zeros_like(weight)
        self.optimizer.step()
        self.model.load_state_dict(weights)


class LocalReference:
    """A model for each rank. After the warm-up each steps alone, and their weights are averaged."""

    def __init__(self, program, front_end):
        self.program = program
        self.nodes = [Reference(replace(program, staleness=0), front_end) for _ in range(RANKS)]
        self.local_steps = 0

    def run(self):
        """Returns each rank's snapshots."""
        snapshots = []
        for operation in self.program.operations:
            self.perform(operation)
            snapshots.append([node.model.snapshot(node.loss_scale) for node in self.nodes])
        return list(zip(*snapshots, strict=True))

    def perform(self, operation):
        match operation:
            case Step() if self.nodes[0].steps_taken >= self.program.warmup_steps:
                for rank, node in enumerate(self.nodes):
                    node.divisor = 1
                    node.step(on_rank(operation, rank), [rank])
                self.local_steps += 1  # even if it was skipped
                if self.local_steps == self.program.local_steps:
                    self.average()
            case Flush() | Evaluate():
                self.average()
            case Drain():
                for part in (Flush(), Step(), Flush()):
                    self.perform(part)
            case _:
                for node in self.nodes:
                    node.perform(operation)

    def average(self):
        self.local_steps = 0
        states = [node.model.state_dict() for node in self.nodes]
        mean = {name: sum(state[name] for state in states) / RANKS for name in states[0]}
        for node in self.nodes:
            node.model.load_state_dict(mean)
            for state in node.optimizer.state.values():
                state.pop("master", None)
