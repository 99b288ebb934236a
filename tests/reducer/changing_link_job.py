"""Trains under `auto:balanced` while its link drops to 100 Mbit/s and recovers. It is no test.

sudo scripts/on-hosts.sh --rate 1gbit .venv/bin/python tests/reducer/changing_link_job.py
"""

import logging
import re
import socket
import subprocess
import sys
from itertools import islice

import torch

import hvd_sparse.torch as hvd
from hvd_sparse.toolkit.trainer import Trainer
from hvd_sparse.toolkit.workloads import models

PHASES = (("1gbit", 56), ("100mbit", 56), ("1gbit", 64))


def limit_own_link(rate):
    shown = subprocess.run(["tc", "qdisc", "show", "dev", "eth0"], capture_output=True, text=True)
    if not re.match(r"qdisc tbf .* burst 1[23]\d", shown.stdout):
        sys.exit(f"{socket.gethostname()} is not a host of scripts/on-hosts.sh with a --rate.")
    command = f"tc qdisc change dev eth0 root tbf rate {rate} burst 128k limit 8m"
    subprocess.run(command.split(), check=True)


def main():
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    torch.set_num_threads(1)
    hvd.init()
    model = models.Transformer(4, 512, 64)
    plain = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), "auto:balanced")
    batches = models.batches(models.load_text()[0], 4, 64, seed=hvd.rank())
    for rate, steps in PHASES:
        limit_own_link(rate)
        if hvd.rank() == 0:
            logging.info("The link has %s from step %d on.", rate, optimizer.stats().steps)
        for batch in islice(batches, steps):
            Trainer(model, optimizer).step(batch)


if __name__ == "__main__":
    main()
