"""Interrupts saves of in-process ranks, and checks what then loads.

Usage: interrupted_saves.py kill|fill FOLDER. For `fill`, FOLDER is a small file system.
"""

import contextlib
import itertools
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import torch
from fork_server import rebuild_autograd_engine
from inprocess import on_ranks
from saves import files_in
from trainee import Ledger, drain

from hvd_sparse import FeedbackError

SHAPES = {"w": (96, 128)}


def save(folder, steps, hosts="ab"):
    def run(transport):
        ledger = Ledger(SHAPES, transport)
        ledger.feed(transport.rank, transport.size, range(steps))
        ledger.optimizer.save_feedback(folder)

    on_ranks(run, hosts)


def loaded(folder):
    return on_ranks(lambda transport: drain(SHAPES, transport, folder), "ab")[0]["w"]


def count_threads():
    return len(os.listdir("/proc/self/task"))


def was_killed_at(folder, moment, lasting_threads):
    """Saves in a child, which gets SIGKILL before its n-th operation on a file of the folder."""
    # A joined thread still runs its destructors, and the child would inherit any lock they hold.
    while count_threads() > lasting_threads:
        time.sleep(0.001)
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL), code
        return code != 0
    rebuild_autograd_engine()
    moments = itertools.count()

    def watch(event, arguments):
        is_ours = event == "open" or event.startswith(("os.", "shutil."))
        # rmtree names files relative to their folder.
        is_ours = is_ours and (str(folder) in str(arguments[0]) or event == "os.remove")
        if is_ours and next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(watch)
        save(folder, 2)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def kill(folder):
    os.fsync = lambda _: None  # the page cache outlives a kill, and a busy disk takes minutes
    lasting_threads = count_threads()
    save(folder, 1)
    old = loaded(folder)
    save(folder, 2)
    new, outcomes = loaded(folder), []
    for moment in itertools.count():
        save(folder, 1)
        assert len(list(folder.iterdir())) == 2, "a save removes what a killed one left"
        if not was_killed_at(folder, moment, lasting_threads):
            break
        found = loaded(folder)
        assert torch.equal(found, old) != torch.equal(found, new), moment
        outcomes.append("new" if torch.equal(found, new) else "old")
    assert min(map(outcomes.count, ("old", "new"))) >= 3, outcomes


def fill(folder):
    saves, ballast = folder / "saves", folder / "ballast"
    save(saves, 1, "abc")
    before, old = files_in(saves), loaded(saves)
    with contextlib.suppress(OSError), ballast.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    # More and more room, until only the index does not fit, and then all does.
    causes = []
    while True:
        try:
            save(saves, 2)
            break
        except FeedbackError as error:
            causes.append(str(error))
        assert files_in(saves) == before
        assert len(list(saves.iterdir())) == 2
        os.truncate(ballast, ballast.stat().st_size - 4096)
    assert all("No space left on device" in cause for cause in causes), causes
    assert "rank-0000" in causes[0]
    assert "feedback-index" in causes[-1]
    assert not torch.equal(loaded(saves), old)


if __name__ == "__main__":
    {"kill": kill, "fill": fill}[sys.argv[1]](Path(sys.argv[2]))
