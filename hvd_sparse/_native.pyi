import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

WIRE_VERSION: int
MAX_RANKS: int

class Isa(enum.Enum):
    scalar = 0
    avx2 = 1

def cpu_supports(isa: Isa, /) -> bool: ...

class Threads:
    def __init__(self, library: str, limit: int, /) -> None: ...
    @property
    def limit(self) -> int: ...

class Transport: ...

def link_to_horovod(library: str, process_set: int, rank: int, size: int, /) -> Transport: ...
def make_local_transports(size: int, /) -> list[Transport]: ...
def install_idling(library: str, /) -> None: ...
def set_script_is_waiting(is_waiting: bool, /) -> None: ...
def skip_exit_handlers() -> None: ...
def survive_with(process: int, signal: int, /) -> None: ...

class State(enum.Enum):
    pending = 0
    complete = 1
    failed = 2
    rejected = 3
    joined = 4
    disagreed = 5

class Outcome:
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
    def __init__(self, line: str, is_new: bool, /) -> None: ...
    @property
    def line(self) -> str: ...
    @property
    def is_new(self) -> bool: ...

class Route:
    def __init__(
        self,
        nodes: int,
        neighbours: Sequence[int],
        senders: Sequence[int],
        bounds: Sequence[int],
        /,
    ) -> None: ...

class UpdateRule:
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
    def __init__(
        self, parts: Sequence[tuple[int, int, int, int]], copies: int, dense: bool, /
    ) -> None: ...

class Coder:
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
    def __init__(
        self, socket: int, peers: Sequence[tuple[str, int]], message: str, interval_s: float, /
    ) -> None: ...
    def stop(self) -> None: ...
