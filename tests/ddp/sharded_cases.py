"""FSDP2 on two nodes of two ranks, held against its own hybrid sharding."""

import copy
import functools
import os
import time
import warnings

import internals
import pytest
import ranks
import sharded_programs
import torch
import torch.distributed as dist
from front_ends import STEPS, WIDTH, adam, loss_of, mlp, noise, sgd
from sharded_programs import SWITCHES, Backward, Forward, Run, Step, across, mesh
from tcp_counters import bytes_sent_by
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.utils.checkpoint import checkpoint

from hvd_sparse import DisagreementError, LoadBalancingBatchSampler
from hvd_sparse.ddp import compress

PROGRAMS = round(6 * float(os.environ.get("HVD_SPARSE_TEST_PROGRAMS", "1")))
SEED = os.environ.get("HVD_SPARSE_TEST_SEED", "")


class Network(nn.Module):
    """One of its shards is empty, and two are uneven."""

    def __init__(self, is_reentrant=None):
        super().__init__()
        self.blocks = mlp(2)
        self.blocks.append(nn.Sequential(nn.Linear(WIDTH, 131), nn.Linear(131, WIDTH)))
        self.gain = nn.Parameter(torch.ones(1, WIDTH))
        self.is_reentrant = is_reentrant

    def forward(self, values):
        values = values * self.gain
        for block in self.blocks:
            if self.is_reentrant is None:
                values = block(values)
            else:
                values = checkpoint(block, values, use_reentrant=self.is_reentrant)
        return values + 0


class Job:
    """With `compression=None` it is stock FSDP, which reduces between the nodes itself."""

    def __init__(self, compression, make_optimizer=sgd, is_reentrant=None, fsdp=None, **options):
        torch.manual_seed(0)
        self.model = Network(is_reentrant)
        for part in (*self.model.blocks, self.model):
            own_mesh = mesh() if compression is None else mesh()["within"]
            fully_shard(part, mesh=own_mesh, **(fsdp or {}))
        self.optimizer = make_optimizer(self.model.parameters())
        if compression is not None:
            options = {"timeout": 60, "warmup_steps": 0, "group": across(), **options}
            self.exchange = compress(self.model, self.optimizer, compression, **options)

    def train(self, steps=range(STEPS)):
        for step in steps:
            self.optimizer.zero_grad()
            loss_of(self.model, step).backward()
            self.optimizer.step()
        return self

    def shards(self):
        return [weight.detach().to_local().clone() for weight in self.model.parameters()]


def assert_close(one, other, tolerance=2e-5):
    torch.testing.assert_close(one.shards(), other.shards(), rtol=tolerance, atol=tolerance)


def check(train=Job.train, specs=("safe",), tolerance=2e-5, **options):
    """`none` must equal stock FSDP, and a lossy method must leave the replicas identical."""
    stock, lossless = (Job(spec, **options) for spec in (None, "none"))
    train(stock)
    train(lossless)
    assert_close(lossless, stock, tolerance)
    for spec in specs:
        train(job := Job(spec, **options))
        ranks.assert_identical(job.shards(), across())
        stats = job.exchange.stats()
        assert stats.bytes_sent < stats.dense_bytes
        assert stats.residual_norm > 0
        assert stats.steps == lossless.exchange.stats().steps


def case_plain_training():
    check(specs=["safe", "balanced", "extreme"])


def case_a_divide_factor_is_for_all_ranks():
    def train(job):
        for part in (*job.model.blocks, job.model):
            part.set_force_sum_reduction_for_comms(True)  # Gloo cannot multiply as it sums
            part.set_gradient_divide_factor(16.0)
        job.train()

    check(train, specs=())


def case_the_wire_carries_what_stats_says():
    stock, job = (Job(spec).train([0]) for spec in (None, "safe"))
    before = job.exchange.stats()
    saved = bytes_sent_by(stock.train) - bytes_sent_by(job.train)
    after = job.exchange.stats()
    dense, sent = after.dense_bytes - before.dense_bytes, after.bytes_sent - before.bytes_sent
    assert sent < dense / 5
    assert saved == pytest.approx(dense - sent, rel=0.1)


