"""Triton helpers that access unaligned numbers in payloads, and round alike on every back end.

A chunk is a tile of 32 blocks by 128 values. Past the chunk's length, the values are zero. A "word"
is an int32 that holds a number's bits.
"""

import triton
import triton.language as tl


@triton.jit
def positions() -> tl.tensor:
    return tl.arange(0, 32)[:, None] * 128 + tl.arange(0, 128)[None, :]


@triton.jit
def as_word(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def as_float(words: tl.tensor) -> tl.tensor:
    return words.to(tl.float32, bitcast=True)


@triton.jit
def magnitude(values: tl.tensor) -> tl.tensor:
    """Returns magnitudes as words, which sort like the floats. `abs` may flush subnormals."""
    return as_word(values) & 0x7FFFFFFF


@triton.jit
def round_to_bfloat16(values: tl.tensor) -> tl.tensor:
    """Rounds to nearest even, as a 16-bit word. A cast would truncate in Triton's interpreter."""
    words = as_word(values)
    rounded = (words + 0x7FFF + ((words >> 16) & 1)) >> 16
    return tl.where(magnitude(values) > 0x7F800000, 0x7FC0, rounded & 0xFFFF)


@triton.jit
def load_words(places: tl.tensor, mask: tl.tensor, size: tl.constexpr) -> tl.tensor:
    words = tl.load(places, mask, other=0).to(tl.int32)
    for byte in tl.static_range(1, size):
        words |= tl.load(places + byte, mask, other=0).to(tl.int32) << (8 * byte)
    return words


@triton.jit
def store_words(places: tl.tensor, words: tl.tensor, mask: tl.tensor, size: tl.constexpr) -> None:
    for byte in tl.static_range(size):
        tl.store(places + byte, ((words >> (8 * byte)) & 0xFF).to(tl.uint8), mask)


@triton.jit
def load_codes(
    payload: tl.tensor, places: tl.tensor, count: tl.tensor, bits: tl.constexpr
) -> tl.tensor:
    first_bits = places * bits
    packed = tl.load(payload + (first_bits >> 3), places < count, other=0).to(tl.int32)
    return (packed >> (first_bits & 7)) & ((1 << bits) - 1)


@triton.jit
def store_codes(payload: tl.tensor, codes: tl.tensor, count: tl.tensor, bits: tl.constexpr) -> None:
    shifted = tl.where(positions() < count, codes << ((positions() * bits) & 7), 0)
    packed = tl.sum(tl.reshape(shifted, (512 * bits, 8 // bits)), 1)
    places = tl.arange(0, 512 * bits)
    tl.store(payload + places, packed.to(tl.uint8), places * 8 < count * bits)
