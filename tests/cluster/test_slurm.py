"""Submits the shipped scripts to a real Slurm."""

import json
import re
import shlex
import shutil

import launch
import pytest
import slurm_cluster

HERE = launch.TESTS / "cluster"
SLURM = slurm_cluster.ROOT / "slurm"
MPI_RANK, TRAINING_RANK = HERE / "mpi_rank.py", HERE / "training_rank.py"
TORCHRUN_RANK = HERE / "torchrun_rank.py"
ARGUMENTS = ["", "a b", "it's", '"x"', "$HOME", "$(echo x)", "*", "a\nb", "\\", "--mca", "x", "--"]
UCX_OVER_TCP = "export OMPI_MCA_pml=ucx UCX_TLS=tcp,self\n"
# It notes what torchrun's agent would give this node's ranks, and so saves the import of torch.
IN_PLACE_OF_THE_AGENT = """
import json, os, sys
if sys.orig_argv[1:3] == ["-m", "hvd_sparse.cluster.agent"]:
    ranks = dict(entry.split(":") for entry in sys.orig_argv[3].split(","))
    gpus = [os.environ.get("CUDA_VISIBLE_DEVICES")] * int(ranks[os.environ["SLURMD_NODENAME"]])
    with open(os.environ["SLURM_NODEID"] + ".json", "w") as file:
        json.dump(gpus, file)
    os._exit(0)
"""


@pytest.fixture(scope="module")
def shared_cluster():
    with slurm_cluster.started() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.run("scancel", "--user=root")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my runs").mkdir()
    return tmp_path / "my runs"


def site(folder, text):
    (folder / "site.sh").write_text((SLURM / "site.sh").read_text() + text)
    return {"HVD_SPARSE_SITE": str(folder / "site.sh")}


def forked_python():
    """The words that start a rank from the fork server, which needs its own variables to serve."""
    preload = f"LD_PRELOAD={launch.environment()['LD_PRELOAD']}"
    return ["env", "-u", "CUDA_VISIBLE_DEVICES", preload, *launch.python()]


@pytest.mark.parametrize("launcher", ["srun", "mpirun", "horovodrun"])
@pytest.mark.parametrize(
    ("tasks", "layout", "settings", "pml"),
    [
        ("--ntasks-per-node=2", [0, 0, 1, 1], "", "ob1"),
        ("--ntasks=3", [0, 0, 1], UCX_OVER_TCP, "ucx"),
    ],
    ids=["2x2", "uneven over UCX"],
)
def test_each_launcher(cluster, folder, launcher, tasks, layout, settings, pml):
    env = site(folder, f"LAUNCHER={launcher}\n{settings}export HVD_SPARSE_TIMEOUT=77\n")
    job = cluster.submit(folder, tasks, SLURM / "train.sbatch", MPI_RANK, ".", *ARGUMENTS, env=env)
    ranks = job.reports()
    assert f"{len(layout)} ranks on 2 hosts with {launcher}" in job.output()
    assert len(ranks) == len(layout)
    for rank, node in zip(ranks, layout, strict=True):
        assert rank["hosts"] == [cluster.nodes[index] for index in layout]
        assert (rank["arguments"], rank["folder"], rank["pml"]) == (ARGUMENTS, str(folder), [pml])
        environ = rank["environ"]
        assert environ["HVD_SPARSE_TIMEOUT"] == "77"
        assert environ["OMPI_MCA_btl_tcp_if_exclude"] == ["lo,docker0", "lo,docker0,virbr0"][node]
        assert "slurm_ssh" not in environ["PATH"]


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_a_failing_rank_fails_the_job(cluster, folder, launcher):
    env = site(folder, f"LAUNCHER={launcher}\n")
    job = cluster.submit(folder, SLURM / "train.sbatch", MPI_RANK, ".", "fail", env=env)
    job.expect("FAILED")
    assert {"srun": "exit code 7", "mpirun": "Exit code:    7"}[launcher] in job.output()


