"""`CompressedAllreduce`: the compressed allreduce of a single tensor, outside any optimizer."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvd_sparse.allreduce.bucket import DTYPES, Bucket, Check
from hvd_sparse.allreduce.factory import make_bucket
from hvd_sparse.allreduce.feedback import add_up, without_basis
from hvd_sparse.allreduce.residuals import Residuals
from hvd_sparse.allreduce.route import Nodes, as_equals, group_into_nodes
from hvd_sparse.allreduce.splits import Entry, check_limits
from hvd_sparse.codecs import Spec, parse_spec
from hvd_sparse.codecs.auto import Auto
from hvd_sparse.devices import device_of
from hvd_sparse.environment import Default, chosen_timeout
from hvd_sparse.errors import StallError
from hvd_sparse.transport import handshake
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.lookup import timeout_of, transport_of
from hvd_sparse.transport.work import Waiter, Work, advance_all, drive, shielded

_HOROVOD_OPS = {0: "Average", 1: "Sum"}
# By transport and name, the `_make_way` of each op whose reduction nobody has waited for yet.
_unfinished: dict[tuple[Transport, str], Callable[[], None]] = {}


def op_name(op: Any) -> str:
    """Returns "Average" or "Sum", for any way in which a script may name the two."""
    if isinstance(op, int) and op in _HOROVOD_OPS:
        return _HOROVOD_OPS[op]
    if isinstance(op, str) and op.capitalize() in _HOROVOD_OPS.values():
        return op.capitalize()
    if dist.is_available() and (op is dist.ReduceOp.AVG or op is dist.ReduceOp.SUM):
        return "Sum" if op is dist.ReduceOp.SUM else "Average"
    raise ValueError(
        f'A compressed allreduce needs op="average" or op="sum", or a constant for one, not {op!r}.'
    )


class Handle:
    """A reduction in flight, as returned by `CompressedAllreduce.start`."""

    def __init__(self, finish: Callable[["_Pending"], Tensor], pending: "_Pending") -> None:
        self._finish = finish
        self._pending = pending
        self._result: Tensor | Exception | None = None

    def done(self) -> bool:
        """Advances the reduction as far as it can without waiting.

        Returns:
            Whether `wait` would return, or raise, at once.
        """
        if self._result is not None:
            return True
        advance_all()
        return self._pending.work.done() or not self._pending.waiter.transport.is_running()

    def wait(self) -> Tensor:
        """Waits until the reduction completes, and returns its result. Call it on every rank.

        It sleeps without holding the GIL. After Ctrl-C or a `StallError`, another call goes on
        waiting. Otherwise, another call returns the same tensor, or raises the same error.

        Returns:
            The sum or the average over the ranks, as a new tensor of the input's shape and dtype.

        Raises:
            StallError: The timeout has passed.
            ExchangeError: A peer or the transport has failed. The residuals are cleared.
            DisagreementError: The ranks differ in their settings, tensors or number of calls, or
                one has called `hvd.join()`.
        """
        with shielded():
            if self._result is None:
                try:
                    self._result = self._finish(self._pending)
                except StallError:
                    raise
                except Exception as error:
                    self._result = error
        if isinstance(self._result, Exception):
            raise self._result
        return self._result


@dataclass
class _Pending:
    """A reduction that nobody has waited for yet."""

    bucket: Bucket
    work: Work[str]
    waiter: Waiter
    dtype: torch.dtype
    handle: weakref.ref[Handle] | None = None
    has_stalled: bool = False
    written: tuple[Tensor, Check] | None = None


class CompressedAllreduce:
    """A compressed allreduce with error feedback, for one tensor that is reduced again and again.

    What compression leaves out of one call is kept as a residual, and added to the next call. Every
    rank builds one with the same arguments, and calls it equally often. It compresses every tensor,
    however small, and on a lone rank too.

    Without a `process_set`, it uses Horovod if that is initialized, and otherwise
    torch.distributed. There, all ranks must start their reductions in the same order, the first one
    waits to connect, and later phases advance only during calls to hvd_sparse, such as `done()` and
    `wait()`.

    Sums and residuals are float32. So float64 is rounded, and the rounding of a 16-bit result is
    not fed back. Inf or NaN on any rank makes a lossy result NaN on all, and clears the residuals.

    Args:
        compression: A spec, such as `"quant:4"` or `"topk:0.01"`. No recipe applies.
        name: The name that matches this op with its peers. It must be the same on all ranks, and
            unique among the reductions in flight.
        op: `"average"` or `"sum"`, or Horovod's or torch.distributed's constant for either.
        process_set: A torch.distributed group or a Horovod process set. The default is all ranks.
        timeout: The seconds to wait before `StallError`, or None for no limit. The default is
            `HVD_SPARSE_TIMEOUT`, or else a torch.distributed group's own, or else 1800.

    Raises:
        ValueError: An argument is not valid, or the spec is `auto` or has `rescale=lr`, both of
            which need an optimizer.
    """

    def __init__(
        self,
        compression: str | Spec = "quant:4",
        name: str = "allreduce",
        op: Any = "average",
        process_set: Any = None,
        timeout: float | Default | None = Default.DEFAULT,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"name must be some text, not {name!r}.")
        spec = self._spec = parse_spec(compression)
        self._timeout_s = chosen_timeout(timeout)
        if isinstance(spec, Auto):
            raise ValueError(
                f"{spec} follows the steps of a training job, which only DistributedOptimizer sees."
                f" Name a method, such as {spec.ceiling}."
            )
        if spec.rescale:
            raise ValueError(
                f"{spec} follows a learning rate, which only DistributedOptimizer knows. Leave out"
                " rescale=lr, and multiply the input by the rate."
            )
        self._name = name
        self._label = f"hvd_sparse.op.{name!a}"
        self._op = op_name(op)
        self._process_set = process_set
        self._residuals = Residuals()
        self._form: tuple[torch.Size, torch.device] | None = None  # the first tensor's
        # These are reset whenever the transport changes.
        self._transport: Transport | None = None
        self._nodes: Nodes = []
        self._step = 0  # at step 0, the ranks exchange their introductions
        self._pending: _Pending | None = None

    def __call__(self, tensor: Tensor) -> Tensor:
        """Reduces a tensor and waits for the result. Every rank must call it.

        It is `start(tensor).wait()`, and raises what those two raise.

        Args:
            tensor: This rank's input, as for `start`. It is not changed.

        Returns:
            The sum or the average over the ranks, as a new tensor of the input's shape and dtype.
        """
        return self.start(tensor).wait()

    def start(self, tensor: Tensor) -> Handle:
        """Launches the reduction of a tensor, and returns before it ends. Every rank must call it.

        Args:
            tensor: A dense float32, float16, bfloat16 or float64 tensor, with any strides. The
                first call fixes its shape and device. It is free to change once this returns.

        Returns:
            A `Handle`, whose `wait()` returns the result.

        Raises:
            TypeError: `tensor` is not such a tensor.
            ValueError: Its shape or device differs from the first call's, it has over 2^35 values,
                this rank is not in `process_set`, or neither library is initialized.
            RuntimeError: The script holds a handle of this name that it has not waited for.
            StallError: An earlier reduction of this name has stalled, and is still in flight.
        """
        timeout_s = self._timeout_s or timeout_of(self._process_set)
        transport = transport_of(self._process_set, timeout_s)
        if transport is None:
            raise ValueError(f"This rank is not in {self._process_set}, so it cannot reduce.")
        self._check(tensor)
        check_limits(self._name, tensor.numel(), transport.size)  # before the tensor is copied
        with shielded():
            if (make_way := _unfinished.get((transport, self._name))) is not None:
                make_way()
            if transport is not self._transport:
                self._enter(transport)
            # Large allocations come first, so that running out of memory changes nothing.
            tensor = tensor.detach().resolve_neg().contiguous()
            bucket = self._bucket_for(transport, tensor)
            self._form = tensor.shape, tensor.device
            try:
                work = bucket.start([tensor], self._step, self._introduction(transport, tensor))
            except BaseException:
                self._residuals.replace({})  # the bucket is of no further use
                raise
            drive(work)
            waiter = Waiter(transport, timeout_s, self._step)
            self._pending = _Pending(bucket, work, waiter, tensor.dtype)
            handle = Handle(self._finish, self._pending)
            self._pending.handle = weakref.ref(handle)
            _unfinished[transport, self._name] = self._make_way
        return handle

    def unsent(self) -> Tensor:
        """Returns this rank's part of what compression has not yet delivered.

        Any rank may call it alone, between reductions. If the last handle was dropped without a
        `wait()`, this waits for that reduction first.

        Returns:
            A new float32 tensor of the input's shape.

        Raises:
            RuntimeError: No tensor has been reduced yet, or the script holds a handle that it has
                not waited for.
            StallError: The last reduction has stalled, and is still in flight.
        """
        if self._transport is None or self._form is None:
            raise RuntimeError(f"{self._name!r} has no shape yet. Reduce a tensor first.")
        if self._transport.is_running():
            self._make_way()
        shape, device = self._form
        # A reduction that a shutdown cut short has voided the residuals.
        pieces = [] if self._pending else self._residuals.pieces().get(self._name, [])
        return add_up(pieces, shape.numel(), device).view(shape)

    def _check(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self._name!r} takes a tensor, not {type(tensor).__name__}.")
        if tensor.dtype not in DTYPES or tensor.layout != torch.strided or tensor.is_meta:
            raise TypeError(
                f"{self._name!r} takes a dense float32, float16, bfloat16 or float64 tensor, not"
                f" {tensor.dtype} ({tensor.layout}, on {tensor.device}). Reduce it uncompressed."
            )
        if self._form is not None and self._form != (tensor.shape, tensor.device):
            raise ValueError(
                f"{self._name!r} holds a residual of shape {tuple(self._form[0])} on"
                f" {self._form[1]}, but got shape {tuple(tensor.shape)} on {tensor.device}. Use one"
                " CompressedAllreduce for each tensor."
            )

    def _enter(self, transport: Transport) -> None:
        """Starts afresh on a transport. A basis is dropped, since a new rank would have none."""
        for key in [key for key in list(_unfinished) if not key[0].is_running()]:
            _unfinished.pop(key, None)
        self._residuals.replace({} if self._pending else without_basis(self._residuals.pieces()))
        self._transport = transport
        self._nodes = as_equals(transport.size)
        self._step = 0
        self._pending = None

    def _bucket_for(self, transport: Transport, like: Tensor) -> Bucket:
        entries = [Entry(self._name, like.numel(), self._spec.at_step(self._step))]
        if [bucket.entries for bucket in self._residuals.buckets] != [entries]:
            where = [like.shape], self._nodes, like.device
            self._residuals.move_into(
                lambda: [make_bucket(transport, self._label, entries, *where)]
            )
        return self._residuals.buckets[0]

    def _introduction(self, transport: Transport, tensor: Tensor) -> Any:
        terms = {
            "compression": str(self._spec),
            "op": self._op,
            "shape": str(tuple(tensor.shape)),
            "dtype": str(tensor.dtype),
            "step": str(self._step),
        }
        facts = f"{transport.process} {transport.host_for(has_gpu_tensors=tensor.is_cuda)}"
        return handshake.introduction(terms, facts, is_new=self._step == 0)

    def _finish(self, pending: _Pending) -> Tensor:
        bucket, transport = pending.bucket, pending.waiter.transport
        try:
            introductions = pending.waiter.wait(pending.work, bucket.names)
            if pending.written is None:
                assert self._form is not None
                result = torch.empty(self._form[0], dtype=pending.dtype, device=self._form[1])
                scale = 1 / transport.size if self._op == "Average" else 1.0
                pending.written = result, bucket.write([result], scale)
            pending.waiter.for_device(device_of(bucket.device), bucket.names)
            result, check = pending.written
            is_finite = check()
        except StallError:
            pending.has_stalled = True
            raise
        except Exception:  # a user's codec may raise any kind
            transport.cancel(f"{self._label}.")
            if self._release(pending):
                self._residuals.replace({})
            raise
        pending.written = None
        if self._release(pending):
            if not is_finite:
                self._residuals.clear()
                if not self._spec.lossless:
                    result.fill_(math.nan)
            if self._step == 0:
                self._meet(transport, handshake.read_introductions(introductions)[1])
            self._step += 1
        return result

    def _release(self, pending: _Pending) -> bool:
        """Frees the name, and tells whether that reduction was still this op's latest."""
        _unfinished.pop((pending.waiter.transport, self._name), None)
        if pending is not self._pending:
            return False
        self._pending = None
        return True

    def _meet(self, transport: Transport, facts: list[str]) -> None:
        """Learns the ranks' processes and hosts from their introductions."""
        fields = [line.partition(" ") for line in facts]
        transport.processes = [process for process, _, _ in fields]
        nodes = group_into_nodes([host for _, _, host in fields] or [transport.host])
        if len(nodes) < transport.size:
            self._nodes = nodes
            self._residuals.replace(self._residuals.pieces())

    def _make_way(self) -> None:
        """Finishes a reduction whose handle was dropped, and raises if any other is in flight."""
        # This does not ask whether the work is done, because the answer differs between ranks.
        if (pending := self._pending) is None:
            return
        if pending.has_stalled:
            raise StallError(
                f"{self._name!r} has stalled at step {self._step}, and is still in flight. Call"
                " wait() on its handle to go on waiting. Or else:"
                f" {pending.waiter.transport.restart_advice}"
            )
        if pending.handle is not None and pending.handle() is not None:
            raise RuntimeError(
                f"{self._name!r} is still in flight. Call wait() on its handle first, and give"
                " reductions that overlap different names."
            )
        with shielded():
            self._finish(pending)
