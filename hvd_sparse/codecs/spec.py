"""Defines `Spec`, a compression method with its settings, and reads and prints those settings."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, get_args, get_type_hints

from hvd_sparse.codecs.numbers import parse_number, parse_whole_number

_GENERAL_OPTIONS = ("decay", "nesterov", "rescale")


@dataclass(frozen=True)
class Spec:
    """A compression method with its settings, as `parse_spec` returns it.

    A spec is immutable, and works wherever the text of a spec does. `str(spec)` is its canonical
    text. Each method is a subclass, whose first positional field is the value after the colon.
    Every other field is an option `key=value`. Each field is read as its annotation says: `int`,
    `float`, `bool` or `str`. To add a method, subclass `Codec`.

    Args:
        decay: The factor, from 0 to 1, by which the residual is multiplied in each step. None
            means 1, or the value that the method's recipe sets for the optimizer.
        nesterov: The factor of a Nesterov momentum that each rank applies before it compresses.
            It is at least 0 and below 1, and 0 turns it off.
        rescale: With `"lr"`, the residual is multiplied by the old learning rate over the new one
            whenever the learning rate changes. An allreduce without an optimizer cannot use it.

    Raises:
        ValueError: If a setting is out of range, or is given to a method that has no residual.
    """

    method: ClassVar[str]
    form: ClassVar[str]  # how error messages list the method among the valid forms
    value_label: ClassVar[str] = "the value"  # what error messages call the value after the colon
    lossless: ClassVar[bool] = False

    decay: float | None = field(default=None, kw_only=True)
    nesterov: float = field(default=0.0, kw_only=True)
    rescale: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.lossless and (self.decay is not None or self.nesterov or self.rescale):
            raise ValueError(f"{self.method} leaves no residual, so it takes no options")
        if self.decay is not None and not 0 <= self.decay <= 1:
            raise ValueError(f"decay must lie between 0 and 1, not {self.decay:g}")
        check_momentum(self.nesterov, "nesterov")
        if self.rescale not in (None, "lr"):
            raise ValueError(f"rescale takes only lr, not {self.rescale!r}")

    def __str__(self) -> str:
        defaults = {setting.name: setting.default for setting in fields(self)}
        value = self._value_field()
        head = self.method if value is None else f"{self.method}:{getattr(self, value)}"
        changed = (key for key in self.option_names() if getattr(self, key) != defaults[key])
        return ",".join([head, *(f"{key}={getattr(self, key)}" for key in changed)])

    @property
    def needs_feedback(self) -> bool:
        """Whether training suffers when the residual is lost."""
        return not self.lossless

    @property
    def byte_share(self) -> float:
        """The approximate bytes sent for a large matrix, as a fraction of its float32 size."""
        raise NotImplementedError

    def at_step(self, step: int) -> "Spec":
        """Returns the spec in effect after `step` compressed steps, which is one of only a few."""
        return self

    @classmethod
    def option_names(cls) -> list[str]:
        taken = (cls._value_field(), *_GENERAL_OPTIONS)
        own = [setting.name for setting in fields(cls) if setting.name not in taken]
        return [*own, *_GENERAL_OPTIONS]

    @classmethod
    def read_options(cls, options: Mapping[str, str]) -> dict[str, Any]:
        """Converts each option's text to its field's type. Raises `ValueError` for a bad option."""
        names = cls.option_names()
        for key in options:
            if key not in names:
                hint = "" if cls.lossless else f" ({cls.method} has {', '.join(names)})"
                raise ValueError(f"there is no option {key!r}{hint}")
        return {key: cls._read(key, text, key) for key, text in options.items()}

    @classmethod
    def from_text(cls, value: str, options: Mapping[str, str]) -> "Spec":
        """Builds the spec from what follows the colon, which may be nothing, and its options."""
        settings = cls.read_options(options)
        name = cls._value_field()
        if value and name is None:
            raise ValueError(f"{cls.method} takes no value")
        if value and name is not None:
            settings[name] = cls._read(name, value, cls.value_label)
        for setting in fields(cls):
            if setting.name not in settings and setting.default is MISSING:
                label = cls.value_label if setting.name == name else setting.name
                raise ValueError(f"{label} is missing")
        return cls(**settings)

    @classmethod
    def _value_field(cls) -> str | None:
        return next((setting.name for setting in fields(cls) if not setting.kw_only), None)

    @classmethod
    def _read(cls, name: str, text: str, label: str) -> int | float | str:
        annotation = get_type_hints(cls)[name]
        types = get_args(annotation) or (annotation,)
        if float in types:
            return parse_number(text, label)
        if int in types:
            return parse_whole_number(text, label)
        if bool in types:
            if text not in ("true", "false"):
                raise ValueError(f"{label} must be true or false, not {text!r}")
            return text == "true"
        if not text:
            raise ValueError(f"{label} is missing")
        return text


def check_momentum(momentum: float, label: str) -> None:
    if not 0 <= momentum < 1:
        raise ValueError(f"{label} must be at least 0 and below 1, not {momentum:g}")
