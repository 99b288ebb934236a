"""`staleness=1`, against plain torch that holds each gradient back by hand."""

import copy
import functools
import threading

import internals
import pytest
import ranks
import saves
import torch
from inprocess import on_ranks
from small_training import (
    Rank,
    adam,
    assert_close,
    assert_same,
    make_model,
    recipe,
    replicas,
    sgd,
    slope,
    target,
)

import hvd_sparse.torch as hvd
from hvd_sparse import DisagreementError
from hvd_sparse.codecs.recipes import STALE_STEPS_AHEAD, STALE_WARMUP_STEPS

SPECS = ["quant:4", "sign", "topk:0.05", "dgc:0.05,ramp=4", "lowrank:2,bits=4", "dither:4"]
stale = functools.partial(Rank, staleness=1, momentum="keep")


def by_hand(steps, make_optimizer, flush=True):
    rank, held = Rank(None, make_optimizer), [None] * 3
    for _ in range(steps + flush):
        rank.backward()
        for index, weight in enumerate(rank.model.values()):
            weight.grad, held[index] = held[index], weight.grad
        rank.optimizer.step()
    return rank


def flushed(rank):
    assert rank.optimizer.flush()
    return rank


@pytest.mark.parametrize("make", [sgd, functools.partial(torch.optim.AdamW, lr=0.01)])
@pytest.mark.parametrize("native", [True, False])
def test_a_step_applies_the_gradient_of_the_step_before(make, native):
    def train(transport):
        return stale(transport, make, compression="none").train(5)

    assert_close(replicas(train, native=native), by_hand(5, make, flush=False))
    assert_close(
        replicas(lambda transport: flushed(train(transport)), native=native), by_hand(5, make)
    )


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(("hosts", "native"), [("aa", True), ("aabbc", True), ("aaa", False)])
def test_the_same_gradients_arrive_a_step_later(spec, hosts, native):
    """Across the end of a warm-up, a flush in mid-run, and a change of method."""

    def train(transport, staleness):
        rank = stale(transport, sgd, slope, compression=spec, warmup_steps=2, staleness=staleness)
        assert rank.train(4).optimizer.flush() == staleness
        assert not rank.optimizer.flush()
        rank.train(2).optimizer.set_compression("quant:2")
        rank.train(2).optimizer.flush()
        return rank

    late, prompt = (
        replicas(functools.partial(train, staleness=n), hosts=hosts, native=native) for n in (1, 0)
    )
    assert_same(late, prompt)


def test_a_step_ends_before_the_peer_has_sent_and_the_front_layers_go_first(tmp_path):
    started, first_is_done = [], threading.Event()

    def before_launch(bucket):
        if bucket.rank == 0:
            started.append(bucket.names[0])
        else:
            assert first_is_done.wait(30)

    def train(transport):
        rank = stale(transport, groups=3).train(1)
        first_is_done.set()
        rank.train(1).optimizer.save_feedback(tmp_path)

    with internals.watch_launches(before_launch):
        on_ranks(train)
    assert started == 2 * saves.read_index(tmp_path)["order"][::-1]


@pytest.mark.parametrize("spec", ["sign", "lowrank:2", "none"])
@pytest.mark.parametrize("native", [True, False])
def test_a_checkpoint_is_exact_and_changes_nothing(spec, native, tmp_path):
    def make(transport):
        return stale(transport, adam, compression=spec, warmup_steps=1, momentum="auto")

    def save(transport):
        rank = make(transport).train(3)
        rank.optimizer.save_feedback(tmp_path)
        saved[transport.rank] = copy.deepcopy(
            (rank.model.state_dict(), rank.optimizer.state_dict())
        )
        return flushed(rank.train(3))

    def resume(transport, steps):
        rank = make(transport)
        rank.model.load_state_dict(saved[0][0])
        rank.optimizer.load_state_dict(copy.deepcopy(saved[0][1]))
        rank.optimizer.load_feedback(tmp_path)
        rank.steps = 3
        return flushed(rank.train(steps))

    saved, where = {}, {"hosts": "aaa", "native": native}
    unbroken = replicas(lambda transport: flushed(make(transport).train(6)), **where)
    assert_same(replicas(save, **where), unbroken)
    assert_same(replicas(lambda transport: resume(transport, 3), **where), unbroken)
    stopped = replicas(lambda transport: flushed(make(transport).train(3)), **where)
    assert_same(replicas(lambda transport: resume(transport, 0), **where), stopped)


@pytest.mark.parametrize(("hosts", "staleness"), [("aaa", 1), ("aa", 0), ("a", 1)])
def test_another_job_applies_the_saved_gradient_once(hosts, staleness, tmp_path):
    make = functools.partial(stale, make_optimizer=functools.partial(sgd, momentum=0), loss=slope)

    def save(transport):
        rank = make(transport, compression="none").train(1)
        rank.optimizer.save_feedback(tmp_path)
        return flushed(rank)

    def resume(transport):
        rank = make(transport, compression="none", staleness=staleness)
        rank.optimizer.load_feedback(tmp_path)
        for _ in range(2):
            rank.optimizer.zero_grad()
            rank.optimizer.step()
        return rank

    saver = replicas(save)
    assert_same(replicas(resume, hosts=hosts), saver)