def case_accumulation_and_clipping():
    def train(job, skips_sync):
        for step in range(2):
            job.optimizer.zero_grad()
            for index in range(2):
                job.model.set_requires_gradient_sync(index == 1 or not skips_sync)
                loss_of(job.model, 2 * step + index).backward()
            assert nn.utils.clip_grad_norm_(job.model.parameters(), 0.5).full_tensor() > 0.5
            job.optimizer.step()
        if hasattr(job, "exchange"):
            assert job.exchange.stats().steps == (2 if skips_sync else 4)

    check(functools.partial(train, skips_sync=True))
    check(functools.partial(train, skips_sync=False))


def case_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
    check(lambda job: job.train([0]), fsdp={"mp_policy": policy})


def case_activation_checkpoints_change_nothing():
    plain = Job("sign").train()
    for is_reentrant in (False, True):
        job = Job("sign", is_reentrant=is_reentrant).train()
        assert job.exchange.stats().steps == STEPS
        assert_close(job, plain, 0)


def case_flush_applies_the_delayed_gradient():
    job = Job("none", staleness=1, momentum="keep")
    start = job.shards()
    torch.testing.assert_close(job.train([0]).shards(), start, rtol=0, atol=0)
    job.optimizer.zero_grad()
    assert job.exchange.flush()
    assert not job.exchange.flush()
    assert_close(job, Job(None).train([0]))

    job = Job("safe", adam, staleness=1).train()
    assert job.exchange.flush()
    ranks.assert_identical(job.shards(), across())


def case_a_resume_with_feedback_is_exact():
    def resumed(source, feedback):
        job = Job("sign", staleness=1)
        job.model.load_state_dict(source.model.state_dict())
        job.optimizer.load_state_dict(copy.deepcopy(source.optimizer.state_dict()))
        if feedback:
            job.exchange.load_feedback(feedback)
        return job.train([2, 3])

    folder = ranks.folder("sharded")
    first = Job("sign", staleness=1).train([0, 1])
    first.exchange.save_feedback(folder)
    exact, forgetful = resumed(first, folder), resumed(first, None)
    assert_close(exact, first.train([2, 3]), 0)
    assert ranks.digest(forgetful.shards()) != ranks.digest(first.shards())


@torch.no_grad()
def average_over_nodes(job):
    for weight in job.model.parameters():
        dist.all_reduce(shard := weight.to_local(), group=across())
        shard /= 2


def case_local_steps_are_local_sgd():
    """Each node trains a sharded model by itself, and every third step they are averaged."""
    job, by_hand = Job("none", local_steps=3, momentum="keep"), Job("none")
    internals.detach(by_hand.exchange)
    for steps in (range(3), range(3, 6), [6]):
        job.train(steps), by_hand.train(steps)
        assert job.exchange.flush() == (len(steps) == 1)
        average_over_nodes(by_hand)
        assert_close(job, by_hand)
        ranks.assert_identical(job.shards(), across())


def case_a_divide_factor_is_for_all_ranks_under_local_steps_too():
    job, plain = (Job("none", local_steps=2, momentum="keep") for _ in range(2))
    for part in (*job.model.blocks, job.model):
        part.set_force_sum_reduction_for_comms(True)
        part.set_gradient_divide_factor(4.0)
    assert_close(job.train(), plain.train())


def case_local_steps_resume_exactly_between_two_syncs():
    folder = ranks.folder("local")
    first, resumed = (Job("balanced", adam, local_steps=3) for _ in range(2))
    first.train(range(4)).exchange.save_feedback(folder)
    resumed.exchange.load_feedback(folder)
    assert_close(resumed.train(range(4, 8)), first.train(range(4, 8)), 0)


def case_a_state_dict_between_two_syncs_holds_one_model():
    job = Job("balanced", adam, local_steps=3).train(range(4))
    ranks.assert_identical([held.to_local() for held in job.model.state_dict().values()], across())
    assert job.exchange.stats().steps == 2


