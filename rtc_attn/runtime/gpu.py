"""A GPU, reached through CuPy: what it is, and the kernels loaded on it."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rtc_attn.core.env import is_switched_on
from rtc_attn.core.targets import TARGETS, Chip, Target, Vendor, find_target, unlisted_nvidia_target
from rtc_attn.errors import INSTALL_HINT, SetupError
from rtc_attn.jit import build
from rtc_attn.jit.compilers import nvrtc
from rtc_attn.jit.spec import Spec
from rtc_attn.jit.structs import TensorMap
from rtc_attn.jit.toolkits import ROCM_MAJOR, dotted, has_cupy_for_rocm, load_rocm_from_wheels
from rtc_attn.runtime import driver
from rtc_attn.runtime.driver import Launcher
from rtc_attn.runtime.signals import GraphSignal, Signal, StreamSignal

_OLDEST_PDL_DRIVER = (12, 3)  # earlier ones cannot capture a dependent launch in a graph
_HELD_HOPPERS = {"RTC_ATTN_AS_TURING": "sm_90-turing", "RTC_ATTN_WARP_LEVEL": "sm_90-warp"}


class Gpu(Protocol):
    """What running a program takes. The tests' CPU emulator is one too."""

    chip: Chip
    is_capturing: Callable[[int], bool]  # of a stream, while the GPU is selected

    def select(self) -> int:
        """Make this the current device, and return the one to give to `restore`."""

    def restore(self, previous: int) -> None: ...
    def launcher(self, spec: Spec) -> Launcher: ...
    def encode_map(self, layout: TensorMap, pointer: int) -> bytes: ...
    def capture_id(self, stream: int) -> int | None: ...
    def download(self, pointer: int, size: int, stream: int) -> NDArray[np.uint8]: ...

    # These need the GPU to be selected.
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
        if "cupy" not in sys.modules:
            load_rocm_from_wheels()
        import cupy
    except ImportError as error:
        raise SetupError(_why_no_cupy(error)) from error
    except OSError as error:  # its import makes a folder under HOME
        advice = " Set CUPY_CACHE_DIR to a folder that exists." if error.errno else ""
        raise SetupError(f"CuPy does not load ({error}).{advice}") from error
    return cupy


def _why_no_cupy(error: ImportError) -> str:
    if error.name == "cupy":
        return f"CuPy is not installed. {INSTALL_HINT}"
    reason = " ".join(str(error.__cause__ or error).split())  # CuPy wraps the loader's message in a page of its own
    if has_cupy_for_rocm():
        return (
            f"CuPy for ROCm does not load ({reason}). It needs ROCm {ROCM_MAJOR} with rocFFT and ROCTracer, not the "
            "HIP runtime alone. Install those, or add their folder to LD_LIBRARY_PATH."
        )
    return f"CuPy does not load ({reason}). {INSTALL_HINT}"


