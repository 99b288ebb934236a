"""A resumable training script: training_rank.py FOLDER STEPS [INTERRUPTIONS].

A start that is to be interrupted trains until it is. The last takes STEPS more steps, and then
repeats the whole run without interruption, to compare.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

import ranks
import torch

import hvd_sparse.torch as hvd


class Training:
    """A small model with its optimizer, which can be saved and resumed."""

    def __init__(self):
        torch.manual_seed(0)
        self.step = 0
        self.model = torch.nn.Sequential(
            torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 64)
        )
        self.optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.5),
            named_parameters=self.model.named_parameters(),
            compression="quant:4",
        )

    def loss(self, seed):
        inputs = torch.randn(32, 64, generator=torch.Generator().manual_seed(seed))
        return (self.model(inputs) - inputs).square().mean()

    def advance(self):
        self.optimizer.zero_grad()
        self.loss(1 + self.step * hvd.size() + hvd.rank()).backward()
        self.optimizer.step()
        self.step += 1

    def save(self, folder):
        self.optimizer.save_feedback(folder / "feedback")
        if hvd.rank() == 0:
            state = [self.step, self.model.state_dict(), self.optimizer.state_dict()]
            torch.save(state, folder / "state.pt")

    def load(self, folder):
        self.step, weights, state = torch.load(folder / "state.pt")
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)
        self.optimizer.load_feedback(folder / "feedback")


def main(folder, steps, interruptions=0):
    hvd.init()
    start = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    training = Training()
    first_loss = training.loss(0).item()
    if (folder / "state.pt").exists():
        training.load(folder)
    resumed_at = training.step
    while start < interruptions or training.step < resumed_at + steps:
        training.advance()
        if hvd.should_stop():
            training.save(folder)
            (folder / f"stop.{start}.{hvd.rank()}").write_text(str(training.step))
            return
        if start < interruptions and training.step > resumed_at + 1:
            (folder / f"training.{start}").touch()
            time.sleep(0.2)
    ranks.assert_identical(training.model.parameters())
    report = {
        "resumed_at": resumed_at,
        "losses": [first_loss, training.loss(0).item()],
        "digest": ranks.digest(training.model.parameters()),
    }
    if library := re.search(r"/.*/libmpi\.so", Path("/proc/self/maps").read_text()):
        report["mpi"] = library[0]
    if interruptions:
        steady = Training()
        while steady.step < training.step:
            steady.advance()
        report["steady_digest"] = ranks.digest(steady.model.parameters())
    (folder / f"{hvd.rank()}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
