"""Trains two hosts on the MPI that provide.sh has put beside this Python: `make test-mpis`."""

import json
import os
import sys
from pathlib import Path

import launch
import pytest
import slurm_cluster

MPI = Path(sys.prefix).parent / "mpi"
IS_MPICH = (MPI / "bin/mpichversion").exists()
TRAIN = [launch.TESTS / "cluster/training_rank.py", ".", "30"]
# Fewer than the values of the model's two matrices take, at four bits, in that many steps.
LEAST_BYTES = 30 * 2 * 64 * 256 // 2
# As the MPI's module would set them. The hosts share memory, which UCX must not notice.
MODULE = {
    "PATH": os.pathsep.join([str(launch.BIN), str(MPI / "bin"), os.environ["PATH"]]),
    "LD_LIBRARY_PATH": str(MPI / "lib"),
    "UCX_TLS": "tcp,self",
}


@pytest.fixture(scope="module")
def cluster():
    # Each MPI meets a site whose default suits the other.
    with slurm_cluster.started(f"MpiDefault={'pmix' if IS_MPICH else 'pmi2'}") as cluster:
        yield cluster


@pytest.fixture
def expect_training(cluster, tmp_path):
    def sent_bytes():
        counter = "/sys/class/net/eth0/statistics/tx_bytes"
        return int(cluster.run("cat", counter, host=cluster.nodes[1]))

    def expect():
        ranks = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("?.json"))]
        assert len(ranks) == 2
        assert ranks[0]["digest"] == ranks[1]["digest"]
        assert ranks[0]["losses"][1] < 0.9 * ranks[0]["losses"][0]
        assert all(Path(rank["mpi"]).is_relative_to(MPI.resolve()) for rank in ranks)
        assert sent_bytes() - bytes_before > LEAST_BYTES

    bytes_before = sent_bytes()
    yield expect
    cluster.run("scancel", "--user=root")


def test_run_with_a_hostfile(cluster, tmp_path, expect_training):
    (tmp_path / "hosts").write_text("\n".join(cluster.nodes))
    shell = str(launch.SCRIPTS / "host-shell.sh")
    env = {"PRTE_MCA_plm_ssh_agent": shell, "HYDRA_LAUNCHER": "rsh", "HYDRA_LAUNCHER_EXEC": shell}
    command = ["hvd-sparse", "run", "--hostfile=hosts", "--", "python", *TRAIN]
    cluster.run(*command, host=cluster.nodes[0], env=MODULE | env, cwd=tmp_path)
    expect_training()


@pytest.mark.parametrize("launcher", ["", "mpirun", *([] if IS_MPICH else ["horovodrun"])])
def test_the_sbatch_script(cluster, tmp_path, expect_training, launcher):
    cluster.run("hvd-sparse", "slurm", "scripts", cwd=tmp_path)
    (tmp_path / "scripts/site.sh").write_text(f"LAUNCHER={launcher}\n")
    job = cluster.submit(tmp_path, "scripts/train.sbatch", *TRAIN, env=MODULE)
    job.expect("COMPLETED")
    assert f"2 ranks on 2 hosts with {launcher or 'srun'}" in job.output()
    expect_training()


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_an_interactive_job(cluster, tmp_path, launcher):
    rank = ["python", launch.TESTS / "cluster/mpi_rank.py", "."]
    command = ["hvd-sparse", "run", f"--launcher={launcher}", "--", *rank]
    cluster.run_interactively("srun --nodes=2", *command, env=MODULE, cwd=tmp_path)
    assert json.loads((tmp_path / "1.json").read_text())["hosts"] == cluster.nodes


@pytest.mark.skipif(IS_MPICH, reason="its proxies connect to the host's name")
def test_the_daemons_do_not_offer_docker0(cluster, tmp_path):
    """The second node has virbr0 too, and a list of both would crash mpirun."""
    (tmp_path / "hosts").write_text(cluster.nodes[1])
    command = ["sh", "-c", "hvd-sparse run --hostfile=hosts -- true 2>&1"]
    env = MODULE | {"PRTE_MCA_oob_base_verbose": "10"}
    log = cluster.run(*command, host=cluster.nodes[1], env=env, cwd=tmp_path)
    assert "adding 10.77.0.2 " in log
    assert "adding 172.17.0.1 " not in log
