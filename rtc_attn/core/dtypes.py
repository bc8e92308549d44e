"""The element types, under one name for every array library, the command line and the kernels."""

import enum
from typing import Any

import ml_dtypes
import numpy as np

LARGEST_E2M1 = 6


class Dtype(enum.IntEnum):
    fp16 = enum.auto()
    bf16 = enum.auto()
    fp32 = enum.auto()
    fp64 = enum.auto()
    fp8_e4m3 = enum.auto()
    fp8_e5m2 = enum.auto()
    fp8_e4m3fnuz = enum.auto()
    fp8_e5m2fnuz = enum.auto()
    int8 = enum.auto()
    uint8_offset = enum.auto()  # byte - 128
    uint8 = enum.auto()  # bytes whose meaning nobody has given yet
    int32 = enum.auto()
    int64 = enum.auto()
    boolean = enum.auto()
    fp8_e8m0 = enum.auto()  # 2^(byte - 127), for scales alone
    nvfp4 = enum.auto()  # the bytes of such a cache, which core/nvfp4.py explains

    def __str__(self) -> str:
        return "bool" if self is Dtype.boolean else self.name

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    @property
    def numpy(self) -> np.dtype[Any]:
        return _NUMPY[self]

    @property
    def itemsize(self) -> int:
        return _NUMPY[self].itemsize

    @property
    def largest(self) -> float:
        """The magnitude that a dynamic scale maps the largest value to."""
        if self is Dtype.nvfp4:
            return LARGEST_E2M1 * Dtype.fp8_e4m3.largest
        return 127.0 if self.numpy.kind in "iu" else float(ml_dtypes.finfo(self.numpy).max)


_NUMPY: dict[Dtype, np.dtype[Any]] = {
    Dtype.fp16: np.dtype(np.float16),
    Dtype.bf16: np.dtype(ml_dtypes.bfloat16),
    Dtype.fp32: np.dtype(np.float32),
    Dtype.fp64: np.dtype(np.float64),
    Dtype.fp8_e4m3: np.dtype(ml_dtypes.float8_e4m3fn),
    Dtype.fp8_e5m2: np.dtype(ml_dtypes.float8_e5m2),
    Dtype.fp8_e4m3fnuz: np.dtype(ml_dtypes.float8_e4m3fnuz),
    Dtype.fp8_e5m2fnuz: np.dtype(ml_dtypes.float8_e5m2fnuz),
    Dtype.int8: np.dtype(np.int8),
    Dtype.uint8_offset: np.dtype(np.uint8),
    Dtype.uint8: np.dtype(np.uint8),
    Dtype.int32: np.dtype(np.int32),
    Dtype.int64: np.dtype(np.int64),
    Dtype.boolean: np.dtype(np.bool_),
    Dtype.fp8_e8m0: np.dtype(ml_dtypes.float8_e8m0fnu),
    Dtype.nvfp4: np.dtype([("nvfp4", np.uint8)]),
}
_BY_NAME = {dtype.name: dtype for dtype in Dtype} | {native.name: dtype for dtype, native in _NUMPY.items()}

FLOAT16S = (Dtype.fp16, Dtype.bf16)
FLOATS = (*FLOAT16S, Dtype.fp32, Dtype.fp64)
FP8 = (Dtype.fp8_e4m3, Dtype.fp8_e5m2, Dtype.fp8_e4m3fnuz, Dtype.fp8_e5m2fnuz)
EIGHT_BIT = (*FP8, Dtype.int8)
BYTE_DTYPES = (*FP8, Dtype.uint8_offset)
QUANTIZED = (*EIGHT_BIT, Dtype.uint8_offset)
QUANTIZED_PAGES = (*QUANTIZED, Dtype.nvfp4)  # of paged keys and values
INDICES = (Dtype.int32, Dtype.int64)


def find_dtype(given: object) -> Dtype | None:
    """Resolve one of our names, or a NumPy, CuPy, ml_dtypes or PyTorch type or its name."""
    if isinstance(given, Dtype):
        return given
    if isinstance(given, type) and issubclass(given, np.generic):
        given = np.dtype(given)
    return _BY_NAME.get(str(given).removeprefix("torch."))
