"""Digests of the weights after short runs. They must not move while the core is redesigned.

python digests.py            compares with digests.json, which holds for one kind of processor
python digests.py --pin      writes that file
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

PINNED = Path(__file__).with_name("digests.json")
RUNS = {
    "none": {"compression": "none"},
    "safe": {"compression": "safe"},
    "balanced": {"compression": "balanced", "warmup_steps": 2},
    "extreme": {"compression": "extreme", "warmup_steps": 2},
    "default warm-up": {"compression": "balanced"},
    "dgc": {"compression": "dgc:0.01,ramp=4", "warmup_steps": 1},
    "rescale": {"compression": "topk:0.05,rescale=lr", "warmup_steps": 0},
    "stale safe": {"compression": "safe", "staleness": 1, "warmup_steps": 2},
    "stale extreme": {"compression": "extreme", "staleness": 1, "warmup_steps": 2},
    "local safe": {"compression": "safe", "local_steps": 3},
    "local balanced": {"compression": "balanced", "local_steps": 4, "warmup_steps": 2},
}
STEPS, RESUME_AT, SPIKE_AT, SKIP_AT = 14, 7, 9, 11
torch.set_num_threads(1)


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_model():
    model = nn.Sequential(nn.Linear(96, 130), nn.Tanh(), nn.Linear(130, 96))
    with torch.no_grad():
        for index, weight in enumerate(model.parameters()):
            weight.copy_(noise(*weight.shape, seed=index) / 10)
    return model


def make_optimizer(model, options):
    if "safe" in options["compression"] or "dgc" in options["compression"]:
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)


def train(wrap, options, rank, folder):
    """It resumes halfway, clips a spike, and discards one pass."""
    model, optimizer, handle, rewrap = wrap(options)
    is_horovod = handle is optimizer
    for step in range(STEPS):
        if step == RESUME_AT:
            handle.save_feedback(folder)
            handle = rewrap()
            handle.load_feedback(folder)
        optimizer.param_groups[0]["lr"] *= 0.95
        optimizer.zero_grad()
        inputs = noise(8, 96, seed=100 * step + rank)
        ((model(inputs) - inputs).square().mean() * (50 if step == SPIKE_AT else 1)).backward()
        if is_horovod:
            optimizer.synchronize()
        if step == SKIP_AT:
            continue
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if is_horovod:
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            optimizer.step()
    handle.flush()
    weights = (getattr(w, "_local_tensor", w).detach().numpy() for w in model.parameters())
    digest = hashlib.sha256(b"".join(weight.tobytes() for weight in weights)).hexdigest()[:16]
    return f"{digest} {handle.stats().bytes_sent} {handle.stats().collectives}"


def horovod_digests(root):
    import hvd_sparse.torch as hvd
    from hvd_sparse.transport.local import make_local_transports

    def on_rank(ranks, options, folder):
        def wrap(options):
            model = make_model()
            optimizer = make_optimizer(model, options)

            def rewrap():
                named = model.named_parameters()
                return hvd.DistributedOptimizer(optimizer, named, process_set=ranks, **options)

            return model, optimizer, rewrap(), rewrap

        return train(wrap, {**options, "timeout": 60}, ranks.rank, folder)

    found = {}
    for hosts, native in (("abc", True), ("aabb", False)):
        for name, options in RUNS.items():
            everyone = make_local_transports(hosts, native=native)
            folder = root / f"{hosts} {name}"
            with ThreadPoolExecutor(len(hosts)) as pool:
                runs = [pool.submit(on_rank, ranks, options, folder) for ranks in everyone]
            found[f"horovod {hosts} {name}"] = runs[0].result()
    return found


def torch_digests(root):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    import hvd_sparse.ddp

    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("across", "within"))

    def wrapper(kind):
        def wrap(options):
            if kind == "ddp":
                model = nn.parallel.DistributedDataParallel(make_model())
            else:
                model = fully_shard(make_model(), mesh=mesh["within"])
                options = {**options, "group": mesh.get_group("across")}
            optimizer = make_optimizer(model, options)

            def rewrap():
                return hvd_sparse.ddp.compress(model, optimizer, timeout=60, **options)

            return model, optimizer, rewrap(), rewrap

        return wrap

    found = {
        f"{kind} {name}": train(wrapper(kind), options, rank, root / f"{kind} {name}")
        for kind in ("ddp", "fsdp")
        for name, options in RUNS.items()
        if kind == "ddp" or "local_steps" not in options
    }
    (root / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def main():
    with tempfile.TemporaryDirectory() as folder:
        own = {"GLOO_SOCKET_IFNAME": "lo", "HVD_SPARSE_HIERARCHY": "0"}
        ranks = [
            subprocess.Popen([sys.executable, __file__, folder], env=os.environ | own | {"RANK": r})
            for r in "01"
        ]
        found = horovod_digests(Path(folder))
        assert [rank.wait(300) for rank in ranks] == [0, 0]
        found |= json.loads(Path(folder, "0.json").read_text())
    if "--pin" in sys.argv:
        PINNED.write_text(json.dumps(found, indent=1) + "\n")
    pinned = json.loads(PINNED.read_text())
    moved = {name: (then, found[name]) for name, then in pinned.items() if found[name] != then}
    print(f"{len(moved)} of {len(pinned)} digests have moved", moved)
    sys.exit(bool(moved))


if __name__ == "__main__":
    torch_digests(Path(sys.argv[1])) if "RANK" in os.environ else main()
