"""How a save treats its folder, and what is left when it fails."""

import errno
import os
import shutil
import stat
from pathlib import Path

import interrupted_saves
import launch
import pytest
import torch
from inprocess import on_ranks
from interrupted_saves import SHAPES, loaded, save
from saves import files_in
from trainee import Ledger, Trainee

from hvd_sparse import FeedbackError, StallError

INDEX = "feedback-index.safetensors"


def errors_on_ranks(hosts, work):
    def run(transport):
        with pytest.raises(FeedbackError) as caught:
            work(transport)
        return str(caught.value)

    [message] = set(on_ranks(run, hosts))
    return message


def test_a_kill_at_any_moment_leaves_the_old_save_or_the_new(tmp_path):
    job = launch.run([*launch.python(), interrupted_saves.__file__, "kill", tmp_path])
    assert job.returncode == 0, job.stdout


def test_a_full_disk_leaves_the_old_save(tmp_path):
    mount = 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"'
    on_small_disk = [
        launch.require("unshare"),
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        mount,
        tmp_path,
    ]
    if launch.run([*on_small_disk, "true"]).returncode:
        launch.unavailable("mounting a small file system needs user namespaces")
    job = launch.run(
        [*on_small_disk, *launch.python(), interrupted_saves.__file__, "fill", tmp_path]
    )
    assert job.returncode == 0, job.stdout


def test_a_failed_rename_leaves_the_old_save(tmp_path, monkeypatch):
    save(tmp_path, 1)
    before = files_in(tmp_path)

    def fail(*_):
        raise OSError(errno.EIO, "the disk broke")

    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(FeedbackError, match=r"\(rank 0\).*the disk broke"):
        save(tmp_path, 2)
    assert files_in(tmp_path) == before


def test_a_rename_that_worked_counts_whatever_it_reports(tmp_path, monkeypatch):
    def rename_and_fail(source, target):
        os.replace(source, target)
        raise FileNotFoundError

    save(tmp_path / "usual", 2)
    monkeypatch.setattr(Path, "replace", rename_and_fail)
    save(tmp_path / "odd", 2)
    assert torch.equal(loaded(tmp_path / "odd"), loaded(tmp_path / "usual"))


def test_a_failed_sync_after_the_rename_warns_and_keeps_both_saves(tmp_path, monkeypatch):
    save(tmp_path, 1)
    old, old_index = loaded(tmp_path), (tmp_path / INDEX).read_bytes()

    def fail_after_the_rename(descriptor):
        if (tmp_path / INDEX).read_bytes() != old_index:
            raise OSError(errno.EIO, "the disk broke")

    monkeypatch.setattr(os, "fsync", fail_after_the_rename)
    with pytest.warns(UserWarning, match="saved, but syncing"):
        save(tmp_path, 2)
    assert not torch.equal(loaded(tmp_path), old)
    (tmp_path / INDEX).write_bytes(old_index)  # as after a crash of the machine
    assert torch.equal(loaded(tmp_path), old)


def test_a_file_system_without_sync_or_permissions(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "not here")

    monkeypatch.setattr(os, "fsync", refuse)
    monkeypatch.setattr(Path, "chmod", refuse)
    save(tmp_path, 1)
    assert loaded(tmp_path).any()


def test_what_killed_saves_left_goes_before_the_next_one_needs_the_room(tmp_path, monkeypatch):
    save(tmp_path, 1)
    before = files_in(tmp_path)
    shutil.copytree(*tmp_path.glob("feedback-ranks-*"), tmp_path / f"feedback-ranks-{'0' * 32}")
    monkeypatch.setattr(Path, "touch", lambda _: 1 / 0)
    with pytest.raises(FeedbackError, match="division by zero"):
        save(tmp_path, 2)
    assert files_in(tmp_path) == before


def test_the_scripts_own_files_stay(tmp_path):
    names = ["model.safetensors", "index.safetensors", f"save-{'0' * 32}/a", "feedback-ranks-1/a"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    before = files_in(tmp_path)
    for hosts in ("abc", "ab"):
        save(str(tmp_path), 1, hosts)
    after = files_in(tmp_path)
    assert before.items() <= after.items()
    assert len(after) == len(before) + 3


def test_a_save_replaces_a_damaged_one(tmp_path):
    save(tmp_path, 1)
    expected = loaded(tmp_path)
    (tmp_path / INDEX).write_bytes(b"")
    save(tmp_path, 1)
    assert torch.equal(loaded(tmp_path), expected)
    assert len(files_in(tmp_path)) == 3


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_permissions_follow_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        save(tmp_path / "new" / "folder", 1)
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*.safetensors")]
    assert modes == [0o666 & ~umask] * 3


def test_each_rank_may_have_a_disk_of_its_own(tmp_path):
    def run(transport):
        ledger, folder = Ledger(SHAPES, transport), tmp_path / str(transport.rank)
        ledger.feed(transport.rank, transport.size, range(2))
        for _ in range(2):
            ledger.optimizer.save_feedback(folder)
        assert len(files_in(folder)) == 1 + (transport.rank == 0)
        drained = Ledger(SHAPES, transport, "none")
        drained.optimizer.load_feedback(folder)
        drained.step({"w": 0.0})
        return drained.delivered()["w"]

    save(tmp_path / "shared", 2)
    assert torch.equal(on_ranks(run, "ab")[0], loaded(tmp_path / "shared"))


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "file").touch()
    message = errors_on_ranks(
        "ab", lambda w: Ledger(SHAPES, w).optimizer.save_feedback(tmp_path / "file")
    )
    assert "Not a directory" in message


