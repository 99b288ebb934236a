"""The command itself, on real ranks with real faults."""

import importlib.util
import json
import os
import re
import shutil
import sys
from pathlib import Path

import launch
import pytest
from launch import ON_HOSTS, require_hosts

from hvd_sparse import cli

DOCTOR = [launch.BIN / "hvd-sparse", "doctor"]
SEGFAULT = "import ctypes; print('last words', flush=True); ctypes.string_at(0)"


def on_rank_1(*settings):
    """A prefix that gives one rank another environment."""
    script = 'if [ "${OMPI_COMM_WORLD_RANK-$HOROVOD_RANK}" = 1 ]; then export "${@:1:$0}"; fi'
    return ["bash", "-c", f'{script}; exec "${{@:$0+1}}"', len(settings), *settings]


def shadow(folder, files):
    """Returns the setting that puts these files before the installed packages."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return f"PYTHONPATH={folder}"


class Visit:
    """One run of the doctor, with what it printed and what it found."""

    def __init__(self, folder, *prefix, options=(), env=None):
        path = folder / "doctor.json"
        job = launch.run([*prefix, *DOCTOR, "--json", path, *options], env=env)
        assert len(re.findall(r"check +ranks +result", job.stdout)) == 1, job.stdout
        self.text, self.document = job.stdout, json.loads(path.read_text())
        self.facts = [rank["facts"] for rank in self.document["ranks"]]
        self.faults = [
            finding for finding in self.document["findings"] if finding["severity"] == "fault"
        ]
        assert (job.returncode == 0) == self.document["ok"] == (not self.faults), job.stdout

    def found(self, check, words):
        """The one finding of that kind."""
        findings = self.document["findings"]
        matches = [
            finding
            for finding in findings
            if finding["check"] == check and words in finding["problem"]
        ]
        assert len(matches) == 1, self.text
        return matches[0]


def test_a_healthy_job_on_a_long_and_narrow_link(tmp_path):
    require_hosts()
    visit = Visit(tmp_path, ON_HOSTS, "--rate", "100mbit", "--rtt", "10ms")
    assert not visit.faults, visit.text
    assert len({rank["host"] for rank in visit.document["ranks"]}) == 2
    assert re.search(r"transport +0-1 +MPI \(ob1\) over TCP on eth0", visit.text)
    assert "not run" not in visit.text
    assert (
        "local_steps=4 or staleness=1"
        in visit.found("link", "The link has high latency and low bandwidth")["remedy"]
    )
    for facts in visit.facts:
        assert facts["path"]["native"]
        assert facts["world"]["thread_level"] == "multiple"
        assert all(facts[library]["cxx11_abi"] for library in ("torch", "horovod_files", "op"))
        assert 0.01 < facts["allreduce"]["error"] < 0.2
        network = facts["network"]
        assert 0 < 8 * network["bytes_per_s"] < 120e6  # the limit lets a burst through
        assert network["tcp_bytes"]["eth0"] == pytest.approx(2 * network["sent_bytes"], rel=0.2)
        assert 0.01 <= network["round_trip_s"] < 0.02  # An allreduce would take over twice as long.


@pytest.mark.extra
def test_nodes_that_differ(tmp_path):
    package = Path(importlib.util.find_spec("hvd_sparse").origin).parent
    shutil.copytree(package, tmp_path / "hvd_sparse")
    other = shadow(tmp_path, {"hvd_sparse/version.py": 'VERSION = "0.0.1"'})
    settings = [other, "HVD_SPARSE_ISA=scalar", "HVD_SPARSE_NATIVE=0", "HVD_SPARSE_HIERARCHY=0"]
    pinned = ["taskset", "-c", min(os.sched_getaffinity(0))]
    visit = Visit(tmp_path, *launch.launcher_command("mpi", 2), *on_rank_1(*settings), *pinned)
    assert visit.found("hvd_sparse", "0.0.1, wire format")["ranks"] == [1]
    assert visit.found("settings", "hierarchy off")["severity"] == "fault"
    assert visit.found("allreduce", "The ranks disagree")["ranks"] == [0, 1]
    assert visit.found("vector set", "forces")["ranks"] == [1]
    assert re.search(
        r"implementation +0 +C\+\+ schedule, C\+\+ kernels *\n"
        r" +1 +Python schedule, torch ops +WARNING",
        visit.text,
    )
    if os.cpu_count() > 1:
        assert visit.found("CPU binding", "one core")["ranks"] == [0, 1]


@pytest.mark.extra
def test_a_missing_horovod_on_one_rank_under_gloo(tmp_path):
    hidden = shadow(tmp_path, {"sitecustomize.py": "import sys; sys.modules['horovod'] = None"})
    visit = Visit(tmp_path, *launch.launcher_command("gloo", 2), *on_rank_1(hidden))
    finding = visit.found("Horovod's build", "Horovod is not installed")
    assert finding["ranks"] == [1]
    assert "hvd-sparse install-horovod" in finding["remedy"]
    assert all(fault["check"].startswith("Horovod") for fault in visit.faults)
    assert "horovod" in visit.facts[0]


def test_a_lone_world_under_a_launcher(tmp_path):
    gloo = {"HOROVOD_CONTROLLER": "gloo", "HOROVOD_CPU_OPERATIONS": "gloo"}
    visit = Visit(tmp_path, *launch.launcher_command("mpi", 2), env=gloo)
    assert visit.faults == [visit.found("world", "mpirun started 2 tasks")]
    assert visit.faults[0]["ranks"] == [0, 1]


def test_a_library_that_segfaults_as_it_loads(tmp_path):
    broken = shadow(tmp_path, {"torch.py": SEGFAULT})
    visit = Visit(tmp_path, *launch.launcher_command("mpi", 2), "env", broken)
    assert visit.faults == [visit.found("torch", "(Segmentation fault). It printed: last words")]
    assert visit.faults[0]["ranks"] == [0, 1]
    assert all("mpi" in facts for facts in visit.facts), "the later probes must still run"


def test_a_segfault_in_the_middle_of_the_job(tmp_path):
    sabotage = f"""
