"""Connects the nodes that are alive, anew whenever they change. Each node is a job of its own.

Every rank of a node must call each method. A node's ranks always reach the same verdict. Two nodes
may not, so the caller must cope with a peer that saw a meeting succeed where this node saw it fail.
"""

import atexit
import contextlib
import functools
import json
import logging
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from hvd_sparse.errors import ExchangeError, StallError
from hvd_sparse.transport import c10d, closing, sockets
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.handshake import digest32, gather_json
from hvd_sparse.transport.local import make_local_transports
from hvd_sparse.transport.work import Waiter, when

if TYPE_CHECKING:
    pass

T = TypeVar("T")
SILENCE_S = 5.0  # The lighthouse gives a node up after as long.
CONNECT_S = 10.0  # It doubles after each failure in a row, for the sake of very slow links.
LONGEST_CONNECT_S = 160.0

_logger = logging.getLogger("hvd_sparse")


class Member(NamedTuple):
    """A node of a quorum."""

    name: str  # This is its host and a random number, so a node that restarts has a new one.
    ranks: int


@dataclass(frozen=True)
class History:
    """The syncs that have made a node's global parameters. Equal histories mean equal bits."""

    step: int
    syncs: int
    digest: int
    is_provisional: bool = False  # The node was healed at another point of the script's loop.


