"""The tools on real ranks, where neither Horovod nor mpi4py can be imported."""

import json
import math
import re
import shlex
import sys

import launch
import pytest
from forked_tools import hvd_sparse_command

from hvd_sparse import cli
from hvd_sparse.bench import options

SMALL = "--layers 1 --width 256 --batch 2 --context 16 --steps 3"
ON_HOSTS = [launch.ON_HOSTS, "--launcher", "torchrun", "--rate", "none"]
HIDDEN = ("horovod", "mpi4py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("without horovod")
    hide = f"import sys; sys.modules.update(dict.fromkeys({HIDDEN}))"
    (folder / "sitecustomize.py").write_text(hide)
    return folder


@pytest.fixture(scope="module")
def tool(folder):
    return hvd_sparse_command(folder, HIDDEN)


@pytest.fixture(scope="module")
def doctor(folder):
    """The doctor imports torch as one of its checks, so it needs a new Python."""
    return ["env", f"PYTHONPATH={folder}", "hvd-sparse", "doctor"]


def run(folder, *command, status=0):
    done = launch.run(command, cwd=folder)
    assert done.returncode == status, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def output_on_two_hosts(folder, tool, doctor):
    """One launch for both, which shows too that a job can follow the doctor."""
    launch.require_hosts()
    methods = "ddp ddp-fp16 ddp:quant:4 topk:0.01+sparse ddp:safe+stale"
    script = f"""
        {shlex.join(doctor)} --json doctor.json &&
        {shlex.join(tool)} bench step {SMALL} --methods {methods} --json step.json
    """
    hide = ["env", f"PYTHONPATH={folder}"]
    restore = ["env", f"PYTHONPATH={launch.TESTS}"]
    return run(folder, *hide, *ON_HOSTS, *restore, "sh", "-c", script)


def test_the_doctor_checks_a_torch_distributed_job(folder, output_on_two_hosts):
    document = json.loads((folder / "doctor.json").read_text())
    assert document["ok"]
    assert len({rank["host"] for rank in document["ranks"]}) == 2
    assert re.search(r"transport +0-1 +torch.distributed over TCP on eth0", output_on_two_hosts)
    assert not re.search("Horovod|MPI|not run", output_on_two_hosts)
    for rank in document["ranks"]:
        assert 0.01 < rank["facts"]["allreduce"]["error"] < 0.2
        network = rank["facts"]["network"]
        assert network["tcp_bytes"]["eth0"] == pytest.approx(2 * network["sent_bytes"], rel=0.2)
        assert 0 < network["round_trip_s"] < 0.004


def test_ddp_methods_exchange_gradients_between_hosts(folder, output_on_two_hosts):
    results = json.loads((folder / "step.json").read_text())
    shares_of_dense = {
        options.BASELINE: (0, 0.01),
        "ddp": (1, 1.1),
        "ddp-fp16": (0.5, 0.6),
        "ddp:quant:4": (0.125, 0.2),
        "ddp:topk:0.01+sparse": (0.005, 0.07),
        "ddp:safe+stale": (0.125, 0.2),
    }
    assert list(results["methods"]) == list(shares_of_dense)
    for name, (least, most) in shares_of_dense.items():
        row = results["methods"][name]
        assert least < row["wire_bytes"]["mean"] / (4 * results["parameters"]) < most, name
        assert row["replicas_agree"] == (name != options.BASELINE), name


@pytest.mark.extra
def test_the_doctor_reports_both_ranks_where_gloo_cannot_connect(folder, doctor):
    ranks = [*launch.launcher_command("torchrun", 2), "env", "GLOO_SOCKET_IFNAME=absent"]
    run(folder, *ranks, *doctor, "--json", "broken.json", status=1)
    findings = json.loads((folder / "broken.json").read_text())["findings"]
    (fault,) = [finding for finding in findings if finding["severity"] == "fault"]
    assert (fault["check"], fault["ranks"]) == ("world", [0, 1])
    assert "GLOO_SOCKET_IFNAME" in fault["remedy"]


@pytest.mark.extra
def test_the_doctor_alone_finds_no_fault(folder, doctor):
    (rank,) = json.loads(run(folder, *doctor, "--json"))["ranks"]
    assert rank["failures"] == {}
    assert rank["facts"]["allreduce"]["lost"] < 1e-6


@pytest.mark.extra
def test_the_demo_trains_with_ddp(folder, tool):
    output = run(folder, *tool, "demo", "--steps", "20")
    assert "over torchrun" in output
    loss, reduction = re.search(r"quant:4 +(\d\.\d+) +[\d,]+ +([\d.]+)x", output).groups()
    assert float(loss) < 0.7 * math.log(256)
    assert 6 < float(reduction) < 8


@pytest.mark.extra
def test_the_race_is_against_ddp(folder, tool):
    race = "bench race --steps 2 --stretches 1 --json race.json --methods none ddp:safe+stale"
    run(folder, *tool, "run", "-np", "2", "--", *tool, *race.split())
    runs = json.loads((folder / "race.json").read_text())["methods"]
    assert list(runs) == ["ddp", "ddp:none", "ddp:safe+stale"]
    assert runs["ddp:none"]["arrival"][::2] == pytest.approx(runs["ddp"]["arrival"][::2])


def test_a_peer_that_needs_horovod_is_refused(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "horovod", None)
    assert cli.main(["bench", "step", "--methods", "ddp", "horovod-fp16"]) == 1
    assert "horovod-fp16 needs a Horovod job" in capsys.readouterr().err


def test_ddp_methods_are_read_as_typed():
    assert options.method(" DDP : Balanced + STALE") == "ddp:balanced+stale"
    assert options.method("ddp:topk:1%") == "ddp:topk:0.01"
