"""Checks the keyword `lighthouse=`, and gives the process its one `Membership`."""

import gc
import re
import weakref

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hvd_sparse.ddp import sharded
from hvd_sparse.ddp.replica import bare
from hvd_sparse.sync.options import Options
from hvd_sparse.transport import c10d
from hvd_sparse.transport.membership import Membership
from hvd_sparse.transport.work import Waiter

_ENDPOINT = re.compile(r"(?:http://)?([\w.-]+:\d{1,5})/?", re.ASCII)
_memberships: weakref.WeakKeyDictionary[nn.Module, Membership] = weakref.WeakKeyDictionary()


def join_job(lighthouse: str, model: nn.Module, options: Options, group: object) -> Membership:
    """Every rank of this node must call it. It does not wait for other nodes."""
    if not (isinstance(lighthouse, str) and (endpoint := _ENDPOINT.fullmatch(lighthouse.strip()))):
        raise ValueError(f'lighthouse must be such as "10.0.0.9:29510", not {lighthouse!r}.')
    if obstacle := _find_obstacle(model, options, group):
        raise ValueError(f"lighthouse= {obstacle}.")
    timeout_s, module = options.config.timeout_s, bare(model)
    if module not in _memberships:
        node = Waiter(c10d.shared_transport(None, timeout_s), timeout_s, 0)
        _memberships[module] = Membership(endpoint[1], node, is_sharded=sharded.is_sharded(model))
        # The lighthouse needs a majority of all that it hears, so a finished model must leave.
        weakref.finalize(module, _memberships[module].leave).atexit = False
    return _memberships[module]


def _find_obstacle(model: nn.Module, options: Options, group: object) -> str:
    if options.local_steps == 1:
        return "needs local_steps of 2 or more. Without them, let torchrun restart the job"
    if options.staleness or options.config.given_warmup_steps:
        return "does not work with staleness or warmup_steps. Leave them out"
    gc.collect()  # An earlier model is kept alive by reference cycles.
    if any(other is not bare(model) for other in _memberships):
        return "takes one model in a process. Put your models into one module"
    is_ddp = isinstance(model, DistributedDataParallel)
    if not (is_ddp or sharded.is_sharded(model)):
        return "needs a DistributedDataParallel or a sharded model, even on a node of one rank"
    if group is not None or (is_ddp and model.process_group is not c10d.check_group(None)):
        return "takes the default process group as this node, so leave any other group out"
    return ""
