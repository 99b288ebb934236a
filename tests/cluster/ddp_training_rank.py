"""A resumable DDP script: ddp_training_rank.py FOLDER.

Its first two starts train until they are asked to stop. The third takes three more steps, and then
repeats the whole run without interruption, to compare.
"""

import json
import os
import sys
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hvd_sparse.ddp


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.step = 0
        layers = torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 64)
        self.model = DistributedDataParallel(torch.nn.Sequential(*layers))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.5)
        self.exchange = hvd_sparse.ddp.compress(self.model, self.optimizer, compression="quant:4")

    def advance(self):
        seed = self.step * dist.get_world_size() + dist.get_rank()
        inputs = torch.randn(32, 64, generator=torch.Generator().manual_seed(seed))
        self.optimizer.zero_grad()
        (self.model(inputs) - inputs).square().mean().backward()
        self.optimizer.step()
        self.step += 1

    def digest_after(self, steps):
        while self.step < steps:
            self.advance()
        weights = torch.nn.utils.parameters_to_vector(self.model.parameters())
        return zlib.crc32(weights.detach().numpy().tobytes())


def train_until_asked(training, folder, start):
    first_step = training.step
    while True:
        training.advance()
        if hvd_sparse.ddp.should_stop():
            break
        if training.step > first_step + 1:
            (folder / f"training.{start}").touch()
            time.sleep(0.2)
    training.exchange.save_feedback(folder / "feedback")
    if dist.get_rank() == 0:
        state = [training.step, training.model.state_dict(), training.optimizer.state_dict()]
        torch.save(state, folder / "state.pt")
    (folder / f"stop.{start}.{dist.get_rank()}").write_text(str(training.step))


def load(training, folder):
    training.step, weights, state = torch.load(folder / "state.pt")
    training.model.load_state_dict(weights)
    training.optimizer.load_state_dict(state)
    training.exchange.load_feedback(folder / "feedback")


def finish(training, folder):
    resumed_at = training.step
    report = {
        "resumed_at": resumed_at,
        "digest": training.digest_after(resumed_at + 3),
        "steady_digest": Training().digest_after(resumed_at + 3),
    }
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    training = Training()
    if start := int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        load(training, folder)
    if start < 2:
        train_until_asked(training, folder, start)
    else:
        finish(training, folder)
    dist.destroy_process_group()