def test_two_optimizers_cannot_share_a_folder(tmp_path):
    def run(transport):
        generator, critic = Ledger(SHAPES, transport), Ledger(SHAPES, transport)
        generator.feed(transport.rank, transport.size, range(1))
        generator.optimizer.save_feedback(tmp_path / "both")
        critic.optimizer.save_feedback(tmp_path / "both")

    assert "another optimizer of this script. Give each its own" in errors_on_ranks("ab", run)
    save(tmp_path / "alone", 1)
    assert torch.equal(loaded(tmp_path / "both"), loaded(tmp_path / "alone"))


def test_an_optimizers_successor_takes_its_folder_over(tmp_path):
    def run(transport):
        first, loader = Ledger(SHAPES, transport), Ledger(SHAPES, transport)
        first.optimizer.save_feedback(tmp_path)
        loader.optimizer.load_feedback(tmp_path)
        loader.optimizer.save_feedback(tmp_path)
        newer = Ledger(SHAPES, transport)
        newer.feed(transport.rank, transport.size, range(1))
        newer.optimizer.save_feedback(tmp_path)

    on_ranks(run, "ab")
    assert loaded(tmp_path).any()


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    ("shapes", "found"), [({"w": (128, 96)}, "[128, 96]"), ({"v": (96, 128)}, "none of that name")]
)
def test_another_models_save_is_refused(tmp_path, steps, shapes, found):
    save(tmp_path, steps)
    message = errors_on_ranks("abc", lambda w: Ledger(shapes, w).optimizer.load_feedback(tmp_path))
    assert f"parameter w of shape [96, 128], and this optimizer has {found}" in message


def test_feedback_goes_by_name_and_new_parameters_start_without(tmp_path):
    def run(transport):
        ledger = Ledger({"new": (96, 128), **SHAPES}, transport, "none")
        ledger.optimizer.load_feedback(tmp_path)
        ledger.step({"new": 0.0, "w": 0.0})
        return ledger.delivered()

    save(tmp_path, 1)
    delivered = on_ranks(run, "ab")[0]
    assert torch.equal(delivered["w"], loaded(tmp_path))
    assert not delivered["new"].any()


def test_loaded_feedback_does_not_drain_into_a_frozen_weight(tmp_path):
    def run(transport):
        ledger = Ledger({"new": (96, 128), **SHAPES}, transport)
        ledger.weights["w"].requires_grad_(False)
        ledger.optimizer.load_feedback(tmp_path)
        ledger.feed(transport.rank, transport.size, range(2))
        return ledger.delivered()["w"]

    save(tmp_path, 1)
    assert not on_ranks(run, "ab")[0].any()


def test_a_discarded_reduction_is_not_saved(tmp_path):
    def run(transport):
        ledger = Ledger(SHAPES, transport)
        ledger.feed(transport.rank, transport.size, range(1))
        ledger.weights["w"].sum().backward()
        ledger.optimizer.synchronize()
        ledger.optimizer.zero_grad()
        ledger.optimizer.save_feedback(tmp_path)

    on_ranks(run, "ab")
    assert not loaded(tmp_path).any()


@pytest.mark.parametrize("method", ["save_feedback", "load_feedback"])
def test_a_reduction_on_one_rank_makes_all_raise_and_goes_on(tmp_path, method):
    def run(transport):
        trainee, usual = Trainee(transport=transport), Trainee(transport=transport)
        usual.train(range(3))
        trainee.train(range(2))
        trainee.optimizer.save_feedback(tmp_path)
        if transport.rank == 1:
            trainee.backward(2)
        with pytest.raises(FeedbackError, match=r"\(rank 1\).*has begun a reduction. Call step"):
            getattr(trainee.optimizer, method)(tmp_path)
        if transport.rank == 0:
            trainee.backward(2)
        trainee.optimizer.step()
        assert trainee.digest() == usual.digest()

    on_ranks(run, "ab")


def test_a_save_on_one_rank_alone_says_so(tmp_path):
    def run(transport):
        trainee = Trainee(transport=transport, timeout=0.05)
        if transport.rank == 0:
            with pytest.raises(StallError, match=r"save_feedback\(\), which every rank must call"):
                trainee.optimizer.save_feedback(tmp_path)

    on_ranks(run, "ab")
