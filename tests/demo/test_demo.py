"""`hvd-sparse demo`, on real ranks."""

import contextlib
import math
import os
import re
import shlex
import signal
import sys

import launch
import psutil
import pytest
from forked_tools import hvd_sparse_command

from hvd_sparse import cli

ROW = re.compile(r"^ +(\S+) +(\d\.\d{3}) +([\d,]+) +[\d.]+x +[\d.]+ *$", re.MULTILINE)


@pytest.fixture
def demo(tmp_path):
    return [*hvd_sparse_command(tmp_path), "demo"]


def table(output):
    return {
        name: (float(loss), int(sent.replace(",", ""))) for name, loss, sent in ROW.findall(output)
    }


def ranks_of(job):
    return [p for p in job.processes() if {"RANK", "OMPI_COMM_WORLD_RANK"} & p.environ().keys()]


@contextlib.contextmanager
def training(demo, launcher):
    """A demo on a terminal of its own, whose progress bar has started to move."""
    if launcher == "mpi":
        launch.require("mpirun")
    command = shlex.join([*demo, "--launcher", launcher, "--steps", "100000"])
    script = [launch.require("script"), "--quiet", "--return", "-c", f"exec {command}", os.devnull]
    with launch.Job(script, env={"TERM": "xterm", "COLUMNS": "100"}) as job:
        job.wait_until(lambda: re.search(r"━.* [1-9]\d*/100000.*loss \d", job.output()), 90)
        yield job, psutil.Process(job.process.pid).children()[0]


@pytest.mark.extra
def test_both_methods_learn_and_one_sends_less(demo):
    done = launch.run([*demo, "--steps", "60"])
    assert done.returncode == 0, done.stdout
    (dense_loss, dense_bytes), (loss, sent) = map(table(done.stdout).get, ["dense", "quant:4"])
    assert dense_loss < 0.6 * math.log(256)
    assert loss == pytest.approx(dense_loss, abs=0.1)
    assert 6 < dense_bytes / sent < 8
    assert "quant:4: step 60/60" in done.stdout
    assert "\x1b" not in done.stdout


@pytest.mark.extra
def test_it_needs_no_path_and_one_core_and_trains_both_alike(demo):
    one_core = [launch.require("taskset"), "-c", min(os.sched_getaffinity(0))]
    done = launch.run([*one_core, *demo, "--steps", "5", "--compression", "none"], env={"PATH": ""})
    assert done.returncode == 0, done.stdout
    assert "over gloo" in done.stdout
    rows = table(done.stdout)
    assert rows["none"][0] == pytest.approx(rows["dense"][0], abs=0.002)


@pytest.mark.extra
@pytest.mark.parametrize(("launcher", "number"), [("mpi", signal.SIGINT), ("gloo", signal.SIGKILL)])
def test_no_rank_outlives_the_command(demo, launcher, number):
    with training(demo, launcher) as (job, command):
        assert len(ranks_of(job)) == 2
        command.send_signal(number)
        assert job.wait(30) == 128 + number
        job.wait_until(lambda: not job.processes(), 15)
        assert "Traceback" not in job.output()


@pytest.mark.extra
def test_gloo_stays_on_loopback_and_a_dead_rank_is_reported():
    # The sockets of a forked rank would be hidden from the job.
    with training([sys.executable, "-m", "hvd_sparse", "demo"], "gloo") as (job, _):
        addresses = {c.laddr.ip for p in job.processes() for c in p.net_connections()}
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
        ranks_of(job)[1].kill()
        assert job.wait(30) == 1
        assert "hvd-sparse: error:" in job.output()
        job.wait_until(lambda: not job.processes(), 5)


def test_a_bad_spec_is_refused_before_any_rank_starts(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["demo", "--compression", "quant:3"])
    assert "quant:3" in capsys.readouterr().err
