"""Wraps the dict that a script passes as `state=`, for checkpoints and for nodes that join."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

from hvd_sparse.checkpoint import plain_data
from hvd_sparse.sync.local.readers import unwatched
from hvd_sparse.torch_private import local_part


class ScriptState:
    """Reads and overwrites the script's own dict, whose values may have a `state_dict()`."""

    def __init__(self, entries: MutableMapping[str, Any] | None = None) -> None:
        if not (entries is None or isinstance(entries, MutableMapping)):
            raise TypeError(
                f'state must be a dict, such as {{"step": 0, "scheduler": scheduler}}, not a'
                f" {type(entries).__name__}."
            )
        self._entries = {} if entries is None else entries
        for key, value in self.values().items():
            try:
                plain_data.encode(value)
            except TypeError as error:
                raise TypeError(
                    f"state[{key!r}] cannot be saved: {error}. Give it state_dict() and"
                    " load_state_dict() methods that use only tensors and plain values."
                ) from None

    def modules(self) -> dict[str, nn.Module]:
        return {key: held for key, held in self._entries.items() if isinstance(held, nn.Module)}

    @unwatched()
    def module_tensors(self) -> dict[str, Tensor]:
        """Returns this rank's part of each of the modules' tensors, with no copy."""
        states = ((key, module.state_dict()) for key, module in self.modules().items())
        return {
            f"{key}.{n}": local_part(held) for key, state in states for n, held in state.items()
        }

    def values(self) -> dict[str, Any]:
        """Returns the state of all but the modules, which may be large and sharded."""
        return {
            key: held.state_dict() if hasattr(held, "state_dict") else held
            for key, held in self._entries.items()
            if not isinstance(held, nn.Module)
        }

    def load_values(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            held: Any = self._entries.get(key)
            if hasattr(held, "load_state_dict"):
                held.load_state_dict(value)
            elif isinstance(held, Tensor) and held.shape == getattr(value, "shape", None):
                held.detach().copy_(value)  # The script may hold it under another name too.
            elif isinstance(held, list) and isinstance(value, list):
                held[:] = value
            elif isinstance(held, dict) and isinstance(value, dict):
                held.clear()
                held.update(value)
            else:
                self._entries[key] = value
