"""Imports torch once, and forks a Python for each connection: fork_server.py LISTENER

LISTENER is the descriptor of a Unix socket, and forked_python.py describes the requests. A child
runs its program as `__main__`, and ends through the interpreter's real exit. The server and its
children end when its input closes.
"""

import contextlib
import ctypes
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import pytest  # noqa: F401
import torch

CLONE_NEWUTS = 0x04000000


def serve(listener):
    """Returns only in a child, with its request and its three streams."""
    children = {}
    while True:
        while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with children.pop(ended[0]) as connection:
                reply(connection, os.waitstatus_to_exitcode(ended[1]))
        watched = [0, listener, *children.values()]
        ready, _, _ = select.select(watched, [], [], 0.01 if children else None)
        for pid, connection in children.items():
            if 0 in ready or connection in ready:
                kill(pid)
        if 0 in ready:
            os._exit(0)
        if listener not in ready:
            continue
        connection, _ = listener.accept()
        _, streams, _, _ = socket.recv_fds(connection, 1, 3)
        with connection.makefile() as lines:
            request = lines.readline()
        if (pid := os.fork()) == 0:
            for inherited in (listener, connection, *children.values()):
                inherited.close()
            return json.loads(request), streams
        for stream in streams:
            os.close(stream)
        children[pid] = connection
        reply(connection, pid)


def reply(connection, number):
    with contextlib.suppress(OSError):
        connection.sendall(f"{number}\n".encode())


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def take_over(request, streams):
    """Makes this child look like a process that the client had started."""
    os.setsid()  # the session identifies whatever the program leaves behind
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for namespace in map(Path, request["namespaces"]):
        if not any(map(namespace.samefile, Path("/proc/self/ns").iterdir())):
            with namespace.open() as file:
                assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0, namespace
    if host_name := request["environment"].get("OWN_HOST_NAME"):
        if ctypes.CDLL(None).unshare(CLONE_NEWUTS) != 0:
            raise OSError("cannot give this rank a host name of its own")
        socket.sethostname(host_name)
    os.chdir(request["folder"])
    os.sched_setaffinity(0, request["cores"])
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if request.get("skips_torchs_destructors"):
        # Exit handlers run in reverse, so those of the libraries that load later still run.
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
    # Ranks that drew the same numbers would agree without any exchange.
    torch.default_generator.seed()
    np.random.seed()
    rebuild_autograd_engine()


def rebuild_autograd_engine():
    """After a fork, torch does so with no lock, and two ranks' threads would both free the old."""
    torch.zeros((), requires_grad=True).backward()


def run(first, *rest):
    """Does what Python does with `SCRIPT ...`, `-c CODE ...` or `-m MODULE ...`."""
    if first == "-m":
        sys.argv = list(rest)
        sys.path[0] = os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        return
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        sys.path[0] = ""
        code = compile(rest[0], "<string>", "exec")
    else:
        sys.argv = [first, *rest]
        script.__file__ = os.path.abspath(first)
        sys.path[0] = os.path.dirname(script.__file__)
        code = compile(Path(first).read_text(), script.__file__, "exec")
    exec(code, vars(script))


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)]).step()  # its first call imports as much again
    gc.freeze()  # or each child's last collection would copy all of torch's pages
    request, streams = serve(socket.socket(fileno=int(sys.argv[1])))
    take_over(request, streams)
    run(*request["arguments"])
