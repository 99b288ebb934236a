"""Reads a spec from its text, `name[:value][,key=value...]`."""

import difflib
import re
from dataclasses import replace

from hvd_sparse.codecs.auto import Auto
from hvd_sparse.codecs.blocktopk import BlockTopK
from hvd_sparse.codecs.dgc import Dgc
from hvd_sparse.codecs.dither import Dither
from hvd_sparse.codecs.halves import Bf16, Fp16
from hvd_sparse.codecs.lowrank import LowRank
from hvd_sparse.codecs.none import Uncompressed
from hvd_sparse.codecs.quant import Quant
from hvd_sparse.codecs.randomk import RandomK
from hvd_sparse.codecs.sign import Sign
from hvd_sparse.codecs.spec import Spec
from hvd_sparse.codecs.topk import TopK

METHODS: dict[str, type[Spec]] = {
    codec.method: codec
    for codec in (
        Uncompressed,
        Fp16,
        Bf16,
        Quant,
        Sign,
        Dither,
        TopK,
        BlockTopK,
        RandomK,
        Dgc,
        LowRank,
        Auto,
    )
}
ADDED_METHODS: dict[str, type[Spec]] = {}  # the subclasses of `Codec`
# Names that stand for a whole spec. Options that follow the name override its own.
PRESETS: dict[str, str] = {
    "safe": "quant:4",
    "balanced": "sign",
    "extreme": "lowrank:32,bits=4,ratio=100",
}


def parse_spec(spec: str | Spec) -> Spec:
    """Parses a compression spec such as `"topk:0.01,bits=4"`.

    Case, quotes, spaces around the parts, and hyphens or underscores in a name do not matter. A
    number may be written as `0.01`, `1e-2`, `1%` or `1/100`. Any rank may call this function alone,
    since it does not communicate.

    Args:
        spec: Text of the form `name[:value][,key=value...]`. The name is a built-in method, a
            preset (`safe`, `balanced` or `extreme`), or the `method` of a `Codec` subclass.
            Options after a preset override its own. A `Spec` is returned as it is.

    Returns:
        An immutable `Spec`, which works wherever the text does.

    Raises:
        ValueError: If the spec is not valid. The message says why, and lists the valid forms.
    """
    if isinstance(spec, Spec):
        return spec
    forms = "; ".join([*(codec.form for codec in METHODS.values()), *ADDED_METHODS, *PRESETS])
    try:
        if not isinstance(spec, str):
            raise ValueError(f"it must be text, not {type(spec).__name__}")
        return _parse(spec)
    except ValueError as fault:
        raise ValueError(
            f"Bad compression spec {spec!r}: {str(fault).rstrip('.')}. Valid forms: {forms}."
            " A lossy method may be followed by ,key=value options, such as ,decay=0.9."
        ) from None


def _parse(typed: str) -> Spec:
    if odd := next((character for character in typed if not character.isascii()), None):
        raise ValueError(f"{odd!r} (U+{ord(odd):04X}) is not ASCII, so replace or remove it")
    text = re.sub(r"""[\\"'`]""", "", typed).strip().lower()  # A shell may leave quotes behind.
    if not text:
        raise ValueError("it is empty")
    if re.search(r"\d,\d", text):
        raise ValueError("a comma starts an option, so write numbers without one, as 0.01 or 1000")
    head, *options = (part.strip() for part in text.split(","))
    name, value = _split_head(head)
    if name == Auto.method:  # the value and all options describe the ceiling
        return Auto(_parse(",".join([value or "safe", *options])))
    if method := METHODS.get(name) or ADDED_METHODS.get(name):
        return method.from_text(value, _split_options(options))
    if value:
        raise ValueError(f"{name} takes no value")
    preset = _parse(PRESETS[name])
    return replace(preset, **preset.read_options(_split_options(options)))


def _split_head(head: str) -> tuple[str, str]:
    """Returns the method's name and value, which `:`, `=`, a space or nothing may separate."""
    if not re.match("[a-z]", head):
        raise ValueError("it must start with a method's name")
    names = sorted([*METHODS, *ADDED_METHODS, *PRESETS], key=len, reverse=True)
    for name in names:
        spelling = "[ _-]?".join(name.replace("_", ""))
        if parts := re.fullmatch(rf"{spelling}(?![_-]?[a-z])\s*[:=]?\s*(.*)", head, re.DOTALL):
            return name, parts[1]
    typed = re.split("[:=]", head)[0].strip()
    close = difflib.get_close_matches(typed, names, n=1, cutoff=0.5)
    hint = f" (the nearest is {close[0]})" if close else ""
    raise ValueError(f"there is no method {typed!r}{hint}")


def _split_options(options: list[str]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for option in filter(None, options):
        key, *value = re.split(r"\s*[=:]\s*|\s+", option, maxsplit=1)
        if key in texts:
            raise ValueError(f"{key} is given twice")
        texts[key] = "".join(value)
    return texts
