"""Types for argparse that several commands use."""

import argparse
import math

import hvd_sparse


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, not {text!r}")
    return float(text)


def spec(text: str) -> str:
    """Return the canonical text of a compression spec."""
    try:
        return str(hvd_sparse.parse_spec(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
