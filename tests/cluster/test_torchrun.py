"""`hvd-sparse run --launcher torchrun`, outside Slurm."""

import json
import os
import shlex
import signal
import sys
from dataclasses import replace

import launch
import pytest

from hvd_sparse import cli
from hvd_sparse.cluster import fabric, nodes, torch_network
from hvd_sparse.cluster.fabric import Port

RANK = [sys.executable, launch.TESTS / "cluster/torchrun_rank.py"]
# torchrun by itself drops the first, takes the next for its own, and fills in the two after it.
ARGUMENTS = ["--", "--r", "$$", "${local_rank}", "", "a 'b'", ":", "two\nlines"]
ON_HOSTS = [launch.ON_HOSTS, "--launcher", "torchrun", "--rate", "none"]


def descriptions(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("?.json"))]


def stop_and_expect_success(job, launcher_pid, folder, ranks):
    job.wait_until(lambda: len(descriptions(folder)) == ranks or job.process.poll(), 120)
    assert job.process.poll() is None, job.output()
    os.kill(launcher_pid(), signal.SIGUSR1)
    os.kill(launcher_pid(), signal.SIGTERM)
    assert job.wait(60) == 0, job.output()
    assert "Traceback" not in job.output()
    assert len(list(folder.glob("*.stopped"))) == ranks


def test_ranks_on_this_machine_get_their_arguments_and_signals(tmp_path):
    run = ["hvd-sparse", "run", "--launcher", "torchrun", "-np", "2", "--"]
    with launch.Job([*run, *RANK, tmp_path, "stay", *ARGUMENTS]) as job:
        stop_and_expect_success(job, lambda: job.process.pid, tmp_path, ranks=2)
    for rank in descriptions(tmp_path):
        assert rank["arguments"] == ARGUMENTS
        assert rank["environ"]["GLOO_SOCKET_IFNAME"] == "lo"
        assert rank["agent_listens_on"] == ["127.0.0.1"]


@pytest.mark.extra
def test_a_failure_restarts_the_ranks_and_a_request_to_stop_does_not(tmp_path):
    run = ["hvd-sparse", "run", "--launcher", "torchrun", "--max-restarts", "9", "--"]
    script = 'touch "attempt-$TORCHELASTIC_RESTART_COUNT"; [ -e attempt-1 ] && exec sleep 600'
    with launch.Job([*run, "sh", "-c", script], cwd=tmp_path) as job:
        job.wait_until((tmp_path / "attempt-1").exists, 90)
        job.process.terminate()
        assert job.wait(60) == 128 + signal.SIGHUP, job.output()


def test_a_hostfile_gives_ranks_their_variables_and_signals(tmp_path):
    launch.require_hosts()
    # Like ssh, this shell passes on neither the environment nor the directory.
    script = """
        source "$0/hosts.sh"
        cluster=$(hosts_new_name)
        trap 'hosts_remove "$cluster"' EXIT
        hosts_create "$cluster" 2 none
        printf '10.77.0.2:2\\nlocalhost:1\\n' > hosts
        printf '#!/bin/sh\\ncd / && exec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin %q %q "$2"\\n' \\
            "$0/host-shell.sh" "$cluster-2" > shell
        HVD_SPARSE_SSH="sh shell" "$0/host-exec.sh" "$cluster-1" \\
            hvd-sparse run --launcher torchrun --hostfile hosts -- "$@" &
        echo $! > launcher
        wait $!
    """
    command = ["bash", "-euc", script, launch.SCRIPTS, *RANK, ".", "stay", *ARGUMENTS]
    with launch.Job(command, env={"HVD_SPARSE_COMPRESSION": "sign"}, cwd=tmp_path) as job:
        stop_and_expect_success(job, lambda: int((tmp_path / "launcher").read_text()), tmp_path, 3)
    ranks = descriptions(tmp_path)
    assert [rank["host"][-2:] for rank in ranks] == ["-2", "-2", "-1"]
    assert [rank["environ"]["LOCAL_RANK"] for rank in ranks] == ["0", "1", "0"]
    assert [rank["agent_listens_on"] for rank in ranks] == [["10.77.0.2"], ["10.77.0.2"], []]
    for rank in ranks:
        assert (rank["arguments"], rank["folder"]) == (ARGUMENTS, str(tmp_path))
        assert rank["environ"]["GLOO_SOCKET_IFNAME"] == "eth0"
        assert rank["environ"]["HVD_SPARSE_COMPRESSION"] == "sign"


@pytest.mark.extra
def test_a_failing_rank_ends_the_ranks_of_other_hosts(tmp_path):
    launch.require_hosts()
    done = launch.run([*ON_HOSTS, *RANK, tmp_path, "fail"])
    assert done.returncode == 7, done.stdout
    assert "rank 1 on" in done.stdout
    assert "Traceback" not in done.stdout


