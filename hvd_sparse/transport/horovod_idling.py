"""Tells csrc/horovod/idling.h, which keeps Horovod's thread from spinning, when ops are open."""

import os
from typing import Any

import horovod.torch as hvd
from horovod.torch import mpi_ops

from hvd_sparse import _native


class _OpenHandles(dict[int, Any]):
    """Replaces Horovod's record of its handles, which only these two methods change."""

    # With process sets, ranks that have ops also wait for ranks that have none.
    has_process_sets = False

    def __setitem__(self, handle: int, tensors: Any) -> None:
        super().__setitem__(handle, tensors)
        self.report()

    def pop(self, *arguments: Any) -> Any:
        tensors = super().pop(*arguments)
        self.report()
        return tensors

    def report(self) -> None:
        _native.set_script_is_waiting(bool(self) or self.has_process_sets)


def nap_when_idle() -> None:
    """Call it while Horovod runs. It acts once for each `hvd.init()`."""
    if isinstance(mpi_ops._handle_map, _OpenHandles) or not hvd.mpi_enabled():
        return
    handles = mpi_ops._handle_map = _OpenHandles(mpi_ops._handle_map)
    handles.has_process_sets = (
        os.environ.get("HOROVOD_DYNAMIC_PROCESS_SETS", "0") != "0"
        or mpi_ops._basics.MPI_LIB_CTYPES.horovod_number_of_process_sets() > 1
    )
    handles.report()
    _native.install_idling(mpi_ops.mpi_lib.__file__)
