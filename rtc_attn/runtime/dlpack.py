"""Reads a DLPack capsule in place. CuPy's importer would do, but it refuses FP8 and takes 20 us."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from rtc_attn.core.dtypes import Dtype

CUDA, ROCM, MANAGED = 2, 10, 13  # DLDeviceType
HOST = (1, 3, 11)  # plain memory, and that pinned by CUDA or by ROCm

_DTYPES = {  # by DLDataTypeCode and bits
    (0, 8): Dtype.int8,
    (0, 32): Dtype.int32,
    (0, 64): Dtype.int64,
    (1, 8): Dtype.uint8,
    (2, 16): Dtype.fp16,
    (2, 32): Dtype.fp32,
    (2, 64): Dtype.fp64,
    (4, 16): Dtype.bf16,
    (6, 8): Dtype.boolean,
    (10, 8): Dtype.fp8_e4m3,
    (11, 8): Dtype.fp8_e4m3fnuz,
    (12, 8): Dtype.fp8_e5m2,
    (13, 8): Dtype.fp8_e5m2fnuz,
    (14, 8): Dtype.fp8_e8m0,
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def consumer_stream(stream: int, is_hip: bool) -> int:
    """How `__dlpack__` spells a stream: CUDA's default stream is 1, and ROCm's is 0.

    The GPU decides, and not the array's device type, which Paddle's ROCm build reports as CUDA.
    """
    return stream if stream or is_hip else 1


class Borrowed:
    """A producer's memory, valid while this lives. The capsule is never consumed, so it releases itself."""

    def __init__(self, name: str, producer: Any, device: int, stream: int | None) -> None:
        try:
            self._capsule = producer.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:  # a producer from before DLPack 1.0
            self._capsule = producer.__dlpack__(stream=stream)
        kind = _capsule_name(self._capsule)
        if kind not in (b"dltensor", b"dltensor_versioned"):  # such as one that another consumer has taken
            raise ValueError(f"{name} gave a capsule named {kind!r}; it needs an unused DLPack capsule")
        address = _capsule_pointer(self._capsule, kind)
        versioned = _Versioned.from_address(address) if kind == b"dltensor_versioned" else None
        if versioned and versioned.version[0] != 1:  # another major version has another layout
            raise ValueError(f"{name} comes as DLPack {versioned.version[0]}.{versioned.version[1]}; it needs 1.x")
        tensor = versioned.tensor if versioned else _Tensor.from_address(address)

        self.device = device
        self.pointer: int = (tensor.data or 0) + tensor.byte_offset
        # The flags say read-only, or a copy. An unversioned capsule has none, and JAX's immutable arrays come in one.
        self.writable = versioned is not None and not versioned.flags & 3
        unknown = f"DLPack type code {tensor.code} with {tensor.bits} x {tensor.lanes} bits"
        self.dtype = _DTYPES.get((tensor.code, tensor.bits), unknown) if tensor.lanes == 1 else unknown
        self.shape: tuple[int, ...] = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
        self.strides: tuple[int, ...] | None = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
