"""What holds under every front end. The launches of tests/ddp and tests/torch both run these."""

import contextlib
import copy
import functools
import json
import os
from unittest import mock

import balanced_training
import ranks
import torch
from files_of_a_step import assert_few_files_run
from front_ends import STEPS, Job, adam, assert_same, noise, slopes, wrap

from hvd_sparse import cli

STRATEGIES = {"every_step": {}, "stale": {"staleness": 1}, "local_steps": {"local_steps": 3}}
SPECS = [
    "fp16", "bf16", "quant:2", "sign", "dither:4", "topk:0.01,bits=4", "blocktopk:0.05",
    "randomk:0.1", "dgc:0.01,ramp=2", "lowrank:2,bits=4", "sign,nesterov=0.9,rescale=lr",
]  # fmt: skip


def case_every_method_keeps_the_replicas_identical():
    for index, spec in enumerate(SPECS):
        job = Job(spec, make_optimizer=adam, warmup_steps=1, staleness=index % 2).train()
        assert job.exchange.flush() == index % 2
        ranks.assert_identical(job.module.parameters())
        assert spec.split(":")[0].split(",")[0] in job.exchange.stats().methods[0]


def case_the_recipe_caps_the_momentum_during_a_step_only():
    job = Job("balanced", warmup_steps=2)
    seen = []
    init_group = job.optimizer._init_group
    job.optimizer._init_group = lambda group, *a: (
        seen.append(group["momentum"]) or init_group(group, *a)
    )
    job.train()
    assert seen == [0.9, 0.9, 0.5, 0.5]
    assert job.optimizer.param_groups[0]["momentum"] == 0.9


@ranks.variants(globals(), strategy=STRATEGIES)
def auto_switches_on_all_ranks_at_once(strategy):
    job = Job("auto:balanced", warmup_steps=None, **STRATEGIES[strategy]).train(range(20))
    job.exchange.flush()
    ranks.assert_identical(job.module.parameters())
    assert len(set(ranks.gather(job.exchange.stats().methods))) == 1


@ranks.variants(globals(), strategy=STRATEGIES, spec=("balanced", "extreme"))
def a_resume_is_exact(strategy, spec):
    folder = ranks.folder(f"{strategy} {spec}")
    unbroken, resumed = (Job(spec, make_optimizer=adam, **STRATEGIES[strategy]) for _ in range(2))
    unbroken.train().exchange.save_feedback(folder)
    resumed.module.load_state_dict(unbroken.module.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(unbroken.optimizer.state_dict()))
    resumed.exchange.load_feedback(folder)
    for job in (resumed, unbroken):
        job.train(range(STEPS, 2 * STEPS)).exchange.flush()
    assert_same(resumed, unbroken)


def reduce_and_drop(job, loss):
    loss.backward()
    getattr(job.optimizer, "synchronize", lambda: None)()
    job.optimizer.zero_grad()


def case_with_staleness_a_script_that_drops_a_pass_before_each_step_still_learns():
    job = slopes("none", staleness=1)
    for step in range(10):
        job.optimizer.zero_grad()
        reduce_and_drop(job, 1e4 * job.model(50 + step))
        job.train([step], lambda model, step: model(step))
    job.exchange.flush()
    # The habit shows only after two steps, whose late gradients are lost.
    expected = sum(noise((64, 80), step, rank) for step in range(2, 10) for rank in range(2)) / 2
    torch.testing.assert_close(-job.module.first.detach(), expected, rtol=0, atol=2e-4)


def case_with_staleness_a_refused_spike_goes_even_while_another_optimizer_steps():
    job, other = slopes("none", staleness=1), torch.optim.SGD([torch.zeros(1)], lr=1)
    refusals = 0
    reduce_and_drop(job, job.model(0))  # from here on, a dropped result is restored
    other.step()
    for step in range(30):
        job.optimizer.zero_grad()
        (job.model(step) * (1e6 if step == 2 else 1)).backward()
        getattr(job.optimizer, "synchronize", lambda: None)()
        other.step()
        if job.module.first.grad.abs().max() > 1e3:
            refusals += 1
            continue
        with getattr(job.optimizer, "skip_synchronize", contextlib.nullcontext)():
            job.optimizer.step()
    assert refusals == 17
    assert job.module.first.abs().max() < 1e3


def case_the_report_reads_its_trace():
    folder = ranks.folder("trace")
    with mock.patch.dict(os.environ, HVD_SPARSE_TRACE=str(folder)):
        Job("safe").train()
    ranks.gather("has trained")
    own = next(folder.glob(f"rank-{ranks.rank():05}.*"))
    events = json.loads(own.read_text())["traceEvents"]
    assert {"forward", "backward", "encode", "decode", "update"} <= {e.get("cat") for e in events}
    assert [e["args"]["step"] for e in events if e["name"] == "step"] == list(range(STEPS))
    if ranks.rank() == 0:
        assert not cli.main(["report", str(folder)])


def case_a_second_call_replaces_the_settings():
    job = Job("topk:0.01")
    second = wrap(job, "safe")
    assert_same(job.train(), Job("safe").train())
    ranks.assert_identical(job.module.parameters())
    if job.front_end == "ddp":
        assert job.exchange.stats().steps == 0
    else:
        assert second is job.exchange is job.optimizer


def case_a_step_runs_few_of_our_files():
    job = Job("safe").train()
    assert_few_files_run(lambda: job.train([STEPS]))


def case_a_slow_rank_gets_fewer_samples():
    job = Job(
        None, lambda: balanced_training.make_model()[0], functools.partial(torch.optim.SGD, lr=0.1)
    )
    is_ddp = job.front_end == "ddp"
    exchange = wrap(job, "none", **({} if is_ddp else {"backward_passes_per_step": 2}))
    no_sync = job.model.no_sync if is_ddp else contextlib.nullcontext
    balanced_training.check_on_real_ranks(job.model, job.optimizer, exchange, ranks.rank(), no_sync)
    if not is_ddp:
        import hvd_sparse.torch as hvd

        assert hvd.allreduce(torch.ones(()), op=hvd.Sum) == hvd.size()  # named by a count of calls