def device_count() -> int:
    """At least 1, or a SetupError that says what is missing."""
    cuda = import_cupy().cuda
    try:
        count = int(cuda.runtime.getDeviceCount())
    except RuntimeError as error:
        if not cuda.runtime.is_hip:
            _check_driver("CuPy", cuda.driver.get_build_version() // 1000)
        raise SetupError(
            f"No GPU can be used: there is none, or its driver is missing or too old ({error})."
        ) from error
    if count == 0:
        raise SetupError("No GPU can be used: the driver lists none.")
    return count


def _check_driver(what: str, cuda_major: int) -> None:
    """An NVIDIA driver runs the code of every CUDA release up to the last of its own major version."""
    release = driver.cuda_release()
    if release and release[0] < cuda_major:
        raise SetupError(
            f"{what} is for CUDA {cuda_major}, and the NVIDIA driver supports only CUDA {dotted(release)}. Update the "
            'driver. Or, with a driver for CUDA 12, uninstall cupy-cuda13x and pip install "rtc-attn[cuda12]".'
        )


def _allows_pdl() -> bool:
    """Only the launch depends on it: a kernel's wait for the previous one returns at once after a plain launch."""
    return not is_switched_on("RTC_ATTN_NO_PDL") and (driver.cuda_release() or (0, 0)) >= _OLDEST_PDL_DRIVER


def target_of(properties: dict[str, Any], is_hip: bool) -> Target:
    if is_hip:  # the compute capability would not do: gfx90a reports 9.0, like an H100
        return find_target(_text(properties["gcnArchName"]))
    name = f"sm_{properties['major']}{properties['minor']}"
    if name == "sm_90":
        name = next((held for switch, held in _HELD_HOPPERS.items() if is_switched_on(switch)), "sm_90a")
    if name not in TARGETS and properties["major"] >= 8:
        return unlisted_nvidia_target(name, properties["sharedMemPerBlockOptin"])
    return find_target(name)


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
        self._is_hip = self.chip.target.vendor is Vendor.amd
        if not self._is_hip:
            _check_driver(f"{nvrtc().version} ({nvrtc().path})", nvrtc().release[0])
        self.uses_pdl = self.chip.target.pdl and _allows_pdl()
        # Warm calls ask, and CuPy's binding is the quickest. Its ROCm build has none.
        self.is_capturing: Callable[[int], bool] = (
            (lambda stream: self.capture_id(stream) is not None) if self._is_hip else self._runtime.streamIsCapturing
        )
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

    def launcher(self, spec: Spec) -> Launcher:
        self.load([spec])
        function = self._kernels[spec].kernel.ptr  # undocumented, but CuPy has no other way to the driver's handle
        make = driver.pdl_launcher if self.uses_pdl and spec.target.pdl else driver.plain_launcher
        return make(function, spec.warps * spec.target.warp_size, spec.shared_bytes)

    def _load(self, spec: Spec, path: Path) -> Any:
        try:
            kernel = self._cupy.RawModule(path=str(path)).get_function(spec.kernel)
        except self._cupy.cuda.driver.CUDADriverError:  # the file may have gone since it was checked
            kernel = self._cupy.RawModule(path=str(build.obtain(spec).path)).get_function(spec.kernel)
        if (spec.shared_bytes or spec.leaves_room) and not self._is_hip:  # on ROCm these calls fail, unneeded
            kernel.max_dynamic_shared_size_bytes = spec.shared_bytes
            kernel.preferred_shared_memory_carveout = 100  # or the next kernel's blocks find no room beside ours
        return kernel

    def encode_map(self, layout: TensorMap, pointer: int) -> bytes:
        return driver.encode_map(layout, pointer)

    def capture_id(self, stream: int) -> int | None:
        try:
            return driver.capture_id(stream, self._is_hip)
        except self._cupy.cuda.driver.CUDADriverError:  # a new thread has no context until it selects a device
            with selected(self):
                return driver.capture_id(stream, self._is_hip)

    def download(self, pointer: int, size: int, stream: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        self._runtime.memcpyAsync(data.ctypes.data, pointer, size, self._runtime.memcpyDeviceToHost, stream)
        self._runtime.streamSynchronize(stream)
        return data

    def signal_when_graph_is_destroyed(self, stream: int) -> Signal:
        return GraphSignal(stream, self._is_hip)

    def signal_when_stream_passes(self, stream: int) -> Signal:
        return StreamSignal(stream, self._is_hip)

    def make_wait(self, stream: int, other: int) -> None:
        event = self._cupy.cuda.Event(disable_timing=True)
        self._runtime.eventRecord(event.ptr, other)
        self._runtime.streamWaitEvent(stream, event.ptr)


@functools.cache
def gpu(index: int) -> CupyGpu:
    return CupyGpu(index)


@functools.cache
def torch_gpu(index: int) -> CupyGpu:
    """The GPU of a PyTorch tensor. Its pointer and stream mean nothing to a runtime other than PyTorch's."""
    torch, runtime = sys.modules["torch"], import_cupy().cuda.runtime
    if bool(torch.version.hip) != runtime.is_hip:
        theirs, ours = ("CUDA", "ROCm") if runtime.is_hip else ("ROCm", "CUDA")
        raise SetupError(f"PyTorch is built for {theirs} and CuPy for {ours}. Uninstall that CuPy. {INSTALL_HINT}")
    if runtime.is_hip and (theirs := driver.hip_runtime_of(torch._C)) != (ours := driver.hip_runtime_of(runtime)):
        raise SetupError(
            f"PyTorch uses the HIP runtime {theirs} and CuPy uses {ours}, so CuPy cannot launch on PyTorch's tensors. "
            f"They share one if PyTorch is built for ROCm {ROCM_MAJOR} and is imported before CuPy."
        )
    return gpu(index)


def current_gpu() -> CupyGpu:
    device_count()
    return gpu(import_cupy().cuda.runtime.getDevice())
