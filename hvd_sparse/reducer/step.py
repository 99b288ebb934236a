"""Launches and waits for the collectives of one step.

A step opens with a status allreduce, which counts the ranks that are present and those that want a
new plan. Buckets are launched only once all are present, at the same step, and accept the plan.
"""

import contextlib
import dataclasses
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvd_sparse.allreduce.bucket import Bucket, Check, all_finite
from hvd_sparse.allreduce.schedule import OUT_OF_STEP_ADVICE
from hvd_sparse.devices import Device, device_of
from hvd_sparse.errors import DisagreementError, TransportError
from hvd_sparse.reducer import uncompressed
from hvd_sparse.reducer.background import finish_before_join
from hvd_sparse.reducer.config import Config
from hvd_sparse.reducer.metrics import Meter
from hvd_sparse.reducer.overflow import Overflow
from hvd_sparse.reducer.plan import Plan
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.transport.handshake import COUNT_LIMIT, gather_json
from hvd_sparse.transport.work import Phases, Waiter, drive, shielded, spawn, when

# The prefix of collectives' names until a reducer has a plan. All reducers can share it, because
# without a plan they communicate only while the script waits.
FIRST_CHANNEL = "hvd_sparse.first"
# Turns a bucket's tensors into its inputs at the given step, just before its launch.
Prepare = Callable[[Bucket, list[Tensor], int], list[Tensor]]


class Report(NamedTuple):
    """What this rank contributes to the status allreduce."""

    is_present: bool
    wants_agreement: bool
    checksum: int
    skips_overflow: bool
    may_leave: bool  # the caller may turn to something else before it finishes this step


class Status(NamedTuple):
    """The outcome of the status allreduce."""

    present: int
    all_present: bool
    wants_agreement: bool  # true if any rank wants one
    is_in_step: bool
    has_same_checksum: bool
    all_skip_overflow: bool
    any_may_leave: bool


class Launched(NamedTuple):
    """The tensors that a step has launched so far."""

    names: Set[str] = frozenset()
    are_overwritten: bool = False  # by a sum in place
    made_dense: Mapping[str, int] = {}  # sparse_dim() of those that the plan took for dense


