"""The rules, on facts of hardware that a test machine lacks."""

import copy
import dataclasses
import subprocess

import launch
import pytest

from hvd_sparse.cluster.fabric import Port
from hvd_sparse.doctor import rows, software, table
from hvd_sparse.doctor.findings import diagnose
from hvd_sparse.doctor.report import Report, spell_numbers
from hvd_sparse.toolkit import counters

ACTIVE = dataclasses.asdict(Port("mlx5_0", 1, "ACTIVE", "InfiniBand", "100 Gb/sec (4X EDR)"))
SUM = {"spec": "quant:4", "digest": "same", "error": 0.07, "lost": 3e-8}
HEALTHY = {
    "launcher": {"name": "srun", "tasks": 3, "allocated_nodes": 3},
    "python": {"version": "3.11.7"},
    "ports": {"ports": [ACTIVE, {**ACTIVE, "number": 2, "state": "DOWN"}]},
    "memlock": {"bytes": None},
    "binding": {"cpus": [0, 1, 2, 3], "cores": 4, "host_cpus": 64},
    "torch": {"version": "2.13.0", "cxx11_abi": True, "vectors": "avx512", "threads": 3},
    "op": {"version": "1.0", "wire_format": 1, "cxx11_abi": True},
    "settings": {
        "vectors": "avx2",
        "vectors_forced": False,
        "native": True,
        "hierarchy": True,
        "compression": None,
    },
    "horovod_files": {"version": "0.28.1", "cxx11_abi": True},
    "horovod": {"version": "0.28.1", "mpi": True, "gloo": True, "gpu": True, "nccl": "2.27.5"},
    "mpi": {"library": "Open MPI v4.1.4", "files": ["/lib/libmpi.so.40"]},
    "gpus": {"names": ["A100"], "installed": 4, "torch_nccl": "2.27.5"},
    "world": {
        "size": 3,
        "local_size": 1,
        "controller": "MPI",
        "thread_level": "multiple",
        "pml": "ucx",
    },
    "path": {"native": True, "reason": None},
    "network": {
        "crosses_hosts": True,
        "latency_s": 1e-3,
        "round_trip_s": 0.0,
        "bytes_per_s": 1e10,
        "sent_bytes": 10**8,
        "tcp_bytes": {"eth0": 900},
        "rdma_packets": {"mlx5_0:1": 30_000},
    },
    "allreduce": SUM,
    "gpu_allreduce": dict(SUM),
}


def cluster(probe="python", **last_ranks_facts):
    reports = [Report(rank, f"gpu0{rank}", copy.deepcopy(HEALTHY)) for rank in range(3)]
    reports[-1].facts[probe].update(last_ranks_facts)
    return reports


def test_a_healthy_cluster_has_no_finding(capsys):
    assert diagnose(cluster()) == []
    table.show(cluster(), [])
    text = capsys.readouterr().out
    for words in ("MPI (ucx) over RDMA on mlx5_0:1", "mlx5_0:2 DOWN", "80,000 Mbit/s", "0 faults"):
        assert words in text
    assert "One rank" not in text


def test_a_lone_rank_says_how_to_check_several(capsys):
    reports = cluster("launcher", tasks=1)
    table.show(reports[-1:], [])
    assert "hvd-sparse run -np 2 -- hvd-sparse doctor" in capsys.readouterr().out
    table.show(reports[:1], [])  # a rank that could not reach its peers
    assert "One rank" not in capsys.readouterr().out


def test_tcp_beside_omni_path_is_not_blamed_on_the_launch():
    reports = cluster("ports", ports=[{**ACTIVE, "link_layer": "Omni-Path"}])
    reports[-1].facts["network"]["tcp_bytes"] = {"eth0": 2 * 10**8}
    (finding,) = diagnose(reports)
    assert "libfabric serves Omni-Path" in finding.remedy