def case_a_late_sync_is_merged_between_the_next_gradient_and_its_update():
    job, by_hand = Job("none", local_steps=3, momentum="keep", staleness=1), Job("none")
    internals.detach(by_hand.exchange)
    by_hand.train(range(3))
    by_hand.optimizer.register_step_pre_hook(lambda *_: average_over_nodes(by_hand))
    assert_close(job.train(range(4)), by_hand.train([3]))


def case_a_save_while_a_late_sync_travels_holds_one_model_and_resumes_exactly():
    folder = ranks.folder("late")
    first, resumed = (Job("balanced", adam, local_steps=3, staleness=1) for _ in range(2))
    first.train(range(3)).exchange.save_feedback(folder)
    ranks.assert_identical(first.shards(), across())
    resumed.exchange.load_feedback(folder)
    assert_close(resumed.train(range(3, 8)), first.train(range(3, 8)), 0)


def case_a_distributed_checkpoint_cannot_mix_the_nodes_optimizer_state():
    job = Job("balanced", adam, local_steps=3).train(range(3))
    states = job.optimizer.state_dict()["state"].values()
    moments = [state[key].to_local() for state in states for key in ("exp_avg", "exp_avg_sq")]
    ranks.assert_identical(moments, across())


def case_a_node_may_skip_a_step_for_an_inf_in_one_shard():
    job = Job("balanced", adam, local_steps=3)
    for step in range(6):
        job.optimizer.zero_grad()
        loss = loss_of(job.model, step)
        # Until the backward pass, FSDP leaves the root's weights whole. The gain is in one shard.
        factor = torch.inf if (step, dist.get_rank()) == (2, 3) else 0
        (loss + factor * job.model.gain.sum()).backward()
        if nn.utils.clip_grad_norm_(job.model.parameters(), 1.0).full_tensor().isfinite():
            job.optimizer.step()
        dist.barrier()
    ranks.assert_identical(job.shards(), across())
    assert job.exchange.stats().steps == 2


def case_an_evaluation_after_a_flush_sees_the_synced_weights():
    job = Job("safe", local_steps=3).train(range(2))
    with torch.no_grad():
        job.model(noise((2, WIDTH), 0, rank=0))  # FSDP keeps the root's parameters gathered
        assert job.exchange.flush()
        ranks.assert_identical([job.model(noise((2, WIDTH), 0, rank=0))])


def case_a_dropped_result_never_reaches_the_weights():
    job = Job("sign", momentum="keep")
    loss_of(job.model, 9).backward()
    assert_close(job.train(), Job("sign", momentum="keep").train(), 0)


def plain_step(data, expert=0):
    return Step([Backward([Forward(data, expert)])])


def assert_matches_stock(script, **options):
    """Under `none` a script's gradients must be those of hybrid sharding."""
    stock, lossless = (script(Run(spec, **options)) for spec in (None, "none"))
    torch.testing.assert_close(lossless, stock, rtol=1e-4, atol=1e-4)


def case_buckets_leave_during_the_backward_pass():
    run = Run("safe")
    in_flight = []

    def pause(*_):
        dist.barrier()
        time.sleep(0.1)  # for the status allreduce

    def watch(_, __, output):
        if output.requires_grad:
            output.register_hook(
                lambda _: in_flight.append(internals.buckets_in_flight(run.exchange))
            )

    run.model.experts[1:].requires_grad_(False)
    run.step(plain_step(0))
    run.model.experts[0].register_full_backward_pre_hook(pause)
    run.model.first[0].register_forward_hook(watch)
    for is_reentrant in (None, False, True):
        run.step(Step([Backward([Forward(1, is_reentrant=is_reentrant)])], evaluates=True))
    assert len(in_flight) == 3
    assert min(in_flight) > 0


def case_an_accumulation_crosses_the_nodes_once():
    run = Run("safe")
    run.step(plain_step(0))
    once = run.exchange.stats().bytes_sent
    for count, switch in enumerate(SWITCHES, 2):
        # Each pass has two forward passes, as a preference loss has.
        pair = [Forward(1, repeats=2), Forward(2)]
        run.step(Step([Backward(pair, switch), Backward(pair, switch), Backward(pair)]))
        assert run.exchange.stats().bytes_sent == count * once


