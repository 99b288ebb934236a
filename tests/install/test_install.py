"""`hvd-sparse install-horovod`, with the real pip, in a virtual environment of its own.

Compiling Horovod takes minutes, and `make setup` has done it. So a tiny project stands in for its
source here, and a tiny package for torch, except in the test that reads real compile lines.
"""

import hashlib
import os
import re
import shlex
import shutil
import signal
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from launch import Job, require

import hvd_sparse
from hvd_sparse.install import source
from hvd_sparse.install.errors import InstallError, explain
from hvd_sparse.install.steps import run_step

STAND_IN_SETUP = """
import os, sys, time
from setuptools import setup

with open(os.environ["SETUP_RUNS"], "a") as runs:
    print(sys.argv[1], file=runs)
if sys.argv[1] == "bdist_wheel":
    time.sleep(float(os.environ.get("BUILD_SECONDS", 0)))
setup(name="horovod", version="0.28.1", packages=["horovod"])
"""
STAND_IN_TORCH = """
import types
__version__ = "2.13.0"
version = types.SimpleNamespace(hip=None, cuda=None, git_version="")
def compiled_with_cxx11_abi(): return True
"""
# pip reads every installed package's metadata as it starts, so a short list makes it fast.
NEEDED_PACKAGES = ("pip", "setuptools", "_distutils_hack", "rich", "mpi4py")
INSTALL = """
import sys
from hvd_sparse import cli
from hvd_sparse.install import source

source.SDIST_SHA256 = sys.argv[1]
sys.exit(cli.main(["install-horovod", *sys.argv[2:]]))
"""


class Machine:
    """Has no Horovod, an empty cache and no network. It borrows the test environment's packages."""

    def __init__(self, root, has_real_torch=False):
        require("cmake")
        self.root = root
        self.python = root / "venv" / "bin" / "python"
        self.cache = root / "cache" / "hvd_sparse"
        self.temporary = root / "tmp"
        self.temporary.mkdir(parents=True)
        self._create_venv(has_real_torch)
        self.sdist = self._create_sdist()
        self.env = {
            "XDG_CACHE_HOME": str(self.cache.parent),
            "TMPDIR": str(self.temporary),
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": self.sdist.parent.as_uri(),
            "SETUP_RUNS": str(root / "runs"),
        }

    def _create_venv(self, has_real_torch):
        venv.create(self.root / "venv", symlinks=True)
        borrowed = self.root / "borrowed"
        borrowed.mkdir()
        (borrowed / "hvd_sparse").symlink_to(Path(hvd_sparse.__file__).parent)
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            is_needed = has_real_torch or entry.name.startswith(NEEDED_PACKAGES)
            if is_needed and not entry.name.startswith(("horovod", "hvd_sparse")):
                (borrowed / entry.name).symlink_to(entry)
        if not has_real_torch:
            (borrowed / "torch/include/ATen").mkdir(parents=True)
            (borrowed / "torch/include/ATen/ATen.h").touch()
            (borrowed / "torch/__init__.py").write_text(STAND_IN_TORCH)
        (packages,) = self.root.glob("venv/lib/*/site-packages")
        (packages / "borrowed.pth").write_text(str(borrowed))

    def _create_sdist(self):
        project = self.root / "horovod-0.28.1"
        (project / "horovod").mkdir(parents=True)
        (project / "horovod" / "__init__.py").touch()
        (project / "horovod" / "torch.py").write_text("def gloo_built(): return True")
        (project / "setup.py").write_text(STAND_IN_SETUP)
        archive = self.root / "mirror" / project.name
        return Path(shutil.make_archive(archive, "gztar", self.root, project.name))

    def start(self, *arguments, sha256=None, **env):
        sha256 = sha256 or hashlib.sha256(self.sdist.read_bytes()).hexdigest()
        return Job([self.python, "-c", INSTALL, sha256, *arguments], self.env | env, self.root)

    def install(self, *arguments, status=0, **options):
        with self.start(*arguments, **options) as job:
            assert job.wait(180) == status, job.output()
            assert "Traceback" not in job.output()
            return job.output()

    def setup_runs(self):
        runs = Path(self.env["SETUP_RUNS"])
        return runs.read_text().split() if runs.exists() else []


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "a c++ machine")


def test_two_at_once_build_one_wheel_and_later_runs_reuse_it(machine):
    with machine.start() as first, machine.start() as second:
        assert first.wait(180) == 0, first.output()
        assert second.wait(180) == 0, second.output()
        assert (first.output() + second.output()).count("is already installed") == 1

    (package,) = machine.root.glob("venv/lib/*/site-packages/horovod")
    (package / "torch.py").write_text("raise OSError('damaged')")
    machine.sdist.write_bytes(b"no longer needed")
    assert "Using the wheel" in machine.install()
    assert "gloo_built" in (package / "torch.py").read_text()
    assert machine.setup_runs().count("bdist_wheel") == 1


