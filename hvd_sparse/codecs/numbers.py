"""Parses numbers in the forms that people type in a spec."""

import re

_NUMBER = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(%?)", re.ASCII)
_FRACTION = re.compile(r"(\d{1,12})\s*/\s*([1-9]\d{0,11})", re.ASCII)
_UNIT = re.compile(r"(?<=\d)[ -]?(?:bit|step)s?$")


def parse_number(text: str, what: str) -> float:
    """Reads `0.01`, `1e-2`, `1%` or `1/100`."""
    if fraction := _FRACTION.fullmatch(text):
        return int(fraction[1]) / int(fraction[2])
    if number := _NUMBER.fullmatch(text):
        # Rounding to twelve digits makes 0.7% equal to 0.007.
        return float(f"{float(number[1]) / 100:.12g}") if number[2] else float(number[1])
    raise ValueError(f"{what} must be a number, not {text!r}" if text else f"{what} is missing")


def parse_whole_number(text: str, what: str) -> int:
    """Reads `4`, `4.0`, `4 bits` or `1e3 steps`."""
    number = parse_number(_UNIT.sub("", text), what)
    if not number.is_integer():
        raise ValueError(f"{what} must be a whole number, not {text}")
    return int(number)
