"""One rank of a job that loses nodes: site_rank.py FOLDER NODE SETTINGS, as sites.py starts it.

It appends an event to its own log after every sync. Where the file `trap-NODE` names a phase, the
node's first rank stops there until the fault has struck.
"""

import faulthandler
import functools
import json
import math
import os
import signal
import sys
import time
import zlib
from datetime import timedelta
from pathlib import Path

import internals
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hvd_sparse.ddp
from hvd_sparse.ddp import checkpoints
from hvd_sparse.reducer.step import Step
from hvd_sparse.sync.local import healing
from hvd_sparse.sync.local.averaging import Averaging
from hvd_sparse.toolkit.workloads.models import load_text
from hvd_sparse.torch_private import local_part
from hvd_sparse.transport.membership import Membership

CONTEXT, BATCH_SIZE, LOCAL_STEPS, COOL_DOWN = 8, 32, 4, 1000
# The function before which a trap of each phase lies.
TRAPS = {
    "step": (nn.Embedding, "forward"),
    "quorum": (Membership, "begin"),
    "connect": (Membership, "connect"),
    "status": (Averaging, "finish"),
    "encode": (Averaging, "_launch"),
    "payload": (Step, "wait_and_write"),
    "outer step": (Averaging, "_take_outer_step"),
    "commit": (Membership, "note_sync"),
    "heal": (healing, "send_state"),
    "save": (checkpoints.dcp, "save"),
    "rename": (checkpoints, "_commit"),
}


def lay_trap(phase, trap, spring):
    holder, name = TRAPS[phase]
    plain = getattr(holder, name)

    @functools.wraps(plain)
    def trapped(*arguments, **options):
        if read(trap) == phase:
            spring(trap)
        return plain(*arguments, **options)

    setattr(holder, name, trapped)


def fail_after(phase, step, state):
    holder, name = TRAPS[phase]
    plain, due = getattr(holder, name), {step}

    def failing(*arguments, **options):
        plain(*arguments, **options)
        if state["step"] + 1 in due:
            due.clear()
            time.sleep(0.5)  # The peer must come this far too.
            raise hvd_sparse.ExchangeError(f"A failure after {phase}.")

    setattr(holder, name, failing)


def await_fault(trap):
    sprung = trap.rename(trap.with_suffix(".sprung"))
    while sprung.exists():
        time.sleep(0.01)


def read(path):
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


def crc(tensors):
    parts = (local_part(held).detach().reshape(-1).numpy().tobytes() for held in tensors)
    return zlib.crc32(b"".join(parts))


