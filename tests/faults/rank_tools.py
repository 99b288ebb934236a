"""What the scripts of scenarios.py share. It runs in the ranks."""

import json
import logging
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import hvd_sparse
import hvd_sparse.torch as hvd

VALUES = 3 * 4096


def main(namespace):
    _, function, options = sys.argv[1:]
    namespace[function](**json.loads(options))


def rank():
    """Also before an init, and after a shutdown."""
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "HOROVOD_RANK")
    return next(int(os.environ[name]) for name in names if name in os.environ)


def init_torch_distributed():
    store = Path(sys.argv[1], "store").as_uri()
    dist.init_process_group("gloo", store, rank=rank(), world_size=int(os.environ["WORLD_SIZE"]))


def note(**facts):
    with Path(sys.argv[1], f"{rank()}.notes").open("a") as file:
        file.write(f"{json.dumps(facts)}\n")


def await_note(peer, key):
    path = Path(sys.argv[1], f"{peer}.notes")
    while not (path.exists() and f'"{key}":' in path.read_text()):
        time.sleep(0.02)


def meet(key, size):
    """A barrier that needs no Horovod."""
    note(**{key: True})
    for peer in range(size):
        await_note(peer, key)


def order_strike(how, ranks, delay_s=0.0):
    """Has the test send a signal, or cut a link."""
    note(strike={"how": how, "ranks": list(ranks), "at": time.monotonic() + delay_s})


def has_struck():
    return Path(sys.argv[1], "struck").exists()


def get_lost():
    """Stays away for good. The test ends this rank after the others."""
    note(lost=True)
    time.sleep(600)


def note_shared_files():
    mapped = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    note(shared_files=sorted({path for path in mapped if path.startswith("/dev/shm/")}))


def threads():
    return set(os.listdir("/proc/self/task"))


def gradient(step=0, of_rank=None):
    seed = 1000 * step + (rank() if of_rank is None else of_rank)
    return torch.randn(VALUES, generator=torch.Generator().manual_seed(seed))


class OpUser:
    """Takes steps with `CompressedAllreduce`. `begin` leaves work in flight."""

    def __init__(self, compression="quant:4", **options):
        self.op = hvd_sparse.CompressedAllreduce(compression, name="w", op=hvd.Sum, **options)
        self.steps, self.total = 0, torch.zeros(VALUES)

    def begin(self):
        self.handle = self.op.start(gradient(self.steps))

    def end(self):
        self.total += self.handle.wait()
        self.steps += 1

    def step(self, times=1):
        for _ in range(times):
            self.begin()
            self.end_patiently()

    def end_patiently(self):
        """On a busy machine a short timeout can pass before anything has gone wrong."""
        while True:
            is_harmless = not has_struck()
            try:
                return self.end()
            except hvd_sparse.StallError:
                if not is_harmless:
                    raise

    def state(self):
        return [self.total]


class OptimizerUser(OpUser):
    """The same with `DistributedOptimizer`: a bucket, and a bias that Horovod reduces itself."""

    def __init__(self, compression="quant:4", outputs=VALUES // 64, bias=True, **options):
        # Without the line that says what is compressed, a clean job prints nothing at all.
        logging.getLogger("hvd_sparse").setLevel(logging.WARNING)
        torch.manual_seed(0)
        self.steps, self.model = 0, torch.nn.Linear(64, outputs, bias=bias)
        self.optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(self.model.parameters(), lr=0.01),
            named_parameters=self.model.named_parameters(),
            compression=compression,
            **options,
        )

    def begin(self):
        self.optimizer.zero_grad()
        self.model(gradient(self.steps).view(-1, 64)).square().mean().backward()

    def end(self):
        self.optimizer.step()
        self.steps += 1

    def state(self):
        return list(self.model.parameters())


USERS = {"op": OpUser, "optimizer": OptimizerUser}
