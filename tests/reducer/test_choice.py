"""Specs by parameter glob, and `set_compression`."""

import functools
import os
from unittest import mock

import pytest
import torch
from inprocess import on_ranks
from small_training import (
    WHOLE,
    Rank,
    assert_close,
    assert_same,
    recipe,
    replicas,
    sgd,
    slope,
    train,
)

import hvd_sparse.torch as hvd
from hvd_sparse import DisagreementError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
bare_sgd = functools.partial(sgd, momentum=0)
TEXTBOOK = {"momentum": "keep", "warmup_steps": 0}


def weights(compression):
    return train(3, bare_sgd, slope, compression=compression, **TEXTBOOK).model


def assert_made_of(compression, **specs):
    mixed = weights(compression)
    for name, spec in specs.items():
        assert torch.equal(mixed[name], weights(spec)[name])


def test_the_first_match_wins_and_small_tensors_stay_exact():
    rules = {"he*": "quant:8", "*d*": "topk:0.01"}
    assert_made_of(rules, head="quant:8", body="topk:0.01")
    assert_made_of({"body": "none", "*": "quant:2"}, body="none", head="quant:2", bias="none")


def test_a_parameter_with_no_match_gets_the_default():
    assert_made_of({"head": "topk:0.01"}, head="topk:0.01", body="quant:4")
    with mock.patch.dict(os.environ, HVD_SPARSE_COMPRESSION="quant:2"):
        assert_made_of({"head": "topk:0.01"}, head="topk:0.01", body="quant:2")


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"tail": "none"}, r"compression\['tail'\] matches no parameter.*'body'"),
        ({"*": "quant:4", "head": "none"}, r"compression\['head'\] has no effect.*'\*' comes"),
    ],
)
def test_a_glob_with_no_effect_warns_at_the_callers_line(rules, words):
    with pytest.warns(UserWarning, match=words) as caught:
        on_ranks(lambda transport: Rank(transport, compression=rules), "a")
    assert caught[0].filename.endswith("small_training.py")


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"head": "gzip"}, r"compression\['head'\]: Bad compression spec 'gzip'"),
        ({"head": hvd.Compression.fp16}, r"compression\['head'\]: .*must be text"),
        ({0: "none"}, "keys of compression are globs"),
    ],
)
def test_bad_rules_change_nothing(rules, words):
    def work(transport):
        rank = Rank(transport, compression="topk:0.1").train(1)
        with pytest.raises(ValueError, match=words):
            rank.optimizer.set_compression(rules)
        return rank.train(1)

    assert_same(replicas(work), train(2, compression="topk:0.1"))


class Unchanged(hvd.Compression.none):
    """A script's own compressor, which changes nothing."""


@pytest.mark.parametrize(
    ("hosts", "native", "dtype", "last"),
    [
        ("aa", True, torch.float32, "none"),
        ("aaa", False, torch.float32, "none"),
        ("aabbc", True, torch.float32, {"*": "none"}),
        # These two end in Horovod's allreduce, which has no residual.
        ("aaa", True, torch.float64, "none"),
        ("aa", True, torch.float32, Unchanged),
    ],
)
def test_nothing_is_lost_from_one_method_to_the_next(hosts, native, dtype, last):
    """Plain SGD on a slope ends where the gradients add up to, whenever each part arrives."""
    stages = ["topk:0.01", {"head": "lowrank:2", "*": "topk:0.1"}, last, "topk:0.02", last]

    def work(transport, stages):
        rank = Rank(transport, bare_sgd, slope, dtype, compression=last, **TEXTBOOK).train(1)
        for compression in stages:
            rank.optimizer.set_compression(compression)
            rank.train(2)
        return rank

    def trained(stages):
        return replicas(functools.partial(work, stages=stages), hosts=hosts, native=native)

    dense = trained([last] * len(stages))
    assert_close(trained(stages), dense)
    with pytest.raises(AssertionError):
        assert_close(trained([*stages[:-1], "topk:0.02"]), dense)


def test_the_new_method_is_in_effect_at_once():
    def work(transport):
        rank = Rank(transport, compression="none", **TEXTBOOK).train(1)
        dense = rank.optimizer.stats().bytes_sent
        rank.optimizer.set_compression("topk:0.01")
        assert rank.train(1).optimizer.stats().bytes_sent - dense < dense / 30

    on_ranks(work)


def test_the_same_choice_again_needs_no_peer():
    def work(transport):
        rank = Rank(transport, compression="topk:0.1").train(1)
        rank.backward()
        if transport.rank == 0:
            rank.optimizer.set_compression({"*": "topk:10%"})
        rank.optimizer.step()
        return rank.train(1)

    assert_same(replicas(work), train(3, compression="topk:0.1"))


def test_ranks_that_differ_are_told_and_can_go_on():
    def work(transport, forgets):
        rank = Rank(transport, compression="topk:0.1", **TEXTBOOK).train(2)
        if forgets:
            if transport.rank == 1:
                rank.optimizer.set_compression("quant:8")
            with pytest.raises(
                DisagreementError, match=r"compression: topk:0\.1 on rank 0; quant:8 on rank 1"
            ):
                rank.train(1)
            rank.steps = 2
        rank.optimizer.set_compression("quant:8")
        return rank.train(2)

    assert_same(*(replicas(functools.partial(work, forgets=forgets)) for forgets in (True, False)))


def test_a_change_with_gradients_pending_is_refused():
    def work(transport):
        rank = Rank(transport).train(1)
        rank.backward()
        with pytest.raises(RuntimeError, match=r"between step\(\) and the next backward"):
            rank.optimizer.set_compression("none")
        rank.optimizer.step()
        return rank

    assert_same(replicas(work), train(2))


def test_a_step_has_the_momentum_of_the_method_that_reduced_its_gradients():
    def work(transport):
        rank = Rank(transport, compression=WHOLE).train(1)
        rank.backward()
        rank.optimizer.synchronize()
        if transport.rank == 0:
            rank.optimizer.set_compression("none")
        with rank.optimizer.skip_synchronize():
            rank.optimizer.step()
        return rank

    with recipe(momentum_cap=0.5):
        assert_same(replicas(work), train(2, compression=WHOLE))
