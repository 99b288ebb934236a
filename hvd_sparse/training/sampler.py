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

    position: int  # in its epoch
    weight: float
    is_whole: bool


class LoadBalancingBatchSampler(Sampler[list[int]]):
    """Shares each global batch out among the ranks by their measured speed.

    Pass it to a `DataLoader` as `batch_sampler`, and pass each batch's loss through `weigh`. The
    global batches follow from the seed and the epoch alone, whatever the ranks and their shares.

    Args:
        dataset: it is only asked for its length.
        global_batch_size: the samples of one batch, on all ranks together.
        exchange: what `hvd_sparse.ddp.compress` or `hvd.DistributedOptimizer` returned.
        max_share: the most samples that this rank's memory holds. It may differ between ranks.
        shuffle: whether `seed` and `set_epoch` choose the order, as in `DistributedSampler`.
        drop_last: whether to leave out an epoch's last batch if it is short.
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
        self._position = 0  # the epoch's batches that were trained on
        self._resumes = False  # the next pass starts from that position
        self._saved_shares: Shares = ()
        self._balancer: LoadBalancer | None = None  # made late, as a constructor must not wait
        self._drawn: deque[_Drawn] = deque()  # each pass has its own

    @property
    def shares(self) -> Shares:
        """Each rank's samples in a whole batch. It is empty until a batch was drawn or loaded."""
        return self._balancer.shares if self._balancer else self._saved_shares

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. A loaded position in this same epoch is kept."""
        if _whole_number("epoch", epoch, 0) != self.epoch:
            self.epoch = int(epoch)
            self._position = 0
            self._resumes = False

    def weigh(self, loss: Loss) -> Loss:
        """Turns the mean loss of this rank's samples into its part of the global batch's mean.

        Every rank must call it once for each batch, before `backward()`, since that is how the
        sampler follows a loader that prefetches. `weigh(1.0)` gives the factor, for several losses.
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
        """It is alike on all ranks, and counts only the batches that were weighed."""
        place = {"epoch": self.epoch, "position": self._position, "shares": list(self.shares)}
        return {**self._order(), **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Every rank must call it. The next pass goes on from there, with any number of ranks."""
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
        """The batches of a whole epoch."""
        whole, rest = divmod(self._samples, self._batch_size)
        return whole + bool(rest and not self._drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        self._check_exchange()
        _check_loader()
        first = self._position if self._resumes else 0
        if first >= len(self):
            self._resumes = False  # no weigh() will say so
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
            # The peers wait for a rank that has no sample, so it repeats one, with no weight.
            yield own or batch[:1].tolist()

    def _order(self) -> dict[str, int]:
        """What fixes an epoch's global batches."""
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
    """A sampler is not told its DataLoader, so this looks at the one that is drawing from it."""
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
            "The sampler takes, third, what hvd_sparse.ddp.compress() returned, or hvd_sparse's"
            f" DistributedOptimizer with any op but Adasum. It got a {type(exchange).__name__}."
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
