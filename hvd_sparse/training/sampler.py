"""A batch sampler that gives slower ranks fewer samples, for either front end."""

import traceback
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Sampler

from hvd_sparse.sync.session import Session
from hvd_sparse.torch_private import is_unordered_loader, local_part
from hvd_sparse.training.load_balancer import LoadBalancer
from hvd_sparse.training.shares import Shares
from hvd_sparse.transport.base import Transport

Loss = TypeVar("Loss", Tensor, float)


class _Drawn(NamedTuple):
    """A batch that a loader has taken, and that the script has yet to train on."""

    position: int  # the batch's index in its epoch
    weight: float  # the factor that `weigh` applies
    is_whole: bool  # it is not an epoch's short last batch


class LoadBalancingBatchSampler(Sampler[list[int]]):
    """A batch sampler that divides each global batch among the ranks by their measured speed.

    Every rank must make one. Pass it to a `DataLoader` as `batch_sampler`, and pass each batch's
    loss through `weigh`. The global batches depend only on the seed and the epoch, not on the ranks
    or their shares. After 16 batches at the same shares, the ranks compare their times, and all
    change their shares together if that promises a step that is at least 5% shorter.

    The first iteration waits for all ranks. It raises `DisagreementError` if their settings differ,
    and `ValueError` if their `max_share` values add up to less than a global batch, or if the
    loader has `in_order=False`.

    Args:
        dataset: a map-style dataset. The sampler reads only its length.
        global_batch_size: the number of samples in one batch, over all ranks together.
        exchange: what `hvd_sparse.ddp.compress` or `hvd.DistributedOptimizer` returned.
        max_share: the most samples that this rank's memory holds. It may differ between ranks.
        shuffle: whether `seed` and `set_epoch` choose the order, as in `DistributedSampler`.
        seed: the seed of that order. It must be the same on all ranks.
        drop_last: whether to leave out an epoch's last batch if it is short.

    Raises:
        TypeError: if `dataset` has no indices, or `exchange` is anything else or uses Adasum.
        ValueError: if a number is invalid, if a batch has fewer samples than there are ranks, or
            with FSDP2 or `local_steps`.
    """

    def __init__(
        self,
        dataset: Sized,
        global_batch_size: int,
        exchange: object,
        *,
        max_share: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self._session = _session_of(exchange)
        self._transport = _transport_of(exchange, self._session)
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise TypeError(
                f"The sampler draws indices, which a {type(dataset).__name__} does not have. Pass"
                " a dataset with __len__ and __getitem__ first."
            )
        self._samples = len(dataset)
        self._batch_size = _whole_number("global_batch_size", global_batch_size, 1)
        if self._batch_size < self._transport.size:
            raise ValueError(
                f"global_batch_size={self._batch_size} leaves some of the {self._transport.size}"
                " ranks no sample. Give the samples of all ranks together, and at least one for"
                " each."
            )
        self._max_share = self._batch_size
        if max_share is not None:
            self._max_share = _whole_number("max_share", max_share, 1)
        self._seed = _whole_number("seed", seed, 0)
        self._shuffle = bool(shuffle)
        self._drop_last = bool(drop_last)
        self.epoch = 0
        self._position = 0  # how many of this epoch's batches were trained on
        self._resumes = False  # whether the next iteration starts from that position
        self._saved_shares: Shares = ()
        self._balancer: LoadBalancer | None = None  # made on first use, since that waits for all
        self._drawn: deque[_Drawn] = deque()  # each iteration makes a new one

    @property
    def shares(self) -> Shares:
        """Each rank's number of samples in a full batch. Empty until the first draw or a load."""
        return self._balancer.shares if self._balancer else self._saved_shares

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch, which chooses the order of the next iteration.

        Every rank must call it with the same value. If `load_state_dict` has loaded a position in
        this same epoch, the next iteration still resumes from there.

        Args:
            epoch: the epoch's number, from 0.

        Raises:
            ValueError: if `epoch` is not a whole number, 0 or more.
        """
        if _whole_number("epoch", epoch, 0) != self.epoch:
            self.epoch = int(epoch)
            self._position = 0
            self._resumes = False

    def weigh(self, loss: Loss) -> Loss:
        """Scales this rank's loss so that the reduced gradient is the global batch's mean.

        Every rank must call it once for each batch, before `backward()`, also for a batch that it
        accumulates or skips. That is how the sampler follows a loader that prefetches.

        Args:
            loss: the mean loss of this rank's samples. For several losses, pass 1.0, and multiply
                each of them by the result.

        Returns:
            `loss` times this rank's share, divided by the ranks' mean share.

        Raises:
            RuntimeError: if it is called more often than batches were drawn, or if the ranks have
                restarted or compression was set up again since the sampler was made.
        """
        if not self._drawn or self._balancer is None:
            raise RuntimeError(
                "weigh() was called more often than the sampler gave a batch. Pass the sampler to"
                " the DataLoader as batch_sampler, and call weigh() once for each batch. For"
                " several losses or a closure, multiply them by the result of one weigh(1.0)."
            )
        self._check_exchange()
        batch = self._drawn.popleft()
        is_regular = batch.is_whole and batch.position > 0
        self._position = batch.position + 1
        self._resumes = False
        place = self.epoch, self._position
        self._balancer.note_training(place, lead=len(self._drawn), is_regular=is_regular)
        return loss * batch.weight

    def state_dict(self) -> dict[str, Any]:
        """Returns the epoch, the position in it, the shares, and the settings that fix the order.

        It is the same on all ranks, so one rank may save it. The position counts only the batches
        that were passed to `weigh`, and not those that a loader has prefetched.
        """
        place = {"epoch": self.epoch, "position": self._position, "shares": list(self.shares)}
        return {**self._order(), **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration resume after the last batch that was weighed before the save.

        Every rank must call it. The number of ranks may differ from that of the save.

        Args:
            state: what `state_dict()` returned.

        Raises:
            ValueError: if `state` is anything else, or was saved with another dataset length,
                `global_batch_size`, `shuffle` or `seed`.
        """
        if not isinstance(state, Mapping) or not self.state_dict().keys() <= state.keys():
            raise ValueError(f"Pass what the sampler's state_dict() returned, not {state!r:.80}.")
        for name, own in self._order().items():
            if state[name] != own:
                raise ValueError(
                    f"The sampler was saved with {name}={state[name]!r}, and now has {own!r}, so"
                    " its batches are others. Restore that, or begin a new epoch with set_epoch()."
                )
        epoch = _whole_number("The saved epoch", state["epoch"], 0)
        position = _whole_number("The saved position", state["position"], 0)
        shares = tuple(_whole_number("A saved share", share, 1) for share in state["shares"])
        self.epoch = epoch
        self._position = position
        self._resumes = True
        self._saved_shares = shares if len(shares) == self._transport.size else ()
        self._balancer = None
        self._drawn = deque()

    def __len__(self) -> int:
        """Returns the number of batches in a whole epoch."""
        whole, rest = divmod(self._samples, self._batch_size)
        return whole + bool(rest and not self._drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        self._check_exchange()
        _check_loader()
        first = self._position if self._resumes else 0
        if first >= len(self):
            self._resumes = False  # no batch is left, so weigh() will not clear it
        balancer = self._balancer = self._balancer or self._meet_the_ranks()
        drawn = self._drawn = deque()
        order = self._shuffled()
        meter = self._session.reducer.meter
        reductions = meter.steps
        for position in range(first, len(self)):
            if drawn is not self._drawn:
                raise RuntimeError(
                    "The sampler was iterated or loaded again while this loop was using it. Start"
                    " the loop anew, and give any other loop a sampler of its own."
                )
            if meter.steps > reductions and len(drawn) == position - first:
                warnings.warn(
                    "Gradients were reduced, but the sampler's weigh() was not called, so it"
                    " cannot balance the ranks. Write sampler.weigh(loss).backward().",
                    stacklevel=1,
                )
            batch = order[position * self._batch_size : (position + 1) * self._batch_size]
            shares = balancer.draw(len(batch), lead=len(drawn))
            start = sum(shares[: self._transport.rank])
            own = batch[start : start + shares[self._transport.rank]].tolist()
            weight = len(own) * len(shares) / len(batch)
            drawn.append(_Drawn(position, weight, len(batch) == self._batch_size))
            # A rank with no sample must still take part in the reduction, so it repeats one sample
            # with a weight of zero.
            yield own or batch[:1].tolist()

    def _order(self) -> dict[str, int]:
        """Returns the settings that fix an epoch's global batches."""
        return {
            "len(dataset)": self._samples,
            "global_batch_size": self._batch_size,
            "shuffle": self._shuffle,
            "seed": self._seed,
        }

    def _shuffled(self) -> Tensor:
        if not self._shuffle:
            return torch.arange(self._samples, device="cpu")
        generator = torch.Generator("cpu").manual_seed(self._seed + self.epoch)
        return torch.randperm(self._samples, generator=generator, device="cpu")

    def _meet_the_ranks(self) -> LoadBalancer:
        settings = {**self.state_dict(), "drop_last": self._drop_last}
        terms = {name: str(value) for name, value in settings.items()}
        speeds = self._saved_shares or [1] * self._transport.size
        return LoadBalancer(self._session.reducer, terms, self._batch_size, self._max_share, speeds)

    def _check_exchange(self) -> None:
        if self._session.is_detached or not self._transport.is_running():
            raise RuntimeError(
                "The ranks were restarted, or compression was set up again, since this sampler was"
                " made. Make a new one, and let it load this one's state_dict()."
            )


def _check_loader() -> None:
    """Raises if the `DataLoader` that is drawing from the sampler has `in_order=False`.

    A sampler is not told its loader, so this finds it on the call stack.
    """
    for frame, _ in traceback.walk_stack(None):
        if is_unordered_loader(frame):
            raise ValueError(
                "With in_order=False, the DataLoader's batches overtake each other, so weigh()"
                " would give them each other's weights. Leave in_order out."
            )


def _session_of(exchange: object) -> Session:
    session = getattr(exchange, "_session", None)
    if not isinstance(session, Session):
        raise TypeError(
            "The sampler takes, third, what compress() or DistributedOptimizer() returned, unless"
            f" that uses Adasum. It got a {type(exchange).__name__}."
        )
    if any(local_part(weight) is not weight for weight in session.parameters.all().values()):
        raise ValueError(
            "The ranks of a sharded model wait for each other inside FSDP, where the sampler cannot"
            " tell work from waiting. Use torch's DistributedSampler."
        )
    if session.sync.lets_replicas_differ:
        raise ValueError(
            "With local_steps, each node steps on its own gradient, so no weight makes that the"
            " global batch's mean. Use torch's DistributedSampler, or leave local_steps out."
        )
    return session


def _transport_of(exchange: object, session: Session) -> Transport:
    hooks = getattr(exchange, "_gradient_hooks", None)  # Horovod's ranks may have restarted
    transport = hooks.current_transport() if hooks else session.reducer.transport
    if transport is None:
        raise ValueError(
            "This rank is not in the optimizer's process set. Make the sampler on its members only."
        )
    return transport


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)