def case_a_graph_from_before_the_last_backward_pass():
    def script(run, reuses=True):
        run.step(plain_step(0))
        run.optimizer.zero_grad()
        early = run.loss(Forward(1))
        run.backward(Backward([Forward(2)], "set_requires_gradient_sync"))
        run.model.set_requires_gradient_sync(True)
        (run.loss(Forward(3)) + (early if reuses else 0)).backward()
        return run.gradients()

    assert_matches_stock(script)
    ranks.assert_identical(script(Run("sign")).values(), across())
    if across().rank() == 0:
        with pytest.raises(DisagreementError, match="it must do so on all nodes"):
            script(Run("sign"))
    else:
        script(Run("sign"), reuses=False)


def case_a_pass_that_raises_is_dropped_with_what_was_deferred():
    def fail(*_):
        raise MemoryError

    def script(run):
        run.step(plain_step(0))
        for register in (
            nn.Module.register_full_backward_pre_hook,
            nn.Module.register_forward_hook,
        ):
            run.backward(Backward([Forward(1)], "set_requires_all_reduce"))
            with register(run.model.first[2], fail), pytest.raises(MemoryError):
                run.backward(Backward([Forward(2)]))
            run.model.reset_iter_state()
            gradients = run.step(plain_step(3))
        return gradients

    if hasattr(FSDPModule, "reset_iter_state"):  # without it, FSDP itself does not recover
        assert_matches_stock(script)


def case_an_unused_expert_keeps_its_residual():
    def second_gradient(steps_between, sets_to_none):
        run = Run("sign", momentum="keep")
        start = run.shards()
        run.step(plain_step(0))
        for data in range(steps_between):
            gradients = run.step(Step([Backward([Forward(data, expert=1)])], sets_to_none))
            assert (name not in gradients) if sets_to_none else not gradients[name].any()
        run.set_shards(start)
        sent = run.step(plain_step(0))[name]
        run.exchange.set_compression("none")
        run.optimizer.zero_grad()
        (0 * run.loss(Forward(0))).backward()
        return sent + run.gradients()[name]

    name = "experts.0.0.weight"
    for sets_to_none in (True, False):
        torch.testing.assert_close(second_gradient(2, sets_to_none), second_gradient(0, True))


def case_an_expert_that_one_node_used_is_updated_on_both():
    """Hybrid sharding would hang or mix the experts up, so the oracle is each node's own FSDP."""
    step = plain_step(1, expert=across().rank())
    alone = Run("none")
    singles = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    compress(alone.model, alone.optimizer, "none", group=singles[dist.get_rank()])
    own = alone.step(step)
    assert len(own) == len(alone.weights) - 4
    expected = {}
    for name, shard in alone.shards().items():
        if not name.startswith("experts.2"):
            expected[name] = own.get(name, torch.zeros_like(shard)) / 2
            dist.all_reduce(expected[name], group=across())
    torch.testing.assert_close(Run("none").step(step), expected)


def case_a_delayed_gradient_reaches_an_expert_and_no_other():
    run = Run("none", staleness=1, momentum="keep")
    steps = [run.step(plain_step(data, expert)) for data, expert in enumerate([0, 1, 1])]
    assert run.exchange.flush(step=False)
    steps.append(run.gradients())
    assert ["experts.0.0.bias" in step for step in steps[1:]] == [True, False, False]
    assert not any("experts.2.0.bias" in step for step in steps)
    stock = Run(None).step(plain_step(0))
    torch.testing.assert_close({name: steps[1][name] for name in stock}, stock)


