"""The front end for DDP, whose communication hook takes the place of DDP's allreduce.

The reducer has buckets of its own, which stay when DDP rebuilds its buckets. It reads a gradient as
soon as that is final, and writes all results into DDP's buckets when DDP hands over its last one.
"""

# DDP checks the hook's annotations, so this file must not postpone their evaluation.

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from hvd_sparse.allreduce.bucket import share_memory
from hvd_sparse.ddp.front_end import FrontEnd
from hvd_sparse.ddp.wrapper import WrappedModel
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.sync.options import Options
from hvd_sparse.sync.parameters import Parameters
from hvd_sparse.sync.session import Session
from hvd_sparse.sync.snapshots import Snapshot
from hvd_sparse.torch_private import (
    after_backward,
    count_gradient_hooks,
    divides_by_present_ranks,
    is_in_backward,
    is_in_join,
    option_past_the_hook,
)
from hvd_sparse.transport import c10d
from hvd_sparse.transport.base import Transport


@dataclass
class _HookState:
    """Points the hook at a front end. DDP cannot replace a hook, so `compress` changes this."""

    front_end: "DdpFrontEnd"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as an empty tuple, since a copy or a pickle of the wrapper has no hook."""
        return tuple, ()


_states: weakref.WeakKeyDictionary[DistributedDataParallel, _HookState] = (
    weakref.WeakKeyDictionary()
)


def compression_hook(state: _HookState, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    return state.front_end.on_bucket(bucket)


def check_wrapper(model: DistributedDataParallel, group: Any) -> Any:
    """Returns the process group to reduce over, or raises if the wrapper cannot be compressed."""
    own = c10d.check_group(model.process_group)
    ranks = dist.get_process_group_ranks
    if group is not None and ranks(c10d.check_group(group)) != ranks(own):
        raise ValueError(
            f"group has the ranks {ranks(group)}, but the model's DDP wrapper has {ranks(own)}."
            " Pass it to DistributedDataParallel as process_group, and leave group= out."
        )
    if option := option_past_the_hook(model):
        raise ValueError(f"With {option}, some gradients skip DDP's hook. Leave it out.")
    return own


class _BucketViews(Tensors):
    """Maps each gradient to its view in DDP's bucket, or to `.grad` until DDP has filled that."""

    def get(self, name: str) -> Tensor | None:
        return self.values[name] if name in self.values else self.templates[name].grad


