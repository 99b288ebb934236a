"""The Triton kernel for all phases, which sums a chunk in registers and writes it in one pass.

    encode   residual + a tensor       -> a payload, and the new residual
    recode   residual + some payloads  -> the same
    decode   some payloads, in order   -> a tensor

`addresses` holds the address of each segment's tensor. `table` has a row for each chunk:

    0  its segment                     5  its offset in the source
    1  its start in that segment       6  the distance to its next copy in the source
    2  its length                      7  its offset in the target
    3  how many values `topk` keeps    8  whether it is a "rider"
    4  its start in the residual

A rider shares a launch with chunks of another method. It is coded as the `rider_` arguments say,
and its residual does not decay.
"""

import triton
import triton.language as tl

from hvd_sparse.codecs.kernels.dense import (
    decode_half,
    decode_quant,
    decode_sign,
    encode_half,
    encode_quant,
    encode_sign,
)
from hvd_sparse.codecs.kernels.headers import check_and_stamp
from hvd_sparse.codecs.kernels.topk import add_topk, encode_topk
from hvd_sparse.codecs.kernels.words import (
    as_float,
    as_word,
    load_words,
    magnitude,
    positions,
    round_to_bfloat16,
    store_words,
)


@triton.jit
def _load_tensor(
    address: tl.tensor, offsets: tl.tensor, inside: tl.tensor, form: tl.constexpr
) -> tl.tensor:
    if form == "bfloat16":
        words = tl.load(address.to(tl.pointer_type(tl.uint16)) + offsets, inside, other=0)
        values = as_float(words.to(tl.int32) << 16)
    elif form == "float16":
        values = tl.load(address.to(tl.pointer_type(tl.float16)) + offsets, inside, other=0.0)
    elif form == "float64":
        values = tl.load(address.to(tl.pointer_type(tl.float64)) + offsets, inside, other=0.0)
    else:
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + offsets, inside, other=0.0)
    return values.to(tl.float32)


@triton.jit
def _store_tensor(
    address: tl.tensor, offsets: tl.tensor, inside: tl.tensor, sums: tl.tensor, form: tl.constexpr
) -> tl.tensor:
    """Stores `sums` in a tensor of type `form`, and returns them as rounded to that type."""
    if form == "bfloat16":
        words = round_to_bfloat16(sums)
        tl.store(address.to(tl.pointer_type(tl.uint16)) + offsets, words.to(tl.uint16), inside)
        sums = as_float(words << 16)
    elif form == "float16":
        tl.store(address.to(tl.pointer_type(tl.float16)) + offsets, sums.to(tl.float16), inside)
        sums = sums.to(tl.float16).to(tl.float32)
    elif form == "float64":
        tl.store(address.to(tl.pointer_type(tl.float64)) + offsets, sums.to(tl.float64), inside)
    else:
        tl.store(address.to(tl.pointer_type(tl.float32)) + offsets, sums, inside)
    return sums


@triton.jit
def _add_payload(
    sums: tl.tensor,
    payload: tl.tensor,
    count: tl.tensor,
    keep: tl.tensor,
    method: tl.constexpr,
    bits: tl.constexpr,
) -> tl.tensor:
    if method == "topk":
        sums = add_topk(sums, payload, keep, bits)
    elif method == "quant":
        sums += decode_quant(payload, count, bits)
    elif method == "sign":
        sums += decode_sign(payload, count)
    elif method == "none":
        sums += as_float(load_words(payload + 4 * positions(), positions() < count, 4))
    elif method == "dense":  # float32 too, but aligned
        sums += _load_tensor(payload.to(tl.int64), positions(), positions() < count, "float32")
    else:
        sums += decode_half(payload, count, method)
    return tl.where(positions() < count, sums, 0.0)


@triton.jit
def _encode(
    sums: tl.tensor,
    payload: tl.tensor,
    residual: tl.tensor,
    room: tl.tensor,
    count: tl.tensor,
    keep: tl.tensor,
    method: tl.constexpr,
    bits: tl.constexpr,
) -> tl.tensor:
    if method == "topk":
        sums = encode_topk(sums, payload, residual, room, count, keep, bits)
    elif method == "quant":
        sums = encode_quant(sums, payload, count, bits)
    elif method == "sign":
        sums = encode_sign(sums, payload, count)
    elif method == "none":
        store_words(payload + 4 * positions(), as_word(sums), positions() < count, 4)
    elif method == "dense":
        _store_tensor(payload.to(tl.int64), positions(), positions() < count, sums, "float32")
    else:
        sums = encode_half(sums, payload, count, method)
    return sums