class Trainee:
    def __init__(self, folder, node, settings):
        self.folder, self.node, self.settings = folder, node, settings
        torch.manual_seed(node)  # Nodes start with different weights, frozen ones too.
        hidden = [nn.Linear(16 * CONTEXT, 128), nn.BatchNorm1d(128), nn.GELU()]
        self.module = nn.Sequential(
            nn.Embedding(256, 16), nn.Flatten(), *hidden, nn.Linear(128, 256)
        )
        self.module[-1].bias.requires_grad_(False)
        self.training, self.held_out = (text.unfold(0, CONTEXT + 1, 1) for text in load_text())
        self.model, self.group = self.wrap()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 3e-3)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self.schedule)
        self.state = {"step": 0, "scheduler": self.scheduler}

    def wrap(self):
        if not self.settings.get("fsdp"):
            return DistributedDataParallel(self.module), None
        size = self.settings["ranks"]
        shape, names = (dist.get_world_size() // size, size), ("across", "within")
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        group = mesh.get_group("across") if self.settings["way"] == "restart" else None
        return fully_shard(self.module, mesh=mesh["within"]), group

    @property
    def last_step(self):
        return int(read(self.folder / "last-step") or 10**9)

    def schedule(self, step):
        return min((step + 1) / 100, 1, max(self.last_step - step, 0) / COOL_DOWN)

    def loss_on(self, passages, count, seed):
        generator = torch.Generator().manual_seed(seed)
        batch = passages[torch.randint(len(passages), (count,), generator=generator)].long()
        return nn.functional.cross_entropy(self.model(batch[:, :-1]), batch[:, -1])

    def take_step(self):
        seed = zlib.crc32(f"{self.node} {dist.get_rank()} {self.state['step']}".encode())
        self.optimizer.zero_grad()
        self.loss_on(self.training, BATCH_SIZE, seed).backward()
        self.optimizer.step()
        self.scheduler.step()
        self.state["step"] += 1
        time.sleep(float(read(self.folder / "pause") or 0))

    def log(self, kind, **facts):
        place = int(os.environ["LOCAL_RANK"])
        event = {"kind": kind, "time": time.time(), "step": self.state["step"], "node": self.node}
        event |= {"shard": place * bool(self.settings.get("fsdp")), "process": os.getpid()}
        with (self.folder / f"events-{self.node}-{place}").open("a") as file:
            print(
                json.dumps({**event, "weights": crc(self.module.parameters()), **facts}), file=file
            )

    def train(self):
        settings, root = self.settings, self.folder / "checkpoints"
        local_steps = settings.get("local_steps", LOCAL_STEPS)
        exchange = hvd_sparse.ddp.compress(
            self.model,
            self.optimizer,
            settings.get("compression", "balanced"),
            local_steps=local_steps,
            group=self.group,
            state=self.state,
            lighthouse=settings.get("lighthouse"),
            timeout=120,
        )
        if settings.get("loads", True):
            exchange.load_checkpoint(root)
        self.log("start", ranks=dist.get_world_size())
        membership = internals.membership_of(exchange)
        while self.state["step"] < self.last_step:
            before = membership and membership.history
            if self.state["step"] == settings.get("changes_method_at"):
                exchange.set_compression("safe")
            self.take_step()
            if membership is None and self.state["step"] % local_steps == 0:
                self.log("sync", nodes=[dist.get_world_size() // settings["ranks"]])
            elif membership and membership.history != before:
                self.log_sync(exchange, membership.history)
            if self.state["step"] % settings.get("save_every", math.inf) == 0:
                before = membership and membership.history
                exchange.save_checkpoint(root, self.state["step"] * settings.get("unit", 1), keep=2)
                if membership and membership.history != before:
                    self.log_sync(exchange, membership.history)
        exchange.flush()
        self.model.eval()
        with torch.no_grad():
            self.log("end", loss=self.loss_on(self.held_out, 50_000, 0).item())

    def log_sync(self, exchange, history):
        stats, outer = exchange.stats(), internals.outer_optimizer(exchange)
        states = [held for state in self.optimizer.state.values() for held in state.values()]
        self.log(
            "sync",
            nodes=stats.nodes,
            left=stats.nodes_left,
            joined=stats.nodes_joined,
            history=[history.syncs, history.digest],
            is_provisional=history.is_provisional,
            residual=stats.residual_norm,
            optimizer=crc(states),
            global_parameters=crc(held for _, held in sorted(outer.weights.items())),
            outer_momentum=crc(held for _, held in sorted(outer.momenta.items())),
            outer_rates=sorted(outer.agreements.items()),
            # They follow the sync, and a failure in between leaves them to the next one.
            buffers=None
            if internals.membership_of(exchange).failure
            else crc(self.module.buffers()),
            learning_rate=self.optimizer.param_groups[0]["lr"],
        )

    def train_with_torchfts_diloco(self):
        """The peer, with torchft's defaults. It is for measuring what a fault costs."""
        from torchft import Manager, ProcessGroupGloo
        from torchft.local_sgd import DiLoCo

        TRAPS["payload"] = Manager, "allreduce"
        lay_trap("payload", self.folder / f"trap-{self.node}", await_fault)
        self.model = self.module.requires_grad_()
        store = dist.TCPStore(os.uname().nodename, 0, is_master=True, wait_for_workers=False)

        def save():
            return {"optimizer": self.optimizer.state_dict(), "step": self.state["step"]}

        def load(saved):
            self.optimizer.load_state_dict(saved["optimizer"])
            self.state["step"] = saved["step"]

        timeout = timedelta(seconds=self.settings["timeout"])
        manager = Manager(
            ProcessGroupGloo(timeout),
            load,
            save,
            min_replica_size=1,
            use_async_quorum=False,
            timeout=timeout,
            store_addr=os.uname().nodename,
            store_port=store.port,
            hostname=os.uname().nodename,
            lighthouse_addr=f"http://{self.settings['lighthouse']}",
            replica_id=f"node{self.node}",
        )
        outer = torch.optim.SGD(self.module.parameters(), 0.7, momentum=0.3, nesterov=True)
        with DiLoCo(manager, [self.module], self.optimizer, outer, sync_every=LOCAL_STEPS):
            while True:
                before = manager.current_step()
                self.take_step()
                if manager.current_step() != before:
                    nodes = [manager.num_participants()]
                    self.log("sync", nodes=nodes, kept=manager.current_step() * LOCAL_STEPS)


def main(folder, node, settings):
    faulthandler.register(signal.SIGWINCH)  # sites.py asks for the stacks of a job that hangs.
    if settings["way"] == "restart":
        dist.init_process_group("gloo")
    else:
        rank, size = int(os.environ["RANK"]), settings["ranks"]
        dist.init_process_group("gloo", os.environ["NODE_STORE"], rank=rank, world_size=size)
    if os.environ["LOCAL_RANK"] == "0":
        for phase in TRAPS:
            lay_trap(phase, folder / f"trap-{node}", await_fault)
    os.environ.update(settings.get("variables", {}))
    trainee = Trainee(folder, node, settings)
    for phase, step in settings.get("fails_after", {}).items():
        fail_after(phase, step, trainee.state)
    trainee.train_with_torchfts_diloco() if settings["way"] == "diloco" else trainee.train()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3]))
