"""Forms of the Python interface that a release's manual has shown, on in-process ranks."""

import dataclasses
import json
import logging
import time

import horovod.torch as stock
import pytest
import torch
import torch.distributed as dist
from inprocess import on_ranks
from safetensors import safe_open
from small_training import Rank, adam, assert_same, noise, replicas, sgd, slope, train

import hvd_sparse
import hvd_sparse.torch as hvd
from hvd_sparse import CompressedAllreduce, parse_spec
from hvd_sparse.transport.local import make_local_transports


@pytest.mark.parametrize(
    ("options", "result"),
    [
        ({}, 1.5),
        ({"op": "average"}, 1.5),
        ({"op": hvd.Average}, 1.5),
        ({"op": dist.ReduceOp.AVG}, 1.5),
        ({"op": "sum"}, 3),
        ({"op": hvd.Sum}, 3),
        ({"op": dist.ReduceOp.SUM}, 3),
    ],
)
def test_each_way_to_name_the_ops_reduction(options, result):
    def work(transport):
        allreduce = CompressedAllreduce("none", process_set=transport, **options)
        return allreduce(torch.full((3,), transport.rank + 1.0)).tolist()

    assert on_ranks(work) == [[result] * 3] * 2


def test_the_ops_defaults_match_a_peer_that_spells_them_out():
    def work(transport):
        arguments = ("quant:4", "allreduce", "average") if transport.rank else ()
        return CompressedAllreduce(*arguments, process_set=transport, timeout=20)(noise((5000,), 0))

    first, second = on_ranks(work)
    assert torch.equal(first, second)
    assert 0.01 < (first - noise((5000,), 0)).std() < 0.2


def test_the_op_refuses_auto():
    with pytest.raises(ValueError, match="Name a method, such as quant:4"):
        CompressedAllreduce("auto")


def test_the_variable_gives_the_timeout_unless_the_script_does(monkeypatch):
    def late_sum(**options):
        def work(transport):
            allreduce = CompressedAllreduce("none", op="sum", process_set=transport, **options)
            time.sleep(0.5 * transport.rank)
            return allreduce(torch.ones(1)).item()

        return on_ranks(work)

    monkeypatch.setenv("HVD_SPARSE_TIMEOUT", "0.05")
    without_its_peer = CompressedAllreduce(process_set=make_local_transports("aa")[0])
    with pytest.raises(hvd_sparse.StallError):
        without_its_peer(torch.ones(1))
    assert late_sum(timeout=None) == [2, 2]
    monkeypatch.setenv("HVD_SPARSE_TIMEOUT", "none")
    assert late_sum() == [2, 2]


def test_the_errors_can_be_caught_by_their_documented_bases():
    assert issubclass(hvd_sparse.StallError, hvd_sparse.ExchangeError)
    assert issubclass(hvd_sparse.ExchangeError, stock.HorovodInternalError)
    assert issubclass(hvd_sparse.DisagreementError, RuntimeError)
    assert issubclass(hvd_sparse.FeedbackError, ValueError)
    for error in (hvd_sparse.DisagreementError, hvd_sparse.FeedbackError):
        assert not issubclass(error, stock.HorovodInternalError)  # Elastic mode would retry it.


@pytest.mark.parametrize(
    ("preset", "spec"),
    [
        ("safe", "quant:4"),
        ("balanced", "sign"),
        ("extreme", "lowrank:32,bits=4,ratio=100"),
        ("extreme,ratio=20", "lowrank:32,bits=4,ratio=20"),
        ("auto", "auto:safe"),
    ],
)
def test_a_preset_stands_for_its_spec(preset, spec):
    assert parse_spec(preset) == parse_spec(spec)


def test_options_after_auto_belong_to_its_ceiling():
    assert parse_spec("auto:topk:0.01,decay=0.8").levels[-1] == parse_spec("topk:0.01,decay=0.8")


def test_a_spec_is_immutable_and_works_wherever_its_text_does():
    def trained(form):
        def work(transport):
            rank = Rank(transport, compression=form("quant:2")).train(2)
            rank.optimizer.set_compression({"head": form("quant:8"), "*": form("topk:0.1")})
            rank.train(2).optimizer.set_compression(form("bf16"))
            return rank.train(2)

        return replicas(work)

    assert_same(trained(parse_spec), trained(str))
    with pytest.raises(dataclasses.FrozenInstanceError):
        parse_spec("sign").decay = 0.5


