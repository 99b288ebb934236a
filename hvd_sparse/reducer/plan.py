"""The plan, which assigns tensors to buckets and ranks to nodes, and how the ranks agree on it."""

import dataclasses
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from hvd_sparse.allreduce.route import Nodes, group_into_nodes
from hvd_sparse.devices import HOST, Device, device_of
from hvd_sparse.reducer.config import Config
from hvd_sparse.reducer.link import VARIABLE, Link, Survey, from_saved, read_pin, survey
from hvd_sparse.reducer.masks import Pattern, is_masked
from hvd_sparse.transport import diagnose, handshake
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.tcp import TcpTransport
from hvd_sparse.transport.work import Waiter

# Nothing hides the last bucket's allreduce, so buckets shrink towards the backward pass's end.
LAST_BUCKET_VALUES = 2**18
BUCKET_VALUES = 2**21
# In a small model the last bucket is 1/LAST_BUCKET_PARTS of it, but large enough for a collective.
LAST_BUCKET_PARTS = 16
SMALLEST_LAST_BUCKET_VALUES = 2**15
# On a GPU, launches cost more than values do. So a bucket is 1/DEVICE_BUCKET_PARTS of the model,
# within limits. The upper limit also bounds the memory of a node's dense sum.
DEVICE_BUCKET_PARTS = 6
DEVICE_BUCKET_VALUES = 2**25

# All reducers on a transport share these.
_next_channels: weakref.WeakKeyDictionary[Transport, int] = weakref.WeakKeyDictionary()
_surveys: weakref.WeakKeyDictionary[Transport, Survey] = weakref.WeakKeyDictionary()


class Proposal(NamedTuple):
    """What a rank contributes to an agreement, apart from the settings that must match."""

    order: list[str]  # the order in which the tensors become ready; rank 0's is used
    step: int  # rank 0's is used
    level: object  # `auto`'s choice of method, as saved or last used; rank 0's is used
    link: object  # the link that the route was last chosen for; rank 0's is used
    sparse: dict[str, int]  # the sparse dimensions of tensors that are sparse on any rank
    shared_checksum: int
    clears_feedback: bool  # holds if any rank sets it
    keeps_backups: bool  # holds if any rank sets it
    masks: dict[str, bool]  # whether each matrix examined before has a mask; rank 0's are used
    patterns: dict[str, Pattern | None]  # of matrices not yet examined; from ranks 0 and 1


@dataclass(frozen=True)
class Plan:
    """What the ranks have agreed on."""

    channel: str  # the prefix of each collective's name
    order: list[str]
    step: int
    scale: float  # turns a sum into the result
    level: object
    sparse: dict[str, int]
    nodes: Nodes
    transport: Transport  # for the status allreduce and the buckets
    link: Link | None  # the high-latency link that the route is chosen for, if any
    is_direct: bool  # whether the payloads take the TCP transport
    latency_s: float  # of one phase on the present link, or 0 if its latency is low
    device: Device  # a GPU, if any tensor is on one
    is_on_nvlink: bool  # whether NVLink joins every pair of ranks
    buckets: list[list[str]]
    uncompressed: list[list[str]]  # groups for the transport's own allreduce
    shared_state_differs: bool  # the ranks' bases or deferred results differ, as when one is new
    clears_feedback: bool
    keeps_backups: bool
    masks: dict[str, bool]  # whether each matrix that `lowrank` may get has a mask


def agree_on_plan(
    waiter: Waiter, config: Config, templates: Mapping[str, Tensor], proposal: Proposal
) -> Plan:
    """Compares the ranks' settings and builds the plan. It needs every rank, and waits.

    Because it waits, all reducers can use the same names for its collectives.
    """
    transport = waiter.transport
    order = list(dict.fromkeys([*proposal.order, *reversed(list(templates))]))
    devices = map(device_of, {template.device for template in templates.values()})
    device = next((device for device in devices if device.is_async), HOST)
    offer = {
        **proposal._replace(order=[] if transport.rank else order)._asdict(),
        "masks": {} if transport.rank else proposal.masks,
        "channel": _next_channels.get(transport, 0),
        "host": transport.host_for(has_gpu_tensors=device.is_async),
        "nvlink": device.nvlink_peers() if transport.has_nccl and transport.size > 1 else [],
        "process": transport.process,
        "machine": diagnose.own_host(),
        "has_survey": transport in _surveys,
    }
    offers = handshake.agree(waiter, "the optimizer", _terms(config, templates), offer)
    offered = {key: [theirs[key] for theirs in offers] for key in offer}

    transport.processes = offered["process"]
    channel = max(offered["channel"])
    _next_channels[transport] = channel + 1
    order = offered["order"][0]
    sparse = {name: dims for theirs in offered["sparse"] for name, dims in theirs.items()}
    dense = {name: templates[name] for name in order if name in templates and name not in sparse}
    buckets, uncompressed = _partition(config, dense)
    if not all(offered["has_survey"]):
        _surveys[transport] = survey(waiter, offered["machine"], read_pin())
    nodes = group_into_nodes(offered["host"])
    found, connections = _surveys[transport]
    direct = connections and TcpTransport(transport, connections, channel)
    is_direct = bool(direct and direct.carries(device.where))
    if found is not None and not read_pin():  # nodes on one machine share its bandwidth
        found = found.shared(min(len(set(offered["machine"])) / len(nodes), 1))
    found = found and dataclasses.replace(found, is_serial=not is_direct)
    return Plan(
        channel=f"hvd_sparse.{channel}",
        order=order,
        step=offered["step"][0],
        scale=config.scale_for(transport.size),
        level=offered["level"][0],
        sparse=sparse,
        nodes=nodes,
        transport=direct or transport,
        # The route changes a result's bits, and the transport does not. So a saved route is kept
        # even if the link has changed, unless the user pins one.
        link=found if read_pin() else from_saved(offered["link"][0], transport.size, found),
        is_direct=is_direct,
        latency_s=found.phase_s if found else 0.0,
        device=device,
        is_on_nvlink=_are_all_linked(offered["nvlink"]),
        buckets=buckets,
        uncompressed=uncompressed,
        shared_state_differs=len(set(offered["shared_checksum"])) > 1,
        clears_feedback=any(offered["clears_feedback"]),
        keeps_backups=any(offered["keeps_backups"]),
        masks=offered["masks"][0] | _find_masks(offered["patterns"][:2]),
    )