def case_unequal_first_weights_are_the_first_nodes():
    node = across().rank()
    first, own = Run(None).shards(), Run(None, seed=node).shards()
    expected = Run(None).step(plain_step(0))

    def made_so():
        return Run("none", seed=node)

    def evaluated_on_one_node():
        run = made_so()
        if node == 1:
            with torch.no_grad():
                run.loss(Forward(0))
        return run

    def gathered_ahead():
        (run := evaluated_on_one_node()).model.first.unshard(async_op=True)
        return run

    def loaded_later():
        (run := Run("none", seed=7)).set_shards(own)
        return run

    def materialized_later():
        (run := Run("none", device="meta")).model.to_empty(device="cpu")
        run.set_shards(own)
        return run

    for make in (made_so, evaluated_on_one_node, gathered_ahead, loaded_later, materialized_later):
        run = make()
        run.backward(plain_step(0).passes[0])
        torch.testing.assert_close(run.shards(), first, rtol=0, atol=0)
        torch.testing.assert_close(run.gradients(), expected)


def case_so_are_unequal_buffers():
    job = Job("none")
    job.model.register_buffer("frequencies", noise((5,), 0, across().rank()))
    assert torch.equal(job.train([0]).model.frequencies, noise((5,), 0, 0))


def case_equal_first_weights_are_not_sent():
    equal, unequal = (Run("safe", seed=seed) for seed in (0, across().rank()))
    sent = [bytes_sent_by(lambda run=run: run.loss(Forward(0))) for run in (equal, unequal)]
    assert sent[1] - sent[0] > 0.9 * sum(shard.nbytes for shard in equal.shards().values())


def case_in_a_pipeline():
    """Two stages, each replicated on two nodes."""
    grid = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("stage", "across", "within"))
    index, replicas = grid["stage"].get_local_rank(), grid.get_group("across")

    def train(spec, schedule_type):
        torch.manual_seed(index)
        part = mlp(2)
        for module in (*part, part):
            fully_shard(module, mesh=grid["within"] if spec else grid["across", "within"])
        optimizer = sgd(part.parameters())
        if spec:
            exchange = compress(part, optimizer, spec, group=replicas, timeout=60)
        stage = PipelineStage(part, index, 2, torch.device("cpu"), group=grid.get_group("stage"))
        schedule = schedule_type(stage, 2, loss_fn=nn.MSELoss(reduction="sum"))
        for step in range(3):
            optimizer.zero_grad()
            inputs = noise((8, WIDTH), step, replicas.rank())
            schedule.step(target=inputs.abs()) if index else schedule.step(inputs)
            optimizer.step()
        assert not spec or exchange.stats().steps == 3
        return [weight.detach().to_local() for weight in part.parameters()]

    for schedule_type in (Schedule1F1B, ScheduleGPipe):
        torch.testing.assert_close(train("none", schedule_type), train(None, schedule_type))
    ranks.assert_identical(train("safe", Schedule1F1B), replicas)


def check_program(seed):
    folder = ranks.folder(f"programs/{seed}")
    sharded_programs.check(sharded_programs.generate(seed), folder)


for _index in range(PROGRAMS):
    globals()[f"case_program_{_index}"] = functools.partial(check_program, f"{SEED}/{_index}")


def case_refusals():
    with pytest.raises(ValueError, match="A sharded model needs group="):
        Job("safe", group=None)
    with pytest.raises(ValueError, match="Shard within each node only"):
        Job("safe", group=mesh().get_group("within"))
    with pytest.raises(ValueError, match="wait for each other inside FSDP"):
        LoadBalancingBatchSampler(range(8), 4, Job("safe").exchange)
    hybrid = Job(None)
    with pytest.raises(ValueError, match="Shard within each node only"):
        compress(hybrid.model, hybrid.optimizer, group=across())
    diagonals = [dist.new_group(members) for members in ([0, 3], [1, 2])]
    with pytest.raises(ValueError, match="hold different shards"):
        Job("safe", group=diagonals[dist.get_rank() in (1, 2)])

    model = Network()
    too_early = sgd(model.parameters())
    fully_shard(model.blocks[0], mesh=mesh()["within"])
    with pytest.raises(ValueError, match="gain is not sharded"):
        compress(model, sgd(model.parameters()), group=across())
    fully_shard(model, mesh=mesh()["within"])
    with pytest.raises(ValueError, match=r"made before fully_shard\(\)"):
        compress(model, too_early, group=across())


if __name__ == "__main__":
    warnings.filterwarnings("error", module="hvd_sparse")
    ranks.main(globals())
