"""Type stubs for the C++ extension, which csrc/python/ binds. Tensors are DLPack capsules."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

WIRE_VERSION: int
MAX_RANKS: int

class Isa(enum.Enum):
    """An instruction set for which the kernels are compiled."""

    scalar = 0
    avx2 = 1

def cpu_supports(isa: Isa, /) -> bool: ...

class Threads:
    """Up to `limit` of the OpenMP threads of a loaded library. See csrc/op/threads.h."""
    def __init__(self, library: str, limit: int, /) -> None: ...
    @property
    def limit(self) -> int: ...

class Transport:
    """The collectives on which the C++ schedule runs. See csrc/op/transport.h."""

def link_to_horovod(library: str, process_set: int, rank: int, size: int, /) -> Transport: ...
def make_local_transports(size: int, /) -> list[Transport]: ...
def install_idling(library: str, /) -> None: ...
def set_script_is_waiting(is_waiting: bool, /) -> None: ...
def skip_exit_handlers() -> None: ...
def survive_with(process: int, signal: int, /) -> None: ...

class State(enum.Enum):
    """Whether an allreduce has ended, and how. See csrc/op/outcome.h."""

    pending = 0
    complete = 1
    failed = 2
    rejected = 3
    joined = 4
    disagreed = 5

class Outcome:
    """The handle on which a caller waits for an allreduce. See csrc/op/outcome.h."""
    @property
    def state(self) -> State: ...
    @property
    def phase(self) -> str: ...
    @property
    def detail(self) -> str: ...
    @property
    def introductions(self) -> str: ...
    @property
    def settled_at(self) -> float: ...
    def wait(self, seconds: float, /) -> State: ...

class Introduction:
    """What a rank tells the others before an allreduce. See csrc/op/preflight.h."""
    def __init__(self, line: str, is_new: bool, /) -> None: ...
    @property
    def line(self) -> str: ...
    @property
    def is_new(self) -> bool: ...

class Route:
    """One rank's role in the allreduce of one bucket. See csrc/op/route.h."""
    def __init__(
        self,
        nodes: int,
        neighbours: Sequence[int],
        senders: Sequence[int],
        bounds: Sequence[int],
        /,
    ) -> None: ...

class UpdateRule:
    """One parameter's factors for one step of a sparse optimizer. See csrc/op/update.h."""
    def __init__(self, *factors: float) -> None: ...

def update_from(
    gradient: object, rule: UpdateRule, arrays: Sequence[object], isa: Isa, threads: Threads
) -> None: ...
def combine(
    factor: object,
    matrix: object,
    transposed: bool,
    gradient: object | None,
    decay: float,
    out: object,
    isa: Isa,
    threads: Threads,
) -> None: ...
def expand(
    left: object, right: object, subtracts: bool, matrix: object, isa: Isa, threads: Threads
) -> None: ...
def settle(
    share: float, result: object, unsent: object, own: object, scales: object, sizes: object
) -> None: ...
def orthogonalize(factor: object, noise: object, isa: Isa) -> None: ...

class Bucket:
    """One bucket's allreduce on the C++ schedule, with its residuals. See csrc/op/bucket.h."""
    def __init__(
        self,
        transport: Transport,
        name: str,
        segments: Sequence[tuple[int, int, int, float, float]],
        route: Route,
        fingerprint: int,
        isa: Isa,
        /,
    ) -> None: ...
    def start(
        self,
        inputs: Sequence[object],
        momenta: Sequence[object],
        step: int,
        introduction: Introduction | None,
        threads: Threads,
    ) -> Outcome: ...
    def collect(self, makes_room: bool, /) -> bool: ...
    def write(self, outputs: Sequence[object], scale: float, threads: Threads) -> bool: ...
    def sender_residual(self) -> NDArray[np.float32]: ...
    def owner_residual(self) -> NDArray[np.float32]: ...

class Frame:
    """Where a buffer holds its payloads. Each part is (first chunk, end chunk, offset, stride)."""
    def __init__(
        self, parts: Sequence[tuple[int, int, int, int]], copies: int, dense: bool, /
    ) -> None: ...

class Coder:
    """Encodes and decodes a bucket's chunks for the Python schedule. See csrc/op/coder.h."""
    def __init__(
        self, segments: Sequence[tuple[int, int, int, float, float]], isa: Isa, /
    ) -> None: ...
    def encode(
        self,
        inputs: Sequence[object],
        momenta: Sequence[object],
        residual: object,
        target: Frame,
        sent: object,
        threads: Threads,
    ) -> bool: ...
    def recode(
        self,
        source: Frame,
        received: object,
        residual: object,
        target: Frame,
        sent: object,
        threads: Threads,
    ) -> bool: ...
    def decode(
        self,
        source: Frame,
        received: object,
        outputs: Sequence[object],
        scale: float,
        threads: Threads,
    ) -> bool: ...

class HeartbeatSender:
    """A thread that sends a datagram to the peers at a fixed interval, without the GIL."""
    def __init__(
        self, socket: int, peers: Sequence[tuple[str, int]], message: str, interval_s: float, /
    ) -> None: ...
    def stop(self) -> None: ...
