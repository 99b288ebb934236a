"""Cases for two launches of three real ranks, which share the folder `CHECKPOINTS`.

The first trains, saves, and is killed while it saves again. The second resumes, and also runs
the cases of broadcast_cases.py, which saves a launch.
"""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import broadcast_cases
import horovod.torch as stock
import pytest
import ranks
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from saves import files_in
from trainee import OPTIMIZERS, SPECS, Ledger, Model, Trainee, assert_same_sum, drain

import hvd_sparse.torch as hvd
from hvd_sparse import FeedbackError

FOLDER = Path(os.environ.get("CHECKPOINTS", ""))
RECIPES = {
    "default": {"kind": "adamw", "compression": None},
    "topk": {"kind": "momentum"},
    "stateless": {"kind": "sgd", "compression": "quant:2", "warmup_steps": 4},
    "warm_up_ends_after_the_restart": {"kind": "momentum", "warmup_steps": 13},
    "warm_up_ends_at_the_restart": {"kind": "adamw", "warmup_steps": 10},
    "bfloat16": {"kind": "adamw", "dtype": torch.bfloat16},
} | {spec: {"kind": "momentum", "compression": spec, "warmup_steps": 2} for spec in SPECS}
SHAPES = {"wide": (70, 300), "bias": (70,), "square": (90, 90)}
PAIR = hvd.ProcessSet([0, 2])
FILE_LIMIT_BYTES = 20_000


def barrier():
    hvd.allreduce(torch.zeros(1), name="tests.barrier")


def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def case_first_twenty_steps_with_a_save_after_ten():
    for name, recipe in RECIPES.items():
        trainee = Trainee(**recipe)
        trainee.broadcast()
        compressed = trainee.train(range(10))
        trainee.optimizer.save_feedback(FOLDER / name)
        if hvd.rank() == 0:
            trainee.save_state(FOLDER / name / "state.pt")
        compressed += trainee.train(range(10, 20))
        if name not in SPECS:  # some of which save less than half
            assert compressed == [step >= recipe.get("warmup_steps", 0) for step in range(20)]
        if hvd.rank() == 0:
            (FOLDER / name / "twenty").write_text(trainee.digest())
        ranks.assert_identical(trainee.tensors())


def case_first_twenty_steps_without_a_save_end_alike():
    trainee = Trainee(**RECIPES["topk"])
    trainee.broadcast()
    trainee.train(range(20))
    assert trainee.digest() == (FOLDER / "topk" / "twenty").read_text()


def case_first_known_sums():
    for size, members in ((2, PAIR), (3, hvd.global_process_set)):
        ledger = Ledger(SHAPES, members)
        if members.included():
            owed = ledger.owed(ledger.feed(members.rank(), size, range(4)))
            assert owed["wide"].abs().mean() > 1
        ledger.optimizer.save_feedback(FOLDER / f"sum{size}")  # outsiders may call it too
        if hvd.rank() == 0:
            torch.save(owed, FOLDER / f"sum{size}" / "owed.pt")


def case_first_a_save_past_the_file_limit():
    """The second launch resumes from this folder."""
    trainee = resumed("default")
    trainee.train(range(10, 12))
    before = files_in(FOLDER / "default")
    barrier()
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if hvd.rank() == 2:
        limit_files_to(FILE_LIMIT_BYTES)
    with pytest.raises(FeedbackError, match=r"\(rank 2\).*too large.*previous save is whole"):
        trainee.optimizer.save_feedback(FOLDER / "default")
    limit_files_to(limit)
    barrier()
    assert files_in(FOLDER / "default") == before
    trainee.train(range(12, 20))
    assert_reached_twenty(trainee, "default")


def case_killed_while_saving():
    """The second launch resumes from this folder."""
    trainee = resumed("topk")
    trainee.train(range(10, 12))
    if hvd.rank() == 1:  # the kernel ends it as its file grows
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        limit_files_to(FILE_LIMIT_BYTES)
    trainee.optimizer.save_feedback(FOLDER / "topk")


def resumed(name, actions=("state", "broadcast", "feedback"), using=hvd, root=0):
    trainee = Trainee(**RECIPES[name], seed=1 + hvd.rank())
    for action in actions:
        if action == "feedback":
            trainee.optimizer.load_feedback(FOLDER / name)
        elif action == "broadcast":
            trainee.broadcast(using, root)
        elif action == "everyones state" or hvd.rank() == root:
            trainee.load_state(FOLDER / name / "state.pt")
    return trainee


def assert_reached_twenty(trainee, name):
    assert trainee.digest() == (FOLDER / name / "twenty").read_text(), name
    ranks.assert_identical(trainee.tensors())


