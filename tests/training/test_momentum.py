"""`momentum="auto"`, and the rest of a recipe."""

import copy
import functools
import logging

import pytest
import torch
from inprocess import on_ranks
from small_training import (
    WHOLE,
    Rank,
    adam,
    assert_close,
    assert_same,
    recipe,
    replicas,
    sgd,
    slope,
    train,
)
from torch import optim

from hvd_sparse import DisagreementError
from hvd_sparse.codecs import parse_spec
from hvd_sparse.codecs.recipes import Recipe, recipe_for

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
partial = functools.partial


@pytest.fixture(autouse=True)
def _cap_of_a_half():
    with recipe(momentum_cap=0.5):
        yield


def plain(steps, make_optimizer):
    return Rank(None, make_optimizer).train(steps)


class OwnAdam(optim.AdamW):
    """A script's own subclass of a known optimizer."""

    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    "kind",
    [
        *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, OwnAdam),
        partial(optim.AdamW, fused=True),
        partial(optim.Adam, foreach=True, amsgrad=True),
    ],
)
def test_beta1_is_capped(kind):
    own = train(7, partial(kind, betas=(0.9, 0.95)), compression=WHOLE)
    assert_close(own, plain(7, partial(kind, betas=(0.5, 0.95))))
    assert own.optimizer.state_dict()["param_groups"][0]["betas"] == (0.9, 0.95)


def test_tensors_as_options_stay_the_users():
    betas, rate = (torch.tensor(0.9), torch.tensor(0.95)), torch.tensor(0.01)
    own = train(4, partial(adam, betas=betas), compression=WHOLE)
    assert_close(own, plain(4, partial(adam, betas=(0.5, 0.95))))
    assert own.group["betas"][0] is betas[0]
    own = train(4, partial(sgd, lr=rate), compression=WHOLE)
    assert_close(own, plain(4, partial(sgd, lr=0.05, momentum=0.5)))
    assert own.group["lr"] is rate
    assert (betas[0], rate) == (0.9, 0.01)


SGD_OPTIONS = [{}, {"nesterov": True}, {"dampening": 0.6}, {"weight_decay": 0.3}, {"fused": True}]


@pytest.mark.parametrize("options", SGD_OPTIONS, ids=str)
def test_sgd_is_capped_at_a_higher_rate(options):
    own = train(6, partial(sgd, **options), compression=WHOLE)
    assert_close(own, plain(6, partial(sgd, lr=0.05, momentum=0.5, **options)))
    assert (own.group["lr"], own.group["momentum"]) == (0.01, 0.9)


def steady(model, step, rank):
    return sum(weight.sum() for weight in model.values())


@pytest.mark.parametrize("cap", [0.5, 0.0])
@pytest.mark.parametrize("options", SGD_OPTIONS[:3] + SGD_OPTIONS[4:], ids=str)
def test_sgd_keeps_its_pace_as_the_cap_begins_and_ends(cap, options):
    gain = (1 - options.get("dampening", 0)) / (1 - 0.9)

    def work(transport):
        rank = Rank(transport, partial(sgd, **options), steady, compression="none")
        for weight in rank.model.values():  # as after many such steps
            rank.optimizer.state[weight]["momentum_buffer"] = torch.full_like(weight, gain)
        # With no momentum, all is delivered at once. So the buffer starts empty afterwards.
        for compression in ("none", WHOLE, WHOLE, "none" if cap else WHOLE):
            rank.optimizer.set_compression(compression)
            before = rank.model["body"].detach().clone()
            moved = before - rank.train(1).model["body"]
            torch.testing.assert_close(moved, torch.full_like(moved, 0.01 * gain))
        buffer = rank.optimizer.state[rank.model["body"]]["momentum_buffer"]
        torch.testing.assert_close(buffer, torch.full_like(buffer, gain if cap else 0))
        return rank

    with recipe(momentum_cap=cap):
        replicas(work)


@pytest.mark.parametrize("make_optimizer", [sgd, adam])
def test_a_state_dict_is_all_that_a_resume_needs(make_optimizer):
    def work(transport):
        first = Rank(transport, make_optimizer, compression=WHOLE).train(3)
        second = Rank(transport, make_optimizer, compression=WHOLE)
        second.model.load_state_dict(first.model.state_dict())
        second.optimizer.load_state_dict(first.optimizer.state_dict())
        second.steps = first.steps
        return second.train(3)

    assert_same(replicas(work), train(6, make_optimizer, compression=WHOLE))


def test_a_momentum_schedule_is_capped_only_where_it_is_higher():
    def cycled(transport):
        rank = Rank(transport, adam, compression=WHOLE)
        schedule = optim.lr_scheduler.OneCycleLR(rank.optimizer, 0.1, 10, base_momentum=0.2)
        rank.seen = []
        for _ in range(9):
            rank.seen.append(own := rank.group["betas"])
            if transport is None:
                rank.group["betas"] = min(own[0], 0.5), own[1]
            rank.train(1)
            schedule.step()
        return rank

    own, expected = replicas(cycled), cycled(None)
    assert_close(own, expected)
    assert own.seen == expected.seen
    assert min(own.seen)[0] < 0.5 < max(own.seen)[0]