class Step:
    """Launches each bucket when its tensors are ready, and puts the results in their place.

    `early_groups` are uncompressed tensors that may be launched before the status is known.
    """

    def __init__(
        self,
        waiter: Waiter,
        tensors: Tensors,
        plan: Plan | None,
        config: Config,
        meter: Meter,
        report: Report,
        *,
        early_groups: list[list[str]],
        prepare: Prepare,
    ) -> None:
        self.waiter = waiter
        self.tensors = tensors
        self.scale = plan.scale if plan else config.scale_for(waiter.transport.size)
        self.buckets: list[Bucket] = []
        self.found_sparse: dict[str, int] = {}  # sparse tensors that the plan took for dense
        self.all_present = True
        self.is_fully_launched = False
        self.is_finite = True
        self.bytes_sent = 0
        self.collectives = 1
        self._plan = plan
        self._config = config
        self._meter = meter
        self._prepare = prepare
        self._in_flight: list[Bucket] = []
        self._launched: set[str] = set()
        self._producers: dict[Device, set[Any]] = defaultdict(set)  # streams that made tensors
        self._transfers: deque[uncompressed.Transfer] = deque()
        self._checks: list[Check] = []  # of the buckets that are written
        self._has_judged = False
        self._overflow: Overflow | None = None
        self._status: Status | None = None

        transport = waiter.transport
        # Where collectives match by the order of the calls, the groups wait for the step's end.
        self._groups = [] if transport.is_ordered else early_groups
        # A rank in Horovod's join serves only one device, and the status allreduce is on the host.
        # So nothing is launched on NCCL until all ranks are known to be present.
        self._joins_on_host = transport.has_nccl and not transport.is_ordered
        self._holds_groups = self._joins_on_host and bool(plan and plan.device.is_async)
        self._due_groups: list[list[str]] = []
        self._group_of = {name: group for group in self._groups for name in group}
        self._awaited: dict[str, set[str]] = {}  # what each tensor's bucket or group still lacks
        self._await_together(self._groups)
        self._complete_buckets = 0
        # Steps are compared only if there are buckets. Their payloads' sizes depend on the step,
        # and Gloo would abort on a payload of another size.
        has_buckets = plan is not None and bool(plan.buckets)
        self._step_digest = zlib.crc32(str(waiter.step).encode()) if has_buckets else 0
        self._checksum = report.checksum
        self._status_transport = plan.transport if plan else transport
        self._status_allreduce = self._status_transport.allreduce(
            f"{self._channel}.roll_call",  # ranks of all releases must use this name
            self._encode(report),
        )

    def follow(self, plan: Plan, config: Config, prepare: Prepare) -> None:
        """Switches to a plan that the ranks have agreed on during this step."""
        self._plan, self._config, self._prepare = plan, config, prepare
        self.waiter = dataclasses.replace(self.waiter, step=plan.step)

    def assign(self, buckets: list[Bucket]) -> None:
        if buckets is not self.buckets:
            self.buckets = buckets
            self._await_together(bucket.names for bucket in buckets)

    def go_without_buckets(self, *, divides_by_present: bool) -> None:
        """Sends all tensors uncompressed, since a joined rank can serve only an allreduce."""
        self.all_present = False
        self.buckets = []
        if divides_by_present:
            self.scale = 1 / self.wait_for_status().present

    @property
    def defers(self) -> bool:
        """Whether only the next step will wait for the buckets."""
        return self.all_present and self.waiter.step >= self._config.first_deferred_step

    @property
    def may_run_on(self) -> bool:
        """Whether deferred buckets may launch their later phases before the next step begins.

        Horovod names a script's unnamed ops by counting all calls. Launching our later phases now
        would shift that count on some ranks only.
        """
        return self.waiter.transport.is_ordered or bool(self._plan and self._plan.is_direct)

    @property
    def is_compressed(self) -> bool:
        return self.all_present and self.waiter.step >= self._config.first_compressed_step

    @property
    def is_lossy(self) -> bool:
        return not all(entry.spec.lossless for bucket in self.buckets for entry in bucket.entries)

    @property
    def has_launched_buckets(self) -> bool:
        return bool(self._in_flight)

    def launched(self) -> Launched:
        return Launched(self._launched, self.is_in_place, self.found_sparse)

    @property
    def is_in_place(self) -> bool:
        """Whether the buckets overwrite their tensors from their launch on, and check nothing."""
        return bool(self.buckets) and self.buckets[0].is_in_place

    def only_reads(self, name: str) -> bool:
        """Whether a tensor that is marked ready stays as it is until `finish`."""
        return name in self._awaited and name not in self._group_of and not self.is_in_place

    def mark_ready(self, name: str) -> None:
        """Marks a tensor as final, and launches whatever it can. It never waits."""
        if (device := device_of(self.tensors.templates[name].device)).is_async:
            self._producers[device].add(device.stream())
        awaited = self._awaited.get(name, ())
        if name in awaited:
            self._awaited[name].remove(name)
            if not awaited and name in self._group_of:
                self._due_groups.append(self._group_of[name])
            elif not awaited:
                self._complete_buckets += 1
        # Launch at once if possible, so that all ranks do it at the same place among the script's
        # own Horovod calls.
        if self._due_groups and (not self._holds_groups or self._may_send()):
            self._launch_groups(self._due_groups)
            self._due_groups = []
        self.launch_complete_buckets()

    def launch_complete_buckets(self) -> None:
        if self._complete_buckets > len(self._in_flight) and self._may_send():
            with shielded():
                self._launch_in_order()

    @property
    def must_wait_for_status(self) -> bool:
        """Whether a ready bucket must be launched in this hook, which needs the status first.

        NCCL can deadlock unless all ranks launch in one order, the model's own collectives
        included. Horovod sees to that itself. Under torch.distributed, timing must play no part.
        """
        transport = self.waiter.transport
        is_due = self._status is None and self._complete_buckets > 0
        return is_due and transport.is_ordered and transport.has_nccl

    def launch_early_groups(self) -> None:
        """Launches all groups that need no status, since a peer may have launched any of them."""
        if not self._holds_groups:
            self._launch_groups(self._groups)

    def wait_for_status(self) -> Status:
        if self._status is None:
            self._allow_fallback()
            names = self.buckets[0].names if self.buckets else list(self.tensors.templates)
            with self._meter.charging("wait", "status allreduce"):
                self._status = self._read(
                    self.waiter.wait(self._status_allreduce, names, "status allreduce")
                )
        return self._status

    def out_of_step(self) -> DisagreementError:
        """Returns an error that names a rank at another step. It needs every rank, and waits."""
        waiter = self.waiter
        steps = gather_json(waiter, f"{self._channel}.steps", waiter.step, "status allreduce")
        other = next(index for index, step in enumerate(steps) if step != waiter.step)
        subject = waiter.describe(list(self.tensors.templates), "status allreduce")
        return DisagreementError(
            f"{subject} is out of step: rank {waiter.transport.ranks[other]} is at step"
            f" {steps[other]}, not {waiter.step}. {OUT_OF_STEP_ADVICE}"
        )

    def launch_the_rest(self) -> None:
        """Launches all that is not yet launched, except deferred buckets."""
        for bucket in () if self.defers else self.buckets:
            if bucket not in self._in_flight:
                self._wait_for_room(bucket)
                drive(self._launch_bucket(bucket).work)
        bucketed = (name for bucket in self.buckets for name in bucket.names)
        for name in sorted(self.tensors.templates.keys() - self._launched - set(bucketed)):
            self._launch_uncompressed(name, all_present=self.all_present)
        self.is_fully_launched = True

    def wait_and_write(self, *, skips_overflow: bool) -> None:
        """Waits for all that is launched, and writes the results. A second call resumes it."""
        for bucket in self._in_flight[len(self._checks) :]:
            self._meter.wait_for(bucket, self.waiter)
            outputs = [self.tensors.dense(name) for name in bucket.names]
            with self._meter.stage("decode", bucket):
                self._checks.append(bucket.write(outputs, self.scale))
        while self._transfers:
            with self._meter.charging("wait", "allreduce"):
                self.bytes_sent += self._transfers[0].finish()
            self.collectives += len(self._transfers.popleft().collectives)
        if not self._has_judged:
            if self.is_in_place and not self._is_timed:
                self._meter.note_transits(self._in_flight)
            else:
                self._meter.wait_for_devices(self._in_flight, self.waiter)
            self.is_finite = all_finite(self._checks)
            self._has_judged = True
            if not self.is_finite:
                pairs = zip(self._in_flight, self._checks, strict=True)
                overflowed = (bucket for bucket, check in pairs if not check())
                self._overflow = Overflow(overflowed, will_be_skipped=skips_overflow)
        if self._overflow is not None:
            self._overflow.complete(self.waiter, self._meter, self.tensors.dense, self.scale)

    def launch_deferred(self) -> list[Bucket]:
        """Launches the buckets that only the next step will wait for. Front layers go first."""
        deferred = reversed(self.buckets) if self.defers else ()
        return [self._launch_bucket(bucket, is_deferred=True) for bucket in deferred]

    def abandon(self) -> None:
        self._allow_fallback()
        drive(self._status_allreduce)
        for transfer in self._transfers:
            for collective in transfer.collectives:
                drive(collective)

    def run_out(self) -> None:
        """Ends a step that the caller drops, by sending zeros in the buckets that are left.

        Ranks may have launched different buckets, and a collective ends only if all launch it.
        """

        def send_zeros() -> Phases[None]:
            yield when(self._status_allreduce.done)
            if self._may_send():
                for bucket in self.buckets:
                    if bucket not in self._in_flight:
                        sizes = (entry.values for entry in bucket.entries)
                        zeros = [torch.zeros(size, device=bucket.device) for size in sizes]
                        bucket.start(zeros, self.waiter.step)
                        self._in_flight.append(bucket)
            works = [bucket.work for bucket in self._in_flight]
            yield when(lambda: all([work.done() for work in works]))  # noqa: C419  # polls each

        if self.buckets:
            self._allow_fallback()
            work = spawn(send_zeros())
            finish_before_join(self.waiter, [work])
            drive(work)
            if self.waiter.transport.is_ordered or self.is_in_place:
                self.waiter.wait(work, (), "a reduction that no step has used")
            for device in {device_of(bucket.device) for bucket in self.buckets}:
                device.follow(device.side)  # the caller may now write to its tensors
        self.abandon()

    @property
    def _is_timed(self) -> bool:
        """Whether `auto` needs to know how long the device has waited."""
        return bool(self._config.autos and self._plan and not self._plan.is_on_nvlink)

    @property
    def _channel(self) -> str:
        return self._plan.channel if self._plan else FIRST_CHANNEL

    def _launch_groups(self, groups: Iterable[list[str]]) -> None:
        for group in groups:
            with torch.inference_mode(False):
                for name in group:
                    self._launch_uncompressed(name, all_present=False)

    def _await_together(self, units: Iterable[list[str]]) -> None:
        for names in units:
            shared = set(names)
            self._awaited.update(dict.fromkeys(names, shared))

    def _encode(self, report: Report) -> Tensor:
        """Packs a report. Each word holds a flag and a number, as in `StatusAllreduce`."""
        is_present = report.is_present
        pairs = [
            (is_present, self._step_digest * is_present),
            (report.wants_agreement, report.checksum),
        ]
        # The first status allreduce has two words in every release, so that ranks of different
        # releases get far enough to compare their versions.
        if self._plan is not None:
            pairs.append((is_present and report.skips_overflow, int(report.may_leave)))
        words = [flag + COUNT_LIMIT * number for flag, number in pairs]
        return torch.tensor(words, dtype=torch.int64, device="cpu")

    def _allow_fallback(self) -> None:
        """Lets the status complete even if a rank has joined. All ranks must call it alike."""
        if self._status_transport.sends_eagerly:  # a joined rank serves any other transport
            self._status_transport.allow_fallback()

    def _read(self, words: Tensor) -> Status:
        (steps, present), (checksums, discontent), *rest = (
            divmod(word, COUNT_LIMIT) for word in words.tolist()
        )
        leaving, skipping = rest[0] if rest else (0, -1)
        return Status(
            present,
            all_present=present == self.waiter.transport.size,
            wants_agreement=discontent > 0,
            is_in_step=steps == present * self._step_digest,
            has_same_checksum=checksums == present * self._checksum,
            all_skip_overflow=skipping == present,
            any_may_leave=leaving > 0,
        )

    def _may_send(self) -> bool:
        if self._status is None and self._status_allreduce.done():
            with contextlib.suppress(TransportError):  # wait_for_status() raises it
                self._status = self._read(self._status_allreduce.result())
        found = self._status
        return bool(found and found.all_present and found.is_in_step and not found.wants_agreement)

    def _launch_in_order(self) -> None:
        for bucket in self.buckets:
            if bucket in self._in_flight:
                continue
            if not self._awaited[bucket.names[0]] and self._has_room(bucket):
                drive(self._launch_bucket(bucket).work)
            elif self.waiter.transport.is_ordered or device_of(bucket.device).is_async:
                return  # ranks that launched different buckets first would deadlock

    def _has_room(self, bucket: Bucket) -> bool:
        """Whether it may launch. A node's dense sum takes 8 bytes a value, so a GPU runs one."""
        is_scarce = device_of(bucket.device).is_async
        return not (is_scarce and any(other.holds_dense_buffers for other in self._in_flight))

    def _wait_for_room(self, bucket: Bucket) -> None:
        if not self._has_room(bucket):
            with self._meter.stage("wait", bucket):
                self.waiter.wait(when(lambda: self._has_room(bucket)), bucket.names, "collect")

    def _claim(self, name: str) -> None:
        self._launched.add(name)
        if self._producers:
            device = device_of(self.tensors.templates[name].device)
            for stream in self._producers[device]:
                device.follow(stream)
        tensor = self.tensors.get(name)
        if tensor is not None and tensor.is_sparse and name not in self._planned_sparse:
            self.found_sparse[name] = tensor.sparse_dim()

    @property
    def _planned_sparse(self) -> dict[str, int]:
        return self._plan.sparse if self._plan else {}

    def _launch_bucket(self, bucket: Bucket, *, is_deferred: bool = False) -> Bucket:
        self._in_flight.append(bucket)
        for name in bucket.names:
            self._claim(name)
        step, inputs = self.waiter.step, [self.tensors.dense(name) for name in bucket.names]
        device = device_of(bucket.device)
        caller = device.stream()
        # A deferred bucket's tensors will soon be overwritten, so read them on the caller's stream.
        with (
            self._meter.stage("encode", bucket),
            device.on(caller if is_deferred else device.side),
        ):
            device.follow(caller, inputs)
            bucket.start(self._prepare(bucket, inputs, step), step)
        self.bytes_sent += bucket.network_bytes
        self.collectives += bucket.collectives
        return bucket

    def _launch_uncompressed(self, name: str, *, all_present: bool) -> None:
        if name in self._launched:
            return
        self._claim(name)
        config, dims = self._config, self._planned_sparse.get(name)
        where = self.waiter, self._channel, self.tensors, name, self.scale
        if dims is not None and all_present and not config.sparse_as_dense:
            self._transfers.append(uncompressed.start_sparse_allgather(*where, dims))
        else:
            dims = self.found_sparse.get(name, dims)
            found = self._status
            lacks_a_rank = found is not None and not found.all_present
            on_host = self._joins_on_host and lacks_a_rank
            self._transfers.append(uncompressed.start_allreduce(*where, config, dims, on_host))
