"""Triton code for the methods that send every value. Each encoder returns its encoding error."""

import triton
import triton.language as tl

from hvd_sparse.codecs.kernels.words import (
    as_float,
    as_word,
    load_codes,
    load_words,
    magnitude,
    positions,
    round_to_bfloat16,
    store_codes,
    store_words,
)

_SMALLEST_EXTREME = tl.constexpr((127 - 90) << 23)  # 2^-90, as a word
_LARGEST_SUM = tl.constexpr(254 << 23)  # 2^127
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding and subtracting it rounds to nearest even


@triton.jit
def _from_half(words: tl.tensor, method: tl.constexpr) -> tl.tensor:
    if method == "fp16":
        values = words.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = as_float(words << 16)
    return values


@triton.jit
def encode_half(
    sums: tl.tensor, payload: tl.tensor, count: tl.tensor, method: tl.constexpr
) -> tl.tensor:
    largest = 0x477FE000 if method == "fp16" else 0x7F7F0000
    signs = as_word(sums) ^ magnitude(sums)
    clamped = as_float(tl.minimum(magnitude(sums), largest) | signs)
    if method == "fp16":
        words = clamped.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
    else:
        words = round_to_bfloat16(clamped)
    store_words(payload + 2 * positions(), words, positions() < count, 2)
    return sums - _from_half(words, method)


@triton.jit
def decode_half(payload: tl.tensor, count: tl.tensor, method: tl.constexpr) -> tl.tensor:
    return _from_half(load_words(payload + 2 * positions(), positions() < count, 2), method)


@triton.jit
def encode_quant(
    sums: tl.tensor, payload: tl.tensor, count: tl.tensor, bits: tl.constexpr
) -> tl.tensor:
    zero_code: tl.constexpr = 1 << (bits - 1)
    low, high = tl.min(sums, 1), tl.max(sums, 1)
    extreme = tl.where(high >= -low, high, low)
    usable = magnitude(extreme) >= _SMALLEST_EXTREME
    scale = tl.where(usable, extreme * (-1.0 / zero_code), 0.0)
    inverse = tl.div_rn(tl.where(usable, 1.0, 0.0), tl.where(usable, scale, 1.0))
    levels = tl.minimum((sums * inverse[:, None] + _ROUNDER) - _ROUNDER, zero_code - 1.0)
    blocks = tl.arange(0, 32)
    store_words(payload + 4 * blocks, as_word(scale), 128 * blocks < count, 4)
    store_codes(payload + 4 * ((count + 127) >> 7), levels.to(tl.int32) + zero_code, count, bits)
    return sums - levels * scale[:, None]


@triton.jit
def decode_quant(payload: tl.tensor, count: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    blocks = tl.arange(0, 32)
    scale = as_float(load_words(payload + 4 * blocks, 128 * blocks < count, 4))
    levels = load_codes(payload + 4 * ((count + 127) >> 7), positions(), count, bits)
    levels -= 1 << (bits - 1)
    return levels.to(tl.float32) * scale[:, None]


@triton.jit
def _sign_value(
    words: tl.tensor, places: tl.tensor, bit: tl.tensor, neighbour: tl.tensor
) -> tl.tensor:
    """Decodes values from their own bit, the other bit of their pair, and their block's scale."""
    is_whole = words < 0x8000
    is_sent = is_whole | ((((places ^ words) & 1) == 0) & (neighbour != 0))
    scales = tl.where(is_whole, words, words & 0x7FFE)
    return as_float(tl.where(is_sent, (scales << 16) ^ (bit << 31), 0))


@triton.jit
def _mean_words(sums: tl.tensor, counts: tl.tensor) -> tl.tensor:
    inverses = tl.div_rn(tl.full((32,), 1.0, tl.float32), tl.maximum(counts, 1).to(tl.float32))
    return round_to_bfloat16(as_float(tl.minimum(as_word(sums), _LARGEST_SUM)) * inverses)


@triton.jit
def encode_sign(sums: tl.tensor, payload: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Writes the payload of `sign`, and returns the encoding error.

    All sums over the tile come before the blocks choose between whole and halved. If a sum came
    after that choice, Triton would lay the tile out like the blocks' sums: 2,048 values a thread.
    """
    halves = as_float(magnitude(sums))
    for level in tl.static_range(6):  # a sum of two has only one order
        halves = tl.sum(tl.reshape(halves, (32, 2, 64 >> level)), 1)
    even_sums, odd_sums = tl.split(halves)
    negative = (as_word(sums) >> 31) & 1
    nonzero = (magnitude(sums) != 0).to(tl.int32)
    # Both pack two bytes into a word. `counts` has the number of even non-zeros below that of the
    # odd ones, and `flags` has the sign bits below the non-zero bits.
    counts = tl.sum(nonzero << (8 * (positions() & 1)), 1)
    flags = tl.where(positions() < count, (negative | (nonzero << 8)) << (positions() & 7), 0)
    flags = tl.sum(tl.reshape(flags, (32, 16, 8)), 2)

    blocks = tl.arange(0, 32)
    lengths = tl.minimum(count - 128 * blocks, 128)
    words = _mean_words(even_sums + odd_sums, lengths)
    is_halved = (words != 0) & ((counts & 0xFF) + (counts >> 8) < lengths)
    odd = (as_word(odd_sums) > as_word(even_sums)).to(tl.int32)
    means = _mean_words(tl.where(odd != 0, odd_sums, even_sums), (counts >> (8 * odd)) & 0xFF)
    words = tl.where(is_halved, (means & 0x7FFE) | 0x8000 | odd, words)
    store_words(payload + 2 * blocks, words, 128 * blocks < count, 2)

    # A value that is sent also sets the other bit of its pair.
    parity = words[:, None] & 1
    sent = (flags >> (8 + parity)) & 0x55
    halved = (flags & (sent << parity)) | (sent << (1 - parity))
    packed = tl.where(words[:, None] < 0x8000, flags, halved).to(tl.uint8)
    places = 16 * blocks[:, None] + tl.arange(0, 16)[None, :]
    tl.store(payload + 2 * ((count + 127) >> 7) + places, packed, 8 * places < count)
    return sums - _sign_value(words[:, None], positions(), negative, nonzero)


@triton.jit
def _sign_with(
    words: tl.tensor, payload: tl.tensor, places: tl.tensor, count: tl.tensor
) -> tl.tensor:
    pairs = load_codes(payload + 2 * ((count + 127) >> 7), places >> 1, (count + 1) >> 1, 2)
    odd = places & 1
    return _sign_value(words, places, (pairs >> odd) & 1, (pairs >> (1 - odd)) & 1)


@triton.jit
def decode_sign(payload: tl.tensor, count: tl.tensor) -> tl.tensor:
    blocks = tl.arange(0, 32)
    words = load_words(payload + 2 * blocks, 128 * blocks < count, 2)
    return _sign_with(words[:, None], payload, positions(), count)


@triton.jit
def quant_at(
    payload: tl.tensor, places: tl.tensor, count: tl.tensor, bits: tl.constexpr
) -> tl.tensor:
    """Decodes `quant` at any places. It loads a scale per place, and `decode_quant` per block."""
    scales = as_float(load_words(payload + 4 * (places >> 7), places < count, 4))
    levels = load_codes(payload + 4 * ((count + 127) >> 7), places, count, bits)
    return (levels - (1 << (bits - 1))).to(tl.float32) * scales


@triton.jit
def sign_at(payload: tl.tensor, places: tl.tensor, count: tl.tensor) -> tl.tensor:
    words = load_words(payload + 2 * (places >> 7), places < count, 2)
    return _sign_with(words, payload, places, count)