@pytest.mark.extra
def test_an_interrupted_build_leaves_nothing_and_the_next_succeeds(machine):
    arguments = "--source", machine.sdist
    with machine.start(*arguments, BUILD_SECONDS="600", PIP_FIND_LINKS="") as job:
        job.wait_until(lambda: "bdist_wheel" in machine.setup_runs(), 120)
        (log,) = machine.cache.glob("wheels/*/build.log")
        command = shlex.split(log.read_text().splitlines()[0])
        work = Path(command[command.index("--wheel-dir") + 1])
        assert work.is_dir()
        job.process.send_signal(signal.SIGTERM)
        assert job.wait(30) == 130, job.output()
        job.wait_until(lambda: not job.processes(), 10)
    assert not work.exists()
    assert not list(machine.cache.rglob("*.whl"))
    assert "is installed" in machine.install(PIP_FIND_LINKS="")


def test_a_served_file_with_the_wrong_hash_never_runs(machine):
    output = machine.install(sha256=source.SDIST_SHA256, status=1)
    assert "not Horovod's release" in output
    assert machine.setup_runs() == []
    assert not list(machine.cache.rglob("*.tar.gz"))


@pytest.mark.parametrize(
    ("name", "message"), [("setup.py", "not Horovod's release"), ("absent", "Cannot read")]
)
def test_a_bad_source_file_is_refused(tmp_path, monkeypatch, name, message):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "setup.py").touch()
    with pytest.raises(InstallError, match=message):
        source.horovod_sdist(tmp_path / name)


def test_a_damaged_cached_source_is_fetched_again(tmp_path, monkeypatch):
    release = source.horovod_sdist()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", release.parent.as_uri())
    source.horovod_sdist(release).write_bytes(b"cut short")
    assert source.horovod_sdist().read_bytes() == release.read_bytes()


@pytest.mark.extra
def test_real_compile_lines_are_portable_and_a_compile_error_is_explained(tmp_path):
    """The compiler passes CMake's probes, then records and refuses Horovod's first file."""
    machine = Machine(tmp_path / "a c++ machine", has_real_torch=True)
    programs = machine.root / "programs"
    programs.mkdir()
    compile_line = machine.root / "compile-line"
    scripts = {
        "ccache": 'exec "$@"',
        "g++-recording": f"""
            case "$*" in *-DEIGEN_MPL2_ONLY*)
                echo "$@" > {shlex.quote(str(compile_line))}
                echo "types.cc:1:1: error: refused [by the test]"; exit 1;;
            esac
            exec {shlex.quote(require("c++"))} "$@"
        """,
    }
    for name, script in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)

    output = machine.install(
        *("--source", source.horovod_sdist(), "--jobs", "1", "--without-cuda"),
        sha256=source.SDIST_SHA256,
        status=1,
        PATH=f"{programs}{os.pathsep}{os.environ['PATH']}",
        CXX="g++-recording",
        CXXFLAGS="-march=native -DUSERS_FLAG",
    )

    explanation = output[output.index("hvd-sparse: error: Compiling Horovod failed") :]
    assert "error: refused [by the test]" in explanation
    assert len(explanation.splitlines()) <= 7
    assert Path(re.search("The whole log is in (.*)", explanation)[1]).stat().st_size > 0
    flags = compile_line.read_text().split()
    assert "-DUSERS_FLAG" in flags
    assert [flag for flag in flags if flag.startswith("-m")] == []
    assert [flag for flag in flags if flag.startswith("-std=")][-1] in ("-std=c++17", "-std=c++20")


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("c++: fatal error: Killed signal terminated program cc1plus", "--jobs 1"),
        ("fatal error: error writing to x.s: No space left on device", "TMPDIR"),
        ("Could NOT find MPI (missing: MPI_CXX_FOUND)", "--without-mpi"),
        ("#error -- unsupported GNU version! error: see the manual", "--without-cuda"),
        ("ERROR: No matching distribution found for horovod==0.28.1", "--source FILE"),
    ],
)
def test_known_failures_get_their_remedy(line, remedy):
    noise = "compiling\n" * 500
    message = str(explain("Compiling", f"{noise}{line}\n{noise}", Path("build.log")))
    assert message.splitlines()[1].strip() == line
    assert remedy in message


def test_progress_outside_a_terminal_is_a_few_plain_lines(tmp_path, capsys):
    count = "for percent in range(101): print(f'[{percent:3}%] Building')"
    run_step("Compiling", [sys.executable, "-c", count], tmp_path / "log")
    lines = capsys.readouterr().out.splitlines()
    assert lines[:-1] == ["Compiling ...", "  20%", "  40%", "  60%", "  80%"]
    assert (tmp_path / "log").read_text().count("%] Building\n") == 101


@pytest.mark.extra
@pytest.mark.parametrize("is_offered", [True, False])
def test_mpi4py_comes_with_a_horovod_that_has_mpi(machine, is_offered):
    require("mpicxx")
    for entry in (machine.root / "borrowed").glob("mpi4py*"):
        entry.unlink()
    if is_offered:
        with zipfile.ZipFile(machine.sdist.with_name("mpi4py-9-py3-none-any.whl"), "w") as wheel:
            wheel.writestr("mpi4py/__init__.py", "")
            wheel.writestr("mpi4py-9.dist-info/METADATA", "Name: mpi4py\nVersion: 9\n")
            wheel.writestr("mpi4py-9.dist-info/WHEEL", "Wheel-Version: 1.0\n")
            wheel.writestr("mpi4py-9.dist-info/RECORD", "")
    output = machine.install()
    assert "is installed" in output
    assert ("cannot install mpi4py" not in output) == is_offered
    assert any(machine.root.glob("venv/lib/*/site-packages/mpi4py")) == is_offered