class Membership:
    """This rank's part in a job whose nodes come and go.

    `node` reaches this node's ranks. If those are shards, each connects only to its counterparts.
    """

    def __init__(self, lighthouse: str, node: Waiter, *, is_sharded: bool) -> None:
        from hvd_sparse.transport.quorum import Quorum  # torchft is an optional extra.

        self.lighthouse = lighthouse
        self.node = node
        self.is_sharded = is_sharded
        self._address = sockets.address_towards(lighthouse)
        self._make_quorum = functools.partial(Quorum, lighthouse, self._address)
        self._quorum: Quorum | None = None
        self.name = self._from_first_rank(f"{socket.gethostname()}:{secrets.token_hex(3)}")
        self.history = History(0, 0, digest32(self.name))
        self.place: int | None = None  # among the nodes of the latest sync, unless it was healed
        self.residual_ranks = 1  # the size of the mean for which the residuals are weighted
        self.members: list[Member] = []  # of the latest quorum
        self.present: list[str] = []  # at the latest sync
        self.joined: list[str] = []
        self.left: list[str] = []
        self.failure = ""  # of the latest meeting
        self._place = ""  # where the latest quorum's store is
        self._transports: dict[tuple[Member, ...], Transport] = {}
        self._connect_s = CONNECT_S
        atexit.register(self._drop_quorum)

    def start_at(self, step: int) -> None:
        """Says that this node has loaded a checkpoint, and so shares no history with any other."""
        self.history = History(step, 0, digest32([self.name, self.history]))

    def note_sync(self, steps: int) -> None:
        before = self.history
        digest = digest32([before.digest, self._place])
        self.history = History(before.step + steps, before.syncs + 1, digest)

    def note_present(self, names: Sequence[str], step: int) -> None:
        """Records and logs who has left or joined since the last sync."""
        left = [name for name in self.present if name not in names]
        joined = [name for name in names if name not in self.present]
        self.present, self.left, self.joined = list(names), self.left + left, self.joined + joined
        changes = [*(f"{name} left" for name in left), *(f"{name} joined" for name in joined)]
        if changes:
            self._log(f"at step {step}, {', '.join(changes)}. Nodes in the job: {len(names)}.")

    # One meeting is `begin`, any number of `attempt`s, and `end`.

    def begin(self) -> bool:
        """Waits for a quorum. Tells whether it is a new one. Afterwards, look at `failure`."""
        self.failure, found = "", []
        if not self.attempt(lambda: found.append(self._is_first_rank and self._ask())):
            self._drop_quorum()
            return True
        place, members = self._from_first_rank(found[0])
        if is_new := place != self._place:
            self.hang_up()
            self._place, self.members = place, [Member(*member) for member in members]
        return bool(is_new)

    def attempt(self, work: Callable[[], object]) -> bool:
        """Runs `work`, which talks to other nodes. Tells whether it succeeded on all our ranks."""
        failure = ""
        try:
            work()
        except (ExchangeError, OSError) as error:
            failure = str(error) or type(error).__name__
            self.hang_up()
        failures = gather_json(self.node, "hvd_sparse.vote", failure, "the node's vote")
        if failure := next(filter(None, failures), ""):
            self.failure = failure
            self.hang_up()
        return not failure

    def end(self) -> None:
        if self.failure:
            self._log(f"a meeting of the nodes failed, and no work is lost. {self.failure}")
        if self._quorum is not None:
            try:
                self._quorum.report(self.failure)
            except (RuntimeError, TimeoutError):
                self._drop_quorum()

    def connect(self, members: Sequence[Member]) -> Waiter:
        """Returns what reaches these members of the quorum, who must all call it."""
        if (key := tuple(members)) not in self._transports:
            try:
                transport = self._in_time(lambda: self._connect(members), self._connect_s)
                # A rank that answers has begun its heartbeat, which then guards all later waits.
                waiter = replace(self.node, transport=transport, timeout_s=self._connect_s)
                self._transports[key] = transport
                gather_json(waiter, "hvd_sparse.hello", "hello, nodes", "connecting the nodes")
            except ExchangeError:
                self._connect_s = min(2 * self._connect_s, LONGEST_CONNECT_S)
                raise
            self._connect_s = max(self._connect_s / 2, CONNECT_S)
        return replace(self.node, transport=self._transports[key], step=self.history.step)

    def first_rank_of(self, member: Member, members: Sequence[Member]) -> int:
        """Returns that node's first rank in the transport of these members."""
        return sum(map(self._ranks_of, members[: members.index(member)]))

    def leave(self) -> None:
        """Stops this node's heartbeat at the lighthouse, until the next `begin`."""
        self.hang_up()
        self._drop_quorum()

    def hang_up(self) -> None:
        """Breaks all connections to other nodes, so that those stop waiting for this one."""
        self._place = ""
        while self._transports:
            self._transports.popitem()[1].cut()

    @property
    def _is_first_rank(self) -> bool:
        return self.node.transport.rank == 0

    def _ranks_of(self, member: Member) -> int:
        return 1 if self.is_sharded else member.ranks

    def _ask(self) -> tuple[str, Sequence[Any]]:
        def ask() -> tuple[str, int, int]:
            self._quorum = self._quorum or self._make_quorum()
            return self._quorum.ask()

        place, rank, size = self._in_time(ask, self.node.timeout_s, "asking the lighthouse")
        if place == self._place:
            return place, self.members

        def introduce() -> list[Any]:
            store = self._open_store(place)
            store.set(f"member/{rank}", json.dumps([self.name, self.node.transport.size]))
            return [json.loads(store.get(f"member/{peer}")) for peer in range(size)]

        return place, self._in_time(introduce, self._connect_s)

    def _open_store(self, place: str) -> Any:
        endpoint, _, prefix = place.partition("/")
        host, _, port = endpoint.rpartition(":")
        store = TCPStore(host, int(port), timeout=timedelta(seconds=self._connect_s))
        return PrefixStore(prefix, store)

    def _connect(self, members: Sequence[Member]) -> Transport:
        own = next(member for member in members if member.name == self.name)
        local_rank, size = self.node.transport.rank, sum(map(self._ranks_of, members))
        if len(members) == 1:
            return make_local_transports([self.name])[0]
        shard = local_rank if self.is_sharded else 0
        rank = self.first_rank_of(own, members) + local_rank - shard
        store = PrefixStore(f"{digest32(list(members))}/{shard}", self._open_store(self._place))
        # NCCL's watchdog would end the survivors too, so payloads travel through the host.
        transport = c10d.connect_through(
            store, rank, range(size), self._connect_s, has_nccl=False, address=self._address
        )
        transport.host = self.name
        assert transport.connections is not None
        transport.connections.heartbeat.silence_s = SILENCE_S
        closing.close_with_group(c10d.check_group(None), transport.connections)
        return transport

    def _in_time(self, work: Callable[[], T], seconds: float, phase: str = "connecting") -> T:
        """Runs `work` in a thread, since torch's stores wait for ever for a frozen server."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(ExchangeError(f"While {phase}: {error}"))

        threading.Thread(target=run, name="hvd_sparse.membership", daemon=True).start()
        (alone,) = make_local_transports([self.name])
        with contextlib.suppress(StallError):
            Waiter(alone, seconds, self.history.step, warns=False).wait(when(outcome.done))
        if not outcome.done():
            raise StallError(f"While {phase}, no answer came within {seconds:.0f} s.")
        return outcome.result()

    def _from_first_rank(self, value: object) -> Any:
        return gather_json(self.node, "hvd_sparse.quorum", value, "finding the other nodes")[0]

    def _drop_quorum(self) -> None:
        quorum, self._quorum = self._quorum, None
        if quorum is not None:
            quorum.close()

    def _log(self, text: str) -> None:
        if self._is_first_rank:
            _logger.warning("hvd_sparse on %s: %s", self.name, text)
