"""A GPU, reached through CuPy: what it is, and the kernels loaded on it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rtc_attn.errors import INSTALL_HINT, SetupError
from rtc_attn.launch.program import Chip
from rtc_attn.launch.specs import Spec, leaves_room
from rtc_attn.launch.structs import TensorMap
from rtc_attn.launch.targets import Target, find_target
from rtc_attn.runtime import build, driver
from rtc_attn.runtime.driver import Launcher
from rtc_attn.runtime.signals import GraphSignal, Signal, StreamSignal
from rtc_attn.runtime.switches import is_switched_on


class Gpu(Protocol):
    """What running a program takes. The tests' CPU emulator is one too."""

    chip: Chip

    def select(self) -> int:
        """Make this the current device, and return the one to give to `restore`."""

    def restore(self, previous: int) -> None: ...
    def launcher(self, spec: Spec, blocks: int) -> Launcher: ...
    def encode_map(self, layout: TensorMap, pointer: int) -> bytes: ...
    def capture_id(self, stream: int) -> int | None: ...
    def download(self, pointer: int, size: int, stream: int) -> NDArray[np.uint8]: ...

    # These need the GPU to be selected.
    def is_capturing(self, stream: int) -> bool: ...
    def signal_when_graph_is_destroyed(self, stream: int) -> Signal: ...
    def signal_when_stream_passes(self, stream: int) -> Signal: ...

    def make_wait(self, stream: int, other: int) -> None:
        """Make `stream` wait for the work that is now queued on `other`."""


@contextlib.contextmanager
def selected(gpu: Gpu | None) -> Iterator[None]:
    """With a GPU as the current device. Warm calls spell this out, which is quicker."""
    previous = gpu.select() if gpu else 0
    try:
        yield
    finally:
        if gpu:
            gpu.restore(previous)


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        reason = "is not installed" if error.name == "cupy" else f"does not load ({' '.join(str(error).split())})"
        raise SetupError(f"CuPy {reason}. {INSTALL_HINT}") from error
    except PermissionError as error:  # its import makes a folder, which a user with no home cannot
        raise SetupError(f"CuPy does not load ({error}). Set CUPY_CACHE_DIR to a folder that exists.") from error
    return cupy


def device_count() -> int:
    """At least 1, or a SetupError that says what is missing."""
    runtime = import_cupy().cuda.runtime
    try:
        count = int(runtime.getDeviceCount())
    except RuntimeError as error:
        raise SetupError(
            f"No GPU can be used: there is none, or its driver is missing or too old ({error})."
        ) from error
    if count == 0:
        raise SetupError("No GPU can be used: the driver lists none.")
    return count


def target_of(properties: dict[str, Any], is_amd: bool) -> Target:
    if is_amd:  # the compute capability would not do: gfx90a reports 9.0, like an H100
        return find_target(_text(properties["gcnArchName"]))
    name = f"sm_{properties['major']}{properties['minor']}"
    return find_target("sm_90-warp" if name == "sm_90" and is_switched_on("RTC_ATTN_WARP_LEVEL") else name)


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


class CupyGpu:
    def __init__(self, index: int) -> None:
        device_count()
        self._cupy = import_cupy()
        self._runtime = self._cupy.cuda.runtime
        properties = self._runtime.getDeviceProperties(index)
        self.index = index
        self.name = _text(properties["name"])
        self.memory_bytes: int = properties["totalGlobalMem"]
        self.chip = Chip(target_of(properties, self._runtime.is_hip), properties["multiProcessorCount"])
        self._kernels: dict[Spec, Any] = {}
        self._loading = threading.Lock()
        self._thread = threading.local()

    def select(self) -> int:
        previous: int = self._runtime.getDevice()
        # A new thread reports device 0, but has no context for the driver until it sets one.
        if previous != self.index or not hasattr(self._thread, "has_context"):
            self._runtime.setDevice(self.index)
            self._thread.has_context = True
        return previous

    def restore(self, previous: int) -> None:
        if previous != self.index:
            self._runtime.setDevice(previous)

    def load(self, specs: Iterable[Spec]) -> None:
        """Ahead of `launcher`, so that those which the cache lacks are compiled side by side."""
        with self._loading:
            if absent := list(dict.fromkeys(spec for spec in specs if spec not in self._kernels)):
                for spec, entry in zip(absent, build.obtain_all(absent), strict=True):
                    self._kernels[spec] = self._load(spec, entry.path)

    def launcher(self, spec: Spec, blocks: int) -> Launcher:
        self.load([spec])
        function = self._kernels[spec].kernel.ptr  # undocumented, but CuPy has no other way to the driver's handle
        make = driver.dependent_launcher if spec.target.dependent_launch else driver.plain_launcher
        return make(function, blocks, spec.warps * spec.target.lanes, spec.shared_bytes)

    def _load(self, spec: Spec, path: Path) -> Any:
        try:
            kernel = self._cupy.RawModule(path=str(path)).get_function(spec.kernel)
        except self._cupy.cuda.driver.CUDADriverError:  # the file may have gone since it was checked
            kernel = self._cupy.RawModule(path=str(build.obtain(spec).path)).get_function(spec.kernel)
        if (spec.shared_bytes or leaves_room(spec)) and not spec.target.is_amd:  # on ROCm these calls fail, unneeded
            kernel.max_dynamic_shared_size_bytes = spec.shared_bytes
            kernel.preferred_shared_memory_carveout = 100  # or the next kernel's blocks find no room beside ours
        return kernel

    def encode_map(self, layout: TensorMap, pointer: int) -> bytes:
        return driver.encode_map(layout, pointer)

    def capture_id(self, stream: int) -> int | None:
        return driver.capture_id(stream, self.chip.target.is_amd)

    def download(self, pointer: int, size: int, stream: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        self._runtime.memcpyAsync(data.ctypes.data, pointer, size, self._runtime.memcpyDeviceToHost, stream)
        self._runtime.streamSynchronize(stream)
        return data

    def is_capturing(self, stream: int) -> bool:
        """Warm calls ask, and CuPy's binding is the quickest. Its ROCm build has none."""
        return self.capture_id(stream) is not None if self._runtime.is_hip else self._runtime.streamIsCapturing(stream)

    def signal_when_graph_is_destroyed(self, stream: int) -> Signal:
        return GraphSignal(stream, self._runtime.is_hip)

    def signal_when_stream_passes(self, stream: int) -> Signal:
        return StreamSignal(stream, self._runtime.is_hip)

    def make_wait(self, stream: int, other: int) -> None:
        event = self._cupy.cuda.Event(disable_timing=True)
        self._runtime.eventRecord(event.ptr, other)
        self._runtime.streamWaitEvent(stream, event.ptr)


@functools.cache
def gpu(index: int) -> CupyGpu:
    return CupyGpu(index)


def current_gpu() -> CupyGpu:
    device_count()
    return gpu(import_cupy().cuda.runtime.getDevice())
