"""`compress` on what Accelerate's `prepare()` returns."""

import pytest
import ranks
import torch
from accelerate import Accelerator
from framework_checks import assert_close, assert_wire_agrees
from front_ends import loss_of, mlp, sgd
from tcp_counters import bytes_sent_by

from hvd_sparse.ddp import compress


class Job:
    """With `compression=None` it is stock Accelerate."""

    def __init__(self, compression, **options):
        torch.manual_seed(0)
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        self.module = mlp()
        optimizer = sgd(self.module.parameters())
        self.model, self.optimizer = self.accelerator.prepare(self.module, optimizer)
        if compression is not None:
            self.exchange = compress(self.model, self.optimizer, compression, timeout=60, **options)

    def train(self, passes=6):
        accelerator = self.accelerator
        for index in range(passes):
            with accelerator.accumulate(self.model):
                accelerator.backward(loss_of(self.model, index))
                if accelerator.sync_gradients:
                    self.norm = accelerator.clip_grad_norm_(self.model.parameters(), 0.5)
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self


def case_accelerate_accumulates_clips_and_sends_less():
    stock, job = Job(None), Job("safe", warmup_steps=0)
    assert_wire_agrees(bytes_sent_by(stock.train), bytes_sent_by(job.train), job.exchange.stats())
    assert job.exchange.stats().steps == 3
    assert job.norm > 0.5
    ranks.assert_identical(job.module.parameters())
    assert_close(Job("none").train().module, stock.module)
    with pytest.raises(TypeError, match=r"what accelerator.prepare\(\) returned"):
        compress(stock.module, stock.optimizer)


def case_accelerate_flushes():
    job = Job("none", staleness=1, momentum="keep", warmup_steps=0).train(2)
    assert job.exchange.flush(step=False)
    job.accelerator.clip_grad_norm_(job.model.parameters(), 0.5)
    job.optimizer.step()
    assert_close(job.module, Job(None).train(2).module)
