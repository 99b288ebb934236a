"""A program as one rank's training script, but for the calls that differ by front end."""

import contextlib
import copy

import torch

from programs.model import CLIPPED_NORM, FIRST_LOSS_SCALE, FREEZABLE, OPTIMIZERS, SPIKE, Model
from programs.operations import (
    AddParameter,
    CopyModel,
    Drain,
    Evaluate,
    Flush,
    Freeze,
    GoBack,
    Join,
    NewScaler,
    Resume,
    RollBack,
    Save,
    SetCompression,
    Step,
    on_rank,
)

TIMEOUT_S = 20


class CommonScript:
    """The loop. A subclass adds `wrap`, `compute_gradients`, `broadcast` and `join`."""

    def __init__(self, program, rank, folder):
        self.program = program
        self.rank = rank
        self.folder = folder
        self.compression = program.compression
        self.batch = 0
        self.has_skipped = False
        self.first_scale = FIRST_LOSS_SCALE if program.scales_loss else None
        self.build(spare_is_added=False, frozen=())

    def build(self, *, spare_is_added, frozen):
        program = self.program
        self.model = Model(linear_loss=program.linear_loss, has_spare=program.has(AddParameter))
        self.optimizer = OPTIMIZERS[program.optimizer](self.model.trainable().values())
        if spare_is_added:
            self.model.add_spare(self.optimizer)
        self.replace_scaler(self.first_scale)
        # It has flush(), set_compression(), save_feedback() and load_feedback().
        self.exchange = self.wrap(
            compression=self.compression,
            staleness=program.staleness,
            local_steps=program.local_steps,
            warmup_steps=program.warmup_steps,
            momentum=program.momentum,
            timeout=TIMEOUT_S,
        )
        self.freeze(frozen)

    def run(self):
        """Returns a snapshot after each operation."""
        snapshots = []
        for index, operation in enumerate(self.program.operations):
            try:
                self.perform(operation)
            except Exception as error:
                raise RuntimeError(f"operations[{index}] failed: {operation}") from error
            snapshots.append(self.model.snapshot(self.scaler.get_scale()))
        return snapshots

    def perform(self, operation):
        match operation:
            case Step():
                self.step(operation)
            case Flush():
                self.flush()
            case SetCompression(compression):
                self.compression = compression
                self.exchange.set_compression(compression)
            case Drain():
                self.flush()
                self.exchange.set_compression("none")
                self.step(Step())
                self.flush()
                self.exchange.set_compression(self.compression)
            case AddParameter():
                self.add_parameter()
            case Freeze(names):
                self.freeze(names)
            case Save():
                self.save()
            case Evaluate():
                self.flush()
                with torch.no_grad():
                    self.model.eval()(Step(), 0, 0, 0)
                self.model.train()
            case CopyModel():
                twin = copy.deepcopy(self.model)
                twin(Step(), 0, self.rank, 0).backward()
            case Resume():
                self.resume(operation)
            case RollBack(operations):
                self.roll_back(operations)
            case GoBack():
                self.go_back(operation)
            case NewScaler(scale):
                self.replace_scaler(scale)
            case Join(busy_rank, steps):
                last_batch = self.batch + len(steps)
                self.join(steps if self.rank == busy_rank else (), busy_rank)
                self.batch = last_batch

    def step(self, step):
        def closure():
            self.zero_gradients(step)
            self.compute_gradients(step)

        self.batch += 1
        step = on_rank(step, self.rank)
        self.has_skipped = step.ending == "skip"
        if step.ending == "closure":
            self.optimizer.step(closure)
            return
        closure()
        if step.ending == "step":
            self.update()
            return
        self.synchronize()
        if step.ending not in ("synchronize", "skip"):
            self.scaler.unscale_(self.optimizer)
            self.edit_gradients(step)
        if step.ending != "skip":
            with self.skip_synchronize():
                self.update()

    def edit_gradients(self, step):
        gradients = [weight.grad for weight in self.model.trainable().values()]
        match step.ending:
            case "clip":
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIPPED_NORM)
            case "shrink":
                torch._foreach_div_([gradient.data for gradient in gradients], SPIKE)
            case "zero":
                self.zero_gradients(step)
            case "mend":
                for gradient in gradients:
                    gradient.nan_to_num_(posinf=0.0)

    def replace_scaler(self, scale):
        self.first_scale = scale
        self.scaler = torch.amp.GradScaler(
            "cpu", scale or 1.0, growth_interval=self.program.growth_interval, enabled=bool(scale)
        )

    def go_back(self, go_back):
        parts = [self.model, self.optimizer][:: -1 if go_back.optimizer_first else 1]
        states = copy.deepcopy([part.state_dict() for part in parts])
        for operation in go_back.operations:
            self.perform(operation)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)

    def zero_gradients(self, step):
        if step.zeroed_by:
            getattr(self, step.zeroed_by).zero_grad(set_to_none=step.set_to_none)

    def scaled_loss(self, module, step, pass_index):
        return self.scaler.scale(module(step, self.batch, self.rank, pass_index))

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def flush(self):
        if not self.scaler.is_enabled():
            self.exchange.flush()
        elif self.exchange.flush(step=False):
            self.scaler.scale(torch.ones(()))  # a new scaler has no scale until it is first used
            self.scaler.unscale_(self.optimizer)
            with self.skip_synchronize():
                self.update()

    def add_parameter(self):
        self.model.add_spare(self.optimizer)

    def freeze(self, names):
        self.model.freeze(names)

    def save(self):
        if self.has_skipped:  # or the save would take it for a step that is still to come
            self.optimizer.zero_grad(set_to_none=False)
        self.exchange.save_feedback(self.folder)

    def resume(self, resume):
        self.save()
        weights, optimizer_state, scaler_state = copy.deepcopy(
            [part.state_dict() for part in (self.model, self.optimizer, self.scaler)]
        )
        frozen = [name for name in FREEZABLE if name not in self.model.trainable()]
        self.build(spare_is_added="spare" in self.model.in_use, frozen=frozen)
        # Horovod's broadcast of an empty state counts as one of the optimizer's steps.
        broadcasts = resume.broadcasts and optimizer_state["state"]
        if resume.feedback_first:
            self.exchange.load_feedback(self.folder)
        if self.rank == 0 or not broadcasts:
            self.model.load_state_dict(weights)
            self.optimizer.load_state_dict(optimizer_state)
            self.scaler.load_state_dict(scaler_state)
        if broadcasts:
            self.broadcast(0)
        if not resume.feedback_first:
            self.exchange.load_feedback(self.folder)

    def synchronize(self):
        """Returns once every `.grad` is reduced."""

    def skip_synchronize(self):
        return contextlib.nullcontext()
