"""What the optimizer tells the user: what it compresses, what a resume lacks, why a pass fails."""

import contextlib
import copy
import os
import re
import sys
import tempfile

import pytest
import ranks
import torch
from small_loops import (
    Slopes,
    adamw,
    momentum,
    recorded_warnings,
    sgd,
    shared_folder,
    start,
    train,
    wrap,
)
from torch.utils.checkpoint import checkpoint

import hvd_sparse.torch as hvd


@contextlib.contextmanager
def printed_to(stream):
    """Gives a list, which holds the lines once the block is over."""
    lines = []
    stream.flush()
    original = os.dup(stream.fileno())
    with tempfile.TemporaryFile("w+") as capture:
        os.dup2(capture.fileno(), stream.fileno())
        try:
            yield lines
        finally:
            stream.flush()
            os.dup2(original, stream.fileno())
            os.close(original)
            capture.seek(0)
            lines += capture.read().splitlines()


@ranks.variants(globals(), method=("default", "topk", "sign"))
def rank_0_prints_one_line_that_names_the_method(method):
    """`sign` is named while its warm-up lasts, too."""
    options = {"default": {}, "topk": {"compression": "topk:0.02"}, "sign": {"compression": "sign"}}
    model = Slopes()
    with printed_to(sys.stdout) as output, printed_to(sys.stderr) as errors:
        optimizer = hvd.DistributedOptimizer(
            momentum(model.parameters()), model.named_parameters(), **options[method]
        )
        train(model, optimizer, range(4))
        hvd.join()  # the ranks agree anew, on the same
        train(model, optimizer, range(4, 6))
    first, *others = hvd.allgather_object(errors)
    assert not output, output
    assert not any(others), others
    assert len(first) == 1, f"rank 0 printed {first}"
    assert first[0].startswith("hvd_sparse on 2 ranks:"), first
    assert options[method].get("compression", "quant:4") in first[0], first


def notices_of_missing_feedback(script):
    """How many warnings and lines name `load_feedback`, on the rank that has the most."""
    with printed_to(sys.stderr) as lines, recorded_warnings() as caught:
        script()
    messages = [*lines, *(str(warning.message) for warning in caught)]
    return max(hvd.allgather_object(sum("load_feedback" in message for message in messages)))


def resume(compression, make_optimizer, feedback):
    """As docs/guides/failures.md does it. `feedback` tells when that is loaded."""
    old_model, old_optimizer = start(compression, make_optimizer)
    train(old_model, old_optimizer, range(3))
    model, optimizer = start(compression, make_optimizer)
    with shared_folder() as folder:
        old_optimizer.save_feedback(folder)
        if feedback == "first":
            optimizer.load_feedback(folder)
        if hvd.rank() == 0:
            model.load_state_dict(old_model.state_dict())
            optimizer.load_state_dict(copy.deepcopy(old_optimizer.state_dict()))
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        if feedback == "last":
            optimizer.load_feedback(folder)
    train(model, optimizer, range(3, 5))
    hvd.join()
    train(model, optimizer, range(5, 7))


@ranks.variants(globals(), compression=("balanced", "topk:0.01"), optimizer=("adamw", "momentum"))
def a_resume_without_feedback_is_mentioned_once(compression, optimizer):
    make_optimizer = {"adamw": adamw, "momentum": momentum}[optimizer]
    count = notices_of_missing_feedback(lambda: resume(compression, make_optimizer, None))
    assert count == 1, f"{count} messages name load_feedback"


def start_afresh():
    model, optimizer = start("balanced", adamw)
    hvd.broadcast_optimizer_state(optimizer, 0)
    train(model, optimizer, range(3))


def roll_back():
    model, optimizer = start("balanced", adamw)
    state = hvd.elastic.TorchState(model, optimizer)
    state.sync()
    train(model, optimizer, range(2))
    state.commit()
    train(model, optimizer, range(2))
    state.restore()
    train(model, optimizer, range(2))


QUIET_SCRIPTS = {
    "feedback_first": lambda: resume("balanced", adamw, "first"),
    "feedback_last": lambda: resume("balanced", adamw, "last"),
    "no_recipe": lambda: resume("safe", adamw, None),
    "fresh_start": start_afresh,
    "roll_back": roll_back,
}


@ranks.variants(globals(), script=QUIET_SCRIPTS)
def feedback_is_not_mentioned_where_none_is_missed(script):
    assert notices_of_missing_feedback(QUIET_SCRIPTS[script]) == 0


def assert_names_every_cause(error):
    causes = ["backward_passes_per_step", "reentrant", "checkpoint", "(older|earlier) optimizer"]
    for cause in causes:
        assert re.search(cause, str(error), re.IGNORECASE), f"{cause!r} is not in: {error}"


def case_too_many_passes_from_reentrant_checkpointing_of_a_shared_block():
    block = torch.nn.Linear(8, 8)
    optimizer = wrap(sgd(block.parameters()), block)
    values = torch.ones(8, requires_grad=True)
    for _ in range(2):
        values = checkpoint(block, values, use_reentrant=True)
    with pytest.raises(AssertionError) as raised:
        values.sum().backward()
    optimizer.synchronize()
    assert_names_every_cause(raised.value)


def case_too_many_passes_from_an_older_optimizer_on_the_same_parameters():
    model, older = start()
    newer = wrap(sgd(model.parameters()), model)
    train(model, newer, [0])
    with pytest.raises(AssertionError) as raised:
        train(model, newer, [1])
    older.synchronize()
    newer.synchronize()
    assert_names_every_cause(raised.value)
