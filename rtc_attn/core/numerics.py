"""Stored values to real ones and back. Here a uint8 array is always "uint8_offset"."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtc_attn.core.dtypes import Dtype

Array = NDArray[Any]

# The floor of a dynamic scale, so that all-zero data never divides by zero.
SMALLEST_SCALE = 2.0**-60


def to_real(stored: Array, dtype: Any = np.float64) -> Array:
    real: Array = stored.astype(dtype)
    return real - 128 if stored.dtype == np.uint8 else real


def largest_of(dtype: np.dtype[Any]) -> float:
    return next(ours for ours in Dtype if ours.numpy == dtype).largest


def to_stored(real: Array, dtype: np.dtype[Any]) -> Array:
    """Round to nearest-even. The 8-bit types saturate, and the integers store NaN as 0."""
    if dtype.kind in "iu":
        real = np.clip(np.rint(np.nan_to_num(real)), -128, 127) + (128 if dtype == np.uint8 else 0)
    elif dtype.itemsize == 1:
        real = np.clip(real, -largest_of(dtype), largest_of(dtype))
    return np.asarray(real).astype(dtype)


def rescale(source: Array, dtype: np.dtype[Any], scale: Array | float | None, divides: bool) -> Array:
    """In fp32 unless fp64 is involved, so that the bytes are those that a GPU gives."""
    if scale is None and source.dtype == dtype:
        return source
    working = np.float64 if np.float64 in (source.dtype, dtype) else np.float32
    real, factor = to_real(source, working), np.asarray(1 if scale is None else scale, working)
    return to_stored(real / factor if divides else real * factor, dtype)


def finite_amax(source: Array, axes: tuple[int, ...]) -> Array:
    magnitude = np.abs(to_real(source, np.float32))
    return np.asarray(np.max(magnitude, axis=axes, keepdims=True, initial=0, where=np.isfinite(magnitude)))


def find_scale(source: Array, dtype: np.dtype[Any], axes: tuple[int, ...]) -> Array:
    return np.asarray(np.maximum(finite_amax(source, axes) / np.float32(largest_of(dtype)), np.float32(SMALLEST_SCALE)))
