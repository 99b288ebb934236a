"""Reads the `compression` argument: a spec, specs by glob, or a Horovod compressor."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from hvd_sparse.codecs import Spec, parse_spec
from hvd_sparse.environment import read_variable

DEFAULT_SPEC = "quant:4"
SPEC_VARIABLE = "HVD_SPARSE_COMPRESSION"


def matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


@dataclass(frozen=True)
class Rules:
    """Which method each tensor gets. The first glob that matches its name decides."""

    specs_by_glob: tuple[tuple[str, Spec], ...] = ()
    compressor: Any = None  # or a Horovod compressor, which wraps each tensor's plain allreduce
    typed: str = field(default="", compare=False)  # the script's own words, such as a preset

    @property
    def label(self) -> str:
        return self.typed or str(self)

    def glob_for(self, name: str) -> str | None:
        return next((glob for glob, _ in self.specs_by_glob if matches(name, glob)), None)

    def spec_for(self, name: str) -> Spec | None:
        return next((spec for glob, spec in self.specs_by_glob if matches(name, glob)), None)

    def __str__(self) -> str:
        if self.compressor is not None:
            return str(getattr(self.compressor, "__name__", type(self.compressor).__name__))
        if len(self.specs_by_glob) == 1:
            return str(self.specs_by_glob[0][1])
        return str({glob: str(spec) for glob, spec in self.specs_by_glob})


def read_rules(compression: Any, names: Sequence[str]) -> Rules:
    if isinstance(compression, Mapping):
        return _read_globs(compression, names)
    verbs = (getattr(compression, verb, None) for verb in ("compress", "decompress"))
    # A user's Codec has the same two methods as one of Horovod's compressors.
    kind = compression if isinstance(compression, type) else type(compression)
    if all(map(callable, verbs)) and not issubclass(kind, Spec):
        return Rules(compressor=compression)
    if compression is None:
        return Rules((("*", _default_spec()),), typed=read_variable(SPEC_VARIABLE))
    return Rules((("*", parse_spec(compression)),), typed=str(compression).strip())


def parse_specs(specs_by_glob: Mapping[Any, Any]) -> dict[str, Spec]:
    parsed = {}
    for glob, spec in specs_by_glob.items():
        if not isinstance(glob, str):
            raise ValueError(
                "The keys of compression are globs of parameter names, as in"
                f' {{"head.*": "quant:8", "*": "topk:0.01"}}, not {type(glob).__name__}.'
            )
        try:
            parsed[glob] = parse_spec(spec)
        except ValueError as error:
            raise ValueError(f"compression[{glob!r}]: {error}") from None
    return parsed


def warn_of_idle_glob(option: str, names: Sequence[str], stacklevel: int) -> None:
    warnings.warn(
        f"{option} matches no parameter. Globs match whole names, such as"
        f" {names[0] if names else 'fc.weight'!r}, which come from named_parameters.",
        stacklevel=stacklevel + 1,
    )


def _read_globs(specs_by_glob: Mapping[Any, Any], names: Sequence[str]) -> Rules:
    parsed = parse_specs(specs_by_glob)
    if "*" not in parsed:
        parsed["*"] = _default_spec()
    typed = {glob: str(spec) for glob, spec in specs_by_glob.items()}
    rules = Rules(tuple(parsed.items()), typed=str(typed))
    deciding = {"*", *map(rules.glob_for, names)}
    for glob in parsed:
        if glob in deciding:
            continue
        if name := next((name for name in names if matches(name, glob)), None):
            warnings.warn(
                f"compression[{glob!r}] has no effect: the first match wins, and"
                f" {rules.glob_for(name)!r} comes before it. Put the narrower glob first.",
                stacklevel=5,
            )
        else:
            warn_of_idle_glob(f"compression[{glob!r}]", names, stacklevel=5)
    return rules


def _default_spec() -> Spec:
    try:
        return parse_spec(read_variable(SPEC_VARIABLE) or DEFAULT_SPEC)
    except ValueError as error:
        raise ValueError(f"{SPEC_VARIABLE}: {error}") from None
