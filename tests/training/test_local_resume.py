"""Saves and resumes with `local_steps`, on in-process ranks."""

import functools

import pytest
import saves
import torch
from inprocess import on_ranks
from small_training import Rank, adamw, digest, local, replicas, sgd, slope

from hvd_sparse import FeedbackError


def resumed(transport, folder, **options):
    """As a script does it: rank 0's checkpoint, and then the feedback."""
    rank = local(transport, **options)
    state = torch.load(folder / "state.pt")
    rank.model.load_state_dict(state["model"])
    rank.optimizer.load_state_dict(state["optimizer"])
    rank.optimizer.load_feedback(folder)
    rank.steps = state["steps"]
    return rank


def save(rank, transport, folder):
    rank.optimizer.save_feedback(folder)
    if transport.rank == 0:
        state = {"model": rank.model.state_dict(), "optimizer": rank.optimizer.state_dict()}
        torch.save({**state, "steps": rank.steps}, folder / "state.pt")
    return rank


@pytest.mark.parametrize(("saved_at", "staleness"), [(1, 0), (7, 0), (10, 0), (7, 1), (10, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resume_is_exact(tmp_path, saved_at, staleness, dtype):
    options = {"make_optimizer": adamw, "warmup_steps": 2, "dtype": dtype, "staleness": staleness}

    def unsaved(transport):
        return local(transport, **options).train(18)

    def unbroken(transport):
        rank = save(local(transport, **options).train(saved_at), transport, tmp_path)
        return rank.train(18 - saved_at)

    def broken(transport):
        return resumed(transport, tmp_path, **options).train(18 - saved_at)

    def digests(work):
        return [digest(rank) for rank in on_ranks(work, "aab")]

    assert digests(unsaved) == digests(unbroken) == digests(broken)


def test_a_damaged_own_state_is_refused(tmp_path):
    on_ranks(lambda transport: save(local(transport).train(6), transport, tmp_path))
    path = saves.rank_file(tmp_path, 1).with_suffix(".own")
    path.write_bytes(path.read_bytes()[:-1] + b"?")

    def work(transport):
        with pytest.raises(FeedbackError, match=r"rank-00001\.own is missing, truncated"):
            local(transport).optimizer.load_feedback(tmp_path)

    on_ranks(work)


def test_a_load_keeps_optimizer_state_that_belongs_to_no_parameter(tmp_path):
    def work(transport):
        optimizer = save(local(transport).train(6), transport, tmp_path).optimizer
        optimizer.state["count"] = {"step": torch.tensor(6.0)}
        optimizer.load_feedback(tmp_path)
        return dict(optimizer.state["count"])

    assert on_ranks(work) == [{"step": 6}] * 2


@pytest.mark.parametrize("hosts", ["aab", "ab", "abab", "a"])
def test_other_nodes_go_on_from_the_scripts_checkpoint(tmp_path, hosts):
    saved = on_ranks(lambda transport: save(local(transport).train(6), transport, tmp_path), "abc")[
        0
    ]

    def work(transport):
        rank = resumed(transport, tmp_path)
        assert digest(rank) == digest(saved)
        return rank.train(4)

    replicas(work, hosts=hosts)


def test_a_job_without_local_steps_takes_only_the_count_of_steps(tmp_path):
    on_ranks(lambda transport: save(local(transport).train(6), transport, tmp_path))

    def work(transport):
        rank = resumed(transport, tmp_path, local_steps=1)
        rank.optimizer.save_feedback(tmp_path / "again")
        return rank

    with pytest.warns(UserWarning, match="saved with local_steps"):
        rank = replicas(work)
    assert rank.optimizer.stats().residual_norm == 0
    assert saves.read_index(tmp_path / "again")["step"] == 6


def test_gradients_that_a_job_without_local_steps_left_unsent_arrive(tmp_path):
    options = {"make_optimizer": functools.partial(sgd, momentum=0), "momentum": "keep"}
    options |= {"loss": slope, "warmup_steps": 0}
    on_ranks(
        lambda transport: save(
            local(transport, local_steps=1, **options).train(3), transport, tmp_path
        )
    )
    rank = replicas(
        lambda transport: resumed(transport, tmp_path, compression="none", **options).train(4)
    )
    expected = Rank(None, options["make_optimizer"], slope).train(7)
    torch.testing.assert_close(rank.model.state_dict(), expected.model.state_dict())
