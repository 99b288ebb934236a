"""The code that the callbacks for the Hugging Face Trainer and for Lightning share."""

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

# A container with more entries than this for each trained weight is data, not a copy of the model.
MOST_ENTRIES = 100


class FrameworkCompression:
    """The base of both callbacks. It calls `compress` once the framework has wrapped its model.

    Attributes:
        exchange: the `GradientExchange` of the latest training, or None before the first.
    """

    def __init__(self, **options: Any) -> None:
        self.exchange: GradientExchange | None = None
        self.replace_options(**options)
        # The optimizers' parameter groups, each with the learning rate of its last step.
        self._groups: list[tuple[dict[str, Any], Any]] = []

    def stats(self) -> Stats:
        """Returns this rank's statistics since the latest training began or resumed.

        Any rank may call it alone. Before the first training, the counts are zero. See
        `hvd_sparse.ddp.GradientExchange.stats` for details.
        """
        return Stats() if self.exchange is None else self.exchange.stats()

    def set_compression(self, compression: Any) -> None:
        """Changes the compression method, for the running training and for later ones.

        Every rank must call it with the same value, before training or between two steps. It
        accepts whatever `compression=` does. See `hvd_sparse.ddp.GradientExchange.set_compression`
        for details.
        """
        if self.exchange is not None:
            self.exchange.set_compression(compression)
        self._options["compression"] = compression

    def replace_options(self, **options: Any) -> None:
        """Replaces all keywords for `hvd_sparse.ddp.compress`, from the next training on."""
        if isinstance(options.get("exclude"), Iterator):  # A second training reads it again.
            options["exclude"] = list(options["exclude"])
        self._options = options

    def _start(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> GradientExchange:
        self._stop()
        self.exchange = compress(model, optimizers, **self._options)
        return self.exchange

    def _follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Switches to these optimizers, since a callback or the model may have made new ones."""
        if self.exchange is not None:
            replica_of(self.exchange).follow(optimizers)

    def _sync_replicas(self, callbacks: Iterable[object]) -> None:
        """With local steps, syncs the weights, and averages other callbacks' copies of them."""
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
        """Removes our hooks from the parameters, since the next wrapper may get the same ones."""
        self._groups = []
        if self.exchange is not None:
            replica_of(self.exchange).front_end.detach()

    def _byte_counts(self) -> dict[str, int]:
        """Returns the counts to log. Unlike `stats()`, it is cheap, since it reads no residual."""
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
        """Puts the gradient that `staleness=1` holds into `.grad`. Returns whether there is one."""
        return bool(self._groups and self.exchange and self.exchange.flush(step=False))

    @contextlib.contextmanager
    def _at_the_last_rates(self) -> Iterator[None]:
        """Sets the learning rates of the last step for the duration of the block.

        A schedule often ends at zero, where the delayed gradient would do nothing.
        """
        scheduled = [(group, group.get("lr")) for group, _ in self._groups]
        _set_rates(self._groups)
        try:
            yield
        finally:
            _set_rates(scheduled)


def _copies_in(
    holder: object, name: str, weights: Sequence[Tensor], depth: int
) -> Iterator[tuple[str, Tensor]]:
    """Yields the named tensors of each attribute of `holder` that is a copy of the weights.

    A copy has other tensors of all the weights' shapes. Nested objects are searched to `depth`.
    """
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
    """Wraps one object's method so that `before` and `after` run around it.

    Unlike a callback's hooks, they run before and after those of all callbacks.
    """
    plain = getattr(owner, method)

    @functools.wraps(plain)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        before()
        result = plain(*args, **kwargs)
        after()
        return result

    setattr(owner, method, surrounded)


def save_unless_mid_step(exchange: GradientExchange, folder: Folder) -> bool:
    """Saves the error-feedback state, or warns in the middle of a step. Returns whether it saved.

    A framework may checkpoint between `backward()` and `step()`. An error there would lose the
    checkpoint's weights too.
    """
    try:
        exchange.save_feedback(folder)
    except MidStepError:
        warnings.warn(
            "This checkpoint is made between backward() and step(), so it has no error feedback,"
            " and a resume from it loses the residuals. Make checkpoints after a step.",
            stacklevel=1,
        )
        return False
    return True


def _set_rates(groups: Sequence[tuple[dict[str, Any], Any]]) -> None:
    for group, rate in groups:
        if rate is not None:
            group["lr"] = rate
