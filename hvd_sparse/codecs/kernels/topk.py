"""Triton code for `topk`. Encoding and decoding use binary searches, and no sort or atomics."""

import triton
import triton.language as tl

from hvd_sparse.codecs.kernels.dense import (
    encode_half,
    encode_quant,
    encode_sign,
    quant_at,
    sign_at,
)
from hvd_sparse.codecs.kernels.words import (
    as_float,
    as_word,
    load_words,
    magnitude,
    positions,
    store_words,
)


@triton.jit
def _value_bytes(keep: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    blocks = (keep + 127) >> 7
    if bits <= 2:
        size = bits * (2 * blocks + ((keep + 7) >> 3))
    elif bits <= 8:
        size = 4 * blocks + ((keep * bits + 7) >> 3)
    else:
        size = keep * (bits // 8)
    return size


@triton.jit
def _encode_values(
    values: tl.tensor, payload: tl.tensor, keep: tl.tensor, bits: tl.constexpr
) -> tl.tensor:
    """Encodes the chosen values as a chunk of their own, and returns the encoding error."""
    if bits <= 2:
        values = encode_sign(values, payload, keep)
        if bits == 2:
            values = tl.where(positions() < keep, values, 0.0)
            values = encode_sign(values, payload + _value_bytes(keep, 1), keep)
    elif bits <= 8:
        values = encode_quant(values, payload, keep, bits)
    else:
        values = encode_half(values, payload, keep, "bf16")
    return values


@triton.jit
def encode_topk(
    sums: tl.tensor,
    payload: tl.tensor,
    scratch: tl.tensor,
    room: tl.tensor,
    count: tl.tensor,
    keep: tl.tensor,
    bits: tl.constexpr,
) -> tl.tensor:
    """Writes the payload of `topk`, and returns the encoding error.

    The chosen values are packed together in `scratch`, which has room for `room` values. That is
    `count`, or 0 if `scratch` must stay untouched, in which case all `sums` are 0.
    """
    values = tl.reshape(sums, (4096,))
    index = tl.arange(0, 4096)
    sizes = tl.where(index < count, magnitude(values), -1)
    # The threshold grows bit by bit for as long as `keep` values reach it.
    threshold = keep * 0
    bit = keep * 0 + (1 << 30)
    reaching = count
    while (bit > 0) & (reaching != keep):
        higher = tl.sum((sizes >= (threshold | bit)).to(tl.int32))
        threshold = tl.where(higher >= keep, threshold | bit, threshold)
        reaching = tl.where(higher >= keep, higher, reaching)
        bit = bit >> 1
    chosen = sizes >= threshold
    if reaching != keep:
        ties = (sizes == threshold).to(tl.int32)
        places_left = keep - (reaching - tl.sum(ties))
        chosen = chosen & (ties * tl.cumsum(ties, 0) <= places_left)

    slots = tl.cumsum(chosen.to(tl.int32), 0) - 1
    if bits == 32:
        store_words(payload + 4 * slots, as_word(values), chosen, 4)
        values = tl.where(chosen, 0.0, values)
    else:
        moved, filled = chosen & (room > 0), positions() < tl.minimum(keep, room)
        tl.debug_barrier()
        tl.store(scratch + slots, values, moved)
        tl.debug_barrier()
        together = tl.load(scratch + positions(), filled, other=0.0)
        errors = _encode_values(together, payload, keep, bits)
        tl.debug_barrier()
        tl.store(scratch + positions(), errors, filled)
        tl.debug_barrier()
        values = tl.where(chosen, tl.load(scratch + slots, moved, other=0.0), values)
        tl.debug_barrier()
    indices = payload + _value_bytes(keep, bits)
    store_words(indices + slots, index, chosen, 1)
    # An index's high bits number its row of 256 values. For the index in a given slot, that is the
    # count of rows whose chosen values all lie in earlier slots.
    ends = tl.cumsum(tl.sum(tl.reshape(chosen.to(tl.int32), (16, 256)), 1), 0)[None, :]
    first = keep * 0
    while 2 * first < keep:
        pairs = first + tl.arange(0, 128)
        even = tl.sum((ends <= 2 * pairs[:, None]).to(tl.int32), 1)
        odd = tl.sum((ends <= 2 * pairs[:, None] + 1).to(tl.int32), 1)
        packed = even | tl.where(2 * pairs + 1 < keep, odd << 4, 0)
        store_words(indices + keep + pairs, packed, 2 * pairs < keep, 1)
        first += 128
    return tl.reshape(values, (32, 128))


@triton.jit
def _index_at(indices: tl.tensor, slots: tl.tensor, keep: tl.tensor) -> tl.tensor:
    low = tl.load(indices + slots).to(tl.int32)
    high = tl.load(indices + keep + (slots >> 1)).to(tl.int32) >> ((slots & 1) * 4)
    return ((high & 0xF) << 8) | low


@triton.jit
def add_topk(sums: tl.tensor, payload: tl.tensor, keep: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Returns `sums` plus a `topk` payload. Each position bisects the ascending indices."""
    indices = payload + _value_bytes(keep, bits)
    slots = positions() * 0
    width = keep
    while width > 1:
        half = width >> 1
        slots = tl.where(_index_at(indices, slots + half, keep) <= positions(), slots + half, slots)
        width -= half
    found = _index_at(indices, slots, keep) == positions()
    slots = tl.where(found, slots, keep)  # the loads below mask out slot `keep`
    if bits <= 2:
        added = sums + sign_at(payload, slots, keep)
        if bits == 2:
            added += sign_at(payload + _value_bytes(keep, 1), slots, keep)
    elif bits <= 8:
        added = sums + quant_at(payload, slots, keep, bits)
    else:
        words = load_words(payload + (bits // 8) * slots, found, bits // 8)
        added = sums + as_float(words << (32 - bits))
    return tl.where(found, added, sums)
