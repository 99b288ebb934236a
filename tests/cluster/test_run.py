"""`hvd-sparse run` on this machine alone."""

import json
import os
import shlex
import subprocess
import sys

import launch
import pytest

from hvd_sparse import cli
from hvd_sparse.cluster import nodes, preferences
from hvd_sparse.cluster.fabric import Port
from hvd_sparse.cluster.launchers import Launch

ALLOCATION = {"SLURM_JOB_NODELIST": "gpu[01-03,07]", "SLURM_TASKS_PER_NODE": "2(x3),1"}
SLOTS = "gpu01:2,gpu02:2,gpu03:2,gpu07:1"


@pytest.fixture
def dry_run(monkeypatch, capsys, tmp_path):
    """The status, the command's words and the messages, on a node with InfiniBand."""
    port = Port("mlx5_0", 1, "ACTIVE", "InfiniBand", "200 Gb/sec")
    monkeypatch.setattr(nodes, "this_node", lambda: nodes.Node("gpu01", [port], ["eth0"], []))
    monkeypatch.setattr(preferences, "open_mpi_parameters", lambda: {"pml_ucx_tls": "default"})

    def run(*words, **environ):
        monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), **environ})
        status = cli.main(["run", "--dry-run", *words])
        printed = capsys.readouterr()
        return status, shlex.split(printed.out), printed.err

    return run


@pytest.mark.parametrize(
    ("launcher", "placement"),
    [
        ("srun", "--mpi=pmix --nodes=4 --nodelist=gpu01,gpu02,gpu03,gpu07 --ntasks=7"),
        ("mpirun", f"--bind-to none --map-by slot -np 7 -H {SLOTS}"),
        ("horovodrun", f"-np 7 -H {SLOTS} env -u OMPI_MCA_pml"),
    ],
)
def test_a_dry_run_prints_the_command(dry_run, launcher, placement):
    command = ["python", "my train.py", "--launcher", "$x", "--"]
    status, words, messages = dry_run("--launcher", launcher, "--", *command, **ALLOCATION)
    assert status == 0
    assert placement in " ".join(words)
    assert {"OMPI_MCA_pml=ucx", "UCX_NET_DEVICES=mlx5_0:1"} <= set(words)
    assert words[-5:] == command
    assert f"7 ranks on 4 hosts with {launcher}, over InfiniBand (mlx5_0:1" in messages


def test_a_slurm_without_pmix_gets_mpirun(dry_run, tmp_path):
    (tmp_path / "srun").write_text("#!/bin/sh\necho 'MPI plugin types are...\n\tnone\n\tpmi2'\n")
    (tmp_path / "srun").chmod(0o755)
    assert dry_run("true", **ALLOCATION)[1][0] == "mpirun"
    words = dry_run("true", **ALLOCATION, SLURM_MPI_TYPE="pmi2")[1]
    assert (words[0], "--mpi=pmix" in words) == ("srun", False)


def test_mpichs_mpirun_gets_its_own_options(dry_run, tmp_path):
    (tmp_path / "mpirun").write_text("#!/bin/sh\necho 'HYDRA build details:'\n")
    (tmp_path / "mpirun").chmod(0o755)
    words = dry_run("--launcher=mpirun", "true", **ALLOCATION)[1]
    assert f"SLURM_MPI_TYPE=none mpirun -np 7 -hosts {SLOTS} env" in " ".join(words)
    (tmp_path / "hosts").write_text("a\nb")
    words = dry_run(f"--hostfile={tmp_path / 'hosts'}", "true", CUDA_VISIBLE_DEVICES="1")[1]
    assert words[:7] == ["mpirun", "-np", "2", "-hosts", "a:1,b:1", "-genvlist", "PATH"]


def test_each_node_gets_its_own_settings():
    settings = {os.uname().nodename: {"A": "1", "B": "it's $x"}, "other": {"A": "1", "B": "2"}}
    words = Launch("srun", {"a": 1}, True, {}, {}).command(["printenv", "A", "B"], settings)
    assert subprocess.check_output(words[words.index("env") :], text=True) == "1\nit's $x\n"


def test_open_mpi_has_every_parameter_that_is_set():
    launch.require("ompi_info")
    names = ["pml", "btl", "pml_ucx_tls", "pml_ucx_devices", "mpi_yield_when_idle"]
    names += ["btl_tcp_if_include", "btl_tcp_if_exclude"]
    assert not set(names) - set(preferences.open_mpi_parameters())


@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        ([], {}, "Give the command"),
        (["-np", "0", "true"], {}, "at least 1"),
        (["--launcher", "srun", "true"], {}, "under sbatch or salloc"),
        (["--hostfile", "/nowhere", "true"], {}, "Cannot read the hostfile /nowhere"),
        (["train.py"], {}, "Write: python train.py"),
        (["/bin/true"], {"PATH": "/nowhere"}, "needs Open MPI's mpirun"),
        (["true"], {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, "Leave srun out"),
    ],
)
def test_bad_input_is_explained(words, env, message):
    done = launch.run([launch.require("hvd-sparse"), "run", *words], env=env)
    assert done.returncode == 1
    assert message in done.stdout


@pytest.mark.parametrize("arguments", [["", "a 'b' $c", "-np", "-x", "--"], [":", "--mca", "a"]])
def test_ranks_on_this_machine(tmp_path, arguments):
    launch.require("mpirun")
    rank = [sys.executable, launch.TESTS / "cluster/mpi_rank.py", tmp_path, *arguments]
    done = launch.run(["hvd-sparse", "run", "--fabric=tcp", "-np", "3", "--", *rank])
    assert done.returncode == 0, done.stdout
    facts = json.loads((tmp_path / "2.json").read_text())
    assert (len(facts["hosts"]), facts["pml"], facts["arguments"]) == (3, ["ob1"], arguments)
