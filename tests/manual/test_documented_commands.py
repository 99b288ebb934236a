"""Commands, options and site settings that a release's manual has shown."""

import importlib.metadata
import json
import os
import re
import shlex
import sys
from unittest import mock

import launch
import pytest
import torch

from hvd_sparse import cli
from hvd_sparse.cluster import preferences
from hvd_sparse.install import command as installer
from hvd_sparse.install.toolchain import detect

ROOT = launch.TESTS.parent
# Those of the first release that today's manual no longer shows.
EARLIER_COMMANDS = [
    "bench kernels --device cuda",
    "bench race --plot race.png",
    "bench quality --methods dense control textbook-topk powersgd safe+stale topk:0.01+sparse",
    "bench step --methods horovod auto ddp-powersgd lowrank:4 balanced+stale topk:0.01+sparse",
    "run -np 4 -- python train.py --epochs 3",
]


def commands_in_the_manual():
    found = set()
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S):
            for line in block.replace("\\\n", " ").splitlines():
                words = shlex.split(line, comments=True)
                starts = (i + 1 for i, word in enumerate(words) if word.endswith("hvd-sparse"))
                found |= {shlex.join(words[start:]) for start in starts}
    assert found
    return sorted(found)


@pytest.mark.parametrize("command", [*commands_in_the_manual(), *EARLIER_COMMANDS])
def test_a_command_is_accepted(command, monkeypatch):
    words = shlex.split(command)
    verb = cli.VERBS[words[0]]
    module = (verb.verbs[words[1]] if isinstance(verb, cli.Group) else verb).module
    monkeypatch.setattr(importlib.import_module(module), "run", lambda args: 7)
    assert cli.main(words) == 7


def scaling_rows(options, capsys):
    assert cli.main(["bench", "scaling", *options.split()]) == 0
    rows = (line.split() for line in capsys.readouterr().out.splitlines())
    return [row for row in rows if row and row[0].isdecimal()]


def test_the_scaling_page_shows_what_its_command_prints(capsys):
    page = (ROOT / "docs/internals/benchmarks.md").read_text().replace(",", "").replace("| ", "")
    rows = scaling_rows("--buckets 11", capsys)
    assert len(rows) == 4
    for row in rows:
        assert " ".join(row[:4]) in page


@pytest.mark.parametrize(
    ("option", "gains_more"),
    [("--parameters 1e8", True), ("--compute-ms 600", False), ("--codec-ms 100", False)],
)
def test_the_scaling_model_follows_the_jobs_description(option, gains_more, capsys):
    gain, usual = (float(scaling_rows(words, capsys)[0][1]) for words in (option, ""))
    assert gain > usual if gains_more else gain < usual


@pytest.mark.extra
def test_the_study_has_the_textbooks_top_k(tmp_path, capsys):
    words = "bench quality --workloads lstm --seeds 1 --ranks 2 --steps 2 --methods textbook-topk"
    assert cli.main([*words.split(), "--out", str(tmp_path)]) == 0
    (row,) = [line for line in capsys.readouterr().out.splitlines() if "textbook-topk" in line]
    assert any(20 < float(number) < 73 for number in re.findall(r"[\d.]+", row)), row


@pytest.mark.extra
def test_a_step_is_timed_with_small_tensors_and_with_auto(tmp_path):
    step = [*launch.python(), "-m", "hvd_sparse", "bench", "step", "--steps", "1", "--batch", "1"]
    path = tmp_path / "step.json"
    done = launch.run([*step, "--small-tensors", "--methods", "ddp", "--json", path])
    assert done.returncode == 0, done.stdout
    assert json.loads(path.read_text())["parameters"] == 2 * 256 * 8 + 499 * (8 * 8 + 8)
    done = launch.run_ranks(
        "mpi", 2, [*step, "--layers", "1", "--width", "64", "--methods", "auto"]
    )
    assert re.search(r"auto\S* ended on \w+", done.stdout), done.stdout


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def under_site(settings, command, folder):
    """The command's output. Slurm's `sbatch` and our own program only print what they get."""
    (folder / "site.sh").write_text(settings)
    write_program(folder / "sbatch", 'echo "$@"')
    write_program(folder / "hvd-sparse", 'echo "$UCX_NET_DEVICES $NCCL_IB_HCA"')
    env = {"HVD_SPARSE_SITE": str(folder / "site.sh"), "PATH": f"{folder}:{os.environ['PATH']}"}
    job = {"SLURM_CPUS_ON_NODE": "2", "SLURM_JOB_NUM_NODES": "2"}
    return launch.run(["bash", *command], env=env | job).stdout.strip()