@pytest.mark.extra
def test_no_rank_outlives_a_killed_launcher(tmp_path):
    (tmp_path / "hosts").write_text(f"{os.uname().nodename}:2\n")
    run = ["hvd-sparse", "run", "--launcher", "torchrun", "--hostfile", "hosts", "--"]
    with launch.Job([*run, *RANK, ".", "stay"], cwd=tmp_path) as job:
        job.wait_until(lambda: len(descriptions(tmp_path)) == 2, 120)
        job.process.kill()
        job.wait_until(lambda: not job.processes(), 20)


def test_a_missing_remote_shell_is_explained(tmp_path):
    (tmp_path / "hosts").write_text("localhost\n127.0.0.2\n")
    run = ["hvd-sparse", "run", "--launcher", "torchrun", "--hostfile", "hosts", "true"]
    done = launch.run(run, env={"HVD_SPARSE_SSH": "/nowhere/ssh"}, cwd=tmp_path)
    assert done.returncode == 1
    assert "cannot start /nowhere/ssh" in done.stdout


@pytest.mark.parametrize(("has_horovod", "launcher"), [(True, "mpirun"), (False, "torchrun")])
def test_it_is_the_default_without_horovod(has_horovod, launcher, monkeypatch, capsys):
    if not has_horovod:
        monkeypatch.setitem(sys.modules, "horovod", None)
    assert cli.main(["run", "--dry-run", "--fabric=tcp", "-np", "2", "--", "true"]) == 0
    printed = capsys.readouterr()
    assert f"2 ranks on 1 host with {launcher}" in printed.err
    assert ("mpirun" in shlex.split(printed.out)) == has_horovod


def node(name, link_layer="InfiniBand", **addresses):
    ports = [Port("mlx5_0", 1, "ACTIVE", link_layer, "200 Gb/sec", "ib0")] if link_layer else []
    return nodes.Node(name, ports, ["eth0", "ib0"], [], addresses, route_interface="eth0")


PAIR = [node("a", ib0="10.1.0.1/16"), node("b", ib0="10.1.7.2/16")]
ADAPTER = {"NCCL_IB_HCA": "=mlx5_0:1"}


@pytest.mark.parametrize(
    ("choice", "job_nodes", "nccl", "gloo_interface"),
    [
        ("auto", PAIR, ADAPTER, "ib0"),
        ("ib", PAIR, {**ADAPTER, "NCCL_NET": "IB"}, "ib0"),
        ("tcp", PAIR, {"NCCL_IB_DISABLE": "1"}, "eth0"),
        ("auto", [PAIR[0], node("b")], ADAPTER, "eth0"),
        ("auto", [PAIR[0], node("b", ib0="10.2.0.2/16")], ADAPTER, "eth0"),
        ("auto", [PAIR[0], node("b", None)], {"NCCL_IB_DISABLE": "1"}, "eth0"),
        (
            "auto",
            [replace(node("a", None), private_interfaces=["docker0"])],
            {"NCCL_SOCKET_IFNAME": "^=lo,docker0"},
            "eth0",
        ),
    ],
)
def test_the_fabric_reaches_nccl_and_gloo(choice, job_nodes, nccl, gloo_interface):
    for settings in torch_network.choose(choice, job_nodes, {}).settings.values():
        assert settings == {**nccl, "GLOO_SOCKET_IFNAME": gloo_interface}


def test_the_users_settings_are_kept_and_those_of_mpi_do_not_count():
    chosen = {"GLOO_SOCKET_IFNAME": "eth7", "OMPI_MCA_pml": "ob1", "UCX_NET_DEVICES": "eth0"}
    network = torch_network.choose("auto", PAIR, chosen)
    assert network.settings["a"] == ADAPTER
    assert network.description == "InfiniBand (mlx5_0:1 on a) for NCCL, and TCP on eth7 for Gloo"


@pytest.mark.parametrize(
    ("job_nodes", "chosen", "reason"),
    [
        ([PAIR[0], node("b", None)], {}, "b has no InfiniBand"),
        ([PAIR[0], node("b", "Ethernet")], {}, "b's port is Ethernet"),
        (PAIR, {"NCCL_IB_DISABLE": "1"}, "NCCL_IB_DISABLE=1 is set"),
    ],
)
def test_a_required_fabric_is_not_given_up(job_nodes, chosen, reason):
    with pytest.raises(ValueError, match=reason):
        torch_network.choose("ib", job_nodes, chosen)


def test_a_port_knows_its_ip_interface(tmp_path):
    files = {
        "mlx4_0/ports/1/state": "4: ACTIVE",
        "mlx4_0/ports/2/state": "4: ACTIVE",
        "mlx4_0/device/net/ib0/dev_port": "0",
        "mlx4_0/device/net/ib0.8001/dev_port": "0",
        "mlx4_0/device/net/ib1/dev_port": "1",
        "rxe0/ports/1/gid_attrs/ndevs/0": "eth3",
    }
    for name, text in files.items():
        path = tmp_path / "class/infiniband" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    found = {port.name: port.interface for port in fabric.rdma_ports(tmp_path)}
    assert found == {"mlx4_0:1": "ib0", "mlx4_0:2": "ib1", "rxe0:1": "eth3"}
