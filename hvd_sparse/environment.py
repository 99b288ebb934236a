"""Settings that come from `HVD_SPARSE_*` variables."""

import enum
import math
import os
from collections.abc import Sequence
from numbers import Real

from hvd_sparse import _native

DEFAULT_TIMEOUT_S = 1800.0


class Default(enum.Enum):
    """Marks an argument that was left out, where None has a meaning of its own."""

    DEFAULT = "default"


def read_variable(name: str) -> str:
    return os.environ.get(name, "").strip().strip("\"'").strip()


def _read_choice(name: str, choices: Sequence[str]) -> str:
    value = read_variable(name).lower()
    if value and value not in choices:
        raise ValueError(f"{name}={value!r} is not valid. Unset it, or use: {', '.join(choices)}.")
    return value


def is_enabled(name: str) -> bool:
    """Reads a switch that is on unless it is set otherwise."""
    off = ("0", "false", "no", "off")
    return _read_choice(name, (*off, "1", "true", "yes", "on")) not in off


def chosen_isa() -> _native.Isa:
    name = _read_choice("HVD_SPARSE_ISA", [isa.name for isa in _native.Isa])
    if not name:
        return [isa for isa in _native.Isa if _native.cpu_supports(isa)][-1]
    if not _native.cpu_supports(_native.Isa[name]):
        raise ValueError(f"HVD_SPARSE_ISA={name}, but this CPU lacks it. Unset the variable.")
    return _native.Isa[name]


def resolve_timeout(timeout: float | Default | None) -> float:
    """Returns the timeout in seconds, for a transport that has no default of its own."""
    return chosen_timeout(timeout) or DEFAULT_TIMEOUT_S


def chosen_timeout(timeout: float | Default | None) -> float | None:
    """Returns the seconds that the argument or else `HVD_SPARSE_TIMEOUT` sets, or else None.

    An argument of None, or the variable's "none", gives infinity.
    """
    if timeout is None:
        return math.inf
    if timeout is not Default.DEFAULT:
        if not isinstance(timeout, Real) or not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds or None: {timeout!r}")
        return float(timeout)
    if not (text := read_variable("HVD_SPARSE_TIMEOUT").lower()):
        return None
    try:
        return chosen_timeout(None if text == "none" else float(text.removesuffix("s")))
    except ValueError:
        raise ValueError(
            f"HVD_SPARSE_TIMEOUT={text!r} is not valid. Give a positive number of seconds, or none."
        ) from None
