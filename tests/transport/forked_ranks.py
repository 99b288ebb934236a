"""Two ranks that `multiprocessing` forks, and so no `atexit` runs in: forked_ranks.py STORE."""

import multiprocessing
import sys
import time

import torch
import torch.distributed as dist

from hvd_sparse.transport import c10d, tcp, tcp_connections
from hvd_sparse.transport.work import Waiter


def receive_late(connection, size, receive=tcp_connections._receive):
    time.sleep(size > 10**6)  # as on a narrow link
    return receive(connection, size)


def main(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    waiter = Waiter(c10d.connect(dist.group.WORLD, 60), 60, 0)
    tcp_connections._receive = receive_late
    transport = tcp.TcpTransport(waiter.transport, tcp_connections.connect(waiter, "aa"), 0)
    waiter.wait(transport.allgather("last", torch.ones(rank * 10**7)), (), "test")


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=main, args=[rank]) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
