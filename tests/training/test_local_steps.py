"""`local_steps` on in-process ranks. test_programs.py has its loops on real ones."""

import collections
import copy
import functools
import threading
import warnings
from unittest import mock

import internals
import pytest
import torch
from inprocess import on_ranks
from small_training import (
    Rank,
    adam,
    adamw,
    bowl,
    digest,
    local,
    make_model,
    noise,
    replicas,
    sgd,
    slope,
)

import hvd_sparse.torch as hvd
from hvd_sparse import DisagreementError, ExchangeError, LoadBalancingBatchSampler, StallError, cli
from hvd_sparse.codecs.recipes import Recipe


def flushed(rank):
    rank.optimizer.flush()
    return rank


def local_sgd(make_optimizer, nodes, periods):
    """Plain torch: each node steps on its ranks' mean loss, and then all ranks' weights average."""
    models = [make_model() for _ in nodes]
    optimizers = [make_optimizer(list(model.values())) for model in models]
    for period in periods:
        for node, model, optimizer in zip(nodes, models, optimizers, strict=True):
            for step in period:
                optimizer.zero_grad()
                (sum(bowl(model, step, rank) for rank in node) / len(node)).backward()
                optimizer.step()
        weighted = [model for node, model in zip(nodes, models, strict=True) for _ in node]
        mean = {n: sum(model[n].detach() for model in weighted) / len(weighted) for n in models[0]}
        for model in models:
            model.load_state_dict(mean)
    return models[0].state_dict()


