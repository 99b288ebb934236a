"""`make soak`: many exchanges with flat memory and identical replicas, and many clean exits."""

import argparse
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, product

import launch
from exit_checks import STATUSES, assert_clean
from launch import LAUNCHERS
from scenarios import Scenario, run

MOST_GROWTH_BYTES = 2**20  # under 4 bytes for each exchange of the longest job
JOBS_AT_ONCE = 4
FRONT_ENDS = {"Horovod": ("exit_scripts", LAUNCHERS), "DDP": ("ddp_scripts", ["ddp"])}


def long_jobs(count):
    shapes = [
        ("soak_scripts", "mpi", "native", 2, 1),
        ("soak_scripts", "gloo", "native", 3, 10),
        ("soak_scripts", "mpi", "portable", 3, 100),
        ("ddp_scripts", "ddp", "native", 2, 20),
    ]
    return [
        Scenario(script, "exchanges", how, path, {"count": count // cut}, ranks, False, 7200)
        for script, how, path, ranks, cut in shapes
        if count // cut
    ]


def exits(count, script, launchers):
    """Signals find the ranks at a random point of a step."""
    delays = random.Random(0)
    kinds = product([False, True], ["native", "portable"], STATUSES, launchers)
    for shuts_down, path, ending, launcher in islice(cycle(kinds), count):
        options = {
            "ending": ending,
            "shuts_down": shuts_down,
            "work": "looping" if ending.startswith("SIG") else "in_flight",
            "delay_s": round(delays.uniform(0, 0.1), 3),
        }
        yield Scenario(script, "ends", launcher, path, options, limit_s=300)


def check_long_job(job):
    assert_clean(job)
    notes = [rank.notes for rank in job.ranks]
    growth = max(max(note["resident"]) - note["resident"][0] for note in notes)
    print(
        f"{job.scenario}: {notes[0]['done']:,} exchanges in {notes[0]['seconds']:.0f} s, replicas"
        f" identical, memory grew {growth // 1024} KiB after the first tenth",
        flush=True,
    )
    assert growth <= MOST_GROWTH_BYTES, str(job)


def check_exit(job):
    assert_clean(job, job.scenario.options["ending"])


def count_failures(scenarios, check):
    def fails(scenario):
        try:
            check(run(scenario))
        except AssertionError as error:
            print(f"FAILED: {error}", flush=True)
            return True
        return False

    with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
        return sum(pool.map(fails, scenarios))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exchanges", type=int, default=300_000, help="in the longest job")
    parser.add_argument("--exits", type=int, default=1000, help="of each front end")
    parser.add_argument("--front-ends", nargs="+", choices=FRONT_ENDS, default=FRONT_ENDS)
    options = parser.parse_args()
    launch.python()  # which starts the servers, before several threads ask for them
    failed = count_failures(long_jobs(options.exchanges), check_long_job)
    for name in options.front_ends:
        unclean = count_failures(exits(options.exits, *FRONT_ENDS[name]), check_exit)
        print(f"{name}: {options.exits} exits, {unclean} unclean", flush=True)
        failed += unclean
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
