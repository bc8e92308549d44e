"""The calls to the CUDA driver and the HIP runtime that CuPy does not wrap.

They go through ctypes, which costs nothing to import and is as quick to call as a compiled binding.
"""

import ctypes
import functools
import os
import struct
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from rtc_attn.jit.structs import MAP_BYTES, TensorMap

# Launches a number of blocks, with the parameter struct at an address, on a stream.
Launcher = Callable[[int, int, int], None]

# A CUlaunchAttribute: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 1.
_PDL = ctypes.create_string_buffer(struct.pack("i4xi60x", 6, 1))
_LAUNCH_CONFIG = struct.Struct("7IPPI0P")  # CUlaunchConfig
_POINTER = struct.Struct("P")


@functools.cache
def _function(name: str) -> Any:
    if not name.startswith("hip"):
        return ctypes.CDLL("libcuda.so.1")[name]
    from cupy_backends.cuda.api import runtime

    # A look-up in a module searches the libraries that it links to. So this is CuPy's runtime, if there are several.
    return ctypes.CDLL(runtime.__file__)[name]


def _error(status: int) -> Exception:
    from cupy.cuda import driver

    error: Exception = driver.CUDADriverError(status)  # in CuPy for ROCm, it knows HIP's statuses
    return error


def call(name: str, *arguments: object) -> None:
    """Call a "cu" or "hip" function, and raise if it fails. Wrap pointers in c_void_p: a bare integer is a C int."""
    if status := _function(name)(*arguments):
        raise _error(status)


def cuda_release() -> tuple[int, int] | None:
    """The latest CUDA that the NVIDIA driver supports, if there is a driver. This does not initialise it."""
    number = c_int()
    try:
        is_stub = _function("cuDriverGetVersion")(byref(number))  # only the toolkit's stand-in for linking fails
    except OSError:
        return None
    return None if is_stub else (number.value // 1000, number.value % 1000 // 10)


def hip_runtime_of(module: Any) -> str:
    """The path of the HIP runtime that an extension module links to."""
    found = (c_char_p * 4)()  # a Dl_info, whose first member is the path
    ctypes.CDLL(None).dladdr(ctypes.CDLL(module.__file__).hipGetDevice, found)
    return os.path.realpath(os.fsdecode(found[0] or b""))


def pdl_launcher(function: int, threads: int, shared_bytes: int) -> Launcher:
    # Every warm call comes here, so it spells out `call`. With no argtypes to apply, a launch takes a third less.
    launch_kernel, handle, as_array = _function("cuLaunchKernelEx"), c_void_p(function), _POINTER.pack

    @functools.lru_cache(64)
    def config_for(blocks: int, stream: int) -> bytes:
        return _LAUNCH_CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared_bytes, stream, ctypes.addressof(_PDL), 1)

    def launch(blocks: int, params: int, stream: int) -> None:
        status = launch_kernel(config_for(blocks, stream), handle, as_array(params), None)
        if status:
            raise _error(status)

    return launch


def plain_launcher(function: int, threads: int, shared_bytes: int) -> Launcher:
    from cupy.cuda import driver

    launch_kernel = driver.launchKernel

    def launch(blocks: int, params: int, stream: int) -> None:
        arguments = c_void_p(params)
        launch_kernel(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, ctypes.addressof(arguments), 0)

    return launch


@functools.lru_cache(4096)
def encode_map(layout: TensorMap, pointer: int) -> bytes:
    buffer = ctypes.create_string_buffer(2 * MAP_BYTES)
    aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % MAP_BYTES
    unsigned_type, no_interleave, swizzle_128, l2_lines_of_128, zero_fill = layout.itemsize // 2, 0, 3, 2, 0
    sizes = (c_uint64 * 4)(*layout.shape), (c_uint64 * 3)(*layout.strides)
    box = (c_uint32 * 4)(*layout.box), (c_uint32 * 4)(1, 1, 1, 1)
    modes = no_interleave, swizzle_128, l2_lines_of_128, zero_fill
    call("cuTensorMapEncodeTiled", c_void_p(aligned), unsigned_type, 4, c_void_p(pointer), *sizes, *box, *modes)
    return ctypes.string_at(aligned, MAP_BYTES)


def capture_id(stream: int, is_hip: bool) -> int | None:
    """A number unique to the graph that the stream is capturing, if it is capturing one."""
    if stream == 0:
        return None
    status, number = c_int(), c_uint64()
    if is_hip:
        call("hipStreamGetCaptureInfo", c_void_p(stream), byref(status), byref(number))
    else:
        call("cuStreamGetCaptureInfo_v2", c_void_p(stream), byref(status), byref(number), None, None, None)
    return number.value if status.value else None