@triton.jit
def _has_overflowed(sums: tl.tensor) -> tl.tensor:
    return tl.max(magnitude(sums)) >= 0x7F800000


@triton.jit
def _sum_chunk(
    row: tl.tensor,
    addresses: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    residuals: tl.tensor,
    copies: tl.tensor,
    decay: tl.tensor,
    scale: tl.tensor,
    dtype: tl.constexpr,
    reads: tl.constexpr,
    writes: tl.constexpr,
    bits: tl.constexpr,
) -> tl.tensor:
    """Sums and writes the chunk that `row` describes. Returns whether it holds inf or NaN."""
    has_residual: tl.constexpr = (writes != "tensor") & (writes != "none") & (writes != "dense")
    count = tl.load(row + 2).to(tl.int32)
    keep = tl.load(row + 3).to(tl.int32)
    inside = positions() < count
    residual = residuals + tl.load(row + 4)
    if (reads == "tensor") | (writes == "tensor"):
        tensor = tl.load(addresses + tl.load(row))
        offsets = tl.load(row + 1) + positions()

    if has_residual:
        sums = tl.load(residual + positions(), inside, other=0.0) * decay
    else:
        sums = tl.zeros((32, 128), tl.float32)

    if reads == "tensor":
        sums += _load_tensor(tensor, offsets, inside, dtype)
    else:
        first, stride = source + tl.load(row + 5), tl.load(row + 6)
        copy = count * 0
        while copy < copies:
            sums = _add_payload(sums, first + copy * stride, count, keep, reads, bits)
            copy += 1

    if writes == "tensor":
        overflows = _has_overflowed(_store_tensor(tensor, offsets, inside, sums * scale, dtype))
    else:
        overflows = _has_overflowed(sums)
        # A lossy chunk with inf or NaN travels as zeros, and stays whole in the residual.
        room = tl.where(overflows, 0, count)
        if has_residual:
            if overflows:
                tl.store(residual + positions(), sums, inside)
            sums = tl.where(overflows, 0.0, sums)
        sums = _encode(sums, target + tl.load(row + 7), residual, room, count, keep, writes, bits)
        if has_residual:
            tl.store(residual + positions(), sums, positions() < room)
    return overflows


# No run-time argument is specialized, so a trial compiles the very kernel that later launches use.
@triton.jit(do_not_specialize=list(range(15)))
def sum_chunks(
    table: tl.tensor,
    addresses: tl.tensor,
    headers: tl.tensor,
    finished: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    residuals: tl.tensor,
    status: tl.tensor,
    seen: tl.tensor,
    received: tl.tensor,
    sent: tl.tensor,
    copies: tl.tensor,
    step: tl.tensor,
    decay: tl.tensor,
    scale: tl.tensor,
    dtype: tl.constexpr,
    reads: tl.constexpr,
    writes: tl.constexpr,
    bits: tl.constexpr,
    rider_reads: tl.constexpr,
    rider_writes: tl.constexpr,
    rider_bits: tl.constexpr,
) -> None:
    """Runs one program for each row of `table`. The last to finish handles the headers."""
    row = table + 9 * tl.program_id(0).to(tl.int64)
    if tl.load(row + 8) != 0:
        overflows = _sum_chunk(
            row, addresses, source, target, residuals, copies, 1.0, scale,
            dtype, rider_reads, rider_writes, rider_bits,
        )  # fmt: skip
    else:
        overflows = _sum_chunk(
            row, addresses, source, target, residuals, copies, decay, scale,
            dtype, reads, writes, bits,
        )  # fmt: skip

    # A header's flags cover all chunks. One atomic word counts the finished programs in its low
    # half and their overflows in its high half, so the last program knows both without a fence. An
    # integer sum does not depend on the order of the programs.
    own = 1 + (overflows.to(tl.int64) << 32)
    total = tl.atomic_add(finished, own, sem="relaxed") + own
    if total.to(tl.int32) == tl.num_programs(0):
        tl.store(finished, 0)
        check_and_stamp(
            source, target, headers, seen, status, received, sent, step, (total >> 32) != 0
        )
