"""The long proofs of fault tolerance: prove.py faults [COUNT [SEED]], or prove.py costs.

`faults` strikes a job of four nodes at random. `costs` measures what each fault costs.
"""

import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

import sites
from site_rank import COOL_DOWN, LOCAL_STEPS, TRAPS

NODES = 4
MOST_EXTRA_LOSS = 0.02


def strike_at_random(site, choices):
    """Returns the fault's description, once all nodes are back."""
    node, fault = choices.randrange(NODES), choices.choice(sites.FAULTS)
    phase = choices.choice([None, *TRAPS])
    other = choices.choice([each for each in range(NODES) if each != node])
    if phase in ("save", "rename"):
        node = 0  # Only the first node writes.
    if phase is not None:
        site.lay_trap(node, phase)
    if phase == "heal":  # Another node must need it.
        site.strike(other, "kill")
        site.mend(other, "kill")
    site.strike(node, fault, phase)
    # Some outages end before anybody has noticed them.
    site.await_sync(NODES - 1) if choices.random() < 0.7 else time.sleep(choices.uniform(0, 5))
    site.mend(node, fault)
    mended_at = time.time()

    def are_all_back():
        assert all(map(site.is_running, range(NODES))), site.output()
        whole = [e for e in site.events(since=mended_at + 0.5) if len(e["nodes"]) == NODES]
        return len({event["node"] for event in whole if event["residual"]}) == NODES

    site.wait_until(are_all_back, timeout=180)
    return f"{fault} of node {node} in {phase or 'no set phase'}"


def count_node_steps(site):
    """Counts the steps that reached the final weights, by following each node's own syncs."""
    taken, latest = {}, {}
    for event in site.events():
        begun = latest.get(event["process"], event["step"])
        latest[event["process"]] = event["step"]
        if event["residual"]:  # or else it was healed, and contributed nothing
            taken[event["node"], event["step"]] = min(event["step"] - begun, LOCAL_STEPS)
    return sum(taken.values())


def prove_faults(folder, count="100", seed="0"):
    choices = random.Random(int(seed))
    with sites.started(folder / "faults", NODES, "lighthouse", save_every=40) as site:
        site.tell("pause", 0.05)
        site.start(*range(NODES))
        site.await_sync(NODES)
        for number in range(int(count)):
            begun = time.time()
            fault = strike_at_random(site, choices)
            print(f"{number + 1}: {fault}; all back after {time.time() - begun:.0f} s", flush=True)
        site.tell("pause", 0)
        ends = site.finish(COOL_DOWN + 20)
        assert len({event["weights"] for event in ends}) == 1
        syncs, node_steps = site.assert_identical_replicas(), count_node_steps(site)
    with sites.started(folder / "calm", NODES, "lighthouse", min_nodes=NODES) as site:
        site.tell("last-step", round(node_steps / NODES))
        site.start(*range(NODES))
        calm = site.await_end(timeout=1800)[0]
    extra = ends[0]["loss"] / calm["loss"] - 1
    print(f"{syncs} syncs left identical replicas, after {node_steps} steps of a node.")
    print(f"Loss {ends[0]['loss']:.4f}, and undisturbed {calm['loss']:.4f}: {extra:+.2%}.")
    assert extra <= MOST_EXTRA_LOSS


def measure_cost(site, fault, phase):
    """Returns the seconds until the survivors' next sync, and the steps that they lost."""
    struck_at = site.strike_in(phase, 1, fault)
    after = site.await_sync(NODES - 1, struck_at, timeout=300)
    own = [event for event in site.events(node=after["node"]) if event["time"] < after["time"]]
    if site.settings["way"] == "diloco":  # It drops the interval whose sync has failed.
        dropped_before, dropped_after = (each["step"] - each["kept"] for each in (own[-1], after))
        return after["time"] - struck_at, dropped_after - dropped_before
    return after["time"] - struck_at, max(own[-1]["step"] + LOCAL_STEPS - after["step"], 0)


def measure_costs(folder):
    ways = {
        "lighthouse=": ("lighthouse", {}),
        "restart": ("restart", {"save_every": 100, "min_nodes": 2}),
        "torchft's DiLoCo, timeout 10 s": ("diloco", {"timeout": 10}),
    }
    for label, (way, settings) in ways.items():
        with sites.started(folder / way, NODES, way, **settings) as site:
            site.tell("pause", 0.05)
            site.start(*range(NODES))
            for fault, phase in itertools.product(sites.FAULTS, ("step", "payload")):
                site.await_sync(NODES, timeout=300)
                time.sleep(random.uniform(3, 8))
                seconds, steps = measure_cost(site, fault, phase)
                print(
                    f"{label}, {fault} in {phase}: {seconds:.0f} s, {steps} steps lost", flush=True
                )
                site.strike(1, "kill")
                if fault == "cut":
                    site.mend(1, "cut")
                site.start(1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        {"faults": prove_faults, "costs": measure_costs}[sys.argv[1]](
            Path(temporary), *sys.argv[2:]
        )
