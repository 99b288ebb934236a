"""Every kernel, through each Triton that we support, for the GPUs that most users have."""

import itertools
import os
import sys

import launch
import pytest
from test_without_a_gpu import VERSIONS, triton_folder

CAPABILITIES = [80, 90]
# A pair takes over a minute, so the GPUs take turns, except in `make test-kernels`.
PAIRS = (
    itertools.product(VERSIONS, CAPABILITIES)
    if os.environ.get("HVD_SPARSE_TEST_ALL_PAIRS")
    else zip(VERSIONS, itertools.cycle(CAPABILITIES))
)


@pytest.mark.extra
@pytest.mark.parametrize(("version", "capability"), list(PAIRS))
def test_the_kernels_compile_once_and_with_exact_arithmetic(tmp_path, version, capability):
    command = [sys.executable, launch.TESTS / "gpu" / "ahead_of_time.py", capability]
    environment = {"PYTHONPATH": triton_folder(version), "TRITON_HOME": str(tmp_path)}
    done = launch.run(command, env=environment, timeout=500)
    assert done.returncode == 0, done.stdout
    assert f"Triton {version} compiled 27 for sm_{capability}" in done.stdout