class DdpFrontEnd(FrontEnd):
    """Reports the backward passes of a `DistributedDataParallel` model to the session."""

    def __init__(
        self,
        model: DistributedDataParallel,
        parameters: Parameters,
        transport: Transport,
        options: Options,
    ) -> None:
        _register(model, self)
        self._wrapped = WrappedModel(model)
        super().__init__(Session(parameters, transport, options, self._wrapped))
        # The model holds this object in C++, where the garbage collector could not see a cycle.
        self._model = weakref.proxy(model)
        self._names = {id(weight): name for name, weight in parameters.all().items()}
        self._views = _BucketViews({}, {})  # `templates` has every weight DDP has handed over
        self._computed: dict[str, object] = {}  # gradients computed since the last reduction
        # The futures that DDP waits for, each with its buffer or a sparse gradient's name.
        self._promised: list[tuple[torch.futures.Future[Tensor], Tensor | str]] = []
        self._layouts: dict[int, tuple[Tensor, list[str], list[Tensor]]] = {}  # by bucket
        self._is_present = True  # False once this rank has joined
        self._is_end_queued = False
        # Gradients may be launched before DDP's bucket is complete. But ranks that use different
        # parameters would then launch at different points of the pass, which NCCL does not allow.
        self._runs_ahead = not (model.find_unused_parameters and transport.has_nccl)
        # Tells whether a parameter is frozen only during another optimizer's turn.
        self.awaits_its_turn: Callable[[Tensor], bool] = lambda _: False
        parameters.watch(self._on_gradient)
        review = torch.compiler.disable(lambda _: self._review_last_result())
        self._handles += [weight.register_hook(review) for weight in parameters.active().values()]

    def on_bucket(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        """Takes one of DDP's buckets. The futures all complete in the call for the last one."""
        with self.session.lock:
            self.session.reducer.meter.charge("backward")
            if bucket.index() == 0:
                self._begin_backward()
            buffer, views = bucket.buffer(), self._views
            names, places = self._layout_of(bucket, buffer)
            views.values.update(zip(names, places, strict=True))
            devices: list[Any] | None = [buffer.device] if buffer.is_cuda else None
            future: torch.futures.Future[Tensor] = torch.futures.Future(devices=devices)
            self._promised.append((future, names[0] if buffer.is_sparse else buffer))
            if bucket.is_last():
                self._finish_backward()
            elif self._is_present:
                for name in names:
                    self.session.grad_ready(name)
            self.session.reducer.meter.charge("overhead")
            return future

    def _layout_of(self, bucket: GradBucket, buffer: Tensor) -> tuple[list[str], list[Tensor]]:
        """Returns the names and views of the bucket's gradients, cached until DDP rebuilds it."""
        known = self._layouts.get(bucket.index())
        if known is None or buffer.is_sparse or not share_memory(buffer, known[0]):
            weights = bucket.parameters()
            names = [self._names[id(weight)] for weight in weights]
            self._views.templates.update(zip(names, weights, strict=True))
            if buffer.is_sparse:
                return names, [buffer]
            if known is not None:
                self._layouts.clear()  # DDP has rebuilt its buckets, so free the old buffers
            known = self._layouts[bucket.index()] = buffer, names, list(_places_in(buffer, weights))
        return known[1], known[2]

    def _on_gradient(self, name: str) -> None:
        with self.session.lock:
            meter = self.session.reducer.meter
            meter.charge(*(("backward", name) if self._computed else ("forward",)))
            self._computed[name] = None
            if self._wrapped.skips_hook and not self._is_end_queued:
                self._is_end_queued = True
                after_backward(lambda: after_backward(self._end_pass_without_hook))
            # Mark the gradient ready early only if DDP has called its hook, which shows that this
            # pass reduces, and if the gradient is final. A static graph may add to it twice, and a
            # later hook of the script's may change it.
            if self._promised and self._runs_ahead and not self._model.static_graph:
                weight = self._views.templates.get(name)
                is_final = weight is not None and count_gradient_hooks(weight) == 1
                # DDP has yet to copy this gradient, so the reducer must not overwrite it.
                if is_final and self.session.reducer.only_reads(name):
                    self.session.grad_ready(name)
            self.session.reducer.poll()
            meter.charge("overhead")

    def _end_pass_without_hook(self) -> None:
        """Reports a pass that skipped DDP's hook, as in a node of one rank under local steps."""
        with self.session.lock:
            self._is_end_queued = False
            if self._computed:  # empty if the script has turned DDP's hook on again
                self._computed = {}
                self.session.reducer.meter.charge("backward")
                # A pass through the bare module, as for a diagnosis, does not count.
                if self._wrapped.has_run_forward():
                    self.session.backward_begins(self.session.parameters.gradients())
                    self._reduce()
                    self._results_written()

    def _use_result(self, index: int) -> None:
        self._is_end_queued = False  # a backward pass that raised may have left it set
        super()._use_result(index)

    def _begin_backward(self) -> None:
        self._promised = []
        # For a rank that has run out of data, Join calls the hook outside any backward pass.
        self._is_present = is_in_backward() or not is_in_join(self._model)
        self._review_last_result()
        self._views = _BucketViews(self._views.templates, {})
        self._views.order = self._computed
        self.session.backward_begins(self._views, is_present=self._is_present)
        if self._is_present:
            self.session.reducer.announce()

    def _finish_backward(self) -> None:
        views, model = self._views, self._model
        computed, self._computed = self._computed, {}
        promised, self._promised = self._promised, []
        is_by_present = divides_by_present_ranks(model)
        self._reduce(is_present=self._is_present, divides_by_present=is_by_present)
        for future, result in promised:
            future.set_result(views.values[result] if isinstance(result, str) else result)
        if not self._is_present:
            self._skip_step()
            return
        finds_unused = model.find_unused_parameters and not model.static_graph
        unused_here = views.templates.keys() - computed.keys() if finds_unused else set()
        before = {name: _snapshot(views.templates[name]) for name in unused_here}

        def after_copies() -> None:
            if unused_here:
                self._return_unused(before)
            self._results_written()

        # DDP queues its copies to `.grad` after this hook. The nested callback runs after them.
        after_backward(lambda: after_backward(after_copies))

    @torch.no_grad()
    def _return_unused(self, unused_here: Mapping[str, Snapshot | None]) -> None:
        """Gives the session back the results that DDP drops: those of parameters no rank used."""
        views, unused, results = self._views, set(), {}
        for name, before in unused_here.items():
            weight, result = views.templates[name], views.values[name]
            gradient = weight.grad
            if gradient is not None and (before is None or before.differs_from(gradient)):
                continue  # another rank used it
            if result.is_sparse or (gradient is not None and gradient.is_set_to(result)):
                continue
            unused.add(name)
            # A frozen parameter's residual must not move it later.
            if weight.requires_grad or self.awaits_its_turn(weight):
                results[name] = result if gradient is None else result.float() - gradient.float()
        for name in self._withhold(unused, results):
            weight, result = views.templates[name], views.values[name]
            weight.grad = result.clone() if weight.grad is None else weight.grad.copy_(result)


def _register(model: DistributedDataParallel, front_end: DdpFrontEnd) -> None:
    if model not in _states:
        state = _HookState(front_end)
        try:
            model.register_comm_hook(state, compression_hook)
        except RuntimeError as error:
            raise ValueError(
                "This model already has a communication hook, and DDP takes only one. Leave out the"
                f" other, such as fp16_compress_hook or PowerSGD's. DDP says: {error}"
            ) from None
        _states[model] = state
    _states[model].front_end = front_end


def _snapshot(weight: Tensor) -> Snapshot | None:
    return None if weight.grad is None else Snapshot.of(weight.grad, probes=False)


def _places_in(buffer: Tensor, weights: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yields each gradient's view in a bucket's buffer, with its parameter's strides.

    That is how DDP lays the gradients out. The views that DDP itself offers ignore channels last.
    """
    if weights[0].is_complex() and not buffer.is_complex():
        buffer = torch.view_as_complex(buffer.view(-1, 2))
    for weight, flat in zip(weights, buffer.split([w.numel() for w in weights]), strict=True):
        by_stride = sorted(range(weight.dim()), key=weight.stride, reverse=True)
        is_dense = weight.is_contiguous() or weight.permute(by_stride).is_contiguous()
        yield flat.as_strided(weight.shape, weight.stride()) if is_dense else flat.view_as(weight)