def test_the_torchrun_script(cluster, folder):
    options, layout = ["--ntasks=3", "--cpus-per-task=2"], [0, 0, 1]
    command = [SLURM / "torchrun.sbatch", TORCHRUN_RANK, ".", "exit", *ARGUMENTS]
    ranks = cluster.submit(folder, *options, *command).reports()
    assert [rank["host"] for rank in ranks] == [cluster.nodes[index] for index in layout]
    for rank, node in zip(ranks, layout, strict=True):
        assert (rank["arguments"], rank["folder"]) == (ARGUMENTS, str(folder))
        environ = rank["environ"]
        assert environ["GLOO_SOCKET_IFNAME"] == "eth0"
        assert environ["NCCL_SOCKET_IFNAME"] == ["^=lo,docker0", "^=lo,docker0,virbr0"][node]
        assert environ["CUDA_VISIBLE_DEVICES"] == "0,1"
        assert environ["SLURM_CPUS_PER_TASK"] == "2"


@pytest.mark.extra
def test_the_elastic_script_goes_on_without_a_node(cluster, folder):
    example = launch.TESTS.parent / "examples/fault_tolerant.py"
    command = [*forked_python(), example, example, "--checkpoints=saved", "--steps=600"]
    job = cluster.submit(folder, "--ntasks-per-node=1", SLURM / "elastic.sbatch", *command)
    job.wait_for("saved/step-000000100")
    lost = f"nodename={cluster.nodes[1]}"
    try:
        cluster.run("scontrol", "update", lost, "state=down", "reason=test")
        cluster.wait_until(job.has_ended)
    finally:
        cluster.run("scontrol", "update", lost, "state=resume")
    assert re.search(r"resuming after step \d+00 on 1 ranks\n(.*\n)*step 600: ", job.output())


def gpus_of_the_ranks(cluster, folder, *options):
    (folder / "sitecustomize.py").write_text(IN_PLACE_OF_THE_AGENT)
    env = {"PYTHONPATH": str(folder)}
    job = cluster.submit(folder, *options, SLURM / "torchrun.sbatch", "true", env=env)
    return [gpus for node in job.reports() for gpus in node]


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ("", ["0,1"] * 4),
        ("--gpus-per-node=1", ["0", "0"]),
        ("--gpus-per-task=1 --ntasks=3", ["0,1"] * 3),
        pytest.param("--gpus-per-node=2", ["0,1"] * 4, marks=pytest.mark.extra),
        pytest.param("--gres=gpu:1", ["0", "0"], marks=pytest.mark.extra),
        pytest.param("--gpus=3", ["0,1", "0,1", "0"], marks=pytest.mark.extra),
    ],
)
def test_each_rank_of_torchrun_has_a_gpu(cluster, folder, options, gpus):
    assert gpus_of_the_ranks(cluster, folder, *options.split()) == gpus


def test_a_cluster_without_gpus_has_a_rank_a_node(folder):
    with slurm_cluster.started(has_gpus=False) as cluster:
        assert gpus_of_the_ranks(cluster, folder) == [None, None]


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("gpu", "--gpus-per-node=2", "4 ranks a node would share 2 GPUs"),
        ("gpu", "--gpus-per-node=1 --ntasks-per-node=2", "2 ranks a node would share 1 GPUs"),
        ("torchrun", "--gpus=3 --ntasks-per-node=2", "2 ranks a node would share 1 GPUs"),
    ],
)
def test_ranks_that_would_share_a_gpu_are_refused(cluster, folder, script, options, message):
    job = cluster.submit(folder, *options.split(), SLURM / f"{script}.sbatch", "true")
    job.expect("FAILED")
    assert message in job.output()


@pytest.mark.extra
def test_a_failing_rank_fails_a_torchrun_job(cluster, folder):
    command = [SLURM / "torchrun.sbatch", TORCHRUN_RANK, ".", "fail"]
    job = cluster.submit(folder, "--ntasks-per-node=1", *command)
    job.expect("FAILED")
    assert f"rank 1 on {cluster.nodes[1]} exited with status 7" in job.output()


def test_a_copy_with_its_own_site_file(cluster, folder):
    """Saved on Windows, and submitted by a relative path with no environment active."""
    copy = shutil.copytree(SLURM, folder / "my slurm")
    text = f'\ufeffPARTITION="urgent"\r\nVENV="{launch.BIN.parent}"\r\nHCA="mlx5_2, mlx5_3:2"\r\n'
    (copy / "site.sh").write_bytes(text.encode())
    words = ["my slurm/train.sbatch", MPI_RANK, "."]
    env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "OMP_NUM_THREADS": ""}
    job = cluster.submit(folder, *words, program=copy / "submit.sh", env=env)
    first, _ = job.reports()
    assert job.facts()["Partition"] == "urgent"
    assert first["hosts"] == cluster.nodes
    assert first["environ"]["NCCL_IB_HCA"] == "=mlx5_2:1,mlx5_3:2"
    assert first["environ"]["OMP_NUM_THREADS"] == "3"


