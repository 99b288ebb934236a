"""The collectives of one step.

A round opens with a roll call, which counts the ranks that are present and those that want a new
agreement. Buckets leave only once it says that all are here, content, and at the same step.
"""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from hvd_sparse.allreduce.bucket import Bucket, Check, all_finite
from hvd_sparse.allreduce.schedule import OUT_OF_STEP_ADVICE
from hvd_sparse.devices import Device, device_of
from hvd_sparse.errors import DisagreementError, TransportError
from hvd_sparse.reducer import uncompressed
from hvd_sparse.reducer.background import finish_before_join
from hvd_sparse.reducer.metrics import Meter
from hvd_sparse.reducer.overflow import Overflow
from hvd_sparse.reducer.planner import Planner, PlanState
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.transport import wait
from hvd_sparse.transport.handshake import StatusAllreduce, digest32, gather_json
from hvd_sparse.transport.work import Phases, Work, drive, shielded, spawn, when

# Until an engine has a plan it communicates only while the script waits, so all can share this.
FIRST_CHANNEL = "hvd_sparse.first"


class Attendance(NamedTuple):
    """What a roll call has found."""

    present: int
    wants_agreement: bool
    is_in_step: bool
    has_same_checksum: bool
    have_scalers: bool


class Round:
    """Starts each bucket when its tensors are ready, and puts the results in their place."""

    def __init__(
        self,
        waiter: wait.Waiter,
        tensors: Tensors,
        planner: Planner,
        meter: Meter,
        *,
        is_present: bool = True,
        checksum: int = 0,
        has_scaler: bool = False,
    ) -> None:
        self.waiter = waiter
        self.tensors = tensors
        self.scale = planner.config.scale_for(waiter.transport.size)
        self.exchanges: list[Bucket] = []  # this step's buckets
        self.in_flight: list[Bucket] = []  # those that have started
        self.started: set[str] = set()
        self.found_sparse: dict[str, int] = {}  # tensors that turned out sparse, off the plan
        self.is_finite = True
        self.bytes_sent = 0
        self.collectives = 1
        self._planner = planner
        self._meter = meter
        self._producers: dict[Device, set[Any]] = defaultdict(set)  # streams that made tensors
        self._transfers: deque[uncompressed.Transfer] = deque()
        self._checks: list[Check] = []  # of the buckets that are written
        self._has_judged = False
        self._overflow: Overflow | None = None
        self._attendance: Attendance | None = None

        planner.check(tensors.templates)
        transport = waiter.transport
        # Where the order of the calls matters, these wait for the end of the step.
        self._groups = (
            [] if transport.is_ordered else planner.uncompressed_groups(tensors.templates)
        )
        # A rank in Horovod's join serves one device, and the roll call is on the host. So NCCL
        # gets nothing until all are known to be here.
        self._joins_on_host = transport.has_nccl and not transport.is_ordered
        self._holds_groups = self._joins_on_host and bool(
            planner.plan and planner.plan.device.is_async
        )
        self._due_groups: list[list[str]] = []
        self._group_of = {name: group for group in self._groups for name in group}
        self._awaited: dict[str, set[str]] = {}  # what each tensor's bucket or group still lacks
        self._await_together(self._groups)
        self._complete_buckets = 0
        # Only buckets depend on the step, and Gloo would abort on payloads of another size.
        self._step_digest = digest32(waiter.step) if planner.plan and planner.plan.buckets else 0
        self._checksum = checksum
        self._status_allreduce = StatusAllreduce(
            planner.plan.transport if planner.plan else transport,
            f"{self._channel}.roll_call",
            (is_present, self._step_digest * is_present),
            (planner.state is not PlanState.CURRENT, checksum),
            # Ranks of any version must get through their first one, to compare their versions.
            *([(is_present and has_scaler, 0)] if planner.plan else []),
        )

    def assign(self, exchanges: list[Bucket]) -> None:
        self.exchanges = exchanges
        self._await_together(exchange.names for exchange in exchanges)

    @property
    def is_in_place(self) -> bool:
        """Whether the buckets overwrite their tensors as soon as they leave, and check nothing."""
        return bool(self.exchanges) and self.exchanges[0].is_in_place

    def only_reads(self, name: str) -> bool:
        """Whether a tensor that is offered stays as it is until `finish`."""
        return name in self._awaited and name not in self._group_of and not self.is_in_place

    def offer(self, name: str) -> None:
        """Takes a tensor as final, and starts whatever can leave now. It never waits."""
        if (device := device_of(self.tensors.templates[name].device)).is_async:
            self._producers[device].add(device.stream())
        awaited = self._awaited.get(name, ())
        if name in awaited:
            self._awaited[name].remove(name)
            if not awaited and name in self._group_of:
                self._due_groups.append(self._group_of[name])
            elif not awaited:
                self._complete_buckets += 1
        # If it can, at once, and so in step with the script's own calls to Horovod on all ranks.
        if self._due_groups and (not self._holds_groups or self._may_send()):
            self.start_groups(self._due_groups)
            self._due_groups = []
        self.start_complete_buckets()

    def start_complete_buckets(self) -> None:
        if self._complete_buckets > len(self.in_flight) and self._may_send():
            with shielded():
                self._start_in_order()

    @property
    def must_wait_for_status(self) -> bool:
        """Whether a bucket is complete that may not be left to start in some later hook.

        NCCL can deadlock unless all ranks launch in one order, the model's own collectives
        included. Horovod sees to that itself. Under torch.distributed, timing must play no part.
        """
        transport = self.waiter.transport
        is_due = self._attendance is None and self._complete_buckets > 0
        return is_due and transport.is_ordered and transport.has_nccl

    def start_groups(self, groups: Iterable[list[str]] | None = None) -> None:
        """By default starts all uncompressed groups, since another rank may have."""
        if groups is None:
            groups = [] if self._holds_groups else self._groups
        for group in groups:
            with torch.inference_mode(False):
                for name in group:
                    self._start_uncompressed(name, are_all_present=False)

    def wait_for_status(self) -> Attendance:
        """Waits."""
        if self._attendance is None:
            self._free_status_allreduce()
            names = self.exchanges[0].names if self.exchanges else list(self.tensors.templates)
            with self._meter.charging("wait", "roll call"):
                self._attendance = self._read(
                    self.waiter.wait(self._status_allreduce, names, "roll call")
                )
        return self._attendance

    def out_of_step(self) -> DisagreementError:
        """Needs every rank, and waits."""
        waiter = self.waiter
        steps = gather_json(waiter, f"{self._channel}.steps", waiter.step, "roll call")
        other = next(index for index, step in enumerate(steps) if step != waiter.step)
        return DisagreementError(
            f"{waiter.describe(list(self.tensors.templates), 'roll call')} is out of step: rank"
            f" {waiter.transport.ranks[other]} is at step {steps[other]}, not {waiter.step}."
            f" {OUT_OF_STEP_ADVICE}"
        )

    def start_the_rest(self, *, are_all_present: bool, delays: bool) -> None:
        """While a rank is absent, everything takes the allreduce, the only collective it serves."""
        if not are_all_present:
            self.exchanges = []
        for exchange in () if delays else self.exchanges:
            if exchange not in self.in_flight:
                self._wait_for_room(exchange)
                drive(self._start_bucket(exchange).work)
        bucketed = (name for exchange in self.exchanges for name in exchange.names)
        for name in sorted(self.tensors.templates.keys() - self.started - set(bucketed)):
            self._start_uncompressed(name, are_all_present=are_all_present)
        self._send_norms()

    def finish(self, *, skips_overflows: bool) -> None:
        """Waits for all that has started, and writes the results."""
        for exchange in self.in_flight[len(self._checks) :]:
            self._meter.wait_for(exchange, self.waiter)
            outputs = [self.tensors.dense(name) for name in exchange.names]
            with self._meter.stage("decode", exchange):
                self._checks.append(exchange.write(outputs, self.scale))
        while self._transfers:
            with self._meter.charging("wait", "allreduce"):
                self.bytes_sent += self._transfers[0].finish()
            self.collectives += len(self._transfers.popleft().collectives)
        if not self._has_judged:
            if self.is_in_place and self._planner.autotuner is None:
                self._meter.note_transits(self.in_flight)
            else:
                self._meter.wait_for_devices(self.in_flight, self.waiter)
            self.is_finite = all_finite(self._checks)
            self._has_judged = True
            if not self.is_finite:
                pairs = zip(self.in_flight, self._checks, strict=True)
                overflowed = (exchange for exchange, check in pairs if not check())
                self._overflow = Overflow(overflowed, will_be_skipped=skips_overflows)
        if self._overflow is not None:
            self._overflow.complete(self.waiter, self._meter, self.tensors.dense, self.scale)

    def start_delayed(self) -> list[Bucket]:
        """Starts the buckets that only the next step will wait for. Front layers go first."""
        sent = [self._start_bucket(bucket, is_delayed=True) for bucket in reversed(self.exchanges)]
        self._send_norms()
        return sent

    def abandon(self) -> None:
        self._free_status_allreduce()
        drive(self._status_allreduce)
        for transfer in self._transfers:
            for collective in transfer.collectives:
                drive(collective)

    def run_out(self) -> Work[None]:
        """For a round that the script drops, sends zeros in the buckets that have not left.

        Which have left differs by rank, and a collective without its peers would never end.
        """

        def send_zeros() -> Phases[None]:
            yield when(self._status_allreduce.done)
            if self._may_send():
                for exchange in self.exchanges:
                    if exchange not in self.in_flight:
                        sizes = (entry.values for entry in exchange.entries)
                        zeros = [torch.zeros(size, device=exchange.device) for size in sizes]
                        exchange.start(zeros, self.waiter.step)
                        self.in_flight.append(exchange)
            works = [exchange.work for exchange in self.in_flight]
            yield when(lambda: all([work.done() for work in works]))  # noqa: C419  # all advance

        self._free_status_allreduce()
        work = spawn(send_zeros())
        finish_before_join(self.waiter, [work])
        drive(work)
        return work

    @property
    def _channel(self) -> str:
        return self._planner.plan.channel if self._planner.plan else FIRST_CHANNEL

    def _send_norms(self) -> None:
        if (guard := self._planner.inputs.guard).has_measured:
            guard.send_to_host()

    def _free_status_allreduce(self) -> None:
        """At a point that all ranks pass alike."""
        self._status_allreduce.allow_fallback()

    def _await_together(self, units: Iterable[list[str]]) -> None:
        for names in units:
            shared = set(names)
            self._awaited.update(dict.fromkeys(names, shared))

    def _read(self, result: list[tuple[int, int]]) -> Attendance:
        (present, steps), (discontent, checksums), *rest = result
        scalers = rest[0][0] if rest else 0
        is_in_step = steps == present * self._step_digest
        return Attendance(
            present,
            discontent > 0,
            is_in_step,
            checksums == present * self._checksum,
            scalers == present,
        )

    def _may_send(self) -> bool:
        if self._attendance is None and self._status_allreduce.done():
            with contextlib.suppress(TransportError):  # wait_for_status() raises it
                self._attendance = self._read(self._status_allreduce.result())
        found = self._attendance
        return found is not None and found[:3] == (self.waiter.transport.size, False, True)

    def _start_in_order(self) -> None:
        for exchange in self.exchanges:
            if exchange in self.in_flight:
                continue
            if not self._awaited[exchange.names[0]] and self._has_room(exchange):
                drive(self._start_bucket(exchange).work)
            elif self.waiter.transport.is_ordered or device_of(exchange.device).is_async:
                return  # ranks that waited for room for different buckets would wait for ever

    def _has_room(self, exchange: Bucket) -> bool:
        """A node's dense sum takes 8 bytes a value, so on a device only one runs at a time."""
        is_scarce = device_of(exchange.device).is_async
        return not (is_scarce and any(other.holds_dense_buffers for other in self.in_flight))

    def _wait_for_room(self, exchange: Bucket) -> None:
        if not self._has_room(exchange):
            with self._meter.stage("wait", exchange):
                self.waiter.wait(when(lambda: self._has_room(exchange)), exchange.names, "collect")

    def _claim(self, name: str) -> None:
        self.started.add(name)
        if self._producers:
            device = device_of(self.tensors.templates[name].device)
            for stream in self._producers[device]:
                device.follow(stream)
        tensor = self.tensors.get(name)
        if tensor is not None and tensor.is_sparse and name not in self._planned_sparse:
            self.found_sparse[name] = tensor.sparse_dim()

    @property
    def _planned_sparse(self) -> dict[str, int]:
        return self._planner.plan.sparse if self._planner.plan else {}

    def _start_bucket(self, exchange: Bucket, *, is_delayed: bool = False) -> Bucket:
        self.in_flight.append(exchange)
        for name in exchange.names:
            self._claim(name)
        step, inputs = self.waiter.step, [self.tensors.dense(name) for name in exchange.names]
        device = device_of(exchange.device)
        caller = device.stream()
        # A delayed bucket's tensors are about to be overwritten, so it reads them on their stream.
        with (
            self._meter.stage("encode", exchange),
            device.on(caller if is_delayed else device.side),
        ):
            device.follow(caller, inputs)
            exchange.start(self._planner.inputs.prepare(exchange, inputs, step), step)
        self.bytes_sent += exchange.network_bytes
        self.collectives += exchange.collectives
        return exchange

    def _start_uncompressed(self, name: str, *, are_all_present: bool) -> None:
        if name in self.started:
            return
        self._claim(name)
        config, dims = self._planner.config, self._planned_sparse.get(name)
        where = self.waiter, self._channel, self.tensors, name, self.scale
        if dims is not None and are_all_present and not config.sparse_as_dense:
            self._transfers.append(uncompressed.start_sparse_allgather(*where, dims))
        else:
            dims = self.found_sparse.get(name, dims)
            found = self._attendance
            lacks_a_rank = found is not None and found.present < self.waiter.transport.size
            on_host = self._joins_on_host and lacks_a_rank
            self._transfers.append(uncompressed.start_allreduce(*where, config, dims, on_host))
