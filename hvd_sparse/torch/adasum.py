"""Supports `op=hvd.Adasum`. It is not a sum, so Horovod's own optimizer wrapper reduces it."""

from collections.abc import Iterable, Mapping
from typing import Any

import horovod.torch as hvd
import torch
from torch import Tensor

from hvd_sparse.codecs import Spec, parse_spec
from hvd_sparse.reducer.metrics import Stats, ring_bytes
from hvd_sparse.reducer.rules import parse_specs
from hvd_sparse.torch_private import mark_as_wrapped
from hvd_sparse.transport.horovod import needs_staging


class _Meter:
    """A Horovod compressor that wraps another one and counts the bytes that it sends.

    It also moves a GPU tensor to the host if Horovod was built without GPU support.
    """

    def __init__(self, compression: Any) -> None:
        self.steps = self._bytes_sent = self._dense_bytes = self._collectives = 0
        self.set_compression(compression)

    def set_compression(self, compression: Any) -> None:
        self._compressor = _compressor(compression)

    def stats(self) -> Stats:
        return Stats(self.steps, self._bytes_sent, self._dense_bytes, self._collectives)

    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]:
        sent, context = self._compressor.compress(tensor)
        self._bytes_sent += ring_bytes(sent.nbytes, hvd.size())
        self._dense_bytes += ring_bytes(tensor.nbytes, hvd.size())
        self._collectives += 1
        return sent.cpu() if needs_staging(sent) else sent, (self._compressor, context, sent.device)

    def decompress(self, tensor: Tensor, context: tuple[Any, Any, torch.device]) -> Any:
        compressor, its_context, device = context
        return compressor.decompress(tensor.to(device), its_context)


def wrap(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None,
    compression: Any,
    passes: int,
    process_set: Any,
) -> Any:
    """Converts `optimizer` in place to Horovod's Adasum optimizer, with our added methods."""
    meter = _Meter(compression)
    plain_class: Any = type(optimizer)

    def take_over(self: Any, _groups: object) -> None:
        vars(self).update(vars(optimizer))
        vars(self).pop("step", None)  # an LR scheduler's wrapper, which calls the plain step

    # Horovod builds a new optimizer from the parameter groups alone. With this class's `__init__`,
    # the new one also gets the old one's state and other attributes.
    members = {
        "__init__": take_over,
        "stats": lambda _: meter.stats(),
        "flush": _flush_nothing,
        "set_compression": staticmethod(meter.set_compression),
        "save_feedback": _skip_feedback,
        "load_feedback": _skip_feedback,
    }
    template = type(plain_class.__name__, (plain_class,), members)(None)
    wrapped = hvd.DistributedOptimizer(
        template, named_parameters, meter, passes, op=hvd.Adasum, process_set=process_set
    )
    own_class = type(wrapped)  # Horovod made this class for this optimizer alone
    horovods_step, horovods_zero_grad = own_class.step, own_class.zero_grad
    horovods_send = own_class._allreduce_grad_async
    is_stepping = False

    def send(self: Any, parameter: Tensor) -> Any:
        """Launches an allreduce, but leaves it to `step` if a hook would wait for a host copy."""
        if is_stepping or not needs_staging(parameter):
            return horovods_send(self, parameter)
        return None, None

    def step(self: Any, closure: Any = None) -> Any:
        nonlocal is_stepping
        self._opt_called = True  # for LR schedulers
        loss = closure() if closure is not None else None
        # Horovod launches together all parameters that have no entry, but those with an empty entry
        # one at a time. So drop the empty entries that `send` has left.
        self._handles = {p: entry for p, entry in self._handles.items() if entry[0] is not None}
        is_stepping = True
        try:
            horovods_step(self)
        finally:
            is_stepping = False
        meter.steps += hvd.size() > 1
        return loss

    def zero_grad(self: Any, *args: Any, **kwargs: Any) -> None:
        if self._handles:
            horovods_zero_grad(self)  # raises Horovod's error for a call before step()
        plain_class.zero_grad(self, *args, **kwargs)

    mark_as_wrapped(step)
    own_class._allreduce_grad_async = send
    own_class.step = step
    own_class.zero_grad = zero_grad
    # Horovod's hooks hold `wrapped`, and an earlier scheduler holds `optimizer`. Giving both the
    # same attributes and class makes them act as one object.
    optimizer.__dict__ = wrapped.__dict__
    optimizer.__class__ = own_class
    return optimizer


def _skip_feedback(_optimizer: object, directory: object) -> None:
    """Does nothing, because Adasum has no error-feedback state to save or load."""


def _flush_nothing(_optimizer: object, *, step: bool = True, derived: object = ()) -> bool:
    return False


def _compressor(compression: Any) -> Any:
    if not isinstance(compression, (str, Spec, Mapping)):
        return compression or hvd.Compression.none
    specs = parse_specs(compression) if isinstance(compression, Mapping) else {"*": compression}
    if lossy := [spec for spec in specs.values() if not parse_spec(spec).lossless]:
        raise ValueError(
            f"compression={str(lossy[0])!r} does not work with op=hvd.Adasum, which is not a"
            " sum. Leave compression out, or use op=hvd.Average."
        )
    return hvd.Compression.none
