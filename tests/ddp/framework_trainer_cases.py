"""`hvd_sparse.ddp.transformers.compress` on the real Trainer, with a tiny GPT-2."""

import shutil

import pytest
import ranks
import torch
import torch.distributed as dist
from framework_checks import assert_close, assert_different, assert_same, assert_wire_agrees
from ranks import folder
from tcp_counters import bytes_sent_by
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from hvd_sparse.ddp.transformers import FEEDBACK_FOLDER, compress

TOKENS = torch.randint(128, (32, 8), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]
LATE = {"staleness": 1, "warmup_steps": 0, "timeout": 60}


def make_trainer(name="trainer", callbacks=(), **settings):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=128, n_positions=8, n_embd=64, n_layer=1, n_head=2)
    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "optim": "sgd",
        "max_grad_norm": 0.5,
        "logging_steps": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    arguments = TrainingArguments(str(folder(name)), use_cpu=True, **defaults | settings)
    return Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=SAMPLES,
        eval_dataset=SAMPLES[:4],
        callbacks=list(callbacks),
    )


def trained(trainer, compression=None, resume=None, **options):
    if compression is not None:
        compress(trainer, compression, **options)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    if dist.is_initialized():
        dist.barrier()  # rank 0 may still be writing
    return trainer.model


class Reporter(TrainerCallback):
    """Hears the logs as an integration does."""

    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))


class Stopper(TrainerCallback):
    """Saves and stops after the first step, as for a preemption."""

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = control.should_save = True


def case_trainer_sends_less_and_logs_it():
    reporter = Reporter()
    stock, trainer = make_trainer(), make_trainer(callbacks=[reporter])
    compress(trainer, "none")
    compression = compress(trainer, "safe", warmup_steps=0, timeout=60)
    assert compression.stats().steps == 0
    stock_bytes, own_bytes = bytes_sent_by(stock.train), bytes_sent_by(trainer.train)
    stats = compression.stats()
    assert_wire_agrees(stock_bytes, own_bytes, stats)
    assert stats.steps == 4
    ranks.assert_identical(trainer.model.parameters())
    for logs in (trainer.state.log_history, reporter.logs):
        halfway, last, summary = (entry["hvd_sparse/bytes_saved"] for entry in logs)
        assert 0 < halfway < last == summary == stats.dense_bytes - stats.bytes_sent

    assert stock.state.log_history[0]["grad_norm"] > 0.5
    assert_close(trained(make_trainer(), "none"), stock.model)
    trainer.train()
    assert compression.stats().steps == 4
    ranks.assert_identical(trainer.model.parameters())


def case_trainer_resumes_exactly_from_rotated_checkpoints():
    adam = {"optim": "adamw_torch", "learning_rate": 0.01}
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
    whole = trained(make_trainer("rotated", **adam, **saving), "sign", **LATE)
    kept, last = sorted(folder("rotated").iterdir())
    assert (kept.name, last.name) == ("checkpoint-3", "checkpoint-4")
    assert_same(GPT2LMHeadModel.from_pretrained(last), whole)
    assert_same(trained(make_trainer(**adam), "sign", kept, **LATE), whole)

    if dist.get_rank() == 0:
        shutil.rmtree(kept / FEEDBACK_FOLDER)
    forgetful = trained(make_trainer(**adam), "sign", kept, **LATE)
    assert_different(forgetful, whole)
    ranks.assert_identical(forgetful.parameters())


def case_trainer_takes_local_steps_resumes_them_and_ends_with_identical_replicas():
    adam = {"optim": "adamw_torch", "learning_rate": 0.01}
    saving = {"save_strategy": "steps", "save_steps": 2}
    whole = trained(make_trainer("local", **adam, **saving), "balanced", local_steps=3)
    ranks.assert_identical(whole.parameters())
    assert_same(GPT2LMHeadModel.from_pretrained(folder("local") / "checkpoint-4"), whole)
    halfway = folder("local") / "checkpoint-2"
    assert_same(trained(make_trainer(**adam), "balanced", halfway, local_steps=3), whole)


