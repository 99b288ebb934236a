"""Checks the arguments that `DistributedOptimizer` shares with Horovod, with the same errors."""

import functools
import gc
import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import horovod.torch as hvd
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hvd_sparse.environment import read_variable
from hvd_sparse.reducer.config import Groups
from hvd_sparse.reducer.rules import DEFAULT_SPEC, SPEC_VARIABLE, Rules, read_rules
from hvd_sparse.sync.parameters import Parameters


def read_compression(compression: Any, names: Sequence[str]) -> Rules:
    """Parses `compression=`. `HVD_SPARSE_COMPRESSION` overrides Horovod's `none` and `fp16`."""
    is_horovods = compression is hvd.Compression.none or compression is hvd.Compression.fp16
    if is_horovods and read_variable(SPEC_VARIABLE):
        compression = None
    if compression is hvd.Compression.none and hvd.rank() == 0:
        _say_nothing_is_compressed()
    return read_rules(compression, names)


@functools.cache
def _say_nothing_is_compressed() -> None:
    warnings.warn(
        "hvd_sparse compresses nothing, because the script passes Compression.none. Pass"
        f' compression="{DEFAULT_SPEC}", or set {SPEC_VARIABLE}={DEFAULT_SPEC}.',
        stacklevel=4,
    )


def warn_of_ddp(parameters: Parameters) -> None:
    """Warns if a `DistributedDataParallel` wrapper also reduces these parameters.

    A parameter does not know its wrapper, so this searches all live objects. Call it only once.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return
    own = set(map(id, parameters.all().values()))
    for found in gc.get_objects():
        is_wrapper = issubclass(type(found), DistributedDataParallel) and "reducer" in vars(found)
        if is_wrapper and not own.isdisjoint(map(id, found.parameters())):
            warnings.warn(
                "These parameters are also inside DistributedDataParallel, whose dense allreduce"
                " runs anyway, so hvd.DistributedOptimizer only adds traffic, and its stats() leave"
                " DDP's out. Use hvd_sparse.ddp.compress(model, optimizer) in its place, or"
                " hvd_sparse.ddp.transformers.compress(trainer) for the Hugging Face Trainer.",
                stacklevel=6,
            )
            return


def check_passes(passes: int) -> int:
    if passes <= 0:
        raise ValueError("backward_passes_per_step must be > 0")
    return passes


def check_predivide(factor: float, op: Any) -> float:
    if factor != 1.0 and hvd.rocm_built():
        raise ValueError("gradient_predivide_factor not supported yet with ROCm")
    if factor != 1.0 and op != hvd.Average:
        raise ValueError("gradient_predivide_factor not supported with op != Average")
    if not factor > 0:
        raise ValueError(f"gradient_predivide_factor must be positive, not {factor!r}.")
    return factor


def check_groups(groups: Any, num_groups: int) -> Groups:
    if num_groups != 0:
        warnings.warn(
            "Parameter `num_groups` has been replaced by `groups`.",
            DeprecationWarning,
            stacklevel=3,
        )
        groups = num_groups if groups is None else groups
    if groups is None:
        return None
    if isinstance(groups, Integral) and int(groups) > 0:
        return int(groups)
    if not isinstance(groups, list):
        raise ValueError(
            "groups should be a non-negative integer or a list of list of torch.Tensor."
            f" Leave it out, rather than pass {groups!r}."
        )
    listed = [list(group) for group in groups]
    members = [member for group in listed for member in group]
    if not all(isinstance(member, Tensor) for member in members):
        raise ValueError("groups must consist of torch.Tensor.")
    if len(set(map(id, members))) < len(members):
        raise ValueError("A parameter can only appear once in groups.")
    return listed
