"""Triton code with which a launch's last program checks and writes the messages' headers.

allreduce/wire.py defines the header. A row of `headers` holds a message's offset, and then the four
words of its header, without the flags and the step. The rows of the source's messages come before
those of the target's.
"""

import triton
import triton.language as tl

from hvd_sparse.codecs.kernels.words import load_words, store_words

_NON_FINITE = tl.constexpr(1 << 24)
_REJECTED = tl.constexpr(2 << 24)
_MUST_MATCH = tl.constexpr((2 << 24) | 0xFFFFFF)
_AT_ONCE = tl.constexpr(64)


@triton.jit
def _expected(
    headers: tl.tensor, first: tl.tensor, count: tl.tensor, step: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the offset, value and mask of each header word, for `_AT_ONCE` messages."""
    messages, word = first + tl.arange(0, _AT_ONCE)[:, None], tl.arange(0, 4)[None, :]
    exists = (messages < count) & (word < 4)
    starts = tl.load(headers + 5 * messages, messages < count, other=0)
    words = tl.load(headers + 5 * messages + 1 + word, exists, other=0).to(tl.int32)
    return starts + 4 * word, tl.where(word == 1, step, words), exists


@triton.jit
def check_and_stamp(
    source: tl.tensor,
    target: tl.tensor,
    headers: tl.tensor,
    seen: tl.tensor,
    status: tl.tensor,
    received: tl.tensor,
    sent: tl.tensor,
    step: tl.tensor,
    has_overflowed: tl.tensor,
) -> None:
    """Checks the `received` headers of the source, and writes the `sent` headers of the target.

    It copies the source's headers to `seen`, and records an overflow or a rejection in `status`.
    """
    overflow = tl.load(status) | has_overflowed.to(tl.int32)
    rejected = tl.load(status + 1)
    word = tl.arange(0, 4)[None, :]
    first = received * 0
    while first < received:
        offsets, words, exists = _expected(headers, first, received, step)
        found = load_words(source + offsets, exists, 4)
        tl.store(seen + 4 * (first + tl.arange(0, _AT_ONCE)[:, None]) + word, found, exists)
        differences = tl.where(exists, found ^ words, 0)
        overflow |= tl.max(((word == 0) & ((differences & _NON_FINITE) != 0)).to(tl.int32))
        differences = tl.where(word == 0, differences & _MUST_MATCH, differences)
        rejected |= tl.max((differences != 0).to(tl.int32))
        first += _AT_ONCE

    # Wait until all threads have read the status and the source, which may also be the target.
    tl.debug_barrier()
    tl.store(status, overflow)
    tl.store(status + 1, rejected)
    flags = tl.where(word == 0, overflow * _NON_FINITE + rejected * _REJECTED, 0)
    first = sent * 0
    while first < sent:
        offsets, words, exists = _expected(headers + 5 * received, first, sent, step)
        store_words(target + offsets, words | flags, exists, 4)
        first += _AT_ONCE
