"""Each way of installing gives a package that works away from the checkout."""

import os
import shutil
import sys
import venv
from pathlib import Path

import build
import pytest
from launch import require, run

CHECKOUT = Path(__file__).parents[2]
PIP = sys.executable, "-m", "pip"

USE_THE_PACKAGE = """
import sys
from pathlib import Path

import torch

import hvd_sparse
import hvd_sparse.torch as hvd

hvd.init()
x = torch.randn(10_000)
allreduce = hvd_sparse.CompressedAllreduce("topk:0.01", name="w")
out = allreduce(x)
assert out.count_nonzero() > 0
torch.testing.assert_close(out + allreduce.unsent(), x)

assert "hvd_sparse._native" in sys.modules
for name, module in list(sys.modules.items()):
    if name.startswith("hvd_sparse") and hasattr(module, "__file__"):
        assert Path(module.__file__).is_relative_to(sys.argv[1]), module
"""


def succeed(*command, **options):
    result = run(command, timeout=400, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def build_python(tmp_path_factory):
    """A Python with only the build's declared requirements, as pip would make for each build.

    The builds share it, since nanobind's headers at a new path would defeat ccache.
    """
    folder = tmp_path_factory.mktemp("build")
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    requirements = build.ProjectBuilder(CHECKOUT).build_system_requires
    succeed(*PIP, "--python", python, "install", *requirements)
    return python


@pytest.fixture(autouse=True)
def _compile_once(monkeypatch):
    """Both tests build the same files, which Debian's ccache then compiles only once."""
    monkeypatch.setenv("PATH", f"/usr/lib/ccache{os.pathsep}{os.environ['PATH']}")
    if "CCACHE_DIR" not in os.environ:
        monkeypatch.setenv("CCACHE_DIR", str(CHECKOUT / "build" / "ccache"))
    monkeypatch.setenv("CCACHE_NOHASHDIR", "1")


@pytest.fixture
def project(tmp_path):
    """The working tree without what git ignores, so with nothing built."""
    copy = tmp_path / "project"
    git = require("git"), "-c", "user.name=Test", "-c", "user.email=test@localhost"
    left_out = shutil.ignore_patterns(".git", ".venv", "build", "*_cache")
    shutil.copytree(CHECKOUT, copy, ignore=left_out, symlinks=True)
    for command in ("init", "add .", "commit --no-gpg-sign --no-verify -m copy", "clean -fdx"):
        succeed(*git, *command.split(), cwd=copy)
    return copy


def install_and_use(requirement, project, build_python):
    target = project.parent / "site packages"
    options = "--no-deps", "--no-build-isolation", "--no-cache-dir", "--target", target
    succeed(*PIP, "--python", build_python, "install", *options, requirement, cwd=project)
    shutil.rmtree(project)

    elsewhere = {"env": {"PYTHONPATH": str(target)}, "cwd": project.parent}
    succeed(sys.executable, "-c", USE_THE_PACKAGE, target, **elsewhere)
    assert "--source" in succeed(target / "bin/hvd-sparse", "install-horovod", "-h", **elsewhere)
    assert (target / "hvd_sparse" / "py.typed").exists()
    assert shutil.which("ssh", path=target / "hvd_sparse/cluster/slurm_ssh")
    succeed(target / "bin/hvd-sparse", "slurm", "scripts", **elsewhere)
    for script in (CHECKOUT / "slurm").iterdir():
        assert (project.parent / "scripts" / script.name).read_bytes() == script.read_bytes()


@pytest.mark.extra
def test_git_url(project, build_python):
    """pip clones it, and then installs that directory as `pip install .` does."""
    install_and_use(f"git+{project.as_uri()}", project, build_python)


@pytest.mark.extra
def test_sdist_and_the_wheel_built_from_it(project, build_python):
    sdist = build.ProjectBuilder(project, str(build_python)).build("sdist", project / "dist")
    install_and_use(sdist, project, build_python)