def test_a_job_fails_without_the_fabric_that_it_requires(cluster, folder):
    job = cluster.submit(folder, SLURM / "train.sbatch", "true", env=site(folder, "FABRIC=ib"))
    job.expect("FAILED")
    assert f"{cluster.nodes[0]} has no InfiniBand or RoCE port" in job.output()


@pytest.mark.parametrize(
    ("script", "arguments", "settings", "message"),
    [
        ("train", [], "", "name the script to run"),
        ("train", ["missing.py"], "", "there is no missing.py in"),
        ("train", ["true"], "VENV=/nowhere", "there is no /nowhere/bin/hvd-sparse"),
        ("train", ["true"], "FABRIC = ib", "my runs/site.sh failed"),
        ("train", ["true"], "MODULES='a b'; module() { echo \"[$*]\"; false; }", "[load a b]"),
    ],
)
def test_a_script_says_why_it_cannot_run(folder, script, arguments, settings, message):
    """These fail before they need Slurm itself."""
    job = {"NTASKS": "8", "TASKS_PER_NODE": "4(x2)", "CPUS_ON_NODE": "8"}
    env = {f"SLURM_{name}": value for name, value in job.items()} | site(folder, settings)
    done = launch.run([SLURM / f"{script}.sbatch", *arguments], env=env, cwd=folder)
    assert done.returncode != 0
    assert message in done.stdout


def test_the_gpu_script_shows_each_rank_all_gpus(cluster, folder):
    options = ["--gpus-per-node=2", "--ntasks-per-node=2"]
    command = ["sh", "-c", 'echo "sees $CUDA_VISIBLE_DEVICES with $NCCL_SOCKET_IFNAME"']
    job = cluster.submit(folder, *options, SLURM / "gpu.sbatch", *command)
    job.expect("COMPLETED")
    assert job.output().count("sees 0,1 with ^=lo,docker0") == 4


@pytest.mark.extra
def test_the_benchmark(cluster, folder):
    small = ["--methods", "quant:4", "--steps", "1", "--layers", "1", "--width", "64"]
    job = cluster.submit(folder, SLURM / "bench.sbatch", *small, "--json", "my results.json")
    job.expect("COMPLETED")
    results = json.loads((folder / "my results.json").read_text())
    assert (results["ranks"], results["hosts"]) == (2, 2)


def test_a_hostfile_outside_slurm(cluster, folder):
    (folder / "hosts").write_text(f"{cluster.nodes[0]} slots=1\n{cluster.nodes[1]}:3\n")
    # Like ssh, this agent passes no environment on.
    agent = folder.parent / "agent"
    agent.write_text(
        '#!/bin/sh\nexec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin "$REMOTE_SHELL" "$@"\n'
    )
    agent.chmod(0o755)
    env = {
        "OMPI_MCA_plm_rsh_agent": str(agent),
        "REMOTE_SHELL": str(slurm_cluster.ROOT / "scripts/host-shell.sh"),
        "HVD_SPARSE_COMPRESSION": "topk:0.01",
    }
    command = ["hvd-sparse", "run", "--hostfile=hosts", "-np", "3", "--", "python", MPI_RANK, "."]
    cluster.run(*command, host=cluster.nodes[0], env=env, cwd=folder)
    last = json.loads((folder / "2.json").read_text())
    assert last["hosts"] == [cluster.nodes[0], cluster.nodes[1], cluster.nodes[1]]
    assert last["environ"]["HVD_SPARSE_COMPRESSION"] == "topk:0.01"


def test_lone_processes_fail_the_job(cluster, folder):
    script = "import hvd_sparse.torch as hvd; hvd.init()"
    wrapped = shlex.join(["srun", *forked_python(), "-c", script])
    env = {"HOROVOD_CONTROLLER": "gloo", "HOROVOD_CPU_OPERATIONS": "gloo"}
    job = cluster.submit(folder, "--nodes=2", "--wrap", wrapped, env=env)
    job.expect("FAILED")
    assert "srun started 2 tasks" in job.output()
    assert "unset HOROVOD_CONTROLLER" in job.output()


