"""A Triton kernel that does `eliminate` of basis.py in one launch, instead of three per pivot."""

import triton
import triton.language as tl


@triton.jit
def _pick(values: tl.tensor, is_wanted: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(is_wanted, values, 0.0), axis)


@triton.jit(do_not_specialize=["systems", "size"])
def eliminate(systems: tl.tensor, size: tl.tensor, most: tl.constexpr) -> None:
    """Eliminates one system per program. Each has `size` <= `most` rows and `2 * size` columns."""
    rows, columns = tl.arange(0, most), tl.arange(0, 2 * most)
    inside = (rows[:, None] < size) & (columns[None, :] < 2 * size)
    places = systems + (tl.program_id(0) * size + rows[:, None]) * 2 * size + columns[None, :]
    values = tl.load(places, inside, other=0.0)
    pivot = size * 0
    while pivot < size - 1:
        row = _pick(values, rows[:, None] == pivot, 0)
        factors = _pick(values, columns[None, :] == pivot, 1) / _pick(row, columns == pivot, 0)
        values = tl.where(rows[:, None] > pivot, values - factors[:, None] * row[None, :], values)
        pivot += 1
    tl.store(places, values, inside)
