"""`hvd-sparse store`: serves torchrun's rendezvous store, on a host that does not train."""

import argparse
import signal

from hvd_sparse.cluster.agent import serve_store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "endpoint", metavar="ADDRESS:PORT", help="where to listen; give torchrun the same"
    )


def run(args: argparse.Namespace) -> int:
    address, _, port = args.endpoint.rpartition(":")
    if not (address and port.isdecimal() and int(port) < 2**16):
        raise ValueError(f"Give an endpoint such as 10.0.0.9:29400, not {args.endpoint!r}.")
    store = serve_store(address, int(port))
    print(
        f"Serving the rendezvous store at {address}:{store.port}. Stop it with Ctrl-C.", flush=True
    )
    while True:
        signal.pause()
