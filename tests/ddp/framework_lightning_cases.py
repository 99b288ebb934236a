"""`CompressionCallback` on the real Lightning, under both of its names."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import fsspec
import lightning.pytorch as lightning
import pytest
import pytorch_lightning
import ranks
import tiny_jobs
import torch
import torch.distributed as dist
from framework_checks import assert_close, assert_different, assert_same, assert_wire_agrees
from front_ends import adam, assert_delivered, loss_of, mlp, noise, sgd
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import signal_connector
from ranks import folder
from tcp_counters import bytes_sent_by

from hvd_sparse.ddp.lightning import CompressionCallback
from hvd_sparse.ddp.lightning_files import FEEDBACK_FOLDER, FEEDBACK_KEY, FOLDER_KEY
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

    moved = shutil.copy(path, folder(f"moved-{dist.get_rank()}.ckpt"))
    with pytest.warns(UserWarning, match="copy that folder along with the checkpoint"):
        assert_different(forgetful := train(resume=moved), whole)
    ranks.assert_identical(forgetful.parameters())


def sloped(spec, epochs, *callbacks, resume=None, validation=None, **settings):
    """Trains a model whose weights show what was delivered. Returns its trainer."""
    settings = {"accumulate_grad_batches": 1, "gradient_clip_val": None} | settings
    callback = CompressionCallback(spec, **tiny_jobs.OPTIONS)
    trainer = make_trainer(callback, *callbacks, max_epochs=epochs, **settings)
    module = tiny_jobs.lightning_module(lightning)
    if validation:
        # Lightning sums this over the ranks before it ends the validation.
        type(module).validation_step = lambda self, *_: self.log(
            "one", 1.0, sync_dist=True, batch_size=1
        )
    trainer.fit(module, [0], validation, ckpt_path=resume)
    dist.barrier()
    return trainer


def assert_nothing_is_lost(checkpoint):
    weight = sloped("none", 9, resume=checkpoint).lightning_module.slope.weight.detach()
    torch.testing.assert_close(weight, tiny_jobs.owed(weight.shape), rtol=0, atol=1e-4)


def saves_beside(root):
    """The name of the checkpoint, for each save of two ranks' files."""
    dist.barrier()
    saves = list((root / FEEDBACK_FOLDER).glob("*/*"))
    assert all(len(list(save.glob("*/rank-*"))) == 2 for save in saves)
    dist.barrier()
    return sorted(save.parent.name for save in saves)


def case_lightning_loads_the_feedback_inside_a_released_checkpoint():
    sample = Path(__file__).parents[1] / "checkpoints/lightning.ckpt"
    assert_nothing_is_lost(sample)
    checkpoint = torch.load(sample, weights_only=True)
    for files in checkpoint[FEEDBACK_KEY]:
        files["../outside"] = torch.zeros(1, dtype=torch.uint8)
    torch.save(checkpoint, changed := folder(f"changed-{dist.get_rank()}.ckpt"))
    with pytest.raises(FeedbackError, match=r"is damaged: it names the file '\.\./outside'"):
        sloped("none", 3, resume=changed)


def case_lightning_keeps_and_removes_each_ranks_file_with_its_checkpoint():
    for name, last, plugins in [("linked", "link", []), ("copied", True, [AsyncCheckpointIO()])]:
        root = folder(name)
        saving = ModelCheckpoint(root, "{epoch}", save_last=last, save_top_k=-1 if plugins else 1)
        trainer = sloped("topk:0.05", 2, saving, plugins=plugins)
        kept = sorted(path.name for path in root.glob("*.ckpt") if not path.is_symlink())
        assert saves_beside(root) == kept
        assert len(kept) == (3 if plugins else 1)
        assert_nothing_is_lost(root / "last.ckpt")

    trainer, root = sloped("topk:0.05", 2), folder("by_hand")
    trainer.save_checkpoint(root / f"of-rank-{dist.get_rank()}.ckpt")
    path = root / "of-rank-0.ckpt"
    assert saves_beside(root) == [path.name]
    assert path.stat().st_size < 1.5 * trainer.lightning_module.slope.weight.nbytes
    assert_nothing_is_lost(path)
    trainer.save_checkpoint(path, weights_only=True)
    assert saves_beside(root) == []