class Averager(TrainerCallback):
    """Keeps a moving average by hand, and copies it into the model at the end."""

    def __init__(self):
        self.average, self.evaluations = {}, 0

    def on_step_end(self, args, state, control, model, **_):
        for name, weight in model.named_parameters():
            self.average.setdefault(name, weight.detach().clone()).lerp_(weight.detach(), 0.5)
        control.should_evaluate = state.global_step == 2

    def on_evaluate(self, args, state, control, model, **_):
        ranks.assert_identical([*model.parameters(), *self.average.values()])
        self.evaluations += 1

    def on_train_end(self, args, state, control, model, **_):
        for name, weight in model.named_parameters():
            weight.data.copy_(self.average[name] + dist.get_rank())


def case_trainer_with_local_steps_evaluates_and_ends_with_one_model():
    averager = Averager()
    model = trained(make_trainer(callbacks=[averager]), "balanced", local_steps=3)
    assert averager.evaluations == 1
    expected = {name: mean + 0.5 for name, mean in averager.average.items()}
    torch.testing.assert_close(dict(model.named_parameters()), expected)
    ranks.assert_identical(model.parameters())


def case_trainer_with_local_steps_ends_with_the_best_model_as_it_was_saved():
    settings = dict.fromkeys(["save_strategy", "eval_strategy"], "steps")
    settings |= {"save_steps": 2, "eval_steps": 2, "max_steps": 3, "load_best_model_at_end": True}
    trainer = make_trainer("best", **settings)
    model = trained(trainer, "balanced", local_steps=4)
    assert_same(model, GPT2LMHeadModel.from_pretrained(trainer.state.best_model_checkpoint))


def case_trainer_flushes_clipped_and_at_the_last_rate():
    stock = trained(make_trainer(max_steps=1))
    trainer = make_trainer("model_only", max_steps=1, save_strategy="steps", save_only_model=True)
    assert_close(trained(trainer, "none", **LATE), stock)
    assert trainer.optimizer.param_groups[0]["lr"] == 0
    saved = folder("model_only") / "checkpoint-1"
    assert_close(GPT2LMHeadModel.from_pretrained(saved), stock)
    assert not (saved / FEEDBACK_FOLDER).exists()

    assert_close(trained(make_trainer("stopped", [Stopper()]), "none", **LATE), stock)
    resumed = trained(make_trainer(), "none", folder("stopped") / "checkpoint-1", **LATE)
    assert_same(resumed, trained(make_trainer(), "none", **LATE))


def case_trainer_leaves_the_best_model_as_it_was_saved():
    steps = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    trainer = make_trainer("best", [Stopper()], load_best_model_at_end=True, **steps)
    model = trained(trainer, "safe", **LATE)
    assert_same(model, GPT2LMHeadModel.from_pretrained(trainer.state.best_model_checkpoint))


def case_trainer_checkpoints_before_a_step_without_feedback():
    class Early(TrainerCallback):
        """Saves where the Trainer's own just-in-time checkpoints may."""

        def on_pre_optimizer_step(self, args, state, control, **_):
            trainer._save_checkpoint(trainer.model, trial=None)

    trainer = make_trainer("early", [Early()], max_steps=2)
    with pytest.warns(UserWarning, match="between backward"):
        trained(trainer, "sign", warmup_steps=0)
    assert (folder("early") / "checkpoint-1/optimizer.pt").exists()
    assert not (folder("early") / "checkpoint-1" / FEEDBACK_FOLDER).exists()


def case_trainer_refusals():
    trainer = make_trainer()
    with pytest.raises(TypeError, match=r"takes a transformers\.Trainer, not GPT2LMHeadModel"):
        compress(trainer.model)
    # Neither starts without a GPU, so these are the marks that they would leave.
    for mark, option in [("is_fsdp_enabled", "fsdp"), ("is_deepspeed_enabled", "deepspeed")]:
        setattr(trainer, mark, True)
        with pytest.raises(ValueError, match=f"Leave {option}= out"):
            compress(trainer)
