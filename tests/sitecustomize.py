"""Speeds up the start and the exit of each Python that a test starts, by about a quarter.

Python runs this file because the folder is on a job's PYTHONPATH. torch's modules live for good,
so the garbage collector is kept from walking through them.
"""

import gc
import sys
from importlib.machinery import PathFinder


class FreezingFinder:
    """Freezes the collector's objects once one of torch's two large imports has finished."""

    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in ("torch", "torch._dynamo") else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_freeze(module):
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                execute(module)
            finally:
                gc.freeze()
                if was_enabled:
                    gc.enable()

        spec.loader.exec_module = execute_and_freeze
        return spec


sys.meta_path.insert(0, FreezingFinder)
