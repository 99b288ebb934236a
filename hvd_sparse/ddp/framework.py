"""What the frameworks that own their training loop have in common."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hvd_sparse.checkpoint.saving import Folder, MidStepError
from hvd_sparse.ddp.exchange import GradientExchange, compress, replica_of
from hvd_sparse.reducer.metrics import Stats
from hvd_sparse.sync.local.identical import tensors_in

MOST_ENTRIES = 100  # for each trained weight, in a container that could be a copy of the model


class FrameworkCompression:
    """Holds the settings until the framework has wrapped its model, and then the exchange."""

    def __init__(self, **options: Any) -> None:
        self.exchange: GradientExchange | None = None  # of the latest training
        self._options = options
        self._groups: list[tuple[dict[str, Any], Any]] = []  # with their rates in the last step

    def stats(self) -> Stats:
        """This rank's totals since the latest training began or resumed."""
        return Stats() if self.exchange is None else self.exchange.stats()

    def set_compression(self, compression: Any) -> None:
        """Takes what `compression=` takes. Every rank must call it alike, between two steps."""
        if self.exchange is not None:
            self.exchange.set_compression(compression)
        self._options["compression"] = compression

    def replace_options(self, **options: Any) -> None:
        """They hold from the next training on."""
        self._options = options

    def _start(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> GradientExchange:
        self._stop()
        self.exchange = compress(model, optimizers, **self._options)
        return self.exchange

    def _follow(self, optimizers: Sequence[Optimizer]) -> None:
        """A callback or the model may have made new ones."""
        if self.exchange is not None:
            replica_of(self.exchange).follow(optimizers)

    def _sync_replicas(self, callbacks: Iterable[object]) -> None:
        """With local steps, makes the weights identical, and the callbacks' averages of them."""
        if self.exchange is None:
            return
        session = replica_of(self.exchange).front_end.session
        if session.sync.lets_replicas_differ and not session.is_detached:
            weights = list(session.parameters.active().values())
            others = (callback for callback in callbacks if callback is not self)
            held = {
                n: t for c in others for n, t in _copies_in(c, type(c).__name__, weights, depth=2)
            }
            self.exchange.flush(derived=held)

    def _stop(self) -> None:
        """Takes the hooks off the parameters, which the next wrapper may get too."""
        self._groups = []
        if self.exchange is not None:
            replica_of(self.exchange).front_end.detach()

    def _byte_counts(self) -> dict[str, int]:
        """Unlike `stats()`, it reads no residual, so it may run at every step."""
        stats = Stats()
        if self.exchange is not None:
            stats = replica_of(self.exchange).front_end.session.reducer.meter.stats({})
        return {
            "hvd_sparse/bytes_sent": stats.bytes_sent,
            "hvd_sparse/bytes_saved": stats.dense_bytes - stats.bytes_sent,
        }

    def _note_rates(self, optimizer: Optimizer) -> None:
        own = {id(group): (group, group.get("lr")) for group in optimizer.param_groups}
        self._groups = [held for held in self._groups if id(held[0]) not in own] + [*own.values()]

    def _take_delayed_gradient(self) -> bool:
        return bool(self._groups and self.exchange and self.exchange.flush(step=False))

    @contextlib.contextmanager
    def _at_the_last_rates(self) -> Iterator[None]:
        """A schedule often ends at zero, where the delayed gradient would do nothing."""
        scheduled = [(group, group.get("lr")) for group, _ in self._groups]
        _set_rates(self._groups)
        try:
            yield
        finally:
            _set_rates(scheduled)


def _copies_in(
    holder: object, name: str, weights: Sequence[Tensor], depth: int
) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors of each attribute that mirrors the weights, also in a helper object."""
    shapes, own = {weight.shape for weight in weights}, set(map(id, weights))
    for key, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, (nn.Module, list, tuple, dict)):
            is_data = not isinstance(value, nn.Module) and len(value) > MOST_ENTRIES * len(weights)
            found = {} if is_data else tensors_in(value)
            if shapes <= {tensor.shape for tensor in found.values() if id(tensor) not in own}:
                yield from ((f"{name}.{key}{place}", tensor) for place, tensor in found.items())
        elif depth > 1 and not isinstance(value, Optimizer):
            yield from _copies_in(value, f"{name}.{key}", weights, depth - 1)


def surround(
    owner: object,
    method: str,
    before: Callable[[], None] = lambda: None,
    after: Callable[[], None] = lambda: None,
) -> None:
    """Adds to one object's method. Unlike a callback, that comes before or after all callbacks."""
    plain = getattr(owner, method)

    @functools.wraps(plain)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        before()
        result = plain(*args, **kwargs)
        after()
        return result

    setattr(owner, method, surrounded)


def save_unless_mid_step(exchange: GradientExchange, folder: Folder) -> bool:
    """Saves the feedback if there is any to resume from, and tells whether it did.

    A framework may checkpoint between `backward()` and `step()`, and the weights must not be lost.
    """
    try:
        exchange.save_feedback(folder)
    except MidStepError:
        warnings.warn(
            "This checkpoint is made between backward() and step(), so it gets no feedback, and a"
            " resume from it loses what was unsent. Make checkpoints after a step.",
            stacklevel=1,
        )
        return False
    return True


def _set_rates(groups: Sequence[tuple[dict[str, Any], Any]]) -> None:
    for group, rate in groups:
        if rate is not None:
            group["lr"] = rate
