"""Sites that are set up otherwise: their MPI plugins, their binding, and interactive jobs."""

import json
import os
import shutil
import sys

import launch
import pytest
import slurm_cluster

from hvd_sparse import cli
from hvd_sparse.cluster import hosts, mpi, preferences, srun

SLURM = slurm_cluster.ROOT / "slurm"
MPI_RANK = launch.TESTS / "cluster/mpi_rank.py"
OPEN_MPI = "libmpi.so.40 => /a/libmpi.so.40\nlibopen-pal.so.40 => /a/libopen-pal.so.40"
MPICH = "libmpi.so.12 => /a/libmpi.so.12"
CRAY = "libmpi_gnu_123.so.12 => /opt/cray/pe/lib64/libmpi_gnu_123.so.12"
IN_STEP = {"SLURM_STEP_ID": "0"}
JOB = {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_CPUS_PER_NODE": "64(x2)"}
MASK = {"SLURM_CPU_BIND": "quiet,mask_cpu:0x1", "SLURM_CPU_BIND_LIST": "0x1"}


@pytest.fixture(scope="module")
def cluster():
    """It binds a task to one CPU, and its default plugin is one that Debian's Open MPI lacks."""
    if not {0, 1} <= os.sched_getaffinity(0):
        pytest.skip("Slurm would bind to CPUs that are not ours")
    settings = "TaskPlugin=task/affinity\nTaskPluginParam=autobind=threads\nMpiDefault=pmi2"
    with slurm_cluster.started(settings, cpus=2) as cluster:
        yield cluster


def test_a_rank_gets_its_share_of_the_cpus(cluster, tmp_path):
    job = cluster.submit(tmp_path, SLURM / "train.sbatch", MPI_RANK, ".")
    assert [(rank["hosts"], rank["cpus"]) for rank in job.reports()] == [(cluster.nodes, 2)] * 2


@pytest.mark.parametrize(
    ("launcher", "shell"),
    [
        ("srun", "srun --nodes=2 --exclusive"),
        ("mpirun", "salloc --nodes=2 --exclusive srun --nodes=1 --ntasks=1"),
    ],
)
def test_a_job_starts_from_an_interactive_step(cluster, tmp_path, launcher, shell):
    run = ["hvd-sparse", "run", f"--launcher={launcher}", "--", sys.executable, MPI_RANK, "."]
    cluster.run_interactively(shell, *run, cwd=tmp_path)
    rank = json.loads((tmp_path / "1.json").read_text())
    assert (rank["hosts"], rank["cpus"]) == (cluster.nodes, 2)


@pytest.fixture
def site(monkeypatch):
    """Stands in for the programs that describe a site."""

    def describe(libraries, default, installed="none pmi2 pmix cray_shasta", parameters=()):
        outputs = {
            "scontrol": f"MaxTasksPerNode = 512\nMpiDefault              = {default}\n",
            "srun": "MPI plugin types are...\n\t" + "\n\t".join(installed.split()),
            "mpirun": "",
        }
        monkeypatch.setattr(preferences, "output_of", lambda command: outputs[command[0]])
        monkeypatch.setattr(preferences, "open_mpi_parameters", lambda: dict.fromkeys(parameters))
        monkeypatch.setattr(mpi, "horovod_libraries", lambda: libraries)

    return describe


@pytest.mark.parametrize(
    ("libraries", "default", "environ", "plugin"),
    [
        (OPEN_MPI, "(null)", {}, "pmix"),
        (OPEN_MPI, "pmix_v3", {}, "pmix_v3"),
        (OPEN_MPI, "cray_shasta", {}, "pmix"),
        (MPICH, "none", {}, "pmi2"),
        (MPICH, "pmix", {}, "pmi2"),
        (f"{MPICH}\nlibpmix.so.2", "pmi2", {}, "pmix"),
        (MPICH, "none", {"I_MPI_PMI_LIBRARY": "/usr/lib64/libpmix.so"}, "pmix"),
        (CRAY, "none", {}, "cray_shasta"),
        (CRAY, "pmi2", {}, "pmi2"),
        ("", "pmi2", {}, "pmi2"),
        (MPICH, "pmix", {"SLURM_MPI_TYPE": "pmix"}, None),
        (MPICH, "pmix", {"SLURM_MPI_TYPE": "pmix", **IN_STEP}, "pmi2"),
        (MPICH, "none", {"SLURM_MPI_TYPE": "pmix", **IN_STEP}, None),
    ],
)
def test_the_plugin_is_one_that_the_mpi_speaks(site, libraries, default, environ, plugin):
    site(libraries, default)
    assert srun.plugin_options(environ) == ([f"--mpi={plugin}"] if plugin else [])


def test_open_mpi_takes_pmi2_only_if_it_was_built_for_it(site):
    site(OPEN_MPI, "pmi2", "none pmi2", ["pmix_s2_priority"])
    assert srun.plugin_options({}) == ["--mpi=pmi2"]
    site(OPEN_MPI, "pmi2", "none pmi2")
    with pytest.raises(ValueError, match=r"needs Slurm's plugin pmix.* only none, pmi2\. Use"):
        srun.plugin_options({})


@pytest.mark.parametrize(
    ("ranks", "environ", "options"),
    [
        ((4, 4), {}, ["--cpus-per-task=16"]),
        ((4, 4), MASK, ["--cpus-per-task=16"]),
        ((4, 4), {"SLURM_CPUS_PER_TASK": "3"}, ["--cpus-per-task=3"]),
        ((4, 4), {"SLURM_CPU_BIND": "ldoms"}, []),
        ((4, 3), {}, ["--cpu-bind=none"]),
        ((64, 64), {}, ["--cpu-bind=none"]),
        ((4, 4), {"SLURM_JOB_CPUS_PER_NODE": "64,32"}, ["--cpu-bind=none"]),
        ((4, 4), {"SLURM_HINT": "nomultithread"}, ["--cpu-bind=none"]),
    ],
)
def test_cpus_are_divided_only_where_one_count_suits_all(ranks, environ, options):
    assert srun.cpu_options(dict(zip(["n1", "n2"], ranks, strict=True)), JOB | environ) == options


def test_a_shell_on_one_node_still_has_the_whole_job():
    shell = {**JOB, **IN_STEP, "SLURM_TASKS_PER_NODE": "1", "SLURM_NTASKS_PER_NODE": "4"}
    assert hosts.allocation(shell) == {"n1": 4, "n2": 4}


def test_tasks_a_node_are_kept_where_slurm_gives_no_total(tmp_path):
    """As in Slurm 23.02.3. The stand-in for the launcher prints what it would be given."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/hvd-sparse").write_text("#!/bin/sh\necho $SLURM_TASKS_PER_NODE\n")
    (tmp_path / "bin/hvd-sparse").chmod(0o755)
    job = {"NTASKS_PER_NODE": "4", "JOB_NUM_NODES": "2", "CPUS_ON_NODE": "8"}
    env = {f"SLURM_{name}": value for name, value in job.items()}
    env["PATH"] = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    assert launch.run([SLURM / "train.sbatch", "true"], env=env).stdout == "4(x2)\n"


def contents(folder):
    return {path.name: (path.read_bytes(), os.access(path, os.X_OK)) for path in folder.iterdir()}


def test_the_scripts_are_written_out_and_edits_are_kept(tmp_path, capsys):
    folder = tmp_path / "my/own scripts"
    assert cli.main(["slurm", str(folder)]) == 0
    assert contents(folder) == contents(SLURM)

    for name in ("site.sh", "train.sbatch"):
        (folder / name).write_text("mine")
    edited = contents(folder)
    assert cli.main(["slurm", str(folder)]) == 1
    assert "another version of train.sbatch. Give a new folder" in capsys.readouterr().err
    assert contents(folder) == edited

    assert cli.main(["slurm", "--force", str(folder)]) == 0
    assert contents(folder) == contents(SLURM) | {"site.sh": edited["site.sh"]}


def test_a_file_in_place_of_the_folder_is_explained(tmp_path, capsys):
    file = shutil.copy(SLURM / "site.sh", tmp_path)
    assert cli.main(["slurm", file]) == 1
    assert "Give a folder that you can write to" in capsys.readouterr().err
