"""The optimizer's side of `nesterov=`, `dgc` and `rescale=lr`."""

import functools

import pytest
import torch
from inprocess import on_ranks
from small_training import (
    RANKS,
    WHOLE,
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
    train,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
partial = functools.partial
bare_sgd = partial(sgd, momentum=0)


@pytest.fixture(autouse=True)
def _no_recipe():
    with recipe():
        yield


def nesterov_on_the_matrices(parameters, lr, momentum, **rest):
    matrices = {"params": parameters[:2], "lr": lr, "momentum": momentum, "nesterov": True}
    return sgd([matrices, {"params": parameters[2:]}], **rest)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("momentum", "rate"), [(0.9, 0.01), (0.5, 0.05)])
def test_nesterov_replaces_sgds_momentum_at_the_users_effective_step(momentum, rate, fused):
    own = train(6, partial(sgd, fused=fused), compression=f"{WHOLE},nesterov={momentum}")
    reference = partial(nesterov_on_the_matrices, lr=rate, momentum=momentum)
    assert_close(own, Rank(None, reference).train(6))
    (group,) = own.optimizer.state_dict()["param_groups"]
    assert (group["params"], group["lr"], group["momentum"]) == ([0, 1, 2], 0.01, 0.9)
    assert len(own.optimizer.state) == 3


def test_nesterov_is_textbook_under_keep():
    own = train(6, bare_sgd, compression=f"{WHOLE},nesterov=0.9", momentum="keep")
    reference = partial(nesterov_on_the_matrices, lr=0.01, momentum=0.9)
    expected = Rank(None, lambda parameters: reference(parameters))
    expected.optimizer.param_groups[1]["momentum"] = 0
    assert_close(own, expected.train(6))


def test_nesterov_replaces_adams_first_moment():
    def split(parameters):
        return adam([{"params": parameters[:2], "betas": (0.0, 0.999)}, {"params": parameters[2:]}])

    expected, means = Rank(None, split, slope), {"body": 0, "head": 0}
    for _ in range(5):
        expected.backward()
        for name in means:
            gradient = expected.model[name].grad
            means[name] = 0.8 * means[name] + 0.2 * gradient
            gradient.copy_(0.2 * gradient + 0.8 * means[name])
        expected.optimizer.step()
    assert_close(train(5, adam, slope, compression=f"{WHOLE},nesterov=0.8"), expected, 1e-4)


def steady(model, step, rank):
    return slope(model, 0, 0)


@pytest.mark.parametrize("spec", ["topk:0.1,nesterov=0.5", "dgc:0.1,momentum=0.5,ramp=0"])
def test_the_weights_keep_their_pace_and_a_switch_gives_them_no_kick(spec):
    def work(transport):
        rank = Rank(transport, sgd, steady, compression=spec).train(60)
        rank.optimizer.set_compression(WHOLE)
        rank.group.update(lr=0.1, momentum=0)
        return rank.train(1)

    moved = make_model()["body"] - replicas(work).model["body"]
    steps = float((moved / target("body", 0, 0)).detach().median()) / 0.1
    # DGC's masking drops the momentum of what it sends.
    assert (50 if "dgc" in spec else 60.4) < steps < 61


def test_dgc_follows_its_ramp_from_the_end_of_the_warmup():
    def sent(transport, compression, warmup_steps=0):
        rank = Rank(transport, compression=compression, warmup_steps=warmup_steps)
        totals = [rank.train(1).optimizer.stats().bytes_sent for _ in range(9)]
        return [after - before for before, after in zip([0, *totals], totals, strict=False)]

    ramp, _ = on_ranks(partial(sent, compression="dgc:0.01,ramp=6"))
    flat, _ = on_ranks(partial(sent, compression="dgc:0.01,ramp=0"))
    late, _ = on_ranks(partial(sent, compression="dgc:0.01,ramp=6", warmup_steps=2))
    assert ramp == sorted(ramp, reverse=True)
    assert ramp[5] > ramp[6] == flat[0]
    assert len(set(ramp)) > 2
    assert late[2:] == ramp[:-2]


def follow(rank, rates):
    for rate in rates:
        rank.group["lr"] = rate
        rank.train(1)
    return rank


def drained(transport, compression, rates, make_optimizer=bare_sgd):
    """Ends with a step that delivers all that is unsent, at the last rate."""
    rank = follow(Rank(transport, make_optimizer, slope, compression=compression), rates)
    rank.optimizer.set_compression("none")
    return rank.train(1)


@pytest.mark.parametrize("hosts", ["aa", "aaa"])
def test_rescale_gives_each_gradient_the_rate_of_its_own_step(hosts):
    def trained(compression):
        rates = [0, 0, 0.1, 0.2, 0.2, 0.01, 0.05]
        return replicas(partial(drained, compression=compression, rates=rates), hosts=hosts)

    assert_close(trained("topk:0.01,rescale=lr"), trained("none"))
    with pytest.raises(AssertionError):
        assert_close(trained("topk:0.01"), trained("none"))


def test_rescale_follows_each_groups_own_rate():
    def grouped(parameters):
        return bare_sgd([{"params": parameters[:1]}, {"params": parameters[1:]}])

    work = partial(drained, rates=[0.1, 0.02, 0.3], make_optimizer=grouped)
    specs = "topk:0.01,rescale=lr", "none"
    assert_close(*(replicas(partial(work, compression=spec)) for spec in specs))


@pytest.mark.parametrize("zero", [0, 1e-30])
def test_rescale_is_safe_at_a_rate_of_zero(zero):
    def work(transport):
        rank = Rank(transport, bare_sgd, slope, compression="topk:0.01,rescale=lr")
        follow(rank, [0.1, 0.1, zero, zero])
        assert rank.model["body"].grad.abs().max() < 50
        before = rank.model["body"].detach().clone()
        follow(rank, [0.1]).optimizer.set_compression("none")
        moved = before - rank.train(1).model["body"]
        late = sum(target("body", step, sender) for step in (4, 5) for sender in range(RANKS))
        torch.testing.assert_close(moved, 0.1 * late / RANKS)
        return rank

    replicas(work)


@pytest.mark.parametrize(
    "spec", ["topk:0.01,rescale=lr", "lowrank:2,nesterov=0.9,rescale=lr", "dgc:0.01,ramp=4"]
)
def test_a_resume_is_exact(spec, tmp_path):
    rates = [0.01, 0.02, 0.03, 0.003, 0.01, 0.02]

    def resumed(transport):
        first = follow(Rank(transport, compression=spec), rates[:3])
        first.optimizer.save_feedback(tmp_path)
        second = Rank(transport, compression=spec)
        second.model.load_state_dict(first.model.state_dict())
        second.optimizer.load_state_dict(first.optimizer.state_dict())
        second.optimizer.load_feedback(tmp_path)
        second.steps = first.steps
        return follow(second, rates[3:])

    straight = replicas(lambda transport: follow(Rank(transport, compression=spec), rates))
    assert_same(replicas(resumed), straight)
