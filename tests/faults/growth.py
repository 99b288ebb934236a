"""`make growth`: a step's CPU time and memory at a usual size, and at ten times that."""

import argparse

from scenarios import PATHS, Scenario, run

# Tensors and values, before and after. Small tensors show the cost of their number best.
SIZES = {
    "tensors": [(160, 800_000), (1_600, 8_000_000)],
    "values": [(60, 10_000_000), (60, 100_000_000)],
}
# Gloo, because MPI spins while it waits, which would count as work.
USERS = {"op": "gloo", "optimizer": "gloo", "ddp": "ddp"}
FIGURES = {"first_s": ("ms", 1e3), "later_s": ("ms", 1e3), "peak_bytes": ("MB", 1e-6)}


def measure(user, path, tensors, values):
    options = {"user": user, "tensors": tensors, "values": values}
    job = run(Scenario("growth_scripts", "reduces", USERS[user], path, options, limit_s=900))
    assert all(rank.status == 0 for rank in job.ranks), str(job)
    return {name: max(rank.notes[name] for rank in job.ranks) for name in FIGURES}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", choices=PATHS, nargs="+", default=PATHS)
    parser.add_argument("--grow", choices=SIZES, nargs="+", default=SIZES)
    options = parser.parse_args()
    print("| ten times the | path | user | first step | later steps | peak memory |")
    print("| --- " * 6 + "|")
    for path in options.path:
        for grown in options.grow:
            for user in USERS:
                usual, large = (measure(user, path, *size) for size in SIZES[grown])
                cells = [
                    f"{usual[name] * factor:,.0f} → {large[name] * factor:,.0f} {unit}"
                    f" ({large[name] / usual[name]:.1f}x)"
                    for name, (unit, factor) in FIGURES.items()
                ]
                print(f"| {' | '.join([grown, path, user, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