def test_submit_gives_sbatch_the_sites_partition_and_account(tmp_path):
    command = [ROOT / "slurm/submit.sh", "--nodes=4", "job"]
    output = under_site('PARTITION="long"\nACCOUNT="lab"', command, tmp_path)
    assert output == "--partition=long --account=lab --nodes=4 job"


def test_the_sites_ports_reach_ucx_and_nccl(tmp_path):
    command = [ROOT / "slurm/train.sbatch", "true"]
    output = under_site('HCA="mlx5_0:1,mlx5_1:1"', command, tmp_path)
    assert output == "mlx5_0:1,mlx5_1:1 =mlx5_0:1,mlx5_1:1"


def test_the_users_ucx_file_counts_as_a_setting(tmp_path):
    (tmp_path / "ucx.conf").write_text("UCX_NET_DEVICES=mlx5_7:1\n")
    assert preferences.chosen_settings({"HOME": str(tmp_path)})["UCX_NET_DEVICES"] == "mlx5_7:1"


def test_torchrun_reaches_its_hosts_with_an_ssh_that_asks_nothing(tmp_path):
    write_program(tmp_path / "ssh", 'echo "$1 $2 $3"')
    command = [sys.executable, "-m", "hvd_sparse.cluster.ssh", "node1", "true"]
    done = launch.run(command, env={"PATH": str(tmp_path), "HVD_SPARSE_SSH": ""})
    assert "-o BatchMode=yes node1" in done.stdout


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """A stand-in for a CUDA toolkit that suits torch, and that no variable names yet."""
    for name in list(os.environ):
        if name.startswith(("HOROVOD_", "CUDA_")):
            monkeypatch.delenv(name)
    write_program(tmp_path / "cuda/bin/nvcc", "echo 'Cuda compilation tools, release 99.0'")
    write_program(tmp_path / "cuda/include/cuda_runtime.h", "")
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    return tmp_path / "cuda"


@pytest.mark.parametrize("variable", ["HOROVOD_CUDA_HOME", "CUDA_PATH", "PATH"])
def test_the_installer_looks_for_nvcc_in(variable, toolkit, monkeypatch):
    on_path = f"{toolkit}/bin:{os.environ['PATH']}"
    monkeypatch.setenv(variable, on_path if variable == "PATH" else str(toolkit))
    assert detect(with_mpi=False).nvcc.path == str(toolkit / "bin/nvcc")


def test_the_installers_options_and_variables_reach_the_build(toolkit, tmp_path, monkeypatch):
    flags = {"CFLAGS": "-O1", "LDFLAGS": "-s", "HOROVOD_BUILD_ARCH_FLAGS": "-mf16c -mavx -mfma"}
    places = {"CUDA_HOME": toolkit, "HOROVOD_NCCL_HOME": toolkit, "XDG_CACHE_HOME": tmp_path}
    for name, value in (flags | places).items():
        monkeypatch.setenv(name, str(value))
    builds = []

    def build_wheel(sdist, toolchain, jobs, directory, log):
        builds.append(toolchain)
        (wheel := directory / "horovod-0.28.1.whl").touch()
        return wheel

    # tests/install has the real build. These must leave this environment's Horovod alone.
    stand_ins = dict.fromkeys(["horovod_sdist", "_install_wheel", "processes"], mock.DEFAULT)
    with mock.patch.multiple(installer, build_wheel=build_wheel, **stand_ins):
        for options in ([], [], ["--rebuild"], ["--without-nccl"]):
            assert cli.main(["install-horovod", "--without-mpi", *options]) == 0
    assert [build.has_nccl for build in builds] == [True, True, False]
    assert builds[0].settings.items() >= flags.items()


@pytest.mark.parametrize(
    "extra", ["accelerate", "gpu", "lightning", "plot", "torchft", "transformers"]
)
def test_an_extra_exists(extra):
    assert extra in importlib.metadata.metadata("hvd_sparse").get_all("Provides-Extra")