import sys
def crash(frame, event, argument):
    if frame.f_code.co_name == "seconds_to_send":
        {SEGFAULT}
sys.addaudithook(lambda event, args: event == "socket.gethostname" and sys.settrace(
    crash if "hvd_sparse.doctor.collectives" in sys.modules else None))
"""
    broken = shadow(tmp_path, {"sitecustomize.py": sabotage})
    visit = Visit(tmp_path, *launch.launcher_command("mpi", 2), *on_rank_1(broken))
    assert visit.faults == [visit.found("transport", "Segmentation fault")]
    assert visit.faults[0]["ranks"] == [1]
    assert len(visit.facts) == 2


@pytest.mark.extra
def test_an_mpi_that_aborts_as_it_starts(tmp_path):
    broken = shadow(tmp_path, {"torch.py": "raise ImportError('to save time')"})
    job = launch.run_ranks("mpi", 2, ["env", broken, "OMPI_MCA_pml=absent", *DOCTOR])
    assert job.returncode != 0
    assert "srun --mpi=pmix" in " ".join(job.stdout.split()), job.stdout


@pytest.mark.extra
def test_a_probe_that_hangs_is_ended(tmp_path):
    broken = shadow(tmp_path, {"torch.py": "import time; time.sleep(600)"})
    with launch.Job(["env", broken, *DOCTOR, "--timeout", "1", "--json"]) as job:
        assert job.wait(120) == 1
        job.wait_until(lambda: not job.processes(), 10)
        (rank,) = json.loads(job.output())["ranks"]
    assert "no answer in 1 s" in rank["failures"]["torch"]


@pytest.mark.extra
def test_alone_and_from_a_directory_with_a_module_of_torchs_name(tmp_path):
    (tmp_path / "torch.py").write_text(SEGFAULT)
    job = launch.run([*DOCTOR, "--json"], cwd=tmp_path)
    assert job.returncode == 0, job.stdout
    (rank,) = json.loads(job.stdout)["ranks"]
    assert rank["facts"]["python"]["executable"].startswith(sys.prefix)
    assert rank["facts"]["allreduce"]["lost"] < 1e-6


@pytest.mark.parametrize("seconds", ["0", "nan", "inf", "soon"])
def test_a_bad_timeout_is_explained(seconds, capsys):
    with pytest.raises(SystemExit):
        cli.main(["doctor", "--timeout", seconds])
    assert "expected seconds" in capsys.readouterr().err