@pytest.mark.extra
def test_an_unwrapped_model_is_refused_under_srun_alone(cluster, folder):
    python = shlex.join([*forked_python(), str(HERE / "unwrapped_rank.py")])
    job = cluster.submit(folder, "--ntasks=2", "--wrap", f"{python} && srun {python}")
    job.expect("FAILED")
    assert job.output().count("trained alone") == 1
    assert "has 2 ranks (SLURM_STEP_NUM_TASKS)" in job.output()


def resume(job, restarts=1):
    """Slurm would hold it for two minutes, and fails it if it restarts within the same second."""

    def is_requeued():
        facts = job.facts()
        return (facts["JobState"], facts["Restarts"]) == ("PENDING", str(restarts))

    job.cluster.wait_until(lambda: is_requeued() or job.has_ended())
    assert is_requeued(), job.output()
    job.cluster.run("scontrol", "update", f"job={job.number}", "StartTime=now+2")


def preempt(job):
    job.cluster.submit(job.folder, "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")


@pytest.mark.extra
def test_a_preempted_job_resumes_bit_for_bit(cluster, folder):
    command = [*forked_python(), TRAINING_RANK, ".", "3", "1"]
    job = cluster.submit(folder, SLURM / "preemptible.sbatch", *command)
    job.wait_for("training.0")
    preempt(job)
    resume(job)
    ranks = job.reports()
    stops = [int((folder / f"stop.0.{rank}").read_text()) for rank in range(2)]
    assert stops == [ranks[0]["resumed_at"]] * 2
    assert stops[0] > 1
    assert [rank["digest"] for rank in ranks] == [ranks[0]["steady_digest"]] * 2
    assert job.output().count("Requeueing") == 1


@pytest.mark.extra
def test_ddp_ranks_stop_at_one_step_under_torchrun(cluster, folder):
    command = [SLURM / "preemptible.sbatch", *forked_python(), HERE / "ddp_training_rank.py", "."]
    job = cluster.submit(folder, *command, env=site(folder, "LAUNCHER=torchrun\n"))
    job.wait_for("training.0")
    # This goes to the ranks' step alone, so the batch script creates no stop file.
    cluster.run("scancel", "--signal=USR1", job.number)
    resume(job)
    job.wait_for("training.1")
    preempt(job)
    resume(job, restarts=2)
    ranks = job.reports()
    stops = [int(path.read_text()) for path in sorted(folder.glob("stop.?.?"))]
    assert stops == [stops[0]] * 2 + [ranks[0]["resumed_at"]] * 2
    assert stops[0] < stops[-1]
    assert [rank["digest"] for rank in ranks] == [ranks[0]["steady_digest"]] * 2
    assert "Traceback" not in job.output()


STOPS_ONCE = """
    [ -z "$SLURM_RESTART_COUNT" ] || exit 0
    touch ready
    until [ -e "$HVD_SPARSE_STOP_FILE" ]; do sleep 0.1; done
    echo stopped > "$HVD_SPARSE_STOP_FILE"
"""


@pytest.mark.parametrize("event", ["time limit", "preemption that kills"])
def test_an_interrupted_job_requeues_itself(cluster, folder, event):
    job = cluster.submit(folder, "--nodes=1", SLURM / "preemptible.sbatch", "sh", "-c", STOPS_ONCE)
    job.wait_for("ready")
    if event == "time limit":
        cluster.run("scancel", "--batch", "--signal=USR1", job.number)
    else:
        preempt(job)
    resume(job)
    job.expect("COMPLETED")
    assert job.output().count("Requeueing") == 1


STOPS_WHEN_ASKED = """
    trap 'echo stopped > "$HVD_SPARSE_STOP_FILE"; exit 0' TERM
    touch ready
    until [ -e "$HVD_SPARSE_STOP_FILE" ]; do sleep 0.1; done
    exit "$0"
"""


@pytest.mark.parametrize(
    ("options", "status", "state"),
    [
        ([], "0", "CANCELLED"),
        (["--batch", "--signal=USR1"], "0", "COMPLETED"),
        (["--batch", "--signal=USR1"], "3", "FAILED"),
    ],
)
def test_only_a_job_that_stopped_is_requeued(cluster, folder, options, status, state):
    command = ["sh", "-c", STOPS_WHEN_ASKED, status]
    job = cluster.submit(folder, "--nodes=1", SLURM / "preemptible.sbatch", *command)
    job.wait_for("ready")
    cluster.run("scancel", *options, job.number)
    job.expect(state)
    cluster.wait_until(cluster.is_idle)
    assert job.facts()["Restarts"] == "0"
    assert "Requeueing" not in job.output()