@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
@pytest.mark.parametrize(("hosts", "nodes"), [("aaa", [[0], [1], [2]]), ("aba", [[0, 2], [1]])])
def test_with_no_compression_and_no_recipe_it_is_local_sgd(make_optimizer, hosts, nodes):
    def work(transport):
        return flushed(local(transport, make_optimizer, "none", 3, momentum="keep").train(8))

    expected = local_sgd(make_optimizer, nodes, [range(3), range(3, 6), range(6, 8)])
    torch.testing.assert_close(replicas(work, hosts=hosts).model.state_dict(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("compression", ["balanced", "extreme"])
def test_only_nodes_drift_and_only_between_exchanges(compression, dtype):
    def work(transport):
        rank = local(transport, compression=compression, dtype=dtype)
        digests = [digest(rank.train(1)) for _ in range(9)]
        assert [rank.optimizer.flush(), rank.optimizer.flush()] == [True, False]
        return [*digests, digest(rank)]

    for step, (a, b, c, d) in enumerate(zip(*on_ranks(work, "aabb"), strict=True), start=1):
        assert (a, c) == (b, d)
        assert (a == c) == (step in (4, 8, 10))


def test_bytes_are_counted_against_every_step_and_a_nodes_own_are_not():
    def work(transport):
        rank = local(transport, exclude="bias").train(3)
        assert rank.optimizer.stats().bytes_sent == 0
        return rank.train(5).optimizer.stats()

    stats = on_ranks(work)[0]
    assert stats.steps == 2
    assert 70 < stats.dense_bytes / stats.bytes_sent < 4 * 28.4
    assert sum(stats.bytes_sent for stats in on_ranks(work, "aabb")[:2]) < 1.1 * stats.bytes_sent


def test_a_bucket_leaves_before_the_later_pseudo_gradients_are_computed():
    events = collections.defaultdict(list)

    def note(event):
        events[threading.get_ident()].append(event)

    def work(transport):
        transport.is_ordered = True  # As under DDP, no bucket may overtake an earlier one.
        rank = local(transport).train(4)
        events[threading.get_ident()].clear()
        rank.train(4)
        return events[threading.get_ident()]

    with (
        internals.use_small_buckets(5000),
        internals.watch_pseudo_gradients(note),
        internals.watch_launches(lambda bucket: note("launch")),
    ):
        for own in on_ranks(work):
            assert own == ["body", "launch", "head", "bias", "launch"]


def test_a_warm_up_is_dense_training():
    def work(transport):
        rank = local(transport, warmup_steps=3).train(3)
        weights = copy.deepcopy(rank.model.state_dict())
        return weights, digest(rank.train(1)), digest(rank.train(3))

    (weights, fourth, seventh), other = on_ranks(work)
    torch.testing.assert_close(weights, Rank(None, adam).train(3).model.state_dict())
    assert (fourth != other[1], seventh) == (True, other[2])


def pure_noise(model, step, rank):
    return sum((w * noise(w.shape, 1 + 100 * step + rank)).sum() for w in model.values())


def same_slope(model, step, rank):
    return slope(model, step, 0)


@pytest.fixture
def no_outer_momentum():
    with internals.use_local_recipe(Recipe(momentum_cap=0.5)):
        yield


@pytest.mark.parametrize(
    ("compression", "outer_options"),
    [
        ("topk:1", {"lr": 0.01 * 0.75, "momentum": 0.25, "nesterov": True}),
        ("none", {"lr": 0.01 * 0.5, "momentum": 0.5}),
    ],
)
@internals.use_local_recipe(Recipe(0.5, outer_momentum=0.25))
def test_the_outer_step_is_nesterovs_under_a_strong_method_and_else_a_moving_average(
    compression, outer_options
):
    plain = functools.partial(sgd, momentum=0)
    rank = replicas(
        lambda transport: local(transport, plain, compression, loss=same_slope).train(12)
    )
    model = make_model()
    outer = torch.optim.SGD(model.values(), **outer_options)
    for begin in range(0, 12, 4):
        outer.zero_grad()
        sum(same_slope(model, step, 0) for step in range(begin, begin + 4)).backward()
        outer.step()
    torch.testing.assert_close(rank.model.state_dict(), model.state_dict())


@pytest.mark.usefixtures("no_outer_momentum")
@pytest.mark.parametrize(
    ("loss", "lr", "length"),
    [
        (pure_noise, 1e-4, 1),
        (same_slope, 1e-4, 1),
        (same_slope, 0.1, 1),
        (pure_noise, 0.1, 4**-0.25),
    ],
)
def test_adams_steps_are_as_long_as_dense_ones_unless_large_and_noisy(loss, lr, length):
    def moved(rank):
        before = rank.train(60).model["body"].detach().clone()
        return float((rank.train(20).model["body"].detach() - before).norm())

    def mean_loss(model, step, rank):
        return sum(loss(model, step, other) for other in range(4)) / 4

    dense = moved(Rank(None, functools.partial(adam, lr=lr, betas=(0.5, 0.999)), mean_loss))
    found = on_ranks(
        lambda transport: moved(
            local(transport, functools.partial(adam, lr=lr), "none", loss=loss)
        ),
        "aaaa",
    )[0]
    assert found == pytest.approx(length * dense, rel=0.1)


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 0.5), (torch.bfloat16, 1)])
def test_adams_local_steps_are_halved_unless_the_weights_would_round_them_away(dtype, share):
    def work(transport):
        rank = local(transport, functools.partial(adam, lr=0.5), dtype=dtype)
        before = rank.model["body"].detach().clone()
        moved = (rank.train(1).model["body"].detach() - before).abs().median().item()
        return moved, flushed(rank).group["lr"]

    assert on_ranks(work)[0] == pytest.approx((0.5 * share, 0.5), rel=0.02)


@pytest.mark.usefixtures("no_outer_momentum")
def test_sgd_keeps_its_pace_and_the_scripts_settings():
    def work(transport):
        rank = local(transport, functools.partial(sgd, momentum=0), "none", loss=slope).train(24)
        assert internals.outer_learning_rate(rank.optimizer) > 1.02
        assert rank.group["lr"] == 0.01
        return rank

    expected = Rank(None, functools.partial(sgd, momentum=0), slope).train(24)
    torch.testing.assert_close(replicas(work).model.state_dict(), expected.model.state_dict())


@pytest.mark.parametrize("compression", ["balanced", "extreme"])
def test_a_row_with_no_gradient_only_decays(compression):
    def loss(model, step, rank):
        return (model["body"][1::2] * noise((32, 80), 100 * step + rank)).sum()

    trained = replicas(lambda transport: local(transport, adamw, compression, loss=loss).train(24))
    expected = make_model()["body"][::2] * (1 - 0.01 * 0.5) ** 24
    torch.testing.assert_close(trained.model["body"][::2], expected, rtol=2e-6, atol=0)