def test_stats_have_every_documented_field():
    # In one process, an exchange takes time only on the rank that comes first.
    trained = on_ranks(lambda transport: Rank(transport, compression="quant:4").train(3))
    stats = max((rank.optimizer.stats() for rank in trained), key=lambda own: own.exchange_seconds)
    fields = ["steps", "bytes_sent", "dense_bytes", "collectives", "residual_norm"]
    fields += [f"{stage}_seconds" for stage in ("encode", "wait", "decode", "exchange")]
    flat = stats.flat()
    for field in fields:
        assert flat[f"hvd_sparse/{field}"] == getattr(stats, field) > 0
    assert flat["hvd_sparse/buckets/quant_4"] == stats.methods.count("quant:4") > 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.steps = 0


@pytest.mark.parametrize(("level", "lines"), [(logging.NOTSET, 1), (logging.WARNING, 0)])
def test_the_loggers_level_silences_rank_zeros_line(level, lines, caplog, capsys):
    with caplog.at_level(level, "hvd_sparse"):
        train(2)
    assert capsys.readouterr().err.count("hvd_sparse on 2 ranks: quant:4") == lines


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("is_saved_with_it", [True, False])
def test_feedback_loads_with_or_without_a_wrappers_prefix(prefix, is_saved_with_it, tmp_path):
    def wrapped(transport, has_prefix):
        rank = Rank(transport, lambda weights: sgd(weights, momentum=0), slope)
        named = [(prefix * has_prefix + name, weight) for name, weight in rank.model.items()]
        hvd.DistributedOptimizer(
            rank.optimizer, named, "topk:0.1", process_set=transport, timeout=60
        )
        return rank

    def work(transport):
        saver = wrapped(transport, is_saved_with_it).train(2)
        saver.optimizer.save_feedback(str(tmp_path))  # A folder may be given as text.
        loader = wrapped(transport, not is_saved_with_it)
        loader.model.load_state_dict(saver.model.state_dict())
        loader.optimizer.load_feedback(str(tmp_path))
        loader.steps = saver.steps
        assert_same(saver.train(2), loader.train(2))

    on_ranks(work)


def test_the_index_names_the_level_of_auto(tmp_path):
    on_ranks(
        lambda transport: (
            Rank(transport, compression="auto").train(1).optimizer.save_feedback(tmp_path)
        )
    )
    with safe_open(tmp_path / "feedback-index.safetensors", "pt") as index:
        level = json.loads(index.metadata()["contents"])["settings"]["auto_rung"]
    assert ["none", "bf16", "quant:8", "quant:4"][level] == "quant:4"


def test_a_delayed_gradient_can_be_flushed_through_a_scaler():
    def work(transport, scale):
        rank = Rank(transport, adam, slope, compression="none", staleness=1, momentum="keep")
        scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=scale), rank.optimizer
        optimizer.zero_grad()
        scaler.scale(slope(rank.model, 0, transport.rank)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.flush(step=False)
        scaler.unscale_(optimizer)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        return rank

    flushed, plain = (
        replicas(lambda transport: work(transport, 1024.0)),
        Rank(None, adam, slope).train(1),
    )
    states = (rank.optimizer.state_dict()["state"] for rank in (flushed, plain))
    torch.testing.assert_close(*states)


@pytest.mark.parametrize(
    ("name", "arguments"), [("SGD", (0.1, 0.9)), ("AdamW", (0.1, (0.8, 0.9), 1e-3, 0.2))]
)
def test_a_sparse_optimizer_takes_over_from_torchs_and_hands_back(name, arguments):
    plain, sparse = getattr(torch.optim, name), getattr(hvd_sparse.optim, f"Sparse{name}")

    def trained(kinds):
        weight, state = noise((50,), 0).requires_grad_(), None
        for step, kind in enumerate(kinds):
            optimizer = kind([weight], *arguments)
            if state is not None:
                optimizer.load_state_dict(state)
            weight.grad = noise((50,), 1 + step)
            optimizer.step()
            state = optimizer.state_dict()
        return weight

    torch.testing.assert_close(trained([sparse, plain, sparse]), trained([plain] * 3))
