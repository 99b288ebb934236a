"""The ranks of the soak's DDP jobs: its long runs and its exits."""

import itertools
import logging
import os
import signal
import time

import internals
import psutil
import rank_tools
import ranks
import torch
import torch.distributed as dist
from exit_scripts import end_by, order_signal
from rank_tools import gradient, note
from soak_scripts import CHECKS
from torch.nn.parallel import DistributedDataParallel

import hvd_sparse.ddp

SETTINGS = [
    {"compression": "safe"},
    {"compression": "extreme", "staleness": 1, "warmup_steps": 0},
    {"compression": "balanced", "local_steps": 2},
    {"compression": "topk:0.05", "staleness": 1, "warmup_steps": 0},
]
KEPT = []


class DdpUser:
    """Takes steps under DDP. With staleness=1, each one leaves an exchange in flight."""

    def __init__(self, **options):
        logging.getLogger("hvd_sparse").setLevel(logging.WARNING)
        self.steps, self.model = 0, DistributedDataParallel(torch.nn.Linear(64, 128))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1.0)
        self.exchange = hvd_sparse.ddp.compress(self.model, self.optimizer, **options)

    def step(self):
        self.optimizer.zero_grad()
        inputs = gradient(self.steps).view(-1, 64)
        (self.model(inputs) - 1).square().mean().backward()
        self.optimizer.step()
        self.steps += 1


def exchanges(count):
    rank_tools.init_torch_distributed()
    users = [DdpUser(**options) for options in SETTINGS]
    resident, begun = [], time.monotonic()
    for _ in range(CHECKS):
        for _ in range(-(-count // (CHECKS * len(users)))):
            for user in users:
                user.step()
        for user in users:
            user.exchange.flush()
            ranks.assert_identical(user.model.parameters())
        resident.append(psutil.Process().memory_info().rss)
        done = sum(user.exchange.stats().steps for user in users)
        note(done=done, resident=resident, seconds=time.monotonic() - begun)
    for user in users:
        torch.testing.assert_close(user.model.module.bias, torch.ones(128), rtol=0, atol=0.9)


def ends(ending, shuts_down, work, delay_s=0.05):
    """As in exit_scripts.py."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rank_tools.init_torch_distributed()
    try:
        KEPT.extend(DdpUser(**options) for options in SETTINGS[:2])
        for user in KEPT * 3:
            user.step()
        assert internals.has_delayed_gradient(KEPT[-1].exchange)
        note(ready=os.getpid())
        order_signal(ending, dist.get_world_size(), delay_s)
        if work == "looping":
            loop()
        end_by(ending)
    finally:
        if shuts_down:
            dist.destroy_process_group()


def loop():
    try:
        for user in itertools.cycle(KEPT):
            user.step()
    except hvd_sparse.ExchangeError:
        time.sleep(600)  # the peer's signal came first


if __name__ == "__main__":
    rank_tools.main(globals())
