"""Checks that all ranks are present, and are doing the same thing.

A status allreduce is one small allreduce, which is safe even while a rank has joined. `agree` then
compares the "terms", the settings that must be alike on all ranks. The bare op, a compressed
allreduce with no optimizer, cannot wait for that. So its ranks send their terms ahead of a
reduction, as "introductions"; csrc/op/preflight.cc does so in C++. All data is JSON, never a
pickle.

The names and formats of the first status allreduce and agreement never change, so that two
different releases get far enough to report each other's version.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hvd_sparse import _native
from hvd_sparse.errors import DisagreementError
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.diagnose import list_ranks
from hvd_sparse.transport.work import Waiter, Work, shielded
from hvd_sparse.version import VERSION

MOST_DIFFERENCES_SHOWN = 5
COUNT_LIMIT = 2 * _native.MAX_RANKS
Terms = Mapping[str, str]  # what must be alike on all ranks, by a label fit for a message


class StatusAllreduce(Work[list[tuple[int, int]]]):
    """Sums small numbers over the ranks. They come in pairs of a flag and a number below 2**32.

    For each pair, the result tells how many ranks set the flag, and the sum of their numbers.
    """

    def __init__(self, transport: Transport, name: str, *pairs: tuple[bool, int]) -> None:
        # Not int32: after a peer's death, Gloo aborts a rank that expects under 8 bytes.
        words = [flag + COUNT_LIMIT * number for flag, number in pairs]
        self._sum = transport.allreduce(name, torch.tensor(words, dtype=torch.int64, device="cpu"))
        self._transport = transport

    def allow_fallback(self) -> None:
        """Lets it complete even if a rank has joined. All ranks must call it at the same point."""
        if self._transport.sends_eagerly:  # on other transports, a joined rank takes part
            self._transport.allow_fallback()

    def _advance(self) -> None:
        if self._sum.done():
            words = self._sum.result().tolist()
            self.set_result([(word % COUNT_LIMIT, word // COUNT_LIMIT) for word in words])


def digest32(value: object) -> int:
    """Returns a hash for a status allreduce. If all ranks' match, they sum to ranks * hash."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:4], "little")


def to_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def to_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def gather_json(waiter: Waiter, name: str, value: object, phase: str) -> list[Any]:
    """Returns every rank's value, in the order of the ranks. Every rank must call it; it waits."""
    if waiter.transport.size == 1:
        return [value]
    with shielded():
        sent = to_tensor(f"{json.dumps(value)}\n".encode())
        lines = to_bytes(waiter.wait(waiter.transport.allgather(name, sent), (), phase))
    return [json.loads(line) for line in lines.splitlines()]


def with_release(terms: Terms) -> Terms:
    return {"hvd_sparse version": VERSION, "wire format": str(_native.WIRE_VERSION), **terms}


def agree(waiter: Waiter, subject: str, terms: Terms, offer: object = None) -> list[Any]:
    """Checks that all ranks have the same terms, and returns each rank's offer, in one round trip.

    Every rank must call it, and it waits. Only a digest of the terms travels, unless they differ.

    Raises:
        DisagreementError: on all ranks, with the terms that differ. It names `subject`.
    """
    terms = with_release(terms)
    digest = hashlib.sha256(json.dumps(terms, sort_keys=True).encode()).hexdigest()
    lines = gather_json(waiter, "hvd_sparse.agree", {"digest": digest, "offer": offer}, "agreement")
    if any(line["digest"] != digest for line in lines):
        all_terms = gather_json(waiter, "hvd_sparse.terms", terms, "agreement")
        raise disagreement(subject, all_terms, waiter.transport.ranks)
    return [line["offer"] for line in lines]


def introduction(terms: Terms, facts: str, *, is_new: bool) -> _native.Introduction:
    """Returns what the bare op sends ahead of a reduction, since it cannot wait for `agree`."""
    return _native.Introduction(f"{json.dumps(with_release(terms))}\t{json.dumps(facts)}\n", is_new)


def read_introductions(lines: str) -> tuple[list[Terms], list[str]]:
    """Parses introductions. Returns each rank's terms, and each rank's facts, which may differ."""
    fields = [line.split("\t") for line in lines.splitlines()]
    return [json.loads(terms) for terms, _ in fields], [json.loads(facts) for _, facts in fields]


def disagreement(subject: str, terms: Sequence[Terms], ranks: Sequence[int]) -> DisagreementError:
    """Returns an error that lists the terms that differ. It is the same on every rank."""
    differences = []
    for label in dict.fromkeys(label for own_terms in terms for label in own_terms):
        ranks_by_value = defaultdict(list)
        for rank, own_terms in zip(ranks, terms, strict=True):
            ranks_by_value[own_terms.get(label, "absent")].append(rank)
        if len(ranks_by_value) > 1:
            sides = (f"{value} on {list_ranks(held)}" for value, held in ranks_by_value.items())
            differences.append(f"\n  {label}: {'; '.join(sides)}")
    hidden = len(differences) - MOST_DIFFERENCES_SHOWN
    return DisagreementError(
        f"The ranks disagree about {subject}:{''.join(differences[:MOST_DIFFERENCES_SHOWN])}"
        + (f"\n  and {hidden} more" if hidden > 0 else "")
        + "\nRun the same code, with the same settings and packages, on every rank."
    )
