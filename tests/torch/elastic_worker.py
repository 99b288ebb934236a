"""An elastic worker that brings about its job's losses and gains itself, at fixed steps.

Usage: elastic_worker.py FOLDER. It logs each step to a file of its own in FOLDER.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import horovod.torch as stock
import psutil
import ranks
import torch
from trainee import Trainee

import hvd_sparse.torch as hvd

WARMUP_STEPS, STEPS, COMMIT_EVERY = 8, 20, 2
LOCAL_STEPS = 3
# The rank that dies in a step. Each is one step past a commit, so that step is taken again.
KILLS = {3: 2, 11: 0}
GAINS = {6: "127.0.0.4", 14: "127.0.0.5"}  # each restores the job to three workers
DEPARTURE = 18  # the discovery script drops the newest host, so no commit is restored


def list_hosts(folder, hosts):
    (folder / "hosts.new").write_text("".join(f"{host}\n" for host in hosts))
    (folder / "hosts.new").replace(folder / "hosts")


def await_size(state, folder, size, change_hosts):
    if hvd.size() != size and hvd.rank() == 0:
        list_hosts(folder, change_hosts(set((folder / "hosts").read_text().split())))
    while hvd.size() != size:
        state.check_host_updates()
        time.sleep(0.05)


def await_entries(folder, step):
    """A death could otherwise fail a slower peer's previous step, too."""
    entry = f'{{"step": {step}, "size": {hvd.size()},'
    while sum(entry in log.read_text() for log in folder.glob("log-*")) < hvd.size():
        time.sleep(0.02)


def hang_up():
    """Horovod leaves a failed job's sockets open, so other survivors would wait Gloo's timeout."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == psutil.CONN_ESTABLISHED:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as end:
                end.shutdown(socket.SHUT_WR)


def _parts(trainee):
    return {"local_model": trainee.model, "local_optimizer": trainee.optimizer}


class BothStates(hvd.elastic.TorchState):
    """Our TorchState for one model and Horovod's own for another, so one job tests both."""

    def __init__(self, ours, theirs, ours_local, theirs_local):
        self._theirs = stock.elastic.TorchState(
            theirs.model, theirs.optimizer, **_parts(theirs_local)
        )
        super().__init__(ours.model, ours.optimizer, step=0, **_parts(ours_local))

    def save(self):
        self._theirs.save()
        super().save()

    def restore(self):
        hang_up()
        self._theirs.restore()
        super().restore()

    def sync(self):
        self._theirs.sync()
        super().sync()


@hvd.elastic.run
def train(state, trainees, local_trainees, folder):
    while (step := state.step) < STEPS:
        if step in GAINS:
            await_size(state, folder, 3, lambda hosts: hosts | {GAINS[step]})
        if step == DEPARTURE:
            await_size(state, folder, 2, lambda hosts: hosts - {GAINS[14]})
        if KILLS.get(step) == hvd.rank() and not (mark := folder / f"killed-{step}").exists():
            await_entries(folder, step - 1)
            mark.touch()
            for trainee in trainees:
                trainee.backward(step)  # its buckets are on their way
            os.kill(os.getpid(), signal.SIGKILL)
        compressed = [trainee.train([step])[0] for trainee in trainees]
        tensors = [tensor for trainee in trainees for tensor in trainee.tensors()]
        ranks.assert_identical(tensors)  # first, since it fails in any step that a worker dies in
        for trainee in local_trainees:
            trainee.train([step])
            if step % 5 == 4:
                trainee.optimizer.flush()
                ranks.assert_identical(trainee.model.parameters())
        entry = {"step": step, "size": hvd.size(), "compressed": compressed}
        with (folder / f"log-{os.getpid()}").open("a") as log:
            print(json.dumps(entry | {"digest": ranks.digest(tensors)}), file=log)
        state.step += 1
        if state.step % COMMIT_EVERY == 0:
            state.commit()


def main():
    hvd.init()
    options = {"seed": os.getpid(), "warmup_steps": WARMUP_STEPS}
    # Only ours can send bfloat16, and roll the warm-up back without the optimizer's own count.
    trainees = Trainee("momentum", dtype=torch.bfloat16, **options), Trainee("adamw", **options)
    options |= {"warmup_steps": 0, "local_steps": LOCAL_STEPS, "compression": "balanced"}
    local_trainees = [Trainee(**options) for _ in range(2)]
    train(BothStates(*trainees, *local_trainees), trainees, local_trainees, Path(sys.argv[1]))


if __name__ == "__main__":
    main()
