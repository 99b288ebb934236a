"""Every kernel, through each Triton that we support, for the GPUs that most users have."""

import sys

import launch
import pytest
from test_without_a_gpu import VERSIONS, triton_folder


@pytest.mark.extra
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("version", VERSIONS)
def test_the_kernels_compile_once_and_with_exact_arithmetic(tmp_path, version, capability):
    command = [sys.executable, launch.TESTS / "gpu" / "ahead_of_time.py", capability]
    environment = {"PYTHONPATH": triton_folder(version), "TRITON_HOME": str(tmp_path)}
    done = launch.run(command, env=environment, timeout=500)
    assert done.returncode == 0, done.stdout
    assert f"Triton {version} compiled 26 for sm_{capability}" in done.stdout
