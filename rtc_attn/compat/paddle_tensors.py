"""Paddle as an array library: its tensors are read in place, and results come from its allocator and on its stream.

Only `compat.paddle` does this. Every other call takes Paddle for one more DLPack producer, so the library is registered
for a wrapper and not for `paddle.Tensor`. Paddle is never imported here: a tensor proves that it already is.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from rtc_attn.core.dtypes import Dtype
from rtc_attn.runtime.arrays import CPU, LIBRARIES, ArrayInfo, Differentiating, Library
from rtc_attn.runtime.gpu import selected


@dataclass(eq=False, slots=True)
class PaddleTensor:
    tensor: Any


def wrap_tensors(arrays: dict[str, Any]) -> dict[str, Any]:
    """Behind a first array of another library, Paddle's tensors go through DLPack, which orders the two streams."""
    tensor_type = getattr(sys.modules.get("paddle"), "Tensor", None)
    if tensor_type is None:
        return arrays
    is_home = isinstance(next(iter(arrays.values())), tensor_type)

    def wrap(name: str, tensor: Any) -> Any:
        if is_home:
            return PaddleTensor(tensor)
        if _requires_gradient(tensor):
            raise TypeError(
                f"{name} requires a gradient, and the results are those of the library of {next(iter(arrays))}, which "
                f"could not carry it; it needs {name}.detach()"
            )
        return tensor.detach()

    return {name: wrap(name, array) if isinstance(array, tensor_type) else array for name, array in arrays.items()}


def wrap_tensor(name: str, array: Any) -> Any:
    return wrap_tensors({name: array})[name]


def _requires_gradient(tensor: Any) -> bool:
    return not tensor.stop_gradient and bool(sys.modules["paddle"].is_grad_enabled())


def requires_gradient(array: Any) -> bool:
    """For an array of Paddle, of PyTorch or of any other library."""
    if hasattr(array, "stop_gradient"):
        return _requires_gradient(array)
    return bool(getattr(array, "requires_grad", False) and sys.modules["torch"].is_grad_enabled())


def _record(operation: Any, arrays: dict[str, Any], *call: Any) -> dict[str, Any]:
    from rtc_attn.compat.paddle_autograd import record

    tensors = {name: x.tensor if isinstance(x, PaddleTensor) else x for name, x in arrays.items()}
    return record(wrap_tensors, operation, tensors, *call)


class Paddle(Library):
    strides_in_bytes = False

    def __init__(self) -> None:
        self._differentiating: Any = Differentiating(self, _record)

    def describe(self, name: str, array: Any) -> tuple[int, ArrayInfo]:
        tensor = array.tensor
        pointer = (tensor.data_ptr() or 0) if tensor.is_dense() else 0
        shape = tuple(tensor.shape)
        if not pointer and 0 not in shape:
            raise TypeError(
                f"{name} has no memory of its own, as a sparse, distributed or uninitialised tensor has; it needs a "
                "plain tensor"
            )
        place = tensor.place
        if place.is_gpu_place():
            device = place.gpu_device_id()
        elif place.is_cpu_place() or place.is_cuda_pinned_place():
            device = CPU
        else:
            raise ValueError(f"{name} is on {place}; it needs to be on a GPU or the CPU")
        library = self._differentiating if _requires_gradient(tensor) else self
        return pointer, (library, device, _dtype_name(tensor.dtype), shape, tuple(tensor.strides), pointer & 15, True)

    def allocator(self, shape: tuple[int, ...], dtype: Dtype, device: int) -> Callable[[], tuple[Any, int]]:
        paddle, gpu = sys.modules["paddle"], self.gpu(device)
        native, place, sizes = getattr(paddle, dtype.numpy.name), _place(device), list(shape)

        def allocate() -> tuple[Any, int]:
            with paddle.base.framework._dygraph_place_guard(place):
                tensor = paddle._C_ops.empty(sizes, native, place)  # takes a quarter as long as paddle.empty
            if gpu:
                gpu.select()  # Paddle may have gone back to its own current device
            return tensor, tensor.data_ptr() or 0

        return allocate

    def upload(self, values: NDArray[Any], device: int) -> Any:
        with selected(self.gpu(device)):
            return PaddleTensor(sys.modules["paddle"].to_tensor(values, place=_place(device)))

    def stream(self, device: int) -> int:
        return int(sys.modules["paddle"].device.current_stream(_place(device)).stream_base.cuda_stream)


def _place(device: int) -> Any:
    paddle = sys.modules["paddle"]
    return paddle.CPUPlace() if device == CPU else paddle.CUDAPlace(device)  # which ROCm's build uses too


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


LIBRARIES[PaddleTensor] = Paddle()
