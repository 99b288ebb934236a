"""Orders work on a GPU's streams without waiting for it. On the host, these calls do nothing."""

import atexit
import contextlib
import ctypes
import importlib
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

# One chunk takes most of a multiprocessor's registers, so giving it more warps keeps twice as many
# busy. Fusion is off, since a fused multiply-add would round differently from other devices.
KERNEL_OPTIONS = {"num_warps": 16, "enable_fp_fusion": False}


class Mark:
    """A point in a device's work, like a CUDA event. On the host, it has passed once it is made."""

    def __init__(self) -> None:
        self.made_at = time.monotonic()

    def has_passed(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    @property
    def passed_at(self) -> float:
        return self.made_at


class Reading(NamedTuple):
    """A few values that are being copied to the host."""

    on_host: Tensor
    copied: Mark

    def value(self) -> Tensor:
        """Returns the values. It waits for the device, unless the copy has already finished."""
        self.copied.wait()
        return self.on_host


class Device:
    """The interface of a device. This base class is the host, whose work ends with each call."""

    is_async = False
    side: Any = None  # our own stream, whose work need not wait for the rest of a backward pass

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self.is_host = where.type == "cpu" and not self.is_async  # reading a value needs no wait

    def mark(self) -> Mark:
        return Mark()

    def set_clock(self, just_passed: Mark) -> None:
        """Ties a mark that has just passed to the host's clock, for earlier marks' `passed_at`."""

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.where)

    def read(self, tensor: Tensor) -> Reading:
        """Starts copying a tensor to the host. The caller must not change the tensor afterwards."""
        return Reading(tensor, Mark())

    def stream(self) -> Any:
        """Returns the current stream."""

    def follow(self, earlier: Any, tensors: Iterable[Tensor] = ()) -> None:
        """Makes the current stream wait for a stream or a mark, and lets it use `tensors`."""

    def on(self, stream: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def nvlink_peers(self) -> list[str]:
        """Returns this GPU's UUID, and then those of the GPUs that NVLink joins it to."""
        return []

    def launch(self, kernel: str, programs: int, *arguments: Any, **constants: Any) -> None:
        """Runs `module.function` of codecs/kernels/. With no programs, it only compiles it."""
        module, function = kernel.split(".")
        # Imported only here, since Triton is optional.
        found = getattr(importlib.import_module(f"hvd_sparse.codecs.kernels.{module}"), function)
        found[(programs,)](*arguments, **constants, **KERNEL_OPTIONS)


class _GpuMark(Mark):
    """A CUDA event on the current stream."""

    def __init__(self, gpu: "Gpu") -> None:
        super().__init__()
        self._gpu = gpu
        self.event = gpu.cuda.Event(enable_timing=True)
        self.event.record(gpu.stream())

    def has_passed(self) -> bool:
        return bool(self.event.query())

    def wait(self) -> None:
        self.event.synchronize()

    @property
    def passed_at(self) -> float:
        """When it passed, by the host's clock; or when it was made, if nobody has waited for it."""
        later, seen_at = self._gpu.clock
        if later is None or later.made_at < self.made_at or not self.has_passed():
            return self.made_at
        return float(seen_at - self.event.elapsed_time(later.event) / 1e3)


class Gpu(Device):
    """A CUDA device. It has one side stream, so that all buckets reuse the same memory."""

    is_async = True

    def __init__(self, where: torch.device, cuda: Any = torch.cuda) -> None:
        super().__init__(where)
        self.cuda = cuda
        self.clock: tuple[Any, float] = (None, 0.0)
        self.side = cuda.Stream(where, priority=-1)

    def mark(self) -> Mark:
        return _GpuMark(self)

    def set_clock(self, just_passed: Mark) -> None:
        self.clock = just_passed, time.monotonic()

    def upload(self, tensor: Tensor) -> Tensor:
        """Copies through pinned memory, since a pageable copy would wait for the whole stream."""
        return tensor.pin_memory().to(self.where, non_blocking=True)

    def read(self, tensor: Tensor) -> Reading:
        return Reading(tensor.to("cpu", non_blocking=True), self.mark())

    def stream(self) -> Any:
        return self.cuda.current_stream(self.where)

    def follow(self, earlier: Any, tensors: Iterable[Tensor] = ()) -> None:
        current = self.stream()
        if isinstance(earlier, _GpuMark):
            current.wait_event(earlier.event)
        elif earlier != current:
            current.wait_stream(earlier)
        for tensor in tensors:
            tensor.record_stream(current)  # the allocator knows only the stream that made it

    def on(self, stream: Any) -> contextlib.AbstractContextManager[Any]:
        return self.cuda.stream(stream)  # type: ignore[no-any-return]

    def nvlink_peers(self) -> list[str]:
        import pynvml as nvml  # late, since only a job on several GPUs asks

        own = f"GPU-{self.cuda.get_device_properties(self.where).uuid}"
        peers = [own]
        # There may be no NVIDIA driver, or a GPU that this process may not look at.
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlInit()
            handle = nvml.nvmlDeviceGetHandleByUUID(own)
            for other in map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())):
                if (name := nvml.nvmlDeviceGetUUID(other)) != own:
                    link = nvml.NVML_P2P_CAPS_INDEX_NVLINK
                    if nvml.nvmlDeviceGetP2PStatus(handle, other, link) == nvml.NVML_P2P_STATUS_OK:
                        peers.append(name)
        return peers

    def launch(self, kernel: str, programs: int, *arguments: Any, **constants: Any) -> None:
        with self.cuda.device(self.where):
            super().launch(kernel, programs, *arguments, **constants)


HOST = Device(torch.device("cpu"))
known = {HOST.where: HOST}  # a simulation may put its own here


def device_of(where: torch.device) -> Device:
    if where.type == "cuda" and where.index is None:
        where = torch.device("cuda", torch.cuda.current_device())
    if where not in known:
        known[where] = Gpu(where) if where.type == "cuda" else Device(where)
    return known[where]


class StreamOrder:
    """Orders the work on some state that several streams use in turn.

    Hooks run on autograd's threads, each with its own current stream.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._last_use = device.stream()

    def take(self, tensors: Iterable[Tensor] = ()) -> None:
        """Makes the current stream wait for the last use of the state."""
        self._device.follow(self._last_use, tensors)
        self._last_use = self._device.stream()

    def aside(self, tensors: Iterable[Tensor] = ()) -> contextlib.AbstractContextManager[None]:
        """Returns a context that runs on the side stream, after the last use of the state."""
        return self._aside(tensors) if self._device.is_async else contextlib.nullcontext()

    @contextlib.contextmanager
    def _aside(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        with self._device.on(self._device.side):
            self.take(tensors)
            yield
            # The next use waits for this mark, and not for other buckets' later work here.
            self._last_use = self._device.mark()


_holders: weakref.WeakSet[object] = weakref.WeakSet()


def keep_at_exit(holder: object, where: torch.device) -> None:
    """Keeps `holder` from being freed at interpreter exit, when the GPU's driver may be gone."""
    if where.type != "cpu":
        _holders.add(holder)


@atexit.register
def _leak_holders() -> None:
    for holder in (*_holders, known):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))
