"""`compression="auto"`: its choices on a modelled link, and its switches on in-process ranks."""

import logging
import random
from unittest import mock

import internals
import numpy as np
import pytest
import torch
from inprocess import on_ranks
from small_training import Rank, assert_same, recipe, replicas, sgd, slope

from hvd_sparse import CompressedAllreduce, parse_spec
from hvd_sparse.reducer.autotune import WINDOW_STEPS, LevelSearch, typical_step
from hvd_sparse.reducer.metrics import Sample

LEVELS = parse_spec("auto:balanced").levels
NAMES = [str(level) for level in LEVELS]


@pytest.mark.parametrize(
    ("typed", "levels"),
    [
        ("auto", "none bf16 quant:8 quant:4"),
        (" Auto : Balanced", "none bf16 quant:8 quant:4 sign"),
        ("auto:extreme", "none bf16 quant:8 quant:4 sign lowrank:32,bits=4,ratio=100.0"),
        ("auto=topk:1%,decay=0.5", "none bf16 quant:8 quant:4 sign topk:0.01,decay=0.5"),
        ("auto:fp16", "none fp16"),
        ("auto:none", "none"),
    ],
)
def test_the_levels_end_at_the_ceiling(typed, levels):
    spec = parse_spec(typed)
    assert [str(level) for level in spec.levels] == levels.split()
    assert parse_spec(str(spec)) == spec


def test_mistakes_name_the_remedy():
    with pytest.raises(ValueError, match="the nearest is balanced"):
        parse_spec("auto:balnced")
    with pytest.raises(ValueError, match="as in auto:balanced"):
        parse_spec("auto:auto")
    with pytest.raises(ValueError, match="Name a method, such as quant:4"):
        CompressedAllreduce("auto")


def choices(gbits, compute=0.3, megabytes=51, latency=0.003, codec=0.02, seed=0):
    """The level after each window, with a fifth of noise on every figure."""
    search, noise = LevelSearch(3, [level.byte_share for level in LEVELS]), random.Random(seed)
    for gbit in gbits:
        transfer = 8e-3 * megabytes * LEVELS[search.level].byte_share / gbit
        transit, overlap = transfer + 8 * latency, compute / 2
        wait = max(transit - overlap, 0.02 * transfer + latency)
        figures = (compute, codec, wait, transit, overlap)
        yield NAMES[search.choose(Sample(*(x * noise.uniform(0.9, 1.1) for x in figures)), 4)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("gbit", "level"),
    [(25, "none"), (2.2, "bf16"), (1.1, "quant:8"), (0.6, "quant:4"), (0.1, "sign")],
)
def test_it_settles_on_the_mildest_method_that_hides_the_exchange(gbit, level, seed):
    levels = list(choices([gbit] * 200, seed=seed))
    assert set(levels[5:]) == {level}


@pytest.mark.parametrize("seed", range(5))
def test_it_follows_a_link_that_drops_and_recovers_within_50_steps(seed):
    levels = list(choices([1.1] * 12 + [0.1] * 12 + [1.1] * 12, seed=seed))
    late = 50 // WINDOW_STEPS - 2  # one window may straddle the change
    assert set(levels[12 + late : 24]) == {"sign"}
    assert set(levels[24 + late :]) == {"quant:8"}


def test_it_follows_a_link_that_changes_slowly():
    levels = list(choices([0.1 * 1.03**window for window in range(200)]))
    assert list(dict.fromkeys(levels)) == NAMES[::-1]
    assert levels[-1] == "none"


def test_a_wait_that_is_all_latency_buys_no_compression():
    levels = list(choices([10] * 30, compute=0.01, megabytes=0.1, codec=1e-4))
    assert set(levels[8:]) == {"none"}


def test_a_slow_rank_and_a_pause_do_not_look_like_a_link():
    seconds = np.tile(np.float32([1, 0.1, 0, 0.2, 0.5]), (2, 8, 1))
    seconds[0, :, 2:4] += 3  # the first rank waits for the second
    seconds[:, 5, 0] = 60
    assert typical_step(seconds) == pytest.approx((1, 0.1, 0, 0.2, 0.5))


def scripted(*levels):
    """Each window moves to the next of these, whatever the timing."""

    def choose(self, sample, highest):
        self.windows = getattr(self, "windows", -1) + 1
        self.level = min(levels[self.windows], highest)
        return self.level

    return mock.patch.object(LevelSearch, "choose", choose)


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_switch_is_set_compression_at_one_step_on_all_ranks(staleness, caplog):
    def train(transport, by_hand):
        spec = "safe" if by_hand else "auto:balanced"
        rank, methods = Rank(transport, compression=spec, staleness=staleness, warmup_steps=0), []
        for steps, following in ((9, "sign"), (8, "none"), (2, "none")):
            methods += [rank.train(1).optimizer.stats().methods for _ in range(steps)]
            if by_hand:
                rank.optimizer.set_compression(following)
        assert methods == [("quant:4",)] * 9 + [("sign,decay=0.9",)] * 8 + [("none",)] * 2
        return rank

    with recipe(momentum_cap=0.3, decay=0.9), scripted(4, 0), caplog.at_level(logging.INFO):
        auto = replicas(lambda transport: train(transport, by_hand=False), hosts="aaa")
        start, first, second = caplog.messages
        assert_same(auto, replicas(lambda transport: train(transport, by_hand=True), hosts="aaa"))
    assert "chosen by auto:sign" in start
    assert "auto goes from quant:4 to sign after step 8" in first
    assert "auto goes from sign to none after step 16" in second


def test_a_level_waits_for_its_recipes_warmup():
    def train(transport):
        rank = Rank(transport, compression="auto:balanced")
        return [rank.train(1).optimizer.stats().methods[0] for _ in range(26)]

    with recipe(warmup_steps=20), scripted(4, 4, 4):
        assert on_ranks(train)[0] == ["quant:4"] * 25 + ["sign"]


def test_the_choice_is_saved_and_a_newcomer_adopts_it(tmp_path):
    def work(transport):
        Rank(transport, compression="auto").train(9).optimizer.save_feedback(tmp_path)
        rank = Rank(transport, compression="auto")
        rank.optimizer.load_feedback(tmp_path)
        if transport.rank == 1:
            internals.settings_of(rank.optimizer).clear()
        assert rank.train(1).optimizer.stats().methods == ("bf16",)
        return rank

    with scripted(1):
        replicas(work)


def test_nothing_is_lost_whatever_it_measures():
    def train(transport, spec):
        def make(weights):
            return sgd(weights, momentum=0)

        rank = Rank(transport, make, slope, compression=spec, momentum="keep", warmup_steps=0)
        rank.train(40).optimizer.set_compression("none")
        return rank.train(1)

    auto, dense = (replicas(lambda w, s=spec: train(w, s)) for spec in ("auto:balanced", "none"))
    torch.testing.assert_close(auto.model.state_dict(), dense.model.state_dict())
