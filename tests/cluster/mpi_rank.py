"""Joins the MPI job, and describes itself: mpi_rank.py FOLDER [ARGUMENT...]. It loads no torch."""

import json
import os
import re
import socket
import sys
from pathlib import Path

from mpi4py import MPI

world = MPI.COMM_WORLD
hosts = world.allgather(socket.gethostname())
if sys.argv[2:] == ["fail"]:
    if world.rank == world.size - 1:
        os._exit(7)
    world.recv(source=world.size - 1)
facts = {
    "hosts": hosts,
    "arguments": sys.argv[2:],
    "cpus": len(os.sched_getaffinity(0)),
    "folder": os.getcwd(),
    "environ": {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("OMPI_MCA_", "UCX_", "NCCL_", "HVD_SPARSE_", "OMP_", "PATH"))
    },
    # Open MPI unloads the components that it has not chosen.
    "pml": sorted(set(re.findall(r"mca_pml_(ob1|ucx)\.so", Path("/proc/self/maps").read_text()))),
}
Path(sys.argv[1], f"{world.rank}.json").write_text(json.dumps(facts))