def test_a_newcomer_makes_all_ranks_drop_it():
    def train(transport):
        rank = stale(transport, compression="none").train(2)
        if transport.rank == 1:
            internals.become_newcomer(rank.optimizer, step=2)
        before = ranks.digest(rank.model.values())
        assert ranks.digest(rank.train(1).model.values()) == before
        return rank.train(2)

    replicas(train)


def test_parameters_may_be_frozen_and_thawed():
    def train(transport, staleness):
        plain = functools.partial(sgd, momentum=0)
        rank = stale(transport, plain, slope, compression="none", staleness=staleness)
        rank.model["head"].requires_grad_(False)
        rank.train(2).model["head"].requires_grad_(True)
        rank.train(2).model["bias"].requires_grad_(False)
        rank.train(2).optimizer.flush()
        return rank

    late, prompt = (replicas(functools.partial(train, staleness=n)).model for n in (1, 0))
    assert ranks.digest([late["head"], late["body"]]) == ranks.digest(
        [prompt["head"], prompt["body"]]
    )


def test_an_overflow_skips_one_step_and_halves_the_scale_once():
    def train(transport):
        rank, scaler = stale(transport, compression="sign"), torch.amp.GradScaler("cpu", 4.0)
        scales = []
        for step in range(7):
            rank.optimizer.zero_grad()
            loss = slope(rank.model, step, transport.rank)
            scaler.scale(loss * (torch.inf if step in (2, 3) and transport.rank else 1)).backward()
            scaler.step(rank.optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [4, 4, 4, 2, 2, 2, 2]
        with pytest.raises(RuntimeError, match=r"still scaled\. Call flush\(step=False\)"):
            rank.optimizer.flush()
        assert rank.optimizer.flush(step=False)
        with rank.optimizer.skip_synchronize():
            scaler.step(rank.optimizer)
        assert not rank.optimizer.flush()
        return rank

    with recipe():
        assert all(weight.isfinite().all() for weight in replicas(train).model.values())


def test_a_discarded_gradient_never_reaches_the_weights():
    def train(transport):
        rank = stale(transport)
        before = ranks.digest(rank.model.values())
        for _ in range(4):
            rank.backward()
            rank.optimizer.synchronize()
        assert not rank.optimizer.flush()
        assert ranks.digest(rank.model.values()) == before

    on_ranks(train)


def ahead_by_hand(weight, gradients, kind, beta=0.9, rate=0.01):
    """One late step for each gradient. The step uses the momentum as if it came thrice."""
    mean, squares, used = 0, 0, beta ** (1 + STALE_STEPS_AHEAD)
    for step, gradient in enumerate(gradients, start=1):
        ahead = used * mean + (1 - used) * gradient
        mean, squares = beta * mean + (1 - beta) * gradient, 0.999 * squares + 0.001 * gradient**2
        if kind is sgd:
            weight = weight - rate * ahead / (1 - beta)
        else:
            root = (squares / (1 - 0.999**step)).sqrt() + 1e-8
            weight = weight - rate * ahead / (1 - used**step) / root
    return weight, mean / (1 - beta) if kind is sgd else mean


@pytest.mark.parametrize(("kind", "key"), [(sgd, "momentum_buffer"), (adam, "exp_avg")])
def test_the_recipe_looks_ahead_and_the_state_keeps_the_users_momentum(kind, key):
    def train(transport):
        rank = Rank(transport, kind, slope, compression="none", staleness=1, warmup_steps=0)
        if kind is sgd:  # torch would start it at the first gradient, and not at zero
            for weight in rank.model.values():
                rank.optimizer.state[weight][key] = torch.zeros_like(weight)
        return flushed(rank.train(5))

    rank = replicas(train)
    gradients = [(target("body", step, 0) + target("body", step, 1)) / 2 for step in range(5)]
    found = rank.model["body"], rank.optimizer.state[rank.model["body"]][key]
    torch.testing.assert_close(found, ahead_by_hand(make_model()["body"], gradients, kind))
    assert rank.group.get("momentum") == 0.9 or rank.group["betas"][0] == 0.9


def test_only_a_momentum_gets_a_warmup_and_that_is_not_delayed():
    def train(transport):
        plain = Rank(transport, functools.partial(sgd, momentum=0), staleness=1).train(1)
        assert plain.optimizer.flush()
        rank = Rank(transport, adam, staleness=1).train(STALE_WARMUP_STEPS)
        assert not rank.optimizer.flush()
        assert_close(rank, Rank(None, adam).train(STALE_WARMUP_STEPS))
        assert rank.train(1).optimizer.flush()

    on_ranks(train)


def test_mistakes_name_the_remedy():
    def work(transport):
        for options, message in [
            ({"staleness": 2}, "must be 0 or 1, not 2"),
            ({"staleness": "1"}, "must be 0 or 1, not '1'"),
            ({"compression": hvd.Compression.fp16}, "needs a spec"),
            ({"make_optimizer": torch.optim.LBFGS}, "Use staleness=0"),
            ({"op": hvd.Adasum}, "does not work with op=hvd.Adasum"),
        ]:
            with pytest.raises(ValueError, match=message):
                stale(transport, **options)
        rank = stale(transport).train(1)
        rank.backward()
        with pytest.raises(RuntimeError, match=r"flush\(\) was called after backward"):
            rank.optimizer.flush()
        rank.optimizer.step()
        with pytest.raises(DisagreementError, match="staleness: 0 on rank 0; 1 on rank 1"):
            Rank(transport, staleness=transport.rank).train(1)

    on_ranks(work)
