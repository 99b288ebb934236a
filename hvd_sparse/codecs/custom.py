"""The base class of a compression method that a user writes in Python."""

import re
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hvd_sparse.codecs.chunked import ChunkSpec, Place
from hvd_sparse.codecs.parse import ADDED_METHODS, METHODS, PRESETS


@dataclass(frozen=True)
class Codec(ChunkSpec):
    """The base class for a compression method of your own.

    Set `method`, and implement `payload_bytes`, `compress` and `decompress`. Error feedback, the
    allreduce, checkpoints and the options of `Spec` come with the base class. Define the class on
    every rank. Its name then works in a spec, and an instance works in place of one.

    To give it settings, declare fields of type `int`, `float`, `bool` or `str` under
    `@dataclass(frozen=True)`. The first field is the value after the colon, and the others are
    `key=value` options. Check them in `__post_init__`, after calling the base class's.

    The encoding error should be smaller than the values, or the residual grows without bound. If
    your codec raises, that rank gets the error when it waits for the result, and the other ranks
    get `DisagreementError`. Later reductions still work.

    Attributes:
        method: The name in a spec. It starts with a lower-case letter, and may also hold digits
            and single underscores. A class without one can only be a base for other codecs.

    Raises:
        TypeError: If a subclass defines its own `__init__`, or is instantiated without a `method`.
        ValueError: If `method` is not a valid name, or is that of a built-in method or preset.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls) and "__dataclass_fields__" not in vars(cls):
            raise TypeError(
                f"{cls.__name__} has its own __init__, so ranks could not compare its settings."
                " Declare them as fields, under @dataclass(frozen=True)."
            )
        if "method" not in vars(cls):
            return  # a base for other codecs
        name = cls.method
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
            raise ValueError(
                f"{cls.__name__}.method must be a name such as 'my_codec2', not {name!r}."
            )
        if name.replace("_", "") in (*METHODS, *PRESETS):
            raise ValueError(f"{name!r} is built in. Give {cls.__name__} another method name.")
        ADDED_METHODS[name] = cls

    def __post_init__(self) -> None:
        if not hasattr(self, "method"):
            raise TypeError(f"{type(self).__name__} needs a name. Add: method = 'my_codec'")
        super().__post_init__()

    @abstractmethod
    def compress(self, values: Tensor) -> Tensor:
        """Encodes a batch of chunks. The library calls it on each rank that encodes them.

        Args:
            values: Finite float32 values of shape `(chunks, count)`, with `count` at most 4,096.
                They are a copy, which you may change.

        Returns:
            A uint8 tensor of shape `(chunks, payload_bytes(count))`. Another type or shape is
            reported as a `ValueError`.
        """

    @abstractmethod
    def decompress(self, payload: Tensor, count: int) -> Tensor:
        """Decodes a batch of payloads. The library calls it on every rank.

        The same bytes must give the same bits on every rank, or the replicas drift apart. So avoid
        matrix products, float sums and random numbers here.

        Args:
            payload: A uint8 tensor with one payload in each row, as `compress` returned it. It is
                a contiguous, aligned copy, which you may change.
            count: The number of values in each chunk.

        Returns:
            A float32 tensor of shape `(chunks, count)`. Another type or shape is reported as a
            `ValueError`.
        """

    def encode(self, values: Tensor, place: Place) -> Tensor:
        rows, count = values.shape
        payload = self.compress(values.clone())
        self._check("compress", payload, torch.uint8, (rows, self.payload_bytes(count)))
        values -= self._decoded(payload, count)
        return payload

    def decode_add(self, payload: Tensor, sums: Tensor, place: Place) -> None:
        sums += self._decoded(payload, sums.shape[1])

    def _decoded(self, payload: Tensor, count: int) -> Tensor:
        # Pass a copy: it is aligned, so the user's code can view it as any type, and change it.
        values = self.decompress(payload.reshape(-1).clone().view(payload.shape), count)
        self._check("decompress", values, torch.float32, (len(payload), count))
        return values

    def _check(self, kernel: str, got: object, dtype: torch.dtype, shape: tuple[int, int]) -> None:
        found = (got.dtype, tuple(got.shape)) if isinstance(got, Tensor) else type(got).__name__
        if found != (dtype, shape):
            raise ValueError(
                f"{type(self).__name__}.{kernel} must return a tensor of {(dtype, shape)} here,"
                f" with a row for each chunk, but returned {found}."
            )
