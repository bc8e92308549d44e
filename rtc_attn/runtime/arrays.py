"""Array libraries: how to describe an array, allocate beside it and find its stream.

PyTorch and CuPy are never imported here for their own sake: an array of theirs proves that they already are.
"""

from __future__ import annotations

import abc
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from rtc_attn.core.dtypes import FP8, Dtype, find_dtype
from rtc_attn.core.targets import Vendor
from rtc_attn.core.views import Address, View, dense_strides
from rtc_attn.runtime import dlpack
from rtc_attn.runtime.gpu import Gpu, gpu, import_cupy, torch_gpu
from rtc_attn.runtime.graph_pools import CupyGraphPool, GraphPool

CPU = -1
Function = TypeVar("Function", bound=Callable[..., Any])
Allocate = Callable[[], tuple[Any, int]]  # makes new memory, and returns it with its pointer

# (library, device, native dtype, shape, strides, pointer % 16, writable): hashable, and quick to read.
ArrayInfo = tuple["Library", int, Any, tuple[int, ...], tuple[int, ...] | None, int, bool]


class Library(abc.ABC):
    strides_in_bytes = True
    has_current_stream = True
    # Tells autograd that these arrays are written, so that it refuses a gradient that would be computed from them.
    mark_written: Callable[[list[Any]], None] | None = None

    @abc.abstractmethod
    def describe(self, name: str, array: Any) -> tuple[int, ArrayInfo]:
        """The array's pointer, and all else that a call's signature holds of it."""

    @abc.abstractmethod
    def allocator(self, shape: tuple[int, ...], dtype: Dtype, device: int) -> Allocate:
        """A function that makes a dense array, and returns it with its pointer."""

    @abc.abstractmethod
    def upload(self, values: NDArray[Any], device: int) -> Any: ...

    def scratch_allocator(self, size: int, device: int) -> Allocate:
        return self.allocator((size,), Dtype.uint8, device)

    def stream(self, device: int) -> int:
        return 0

    def gpu(self, device: int) -> Gpu | None:
        return None if device == CPU else gpu(device)

    def for_results(self, device: int) -> Library:
        return self

    def graph_pool(self, device: int) -> GraphPool | None:
        """For the graph that is being captured, if the library can have one."""
        return None

    def autocast(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Those of the arrays that mixed precision converts, converted."""
        return {}


class Differentiating:
    """Stands for a library in the signature of an array that requires a gradient. No such call is ever prepared, so
    other calls do not pay for the test. `record` takes the operation and its arguments, and runs it under autograd."""

    def __init__(self, library: Library, record: Callable[..., dict[str, Any]]) -> None:
        self.library, self.record = library, record

    def for_results(self, device: int) -> Library:
        return self.library


class Numpy(Library):
    def describe(self, name: str, array: Any) -> tuple[int, ArrayInfo]:
        pointer = array.ctypes.data
        return pointer, (self, CPU, array.dtype, array.shape, array.strides, pointer & 15, array.flags.writeable)

    def allocator(self, shape: tuple[int, ...], dtype: Dtype, device: int) -> Allocate:
        def allocate() -> tuple[Any, int]:
            array = np.empty(shape, dtype.numpy)
            return array, array.ctypes.data

        return allocate

    def upload(self, values: NDArray[Any], device: int) -> Any:
        return values


class Torch(Library):
    strides_in_bytes = False

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self._differentiating: Any = Differentiating(self, _record_in_torch)
        self.mark_written = getattr(torch._C, "_increment_version", None)
        self._dtype = functools.cache(lambda dtype: getattr(torch, dtype.numpy.name))
        self._device = functools.cache(lambda index: torch.device("cpu" if index == CPU else f"cuda:{index}"))
        # The private calls are those of Inductor's generated code, and each has a public fallback. The public way to
        # a stream builds an object, which takes 5 us, and that to a tensor passes through the dispatcher.
        self._forward_ad = torch.autograd.forward_ad
        self._raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
            lambda device: torch.cuda.current_stream(device).cuda_stream
        )
        try:
            self._empty_here = torch._C._dynamo.guards._empty_strided_cuda
            self._current_device = torch._C._cuda_getDevice
        except AttributeError:
            self._empty_here = None

    def describe(self, name: str, array: Any) -> tuple[int, ArrayInfo]:
        dtype, library = array.dtype, self
        if dtype.is_floating_point and (array.requires_grad or array.is_neg()):  # which integers would only slow down
            _refuse_negative_bit(name, array)
            library = self._differentiating if self._torch.is_grad_enabled() else self
        if self._forward_ad._current_level >= 0 and self._forward_ad.unpack_dual(array).tangent is not None:
            raise TypeError(f"{name} is a dual tensor; rtc-attn has no forward-mode derivatives")
        if not (array.is_cuda or array.is_cpu):
            raise ValueError(f"{name} is on the device {array.device}; it needs to be on a GPU or the CPU")
        try:
            pointer = array.data_ptr()
        except RuntimeError:
            pointer = 0
        if not pointer and array.numel():
            raise TypeError(
                f"{name} is a {type(array).__name__} with no memory of its own, as a sparse, fake, distributed or "
                "batched tensor is; it needs a plain tensor"
            )
        return pointer, (library, array.get_device(), dtype, array.shape, array.stride(), pointer & 15, True)

    def allocator(self, shape: tuple[int, ...], dtype: Dtype, device: int) -> Allocate:
        empty = self._torch.empty_strided  # takes half as long as torch.empty
        native, place = self._dtype(dtype), self._device(device)
        shape = tuple(map(int, shape))
        strides = dense_strides(shape, 1)  # in elements
        empty_here = None if device == CPU else self._empty_here

        def allocate() -> tuple[Any, int]:
            # PyTorch's current device need not be the driver's: it puts off a switch that would create a context.
            if empty_here and self._current_device() == device:
                array = empty_here(shape, strides, native)
            else:
                array = empty(shape, strides, dtype=native, device=place)
            return array, array.data_ptr()

        return allocate

    def upload(self, values: NDArray[Any], device: int) -> Any:
        return self._torch.from_numpy(values).to(self._device(device), non_blocking=True)

    def stream(self, device: int) -> int:
        stream: int = self._raw_stream(device)
        return stream

    def graph_pool(self, device: int) -> GraphPool | None:
        """Its own captures have a private pool. Another library's capture of its stream has none."""
        if self._torch.cuda.get_allocator_backend() != "native":  # which shows no pools; cudaMallocAsync needs none
            return GraphPool()
        _, pointer = self.allocator((1,), Dtype.uint8, device)()
        is_private = any(
            0 <= pointer - segment["address"] < segment["total_size"] and any(segment["segment_pool_id"])
            for segment in self._torch.cuda.memory_snapshot()
        )
        return GraphPool() if is_private else None

    def gpu(self, device: int) -> Gpu | None:
        return None if device == CPU else torch_gpu(device)

    def autocast(self, arrays: dict[str, Any]) -> dict[str, Any]:
        return autocast_tensors(arrays)


def _record_in_torch(*call: Any) -> dict[str, Any]:
    from rtc_attn.runtime.torch_autograd import record

    return record(*call)


def autocast_tensors(arrays: dict[str, Any]) -> dict[str, Any]:
    """Under torch.autocast, fp32 tensors are converted where they would be refused: on a GPU, or beside other types."""
    import torch

    tensors = {name: x for name, x in arrays.items() if isinstance(x, torch.Tensor)}
    is_mixed = len({x.dtype for x in tensors.values()}) > 1
    return {
        name: x.to(torch.get_autocast_dtype(x.device.type))
        for name, x in tensors.items()
        if x.dtype == torch.float32 and (x.is_cuda or is_mixed) and torch.is_autocast_enabled(x.device.type)
    }


def autocast_as_pytorch(tensor: Any) -> Any:
    """As torch.autocast converts an input of PyTorch's own attention."""
    import torch

    device = "cuda" if tensor.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if is_cast else tensor


def _refuse_negative_bit(name: str, tensor: Any) -> None:
    if tensor.is_neg():
        raise ValueError(
            f"{name} has PyTorch's negative bit, so its memory holds the opposite of its values; "
            f"it needs {name}.resolve_neg()"
        )


def run_while_tracing(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without importing PyTorch: Dynamo calls it and does not trace into it."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing  # a trace would walk sys.modules, and fail if an import changed that
def _is_torch_imported() -> bool:
    return "torch.compiler" in sys.modules


def is_torch_tensor(array: Any) -> bool:
    if not _is_torch_imported():
        return False
    import torch

    return isinstance(array, torch.Tensor)


def _is_traced() -> bool:
    if not _is_torch_imported():
        return False
    import torch

    return _tracing_test(torch)()


def _tracing_test(torch: Any) -> Callable[[], bool]:
    is_compiling, is_exporting = torch.compiler.is_dynamo_compiling, getattr(torch.compiler, "is_exporting", bool)
    # The flag of torch.export is the whole process's. Fake tensors are on only in the thread that it traces.
    return lambda: is_compiling() or (is_exporting() and torch._guards.active_fake_mode() is not None)


# Whether torch.compile or torch.export is reading this code, with tensors that have no memory and may have symbolic
# sizes.
is_traced: Callable[[], bool] = _tracing_test(sys.modules["torch"]) if _is_torch_imported() else _is_traced


class Cupy(Library):
    def __init__(self) -> None:
        self._cupy = import_cupy()

    def describe(self, name: str, array: Any) -> tuple[int, ArrayInfo]:
        data = array.data
        pointer = data.ptr
        return pointer, (self, data.device_id, array.dtype, array.shape, array.strides, pointer & 15, True)

    def allocator(self, shape: tuple[int, ...], dtype: Dtype, device: int) -> Allocate:
        ndarray, native, is_fp8 = self._cupy.ndarray, dtype.numpy, dtype in (*FP8, Dtype.fp8_e8m0)

        def allocate() -> tuple[Any, int]:
            array = ndarray(shape, np.uint8).view(native) if is_fp8 else ndarray(shape, native)  # FP8 only as a view
            return array, array.data.ptr

        return allocate

    def scratch_allocator(self, size: int, device: int) -> Allocate:
        alloc = self._cupy.cuda.alloc

        def allocate() -> tuple[Any, int]:
            memory = alloc(size)
            return memory, memory.ptr

        return allocate

    def upload(self, values: NDArray[Any], device: int) -> Any:
        with self._cupy.cuda.Device(device):
            return self._cupy.asarray(values)

    def graph_pool(self, device: int) -> GraphPool | None:
        return CupyGraphPool(self._cupy.cuda)

    def stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)


class Dlpack(Numpy):
    """Any other producer. Its results are CuPy arrays, or NumPy arrays on the CPU."""

    strides_in_bytes = False
    has_current_stream = False

    def describe(self, name: str, array: Any) -> tuple[int, ArrayInfo]:
        pointer = array.pointer
        return pointer, (self, array.device, array.dtype, array.shape, array.strides, pointer & 15, array.writable)

    def for_results(self, device: int) -> Library:
        return LIBRARIES[np.ndarray] if device == CPU else _shared(Cupy)


LIBRARIES: dict[type, Library] = {np.ndarray: Numpy(), dlpack.Borrowed: Dlpack()}


@functools.cache
def _shared(kind: Callable[[], Library]) -> Library:
    return kind()


def find_library(name: str, array: Any) -> Library | None:
    """The library of an array whose type is not in LIBRARIES yet."""
    if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; it needs {name}.filled(value)")
    for module, class_name, kind in (
        ("torch", "Tensor", Torch),
        ("cupy", "ndarray", Cupy),
        ("numpy", "ndarray", Numpy),
    ):
        if isinstance(array, getattr(sys.modules.get(module), class_name, ())):
            return LIBRARIES.setdefault(type(array), _shared(kind))
    return None


def borrow(name: str, producer: Any, consumer: Library | None) -> dlpack.Borrowed:
    """Ask a DLPack producer for its memory, ready for the stream that the consumer will launch on."""
    device_type, device = producer.__dlpack_device__()
    if device_type in dlpack.HOST:
        return dlpack.Borrowed(name, producer, CPU, None)
    if device_type not in (dlpack.CUDA, dlpack.ROCM, dlpack.MANAGED):
        raise ValueError(f"{name} is on DLPack device type {int(device_type)}; it needs CUDA, ROCm or the CPU")
    library = consumer or _shared(Cupy)
    place = library.gpu(device)
    assert place
    previous = place.select()  # a producer orders its work on the current device, and PyTorch refuses any other
    try:
        stream = dlpack.consumer_stream(library.stream(device), place.chip.target.vendor is Vendor.amd)
        return dlpack.Borrowed(name, producer, device, stream)
    finally:
        place.restore(previous)


def view_of(name: str, info: ArrayInfo) -> View:
    library, device, native, shape, strides, misalignment, writable = info
    dtype = _dtype_of(name, native)
    if strides is None:
        strides = dense_strides(shape, dtype.itemsize)
    elif not library.strides_in_bytes:
        strides = tuple(stride * dtype.itemsize for stride in strides)
    view = View(name, dtype, tuple(shape), strides, Address(name), misalignment, writable)
    if device != CPU and not view.is_aligned(dtype.itemsize):
        raise ValueError(f"{name} has a start or byte strides {strides} that are not multiples of its element size")
    return view


def traced_view(name: str, tensor: Any) -> View:
    strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
    return View(name, _dtype_of(name, tensor.dtype), tuple(tensor.shape), strides, Address(name))


def _dtype_of(name: str, native: object) -> Dtype:
    dtype = find_dtype(native)
    if dtype is None:
        raise TypeError(f"{name} has the dtype {native}, which rtc-attn does not take")
    return dtype