def assert_resumes(names, *how, **options):
    for name in names:
        trainee = resumed(name, *how, **options)
        trainee.train(range(10, 20))
        assert_reached_twenty(trainee, name)


def case_second_ten_and_ten_equal_twenty():
    assert_resumes(RECIPES)


def case_second_with_horovods_own_broadcasts():
    assert_resumes([name for name in RECIPES if name not in ("bfloat16", *SPECS)], using=stock)


def case_second_in_any_order():
    names = ["topk", "warm_up_ends_at_the_restart"]
    assert_resumes(names, ("feedback", "state", "broadcast"))
    assert_resumes(names, ("state", "feedback", "broadcast"), using=stock)
    assert_resumes(names, ("feedback", "broadcast", "everyones state"))
    assert_resumes(names, ("everyones state", "feedback"))


def case_second_from_another_root():
    assert_resumes(["warm_up_ends_at_the_restart"], root=2)


def case_second_without_feedback_the_replicas_agree_on_another_path():
    for using in (hvd, stock):
        for name in ("default", "topk", "stateless"):
            trainee = resumed(name, ("state", "broadcast"), using)
            ranks.assert_identical(trainee.tensors())
            trainee.train(range(10, 12))
            ranks.assert_identical(trainee.tensors())
    trainee.train(range(12, 20))
    assert trainee.digest() != (FOLDER / name / "twenty").read_text()


def case_second_without_feedback_the_optimizers_count_ends_the_warm_up():
    for using, root in ((hvd, 0), (stock, 0), (hvd, 1)):
        trainee = resumed("warm_up_ends_at_the_restart", ("state", "broadcast"), using, root)
        assert trainee.train([10]) == [True]
        ranks.assert_identical(trainee.tensors())


def case_second_the_state_loads_in_plain_torch_and_stock_horovod():
    saved = torch.load(FOLDER / "default" / "state.pt", weights_only=True)
    for wrap in (lambda optimizer: optimizer, stock.DistributedOptimizer):
        model = Model()
        optimizer = wrap(OPTIMIZERS["adamw"](model.parameters()))
        assert saved["optimizer"].keys() == optimizer.state_dict().keys()
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(torch.load(FOLDER / "default" / "state.pt")["optimizer"])
        torch.testing.assert_close(optimizer.state_dict()["state"], saved["optimizer"]["state"])
        model(torch.ones(1, 96), 0).sum().backward()
        optimizer.step()
        assert not torch.equal(model.head.weight, saved["model"]["head.weight"])
        ranks.assert_identical(model.parameters())


def case_second_more_ranks_get_the_undelivered_sum():
    delivered = drain(SHAPES, hvd.global_process_set, FOLDER / "sum2")
    assert_same_sum(delivered, torch.load(FOLDER / "sum2" / "owed.pt"))
    ranks.assert_identical(delivered.values())


def case_second_fewer_ranks_get_the_undelivered_sum():
    if PAIR.included():
        delivered = drain(SHAPES, PAIR, FOLDER / "sum3")
        assert_same_sum(delivered, torch.load(FOLDER / "sum3" / "owed.pt"))
        ranks.assert_identical(delivered.values(), PAIR)


def make_newer(path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | {"version": "999"}
    save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, path, metadata)


def case_second_a_bad_file_fails_every_rank_and_changes_nothing():
    faults = {
        "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
        "foreign": lambda path: save_file({"weight": torch.ones(3)}, path),
        "version 999, from a newer release": make_newer,
        "no safetensors file": lambda path: path.write_text(json.dumps({"step": 1})),
        "missing": Path.unlink,
    }
    trainee, copy = resumed("topk"), FOLDER / "damaged"
    trainee.train(range(10, 15))
    for cause, damage in faults.items():
        for pattern, rank in (("*-index.safetensors", 0), ("*/rank-00002.safetensors", 2)):
            if hvd.rank() == 0:
                shutil.rmtree(copy, ignore_errors=True)
                shutil.copytree(FOLDER / "default", copy)
                damage(*copy.glob(pattern))
            barrier()
            with pytest.raises(FeedbackError, match=rf"\(rank {rank}\).*{cause}"):
                trainee.optimizer.load_feedback(copy)
    trainee.train(range(15, 20))
    assert_reached_twenty(trainee, "topk")


globals().update({k: v for k, v in vars(broadcast_cases).items() if k.startswith("case_")})

if __name__ == "__main__":
    ranks.main(globals(), lambda: hvd.init(process_sets=[PAIR]))