@pytest.mark.parametrize(
    ("probe", "facts", "severity", "words"),
    [
        ("python", {"version": "3.12.1"}, "warning", "3.12.1 (rank 2 on gpu02)"),
        ("torch", {"version": "2.12.0"}, "fault", "2.13.0, C++11 ABI (ranks 0-1 on gpu00, gpu01)"),
        ("torch", {"cxx11_abi": False}, "fault", "different C++ ABIs"),
        ("torch", {"vectors": "avx2"}, "warning", "avx2 in torch"),
        ("torch", {"threads": 64}, "warning", "64 torch threads"),
        ("op", {"wire_format": 2}, "fault", "wire format 2"),
        ("mpi", {"files": ["/a/libmpi.so.40", "/b/libmpi.so.12"]}, "fault", "different MPI"),
        ("path", {"native": False, "reason": "Horovod lacks x"}, "warning", "Horovod lacks x"),
        ("world", {"thread_level": "serialized"}, "warning", "one thread at a time"),
        ("launcher", {"allocated_nodes": 4}, "warning", "3 of the 4 allocated nodes"),
        ("ports", {"ports": [{**ACTIVE, "state": "INIT"}]}, "warning", "mlx5_0:1 is INIT"),
        ("ports", {"ports": []}, "warning", "other nodes have one"),
        ("memlock", {"bytes": 65536}, "warning", "Locked memory"),
        ("network", {"tcp_bytes": {"ib0": 2 * 10**8}}, "warning", "takes TCP"),
        ("binding", {"cpus": [0, 32], "cores": 1}, "warning", "bound to one core"),
        ("gpus", {"names": []}, "warning", "torch sees none"),
        ("gpus", {"torch_nccl": "2.20.1"}, "warning", "and torch 2.20.1"),
        ("world", {"local_size": 2}, "fault", "2 ranks, but this one sees 1 GPU"),
        ("horovod", {"gpu": False}, "fault", "cannot use the GPUs"),
        ("horovod", {"nccl": None}, "warning", "lacks NCCL"),
        ("allreduce", {"lost": 0.01}, "fault", "sum is wrong"),
        ("allreduce", {"error": 1.0}, "fault", "sum is wrong"),
        ("gpu_allreduce", {"digest": "other"}, "fault", "bits differ"),
    ],
)
def test_each_finding_names_its_rank_and_a_remedy(probe, facts, severity, words):
    findings = diagnose(cluster(probe, **facts))
    (finding,) = [found for found in findings if words in found.problem]
    assert (finding.severity, finding.ranks) == (severity, [2])
    assert finding.check in rows.ROWS
    assert finding.remedy
    assert all(found.ranks == [2] for found in findings)


@pytest.mark.parametrize(
    ("round_trip_s", "mbit_per_s", "kind", "advised"),
    [
        (0.0039, 900, "low latency, enough bandwidth", set()),
        (0.0002, 95, "low latency, low bandwidth", {"preset"}),
        (0.004, 900, "high latency, enough bandwidth", {"staleness=1"}),
        (0.04, 95, "high latency, low bandwidth", {"staleness=1", "preset"}),
    ],
)
def test_a_long_link_and_a_narrow_one_get_their_own_advice(
    round_trip_s, mbit_per_s, kind, advised, capsys
):
    reports = cluster("network", round_trip_s=round_trip_s, bytes_per_s=mbit_per_s * 1e6 / 8)
    findings = diagnose(reports)
    assert [found[:2] for found in findings] == [("warning", "link")] * bool(advised)
    remedies = "".join(found.remedy for found in findings)
    assert {word for word in ("staleness=1", "preset") if word in remedies} == advised
    table.show(reports, findings)
    assert kind in capsys.readouterr().out


def test_a_link_that_ranks_share_is_not_narrow_for_that():
    reports = cluster("network", bytes_per_s=400e6 / 8)
    assert "link" in [found.check for found in diagnose(reports)]
    reports[1].host = reports[2].host
    assert "link" not in [found.check for found in diagnose(reports)]


def test_a_memlock_limit_is_harmless_without_rdma():
    reports = cluster("memlock", bytes=65536)
    for report in reports:
        report.facts["ports"]["ports"] = []
    assert diagnose(reports) == []


def test_a_probes_words_stay_text(capsys):
    reports = cluster()
    reports[0].failures["torch"] = "[/bold] :smile:"
    table.show(reports, diagnose(reports))
    assert "[/bold] :smile:" in capsys.readouterr().out


@pytest.mark.parametrize("abi", [0, 1])
def test_the_abi_is_read_from_a_library(tmp_path, abi):
    source = "#include <string>\nint Enqueue(int, const std::string& name) { return name.size(); }"
    flags = ["-shared", "-fPIC", "-s", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", "-xc++", "-"]
    library = tmp_path / "library.so"
    subprocess.run(
        [launch.require("g++"), *flags, "-o", library], input=source, text=True, check=True
    )
    assert software.uses_cxx11_abi(library, b"Enqueue") == bool(abi)
    assert software.uses_cxx11_abi(library) == bool(abi)


def test_rdma_counters_of_hardware_and_of_soft_roce(tmp_path):
    for name in ("mlx5_0/ports/1/counters/port_xmit_packets", "rxe0/ports/1/hw_counters/sent_pkts"):
        path = tmp_path / "class/infiniband" / name
        path.parent.mkdir(parents=True)
        path.write_text("42\n")
    assert counters.rdma_packets(tmp_path) == {"mlx5_0:1": 42, "rxe0:1": 42}


def test_spelling():
    assert spell_numbers([7, 0, 1, 2, 9, 10]) == "0-2,7,9-10"
    assert list(map(software.spell_nccl, (0, 2804, 22705))) == [None, "2.8.4", "2.27.5"]
