"""What the installer finds on a machine, and what of it reaches the cache's key."""

import importlib
import os
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch
from launch import require

from hvd_sparse.install import build
from hvd_sparse.install.errors import InstallError
from hvd_sparse.install.source import horovod_sdist
from hvd_sparse.install.toolchain import detect

WHOLE_PATH = os.environ["PATH"]


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """A PATH with a C++ compiler and nothing else."""
    directory = tmp_path / "bin with [space]"
    directory.mkdir()
    (directory / "c++").symlink_to(require("c++"))
    monkeypatch.setenv("PATH", str(directory))
    for name in list(os.environ):
        if name.startswith(("HOROVOD_", "CUDA_", "CXX")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(torch.version, "cuda", None)
    return directory


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def provide_cuda(home, monkeypatch, release, headers="include"):
    write_program(home / "bin" / "nvcc", f"echo 'Cuda compilation tools, release {release}'")
    write_program(home / headers / "cuda_runtime.h", "")
    monkeypatch.setenv("CUDA_HOME", str(home))
    monkeypatch.setattr(torch.version, "cuda", "99.0")


def test_without_mpicxx_it_says_gloo_alone(capsys):
    assert detect().mpi is None
    assert "no mpicxx on the PATH, so Horovod gets Gloo alone" in capsys.readouterr().out


def test_an_mpicxx_without_headers_counts_as_none(programs, capsys):
    write_program(programs / "mpicxx", "exit 1")
    assert detect().mpi is None
    assert "cannot find mpi.h" in capsys.readouterr().out


@pytest.mark.parametrize("variable", ["OMPI_CXX", "MPICH_CXX"])
def test_an_mpicxx_whose_own_compiler_is_missing_gets_ours(programs, variable):
    script = f'"${{{variable}:-conda-c++}}" --version >&2 && echo "#define MPI_VERSION 4"'
    write_program(programs / "mpicxx", script)
    assert "MPI_VERSION 4" in detect().mpi.identity


def test_a_toolkit_of_another_release_is_not_used(tmp_path, monkeypatch, capsys):
    provide_cuda(tmp_path, monkeypatch, "98.1")
    assert detect().nvcc is None
    assert "CPU tensors only" in capsys.readouterr().out


def test_a_toolkit_without_headers_is_not_used(tmp_path, monkeypatch, capsys):
    provide_cuda(tmp_path, monkeypatch, "99.0", headers="elsewhere")
    assert detect().nvcc is None
    assert "no nvcc of that release with its headers" in capsys.readouterr().out


@pytest.mark.parametrize("headers", ["include", "targets/x86_64-linux/include"])
def test_horovods_cmake_finds_the_toolkit_in_nvidias_layout_or_condas(
    tmp_path, monkeypatch, headers
):
    home = tmp_path / "cuda"
    provide_cuda(home, monkeypatch, "99.0", headers)
    write_program(home / "lib" / "libcudart.so", "")
    toolchain = detect()
    assert toolchain.nvcc.path == str(home / "bin" / "nvcc")

    monkeypatch.setenv("PATH", f"{home / 'bin'}{os.pathsep}{WHOLE_PATH}")
    with tarfile.open(horovod_sdist()) as archive:
        search = archive.extractfile("horovod-0.28.1/cmake/upstream/FindCUDAToolkit.cmake")
        (tmp_path / "search.cmake").write_bytes(search.read())
    (tmp_path / "CMakeLists.txt").write_text("project(probe NONE)\ninclude(search.cmake)\n")
    cmake = build._cmake_script([require("cmake")], toolchain, 1, tmp_path)
    result = subprocess.run([cmake, "."], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert f"Found CUDAToolkit: {home / headers}" in result.stdout, result.stdout + result.stderr


def test_nvcc_gets_cxx17_after_the_users_flags(tmp_path, monkeypatch):
    provide_cuda(tmp_path, monkeypatch, "99.0")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-lineinfo")
    assert build._environment(detect(), tmp_path)["NVCC_APPEND_FLAGS"] == "-lineinfo -std=c++17"


@pytest.mark.parametrize(
    ("banner", "is_needed"),
    [
        ("x86_64-conda-linux-gnu-c++ (conda-forge gcc 14.4.0-7) 14.4.0", True),
        ("c++ (Debian 12.2.0-14+deb12u1) 12.2.0", False),
        ("Debian clang version 14.0.6", False),
    ],
)
def test_gcc_14_gets_the_standard_span(programs, tmp_path, monkeypatch, banner, is_needed):
    write_program(programs / "chosen", f"echo '{banner}'")
    monkeypatch.setenv("CXX", "chosen")
    script = build._compiler_script(detect(), tmp_path).read_text()
    assert script.endswith("-std=c++20 -DFLATBUFFERS_USE_STD_SPAN\n") == is_needed


def test_the_nccl_that_torch_ships_is_used_unless_the_user_chooses(tmp_path, monkeypatch, capsys):
    provide_cuda(tmp_path, monkeypatch, "99.0")
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert not detect().has_nccl
    assert "travel through host memory" in capsys.readouterr().out

    library = tmp_path / "nvidia/nccl/lib/libnccl.so.2"
    write_program(library, "")
    write_program(tmp_path / "nvidia/nccl/include/nccl.h", "#define NCCL_MAJOR 2")
    importlib.invalidate_caches()
    found = detect()
    assert (found.nccl.path, found.nccl.identity) == (str(library), "2")
    assert found.settings["HOROVOD_GPU_OPERATIONS"] == "NCCL"
    assert not detect(with_nccl=False).has_nccl

    monkeypatch.setenv("HOROVOD_NCCL_HOME", "/opt/nccl")
    assert (detect().has_nccl, detect().nccl) == (True, None)
    monkeypatch.setenv("HOROVOD_GPU_ALLREDUCE", "MPI")
    assert not detect().has_nccl


def test_whatever_changes_the_wheel_changes_the_key(programs, tmp_path, monkeypatch):
    keys = [detect().key()]
    for release in (4, 5):
        write_program(programs / "mpicxx", f"echo '#define OMPI_MAJOR_VERSION {release}'")
        keys.append(detect().key())
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    keys.append(detect().key())
    for release in ("99.0", "99.1"):
        provide_cuda(tmp_path, monkeypatch, release)
        keys.append(detect().key())
    for name in ("HOROVOD_GPU_OPERATIONS", "HOROVOD_NCCL_HOME", "CXXFLAGS"):
        monkeypatch.setenv(name, "NCCL")
        keys.append(detect().key())
    keys += [detect(with_mpi=False).key()]
    assert len(set(keys)) == len(keys)


def test_run_time_settings_and_host_tuning_leave_the_key_alone(monkeypatch):
    key = detect().key()
    monkeypatch.setenv("HOROVOD_CYCLE_TIME", "5")
    monkeypatch.setenv("CXXFLAGS", "-march=native -mtune=native")
    assert detect().key() == key


def test_no_compiler(programs):
    shutil.rmtree(programs)
    with pytest.raises(InstallError, match=r"no C\+\+ compiler"):
        detect()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CXX", "no-such-compiler", "'no-such-compiler', which does not run"),
        ("HOROVOD_GPU_OPERATIONS", "NCCL", "needs a CUDA torch and its nvcc"),
    ],
)
def test_impossible_settings(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InstallError, match=message):
        detect()