def test_closures_and_post_hooks_see_the_users_values():
    def work(transport):
        rank, seen = Rank(transport, compression=WHOLE), []

        def look(*_):
            seen.append((rank.group["lr"], rank.group["momentum"]))

        rank.optimizer.register_step_post_hook(look)
        for _ in range(3):
            rank.optimizer.step(lambda: (look(), rank.backward())[1])
        assert seen == [(0.01, 0.9)] * 6
        return rank

    assert_same(replicas(work), train(3, compression=WHOLE))


def test_a_step_that_raises_restores_the_users_values():
    def work(transport):
        rank = Rank(transport, compression=WHOLE).train(1)
        state = copy.deepcopy(rank.optimizer.state_dict())
        rank.optimizer.register_step_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            rank.train(1)
        assert rank.optimizer.state_dict()["param_groups"] == state["param_groups"]
        torch.testing.assert_close(rank.optimizer.state_dict()["state"], state["state"])

    on_ranks(work)


def test_what_is_left_alone():
    assert_close(train(4, compression=WHOLE, momentum="keep"), plain(4, sgd))
    assert_close(train(4, compression=WHOLE, exclude="*"), plain(4, sgd))
    assert_close(train(4, compression=WHOLE, warmup_steps=4), plain(4, sgd))
    low = partial(sgd, momentum=0.3)
    assert_close(train(4, low, compression=WHOLE), plain(4, low))
    (lone,) = on_ranks(
        lambda transport: Rank(transport, loss=steady, compression=WHOLE).train(4), "a"
    )
    assert_same(lone, Rank(None, loss=steady).train(4))


def test_a_group_with_no_compressed_parameter_is_left_alone():
    def grouped(parameters, **first):
        return sgd([{"params": parameters[:2], **first}, {"params": parameters[2:]}])

    expected = plain(4, partial(grouped, lr=0.05, momentum=0.5))
    assert_close(train(4, grouped, compression=WHOLE), expected)


def test_an_unknown_optimizer_gets_one_warning():
    rmsprop = partial(optim.RMSprop, momentum=0.9, eps=1)

    def work(transport):
        rank = Rank(transport, rmsprop, compression=WHOLE).train(2)
        rank.optimizer.load_state_dict(rank.optimizer.state_dict())  # so they agree again
        return rank.train(2)

    with pytest.warns(UserWarning, match='RMSprop is left alone.*momentum="keep"') as caught:
        own = replicas(work)
    assert len(caught) == 2  # one on each rank
    assert_close(own, plain(4, rmsprop))
    train(1, rmsprop, compression=WHOLE, momentum="keep")
    train(1, rmsprop, compression="quant:4")


def test_the_recipes_decay_yields_to_the_specs_and_to_keep():
    def trained(compression, **options):
        return train(4, sgd, slope, compression=compression, **options)

    decayed, whole = trained("topk:0.1,decay=0.5"), trained("topk:0.1")
    assert not torch.equal(decayed.model["body"], whole.model["body"])
    with recipe(momentum_cap=0.5, decay=0.5):
        assert_same(trained("topk:0.1"), decayed)
        assert_same(trained("topk:0.1,decay=1"), whole)
        kept = trained("topk:0.1", momentum="keep")
    assert_same(kept, trained("topk:0.1,decay=1", momentum="keep"))


def test_the_recipes_warmup_is_the_default():
    expected = [train(4, compression="topk:0.1", warmup_steps=steps) for steps in (2, 0)]
    assert not torch.equal(*(replica.model["body"] for replica in expected))
    with recipe(momentum_cap=0.5, warmup_steps=2):
        assert_same(train(4, compression="topk:0.1"), expected[0])
        assert_same(train(4, compression="topk:0.1", warmup_steps=0), expected[1])


def test_the_cap_begins_with_the_first_compressed_step():
    expected = plain(2, adam)
    expected.group["betas"] = 0.5, 0.999
    assert_close(train(4, adam, compression=WHOLE, warmup_steps=2), expected.train(2))


def test_one_log_line_says_what_is_in_effect(caplog):
    def work(transport):
        rank = Rank(transport, compression={"head": "quant:8", "*": "topk:0.01"}).train(2)
        rank.optimizer.load_state_dict(rank.optimizer.state_dict())
        rank.train(2).optimizer.set_compression("none")
        return rank.train(2)

    with caplog.at_level(logging.INFO, "hvd_sparse"), recipe(momentum_cap=0.5, decay=0.9):
        replicas(work)
    assert caplog.messages == [
        "hvd_sparse on 2 ranks: quant:8 on 1 tensor and topk:0.01,decay=0.9 on 1 tensor;"
        " staleness=0; warmup_steps=0; momentum=auto: momentum is at most 0.5 during step(), at"
        " the same lr / (1 - momentum)",
        "hvd_sparse on 2 ranks: nothing is compressed; staleness=0; warmup_steps=0;"
        " momentum=auto: the optimizer is left alone",
    ]


def test_the_ranks_compare_the_setting():
    def work(transport):
        with pytest.raises(DisagreementError, match="momentum: auto on rank 0; keep on rank 1"):
            Rank(transport, momentum=["auto", "keep"][transport.rank]).train(1)

    on_ranks(work)


def test_a_number_is_refused():
    with pytest.raises(ValueError, match=r'"auto" or "keep", not 0\.9'):
        train(1, momentum=0.9)


@pytest.mark.parametrize("family", ["sgd", "adam", None])
@pytest.mark.parametrize("spec", ["none", "quant:8", "quant:4"])
def test_mild_methods_have_no_recipe(spec, family):
    assert recipe_for(parse_spec(spec), family) == Recipe()
