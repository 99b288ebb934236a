"""`make test-gpu`. It needs torch, Triton and transformers, but no network, Horovod, MPI or pytest.

    python prove.py cuda|cpu [PART...]

On `cpu` it is a rehearsal at small sizes: Triton's interpreter runs the kernels, a simulation
stands in for the streams, and Gloo for NCCL.
"""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import device_cases
import torch

HERE = Path(__file__).parent
# From the start, by which the checks and then the timings must have ended. A rehearsal is slower.
DEADLINES_S = {"cuda": (270, 420), "cpu": (1500, 1800)}
WITH_8_WARPS = """
import sys
from hvd_sparse import cli, devices
devices.KERNEL_OPTIONS["num_warps"] = 8
sys.exit(cli.main(sys.argv[1:]))
"""


def checks(device, folder):
    """The commands that run together, by the name of their part. Each ends with `passed`."""
    first = "cuda:0" if device == "cuda" else device
    jobs = {"2_ranks": ("gloo", [first, first]), "1_ranks": ("nccl", [first])}
    if device == "cuda" and torch.cuda.device_count() > 1:
        jobs["2_nccl_ranks"] = "nccl", ["cuda:0", "cuda:1"]
    parts = {
        name: [
            [HERE / "training_cases.py", place, folder / name, rank, len(places), backend]
            for rank, place in enumerate(places)
        ]
        for name, (backend, places) in jobs.items()
    }
    for case in device_cases.names():
        if "horovod" not in case or importlib.util.find_spec("horovod"):
            parts[case] = [[device_cases.__file__, device, case]]
    return parts


def timings(device, folder):
    small = ["--values", 5000, "--rounds", 1, "--compression", "quant:4"] * (device == "cpu")
    return {
        "step_time": [[HERE / "step_time.py", device, folder / "store-step"]],
        "kernel_times": [["-m", "hvd_sparse", "bench", "kernels", "--device", device, *small]],
        "kernel_times_with_8_warps": [
            [
                "-c",
                WITH_8_WARPS,
                "bench",
                "kernels",
                "--device",
                device,
                "--compression",
                "quant:4",
                "sign",
                *small,
            ]
        ],
    }


def run(name, commands, environment, deadline, *, is_timing=False):
    """Tells whether all ended well, and in time."""
    begun = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        options = {"env": environment, "stdout": log, "stderr": log}
        started = [subprocess.Popen([sys.executable, *map(str, c)], **options) for c in commands]
        while any(process.poll() is None for process in started):
            has_failed = any(process.returncode for process in started)
            if has_failed or time.monotonic() > deadline:
                for process in started:
                    process.send_signal(signal.SIGABRT)  # at which Python says where it was
            time.sleep(0.2)
        log.seek(0)
        printed = log.read()
    is_good = not any(process.returncode for process in started)
    is_good &= is_timing or ("passed " in printed and "freed" not in printed.split())
    verdict = f"{'ok' if is_good else 'FAILED'}: {name} ({time.monotonic() - begun:.0f} s)"
    print(printed * (is_timing or not is_good) + verdict, flush=True)
    return is_good


def main(device, *wanted):
    if device not in DEADLINES_S:
        sys.exit(f"DEVICE must be cuda, or cpu for a rehearsal, not {device!r}.")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. To rehearse: make test-gpu DEVICE=cpu")
    if importlib.util.find_spec("triton") is None:
        sys.exit("Triton is missing: pip install '.[gpu]'")
    loopback = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo")
    environment = {**os.environ, **loopback, "TRITON_INTERPRET": str(int(device == "cpu"))}
    environment |= {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    first, last = (time.monotonic() + seconds for seconds in DEADLINES_S[device])
    with tempfile.TemporaryDirectory() as folder:
        checked, timed = (parts(device, Path(folder)) for parts in (checks, timings))
        if unknown := set(wanted) - {*checked, *timed}:
            sys.exit(f"There is no part {unknown.pop()}. There are: {' '.join([*checked, *timed])}")
        checked, timed = (
            [part for part in parts.items() if part[0] in wanted or not wanted]
            for parts in (checked, timed)
        )
        # Most of the time is Triton's compiler, so the checks run side by side.
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
            results = list(pool.map(lambda part: run(*part, environment, first), checked))
        results += [run(*part, environment, last, is_timing=True) for part in timed]
    print(f"{sum(results)} of {len(results)} parts passed on {device}")
    sys.exit(not all(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
