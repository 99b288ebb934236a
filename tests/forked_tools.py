"""Runs `hvd-sparse` so that the ranks and agents that it starts also come from the fork server."""

import shlex

import launch

_RUN_MODULE = """
import runpy, sys
sys.executable = {executable!r}
sys.modules.update(dict.fromkeys({hidden!r}))
del sys.argv[:2]  # -c and -m
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


def hvd_sparse_command(folder, hidden=()):
    """Return the words that start `hvd-sparse`. None of its Pythons can import a `hidden` module.

    The commands start Python as `sys.executable -m MODULE`, so a script in `folder` stands in for
    that. It saves each process the seconds of importing torch.
    """
    script = folder / "forked-python"
    code = _RUN_MODULE.format(executable=str(script), hidden=hidden)
    script.write_text(f'#!/bin/sh\nexec {shlex.join([*launch.python(), "-c", code])} "$@"\n')
    script.chmod(0o755)
    return [str(script), "-m", "hvd_sparse"]
