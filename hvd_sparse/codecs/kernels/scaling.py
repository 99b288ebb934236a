"""Multiplies residuals by factors that only the device knows, and that are nearly always 1.

A row of `table` holds a residual's address, its length, and the index of its factor. Each residual
has `parts` programs, which end at once if its factor is 1.
"""

import triton
import triton.language as tl

_BLOCK = tl.constexpr(4096)


@triton.jit
def scale(table: tl.tensor, factors: tl.tensor, parts: tl.constexpr) -> None:
    row = table + 3 * (tl.program_id(0) // parts)
    factor = tl.load(factors + tl.load(row + 2))
    values, length = tl.load(row).to(tl.pointer_type(tl.float32)), tl.load(row + 1)
    start = (tl.program_id(0) % parts).to(tl.int64) * _BLOCK
    while (factor != 1.0) & (start < length):
        places = start + tl.arange(0, _BLOCK)
        inside = places < length
        tl.store(values + places, tl.load(values + places, inside, other=0.0) * factor, inside)
        start += parts * _BLOCK