def case_lightning_keeps_feedback_on_a_remote_file_system():
    class Remote(LocalFileSystem):
        protocol = "remote"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("remote://"))

    fsspec.register_implementation("remote", Remote)
    trainer, path = sloped("topk:0.05", 2), f"remote://{folder('remote')}/last.ckpt"
    for _ in range(2):
        trainer.save_checkpoint(path)
    assert saves_beside(folder("remote")) == ["last.ckpt"]
    assert_nothing_is_lost(path)


def case_lightning_keeps_the_feedback_of_a_checkpoint_whose_successor_fails():
    plugin, path = AsyncCheckpointIO(), folder("full_disk") / "last.ckpt"
    trainer = sloped("topk:0.05", 2, plugins=[plugin])
    trainer.save_checkpoint(path)
    plugin.teardown()

    def fail_late(*_, **__):
        time.sleep(0.5)
        raise OSError("full")

    with mock.patch.object(plugin.checkpoint_io, "save_checkpoint", fail_late):
        trainer.save_checkpoint(path)
        with contextlib.suppress(OSError):  # on rank 0
            plugin.teardown()
    dist.barrier()
    assert_nothing_is_lost(path)


def case_lightning_leaves_a_plugins_own_kind_of_path_to_it():
    trainer = sloped("topk:0.05", 1)
    with (
        mock.patch.object(trainer.strategy.checkpoint_io, "save_checkpoint") as stored,
        pytest.warns(UserWarning, match="fsspec cannot reach"),
    ):
        trainer.save_checkpoint("store://bucket/last.ckpt")
    assert stored.call_count == (dist.get_rank() == 0)


def case_lightning_checkpoints_before_a_step_without_feedback():
    path = folder("mid_step") / "early.ckpt"
    early = LambdaCallback(on_before_optimizer_step=lambda own, *_: own.save_checkpoint(path))
    with pytest.warns(UserWarning, match="between backward"):
        sloped("topk:0.05", 2, early)
    assert FOLDER_KEY not in torch.load(path, weights_only=True)


def case_lightning_takes_local_steps_resumes_them_and_ends_with_identical_replicas():
    def train(*callbacks, resume=None):
        trainer = make_trainer(CompressionCallback("balanced", local_steps=2), *callbacks)
        return fitted(trainer, make_module(adam), resume)

    whole = train(ModelCheckpoint(folder("local_epochs"), "{epoch}", save_top_k=-1))
    ranks.assert_identical(whole.parameters())
    again = ModelCheckpoint(folder("local_epochs_again"))  # since each checkpoint flushes
    assert_same(train(again, resume=folder("local_epochs") / "epoch=0.ckpt"), whole)


def case_lightning_with_local_steps_validates_saves_and_ends_with_one_model():
    def compare(*_):
        ranks.assert_identical([*module.parameters(), *swa._average_model.parameters()])
        seen.append(trainer.global_step)

    module, seen = make_module(adam), []
    module.validation_step = compare
    swa = StochasticWeightAveraging(0.01, swa_epoch_start=1, device=None)
    saver = ModelCheckpoint(folder("one model"), every_n_train_steps=1, save_weights_only=True)
    callbacks = CompressionCallback("balanced", local_steps=4), swa, saver
    trainer = make_trainer(*callbacks, num_sanity_val_steps=0, accumulate_grad_batches=1)
    trainer.fit(module, [0, 1, 2], [0])
    assert seen == [3, 6, 9]
    ranks.assert_identical(module.parameters())
    assert_same(module, swa._average_model)


def case_lightning_follows_a_new_optimizer():
    def replace_optimizer(trainer, _):
        if trainer.current_epoch == 1:
            trainer.strategy.setup_optimizers(trainer)

    for local_steps in (1, 2):
        callback = CompressionCallback("balanced", local_steps=local_steps)
        renewer = LambdaCallback(on_train_epoch_start=replace_optimizer)
        ranks.assert_identical(fitted(make_trainer(callback, renewer, max_epochs=5)).parameters())
        assert callback.stats().steps == 4 // local_steps