def test_a_step_that_a_fused_optimizer_skips_decays_nothing():
    def work(transport):
        rank, scaler = (
            local(transport, functools.partial(adamw, fused=True)),
            torch.amp.GradScaler("cpu"),
        )
        for step in range(8):
            rank.optimizer.zero_grad()
            loss = (rank.model["body"][1::2] * noise((32, 80), 100 * step + transport.rank)).sum()
            scaler.scale(loss * (1 if step else torch.inf)).backward()
            scaler.step(rank.optimizer)
            scaler.update()
        return rank

    expected = make_model()["body"][::2] * (1 - 0.01 * 0.5) ** 7
    torch.testing.assert_close(replicas(work).model["body"][::2], expected, rtol=2e-6, atol=0)


def test_weight_decay_does_not_swallow_a_tiny_rate():
    def moved(weight_decay):
        tiny = functools.partial(adamw, lr=5e-7, weight_decay=weight_decay)
        rank = replicas(lambda transport: local(transport, tiny, loss=same_slope).train(32))
        return float((rank.model["body"] - make_model()["body"]).detach().abs().mean())

    assert moved(0.01) == pytest.approx(moved(0), rel=0.05)


def test_the_outer_rate_sees_changes_before_they_are_summed_in_place():
    def work(transport):
        rank = local(transport, compression="none", loss=pure_noise, dtype=torch.float64)
        internals.complete_outer_buckets_early(rank.optimizer)
        return internals.outer_learning_rate(rank.train(40).optimizer)

    assert on_ranks(work, "aaaa")[0] > 1.5


def test_a_frozen_layer_that_moves_on_by_its_momentum_stays_in_the_exchange():
    def work(transport):
        rank = local(transport).train(4)
        rank.model["head"].requires_grad_(False)
        for step in range(6):
            rank.optimizer.zero_grad(set_to_none=False)
            bowl(rank.model, step, transport.rank).backward()
            rank.optimizer.step()
        return flushed(rank)

    replicas(work)


def test_a_newcomer_takes_part_in_a_flush():
    veterans = on_ranks(lambda transport: local(transport).train(6), "ab")

    def work(transport):
        rank = veterans[transport.rank] if transport.rank < 2 else local(transport)
        internals.restart_local_steps(rank.optimizer, transport)
        return flushed(rank)

    replicas(work, hosts="abc")


def test_a_rank_that_rolls_back_does_not_leave_its_node_waiting():
    ahead, behind, _ = on_ranks(lambda transport: local(transport).train(4), "aab")
    internals.roll_back_local_steps(behind.optimizer)
    with pytest.raises(ExchangeError, match="has died"):
        ahead.train(1)


def test_a_node_skips_a_batch_by_stepping_without_it_and_is_told_so_otherwise():
    def work(transport):
        rank = local(transport).train(3)
        rank.backward()
        rank.optimizer.synchronize()
        if transport.rank == 1:
            rank.optimizer.zero_grad()
            rank.optimizer.step()
        else:
            with rank.optimizer.skip_synchronize():
                rank.optimizer.step()
        return rank

    first = replicas(work)
    internals.set_timeout(first.optimizer, 0.1)
    with pytest.raises(StallError, match=r"call zero_grad\(\) and then step"):
        first.train(4)


def test_weights_that_the_script_loads_are_not_taken_for_a_change():
    loaded = {name: 50 + weight for name, weight in make_model().state_dict().items()}

    def work(transport):
        rank = local(transport).train(6)
        rank.model.load_state_dict(loaded)
        return rank.train(6)

    torch.testing.assert_close(replicas(work).model.state_dict(), loaded, rtol=0, atol=0.3)


def test_a_script_that_keeps_writing_is_told_what_that_costs():
    def work(transport):
        rank = local(transport, local_steps=2)
        for _ in range(6):
            with torch.no_grad():
                rank.model["head"].neg_()
            rank.train(2)
        return rank

    with pytest.warns(UserWarning, match=r"changes head by more .* uncompressed"):
        replicas(work)


