"""Stored values to real ones and back. Here a uint8 array is always "uint8_offset"."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtc_attn.core.dtypes import SMALLEST_CLIPPED_TOP, SMALLEST_POWER_SCALE, SMALLEST_SCALE, Dtype
from rtc_attn.ops.attention.problem import Convert, Grouping, GroupRule

Array = NDArray[Any]


def decode(stored: Array, dtype: Any = np.float64) -> Array:
    real: Array = stored.astype(dtype)
    return real - 128 if stored.dtype == np.uint8 else real


def largest(dtype: np.dtype[Any]) -> float:
    return next(ours for ours in Dtype if ours.numpy == dtype).largest


def encode(real: Array, dtype: np.dtype[Any]) -> Array:
    """Round to nearest-even. The 8-bit types saturate, and the integers store NaN as 0."""
    if dtype.kind in "iu":
        real = np.clip(np.rint(np.nan_to_num(real)), -128, 127) + (128 if dtype == np.uint8 else 0)
    elif dtype.itemsize == 1:
        real = np.clip(real, -largest(dtype), largest(dtype))
    return np.asarray(real).astype(dtype)


def rescale(source: Array, dtype: np.dtype[Any], scale: Array | float | None, divides: bool) -> Array:
    """In fp32 unless fp64 is involved, so that the bytes are those that a GPU gives."""
    if scale is None and source.dtype == dtype:
        return source
    working = np.float64 if np.float64 in (source.dtype, dtype) else np.float32
    real, factor = decode(source, working), np.asarray(1 if scale is None else scale, working)
    return encode(real / factor if divides else real * factor, dtype)


def finite_top(source: Array, axes: tuple[int, ...]) -> Array:
    magnitude = np.abs(decode(source, np.float32))
    return np.asarray(np.max(magnitude, axis=axes, keepdims=True, initial=0, where=np.isfinite(magnitude)))


def find_scale(source: Array, dtype: np.dtype[Any], axes: tuple[int, ...]) -> Array:
    return np.asarray(np.maximum(finite_top(source, axes) / np.float32(largest(dtype)), np.float32(SMALLEST_SCALE)))


def quantize_groups(source: Array, dtype: np.dtype[Any], grouping: Grouping[Array]) -> tuple[Array, Array]:
    """The stored values, and an fp32 scale for each group along the last axis."""
    *rows, width = source.shape
    groups = decode(source, np.float32).reshape(*rows, width // grouping.channels, grouping.channels)
    top, most = finite_top(groups, (-1,)), np.float32(largest(dtype))
    if grouping.rule is GroupRule.power_of_two:
        fraction, exponent = np.frexp(np.maximum(top / most, np.float32(SMALLEST_POWER_SCALE)))
        scales = np.ldexp(np.float32(1), exponent - (fraction == 0.5))
    elif grouping.rule is GroupRule.clipped:
        limit = np.maximum(top, np.float32(SMALLEST_CLIPPED_TOP)) * np.asarray(grouping.clip_ratio, np.float32)
        groups, scales = np.clip(groups, -limit, limit), limit / most
    else:
        scales = np.where(top > 0, find_scale(groups, dtype, (-1,)), np.float32(1))
    return encode(groups / scales, dtype).reshape(source.shape), scales[..., 0]


def convert(problem: Convert[Array]) -> None:
    scale, dtype = problem.scale, problem.result.dtype
    if problem.finds_scale and isinstance(scale, np.ndarray):
        scale[...] = find_scale(problem.source, dtype, tuple(a for a, size in enumerate(scale.shape) if size == 1))
    problem.result[...] = rescale(problem.source, dtype, scale, problem.divides)
