"""Every release must open the samples beside this file. Never rewrite one.

Two ranks saved format-1/ from `pieces_of`, and later formats after six steps of `with_local_steps`.
lightning.ckpt and fsdp-shards/ are of the jobs in tests/ddp/tiny_jobs.py, and are loaded in
tests/ddp/, by framework_lightning_cases.py and saving_cases.py.
"""

import io
from pathlib import Path

import internals
import pytest
import saves
import torch
from inprocess import on_ranks
from safetensors.torch import load_file
from trainee import Ledger, drain

import hvd_sparse.torch as hvd
from hvd_sparse.allreduce.feedback import Piece

FOLDER = Path(__file__).parent / "format-1"
SHAPES = {"fc.weight": (64, 64), "größe/0": (3,)}
STEP, ORDER, SETTINGS = 7, ["größe/0", "fc.weight"], {"example": [0.5, "text", None]}


def pieces_of(rank):
    return {
        "fc.weight": [
            Piece("basis", 0, torch.tensor([1.0, -2.0, 3.0, -4.0, 5.0])),
            Piece("carrier", 0, torch.arange(4096.0) * (rank + 1)),
            Piece("momentum", 4094, torch.tensor([100.0, 200.0 + rank])),
            Piece("owner", 2048 * rank, torch.tensor([0.5, 0.25])),
        ],
        "größe/0": [Piece("loose", 0, torch.tensor([1.0, 2.0, 3.0 + rank]))],
    }


def as_lists(feedback):
    return {
        name: sorted((role, start, values.tolist()) for role, start, values in pieces)
        for name, pieces in feedback.items()
    }


def test_each_rank_gets_what_it_saved(tmp_path):
    def run(transport):
        optimizer = Ledger(SHAPES, transport).optimizer
        optimizer.load_feedback(FOLDER)
        optimizer.save_feedback(tmp_path)
        index, feedback = saves.read_index(tmp_path), saves.read_pieces(tmp_path, transport.rank)
        assert (index["step"], index["order"], index["settings"]) == (STEP, ORDER, SETTINGS)
        assert as_lists(feedback) == as_lists(pieces_of(transport.rank))

    on_ranks(run, "ab")


@pytest.mark.parametrize("hosts", ["a", "ab", "aabb"])
def test_its_unsent_sum_arrives(hosts):
    weight = torch.arange(4096.0) * 3
    weight[[0, 1, 2048, 2049]] += torch.tensor([0.5, 0.25, 0.5, 0.25])
    expected = {"fc.weight": weight.view(64, 64), "größe/0": torch.tensor([2.0, 4.0, 7.0])}
    for delivered in on_ranks(lambda transport: drain(SHAPES, transport, FOLDER), hosts):
        torch.testing.assert_close(delivered, expected, rtol=0, atol=0)


def with_local_steps(transport):
    weight = torch.nn.Parameter(torch.zeros(4, 8))
    options = {"process_set": transport, "local_steps": 4, "timeout": 60}
    adamw = torch.optim.AdamW([weight], lr=0.1)
    return weight, hvd.DistributedOptimizer(adamw, [("w", weight)], "balanced", **options)


@pytest.mark.parametrize("version", [2, 3])
def test_each_rank_gets_its_local_steps_back(tmp_path, version):
    folder = FOLDER.with_name(f"format-{version}")

    def run(transport):
        tensors = load_file(path := saves.rank_file(folder, transport.rank))
        packed = tensors.pop("own").numpy().tobytes() if version == 2 else None
        own = torch.load(io.BytesIO(packed) if packed else path.with_suffix(".own"))
        weight, optimizer = with_local_steps(transport)
        optimizer.load_feedback(folder)
        found = {
            "weights": {"w": weight.detach()},
            "optimizer": {"w": optimizer.state[weight]},
            **internals.outer_state(optimizer),
        }
        torch.testing.assert_close(found, {part: own[part] for part in found}, rtol=0, atol=0)
        optimizer.save_feedback(tmp_path)
        since_the_sync = saves.read_index(tmp_path)["settings"]["local_steps"]["steps"]
        assert (since_the_sync, optimizer.state[weight]["step"]) == (2, 6)
        unsent = float(torch.cat(list(tensors.values())).norm())
        assert optimizer.stats().residual_norm == pytest.approx(unsent) != 0
        before = weight.tolist()
        assert optimizer.flush()
        return before, weight.tolist()

    (first, first_flushed), (second, second_flushed) = on_ranks(run, "ab")
    assert first != second
    assert first_flushed == second_flushed