def _find_masks(patterns_by_rank: Sequence[Mapping[str, Any]]) -> dict[str, bool]:
    def patterns_of(name: str) -> list[Pattern | None]:
        offered = (theirs.get(name) for theirs in patterns_by_rank)
        return [Pattern(*fields) if fields else None for fields in offered]

    return {name: is_masked(patterns_of(name)) for name in patterns_by_rank[0]}


def _are_all_linked(peers_by_rank: Sequence[Sequence[str]]) -> bool:
    gpus = {peers[0] for peers in peers_by_rank if peers}
    return len(gpus) == len(peers_by_rank) and all(map(gpus.issubset, peers_by_rank))


def _terms(config: Config, templates: Mapping[str, Tensor]) -> handshake.Terms:
    terms = {
        "compression": str(config.rules),
        **{label: str(value) for label, value in config.labels.items()},
        VARIABLE: read_pin() or "unset",
        "op": config.op,
        "gradient_predivide_factor": str(float(config.predivide)),
        "sparse_as_dense": str(bool(config.sparse_as_dense)),
        "warmup_steps": str(config.warmup_steps),
        "exclude": str(sorted(config.exclude)),
        "groups": str(config.groups if isinstance(config.groups, int) else None),
    }
    listed = _listed_groups(config)
    for name, tensor in templates.items():
        group = f" in group {listed[id(tensor)]}" if id(tensor) in listed else ""
        dtype = str(tensor.dtype).removeprefix("torch.")
        terms[f"parameter {name}"] = f"{dtype} {tuple(tensor.shape)} on {tensor.device.type}{group}"
    return terms


def _listed_groups(config: Config) -> dict[int, int]:
    """Maps the `id()` of each tensor listed in `config.groups` to the index of its group."""
    groups = config.groups if isinstance(config.groups, list) else []
    return {id(member): index for index, group in enumerate(groups) for member in group}


def _partition(
    config: Config, templates: Mapping[str, Tensor]
) -> tuple[list[list[str]], list[list[str]]]:
    """Returns the buckets, and the groups for the transport's own allreduce."""
    listed = _listed_groups(config)
    devices: dict[object, int] = {}  # numbered, since a device's index differs between ranks
    kinds: dict[tuple[int | None, bool, int], list[str]] = {}
    for position, (name, template) in enumerate(templates.items()):
        group = listed.get(id(template))
        if isinstance(config.groups, int):
            group = position * config.groups // len(templates)
        has_spec = config.spec_for(name, template) is not None
        device = devices.setdefault(template.device, len(devices))
        kinds.setdefault((group, has_spec, device), []).append(name)

    buckets: list[list[str]] = []
    uncompressed: list[list[str]] = []
    for (group, has_spec, _), names in kinds.items():
        if group is not None:
            (buckets if has_spec else uncompressed).append(names)
        elif has_spec:
            buckets += reversed(list(_fill_from_the_end(names, templates)))
        else:
            uncompressed += [[name] for name in names]
    return buckets, uncompressed


def _fill_from_the_end(
    names: Sequence[str], templates: Mapping[str, Tensor]
) -> Iterator[list[str]]:
    total = sum(templates[name].numel() for name in names)
    most = BUCKET_VALUES
    capacity = min(max(total // LAST_BUCKET_PARTS, SMALLEST_LAST_BUCKET_VALUES), LAST_BUCKET_VALUES)
    if device_of(templates[names[0]].device).is_async:
        most = min(max(total // DEVICE_BUCKET_PARTS, BUCKET_VALUES), DEVICE_BUCKET_VALUES)
        capacity = most // 4
    bucket: list[str] = []
    held = 0
    for name in reversed(names):
        if bucket and held + templates[name].numel() > capacity:
            yield bucket[::-1]
            bucket = []
            held = 0
            capacity = min(2 * capacity, most)
        bucket.append(name)
        held += templates[name].numel()
    yield bucket[::-1]
