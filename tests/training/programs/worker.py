"""A rank that runs the programs that it is sent: `python -m programs.worker SCRIPT FOLDER`."""

import gc
import importlib
import sys
import traceback
from multiprocessing.connection import Client
from pathlib import Path

from programs.turns import Turns, TurnsScript


def script_for(front_end, program, rank, folder):
    if isinstance(program, Turns):
        return TurnsScript(program, rank, folder / "turns", getattr(front_end, "hvd", None))
    return front_end.Script(program, rank, folder / "feedback")


def main():
    front_end = importlib.import_module(sys.argv[1])
    folder = Path(sys.argv[2])
    rank = front_end.init()
    gc.freeze()  # so that the collection after each program is quick
    with Client(str(folder / "socket")) as connection:
        while (program := connection.recv()) is not None:
            try:
                outcome = script_for(front_end, program, rank, folder).run()
            except Exception:
                outcome = traceback.format_exc()
            gc.collect()  # no program may meet the optimizer of an earlier one
            connection.send((rank, outcome))
    front_end.shutdown()


if __name__ == "__main__":
    main()