def test_a_clamp_in_every_step_costs_no_compression():
    def work(transport, clamps):
        rank = local(transport)
        rank.model["head"].data.clamp_(-1, 1)
        for _ in range(12):
            with torch.no_grad():
                rank.model["head"].clamp_(-1, 1) if clamps else None
            rank.train(1)
        return rank

    clamped, plain = (replicas(functools.partial(work, clamps=c)) for c in (True, False))
    assert clamped.optimizer.stats().bytes_sent == plain.optimizer.stats().bytes_sent


@pytest.mark.parametrize("make_optimizer", [sgd, adam])
def test_a_tensors_result_depends_on_no_other(make_optimizer):
    def trained(others_agree):
        def loss(model, step, rank):
            head = pure_noise({"head": model["head"]}, step, 0 if others_agree else rank)
            return pure_noise({"body": model["body"]}, step, rank) + head

        return replicas(lambda t: local(t, make_optimizer, loss=loss).train(40), hosts="aaaa")

    assert torch.equal(trained(True).model["body"], trained(False).model["body"])


def test_a_nodes_ranks_need_no_shared_folder():
    with mock.patch("tempfile.gettempdir", side_effect=AssertionError("no folder is shared")):
        replicas(lambda transport: local(transport).train(4), hosts="aab")


def test_ranks_that_start_apart_are_brought_together():
    def work(transport):
        rank = local(transport)
        rank.model["body"].data += transport.rank
        return rank.train(5)

    replicas(work)


def test_an_optimizer_with_no_recipe_gets_plain_averages_and_a_warning():
    rmsprop = functools.partial(torch.optim.RMSprop, lr=0.01, momentum=0.9)
    with pytest.warns(UserWarning, match="local_steps=4 trains best with little momentum"):
        rank = replicas(lambda transport: local(transport, rmsprop, "none").train(8))
    expected = local_sgd(rmsprop, [[0], [1]], [range(4), range(4, 8)])
    torch.testing.assert_close(rank.model.state_dict(), expected)


def test_a_rank_alone_trains_as_plain_torch():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (rank,) = on_ranks(lambda transport: local(transport, loss=same_slope).train(5), "a")
    assert not rank.optimizer.flush()
    assert digest(rank) == digest(Rank(None, adam, same_slope).train(5))


@pytest.mark.parametrize(
    ("option", "values"),
    [("local_steps", (4, 1)), ("local_steps", (4, 2)), ("warmup_steps", (0, 2))],
)
def test_ranks_that_differ_are_told(option, values):
    def work(transport):
        with pytest.raises(DisagreementError, match=option):
            local(transport, **{option: values[transport.rank]}).train(1)

    on_ranks(work)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"local_steps": 0}, "whole number, 1 or more, not 0"),
        ({"local_steps": "4"}, "whole number, 1 or more, not '4'"),
        ({"op": hvd.Sum}, "op=Sum, since"),
        ({"op": hvd.Adasum}, "op=hvd.Adasum"),
        ({"compression": hvd.Compression.fp16}, "one of Horovod's compressors"),
        ({"compression": "dgc:0.01"}, "is for gradients"),
        ({"compression": "auto:sign,nesterov=0.5"}, "is for gradients"),
        ({"make_optimizer": torch.optim.LBFGS}, "LBFGS's history"),
    ],
)
def test_what_cannot_work_is_refused_with_a_reason(options, reason):
    with pytest.raises(ValueError, match=reason):
        on_ranks(lambda transport: local(transport, **options), "a")


def test_the_load_balancing_sampler_is_refused():
    with pytest.raises(ValueError, match="each node steps on its own gradient"):
        on_ranks(
            lambda transport: LoadBalancingBatchSampler(range(8), 4, local(transport).optimizer),
            "a",
        )


def test_the_report_reads_their_trace(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HVD_SPARSE_TRACE", str(tmp_path))
    on_ranks(lambda transport: local(transport, warmup_steps=2).train(26), "aabb")
    assert cli.main(["report", str(tmp_path)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "4 local steps, 4 ranks, steps 0 to 25" in text
    assert "Steps 0 to 1 were dense because of the warm-up" in text
