"""`CompressionCallback` on the real Lightning, under both of its names."""

import os
import signal
from unittest import mock

import lightning.pytorch as lightning
import pytest
import pytorch_lightning
import ranks
import torch
import torch.distributed as dist
from ddp_training import adam, assert_delivered, loss_of, mlp, noise, sgd
from framework_checks import assert_close, assert_different, assert_same, assert_wire_agrees, folder
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer.connectors import signal_connector
from tcp_counters import bytes_sent_by

from hvd_sparse.ddp.lightning import FEEDBACK_KEY, CompressionCallback
from hvd_sparse.errors import FeedbackError

LATE = {"staleness": 1, "warmup_steps": 0, "timeout": 60}


def make_module(make_optimizer=sgd, package=lightning):
    class Regression(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = mlp(3)

        def training_step(self, batch, index):
            return loss_of(self.network, 2 * self.current_epoch + index)

        def configure_optimizers(self):
            optimizer = make_optimizer(self.parameters())
            decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.trainer.max_epochs)
            return [optimizer], [{"scheduler": decay, "interval": "step"}]

    torch.manual_seed(0)
    return Regression()


def make_trainer(*callbacks, package=lightning, **settings):
    """An epoch is one step of two passes."""
    defaults = {
        "devices": 2,
        "strategy": "ddp",
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
        "logger": False,
        "enable_checkpointing": any(isinstance(given, ModelCheckpoint) for given in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "default_root_dir": folder("lightning"),
    }
    return package.Trainer(accelerator="cpu", callbacks=list(callbacks), **defaults | settings)


def fitted(trainer, module=None, resume=None):
    module = module or make_module()
    trainer.fit(module, [0, 1], ckpt_path=resume)
    return module


def case_lightning_sends_less_and_logs_it():
    stock, module = make_module(), make_module()
    callback = CompressionCallback("safe", warmup_steps=0, timeout=60)
    logger = CSVLogger(folder("logs"), version=0)
    trainer = make_trainer(callback, logger=logger, log_every_n_steps=1)
    stock_bytes = bytes_sent_by(lambda: fitted(make_trainer(), stock))
    own_bytes = bytes_sent_by(lambda: fitted(trainer, module))
    stats = callback.stats()
    assert_wire_agrees(stock_bytes, own_bytes, stats)
    assert stats.steps == 3
    ranks.assert_identical(module.parameters())
    lines = (folder("logs") / "lightning_logs/version_0/metrics.csv").read_text().splitlines()
    last = dict(zip(lines[0].split(","), lines[-1].split(","), strict=True))
    assert float(last["hvd_sparse/bytes_saved"]) == stats.dense_bytes - stats.bytes_sent

    fitted(make_trainer(callback), module)
    assert callback.stats().steps == 3
    ranks.assert_identical(module.parameters())

    older = {"package": pytorch_lightning}
    lossless = CompressionCallback("none", timeout=60)
    assert_close(fitted(make_trainer(lossless, **older), make_module(**older)), stock)
    assert lossless.stats().steps == 3


def case_lightning_resumes_exactly():
    def train(*callbacks, resume=None):
        trainer = make_trainer(CompressionCallback("sign", **LATE), *callbacks)
        return fitted(trainer, make_module(adam), resume)

    whole = train(ModelCheckpoint(folder("epochs"), "{epoch}", save_top_k=-1))
    last = torch.load(folder("epochs") / "epoch=2.ckpt", weights_only=True)
    torch.testing.assert_close(last["state_dict"], whole.state_dict(), rtol=0, atol=0)
    path = folder("epochs") / "epoch=1.ckpt"
    assert_same(train(resume=path), whole)

    checkpoint = torch.load(path, weights_only=True)
    changed = folder(f"changed-{dist.get_rank()}.ckpt")
    for files in checkpoint[FEEDBACK_KEY]:
        files["../outside"] = torch.zeros(1, dtype=torch.uint8)
    torch.save(checkpoint, changed)
    with pytest.raises(FeedbackError, match=r"is damaged: it names the file '\.\./outside'"):
        train(resume=changed)
    del checkpoint[FEEDBACK_KEY]
    torch.save(checkpoint, changed)
    assert_different(forgetful := train(resume=changed), whole)
    ranks.assert_identical(forgetful.parameters())


def case_lightning_takes_local_steps_resumes_them_and_ends_with_identical_replicas():
    def train(*callbacks, resume=None):
        trainer = make_trainer(CompressionCallback("balanced", local_steps=2), *callbacks)
        return fitted(trainer, make_module(adam), resume)

    whole = train(ModelCheckpoint(folder("local_epochs"), "{epoch}", save_top_k=-1))
    ranks.assert_identical(whole.parameters())
    assert_same(train(resume=folder("local_epochs") / "epoch=0.ckpt"), whole)


def case_lightning_flushes_clipped_and_at_the_last_rate():
    def late():
        return CompressionCallback("none", momentum="keep", checkpoint_feedback=False, **LATE)

    stock = fitted(make_trainer(max_epochs=1))
    trainer = make_trainer(late(), ModelCheckpoint(folder("flushed"), "last"), max_epochs=1)
    assert_close(fitted(trainer), stock)
    assert trainer.global_step == 1
    checkpoint = torch.load(folder("flushed") / "last.ckpt", weights_only=True)
    torch.testing.assert_close(checkpoint["state_dict"], stock.state_dict())
    assert FEEDBACK_KEY not in checkpoint

    stopper = LambdaCallback(on_train_epoch_end=lambda own, _: setattr(own, "should_stop", True))
    assert_close(fitted(make_trainer(late(), stopper)), stock)


def case_lightning_requeues_in_the_middle_of_a_step():
    def interrupt(trainer, _):
        trainer._signal_connector._slurm_sigusr_handler_fn(signal.SIGUSR1, None)

    class Interrupter(lightning.Callback):
        def on_before_backward(self, trainer, module, loss):
            if trainer.global_step == 1:
                weight = module.network[0][0].weight
                self.handle = weight.register_hook(lambda gradient: interrupt(trainer, gradient))

    root = folder("requeued")
    callbacks = CompressionCallback("sign", warmup_steps=0, timeout=60), Interrupter()
    settings = {"accumulate_grad_batches": 1, "max_epochs": 1, "default_root_dir": root}
    with (
        mock.patch.object(signal_connector, "call", return_value=0),
        mock.patch.dict(os.environ, SLURM_JOB_ID="1"),
    ):
        ranks.assert_identical(fitted(make_trainer(*callbacks, **settings)).parameters())
    assert FEEDBACK_KEY not in torch.load(root / "hpc_ckpt_1.ckpt", weights_only=True)


class Rivals(lightning.LightningModule):
    """Two optimizers take turns. The gradients are known, and zero from the fifth step on."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.first, self.second = (torch.nn.Parameter(torch.zeros(64, 80)) for _ in range(2))

    def training_step(self, batch, index):
        step = 2 * self.current_epoch + index
        for weight, optimizer in zip(self.parameters(), self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward((weight * noise((64, 80), step)).sum() * (step < 4))
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD([weight], lr=1.0) for weight in self.parameters()]


def case_lightning_loses_nothing_with_optimizers_that_take_turns():
    def drain(trainer, _):
        if trainer.current_epoch == 2:
            assert callback.stats().residual_norm > 0
            callback.set_compression("quant:8")

    settings = {
        "strategy": "ddp_find_unused_parameters_true",
        "accumulate_grad_batches": 1,
        "gradient_clip_val": None,
        "max_epochs": 4,
    }
    callback = CompressionCallback("sign", warmup_steps=0, momentum="keep", timeout=60)
    trainer = make_trainer(callback, LambdaCallback(on_train_epoch_start=drain), **settings)
    module = fitted(trainer, Rivals())
    ranks.assert_identical(module.parameters())
    assert_delivered(module.first, range(4))
    assert_delivered(module.second, range(4))
    with pytest.raises(ValueError, match="Use staleness=0, or one optimizer"):
        fitted(make_trainer(CompressionCallback(staleness=1), **settings), Rivals())


def case_lightning_refusals():
    class Unwrapped(lightning.strategies.DDPStrategy):
        def configure_ddp(self):
            """As FSDP's and DeepSpeed's strategies, which need a GPU, it makes no DDP wrapper."""

    with pytest.raises(ValueError, match=r'Unwrapped reduces .* Pass strategy="ddp"'):
        fitted(make_trainer(CompressionCallback(), strategy=Unwrapped()))
    with pytest.raises(ValueError, match=r"has 2 ranks .* but Lightning sees one process"):
        fitted(make_trainer(CompressionCallback(), strategy="auto", devices=1))
