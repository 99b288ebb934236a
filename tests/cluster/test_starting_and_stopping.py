"""Both front ends check their launch, and `should_stop` ends all ranks at one step."""

import re

import launch
import pytest
import unwrapped_rank

CASES = launch.TESTS / "cluster/stopping_cases.py"
LONE_PROCESS = """
import os, warnings
from unittest import mock
import pytest
import hvd_sparse.torch as hvd

def start(**environ):
    with mock.patch.dict(os.environ, environ):
        hvd.init()
    assert hvd.size() == 1
    hvd.shutdown()

warnings.filterwarnings("error", message=".*trains alone")
with pytest.raises(ValueError, match="hvd.init"):
    hvd.should_stop()
srun = {"SLURM_NTASKS": "4", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4"}
for _ in range(2):
    with pytest.raises(RuntimeError, match="srun started 4 tasks.*HVD_SPARSE_LAUNCH_CHECK=0"):
        start(**srun)
with pytest.raises(RuntimeError, match="mpirun started 2 tasks"):
    start(OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="2")
start(**srun, HVD_SPARSE_LAUNCH_CHECK="0")
start(**{**srun, "SLURM_STEP_NUM_TASKS": "1"})
start()
with pytest.warns(UserWarning, match="has 4 tasks, but no launcher"):
    start(SLURM_NTASKS="4", SLURM_PROCID="0")
"""


def test_init_refuses_to_be_alone_among_tasks():
    gloo = {"HOROVOD_CONTROLLER": "gloo", "HOROVOD_CPU_OPERATIONS": "gloo"}
    done = launch.run(
        [*launch.python(), "-c", LONE_PROCESS], env={**gloo, "HOROVOD_GLOO_IFACE": "lo"}
    )
    assert done.returncode == 0, done.stdout


BATCH = "SLURM_JOB_ID=1 SLURM_NTASKS=4 SLURM_PROCID=0"


def set_variables(monkeypatch, assignments):
    for assignment in assignments.split():
        monkeypatch.setenv(*assignment.split("="))


@pytest.mark.parametrize(
    ("assignments", "evidence"),
    [
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "2 ranks (OMPI_COMM_WORLD_SIZE)"),
        ("PMI_RANK=0 PMI_SIZE=3", "3 ranks (PMI_SIZE)"),
        ("PMIX_RANK=2", "3 ranks (or more, by PMIX_RANK)"),
        ("HOROVOD_RANK=1 HOROVOD_SIZE=2", "2 ranks (HOROVOD_SIZE)"),
        ("TORCHELASTIC_RUN_ID=a WORLD_SIZE=2", "2 ranks (WORLD_SIZE)"),
        (f"{BATCH} SLURM_STEP_NUM_TASKS=1 RANK=0 WORLD_SIZE=8", "8 ranks (WORLD_SIZE)"),
        (f"{BATCH} SLURM_STEP_NUM_TASKS=4", "4 ranks (SLURM_STEP_NUM_TASKS)"),
    ],
)
def test_compress_refuses_to_be_alone_among_ranks(monkeypatch, assignments, evidence):
    set_variables(monkeypatch, assignments)
    with pytest.raises(ValueError, match=rf"{re.escape(evidence)}.* with torchrun.*CHECK=0"):
        unwrapped_rank.train()


@pytest.mark.parametrize(
    "assignments",
    [
        f"{BATCH} WORLD_SIZE=4",
        f"{BATCH} SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0",
        f"{BATCH} SLURM_STEP_NUM_TASKS=4 HVD_SPARSE_LAUNCH_CHECK=0",
    ],
)
def test_compress_accepts_a_process_that_was_started_alone(monkeypatch, assignments):
    set_variables(monkeypatch, assignments)
    unwrapped_rank.train()


@pytest.mark.parametrize("launcher", ["torchrun", "mpi"])
def test_a_loaders_workers_survive_a_preemption(launcher):
    done = launch.run_ranks(launcher, 2, [*launch.python(), CASES.with_name("preempted_rank.py")])
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("stopped at step 5") == 2
    assert "Traceback" not in done.stdout


def test_should_stop(tmp_path):
    """The cases import mpi4py, which would start MPI in pytest's own process."""
    done = launch.run_ranks("mpi", 2, [*launch.python(), CASES, tmp_path])
    assert done.returncode == 0, done.stdout
    assert len(list(tmp_path.glob("*.[01]"))) == 2 * CASES.read_text().count("def case_")