def case_lightning_resumes_each_nodes_loss_scale():
    def train(resume=None):
        scaler = torch.amp.GradScaler("cpu", 64.0 * (1 + dist.get_rank()))
        precision = MixedPrecision("16-mixed", "cpu", scaler)
        saver = ModelCheckpoint(folder(f"scales {resume is None}"), "{epoch}", save_top_k=-1)
        callback = CompressionCallback("balanced", local_steps=2)
        fitted(make_trainer(callback, saver, plugins=[precision]), resume=resume)
        return scaler.get_scale()

    assert train() == train(folder("scales True") / "epoch=0.ckpt") == 64 * (1 + dist.get_rank())


def case_lightning_flushes_clipped_and_at_the_last_rate():
    def late():
        return CompressionCallback("none", momentum="keep", checkpoint_feedback=False, **LATE)

    stock = fitted(make_trainer(max_epochs=1))
    trainer = make_trainer(late(), ModelCheckpoint(folder("flushed"), "last"), max_epochs=1)
    assert_close(fitted(trainer), stock)
    assert trainer.global_step == 1
    checkpoint = torch.load(folder("flushed") / "last.ckpt", weights_only=True)
    torch.testing.assert_close(checkpoint["state_dict"], stock.state_dict())
    assert FOLDER_KEY not in checkpoint
    assert not (folder("flushed") / FEEDBACK_FOLDER).exists()

    stopper = LambdaCallback(on_train_epoch_end=lambda own, _: setattr(own, "should_stop", True))
    assert_close(fitted(make_trainer(late(), stopper)), stock)


def requeue(root, signaller, **fitting):
    """Trains as under Slurm, but for `scontrol`. Returns the step of the one checkpoint."""
    rank = str(dist.get_rank())
    slurm = {"JOB_ID": "1", "NTASKS": "2", "NTASKS_PER_NODE": "2", "NODEID": "0"}
    slurm |= {"PROCID": rank, "LOCALID": rank}
    with (
        mock.patch.object(signal_connector, "call", return_value=0) as scontrol,
        mock.patch.dict(os.environ, {f"SLURM_{key}": value for key, value in slurm.items()}),
    ):
        settings = {"plugins": [SLURMEnvironment()], "default_root_dir": root}
        sloped("topk:0.05", 5, signaller, **settings, **fitting)
    assert scontrol.call_count == (dist.get_rank() == 0)
    assert saves_beside(root) == ["hpc_ckpt_1.ckpt"]
    assert_nothing_is_lost(root / "hpc_ckpt_1.ckpt")
    return torch.load(root / "hpc_ckpt_1.ckpt", weights_only=True)["global_step"]


def case_lightning_requeues_with_feedback_when_one_rank_is_signalled_at_any_moment():
    def in_backward(trainer, module, loss):
        if trainer.global_step == 1 and dist.get_rank() == 1:
            loss.register_hook(lambda _: signal.raise_signal(signal.SIGUSR1))

    def in_validation(trainer, module, batch, index):
        if (trainer.global_step, index, dist.get_rank()) == (2, 0, 1):
            signal.raise_signal(signal.SIGUSR1)

    assert requeue(folder("requeued"), LambdaCallback(on_before_backward=in_backward)) == 3
    signaller = LambdaCallback(on_validation_batch_start=in_validation)
    uneven = [0] * (2 + dist.get_rank())
    assert requeue(folder("validating"), signaller, validation=uneven) == 2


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
    take_turns(staleness=0)
    take_turns(staleness=1)


def take_turns(**options):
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
    callback = CompressionCallback("sign", warmup_steps=0, momentum="keep", timeout=60, **options)
    trainer = make_trainer(callback, LambdaCallback(on_train_epoch_start=drain), **settings)
    module = fitted(trainer, Rivals())
    ranks.assert_identical(module.parameters())
    assert_delivered(module.first, range(4))
    assert_delivered(module.second, range(4))


def case_lightning_refusals():
    class Unwrapped(lightning.strategies.DDPStrategy):
        def configure_ddp(self):
            """As FSDP's and DeepSpeed's strategies, which need a GPU, it makes no DDP wrapper."""

    with pytest.raises(ValueError, match=r'Unwrapped reduces .* Pass strategy="ddp"'):
        fitted(make_trainer(CompressionCallback(), strategy=Unwrapped()))
    with pytest.raises(ValueError, match=r"has 2 ranks .* but Lightning sees one process"):
        fitted(make_trainer(CompressionCallback(), strategy="auto", devices=1))
