"""Settings for every test.

This folder is on the Python path, so its subfolders must have no __init__.py: with one,
tests/torch would hide the real torch.
"""

import gc
import os

import pytest

# The thread pools of in-process ranks would spin against each other.
os.environ["OMP_NUM_THREADS"] = "1"

# These start first, so that no worker is left alone with a long file at the end.
LONGEST_FILES = [
    "test_without_a_gpu.py",
    "test_compiling.py",
    "test_native_proofs.py",
    "test_programs.py",
    "test_slurm.py",
    "test_restarts.py",
    "test_lighthouse.py",
    "test_dropin.py",
    "test_packaging.py",
    "test_exit.py",
    "test_ddp.py",
    "test_bench_isolation.py",
    "test_sharded.py",
    "test_both_front_ends.py",
    "test_fine_tune.py",
    "test_doctor.py",
    "test_frameworks.py",
    "test_peers.py",
    "test_elastic.py",
]


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        import launch

        launch.python()  # one pair of fork servers for all workers
        config.option.loadscopereorder = False  # it would go by the number of tests in a file


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    order = {name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: order.get(item.path.name, len(order)))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all of torch
